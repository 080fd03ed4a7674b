"""Generates Persian PDFs with a real shaping engine, and damages their Unicode maps as producers do."""

import html
import re

import pymupdf


def typeset_persian(paragraphs):
    """Return a document with `paragraphs` in PyMuPDF's Noto Naskh."""
    story = pymupdf.Story(
        "".join(f'<p dir="rtl">{html.escape(paragraph)}</p>' for paragraph in paragraphs),
        "p {font-size: 12pt; line-height: 1.8; margin: 0; text-indent: 2em}",
    )
    page = pymupdf.paper_rect("a5")
    return story.write_with_links(lambda *_: (page, pymupdf.Rect(50, 50, page.x1 - 50, page.y1 - 50), None))


def rewrite_unicode_maps(document, rewrite):
    """Map each drawn glyph of `document` to `rewrite(its text)`. None leaves it unmapped."""
    fonts = {font[0]: font[3] for page in document for font in page.get_fonts()}
    maps = {xref: {} for xref in fonts}
    for span in (span for page in document for span in page.get_texttrace()):
        for xref in (xref for xref, name in fonts.items() if _are_same_font(name, span["font"])):
            for code_point, glyph_id, *_ in span["chars"]:
                if glyph_id >= 0 and glyph_id not in maps[xref]:
                    maps[xref][glyph_id] = rewrite(chr(code_point))
    for xref, texts in maps.items():
        entries = " ".join(
            f"1 beginbfchar <{glyph_id:04x}> <{(text or chr(0xFFFD)).encode('utf-16-be').hex()}> endbfchar"
            for glyph_id, text in texts.items()
        )
        stream = document.get_new_xref()
        document.update_object(stream, "<<>>")
        document.update_stream(
            stream,
            f"begincmap 1 begincodespacerange <0000> <ffff> endcodespacerange {entries} endcmap".encode(),
        )
        document.xref_set_key(xref, "ToUnicode", f"{stream} 0 R")
    return document


def _are_same_font(base_font, traced_name):
    one, other = (re.sub(r"^[A-Z]{6}\+|\W", "", name) for name in (base_font, traced_name))
    return one.startswith(other)
