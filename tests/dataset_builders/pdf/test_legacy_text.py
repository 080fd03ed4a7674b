"""Plain text that was copied out of a legacy font."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.legacy_pdf import COMMON_KEY, FRENCH, STORY, encipher_text, generate_key, wrap_text
from tiwizi.dataset_builders.pdf.legacy_text import decode_text, looks_legacy
from tiwizi.profiles import load_profile

TEXT = "\n".join(STORY)


def test_the_common_encoding_is_decoded_and_french_words_stay(kabyle):
    book = decode_text(encipher_text(f"{TEXT}\n{FRENCH}", COMMON_KEY), kabyle)
    assert book.paragraphs == [*STORY, FRENCH]
    assert book.oov_rate_after < book.oov_rate_before / 2


def test_rare_french_words_are_kept_in_a_french_context(kabyle):
    french = "Il a parlé de l'impérialisme et de la position stratégique de la ville pendant la cérémonie."
    assert decode_text(f"{encipher_text(TEXT, COMMON_KEY)}\n{french}", kabyle).paragraphs[-1] == french


@pytest.mark.parametrize("seed", range(4))
def test_an_unknown_key_gives_correct_or_unsolved_letters(kabyle, seed):
    book = decode_text(encipher_text(TEXT, generate_key(seed)), kabyle)
    actual = "\n".join(passage.text for passage in book.passages)
    assert all(letter in (expected, "\ufffd") for letter, expected in zip(actual, TEXT, strict=True))
    assert actual.count("\ufffd") < 5


def test_a_symbol_may_be_a_preposed_diacritic(kabyle):
    key = {"ɣ": "à", "Ɣ": "½", "ɛ": "²", "Ɛ": "³", "č": "©", "ǧ": "Þ"}
    key |= {dotted: "¥" + plain for dotted, plain in zip("ḍḥṛṣṭẓḤṚ", "dhrstzHR", strict=True)}
    assert decode_text(encipher_text(TEXT, key), kabyle).paragraphs == STORY


def test_symbol_font_code_points_are_keystrokes(kabyle):
    text = "\uf0b7 " + encipher_text(TEXT, {"ɣ": "\uf024", "ɛ": "\uf065"})
    assert decode_text(text, kabyle).paragraphs == ["• " + STORY[0], *STORY[1:]]


def test_an_unmapped_private_code_point_is_counted_and_not_deleted(kabyle):
    book = decode_text(f"{TEXT}\nAzul \ue123 fell-awen.", kabyle)
    assert [rejected.text for rejected in book.held_back] == ["Azul \ufffd fell-awen."]
    assert [(entry.plaintext, entry.count) for entry in book.fonts[0].entries] == [(None, 1)]


def test_roman_numerals_and_prices_are_unchanged(kabyle):
    lines = ["Ixef VII", "Yuɣ-it s 20 $ kan."]
    assert (
        decode_text(encipher_text("\n".join([*STORY, *lines]), COMMON_KEY), kabyle).paragraphs[-2:] == lines
    )


def test_hard_wrapped_lines_are_joined_and_page_numbers_dropped(kabyle):
    lines = [line for paragraph in STORY for line in wrap_text(encipher_text(paragraph, COMMON_KEY), 50)]
    text = "\r\n".join([*lines[:2], "", "12", "", *lines[2:10], "", "13", *lines[10:]])
    assert " ".join(decode_text(text, kabyle).paragraphs) == " ".join(STORY)
    assert len(decode_text(text, kabyle).paragraphs) <= len(STORY)


@pytest.mark.parametrize("seed", range(5))
def test_legacy_text_is_detected_under_any_key(kabyle, seed):
    assert looks_legacy(encipher_text(TEXT, generate_key(seed)), kabyle)
    assert looks_legacy(f"{FRENCH}\n" * 40 + encipher_text(TEXT * 9, COMMON_KEY), kabyle)


@pytest.mark.parametrize(
    "text",
    [
        "",
        TEXT,
        f"{FRENCH}\n" * 20,
        f"{TEXT}\n{FRENCH}\n" * 9,
        "azul amek ay ad nrou7 ça va kan akka ur yella acu\n" * 30,
    ],
    ids=["empty", "kabyle", "french", "mixed", "chat"],
)
def test_other_text_is_not_detected_as_legacy(kabyle, text):
    assert not looks_legacy(text, kabyle)


def test_a_language_without_legacy_fonts_is_never_detected_as_legacy():
    assert not looks_legacy(encipher_text(TEXT, COMMON_KEY), load_profile("fa"))


def test_decoding_text_needs_no_pymupdf():
    script = (
        "import sys; sys.modules['pymupdf'] = None\n"
        "from tiwizi.cli import main; main(['decode', '/dev/stdin'])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        input=encipher_text(TEXT, COMMON_KEY).encode(),
        capture_output=True,
        check=True,
    )
    assert result.stdout.decode().splitlines() == STORY


@settings(max_examples=60)
@given(
    st.text(
        st.sampled_from("ae dtɣ$î\n-.V3\u0323\uf024→\x02\U00010003") | st.characters(codec="utf-8"),
        max_size=60,
    )
)
def test_any_text_can_be_decoded(text):
    book = decode_text(text, load_profile("kab"))
    assert all(passage.text and "\n" not in passage.text for passage in book.passages)


@settings(max_examples=25)
@given(
    st.lists(
        st.sampled_from(f"{TEXT} {FRENCH} Tizi-Ouzou apulis 1954 Victor".split()), min_size=1, max_size=40
    )
)
def test_correct_words_in_any_order_are_untouched(words):
    assert decode_text(" ".join(words), load_profile("kab")).paragraphs == [" ".join(words)]
