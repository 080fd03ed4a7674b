"""Decodes many PDFs in parallel, with a cache. A file that fails does not stop the others."""

import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass, replace
from multiprocessing import current_process, get_context, parent_process
from operator import methodcaller
from pathlib import Path

from pydantic import TypeAdapter

from tiwizi.charmodel.model import WORDS_FILENAME, find_statistics_directory, has_model
from tiwizi.dataset_builders.ocr.images import hash_book
from tiwizi.dataset_builders.pdf import ensure_cached_file, get_cache_path
from tiwizi.dataset_builders.pdf.datatypes import Book, Problem
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.pdf.keys import KeyFile, load_known_fonts, read_keys, select_key
from tiwizi.dataset_builders.pdf.scans import describe_ocr_settings
from tiwizi.errors import require_extra
from tiwizi.profiles import Profile
from tiwizi.utils.files import hash_path, hash_text
from tiwizi.utils.logging import track_progress

MIN_BYTES_PER_WORKER = 1_000_000
"""Less than this is decoded faster than a process starts."""
_BOOK_ADAPTER = TypeAdapter(Book)


@dataclass(frozen=True)
class _Job:
    path: Path
    cache_name: str
    profile: Profile
    key: KeyFile | None
    words: Sequence[Path]

    def run(self) -> None:
        """Decode the book into the cache, so that results do not accumulate in memory."""
        keys = [self.key] if self.key else []
        ensure_cached_file(
            self.cache_name,
            lambda file: file.write_bytes(
                _BOOK_ADAPTER.dump_json(decode_pdf(self.path, self.profile, keys, self.words))
            ),
        )


def decode_books(
    paths: Sequence[str | Path],
    profile: Profile,
    *,
    workers: int | None = None,
    keys: str | Path | None = None,
    words: Sequence[str | Path] = (),
) -> Iterator[Book]:
    """Yield a book for each PDF in `paths`, in order, decoded by up to `workers` processes.

    `profile`, `keys` and `words` are as in `decode_file`. An unreadable file gives an empty book with
    its `problems`.
    """
    return _decode_books(list(map(Path, paths)), profile, workers, keys, list(map(Path, words)))


def _decode_books(
    paths: list[Path], profile: Profile, workers: int | None, keys: str | Path | None, words: list[Path]
) -> Iterator[Book]:
    require_extra("pdf", "pymupdf")
    key_files, settings = read_keys(keys), _describe_settings(profile, words)
    jobs: dict[Path, _Job] = {}
    unreadable: dict[Path, str] = {}
    for path in paths:
        try:
            content_hash = hash_book(path)
        except OSError as error:
            unreadable[path] = f"it cannot be read ({error.strerror})"
            continue
        key = select_key(content_hash, key_files)
        name = hash_text(f"{content_hash}{settings}{key!r}")
        jobs[path] = _Job(path, f"{name}.json", profile, key, words)

    pending = {path: job for path, job in jobs.items() if not get_cache_path(job.cache_name).exists()}
    if workers is None:
        workers = min(
            os.cpu_count() or 1, sum(path.stat().st_size for path in pending) // MIN_BYTES_PER_WORKER
        )
    with closing(_run_jobs(list(pending.values()), min(workers, len(pending)))) as results:
        for path in track_progress(paths, description="Decoding", unit="book"):
            if pending.pop(path, None) and not next(results):
                unreadable[path] = "the PDF library crashed on it"
            if path in unreadable:
                yield Book(path.name, problems=[Problem("broken", unreadable[path])])
            else:
                yield replace(
                    _BOOK_ADAPTER.validate_json(get_cache_path(jobs[path].cache_name).read_bytes()),
                    name=path.name,
                )


def _describe_settings(profile: Profile, words: Sequence[Path]) -> str:
    """Return the part of the cache key that depends on `profile` and the word lists `words`."""
    known = load_known_fonts(profile)
    languages: list[Profile | str] = [profile, *known.quoted_languages]
    files = [
        find_statistics_directory(language) / WORDS_FILENAME for language in languages if has_model(language)
    ]
    files += [
        *words,
        *(affixes for word_list in words if (affixes := word_list.with_suffix(".aff")).is_file()),
    ]
    return repr(
        (
            profile.model_dump(exclude={"directory"}),
            known,
            [hash_path(file) for file in files],
            describe_ocr_settings(profile),
        )
    )


def _exit_with_parent() -> None:
    """Make a worker exit when its parent is killed, and on Ctrl-C without a traceback."""

    def wait_for_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def _run_jobs(jobs: list[_Job], workers: int) -> Generator[bool, None, None]:
    """Run `jobs` on `workers` processes, and yield for each, in order, False if it crashed its process."""
    if workers < 2 or current_process().daemon:
        for job in jobs:
            job.run()
            yield True
        return
    done_count, is_isolating = 0, False
    while done_count < len(jobs):
        # After a crash, run the first unfinished job alone to find out whether it is the cause.
        batch = jobs[done_count : done_count + 1] if is_isolating else jobs[done_count:]
        pool = ProcessPoolExecutor(min(workers, len(batch)), get_context("spawn"), _exit_with_parent)
        try:
            for _ in pool.map(methodcaller("run"), batch):
                done_count += 1
                yield True
            is_isolating = False
        except BrokenProcessPool:
            if is_isolating:
                done_count += 1
                yield False
            is_isolating = not is_isolating
        finally:
            pool.shutdown(cancel_futures=True)
