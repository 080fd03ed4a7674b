"""Candidate plaintexts for each glyph, and their priors given the type of its font.

A font is a Unicode font, a scrambled font (its ToUnicode map is noise), a legacy font with an unknown key, or
a legacy font in one of the known encodings. All scores are log-probabilities.
"""

import string
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import regex

from tiwizi.dataset_builders.pdf.datatypes import (
    MAX_MARK_WIDTH,
    NOTDEF_GLYPH_ID,
    PREPOSED_MARK,
    UNSOLVED,
    Bitmap,
    Glyph,
)
from tiwizi.dataset_builders.pdf.keys import load_known_fonts
from tiwizi.dataset_builders.pdf.language_scoring import PUNCTUATION, Scores
from tiwizi.profiles import Profile

Encoding = Mapping[str, str]
UNICODE_FONT, SCRAMBLED_FONT, LEGACY_FONT = 0, 1, 2
MAX_RARE_LETTER_FREQUENCY = 0.003
"""Font makers reassigned the keys of letters whose relative frequency is below this."""
UNIFORM_LOG_PRIOR = -4.6
"""The log-probability that a glyph of a scrambled font is one given letter."""
MIN_MATCH_SCORE = -6.0
"""A bitmap with this shape score for its keystroke does not contradict the text layer."""
MIN_CANDIDATE_SCORE = -10.0
SHAPE_SCORE_FLOOR = -15.0
"""Shape evidence is bounded, since text may be set in a font other than the one it was typed for."""
KEYSTROKE_SCORE_FLOOR = -22.0
NULL_PLAINTEXT = ""
"""The plaintext of a null: a stray keystroke that went unnoticed because the font draws nothing for it."""
# Each combining mark, and the spacing character with the same shape.
MARKS_BELOW = {"\u0323": ".", "\u0327": "¸"}
MARKS_ABOVE = {"\u030c": "ˇ", "\u0301": "´", "\u0300": "`", "\u0302": "ˆ", "\u0308": "¨"}

_search_non_latin = regex.compile(r"[^\p{Latin}\p{Common}]").search


@dataclass
class Candidates:
    """The plaintexts that one glyph may stand for."""

    plaintexts: list[str]
    shape_scores: Scores
    """The log-likelihood of the glyph's bitmap for each of `plaintexts`."""
    foreign_plaintext: str | None
    """Its plaintext in a foreign word. None if the bitmap contradicts the keystroke: the key then applies."""

    @classmethod
    def from_scores(cls, scores: dict[str, float], foreign_plaintext: str | None) -> Self:
        return cls(list(scores), np.array(list(scores.values())), foreign_plaintext)


class Priors:
    def __init__(self, profile: Profile, letter_frequencies: Mapping[str, float]) -> None:
        self._known = load_known_fonts(profile)
        self._lookalikes = profile.lookalikes
        lower = profile.special_letters + self._known.older_letters
        self.special_letters = list(lower + lower.upper())
        self._marks = sorted({mark for letter in lower for mark in unicodedata.normalize("NFD", letter)[1:]})
        self._special_plaintexts = {
            *self.special_letters,
            *self._marks,
            *(PREPOSED_MARK + mark for mark in self._marks),
        }
        common = [
            letter
            for letter in string.ascii_lowercase
            if letter_frequencies.get(letter, 0) > MAX_RARE_LETTER_FREQUENCY
        ]
        self._essential_keystrokes = {*common, *map(str.upper, common), *PUNCTUATION} - set("[]*°„")
        self._expected_characters = {
            *string.ascii_letters,
            *string.digits,
            *PUNCTUATION,
            *"àâçèéêëîïôùûÉ",
            *self.special_letters,
        }
        self._geminates = [letter * 2 for letter in common + list(profile.special_letters)]
        self.encodings: list[Encoding] = list(self._known.encodings.values())
        self._known_plaintexts: dict[str, set[str]] = defaultdict(set)
        for encoding in self.encodings:
            for keystroke, plaintext in encoding.items():
                # A small letter on a capital's key is one font's oddity, and says nothing of other fonts.
                if not (keystroke.isupper() and plaintext.islower()):
                    self._known_plaintexts[keystroke].add(plaintext)

    def list_candidates(self, glyph: Glyph) -> Candidates:
        """Return the candidates for `glyph`: only its keystroke if there is no reason to doubt it."""
        keystroke = glyph.keystroke
        if glyph.mapped_text in self._lookalikes and not glyph.shape_scores:
            return _fix_plaintext(glyph.mapped_text)
        if keystroke and (
            glyph.is_hidden
            or len(keystroke) > 1
            or keystroke in self._lookalikes
            or _search_non_latin(keystroke)
        ):
            return _fix_plaintext(keystroke)
        if glyph.bitmap and glyph.width is not None and glyph.width < MAX_MARK_WIDTH:
            return _list_mark_candidates(glyph.bitmap, glyph.shape_scores)
        keystroke_score = score_keystroke(glyph) if glyph.shape_scores else 0.0
        # Word evidence decides an `e` that is closer to ɛ, or a `y` that is closer to ɣ.
        resembles_special = (
            keystroke in self._essential_keystrokes
            and keystroke_score < -1
            and 0 in map(glyph.shape_scores.get, self.special_letters)
        )
        if keystroke_score > MIN_MATCH_SCORE and not resembles_special and not self._may_be_remapped(glyph):
            return _fix_plaintext(keystroke)
        if not glyph.shape_scores:
            return self._list_candidates_without_bitmap(glyph)
        scores = (
            dict.fromkeys(self.special_letters, SHAPE_SCORE_FLOOR)
            if keystroke and keystroke not in self._essential_keystrokes
            else {}
        )
        for plaintext, score in glyph.shape_scores.items():
            if score > SHAPE_SCORE_FLOOR and (
                plaintext in scores or self._is_plausible(plaintext, score, keystroke_score)
            ):
                scores[plaintext] = score
        if keystroke:
            scores[keystroke] = max(keystroke_score, KEYSTROKE_SCORE_FLOOR)
        return Candidates.from_scores(scores, keystroke if keystroke_score > MIN_MATCH_SCORE else None)

    def _is_plausible(self, plaintext: str, score: float, keystroke_score: float) -> bool:
        return (
            score > keystroke_score
            and score + self._get_base_log_prior(plaintext) - UNIFORM_LOG_PRIOR > MIN_CANDIDATE_SCORE
        )

    def _may_be_remapped(self, glyph: Glyph) -> bool:
        """Return whether a legacy font could reassign `glyph`'s key. Old keyboards had no `š` or `ḏ`."""
        keystroke = glyph.keystroke
        if (
            keystroke in self._essential_keystrokes
            or keystroke in self._special_plaintexts
            or keystroke.isspace()
        ):
            return False
        if keystroke.isdecimal():
            return not glyph.shape_scores
        return not keystroke.isalpha() or bool(keystroke.encode("cp1252", "ignore"))

    def _list_candidates_without_bitmap(self, glyph: Glyph) -> Candidates:
        keystroke = glyph.keystroke
        if glyph.is_symbol_encoded and keystroke == "·":
            return _fix_plaintext("•")
        if not keystroke and glyph.glyph_id == NOTDEF_GLYPH_ID:
            return _fix_plaintext(UNSOLVED)
        if keystroke:
            plaintexts = [keystroke, *self.special_letters, *self._geminates]
        else:
            plaintexts = [UNSOLVED, *string.ascii_lowercase, *self.special_letters, "ff", "fi", "fl"]
        if glyph.width is None or glyph.width < MAX_MARK_WIDTH:
            plaintexts += [prefix + mark for mark in self._marks for prefix in ("", PREPOSED_MARK)]
        scores = dict.fromkeys(
            plaintexts, MIN_CANDIDATE_SCORE if glyph.is_blank and not keystroke.isascii() else 0.0
        )
        if not keystroke.isascii() or not keystroke.isalnum():
            scores[NULL_PLAINTEXT] = 0.0 if glyph.is_blank else MIN_MATCH_SCORE
        return Candidates.from_scores(scores, keystroke or None)

    def compute_font_type_priors(self, font: Sequence[Glyph], encodings: Sequence[Encoding]) -> Scores:
        """Return the log prior of each font type for `font`: Unicode, scrambled, legacy, then `encodings`."""
        # A font that maps the special letters correctly is unlikely to be a legacy font.
        is_modern = len({glyph.mapped_text for glyph in font}.intersection(self.special_letters)) > 3
        return np.array([0.0, -8.0, *[-12.0 if is_modern else -4.0] * (1 + len(encodings))])

    def compute_plaintext_priors(
        self, glyph: Glyph, plaintexts: list[str], encodings: Sequence[Encoding]
    ) -> Scores:
        """Return the log prior of each of `plaintexts` (columns) for `glyph` in each font type (rows)."""
        keystroke = glyph.keystroke
        base_priors = [self._get_base_log_prior(plaintext) for plaintext in plaintexts]
        if not keystroke or keystroke.isspace() or (glyph.is_symbol_encoded and glyph.shape_scores):
            rows = np.tile(base_priors, (LEGACY_FONT + 1 + len(encodings), 1))
        else:
            unicode_priors = [
                0.0 if plaintext == keystroke else -14.0 + base_prior
                for plaintext, base_prior in zip(plaintexts, base_priors, strict=True)
            ]
            legacy_priors = [self._get_legacy_log_prior(keystroke, plaintext) for plaintext in plaintexts]
            rows = np.array([unicode_priors, base_priors, *[legacy_priors] * (1 + len(encodings))])
        for row, encoding in zip(rows[LEGACY_FONT + 1 :], encodings, strict=True):
            if encoding.get(keystroke) in plaintexts:
                row -= 2.5
                row[plaintexts.index(encoding[keystroke])] = -0.1
        # Even Unicode fonts have substitute characters, and maps that omit a diacritic.
        for column, plaintext in enumerate(plaintexts):
            is_missing_mark = (
                plaintext != keystroke
                and plaintext in self._special_plaintexts
                and unicodedata.normalize("NFD", plaintext)[0] == keystroke
            )
            if plaintext == self._known.stand_ins.get(keystroke) or (is_missing_mark and glyph.shape_scores):
                rows[:, column] = rows[:, column].clip(min=-7.0 if is_missing_mark else -3.0)
        return rows

    def _get_base_log_prior(self, plaintext: str) -> float:
        if (
            plaintext in self._expected_characters
            or plaintext in self._special_plaintexts
            or plaintext == UNSOLVED
        ):
            return UNIFORM_LOG_PRIOR
        return -9.0 if len(plaintext) == 1 else -6.0

    def _get_legacy_log_prior(self, keystroke: str, plaintext: str) -> float:
        is_essential = keystroke in self._essential_keystrokes or keystroke.isdecimal()
        if plaintext == keystroke:
            return 0.0 if is_essential else -0.7
        if plaintext in self.get_known_plaintexts(keystroke):
            return -2.0
        if plaintext in self._special_plaintexts:
            cost = 3.3 if plaintext.isalpha() else 5.0
            cost += 1.0 * (plaintext.lower() in self._known.older_letters)
            cost += 1.5 * (keystroke.isalpha() and keystroke.isupper() != plaintext.isupper())
        else:
            cost = (3.5 if len(plaintext) == 1 else 1.5) - self._get_base_log_prior(plaintext)
        return -cost - 6.0 * is_essential

    def modernize_letter(self, plaintext: str) -> str:
        """Return `plaintext` in lowercase, with a letter of an older orthography in its modern spelling."""
        lower = plaintext.lower()
        return self._known.also_spelt.get(lower, [lower])[0] if lower in self._known.older_letters else lower

    def get_known_plaintexts(self, keystroke: str) -> set[str]:
        """Return the plaintexts that the known encodings give `keystroke`."""
        return self._known_plaintexts[keystroke]


def score_keystroke(glyph: Glyph) -> float:
    """Return the shape score of `glyph` for its own keystroke."""
    keystroke, shape_scores = glyph.keystroke, glyph.shape_scores
    if not keystroke or keystroke.isspace():
        return KEYSTROKE_SCORE_FLOOR
    if keystroke in shape_scores:
        return shape_scores[keystroke]
    # The keystroke has no reference glyph, but its base letter with other accents may.
    base = unicodedata.normalize("NFKD", keystroke)[0]
    related_scores = [
        score
        for plaintext, score in shape_scores.items()
        if unicodedata.normalize("NFD", plaintext)[:1] == base
    ]
    return max([*related_scores, shape_scores[UNSOLVED]]) if related_scores else 0.0


def _list_mark_candidates(bitmap: Bitmap, shape_scores: Mapping[str, float]) -> Candidates:
    """Return the diacritics that a zero-width glyph may be, on the letter that `bitmap` overlaps."""
    height, width = bitmap.pixels.shape
    prefix = PREPOSED_MARK if bitmap.left + width / 2 > 0 else ""
    marks = MARKS_BELOW if bitmap.top + height / 2 > 0 else MARKS_ABOVE
    return Candidates.from_scores(
        {prefix + mark: shape_scores.get(shape, 0.0) / 2 for mark, shape in marks.items()}, None
    )


def _fix_plaintext(plaintext: str) -> Candidates:
    return Candidates.from_scores({plaintext: 0.0}, plaintext)
