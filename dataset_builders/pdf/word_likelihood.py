"""Tokenizes the ciphertext, and scores a glyph's candidate plaintexts in the words that contain it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from tiwizi.dataset_builders.pdf.datatypes import (
    CIPHER_BASE,
    UNSOLVED,
    Glyph,
    build_key_table,
    get_cipher_symbol,
)
from tiwizi.dataset_builders.pdf.language_scoring import (
    LINE_START,
    MAX_FOREIGN_LOG_ODDS,
    MAX_WORD_LENGTH,
    PUNCTUATION,
    SENTENCE_START,
    LanguageScorer,
    Scores,
)
from tiwizi.dataset_builders.pdf.priors import NULL_PLAINTEXT, Candidates
from tiwizi.sentences import STRONG_TERMINATORS

CONTEXT_WEIGHTS = [0.5, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1]
"""The weight of a neighboring word's language, by distance."""
CROSS_SENTENCE_WEIGHT = 0.2
MIN_FOREIGN_PROBABILITY, MAX_FOREIGN_PROBABILITY = 0.02, 0.9999
"""The floor is high because foreign names occur anywhere, and the foreign lexicons are small."""

FIRST_SAMPLE_SIZE, SAMPLE_SIZE = 8, 40
"""All candidates are scored on the first sample of types, and only the best ones on the rest."""
WORD_EVIDENCE_WEIGHT = 0.85
MAX_FULL_WEIGHT_WORDS = 12
"""Larger samples are down-weighted, or a book's spelling habits would outweigh its glyph shapes."""
MAX_SAMPLE_FOREIGN_PROBABILITY = 0.9
# In nats:
DECISIVE_MARGIN, EXCLUDED_CANDIDATE_COST = 6.0, 22.0
LOANWORD_COST = 4.0


class Ciphertext:
    """A book's ciphertext as tokens: runs of glyphs that may be letters.

    Equal tokens share a type id, so each type is scored once. `sequence` has the type id of each token.
    """

    def __init__(self, text: str, candidates: Sequence[Candidates], scorer: LanguageScorer) -> None:
        def get_fixed_symbols(characters: str) -> str:
            indexes = (
                index
                for index, glyph in enumerate(candidates)
                if len(glyph.plaintexts) == 1 and glyph.plaintexts[0] in characters
            )
            return "".join(map(get_cipher_symbol, indexes))

        separators = " \n" + get_fixed_symbols(PUNCTUATION)
        text = re.sub(
            f"(?:[\0{get_fixed_symbols(STRONG_TERMINATORS)}][{separators}]*[ \n]|^)(?=[^{separators}])",
            f"\\g<0>{SENTENCE_START}",
            text,
        )
        text = re.sub(f"\n[{separators}]*(?=[^{separators}{SENTENCE_START}])", f"\\g<0>{LINE_START}", text)
        self.segments: list[str] = re.split(f"([^{separators}]+)", text)
        """Tokens at the odd indexes, and their separators at the even ones."""
        type_ids: dict[str, int] = {}
        self.sequence = np.array(
            [type_ids.setdefault(token, len(type_ids)) for token in self.segments[1::2]], np.intp
        )
        self.types = list(type_ids)
        self.counts = np.bincount(self.sequence, minlength=len(type_ids))

        self.types_by_glyph: dict[int, list[int]] = defaultdict(list)
        """The ids of the types that contain each glyph with more than one candidate."""
        ambiguous_symbols = {
            get_cipher_symbol(index) for index, glyph in enumerate(candidates) if len(glyph.plaintexts) > 1
        }
        fixed_types = []
        for type_id, token in enumerate(self.types):
            if ambiguous_symbols.isdisjoint(token):
                fixed_types.append(type_id)
            else:
                for character in ambiguous_symbols.intersection(token):
                    self.types_by_glyph[ord(character) - CIPHER_BASE].append(type_id)

        fixed_tokens = self.decipher_types(
            fixed_types, build_key_table(glyph.plaintexts[0] for glyph in candidates)
        )
        log_odds = np.zeros(len(type_ids))
        log_odds[fixed_types] = scorer.compute_foreign_log_odds(fixed_tokens)
        # French uses the keys that legacy fonts reassign, so known foreign words are taken as typed.
        ambiguous_types = sorted(set(range(len(type_ids))).difference(fixed_types))
        typed_tokens = self.decipher_types(
            ambiguous_types, build_key_table(glyph.foreign_plaintext or UNSOLVED for glyph in candidates)
        )
        log_odds[ambiguous_types] = [
            MAX_FOREIGN_LOG_ODDS * scorer.is_foreign(token) for token in typed_tokens
        ]
        starts_sentence = np.array([token[0] == SENTENCE_START for token in self.types], np.bool_)
        self.foreign_probabilities = _estimate_foreign_probabilities(
            log_odds[self.sequence], np.cumsum(starts_sentence[self.sequence])
        )
        """The probability that each token is foreign, estimated from its context."""
        self.type_foreign_probabilities = (
            np.bincount(self.sequence, self.foreign_probabilities, len(type_ids)) / self.counts
        )

    def decipher_types(self, type_ids: Sequence[int], key: dict[int, str]) -> list[str]:
        """Return the types `type_ids` deciphered with `key`."""
        return (
            " ".join([self.types[type_id] for type_id in type_ids]).translate(key).split(" ")
            if type_ids
            else []
        )


def strip_position_markers(text: str) -> str:
    return text.replace(SENTENCE_START, "").replace(LINE_START, "")


def _estimate_foreign_probabilities(log_odds: Scores, sentence_ids: NDArray[np.intp]) -> Scores:
    """Smooth each token's foreign `log_odds` with its neighbors', and return probabilities."""
    smoothed = log_odds / 2 - 1
    for distance, weight in enumerate(CONTEXT_WEIGHTS, 1):
        weights = weight * np.where(
            sentence_ids[distance:] == sentence_ids[:-distance], 1, CROSS_SENTENCE_WEIGHT
        )
        smoothed[distance:] += weights * log_odds[:-distance]
        smoothed[:-distance] += weights * log_odds[distance:]
    probabilities: Scores = (1 / (1 + np.exp(-smoothed))).clip(
        MIN_FOREIGN_PROBABILITY, MAX_FOREIGN_PROBABILITY
    )
    return probabilities


class WordLikelihood:
    """Scores the candidate plaintexts of glyph `index` in a sample of the words that contain it.

    `key` is the solver's current key, which it mutates. `foreign_key` overrides it in foreign words.
    """

    def __init__(
        self,
        index: int,
        glyph: Glyph,
        candidates: Candidates,
        ciphertext: Ciphertext,
        scorer: LanguageScorer,
        key: dict[int, str],
        foreign_key: dict[int, str],
    ) -> None:
        self._glyph, self._candidates, self._ciphertext, self._scorer = glyph, candidates, ciphertext, scorer
        self._key, self._foreign_key = key, foreign_key
        self._symbol = get_cipher_symbol(index)
        self._sample = self._sample_types(ciphertext.types_by_glyph.get(index, []))
        self._cached: tuple[tuple[list[str], bool], Scores] | None = None

    def score_candidates(self, prior_scores: Scores, may_be_unicode: bool) -> Scores:
        """Return each candidate's word log-likelihood, with a maximum of 0. `prior_scores` guides pruning."""
        templates = self._build_templates(self._sample)
        if self._cached is None or self._cached[0] != (templates, may_be_unicode):
            words = [strip_position_markers(template) for template in templates]
            is_active = self._prune_candidates(
                [word for word in words if len(word) > 2], prior_scores, may_be_unicode
            )
            scores = self._score_sample(is_active, prior_scores) - self._penalize_lowercase(words)
            self._cached = (templates, may_be_unicode), scores - scores.max()
        return self._cached[1]

    def _build_templates(self, type_ids: Sequence[int], overrides: dict[int, str] | None = None) -> list[str]:
        """Return the types `type_ids` with every glyph deciphered except this one."""
        return self._ciphertext.decipher_types(
            type_ids, self._key | {ord(self._symbol): self._symbol} | (overrides or {})
        )

    def _sample_types(self, type_ids: list[int]) -> list[int]:
        """Return up to `SAMPLE_SIZE` of `type_ids`, preferring frequent native words."""
        type_ids = [
            type_id for type_id in type_ids if len(self._ciphertext.types[type_id]) <= MAX_WORD_LENGTH
        ]
        if not self._candidates.foreign_plaintext:
            return type_ids[:SAMPLE_SIZE]
        # Foreign words are not enciphered, and an isolated symbol gives no evidence.
        foreign = self._ciphertext.type_foreign_probabilities[type_ids]
        order = np.lexsort((-self._ciphertext.counts[type_ids], foreign.round(1)))[: 2 * SAMPLE_SIZE]
        type_ids = [type_ids[index] for index in order if foreign[index] < MAX_SAMPLE_FOREIGN_PROBABILITY]
        remainders = self._build_templates(type_ids, self._foreign_key | {ord(self._symbol): ""})
        has_letters = (any(map(str.isalpha, remainder)) for remainder in remainders)
        return list(compress(type_ids, has_letters))[:SAMPLE_SIZE]

    def _prune_candidates(
        self, words: list[str], prior_scores: Scores, may_be_unicode: bool
    ) -> NDArray[np.bool_]:
        """Return a mask of the candidates to score. An unlikely one must produce dictionary words."""
        glyph = self._glyph
        plaintexts, shape_scores = self._candidates.plaintexts, self._candidates.shape_scores
        words = words[:MAX_FULL_WEIGHT_WORDS]
        if glyph.shape_scores and self._produces_known_words(plaintexts[int(prior_scores.argmax())], words):
            is_near_best: NDArray[np.bool_] = prior_scores > prior_scores.max() - DECISIVE_MARGIN
            return is_near_best
        is_unlikely = np.zeros(len(plaintexts), np.bool_)
        if glyph.shape_scores and self._candidates.foreign_plaintext:
            # These contradict both the text layer and the bitmap.
            keystroke_score = shape_scores[plaintexts.index(self._candidates.foreign_plaintext)]
            is_unlikely = shape_scores < keystroke_score - DECISIVE_MARGIN / 2
        elif not glyph.shape_scores and (not glyph.keystroke or may_be_unicode):
            # These rest on word evidence alone, with no other sign that the font is enciphered.
            is_unlikely[1:] = True
        is_active = ~is_unlikely
        # A symbol inside a word is evidence in itself, but one word with a rare letter is not.
        min_words = 2 if glyph.keystroke.isalpha() else 1
        is_active[is_unlikely] = [
            self._produces_known_words(plaintext, words, min_words)
            for plaintext in compress(plaintexts, is_unlikely)
        ]
        if NULL_PLAINTEXT in plaintexts and not glyph.is_blank:
            medial_words = [word for word in words if self._symbol in word[1:-1]]
            is_mostly_medial = 2 * len(medial_words) > len(words)
            may_be_null = is_mostly_medial and self._produces_known_words(NULL_PLAINTEXT, medial_words)
            is_active[plaintexts.index(NULL_PLAINTEXT)] = may_be_null
        return is_active

    def _produces_known_words(self, plaintext: str, words: list[str], min_words: int = 1) -> bool:
        """Return whether `plaintext` makes half of `words`, and at least `min_words`, known words."""
        known_count = unknown_count = 0
        for word in words:
            is_known = self._scorer.is_well_formed(word.replace(self._symbol, plaintext))
            known_count, unknown_count = known_count + is_known, unknown_count + (not is_known)
            if known_count >= max(min_words, len(words) / 2) or 2 * unknown_count > len(words):
                return is_known
        return False

    def _score_sample(self, is_active: NDArray[np.bool_], prior_scores: Scores) -> Scores:
        scores = np.where(is_active, 0.0, -EXCLUDED_CANDIDATE_COST)
        weight = WORD_EVIDENCE_WEIGHT * min(1.0, MAX_FULL_WEIGHT_WORDS / max(len(self._sample), 1)) ** 0.5
        for batch in (self._sample[:FIRST_SAMPLE_SIZE], self._sample[FIRST_SAMPLE_SIZE:]):
            if batch and is_active.sum() > 1:
                log_likelihoods = weight * self._compute_log_likelihoods(
                    batch, list(compress(self._candidates.plaintexts, is_active))
                )
                scores[is_active] += log_likelihoods - log_likelihoods.max()
                scores[~is_active] += log_likelihoods.min() - log_likelihoods.max()
                is_active = is_active & (
                    prior_scores + scores > (prior_scores + scores)[is_active].max() - 2 * DECISIVE_MARGIN
                )
        return scores

    def _compute_log_likelihoods(self, type_ids: list[int], plaintexts: list[str]) -> Scores:
        """Return the log-likelihood of `type_ids` per plaintext, mixing native, foreign and loanwords."""

        def fill_templates(templates: list[str]) -> list[str]:
            return [
                template.replace(self._symbol, plaintext)
                for plaintext in plaintexts
                for template in templates
            ]

        scorer, shape = self._scorer, (len(plaintexts), -1)
        foreign_probabilities = self._ciphertext.type_foreign_probabilities[type_ids]
        native_scores = scorer.score_native(fill_templates(self._build_templates(type_ids))).reshape(shape)
        native_scores += np.log1p(-foreign_probabilities)
        foreign_templates = self._build_templates(type_ids, self._foreign_key)
        if self._candidates.foreign_plaintext:
            foreign_scores = np.logaddexp(
                scorer.score_foreign(foreign_templates) + np.log(foreign_probabilities),
                scorer.score_borrowed(foreign_templates) - LOANWORD_COST,
            )
        else:
            foreign_scores = scorer.score_foreign(fill_templates(foreign_templates)).reshape(shape)
            foreign_scores += np.log(foreign_probabilities)
        log_likelihoods = np.logaddexp(native_scores, foreign_scores).sum(axis=1)
        canonical = np.array([scorer.get_canonical_letter(plaintext) for plaintext in plaintexts])
        pooled: Scores = np.where(canonical[:, None] == canonical, log_likelihoods, -np.inf).max(axis=1)
        return pooled

    def _penalize_lowercase(self, words: list[str]) -> Scores:
        """Return a cost for lowercase candidates if the glyph occurs only at the start of `words`."""
        is_only_initial = len(words) > 2 and not any(self._symbol in word[1:] for word in words)
        is_lowercase = [
            plaintext.islower() and plaintext != self._glyph.keystroke
            for plaintext in self._candidates.plaintexts
        ]
        return np.array(is_lowercase, np.float64) * is_only_initial * min(len(words), MAX_FULL_WEIGHT_WORDS)
