"""Vectorized text hashing, which handles millions of rows without a Python object for each.

Hashes ignore case, punctuation and spacing. A span of letters is hashed as a polynomial, so one prefix sum
gives the hash of every word, sentence and row, and of a row with a span removed, by subtraction.

Row ids and splits derive from these hashes: their values must never change.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tiwizi.sentences import TERMINATORS

type Hashes = NDArray[np.uint64]
type Indexes = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Signatures = Iterable[tuple[Indexes, Hashes]]
"""Row indexes and their signatures, in parts."""

ROW_INDEX_BITS = 26
"""Enough for the row indexes of the largest corpus."""
_SENTENCE_BOUNDARIES = TERMINATORS + ':\n«»“”"'
"""A quotation is hashed as a sentence of its own."""
_BLOCK_CHARACTERS = 1 << 18  # Small enough for a block's arrays to fit the CPU cache.
_POLYNOMIAL_BASE = 0x9E3779B97F4A7C15
_UNCLASSIFIED, _SEPARATOR, _BOUNDARY, _LETTER, _DIGIT = range(5)


def hash_splitmix64(values: NDArray[Any]) -> Hashes:
    """Apply SplitMix64's finalizer to `values`. Unlike the hash of Polars, it is stable across versions."""
    hashes = values.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes


def combine_hashes(*arrays: NDArray[Any]) -> Hashes:
    """Combine `arrays` elementwise into one array of hashes, which depends on their order."""
    hashes = arrays[0].astype(np.uint64)
    for array in arrays[1:]:
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes += array.astype(np.uint64, copy=False)
    return hash_splitmix64(hashes)


def truncate_hashes(hashes: Hashes) -> NDArray[np.uint32]:
    return (hashes >> np.uint64(32)).astype(np.uint32)


def format_ids(hashes: Hashes) -> pl.Series:
    """Format `hashes` as row ids of 16 hexadecimal digits."""
    octets = pl.Series(hashes.astype(">u8").view(np.uint8)).reshape((-1, 8))
    return octets.cast(pl.List(pl.UInt8)).cast(pl.Binary).bin.encode("hex")


def parse_ids(ids: pl.Series) -> Hashes:
    return ids.str.to_integer(base=16, dtype=pl.UInt64).to_numpy()


def pack_hashes(hashes: Hashes, rows: Indexes) -> Hashes:
    """Pack the low bits of `hashes` and their `rows` into integers: `sort` is much faster than `argsort`."""
    packed: Hashes = hashes << np.uint64(ROW_INDEX_BITS)
    packed |= rows.astype(np.int64, copy=False).view(np.uint64)
    return packed


def unpack_hashes(packed: Hashes) -> tuple[Hashes, Indexes]:
    """Return the truncated hashes and the row indexes in `packed`."""
    return packed >> np.uint64(ROW_INDEX_BITS), (packed & np.uint64((1 << ROW_INDEX_BITS) - 1)).view(np.int64)


def is_member(hashes: NDArray[Any], members: NDArray[Any]) -> Mask:
    return pl.Series(hashes).is_in(pl.Series(members).implode()).to_numpy()


def find_first_occurrences(hashes: Hashes, rows: Indexes) -> Indexes:
    """Return, for each of `rows`, the first of `rows` that has the same entry in `hashes`."""
    order = np.argsort(hashes)
    starts, lengths = find_runs(hashes[order])
    first_rows = np.empty_like(rows)
    first_rows[order] = np.repeat(rows[np.minimum.reduceat(order, starts)], lengths)
    return first_rows


def find_runs(values: NDArray[Any]) -> tuple[Indexes, Indexes]:
    """Return the start and the length of each run of equal `values`."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=len(values))


def compute_offsets(lengths: Indexes) -> Indexes:
    """Return the start offsets of concatenated lists of `lengths`, followed by the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(dtype=np.int64, out=offsets[1:])
    return offsets


def expand_ranges(starts: Indexes, lengths: Indexes) -> tuple[Indexes, Indexes]:
    """Concatenate each `range(start, start + length)`. Return the range index of each item, and the items."""
    range_indexes = np.repeat(np.arange(len(lengths)), lengths)
    items = (starts - compute_offsets(lengths)[:-1]).take(range_indexes)
    items += np.arange(len(items))
    return range_indexes, items


def slice_by_size(sizes: Indexes, target_size: int) -> Iterator[slice]:
    """Divide items of `sizes` into consecutive slices of about `target_size` each."""
    starts = np.flatnonzero(np.diff(compute_offsets(sizes)[:-1] // target_size, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])


@dataclass(frozen=True)
class ShingleSets:
    """The sorted distinct word n-gram hashes of each of `rows`, concatenated in `shingles`."""

    rows: Indexes
    sizes: Indexes
    shingles: Hashes

    def __iter__(self) -> Iterator[tuple[int, Hashes]]:
        offsets = compute_offsets(self.sizes).tolist()
        sets = (self.shingles[start:stop] for start, stop in pairwise(offsets))
        return zip(self.rows.tolist(), sets, strict=True)


class _CharacterTable:
    """The class and the hash weight of each code point, computed on first use."""

    def __init__(self) -> None:
        self.classes = np.zeros(0x110000, np.uint8)
        self.weights = np.zeros(0x110000, np.uint64)

    def get_classes(self, code_points: Indexes) -> NDArray[np.uint8]:
        classes = self.classes.take(code_points)
        if classes.all():
            return classes
        for code_point in np.unique(code_points[classes == _UNCLASSIFIED]).tolist():
            self.classes[code_point], folded = _classify_character(chr(code_point))
            self.weights[code_point] = hash_splitmix64(np.array([ord(folded) + 1]))[0]
        return self.classes.take(code_points)


def _classify_character(character: str) -> tuple[int, str]:
    """Return the class and the case-folded form of `character`. Symbols and diacritics count as letters."""
    category = unicodedata.category(character)
    if category[0] in "PZ" or category in ("Cc", "Cf"):
        if character in "%‰٪":
            return _LETTER, character
        return _BOUNDARY if character in _SENTENCE_BOUNDARIES else _SEPARATOR, " "
    folded = character.casefold()
    return _DIGIT if category == "Nd" else _LETTER, folded if len(folded) == 1 else character.lower()[0]


_get_character_table = cache(_CharacterTable)


@cache
def _compute_powers(base: int, count: int) -> Hashes:
    return np.full(count, base, np.uint64).cumprod(dtype=np.uint64)


def _find_numeric_punctuation(code_points: Indexes, classes: NDArray[np.uint8]) -> Indexes:
    """Return the indexes of punctuation that is part of a number, so that 3.5, 35 and -35 differ."""
    before_digit = np.flatnonzero(classes[1:] == _DIGIT)
    previous = classes[before_digit - 1]
    is_sign = (code_points[before_digit] == ord("-")) & (previous < _LETTER)
    indexes: Indexes = before_digit[(classes[before_digit] < _LETTER) & ((previous == _DIGIT) | is_sign)]
    return indexes


class TextBlock:
    """The letters, words and sentences of the rows `texts`, with their hashes.

    In an `*_offsets` array, item i spans entries i to i + 1: `row_word_offsets` delimits rows, in words.
    """

    def __init__(self, texts: pl.Series) -> None:
        # Two newlines, so that a number that ends one row is not joined to one that starts the next.
        joined = texts.str.join("\n\n").item() + "\n\n"
        self._code_points = np.frombuffer(joined.encode("utf-32-le"), np.uint32)
        code_points = self._code_points.astype(np.intp)
        self._classes = _get_character_table().get_classes(code_points)
        self._classes[_find_numeric_punctuation(code_points, self._classes)] = _LETTER
        self.letter_indexes = np.flatnonzero(self._classes >= _LETTER)
        """The index of each letter among the characters."""
        self.row_character_offsets = compute_offsets(texts.str.len_chars().to_numpy() + 2)
        self.row_letter_offsets = np.searchsorted(self.letter_indexes, self.row_character_offsets)
        size = len(self.letter_indexes)
        self.letter_counts = np.diff(self.row_letter_offsets)

        terms = _get_character_table().weights.take(code_points.take(self.letter_indexes))
        terms *= _compute_powers(_POLYNOMIAL_BASE, 1 << size.bit_length())[:size]
        self._prefix_sums = np.empty(size + 1, np.uint64)
        self._prefix_sums[0] = 0
        np.cumsum(terms, out=self._prefix_sums[1:])
        self._inverse_powers = _compute_powers(pow(_POLYNOMIAL_BASE, -1, 1 << 64), 1 << size.bit_length())

    @cached_property
    def word_letter_offsets(self) -> Indexes:
        is_start = np.ones(len(self.letter_indexes) + 1, bool)
        is_start[1:-1] = (self._classes < _LETTER).take(self.letter_indexes[1:] - 1)
        return np.flatnonzero(is_start)

    @cached_property
    def row_word_offsets(self) -> Indexes:
        return np.searchsorted(self.word_letter_offsets, self.row_letter_offsets)

    @cached_property
    def word_counts(self) -> Indexes:
        return np.diff(self.row_word_offsets)

    def _hash_spans(self, letter_offsets: Indexes) -> Hashes:
        sums = np.diff(self._prefix_sums.take(letter_offsets))
        return hash_splitmix64(sums * self._inverse_powers.take(letter_offsets[:-1]))

    @cached_property
    def keys(self) -> Hashes:
        """The hash of each row. Rows that differ only in case, punctuation and spacing have equal keys."""
        return self._hash_spans(self.row_letter_offsets)

    @cached_property
    def word_hashes(self) -> Hashes:
        return self._hash_spans(self.word_letter_offsets)

    def extract_words(self, indexes: Indexes) -> list[str]:
        """Return the text of the words at `indexes`."""
        letters = self._code_points.take(self.letter_indexes).tobytes().decode("utf-32-le")
        starts, stops = (self.word_letter_offsets[indexes + shift].tolist() for shift in (0, 1))
        return [letters[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def hash_without_spans(self, rows: Indexes, starts: Indexes, stops: Indexes) -> Hashes:
        """Return the keys that `rows` would have without their letters from `starts` to `stops`."""
        first, last = self.row_letter_offsets[rows], self.row_letter_offsets[rows + 1]
        head = (self._prefix_sums[starts] - self._prefix_sums[first]) * self._inverse_powers[first]
        tail = (self._prefix_sums[last] - self._prefix_sums[stops]) * self._inverse_powers[
            first + stops - starts
        ]
        return hash_splitmix64(head + tail)

    def hash_letter_ngrams(self, length: int) -> Hashes:
        """Hash the n-gram of `length` letters at each letter, including n-grams that cross rows."""
        sums = self._prefix_sums[length:] - self._prefix_sums[:-length]
        return sums * self._inverse_powers[: len(sums)]

    def hash_word_ngrams(self, length: int, mask: Mask) -> tuple[Indexes, Indexes, Hashes]:
        """Return the row, start and hash of each word n-gram of `length` in the rows in `mask`."""
        ngram_counts = np.maximum(self.word_counts - length + 1, 0) * mask
        rows, starts = expand_ranges(self.row_word_offsets[:-1], ngram_counts)
        if not len(rows):
            return rows, starts, np.empty(0, np.uint64)
        count = len(self.word_hashes) - length + 1
        hashes = combine_hashes(*(self.word_hashes[shift : shift + count] for shift in range(length)))
        return rows, starts, hashes.take(starts)

    @cached_property
    def sentence_word_offsets(self) -> Indexes:
        """The end of a row always ends a sentence."""
        word_starts = self.letter_indexes[self.word_letter_offsets[:-1]]
        is_start = np.zeros(len(self.word_letter_offsets), bool)
        is_start[0] = is_start[np.searchsorted(word_starts, np.flatnonzero(self._classes == _BOUNDARY))] = (
            True
        )
        return np.flatnonzero(is_start)

    def hash_sentences(self) -> tuple[Indexes, Indexes, Hashes]:
        """Return the row index, the word count and the key of each sentence."""
        offsets = self.sentence_word_offsets
        rows = np.searchsorted(self.row_word_offsets, offsets[:-1], side="right") - 1
        return rows, np.diff(offsets), self._hash_spans(self.word_letter_offsets[offsets])


def iterate_blocks(texts: pl.Series) -> Iterator[tuple[int, TextBlock]]:
    """Yield each block of `texts`, preceded by the index of its first row."""
    for span in slice_by_size(texts.str.len_bytes().to_numpy() + 2, _BLOCK_CHARACTERS):
        yield span.start, TextBlock(texts[span])


def hash_texts_and_count_words(texts: pl.Series) -> tuple[Hashes, Indexes]:
    """Return the key and the word count of each of `texts`."""
    keys, word_counts = np.empty(len(texts), np.uint64), np.empty(len(texts), np.int32)
    for offset, block in iterate_blocks(texts):
        span = slice(offset, offset + len(block.keys))
        keys[span], word_counts[span] = block.keys, block.word_counts
    return keys, word_counts


def hash_texts(texts: pl.Series) -> Hashes:
    """Return the key of each of `texts`."""
    return np.concatenate([np.empty(0, np.uint64), *(block.keys for _, block in iterate_blocks(texts))])
