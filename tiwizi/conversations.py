"""Reads conversations and preference pairs, in any common layout, from a file, a release or a Hub dataset."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import batched, cycle
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from tiwizi.chat_format import (
    MESSAGES_DTYPE,
    iterate_records,
    normalize_messages,
    parse_content,
    parse_message,
)
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.inputs import OpenedDataset, mark_local_input, open_dataset
from tiwizi.licenses import combine_licenses
from tiwizi.manifest import LOCAL_PREFIX, Input
from tiwizi.release import is_release, read_manifest
from tiwizi.tables import TABLE_SUFFIXES, TableReadOptions, read_table
from tiwizi.tables.records import read_json_values
from tiwizi.textfiles import strip_compression_suffix
from tiwizi.utils.files import hash_path

type Record = Mapping[str, Any]
type Message = dict[str, Any]
"""`role` and `content`. An assistant message may also have `weight`, if it is 0, and `reasoning_content`."""

COLUMN_ROLES = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "instruction": ("instruction", "prompt", "question"),
    "input": ("input", "context"),
    "output": ("output", "response", "completion", "answer"),
    "reasoning": ("reasoning", "reasoning_content"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "instances": ("instances",),
}
"""The column names that are recognized for each role, in order of precedence."""
LAYOUT_COLUMNS = frozenset(name for names in COLUMN_ROLES.values() for name in names)
CONVERSATION_DTYPE = pl.List(
    pl.Struct({"role": pl.String, "content": pl.String, "weight": pl.Int8, "reasoning_content": pl.String})
)
PAIR_COLUMNS = ("prompt", "chosen", "rejected")
_SCHEMA = pl.Schema(
    {**dict.fromkeys(("messages", *PAIR_COLUMNS), CONVERSATION_DTYPE), "problem": pl.String()}
)
_TRANSCRIPT_ROLE = re.compile(r"\n\n(Human|Assistant): ?")
_RECORDS_PER_BATCH = 10_000


class RecordFormatError(Exception):
    """A record has no supported layout."""


class Conversation(NamedTuple):
    messages: list[Message]
    """For a preference pair, the prompt followed by the chosen answer."""
    rejected: Message | None = None
    supplied_text: str = ""
    """Alpaca's `input`, if the first user message ends with it."""


def get_value(record: Record, role: str) -> Any:
    """Return the first non-empty value of `record` among the columns of `role`, or None."""
    values = map(record.get, COLUMN_ROLES[role])
    return next((value for value in values if value not in (None, "", [])), None)


def expand_record(record: Record, columns: Mapping[str, str]) -> list[Record]:
    """Apply the mapping `columns`, from roles to names, and return a record per Self-Instruct instance."""
    record = {name.strip().lower(): value for name, value in record.items()}
    mapped = {role: name.strip().lower() for role, name in columns.items()}
    shadowed = {*mapped.values(), *(name for role in mapped for name in COLUMN_ROLES[role])}
    record = {name: value for name, value in record.items() if name not in shadowed} | {
        role: record.get(name) for role, name in mapped.items()
    }
    instances = _decode_json_cell(record.get("instances"))
    if not (instances and isinstance(instances, list) and all(isinstance(item, dict) for item in instances)):
        return [record]
    return [record | {name: value for name, value in item.items() if value is not None} for item in instances]


def parse_conversation(record: Record) -> Conversation:
    """Parse one result of `expand_record`. Without an answer, the messages end on the user's turn.

    Raises:
        RecordFormatError: `record` has content other than text, or an invalid list of turns.
    """
    messages, supplied_text = _parse_prompt(record)
    chosen, rejected = (_parse_answer(get_value(record, role)) for role in ("chosen", "rejected"))
    if len(chosen) > 1:  # The prompt is implicit: each answer is a complete conversation.
        messages, supplied_text = chosen, ""
    elif chosen:
        messages = [*(messages[:-1] if messages[-1]["role"] == "assistant" else messages), *chosen]
    elif messages[-1]["role"] != "assistant" and (answer := _parse_answer(get_value(record, "output"))):
        if isinstance(reasoning := get_value(record, "reasoning"), str):
            answer[-1].setdefault("reasoning_content", reasoning)
        messages += answer
    if chosen and rejected:
        if {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
            raise RecordFormatError("'chosen' and 'rejected' must end with an assistant turn")
        if rejected[:-1] not in ([], messages[:-1]):
            raise RecordFormatError("'chosen' and 'rejected' answer different prompts")
    if messages[0]["role"] != "system" and (system := _parse_text(get_value(record, "system"))):
        messages = [{"role": "system", "content": system}, *messages]
    return Conversation(messages, rejected[-1] if chosen and rejected else None, supplied_text)


def _parse_prompt(record: Record) -> tuple[list[Message], str]:
    instruction = get_value(record, "instruction")
    if (turns := get_value(record, "messages")) is not None:
        return _parse_turns(turns), ""
    if _is_turn_list(instruction := _decode_json_cell(instruction)):
        return _parse_turns(instruction), ""
    supplied_text = _parse_text(get_value(record, "input"))
    question = "\n\n".join(filter(None, (_parse_text(get_value(record, "instruction")), supplied_text)))
    history = _decode_json_cell(get_value(record, "history") or [])
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise RecordFormatError("'history' is not a list of pairs")
    texts = [*(_parse_text(text) for turn in history for text in turn), question]
    return _parse_turns(texts), "" if history else supplied_text


def _parse_answer(value: Any) -> list[Message]:
    """Parse a text, a message, a list of messages or a transcript as in Anthropic's hh-rlhf."""
    if isinstance(value, str) and _TRANSCRIPT_ROLE.match(value):
        parts = batched(_TRANSCRIPT_ROLE.split(value)[1:], 2)
        return _parse_turns([{"role": role, "content": text} for role, text in parts])
    if _is_turn_list(turns := [value] if isinstance(value, dict) else value):
        return _parse_turns(turns)
    return [] if value is None else [{"role": "assistant", "content": _parse_text(value)}]


def _is_turn_list(value: Any) -> bool:
    return isinstance(value, list) and any(parse_message(item)["role"] for item in value)


def _parse_turns(value: Any) -> list[Message]:
    turns = _decode_json_cell(value)
    if not turns or not isinstance(turns, list):
        raise RecordFormatError("the turns are not a JSON list")
    if all(isinstance(turn, str) for turn in turns):
        return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)]
    return list(map(_parse_turn, turns))


def _parse_turn(turn: Any) -> Message:
    message: Message = parse_message(turn, default_content="")
    if message["role"] is None:
        raise RecordFormatError("a turn has no role")
    if message["content"] is None:
        raise RecordFormatError("a turn has content other than text")
    if message["role"] == "assistant":
        if (weight := turn.get("weight")) in (0, "0"):
            message["weight"] = 0
        elif weight not in (None, 1, "1"):
            raise RecordFormatError("the weight of a turn must be 0 or 1")
        if reasoning := _parse_text(get_value(turn, "reasoning") or turn.get("thinking")):
            message["reasoning_content"] = reasoning
    return message


def _parse_text(value: Any) -> str:
    text = "" if value is None else parse_content(value)
    if text is None:
        raise RecordFormatError("a text is a list or an object")
    return text


def _decode_json_cell(value: Any) -> Any:
    """A spreadsheet cell contains a list as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    except (ValueError, RecursionError):
        return value


def check_layout(location: str | Path, names: Iterable[str], columns: Mapping[str, str]) -> None:
    """Raise unless the column `names` of `location`, under the mapping `columns`, form a known layout."""
    names = list(dict.fromkeys(name.strip().lower() for name in names))
    for role, name in columns.items():
        if role not in COLUMN_ROLES:
            raise TiwiziError(f"'{role}' is not a column role; {suggest_choice(role, COLUMN_ROLES)}")
        if name.strip().lower() not in names:
            raise TiwiziError(f"{location} has no column '{name}'; {suggest_choice(name, names)}")
    [record] = expand_record(dict.fromkeys(names, True), columns)
    roles = {role for role in COLUMN_ROLES if get_value(record, role)}
    if not (
        roles & {"messages", "instances", "chosen"}
        or ("output" in roles and roles & {"instruction", "input"})
    ):
        raise TiwiziError(
            f"{location} has neither 'instruction' and 'output', nor 'messages', nor 'chosen'; "
            + (f"its columns are {', '.join(names[:12])}" if names else "it has no record")
            + ". 'tiwizi curate --column instruction=NAME --column output=NAME' maps other columns"
        )


@dataclass
class RecordFile:
    """The records of a table file, as Python values."""

    records: list[tuple[int, Record]] = field(default_factory=list)
    """Each record, after its line number."""
    unreadable: list[tuple[int, str, str]] = field(default_factory=list)
    """The line number, text and problem of each line that is not a record."""

    @property
    def columns(self) -> list[str]:
        return list({name: None for _, record in self.records for name in record})


def is_table_file(path: Path) -> bool:
    """Tell whether `path` names a file, even a missing one, rather than a directory or a Hub id."""
    return path.is_file() or strip_compression_suffix(path).suffix.lower() in TABLE_SUFFIXES


def read_record_file(path: Path, extra_columns: Iterable[str] = ()) -> RecordFile:
    """Read the table at `path`. Its header has a column of a known layout or one of `extra_columns`."""
    names = LAYOUT_COLUMNS.union(name.strip().lower() for name in extra_columns)
    if strip_compression_suffix(path).suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        table = read_table(path, names)
        file = RecordFile(
            list(zip(table.lines, iterate_records(table.frame), strict=True)), table.unreadable.rows()
        )
    else:
        values, unreadable = read_json_values(path, TableReadOptions(names))
        file = RecordFile(unreadable=unreadable)
        for line, value in values:
            try:
                # An unpaired surrogate, left where an emoji was truncated, cannot be encoded.
                text = json.dumps(value, ensure_ascii=False).encode(errors="ignore").decode()
                value = json.loads(text)
            except RecursionError:
                text, value = "", None
            if value and isinstance(value, dict):
                file.records.append((line, {name.strip().lower(): item for name, item in value.items()}))
            elif value and isinstance(value, str | list):
                file.records.append((line, {"text" if isinstance(value, str) else "messages": value}))
            else:
                file.unreadable.append((line, text, "not a record"))
    if file.unreadable and not file.records:
        line, _, problem = min(file.unreadable)
        raise TiwiziError(f"{path}, line {line}: {problem}")
    return file


def describe_file(path: Path) -> Input:
    """Return the input of the file at `path`, with the terms of the release that published it, if any."""
    source = mark_local_input(Input(name=path.name, location=path.name, revision=hash_path(path)), path)
    if path.resolve().match(f"{LOCAL_PREFIX}alpaca/*.json"):
        return make_private(source)
    if release := find_enclosing_release(path):
        parents = [parent for parent in read_manifest(release).inputs if parent.publishable]
        source = inherit_terms(source, [source, *parents])
        return source.model_copy(update={"licence": combine_licenses(parent.licence for parent in parents)})
    return source


def find_enclosing_release(path: Path) -> Path | None:
    """Return the release whose manifest lists `path` among its published files."""
    path = path.absolute()
    for pattern in ("alpaca/*.json", "data/*/*.parquet"):
        if path.match(pattern) and is_release(directory := path.parents[pattern.count("/")]):
            name = path.relative_to(directory).as_posix()
            return directory if name in read_manifest(directory).to_published().files else None
    return None


def inherit_terms(source: Input, parents: list[Input]) -> Input:
    """Return `source` with the credits and the strictest restrictions of `parents`."""
    credit = "; ".join(dict.fromkeys(parent.credit for parent in parents if parent.credit))
    source = source.model_copy(
        update={"publish": all(parent.publish for parent in parents), "credit": credit}
    )
    if any(parent.private and not parent.has_hidden_repository for parent in parents):
        return make_private(source)
    hidden = next((parent.repository for parent in parents if parent.private), None)
    return source.with_repository(hidden) if hidden else source


def make_private(source: Input) -> Input:
    """Without a repository, `source` stays private even if that repository becomes public."""
    return source.model_copy(update={"private": True, "repository": None})


def open_conversations(
    location: str | Path,
    config: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    publishable_only: bool = False,
) -> OpenedDataset:
    """Open a dataset as `open_dataset` does, or a file as the split `train`, and convert its layout.

    Each split has the columns `messages`, `prompt`, `chosen` and `rejected`, of `CONVERSATION_DTYPE`. The
    last three are null except in a preference pair, and all four if the column `problem` says why the record
    is unreadable. `columns` maps the keys of `COLUMN_ROLES` to the dataset's own column names.
    """
    columns, path = columns or {}, Path(location)
    if not is_table_file(path):
        opened = open_dataset(location, config, publishable_only=publishable_only)
        check_layout(
            location, (name for rows in opened.splits.values() for name in rows.collect_schema()), columns
        )
        splits = {name: _convert_split(rows, columns) for name, rows in opened.splits.items()}
        return OpenedDataset(opened.directory, opened.inputs, opened.manifest, splits)
    file, source = read_record_file(path, columns.values()), describe_file(path)
    check_layout(location, file.columns, columns)
    if publishable_only and not source.publishable:
        raise TiwiziError(
            f"{location} has no row that may be published: state its license with 'tiwizi curate'"
        )
    rows = _convert_records((record for _, record in file.records), columns).drop("source")
    problems = pl.DataFrame({"problem": [problem for *_, problem in file.unreadable]}, {"problem": pl.String})
    return OpenedDataset(
        path.parent, [source], None, {"train": pl.concat([rows, problems], how="diagonal").lazy()}
    )


def _convert_split(rows: pl.LazyFrame, columns: Mapping[str, str]) -> pl.LazyFrame:
    schema = rows.collect_schema()
    source = ["source"] if "source" in schema else []
    if (
        columns
        or schema.get("messages") != MESSAGES_DTYPE
        or LAYOUT_COLUMNS.intersection(schema) != {"messages"}
    ):
        return _convert_records(iterate_records(rows.collect()), columns).select(*_SCHEMA, *source).lazy()
    # The common layout stays lazy.
    defaults = pl.element().struct.with_fields(
        weight=pl.lit(1, pl.Int8), reasoning_content=pl.lit(None, pl.String)
    )
    empty = (pl.lit(None, _SCHEMA[name]).alias(name) for name in (*PAIR_COLUMNS, "problem"))
    return normalize_messages(rows).select(pl.col("messages").list.eval(defaults), *empty, *source)


def _convert_records(records: Iterable[Record], columns: Mapping[str, str]) -> pl.DataFrame:
    import pyarrow as pa

    def iterate_rows() -> Iterator[dict[str, Any]]:
        for record in (expanded for raw in records for expanded in expand_record(raw, columns)):
            row: dict[str, Any] = {"source": parse_content(record.get("source"))}
            try:
                conversation = parse_conversation(record)
            except RecordFormatError as error:
                yield row | {"problem": str(error)}
                continue
            row["messages"] = messages = [{"weight": 1} | message for message in conversation.messages]
            if conversation.rejected:
                rejected = {"weight": 1} | conversation.rejected
                row |= {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": [rejected]}
            yield row

    empty = pl.Schema({**_SCHEMA, "source": pl.String()}).to_frame()
    schema = empty.to_arrow().schema
    batches = batched(iterate_rows(), _RECORDS_PER_BATCH)
    return pl.concat([empty, *(pl.DataFrame(pa.Table.from_pylist(batch, schema)) for batch in batches)])
