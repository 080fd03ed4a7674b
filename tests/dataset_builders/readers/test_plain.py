import textwrap
import zipfile

import polars as pl
import pytest

from tests.support.sources import (
    build_parquet,
    fetch_location,
    read_source_rows,
    read_source_texts,
    write_source_files,
)
from tiwizi.dataset_builders.pdf.datatypes import Book, Passage, Problem
from tiwizi.dataset_builders.sources.samples import read_sample
from tiwizi.errors import TiwiziError

# Model-written.
PARAGRAPHS = [
    "Yella yiwen wergaz deg taddart, yesɛa tlata n warraw-is. Yal ṣṣbeḥ ad yekker zik ad iruḥ ɣer lexla, "
    "ad yexdem alamma yeɣli yiṭij. Tameddit ad d-yuɣal s axxam, ad yeqqim rrif n lkanun.",
    "Yiwen wass yuḍen, yessawel i warraw-is akken ma llan. Yenna-yasen ad ṭṭfen deg wakal-nsen, ur t-ttaǧǧan "
    "ara i medden. Nutni slan i wawal-is, xedmen akken i asen-yenna armi d ass-a. Dayen.",
]
LEGACY = ["Seg îîaq n uxxam-nne$, nettwali adrar d wasif.", "Baba yettenkar zik akken ad yeddu $er yiger."]
DECODED = ["Seg ṭṭaq n uxxam-nneɣ, nettwali adrar d wasif.", "Baba yettenkar zik akken ad yeddu ɣer yiger."]


def test_lines_keep_their_quotes_and_their_numbers(tmp_path):
    rows = read_source_rows(write_source_files(tmp_path, {"a.txt": 'x^ "Azul\n\n \n"Ih."\nNA'}))
    assert rows.select("line", "text").rows() == [(1, 'x^ "Azul'), (4, '"Ih."'), (5, "NA")]
    assert rows.select("document", "continuous").unique().rows() == [("a.txt", True)]


@pytest.mark.parametrize("width", [48, 60, 72])
@pytest.mark.parametrize("gap", ["\n", "\n\n"])
def test_a_hard_wrapped_book_is_joined_into_paragraphs(tmp_path, width, gap):
    book = gap.join(textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS * 4)
    texts = read_source_texts(write_source_files(tmp_path, {"book.txt": book}))
    assert " ".join(texts) == " ".join(PARAGRAPHS * 4)
    assert all(text[0].isupper() and text.endswith(".") for text in texts)
    assert len(read_source_texts(tmp_path / "book.txt", wrapped=False)) > 2 * len(texts)


def test_a_clitics_hyphen_survives_the_line_end_and_a_typesetters_does_not(tmp_path):
    book = write_source_files(tmp_path, {"a.txt": "Argaz-nni yenna-\nyas belli tamur-\nt tecbeḥ.\n"})
    assert read_source_texts(book, wrapped=True) == ["Argaz-nni yenna-yas belli tamurt tecbeḥ."]


def test_verse_and_lists_of_phrases_are_not_joined(tmp_path):
    verse = ["a win iruḥen ɣer lɣerba", "ul-iw yeččur d aɣilif"] * 10
    phrases = ["yal ṣṣbeḥ ad yekker zik ad iruḥ ɣer lexla ad yexdem"] * 20
    for lines in (verse, phrases):
        assert read_source_texts(write_source_files(tmp_path, {"a.txt": "\n".join(lines)})) == lines


def test_sentences_that_lost_their_capitals_and_final_stops_are_not_joined(data, tmp_path):
    lines = (data / "kab/parallel/flores200/kab_Latn.devtest").read_text(encoding="utf-8").splitlines()
    lines = [line.lower().rstrip('.!?»" ') for line in lines[:400]]
    assert read_source_texts(write_source_files(tmp_path, {"a.txt": "\n".join(lines)})) == lines


def test_a_hard_wrapped_book_in_a_script_without_capitals_is_joined(tmp_path):
    paragraph = " ".join(
        ["فردا صبح زود همه با هم به روستای پدربزرگ خواهیم رفت و تا شب آنجا خواهیم ماند."] * 4
    )
    book = write_source_files(tmp_path, {"a.txt": "\n\n".join([textwrap.fill(paragraph, 60)] * 4)})
    assert read_source_texts(book, lang="fa") == [paragraph] * 4


def test_a_utf8_file_is_not_read_in_the_code_page_of_its_source(tmp_path):
    old = write_source_files(tmp_path, {"old.txt": "سلام بر شما، دوستان\n".encode("cp1256")})
    assert read_source_texts(old, lang="fa", encoding="cp1256") == ["سلام بر شما، دوستان"]
    write_source_files(tmp_path, {"new.txt": "سلام\n"})
    with pytest.raises(TiwiziError, match=r"new\.txt is UTF-8, not cp1256"):
        read_source_texts(tmp_path, lang="fa", encoding="cp1256")


@pytest.mark.parametrize(
    ("lines", "is_book"),
    [
        (["ad d-nas azekka.", "anida i iruḥ?"], False),
        (["Ad d-nas azekka.", "Anida i iruḥ?", "« Ih ! »"], False),
        (["فردا می\u200cآییم.", "کجا رفت؟"], False),
        (["Yenna-yas akka.", "- Anida i iruḥ?"], True),
        (["A win iruḥen ɣer lɣerba", "Ul-iw yeččur d aɣilif"], True),
        (PARAGRAPHS, True),
    ],
)
def test_whole_sentences_are_a_list_and_dialogue_verse_and_paragraphs_a_book(tmp_path, lines, is_book):
    assert set(read_source_rows(write_source_files(tmp_path, {"a.txt": "\n".join(lines)}))["continuous"]) == {
        is_book
    }


@pytest.mark.parametrize(
    ("name", "namespace"),
    [
        ("word/document.xml", "http://schemas.openxmlformats.org/wordprocessingml/2006/main"),
        ("word/document2.xml", "http://purl.oclc.org/ooxml/wordprocessingml/main"),
    ],
)
def test_a_word_document(tmp_path, name, namespace):
    body = (
        "<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr><w:r><w:t>Yenna</w:t><w:noBreakHyphen/></w:r>"
        "<w:del><w:r><w:delText>kra</w:delText></w:r></w:del><w:r><w:t>yas.</w:t></w:r></w:p>"
        "<w:p/><w:p><w:r><w:rPr><w:vanish/></w:rPr><w:t>Uffir</w:t></w:r><w:r><w:t>Ih.</w:t></w:r></w:p>"
    )
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as package:
        package.writestr(name, f'<w:document xmlns:w="{namespace}">{body}</w:document>')
    assert read_source_texts(tmp_path / "a.docx") == ["Yenna-yas.", "Ih."]


def test_an_opendocument_text(tmp_path):
    body = (
        "<t:h>Azwel</t:h> <t:p>Yenna-<t:span>yas</t:span><t:note><t:p>Tamawt</t:p></t:note><t:s/>ih"
        "<t:annotation><t:creator>A</t:creator></t:annotation>.</t:p>"
    )
    with zipfile.ZipFile(tmp_path / "a.odt", "w") as package:
        package.writestr("content.xml", f'<t:text xmlns:t="urn:text">{body}</t:text>')
    assert read_source_texts(tmp_path / "a.odt") == ["Azwel", "Yenna-yas ih."]


def test_parallel_files_are_paired_by_their_names(tmp_path):
    files = {
        "c.kab": "Azul.\nIh.\n\nAla.\n",
        "c.en": "Hello.\n\n\nNo.",
        "c.fra_Latn": "Salut.\nOui.\n\nNon.\n\n",
    }
    rows = read_source_rows(write_source_files(tmp_path, files | {"c.txt": "Ansuf.\n"}))
    assert rows.select("text", "translation", "translation_language").rows() == [
        *[("Azul.", "Hello.", "eng"), ("Ih.", None, None), ("Ala.", "No.", "eng")],
        *[("Azul.", "Salut.", "fra"), ("Ih.", "Oui.", "fra"), ("Ala.", "Non.", "fra")],
        ("Ansuf.", None, None),
    ]


def test_parallel_files_of_unequal_length_are_rejected(tmp_path):
    with pytest.raises(TiwiziError, match=r"kab\.txt has 2 lines and fr\.txt 1"):
        read_source_rows(write_source_files(tmp_path, {"kab.txt": "Azul.\nIh.\n", "fr.txt": "Oui.\n"}))


def test_every_line_of_corpus_kab_is_a_row(data):
    rows = read_source_rows(data / "kab/corpus-kab.tar.xz")
    assert (rows.height, rows["problem"].null_count()) == (767_224, 767_224)


def test_only_the_wrapped_one_of_the_real_books_is_joined(data):
    joined = [
        part.name
        for part in fetch_location(data / "kab/books").parts
        if read_source_rows(part.path).height < read_source_rows(part.path, wrapped=False).height
    ]
    assert joined == ["halima-ait-ali-toudert.txt"]


def test_legacy_text_is_decoded(data):
    text = " ".join(read_source_texts(data / "kab/legacy-text/032-abdellah-arkoub.legacy.txt"))
    assert text.count("ɣ") > 100
    assert "$" not in text


def test_a_legacy_table_is_decoded_cell_by_cell(tmp_path):
    cells = [LEGACY[0], "", f"{LEGACY[1]}\n\n{LEGACY[0]}"] * 3
    rows = read_source_rows(
        write_source_files(tmp_path, {"a.parquet": build_parquet({"text": cells, "url": list("abcdefghi")})})
    )
    assert rows["url"].to_list() == list("abcdefghi")
    assert rows["text"][-3:].to_list() == [DECODED[0], "", f"{DECODED[1]}\n\n{DECODED[0]}"]


def test_decode_and_profile_read_word_documents(cli, tmp_path):
    body = "".join(f"<w:p><w:t>{line}</w:t></w:p>" for line in LEGACY * 10)
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as package:
        package.writestr("word/document.xml", f'<w:document xmlns:w="urn:word">{body}</w:document>')
    assert cli("decode", tmp_path / "a.docx").out.splitlines() == DECODED * 10
    assert len(read_sample([str(tmp_path)], "qaa_Latn")) == 20


def test_a_bad_pdf_is_a_rejected_row_beside_the_good_one(data, tmp_path):
    good = (data / "kab/pdf-typeset/short.pdf").read_bytes()
    rows = read_source_rows(write_source_files(tmp_path, {"a.pdf": b"%PDF-1.4 cut", "b.pdf": good}))
    assert rows.filter(pl.col("file") == "a.pdf")["problem"].to_list() == ["broken"]
    assert "ɣ" in "".join(rows.filter(pl.col("problem").is_null())["text"])


def test_a_book_without_text_is_logged_with_its_main_loss(tmp_path, monkeypatch):
    passages = [Passage("Az\ufffdl.", page) for page in (2, 3)]
    book = Book("a.pdf", passages, problems=[Problem("needs-ocr", "it is an image", 1)], page_count=3)
    messages = []
    monkeypatch.setattr("tiwizi.dataset_builders.pdf.books.decode_books", lambda *_, **__: [book])
    monkeypatch.setattr("tiwizi.dataset_builders.readers.plain.logger.info", messages.append)
    read_source_rows(write_source_files(tmp_path, {"a.pdf": b"%PDF-1.4"}))
    assert "a.pdf gave no text: unsolved glyph on 2 of 3 pages" in messages
