"""Finds, without word statistics, fonts that draw another script or other letters than their text layer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import regex

from tiwizi.dataset_builders.pdf.datatypes import UNSOLVED, Glyph, build_key_table, get_cipher_symbol
from tiwizi.dataset_builders.pdf.language_scoring import PUNCTUATION, find_words
from tiwizi.dataset_builders.pdf.priors import MIN_MATCH_SCORE, score_keystroke
from tiwizi.profiles import Profile

TIFINAGH_BY_KEYSTROKE = {
    **dict(zip("abgdäefkhpoxqijlmnurëvsãctïwyzç", "ⴰⴱⴳⴷⴹⴻⴼⴽⵀⵃⵄⵅⵇⵉⵊⵍⵎⵏⵓⵔⵕⵖⵙⵚⵛⵜⵟⵡⵢⵣⵥ", strict=True)),
    "å": "ⴳⵯ",
    "æ": "ⴽⵯ",
}
"""The keyboard of IRCAM's fonts from before Unicode."""
TIFINAGH_LETTERS = "".join(dict.fromkeys("".join(TIFINAGH_BY_KEYSTROKE.values()) + "ⵒⵠⵞⴵ"))
MIN_FONT_GLYPHS = 8
# Squared distances between shape features:
MAX_LATIN_DISTANCE = 0.08
"""A font that is this close to the reference typefaces is not compared with other scripts."""
MIN_UNKNOWN_SCRIPT_DISTANCE = 0.3
MAX_TIFINAGH_DISTANCE, KEYSTROKE_BONUS = 0.25, 0.04
MIN_REMAPPED_WORD_FRACTION = 0.05

_is_western = regex.compile(r"[\p{Latin}\p{Common}]?").fullmatch


def decode_other_scripts(text: str, glyphs: Sequence[Glyph]) -> dict[int, str]:
    """Return, by index in `glyphs`, the plaintexts of the fonts that draw another script on Latin keys.

    Tifinagh is read from its shapes. The glyphs of any other script are unsolved.
    """
    counts = Counter(text)
    plaintexts: dict[int, str] = {}
    for font in _group_by_font(glyphs):
        drawn = {
            index: glyph
            for index, glyph in font.items()
            if glyph.bitmap and glyph.shape_scores and _is_western(glyph.keystroke)
        }
        if len(drawn) < max(MIN_FONT_GLYPHS, len(font) / 2):
            continue
        weights = [counts[get_cipher_symbol(index)] + 1 for index in drawn]
        latin_distance = np.average([glyph.shape_distance for glyph in drawn.values()], weights=weights)
        if latin_distance < MAX_LATIN_DISTANCE:
            continue
        # The classifier needs PyMuPDF, which plain text does not.
        from tiwizi.dataset_builders.pdf.glyph_classifier import measure_tifinagh_distances

        bitmaps = [glyph.bitmap for glyph in drawn.values() if glyph.bitmap]
        distances = measure_tifinagh_distances(bitmaps, TIFINAGH_LETTERS)
        if np.average(distances.min(axis=1), weights=weights) < min(latin_distance, MAX_TIFINAGH_DISTANCE):
            plaintexts |= zip(drawn, _read_tifinagh(list(drawn.values()), distances), strict=True)
        elif latin_distance > MIN_UNKNOWN_SCRIPT_DISTANCE and not _resemble_keystrokes(list(drawn.values())):
            plaintexts |= dict.fromkeys(drawn, UNSOLVED)
    return plaintexts


def _group_by_font(glyphs: Sequence[Glyph]) -> list[dict[int, Glyph]]:
    fonts: dict[str, dict[int, Glyph]] = defaultdict(dict)
    for index, glyph in enumerate(glyphs):
        fonts[glyph.font][index] = glyph
    return list(fonts.values())


def _read_tifinagh(glyphs: list[Glyph], distances: np.ndarray) -> Iterator[str]:
    """Yield the plaintext of each of `glyphs`, from its row of `distances` to `TIFINAGH_LETTERS`."""
    typed = [TIFINAGH_BY_KEYSTROKE.get(glyph.keystroke.lower()) for glyph in glyphs]
    distances = distances - KEYSTROKE_BONUS * np.equal.outer(
        np.array(typed), np.array([*TIFINAGH_LETTERS], object)
    )
    nearest = [TIFINAGH_LETTERS[column] for column in distances.argmin(axis=1)]
    has_ircam_keys = 3 * sum(map(str.__eq__, nearest, map(str, typed))) > 2 * len(glyphs)
    for glyph, row, letter, typed_letter in zip(glyphs, distances, nearest, typed, strict=True):
        if row.min() < MAX_TIFINAGH_DISTANCE and (
            glyph.keystroke.isalpha() or row.min() < glyph.shape_distance
        ):
            yield letter
        elif has_ircam_keys and typed_letter:
            yield typed_letter
        else:
            yield glyph.keystroke if glyph.keystroke and not glyph.keystroke.isalpha() else UNSOLVED


def _resemble_keystrokes(glyphs: list[Glyph]) -> bool:
    """Return whether a quarter of `glyphs` have their keystroke among their four nearest shapes."""
    return 4 * sum(
        glyph.keystroke in sorted(glyph.shape_scores, key=glyph.shape_scores.__getitem__)[-4:]
        for glyph in glyphs
    ) > len(glyphs)


def find_remapped_glyphs(text: str, glyphs: Sequence[Glyph], profile: Profile) -> set[int]:
    """Return the indexes of the `glyphs` of the ciphertext `text` that do not stand for their keystrokes."""
    letters = set(profile.letters + profile.letters.upper())
    special_letters = {letter for letter in letters if not letter.isascii()}
    remapped: set[int] = set()
    for font in _group_by_font(glyphs):
        suspects = {
            index: glyph
            for index, glyph in font.items()
            if glyph.keystroke and _is_western(glyph.keystroke) and not glyph.is_hidden
        }
        shaped = {index: glyph for index, glyph in suspects.items() if glyph.shape_scores}
        contradicted = {index for index, glyph in shaped.items() if score_keystroke(glyph) < MIN_MATCH_SCORE}
        if len(shaped) >= MIN_FONT_GLYPHS and 2 * len(contradicted) > len(shaped):
            remapped |= shaped.keys()
        remapped |= {
            index for index in contradicted if 0 in map(glyphs[index].shape_scores.get, special_letters)
        }
        if (
            not shaped
            and special_letters
            and special_letters.isdisjoint(glyph.keystroke for glyph in font.values())
        ):
            remapped |= _find_substitutes(text, glyphs, suspects, profile)
    return remapped


def _find_substitutes(
    text: str, glyphs: Sequence[Glyph], font: dict[int, Glyph], profile: Profile
) -> set[int]:
    """Return the glyphs of `font` outside the alphabet, if they occur in many of its words."""
    if not profile.code.endswith("_Latn"):
        return set()
    symbols = {get_cipher_symbol(index) for index in font}
    key = build_key_table(glyph.keystroke for glyph in glyphs)
    words = find_words(" ".join(token for token in text.split() if token[0] in symbols).translate(key))
    expected = set(profile.letters + profile.letters.upper() + PUNCTUATION).union(profile.lookalikes)
    # Names have foreign letters in any book.
    odd_words = [
        word
        for word in words
        if word[1:].islower() and not word[0].isupper() and not expected.issuperset(word)
    ]
    if len(odd_words) <= MIN_REMAPPED_WORD_FRACTION * len(words):
        return set()
    substitutes = set("".join(odd_words)) - expected
    return {index for index, glyph in font.items() if glyph.keystroke.lower() in substitutes}
