"""Bilingual glossaries become term pairs. The word lists are model-written."""

import io
import zipfile

import pytest

from tests.support.legacy_pdf import STORY, Pdf, wrap_text, write_page
from tests.support.sources import read_source_rows, read_source_texts, write_source_files
from tiwizi.dataset_builders.readers.plain import convert_book

TERMS = ["axxam", "aɣrum", "tameṭṭut", "adlis", "taddart", "aqcic", "tawwurt", "iṭij"]
FRENCH = ["maison", "pain", "femme", "livre", "village", "garçon", "porte", "soleil"]
ENGLISH = ["house", "bread", "woman", "book", "village", "boy", "door", "sun"]
FRENCH_PAIRS = [(term, translation, "fra") for term, translation in zip(TERMS, FRENCH, strict=True)]
ENGLISH_PAIRS = [(term, translation, "eng") for term, translation in zip(TERMS, ENGLISH, strict=True)]


def list_pairs(book):
    return convert_book(book).select("text", "translation", "translation_language").drop_nulls().rows()


@pytest.mark.parametrize(
    "template",
    [
        "{0} : {1}",
        "{1} : {0} (Dallet : 12) [racine : inconnue]",
        "- {0} = {1}.",
        "{1}, n.m. — {0}",
        "{0} ............ {1}",
    ],
)
def test_entries_around_a_separator_become_pairs_and_prose_stays(decode_generated, template):
    pdf = write_page(STORY[:1]).write_lines([template.format(*pair) for pair in FRENCH_PAIRS], y=160)
    book = decode_generated(pdf.write_lines(wrap_text(STORY[1]), y=300))
    assert list_pairs(book) == FRENCH_PAIRS
    assert [passage.text for passage in book.passages if passage.kind is None] == STORY[:2]


@pytest.mark.parametrize("by_column", [False, True])
def test_a_trilingual_table_gives_pairs_in_both_languages(decode_generated, by_column):
    cells = [
        (50 + 110 * column, 80 + 14 * row, text)
        for column, texts in enumerate((FRENCH, TERMS, ENGLISH))
        for row, text in enumerate(texts)
    ]
    pdf = Pdf().new_page()
    for cell in sorted(cells, key=lambda cell: cell[0 if by_column else 1]):
        pdf.write(*cell)
    assert sorted(list_pairs(decode_generated(pdf))) == sorted(FRENCH_PAIRS + ENGLISH_PAIRS)


def test_translations_may_be_indented_under_their_headword(decode_generated):
    pdf = Pdf().new_page()
    for row, (term, french, english) in enumerate(zip(TERMS, FRENCH, ENGLISH, strict=True)):
        pdf.write_lines([term], y=80 + 34 * row).write_lines([f"{french} / {english}"], x=70, y=94 + 34 * row)
    assert sorted(list_pairs(decode_generated(pdf))) == sorted(FRENCH_PAIRS + ENGLISH_PAIRS)


def test_synonyms_are_split_and_a_doubtful_entry_is_held_back(decode_generated):
    lines = [f"{translation} : {term}" for term, translation, _ in FRENCH_PAIRS]
    pdf = Pdf().new_page().write_lines([*lines[:4], "Newton (n.p.) : Newton", *lines[4:], "eau : aman,"])
    book = decode_generated(pdf.write_lines(["tiqit (tiqqit)"], x=70, y=80 + 14 * 10))
    assert list_pairs(book) == [*FRENCH_PAIRS, ("aman", "eau", "fra"), ("tiqit", "eau", "fra")]
    assert convert_book(book)["problem"].drop_nulls().to_list() == ["unpaired entry"]


@pytest.mark.parametrize(
    "lines",
    [
        [f"{name} : {term}" for name, term in zip(["George", "Thomas"] * 4, TERMS, strict=True)],
        [f"{term} : {other}" for term, other in zip(TERMS, reversed(TERMS), strict=True)],
    ],
    ids=["dialogue", "monolingual"],
)
def test_other_lists_are_not_glossaries(decode_generated, lines):
    assert {passage.kind for passage in decode_generated(Pdf().new_page().write_lines(lines)).passages} == {
        None
    }


def build_word_document(body):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as package:
        package.writestr("word/document.xml", f"<document>{body}</document>")
    return buffer.getvalue()


def format_paragraph(text):
    return "<p><r><t>" + text.replace("\t", "</t><tab/><t>") + "</t></r></p>"


def check_pairs_and_prose(rows, expected_prose):
    assert rows.select("text", "translation", "translation_language").drop_nulls().rows() == FRENCH_PAIRS
    assert rows.filter(rows["translation"].is_null())["text"].to_list() == expected_prose


@pytest.mark.parametrize("name", ["a.txt", "a.docx"])
@pytest.mark.parametrize("template", ["{0} : {1}", "- {1} — {0}.", "{0}\t{1}"])
def test_a_glossary_in_a_document_becomes_pairs_and_prose_stays(tmp_path, name, template):
    entries = [template.format(*pair) for pair in FRENCH_PAIRS]
    lines = [STORY[0], *entries[:4], STORY[1], *entries[4:], STORY[2]]
    content = (
        "\n\n".join(lines) if name == "a.txt" else build_word_document("".join(map(format_paragraph, lines)))
    )
    # A second file makes the reader merge small files.
    rows = read_source_rows(write_source_files(tmp_path, {name: content, "b.txt": STORY[3]}))
    check_pairs_and_prose(rows, STORY[:4])


def test_a_word_table_becomes_pairs_only_if_it_is_a_glossary(tmp_path):
    def format_table(rows):
        cells = ("".join(f"<tc>{format_paragraph(text)}</tc>" for text in row[:2]) for row in rows)
        return "<tbl>" + "".join(f"<tr><trPr/>{row}</tr>" for row in cells) + "</tbl>"

    body = format_table(FRENCH_PAIRS) + format_paragraph(STORY[0]) + format_table([STORY[1:3]])
    rows = read_source_rows(write_source_files(tmp_path, {"a.docx": build_word_document(body)}))
    check_pairs_and_prose(rows, STORY[:3])


def test_a_glossary_in_legacy_text_is_decoded_into_pairs(tmp_path):
    text = "\n".join([*STORY, *("{}\t{}".format(*pair) for pair in FRENCH_PAIRS)])
    legacy = text.translate(str.maketrans("ɣṭ", "$+")).translate(str.maketrans("ḍḥɛẓ", "{~@^"))
    rows = read_source_rows(write_source_files(tmp_path, {"a.txt": legacy}))
    assert rows["decoding"][0] == "legacy font"
    assert rows.select("text", "translation", "translation_language").drop_nulls().rows() == FRENCH_PAIRS


@pytest.mark.parametrize(
    "lines",
    [
        [f"{('Yidir', 'Tasedda')[index % 2]} : {word}" for index, word in enumerate(FRENCH)],
        [f"{term} : {other}" for term, other in zip(TERMS, TERMS[::-1], strict=True)],
        [f"{term} — yenna-yas gma-s mi d-yuɣal" for term in TERMS],
        [f"Yenna-yas i {term}-nni deg wass-a : nous allons voir la {word}" for term, word, _ in FRENCH_PAIRS],
    ],
    ids=["dialogue", "monolingual", "dashes", "quotations"],
)
def test_prose_with_separators_in_a_text_file_is_no_glossary(tmp_path, lines):
    assert read_source_texts(write_source_files(tmp_path, {"a.txt": "\n".join(lines)})) == lines
