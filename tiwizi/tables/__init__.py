"""Readers for CSV, TSV, Excel, JSON and Parquet tables. No row is silently merged or dropped."""

from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from tiwizi.errors import TiwiziError
from tiwizi.licenses import LICENSE_COLUMNS
from tiwizi.tables.delimited import read_delimited
from tiwizi.tables.records import read_json
from tiwizi.tables.table import Table, TableReadOptions, build_line_numbers, normalize_column_names
from tiwizi.tables.workbooks import read_workbook
from tiwizi.textfiles import BLOCK_CHARACTERS, strip_compression_suffix

__all__ = ["TABLE_SUFFIXES", "Table", "TableReadOptions", "read_table", "read_table_batches"]

_MAX_PARQUET_BATCH_ROWS = 250_000


def _read_parquet(path: Path, options: TableReadOptions) -> Iterator[Table]:
    # Polars decodes a whole row group at once, and some publishers write a single one.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            raw_names = file.schema_arrow.names
            names = dict(zip(raw_names, normalize_column_names(raw_names), strict=True))
            selected = (
                [raw for raw, name in names.items() if name in options.names]
                if options.skip_other_columns
                else []
            )
            size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            batch_size = min(
                _MAX_PARQUET_BATCH_ROWS, 1 + file.metadata.num_rows * BLOCK_CHARACTERS // max(size, 1)
            )
            first_line = 1
            for batch in file.iter_batches(batch_size, columns=selected or None):
                frame = pl.DataFrame(batch)
                yield Table(frame.rename(names, strict=False), build_line_numbers(first_line, frame.height))
                first_line += frame.height
    except (pa.ArrowException, OSError) as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else str(error)
        raise TiwiziError(f"cannot read {path} as Parquet: {cause}") from None


_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    ".parquet": _read_parquet,
}
TABLE_SUFFIXES = frozenset(_READERS)


def read_table_batches(path: Path, options: TableReadOptions) -> Iterator[Table]:
    """Stream the table at `path` in batches of a few megabytes. An unknown suffix is read as CSV or TSV."""
    return _READERS.get(strip_compression_suffix(path).suffix.lower(), read_delimited)(path, options)


def read_table(path: str | Path, expected: Collection[str] = ()) -> Table:
    """Read the whole table at `path`. The `expected` column names distinguish the header from title rows.

    A workbook's hidden columns are dropped, except those that state a license.
    """
    options = TableReadOptions(frozenset(name.lower() for name in expected))
    tables = list(read_table_batches(Path(path), options)) or [
        Table(pl.DataFrame(), build_line_numbers(1, 0))
    ]
    frames = [table.frame.drop(table.hidden_columns.difference(LICENSE_COLUMNS)) for table in tables]
    return Table(
        pl.concat(frames, how="diagonal_relaxed"),
        pl.concat([table.lines for table in tables]),
        pl.concat([table.unreadable for table in tables]),
    )
