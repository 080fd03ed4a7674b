"""What all table readers share: their options, their result, and header detection in a grid of cells."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

UNREADABLE_SCHEMA = pl.Schema({"line": pl.UInt32, "text": pl.String, "problem": pl.String})
SAMPLE_ROWS = 100
MAX_TITLE_ROWS = 20
_COLUMN_NAME = re.compile(r"(?:[^\W\d]|#)(?:[\w.()/°'’\u200c-]{0,30} ){0,2}[\w.()/°'’\u200c-]{0,30}(?<!\.)")

type Row = Sequence[str]


@dataclass(frozen=True)
class TableReadOptions:
    names: frozenset[str] = frozenset()
    """The expected column names, in lower case. A row that contains one is the header."""
    skip_other_columns: bool = False
    """Whether other columns may be skipped where that saves work, as for audio and images in Parquet."""
    guess_header: bool = True
    """Whether, if no expected name is found, a first row that looks like column names is the header."""
    encoding: str | None = None


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame
    """Names are stripped and in lower case. A table without a header has the columns "1", "2"..."""
    lines: pl.Series
    """The line at which each row starts; its 1-based index if the format has no lines."""
    unreadable: pl.DataFrame = field(default_factory=UNREADABLE_SCHEMA.to_frame)
    """The rows that are not in `frame`, each with its `problem`."""
    hidden_columns: frozenset[str] = frozenset()
    """The columns of `frame` that are hidden in a workbook. They may restrict rows, but are not content."""

    def mask_hidden_columns(self, requested: Collection[str | None]) -> pl.DataFrame:
        """Return `frame` with null placeholders for hidden columns, except `requested` names or positions."""
        if not self.hidden_columns:
            return self.frame
        return self.frame.select(
            pl.repeat(None, pl.len(), dtype=pl.Boolean).alias(f"{name} (hidden)")
            if name in self.hidden_columns and name not in requested and str(position) not in requested
            else pl.nth(position - 1)
            for position, name in enumerate(self.frame.columns, 1)
        )


@dataclass(frozen=True)
class Header:
    names: list[str]
    row_index: int = -1
    """-1 for a table without a header."""
    match_count: int = 0
    """The number of expected names in it."""
    cell_count: int = 0
    """The length of its row, including the empty cells that a spreadsheet appends."""


def build_line_numbers(first_line: int, count: int) -> pl.Series:
    return pl.int_range(first_line, first_line + count, dtype=pl.UInt32, eager=True).alias("line")


def split_lines(block: str, first_line: int) -> pl.DataFrame:
    """Return the `line` number and `text` of each line of `block`, which must end in a newline."""
    # `pl.read_lines` would treat a text that starts with "x^" as compressed data.
    lines = pl.Series("text", [block]).str.split("\n").explode()
    return lines.head(-1).to_frame().with_row_index("line", first_line)


def normalize_column_names(cells: Iterable[str]) -> list[str]:
    """Convert `cells` to distinct lower-case names. An empty or repeated one gets its position appended."""
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        name = cell.strip().lower()
        distinct = name if name and name not in names else f"{name}{position}"
        while distinct in names:
            distinct += "_"
        names[distinct] = None
    return list(names)


def _get_filled_width(row: Row) -> int:
    """Return the length of `row` without its trailing empty cells."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def compute_fit_ratio(rows: Sequence[Row], width: int) -> float:
    """Return the fraction of non-empty `rows` that have `width` cells, ignoring trailing empty ones."""
    filled = [row for row in rows if _get_filled_width(row)]
    return sum(_get_filled_width(row) <= width <= len(row) for row in filled) / len(filled) if filled else 1.0


def _is_repeated_value(row: Row, rows: Sequence[Row], options: TableReadOptions) -> bool:
    """Return whether an expected name in `row` recurs in its column, as `kab` does in a language column."""
    cells = [(index, cell) for index, cell in enumerate(row) if cell.strip().lower() in options.names]
    repeat_counts = (sum(cell in other[index : index + 1] for other in rows) - 1 for index, cell in cells)
    return any(3 * count > len(rows) for count in repeat_counts)


def find_named_header(rows: Sequence[Row], options: TableReadOptions) -> Header | None:
    """Return the one of `rows` that has the most of `options.names` and the width of the rows below it."""
    best = None
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        match_count = len(options.names.intersection(cell.strip().lower() for cell in row))
        if match_count > (best.match_count if best else 0):
            names = normalize_column_names(row[: _get_filled_width(row)])
            # A single word below the first row is a header only if an empty row precedes it.
            is_separated = len(names) > 1 or index == 0 or not _get_filled_width(rows[index - 1])
            fits = compute_fit_ratio(rows[index + 1 :], len(names)) >= 0.5
            if (
                is_separated
                and not _is_repeated_value(row, rows, options)
                and (fits or (index == 0 and all(map(_COLUMN_NAME.fullmatch, names))))
            ):
                best = Header(names, index, match_count, len(row))
    return best


def guess_header(rows: Sequence[Row], options: TableReadOptions) -> Header:
    """Return the first full one of `rows` if it looks like column names, or else numbered columns."""
    length_counts = Counter(len(row) for row in rows if _get_filled_width(row))
    modal_length = length_counts.most_common(1)[0][0] if length_counts else 1
    width = max((_get_filled_width(row) for row in rows if len(row) == modal_length), default=1)
    if width > 1 and options.guess_header:
        first, *others = (
            index
            for index, row in enumerate(rows)
            if len(row) == modal_length and _get_filled_width(row) == width
        )
        # Every row of a glossary looks like a header, and its first entry must not be lost.
        is_glossary = len(others) > 2 and 2 * sum(
            _looks_like_header(rows[index][:width]) for index in others
        ) > len(others)
        if first < MAX_TITLE_ROWS and _looks_like_header(rows[first][:width]) and not is_glossary:
            return Header(normalize_column_names(rows[first][:width]), first)
    return Header(normalize_column_names([""] * width))


def _looks_like_header(row: Row) -> bool:
    # A data frame's index column has no name, so the first cell may be empty.
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in row[0 if row[0].strip() else 1 :])


def apply_header(rows: pl.DataFrame, header: Header) -> Table:
    """Convert `rows`, with `line`, `cells` and `text`, to the columns of `header`, dropping blank rows."""
    width, header_line = len(header.names), header.row_index + 1
    cells = pl.col("cells")
    rows = rows.filter(pl.col("line") != header_line)
    # Most rows pass this check, and joining the cells of all rows would take longer than parsing them.
    is_regular = (
        (cells.list.len() == width) & (pl.col("line") > header_line) & cells.list.first().str.contains(r"\S")
    )
    overflows = cells.list.slice(width).list.join("").str.contains(r"\S")
    # A remark beside the table is ignored. A cell that starts with a space is a sentence split at a comma.
    is_split_sentence = cells.list.join("\0").str.contains("\0 ", literal=True)
    overflows &= is_split_sentence | (cells.list.len() != header.cell_count)
    problem = (
        pl.when(~cells.list.join("").str.contains(r"\S"))
        .then(pl.lit("blank"))
        .when(pl.col("line") < header_line)
        .then(pl.lit("above the header"))
        .when((cells.list.len() < width) | overflows)
        .then(pl.lit("ragged row"))
    )
    invalid = rows.filter(~is_regular).select("line", "text", problem=problem).drop_nulls("problem")
    valid = rows.filter(~pl.col("line").is_in(invalid["line"].implode())) if invalid.height else rows
    frame = valid.select(cells.list.get(index).alias(name) for index, name in enumerate(header.names))
    return Table(frame, valid["line"], invalid.filter(pl.col("problem") != "blank"))
