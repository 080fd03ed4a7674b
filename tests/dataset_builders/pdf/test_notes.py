"""Footnotes, endnotes and their calls."""

import pytest

from tests.support.legacy_pdf import STORY, Pdf, wrap_text
from tiwizi.dataset_builders.readers.plain import convert_book


def write_marked_line(pdf, y, text, size=10):
    """Write `text`, raising each part between carets as a superscript."""
    x = 50
    for index, part in enumerate(text.split("^")):
        if part:
            x = pdf.write(x, y - 0.35 * size * (index % 2), part, size=size * (0.6 if index % 2 else 1))


def write_marked_page(pdf, body, notes=(), note_size=8):
    pdf.new_page()
    for row, text in enumerate(body):
        write_marked_line(pdf, 80 + 14 * row, text)
    for row, text in enumerate(notes):
        write_marked_line(pdf, 500 + 12 * row, text, note_size)
    return pdf


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("D tamella^136^ i yebɣa.", "D tamella i yebɣa."),
        ("Yufa aqecwal^7^-nni.^8^ Yeffeɣ.", "Yufa aqecwal-nni. Yeffeɣ."),
        ("Yufa aqecwal ^(12)^, yeffeɣ di 1954^3^.", "Yufa aqecwal, yeffeɣ di 1954."),
        ("Yufa aqecwal^1,2^ n ssuq.", "Yufa aqecwal n ssuq."),
        ("Deg-s 40 km^2^ d 10^-3^ n waman.", "Deg-s 40 km² d 10⁻³ n waman."),
        ("Yeffeɣ ag^w^ad di lqern wis 20.", "Yeffeɣ agwad di lqern wis 20."),
        ("^1^Yiwen wass yeffeɣ. ^2^Yufa aman.", "Yiwen wass yeffeɣ. Yufa aman."),
    ],
)
def test_calls_are_removed_and_exponents_stay(decode_generated, printed, expected):
    (passage,) = decode_generated(write_marked_page(Pdf(), [printed])).passages
    assert (passage.text, passage.kind) == (expected, None)


@pytest.mark.parametrize("note_size", [8, 10])
def test_notes_are_marked_and_lose_their_labels(decode_generated, note_size):
    body = wrap_text(STORY[0].replace("ssuq.", "ssuq.^1^").replace("medden", "medden^2^"))
    notes = ["^1^ Ẓer adlis amezwaru, asebter", "302, d wayen nniḍen.", "^2^ Imdanen n taddart."]
    rows = convert_book(decode_generated(write_marked_page(Pdf(), body, notes, note_size)))
    assert rows.select("text", "kind", "page").rows() == [
        (STORY[0], None, 1),
        ("Ẓer adlis amezwaru, asebter 302, d wayen nniḍen.", "note", 1),
        ("Imdanen n taddart.", "note", 1),
    ]


def test_a_plain_call_is_removed_only_if_the_page_has_its_note(decode_generated):
    body = wrap_text(STORY[0].replace("medden", "medden (1)").replace("ubrid", "ubrid (2)"))
    book = decode_generated(write_marked_page(Pdf(), body, ["(1) Imdanen n taddart."]))
    assert book.paragraphs == [STORY[0].replace("ubrid", "ubrid (2)"), "Imdanen n taddart."]


def test_a_note_continues_on_the_next_page(decode_generated):
    pdf = write_marked_page(Pdf(), wrap_text(STORY[0] + "^1^"), ["^1^ Ẓer adlis amezwaru n"])
    book = decode_generated(write_marked_page(pdf, wrap_text(STORY[1]), ["umedyaz-nni."]))
    assert book.paragraphs == [STORY[0], "Ẓer adlis amezwaru n umedyaz-nni.", STORY[1]]
