"""Finds the prompts of evaluation sets inside longer conversations, by character n-gram containment.

An embedding represents a whole prompt, so it misses a question that has its options attached or that is in a
later turn. The n-grams ignore spaces and punctuation, which vary between copies of a question.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tiwizi.charmodel.words import fold_case
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept

NGRAM_LENGTH = 10
MIN_CONTAINMENT = 0.8
MIN_CHARACTERS = 30
"""A shorter text occurs inside unrelated sentences, so it must match complete sentences or lines."""
MIN_SEGMENT_CHARACTERS = 8
MAX_DOCUMENT_FREQUENCY = 50
"""An n-gram of more reference texts than this is part of a template, and is ignored."""
_IGNORED = regex.compile(r"[^\p{L}\p{N}+×÷^=<>]+")
_NON_ASCII_DIGIT = regex.compile(r"(?![0-9])\d")
_SEGMENT_BOUNDARY = regex.compile(r"[\p{Sentence_Terminal}\n:;؛«»“”\"()]|(?=(?<!\S)\w{1,3}[)\-])")
_HASH_WEIGHTS = np.cumprod(np.full(NGRAM_LENGTH, 0x9E3779B97F4A7C15, np.uint64))


def _fold_text(text: str) -> str:
    text = fold_case(unicodedata.normalize("NFKC", text))
    return _NON_ASCII_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0])), _IGNORED.sub("", text))


def _hash_ngrams(folded: str) -> NDArray[np.uint64]:
    if len(folded) < NGRAM_LENGTH:
        return np.empty(0, np.uint64)
    code_points = np.frombuffer(folded.encode("utf-32-le"), np.uint32).astype(np.uint64)
    return np.unique(sliding_window_view(code_points, NGRAM_LENGTH) @ _HASH_WEIGHTS)


def _iterate_short_spans(text: str) -> Iterator[str]:
    """Yield each folded run of consecutive sentences or lines of `text` that is under `MIN_CHARACTERS`."""
    segments = list(filter(None, map(_fold_text, _SEGMENT_BOUNDARY.split(text))))
    for start in range(len(segments)):
        span = ""
        for segment in segments[start : start + MIN_CHARACTERS]:
            if len(span := span + segment) >= MIN_CHARACTERS:
                break
            yield span


class ContainmentIndex:
    """Indexes the user turns of `references`, the rows of the `against` sets."""

    def __init__(self, references: list[Row]) -> None:
        instruction_counts = Counter(row.instruction for row in references)
        by_text: dict[str, Row] = {}
        for row in references:
            # An instruction that several rows apply to their inputs is a template.
            parts = [row.instruction] if instruction_counts[row.instruction] == 1 else []
            for text in map(_fold_text, (*(user for user, _ in row.turns), *parts, row.input)):
                # A short part of a conversation, such as a greeting, does not identify it.
                is_complete = not (row.follow_ups or row.input) or text == _fold_text(row.prompt)
                if len(text) >= (MIN_SEGMENT_CHARACTERS if is_complete else MIN_CHARACTERS):
                    by_text.setdefault(text, row)
        self._short_texts = {text: row for text, row in by_text.items() if len(text) < MIN_CHARACTERS}
        texts = [text for text in by_text if len(text) >= MIN_CHARACTERS]
        self._rows = [by_text[text] for text in texts]
        hashes = [np.empty(0, np.uint64), *map(_hash_ngrams, texts)]
        text_indexes = np.repeat(np.arange(len(texts)), [len(ngrams) for ngrams in hashes[1:]])
        self._ngrams, ngram_indexes, counts = np.unique(
            np.concatenate(hashes), return_inverse=True, return_counts=True
        )
        # Weighted by rarity, so that the wording which questions share does not count as a match.
        weights = np.where(counts > MAX_DOCUMENT_FREQUENCY, 0, 1 / counts)[ngram_indexes]
        totals = np.bincount(text_indexes, weights, len(texts))
        self._template_texts = {texts[index]: self._rows[index] for index in np.flatnonzero(totals == 0)}
        self._weights = csr_array(
            (weights / np.maximum(totals, 1e-9)[text_indexes], (ngram_indexes, text_indexes)),
            shape=(len(self._ngrams), len(texts)),
        )
        self._weights.eliminate_zeros()

    def apply(self, rows: list[Row]) -> None:
        """Reject those of `rows` that contain a reference prompt in any message."""
        for row in select_kept(rows):
            if match := self._find_match(row):
                reference, containment = match
                row.reject(
                    "in another set",
                    duplicate_of=reference.id,
                    survivor=f"{reference.source}, {reference.origin}",
                    survivor_prompt=reference.prompt,
                    similarity=round(containment, 4),
                    decided_by="containment",
                )

    def _find_match(self, row: Row) -> tuple[Row, float] | None:
        for user, _ in row.turns if self._short_texts else ():
            for span in _iterate_short_spans(user):
                if span in self._short_texts:
                    return self._short_texts[span], 1.0
        if not self._rows:
            return None
        # Each message is scored alone, since a long conversation has many n-grams by chance.
        for text in map(_fold_text, (message["content"] for message in row.messages + row.rejected_messages)):
            hashes = _hash_ngrams(text)
            positions = np.searchsorted(self._ngrams, hashes).clip(max=len(self._ngrams) - 1)
            matched = self._weights[positions[self._ngrams[positions] == hashes]]
            if matched.nnz:
                indexes, inverse = np.unique(matched.indices, return_inverse=True)
                containments = np.bincount(inverse, matched.data)
                if containments.max() >= MIN_CONTAINMENT:
                    return self._rows[indexes[containments.argmax()]], float(containments.max())
            for template_text, reference in self._template_texts.items():
                if template_text in text:
                    return reference, 1.0
        return None
