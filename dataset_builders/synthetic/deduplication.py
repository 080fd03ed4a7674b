"""Semantic deduplication. Each row is compared with every row kept before it, by exact vector search.

Prompt cosine similarity alone confuses the same question with the same subject. The answers distinguish them:
two answers to one question share many character 4-grams, which can be counted without an encoder.
"""

import math
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein

from tiwizi.charmodel.words import fold_case
from tiwizi.dataset_builders.synthetic.encoder import Encoder, Vectors
from tiwizi.dataset_builders.synthetic.prompts import Prompts
from tiwizi.dataset_builders.synthetic.recipes import ENCODER, FilterRecipe
from tiwizi.dataset_builders.synthetic.rows import Row, select_kept
from tiwizi.utils.logging import track_progress

# `benchmarks/duplicates.py` shows how these were chosen, and their accuracy on held-out pairs.
DUPLICATE_SCORE = 0.90
ANSWER_WEIGHT = 0.5
NEUTRAL_OVERLAP = 0.39
MAX_ANSWER_OVERLAP = 0.5
"""More overlap than this adds nothing, so that answers alone never make two rows duplicates."""
JUDGE_MARGIN = 0.06
"""Pairs this close to the threshold go to the judge, and share a split if both are kept."""

NEAR_COPY_COSINE, NEAR_COPY_OVERLAP = 0.97, 0.85
MIN_ANSWER_WORDS = 40
"""The overlap of shorter answers is mostly due to the words that they repeat from the prompts."""
MIN_SHORT_ANSWER_AGREEMENT = 0.6
MAX_SUBSTITUTED_WORDS = 2
MAX_DETAIL_WORDS = 10
MIN_PREFIX_WORDS = 30
ENCODER_LANGUAGES = frozenset(
    regex.findall(
        r"\w+",
        "ara arb bul cat ces ckb dan deu ell eng est fas fin fra glg guj heb hin hrv hun hye ind ita jpn kat "
        "kor kur lav lit mar mkd mon msa mya nld nob pes pol por ron rus slk slv spa sqi srp swe tha tur ukr "
        "urd vie zho",
    )
)
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_NUMBER = regex.compile(r"\d+")
_OPERATOR = regex.compile(r"[+×÷^=<>*]|(?<=\d ?)[-−/](?= ?\d)|(?<=\p{Latin})#")
BLOCK_SIZE = 512
QUERY_BATCH_SIZE = 256
MAX_NEIGHBORS = 10
MAX_JUDGED_PAIRS_PER_ROW = 2
Neighbors = list[tuple[int, float]]
"""Indexes, each with its cosine similarity."""
RowPair = tuple[Row, Row]
PairJudge = Callable[[Sequence[RowPair]], list[bool | None]]
"""Returns whether each pair is a duplicate, or None where it has no verdict."""


def split_folded_words(text: str) -> list[str]:
    """Return the words and numbers of `text`, without case and letter variants."""
    return _WORD.findall(fold_case(text))


def compute_exact_key(row: Row) -> str:
    """Return a key that is equal for prompts that differ only in case, spaces and punctuation."""
    # A preference dataset has several pairs for one prompt.
    pair = "" if row.rejected_answer is None else f"{row.answer} {row.rejected_answer}"
    text = f"{row.system} {row.prompt} {pair}"
    return " ".join(
        ["".join(split_folded_words(_NUMBER.sub("0", text))), *_extract_numbers_and_operators(text)]
    )


def _extract_numbers_and_operators(text: str) -> list[str]:
    numbers = ["".join(str(unicodedata.digit(digit)) for digit in match) for match in _NUMBER.findall(text)]
    return numbers + _OPERATOR.findall(text)


@lru_cache(maxsize=2048)
def _get_character_ngrams(text: str) -> frozenset[str]:
    padded = [f" {word} " for word in split_folded_words(text)]
    return frozenset(word[start : start + 4] for word in padded for start in range(max(1, len(word) - 3)))


def compute_ngram_overlap(first: str, second: str) -> float:
    """Return the cosine similarity, from 0 to 1, of the character 4-gram sets of `first` and `second`."""
    one, other = _get_character_ngrams(first), _get_character_ngrams(second)
    return len(one & other) / math.sqrt(len(one) * len(other)) if one and other else 0.0


def _have_same_short_answer(one: Row, other: Row) -> bool:
    """Tell whether the answers have the same numbers, and agree in the words that the prompts lack."""
    if set(_extract_numbers_and_operators(one.answer)) != set(_extract_numbers_and_operators(other.answer)):
        return False
    known = set(split_folded_words(f"{one.prompt} {other.prompt}"))
    first, second = (
        " ".join(word for word in split_folded_words(row.answer) if word not in known) for row in (one, other)
    )
    return compute_ngram_overlap(first, second) >= MIN_SHORT_ANSWER_AGREEMENT


def _is_minimal_pair(first: str, second: str) -> bool:
    """Tell whether the texts differ only in a word or two that each has and the other lacks."""
    one, other = set(split_folded_words(first)), set(split_folded_words(second))
    differences = one - other, other - one
    return (
        all(0 < len(words) <= MAX_SUBSTITUTED_WORDS for words in differences)
        and len(one & other) > MAX_SUBSTITUTED_WORDS
        and compute_ngram_overlap(*map(" ".join, differences)) < 0.5
    )


def _have_conflicting_details(one: Row, other: Row) -> bool:
    """Tell whether nearly identical prompts differ, and each answer has a word that the other lacks.

    The rest of the answers may be boilerplate, as in rows that are made from a template.
    """
    prompts = [split_folded_words(row.prompt) for row in (one, other)]
    if not 0 < Levenshtein.distance(*prompts) <= MAX_SUBSTITUTED_WORDS:
        return False
    first, second = (set(split_folded_words(row.answer)) for row in (one, other))
    return bool(first - second and second - first) and len(first ^ second) <= MAX_DETAIL_WORDS


def _split_supplied_text(row: Row) -> tuple[str, str]:
    """Without an `input`, the text that follows a blank line is the supplied one."""
    instruction, _, text = row.instruction.partition("\n\n")
    return (row.instruction, row.input) if row.input else (instruction, text)


class DuplicateRule:
    """The rule of `recipe` for the language `code`: a score of at least `threshold` is a duplicate."""

    def __init__(self, recipe: FilterRecipe, prompts: Prompts, code: str) -> None:
        self.is_cosine_only = recipe.threshold is not None
        self.threshold = recipe.threshold or recipe.duplicate_score or DUPLICATE_SCORE
        self.judge_margin = 0.0 if self.is_cosine_only else JUDGE_MARGIN
        max_answer_bonus = (
            0 if self.is_cosine_only else ANSWER_WEIGHT * (MAX_ANSWER_OVERLAP - NEUTRAL_OVERLAP)
        )
        default_threshold = DUPLICATE_SCORE if recipe.encoder == ENCODER else self.threshold
        self.grouping_threshold = min(self.threshold - self.judge_margin, default_threshold - JUDGE_MARGIN)
        self.min_cosine = self.grouping_threshold - max_answer_bonus
        """A pair with a lower cosine cannot reach any threshold."""
        self.is_unsupported_language = recipe.encoder == ENCODER and code[:3] not in ENCODER_LANGUAGES
        self._negation = regex.compile(prompts.negation, regex.I)
        self._contrasts = [
            [regex.compile(rf"\b(?:{term})\b", regex.I) for term in terms] for terms in prompts.contrasts
        ]

    def score(self, one: Row, other: Row, cosine: float) -> float:
        """Adjust `cosine`, that of the prompts of `one` and `other`, by the overlap of their answers."""
        if self.is_cosine_only:
            return cosine
        # An encoder maps all text in an unsupported language to nearby vectors.
        if self.is_unsupported_language and compute_ngram_overlap(one.prompt, other.prompt) < 0.7:
            return 0.0
        if not (one.answer and other.answer) or one.answer == other.answer:
            return cosine  # An identical answer is a label or a stock phrase, and no evidence.
        if min(len(one.answer.split()), len(other.answer.split())) < MIN_ANSWER_WORDS:
            is_confirmed = _have_same_short_answer(one, other)
            return cosine if is_confirmed else min(cosine, self.threshold - self.judge_margin / 2)
        if (
            cosine >= NEAR_COPY_COSINE
            and compute_ngram_overlap(one.prompt, other.prompt) >= NEAR_COPY_OVERLAP
        ):
            return cosine  # One request may have very different answers, as for a poem.
        answer_overlap = compute_ngram_overlap(one.answer, other.answer)
        return cosine + ANSWER_WEIGHT * (min(answer_overlap, MAX_ANSWER_OVERLAP) - NEUTRAL_OVERLAP)

    def must_share_split(self, score: float, cosine: float) -> bool:
        """Tell whether a pair with this `score` and `cosine` must be in one split, as paraphrases must."""
        return score >= self.grouping_threshold or (
            score > 0 and cosine >= self.grouping_threshold + JUDGE_MARGIN
        )

    def are_distinguishable(self, one: Row, other: Row) -> bool:
        """Tell whether `one` and `other` differ in a way that an encoder does not represent well."""
        has_answers = bool(one.answer and other.answer)  # A row of a reference set has none.
        if has_answers and split_folded_words(one.system) != split_folded_words(other.system):
            return True
        if has_answers and one.rejected_answer != other.rejected_answer and one.prompt == other.prompt:
            return True
        if self.is_cosine_only:
            return False
        first, second = one.prompt, other.prompt
        answers_differ = has_answers and compute_ngram_overlap(one.answer, other.answer) < NEAR_COPY_OVERLAP
        if self._has_contrast(first, second) or (answers_differ and _is_minimal_pair(first, second)):
            return True
        if has_answers and _have_conflicting_details(one, other):
            return True
        symbols = set(_extract_numbers_and_operators(first)), set(_extract_numbers_and_operators(second))
        if all(symbols) and symbols[0] != symbols[1]:
            return True
        negated = [self._negation.search(text) is not None for text in (first, second)]
        if negated[0] != negated[1] and compute_ngram_overlap(first, second) >= 0.7:
            return True
        instructions, texts = zip(_split_supplied_text(one), _split_supplied_text(other), strict=True)
        if all(texts):
            min_overlap = NEAR_COPY_OVERLAP if answers_differ else 0.5
            return compute_ngram_overlap(*texts) < min_overlap or compute_ngram_overlap(*instructions) < 0.4
        # The encoder reads only the start of a long prompt.
        split = first.split(), second.split()
        prefix_length = sum(1 for _ in takewhile(bool, map(str.__eq__, *split)))
        suffixes = [" ".join(text[prefix_length:]) for text in split]
        return prefix_length >= MIN_PREFIX_WORDS and all(suffixes) and compute_ngram_overlap(*suffixes) < 0.5

    def _has_contrast(self, first: str, second: str) -> bool:
        for terms in self._contrasts:
            one, other = ({term for term in terms if term.search(text)} for text in (first, second))
            if one and other and one.isdisjoint(other):
                return True
        return False


class VectorIndex:
    """Exact nearest-neighbor search over unit vectors, in memory linear in their number."""

    def __init__(self) -> None:
        self._vectors: Vectors = np.empty((0, 0), np.float32)
        self._count = 0

    def add(self, vectors: Vectors) -> None:
        end = self._count + len(vectors)
        if end > len(self._vectors):
            grown = np.empty((2 * end, vectors.shape[1]), np.float32)
            if self._count:
                grown[: self._count] = self._vectors[: self._count]
            self._vectors = grown
        self._vectors[self._count : end] = vectors
        self._count = end

    def find_nearest(self, queries: Vectors, min_cosine: float) -> list[Neighbors]:
        """Return the nearest vectors to each of `queries` whose cosine is at least `min_cosine`."""
        if not self._count:
            return [[] for _ in queries]
        results = []
        for start in range(0, len(queries), QUERY_BATCH_SIZE):
            for cosines in queries[start : start + QUERY_BATCH_SIZE] @ self._vectors[: self._count].T:
                indexes = np.flatnonzero(cosines >= min_cosine)
                if len(indexes) > MAX_NEIGHBORS:
                    indexes = indexes[np.argpartition(-cosines[indexes], MAX_NEIGHBORS)[:MAX_NEIGHBORS]]
                results.append([(int(index), float(cosines[index])) for index in indexes])
        return results


def find_earlier_neighbors(vectors: Vectors, min_cosine: float) -> list[Neighbors]:
    """Return, for each of a small block of `vectors`, the earlier ones with a cosine >= `min_cosine`."""
    return [
        [(int(index), float(cosines[index])) for index in np.flatnonzero(cosines[:position] >= min_cosine)]
        for position, cosines in enumerate(vectors @ vectors.T)
    ]


class Match(NamedTuple):
    row: Row
    score: float
    cosine: float


class Deduplicator:
    """Rejects duplicates under `similarity`. `judge` decides the pairs that are close to its threshold."""

    def __init__(self, encoder: Encoder, similarity: DuplicateRule, judge: PairJudge | None = None) -> None:
        self._encoder, self._similarity, self._judge = encoder, similarity, judge
        self._index = VectorIndex()
        self._indexed: list[Row] = []
        self._by_key: dict[str, Row] = {}
        self._references: set[Row] = set()
        self._verdicts: dict[RowPair, bool | None] = {}
        self.similar_pairs: list[RowPair] = []
        """Pairs of kept rows that are similar enough to need the same split."""

    @property
    def judged_pair_count(self) -> int:
        return sum(verdict is not None for verdict in self._verdicts.values())

    def add_references(self, references: list[Row]) -> None:
        """Index `references`, the rows of other datasets, so that rows which duplicate them are rejected."""
        self._references.update(references)
        for start in track_progress(
            range(0, len(references), BLOCK_SIZE), description="encoding --against", unit="block"
        ):
            block = references[start : start + BLOCK_SIZE]
            self._index.add(self._encoder.encode([row.prompt for row in block]))
            self._indexed += block
            self._by_key |= {compute_exact_key(row): row for row in block}

    def apply(self, rows: list[Row]) -> None:
        """Reject those of `rows` that duplicate a reference or an earlier row, and index the others."""
        rows = select_kept(rows)
        for start in range(0, len(rows), BLOCK_SIZE):
            self._deduplicate_block(rows[start : start + BLOCK_SIZE])

    def _deduplicate_block(self, block: list[Row]) -> None:
        first_occurrences = {row: self._by_key.setdefault(compute_exact_key(row), row) for row in block}
        first_occurrences |= {
            row: row for row, first in first_occurrences.items() if not self._may_duplicate(row, first)
        }
        if unique_rows := [row for row, first in first_occurrences.items() if first is row]:
            self._remove_semantic_duplicates(unique_rows)
        for row, first in first_occurrences.items():
            if first is row:
                continue
            if first.rejection in ("duplicate", "in another set"):
                row.reject(first.rejection, **first.evidence)
            else:
                self._reject(row, Match(first, 1.0, 1.0))

    def _remove_semantic_duplicates(self, rows: list[Row]) -> None:
        vectors, min_cosine = self._encoder.encode([row.prompt for row in rows]), self._similarity.min_cosine
        candidates = zip(
            rows,
            self._index.find_nearest(vectors, min_cosine),
            find_earlier_neighbors(vectors, min_cosine),
            strict=True,
        )
        undecided = {
            row: [(self._indexed[index], cosine) for index, cosine in indexed]
            + [(rows[index], cosine) for index, cosine in in_block]
            for row, indexed, in_block in candidates
        }
        removed: set[Row] = set()
        while undecided:
            pairs_to_judge: list[RowPair] = []
            for row, neighbors in list(undecided.items()):
                matches = self._find_matches(row, [pair for pair in neighbors if pair[0] not in removed])
                # The decision depends on whether the match is kept, which may await the judge.
                if any(match.row in undecided for match in matches):
                    continue
                pairs = self._decide(row, matches)
                pairs_to_judge += pairs
                if not pairs:
                    del undecided[row]
                    removed.update([row] if row.rejection else [])
            if self._judge and pairs_to_judge:
                self._verdicts.update(zip(pairs_to_judge, self._judge(pairs_to_judge), strict=True))
        self._index.add(vectors[[row not in removed for row in rows]])
        self._indexed += [row for row in rows if row not in removed]

    def _find_matches(self, row: Row, neighbors: list[tuple[Row, float]]) -> list[Match]:
        closest = sorted(neighbors, key=lambda pair: -pair[1])[:MAX_NEIGHBORS]
        matches = [
            Match(other, self._similarity.score(row, other, cosine), cosine) for other, cosine in closest
        ]
        close = [match for match in matches if self._similarity.must_share_split(match.score, match.cosine)]
        return sorted(close, key=lambda match: -match.score)

    def _decide(self, row: Row, matches: list[Match]) -> list[RowPair]:
        """Reject or keep `row`, or return the pairs that the judge must classify first."""
        threshold, margin = self._similarity.threshold, self._similarity.judge_margin if self._judge else 0
        candidates = [
            match
            for match in matches
            if match.score >= threshold - margin
            and self._may_duplicate(row, match.row)
            and not self._similarity.are_distinguishable(row, match.row)
        ]
        for rank, match in enumerate(candidates):
            verdict = None
            is_borderline = match.score < threshold + margin and rank < MAX_JUDGED_PAIRS_PER_ROW
            if is_borderline and not self._is_confidential(match.row):
                if (match.row, row) not in self._verdicts:
                    return [(match.row, row)]
                verdict = self._verdicts[match.row, row]
            if match.score >= threshold if verdict is None else verdict:
                self._reject(row, match, judged=verdict is not None)
                return []
        self.similar_pairs += [(match.row, row) for match in matches if match.row not in self._references]
        return []

    def _may_duplicate(self, row: Row, other: Row) -> bool:
        """A pinned `row` has already been compared with the other rows of its release."""
        return not row.is_pinned or other in self._references

    def _is_confidential(self, row: Row) -> bool:
        """Tell whether `row` is from a private or gated reference set, which the judge must not receive."""
        source = row.input_source
        return row in self._references and source is not None and (source.private or not source.publish)

    def _reject(self, row: Row, match: Match, *, judged: bool = False) -> None:
        row.reject(
            "in another set" if match.row in self._references else "duplicate",
            duplicate_of=match.row.id,
            survivor=f"{match.row.source}, {match.row.origin}",
            survivor_prompt=match.row.prompt,
            similarity=round(min(match.score, 1.0), 4),
            cosine=round(match.cosine, 4),
            decided_by="judge" if judged else "score",
        )
