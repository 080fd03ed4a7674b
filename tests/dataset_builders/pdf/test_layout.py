"""Reading order, paragraphs, headers and footers, and dehyphenation."""

import textwrap

import pymupdf
import pytest

from tests.support.legacy_pdf import (
    FRENCH,
    STORY,
    Face,
    Pdf,
    generate_key,
    typeset_book,
    wrap_text,
    write_page,
)
from tiwizi.charmodel.model import load_model
from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.dataset_builders.pdf.paragraphs import Dehyphenator


def list_words(book):
    return " ".join(book.paragraphs).split()


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_a_typeset_chapter_round_trips(kabyle, tmp_path, columns):
    expected = STORY * 8
    roman, italic = Face(generate_key(columns)), Face(generate_key(-columns - 9))
    path = typeset_book(
        tmp_path / "book.pdf", expected, roman, italic, columns=columns, head="Timucuha n yiḍ", seed=columns
    )
    assert decode_pdf(path, kabyle).paragraphs == expected


def test_a_line_end_hyphen_is_kept_in_a_clitic_chain_and_dropped_in_a_word(decode_generated):
    lines = ["Yewweḍ-d gma-s si lɣerba, yenna-", "yas belli ad yeqqim deg tamur-", "t n lejdud."]
    assert decode_generated(Pdf().new_page().write_lines(lines)).paragraphs == [
        "Yewweḍ-d gma-s si lɣerba, yenna-yas belli ad yeqqim deg tamurt n lejdud."
    ]


@pytest.mark.parametrize(
    ("left", "right", "joined"),
    [
        ("ad d-", "yas", "ad d-yas"),
        ("deg Tizi-", "Wezzu", "deg Tizi-Wezzu"),
        ("une mai-", "son", "une maison"),
        ("avec nous-", "mêmes", "avec nous-mêmes"),
        ("ameq-", "qran", "ameqqran"),
        ("ameq\xad", "qran", "ameqqran"),
        ("1954-", "1962", "1954-1962"),
        ("yenna -", "ih", "yenna - ih"),
    ],
)
def test_dehyphenation(kabyle, left, right, joined):
    assert (
        Dehyphenator(load_model(kabyle), [left, right], [load_model("fra_Latn")]).join(left, right) == joined
    )


def test_with_no_statistics_the_hyphen_stays_unless_the_book_spells_the_word():
    dehyphenator = Dehyphenator(None, ["xyzab", "xyz-", "ab", "foo-", "bar"])
    assert (dehyphenator.join("xyz-", "ab"), dehyphenator.join("foo-", "bar")) == ("xyzab", "foo-bar")


def test_columns_are_read_from_the_left_though_the_right_is_drawn_first(decode_generated):
    pdf = Pdf().new_page().write_lines(["R1", "R2"], x=250).write_lines(["L1", "L2"])
    assert list_words(decode_generated(pdf)) == ["L1", "L2", "R1", "R2"]


def test_columns_drawn_row_by_row_under_a_wide_title(decode_generated):
    title = "Tamacahut n Ḥmed d tmeṭṭut-nni i yeffɣen seg taddart"
    pdf = Pdf().new_page().write_lines([title], y=50, size=12)
    left, right = wrap_text(STORY[0], 28), wrap_text(STORY[1], 28)
    for row in range(max(len(left), len(right))):
        for x, column in ((50, left), (230, right)):
            pdf.write_lines(column[row : row + 1], x=x, y=90 + 14 * row)
    assert list_words(decode_generated(pdf)) == " ".join([title, *STORY[:2]]).split()


def test_a_short_heading_below_columns_comes_after_both(decode_generated):
    pdf = Pdf().new_page().write_lines(wrap_text(STORY[0], 28)).write_lines(wrap_text(STORY[1], 28), x=230)
    pdf.write_lines(["Taggara"], y=220, size=14).write_lines(wrap_text(STORY[2]), y=250)
    assert list_words(decode_generated(pdf)) == " ".join([*STORY[:2], "Taggara", STORY[2]]).split()


def test_speakers_names_are_not_a_column(decode_generated):
    pdf, turns = Pdf().new_page(), [("ƐLI :", "Sani tebɣiḍ ad truḥeḍ ?"), ("ḤMED :", "Ɣer ssuq.")] * 3
    for row, (name, speech) in enumerate(turns):
        pdf.write(50, 80 + 14 * row, name)
        pdf.write(130, 80 + 14 * row, speech)
    assert decode_generated(pdf).paragraphs == [f"{name} {speech}" for name, speech in turns]


def test_headers_and_page_numbers_are_removed_from_inside_a_sentence(decode_generated):
    pdf, lines = Pdf(), wrap_text(" ".join(STORY))
    for page in range(4):
        pdf.new_page().write_lines(["Timucuha n zik" if page % 2 else f"Ixef amezwaru {page + 7}"], y=30)
        pdf.write_lines(lines[4 * page : 4 * page + 4] if page < 3 else lines[12:]).write(
            200, 570, f"- {page + 7} -"
        )
    assert list_words(decode_generated(pdf)) == " ".join(STORY).split()


@pytest.mark.parametrize("gap", [0, 40])
def test_both_page_numbers_of_a_spread_are_removed(decode_generated, gap):
    pdf, lines = Pdf(), wrap_text(" ".join(STORY), 28)[:24]
    for page in range(6):
        x = 230 if page % 2 else 50
        (pdf if page % 2 else pdf.new_page()).write_lines(lines[4 * page : 4 * page + 4], x=x)
        pdf.write_lines([str(page + 7)], x=x + 50, y=80 + 4 * 14 + gap)
    assert list_words(decode_generated(pdf)) == " ".join(lines).split()


def test_a_unique_line_near_the_edge_is_kept(decode_generated):
    pdf = write_page(STORY[:1], y=80).write_lines(["Tazwart n udlis"], y=30)
    assert decode_generated(write_page(STORY[1:2], pdf=pdf)).paragraphs == ["Tazwart n udlis", *STORY[:2]]


def test_a_refrain_that_opens_every_page_is_kept_line_by_line(decode_generated):
    pdf, song = Pdf(), []
    for rhyme in ("Ul-iw yeččur d lḥif", "Ṛuḥeɣ ur d-uɣaleɣ", "Ǧǧiɣ akk imawlan"):
        stanza = ["A yemma ɛzizen", rhyme, "Ussan ɛeddan am waḍu", "A yemma ɛzizen"]
        pdf.new_page().write_lines(stanza)
        song += stanza
    assert decode_generated(pdf).paragraphs == song


def test_footnotes_follow_the_paragraph_that_they_interrupt(decode_generated):
    pdf, lines = Pdf(), wrap_text(STORY[0], 50)
    for page, part in enumerate((lines[:2], lines[2:])):
        pdf.new_page().write_lines(part).write_lines([f"{3 * page + 1} Ẓer adlis amezwaru."], y=540, size=8)
    assert decode_generated(pdf).paragraphs == [STORY[0], "Ẓer adlis amezwaru.", "Ẓer adlis amezwaru."]


def test_a_paragraph_of_many_pages_is_split_at_the_first_sentence_of_each(decode_generated):
    pdf, lines = Pdf(), wrap_text(" ".join(STORY * 6))
    for start in range(0, len(lines), 30):
        pdf.new_page().write_lines(lines[start : start + 30])
    passages = decode_generated(pdf).passages
    assert [passage.page for passage in passages] == list(range(1, len(pdf.pages) + 1))
    assert all(passage.text[0].isupper() for passage in passages)
    assert " ".join(passage.text for passage in passages) == " ".join(lines)


def test_a_combining_mark_over_its_letter_leaves_no_gap(decode_generated):
    pdf = Pdf().new_page()
    end = pdf.write(50, 80, "imedduk")
    pdf.write(end - 2.5, 77.5, "\u0307")
    pdf.write(end, 80, "al-ik")
    assert [len(paragraph.split()) for paragraph in decode_generated(pdf).paragraphs] == [1]


def test_a_drop_capital_opens_its_paragraph(decode_generated):
    lines = ["ss-agi yeffeɣ Ḥmed seg uxxam ɣer ssuq, yufa", "aṭas n medden ttraǧun ɣef yiri n ubrid, yal wa"]
    pdf = Pdf().new_page()
    pdf.write_lines(lines, x=pdf.write(50, 94, "A", size=30) + 1).write_lines(["yeṭṭef aqecwal-is."], y=108)
    assert decode_generated(pdf).paragraphs == [f"A{' '.join(lines)} yeṭṭef aqecwal-is."]


def test_hanging_paragraphs(decode_generated):
    pdf, y = Pdf().new_page(), 80
    for paragraph in STORY[:3]:
        first, *rest = textwrap.wrap(paragraph, 62, subsequent_indent=" " * 6, break_on_hyphens=False)
        pdf.write_lines([first], y=y).write_lines([line.strip() for line in rest], x=80, y=y + 14)
        y += 14 * (1 + len(rest))
    assert decode_generated(pdf).paragraphs == STORY[:3]


def test_spaces_come_from_gaps_and_spread_letters_stay_one_word(decode_generated):
    pdf, x = Pdf().new_page(), 50
    for word in ("Tamurt", "n", "yidurar"):
        x = pdf.write(x, 100, word, operators="2 Tc") + 2 * len(word) + 4
    assert decode_generated(pdf).paragraphs == ["Tamurt n yidurar"]


def test_spaces_lost_to_justification_are_restored(decode_generated):
    pdf = write_page(STORY[1:3])
    pdf.write(50, 400, "yiwenwassyeffeɣseguxxamɣerssuq,yufaaṭasnmedden.", operators="0.4 Tc")
    assert decode_generated(pdf).paragraphs[-1] == "yiwen wass yeffeɣ seg uxxam ɣer ssuq, yufa aṭas n medden."


def test_restored_spaces_are_counted_and_follow_the_books_own_words(decode_generated):
    normal_lines = [
        "Il s'agit de la question qu'il s'est posée, et l'écrivain s'en",
        "explique dans l'ouvrage.",
    ]
    pdf = Pdf().new_page().write_lines([*normal_lines, *wrap_text(FRENCH)])
    pdf.write(50, 150, "L'écrivainatrouvélesmoyens,etilestparti.", operators="0.15 Tc")
    book = decode_generated(pdf)
    assert " ".join(book.paragraphs).endswith("L'écrivain a trouvé les moyens, et il est parti.")
    assert book.respaced_line_count == 1


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_rotated_page_is_read(kabyle, tmp_path, rotation):
    with (
        pymupdf.open(write_page(STORY[:2]).save(tmp_path / "upright.pdf")) as upright,
        pymupdf.open() as turned,
    ):
        page = turned.new_page(width=600, height=600)
        page.show_pdf_page(page.rect, upright, rotate=rotation)
        page.set_rotation(rotation)
        turned.save(tmp_path / "turned.pdf")
    assert decode_pdf(tmp_path / "turned.pdf", kabyle).paragraphs == STORY[:2]


def test_text_off_the_page_and_a_diagonal_watermark_are_removed(decode_generated):
    pdf = write_page(STORY[:1]).write_lines(["beṛṛa"], x=900)
    pdf.write(0, 595, "Specimen", size=40, operators="0.7 0.7 -0.7 0.7 100 100 Tm")
    assert decode_generated(pdf).paragraphs == STORY[:1]


def test_a_horizontal_watermark_is_removed_and_a_title_is_kept(decode_generated):
    pdf = (
        write_page(STORY[:2], y=80)
        .write_lines(["Tazwart"], y=60, size=30)
        .write_lines(["SPECIMEN"], x=90, y=125, size=40)
    )
    assert decode_generated(pdf).paragraphs == ["Tazwart", *STORY[:2]]


def test_annotations_are_ignored(kabyle, tmp_path):
    with pymupdf.open(write_page(STORY[:2]).save(tmp_path / "clean.pdf")) as document:
        page = document[0]
        page.add_freetext_annot((90, 65, 300, 90), "check this later")
        page.add_stamp_annot((90, 110, 200, 140))
        document.save(tmp_path / "marked.pdf")
    assert decode_pdf(tmp_path / "marked.pdf", kabyle).paragraphs == STORY[:2]
