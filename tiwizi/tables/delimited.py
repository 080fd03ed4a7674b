"""CSV and TSV, with recovery from stray quotes.

Standard readers let one stray quote merge all the rows after it. Here a quote is significant only if it
encloses a whole cell, and a newline inside it only if the resulting row has the expected width.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tiwizi.tables.table import (
    SAMPLE_ROWS,
    Header,
    Table,
    TableReadOptions,
    apply_header,
    build_line_numbers,
    compute_fit_ratio,
    find_named_header,
    guess_header,
    split_lines,
)
from tiwizi.textfiles import MAX_LINE_LENGTH, read_text_blocks

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"
"""A placeholder for the separator of a file with one column."""
_SAMPLE_CHARACTERS = 100_000
_MAX_FAST_PATH_COLUMNS = 100
_UNCLOSED_CELL = r' *"[^"]*(?:""[^"]*)*'
_QUOTED_CELL = _UNCLOSED_CELL + '" *'


@dataclass(frozen=True)
class _Dialect:
    separator: str
    header: Header

    @property
    def is_plain_text(self) -> bool:
        """Whether the file has one sentence per line, and no header."""
        return self.separator == _NO_SEPARATOR and self.header.row_index < 0


def read_delimited(path: Path, options: TableReadOptions) -> Iterator[Table]:
    """Yield a table for each block of the file at `path`, whose dialect is detected from the first."""
    dialect = None
    remainder, remainder_line = "", 0
    blocks = read_text_blocks(path, options.encoding)
    next_block = next(blocks, None)
    while next_block:
        (line, block), next_block = next_block, next(blocks, None)
        line, block = (remainder_line, remainder + block) if remainder else (line, block)
        dialect = dialect or _detect_dialect(block, options)
        if dialect.is_plain_text:
            yield _parse_plain_lines(block, line)
            continue
        if not remainder and (table := _parse_with_polars(block, line, dialect)):
            yield table
            continue
        lines = split_lines(block, line)
        # A cell can span lines only if some line has an odd number of quotes.
        if (lines["text"].str.count_matches('"', literal=True) % 2).sum():
            may_continue = bool(next_block) and len(remainder) < MAX_LINE_LENGTH
            records, remainder = _split_records(block, dialect.separator, may_continue)
            remainder_line = line + block.count("\n") - remainder.count("\n")
            rows = _parse_records(records, line, dialect)
        else:
            rows = _split_cells(lines, dialect.separator)
        yield apply_header(rows, dialect.header)


def _escape_separator(separator: str) -> str:
    return f"\\x{ord(separator):02x}"


def _build_cell_pattern(separator: str) -> str:
    """Return a regex for a cell and the `separator` after it."""
    escaped = _escape_separator(separator)
    return f"{_QUOTED_CELL}{escaped}|[^{escaped}]*{escaped}"


def _parse_sample(lines: list[str], separator: str) -> list[list[str]]:
    pattern = re.compile(_build_cell_pattern(separator))
    return [
        [cell[:-1].strip().strip('"') for cell in pattern.findall(line + separator)]
        if '"' in line
        else line.split(separator)
        for line in lines
    ]


def _detect_dialect(block: str, options: TableReadOptions) -> _Dialect:
    sample = block[:_SAMPLE_CHARACTERS].split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    lines = [line for line in sample if line.strip()]
    text = "\n".join(lines)
    # A table has its separator on most lines; a list of sentences has a comma on only some.
    candidates = [char for char in _SEPARATORS if char in sample[0] or 2 * text.count(char) >= len(lines)]
    grids = {separator: _parse_sample(sample, separator) for separator in [*candidates, _NO_SEPARATOR]}
    named = [
        _Dialect(separator, header)
        for separator, rows in grids.items()
        if (header := find_named_header(rows, options))
    ]
    if named:
        # Ties go to the last: a header with one name has no separator, whatever the sentences contain.
        best = max(
            reversed(named), key=lambda dialect: (dialect.header.match_count, len(dialect.header.names))
        )
        padded = [dialect for dialect in named if dialect.header.cell_count > 1]
        return best if len(best.header.names) > 1 or not padded else padded[0]
    for separator in candidates:
        rows = grids[separator]
        if all(line.endswith(separator) for line in lines) and compute_fit_ratio(rows, 1) > 0.5:
            return _Dialect(separator, Header(["1"]))  # A spreadsheet saved with an empty column.
        header = guess_header(rows, options)
        fit_ratio = compute_fit_ratio(rows[header.row_index + 1 :], len(header.names))
        is_prose = separator != "\t" and 2 * text.count(separator + " ") > text.count(separator)
        has_names = header.row_index >= 0 and not (is_prose and " " in "".join(header.names))
        if len(header.names) > 1 and fit_ratio >= (0.8 if is_prose else 0.5) and (has_names or not is_prose):
            return _Dialect(separator, header)
    return _Dialect(_NO_SEPARATOR, Header(["1"]))


def _unquote_cell(cell: pl.Expr) -> pl.Expr:
    """Remove the CSV quoting from `cell`, if all of it is validly quoted."""
    content = cell.str.strip_chars(" ").str.strip_prefix('"').str.strip_suffix('"')
    is_quoted = cell.str.contains(f"^{_QUOTED_CELL}$")
    return pl.when(is_quoted).then(content.str.replace_all('""', '"', literal=True)).otherwise(cell)


def _split_cells(rows: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Add the list column `cells` to `rows`, from their `text`."""
    text = pl.col("text")
    has_quotes = rows["text"].str.contains('"', literal=True)
    unquoted = rows.filter(~has_quotes).with_columns(cells=text.str.split(separator))
    if not has_quotes.any():
        return unquoted
    cells = (text + separator).str.extract_all(_build_cell_pattern(separator))
    cells = cells.list.eval(_unquote_cell(pl.element().str.strip_suffix(separator)))
    return pl.concat([unquoted, rows.filter(has_quotes).with_columns(cells=cells)]).sort("line")


def _split_records(block: str, separator: str, may_continue: bool) -> tuple[pl.Series, str]:
    """Split `block` at newlines outside quotes. If `may_continue`, also return its incomplete last record."""
    escaped = _escape_separator(separator)
    cell = f'(?:{_QUOTED_CELL}| *(?:[^{escaped}" \\n][^{escaped}\\n]*)?)'
    complete, incomplete = f"{cell}(?:{escaped}{cell})*\\n", f"(?:{cell}{escaped})*{_UNCLOSED_CELL}"
    pattern = "|".join([complete, *([incomplete + r"\z"] if may_continue else []), r"[^\n]*\n"])
    records = pl.Series("text", [block]).str.extract_all(pattern).explode()
    if may_continue and records.tail(1).str.contains(f"^{incomplete}$").item():
        return records.head(-1), records[-1]
    return records, ""


def _is_merged_record(dialect: _Dialect) -> pl.Expr:
    """Return whether a multiline record consists of separate rows between two stray quotes."""
    separator, width = dialect.separator, len(dialect.header.names)
    # Prose has no tabs, so a line with a row's number of tabs is a row. Otherwise it must start with an id.
    if separator == "\t":
        row = f"[^\\t\\n]*(?:\\t[^\\t\\n]*){{{width - 1}}}"
    else:
        row = f"\\d+{_escape_separator(separator)}.*"
    is_each_line_a_row = pl.col("text").str.contains(f"^(?:(?:{row})?\\n)+{row}$")
    return is_each_line_a_row | (pl.col("cells").list.len() < width)


def _parse_records(records: pl.Series, first_line: int, dialect: _Dialect) -> pl.DataFrame:
    """Return the `line`, `text` and `cells` of `records`, with merged records split into their lines."""
    line_counts = pl.col("text").str.count_matches("\n", literal=True)
    rows = records.to_frame().select(
        line=(line_counts.cum_sum() - line_counts + first_line).cast(pl.UInt32),
        text=pl.col("text").str.strip_suffix("\n"),
    )
    rows = _split_cells(rows, dialect.separator)
    merged = rows.filter(pl.col("text").str.contains("\n", literal=True)).filter(_is_merged_record(dialect))
    if merged.is_empty():
        return rows
    lines = merged.select("line", pl.col("text").str.split("\n")).explode("text")
    lines = lines.with_columns(pl.col("line") + pl.int_range(pl.len(), dtype=pl.UInt32).over("line"))
    recovered = _split_cells(lines, dialect.separator)
    return pl.concat([rows.join(merged, on="line", how="anti"), recovered]).sort("line")


def _parse_with_polars(block: str, first_line: int, dialect: _Dialect) -> Table | None:
    """The fast path. Return None unless each line of `block` is one full row with no stray quote."""
    names, escaped = dialect.header.names, _escape_separator(dialect.separator)
    if first_line <= dialect.header.row_index + 1 or not 1 < len(names) <= _MAX_FAST_PATH_COLUMNS:
        return None
    cell = f'(?:"(?:[^"\\n]|"")*"|[^"{escaped}\\n]*)'
    if not pl.Series([block]).str.contains(rf"\A(?:{escaped.join([cell] * len(names))}\n)*\z").item():
        return None
    # Without the leading newline, Polars would treat a text that starts with "x^" as compressed data.
    frame = pl.read_csv(
        b"\n" + block.encode(),
        skip_lines=1,
        has_header=False,
        new_columns=names,
        separator=dialect.separator,
        infer_schema=False,
        empty_string_is_null=False,
    )
    is_filled = frame.select(pl.any_horizontal(pl.all().str.contains(r"\S"))).to_series()
    return Table(frame.filter(is_filled), build_line_numbers(first_line, frame.height).filter(is_filled))


def _parse_plain_lines(block: str, first_line: int) -> Table:
    rows = split_lines(block, first_line).filter(pl.col("text").str.contains(r"\S"))
    cell = _unquote_cell(pl.col("text")) if '"' in block else pl.col("text")
    return Table(rows.select(cell.alias("1")), rows["line"])
