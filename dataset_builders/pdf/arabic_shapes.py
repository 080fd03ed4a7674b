"""Scores the shape of an Arabic-script glyph, and finds on which sides it joins its neighbors.

Letters share a few skeletons and differ in their dots, so a bitmap is split into connected components: the
largest is the skeleton, and the others are marks above or below it. A PDF stores no half-spaces: one followed
each letter that could join the next but is drawn in a closed form, isolated or final.
"""

import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import pymupdf
import regex
from numpy.typing import NDArray
from pymupdf import mupdf
from scipy import ndimage

from tiwizi.dataset_builders.pdf.datatypes import JOINER, PIXELS_PER_EM, Bitmap, Glyph, get_cipher_symbol
from tiwizi.dataset_builders.pdf.fonts import render_glyph
from tiwizi.dataset_builders.pdf.glyph_classifier import (
    BODY_ZONES,
    MARK_ZONES,
    MIN_FOREGROUND_COVERAGE,
    Vectors,
    compute_gradient_histograms,
)

TATWEEL = "ـ"
VOWEL_MARKS = "\u064b\u064c\u064d\u064e\u064f\u0650\u0651\u0652\u0653\u0654\u0670"
DIGITS = "۰۱۲۳۴۵۶۷۸۹"
ARABIC_DIGITS = dict(zip("٤٥٦", "۴۵۶", strict=True))
SAME_SHAPE = {"ي": "ی", "ى": "ی", "ك": "ک", "ە": "ه", "ھ": "ه", "ہ": "ه"}
"""Letters that share glyphs with a Persian letter."""
PUNCTUATION = "،؛؟٪«»"
PRESENTATION_FORMS = [*map(chr, range(0xFB50, 0xFC00)), *map(chr, range(0xFE80, 0xFEFD))]
JOIN_TOP, JOIN_BOTTOM = -0.22, 0.06
"""The band, in ems below the baseline, in which letters join."""
MAX_JOIN_GAP = 0.5
"""In pixels, between a joining stroke and the edge of its glyph's advance."""
# Feature weights, relative to the skeleton's gradient histogram, which has length 1.
MARK_PRESENCE_WEIGHT, MARK_SHAPE_WEIGHT, MARK_ASPECT_WEIGHT = 0.45, 0.35, 0.3
HEIGHT_WEIGHT, ASPECT_WEIGHT, JOIN_WEIGHT = 0.8, 0.2, 0.3
LOG_DISTANCE_WEIGHT, DISTANCE_FLOOR = 7.0, 0.05

HALF_SPACE = "\u200c"
MIN_FINAL_FRACTION = 0.3
"""A glyph that ends a word in this fraction of its occurrences is closed."""
CLUE_WEIGHT, MIN_CLOSED_MARGIN = 4.0, 2.0
"""In nats: for ending any word or lacking a joining stroke, and the total that makes a glyph closed."""

_ends_dual_joining = regex.compile(r"\p{Joining_Type=D}$").search
_STRETCH = regex.compile(
    rf"(?<=\p{{jt=D}}\p{{M}}*{HALF_SPACE}?){TATWEEL}+(?=\p{{M}}*[\p{{jt=D}}\p{{jt=R}}])"
    rf"|(?<=\p{{jt=R}}\p{{M}}*){TATWEEL}+"
)
_HALF_SPACES = regex.compile(rf"{HALF_SPACE}+(\p{{M}}*){HALF_SPACE}*(?=([\p{{jt=D}}\p{{jt=R}}])?)")


def get_digit(text: str) -> str:
    """Return the Persian form of `text` if it is one digit of any script, or else ""."""
    return DIGITS[int(text)] if len(text) == 1 and text.isdecimal() else ""


def find_joining_sides(bitmap: Bitmap, width: float) -> tuple[bool, bool]:
    """Return whether `bitmap` has a stroke at the left and at the right edge of its advance `width`."""
    top, bottom = (max(round(edge * PIXELS_PER_EM) - bitmap.top, 0) for edge in (JOIN_TOP, JOIN_BOTTOM))
    columns = np.flatnonzero((bitmap.pixels[top:bottom] >= MIN_FOREGROUND_COVERAGE).any(axis=0)) + bitmap.left
    if not len(columns):
        return False, False
    return bool(columns[0] <= MAX_JOIN_GAP), bool(columns[-1] + 1 >= width * PIXELS_PER_EM - MAX_JOIN_GAP)


def _extract_features(bitmap: Bitmap, width: float) -> Vectors:
    pixels = bitmap.pixels
    labels, count = ndimage.label(
        pixels >= min(MIN_FOREGROUND_COVERAGE, float(pixels.max())), np.ones((3, 3))
    )
    skeleton = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
    skeleton_rows, skeleton_columns = skeleton.nonzero()
    above, below = np.zeros_like(skeleton), np.zeros_like(skeleton)
    for label in range(1, count + 1):
        rows, columns = (labels == label).nonzero()
        if skeleton[rows[0], columns[0]] or len(rows) < 3:
            continue
        # A mark is below if the skeleton passes over it, as in ب and inside ج.
        is_near = np.abs(skeleton_columns - columns.mean()) < 2
        is_below = (skeleton_rows[is_near] if is_near.any() else skeleton_rows).min() < rows.mean()
        is_below &= bitmap.top + rows.mean() > JOIN_TOP * PIXELS_PER_EM
        (below if is_below else above)[rows, columns] = True

    heights = (bitmap.top + np.array([skeleton_rows.min(), skeleton_rows.max()])) / PIXELS_PER_EM
    features = [
        *_describe_part(pixels, skeleton, BODY_ZONES, 1.0, ASPECT_WEIGHT),
        heights * HEIGHT_WEIGHT,
        np.array(find_joining_sides(bitmap, width)) * JOIN_WEIGHT,
    ]
    for mark in (above, below):
        features += _describe_part(pixels, mark, MARK_ZONES, MARK_SHAPE_WEIGHT, MARK_ASPECT_WEIGHT)
        features.append(np.array([mark.any() * MARK_PRESENCE_WEIGHT]))
    return np.concatenate(features).astype(np.float32)


def _describe_part(
    pixels: NDArray[np.uint8], mask: NDArray[np.bool_], zones: int, shape_weight: float, aspect_weight: float
) -> list[Vectors]:
    """Return the weighted gradient histogram and log aspect ratio of `pixels` under `mask`, or zeros."""
    if not mask.any():
        return [np.zeros_like(part) for part in _describe_part(pixels, ~mask, zones, 0, 0)]
    (box,) = ndimage.find_objects(mask.astype(np.int8))
    image = (pixels * ndimage.binary_dilation(mask))[box]
    aspect = np.log([image.shape[1] / image.shape[0]], dtype=np.float32)
    return [compute_gradient_histograms([image], zones)[0] * shape_weight, aspect * aspect_weight]


class ArabicClassifier:
    """A nearest-neighbor classifier for every joining form of `letters`, and for digits and punctuation."""

    def __init__(self, letters: str) -> None:
        references = sorted(_render_references(letters), key=lambda reference: reference[0])
        plaintexts, self._starts = np.unique([plaintext for plaintext, _ in references], return_index=True)
        self._plaintexts: list[str] = plaintexts.tolist()
        self._points = np.stack([vector for _, vector in references])

    def score_glyphs(self, glyphs: Sequence[Glyph]) -> None:
        """Set the `shape_scores` and `shape_distance` of each of `glyphs` that has a bitmap."""
        for glyph in glyphs:
            if glyph.bitmap:
                features = _extract_features(glyph.bitmap, glyph.width or 0)
                distances = np.minimum.reduceat(np.square(self._points - features).sum(axis=1), self._starts)
                scores = -LOG_DISTANCE_WEIGHT * np.log(distances + DISTANCE_FLOOR)
                glyph.shape_scores = dict(
                    zip(self._plaintexts, (scores - scores.max()).tolist(), strict=True)
                )
                glyph.shape_distance = float(distances.min())


load_arabic_classifier = cache(ArabicClassifier)


def _render_references(letters: str) -> Iterator[tuple[str, Vectors]]:
    """Yield `(plaintext, features)` for the reference glyphs, in the typefaces that PyMuPDF includes."""
    forms = [
        form for form in PRESENTATION_FORMS if set(letters).issuperset(unicodedata.normalize("NFKC", form))
    ]
    western = string.ascii_letters + string.digits + string.punctuation + "«»“”–•"
    for font, characters in (
        (
            pymupdf.Font(script=mupdf.UCDN_SCRIPT_ARABIC),
            [*letters, *forms, *TATWEEL, *VOWEL_MARKS, *DIGITS, *ARABIC_DIGITS, *PUNCTUATION],
        ),
        *((pymupdf.Font(name), western) for name in ("tiro", "helv")),
    ):
        for character in characters:
            glyph_id = font.has_glyph(ord(character))
            if glyph_id and (bitmap := render_glyph(font.this, glyph_id)):
                width = font.glyph_advance(ord(character))
                plaintext = unicodedata.normalize("NFKC", ARABIC_DIGITS.get(character, character))
                is_open = unicodedata.decomposition(character).startswith(("<initial>", "<medial>"))
                features = _extract_features(bitmap, width)
                yield plaintext + JOINER * is_open, features
                # Alef is a plain stroke in a sans-serif typeface, and a slanted one as the second half of لا.
                if character in "I\\":
                    yield "ا", features


def get_joining_form(text: str) -> str:
    """Return `isolated`, `initial`, `medial` or `final` if `text` is a presentation form, or else ""."""
    tag = unicodedata.decomposition(text).partition(" ")[0].strip("<>") if len(text) == 1 else ""
    return tag if tag in ("isolated", "initial", "medial", "final") else ""


def clean_joining(text: str) -> str:
    """Remove from logical-order `text` the justification strokes, and the half-spaces that divide nothing."""
    # The ligature for الله often leaves its alef to a glyph of its own.
    text = _STRETCH.sub("", text).replace("االله", "الله")
    return _HALF_SPACES.sub(lambda match: match[1] + (HALF_SPACE if match[2] else ""), text)


class JoiningForms:
    """Tells which of `glyphs` are closed. `tokens` counts the ciphertext's tokens, in logical order.

    `folding` is a `str.translate` table that unifies letters with the same shapes.
    """

    def __init__(self, tokens: Counter[str], glyphs: Sequence[Glyph], folding: dict[int, str]) -> None:
        self._glyphs, self._folding = glyphs, folding
        self._counts = Counter("".join(tokens.elements()))
        self._final_counts = Counter(token[-1] for token in tokens.elements())

    def spell_letter(self, index: int, plaintext: str) -> str:
        """Return `plaintext`, with `HALF_SPACE` if glyph `index` is a closed form of that letter."""
        if not _ends_dual_joining(plaintext):
            return plaintext
        is_closed = self.get_certain_closure(index, plaintext)
        if is_closed is None:
            is_closed = self._has_closed_shape(index, plaintext.translate(self._folding))
        return plaintext + HALF_SPACE * is_closed

    def get_certain_closure(self, index: int, plaintext: str) -> bool | None:
        """Return whether glyph `index` is closed by its map, tables or positions, if they tell."""
        glyph, letter = self._glyphs[index], plaintext.translate(self._folding)
        symbol = get_cipher_symbol(index)
        is_often_final = self._final_counts[symbol] > MIN_FINAL_FRACTION * self._counts[symbol]
        closures = {
            form in ("isolated", "final")
            for text in (*glyph.table_texts, glyph.keystroke)
            if (form := get_joining_form(text))
            and unicodedata.normalize("NFKC", text).translate(self._folding) == letter
        }
        # Some fonts have one glyph for isolated and initial ط.
        if letter in "طظ" and not is_often_final:
            return False
        if len(closures) == 1:
            return closures.pop()
        # XeTeX maps the closed forms of heh to ae, which has no others.
        return True if is_often_final or glyph.keystroke == "ە" else None

    def _has_closed_shape(self, index: int, letter: str) -> bool:
        glyph = self._glyphs[index]
        if not glyph.bitmap or letter + JOINER not in glyph.shape_scores:
            return False
        reaches_left, _ = find_joining_sides(glyph.bitmap, glyph.width or 0)
        clue_count = (get_cipher_symbol(index) in self._final_counts) + (not reaches_left)
        margin = glyph.shape_scores[letter] - glyph.shape_scores[letter + JOINER]
        return margin + CLUE_WEIGHT * clue_count > MIN_CLOSED_MARGIN
