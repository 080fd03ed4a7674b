"""Cache and work directories, atomic writes and content hashes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path

MIN_CACHED_HASH_BYTES = 64 << 20
"""A smaller file can be rewritten within one tick of its modification time, so its hash is not cached."""


def get_cache_root() -> Path:
    return Path(os.environ.get("TIWIZI_CACHE") or user_cache_path("tiwizi"))


def get_cache_directory(name: str) -> Path:
    """Create and return the cache directory `name`. Only its owner can read it: it may hold private text."""
    directory = get_cache_root() / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def get_work_directory(out: Path, *, create: bool = True) -> Path:
    """Return `<out>.work`, for unpublished files that outlive a run, such as checkpoints."""
    out = out.resolve()
    directory = out.with_name(out.name + ".work")
    if create:
        directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of the files under `directory`."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def hash_path(path: Path) -> str:
    """Return the SHA-256 of the file `path`, or of the names and contents in the directory `path`."""
    if path.is_dir():
        listing = "".join(f"{hash_path(path / name)} {name}\n" for name in list_files(path))
        return hashlib.sha256(os.fsencode(listing)).hexdigest()
    status = path.stat()
    if status.st_size < MIN_CACHED_HASH_BYTES:
        return _hash_file(path)
    return _hash_file_cached(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns))


@cache
def _hash_file_cached(path: Path, _version: tuple[int, ...]) -> str:
    return _hash_file(path)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
