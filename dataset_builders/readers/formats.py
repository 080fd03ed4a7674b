"""Reads parts in batches with the reader of each format, and gives the license terms of a format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import polars as pl

from tiwizi.dataset_builders.pdf.glossary import find_entry_candidates
from tiwizi.dataset_builders.pdf.legacy_text import find_suspect_lines, find_symbol_lines, looks_legacy
from tiwizi.dataset_builders.readers import (
    chats,
    documents,
    mediawiki,
    parallel,
    plain,
    tabular,
    tatoeba,
    translations,
)
from tiwizi.dataset_builders.readers.format_detection import POSSIBLE_DAMAGE, reject_lossy_encoding
from tiwizi.dataset_builders.readers.parts import FormatName, Part, apply_row_schema
from tiwizi.tables.table import split_lines
from tiwizi.textfiles import DECOMPRESSORS, open_text

BATCH_BYTES = 32 << 20
_BATCH_ROWS = 1_000_000
"""Bounds the memory of a word list, where the other columns are larger than the text."""
_MAX_FILE_BYTES = 64 << 10
"""Smaller text files are read together: for a single one, Polars' overhead is most of the cost."""


@dataclass(frozen=True)
class LicenseTerms:
    """The license, attribution and publication limits that apply to a file."""

    licence: str | None = None
    credit: str = ""
    private: bool = False
    publish: bool = True


_READERS: dict[FormatName, Callable[[Part], Iterator[pl.DataFrame]]] = {
    "text": plain.read_plain,
    "word": plain.read_word,
    "html": documents.read_web_page,
    "epub": documents.read_epub,
    "subtitles": documents.read_subtitles,
    "gettext": translations.read_catalog,
    "tmx": translations.read_translation_memory,
    "parallel": parallel.read_parallel,
    "tatoeba": tatoeba.read_tatoeba,
    "common-voice": tabular.read_common_voice,
    "mediawiki": mediawiki.read_dump,
    "whatsapp": chats.read_whatsapp,
    "messenger": chats.read_messenger,
}


def is_chat(part: Part) -> bool:
    return part.options.format == "chat" or part.format in ("whatsapp", "messenger")


def get_license_terms(part: Part) -> LicenseTerms:
    """Return the terms that the format of `part` implies, such as Tatoeba's license."""
    if is_chat(part):
        return LicenseTerms(private=True)
    if part.format == "common-voice":
        # The text is CC0, but the terms of its download forbid hosting it elsewhere.
        return LicenseTerms("cc0-1.0", "Mozilla Common Voice contributors", publish=False)
    if part.format == "tatoeba" and tatoeba.is_official_export(part):
        return LicenseTerms("cc-by-2.0-fr", "Tatoeba contributors (https://tatoeba.org)")
    if part.format == "mediawiki" and (host := mediawiki.find_wikimedia_host(part)):
        return LicenseTerms("cc-by-sa-4.0", f"Contributors to {host}")
    return LicenseTerms()


def read_parts(parts: Iterable[Part], order_column: str | None = None) -> Iterator[pl.DataFrame]:
    """Yield batches in `ROW_SCHEMA`: in file order, or sorted by document and then by `order_column`."""
    batches = _read_batches(parts, order_column)
    yield from map(apply_row_schema, _sort_batches(list(batches)) if order_column else batches)


def _sort_batches(batches: list[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    if batches:
        keys = pl.DataFrame(schema={"document": pl.String, tabular.POSITION_COLUMN: pl.Float64})
        rows = pl.concat([keys, *batches], how="diagonal_relaxed")
        rows = rows.sort(keys.columns, nulls_last=True, maintain_order=True)
        yield from rows.iter_slices(rows.height // len(batches) + 1)


def _read_batches(parts: Iterable[Part], order_column: str | None) -> Iterator[pl.DataFrame]:
    """Yield the rows of `parts` in batches of about `BATCH_BYTES`. Small files share a batch.

    Where a file is divided depends on that file alone, since a row's language depends on its neighbors.
    """
    pending: list[pl.DataFrame] = []
    load = 0.0
    for frames in _read_files(parts, order_column):
        file_load = 0.0
        for rows in frames:
            pending.append(rows)
            file_load += max(rows.estimated_size() / BATCH_BYTES, rows.height / _BATCH_ROWS)
            if file_load >= 1:
                yield pl.concat(pending, how="diagonal_relaxed")
                pending, load, file_load = [], 0, 0
        if (load := load + file_load) >= 1:
            yield pl.concat(pending, how="diagonal_relaxed")
            pending, load = [], 0
    if pending:
        yield pl.concat(pending, how="diagonal_relaxed")


def _finish_frames(frames: Iterable[pl.DataFrame], part: Part) -> Iterator[pl.DataFrame]:
    overrides = {} if part.options.continuous is None else {"continuous": part.options.continuous}
    return (rows.with_columns(file=pl.lit(part.name), **overrides) for rows in _check_frames(frames, part))


def _check_frames(frames: Iterable[pl.DataFrame], part: Part) -> Iterator[pl.DataFrame]:
    """Redact the frames of a chat, or those that the reader marked as `chat`; check others for corruption."""
    for are_messages, run in groupby(frames, lambda rows: is_chat(part) or "chat" in rows.columns):
        if are_messages:
            yield from chats.redact_chat_frames(run, part)
            continue
        for rows in run:
            if part.format not in ("tatoeba", "common-voice", "mediawiki"):
                reject_lossy_encoding(rows["text"], part)
            yield rows


def _read_files(parts: Iterable[Part], order_column: str | None) -> Iterator[Iterable[pl.DataFrame]]:
    """Yield the frames of each of `parts`, or of a run of small text files."""
    readers = _READERS | {"table": partial(tabular.read_tabular, order_column=order_column)}
    for name, group in groupby(parts, lambda part: part.format):
        run = list(group)
        if name == "pdf":
            # PDFs are decoded in parallel, so they are requested together.
            books = zip(run, plain.read_pdfs(run), strict=True)
            yield from (_finish_frames([rows], part) for part, rows in books)
            continue
        for item in merge_small_files(run, BATCH_BYTES // 8) if name == "text" else run:
            yield _finish_frames(readers[name](item), item) if isinstance(item, Part) else [item]


def merge_small_files(parts: Sequence[Part], max_bytes: int) -> Iterator[Part | pl.DataFrame]:
    """Yield the text files `parts` in order, with each run of small plain ones replaced by its rows.

    The rows are those that `read_plain` gives, with their `file`. About `max_bytes` are read at a time.
    """
    run: list[Part] = []
    run_bytes = 0
    for part in parts:
        size = part.size
        is_small = 0 < size <= _MAX_FILE_BYTES and not part.path.name.lower().endswith(tuple(DECOMPRESSORS))
        if not is_small or run_bytes >= max_bytes:
            yield from _read_run(run)
            run, run_bytes = [], 0
        if is_small:
            run.append(part)
            run_bytes += size
        else:
            yield part
    yield from _read_run(run)


def _read_run(parts: list[Part]) -> Iterator[Part | pl.DataFrame]:
    """Yield the rows of `parts`, all of one source. One that needs more than splitting is not read."""
    if len(parts) < 2 or parts[0].options.format == "chat" or parts[0].options.wrapped:
        yield from parts
        return
    options, profile, blocks = parts[0].options, parts[0].profile, []
    for part in parts:
        with open_text(part.path, options.encoding) as file:
            blocks.append(file.read().removesuffix("\n") + "\n")
    part_indexes = np.repeat(np.arange(len(parts)), [block.count("\n") for block in blocks])
    text, index = pl.col("text"), pl.col("part")
    rows = (
        split_lines("".join(blocks), 1)
        .with_columns(part=part_indexes, file=pl.Series([part.name for part in parts]).gather(part_indexes))
        .with_columns(line=pl.col("line") - pl.col("line").first().over(index) + 1)
        .filter(text.str.contains(r"\S"))
    )
    is_book = ~plain.is_sentence_list(text).over(index) if options.continuous is None else options.continuous
    rows = rows.with_columns(continuous=is_book)
    is_suspect = find_suspect_lines(rows["text"], profile) | rows["text"].str.contains(POSSIBLE_DAMAGE)
    is_suspect |= find_entry_candidates(rows["text"])
    suspects = set(rows["part"].filter(is_suspect))
    with_symbols = set(rows["part"].filter(find_symbol_lines(rows["text"], profile)))

    def is_plain(part_index: int) -> bool:
        block = blocks[part_index]
        is_legacy = part_index in with_symbols and looks_legacy(block, profile)
        return not (
            part_index in suspects or is_legacy or (options.wrapped is None and plain.is_hard_wrapped(block))
        )

    offsets = np.searchsorted(rows["part"].to_numpy(), np.arange(len(parts) + 1)).tolist()
    rows = rows.drop("part")
    for are_plain, group in groupby(range(len(parts)), is_plain):
        first, *others = group
        stop = first + 1 + len(others)
        yield from [rows[offsets[first] : offsets[stop]]] if are_plain else parts[first:stop]
