"""Reading release directories, and writing them atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from tiwizi.cards import render_card
from tiwizi.errors import TiwiziError
from tiwizi.manifest import (
    CARD_FILENAME,
    LOCAL_PREFIX,
    MANIFEST_FILENAME,
    Kind,
    Manifest,
    NotAReleaseError,
    Shard,
    parse_manifest,
)
from tiwizi.utils.files import hash_path, hash_text, list_files, write_atomically
from tiwizi.utils.logging import logger

if TYPE_CHECKING:
    import polars as pl

# The Hub's viewer reads a row group at a time and rejects those far over 100 MB.
ROW_GROUP_BYTES = 32 << 20


class ReleaseWriter:
    """A release being written. Put files under `directory`, then call `finish`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.shards: list[Shard] = []
        self.manifest: Manifest | None = None

    def add_shard(
        self, rows: "pl.DataFrame", *, split: str, publishable: bool, config: str = "default"
    ) -> None:
        """Write `rows` as one Parquet file of `config` and `split`, under `local/` unless `publishable`."""
        if rows.is_empty():
            return
        directory = self.directory / ("" if publishable else LOCAL_PREFIX) / "data" / config
        directory.mkdir(parents=True, exist_ok=True)
        shard_index = len(list(directory.glob(f"{split}-*")))
        temporary_path = directory / "unnamed"
        group_rows = max(1, int(rows.height * ROW_GROUP_BYTES / max(rows.estimated_size(), ROW_GROUP_BYTES)))
        rows.rechunk().write_parquet(temporary_path, compression_level=1, row_group_size=group_rows)
        # `load_dataset` keys its cache on the names in the card, so new rows need a new name.
        path = temporary_path.rename(
            directory / f"{split}-{shard_index:05d}-{hash_path(temporary_path)[:12]}.parquet"
        )
        name = path.relative_to(self.directory).as_posix()
        self.shards.append(Shard(path=name, config=config, split=split, rows=rows.height))

    def finish(self, manifest: Manifest) -> Manifest:
        """Write `manifest`, with the shards and the hash of every file, and its card. Return it."""
        names = [
            name for name in list_files(self.directory) if name not in (CARD_FILENAME, MANIFEST_FILENAME)
        ]
        files = {name: hash_path(self.directory / name) for name in names}
        completed = manifest.model_copy(update={"shards": self.shards, "files": files})
        self.manifest = update_manifest(self.directory, completed)
        return self.manifest


def update_manifest(directory: Path, manifest: Manifest) -> Manifest:
    """Write `manifest` and its card to `directory`, backing up an edited card. Return it."""
    if (directory / MANIFEST_FILENAME).exists() and is_card_edited(directory, read_manifest(directory)):
        _back_up_edited_card(directory, directory)
    _write_text(directory / CARD_FILENAME, render_card(manifest))
    manifest = manifest.model_copy(
        update={"files": manifest.files | {CARD_FILENAME: hash_path(directory / CARD_FILENAME)}}
    )
    _write_text(directory / MANIFEST_FILENAME, manifest.to_json())
    return manifest


def is_card_edited(directory: Path, manifest: Manifest) -> bool:
    """Return whether the card in `directory` differs from `manifest` by more than line endings or a BOM."""
    card = directory / CARD_FILENAME
    if not card.is_file() or hash_path(card) == manifest.files.get(CARD_FILENAME):
        return False
    return hash_text(card.read_text(encoding="utf-8-sig", errors="replace")) != manifest.files.get(
        CARD_FILENAME
    )


def report_edited_exports(directory: Path, manifest: Manifest) -> list[str]:
    """Return the Alpaca files in `directory` that differ from `manifest`, with a warning for each."""
    paths = {name: directory / name for name in manifest.files if Path(name).match("alpaca/*.json")}
    names = [
        name for name, path in paths.items() if path.is_file() and hash_path(path) != manifest.files[name]
    ]
    for name in names:
        logger.warning(
            f"the edits in {paths[name]} are not applied: make them with 'tiwizi review {directory}'"
        )
    return names


def _back_up_edited_card(old_directory: Path, new_directory: Path) -> None:
    shutil.copyfile(
        old_directory / CARD_FILENAME,
        new_directory / f"README.edited-{hash_path(old_directory / CARD_FILENAME)[:8]}.md",
    )


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def is_release(directory: Path) -> bool:
    """Return whether `directory` is a release. A corrupt or newer one raises: it may be private."""
    try:
        read_manifest(directory)
    except NotAReleaseError:
        return False
    return True


def read_manifest(folder: str | Path) -> Manifest:
    """Return the manifest of the release directory `folder`, or raise `TiwiziError` if it has none."""
    directory = Path(folder)
    _roll_back_interrupted_swap(directory.resolve())
    if not (directory / MANIFEST_FILENAME).is_file():
        problem = (
            f"is not a Tiwizi release: it has no {MANIFEST_FILENAME}"
            if directory.exists()
            else "does not exist"
        )
        raise NotAReleaseError(f"{directory} {problem}")
    return parse_manifest((directory / MANIFEST_FILENAME).read_bytes(), str(directory))


def hash_contents(directory: Path, manifest: Manifest) -> str:
    """Return the content hash of the files of `manifest` as they are now in `directory`."""
    files = {name: hash_path(directory / name) for name in manifest.files if (directory / name).is_file()}
    return manifest.model_copy(update={"files": files}).content_hash


def check_replaceable(out: Path, kind: Kind | None = None) -> Manifest | None:
    """Return the release at `out`, if any, and raise if one of `kind` may not replace what is there.

    Call it before long work, to fail early.
    """
    _roll_back_interrupted_swap(out.resolve())
    previous = None
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        try:
            previous = read_manifest(out)
        except TiwiziError as error:
            raise TiwiziError(f"{error}; it is left unchanged, so choose another output directory") from None
    if Path.cwd().is_relative_to(out.resolve()):
        raise TiwiziError(f"{out} contains the working directory and cannot be replaced: use a subdirectory")
    # One training command writes either of these two.
    if previous and kind not in (None, previous.kind) and {kind, previous.kind} != {"model", "adapter"}:
        raise TiwiziError(
            f"{out} contains a {previous.kind}, which this would replace: use another directory"
        )
    return previous


@contextmanager
def create_release(out: Path) -> Iterator[ReleaseWriter]:
    """Yield a writer whose directory replaces `out` if the block calls `finish` and succeeds."""
    check_replaceable(out)
    out = out.resolve()
    with _lock_staging_directory(out) as staging:
        writer = ReleaseWriter(staging / "draft")
        writer.directory.mkdir()
        yield writer
        if writer.manifest is None:
            raise RuntimeError("ReleaseWriter.finish() was not called")
        # Check again: `out` may have been written to in the meantime.
        if previous := check_replaceable(out, writer.manifest.kind):
            _copy_user_files(out, previous, writer.directory)
        if out.exists():
            out.rename(staging / "previous")
        writer.directory.rename(out)


def _get_staging_directory(out: Path) -> Path:
    return out.parent / f".{out.name}.tiwizi"


@contextmanager
def _lock_staging_directory(out: Path) -> Iterator[Path]:
    staging = _get_staging_directory(out)
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / "lock", timeout=0).acquire()
    except Timeout:
        raise TiwiziError(f"another process is writing {out}") from None
    try:
        with lock:
            _clear_staging_directory(out)
            try:
                yield staging
            finally:
                _clear_staging_directory(out)
    finally:
        with suppress(OSError):
            (staging / "lock").unlink(missing_ok=True)
            staging.rmdir()


def _clear_staging_directory(out: Path) -> None:
    _roll_back_interrupted_swap(out)
    # The old release stops being `previous` before any of it is deleted, so a partial one is never restored.
    shutil.rmtree(_get_staging_directory(out) / "draft", ignore_errors=True)
    with suppress(FileNotFoundError):
        (_get_staging_directory(out) / "previous").rename(_get_staging_directory(out) / "draft")
    shutil.rmtree(_get_staging_directory(out) / "draft", ignore_errors=True)


def _roll_back_interrupted_swap(out: Path) -> None:
    """Restore the previous release if a process was killed between the two renames that replace `out`."""
    previous = _get_staging_directory(out) / "previous"
    if previous.exists() and not out.exists():
        previous.rename(out)


def _copy_user_files(old_directory: Path, manifest: Manifest, new_directory: Path) -> None:
    """Copy the files of `old_directory` that `manifest` does not list. They stay unlisted and unpushed."""
    if is_card_edited(old_directory, manifest):
        _back_up_edited_card(old_directory, new_directory)
    for name in report_edited_exports(old_directory, manifest):
        backup = new_directory / f"{LOCAL_PREFIX}edited-{hash_path(old_directory / name)[:8]}.json"
        backup.parent.mkdir(exist_ok=True)
        shutil.copyfile(old_directory / name, backup)
        logger.warning(f"a copy of the edited file is in {old_directory / backup.relative_to(new_directory)}")
    for path in old_directory.rglob("*"):
        name = path.relative_to(old_directory).as_posix()
        if name in manifest.files or name == MANIFEST_FILENAME or (path.is_dir() and not path.is_symlink()):
            continue
        target = new_directory / (f"{name}.kept" if os.path.lexists(new_directory / name) else name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, target, follow_symlinks=False)
