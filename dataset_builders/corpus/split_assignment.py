"""Corpus-wide decisions, made from hashes alone: which duplicates are retained, and each row's split.

Each row samples a split from the hash of its text, or of its book's name. A cluster is held out only if all
its rows sample the same split. Sampling rates are computed per source, so adding a source never moves a row
out of training, except in `hold_out_books`. The splits of the previous version take precedence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl

from tiwizi.dataset_builders.corpus.batches import Batch, read_all_signatures
from tiwizi.dataset_builders.corpus.clustering import find_clusters, merge_clusters
from tiwizi.dataset_builders.corpus.deduplication import Duplicates, find_duplicates
from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    Mask,
    Signatures,
    combine_hashes,
    find_first_occurrences,
    hash_splitmix64,
    is_member,
    pack_hashes,
    unpack_hashes,
)
from tiwizi.dataset_builders.corpus.planning import BuildPlan, check_corpus_limits
from tiwizi.dataset_builders.corpus.publication import RowTerms, assign_terms
from tiwizi.dataset_builders.corpus.recipe import Splits
from tiwizi.dataset_builders.corpus.review_decisions import DROPPED_REASON, find_blocked_rows
from tiwizi.dataset_builders.corpus.versions import SPLIT_NAMES, TEST, TRAIN, VALIDATION, CorpusVersion
from tiwizi.licenses import is_noncommercial

_MIN_PASSAGE_WORDS = 50
"""A smaller passage or split would measure nothing."""
_MAX_SPLIT_FRACTION = 0.1
_MIN_FILL_RATIO = 0.25
"""A split with less than this fraction of its target size is filled from books."""
_MIN_BOOKS_PER_SPLIT = 8
_MAX_UNDIVIDED_WORDS = 200
"""A book this short is held out whole even if that leaves a split with fewer books."""
_MAX_SHARED_FRACTION = 0.3
_PASSAGE_CENTERS = {VALIDATION: 1 / 3, TEST: 2 / 3}
"""As fractions of a book's length. Its first and last pages are not prose."""


def hold_out_books(
    splits: Indexes,
    index: pl.DataFrame,
    clusters: Indexes,
    settings: Splits,
    get_text_clusters: Callable[[], Indexes],
) -> Indexes:
    """Return `splits` with the held-out ones filled from books.

    Books share stock sentences, so a corpus of books is mostly one cluster, which goes to train. A split that
    is then nearly empty, or mostly one book, takes some short books and a passage of each long one.

    Args:
        splits: the split of each row.
        index: the `document_key`, `word_count` and flags of each row. Only `is_new` rows move.
        clusters: the clusters that determined `splits`.
        settings: the fraction of each split.
        get_text_clusters: returns clusters that ignore books. A line with a variant outside the selection
            stays in train.
    """
    splits = splits.copy()
    books, is_retained, is_new = (
        index[name].to_numpy() for name in ("document_key", "is_retained", "is_new")
    )
    is_ocr = index["is_ocr"].to_numpy()
    # Held-out terms are in other configs, so they do not fill a split of the prose.
    word_counts = index["word_count"].to_numpy().astype(np.int64) * (
        is_retained & ~index["is_term"].to_numpy()
    )
    for split, fraction in ((TEST, settings.test), (VALIDATION, settings.validation)):
        target_words = min(fraction, _MAX_SPLIT_FRACTION) * word_counts.sum()
        if target_words < _MIN_PASSAGE_WORDS or not books.any():
            continue
        max_book_words = min(2 * target_words, max(target_words / _MIN_BOOKS_PER_SPLIT, _MAX_UNDIVIDED_WORDS))
        dominant = _find_dominant_cluster(np.flatnonzero(splits == split), books, word_counts, clusters)
        if word_counts[dominant].sum() > max_book_words and is_new[dominant].all():
            splits[dominant] = TRAIN
        elif word_counts[splits == split].sum() >= _MIN_FILL_RATIO * target_words:
            continue
        is_movable = is_retained & is_new & (books != 0) & (splits == TRAIN)
        # Recognition errors would distort a score, so scans are held out only if they are most of the text.
        if 2 * word_counts[is_movable & is_ocr].sum() < word_counts[is_movable].sum():
            is_movable &= ~is_ocr
        if not is_movable.any():
            continue
        text_clusters = get_text_clusters()
        if not len(rows := np.flatnonzero(is_movable & _is_in_unique_book(index, text_clusters))):
            continue
        candidates = pl.DataFrame(
            {"row": rows, "book": hash_splitmix64(books[rows]), "size": word_counts[rows]}
        )
        missing_words = target_words - word_counts[splits == split].sum()
        selected = _select_rows(candidates, missing_words, max_book_words, _PASSAGE_CENTERS[split])
        is_outside = is_retained & (splits != split)
        is_outside[selected] = False
        splits[selected[~np.isin(text_clusters[selected], text_clusters[is_outside])]] = split
    return splits


def _find_dominant_cluster(rows: Indexes, books: Indexes, word_counts: Indexes, clusters: Indexes) -> Indexes:
    """Return those of `rows` in the cluster of a book that has most of their words, if there is one."""
    book_rows = rows[books[rows] != 0]
    _, first_indexes, book_indexes = np.unique(books[book_rows], return_index=True, return_inverse=True)
    is_dominant = 2 * np.bincount(book_indexes, word_counts[book_rows]) > word_counts[rows].sum()
    return rows[np.isin(clusters[rows], clusters[book_rows[first_indexes[is_dominant]]])]


def _is_in_unique_book(index: pl.DataFrame, clusters: Indexes) -> Mask:
    """A book that shares much with other text has another edition there, so its other lines would leak."""
    book, word_count = pl.col("document_key"), pl.col("word_count").cast(pl.Int64) * pl.col("is_eligible")
    rows = index.with_columns(cluster=clusters).with_columns(is_shared=book.n_unique().over("cluster") > 1)
    is_unique = (word_count * pl.col("is_shared")).sum() <= _MAX_SHARED_FRACTION * word_count.sum()
    return rows.select(is_unique.over(book)).to_series().to_numpy()


def _select_rows(rows: pl.DataFrame, target_words: float, max_book_words: float, center: float) -> Indexes:
    """Select about `target_words` of `rows`: books of up to `max_book_words`, and passages of the others.

    Each book has a quota in proportion to its size. Those that cannot give just their quota, being short,
    pool their quotas, which the first of them in hash order fill.
    """
    size, total, length, quota, is_pooled = map(pl.col, ("size", "total", "length", "quota", "is_pooled"))
    is_short = total <= max_book_words
    books = (
        rows.group_by("book")
        .agg(total=size.sum())
        .sort("book")
        .with_columns(quota=total * min(target_words / max(int(rows["size"].sum()), 1), _MAX_SPLIT_FRACTION))
        .with_columns(
            length=pl.when(is_short).then(total).otherwise(quota.clip(_MIN_PASSAGE_WORDS)),
            is_pooled=is_short | (quota < _MIN_PASSAGE_WORDS),
        )
        .filter(~is_pooled | ((length * is_pooled).cum_sum() - length < (quota * is_pooled).sum()))
    )
    distance = (size.cum_sum().over("book") - size / 2 - center * total).abs()
    selected = rows.join(books, on="book", maintain_order="left").filter(is_short | (distance <= length / 2))
    return selected["row"].to_numpy()


EXCLUDED = len(SPLIT_NAMES)
"""The split of a row that would leak in any split."""
UNASSIGNED = -1

_MAX_RATE_MULTIPLIER = 5
"""So that a few sentences beside many books are not all held out to make up the books' fraction."""
_MAX_CLUSTER_FRACTION = 0.2
"""Of a source's words, for a held-out cluster: a source of few books must still be trained on."""
_MAX_CLUSTER_GROWTH = 5
"""The number of rows by which the new rows of a held-out cluster may outnumber its pinned rows."""
_CHAT_BLOCK_PERIOD, _CHAT_VALIDATION_BLOCK = 20, 3


@dataclass(frozen=True)
class RowAssignments:
    """The result of `deduplicate_and_split`. Each array has an entry for each row of the corpus."""

    keys: Hashes
    terms: RowTerms
    duplicates: Duplicates
    clusters: Indexes
    """The first row of each row's cluster, or -1 for a singleton."""
    splits: Indexes
    settings: Splits

    def annotate_batch(self, batch: Batch) -> pl.DataFrame:
        """Read the rows of `batch` and add their assignments. `reason` is null for a row in some config."""
        span, rows = batch.span, batch.read_rows()
        retained_rows, clusters = self.duplicates.retained_rows[span], self.clusters[span]
        inputs, input_indexes = self.terms.inputs, self.terms.input_indexes
        names = pl.Series([source.name for source in inputs])
        names = names.cast(pl.Enum(names))
        # A corpus with only non-commercial text keeps it in the default configs.
        is_noncommercial_input = pl.Series([is_noncommercial(source.licence) for source in inputs])
        is_separated = is_noncommercial_input & (not is_noncommercial_input.all())
        rows = rows.with_columns(
            input_index=input_indexes[span],
            source=names.gather(input_indexes[span]),
            licence="license",
            noncommercial=is_separated.gather(input_indexes[span]),
            is_retained=retained_rows == np.arange(span.start, span.stop),
            is_retained_pair=self.duplicates.is_retained_pair[span],
            retained_key=self.keys[retained_rows],
            retained_source=names.gather(input_indexes[retained_rows]),
            similarity=pl.Series(self.duplicates.similarities[span], nan_to_null=True),
            cluster=self.keys[clusters] * (clusters >= 0),
            split=self.splits[span],
        )
        is_duplicate = ~pl.col("is_retained") & ~pl.col("is_retained_pair")
        conditions = {
            DROPPED_REASON: pl.lit(pl.Series(self.duplicates.is_dropped[span])),
            "variant_of_held_out": pl.col("split") == EXCLUDED,
            "duplicate": is_duplicate & (pl.col("retained_key") == pl.col("key")),
            "duplicate_passage": is_duplicate & pl.col("similarity").is_null(),
            "near_duplicate": is_duplicate,
        }
        reasons = pl.Enum(sorted({*rows["reason"].unique().drop_nulls(), *conditions}))
        reason = pl.coalesce(
            pl.col("reason").cast(reasons),
            *(pl.when(condition).then(pl.lit(name, reasons)) for name, condition in conditions.items()),
        )
        if rows["chat"].any():
            chat_split = _build_chat_split_expression(self.settings)
            rows = rows.with_columns(split=pl.when("chat").then(chat_split).otherwise("split"))
        return self._shorten_rows(rows.with_columns(reason=reason), span)

    def _shorten_rows(self, rows: pl.DataFrame, span: slice) -> pl.DataFrame:
        """Remove duplicate passages from the `rows` at `span`. Add their `words` and `repeated_words`."""
        shortened = self.duplicates.shortened.filter(pl.col("row").is_between(span.start, span.stop, "left"))
        shortened = shortened.with_columns(pl.col("row") - span.start)
        shortened = shortened.filter(rows["reason"].gather(shortened["row"]).is_null())
        original_counts = _count_spaced_words(rows["text"])
        counts = original_counts.clone().scatter(shortened["row"], _count_spaced_words(shortened["text"]))
        texts = (
            rows["text"].clone().scatter(shortened["row"], shortened["text"]) if shortened.height else "text"
        )
        return rows.with_columns(
            text=texts,
            words=counts,
            repeated_words=original_counts - counts,
            is_redacted=rows["is_redacted"].clone().scatter(shortened["row"], False),
        )


def _count_spaced_words(texts: pl.Series) -> pl.Series:
    return texts.str.count_matches(" ", literal=True) + texts.str.count_matches("\n+") + (texts != "")


def deduplicate_and_split(
    plan: BuildPlan, batches: Sequence[Batch], previous: CorpusVersion | None
) -> RowAssignments:
    """Deduplicate and split the rows of `batches` as `plan` specifies, keeping the splits of `previous`."""
    index = _load_index(batches)
    index = index.with_columns(is_blocked=find_blocked_rows(plan.decisions, index))
    previous = None if plan.recipe.splits.redraw else previous
    terms = assign_terms(plan.sources, batches)
    stored_keys = previous.splits["key"].to_numpy() if previous else np.empty(0, np.uint64)
    duplicates = find_duplicates(index, batches, plan, terms, stored_keys)
    retained_rows, settings = duplicates.retained_rows, plan.recipe.splits

    def read_signatures() -> Signatures:
        # A duplicate's signatures pass to its retained row, so a book stays with its deduplicated lines.
        return ((retained_rows[rows], hashes) for rows, hashes in read_all_signatures(batches))

    def read_text_signatures() -> Signatures:
        return _remove_document_signatures(read_signatures(), index)

    is_distinct, clusters = _cluster_within_sources(index, batches)
    sampled_splits = _sample_splits(index, is_distinct, clusters, settings)
    clusters = merge_clusters(clusters, retained_rows)
    if len(plan.sources) > 1:
        clusters = find_clusters(clusters, read_signatures())
    splits = _resolve_cluster_splits(sampled_splits, clusters)
    is_retained = retained_rows == np.arange(index.height)
    is_new = np.ones(index.height, bool)
    if previous:
        # A corpus among the sources contributes its splits, with lower precedence than `previous`.
        locations = [source.corpus_location for source in plan.sources]
        imported = [CorpusVersion.open(location) for location in locations if location]
        history = pl.concat(version.split_history for version in [previous, *imported])
        pinned = _find_pinned_splits(index, retained_rows, previous.splits)
        historical = _find_pinned_splits(index, retained_rows, history.unique("key", keep="first"))
        pinned, is_conflict = _restore_historical_splits(pinned, historical, read_text_signatures)
        splits = _apply_pinned_splits(splits, pinned, clusters, is_retained, read_text_signatures())
        splits[is_conflict] = EXCLUDED
        is_new = pinned == UNASSIGNED
    splits = hold_out_books(
        splits,
        index.with_columns(is_retained=pl.col("is_eligible") & pl.Series(is_retained), is_new=is_new),
        clusters,
        settings,
        cache(lambda: find_clusters(retained_rows, read_text_signatures())),
    )[retained_rows]

    cluster_sizes = np.bincount(clusters[is_retained], minlength=index.height)
    clusters[cluster_sizes[clusters] < 2] = -1
    return RowAssignments(index["key"].to_numpy(), terms, duplicates, clusters, splits, settings)


def _load_index(batches: Sequence[Batch]) -> pl.DataFrame:
    """Load the numeric columns of all rows. Rejected rows and chat messages are not `is_eligible`."""
    check_corpus_limits(row_count=batches[-1].span.stop)
    columns = ["key", "pair_key", "document_key", "word_count", "is_dropped", "is_edited"]
    is_eligible = pl.col("reason").is_null() & ~pl.col("chat")
    frames = (
        batch.read_rows([*columns, "reason", "chat", "chat_spelling", "is_term", "ocr_confidence"]).select(
            *columns,
            "is_term",
            is_eligible=is_eligible,
            is_prose=is_eligible & ~pl.col("chat_spelling") & ~pl.col("is_term") & (pl.col("word_count") > 0),
            is_ocr=pl.col("ocr_confidence").is_not_null(),
            source=pl.lit(batch.source_index, pl.UInt32),
        )
        for batch in batches
    )
    return pl.concat(frames, rechunk=True)


def _cluster_within_sources(index: pl.DataFrame, batches: Sequence[Batch]) -> tuple[Mask, Indexes]:
    """Return which rows are the first with their text, and the clusters, treating each source separately."""
    sources, is_eligible = index["source"].to_numpy(), index["is_eligible"].to_numpy()
    rows = np.flatnonzero(is_eligible).astype(np.int32)
    first_rows = np.arange(index.height, dtype=np.int32)
    first_rows[rows] = find_first_occurrences(combine_hashes(index["key"].to_numpy(), sources)[rows], rows)
    salts = hash_splitmix64(np.arange(sources[-1] + 1))
    salted = ((rows, hashes ^ salts[sources[rows]]) for rows, hashes in read_all_signatures(batches))
    return (first_rows == np.arange(index.height)) & is_eligible, find_clusters(first_rows, salted)


def _remove_document_signatures(signatures: Signatures, index: pl.DataFrame) -> Signatures:
    """Yield `signatures` without those that only identify a row's book."""
    documents = hash_splitmix64(index["document_key"].unique().to_numpy())
    truncated = unpack_hashes(pack_hashes(documents, np.zeros(len(documents), np.int32)))[0]
    for rows, hashes in signatures:
        is_text = ~is_member(hashes, truncated)
        yield rows[is_text], hashes[is_text]


def _sample_splits(index: pl.DataFrame, is_distinct: Mask, clusters: Indexes, settings: Splits) -> Indexes:
    """Return a split index for each row, from the hash of its document key or its text.

    `clusters` are those within each source. A cluster with several hash values nearly always goes to train,
    so the sampling rate of the other rows is raised to reach the fraction in `settings`. A cluster of over
    twice that fraction would overfill its split, and goes to train.
    """
    documents, sources = index["document_key"].to_numpy(), index["source"].to_numpy()
    hashes = hash_splitmix64(np.where(documents != 0, documents, index["key"].to_numpy()))
    has_single_hash = np.bincount(clusters, hashes != hashes[clusters])[clusters] == 0
    word_counts = index["word_count"].to_numpy() * is_distinct
    weights = (
        np.bincount(clusters, word_counts)[clusters] / np.bincount(sources, word_counts).clip(1)[sources]
    )
    splits = np.full(index.height, TRAIN, np.int8)
    # From opposite ends of the hash range, so that changing one fraction does not affect the other split.
    for split, fraction, values in (
        (VALIDATION, settings.validation, hashes),
        (TEST, settings.test, ~hashes),
    ):
        fits = weights <= min(2 * fraction, _MAX_CLUSTER_FRACTION)
        available_counts = np.bincount(sources, is_distinct & has_single_hash & fits).clip(1)
        multipliers = np.minimum(np.bincount(sources, is_distinct) / available_counts, _MAX_RATE_MULTIPLIER)
        thresholds = (np.minimum(fraction * multipliers, 0.5) * 2**64).astype(np.uint64)
        splits[fits & (values < thresholds[sources])] = split
    return splits


def _find_common_splits(splits: Indexes, clusters: Indexes) -> Indexes:
    """Return, for each row, the split of all assigned rows of its cluster; `UNASSIGNED` if they differ."""
    common = np.full(len(splits), UNASSIGNED, np.int8)
    is_assigned = splits != UNASSIGNED
    common[clusters[is_assigned]] = splits[is_assigned]
    common[clusters[is_assigned & (common[clusters] != splits)]] = UNASSIGNED
    return common[clusters]


def _resolve_cluster_splits(splits: Indexes, clusters: Indexes) -> Indexes:
    """Give each of `clusters` the common split of its rows, or `TRAIN` if their `splits` differ."""
    return np.maximum(_find_common_splits(splits, clusters), np.int8(TRAIN))


def _build_chat_split_expression(settings: Splits) -> pl.Expr:
    """Assign chat blocks by the number that ends their name, so that a short chat also has one held out."""
    number = pl.col("document").cast(pl.String).str.extract(r"(\d+)$").cast(pl.Int64, strict=False)
    phase = number % _CHAT_BLOCK_PERIOD
    return (
        pl.when((phase == _CHAT_VALIDATION_BLOCK) & (settings.validation > 0))
        .then(VALIDATION)
        .when((phase == _CHAT_VALIDATION_BLOCK + _CHAT_BLOCK_PERIOD // 2) & (settings.test > 0))
        .then(TEST)
        .otherwise(TRAIN)
        .cast(pl.Int8)
    )


def _find_pinned_splits(index: pl.DataFrame, retained_rows: Indexes, splits: pl.DataFrame) -> Indexes:
    """Look up each retained row in `splits`, or else the near-duplicate that it replaces."""
    matched = index.select("key").join(splits, on="key", how="left", maintain_order="left")
    own = matched["split"].fill_null(UNASSIGNED).to_numpy(writable=True)
    own[~index["is_eligible"].to_numpy()] = UNASSIGNED
    pinned = np.full(index.height, UNASSIGNED, np.int8)
    pinned[retained_rows[own >= TRAIN]] = own[own >= TRAIN]
    has_own = (own >= TRAIN) & (retained_rows == np.arange(index.height))
    pinned[has_own] = own[has_own]
    return pinned


def _restore_historical_splits(
    pinned: Indexes, historical: Indexes, read_text_signatures: Callable[[], Signatures]
) -> tuple[Indexes, Mask]:
    """Extend `pinned` with the `historical` splits of rows that the previous version lacked.

    Also return the restored rows that would leak: in their absence, a variant was assigned another split.
    """
    is_restored = (pinned == UNASSIGNED) & (historical != UNASSIGNED)
    is_conflict = np.zeros(len(pinned), bool)
    for split in (TRAIN, VALIDATION, TEST) if is_restored.any() else ():
        is_conflict |= (
            is_restored & (historical != split) & _find_neighbors(pinned == split, read_text_signatures())
        )
    return np.where(is_restored & ~is_conflict, historical, pinned), is_conflict


def _apply_pinned_splits(
    splits: Indexes, pinned: Indexes, clusters: Indexes, is_retained: Mask, text_signatures: Signatures
) -> Indexes:
    """Override `splits` with `pinned`, and give each new row the split of its cluster's pinned rows.

    New rows can connect clusters of different splits, or outnumber a held-out one, as a book does that quotes
    a held-out line. They then go to train, except those that share one of `text_signatures` with a held-out
    row: these would leak in any split, and are `EXCLUDED`.
    """
    is_pinned = pinned != UNASSIGNED
    common = _find_common_splits(pinned, clusters)
    pinned_counts, new_counts = (
        np.bincount(clusters, mask & is_retained)[clusters] for mask in (is_pinned, ~is_pinned)
    )
    is_outnumbered = (common > TRAIN) & (new_counts > pinned_counts + _MAX_CLUSTER_GROWTH)
    is_conflict = (pinned_counts > 0) & ((common == UNASSIGNED) | is_outnumbered)
    splits = np.select([is_pinned, is_conflict, pinned_counts > 0], [pinned, np.int8(TRAIN), common], splits)
    if is_conflict.any():
        splits[_find_neighbors(is_conflict & (pinned > TRAIN), text_signatures) & ~is_pinned] = EXCLUDED
    return splits


def _find_neighbors(mask: Mask, signatures: Signatures) -> Mask:
    """Return the rows that share one of `signatures` with a row in `mask`."""
    is_neighbor = np.zeros(len(mask), bool)
    for rows, hashes in signatures:
        is_neighbor[rows[is_member(hashes, hashes[mask[rows]])]] = True
    return is_neighbor
