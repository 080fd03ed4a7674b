"""JSON tables: one record per line, or one list of records, regardless of the file's suffix.

The schema is bounded. A frame has a cell for every field of every record, so distinct keys cost quadratic
memory, and schema inference takes superlinear time in the nesting depth.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from tiwizi.errors import TiwiziError
from tiwizi.licenses import LICENSE_COLUMNS
from tiwizi.tables.table import (
    UNREADABLE_SCHEMA,
    Table,
    TableReadOptions,
    build_line_numbers,
    normalize_column_names,
    split_lines,
)
from tiwizi.textfiles import open_text, read_text, read_text_blocks

if TYPE_CHECKING:
    import pyarrow as pa

_RECORDS_PER_BATCH = 50_000
_MIN_ARROW_CHARACTERS = 1_000_000
"""A smaller block is parsed in less time than importing Arrow takes."""

MAX_DEPTH = 16
MAX_FIELDS = 500
MAX_SPARSE_CELLS = 2_000_000
"""A larger frame must have a value in at least one of every `_MAX_SPARSITY` cells."""
_MAX_SPARSITY = 20
_MIN_FIELD_FRACTION = 0.01
"""Of the records. Rarer fields are dropped from a frame that is too sparse."""
_SCALAR_VALUE = r':\s*(?:"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*)'

_METADATA_KEY = re.compile(r"@.*|meta(?:data)?|(?:author|contributor|translator|participant|tag|keyword)s?")

type FieldPath = tuple[str, ...]
type UnreadableRow = tuple[int, str, str]


def _iterate_fields(value: Any, path: FieldPath = (), depth: int = 0) -> Iterator[FieldPath | None]:
    """Yield the path of each field in `value`, and None for a container at `MAX_DEPTH`."""
    if isinstance(value, dict | list) and depth == MAX_DEPTH:
        yield None
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (*path, key)
            yield from _iterate_fields(item, (*path, key), depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_fields(item, path, depth + 1)


def _is_too_wide(field_count: int, record_count: int, value_count: int = 0) -> bool:
    max_cells = max(MAX_SPARSE_CELLS, _MAX_SPARSITY * value_count)
    return field_count > MAX_FIELDS or field_count * record_count > max_cells


def _is_within_limits(lines: pl.Series) -> bool:
    """Return whether `lines`, a JSON value each, can be parsed without `_prune_records`."""
    fields: set[FieldPath | None] = set()
    # Without their scalar values, most lines of a file are equal.
    for shape in lines.str.replace_all(_SCALAR_VALUE, ":0").unique():
        try:
            fields.update(_iterate_fields(json.loads(shape)))
        except (ValueError, RecursionError):
            return False
        if None in fields or _is_too_wide(len(fields), len(lines)):
            return False
    return True


def _prune_records(records: Sequence[dict[str, Any]], required: Collection[str]) -> Sequence[dict[str, Any]]:
    """Drop values below `MAX_DEPTH` and, if the schema is too wide, rare fields not named in `required`."""
    counts = Counter(path for record in records for path in set(_iterate_fields(record)))
    paths = [path for path in counts if path is not None]
    if _is_too_wide(len(paths), len(records), counts.total()):
        named = [
            path
            for path in paths
            if path[-1].strip().lower() in required
            or (path[0].strip().lower() in required and counts[path] > 1)
        ]
        frequent = [path for path in paths if counts[path] >= _MIN_FIELD_FRACTION * len(records)]
        paths = [
            path
            for group in (named, frequent)
            for path in sorted(group, key=lambda path: (len(path), -counts[path], path))[:MAX_FIELDS]
        ]
    elif None not in counts:
        return records
    retained = {path[:length] for path in paths for length in range(1, len(path) + 1)}

    def prune_value(value: Any, path: FieldPath, depth: int) -> Any:
        if not isinstance(value, dict | list):
            return value
        if depth == MAX_DEPTH:
            return None
        if isinstance(value, list):
            return [prune_value(item, path, depth + 1) for item in value]
        fields = ((key, item) for key, item in value.items() if (*path, key) in retained)
        return {key: prune_value(item, (*path, key), depth + 1) for key, item in fields} or None

    return [prune_value(record, (), 0) or {} for record in records]


def load_json(path: Path, encoding: str | None = None) -> Any:
    """Parse the whole JSON file at `path`, decoded as `read_text` does with `encoding`."""
    try:
        return _parse_json(read_text(path, encoding))
    except json.JSONDecodeError as error:
        raise TiwiziError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise TiwiziError(f"{path} is nested too deeply to be a table") from None


def _parse_json(text: str) -> Any:
    # Python writes NaN for a missing value, which is not valid JSON.
    return json.loads(text, parse_constant=lambda _: None)


def read_json(path: Path, options: TableReadOptions) -> Iterator[Table]:
    if _is_json_lines(path, options):
        yield from _read_json_lines(path, options)
        return
    records = _list_records(load_json(path, options.encoding), options)
    for start in range(0, len(records), _RECORDS_PER_BATCH):
        yield _build_table(enumerate(records[start : start + _RECORDS_PER_BATCH], start + 1), [], options)


def read_json_values(
    path: Path, options: TableReadOptions
) -> tuple[list[tuple[int, Any]], list[UnreadableRow]]:
    """Return the numbered records of `path` as Python values, and its invalid lines.

    A frame has one type per field, so it cannot represent a field that is a string in some records only.
    """
    if not _is_json_lines(path, options):
        return list(enumerate(_list_records(load_json(path, options.encoding), options), 1)), []
    return _parse_values(
        (line, text)
        for first_line, block in read_text_blocks(path, options.encoding)
        for line, text in enumerate(block.split("\n"), first_line)
        if text.strip()
    )


def _is_json_lines(path: Path, options: TableReadOptions) -> bool:
    with open_text(path, options.encoding) as text:
        lines = [line.strip() for line in text.read(1 << 20).lstrip().split("\n", 20) if line.strip()]
    if len(lines) < 2:
        # One line may be a list, or an object around a list. One that is broken is reported as a whole.
        return not lines
    if lines[0].startswith("[") and lines[0].endswith("]") and lines[1].startswith("["):
        return True  # Each line is a list, such as the turns of a conversation.
    # A value under a comment or a code fence gets one error, not one for each of its lines.
    return not lines[0].startswith("[") and lines[0][-1] not in "{[" and lines[1] not in ("[", "{")


def _list_records(content: Any, options: TableReadOptions) -> list[Any]:
    """Return the records of a file that is one value: the list, the lists in an object, or the object."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    if _is_record(content, options):
        return _transpose_columns(content) or [content]
    sections = list(_find_sections(content, {}, options))
    if any(isinstance(items[0], dict) for items, _ in sections):
        # Beside records, a list of single words has labels.
        sections = [
            (items, terms)
            for items, terms in sections
            if isinstance(items[0], dict) or " " in "".join(map(str, items))
        ]
    # Sections may have different names for their text.
    text_keys = [_find_text_key(items[0], options) for items, _ in sections]
    shared_key = min(
        filter(None, text_keys), key=lambda key: key.lower() not in options.names, default="text"
    )
    records = []
    for (items, terms), key in zip(sections, text_keys, strict=True):
        for item in items:
            record = {shared_key: item} if isinstance(item, str) else item
            if isinstance(record, dict) and record:
                if key in record and shared_key not in record:
                    record[shared_key] = record.pop(key)
                record |= terms
            records.append(record)
    return records or [content]


def _is_record(value: Any, options: TableReadOptions) -> bool:
    return isinstance(value, dict) and not options.names.isdisjoint(normalize_column_names(value))


def _transpose_columns(content: dict[str, Any]) -> list[Any]:
    """Return the records of an object of columns, such as `{"kab": [...], "fr": [...]}`, or an empty list."""
    columns = list(content.values())
    if len(columns) < 2 or not all(
        isinstance(cells, list) and len(cells) == len(columns[0]) for cells in columns
    ):
        return []
    if any(isinstance(cell, dict | list) for cells in columns for cell in cells):
        return []
    return [dict(zip(content, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _find_sections(
    content: dict[str, Any], terms: dict[str, Any], options: TableReadOptions, depth: int = 0
) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Yield each non-empty list in `content`, with `terms`: the licenses that the objects around it state."""
    fields = dict(zip(normalize_column_names(content), content.values(), strict=True))
    stated = [name for name in LICENSE_COLUMNS if fields.get(name)]
    # The names differ, so that these do not replace a record's own license.
    terms = terms | {f"{name}{depth}": fields.pop(name) for name in stated}
    values = [value for name, value in fields.items() if not _METADATA_KEY.fullmatch(name)]
    if records := [value for value in values if _is_record(value, options)]:
        yield records, terms  # Records that are keyed by id.
    for value in values:
        if isinstance(value, list) and value:
            yield value, terms
        elif isinstance(value, dict) and depth < MAX_DEPTH and not _is_record(value, options):
            yield from _find_sections(value, terms, options, depth + 1)


def _find_text_key(record: Any, options: TableReadOptions) -> str | None:
    """Return the only key of `record` in `options.names`, or else the key of its only sentence."""
    strings = (
        {key: value for key, value in record.items() if isinstance(value, str)}
        if isinstance(record, dict)
        else {}
    )
    keys = [key for key in strings if key.strip().lower() in options.names] or [
        key for key, value in strings.items() if value.count(" ") > 2
    ]
    return keys[0] if len(keys) == 1 else None


def _parse_frame(lines: str) -> pl.DataFrame:
    return _normalize_names(
        pl.read_ndjson(lines.encode(), infer_schema_length=None) if lines else pl.DataFrame()
    )


def _normalize_names(frame: pl.DataFrame) -> pl.DataFrame:
    spellings: dict[str, list[str]] = {}
    for name in frame.columns:
        spellings.setdefault(name.strip().lower(), []).append(name)
    return pl.DataFrame({name: _coalesce_columns(frame, raw_names) for name, raw_names in spellings.items()})


def _coalesce_columns(frame: pl.DataFrame, names: list[str]) -> pl.Series:
    column = frame[names[0]]
    for name in names[1:]:
        column = column.zip_with(column.is_not_null(), frame[name])
    return column


def _read_json_lines(path: Path, options: TableReadOptions) -> Iterator[Table]:
    schema = None
    for first_line, block in read_text_blocks(path, options.encoding):
        # A block that fits the schema of an earlier one needs no check of its limits.
        records = None if schema is None else _parse_with_arrow(block, schema)
        if records is None:
            lines = split_lines(block, first_line).filter(pl.col("text").str.contains(r"\S"))
            is_bounded = _is_within_limits(lines["text"])
            records = _parse_with_arrow(block) if is_bounded else None
            if records is None:
                yield (_parse_object_lines(lines) if is_bounded else None) or _parse_each_line(lines, options)
                continue
        schema = records.schema
        frame = pl.DataFrame(records).cast({pl.Datetime: pl.String})
        yield Table(_normalize_names(frame), build_line_numbers(first_line, frame.height))


def _parse_with_arrow(block: str, schema: "pa.Schema | None" = None) -> "pa.Table | None":
    """Return None unless each line is a record that fits `schema`. Polars would read the block twice."""
    if len(block) < _MIN_ARROW_CHARACTERS or not block.startswith("{"):
        return None
    import pyarrow as pa
    import pyarrow.json

    data = block.encode()
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data))
    parsing = pyarrow.json.ParseOptions(
        schema, unexpected_field_behavior="infer" if schema is None else "error"
    )
    try:
        records = pyarrow.json.read_json(pa.BufferReader(data), options, parsing)
        records.validate(full=True)
    except pa.ArrowException:
        return None
    return records if records.num_rows == data.count(b"\n") == data.count(b"}\n{") + 1 else None


def _parse_object_lines(lines: pl.DataFrame) -> Table | None:
    """Parse `lines` with Polars. None if one is not a JSON object: only `_parse_each_line` can tell which."""
    if not lines["text"].str.starts_with("{").all():
        return None
    try:
        frame = _parse_frame(lines["text"].str.join("\n").item())
    except pl.exceptions.PolarsError:
        return None
    return Table(frame, lines["line"]) if frame.height == lines.height else None


def _parse_each_line(lines: pl.DataFrame, options: TableReadOptions) -> Table:
    return _build_table(*_parse_values(lines.select("line", "text").iter_rows()), options)


def _parse_values(lines: Iterable[tuple[int, str]]) -> tuple[list[tuple[int, Any]], list[UnreadableRow]]:
    values, unreadable_rows = [], []
    for line, text in lines:
        try:
            values.append((line, _parse_json(text.strip().removesuffix(","))))
        except (ValueError, RecursionError):
            unreadable_rows.append((line, text, "invalid JSON"))
    return values, unreadable_rows


def _serialize(value: Any) -> str:
    # An unpaired surrogate, left where an emoji was truncated, cannot be encoded.
    return json.dumps(value, ensure_ascii=False).encode(errors="ignore").decode()


def _build_table(
    values: Iterable[tuple[int, Any]], unreadable_rows: list[UnreadableRow], options: TableReadOptions
) -> Table:
    lines, records = [], []
    for line, value in values:
        record = {"text": value} if isinstance(value, str) else value
        if isinstance(record, dict) and record:
            lines.append(line)
            records.append(record)
        else:
            [wrapper] = _prune_records([{"value": record}], ())  # `json.dumps` has a recursion limit.
            unreadable_rows.append((line, _serialize(wrapper.get("value")), "not a record"))
    unreadable = pl.DataFrame(sorted(unreadable_rows), schema=UNREADABLE_SCHEMA, orient="row")
    # Pruning must never drop a row's license.
    pruned = _prune_records(records, options.names.union(LICENSE_COLUMNS))
    frame = _parse_frame("\n".join(_serialize(record or {"text": None}) for record in pruned))
    return Table(frame, pl.Series("line", lines, dtype=pl.UInt32), unreadable)
