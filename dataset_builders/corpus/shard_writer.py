"""Writing each row to the shards of its configs, or to the local log of rejected rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from tiwizi.dataset_builders.corpus.deduplication import DUPLICATE_REASONS
from tiwizi.dataset_builders.corpus.documents import count_document_words
from tiwizi.dataset_builders.corpus.hashing import combine_hashes, format_ids, hash_texts
from tiwizi.dataset_builders.corpus.planning import BuildPlan
from tiwizi.dataset_builders.corpus.publication import (
    mark_publishable,
    redact_document_names,
    redact_for_release,
)
from tiwizi.dataset_builders.corpus.versions import SPLIT_NAMES
from tiwizi.dataset_builders.sources import FetchedSource
from tiwizi.manifest import LOCAL_PREFIX, Input
from tiwizi.normalize import ChatRespeller
from tiwizi.pii_redaction import REDACTION_KINDS
from tiwizi.release import ReleaseWriter
from tiwizi.sentences import split_sentence_column

REJECTED_DIRECTORY = LOCAL_PREFIX + "rejected"
CLUSTERS_DIRECTORY = LOCAL_PREFIX + "clusters"
SHARD_BYTES = 96 << 20
_ROW_OVERHEAD_BYTES = 160  # The memory that a row's other columns take.
_COMPACTED_COLUMNS = pl.selectors.enum() | pl.selectors.by_dtype(pl.Null)
_PROVENANCE_COLUMNS = [
    *("source", "document", "licence", "url", "author", "language", "language_score"),
    *("page", "kind", "ocr_confidence"),
]
_KEPT_COLUMNS = [
    *("text", "translation", "translation_language", *_PROVENANCE_COLUMNS, *REDACTION_KINDS),
    *("retained_key", "pair_key", "cluster", "split", "input_index", "words", "repeated_words"),
    *("is_retained", "is_retained_pair", "is_shortened", "is_term", "chat", "chat_spelling"),
    *("publishable", "noncommercial", "is_redacted"),
]
_LOGGED_COLUMNS = [
    *("reason", "text", "translation", "source", "file", "line", "url", "language", "language_score"),
    *("document", "page", "kind", "ocr_confidence"),
]
_DUPLICATE_COLUMNS = ["key", "retained_key", "retained_source", "similarity"]
_SENTENCE_COLUMNS = ["source", "document", "licence", "url", "author", "page", "ocr_confidence"]
_UNPAIRED_MARKS = [r"^[-–—•] *(\D)", "^« *([^«»]*)$", "^“ *([^“”]*)$", "^([^«»]*?) *»$", "^([^“”]*?) *”$"]
"""A dash that opens a line of dialogue, and a quotation mark whose partner is in another sentence."""


@dataclass
class InputStatistics:
    """Row counts for one input of the release."""

    input: Input
    source_name: str
    """The recipe's name for the source, which has several inputs if its rows differ in license or privacy."""
    read_count: int = 0
    kept_count: int = 0
    word_count: int = 0
    shortened_count: int = 0
    rejections: Counter[str] = field(default_factory=Counter)
    redactions: Counter[str] = field(default_factory=Counter)

    def update(self, kept: pl.DataFrame, reasons: pl.Series) -> None:
        """Count the `kept` rows of a batch, and the `reasons` of its rejected rows."""
        self.read_count += kept.height + len(reasons)
        self.kept_count += kept.height
        self.word_count += int(kept["words"].filter(kept["is_retained"]).sum())
        self.shortened_count += int(kept["is_shortened"].sum())
        self.rejections.update(dict(reasons.value_counts().iter_rows()))
        self.redactions.update({kind: int(kept[kind].sum()) for kind in REDACTION_KINDS})


class _ShardBuffer:
    """Calls `write` for every `SHARD_BYTES` of rows. Shard boundaries do not depend on batch boundaries."""

    def __init__(self, write: Callable[[pl.DataFrame], None]) -> None:
        self._write = write
        self._frames: list[pl.DataFrame] = []
        self._byte_count = 0

    def add(self, rows: pl.DataFrame) -> None:
        ends = (
            rows["text"].str.len_bytes().cast(pl.Int64) + _ROW_OVERHEAD_BYTES
        ).cum_sum() + self._byte_count
        row_count = ends.search_sorted(SHARD_BYTES) + 1
        if not rows.is_empty():
            self._frames.append(rows[:row_count])
            self._byte_count = ends[-1]
        if self._byte_count >= SHARD_BYTES:
            self.flush()
            self.add(rows[row_count:])

    def flush(self) -> None:
        if self._frames:
            self._write(pl.concat(rows.cast({_COMPACTED_COLUMNS: pl.String}) for rows in self._frames))
        self._frames, self._byte_count = [], 0


class _SentenceSpool:
    """Keeps the sentences of all batches in `directory`, until it is known which copy of each is retained."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._paths: list[Path] = []

    def add(self, rows: pl.DataFrame) -> None:
        """Add the sentences of `rows`."""
        row_indexes, texts = split_sentence_column(rows["text"])
        is_row = (np.bincount(row_indexes) == 1)[row_indexes] & (rows["repeated_words"] == 0).to_numpy()[
            row_indexes
        ]
        # A sentence that is also a row has that row's split. Any other is held out only if never trained on.
        ranks = (8 * ~rows["publishable"].to_numpy() + rows["split"].to_numpy())[row_indexes] + 4 * ~is_row
        if 2 * is_row.sum() < len(texts):
            # Long rows repeat many sentences, and this is cheaper than computing their keys.
            is_first = pl.Series(combine_hashes(texts.hash().to_numpy(), ranks)).is_first_distinct()
            texts, firsts = texts.filter(is_first), is_first.arg_true().to_numpy()
            row_indexes, is_row, ranks = row_indexes[firsts], is_row[firsts], ranks[firsts]
        keys = rows["retained_key"].to_numpy()[row_indexes]
        keys[~is_row] = hash_texts(texts.filter(~is_row))
        if len(indexes := texts.str.contains(r"^[-–—•«“]|[»”]$").arg_true()):
            stripped = texts.gather(indexes)
            for pattern in _UNPAIRED_MARKS:
                stripped = stripped.str.replace(pattern, "${1}")
            texts = texts.scatter(indexes, stripped)
        sentences = rows.select(*_SENTENCE_COLUMNS, "split", "publishable")[row_indexes]
        sentences = sentences.with_columns(text=texts, key=keys, rank=ranks.astype(np.int8))
        self._paths.append(self._directory / f"sentences-{len(self._paths)}.arrow")
        sentences.filter(texts.str.contains(r"\p{L}")).write_ipc(self._paths[-1])

    def read_distinct(self) -> Iterator[pl.DataFrame]:
        """Yield the added sentences in order, without duplicates."""
        if not self._paths:
            return
        index = pl.concat(pl.read_ipc(path, columns=["key", "rank"]) for path in self._paths)
        order = np.argsort(index["rank"].to_numpy(), kind="stable")
        is_retained, offset = np.empty(index.height, bool), 0
        is_retained[order] = index["key"].gather(order).is_first_distinct().to_numpy()
        for path in self._paths:
            sentences = pl.read_ipc(path)
            retained = sentences.filter(is_retained[offset : offset + sentences.height])
            offset += sentences.height
            ids = format_ids(retained["key"].to_numpy()).alias("id")
            yield retained.select(ids, "text", *_SENTENCE_COLUMNS, "split", "publishable")


class ShardWriter:
    """Writes the rows of `plan` to `release`. Their column `input_index` refers to `inputs`."""

    def __init__(
        self, plan: BuildPlan, inputs: Sequence[Input], release: ReleaseWriter, scratch_directory: Path
    ) -> None:
        self.document_counts: list[pl.DataFrame] = []
        self._sentences = _SentenceSpool(scratch_directory)
        self._sources, self._inputs, self._release = plan.sources, inputs, release
        self._respeller = (
            ChatRespeller(plan.profile) if plan.recipe.respell and plan.profile.chat_spelling else None
        )
        self._buffers: dict[tuple[str, int, bool], _ShardBuffer] = {}
        self._rejected = _ShardBuffer(partial(_write_local_shard, release.directory / REJECTED_DIRECTORY))
        self._clusters = _ShardBuffer(partial(_write_local_shard, release.directory / CLUSTERS_DIRECTORY))
        self._statistics: dict[str, InputStatistics] = {}

    def add_rows(self, rows: pl.DataFrame, fetched: FetchedSource) -> None:
        """Write `rows`, an annotated batch of the source `fetched`."""
        rows = mark_publishable(rows, self._inputs)
        self.document_counts.append(count_document_words(rows))
        kept = redact_for_release(rows.select(_KEPT_COLUMNS).filter(rows["reason"].is_null()))
        rejected = rows.select(*_LOGGED_COLUMNS, *_DUPLICATE_COLUMNS, "input_index").drop_nulls("reason")
        for noncommercial in kept["noncommercial"].unique():
            group, suffixes = kept.filter(noncommercial=noncommercial), ["noncommercial"] * noncommercial
            for config, members in self._split_into_configs(group, suffixes):
                self._add_to_config(config, members)
        self._rejected.add(_build_rejection_log(rejected))
        clustered = kept.filter("is_retained", pl.col("cluster") != 0)
        ids = {"cluster": clustered["cluster"], "id": clustered["retained_key"]}
        self._clusters.add(
            clustered.select(*(format_ids(keys.to_numpy()).alias(name) for name, keys in ids.items()), "text")
        )
        for index in rows["input_index"].unique():
            source = self._inputs[index]
            statistics = self._statistics.setdefault(source.name, InputStatistics(source, fetched.name))
            reasons = rejected["reason"].filter(rejected["input_index"] == index)
            statistics.update(kept.filter(input_index=index), reasons)

    def finish(self) -> list[InputStatistics]:
        """Flush all shards, and return the statistics of each input in recipe order."""
        self._flush_buffers()
        for sentences in self._sentences.read_distinct():
            self._add_to_config("sentences", sentences)
        self._flush_buffers()
        self._release.shards.sort(key=lambda shard: shard.path)
        entries = [self._statistics[name] for name in sorted(self._statistics)]
        statistics = []
        for source in self._sources:
            own_entries = [entry for entry in entries if entry.source_name == source.name]
            statistics += own_entries or [InputStatistics(source.input, source.name)]
        return statistics

    def _flush_buffers(self) -> None:
        for buffer in [*self._buffers.values(), self._rejected, self._clusters]:
            buffer.flush()

    def _split_into_configs(
        self, rows: pl.DataFrame, suffixes: list[str]
    ) -> Iterator[tuple[str, pl.DataFrame]]:
        texts, pairs = rows.filter("is_retained"), rows.filter("is_retained_pair")
        texts = texts.with_columns(id=format_ids(texts["retained_key"].to_numpy()))
        columns = ["id", "text", *_PROVENANCE_COLUMNS, "split", "publishable"]
        for config, flag in (
            ("conversations", "chat"),
            ("words", "is_term"),
            ("chat_spelling", "chat_spelling"),
        ):
            if texts[flag].any():
                yield "_".join([config, *suffixes]), texts.filter(flag).select(columns)
                texts = texts.filter(~pl.col(flag))
        yield "_".join(suffixes) or "default", texts.select(columns)
        if not suffixes and texts.height:
            self._sentences.add(texts.filter(pl.col("kind").ne_missing("note")))
            if self._respeller:
                yield (
                    "respelt",
                    texts.select(columns).with_columns(text=self._respeller.column(texts["text"])),
                )

        pairs = pairs.with_columns(id=format_ids(pairs["pair_key"].to_numpy()))
        groups = pairs.partition_by("translation_language", "chat_spelling", as_dict=True)
        for (language, in_chat_spelling), group in groups.items():
            qualifiers = [re.sub(r"[\W_]+", "-", language), *["chat_spelling"] * in_chat_spelling, *suffixes]
            config = "_".join(["parallel", *qualifiers])
            yield config, group.select("id", "text", "translation", "translation_language", *columns[2:])

    def _add_to_config(self, config: str, rows: pl.DataFrame) -> None:
        parts = rows.partition_by("split", "publishable", as_dict=True, include_key=False)
        for (split, publishable), part in parts.items():
            write = partial(
                self._release.add_shard, config=config, split=SPLIT_NAMES[split], publishable=publishable
            )
            self._buffers.setdefault((config, split, publishable), _ShardBuffer(write)).add(part)


def _build_rejection_log(rejected: pl.DataFrame) -> pl.DataFrame:
    is_duplicate = pl.col("reason").is_in(DUPLICATE_REASONS)
    return redact_document_names(rejected).select(
        *_LOGGED_COLUMNS,
        id=format_ids(rejected["key"].to_numpy()),
        duplicate_of=pl.when(is_duplicate).then(format_ids(rejected["retained_key"].to_numpy())),
        kept_in=pl.when(is_duplicate).then("retained_source"),
        similarity=pl.when(is_duplicate).then("similarity"),
    )


def _write_local_shard(directory: Path, rows: pl.DataFrame) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    shard_index = len(list(directory.iterdir()))
    rows.rechunk().write_parquet(
        directory / f"{shard_index:05d}.parquet", compression="lz4", statistics=False
    )
