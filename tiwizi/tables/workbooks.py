"""Excel and OpenDocument workbooks.

`fastexcel` reads the values. It does not report hidden rows and columns, and it allocates the whole rectangle
around a sheet's cells, aborting the process if that fails. So each workbook's layout is inspected first.
"""

import io
import re
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from string import ascii_uppercase
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import BadZipFile, ZipFile

import polars as pl

from tiwizi.errors import TiwiziError
from tiwizi.tables.table import (
    SAMPLE_ROWS,
    Header,
    Table,
    TableReadOptions,
    apply_header,
    build_line_numbers,
    find_named_header,
    guess_header,
)
from tiwizi.textfiles import reject_oversized

MAX_SPARSE_AREA = 4_000_000
"""In cells. A larger area must have a value in at least one of every `_MAX_SPARSITY` cells."""
_MAX_SPARSITY = 20
_MAX_COMPACTED_STEP = 2
"""Compaction leaves one empty row or column in each gap, which still separates a title from its table."""
_MAX_POSITIONAL_COLUMNS = 100
"""Empty columns among these are kept, because a column may be selected by its position."""

_WORKSHEET = re.compile(r"xl/worksheets/[^/]+\.xml", re.IGNORECASE)
_CELL_WITH_CONTENT = r"""<(?:\w+:)?c\s[^>]*[^/>]>\s*<[^/]"""
_REFERENCE = r"""\sr=["']([A-Z]{1,3})(\d{1,9})["']"""
_TAG_REFERENCE = re.compile(r"""(<(?:\w+:)?(?:c|row)(?:\s[^>]*?)?\sr=["'])([A-Z]*)(\d+)""")
_ROW_OR_COLUMN_TAG = re.compile(r"<(?:\w+:)?(row|col)\b([^>]*)>")
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']([^"']*)""")


@dataclass
class _SheetLayout:
    """The extent of a sheet's values, and its hidden ranges. Row and column numbers start at 1."""

    last_row: int = 0
    last_column: int = 0
    value_count: int = 0
    hidden_rows: list[range] = field(default_factory=list)
    hidden_columns: list[range] = field(default_factory=list)


@dataclass(frozen=True)
class _Workbook:
    content: bytes
    layouts: dict[str, _SheetLayout]
    """By sheet name, in the numbering of the original file."""
    original_rows: dict[int, int] = field(default_factory=dict)
    """The original number of each row of `content`, if it was compacted."""
    original_columns: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Sheet:
    rows: pl.DataFrame
    """`line`, `cells` and `text`."""
    hidden_rows: list[range]
    is_hidden_column: list[bool]
    """For each entry of `cells`."""


def read_workbook(path: Path, options: TableReadOptions) -> Iterator[Table]:
    """Yield a table for each visible sheet at `path`. If some have `options.names`, reject the others."""
    sheets, original_rows = _read_sheets(path)
    samples = [sheet.rows["cells"].head(SAMPLE_ROWS).to_list() for sheet in sheets]
    headers = [find_named_header(sample, options) for sample in samples]
    for sheet, sample, header in zip(sheets, samples, headers, strict=True):
        if header or not any(headers):
            yield _build_table(sheet, header or guess_header(sample, options), original_rows)
        else:
            filled = sheet.rows.filter(pl.col("text").str.contains(r"\S"))
            line = pl.col("line").replace(original_rows)
            unreadable = filled.select(line, "text", problem=pl.lit("on another sheet"))
            yield Table(pl.DataFrame(), build_line_numbers(1, 0), unreadable)


def _build_table(sheet: _Sheet, header: Header, original_rows: dict[int, int]) -> Table:
    """Apply `header` to `sheet`. Hidden rows are rejected, so that they are not published by accident."""
    is_hidden = _is_in_ranges(sheet.rows["line"].replace(original_rows), sheet.hidden_rows)
    table = apply_header(sheet.rows.filter(~is_hidden), header)
    is_data = (pl.col("line") != header.row_index + 1) & pl.col("text").str.contains(r"\S")
    hidden = sheet.rows.filter(is_hidden, is_data).select("line", "text", problem=pl.lit("hidden row"))
    unreadable = pl.concat([table.unreadable, hidden]).sort("line")
    return Table(
        table.frame,
        table.lines.replace(original_rows),
        unreadable.with_columns(pl.col("line").replace(original_rows)),
        frozenset(name for name, hidden in zip(header.names, sheet.is_hidden_column, strict=False) if hidden),
    )


def _is_in_ranges(numbers: pl.Series, ranges: Collection[range]) -> pl.Series:
    starts = pl.Series(sorted(span.start for span in ranges), dtype=pl.Int64)
    stops = pl.Series(sorted(span.stop for span in ranges), dtype=pl.Int64)
    numbers = numbers.cast(pl.Int64)
    return starts.search_sorted(numbers, "right") > stops.search_sorted(numbers, "right")


def _read_sheets(path: Path) -> tuple[list[_Sheet], dict[int, int]]:
    """Return the visible sheets at `path`, and the original numbers of the rows that compaction moved."""
    import fastexcel

    sheets = []
    try:
        workbook = _inspect_workbook(path)
        reader = fastexcel.read_excel(workbook.content)
        for name in reader.sheet_names:
            sheet = reader.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            if sheet.height and sheet.visible == "visible":
                numbers = pl.Series([column.absolute_index + 1 for column in sheet.selected_columns])
                layout = workbook.layouts.get(name, _SheetLayout())
                sheets.append(
                    _build_sheet(sheet.to_polars(), numbers.replace(workbook.original_columns), layout)
                )
    except (
        fastexcel.FastExcelError,
        BadZipFile,
        zlib.error,
        ParseError,
        RuntimeError,
        ValueError,
        KeyError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise TiwiziError(f"cannot read {path} as a workbook (damaged, or encrypted?): {cause}") from None
    return sheets, workbook.original_rows


def _build_sheet(grid: pl.DataFrame, column_numbers: pl.Series, layout: _SheetLayout) -> _Sheet:
    """Convert `grid` to rows of cells, omitting the empty rows and columns that lead to a distant cell."""
    indexes = [
        index
        for index, column in enumerate(grid)
        if index < _MAX_POSITIONAL_COLUMNS or column.null_count() < grid.height
    ]
    grid = grid[:, indexes]
    is_sample = pl.int_range(pl.len()) < SAMPLE_ROWS
    is_kept = grid.select(pl.any_horizontal(pl.all().is_not_null()) | is_sample).to_series()
    rows = grid.filter(is_kept).select(
        line=is_kept.arg_true() + 1, cells=pl.concat_list(pl.all().fill_null(""))
    )
    return _Sheet(
        rows.with_columns(text=pl.col("cells").list.join("\t")),
        layout.hidden_rows,
        _is_in_ranges(column_numbers.gather(indexes), layout.hidden_columns).to_list(),
    )


def _inspect_workbook(path: Path) -> _Workbook:
    """Load the workbook at `path`, compacted if necessary. Raise if it is too sparse to be parsed."""
    reject_oversized(path, path.stat().st_size)
    content = path.read_bytes()
    if content.startswith(b"PK"):
        with ZipFile(io.BytesIO(content)) as package:
            if "content.xml" not in package.namelist():
                return _inspect_xlsx(package, content, path)
            layouts = _inspect_ods(package)
    else:
        layouts = _inspect_xls(content)
    # In these formats, the parser allocates all sheets at once.
    area = sum(layout.last_row * layout.last_column for layout in layouts.values())
    if _is_too_sparse(area, sum(layout.value_count for layout in layouts.values())):
        raise _build_sparsity_error(
            path, max(layouts.values(), key=lambda layout: layout.last_row * layout.last_column)
        )
    return _Workbook(content, layouts)


def _is_too_sparse(area: int, value_count: int) -> bool:
    return area > max(MAX_SPARSE_AREA, _MAX_SPARSITY * value_count)


def _build_sparsity_error(path: Path, layout: _SheetLayout) -> TiwiziError:
    return TiwiziError(
        f"{path} has a sheet with {layout.value_count:,} values that extends to row {layout.last_row:,} and "
        f"column {_format_column(layout.last_column)}: delete the cells far from its table, or save it as CSV"
    )


def _parse_column(letters: str) -> int:
    return _parse_column(letters[:-1]) * 26 + ascii_uppercase.index(letters[-1]) + 1 if letters else 0


def _format_column(number: int) -> str:
    return _format_column((number - 1) // 26) + ascii_uppercase[(number - 1) % 26] if number else ""


def _inspect_xls(content: bytes) -> dict[str, _SheetLayout]:
    import xlrd
    from xlrd.biffh import XLRDError
    from xlrd.compdoc import CompDocError

    layouts = {}
    try:
        with xlrd.open_workbook(
            file_contents=content,
            logfile=io.StringIO(),
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
            ignore_workbook_corruption=True,
        ) as book:
            for name in book.sheet_names():
                sheet, layout = book.sheet_by_name(name), _SheetLayout()
                for row in range(sheet.nrows):
                    cell_types = bytes(sheet.row_types(row)).replace(bytes([xlrd.XL_CELL_BLANK]), b"\0")
                    if width := len(cell_types.rstrip(b"\0")):
                        layout.last_row, layout.last_column = row + 1, max(width, layout.last_column)
                        layout.value_count += len(cell_types) - cell_types.count(0)
                layout.hidden_rows, layout.hidden_columns = (
                    [range(index + 1, index + 2) for index, info in infos.items() if info.hidden]
                    for infos in (sheet.rowinfo_map, sheet.colinfo_map)
                )
                layouts[name] = layout
                book.unload_sheet(name)
    except (XLRDError, CompDocError, struct.error, AssertionError, LookupError) as error:
        raise ValueError(str(error)) from None
    return layouts


def _get_ods_attribute(element: Element, name: str, default: str = "") -> str:
    return next((value for key, value in element.items() if key.endswith(f"}}{name}")), default)


def _inspect_ods(package: ZipFile) -> dict[str, _SheetLayout]:
    """OpenDocument stores a gap as one repeated row or cell."""
    layouts, layout = {}, _SheetLayout()
    counts = {"row": 0, "column": 0}
    with package.open("content.xml") as xml:
        for _, element in iterparse(xml):
            tag = element.tag.rpartition("}")[2]
            if tag in ("table-row", "table-column"):
                axis = tag.removeprefix("table-")
                first = counts[axis] + 1
                counts[axis] += int(_get_ods_attribute(element, f"number-{axis}s-repeated", "1"))
                if _get_ods_attribute(element, "visibility", "visible") != "visible":
                    ranges = layout.hidden_rows if axis == "row" else layout.hidden_columns
                    ranges.append(range(first, counts[axis] + 1))
                column = 0
                for cell in element:
                    column += int(_get_ods_attribute(cell, "number-columns-repeated", "1"))
                    if _get_ods_attribute(cell, "value-type"):
                        layout.last_row, layout.last_column = counts["row"], max(column, layout.last_column)
                        layout.value_count += 1
                element.clear()
            elif tag == "table":
                layouts[_get_ods_attribute(element, "name")] = layout
                layout, counts = _SheetLayout(), {"row": 0, "column": 0}
    return layouts


def _inspect_xlsx(package: ZipFile, content: bytes, path: Path) -> _Workbook:
    """Inspect `package`, whose bytes are `content`. If a sheet is too sparse, compact all sheets."""
    entries = [entry for entry in package.infolist() if _WORKSHEET.fullmatch(entry.filename)]
    reject_oversized(path, max((entry.file_size for entry in entries), default=0))
    sheet_names = _read_sheet_names(package)
    layouts, cell_frames = {}, []
    for entry in entries:
        xml = package.read(entry).decode(errors="replace")
        cells = _find_cells(xml)
        cell_frames.append(cells)
        last_row, last_column = cells.max().fill_null(0).row(0)
        name = sheet_names.get(PurePosixPath(entry.filename).name.lower(), entry.filename)
        layouts[name] = _SheetLayout(last_row, last_column, cells.height, *_find_hidden_ranges(xml))
    if not any(
        _is_too_sparse(sheet.last_row * sheet.last_column, sheet.value_count) for sheet in layouts.values()
    ):
        return _Workbook(content, layouts)
    rows, columns = (_close_gaps(pl.concat(cell_frames)[axis].unique()) for axis in ("row", "column"))
    for layout in layouts.values():
        if _is_too_sparse(rows[layout.last_row] * columns[layout.last_column], layout.value_count):
            raise _build_sparsity_error(path, layout)
    inverses = ({new: old for old, new in mapping.items()} for mapping in (rows, columns))
    return _Workbook(_move_cells(package, rows, columns), layouts, *inverses)


def _read_sheet_names(package: ZipFile) -> dict[str, str]:
    """Return the name of each sheet, by the lower-case base name of its XML file."""
    members = {name.lower(): name for name in package.namelist()}
    relationships = fromstring(package.read(members["xl/_rels/workbook.xml.rels"]))
    targets = {link.get("Id"): PurePosixPath(link.get("Target", "")).name.lower() for link in relationships}
    return {
        targets[value]: sheet.get("name", "")
        for sheet in fromstring(package.read(members["xl/workbook.xml"])).iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id") and value in targets
    }


def _find_cells(xml: str) -> pl.DataFrame:
    """Return the `row` and `column` number of each cell with content. Formatted empty cells cost nothing."""
    tags = pl.Series([xml]).str.extract_all(_CELL_WITH_CONTENT).explode()
    letters, digits = tags.str.extract_groups(_REFERENCE).struct.unnest().drop_nulls()
    numbers = {name: _parse_column(name) for name in letters.unique()}
    columns = letters.replace_strict(numbers, return_dtype=pl.Int64).cast(pl.Int64)
    return pl.DataFrame({"row": digits.cast(pl.Int64), "column": columns})


def _find_hidden_ranges(xml: str) -> tuple[list[range], list[range]]:
    """Return the hidden rows and the hidden columns of the worksheet `xml`."""
    rows, columns, row = [], [], 0
    for match in _ROW_OR_COLUMN_TAG.finditer(xml) if "hidden" in xml else ():
        attributes = dict(_ATTRIBUTE.findall(match[2]))
        is_hidden = attributes.get("hidden") in ("1", "true")
        if match[1] == "row":
            row = int(attributes.get("r", row + 1))
            if is_hidden:
                rows.append(range(row, row + 1))
        elif is_hidden:
            columns.append(range(int(attributes["min"]), int(attributes["max"]) + 1))
    return rows, columns


def _close_gaps(numbers: Iterable[int]) -> dict[int, int]:
    """Return a new number for each of the row or column `numbers`."""
    mapping, previous = {0: 0}, 0
    for number in sorted(numbers):
        mapping[number] = mapping[previous] + min(number - previous, _MAX_COMPACTED_STEP)
        previous = number
    return mapping


def _move_cells(package: ZipFile, rows: dict[int, int], columns: dict[int, int]) -> bytes:
    """Return a copy of `package` whose cells are renumbered by the mappings `rows` and `columns`."""

    def move_reference(match: re.Match[str]) -> str:
        row, column = int(match[3]), _parse_column(match[2])
        return f"{match[1]}{_format_column(columns.get(column, column))}{rows.get(row, row)}"

    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as compacted:
        for name in package.namelist():
            if _WORKSHEET.fullmatch(name):
                xml = package.read(name).decode(errors="replace")
                compacted.writestr(name, _TAG_REFERENCE.sub(move_reference, xml))
            elif name.endswith((".xml", ".rels")):
                compacted.writestr(name, package.read(name))
    return buffer.getvalue()
