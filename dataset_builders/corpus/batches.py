"""On-disk storage of preprocessed rows, so that memory holds one batch of text and a few numbers per row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    Mask,
    ShingleSets,
    compute_offsets,
    expand_ranges,
    pack_hashes,
    truncate_hashes,
    unpack_hashes,
)

_PARTITION_BITS = 6
_PARTITION_COUNT = 1 << _PARTITION_BITS
_ROWS_FILE = "rows.arrow"
_CATEGORICAL_COLUMNS = [
    *("document", "file", "language", "translation_language", "reason", "license"),
    *("kind", "title", "decoding"),
]


class BatchWriter:
    """Writes a batch to `directory`. Signatures and shingles refer to its distinct texts, indexed from 0."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self._directory = directory
        self._partitions: list[list[Hashes]] = [[] for _ in range(_PARTITION_COUNT)]

    def _append_array(self, name: str, values: NDArray[Any]) -> None:
        with (self._directory / name).open("ab") as file:
            file.write(values.data)

    def add_signatures(self, text_indexes: Indexes, hashes: Hashes) -> None:
        # Equal signatures have equal high bits, so each partition can be matched independently.
        partitions = (hashes >> np.uint64(64 - _PARTITION_BITS)).astype(np.uint8)
        # 44 bits remain. A rare collision only prevents a row from being held out.
        records = pack_hashes(hashes, text_indexes).take(np.argsort(partitions, kind="stable"))
        offsets = compute_offsets(np.bincount(partitions, minlength=_PARTITION_COUNT))
        for buffer, part in zip(self._partitions, np.split(records, offsets[1:-1]), strict=True):
            buffer.append(part)

    def add_shingles(self, text_offset: int, sets: ShingleSets) -> None:
        """Append `sets`, whose row 0 is the text at `text_offset`."""
        self._append_array(
            "documents", np.column_stack([sets.rows + text_offset, sets.sizes]).astype(np.int32)
        )
        self._append_array("shingles", sets.shingles)

    def add_words(self, hashes: Hashes) -> None:
        """Append the `hashes` of the next texts' words. The column `word_offset` is an index into them."""
        self._append_array("words", truncate_hashes(hashes))

    def finish(self, rows: pl.DataFrame, representatives: Indexes) -> None:
        """Write `rows`. `representatives` has a row index for each text, or -1 if none is eligible."""
        for partition, buffer in enumerate(self._partitions):
            self._append_array(f"signatures-{partition}", np.concatenate(buffer))
        self._append_array("representatives", representatives.astype(np.int32))
        # A string column takes 16 bytes per row even if it is null or has few distinct values.
        strings = rows.select(pl.col(pl.String))
        compact = rows.with_columns(
            pl.lit(None).alias(column.name) if column.null_count() == rows.height else _encode_as_enum(column)
            for column in strings
            if column.null_count() == rows.height or column.name in _CATEGORICAL_COLUMNS
        )
        compact.write_ipc(self._directory / _ROWS_FILE, record_batch_size=max(rows.height, 1))


def _encode_as_enum(column: pl.Series) -> pl.Series:
    """Encode the runs of `column`, which are far fewer than its rows."""
    lengths, values = column.rle().struct.unnest()
    encoded = values.cast(pl.Enum(values.unique().drop_nulls()))
    return encoded.gather(np.repeat(np.arange(len(values), dtype=np.uint32), lengths)).alias(column.name)


@dataclass(frozen=True)
class Batch:
    """A batch that `BatchWriter` wrote to `directory`."""

    directory: Path
    source_index: int
    span: slice
    """The indexes of its rows in the corpus."""

    def read_rows(self, columns: list[str] | None = None) -> pl.DataFrame:
        return pl.read_ipc(self.directory / _ROWS_FILE, columns=columns)

    @cached_property
    def _representatives(self) -> Indexes:
        rows = np.fromfile(self.directory / "representatives", np.int32)
        return np.where(rows < 0, rows, rows + self.span.start)

    def read_signatures(self, partition: int) -> tuple[Indexes, Hashes]:
        hashes, text_indexes = unpack_hashes(
            np.fromfile(self.directory / f"signatures-{partition}", np.uint64)
        )
        rows = self._representatives.take(text_indexes)
        is_eligible = rows >= 0
        return rows[is_eligible], hashes[is_eligible]

    def read_words(self, mask: Mask) -> NDArray[np.uint32]:
        """Read the word hashes of the rows in `mask`, which has an entry for each row of the batch."""
        starts, counts = (column.to_numpy()[mask] for column in self.read_rows(["word_offset", "word_count"]))
        return np.fromfile(self.directory / "words", np.uint32).take(expand_ranges(starts, counts)[1])

    def read_shingle_sets(self, mask: Mask) -> ShingleSets:
        """Read the shingles of the rows in `mask`, which has an entry for each row of the corpus."""
        text_indexes, sizes = np.fromfile(self.directory / "documents", np.int32).reshape(-1, 2).T
        rows = self._representatives[text_indexes]
        is_selected = (rows >= 0) & mask[rows]
        shingles = np.fromfile(self.directory / "shingles", np.uint64)
        return ShingleSets(rows[is_selected], sizes[is_selected], shingles[np.repeat(is_selected, sizes)])


def list_batches(chunks: Iterable[tuple[int, Path]]) -> list[Batch]:
    """List the batches of `chunks`, each given as its source index and its directory."""
    batches, start = [], 0
    for source_index, chunk_directory in chunks:
        for directory in sorted(chunk_directory.iterdir()):
            row_count = pl.scan_ipc(directory / _ROWS_FILE, glob=False).select(pl.len()).collect().item()
            batches.append(Batch(directory, source_index, slice(start, start + row_count)))
            start += row_count
    return batches


def gather_column(batches: Sequence[Batch], column: str, rows: Indexes) -> Iterator[tuple[slice, pl.Series]]:
    """Yield, for each batch that has some of the ascending `rows`, their slice and their `column`."""
    for batch in batches:
        first, last = np.searchsorted(rows, [batch.span.start, batch.span.stop])
        if first < last:
            values = batch.read_rows([column]).to_series()
            yield slice(first, last), values.gather(rows[first:last] - batch.span.start)


def read_values(batches: Sequence[Batch], column: str, rows: Indexes) -> list[Any]:
    """Return the value of `column` for each of the ascending `rows` of the corpus."""
    return [value for _, values in gather_column(batches, column, rows) for value in values.to_list()]


def read_all_signatures(batches: Sequence[Batch]) -> Iterator[tuple[Indexes, Hashes]]:
    """Yield the row indexes and signatures of `batches`, in partitions that share no signature."""
    for partition in range(_PARTITION_COUNT):
        rows, hashes = zip(*(batch.read_signatures(partition) for batch in batches), strict=True)
        yield np.concatenate(rows), np.concatenate(hashes)
