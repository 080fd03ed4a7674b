import json

import polars as pl
import pytest
import xlsxwriter

from tests.support.sources import build_parquet, read_source_rows, read_source_texts, write_source_files
from tiwizi.errors import TiwiziError

PAIRS = [
    ("I do not know where he went.", "Ur ẓriɣ ara anida i iruḥ."),
    ("The children are playing outside.", "Arrac la tturaren deg beṛṛa."),
    ("We will come tomorrow morning.", "Ad d-nas azekka ṣṣbeḥ."),
]
TABBED = "".join(f"{english}\t{kabyle}\n" for english, kabyle in PAIRS)


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"a.tsv": "English\tKabyle\n" + TABBED}, {}),
        ({"a.tsv": "English\ttext\n" + TABBED}, {}),
        ({"a.tsv": "Anglais\tKabyle\n" + TABBED}, {}),
        ({"a.tsv": "N°\tL'original\tTafyirt\n" + "".join(f"1\t{en}\t{kab}\n" for en, kab in PAIRS)}, {}),
        ({"a.tsv": "".join(f"{n} March 2021\t{en}\t{kab}\n" for n, (en, kab) in enumerate(PAIRS))}, {}),
        ({"a.txt": TABBED}, {}),
        ({"a.tsv": TABBED}, {"column": 2, "translation_column": 1, "translation_language": "en"}),
        ({"a.tsv": "source\ttarget\n" + TABBED}, {}),
        ({"a.jsonl": "\n".join(json.dumps({"id": "x", "en": en, "kab": kab}) for en, kab in PAIRS)}, {}),
        ({"a.parquet": build_parquet([{"translation": {"en": en, "kab": kab}} for en, kab in PAIRS])}, {}),
    ],
)
def test_pairs_are_found_by_name_or_by_language(tmp_path, files, keys):
    rows = read_source_rows(write_source_files(tmp_path, files), **keys)
    assert rows.select("translation", "text").rows() == PAIRS
    assert set(rows["translation_language"]) == {"eng"}


def test_a_remark_is_not_taken_for_a_translation(tmp_path):
    lines = "".join(
        f"{kabyle} {kabyle}\t{note}\n"
        for (_, kabyle), note in zip(PAIRS, ["yes", "check", "good"], strict=True)
    )
    assert read_source_rows(write_source_files(tmp_path, {"a.tsv": lines}))["translation"].null_count() == 3


def test_a_glossary_without_a_header_keeps_its_first_word(tmp_path):
    glossary = "Azul,Bonjour\nTanemmirt,Merci\nAxxam,Maison\nAman,Eau\nAɣrum,Pain\n"
    assert read_source_texts(write_source_files(tmp_path, {"a.csv": glossary})) == [
        "Azul",
        "Tanemmirt",
        "Axxam",
        "Aman",
        "Aɣrum",
    ]


def test_a_remark_beside_the_table_costs_no_row_but_a_sentence_cut_at_its_comma_is_rejected(tmp_path):
    rows = [("id", "text", ""), ("1", "Azul.", "to check"), ("2", "Ih", " a gma."), ("3", "Ala.", "")]
    write_source_files(tmp_path, {"a.csv": "\n".join(map(";".join, rows))})
    with xlsxwriter.Workbook(tmp_path / "b.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for number, row in zip((0, 1, 2, 500), rows, strict=True):
            sheet.write_row(number, 0, row)
        sheet.write(1, 200, "stray")
    read = read_source_rows(tmp_path)
    assert read["problem"].to_list() == [None, "ragged row", None] * 2
    assert read["line"].to_list() == [2, 3, 4, 2, 3, 501]
    assert read_source_texts(tmp_path) == ["Azul.", "Ala."] * 2


def test_a_wrong_column_suggests_the_right_one(tmp_path):
    path = write_source_files(tmp_path, {"a.csv": "id,tafyirt\n1,Azul\n"})
    with pytest.raises(TiwiziError, match="no column 'tafirt'; did you mean 'tafyirt'"):
        read_source_rows(path, column="tafirt")
    assert read_source_texts(path, column=["text", "Tafyirt"]) == ["Azul"]


def test_no_column_is_guessed_when_none_is_text(tmp_path):
    with pytest.raises(TiwiziError, match="choose with --column from id, date"):
        read_source_rows(write_source_files(tmp_path, {"a.csv": "id,date\n1,2020-01-01\n"}))
    with pytest.raises(TiwiziError, match="has type Int64, not text"):
        read_source_rows(write_source_files(tmp_path, {"a.parquet": build_parquet({"text": [1]})}))


def test_other_column_types_are_ignored(tmp_path):
    assert read_source_texts(
        write_source_files(tmp_path, {"a.jsonl": '{"text": "Azul", "meta": {"Id": 1, "id": 2}}'})
    ) == ["Azul"]
    categories = pl.DataFrame({"text": ["Azul"]}, {"text": pl.Categorical})
    assert read_source_texts(write_source_files(tmp_path, {"a.parquet": build_parquet(categories)})) == [
        "Azul"
    ]


def test_valid_and_invalid_records_are_all_rows(tmp_path):
    lines = '{"text": "Azul"}\n{"text": null}\n{"other": 1}\n{"text": " "}\n{"text": \n{"text": "Ih"}\n'
    rows = read_source_rows(write_source_files(tmp_path, {"a.jsonl": lines}))
    assert rows["problem"].to_list() == [None, "empty", "empty", "empty", "invalid JSON", None]
    assert rows["line"].to_list() == [1, 2, 3, 4, 5, 6]


def test_documents_and_urls_are_copied_but_authors_only_on_request(tmp_path):
    path = write_source_files(tmp_path, {"a.csv": "book,author,url,text\nA,x,https://example.org/1,Azul\n"})
    assert read_source_rows(path).select("document", "continuous", "url", "author").rows() == [
        ("a.csv", False, "https://example.org/1", None)
    ]
    asked = read_source_rows(path, document_column="book", author_column="author")
    assert asked.select("document", "continuous", "author").rows() == [("A", True, "x")]


def test_real_pairs_keep_their_credit(data):
    rows = read_source_rows(data / "kab/parallel/tatoeba-eng-kab.tsv.xz")
    assert rows.height == 30_136
    assert rows.select("translation", "url", "author").null_count().row(0) == (0, 0, 0)
    assert rows["text"].str.contains("ɣ").mean() > 0.3
    assert set(rows["license"]) == {"cc-by-2.0-fr"}


def test_sheets_may_have_their_columns_in_different_orders(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        for step in (1, -1):
            sheet = workbook.add_worksheet()
            for number, pair in enumerate(PAIRS):
                sheet.write_row(number, 0, pair[::step])
    assert read_source_rows(tmp_path / "a.xlsx").select("translation", "text").rows() == PAIRS * 2


def test_an_unrelated_table_in_a_directory_is_counted_without_its_text(tmp_path, capsys):
    budget = "item,cost\n" + "".join(f"{english},3\n" for english, _ in PAIRS)
    rows = read_source_rows(write_source_files(tmp_path, {"budget.csv": budget, "z.txt": "Azul."}))
    assert rows.select("text", "problem").rows() == [("", "no text column")] * 3 + [("Azul.", None)]
    assert "budget.csv has no column in Kabyle" in capsys.readouterr().err


def test_letters_that_excel_saved_as_question_marks_are_rejected(tmp_path):
    saved = ("en\tkab\n" + TABBED * 2).encode("cp1252", "replace")
    with pytest.raises(TiwiziError, match=r"has \? in place of letters, as in 'Ur \?ri\?"):
        read_source_rows(write_source_files(tmp_path, {"a.tsv": saved}))
    assert len(read_source_texts(write_source_files(tmp_path, {"a.txt": "Amek?ur ẓriɣ ara.\n" * 5}))) == 5


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Licence": "CC BY-NC 4.0"}, "cc-by-nc-4.0"),
        ({"meta": {"license": "All rights reserved"}}, "all-rights-reserved"),
        ({"licenses": ["MIT", "CC BY-SA 4.0"]}, "cc-by-sa-4.0"),
        ({"license": "cc0", "rights": "Ask the author"}, "other"),
        ({"license": {"name": "cc-by-nc-4.0"}}, "cc-by-nc-4.0"),
        ({"credit": "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (a) & #2 (b)", "z": 1}, "cc-by-2.0-fr"),
        ({"license": ""}, None),
        ({"licenses": []}, None),
    ],
)
def test_a_row_carries_its_own_license(tmp_path, record, expected):
    lines = [json.dumps({"text": "Azul."}), json.dumps({"text": "Ih."} | record)]
    assert read_source_rows(write_source_files(tmp_path, {"a.jsonl": "\n".join(lines)}))[
        "license"
    ].to_list() == [None, expected]


def test_a_table_with_a_nested_sender_and_time_is_a_chat(tmp_path):
    record = {"text": "Siwel-d 0661223344", "meta": {"sender": "Dihya", "timestamp": 1700000000}}
    rows = read_source_rows(
        write_source_files(tmp_path, {"a.jsonl": json.dumps(record) + '\n{"text": "Dihya'}), column="text"
    )
    assert rows.select("text", "chat").rows() == [("Siwel-d", True), ("", True)]


@pytest.mark.parametrize("header", ["is_used", "Is Used"])
def test_common_voice_sentences_that_are_not_in_use_are_rejected(tmp_path, header):
    table = f"sentence_id\tsentence\t{header}\tclips_count\na\tAzul.\t1\t2\nb\tIh.\t0\t0\nc\tAla.\t\t0\n"
    rows = read_source_rows(write_source_files(tmp_path, {"validated_sentences.tsv": table}))
    assert rows.select("text", "problem").rows() == [("Azul.", None), ("Ih.", "withdrawn"), ("Ala.", None)]


def test_an_order_column_must_contain_numbers(tmp_path):
    path = write_source_files(tmp_path, {"a.csv": "text,rank\nAzul.,first\n"})
    with pytest.raises(TiwiziError, match="order_column 'rank' must contain numbers"):
        read_source_rows(path, order_column="rank")


PROVERB, RIDDLE = "Win yebɣan tament, ad yeṣber i tzizwa.", "Yettazzal ur yesɛi iḍarren."


@pytest.mark.parametrize(
    "content",
    [
        {"inzan": [PROVERB], "timseɛraq": [RIDDLE], "@metadata": {"authors": ["Isem Amezwaru"]}},
        {"inzan": [{"kab": PROVERB}], "timseɛraq": [{"text": RIDDLE}], "topics": ["a", "b"]},
        {"inzan": [{"inzi": PROVERB}], "timseɛraq": [{"kab": RIDDLE}], "version": 1},
        {"data": {"inzan": [{"kab": PROVERB}], "timseɛraq": [RIDDLE]}},
        {"1": {"kab": PROVERB}, "2": {"kab": RIDDLE}},
        {"kab": [PROVERB, RIDDLE], "fr": ["Qui veut du miel supporte les abeilles.", "Il court sans pieds."]},
    ],
)
def test_a_json_object_gives_the_rows_of_all_its_lists(tmp_path, content):
    assert read_source_texts(write_source_files(tmp_path, {"a.json": json.dumps(content)})) == [
        PROVERB,
        RIDDLE,
    ]


def test_the_license_of_a_json_object_applies_to_its_records(tmp_path):
    content = {"license": "cc-by-nc-4.0", "inzan": [{"kab": PROVERB, "license": "cc0-1.0"}, {"kab": RIDDLE}]}
    rows = read_source_rows(write_source_files(tmp_path, {"a.json": json.dumps(content)}))
    assert rows["license"].to_list() == ["cc-by-nc-4.0"] * 2
