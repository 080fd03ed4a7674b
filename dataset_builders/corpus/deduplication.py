"""Exact and near-duplicate removal. The retained row is the publishable, most open, most trusted one.

The near-duplicate search is exact. Two shingle sets can reach the threshold only if they share one of their
rarest members (prefix filtering, with the positional bound of PPJoin), so no pair is missed, and boilerplate
that many documents share costs nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, product
from typing import cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tiwizi.dataset_builders.corpus.batches import Batch
from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    Mask,
    ShingleSets,
    TextBlock,
    compute_offsets,
    expand_ranges,
    find_first_occurrences,
    is_member,
    iterate_blocks,
)
from tiwizi.dataset_builders.corpus.passages import find_passage_duplicates
from tiwizi.dataset_builders.corpus.planning import BuildPlan
from tiwizi.dataset_builders.corpus.publication import RowTerms
from tiwizi.dataset_builders.corpus.recipe import Deduplication
from tiwizi.dataset_builders.corpus.review_decisions import (
    Deletion,
    apply_deletions,
    apply_deletions_to_copies,
    find_deletions,
)
from tiwizi.dataset_builders.sources import FetchedSource
from tiwizi.licenses import rank_openness

DUPLICATE_REASONS: list[str] = ["duplicate", "near_duplicate", "duplicate_passage"]
MIN_DOCUMENT_WORDS = 50
"""A shorter row is a sentence, where one letter can change the meaning: only exact duplicates are removed."""
SHINGLE_WORDS = 5
_EPSILON = 1e-9  # So that a similarity of exactly 4/5 reaches a threshold of 0.8.


@dataclass(frozen=True)
class Duplicates:
    """Arrays with an entry for each row of the corpus."""

    retained_rows: Indexes
    """The row that is retained for its text: itself, or a duplicate of higher priority."""
    similarities: NDArray[np.float32]
    """Its Jaccard similarity to the retained row; NaN if it is part of a duplicate passage."""
    is_retained_pair: Mask
    """A row with a duplicate text is still retained as a pair if its translation is new."""
    shortened: pl.DataFrame
    """The new `text` of each `row` that loses some of its sentences. It keeps its key."""
    is_dropped: Mask
    """A reviewer dropped the row, or a copy of its text."""


@dataclass(frozen=True)
class _Document:
    row: int
    shingles: Hashes
    probes: Hashes
    """Only documents that share a probe are compared."""
    max_overlaps: Indexes
    """For each probe, an upper bound on the overlap with a document that shares no earlier probe."""


def compute_shingle_sets(block: TextBlock) -> ShingleSets:
    """Return the shingles of the rows of `block` that have at least `MIN_DOCUMENT_WORDS` words."""
    is_document = block.word_counts >= MIN_DOCUMENT_WORDS
    rows, _, shingles = block.hash_word_ngrams(SHINGLE_WORDS, is_document)
    starts = np.searchsorted(rows, np.flatnonzero(is_document))
    for document_shingles in np.split(shingles, starts[1:]):
        document_shingles.sort()
    is_distinct = np.ones(len(shingles), bool)
    is_distinct[1:] = shingles[1:] != shingles[:-1]
    is_distinct[starts] = True
    sizes = np.bincount(rows[is_distinct], minlength=len(is_document))[is_document]
    return ShingleSets(np.flatnonzero(is_document), sizes, shingles[is_distinct])


def find_duplicates(
    index: pl.DataFrame, batches: Sequence[Batch], plan: BuildPlan, terms: RowTerms, stored_keys: Hashes
) -> Duplicates:
    """Choose the retained row for each text in `batches`.

    Args:
        index: the keys, `word_count` and flags of every row.
        batches: the preprocessed rows, whose words and shingles are read.
        plan: the settings, and the sources, which with `terms` determine the priority of each row.
        terms: the license and privacy of each row.
        stored_keys: the keys of the rows of the previous version.
    """
    keys, settings = index["key"].to_numpy(), plan.recipe.deduplication
    ranks = _rank_rows(index, plan.sources, terms)
    is_stored, deletions = is_member(keys, stored_keys), find_deletions(plan.decisions, index, batches)
    margins = {row: deletion.word_count for row, deletion in deletions.items()}
    passages = find_passage_duplicates(index, batches, ranks, is_stored, plan.profile, margins)
    passages, emptied_rows = apply_deletions(deletions, passages, index)
    removed_rows, shortened = passages.removed_rows, passages.shortened
    # A row must not be removed as the duplicate of one that has lost text to it.
    ranks = 2 * ranks.astype(np.min_scalar_type(4 * int(ranks.max()) + 3))
    ranks[shortened["row"].to_numpy()] += 1
    ranks[removed_rows] += ranks.max() + 1
    eligible_rows = np.flatnonzero(index["is_eligible"].to_numpy()).astype(np.int32)
    order = eligible_rows[np.argsort(ranks[eligible_rows], kind="stable")]
    all_rows = np.arange(index.height, dtype=np.int32)
    first_rows = all_rows.copy()
    first_rows[order] = find_first_occurrences(keys[order], order)
    pair_keys = index["pair_key"].to_numpy()
    pairs = order[pair_keys[order] != 0]
    is_retained_pair = np.zeros(index.height, bool)
    is_retained_pair[find_first_occurrences(pair_keys[pairs], pairs)] = True

    # Each link leads to a row of higher priority, which may itself be a duplicate.
    links = first_rows.copy()
    similarities = np.ones(index.height, np.float32)
    has_no_copy = is_member(first_rows[removed_rows], removed_rows)
    links[removed_rows[has_no_copy]] = passages.counterpart_rows[has_no_copy]
    similarities[removed_rows[has_no_copy]] = np.nan
    rows, equal_rows = _find_equal_remainders(keys, shortened, order[links[order] == order])
    links[rows], similarities[rows] = equal_rows, np.nan

    is_candidate = (links == all_rows) & index["is_eligible"].to_numpy()
    # Once it is edited, a row may no longer resemble the near-duplicates that have its deleted text.
    edits = {row: edit for row, edit in deletions.items() if edit.is_edit and is_candidate[row]}
    is_undropped = is_candidate & ~index["is_dropped"].to_numpy()
    copies = _match_shown_texts(edits, batches, is_undropped, settings.threshold)
    for edited_row, copy_row, similarity in copies:
        if (ranks[edited_row], edited_row) < (ranks[copy_row], copy_row):
            links[copy_row], similarities[copy_row] = edited_row, similarity
        elif edits[edited_row].unchanged_fraction >= settings.threshold:
            links[edited_row], similarities[edited_row] = copy_row, similarity
    is_candidate &= links == all_rows
    is_candidate[shortened["row"].to_numpy()] = False
    documents = _load_documents(index, batches, is_candidate, settings)
    ranked_rows = order[np.isin(order, list(documents), kind="table")] if documents else order[:0]
    ranked_documents = [documents[row] for row in ranked_rows.tolist()]
    for row, retained_row, similarity in _find_near_duplicates(ranked_documents, settings.threshold):
        links[row], similarities[row] = retained_row, similarity
    retained_rows, is_dropped = _follow_links(links), index["is_dropped"].to_numpy(writable=True)
    is_dropped[emptied_rows] = True
    edit_pairs = [*zip(edits, edits, strict=True), *(match[:2] for match in copies)]
    passages, emptied_rows = apply_deletions_to_copies(
        edits, edit_pairs, retained_rows, shortened, index, batches
    )
    is_dropped[emptied_rows] = True
    is_dropped[retained_rows[index["is_blocked"].to_numpy()]] = True
    is_dropped |= is_dropped[retained_rows]
    return Duplicates(
        retained_rows, similarities[first_rows], is_retained_pair, passages.shortened, is_dropped
    )


def _rank_rows(index: pl.DataFrame, sources: Sequence[FetchedSource], terms: RowTerms) -> Indexes:
    """Return the rank of each row, where 0 is best. Ties go to a book's line, so that it stays complete."""
    trust_levels = [sources[source_index].source.trust for source_index in terms.source_indexes]
    # A word list must not remove a one-word sentence from the text.
    priorities = [
        (group.publishable, not is_term, rank_openness(group.licence), not is_ocr, trust, not is_standalone)
        for group, trust in zip(terms.inputs, trust_levels, strict=True)
        for is_term, is_ocr, is_standalone in product((False, True), repeat=3)
    ]
    ranks = {priority: rank for rank, priority in enumerate(sorted(set(priorities), reverse=True))}
    flags = index.select(4 * pl.col("is_term") + 2 * pl.col("is_ocr") + (pl.col("document_key") == 0))
    lookup = np.array([ranks[priority] for priority in priorities], np.min_scalar_type(len(ranks)))
    return np.asarray(lookup[8 * terms.input_indexes + flags.to_series().to_numpy()])


def _find_equal_remainders(keys: Hashes, shortened: pl.DataFrame, order: Indexes) -> tuple[Indexes, Indexes]:
    """Return the `shortened` rows whose new text is that of an earlier row in `order`, and those rows."""
    rows, keys = shortened["row"].to_numpy(), keys.copy()
    keys[rows] = shortened["key"].to_numpy()
    order = order[is_member(keys[order], keys[rows])]
    first_rows = find_first_occurrences(keys[order], order)
    return order[first_rows != order], first_rows[first_rows != order]


def _match_shown_texts(
    edits: Mapping[int, Deletion], batches: Sequence[Batch], mask: Mask, threshold: float
) -> list[tuple[int, int, float]]:
    """Return each row of `edits`, each other row in `mask` like its shown text, and their similarity."""
    rows, texts = list(edits), pl.Series([edit.shown_text for edit in edits.values()], dtype=pl.String)
    shown_sets: dict[int, Hashes] = {}
    for offset, block in iterate_blocks(texts):
        shown_sets |= {rows[offset + index]: shingles for index, shingles in compute_shingle_sets(block)}
    if not shown_sets:
        return []
    shown = pl.DataFrame({"row": list(shown_sets), "shingle": list(map(pl.Series, shown_sets.values()))})
    owners, shingles = (column.to_numpy() for column in shown.explode("shingle").sort("shingle"))
    matches = []
    for sets in (batch.read_shingle_sets(mask) for batch in batches):
        offsets = compute_offsets(sets.sizes)[:-1]
        shared_counts = np.add.reduceat(is_member(sets.shingles, shingles), offsets, dtype=np.int64)
        for row, own in compress(sets, shared_counts >= threshold * sets.sizes - _EPSILON):
            starts, stops = shingles.searchsorted(own), shingles.searchsorted(own, "right")
            others, overlaps = np.unique(owners[expand_ranges(starts, stops - starts)[1]], return_counts=True)
            for other, overlap in zip(others.tolist(), overlaps.tolist(), strict=True):
                similarity = overlap / (len(own) + len(shown_sets[other]) - overlap)
                if other != row and similarity > threshold - _EPSILON:
                    matches.append((other, row, similarity))
    return matches


def _follow_links(links: Indexes) -> Indexes:
    while not np.array_equal(links, targets := links[links]):
        links = targets
    return links


def _load_documents(
    index: pl.DataFrame, batches: Sequence[Batch], mask: Mask, settings: Deduplication
) -> dict[int, _Document]:
    """Return the documents to compare among the rows in `mask`, by row index."""
    word_counts = index["word_count"].to_numpy()
    is_document = mask & (word_counts >= MIN_DOCUMENT_WORDS)
    if settings.engine == "text-dedup":
        documents = _find_minhash_candidates(batches, is_document, settings.threshold)
    else:
        documents = _find_candidates(
            lambda: (batch.read_shingle_sets(is_document) for batch in batches),
            int(word_counts[is_document].sum()),
            settings.threshold,
        )
    return {document.row: document for document in documents}


def _find_candidates(
    read_sets: Callable[[], Iterable[ShingleSets]], word_count: int, threshold: float
) -> Iterator[_Document]:
    """Yield the documents with enough repeated shingles to reach `threshold`. Calls `read_sets` twice."""
    # Shingles that collide in a bucket are overcounted, which costs time but misses no pair.
    bits = min(max(word_count.bit_length() + 2, 16), 28)
    shift, counts = np.uint64(64 - bits), np.zeros(1 << bits, np.uint8)
    for sets in read_sets():
        buckets, increments = np.unique((sets.shingles >> shift).astype(np.uint32), return_counts=True)
        increments += counts.take(buckets)
        counts.put(buckets, increments.clip(max=255, out=increments))
    for sets in read_sets():
        # The lookups miss the CPU cache, and overlap only within one call.
        all_frequencies = counts.take((sets.shingles >> shift).view(np.int64))
        for (row, shingles), start in zip(sets, compute_offsets(sets.sizes).tolist(), strict=False):
            frequencies = all_frequencies[start : start + len(shingles)]
            size, shared_count = len(shingles), int(np.count_nonzero(frequencies > 1))
            min_overlap = int(np.ceil(threshold * size - _EPSILON))
            if shared_count >= min_overlap:
                rarest = np.argsort(frequencies, kind="stable")[size - shared_count : size - min_overlap + 1]
                max_overlaps = np.arange(shared_count, min_overlap - 1, -1, dtype=np.int32)
                yield _Document(row, shingles.copy(), shingles[rarest], max_overlaps)


def _find_minhash_candidates(batches: Sequence[Batch], mask: Mask, threshold: float) -> Iterator[_Document]:
    """Yield the documents in `mask`, with one probe per band of text-dedup's MinHash LSH.

    The library's own command drops short rows, and removes documents that merely share a band. Here it
    receives documents only, and each candidate pair is verified exactly.
    """
    from text_dedup.config import MinHashAlgorithmConfig
    from text_dedup.utils.hashfunc import xxh3_hash

    embed = MinHashAlgorithmConfig(
        algorithm_name="minhash",
        text_column="text",
        num_perm=256,
        ngram_size=SHINGLE_WORDS,
        min_length=0,
        # A false candidate costs only a comparison, so the bands are tuned for recall.
        threshold=threshold - 0.05,
        false_positive_weight=0.02,
        false_negative_weight=0.98,
        # The config reads unset fields from environment variables such as ROWS and SEED.
        bands=None,
        rows=None,
        seed=42,
    ).get_embed_func()
    for batch in batches:
        texts = batch.read_rows(["text"]).to_series()
        for row, shingles in batch.read_shingle_sets(mask):
            bands = cast(list[bytes], embed([texts[row - batch.span.start]], [row])["__band_val__"])
            probes = np.array([xxh3_hash(band, seed=0, bits=64) for band in bands], np.uint64)
            yield _Document(row, shingles.copy(), probes, np.full(len(bands), len(shingles)))


def _find_near_duplicates(
    documents: Sequence[_Document], threshold: float
) -> Iterator[tuple[int, int, float]]:
    """Yield the row, the retained row and the similarity of each near-duplicate in `documents`.

    `documents` are in priority order. Each is compared only with retained ones: matches are not transitive.
    """
    if not documents:
        return
    retained, sketches = _InvertedIndex(documents), _ParitySketches(documents)
    for index, document in enumerate(documents):
        nearest, best_similarity = None, threshold - _EPSILON
        candidates = retained.find_candidates(index, threshold)
        for candidate, upper_bound in sketches.rank_candidates(index, candidates, best_similarity):
            if upper_bound <= best_similarity:
                break
            similarity = _compute_jaccard(document.shingles, documents[candidate].shingles)
            if similarity > best_similarity:
                nearest, best_similarity = documents[candidate], similarity
        if nearest:
            yield document.row, nearest.row, best_similarity
        else:
            retained.add(index)


def _compute_jaccard(left: Hashes, right: Hashes) -> float:
    merged = np.concatenate([left, right])
    merged.sort(kind="stable")
    overlap = int(np.count_nonzero(merged[1:] == merged[:-1]))
    return overlap / (len(merged) - overlap)


class _ParitySketches:
    """A bit vector for each of `documents`. Each shingle flips one bit.

    The Hamming distance of two sketches is a lower bound on their symmetric difference. Documents from one
    template are all candidates for each other, and this bound eliminates most of them in one operation.
    """

    def __init__(self, documents: Sequence[_Document]) -> None:
        self._sizes = np.array([len(document.shingles) for document in documents])
        width = int(np.median(self._sizes)) // 16 + 1
        self._bits = np.empty((len(documents), width), np.uint64)
        for bits, document in zip(self._bits, documents, strict=True):
            bit_indexes = (document.shingles % np.uint64(64 * width)).astype(np.intp)
            bits[:] = np.packbits(np.bincount(bit_indexes, minlength=64 * width) & 1).view(np.uint64)

    def rank_candidates(
        self, index: int, candidates: Indexes, min_similarity: float
    ) -> Iterator[tuple[int, float]]:
        """Return the `candidates` that may exceed `min_similarity` to document `index`, with upper bounds."""
        if not len(candidates):
            return iter(())
        differences = np.bitwise_count(self._bits.take(candidates, 0) ^ self._bits[index])
        distances = np.einsum("ij->i", differences, dtype=np.int32)
        total_sizes = self._sizes[candidates] + self._sizes[index]
        upper_bounds = (total_sizes - distances) / (total_sizes + distances)
        order = np.flatnonzero(upper_bounds > min_similarity)
        order = order[np.argsort(-upper_bounds[order], kind="stable")]
        return zip(candidates[order].tolist(), upper_bounds[order].tolist(), strict=True)


class _InvertedIndex:
    """Posting lists from probes to the added `documents`, in one array with capacity for all of them."""

    def __init__(self, documents: Sequence[_Document]) -> None:
        self._documents = documents
        self._sizes = np.array([len(document.shingles) for document in documents])
        probes = [document.probes for document in documents]
        _, list_indexes, capacities = np.unique(
            np.concatenate(probes), return_inverse=True, return_counts=True
        )
        self._lists_by_document = np.split(list_indexes, np.cumsum(list(map(len, probes)))[:-1])
        self._starts, self._lengths = compute_offsets(capacities), np.zeros(len(capacities), np.int32)
        self._document_indexes, self._max_overlaps = np.zeros((2, len(list_indexes)), np.int32)
        self._min_sizes = np.full(len(capacities), self._sizes.max(), np.int32)

    def add(self, index: int) -> None:
        lists = self._lists_by_document[index]
        ends = self._starts[lists] + self._lengths[lists]
        self._document_indexes[ends], self._max_overlaps[ends] = index, self._documents[index].max_overlaps
        self._lengths[lists] += 1
        self._min_sizes[lists] = np.minimum(self._min_sizes[lists], self._sizes[index])

    def find_candidates(self, index: int, threshold: float) -> Indexes:
        """Return the added documents whose similarity to document `index` may reach `threshold`."""

        def can_reach_threshold(overlaps: Indexes, sizes: Indexes) -> Mask:
            mask: Mask = overlaps >= threshold / (1 + threshold) * (sizes + self._sizes[index]) - _EPSILON
            return mask

        lists, max_overlaps = self._lists_by_document[index], self._documents[index].max_overlaps
        lengths = self._lengths[lists] * can_reach_threshold(max_overlaps, self._min_sizes[lists])
        probes, entries = expand_ranges(self._starts[lists], lengths)
        others = self._document_indexes[entries]
        overlaps = np.minimum(self._max_overlaps[entries], max_overlaps[probes])
        candidates = np.sort(others[can_reach_threshold(overlaps, self._sizes[others])])
        is_first = np.ones(len(candidates), bool)  # Much faster than `np.unique`.
        is_first[1:] = candidates[1:] != candidates[:-1]
        return np.asarray(candidates[is_first])
