"""Removal of passages that occur in two documents, however each copy is divided into rows.

The rows are read as one stream of word hashes. A sample of its word n-grams, the anchors, aligns each
document with the better ones. Around a chain of anchors, the copies are compared word by word, and the worse
copy loses the sentences that match. It keeps every other sentence.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np
import polars as pl

from tiwizi.charmodel.model import has_model, load_model
from tiwizi.dataset_builders.corpus.batches import Batch, gather_column
from tiwizi.dataset_builders.corpus.hashing import (
    Hashes,
    Indexes,
    Mask,
    combine_hashes,
    compute_offsets,
    expand_ranges,
    find_runs,
    hash_texts,
    hash_texts_and_count_words,
    is_member,
    iterate_blocks,
    slice_by_size,
    truncate_hashes,
)
from tiwizi.profiles import Profile
from tiwizi.sentences import join_sentence_table, tabulate_sentences

MIN_PASSAGE_WORDS = 30
"""A shorter match may be a proverb or a formula."""
MIN_EDITION_WORDS = 200
"""Documents that share this much are editions, whose spelling may differ. Others must match exactly."""

_ANCHOR_WORDS, _ANCHOR_PERIOD = 4, 4
_MIN_CHAIN_ANCHORS = 4
_MAX_ANCHOR_GAP = 80
_MAX_DRIFT = 2
"""In words: editions join and split words differently, which shifts the alignment between two anchors."""
_DRIFTS = range(-_MAX_DRIFT, _MAX_DRIFT + 1)
_MAX_WORD_MOVE = 8
"""In words: text that is copied from a PDF can have its words out of order."""
_MIN_UNIQUE_RUN = 6
"""A sentence with this many consecutive unmatched words has text that the other copy lacks."""
_MIN_RESPELLING_SIMILARITY = 0.6
"""Of a word's letters to those at its position in the other copy. A less similar word is another word."""
_COMPARED_WORDS = 1 << 20
_MIN_LONG_SENTENCE_WORDS = 8
"""A shorter sentence that is inserted beside a similar one is a variant, not a respelling."""
_UNIQUE, _INSERTED, _RESPELLED, _MATCHED = range(4)
"""The state of a word. An unmatched word of an edition is respelled if it resembles the other copy's text
and its range is parallel, and inserted if it only resembles that text."""
_NEIGHBOR_SCHEMA = pl.Schema({"target": pl.Int64, "row": pl.Int64, "is_copy": pl.Boolean, "text": pl.String})
_SHORTENED_SCHEMA = pl.Schema({"row": pl.Int64, "text": pl.String, "key": pl.UInt64, "word_count": pl.Int32})


@dataclass(frozen=True)
class PassageDuplicates:
    """The rows that lose text to a better copy, by their index in the corpus."""

    removed_rows: Indexes = field(default_factory=lambda: np.empty(0, np.int64))
    counterpart_rows: Indexes = field(default_factory=lambda: np.empty(0, np.int64))
    """For each of `removed_rows`, a row of the better copy that overlaps it."""
    shortened: pl.DataFrame = field(default_factory=_SHORTENED_SCHEMA.to_frame)
    """The new `text`, `key` and `word_count` of each `row` that keeps some of its sentences."""
    neighbors: pl.DataFrame = field(default_factory=_NEIGHBOR_SCHEMA.to_frame)
    """Each `row` around a requested `target` row, with its full `text`. If `is_copy`, in another document."""


class _WordStream:
    """The words of the rows in `is_prose`, concatenated. A position is an index into `words`.

    A segment is a run of rows of one book, or of the other rows of one source, with equal `ranks`.
    """

    def __init__(self, index: pl.DataFrame, batches: Sequence[Batch], books: Hashes, ranks: Indexes) -> None:
        self._batches, is_prose = batches, index["is_prose"].to_numpy()
        self.rows = np.flatnonzero(is_prose).astype(np.int32)
        self.word_counts = index["word_count"].to_numpy()[self.rows]
        self.row_offsets = compute_offsets(self.word_counts)
        self.words, start = np.empty(self.row_offsets[-1], np.uint32), 0
        for batch in batches:
            words = batch.read_words(is_prose[batch.span])
            self.words[start : start + len(words)] = words
            start += len(words)
        sources = index["source"].to_numpy()[self.rows]
        is_start = np.ones(len(self.rows), bool)
        is_start[1:] = (np.diff(books) != 0) | (np.diff(sources) != 0) | (np.diff(ranks[self.rows]) != 0)
        self.segment_starts = starts = np.flatnonzero(is_start)
        self.segment_offsets = np.append(self.row_offsets[starts], len(self.words))
        self.is_book = books[starts] != 0
        self.groups = np.unique(combine_hashes(books[starts], sources[starts]), return_inverse=True)[1]
        """Segments of one group are not compared with each other."""

    def find_segments(self, positions: Indexes) -> Indexes:
        return np.searchsorted(self.segment_offsets, positions, side="right") - 1

    def find_rows(self, positions: Indexes) -> Indexes:
        """Return indexes into `rows`."""
        return np.searchsorted(self.row_offsets, positions, side="right") - 1

    def find_positions(self, rows: Indexes) -> Indexes:
        """Return the position of each word of `rows`, which are indexes into `self.rows`."""
        return expand_ranges(self.row_offsets[rows], self.word_counts[rows])[1]

    def read_texts(self, rows: Indexes) -> Iterator[tuple[Indexes, pl.Series]]:
        """Yield the ascending `rows`, which are indexes into `self.rows`, and their texts, batch by batch."""
        for span, texts in gather_column(self._batches, "text", self.rows[rows]):
            yield rows[span], texts

    def read_words(self, positions: Indexes) -> pl.Series:
        """Return the word at each of `positions`, after `fold_spelling`."""
        distinct, inverse = np.unique(positions, return_inverse=True)
        parts = [pl.Series(dtype=pl.String)]
        for rows, texts in self.read_texts(np.unique(self.find_rows(distinct))):
            for offset, block in iterate_blocks(texts):
                candidates = self.find_positions(rows[offset : offset + len(block.word_counts)])
                first, last = np.searchsorted(distinct, [candidates[0], candidates[-1] + 1])
                parts.append(
                    pl.Series(
                        block.extract_words(np.searchsorted(candidates, distinct[first:last])),
                        dtype=pl.String,
                    )
                )
        return fold_spelling(pl.concat(parts)).gather(inverse)


def fold_spelling(texts: pl.Series) -> pl.Series:
    """Return `texts` in lowercase and without diacritics."""
    return texts.str.to_lowercase().str.normalize("NFD").str.replace_all(r"\p{M}", "")


@dataclass(frozen=True)
class _Alignment:
    """Ranges of positions in a worse copy. The better copy is `shifts` words further in the stream."""

    starts: Indexes
    stops: Indexes
    shifts: Indexes
    is_edition: Mask
    is_parallel: Mask
    """Whether the range has about as many words in both copies, so that neither has an insertion."""


def find_passage_duplicates(
    index: pl.DataFrame,
    batches: Sequence[Batch],
    ranks: Indexes,
    is_stored: Mask,
    profile: Profile,
    margins: Mapping[int, int],
) -> PassageDuplicates:
    """Find the sentences of `batches` that repeat a passage of a better document.

    Args:
        index: the `source`, `document_key`, `pair_key`, `word_count` and flags of every row. A row that
            `is_blocked` loses nothing, and its text is removed even from a better copy.
        batches: the preprocessed rows, whose words and texts are read.
        ranks: the priority of each row, where 0 is the highest.
        is_stored: the rows of the previous version. Among equal ranks they are retained, to keep their ids.
        profile: the language, whose lexicon shows which copy has fewer misspelled words.
        margins: the prose rows whose `neighbors` to return, each with the number of words that it is missing.
    """
    book = pl.col("document_key")
    # A document of one row, such as a stub, is left to the comparison of whole rows.
    is_book = (book == book.shift()) | (book == book.shift(-1))
    prose = index.lazy().filter("is_prose").select("source", book=book * is_book.fill_null(False)).collect()
    if prose["source"].n_unique() < 2 and prose["book"].min() == prose["book"].max():
        return PassageDuplicates()
    stream = _WordStream(index, batches, prose["book"].to_numpy(), ranks)
    positions, counts = _find_shared_anchors(stream)
    if not len(positions):
        return PassageDuplicates()
    segment_ranks = _rank_segments(stream, positions, ranks, is_stored, profile)
    alignment = _chain_anchors(stream, *_match_anchors(stream, positions, counts, segment_ranks))
    blocked_rows = np.flatnonzero(index["is_blocked"].to_numpy()[stream.rows])
    alignment = _add_reversed_ranges(stream, alignment, blocked_rows)
    states, counterparts = _compare_words(stream, alignment, index)
    states[stream.find_positions(blocked_rows)] = _UNIQUE
    frames = [_SHORTENED_SCHEMA.to_frame()]
    matched_counts = np.add.reduceat(states == _MATCHED, stream.row_offsets[:-1], dtype=np.int32)
    is_removed = matched_counts == stream.word_counts
    for rows, texts in stream.read_texts(np.flatnonzero((matched_counts > 0) & ~is_removed)):
        remainders = _remove_sentences(texts, states[stream.find_positions(rows)])
        is_removed[rows] = ~remainders.str.contains(r"\p{L}").to_numpy()
        keys, word_counts = hash_texts_and_count_words(remainders)
        # A text that lost a sentence would no longer match its translation.
        is_shortened = (word_counts < stream.word_counts[rows]) & ~is_removed[rows]
        is_shortened &= index["pair_key"].to_numpy()[stream.rows[rows]] == 0
        columns = [stream.rows[rows], remainders, keys, word_counts]
        frames.append(pl.DataFrame(columns, _SHORTENED_SCHEMA, orient="col").filter(is_shortened))
    return PassageDuplicates(
        stream.rows[is_removed],
        stream.rows[counterparts[is_removed]],
        pl.concat(frames),
        _find_neighbors(stream, alignment, margins),
    )


def _find_shared_anchors(stream: _WordStream) -> tuple[Indexes, Indexes]:
    """Return the positions of the anchors that occur in several groups, and the count of each anchor."""
    position_bits = np.uint64(len(stream.words).bit_length())
    parts = [np.empty(0, np.uint64)]
    for start in range(0, len(stream.words) - _ANCHOR_WORDS + 1, _COMPARED_WORDS):
        words = stream.words[start : start + _COMPARED_WORDS + _ANCHOR_WORDS - 1]
        # Sampling by content selects the same n-grams in every copy.
        sampled = np.flatnonzero(
            (words[: 1 - _ANCHOR_WORDS] ^ words[_ANCHOR_WORDS - 1 :]) % _ANCHOR_PERIOD == 0
        )
        hashes = combine_hashes(*(words[shift:].take(sampled) for shift in range(_ANCHOR_WORDS)))
        parts.append(hashes << position_bits | (sampled + start).astype(np.uint64))
    packed = np.concatenate(parts)
    parts.clear()
    packed.sort()
    shared_positions, shared_counts = [], []
    # Equal anchors have equal high bits, so the sorted array can be divided by them to save memory.
    boundaries = np.searchsorted(packed, np.arange(1, 16, dtype=np.uint64) << np.uint64(60))
    for part in np.split(packed, boundaries):
        positions = (part & ((1 << position_bits) - 1)).view(np.int64)
        starts, counts = find_runs(part >> position_bits)
        is_repeated = counts > 1
        positions, counts = positions[np.repeat(is_repeated, counts)], counts[is_repeated]
        groups, starts = stream.groups[stream.find_segments(positions)], compute_offsets(counts)[:-1]
        is_shared = np.minimum.reduceat(groups, starts) != np.maximum.reduceat(groups, starts)
        shared_positions.append(positions[np.repeat(is_shared, counts)])
        shared_counts.append(counts[is_shared])
    return np.concatenate(shared_positions), np.concatenate(shared_counts)


def _rank_segments(
    stream: _WordStream, positions: Indexes, ranks: Indexes, is_stored: Mask, profile: Profile
) -> Indexes:
    """Return a distinct rank for each segment. `positions` are those of the shared anchors."""
    row_counts = np.diff(stream.segment_starts, append=len(stream.rows))
    stored_counts = np.add.reduceat(is_stored[stream.rows], stream.segment_starts, dtype=np.int64)
    # The copies are scored on the same text: the word after each anchor that they share.
    segments, is_known = stream.find_segments(positions), np.ones(len(positions), bool)
    if has_model(profile):
        lexicon = truncate_hashes(hash_texts(pl.Series(list(load_model(profile).counts), dtype=pl.String)))
        is_known = is_member(stream.words.take(positions + _ANCHOR_WORDS, mode="clip"), lexicon)
    known_counts, anchor_counts = (
        np.bincount(segments, weights, len(row_counts)) for weights in (is_known, None)
    )
    criteria = [
        ranks[stream.rows[stream.segment_starts]],
        2 * stored_counts <= row_counts,
        -np.round(known_counts / anchor_counts.clip(1), 2),
        -np.diff(stream.segment_offsets),
        row_counts,
    ]
    return np.argsort(np.lexsort(criteria[::-1]))


def _match_anchors(
    stream: _WordStream, positions: Indexes, counts: Indexes, segment_ranks: Indexes
) -> tuple[Indexes, Indexes]:
    """Pair each of `positions` with the anchor's position in its best segment, if that is another group's."""
    segments = stream.find_segments(positions)
    best = np.minimum.reduceat(
        segment_ranks[segments] * len(stream.words) + positions, compute_offsets(counts)[:-1]
    )
    targets = best % len(stream.words)
    target_segments, targets = np.repeat(stream.find_segments(targets), counts), np.repeat(targets, counts)
    is_usable = stream.groups[segments] != stream.groups[target_segments]
    # An anchor that recurs nearby, as in a sentence and its variant, has no single alignment.
    repeats = np.flatnonzero((np.diff(targets) == 0) & (np.diff(positions) <= _MAX_ANCHOR_GAP))
    is_usable[repeats] = is_usable[repeats + 1] = False
    is_book = (stream.is_book[segments] | stream.is_book[target_segments])[is_usable]
    positions, targets = positions[is_usable], targets[is_usable]
    # Independent rows of similar length are left to the comparison of whole rows, which keeps variants.
    own, other = (stream.word_counts[stream.find_rows(values)] for values in (positions, targets))
    is_resegmented = is_book | (np.maximum(own, other) >= 2 * np.minimum(own, other))
    return positions[is_resegmented], targets[is_resegmented]


def _chain_anchors(stream: _WordStream, positions: Indexes, targets: Indexes) -> _Alignment:
    """Align the words around the `positions` that follow each other as their `targets` do."""
    order = np.argsort(stream.find_segments(targets) * len(stream.words) + positions)
    positions, targets = positions[order], targets[order]
    segments = stream.find_segments(positions)
    pairs = stream.find_segments(targets) * len(stream.groups) + segments

    def is_linked(before: Indexes, after: Indexes) -> Mask:
        gaps = np.stack([positions[after] - positions[before], targets[after] - targets[before]])
        return np.asarray(
            (pairs[before] == pairs[after]) & ((gaps > 0) & (gaps <= _MAX_ANCHOR_GAP)).all(axis=0)
        )

    # A repeated phrase points to its first occurrence, out of sequence, and must not break a chain.
    is_in_sequence = np.zeros(len(positions), bool)
    for distance in (1, 2):
        before = np.arange(len(positions) - distance)
        before = before[is_linked(before, before + distance)]
        is_in_sequence[before] = is_in_sequence[before + distance] = True
    anchors = np.flatnonzero(is_in_sequence)
    is_first = np.ones(len(anchors), bool)
    is_first[1:] = ~is_linked(anchors[:-1], anchors[1:])
    sizes = np.diff(np.flatnonzero(is_first), append=len(anchors))
    is_long = np.repeat(sizes >= _MIN_CHAIN_ANCHORS, sizes)
    anchors, is_first = anchors[is_long], is_first[is_long]
    positions, targets, segments = positions[anchors], targets[anchors], segments[anchors]

    shifts, is_last = targets - positions, np.roll(is_first, -1)
    previous = np.where(is_first, positions - _MAX_ANCHOR_GAP, np.roll(positions, 1))
    following = np.where(is_last, positions + _MAX_ANCHOR_GAP, np.roll(positions, -1))
    is_parallel = ~is_first & (np.abs(shifts - np.roll(shifts, 1)) <= _MAX_DRIFT)
    # Sorted lists of sentences also form chains, but mostly with insertions between the anchors.
    pair_indexes = np.unique(pairs[anchors], return_inverse=True)[1]
    chained_counts, parallel_counts = (
        np.bincount(pair_indexes, (positions - previous) * mask) for mask in (~is_first, is_parallel)
    )
    is_edition = (parallel_counts >= np.maximum(MIN_EDITION_WORDS, chained_counts / 2))[pair_indexes]
    # Each anchor aligns a range on either side, which stays inside both segments.
    target_segments, offsets = stream.find_segments(targets), stream.segment_offsets
    starts = np.maximum.reduce([previous, offsets[segments], offsets[target_segments] - shifts])
    stops = np.minimum.reduce([following, offsets[segments + 1], offsets[target_segments + 1] - shifts])
    return _Alignment(
        starts=np.concatenate([starts, positions]),
        stops=np.concatenate([positions, stops]),
        shifts=np.tile(shifts, 2),
        is_edition=np.tile(is_edition, 2),
        is_parallel=np.concatenate([is_parallel, np.roll(is_parallel, -1)]),
    )


def _add_reversed_ranges(stream: _WordStream, alignment: _Alignment, rows: Indexes) -> _Alignment:
    """Return `alignment` with its ranges inside the ascending `rows` also aligned in the other direction."""
    row_starts, row_stops = stream.row_offsets[rows], stream.row_offsets[rows + 1]
    firsts = np.searchsorted(row_stops, alignment.starts, side="right")
    ranges, overlaps = expand_ranges(firsts, (np.searchsorted(row_starts, alignment.stops) - firsts).clip(0))
    shifts = alignment.shifts[ranges]
    reverse = _Alignment(
        starts=np.maximum(alignment.starts[ranges], row_starts[overlaps]) + shifts,
        stops=np.minimum(alignment.stops[ranges], row_stops[overlaps]) + shifts,
        shifts=-shifts,
        is_edition=np.ones(len(ranges), bool),
        is_parallel=alignment.is_parallel[ranges],
    )
    return _Alignment(*map(np.append, astuple(alignment), astuple(reverse)))


def _find_neighbors(stream: _WordStream, alignment: _Alignment, margins: Mapping[int, int]) -> pl.DataFrame:
    """Return the rows around each row in `margins`, and around its position in each aligned copy."""
    if not margins:
        return _NEIGHBOR_SCHEMA.to_frame()
    starts = np.append(alignment.starts, alignment.starts + alignment.shifts)
    order = np.argsort(starts)
    starts, shifts = starts[order], np.append(alignment.shifts, -alignment.shifts)[order]
    frames = []
    for target, row in zip(margins, np.searchsorted(stream.rows, list(margins)), strict=True):
        margin = margins[target] + _MAX_ANCHOR_GAP
        edges = np.array([stream.row_offsets[row] - margin, stream.row_offsets[row + 1] + margin - 1])
        offsets = {0}
        # Twice, since two copies may be aligned only with a third.
        for _ in range(2):
            for offset in list(offsets):
                span = slice(*np.searchsorted(starts, edges + offset))
                offsets.update((shifts[span] + offset).tolist())
        firsts, lasts = (
            stream.find_rows((np.array(list(offsets)) + edge).clip(0, len(stream.words) - 1))
            for edge in edges
        )
        rows = np.unique(expand_ranges(firsts, lasts - firsts + 1)[1])
        groups = stream.groups[stream.find_segments(stream.row_offsets[np.append(row, rows)])]
        frames.append(pl.DataFrame({"target": target, "index": rows, "is_copy": groups[1:] != groups[0]}))
    neighbors = pl.concat(frames)
    rows, inverse = np.unique(neighbors["index"], return_inverse=True)
    texts = pl.concat([texts for _, texts in stream.read_texts(rows)])
    neighbors = neighbors.with_columns(row=stream.rows[rows][inverse], text=texts.gather(inverse))
    return neighbors.select(_NEIGHBOR_SCHEMA.names()).cast(_NEIGHBOR_SCHEMA)


def _compare_words(
    stream: _WordStream, alignment: _Alignment, index: pl.DataFrame
) -> tuple[Indexes, Indexes]:
    """Return the state of each word, and for each row with a match, a row that it matches."""
    states, counterparts = np.zeros(len(stream.words), np.uint8), np.zeros(len(stream.rows), np.int32)
    is_verbatim, mismatches = np.zeros(len(stream.words), bool), [np.empty((3, 0), np.int64)]
    lengths = alignment.stops - alignment.starts
    for span in slice_by_size(lengths, _COMPARED_WORDS):
        ranges, positions = expand_ranges(alignment.starts[span], lengths[span])
        targets, words = positions + alignment.shifts[span][ranges], stream.words[positions]
        is_equal, is_edition = words == stream.words[targets], alignment.is_edition[span][ranges]
        retried = np.flatnonzero(is_edition & ~is_equal)
        for drift in _DRIFTS:
            is_equal[retried] |= words[retried] == stream.words.take(targets[retried] + drift, mode="clip")
        states[positions[is_equal & is_edition]] = _MATCHED
        is_verbatim[positions[is_equal & ~is_edition]] = True
        rows = stream.find_rows(positions[is_equal])
        firsts = find_runs(rows)[0]
        counterparts[rows[firsts]] = stream.find_rows(targets[is_equal][firsts])
        retried = retried[~is_equal[retried]]
        similar_states = np.where(alignment.is_parallel[span][ranges[retried]], _RESPELLED, _INSERTED)
        mismatches.append(np.stack([positions[retried], targets[retried], similar_states]))
    verbatim = np.flatnonzero(is_verbatim)
    states[verbatim[_measure_runs(verbatim) >= MIN_PASSAGE_WORDS]] = _MATCHED
    unmatched = np.hstack(mismatches)
    positions, targets, similar_states = unmatched[:, states[unmatched[0]] != _MATCHED]
    # OCR can misread every letter of a word, and a reviewer can replace it.
    is_similar = index["is_ocr"].to_numpy()[stream.rows[stream.find_rows(positions)]]
    is_similar |= index["is_edited"].to_numpy()[stream.rows[stream.find_rows(targets)]]
    for distance in range(-_MAX_WORD_MOVE, _MAX_WORD_MOVE + 1):
        is_similar |= stream.words[positions] == stream.words.take(targets + distance, mode="clip")
    is_similar[~is_similar] = _find_respellings(stream, positions[~is_similar], targets[~is_similar])
    np.maximum.at(states, positions[is_similar], similar_states[is_similar].astype(np.uint8))
    return states, counterparts


def _find_respellings(stream: _WordStream, positions: Indexes, targets: Indexes) -> Mask:
    """Return which words at `positions` resemble the text around their `targets`. Numbers must be equal."""
    from rapidfuzz import fuzz, process

    neighbors = [(targets + drift).clip(0, len(stream.words) - 1) for drift in _DRIFTS]
    texts, count = stream.read_words(np.concatenate([positions, *neighbors])), len(positions)
    words, *parts = (texts.slice(index * count, count) for index in range(len(neighbors) + 1))
    contexts = pl.select(pl.concat_str(parts)).to_series()
    scores = process.cpdist(words.to_list(), contexts.to_list(), scorer=fuzz.partial_ratio).ravel() / 100
    # One or two letters are too few to measure, and editions join such particles to other words.
    is_number, is_particle = words.str.contains(r"^\P{L}+$"), words.str.len_chars() <= 2
    return np.asarray(scores >= np.where(is_number, 1, np.where(is_particle, 0, _MIN_RESPELLING_SIMILARITY)))


def _measure_runs(positions: Indexes) -> Indexes:
    """Return, for each of the ascending `positions`, the length of its run of consecutive values."""
    lengths = find_runs(positions - np.arange(len(positions)))[1]
    return np.repeat(lengths, lengths)


def _remove_sentences(texts: pl.Series, states: Indexes) -> pl.Series:
    """Return `texts` without their matching sentences. `states` has one for each word."""
    table = tabulate_sentences(texts)
    sentences = table["text"]
    word_counts = hash_texts_and_count_words(sentences)[1]
    unmatched = np.flatnonzero(states != _MATCHED)
    owners = np.repeat(np.arange(len(sentences)), word_counts)[unmatched]
    unmatched_counts = np.bincount(owners, minlength=len(sentences))
    is_unique = 2 * unmatched_counts > word_counts
    min_states = np.where(word_counts >= _MIN_LONG_SENTENCE_WORDS, _INSERTED, _RESPELLED)[owners]
    is_new = (states[unmatched] < min_states) | (_measure_runs(unmatched + owners) >= _MIN_UNIQUE_RUN)
    is_unique[owners[is_new]] = True
    return join_sentence_table(table.filter(is_unique), len(texts))
