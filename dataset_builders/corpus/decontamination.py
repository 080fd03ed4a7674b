"""Removal of the sentences of evaluation sets from a corpus."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from tiwizi.charmodel.identify import load_identifier
from tiwizi.dataset_builders.corpus.clustering import MIN_DISTINCTIVE_WORDS
from tiwizi.dataset_builders.corpus.hashing import Hashes, Indexes, Mask, TextBlock, is_member, iterate_blocks
from tiwizi.dataset_builders.sources import FetchedSource
from tiwizi.errors import TiwiziError
from tiwizi.normalize import Normalizer
from tiwizi.pii_redaction import redact_contact_details
from tiwizi.profiles import Profile

NGRAM_WORDS = 10
"""A sentence that shares a word n-gram of this length with an evaluation sentence is an edited copy of it."""
_MIN_LANGUAGE_FRACTION = 0.1
"""Below this fraction, the rows that are identified as the language may be the identifier's errors."""
_MIN_CERTAIN_WORDS, _MIN_CERTAIN_SCORE = 8, 0.999
_OPENING_PUNCTUATION = "«“([-–—¿¡ "


@dataclass(frozen=True)
class EvaluationIndex:
    """The hashes of the rows of evaluation sets."""

    row_keys: Hashes
    span_keys: Hashes
    """The keys of their sentences and of their word n-grams."""

    @classmethod
    def from_texts(cls, columns: Iterable[pl.Series]) -> Self:
        row_keys, span_keys = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        for texts in columns:
            # The corpus is redacted before it is compared.
            for _, block in iterate_blocks(redact_contact_details(texts).texts):
                _, word_counts, sentence_keys = block.hash_sentences()
                has_words = block.word_counts > 0
                row_keys.append(block.keys[has_words])
                span_keys.append(sentence_keys[word_counts >= MIN_DISTINCTIVE_WORDS])
                span_keys.append(block.hash_word_ngrams(NGRAM_WORDS, has_words)[2])
        return cls(np.unique(np.concatenate(row_keys)), np.unique(np.concatenate(span_keys)))

    def remove_sentences(self, texts: pl.Series) -> tuple[pl.Series, Mask, Mask]:
        """Return `texts` without evaluation sentences, and masks of the shortened and the rejected rows.

        A rejected row, which would have almost nothing left, keeps its text for the rejection log.
        """
        is_shortened, is_rejected = np.zeros(len(texts), bool), np.zeros(len(texts), bool)
        if not len(self.row_keys):
            return texts, is_shortened, is_rejected
        shortened_texts = []
        for offset, block in iterate_blocks(texts):
            rows, word_counts, keys = block.hash_sentences()
            is_match = is_member(keys, self.span_keys) | self._match_ngrams(block)
            removed_words = np.bincount(rows, word_counts * is_match, len(block.keys))
            max_removed_words = np.maximum(block.word_counts - MIN_DISTINCTIVE_WORDS, 0)
            is_full_match = is_member(block.keys, self.row_keys) | (removed_words > max_removed_words)
            is_rejected[offset : offset + len(is_full_match)] = is_full_match
            for row in np.flatnonzero((removed_words > 0) & ~is_full_match).tolist():
                is_shortened[offset + row] = True
                sentences = np.arange(*np.searchsorted(rows, [row, row + 1]))
                shortened_texts.append(
                    _delete_sentences(texts[offset + row], block, row, sentences, is_match[sentences])
                )
        replacements = pl.Series(shortened_texts, dtype=pl.String)
        return texts.clone().scatter(np.flatnonzero(is_shortened), replacements), is_shortened, is_rejected

    def _match_ngrams(self, block: TextBlock) -> Mask:
        """Return which sentences of `block` overlap an indexed n-gram."""
        _, starts, hashes = block.hash_word_ngrams(NGRAM_WORDS, block.word_counts > 0)
        words = starts[is_member(hashes, self.span_keys), None] + np.arange(NGRAM_WORDS)
        is_match = np.zeros(len(block.sentence_word_offsets) - 1, bool)
        is_match[np.searchsorted(block.sentence_word_offsets, words, side="right") - 1] = True
        return is_match


def _delete_sentences(text: str, block: TextBlock, row: int, sentences: Indexes, mask: Mask) -> str:
    """Delete the `sentences` in `mask` from `text`, which is `row` of `block`. Line breaks are kept."""
    first_letters = block.letter_indexes[
        block.word_letter_offsets[block.sentence_word_offsets[sentences[1:]]]
    ]
    # A sentence starts at its opening quote or dash, and includes its closing punctuation.
    spans = pairwise([0, *(first_letters - block.row_character_offsets[row]).tolist()])
    offsets = [
        0,
        *(start + len(text[start:stop].rstrip(_OPENING_PUNCTUATION)) for start, stop in spans),
        len(text),
    ]
    segments = (text[start:stop] for start, stop in pairwise(offsets))
    remainder = "".join(
        "\n" * ("\n" in segment) if is_deleted else segment
        for segment, is_deleted in zip(segments, mask, strict=True)
    )
    return "\n".join(" ".join(line.split()) for line in remainder.split("\n")).strip()


def read_evaluation_sets(
    evaluation_sets: Sequence[FetchedSource], profile: Profile, uses_identifier: bool
) -> EvaluationIndex:
    """Read and index `evaluation_sets`. One that has no sentence in the language of `profile` is an error."""
    normalizer, columns = Normalizer(profile), []
    for evaluation_set in evaluation_sets:
        batches = [rows.filter(pl.col("problem").is_null())["text"] for rows in evaluation_set.batches()]
        texts = normalizer.column(pl.concat([pl.Series("text", dtype=pl.String), *batches]))
        if problem := _find_language_problem(texts, profile, uses_identifier):
            raise TiwiziError(
                f"the evaluation set {evaluation_set.name} has no sentence in {profile.name} ({problem}); "
                f"give its {profile.name} file, or set 'column' on it in a recipe"
            )
        columns.append(texts)
    return EvaluationIndex.from_texts(columns)


def _find_language_problem(texts: pl.Series, profile: Profile, uses_identifier: bool) -> str | None:
    if not texts.str.contains(r"\p{L}").any():
        return "it has no readable text"
    if not texts.str.to_lowercase().str.contains_any(list(profile.letters)).any():
        return "it is in another script"
    if not uses_identifier or (identifier := load_identifier(profile)) is None:
        return None
    languages = identifier.identify(texts)
    in_language = languages["keep"] | languages["chat"]
    # In a multilingual set the language is a small fraction, but some of its sentences are unmistakable.
    is_long = texts.str.count_matches(" ", literal=True) + 1 >= _MIN_CERTAIN_WORDS
    is_certain = is_long & (languages["score"] >= _MIN_CERTAIN_SCORE)
    main_language = languages["language"].mode().sort()[0]
    # A few sentences of a close relative are also identical to the language's own.
    has_certain = is_certain.sum() >= 1 + len(texts) // 1000 and main_language not in profile.relatives
    if has_certain or in_language.sum() >= _MIN_LANGUAGE_FRACTION * len(texts):
        return None
    return f"most of its {len(texts):,} rows are identified as {main_language}"
