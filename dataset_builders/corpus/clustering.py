"""Clusters of variants: rows that share a signature, directly or transitively.

Variants all stay in the corpus, but each cluster is assigned to a single split.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    Signatures,
    TextBlock,
    compute_offsets,
    expand_ranges,
    hash_splitmix64,
    pack_hashes,
    truncate_hashes,
    unpack_hashes,
)

type Features = NDArray[np.uint32]

MIN_DISTINCTIVE_WORDS = 4
"""A shorter sentence occurs in unrelated texts by chance."""
MIN_LONG_ROW_WORDS = 80
"""Long rows are compared by word bigrams, because they share letter n-grams by chance."""

# Rows with a Jaccard similarity of 0.8 collide in some band with probability 99.2%; at 0.3, with 1.2%.
_BAND_COUNT, _BAND_WIDTH = 16, 6
_PERMUTATION_FACTORS = (hash_splitmix64(np.arange(1, _BAND_COUNT * _BAND_WIDTH + 1)) | 1).astype(np.uint32)
_BAND_WEIGHTS = hash_splitmix64(_PERMUTATION_FACTORS).reshape(_BAND_COUNT, _BAND_WIDTH)
_NGRAM_LETTERS = 5


def compute_signatures(block: TextBlock) -> Iterator[tuple[Indexes, Hashes]]:
    """Yield row indexes and signatures for `block`. The first four kinds are keys, and match each other."""
    yield np.arange(len(block.keys)), block.keys
    yield _hash_word_deletions(block)
    yield _hash_letter_deletions(block)
    yield _hash_inner_sentences(block)
    yield from _minhash_short_rows(block)
    if (block.word_counts >= MIN_LONG_ROW_WORDS).any():
        yield _minhash_long_rows(block)


def _hash_word_deletions(block: TextBlock) -> tuple[Indexes, Hashes]:
    is_eligible = (block.word_counts >= 3) & (block.word_counts <= MIN_LONG_ROW_WORDS)
    rows, words = expand_ranges(block.row_word_offsets[:-1], block.word_counts * is_eligible)
    offsets = block.word_letter_offsets
    return rows, block.hash_without_spans(rows, offsets[words], offsets[words + 1])


def _hash_letter_deletions(block: TextBlock) -> tuple[Indexes, Hashes]:
    # With word deletions, all rows of one or two words would be variants of each other.
    is_eligible = (block.word_counts < 3) & (block.letter_counts >= 4) & (block.letter_counts <= 60)
    rows, letters = expand_ranges(block.row_letter_offsets[:-1], block.letter_counts * is_eligible)
    return rows, block.hash_without_spans(rows, letters, letters + 1)


def _hash_inner_sentences(block: TextBlock) -> tuple[Indexes, Hashes]:
    rows, word_counts, keys = block.hash_sentences()
    is_eligible = (word_counts >= MIN_DISTINCTIVE_WORDS) & (word_counts < block.word_counts[rows])
    return rows[is_eligible], keys[is_eligible]


def _minhash_short_rows(block: TextBlock) -> Iterator[tuple[Indexes, Hashes]]:
    """Rows of similar length share a matrix, padded with their last n-gram: `reduceat` is slow on them."""
    is_eligible = (block.word_counts < MIN_LONG_ROW_WORDS) & (block.letter_counts >= 2 * _NGRAM_LETTERS)
    ngram_counts = (block.letter_counts - _NGRAM_LETTERS + 1) * is_eligible
    size_classes = np.frexp(ngram_counts)[1]
    ngrams = truncate_hashes(block.hash_letter_ngrams(_NGRAM_LETTERS))
    for size_class in np.unique(size_classes[is_eligible]):
        rows = np.flatnonzero(size_classes == size_class)
        offsets = np.minimum(np.arange(ngram_counts[rows].max())[:, None], ngram_counts[rows] - 1)
        yield _hash_bands(rows, ngrams.take(block.row_letter_offsets[rows] + offsets), np.minimum.reduce)


def _minhash_long_rows(block: TextBlock) -> tuple[Indexes, Hashes]:
    is_long = block.word_counts >= MIN_LONG_ROW_WORDS
    starts = compute_offsets(block.word_counts[is_long] - 1)[:-1]
    bigrams = truncate_hashes(block.hash_word_ngrams(2, is_long)[2])
    return _hash_bands(np.flatnonzero(is_long), bigrams, lambda values: np.minimum.reduceat(values, starts))


def _hash_bands(
    rows: Indexes, features: Features, reduce_rows: Callable[[Features], Features]
) -> tuple[Indexes, Hashes]:
    """Return the MinHash bands of `rows`. `reduce_rows` takes each row's minimum of permuted `features`."""
    permuted = np.empty_like(features)
    minima = [reduce_rows(np.multiply(features, factor, out=permuted)) for factor in _PERMUTATION_FACTORS]
    bands = np.einsum("bw,bwr->br", _BAND_WEIGHTS, np.reshape(minima, (_BAND_COUNT, _BAND_WIDTH, -1)))
    return np.tile(rows, _BAND_COUNT), hash_splitmix64(bands.ravel())


def find_clusters(linked_rows: Indexes, signatures: Signatures) -> Indexes:
    """Return the first row of each row's cluster.

    Args:
        linked_rows: for each row, a row of the same cluster, which may be itself.
        signatures: rows that share one are joined. Only the bits that `pack_hashes` keeps are compared.
    """
    all_rows = np.arange(len(linked_rows), dtype=np.int32)
    parents = merge_clusters(all_rows, linked_rows)
    for rows, hashes in signatures:
        # With rows replaced by their parents, most matches are within one cluster and need no union.
        sorted_hashes, nodes = unpack_hashes(np.sort(pack_hashes(hashes, parents.take(rows))))
        matches = np.flatnonzero((sorted_hashes[1:] == sorted_hashes[:-1]) & (nodes[1:] != nodes[:-1]))
        _union_pairs(parents, nodes[matches], nodes[matches + 1])
    return _find_roots(parents, all_rows)


def merge_clusters(clusters: Indexes, linked_rows: Indexes) -> Indexes:
    """Return `clusters` after joining each row to its entry in `linked_rows`."""
    parents, all_rows = clusters.copy(), np.arange(len(linked_rows))
    _union_pairs(parents, all_rows, linked_rows)
    return _find_roots(parents, all_rows)


def _union_pairs(parents: Indexes, left: Indexes, right: Indexes) -> None:
    """Vectorized union-find. Each pass applies one link per root, and retries the other pairs."""
    while len(left):
        left, right = _find_roots(parents, left), _find_roots(parents, right)
        is_disjoint = left != right
        left, right = np.maximum(left, right)[is_disjoint], np.minimum(left, right)[is_disjoint]
        np.minimum.at(parents, left, right)
        # Without path halving, finding a root could take one step per row.
        while not np.array_equal(parents[left], grandparents := parents[parents[left]]):
            parents[left] = grandparents


def _find_roots(parents: Indexes, rows: Indexes) -> Indexes:
    roots = parents.take(rows)
    while not np.array_equal(roots, ancestors := parents.take(roots)):
        roots = ancestors
    parents[rows] = roots
    return roots
