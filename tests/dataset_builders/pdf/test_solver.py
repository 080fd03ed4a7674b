"""Keys are solved from glyph shapes and words, whatever the text layer says."""

from pathlib import Path

import numpy as np
import pymupdf
import pytest
from pymupdf import mupdf

from tests.support.legacy_pdf import (
    COMMON_KEY,
    FRENCH,
    STORY,
    Face,
    Pdf,
    encipher_text,
    generate_key,
    write_page,
)
from tiwizi.dataset_builders.pdf.datatypes import Bitmap, Glyph
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.pdf.fonts import render_glyph
from tiwizi.dataset_builders.pdf.glyph_classifier import load_glyph_classifier
from tiwizi.dataset_builders.pdf.language_scoring import compose_marks

UNSEEN_FACES = sorted(Path("/usr/share/fonts/truetype/dejavu").glob("DejaVuS[ae][nr][si]*.ttf"))[::4]


def get_key(book):
    return {entry.name: entry.plaintext for font in book.fonts for entry in font.entries}


def write_runs(*runs, pdf=None, y=500):
    """One line made of (text, face) runs."""
    pdf, x = pdf or Pdf().new_page(), 50
    for text, face in runs:
        x = pdf.write(x, y, text, face)
    return pdf


@pytest.mark.parametrize("seed", range(6))
def test_any_key_is_solved_with_no_table(decode_generated, seed):
    assert decode_generated(write_page(STORY, Face(generate_key(seed)))).paragraphs == STORY


@pytest.mark.parametrize("path", UNSEEN_FACES, ids=lambda path: path.stem)
@pytest.mark.parametrize("key", [generate_key(7), None], ids=["enciphered", "no-map"])
def test_typefaces_that_are_not_among_the_references(decode_generated, path, key):
    face = Face(key, path.read_bytes())
    if not face.get_glyph_id("Ɣ"):
        pytest.skip("the typeface lacks Kabyle letters")
    assert decode_generated(write_page(STORY, face)).paragraphs == STORY


def test_shape_resolves_a_rare_capital_and_the_diacritic_of_an_unknown_word(decode_generated):
    line = "Ṣanṛiz d Ẓumṛa d Ḍaḥu."
    assert decode_generated(write_page([line], Face(generate_key(3)))).paragraphs == [line]


def test_two_subsets_with_one_long_name_have_a_key_each(decode_generated):
    name = "AmazighTimesNewRomanWithAVeryLongNameIndeed"
    roman, italic = Face(COMMON_KEY, name=f"AAAAAA+{name}"), Face(generate_key(1), name=f"BBBBBB+{name}")
    book = decode_generated(write_runs(("Yeffeɣ-d aṭas s lḥir.", italic), pdf=write_page(STORY[:2], roman)))
    assert book.paragraphs == [*STORY[:2], "Yeffeɣ-d aṭas s lḥir."]
    assert [font.font for font in book.fonts] == [name, f"{name} (2)"]


def test_a_word_may_span_fonts(decode_generated):
    special = Face({"ṭ": "î", "ɣ": "$"})
    pdf = write_runs(("Yella a", None), ("ṭ", special), ("as n yem", None), ("ɣ", special), ("aren.", None))
    assert decode_generated(pdf).paragraphs == ["Yella aṭas n yemɣaren."]


def test_several_glyphs_may_mean_one_letter(decode_generated):
    text = STORY[0].replace("ɣ", "γ", 1)
    assert decode_generated(write_page([text], Face({"ɣ": "$", "γ": "ù"}))).paragraphs == [STORY[0]]


def test_one_glyph_may_mean_two_letters(decode_generated):
    assert decode_generated(
        write_page(["Yeﬀeɣ seg tﬁrest, yeﬀer deﬃr uxxam."], Face({"ﬀ": "p", "ﬁ": "§", "ﬃ": "µ"}))
    ).paragraphs == ["Yeffeɣ seg tfirest, yeffer deffir uxxam."]


def test_a_digraph_glyph_is_classified_as_its_two_letters(kabyle):
    font = mupdf.fz_new_builtin_font("Helvetica", 0, 0)
    k, b = (render_glyph(font, mupdf.fz_encode_character(font, ord(letter))) for letter in "kb")
    height = min(len(k.pixels), len(b.pixels))
    pixels = np.hstack([k.pixels[:height], np.zeros((height, 3), np.uint8), b.pixels[:height]])
    glyph = Glyph("font", "§", bitmap=Bitmap(pixels, 0, k.top))
    load_glyph_classifier(kabyle.letters + "ţ", tuple(kabyle.lookalikes.items())).score_glyphs([glyph])
    assert max(glyph.shape_scores, key=glyph.shape_scores.get) == "kb"


@pytest.mark.parametrize("key", [{}, {"ﬁ": "fi", "ﬀ": "ff"}], ids=["one-code-point", "spelt-out"])
def test_a_ligature_is_its_letters_with_no_stray_space(decode_generated, key):
    pdf, face = Pdf().new_page(), Face(key)
    x = pdf.write(50, 100, "Yeﬀeɣ s tiﬁ", face)
    pdf.write(x - 2, 100, " ", face)
    pdf.write(x, 100, "naɣ.", face)
    assert decode_generated(pdf).paragraphs == ["Yeffeɣ s tifinaɣ."]


def test_a_glyph_with_no_width_marks_the_next_letter(decode_generated):
    pdf, face = Pdf().new_page(), Face({"\u0323": "¥"})
    x = pdf.write(50, 100, "Yerra a", face)
    pdf.write(x + 5, 100, "\u0323", face)
    pdf.write(x, 100, "dar ɣer deffir.", face)
    assert decode_generated(pdf).paragraphs == ["Yerra aḍar ɣer deffir."]


def test_a_combining_dot_in_a_span_of_its_own_joins_its_letter(decode_generated):
    assert decode_generated(write_runs(("Yerra ad", None), ("\u0323", Face()), ("ar.", None))).paragraphs == [
        "Yerra aḍar."
    ]


@pytest.mark.parametrize("last", [False, True], ids=["drawn-in-turn", "drawn-last"])
def test_a_full_stop_under_a_letter_is_its_dot(decode_generated, last):
    pdf = Pdf().new_page()
    x = pdf.write(50, 100, "Yerra ad")
    for arguments in [(x - 4.5, 102.2, "."), (x, 100, "ar. Ad. Ih")][:: -1 if last else 1]:
        pdf.write(*arguments)
    assert decode_generated(pdf).paragraphs == ["Yerra aḍar. Ad. Ih"]


@pytest.mark.parametrize("unit", [["Tamurt"], list("Tamurt")], ids=["by-word", "by-letter"])
def test_overprinted_bold_is_read_once_and_double_letters_survive(decode_generated, unit):
    pdf, x = Pdf().new_page(), 50
    for text in unit:
        pdf.write(x + 0.3, 100, text)
        x = pdf.write(x, 100, text)
    pdf.write(x, 100, " d axxam illi")
    assert decode_generated(pdf).paragraphs == ["Tamurt d axxam illi"]


def test_private_use_code_points_are_keystrokes_and_bullets(decode_generated):
    text = "• " + STORY[0]
    key = {letter: chr(0xF000 + ord(COMMON_KEY.get(letter, letter))) for letter in text[1:]} | {"•": "\uf0b7"}
    assert decode_generated(write_page([text], Face(key))).paragraphs == [text]


def test_a_font_without_a_unicode_map_is_solved_from_shapes(decode_generated):
    assert decode_generated(write_page([*STORY[:2], FRENCH], Face(None))).paragraphs == [*STORY[:2], FRENCH]


def test_a_map_that_drops_diacritics_is_overridden(decode_generated):
    key = dict(zip("ɣɛḍḥṛṣṭẓčǧḤṚČ", "yedhrstzcgHRC", strict=True))
    assert decode_generated(write_page(STORY, Face(key))).paragraphs == STORY


def test_a_scrambled_font_is_solved_from_shapes(decode_generated):
    drawn = sorted(set("".join(STORY)))
    key = {character: chr(0x20 + (7 * index + 1) % 90) for index, character in enumerate(drawn)}
    assert decode_generated(write_page(STORY, Face(key))).paragraphs == STORY


@pytest.mark.parametrize(("unit", "up"), [(0.001, 1), (1, -1)], ids=["usual-matrix", "own-units-upside-down"])
def test_a_type_3_font_is_solved_from_shapes(kabyle, tmp_path, unit, up):
    strokes = {
        "T": ["50 620 500 80", "260 0 80 700"],
        "L": ["80 0 80 700", "80 0 450 80"],
        "H": ["60 0 80 700", "460 0 80 700", "60 310 480 80"],
    }
    pdf = Pdf()
    page = pdf.document.new_page()
    drawings = [
        f"600 0 0 -800 600 800 d1 1 0 0 {up} 0 0 cm {' re '.join(boxes)} re f" for boxes in strokes.values()
    ]
    procedures = " ".join(
        f"/g{number} {pdf.add_stream(drawing.encode())} 0 R" for number, drawing in enumerate(drawings)
    )
    font = (
        f"<</Type/Font/Subtype/Type3/FontMatrix[{unit} 0 0 {unit} 0 0]"
        f"/FontBBox[0 -800 600 800]/CharProcs<<{procedures}>>"
        "/Encoding<</Differences[0/g0/g1/g2]>>/FirstChar 0/LastChar 2/Widths[600 600 600]>>"
    )
    pdf.document.xref_set_key(page.xref, "Resources", f"<</Font<</F {pdf.add_object(font)} 0 R>>>>")
    page.set_contents(pdf.add_stream(f"BT /F {0.012 / unit} Tf 1 0 0 {up} 50 700 Tm <020001> Tj ET".encode()))
    pdf.document.save(tmp_path / "book.pdf")
    assert decode_pdf(tmp_path / "book.pdf", kabyle).paragraphs == ["HTL"]


def remove_font_programs(path):
    with pymupdf.open(path) as document:
        for xref in range(1, document.xref_length()):
            if document.xref_get_key(xref, "Type")[1] == "/Font":
                program = document.xref_object(xref, compressed=True)
                document.update_object(xref, program.replace("/FontFile2", "/Unused"))
        document.saveIncr()
    return path


def test_a_font_that_is_not_embedded_is_solved_from_words(kabyle, tmp_path):
    path = remove_font_programs(write_page(STORY, Face(COMMON_KEY)).save(tmp_path / "book.pdf"))
    assert decode_pdf(path, kabyle).paragraphs == STORY


def test_a_font_with_neither_map_nor_bitmaps_is_held_back(kabyle, tmp_path):
    book = decode_pdf(remove_font_programs(write_page(STORY, Face(None)).save(tmp_path / "book.pdf")), kabyle)
    assert all(paragraph in " ".join(STORY) for paragraph in book.paragraphs)
    assert "yeffe\ufffd" in book.held_back[0].text


def test_an_unknown_shape_is_unsolved_and_only_its_sentence_is_held_back(decode_generated):
    book = decode_generated(write_page(["Yeffeɣ seg uxxam. Yufa taЖrzuft. Yuɣal-d."], Face({"Ж": "\ue123"})))
    assert book.paragraphs == ["Yeffeɣ seg uxxam.", "Yuɣal-d."]
    assert [(rejected.text, rejected.reason) for rejected in book.held_back] == [
        ("Yufa ta\ufffdrzuft.", "unsolved-glyph")
    ]
    assert list(get_key(book).values()) == [None]


def test_keystrokes_set_in_the_wrong_font_are_decided_word_by_word(decode_generated):
    # The font draws ṛ, ṣ and ḥ on the keys that Tayma has for ḍ, ḥ and ṛ, and nothing special on its others.
    expected = (
        "Yewweḍ ɣer lḥara, yeḥka-yas ayen yeḍran. Iṛuḥ s aqeṛṛu n udrar, yeḥbes aṭas deg yiḍ, yeḥwaǧ iḍes."
    )
    drawn = encipher_text(expected, {"ḍ": "ṛ", "ḥ": "ṣ", "ṛ": "ḥ", "ɣ": "ù", "ṭ": "§", "ǧ": "ú"})
    assert decode_generated(write_page([*STORY, drawn], Face(COMMON_KEY))).paragraphs == [*STORY, expected]


def test_a_substitute_character_in_a_unicode_font_is_decoded_but_a_real_ampersand_is_kept(decode_generated):
    keystroke = "Yes&a axxam, i&edda ɣer lǧame&. Dupont & fils."
    assert (
        decode_generated(write_page([STORY[1], keystroke])).paragraphs[1]
        == "Yesɛa axxam, iɛedda ɣer lǧameɛ. Dupont & fils."
    )


def test_a_stray_keystroke_that_draws_nothing_is_dropped(decode_generated):
    text = STORY[2].replace("tmeddit", "t\u200bmeddit")
    assert decode_generated(write_page([text], Face(COMMON_KEY | {"\u200b": "ù"}))).paragraphs == [STORY[2]]


@pytest.mark.parametrize(
    "text",
    [
        FRENCH,
        "Yeɣra Aït Menguellet d Molière deg Tizi-Ouzou, yuɣal ɣer Béjaïa s 20 $ d uvilu n vava-s.",
        "cudd [cudd] : MG+GWT || arez, ṭṭef. SDD+SM. TJR. ḏ ṯ ḇ, ţ d tideţ.",
        "Erdoğan a écrit γεια et привет, n° 5 § 2.",
    ],
    ids=["french", "names", "dictionary", "other-languages"],
)
def test_correct_text_is_untouched(decode_generated, kabyle, tmp_path, text):
    assert decode_generated(write_page([STORY[0], text])).paragraphs == [STORY[0], text]
    path = remove_font_programs(write_page([text]).save(tmp_path / "bare.pdf"))
    assert decode_pdf(path, kabyle).paragraphs == [text]


def test_french_in_its_own_font_is_untouched_beside_a_legacy_font(decode_generated):
    assert decode_generated(write_page([FRENCH], pdf=write_page(STORY, Face(COMMON_KEY)))).paragraphs == [
        *STORY,
        FRENCH,
    ]


def test_greek_letters_in_kabyle_words_are_folded(decode_generated):
    assert decode_generated(write_page(["Yeffeγ γer uεdaw."])).paragraphs == ["Yeffeɣ ɣer uɛdaw."]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a→\u0323dar", "aḍar"), ("a→\u0323→\u0323dar", "aḍar"), ("→\u0323→\u0327t", "ţ\u0323")],
)
def test_consecutive_preposed_marks_attach_to_the_next_letter(text, expected):
    assert compose_marks(text) == expected
