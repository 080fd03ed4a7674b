"""Extracts the pages of a PDF as lines of ciphertext."""

import gc
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pymupdf
from numpy.typing import NDArray

from tiwizi.dataset_builders.pdf.datatypes import (
    CIPHER_BASE,
    PIXELS_PER_EM,
    Glyph,
    Line,
    Problem,
    UnreadableBookError,
)
from tiwizi.dataset_builders.pdf.fonts import FontTable
from tiwizi.dataset_builders.pdf.layout import MIN_SPACE_WIDTH, GlyphPositions, build_lines
from tiwizi.utils.logging import track_progress

Span = dict[str, Any]
INVISIBLE_RENDER_MODE = 3
PDF_ERRORS = (RuntimeError, ValueError, pymupdf.mupdf.FzErrorBase)
MAX_MARK_SHIFT, MAX_DOT_OVERHANG = 0.5, 0.25
"""In ems: from a mark's origin to the baseline, and from a dot to the advance of its letter."""
MIN_PAGE_GLYPHS = 120
"""A page with fewer glyphs may be a scan with a stamp or a page number."""
_search_generated_title = re.compile(
    r"(?i)^(?:microsoft \w+ -|untitled|sans titre|document ?\d*$)|\.\w{2,4}$|[\\\ufffd]"
).search


def read_pages(
    path: Path, right_to_left: bool = False, show_progress: bool = False
) -> tuple[list[Glyph], list[Line], list[Problem]]:
    """Return the distinct glyphs of the PDF at `path`, its ciphertext lines, and its problems.

    `right_to_left` reverses the column order. Raises `UnreadableBookError` if the file cannot be opened.
    """
    lines: list[Line] = []
    problems = []
    with _disable_gc(), open_document(path) as document, closing(FontTable(document, right_to_left)) as fonts:
        page_numbers = range(1, document.page_count + 1)
        for page_number in (
            track_progress(page_numbers, description=path.name, unit="page")
            if show_progress
            else page_numbers
        ):
            pymupdf.TOOLS.reset_mupdf_warnings()
            try:
                # Annotations overlap the text and would be merged into its words.
                document.xref_set_key(document.page_xref(page_number - 1), "Annots", "null")
                page = document[page_number - 1]
                fonts.register_page_fonts(page)
                page_lines = _extract_lines(page, fonts, page_number, right_to_left)
                text = "".join(line.text for line in page_lines)
                has_ocr = text and fonts.glyphs[ord(text[0]) - CIPHER_BASE].is_hidden
                if len(text) < MIN_PAGE_GLYPHS and not has_ocr and _is_image_only(page, bool(text)):
                    problems.append(Problem("needs-ocr", "only a picture, which needs OCR", page_number))
            except PDF_ERRORS as error:
                problems.append(Problem("broken", f"damaged ({error})", page_number))
            else:
                lines += page_lines
        if document.is_repaired:
            problems.append(Problem("repaired", "the file is damaged or cut short, so text may be missing"))
    if not lines and not problems:
        problems.append(Problem("empty", "it has no text"))
    return fonts.glyphs, lines, problems


def read_metadata(path: Path) -> tuple[str | None, int]:
    """Return the title of the PDF at `path`, unless it is a file name, and its page count."""
    with open_document(path) as document:
        title = " ".join(
            ((document.metadata or {}).get("title") or "").encode(errors="ignore").decode().split()
        )
        return (title if title and not _search_generated_title(title) else None), document.page_count


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, which takes a quarter of extraction time and finds no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def open_document(path: Path) -> Iterator[pymupdf.Document]:
    path.open("rb").close()  # Python names the cause of a missing or forbidden file better than MuPDF.
    pymupdf.TOOLS.mupdf_display_errors(False)  # MuPDF prints them to stdout.
    try:
        with pymupdf.open(path, filetype="pdf") as document:
            if document.needs_pass:
                raise UnreadableBookError("encrypted", "it is encrypted: save a copy without the password")
            if not document.is_pdf or not document.page_count:
                raise UnreadableBookError("broken", "it is damaged, or not a PDF")
            yield document
    except PDF_ERRORS:
        raise UnreadableBookError("broken", "it is damaged, or not a PDF") from None
    finally:
        pymupdf.TOOLS.store_shrink(100)


def _is_image_only(page: pymupdf.Page, has_text: bool) -> bool:
    """Return whether `page` is mostly an image, or has its letters drawn as vector outlines."""
    operations = page.get_bboxlog()
    image_area = sum(
        abs(pymupdf.Rect(box)) for kind, box in operations if kind in ("fill-image", "fill-imgmask")
    )
    if has_text:
        return bool(image_area > 0.6 * abs(page.rect))
    return bool(image_area) or len(operations) > MIN_PAGE_GLYPHS


def _extract_lines(page: pymupdf.Page, fonts: FontTable, page_number: int, right_to_left: bool) -> list[Line]:
    """Return the lines of `page`. Text in a minority direction, such as a margin note, comes last."""
    by_direction: dict[tuple[int, int], list[Span]] = defaultdict(list)
    for span in page.get_texttrace():
        dx, dy = span["dir"]
        # Skip diagonal text, which is a watermark.
        if span["chars"] and span["size"] > 0 and max(abs(dx), abs(dy)) > 0.97:
            by_direction[round(dx), round(dy)].append(span)
    lines: list[Line] = []
    for direction, spans in sorted(
        by_direction.items(), key=lambda group: -sum(len(span["chars"]) for span in group[1])
    ):
        positions = _extract_positions(spans, direction, page.rect * page.derotation_matrix, fonts)
        positions = _attach_marks(positions, fonts) if right_to_left else positions
        new_lines = build_lines(positions, fonts, page_number, right_to_left) if len(positions.glyph) else []
        for line in new_lines if lines else []:
            line.column += lines[-1].column + 1
        lines += new_lines
    return lines


def _extract_positions(
    spans: list[Span], direction: tuple[int, int], page_box: pymupdf.Rect, fonts: FontTable
) -> GlyphPositions:
    """Return the visible glyphs of `spans`, in coordinates rotated so that `direction` points right."""
    code_points, glyph_ids, origins, boxes = zip(
        *chain.from_iterable(span["chars"] for span in spans), strict=True
    )
    x, y = np.fromiter(chain.from_iterable(origins), np.float64).reshape(-1, 2).T
    corners = np.fromiter(chain.from_iterable(boxes), np.float64).reshape(-1, 4)
    dx, dy = direction
    advance = corners[:, 2] - corners[:, 0] if dx else corners[:, 3] - corners[:, 1]
    span_indexes = np.repeat(np.arange(len(spans)), [len(span["chars"]) for span in spans])
    size = np.array([span["size"] * fonts.get_em_length(span) for span in spans])[span_indexes]

    glyph, is_space = _identify_glyphs(
        spans, span_indexes, np.array(code_points), np.array(glyph_ids), advance / size, fonts
    )
    is_on_page = (x > page_box.x0 - size) & (x < page_box.x1) & (y > page_box.y0) & (y < page_box.y1 + size)
    visible = np.flatnonzero((glyph >= 0) & ~is_space & is_on_page)
    after_space = np.diff(np.cumsum(is_space)[visible], prepend=0) > 0
    left, baseline = (x * dx + y * dy)[visible], (y * dx - x * dy)[visible]
    # The space of a Nastaliq font is far narrower than others.
    min_space_width = np.min(
        0.7 * (advance / size)[is_space & (advance > 0.03 * size)], initial=MIN_SPACE_WIDTH
    )
    return GlyphPositions(
        glyph[visible], left, left + advance[visible], baseline, size[visible], after_space, min_space_width
    )


def _attach_marks(positions: GlyphPositions, fonts: FontTable) -> GlyphPositions:
    """Put each vowel mark just left of its right-to-left letter, and merge dots drawn apart into theirs."""
    glyphs = [fonts.glyphs[index] for index in positions.glyph]
    is_mark = np.array([glyph.is_rtl_mark for glyph in glyphs], np.bool_)
    bases = np.flatnonzero(~is_mark)
    if not is_mark.any() or not len(bases):
        return positions
    is_dot = is_mark & fonts.find_dots(positions.glyph)
    left, right, baseline = positions.left, positions.right, positions.baseline
    ranks = np.arange(len(glyphs), dtype=np.float64)
    dots_by_base: dict[int, list[int]] = defaultdict(list)
    for mark in np.flatnonzero(is_mark).tolist():
        bitmap, em = glyphs[mark].bitmap, positions.size[mark]
        center = left[mark] + em * (
            (bitmap.left + bitmap.pixels.shape[1] / 2) / PIXELS_PER_EM if bitmap else 0.1
        )
        distances = np.maximum(left[bases] - center, center - right[bases]).clip(min=0) / em
        distances += (np.abs(baseline[bases] - baseline[mark]) / em - MAX_MARK_SHIFT).clip(min=0)
        # Dots may overhang their letter, but a shaping engine draws them just before it.
        following = min(int(np.searchsorted(bases, mark)), len(bases) - 1)
        distances[following] -= MAX_DOT_OVERHANG if is_dot[mark] else 0.01
        base = int(bases[distances.argmin()])
        positions.after_space[base] |= positions.after_space[mark] and mark < base
        if is_dot[mark]:
            dots_by_base[base].append(mark)
        else:
            left[mark] = right[mark] = left[base]
            ranks[mark], baseline[mark] = base - 0.5, baseline[base]
            positions.after_space[mark] = positions.after_space[base]
    for base, dots in dots_by_base.items():
        offsets = (
            np.column_stack([left[dots] - left[base], baseline[dots] - baseline[base]]) / positions.size[base]
        )
        positions.glyph[base] = fonts.register_composite(
            positions.glyph[base], positions.glyph[dots].tolist(), offsets
        )
    order = np.argsort(ranks, kind="stable")
    return positions.select(order[~is_dot[order]])


def _identify_glyphs(
    spans: list[Span],
    span_indexes: NDArray[np.int64],
    code_points: NDArray[np.int64],
    glyph_ids: NDArray[np.int64],
    widths: NDArray[np.float64],
    fonts: FontTable,
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each item's index in `fonts.glyphs` (-1 for a non-glyph), and whether it is a space."""
    # A glyph that maps to several characters is followed by items with a negative glyph id.
    extra_text: dict[int, str] = defaultdict(str)
    last_glyph_items = np.maximum.accumulate(np.where(glyph_ids >= 0, np.arange(len(glyph_ids)), 0))
    for item in np.flatnonzero(glyph_ids < 0).tolist():
        extra_text[int(last_glyph_items[item])] += _decode_code_point(code_points[item])

    layers: dict[tuple[str, bool], int] = {}
    layer_indexes = np.array([layers.setdefault(_get_layer(span), len(layers)) for span in spans])[
        span_indexes
    ]
    identities = (layer_indexes << 44) + ((code_points + 1) << 22) + glyph_ids + 1
    _, first_indexes, inverse, counts = np.unique(
        identities, return_index=True, return_inverse=True, return_counts=True
    )
    layer_keys = list(layers)
    indices = []
    columns = (column[first_indexes].tolist() for column in (layer_indexes, code_points, glyph_ids, widths))
    for item, layer, code_point, glyph_id, width in zip(first_indexes.tolist(), *columns, strict=True):
        tag, is_hidden = layer_keys[layer]
        index = (
            fonts.register_glyph(
                tag, _decode_code_point(code_point) + extra_text.get(item, ""), glyph_id, width, is_hidden
            )
            if glyph_id >= 0
            else -1
        )
        indices.append(index)
    frequencies = counts / np.bincount(layer_indexes)[layer_indexes[first_indexes]]
    is_space = [
        index >= 0 and fonts.is_space(index, frequency)
        for index, frequency in zip(indices, frequencies.tolist(), strict=True)
    ]
    return np.array(indices)[inverse], np.array(is_space)[inverse]


def _get_layer(span: Span) -> tuple[str, bool]:
    return span["font"], span["type"] == INVISIBLE_RENDER_MODE or not span["opacity"]


def _decode_code_point(code_point: int) -> str:
    return chr(code_point) if 0 <= code_point <= 0x10FFFF else ""
