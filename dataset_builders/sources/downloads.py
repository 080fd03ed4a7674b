"""Downloads over HTTP, with caching, revalidation, retries and resumption."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import httpx2
from filelock import FileLock
from tqdm import tqdm

from tiwizi import __version__
from tiwizi.dataset_builders.sources.listing import RemoteFile
from tiwizi.errors import TiwiziError
from tiwizi.recipes import make_location_portable
from tiwizi.utils.files import get_cache_directory, hash_text
from tiwizi.utils.logging import logger, track_progress
from tiwizi.utils.retry import UnreachableError, call_with_retries

CACHE_FORMAT = 1
MAX_DOWNLOAD_BYTES = 50 * 10**9
CONTACT_VARIABLE = "TIWIZI_CONTACT_URL"


def build_user_agent() -> str:
    """Wikimedia rejects or throttles clients whose User-Agent has no description and contact."""
    contact = quote(os.environ.get(CONTACT_VARIABLE, "").strip(), safe="%/:=&?~#+!$,@*")
    return f"Tiwizi/{__version__} ({f'{contact}; ' if contact else ''}text corpus builder)"


@contextmanager
def _handle_http_errors(url: str) -> Iterator[None]:
    location = make_location_portable(url)
    try:
        yield
    except httpx2.HTTPStatusError as error:
        message = f"{location} answered {error.response.status_code} {error.response.reason_phrase}"
        if error.response.status_code == 403 and not os.environ.get(CONTACT_VARIABLE):
            message += f"; if the server requires a contact, set {CONTACT_VARIABLE} to your URL"
        raise TiwiziError(message) from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise TiwiziError(f"{location} could not be downloaded ({type(error).__name__})") from None


def get_file_name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name.strip(".") or "download"


def _get_cache_path(url: str) -> Path:
    if urlsplit(url).scheme not in ("http", "https"):
        raise TiwiziError(f"{make_location_portable(url)}: only http and https URLs can be downloaded")
    return (
        get_cache_directory("downloads")
        / hash_text(f"{CACHE_FORMAT} {url}")[:32]
        / "file"
        / get_file_name(url)
    )


def locate_url(url: str) -> RemoteFile:
    """Return a handle on the file at `url`, without sending a request."""

    def read_range(offset: int, length: int) -> tuple[bytes, int | None]:
        request = partial(
            request_range, url, offset, length, {"User-Agent": build_user_agent()}, _check_response
        )
        with _handle_http_errors(url):
            return call_with_retries(request, make_location_portable(url))

    return RemoteFile(partial(download, url), read_range, _get_cache_path(url).exists())


def request_range(
    url: str, offset: int, length: int, headers: dict[str, str], check: Callable[[httpx2.Response], None]
) -> tuple[bytes, int | None]:
    """Return `length` bytes of `url`, and its size if known. `check` raises for an unusable response.

    The bytes start at `offset`, or at 0 if the server ignores `Range`.
    """
    headers = headers | {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
    with httpx2.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response:
        if response.status_code == 416:  # The file is empty.
            return b"", 0
        check(response)
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        return next(response.iter_bytes(length), b""), int(size) if size.isdigit() else None


def _check_response(response: httpx2.Response) -> None:
    response.raise_for_status()
    if "text/html" in response.headers.get("Content-Type", ""):
        location = make_location_portable(str((response.history or [response])[0].url))
        raise TiwiziError(f"{location} is a web page: give the URL of the file itself")


def download(url: str) -> Path:
    """Return the path of the file in the cache, which has the name in `url`."""
    target = _get_cache_path(url)
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent.with_name("lock")), _handle_http_errors(url):
        try:
            call_with_retries(lambda: _refresh_cache(url, target), make_location_portable(url))
        except UnreachableError as error:
            if not target.exists():
                raise
            date = time.strftime("%Y-%m-%d", time.gmtime(target.stat().st_mtime))
            logger.warning(f"{error}: using the cached copy from {date}")
    return target


def _get_validators_path(path: Path) -> Path:
    return path.parent.parent / f"{path.parent.name}.json"


def _read_validators(path: Path) -> dict[str, str]:
    """Return the ETag and Last-Modified headers that were sent with the file at `path`."""
    try:
        return dict(json.loads(_get_validators_path(path).read_bytes())) if path.exists() else {}
    except (OSError, ValueError):
        return {}


def _build_conditional_headers(target: Path, partial_path: Path) -> dict[str, str]:
    partial_validators, cached_validators = _read_validators(partial_path), _read_validators(target)
    if partial_validators and partial_path.stat().st_size:
        # If the file has changed since, the server sends all of the new one.
        return {
            "Range": f"bytes={partial_path.stat().st_size}-",
            "If-Range": next(iter(partial_validators.values())),
        }
    conditions = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
    return {conditions[name]: value for name, value in cached_validators.items()}


def _refresh_cache(url: str, target: Path) -> None:
    """Download `url` to `target` unless it is unchanged, resuming a partial download."""
    partial_path = target.parent.with_name("partial") / target.name
    partial_path.parent.mkdir(exist_ok=True)
    headers = {
        "User-Agent": build_user_agent(),
        "Accept-Encoding": "identity",
        **_build_conditional_headers(target, partial_path),
    }
    with httpx2.stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response:
        if response.status_code == 304:
            return
        if response.status_code == 416 and "Range" in headers:
            partial_path.unlink()
            _refresh_cache(url, target)
            return
        _check_response(response)
        _save_response(response, partial_path)
    _get_validators_path(target).unlink(missing_ok=True)
    partial_path.replace(target)
    _get_validators_path(partial_path).replace(_get_validators_path(target))


def _save_response(response: httpx2.Response, partial_path: Path) -> None:
    size = int(response.headers.get("Content-Length") or 0)
    bar: tqdm[None] = track_progress(description=partial_path.name, total=size or None, unit="B")
    with bar, partial_path.open("ab" if response.status_code == 206 else "wb") as file:
        validators = {
            name: response.headers[name] for name in ("ETag", "Last-Modified") if name in response.headers
        }
        _get_validators_path(partial_path).write_text(json.dumps(validators), encoding="utf-8")
        for chunk in response.iter_bytes():
            if max(size, file.tell()) > MAX_DOWNLOAD_BYTES:
                raise TiwiziError(
                    f"{partial_path.name} is over the limit of {MAX_DOWNLOAD_BYTES // 10**9} GB"
                )
            bar.update(file.write(chunk))
