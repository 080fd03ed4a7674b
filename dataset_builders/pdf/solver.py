"""Solves each font as a substitution cipher, from its glyph shapes and the words that they form.

The search is coordinate ascent: each ambiguous glyph takes its best plaintext with the others fixed, until
the key stops changing. Each glyph's evidence also updates the posterior of its font's type, which resolves
rare glyphs and keeps Unicode fonts unchanged.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tiwizi.dataset_builders.pdf.datatypes import CIPHER_BASE, UNSOLVED, Glyph, build_key_table
from tiwizi.dataset_builders.pdf.language_scoring import LanguageScorer, Scores
from tiwizi.dataset_builders.pdf.priors import (
    NULL_PLAINTEXT,
    SCRAMBLED_FONT,
    UNICODE_FONT,
    UNIFORM_LOG_PRIOR,
    Candidates,
    Encoding,
    Priors,
)
from tiwizi.dataset_builders.pdf.word_likelihood import DECISIVE_MARGIN, Ciphertext, WordLikelihood

MIN_CONFIDENCE = 0.75
"""A glyph with a lower confidence is unsolved."""
MAX_PASSES = 4
MAX_UNINFORMED_GLYPHS = 6
"""Per font, of glyphs with neither bitmap nor keystroke. With more, some key would fit any text."""
MAX_LEARNED_ENCODINGS = 4
HOMOPHONE_COST, HOMOPHONE_COST_WITH_BITMAP = 5.0, 2.0
"""In nats, for assigning a letter that another glyph of the font already has."""
CASE_PAIR_BONUS = 2.5


@dataclass
class Solution:
    """The solved key. `candidates`, `plaintexts` and `confidences` have an item per glyph."""

    ciphertext: Ciphertext
    candidates: list[Candidates]
    plaintexts: list[str]
    confidences: list[float]
    encodings: list[Encoding]
    """The known encodings, then those learned from the book's main fonts."""


def solve_keys(
    text: str, glyphs: Sequence[Glyph], priors: Priors, scorer: LanguageScorer, corrections: Mapping[int, str]
) -> Solution:
    """Solve the ciphertext `text`. `corrections` fixes the plaintexts of some `glyphs`, by index."""
    candidates = [priors.list_candidates(glyph) for glyph in glyphs]
    uninformed_counts = Counter(
        glyph.font for glyph in glyphs if not glyph.keystroke and not glyph.shape_scores
    )
    for index, glyph in enumerate(glyphs):
        if index in corrections:
            candidates[index] = Candidates.from_scores(
                {corrections[index]: 0.0}, None if glyph.shape_scores else candidates[index].foreign_plaintext
            )
        elif (
            not glyph.keystroke
            and not glyph.shape_scores
            and uninformed_counts[glyph.font] > MAX_UNINFORMED_GLYPHS
        ):
            candidates[index] = Candidates.from_scores({UNSOLVED: 0.0}, None)
    return _Solver(Ciphertext(text, candidates, scorer), glyphs, candidates, priors, scorer).solve()


class _Solver:
    def __init__(
        self,
        ciphertext: Ciphertext,
        glyphs: Sequence[Glyph],
        candidates: list[Candidates],
        priors: Priors,
        scorer: LanguageScorer,
    ) -> None:
        self.ciphertext, self.glyphs, self.candidates, self.priors = ciphertext, glyphs, candidates, priors
        self.encodings = list(priors.encodings)
        self.key = build_key_table(self._guess_plaintext(index) for index in range(len(glyphs)))
        self.confidences = [float(plaintext != UNSOLVED) for plaintext in self.key.values()]
        foreign_key = {
            code_point: glyph.foreign_plaintext
            for code_point, glyph in enumerate(candidates, CIPHER_BASE)
            if glyph.foreign_plaintext
        }
        self.likelihoods = {
            index: WordLikelihood(index, glyph, candidates[index], ciphertext, scorer, self.key, foreign_key)
            for index, glyph in enumerate(glyphs)
            if len(candidates[index].plaintexts) > 1
        }

    def solve(self) -> Solution:
        fonts: dict[str, list[int]] = defaultdict(list)
        for index, glyph in enumerate(self.glyphs):
            fonts[glyph.font].append(index)
        max_encodings = len(self.encodings) + MAX_LEARNED_ENCODINGS
        for font in sorted(fonts.values(), key=lambda font: -sum(map(self._count_word_types, font))):
            self._solve_font(font)
            # A book's italic often has the key of its roman.
            key = ((self.glyphs[index].keystroke, self._get_plaintext(index)) for index in font)
            encoding = {
                keystroke: plaintext
                for keystroke, plaintext in key
                if keystroke not in ("", plaintext) and plaintext in self.priors.special_letters
            }
            is_new = not any(encoding.items() <= known.items() for known in self.encodings)
            if len(encoding) > 3 and is_new and len(self.encodings) < max_encodings:
                self.encodings.append(encoding)
        return Solution(
            self.ciphertext, self.candidates, list(self.key.values()), self.confidences, self.encodings
        )

    def _guess_plaintext(self, index: int) -> str:
        glyph, candidates = self.glyphs[index], self.candidates[index]
        if (
            len(candidates.plaintexts) == 1
            or glyph.shape_scores
            or (glyph.keystroke.isascii() and glyph.keystroke.isalnum())
        ):
            return candidates.plaintexts[int(candidates.shape_scores.argmax())]
        # A wrong letter distorts the other glyphs' word scores less than a symbol or an accent does.
        return candidates.plaintexts[1]

    def _get_plaintext(self, index: int) -> str:
        return self.key[CIPHER_BASE + index]

    def _count_word_types(self, index: int) -> int:
        return len(self.ciphertext.types_by_glyph.get(index, ()))

    def _solve_font(self, font: list[int]) -> None:
        """Run coordinate ascent over the glyphs whose indexes are in `font`, the most widely used first."""
        glyphs, candidates = self.glyphs, self.candidates
        ambiguous = sorted(
            (index for index in font if index in self.likelihoods), key=self._count_word_types, reverse=True
        )
        priors = {
            index: self.priors.compute_plaintext_priors(
                glyphs[index], candidates[index].plaintexts, self.encodings
            )
            for index in ambiguous
        }
        font_type_evidence = {
            index: _logsumexp(priors[index] + candidates[index].shape_scores, axis=1) for index in ambiguous
        }
        font_type_scores = self.priors.compute_font_type_priors(
            [glyphs[index] for index in font], self.encodings
        )
        font_type_scores += sum(font_type_evidence.values())
        font_type_scores[SCRAMBLED_FONT] += UNIFORM_LOG_PRIOR * (len(font) - len(ambiguous))
        decided = {index for index in font if index not in priors or glyphs[index].shape_scores}
        partners = _find_case_partners({index: glyphs[index].keystroke for index in font})
        for pass_index in range(MAX_PASSES):
            previous_key = dict(self.key)
            for index in ambiguous:
                other_glyph_scores = font_type_scores - font_type_evidence[index]
                prior = _logsumexp(other_glyph_scores[:, None] + priors[index], axis=0)
                evidence = candidates[index].shape_scores + self._score_key_consistency(
                    index, decided, partners[index]
                )
                word_scores = self.likelihoods[index].score_candidates(
                    prior + evidence,
                    other_glyph_scores[UNICODE_FONT] > other_glyph_scores.max() - DECISIVE_MARGIN,
                )
                font_type_evidence[index] = _logsumexp(priors[index] + evidence + word_scores, axis=1)
                font_type_scores = other_glyph_scores + font_type_evidence[index]
                self._update_key(index, prior + evidence + word_scores, word_scores)
                decided.add(index)
            if pass_index and self.key == previous_key:
                break

    def _score_key_consistency(self, index: int, decided: set[int], partners: list[int]) -> Scores:
        """Score the candidates of glyph `index` against the glyphs in `decided`.

        A font seldom has two glyphs for one letter, and often has both cases of a letter on one key.
        """
        glyph = self.glyphs[index]
        assigned = {
            self.key[CIPHER_BASE + other] for other in decided if other != index
        } - self.priors.get_known_plaintexts(glyph.keystroke)
        paired = {self._get_plaintext(other).swapcase() for other in partners if other in decided}
        cost = HOMOPHONE_COST_WITH_BITMAP if glyph.shape_scores else HOMOPHONE_COST
        plaintexts = self.candidates[index].plaintexts
        return np.array(
            [
                (plaintext != glyph.keystroke)
                * (CASE_PAIR_BONUS * (plaintext in paired) - cost * (plaintext in assigned))
                for plaintext in plaintexts
            ]
        )

    def _update_key(self, index: int, scores: Scores, word_scores: Scores) -> None:
        """Give glyph `index` the candidate with the highest of `scores`, and set its confidence."""
        glyph, plaintexts = self.glyphs[index], self.candidates[index].plaintexts
        best_index = int(scores.argmax())
        best = self.key[CIPHER_BASE + index] = plaintexts[best_index]
        if best == self.candidates[index].foreign_plaintext and word_scores[best_index] > -DECISIVE_MARGIN:
            # The text layer is accepted unless the words contradict it.
            self.confidences[index] = 1.0
        elif best == UNSOLVED or (best == NULL_PLAINTEXT and not glyph.is_blank):
            # Word evidence cannot establish a null: many words stay valid without one letter.
            self.confidences[index] = 0.0
        else:
            # Candidates that differ only in case or in orthography pool their probability.
            probabilities = np.exp(scores - scores.max())
            is_equivalent = [
                self.priors.modernize_letter(plaintext) == self.priors.modernize_letter(best)
                for plaintext in plaintexts
            ]
            self.confidences[index] = float(probabilities[is_equivalent].sum() / probabilities.sum())


def _logsumexp(log_values: Scores, axis: int) -> Scores:
    return np.asarray(np.logaddexp.reduce(log_values, axis=axis))


def _find_case_partners(keystrokes: dict[int, str]) -> dict[int, list[int]]:
    """Return, for each glyph, the glyphs whose keystroke is the same base letter in the other case."""
    bases = {index: unicodedata.normalize("NFD", keystroke)[:1] for index, keystroke in keystrokes.items()}
    by_base: dict[str, list[int]] = defaultdict(list)
    for index, base in bases.items():
        by_base[base].append(index)
    return {index: by_base[base.swapcase()] if base.isalpha() else [] for index, base in bases.items()}
