"""Hidden and distant cells, in each workbook format."""

import random
import zipfile

import pytest
import xlsxwriter
import xlwt

from tests.support.sources import read_source_rows
from tiwizi.errors import TiwiziError
from tiwizi.tables import TableReadOptions, read_table, read_table_batches


def write_xlsx(path, cells, hidden_rows, hidden_columns):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Empty")
        sheet = workbook.add_worksheet("Ɣ & co")
        for (row, column), value in cells.items():
            sheet.write(row, column, value)
        for row in hidden_rows:
            sheet.set_row(row, options={"hidden": True})
        for column in hidden_columns:
            sheet.set_column(column, column, options={"hidden": True})


def write_xls(path, cells, hidden_rows, hidden_columns):
    workbook = xlwt.Workbook()
    workbook.add_sheet("Empty")
    sheet = workbook.add_sheet("Ɣ & co")
    for (row, column), value in cells.items():
        sheet.write(row, column, value)
    for item in [*map(sheet.row, hidden_rows), *map(sheet.col, hidden_columns)]:
        item.hidden = True
    workbook.save(path)


def write_ods(path, cells, hidden_rows, hidden_columns):
    def format_cell(value):
        cell = f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return cell if value else "<table:table-cell/>"

    rows, columns = (range(max(indexes) + 1) for indexes in zip(*cells, strict=True))
    body = "".join(
        f'<table:table-column table:visibility="{"collapse" if column in hidden_columns else "visible"}"/>'
        for column in columns
    )
    for row in rows:
        visibility = ' table:visibility="filter"' * (row in hidden_rows)
        content = "".join(format_cell(cells.get((row, column))) for column in columns)
        body += f"<table:table-row{visibility}>{content}</table:table-row>"
    write_ods_table(path, body)


def write_ods_table(path, body):
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        package.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        package.writestr(
            "content.xml",
            '<office:document xmlns:office="o" xmlns:table="t" xmlns:text="x">'
            f'<table:table table:name="A">{body}</table:table></office:document>',
        )


def write_workbook(path, cells, hidden_rows=(), hidden_columns=()):
    """Write `cells`, by 0-based row and column, in the format of the suffix of `path`."""
    {".xlsx": write_xlsx, ".xls": write_xls, ".ods": write_ods}[path.suffix](
        path, cells, hidden_rows, hidden_columns
    )
    return path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["a.xlsx", "compacted.xlsx", "a.xls", "a.ods"])
def test_hidden_rows_are_rejected_and_hidden_columns_dropped_except_licenses(tmp_path, name, seed):
    generator = random.Random(seed)
    top, left = generator.randrange(6), generator.randrange(6)
    names = generator.sample(["text", "url", "license"], 3)
    rows = range(top + 1, top + 9)
    cells = {(top, left + index): column for index, column in enumerate(names)}
    cells |= {(row, left + index): f"{column} {row}." for row in rows for index, column in enumerate(names)}
    if name == "compacted.xlsx":
        cells[rows[-1], 16_000] = cells[500_000, left + names.index("text")] = "Ih."
    hidden_rows = sorted(generator.sample(rows, 3))
    hidden_columns = [left + names.index("url"), left + names.index("license")]

    table = read_table(write_workbook(tmp_path / name, cells, hidden_rows, hidden_columns), ["text"])
    visible_rows = [row for row in rows if row not in hidden_rows]
    assert table.frame.select("text", "license").rows()[:5] == [
        (f"text {row}.", f"license {row}.") for row in visible_rows
    ]
    assert table.lines.to_list()[:5] == [row + 1 for row in visible_rows]
    assert "url" not in table.frame.columns
    assert table.unreadable.select("line", "problem").rows() == [
        (row + 1, "hidden row") for row in hidden_rows
    ]


def test_a_hidden_header_still_names_the_columns(tmp_path):
    table = read_table(write_workbook(tmp_path / "a.xlsx", {(0, 0): "text", (1, 0): "Azul."}, [0]), ["text"])
    assert (table.frame.to_dicts(), table.unreadable.height) == ([{"text": "Azul."}], 0)


def test_masking_keeps_column_positions_and_requested_columns(tmp_path):
    cells = {(row, index): name * (row + 1) for row in range(2) for index, name in enumerate("abcd")}
    path = write_workbook(tmp_path / "a.xlsx", cells, hidden_columns=[0, 1, 2])
    [table] = read_table_batches(path, TableReadOptions(frozenset("d")))
    masked = table.mask_hidden_columns(["b", "3", None])
    assert masked.to_dicts() == [{"a (hidden)": None, "b": "bb", "c": "cc", "d": "dd"}]


@pytest.mark.parametrize("last_cell", ["", '<table:table-cell office:value-type="float" office:value="1"/>'])
def test_an_opendocument_sheet_is_rejected_only_if_a_distant_cell_has_a_value(tmp_path, last_cell):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    gap = '<table:table-cell table:number-columns-repeated="25"/>'
    rows = [(1, cell.format("text")), (1, cell.format("Azul.")), (10**6, gap), (1, gap + last_cell)]
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{count}">{xml}</table:table-row>'
        for count, xml in rows
    )
    write_ods_table(path := tmp_path / "a.ods", body)
    if last_cell:
        with pytest.raises(TiwiziError, match="row 1,000,003 and column Z"):
            read_table(path, ["text"])
    else:
        assert read_table(path, ["text"]).frame.rows() == [("Azul.",)]


def test_a_distant_cell_in_an_xls_sheet_is_rejected_unless_it_is_blank(tmp_path):
    cells = {(0, 0): "text", (1, 0): "Azul."}
    path = write_workbook(tmp_path / "a.xls", cells | {(65_535, 255): None})
    assert read_table(path, ["text"]).frame.rows() == [("Azul.",)]
    with pytest.raises(TiwiziError, match="3 values that extends to row 65,536 and column IV"):
        read_table(write_workbook(path, cells | {(65_535, 255): "x"}))


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls", "a.ods"])
@pytest.mark.parametrize("fraction", [0.05, 0.3, 0.6])
def test_a_truncated_workbook_is_an_error(tmp_path, name, fraction):
    path = write_workbook(tmp_path / name, {(row, 0): f"Azul {row}." for row in range(500)})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(TiwiziError, match="as a workbook"):
        read_table(path)


def test_a_source_reads_a_hidden_column_only_on_request_or_for_its_license(tmp_path):
    row = {"kab": "Azul.", "eng": "Hello.", "url": "https://example.org/a", "license": "cc-by-nc-4.0"}
    cells = {(line, index): item[line] for index, item in enumerate(row.items()) for line in range(2)}
    path = write_workbook(tmp_path / "a.xlsx", cells, hidden_columns=[1, 2, 3])
    columns = ["text", "translation", "url", "license"]
    assert read_source_rows(path).select(columns).rows() == [("Azul.", None, None, "cc-by-nc-4.0")]
    assert read_source_rows(path, translation_column="eng", url_column="3").select(columns).rows() == [
        tuple(row.values())
    ]
