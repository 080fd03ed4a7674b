"""Fonts of other scripts, legacy fonts without statistics, and missing-glyph boxes."""

import pymupdf
import pytest
from pymupdf import mupdf

from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, Pdf, write_page
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.pdf.keys import KeyFile
from tiwizi.dataset_builders.readers.plain import convert_book
from tiwizi.profiles import load_profile

BOX = "\ue000"
"""The test font lacks this character, and draws its missing-glyph box."""


def load_script_font(script):
    return pymupdf.Font(script=script).buffer


def test_tifinagh_on_any_latin_keys_is_read_from_its_shapes(decode_generated):
    text = "ⵜⴰⵎⴰⵣⵉⵖⵜ ⴰⴷⵍⵉⵙ ⴰⵙⴳⴳⴰⵙ ⵜⵉⴼⵉⵏⴰⵖ ⴰⴱⵔⵉⴷ ⴰⵅⵅⴰⵎ ⵓⵍ"
    key = dict(zip(sorted(set(text) - {" "}), "qwertyuiopasdfghjkl", strict=False))
    face = Face(key, load_script_font(mupdf.UCDN_SCRIPT_TIFINAGH))
    assert decode_generated(Pdf().new_page().write_lines([text], face)).paragraphs == [text]


def test_an_unknown_script_on_latin_keys_is_held_back(decode_generated):
    text = "अनुच्छेद सभी मनुष्यों को गौरव और अधिकारों के मामले"
    key = dict(zip(sorted(set(text) - {" "}), "abcdefghijklmnopqrstuvwxyz", strict=False))
    face = Face(key, load_script_font(mupdf.UCDN_SCRIPT_DEVANAGARI))
    book = decode_generated(write_page(STORY[:1]).write_lines([text], face, y=300))
    assert book.paragraphs == STORY[:1]


@pytest.fixture
def profile_without_statistics(tmp_path):
    (tmp_path / "profile.yaml").write_text(
        "code: zzz_Latn\nname: Test\nletters: abcčdḍeɛfgǧɣhḥijklmnqrṛsṣtṭuwxyzẓ\n", encoding="utf-8"
    )
    return load_profile(tmp_path)


@pytest.mark.parametrize("key", [COMMON_KEY, {"ɣ": "p", "ɛ": "v"}])
def test_a_legacy_font_without_statistics_is_held_back(profile_without_statistics, tmp_path, key):
    path = write_page(STORY, Face(key)).save(tmp_path / "book.pdf")
    book = decode_pdf(path, profile_without_statistics)
    assert all(paragraph in " ".join(STORY) for paragraph in book.paragraphs)
    assert set(convert_book(book)["problem"].drop_nulls()) == {"undecoded font"}
    assert "tiwizi statistics" in book.problems[0].message

    (font,) = book.fonts
    letters = {keystroke: letter for letter, keystroke in key.items()}
    completed = KeyFile(fonts={font.font: {entry.name: letters[entry.name] for entry in font.entries}})
    assert decode_pdf(path, profile_without_statistics, [completed]).paragraphs == STORY


def test_a_unicode_font_without_statistics_is_unchanged(profile_without_statistics, tmp_path):
    book = decode_pdf(write_page(STORY).save(tmp_path / "book.pdf"), profile_without_statistics)
    assert (book.paragraphs, book.problems) == (STORY, [])


def test_a_box_between_words_is_a_separator(decode_generated):
    printed = [text.replace("seg ", f"seg{BOX}").replace("zik.", f"{BOX}zik{BOX}.") for text in STORY]
    assert decode_generated(write_page(printed, Face({BOX: "\ufffd"}))).paragraphs == STORY


def test_a_box_for_a_missing_letter_stays_unsolved(decode_generated):
    book = decode_generated(write_page([text.replace("ḥ", BOX) for text in STORY], Face({BOX: "\ufffd"})))
    assert [passage.text for passage in book.passages] == [text.replace("ḥ", "\ufffd") for text in STORY]


def test_a_greek_capital_inside_a_word_is_the_small_letter(decode_generated):
    pdf = Pdf().new_page().write_lines(["LameΣna Σli ur yesΣi ara idrimen n MeƐtub."])
    assert decode_generated(pdf).paragraphs == ["Lameɛna Ɛli ur yesɛi ara idrimen n MeƐtub."]
