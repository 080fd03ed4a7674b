import csv
import io
import json
from unittest.mock import patch

import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.sources import build_parquet, write_source_files
from tiwizi import textfiles
from tiwizi.errors import TiwiziError
from tiwizi.tables import read_table, records

ROWS = [("1", "Azul, a gma."), ("2", "NA"), ("3", 'Yenna "ih".')]
CLEAN = 'id,text\n1,"Azul, a gma."\n2,NA\n3,"Yenna ""ih""."\n'
SEMICOLONS = 'id;text\n1;Azul, a gma.\n2;NA\n3;Yenna "ih".\n'


@pytest.fixture
def table(tmp_path):
    return lambda content, name="a.csv": read_table(
        str(write_source_files(tmp_path, {name: content})), ["text"]
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("id,text", " ID , Text"),
        CLEAN.replace("\n", ",\n") + ",,\n,,\n",
        CLEAN.replace("\n2", "\n\n  \n2").rstrip(),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        SEMICOLONS.replace(";", "|"),
    ],
)
def test_every_csv_dialect_gives_the_same_rows(table, content):
    result = table(content)
    assert (result.frame.columns, result.frame.rows(), result.unreadable.height) == (["id", "text"], ROWS, 0)


@pytest.mark.parametrize("titles", ["Tifyar n 2021\n\n", "sep=;\n", "Tifyar;\n;\n", "Who;What\n"])
def test_title_rows_are_reported_as_unreadable(table, titles):
    result = table(titles + SEMICOLONS)
    assert result.frame.rows() == ROWS
    assert result.unreadable.select("line", "problem").rows() == [(1, "above the header")]


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("last", ["Tanemmirt.", 'Tanemmirt."', 'Yenna "ih"'])
def test_an_unclosed_quote_merges_no_rows(table, separator, last):
    texts = ['"Azul', "Ansuf.", last]
    lines = [f"id{separator}text", *(f"{n}{separator}{text}" for n, text in enumerate(texts))]
    assert table("\n".join(lines)).frame["text"].to_list() == texts


def test_ragged_rows_are_counted_with_their_lines(table):
    result = table("id\ttext\n1\tAzul\nfell-awen\n2\tIh\takka\n3\tAla\n", "a.tsv")
    assert result.frame["text"].to_list() == ["Azul", "Ala"]
    assert result.lines.to_list() == [2, 5]
    assert result.unreadable.rows() == [(3, "fell-awen", "ragged row"), (4, "2\tIh\takka", "ragged row")]


def test_one_column_keeps_its_commas(table):
    assert table("text\nIh, akka.\nAla, xati.\n").frame["text"].to_list() == ["Ih, akka.", "Ala, xati."]
    assert table("Ih, akka.\nAla, xati.\n").frame["1"].to_list() == ["Ih, akka.", "Ala, xati."]
    assert table("Ih, akka.;\nAla.;\n").frame["1"].to_list() == ["Ih, akka.", "Ala."]


def test_an_expected_name_that_is_a_repeated_value_is_not_a_header(table):
    assert table("1,text,Azul\n2,text,Ih\n3,text,Ala\n").frame["3"].to_list() == ["Azul", "Ih", "Ala"]


@settings(max_examples=25)
@given(
    st.lists(st.text('aɣ,;" \n', max_size=8), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.integers(12, 80),
)
def test_csv_round_trips_at_any_block_size(tmp_path_factory, texts, separator, block):
    buffer = io.StringIO()
    rows = [(f"r{n}", text, "z") for n, text in enumerate(texts)]
    csv.writer(buffer, delimiter=separator).writerows([("id", "text", "end"), *rows])
    path = write_source_files(tmp_path_factory.getbasetemp(), {"property.csv": buffer.getvalue()})
    with patch.object(textfiles, "BLOCK_CHARACTERS", block):
        result = read_table(path, ["text"])
    assert result.frame.rows() == rows
    assert result.lines.to_list() == [2 + n + "".join(texts[:n]).count("\n") for n in range(len(rows))]


RECORDS = [{"Text": "Azul", "turns": [{"role": "user"}]}, {"text": "Ih", "turns": []}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        "\n\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps({"version": 1, "data": RECORDS}, indent=2),
        json.dumps({"proverbs": RECORDS[:1], "tales": [], "riddles": RECORDS[1:]}, indent=2),
    ],
)
def test_every_json_layout_gives_the_same_rows(table, content, name):
    assert table(content, name).frame.rows() == [("Azul", [{"role": "user"}]), ("Ih", [])]


def test_an_invalid_json_line_does_not_affect_other_lines(table):
    result = table('{"text": "a", "n": NaN}\n{"text": "b\n[1]\n{"text": "c\\ud83d", "n": "x"}\n', "a.jsonl")
    assert result.frame["text"].to_list() == ["a", "c"]
    assert result.unreadable.select("line", "problem").rows() == [(2, "invalid JSON"), (3, "not a record")]


def test_a_workbook_is_read_under_its_titles_and_without_hidden_sheets(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheets = {
            "Notes": [["Ɣer-it"]],
            "A": [["Tifyar"], [], ["ID", "Text"], [1, "NA"]],
            "B": [["text"], ["Ih"]],
        }
        for name, rows in (sheets | {"Hidden": [["text"], ["Uffir"]]}).items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        sheet.hide()
    result = read_table(tmp_path / "a.xlsx", ["text"])
    assert result.frame.rows() == [("1", "NA"), (None, "Ih")]
    assert result.lines.to_list() == [4, 2]
    assert result.unreadable["problem"].to_list() == ["on another sheet", "above the header"]


def test_parquet(table):
    assert table(build_parquet({"Text": ["a", "b"]}), "a [1].parquet").frame["text"].to_list() == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.parquet", "as Parquet"), ("a.xlsx", "as a workbook"), ("a.json", "not valid JSON")],
)
def test_a_damaged_file_error_names_the_format(table, name, cause):
    with pytest.raises(TiwiziError, match=cause):
        table('[{"text": ', name)


@pytest.mark.parametrize(
    "irregular_line", ["", ",,\n", 'x,"Azul,z\n', "x,y\n", "\n", 'x,"a\nb",z\n', "x^,\ufeff,\n"]
)
def test_the_csv_fast_path_matches_the_general_parser(table, monkeypatch, irregular_line):
    rows = ['1,"Ih, ""akka""",z\n', "2,,z\n", '3,"",\n', "4, NA ,z\n"] * 3
    content = "".join(["id,text,end\n", *rows, irregular_line, *rows])
    expected = table(content)
    monkeypatch.setattr(textfiles, "BLOCK_CHARACTERS", 30)
    in_blocks = table(content)
    assert in_blocks.frame.equals(expected.frame) and in_blocks.lines.equals(expected.lines)
    assert in_blocks.unreadable.equals(expected.unreadable)


@pytest.mark.parametrize(
    "irregular_line",
    [
        *('{"Text": "b", "late": [1]}', "", "null", '{"text": 3}', '{"text": "b"} {"text": "c"}'),
        *('{"text": "\\udc00b"}', '{"text": '),
    ],
)
def test_the_arrow_json_parser_matches_the_general_parser(table, monkeypatch, irregular_line):
    content = "\n".join(['{"text": "a", "n": 1}'] * 3 + [irregular_line, '{"text": "ɣ", "n": 1.5}'])
    small = table(content, "a.jsonl")
    monkeypatch.setattr(records, "_MIN_ARROW_CHARACTERS", 0)
    large = table(content, "a.jsonl")
    assert (large.frame.to_dicts(), large.lines.to_list()) == (small.frame.to_dicts(), small.lines.to_list())
    assert large.unreadable.equals(small.unreadable)


def test_a_list_in_a_code_fence_is_rejected_at_the_fence(table):
    with pytest.raises(TiwiziError, match="line 1, is not valid JSON"):
        table('```json\n[\n{"text": "Azul"}\n]\n```\n', "a.json")
