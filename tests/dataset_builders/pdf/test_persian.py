"""Right-to-left layout, half-spaces, and wrong or missing Unicode maps. The text is model-written."""

import random
import unicodedata
from pathlib import Path

import pymupdf
import pytest

from benchmarks.persian_pdfs import count_word_errors, list_references
from tests.support.legacy_pdf import Face, Pdf
from tests.support.persian_pdf import rewrite_unicode_maps, typeset_persian
from tiwizi.dataset_builders.pdf.arabic_shapes import TATWEEL, ArabicClassifier
from tiwizi.dataset_builders.pdf.bidi import reorder_lines
from tiwizi.dataset_builders.pdf.datatypes import PIXELS_PER_EM
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.pdf.fonts import parse_glyph_name, render_glyph
from tiwizi.dataset_builders.pdf.keys import KeyFile
from tiwizi.profiles import load_profile

PARAGRAPHS = [
    "کتاب‌خانه شهر ما هر روز از صبح تا غروب باز است و دانش‌آموزان بسیاری برای درس خواندن به آن می‌روند. "
    "مدیر آن می‌گوید که در سال‌های ۱۳۹۸ - ۱۴۰۲ شمار اعضا دو برابر شده است (بیشتر آن‌ها جوان هستند).",
    "خانه‌های قدیمی این محله حیاط بزرگ و حوض کوچک دارند. همسایه‌ها عصر جمعه دور هم جمع می‌شوند و درباره "
    "کارهای هفته گفت‌وگو می‌کنند. یکی از آن‌ها گفت «فردا حتماً باران خواهد آمد» و همه خندیدند.",
    "دوستِ من نرم‌افزار تازه‌ای نوشته است که قیمت میوه را در چند بازار مقایسه می‌کند و نتیجه را نشان می‌دهد.",
]


@pytest.fixture(scope="module")
def persian():
    return load_profile("fa")


@pytest.fixture
def decode_document(persian, tmp_path):
    def decode(document, profile=persian, keys=()):
        document.save(tmp_path / "book.pdf")
        return decode_pdf(tmp_path / "book.pdf", profile, keys)

    return decode


@pytest.fixture
def without_tables(monkeypatch):
    """Make fonts seem to have neither tables nor glyph names, like those that TeX embeds."""
    monkeypatch.setattr("tiwizi.dataset_builders.pdf.fonts.read_glyph_characters", lambda program: {})
    monkeypatch.setattr("tiwizi.dataset_builders.pdf.fonts.parse_glyph_name", lambda name: set())


def is_arabic_letter(text):
    return unicodedata.bidirectional(text) == "AL" and text.isalpha()


@pytest.mark.parametrize(
    ("visual", "logical"),
    [
        (".1402 لاس رد Python اب", "با Python در سال 1402."),
        ("۲۰ - ۱۰ هحفص", "صفحه ۱۰ - ۲۰"),
        ("3,500 و 1399/01/05 زا", "از 1399/01/05 و 3,500"),
        (".تسا (Linux 6.1) مان", "نام (Linux 6.1) است."),
        ("ار print(x) و C++ دک", "کد C++ و print(x) را"),
        ("Zar ،Lotus ملق", "قلم Lotus، Zar"),
    ],
)
def test_a_right_to_left_line_is_put_in_logical_order(visual, logical):
    assert reorder_lines(visual, right_to_left=True) == logical


def test_an_arabic_word_in_a_latin_line_is_put_in_logical_order():
    assert reorder_lines("awal مالس deg (12)", right_to_left=False) == "awal سلام deg (12)"


def test_typeset_paragraphs_round_trip(decode_document):
    assert decode_document(typeset_persian(PARAGRAPHS)).paragraphs == PARAGRAPHS


@pytest.mark.usefixtures("without_tables")
def test_a_correct_arabic_quotation_is_unchanged(decode_document):
    quotation = "ذهب الطالب إلى المدرسة في الصباح ثم رجع إلى بيته وقرأ الكتاب الذي أخذه من المكتبة."
    assert decode_document(typeset_persian([PARAGRAPHS[0], quotation])).paragraphs == [
        PARAGRAPHS[0],
        quotation,
    ]


def test_ragged_columns_are_read_from_the_right(decode_document):
    story = pymupdf.Story("".join(f'<p dir="rtl" style="margin: 0">{text}</p>' for text in PARAGRAPHS))
    frames = [pymupdf.Rect(220, 50, 380, 200), pymupdf.Rect(40, 50, 200, 500)]
    page = pymupdf.paper_rect("a5")
    document = story.write_with_links(lambda index, _: (None if index else page, frames[index], None))
    assert " ".join(decode_document(document).paragraphs) == " ".join(PARAGRAPHS)


def test_brackets_are_read_from_their_shapes_whatever_the_map_says(decode_document):
    swapped = str.maketrans("()«»", ")(»«")
    document = rewrite_unicode_maps(typeset_persian(PARAGRAPHS), lambda text: text.translate(swapped))
    assert decode_document(document).paragraphs == PARAGRAPHS


@pytest.mark.parametrize("has_tables", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_wrong_and_missing_mappings_are_solved(request, decode_document, seed, has_tables):
    if not has_tables:
        request.getfixturevalue("without_tables")
    rng = random.Random(seed)

    def damage(text):
        if text.isdecimal():
            return rng.choice("۰۱۲")
        return (
            rng.choice([None, " ", "3", *"هودی"]) if is_arabic_letter(text) and rng.random() < 0.12 else text
        )

    document = rewrite_unicode_maps(typeset_persian(PARAGRAPHS), damage)
    assert decode_document(document).paragraphs == PARAGRAPHS


@pytest.mark.usefixtures("without_tables")
def test_a_legacy_font_on_latin_keys_is_solved(decode_document):
    rng = random.Random(0)
    document = typeset_persian(PARAGRAPHS)
    rewrite_unicode_maps(document, lambda text: rng.choice("abcdeGHJ") if is_arabic_letter(text) else text)
    assert decode_document(document).paragraphs == PARAGRAPHS


@pytest.mark.usefixtures("without_tables")
@pytest.mark.parametrize(
    ("character", "shape_scores", "shape_distance", "is_solved"),
    [
        ("،", {"،": 0, TATWEEL: -3}, 0.1, True),
        ("،", {"؛": 0}, 0.5, False),
    ],
    ids=["comma-like-a-stroke", "distant-symbol"],
)
def test_a_misleading_shape_in_a_font_without_a_map_gives_no_wrong_word(
    decode_document, monkeypatch, character, shape_scores, shape_distance, is_solved
):
    score_glyphs = ArabicClassifier.score_glyphs

    def score_misleadingly(classifier, glyphs):
        score_glyphs(classifier, glyphs)
        for glyph in glyphs:
            if glyph.shape_scores.get(character) == 0:
                glyph.shape_scores = dict.fromkeys(glyph.shape_scores, -40) | shape_scores
                glyph.shape_distance = shape_distance

    monkeypatch.setattr(ArabicClassifier, "score_glyphs", score_misleadingly)
    expected = [text.replace(" و ", "، و ") for text in PARAGRAPHS[1:]]
    document = rewrite_unicode_maps(typeset_persian(expected), lambda text: None if text > "\u0600" else text)
    book = decode_document(document)
    assert set(" ".join(book.paragraphs).split()) <= set(" ".join(expected).split())
    assert (book.paragraphs == expected) == is_solved


@pytest.mark.usefixtures("without_tables")
def test_without_statistics_an_unmapped_letter_is_held_back_until_a_key_gives_it(
    decode_document, persian, tmp_path
):
    (tmp_path / "profile.yaml").write_text(
        f"code: zzz_Arab\nname: Test\ndirection: rtl\nletters: {persian.letters}\n", encoding="utf-8"
    )
    profile, document = load_profile(tmp_path), typeset_persian(PARAGRAPHS[2:])
    rewrite_unicode_maps(document, lambda text: None if unicodedata.normalize("NFKC", text) == "ق" else text)
    book = decode_document(document, profile)
    assert [passage.text for passage in book.passages] == [
        text.replace("ق", "\ufffd") for text in PARAGRAPHS[2:]
    ]
    fonts = {
        font.font: {entry.name: "ق" for entry in font.entries if entry.plaintext is None}
        for font in book.fonts
    }
    assert decode_document(document, profile, [KeyFile(fonts=fonts)]).paragraphs == PARAGRAPHS[2:]


@pytest.mark.usefixtures("without_tables")
def test_dots_that_are_drawn_apart_join_their_letters(persian, tmp_path):
    dot, forms = "\u065c", {"ﺰ": "ﺮ", "ﺬ": "ﺪ", "ﻏ": "ﻋ", "ﺧ": "ﺣ", "ﺿ": "ﺻ"}
    face = Face({dot: "\ufffd"}, pymupdf.Font(script=pymupdf.mupdf.UCDN_SCRIPT_ARABIC).buffer)
    bitmap = render_glyph(face.font.this, face.get_glyph_id(dot))
    dot_center = 10 * (bitmap.left + bitmap.pixels.shape[1] / 2) / PIXELS_PER_EM
    pdf, x = Pdf().new_page(), 100
    for form in reversed("ﻏﺬﺍ ﺧﺒﺮ ﺿﺮﺭ ﻣﻴﺰ ﺧﻄﺮ"):
        if form in forms:
            pdf.write(x + 5 * face.measure_width(form, 1) - dot_center, 72, dot, face)
        x = pdf.write(x, 80, forms.get(form, form), face)
    pdf.save(tmp_path / "book.pdf")
    assert decode_pdf(tmp_path / "book.pdf", persian).paragraphs == ["غذا خبر ضرر میز خطر"]


@pytest.mark.parametrize(
    ("name", "characters"),
    [("uni0628.medi", {"ﺒ"}), ("afii57416", {"ب"}), ("uniFEDB", {"ﻛ"}), ("glyph12", set()), ("a", set())],
)
def test_glyph_names_state_letters_and_forms(name, characters):
    assert parse_glyph_name(name) == characters


def test_real_pdfs_have_under_one_percent_of_words_wrong(data, persian):
    for path, reference in list_references(Path(data)):
        text = " ".join(passage.text for passage in decode_pdf(path, persian).passages)
        word_count, error_count = count_word_errors(reference, text)
        assert error_count < 0.01 * word_count, path.name


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("word-circular-1", ["تنظیم بخشی", "سپرده‌های", "ازدواج،"]),
        ("word-circular-2", ["اجرای جزء (3)", "1-2- قانون"]),
        ("libreoffice", ["لینوکس ندارم", "معمولاً دشوار", "(Security hole)"]),
        ("xepersian-niloofar", ["پروژه‌ها", "چگونگی", "پروژه/پایان‌نامه"]),
    ],
)
def test_real_pdfs_without_a_reference(data, persian, name, words):
    book = decode_pdf(data / f"fa/pdf/{name}.pdf", persian)
    assert book.held_back == []
    assert [word for word in words if word not in " ".join(book.paragraphs)] == []
