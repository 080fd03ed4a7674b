"""Identifies and renders the distinct glyphs of a PDF's fonts."""

import io
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import pymupdf
from numpy.typing import NDArray
from pymupdf import mupdf

from tiwizi.dataset_builders.pdf.datatypes import NOTDEF_GLYPH_ID, PIXELS_PER_EM, Bitmap, Glyph

SUBSET_PREFIX = re.compile(r"^[A-Z]{6}\+")
MAX_GLYPH_EMS = 30
MAX_BACKGROUND_COVERAGE = 16
MIN_SPACE_FREQUENCY, MIN_DOT_FREQUENCY = 0.07, 0.1
FORM_BY_FEATURE = {"isol": "isolated", "init": "initial", "medi": "medial", "fina": "final"}
_PRESENTATION_FORMS = {
    unicodedata.decomposition(form): form
    for form in map(chr, (*range(0xFB50, 0xFC00), *range(0xFE80, 0xFEF5)))
}
_CANVAS = mupdf.FzIrect(-3 * PIXELS_PER_EM, -3 * PIXELS_PER_EM, 4 * PIXELS_PER_EM, 3 * PIXELS_PER_EM)


def render_glyph(font: Any, glyph_id: int, em: float = 1.0) -> Bitmap | None:
    """Render `glyph_id` of the MuPDF `font`, or return None if the glyph is blank.

    `em` is the em's length in font units. A negative value flips the glyph vertically.
    """
    scale = PIXELS_PER_EM / em
    matrix = mupdf.FzMatrix(abs(scale), 0, 0, -scale, 0, 0)
    box = mupdf.fz_bound_glyph(font, glyph_id, matrix)
    # A damaged font may ask for gigabytes.
    if glyph_id < 0 or max(box.x1 - box.x0, box.y1 - box.y0) > MAX_GLYPH_EMS * PIXELS_PER_EM:
        return None
    pixmap = mupdf.fz_render_glyph_pixmap(font, glyph_id, matrix, _CANVAS, 8)
    raw = pixmap.m_internal
    if not raw or not raw.w * raw.h:
        return None
    samples = np.frombuffer(pixmap.fz_pixmap_samples_memoryview(), np.uint8)
    pixels = samples.reshape(raw.h, raw.w, raw.n)[:, :, -1]
    rows = (pixels.max(axis=1) > MAX_BACKGROUND_COVERAGE).nonzero()[0]
    return Bitmap(pixels[rows[0] : rows[-1] + 1].copy(), raw.x, raw.y + int(rows[0])) if len(rows) else None


def _overlay_bitmaps(bitmaps: list[Bitmap]) -> Bitmap:
    left, top = min(bitmap.left for bitmap in bitmaps), min(bitmap.top for bitmap in bitmaps)
    corners = [(bitmap.top - top, bitmap.left - left) for bitmap in bitmaps]
    pixels = np.zeros(np.add(corners, [bitmap.pixels.shape for bitmap in bitmaps]).max(axis=0), np.uint8)
    for bitmap, (row, column) in zip(bitmaps, corners, strict=True):
        region = pixels[row : row + bitmap.pixels.shape[0], column : column + bitmap.pixels.shape[1]]
        np.maximum(region, bitmap.pixels, out=region)
    return Bitmap(pixels, left, top)


def read_glyph_characters(program: bytes) -> dict[int, set[str]]:
    """Return the characters of each glyph id, from the cmap and GSUB tables of the font `program`."""
    from fontTools.ttLib import TTFont

    logging.getLogger("fontTools").setLevel(logging.ERROR)  # It warns of the oddities of most subset fonts.
    characters: dict[int, set[str]] = defaultdict(set)
    try:
        font = TTFont(io.BytesIO(program), lazy=True)
        for code_point, name in (font.getBestCmap() or {}).items():
            characters[font.getGlyphID(name)].add(chr(code_point))
        for feature, source, target in _list_substitutions(font):
            for character in list(characters.get(font.getGlyphID(source), ())):
                characters[font.getGlyphID(target)].add(_apply_joining_form(character, feature))
    except Exception:  # fontTools raises any type for a table that a subsetter dropped or truncated.
        return characters
    return characters


def _list_substitutions(font: Any) -> Iterator[tuple[str, str, str]]:
    """Yield `(feature, glyph name, substitute's name)` for the joining forms in the GSUB table of `font`."""
    table = font["GSUB"].table
    for record in table.FeatureList.FeatureRecord:
        for index in record.Feature.LookupListIndex if record.FeatureTag in FORM_BY_FEATURE else []:
            for subtable in table.LookupList.Lookup[index].SubTable:
                mapping = getattr(getattr(subtable, "ExtSubTable", subtable), "mapping", {})
                yield from (
                    (record.FeatureTag, *item) for item in mapping.items() if isinstance(item[1], str)
                )


def _apply_joining_form(character: str, feature: str) -> str:
    """Return the presentation form of `character` for the OpenType `feature`, or else `character`."""
    return _PRESENTATION_FORMS.get(f"<{FORM_BY_FEATURE.get(feature)}> {ord(character):04X}", character)


def parse_glyph_name(name: str) -> set[str]:
    """Return the Arabic character that a glyph name such as `uni06CC.fina` or `afii57416` states, if any."""
    from fontTools.agl import toUnicode

    character = toUnicode(name)
    if len(character) != 1 or not unicodedata.name(character, "").startswith(("ARABIC", "EXTENDED ARABIC")):
        return set()
    return {_apply_joining_form(character, name.partition(".")[2][:4])}


class FontTable:
    """Assigns each distinct glyph of `document` an index in `glyphs`. Close it before the document."""

    def __init__(self, document: pymupdf.Document, read_tables: bool = False) -> None:
        """With `read_tables`, glyphs get their `table_texts`."""
        self._document, self._read_tables = document, read_tables
        self._characters: dict[str, dict[int, set[str]]] = {}
        self.glyphs: list[Glyph] = []
        self._pdf = mupdf.pdf_specifics(document.this)
        self._loaded: dict[int, Any] = {}
        self._composites: dict[tuple[int, ...], int] = {}
        self._dotless_fonts: set[str] = set()
        self._labels: dict[str, str] = {}
        self._embedded: dict[str, Any] = {}
        self._visible_fonts: set[str] = set()
        self._em_lengths: dict[str, float | None] = {}
        self._label_counts: Counter[str] = Counter()
        self._indices: dict[tuple[str, str, int, bool], int] = {}

    def close(self) -> None:
        while self._loaded:
            mupdf.ll_pdf_drop_font(self._loaded.popitem()[1])

    def register_page_fonts(self, page: pymupdf.Page) -> None:
        """Give each font of `page` a unique name in memory, since extraction identifies fonts by name."""
        resources = mupdf.pdf_page_resources(mupdf.pdf_page_from_fz_page(page.this))
        inherited = mupdf.pdf_resource_stack()  # A Type 3 font draws with the page's resources.
        inherited.resources = resources.m_internal
        for xref, extension, subtype, base_font, *_ in page.get_fonts():
            if not xref or xref in self._loaded:
                continue
            reference = mupdf.pdf_new_indirect(self._pdf, xref, 0)
            try:
                loaded = mupdf.ll_pdf_load_font(self._pdf.m_internal, inherited, reference.m_internal)
            except mupdf.FzErrorBase:
                continue  # MuPDF substitutes a font, which is treated as not embedded.
            self._loaded[xref] = loaded
            tag = loaded.font.name = f"#{xref}"
            label = SUBSET_PREFIX.sub("", base_font).encode(errors="replace").decode() or subtype
            if subtype == "Type3" or (extension != "n/a" and loaded.is_embedded):
                self._embedded[tag] = mupdf.FzFont(mupdf.ll_fz_keep_font(loaded.font))
                if self._read_tables and extension in ("ttf", "otf"):
                    self._characters[tag] = read_glyph_characters(self._document.extract_font(xref)[3])
                self._label_counts[label] += 1
                label += f" ({self._label_counts[label]})" if self._label_counts[label] > 1 else ""
            else:
                label += " (not embedded)"
            self._labels[tag] = label
            if subtype == "Type3":
                self._em_lengths[tag] = None

    def get_em_length(self, span: dict[str, Any]) -> float:
        """Return the em's length in the units of `span`'s font. It differs from 1 only in a Type 3 font."""
        tag = span["font"]
        em = self._em_lengths.get(tag, 1.0)
        if em is None:
            advance = float(np.mean([box[2] - box[0] for *_, box in span["chars"]])) / span["size"]
            em = 1.0 if 0.2 < advance < 1.1 or not advance else 2 * advance
            bitmaps = [
                render_glyph(self._embedded[tag], glyph_id, em) for _, glyph_id, *_ in span["chars"][:20]
            ]
            is_upside_down = sum(bitmap.top + len(bitmap.pixels) / 2 for bitmap in bitmaps if bitmap) > 0
            em = self._em_lengths[tag] = -em if is_upside_down else em
        return abs(em)

    def register_glyph(
        self, tag: str, mapped_text: str, glyph_id: int, width: float, is_hidden: bool = False
    ) -> int:
        """Return the index in `glyphs` of `glyph_id` in the font `tag`, adding the glyph if it is new."""
        label = self._labels.get(tag, tag)
        identity = (label, mapped_text, glyph_id, is_hidden)
        if identity not in self._indices:
            self._indices[identity] = len(self.glyphs)
            # A soft hyphen with a nonzero width is a visible hyphen.
            mapped_text = "-" if mapped_text == "\xad" and width else mapped_text
            is_drawable = (
                tag in self._embedded
                and (glyph_id > NOTDEF_GLYPH_ID or tag in self._em_lengths)
                and not is_hidden
            )
            bitmap = (
                render_glyph(self._embedded[tag], glyph_id, self._em_lengths.get(tag) or 1.0)
                if is_drawable
                else None
            )
            if bitmap:
                self._visible_fonts.add(label)
            is_blank = is_drawable and bitmap is None
            mapped_text = _strip_unmapped(mapped_text) or (" " if is_blank and width else "")
            self.glyphs.append(Glyph(label, mapped_text, glyph_id, bitmap, width, is_blank, is_hidden))
            if self._read_tables and bitmap:
                named = parse_glyph_name(mupdf.fz_get_glyph_name2(self._embedded[tag], glyph_id))
                self.glyphs[-1].table_texts = tuple(
                    sorted(self._characters.get(tag, {}).get(glyph_id) or named)
                )
        return self._indices[identity]

    def is_space(self, index: int, frequency: float) -> bool:
        """Return whether glyph `index` is a word space, even if the ToUnicode map says otherwise.

        `frequency` is its fraction of the glyphs that its font draws on the page.
        """
        glyph = self.glyphs[index]
        if (
            glyph.is_blank
            and glyph.width
            and frequency > MIN_SPACE_FREQUENCY
            and glyph.font in self._visible_fonts
        ):
            return True
        return glyph.bitmap is None and glyph.keystroke.isspace()

    def find_dots(self, page_glyphs: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return a mask of the `page_glyphs` that are dots, which some Arabic fonts draw apart.

        In such a font, many glyphs are marks without a code point.
        """
        glyphs = [self.glyphs[index] for index in page_glyphs]
        is_unnamed = [
            glyph.is_rtl_mark
            and not any(map(unicodedata.combining, glyph.keystroke[:1] + "".join(glyph.table_texts)))
            for glyph in glyphs
        ]
        counts = Counter(glyph.font for glyph in glyphs)
        for font, count in Counter(glyph.font for glyph in compress(glyphs, is_unnamed)).items():
            if count > max(MIN_DOT_FREQUENCY * counts[font], 3):
                self._dotless_fonts.add(font)
        return np.array(is_unnamed) & [glyph.font in self._dotless_fonts for glyph in glyphs]

    def register_composite(self, base: int, dots: list[int], offsets: NDArray[np.float64]) -> int:
        """Return the index of an unmapped glyph made of glyph `base` and the glyphs `dots`.

        `offsets` has the x and y of each dot's origin from that of `base`, in ems.
        """
        identity = (base, *sorted(dots))
        if identity not in self._composites:
            self._composites[identity] = len(self.glyphs)
            parts = [self.glyphs[index] for index in (base, *dots)]
            shifts = [(0, 0), *(offsets * PIXELS_PER_EM).round().astype(int).tolist()]
            bitmap = _overlay_bitmaps(
                [
                    Bitmap(part.bitmap.pixels, part.bitmap.left + dx, part.bitmap.top + dy)
                    for part, (dx, dy) in zip(parts, shifts, strict=True)
                    if part.bitmap
                ]
            )
            # A key file names a glyph by its id, so the id must not depend on the order of the pages.
            glyph_id = sum(
                (part.glyph_id or 0) << (16 * rank)
                for rank, part in enumerate(self.glyphs[index] for index in identity)
            )
            self.glyphs.append(Glyph(parts[0].font, "", glyph_id, bitmap, parts[0].width))
        return self._composites[identity]

    def register_synthetic_glyph(self, text: str) -> int:
        """Return the index of a glyph that layout analysis adds, such as a loose accent's combining mark."""
        return self.register_glyph("Loose accents", text, NOTDEF_GLYPH_ID, 0.0)


def _strip_unmapped(mapped_text: str) -> str:
    """Remove the placeholders of a missing ToUnicode entry, and replace line breaks with spaces."""
    return "".join(
        character
        for character in re.sub(r"[\t\r\n]", " ", mapped_text)
        if character != "\ufffd" and unicodedata.category(character) not in ("Cc", "Cs", "Cn")
    )
