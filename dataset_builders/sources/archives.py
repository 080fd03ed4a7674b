"""Zip and tar archives. Only the files that will be read are unpacked, once, into the cache."""

import json
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from shutil import copyfileobj
from typing import IO, cast

from tiwizi.dataset_builders.sources.listing import (
    Listing,
    find_releases,
    is_archive,
    is_release_file,
    is_selected,
    list_release,
    list_unread,
    remove_outputs,
)
from tiwizi.dataset_builders.sources.recipe import Source
from tiwizi.errors import TiwiziError
from tiwizi.profiles import Profile
from tiwizi.textfiles import open_bytes
from tiwizi.utils.files import get_cache_directory, hash_path, hash_text
from tiwizi.utils.logging import track_progress

CACHE_FORMAT = 2
MAX_UNPACKED_BYTES = 50 * 10**9
_INDEX = "index.json"

type Member = tuple[str, int, Callable[[], IO[bytes] | None]]


def list_archive(path: Path, name: str, source: Source | None, profile: Profile) -> Listing:
    """Unpack the archive at `path`, called `name` in messages, and list its members.

    `source` is given if the archive is the source itself. Its `files` then select among the members, and an
    archive that contains only a release is read as that release.
    """
    patterns = source.files if source else []
    cache = (
        get_cache_directory("archives")
        / hash_text(json.dumps([CACHE_FORMAT, hash_path(path), patterns, profile.code]))[:32]
    )
    if not cache.exists():
        with tempfile.TemporaryDirectory(dir=cache.parent) as scratch:
            try:
                _unpack(path, Path(scratch, "files"), patterns, profile)
            except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError) as error:
                raise TiwiziError(f"{name} is damaged or is not an archive: {error}") from None
            except TiwiziError as error:
                raise TiwiziError(str(error).replace(str(path), name)) from None
            except OSError as error:
                cause = error.strerror or error
                raise TiwiziError(f"cannot unpack {name} into {cache.parent}: {cause}") from None
            with suppress(OSError):  # Another process has unpacked it meanwhile.
                Path(scratch, "files").rename(cache)
    root, names = cache / "files", json.loads((cache / _INDEX).read_bytes())
    releases = find_releases(names, root.joinpath)
    candidates, outputs = ([], [""]) if "" in releases else remove_outputs(names, releases)
    selected = [member for member in candidates if _is_readable(member, patterns, profile)]
    if source and len(releases) == 1 and not selected:
        prefix = releases.pop()
        members = [member.removeprefix(prefix) for member in names if member.startswith(prefix)]
        return list_release(root / prefix, members, source)
    return Listing(
        {member: root / member for member in selected},
        all_names=names,
        unread=list_unread(candidates, selected, patterns),
        output_directories=outputs,
    )


def _is_readable(member: str, patterns: list[str], profile: Profile) -> bool:
    return not is_archive(member) and is_selected(member, patterns, profile)


def _iterate_members(path: Path) -> Iterator[Member]:
    """Yield the name, the size and an opener of each regular file. Links and devices are skipped."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as package:
            for entry in package.infolist():
                if entry.flag_bits & 1:
                    raise TiwiziError(f"{path} is encrypted: unpack it first")
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, partial(package.open, entry)
    else:
        with open_bytes(path) as stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
            for member in tar:
                if member.isfile():
                    yield member.name, member.size, partial(tar.extractfile, member)
                tar.members.clear()  # type: ignore[attr-defined]  # A speech corpus has millions.


def _unpack(path: Path, directory: Path, patterns: list[str], profile: Profile) -> None:
    names, total_bytes = [], 0
    (directory / "files").mkdir(parents=True)
    members = track_progress(_iterate_members(path), description=f"Unpacking {path.name}", unit="file")
    for raw_name, size, open_member in members:
        # No member name may lead outside `directory`.
        components = raw_name.replace("\\", "/").replace(":", "_").split("/")
        name = "/".join(component for component in components if component not in ("", ".", ".."))
        if name:
            names.append(name)
        if name and (_is_readable(name, patterns, profile) or is_release_file(name)):
            total_bytes += size
            if total_bytes > MAX_UNPACKED_BYTES:
                raise TiwiziError(f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES // 10**9} GB")
            target = directory / "files" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                copyfileobj(cast(IO[bytes], open_member()), file)  # Only links and devices open as None.
    (directory / _INDEX).write_text(json.dumps(names), encoding="utf-8")
