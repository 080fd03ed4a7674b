"""Scanned PDFs and page images, from the file to the book's passages and the corpus."""

import io
from textwrap import wrap

import pymupdf
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from rapidfuzz.distance import Levenshtein

from tests.support.legacy_pdf import STORY, load_builtin_font
from tests.support.scans import LINE_PITCH, degrade_page, draw_page, write_scanned_pdf
from tiwizi.dataset_builders.ocr.models import find_tesseract_model
from tiwizi.dataset_builders.pdf import scans
from tiwizi.dataset_builders.pdf.books import decode_books
from tiwizi.dataset_builders.pdf.datatypes import MIN_OCR_CONFIDENCE
from tiwizi.dataset_builders.pdf.files import decode_file
from tiwizi.profiles import load_profile

MAX_ERROR_RATE = 0.02
FIRST, SECOND = STORY[0], STORY[1].partition(" Mi ")[0]


def scan_text(text, skew=0.0):
    return degrade_page(draw_page(wrap(text, 56)), skew)


def compute_error_rate(book, expected):
    return Levenshtein.distance(" ".join(book.paragraphs), expected) / len(expected)


@pytest.mark.parametrize(("skew", "rotation"), [(0, 0), (-7, 0), (2, 180), (1, 90)])
def test_a_scan_is_read_at_any_skew_and_rotation(kabyle, tmp_path, skew, rotation):
    page = scan_text(FIRST, skew).rotate(rotation, expand=True)
    book = decode_file(write_scanned_pdf(tmp_path / "scan.pdf", [page]), kabyle)
    assert compute_error_rate(book, FIRST) < MAX_ERROR_RATE
    assert (len(book.passages), book.problems) == (1, [])
    assert MIN_OCR_CONFIDENCE <= book.passages[0].confidence <= 1


def test_the_pages_of_a_sheet_are_read_in_order_despite_opposite_skews(kabyle, tmp_path):
    sheet = Image.new("L", (2030, 1100))
    sheet.paste(scan_text(FIRST, 3), (0, 0))
    sheet.paste(scan_text(SECOND, -3), (1030, 0))
    sheet.save(path := tmp_path / "sheet.jpg")
    assert compute_error_rate(decode_file(path, kabyle), f"{FIRST} {SECOND}") < MAX_ERROR_RATE


def test_columns_are_read_in_order(kabyle, tmp_path):
    page = draw_page(wrap(FIRST, 27))
    page.paste(draw_page(wrap(SECOND, 27), left=0), (540, 0))
    degrade_page(page, 1).save(path := tmp_path / "columns.jpg")
    assert compute_error_rate(decode_file(path, kabyle), f"{FIRST} {SECOND}") < MAX_ERROR_RATE


def test_a_directory_of_images_is_one_book_in_numeric_order(kabyle, tmp_path):
    scan_text(FIRST).save(tmp_path / "page 9.tiff")
    (tmp_path / "page 10.png").write_bytes(b"\x89PNG")
    scan_text(SECOND).convert("RGB").save(tmp_path / "page 11.JPG")
    book = decode_file(tmp_path, kabyle)
    assert compute_error_rate(book, f"{FIRST} {SECOND}") < MAX_ERROR_RATE
    assert [(problem.reason, problem.page) for problem in book.problems] == [("broken", 2)]
    assert book.page_count == 3


def test_a_header_is_removed_although_it_moves_and_varies(kabyle, tmp_path):
    pages = [
        draw_page([header, "", *wrap(text, 56)], top=top)
        for header, text, top in [("Timucuha n tmurt", FIRST, 60), ("Timucuba n tmurt", SECOND, 130)]
    ]
    book = decode_file(write_scanned_pdf(tmp_path / "scan.pdf", pages), kabyle)
    assert compute_error_rate(book, f"{FIRST} {SECOND}") < MAX_ERROR_RATE


def test_a_drop_capital_joins_its_word(kabyle, tmp_path):
    text = "Tella yiwet n tmeṭṭut deg taddart-nneɣ. " + FIRST
    lines = wrap(text[1:], 50)
    page = draw_page(lines[:3], left=175)
    page.paste(draw_page(lines[3:], top=0), (0, 120 + 3 * LINE_PITCH))
    font = ImageFont.truetype(io.BytesIO(load_builtin_font()), 142)
    ImageDraw.Draw(page).text((75, 149 + 2 * LINE_PITCH), "T", 0, font, anchor="ls")
    page.save(path := tmp_path / "page.png")
    assert decode_file(path, kabyle).paragraphs[0].startswith("Tella yiwet n tmeṭṭut deg taddart-nneɣ.")


def test_an_illegible_line_is_held_back_with_its_sentence(kabyle, tmp_path):
    lines = [
        "Yella yiwen n wergaz deg taddart-nneɣ. Yal ass ad",
        "yekker zik, ad iruḥ ɣer tferka-s akked warraw-is",
        "alamma d tameddit. Tameṭṭut-is tettɣima deg uxxam.",
    ]
    page = draw_page(lines)
    box = 300, 120 + LINE_PITCH, 600, 120 + 2 * LINE_PITCH
    page.paste(
        page.crop(box).filter(ImageFilter.GaussianBlur(3.5)).point(lambda value: 255 * (value > 190)), box
    )
    book = decode_file(write_scanned_pdf(tmp_path / "scan.pdf", [page]), kabyle)
    assert book.paragraphs == ["Yella yiwen n wergaz deg taddart-nneɣ.", "Tameṭṭut-is tettɣima deg uxxam."]
    (held_back,) = book.held_back
    assert (held_back.reason, held_back.text[:10]) == ("low-ocr-confidence", "Yal ass ad")
    assert held_back.confidence < MIN_OCR_CONFIDENCE


def test_a_legible_misspelling_is_not_corrected(kabyle, tmp_path):
    lines = [
        "Yella yiwen n wergaz deg tadxart-nneɣ, yal ass",
        "ad yekker zik ad iruḥ ɣer tferka alamma d tamebdit.",
    ]
    book = decode_file(write_scanned_pdf(tmp_path / "scan.pdf", [draw_page(lines)]), kabyle)
    assert book.paragraphs == [" ".join(lines)]


@pytest.mark.parametrize(
    "layer", ["znpzaA s uazT ualM tinJl rincT crcluon uaqT zztbs", "Yella yiwen n wergaz"]
)
def test_a_text_layer_from_other_ocr_is_replaced(kabyle, tmp_path, layer):
    book = decode_file(
        write_scanned_pdf(tmp_path / "scan.pdf", [scan_text(FIRST)], hidden_text=layer), kabyle
    )
    assert compute_error_rate(book, FIRST) < MAX_ERROR_RATE
    assert (book.held_back, book.problems) == ([], [])


def test_a_stamp_keeps_its_exact_text_and_is_read_once(kabyle, tmp_path):
    path = write_scanned_pdf(tmp_path / "scan.pdf", [scan_text(FIRST)], stamp="Tamkardit")
    assert compute_error_rate(decode_file(path, kabyle), f"Tamkardit {FIRST}") < MAX_ERROR_RATE


def test_a_picture_without_text_is_reported(kabyle, tmp_path):
    book = decode_file(write_scanned_pdf(tmp_path / "cover.pdf", [Image.radial_gradient("L")]), kabyle)
    assert (book.passages, [problem.reason for problem in book.problems]) == ([], ["empty"])


def test_installing_the_extra_invalidates_the_cached_book(kabyle, tmp_path, monkeypatch):
    path = write_scanned_pdf(tmp_path / "scan.pdf", [scan_text(SECOND)])
    with monkeypatch.context() as patch:
        patch.setattr(scans, "is_ocr_installed", lambda: False)
        (book,) = decode_books([path], kabyle)
    assert "install the 'ocr' extra" in book.problems[0].message
    (book,) = decode_books([path], kabyle)
    assert compute_error_rate(book, SECOND) < MAX_ERROR_RATE


def test_a_persian_scan_is_read_by_tesseract(tmp_path):
    persian = load_profile("fa")
    if not find_tesseract_model(persian):
        pytest.skip("fas.traineddata is not installed")
    text = "این کتاب درباره تاریخ و فرهنگ مردم ایران است و برای دانشجویان نوشته شده است"
    with pymupdf.open() as document:
        page = document.new_page(width=300, height=400)
        page.insert_htmlbox((30, 40, 270, 300), f'<p dir="rtl" style="font-size: 13px">{text}</p>')
        page.get_pixmap(dpi=250).save(path := tmp_path / "page.png")
    book = decode_file(path, persian)
    # The column analysis takes the second line for a picture.
    words = " ".join(passage.text for passage in book.passages + book.held_back).split()
    assert len(words) == len(text.split()) and len(set(words) - set(text.split())) <= 3
    assert "این کتاب درباره تاریخ" in " ".join(words)


def test_a_real_typewritten_scan_replaces_its_garbage_layer(data, kabyle):
    book = decode_file(data / "kab/pdf/bad-ocr.pdf", kabyle)
    text = " ".join(book.paragraphs)
    assert "Yir mzur am berbur," in text and "imi teṛṛzeḍ keččini dayen," in text
    assert "garbage-text" not in {problem.reason for problem in book.problems}
