"""Access to the Hub: repository ids, visibility, retries and error messages."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from tiwizi.errors import TiwiziError
from tiwizi.manifest import RepoType, Visibility
from tiwizi.utils.files import get_cache_directory, hash_text, write_atomically
from tiwizi.utils.retry import call_with_retries, get_status_code, is_transient_error

LOGIN_HINT = "run 'hf auth login' or set HF_TOKEN, with a token that can write"
CONNECTION_ERRORS = (httpx2.TransportError, LocalEntryNotFoundError, ConnectionError, TimeoutError)
"""Xet, which transfers large files, raises the last two for a dropped connection."""
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".pdf", ".jsonl", ".xlsx", ".docx", ".zip")
_SPACE_NEEDS_PLAN = (
    "the Hub requires a paid plan for this Space (HTTP 402). Free hosting is limited to two ZeroGPU Spaces "
    "('tiwizi space --hardware zero') on a personal account that is older than 30 days and has a verified "
    "e-mail address; CPU Spaces and organizations need a paid plan. 'tiwizi chat' serves the page locally"
)
_TIMEOUT_SECONDS = 30


class DelayedProgressBar(tqdm):
    """The client's progress bar, hidden for the first second: most downloads are cache hits."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options, delay=1)  # type: ignore[no-untyped-call]

    def display(self, *arguments: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] >= self.delay:
            super().display(*arguments, **options)


@dataclass(frozen=True)
class HubId:
    repo: str
    revision: str | None


def parse_hub_id(location: str) -> HubId | None:
    """Parse `location` as `owner/name[@revision]`. A file name gives None, so that it is never sent."""
    match = _HUB_ID.fullmatch(location)
    return HubId(match[1], match[2]) if match and not location.lower().endswith(_FILE_SUFFIXES) else None


def get_current_commit(target: HubId, repo_type: str) -> str:
    """Return the commit that the revision of `target` points to now."""
    with translate_hub_errors(target.repo):
        info = call_hub(
            lambda: HfApi().repo_info(target.repo, revision=target.revision, repo_type=repo_type),
            only_rate_limits=True,
        )
    return str(info.sha)


def call_hub[T](request: Callable[[], T], *, only_rate_limits: bool = False) -> T:
    """Call `request` with retries, and raise the client's own error if every attempt fails.

    `only_rate_limits` raises other failures at once, for a caller that can fall back on a cache.
    """

    def should_retry(error: BaseException) -> bool:
        status = get_status_code(error)
        if only_rate_limits:
            return status == 429
        # 409 and 412 mean that a concurrent commit moved the branch.
        return is_transient_error(error) or isinstance(error, CONNECTION_ERRORS) or status in (409, 412)

    return call_with_retries(request, "The Hub", should_retry=should_retry, reraise=True)


def _strip_url_queries(record: logging.LogRecord) -> bool:
    """Remove URL queries from `record`: the client logs each retry with its signed URL."""
    record.msg, record.args = re.sub(r"(://[^\s?]+)\?\S+", r"\1", record.getMessage()), None
    return True


@contextmanager
def translate_hub_errors(repo: str, repo_type: str = "") -> Iterator[None]:
    """Raise the client's errors about `repo` as `TiwiziError`.

    Without `repo_type`, `repo` is a location that the user typed, which may be a mistyped directory.
    """
    prefix = "" if repo_type else "no such directory, and "
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_strip_url_queries)
    try:
        yield
    except GatedRepoError:
        raise TiwiziError(f"{repo} is gated: accept its terms on the Hub, then run 'hf auth login'") from None
    except RepositoryNotFoundError:
        problem = "no such repository on the Hub (if it is private, run 'hf auth login')"
        raise TiwiziError(f"{repo}: {prefix}{problem}") from None
    except RevisionNotFoundError:
        raise TiwiziError(f"{repo} has no such version or commit") from None
    except HfHubHTTPError as error:
        raise TiwiziError(f"{repo}: {_describe_http_error(error, repo_type)}") from None
    except CONNECTION_ERRORS as error:
        raise TiwiziError(f"{repo}: {prefix}the Hub could not be reached ({type(error).__name__})") from None
    except HFValidationError as error:
        raise TiwiziError(f"{repo} is not a valid repository name: {error}") from None


def _describe_http_error(error: HfHubHTTPError, repo_type: str) -> str:
    # The error's own text is omitted: it contains the URL, which for an upload is signed.
    status = error.response.status_code
    if status == 402 and repo_type == "space":
        return _SPACE_NEEDS_PLAN
    if status in (401, 403):
        return f"the Hub rejected the token (HTTP {status}): {LOGIN_HINT}"
    if status == 429:
        return "the Hub's rate limit is exceeded (HTTP 429): retry in five minutes"
    if status == 412:
        return (
            "the Hub rejected the commit (HTTP 412): another push is running, or the token can only "
            "open pull requests"
        )
    return f"the Hub returned HTTP {status} {error.server_message or error.response.reason_phrase}"


def fetch_visibility(repo: str, repo_type: RepoType) -> Visibility:
    """Query the Hub. The result is `unknown` if `repo` does not exist or the token cannot see it."""
    try:
        info = HfApi().repo_info(repo, repo_type=repo_type, timeout=_TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        return "unknown"
    return "private" if info.private else "gated" if info.gated else "public"


def get_visibility(repo: str, repo_type: RepoType) -> Visibility:
    """Like `fetch_visibility`, but while the Hub is unreachable return its last answer, or `unknown`."""
    record = get_cache_directory("visibility") / hash_text(f"{constants.ENDPOINT} {repo_type} {repo}")[:32]
    with translate_hub_errors(repo):
        try:
            visibility = call_hub(lambda: fetch_visibility(repo, repo_type), only_rate_limits=True)
        except (*CONNECTION_ERRORS, HfHubHTTPError):
            return _read_cached_visibility(record)
    if visibility != _read_cached_visibility(record):
        with write_atomically(record) as temporary_path:
            temporary_path.write_text(visibility, encoding="ascii")
    return visibility


def _read_cached_visibility(record: Path) -> Visibility:
    known: dict[bytes, Visibility] = {b"public": "public", b"gated": "gated", b"private": "private"}
    return known.get(record.read_bytes(), "unknown") if record.is_file() else "unknown"
