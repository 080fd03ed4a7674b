"""Scores a glyph's shape against the typefaces that PyMuPDF includes.

A bitmap is split into its body and the diacritics above and below, so that a dot has the same weight in a
bold typeface as in a light one. Each part is described by a histogram of oriented gradients.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pymupdf
from numpy.typing import NDArray
from pymupdf import mupdf

from tiwizi.dataset_builders.pdf import ensure_cached_file
from tiwizi.dataset_builders.pdf.datatypes import PIXELS_PER_EM, UNSOLVED, Bitmap, Glyph
from tiwizi.dataset_builders.pdf.fonts import render_glyph
from tiwizi.utils.files import hash_text

Vectors = NDArray[np.float32]

GRID_SIZE = 22
DIRECTION_COUNT = 8
BODY_ZONES, MARK_ZONES = 5, 3
MIN_FOREGROUND_COVERAGE = 90
ASCENDER_HEIGHT = 0.72
"""The height of tall letters, in ems, to which every font is scaled."""
BODY = slice(0, DIRECTION_COUNT * BODY_ZONES**2 + 3)
ABOVE = slice(BODY.stop, BODY.stop + DIRECTION_COUNT * MARK_ZONES**2)
BELOW = slice(ABOVE.stop, ABOVE.stop + DIRECTION_COUNT * MARK_ZONES**2)
# Feature weights, relative to the body's gradient histogram, which has length 1.
MARK_WEIGHT, TOP_WEIGHT, BOTTOM_WEIGHT, ASPECT_WEIGHT = 0.6, 1.8, 1.8, 0.16

STYLES = [(bold, italic) for bold in (0, 1) for italic in (0, 1)]
REFERENCE_TYPEFACES = [
    ("Noto Serif", 0, 0),  # First: it supplies the diacritics that other typefaces lack.
    *((name, *style) for name in ("Times", "Helvetica", "Charis SIL") for style in STYLES),
    ("Courier", 1, 0),
    ("Courier", 1, 1),
    ("Symbol", 0, 0),
]
NOTDEF_BOX = "□"
CP1252_CHARACTERS = bytes(range(0x21, 0x100)).decode("cp1252", "ignore")
SCIENTIFIC_CHARACTERS = "ˇβδθλπφωΔΩ→√∞≤≥"
LIGATURES = {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
ALLOGRAPHS = {"ɑ": "a", "α": "a", "ɡ": "g", "ț": "ţ", "Ț": "Ţ", "ğ": "ǧ", "Ğ": "Ǧ"}
LOG_DISTANCE_WEIGHT = 9.0
"""The log-likelihood lost when the distance from a reference grows by a factor of e."""
DISTANCE_FLOOR = 0.03
"""The smallest distance between two typefaces' versions of one letter."""
UNKNOWN_CLASS_DISTANCE = 0.3
"""The distance at which a glyph is as likely to be a character that has no reference."""
MIN_DIGRAPH_DISTANCE = 0.12
"""A wide glyph this far from every reference is also scored as two letters."""


class GlyphParts(NamedTuple):
    body: NDArray[np.uint8]
    above: NDArray[np.uint8] | None
    below: NDArray[np.uint8] | None
    top: float
    """Of the body, in ems above the baseline."""
    bottom: float


def extract_features(bitmaps: Sequence[Bitmap], *, split_marks: bool = True) -> Vectors:
    """Return a feature vector for each of one font's `bitmaps`.

    With `split_marks` False, diacritics are treated as part of the letter's body.
    """
    parts = [_segment_glyph(bitmap, split_marks) for bitmap in bitmaps]
    heights = np.array([(part.top, part.bottom) for part in parts])
    # Normalize the ascender height, unless there are too few glyphs to include a tall letter.
    ascender = np.quantile(heights[:, 0], 0.85)
    if len(parts) >= 20 and ascender > 0.56:
        heights *= ASCENDER_HEIGHT / ascender
    aspects = np.log([part.body.shape[1] / part.body.shape[0] for part in parts])

    vectors = np.zeros((len(parts), BELOW.stop), np.float32)
    edges = compute_gradient_histograms([part.body for part in parts], BODY_ZONES)
    vectors[:, BODY] = np.column_stack(
        [edges, heights * (TOP_WEIGHT, BOTTOM_WEIGHT), aspects * ASPECT_WEIGHT]
    )
    for feature_slice, marks in (
        (ABOVE, [part.above for part in parts]),
        (BELOW, [part.below for part in parts]),
    ):
        present = {row: mark for row, mark in enumerate(marks) if mark is not None}
        if present:
            vectors[list(present), feature_slice] = MARK_WEIGHT * compute_gradient_histograms(
                list(present.values()), MARK_ZONES
            )
    return vectors


def scale_to_capitals(vector: Vectors) -> Vectors:
    """Return the lowercase `vector` at capital height, once with its descender and once without."""
    capitals = np.stack([vector, vector])
    capitals[:, BODY.stop - 3] = ASCENDER_HEIGHT * TOP_WEIGHT
    capitals[1, BODY.stop - 2] = 0
    return capitals


def _segment_glyph(bitmap: Bitmap, split_marks: bool) -> GlyphParts:
    """Split `bitmap` at blank rows into its body and the marks above and below."""
    pixels = bitmap.pixels
    foreground = pixels >= min(MIN_FOREGROUND_COVERAGE, float(pixels.max()))
    row_sums = foreground.sum(axis=1).tolist()
    bands: list[list[int]] = []
    for row, row_sum in enumerate(row_sums):
        if row_sum and bands and (bands[-1][1] == row or not split_marks):
            bands[-1][1] = row + 1
        elif row_sum:
            bands.append([row, row + 1])
    masses = [sum(row_sums[start:stop]) for start, stop in bands]
    # Of the equal halves of a colon, the lower one is the body.
    start, stop = [band for band, mass in zip(bands, masses, strict=True) if mass > 0.7 * max(masses)][-1]

    def crop_rows(first: int, last: int) -> NDArray[np.uint8]:
        columns = np.flatnonzero(foreground[first:last].any(axis=0))
        return pixels[first:last, columns[0] : columns[-1] + 1]

    higher = [band for band in bands if band[1] <= start]
    lower = [band for band in bands if band[0] >= stop]
    return GlyphParts(
        crop_rows(start, stop),
        crop_rows(higher[0][0], higher[-1][1]) if higher else None,
        crop_rows(lower[0][0], lower[-1][1]) if lower else None,
        -(bitmap.top + start) / PIXELS_PER_EM,
        -(bitmap.top + stop) / PIXELS_PER_EM,
    )


def compute_gradient_histograms(images: Sequence[NDArray[np.uint8]], zones: int) -> Vectors:
    """Return a unit-length histogram of gradient directions over `zones` x `zones` cells for each image."""
    grids = np.stack([_resize_to_grid(image) for image in images])
    dy = grids[:, 2:, 1:-1] - grids[:, :-2, 1:-1]
    dx = grids[:, 1:-1, 2:] - grids[:, 1:-1, :-2]
    # Each gradient is split between the nearest axis and the nearest diagonal.
    abs_dy, abs_dx = np.abs(dy), np.abs(dx)
    diagonal = np.minimum(abs_dy, abs_dx) * np.float32(2**0.5)
    horizontal, vertical = np.maximum(abs_dx - abs_dy, 0), np.maximum(abs_dy - abs_dx, 0)
    is_right, is_down = dx > 0, dy > 0
    planes = [horizontal * is_right, horizontal * ~is_right, vertical * is_down, vertical * ~is_down]
    planes += [
        diagonal * (x_sign & y_sign) for x_sign in (is_right, ~is_right) for y_sign in (is_down, ~is_down)
    ]
    pooled = np.stack(planes, axis=1).reshape(-1, (GRID_SIZE - 2) ** 2) @ _build_zone_weights(zones)
    vectors = np.sqrt(pooled.reshape(len(images), -1))
    unit: Vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
    return unit


def _resize_to_grid(image: NDArray[np.uint8]) -> Vectors:
    """Resize `image` to the grid. A narrow one is only partly widened, or `l` would fill the grid."""
    height, width = image.shape
    inner_size = GRID_SIZE - 4
    aspect_ratio = (min(height, width) / max(height, width)) ** 0.4
    shorter = round(inner_size * aspect_ratio)
    rows, columns = (inner_size, shorter) if height >= width else (shorter, inner_size)
    return np.asarray(
        _build_resampling_matrix(height, rows) @ image @ _build_resampling_matrix(width, columns).T
    )


@cache
def _build_resampling_matrix(length: int, target_length: int) -> Vectors:
    positions = (np.arange(length) + 0.5) * target_length / length + (GRID_SIZE - target_length) / 2 - 0.5
    blur = max(0.7, 0.6 * target_length / length)
    weights = (
        np.exp(-0.5 * ((np.arange(GRID_SIZE)[:, None] - positions) / blur) ** 2)
        * target_length
        / length
        / blur
    )
    return np.where(weights > 1e-4, weights, 0).astype(np.float32)


@cache
def _build_zone_weights(zones: int) -> Vectors:
    size = GRID_SIZE - 2
    centers = (np.arange(zones) + 0.5) * size / zones - 0.5
    weights = np.exp(-0.5 * ((np.arange(size)[:, None] - centers) / (0.45 * size / zones)) ** 2)
    return np.kron(weights, weights).round(4).astype(np.float32)


class GlyphClassifier:
    """A nearest-neighbor classifier for `letters`, their `lookalikes` and common Western characters."""

    def __init__(self, letters: str, lookalikes: tuple[tuple[str, str], ...]) -> None:
        forms = {
            character: character
            for character in CP1252_CHARACTERS + SCIENTIFIC_CHARACTERS + letters + letters.upper()
        }
        forms |= {letter * 2: letter * 2 for letter in letters}
        forms |= LIGATURES | dict(lookalikes)
        forms |= {form: plaintext for form, plaintext in ALLOGRAPHS.items() if plaintext in forms}
        forms = {form: plaintext for form, plaintext in forms.items() if form.isprintable()}
        name = hash_text(repr(forms))
        with np.load(
            ensure_cached_file(f"references-{name}.npz", lambda path: _write_references(path, forms))
        ) as stored:
            self.plaintexts: list[str] = [*stored["plaintexts"].tolist(), UNSOLVED]
            self._starts, self._axes, self._points = stored["starts"], stored["axes"], stored["points"]
        self._norms = np.square(self._points).sum(axis=1)

    def score_glyphs(self, glyphs: Sequence[Glyph]) -> None:
        """Set the `shape_scores` of each of `glyphs` that has a bitmap."""
        fonts: dict[str, list[tuple[Glyph, Bitmap]]] = defaultdict(list)
        for glyph in glyphs:
            if glyph.bitmap:
                fonts[glyph.font].append((glyph, glyph.bitmap))
        for font in fonts.values():
            distances = self._compute_distances([bitmap for _, bitmap in font])
            for (glyph, bitmap), row, scores in zip(
                font, distances, _score_distances(distances), strict=True
            ):
                nearest, digraphs = self.plaintexts[row.argmin()], {}
                is_wide = bitmap.pixels.shape[1] > 0.6 * PIXELS_PER_EM
                if (
                    is_wide
                    and nearest != glyph.keystroke
                    and (row.min() > MIN_DIGRAPH_DISTANCE or len(nearest) == 2)
                ):
                    digraphs = dict(self._score_digraphs(bitmap))
                best = max([float(scores.max()), *digraphs.values()])
                glyph_scores = dict(zip(self.plaintexts, (scores - best).tolist(), strict=True))
                for digraph, score in digraphs.items():
                    glyph_scores[digraph] = max(score - best, glyph_scores.get(digraph, -np.inf))
                # A .notdef box is no evidence of any letter.
                if glyph_scores.pop(NOTDEF_BOX) < 0:
                    glyph.shape_scores, glyph.shape_distance = glyph_scores, float(row[:-1].min())

    def _score_digraphs(self, bitmap: Bitmap) -> Iterator[tuple[str, float]]:
        """Split `bitmap` at its lightest middle column, and yield letter pairs with their log-likelihoods."""
        margin = bitmap.pixels.shape[1] // 4
        split_column = margin + int(bitmap.pixels[:, margin:-margin].sum(axis=0).argmin())
        halves = [Bitmap(pixels, 0, bitmap.top) for pixels in np.hsplit(bitmap.pixels, [split_column])]
        if not all(half.pixels.any() for half in halves):
            return
        distances = self._compute_distances(halves)
        nearest = (
            [(self.plaintexts[column], row[column]) for column in row.argsort()[:5]] for row in distances
        )
        for (first, first_distance), (second, second_distance) in product(*nearest):
            if len(digraph := first + second) == 2 and digraph.isalpha():
                yield digraph, float(_score_distances(np.maximum(first_distance, second_distance)))

    def _compute_distances(self, bitmaps: list[Bitmap]) -> Vectors:
        """Return the squared distance from each of `bitmaps` to the nearest reference of each plaintext."""
        points = extract_features(bitmaps) @ self._axes
        squares = self._norms - 2 * points @ self._points.T + np.square(points).sum(axis=1, keepdims=True)
        nearest = np.minimum.reduceat(squares, self._starts, axis=1).clip(min=0)
        return np.column_stack([nearest, np.full(len(points), UNKNOWN_CLASS_DISTANCE, np.float32)])


load_glyph_classifier = cache(GlyphClassifier)


def measure_tifinagh_distances(bitmaps: Sequence[Bitmap], letters: str) -> Vectors:
    """Return the squared distance from each of one font's `bitmaps` to each of the Tifinagh `letters`."""
    font = pymupdf.Font(script=mupdf.UCDN_SCRIPT_TIFINAGH)
    references = [bitmap for letter in letters if (bitmap := _render_form(font.this, letter))]
    features = extract_features(bitmaps, split_marks=False)[:, None]
    return np.asarray(np.square(features - extract_features(references, split_marks=False)).sum(axis=2))


def _score_distances(distances: Vectors) -> Vectors:
    scores: Vectors = -LOG_DISTANCE_WEIGHT * np.log(distances + DISTANCE_FLOOR)
    return scores


def _write_references(path: Path, forms: dict[str, str]) -> None:
    """Render `forms` (drawn form -> plaintext) in every reference typeface, and save features to `path`."""
    donors: dict[str, Vectors] = {}
    fonts = [*(mupdf.fz_new_builtin_font(*face) for face in REFERENCE_TYPEFACES), mupdf.fz_new_cjk_font(0)]
    references = [reference for font in fonts for reference in _extract_references(font, forms, donors)]
    references += [(NOTDEF_BOX, vector) for vector in extract_features(list(_render_notdef_boxes()))]
    references.sort(key=lambda reference: reference[0])
    plaintexts, starts = np.unique([plaintext for plaintext, _ in references], return_index=True)
    vectors = np.stack([vector for _, vector in references])
    # 96 principal components keep nearly all the variance, at a quarter of the comparison cost.
    axes = np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -96:]
    with path.open("wb") as file:
        np.savez(file, plaintexts=plaintexts, starts=starts, axes=axes, points=vectors @ axes)


def _extract_references(
    font: Any, forms: dict[str, str], donors: dict[str, Vectors]
) -> Iterator[tuple[str, Vectors]]:
    """Yield `(plaintext, features)` for `forms` in `font`.

    `donors` has the first typeface's vectors, whose diacritics complete the letters that `font` lacks.
    """
    bitmaps = {form: bitmap for form in forms if (bitmap := _render_form(font, form))}
    vectors = dict(zip(bitmaps, extract_features(list(bitmaps.values())), strict=True))
    yield from ((forms[form], vector) for form, vector in vectors.items())
    if not donors:
        donors.update(vectors)
    for form, donor in donors.items():
        base = "".join(unicodedata.normalize("NFD", letter)[0] for letter in form)
        if form not in vectors and base in vectors:
            yield forms[form], np.concatenate([vectors[base][BODY], donor[BODY.stop :]])
    unsplit_vectors = extract_features(list(bitmaps.values()), split_marks=False)
    for (form, vector), unsplit_vector in zip(vectors.items(), unsplit_vectors, strict=True):
        plaintext = forms[form]
        if len(plaintext) > 1 or not plaintext.isalpha():
            continue
        if vector[BODY.stop :].any():
            yield plaintext, unsplit_vector
        elif (
            plaintext not in CP1252_CHARACTERS + SCIENTIFIC_CHARACTERS
            and plaintext.islower()
            and len(unicodedata.normalize("NFD", plaintext)) == 1
        ):
            # Few typefaces have the capital of a phonetic letter, so font makers enlarged the small one.
            yield from ((plaintext.upper(), capital) for capital in scale_to_capitals(vector))


def _render_notdef_boxes() -> Iterator[Bitmap]:
    for width, stroke in product((18, 28, 38), (1, 3, 5)):
        pixels = np.pad(
            np.zeros((38 - 2 * stroke, width - 2 * stroke), np.uint8), stroke, constant_values=255
        )
        yield Bitmap(pixels, 0, -38)


def _render_form(font: Any, form: str) -> Bitmap | None:
    """Render `form`, one character or a doubled letter, or return None if `font` lacks it."""
    glyph_id = mupdf.fz_encode_character(font, ord(form[0]))
    bitmap = render_glyph(font, glyph_id) if glyph_id else None
    if bitmap is None or len(form) == 1:
        return bitmap
    return Bitmap(np.hstack([bitmap.pixels, bitmap.pixels]), bitmap.left, bitmap.top)
