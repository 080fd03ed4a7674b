"""Solves the fonts of an Arabic-script PDF, whose Unicode maps are often wrong for a few glyphs.

A glyph's letter is chosen from its ToUnicode entry, the embedded font's own tables, its shape, and the words
that it forms. A map that nothing contradicts is left alone. Joining forms then show the half-spaces.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from tiwizi.charmodel.model import CharModel
from tiwizi.dataset_builders.pdf.arabic_shapes import (
    HALF_SPACE,
    SAME_SHAPE,
    TATWEEL,
    VOWEL_MARKS,
    JoiningForms,
    get_digit,
    get_joining_form,
    load_arabic_classifier,
)
from tiwizi.dataset_builders.pdf.bidi import BRACKET_PAIRS
from tiwizi.dataset_builders.pdf.datatypes import (
    CIPHER_BASE,
    JOINER,
    MAX_MARK_WIDTH,
    UNSOLVED,
    Glyph,
    build_key_table,
    get_cipher_symbol,
)
from tiwizi.dataset_builders.pdf.solver import MAX_PASSES, MIN_CONFIDENCE
from tiwizi.profiles import Profile

RARE_SYMBOLS = set("#$&'*,;?@\\^_`|~•")
# In nats:
MIN_MATCH_SCORE = -5.5
"""A bitmap with this shape score for its mapped letter does not contradict the map."""
REMAP_COST, TABLE_CONFLICT_COST = 9.0, 10.0
CANDIDATE_MARGIN, SHAPE_SCORE_FLOOR = 9.0, -16.0
MISPLACED_SYMBOL_COST, SYMBOL_COST = 14.0, 5.0
RARE_SYMBOL_COST, MIN_REOPENING_MARGIN, MIN_DIGIT_MARGIN = 4.0, 1.0, 4.5
EXACT_SHAPE_DISTANCE = 0.2
"""A glyph this close to a reference is that letter, even in unknown words."""
UNKNOWN_SHAPE_DISTANCE = 0.9
"""A glyph this far from every reference is no letter, unless it completes known words."""
MAX_CANDIDATES, SAMPLE_SIZE, MAX_FULL_WEIGHT_WORDS = 20, 24, 6
MIN_FONT_WORDS, MIN_KNOWN_FRACTION = 8, 0.45
"""A font whose words, if it has so many, are less often known has no usable map or key."""
MIN_PROVING_WORDS = 4
"""In a font without a map, a letter in fewer known words needs a matching shape."""
MAX_UNSOLVED_FRACTION = 0.08
"""If more of such a font's letter glyphs are unsolved, the others are doubtful too."""
MAX_SYMBOL_DISTANCE, MAX_PERIOD_DISTANCE = 0.45, 0.3
"""Words do not identify a digit or a punctuation mark, so its shape must be this close to a reference."""
MIN_AGREEING_SCORE, MIN_SHAPE_AGREEMENT = -2.0, 0.6
"""Shapes are ignored in a font, such as a Nastaliq, that resembles its letters less often."""

_LETTER = r"[\p{Arabic}&&\p{L}]"
_search_arabic = regex.compile(_LETTER, regex.V1).search
_find_words = regex.compile(f"{_LETTER}+", regex.V1).findall
_find_misplaced_symbols = regex.compile(
    rf"(?<={_LETTER})[^{_LETTER}{HALF_SPACE}](?={_LETTER})"
    rf"|(?<={_LETTER}{HALF_SPACE}?)[\p{{Latin}}\d]|[\p{{Latin}}\d](?={_LETTER})",
    regex.V1,
).findall
_find_symbols = regex.compile(rf"[^{_LETTER}{HALF_SPACE}]", regex.V1).findall
_DECORATION = regex.compile(rf"[\p{{M}}{TATWEEL}]")


@dataclass
class ArabicSolution:
    """The solved key, with an item per glyph."""

    plaintexts: list[str]
    confidences: list[float]
    suffixes: list[str]
    """`HALF_SPACE` for a letter in a form that does not join the next, although it could."""


def solve_arabic_keys(
    text: str, glyphs: Sequence[Glyph], profile: Profile, model: CharModel | None, supplied: Mapping[int, str]
) -> ArabicSolution:
    """Solve the ciphertext `text`, which is in visual order. `supplied` fixes some plaintexts, by index."""
    load_arabic_classifier(profile.letters).score_glyphs(glyphs)
    return _ArabicSolver(text, glyphs, profile.letters, model).solve(supplied)


class _ArabicSolver:
    def __init__(self, text: str, glyphs: Sequence[Glyph], letters: str, model: CharModel | None) -> None:
        self.glyphs, self.letters, self.model = glyphs, letters, model
        self.folding = str.maketrans(
            {
                other: letter
                for other, letter in SAME_SHAPE.items()
                if other not in letters and letter in letters
            }
        )
        self.tokens_by_glyph: dict[int, list[str]] = defaultdict(list)
        """The distinct tokens with each glyph, in logical order, the most frequent first."""
        tokens = Counter(text[::-1].split())
        for token, _ in tokens.most_common():
            for symbol in set(token):
                self.tokens_by_glyph[ord(symbol) - CIPHER_BASE].append(token)
        self.joining = JoiningForms(tokens, glyphs, self.folding)
        self.mapped = [self._normalize_mapping(glyph, glyph.keystroke) for glyph in glyphs]
        self.plaintexts = [plaintext or UNSOLVED for plaintext in self.mapped]
        self.confidences = [float(bool(plaintext)) for plaintext in self.mapped]
        self.key = build_key_table(map(self.joining.spell_letter, range(len(glyphs)), self.plaintexts))
        self._word_scores: dict[str, float] = {}

    def solve(self, supplied: Mapping[int, str]) -> ArabicSolution:
        fonts: dict[str, list[int]] = defaultdict(list)
        for index, glyph in enumerate(self.glyphs):
            if index in self.tokens_by_glyph and not glyph.is_hidden:
                fonts[glyph.font].append(index)
        for font in sorted(fonts.values(), key=len, reverse=True):
            self._solve_font(font, supplied)
        for index, plaintext in supplied.items():
            self._assign(index, plaintext, 1.0)
        suffixes = [HALF_SPACE * spelling.endswith(HALF_SPACE) for spelling in self.key.values()]
        return ArabicSolution(self.plaintexts, self.confidences, suffixes)

    def _normalize_mapping(self, glyph: Glyph, text: str) -> str:
        """Return `text`, a mapping of `glyph`, in plain letters, or "" if it cannot be right."""
        if get_joining_form(text) and text not in "ﷺﷻ":
            text = unicodedata.normalize("NFKC", text).strip(f" {TATWEEL}") or TATWEEL
        if not glyph.bitmap:
            return text
        is_mark = (glyph.width or 0) < MAX_MARK_WIDTH
        if text.isspace() or (is_mark and text.isascii()) or (not is_mark and "\u0300" <= text < "\u0370"):
            return ""
        if _search_arabic(text):
            # A cluster's marks are drawn by glyphs of their own.
            text = regex.sub(r"(?<=\p{L})[\u064b-\u0652]+", "", text)
        # The normalizer converts Arabic yeh and kaf, unless they are in an Arabic quotation.
        return text if text in "يىك" else text.translate(self.folding)

    def _assign(self, index: int, plaintext: str, confidence: float) -> None:
        self.plaintexts[index], self.confidences[index] = plaintext, confidence
        self.key[CIPHER_BASE + index] = self.joining.spell_letter(index, plaintext)

    def _review_half_space(self, index: int) -> None:
        """Reopen glyph `index` if only its shape says that it is closed, and its words are likelier whole."""
        plaintext, code_point = self.plaintexts[index], CIPHER_BASE + index
        if self.key[code_point] != plaintext and self.joining.get_certain_closure(index, plaintext) is None:
            whole, split = self._score_tokens(
                [self._decipher(index, plaintext + suffix) for suffix in ("", HALF_SPACE)]
            )
            if whole > split + MIN_REOPENING_MARGIN:
                self.key[code_point] = plaintext

    def _score_shape(self, index: int, plaintext: str) -> float | None:
        """Return the shape score of glyph `index` for `plaintext`, or None if there is no reference."""
        scores, plaintext = self.glyphs[index].shape_scores, plaintext.translate(self.folding)
        forms = {plaintext, plaintext + JOINER, get_digit(plaintext)} & scores.keys()
        return max(map(scores.__getitem__, forms)) if forms else None

    def _list_nearest(self, index: int) -> list[str]:
        scores = self.glyphs[index].shape_scores
        return list(
            dict.fromkeys(
                form.rstrip(JOINER) for form in sorted(scores, key=scores.__getitem__, reverse=True)
            )
        )

    def _solve_font(self, font: list[int], supplied: Mapping[int, str]) -> None:
        is_mapped = any(
            _search_arabic(text)
            for index in font
            for text in (self.mapped[index], *self.glyphs[index].table_texts)
        )
        is_scrambled = self._review_map(font, is_mapped)
        if not is_mapped and not is_scrambled:
            return
        priors = {
            index: {supplied[index]: 0.0} if index in supplied else self._compute_priors(index, is_scrambled)
            for index in font
        }
        for index, scores in priors.items():
            self._assign(index, max(scores, key=scores.__getitem__), float(UNSOLVED not in scores))
        ambiguous = [
            index
            for index in font
            if index not in supplied and priors[index].keys() - {self.mapped[index], UNSOLVED, ""}
        ]
        for _ in range(MAX_PASSES):
            previous = list(self.plaintexts)
            for index in sorted(ambiguous, key=lambda index: -len(self.tokens_by_glyph[index])):
                self._solve_glyph(index, priors[index])
            if previous == self.plaintexts:
                break
        self._solve_split_ligatures(font)
        if is_scrambled:
            for index in self._find_unproven_glyphs(font):
                self.confidences[index] = 0.0
        for index in font:
            self._review_half_space(index)
        self._restore_digits(font)

    def _find_unproven_glyphs(self, font: list[int]) -> list[int]:
        """Return the glyphs of `font`, which has no usable map, whose plaintext lacks evidence."""
        if not (self.model and self._has_known_words(font)):
            return font
        drawn = [index for index in font if self.glyphs[index].shape_scores]
        letters = [index for index in drawn if _search_arabic(self.plaintexts[index])]
        unsolved_count = sum(self.confidences[index] < MIN_CONFIDENCE for index in letters)
        if unsolved_count > MAX_UNSOLVED_FRACTION * len(letters):
            return font
        unproven = []
        for index in drawn:
            glyph, plaintext = self.glyphs[index], self.plaintexts[index]
            if plaintext in [self._normalize_mapping(glyph, text) for text in glyph.table_texts]:
                continue
            words, score = self._list_words(index, plaintext), self._score_shape(index, plaintext) or 0
            if index in letters:
                known_count = len(self.model.counts.keys() & words)
                is_proven = score > MIN_AGREEING_SCORE or known_count >= MIN_PROVING_WORDS
            elif plaintext == TATWEEL:
                is_proven = score == 0 and bool(words)
            else:
                max_distance = MAX_PERIOD_DISTANCE if plaintext == "." else MAX_SYMBOL_DISTANCE
                is_proven = glyph.shape_distance < max_distance
            if not is_proven:
                unproven.append(index)
        return unproven

    def _review_map(self, font: list[int], is_mapped: bool) -> bool:
        """Return whether `font` draws Arabic letters, but has no map or one that is noise.

        If its map is right and its shapes disagree with it, they are ignored from here on.
        """
        shaped = [index for index in font if self.glyphs[index].shape_scores]
        scores = [self._score_shape(index, self.mapped[index]) for index in shaped if self.mapped[index]]
        agreement = sum(score is not None and score > MIN_AGREEING_SCORE for score in scores)
        if agreement >= MIN_SHAPE_AGREEMENT * len(shaped):
            return False
        letter_count = sum(
            self._list_nearest(index)[0] in self.letters
            and self.glyphs[index].shape_distance < UNKNOWN_SHAPE_DISTANCE
            for index in shaped
        )
        if 2 * letter_count > len(shaped) and not (is_mapped and self._has_known_words(font)):
            return True
        if len(scores) >= MIN_FONT_WORDS and agreement < MIN_SHAPE_AGREEMENT * len(scores):
            for index in font:
                self.glyphs[index].shape_scores = {}
                self._assign(index, self.plaintexts[index], self.confidences[index])
        return False

    def _compute_priors(self, index: int, is_scrambled: bool) -> dict[str, float]:
        """Return the candidates of glyph `index`, with their log-probabilities before word evidence."""
        glyph, mapped = self.glyphs[index], "" if is_scrambled else self.mapped[index]
        if glyph.is_blank:
            return {mapped if mapped.isspace() or mapped == HALF_SPACE else "": 0.0}
        table = [self._normalize_mapping(glyph, text) for text in glyph.table_texts]
        if mapped and any(self._are_equivalent(mapped, text) for text in table):
            return {mapped: 0.0}
        table = [text for text in table if text and not (is_scrambled and not _search_arabic(text))]
        mapped_score = self._score_shape(index, mapped) if mapped else SHAPE_SCORE_FLOOR
        is_mark = (glyph.width or 0) < MAX_MARK_WIDTH
        if not table and (digit := self._correct_digit(index, mapped)):
            return {digit: 0.0}
        if mapped and not table and (is_mark or self._is_confirmed(index, mapped, mapped_score)):
            return {mapped: 0.0}
        if not glyph.shape_scores:
            candidates = [] if is_mark or not self.model else [*self.letters, "لا"]
        elif is_mark:
            candidates = [text for text in self._list_nearest(index)[:3] if text in VOWEL_MARKS][:1]
        else:
            candidates = [
                text
                for text in self._list_nearest(index)[: MAX_CANDIDATES if is_scrambled else None]
                if text not in VOWEL_MARKS
                # A stroke vanishes from its words, so they cannot refute it: only its shape supports it.
                and (text != TATWEEL or (self._score_shape(index, text) or 0) > MIN_AGREEING_SCORE)
                and (_search_arabic(text) or (self._score_shape(index, text) or 0) > -CANDIDATE_MARGIN)
                and not (text.isascii() and text.isalnum() and _search_arabic(mapped))
            ]
        cost = REMAP_COST * bool(mapped) + TABLE_CONFLICT_COST * bool(table)
        scores = {
            text: (self._score_shape(index, text) or 0) - cost - RARE_SYMBOL_COST * (text in RARE_SYMBOLS)
            for text in candidates
        }
        if mapped:
            scores[mapped] = max(mapped_score or 0, SHAPE_SCORE_FLOOR) - TABLE_CONFLICT_COST * bool(table)
        if table:
            text = min(table, key=lambda text: (text not in self.letters, len(text)))
            scores[text] = max(self._score_shape(index, text) or 0, MIN_MATCH_SCORE)
        return scores or {UNSOLVED: 0.0}

    def _correct_digit(self, index: int, mapped: str) -> str | None:
        """Return the digit that glyph `index` draws, if it is clearly not `mapped`, which is a digit too."""
        if not get_digit(mapped) or not self.glyphs[index].shape_scores:
            return None
        scores = [self._score_shape(index, str(value)) or 0 for value in range(10)]
        best = scores.index(max(scores))
        is_contradicted = (
            scores[best] > MIN_AGREEING_SCORE and scores[best] - scores[int(mapped)] > MIN_DIGIT_MARGIN
        )
        return chr(ord(mapped) - int(mapped) + best) if is_contradicted else None

    def _are_equivalent(self, one: str, other: str) -> bool:
        one, other = (get_digit(text) or text.translate(self.folding) for text in (one, other))
        return one == other or any({one, other} == set(pair) for pair in BRACKET_PAIRS)

    def _is_confirmed(self, index: int, mapped: str, shape_score: float | None) -> bool:
        """Return whether glyph `index` has neither a shape nor words that contradict its mapping `mapped`."""
        if any(mapped in pair for pair in BRACKET_PAIRS) and self._are_equivalent(
            mapped, "".join(self._list_nearest(index)[:1])
        ):
            return True
        if shape_score is not None and shape_score < MIN_MATCH_SCORE:
            # Latin typefaces differ too much from the references to doubt a Latin letter among others.
            return not self._list_words(index, mapped)
        if mapped.translate(self.folding) not in self.letters or not self.model or shape_score == 0:
            return True
        return not self._has_unknown_words(index, mapped)

    def _has_unknown_words(self, index: int, plaintext: str) -> bool:
        """Return whether glyph `index`, read as `plaintext`, is in several words, nearly all unknown."""
        words, known = self._list_words(index, plaintext), self.model.counts if self.model else {}
        return len(words) > 2 and 5 * sum(word in known for word in words) <= len(words)

    def _decipher(self, index: int, spelling: str) -> list[str]:
        """Return a sample of the tokens with glyph `index`, read as `spelling`, without marks or strokes."""
        key = self.key | {CIPHER_BASE + index: spelling}
        text = "\n".join(self.tokens_by_glyph[index][:SAMPLE_SIZE]).translate(key)
        return _DECORATION.sub("", text).translate(self.folding).split("\n")

    def _list_words(self, index: int, plaintext: str) -> list[str]:
        return _find_words(" ".join(self._decipher(index, self.joining.spell_letter(index, plaintext))))

    def _has_known_words(self, font: list[int]) -> bool:
        words = {
            word
            for index in font
            for word in self._list_words(index, self.plaintexts[index])
            if len(word) > 2
        }
        if not self.model or len(words) < MIN_FONT_WORDS:
            return any(self.mapped[index] == self.plaintexts[index] in self.letters for index in font)
        return sum(word in self.model.counts for word in words) > MIN_KNOWN_FRACTION * len(words)

    def _score_tokens(self, samples: list[list[str]]) -> list[float]:
        """Return the log-likelihood of each list of tokens in `samples`."""
        if not self.model:
            return [0.0] * len(samples)
        texts = [" ".join(tokens) for tokens in samples]
        words = [_find_words(text) for text in texts]
        if new_words := list({word for sample in words for word in sample} - self._word_scores.keys()):
            self._word_scores |= zip(new_words, self.model.log_probabilities(new_words).tolist(), strict=True)
        return [
            sum(map(self._word_scores.__getitem__, sample))
            - sum(
                MISPLACED_SYMBOL_COST * len(_find_misplaced_symbols(token))
                + SYMBOL_COST * len(_find_symbols(token))
                for token in tokens
            )
            for sample, tokens in zip(words, samples, strict=True)
        ]

    def _solve_glyph(self, index: int, priors: dict[str, float]) -> None:
        """Give glyph `index` the best of the candidates in `priors`, with the other glyphs fixed."""
        glyph, candidates = self.glyphs[index], list(priors)
        samples = [
            self._decipher(index, self.joining.spell_letter(index, plaintext)) for plaintext in candidates
        ]
        weight = math.sqrt(min(1, MAX_FULL_WEIGHT_WORDS / len(samples[0])))
        scores = np.array(list(priors.values())) + weight * np.array(self._score_tokens(samples))
        best = int(scores.argmax())
        plaintext, confidence = candidates[best], float(1 / np.exp(scores - scores[best]).sum())
        mapped = self.mapped[index]
        if any(
            self._are_equivalent(plaintext, self._normalize_mapping(glyph, text))
            for text in (*glyph.table_texts, glyph.keystroke)
        ):
            self._assign(index, plaintext, max(confidence, MIN_CONFIDENCE))
        elif self._makes_words(index, samples[best]):
            self._assign(index, plaintext, confidence)
        elif mapped in priors and priors[mapped] > MIN_MATCH_SCORE:
            # Unknown words, such as those of an Arabic quotation, do not refute a plausible mapping.
            self._assign(index, mapped, 1.0)
        else:
            self._assign(index, plaintext, confidence * self._is_recognized(index, plaintext, samples[best]))

    def _makes_words(self, index: int, tokens: list[str]) -> bool:
        """Return whether half of `tokens` are known, and several if glyph `index` has no shape to check."""
        known = self.model.counts if self.model else {}
        known_count = sum(
            all(word in known for word in _find_words(token) or [""]) and not _find_misplaced_symbols(token)
            for token in tokens
        )
        return known_count >= max(len(tokens) / 2, 1 if self.glyphs[index].shape_scores else 3)

    def _is_recognized(self, index: int, plaintext: str, tokens: list[str]) -> bool:
        """Return whether its shape suffices to read glyph `index` as `plaintext`, giving `tokens`."""
        score = self._score_shape(index, plaintext)
        if (
            score is None
            or score <= MIN_AGREEING_SCORE
            or self.glyphs[index].shape_distance >= UNKNOWN_SHAPE_DISTANCE
        ):
            return False
        if plaintext in self.letters:
            is_exact = score == 0 and self.glyphs[index].shape_distance < EXACT_SHAPE_DISTANCE
            return self.model is not None and (is_exact or not self._has_unknown_words(index, plaintext))
        return 2 * sum(bool(_find_misplaced_symbols(token)) for token in tokens) <= len(tokens)

    def _solve_split_ligatures(self, indexes: list[int]) -> None:
        """Read two adjacent unsolved glyphs among `indexes` as the halves of لا, if that makes words."""
        unsolved = {
            get_cipher_symbol(index): index for index in indexes if self.confidences[index] < MIN_CONFIDENCE
        }
        for symbol, lam in unsolved.items():
            followers = {token.partition(symbol)[2][:1] for token in self.tokens_by_glyph[lam]}
            if len(followers) == 1 and (alef := unsolved.get(followers.pop())) is not None:
                self.key[CIPHER_BASE + alef] = "ا"
                if self._makes_words(lam, self._decipher(lam, "ل")):
                    self._assign(alef, "ا", 1.0)
                    self._assign(lam, "ل", 1.0)

    def _restore_digits(self, font: list[int]) -> None:
        """Give Persian digits their own code points, if the map of `font` was made from the font's tables.

        Such a map, known by its presentation forms, has ASCII digits wherever one glyph serves both.
        """
        if not any(get_joining_form(self.glyphs[index].keystroke) for index in font):
            return
        digits = [
            index
            for index in font
            if self.plaintexts[index].isascii()
            and get_digit(self.plaintexts[index])
            and self.glyphs[index].shape_scores
        ]
        margins = [
            self.glyphs[index].shape_scores[get_digit(self.plaintexts[index])]
            - self.glyphs[index].shape_scores[self.plaintexts[index]]
            for index in digits
        ]
        for index in digits if sum(margins) > 0 else []:
            self._assign(index, get_digit(self.plaintexts[index]), self.confidences[index])
