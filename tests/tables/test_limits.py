"""Small files whose naive parse takes gigabytes or minutes."""

import json

import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.sources import write_source_files
from tiwizi import textfiles
from tiwizi.errors import TiwiziError
from tiwizi.tables import read_table, records


def write_workbook(path, cells):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for (row, column), value in cells.items():
            sheet.write(row - 1, column - 1, value)
        sheet.write_blank("XFC7", None, workbook.add_format({"bold": True}))
    return path


@settings(max_examples=10)
@given(st.integers(10, 2**20), st.integers(3, 2**14), st.integers(10, 2**20))
def test_a_distant_cell_changes_no_row_or_line_number(tmp_path_factory, stray_row, stray_column, last_row):
    cells = {(1, 1): "Tifyar", (5, 1): "id", (5, 2): "text", (6, 1): 1, (6, 2): "Azul.", (last_row, 2): "Ih."}
    path = write_workbook(
        tmp_path_factory.getbasetemp() / "far.xlsx", cells | {(stray_row, stray_column): "x"}
    )
    table = read_table(path, ["text"])
    rows = [row for row in zip(table.lines, table.frame["text"], strict=True) if row[1]]
    assert rows == [(6, "Azul."), (last_row, "Ih.")]
    assert table.unreadable.select("line", "problem").row(0) == (1, "above the header")


def test_the_last_cell_of_a_sheet_is_read(tmp_path):
    cells = {(1, 1): "text", (2, 1): "Azul.", (2**20, 1): "Ih.", (2**20, 2**14): "x"}
    table = read_table(write_workbook(tmp_path / "a.xlsx", cells), ["text"])
    assert (table.frame["text"].to_list(), table.lines.to_list()) == (["Azul.", "Ih."], [2, 2**20])


def test_a_sheet_that_cannot_be_compacted_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {(index, index): "x" for index in range(1, 5001)})
    with pytest.raises(TiwiziError, match="5,000 values that extends to row 5,000 and column GJH"):
        read_table(path)


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda field: field, lambda field: {"meta": field}, lambda field: {"meta": [field]}]
)
def test_distinct_keys_do_not_widen_the_frame(tmp_path, wrap, is_list):
    rows = [{"text": f"t{index}", "id": index} | wrap({f"k{index}": 1}) for index in range(3000)]
    rows[7]["license"] = "other"
    content = json.dumps(rows) if is_list else "\n".join(map(json.dumps, rows))
    frame = read_table(write_source_files(tmp_path, {"a.json": content}), ["text"]).frame
    assert frame.select("text", "id", "license").to_dicts() == [
        {name: row.get(name) for name in ("text", "id", "license")} for row in rows
    ]
    assert "k5" not in str(frame.schema)


@pytest.mark.parametrize(("opening", "closing"), [('{"a":', "}"), ("[", "]"), ('[{"a":', "}]")])
def test_deep_nesting_is_truncated(tmp_path, opening, closing):
    lines = [f'{{"text": "a", "meta": {opening * depth}1{closing * depth}}}' for depth in (200, 10**6)]
    table = read_table(
        write_source_files(tmp_path, {"a.jsonl": "\n".join(['{"text": "b"}', *lines])}), ["text"]
    )
    assert table.frame["text"].to_list() == ["b", "a"]
    assert str(table.frame.schema).count("(") <= records.MAX_DEPTH + 1
    assert table.unreadable.select("line", "problem").rows() == [(3, "invalid JSON")]


def test_a_later_block_may_have_new_fields_and_types(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(records, "_MIN_ARROW_CHARACTERS", 0)
    rows = [{"text": "a", "n": None}] * 20 + [{"text": "b", "n": 1.5, "meta": {"x": "y"}}] * 20
    frame = read_table(write_source_files(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))})).frame
    assert frame.to_dicts() == [{"meta": None} | row for row in rows]
