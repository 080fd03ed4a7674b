"""Loads datasets of conversations as rows, with their licenses and privacy."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from tiwizi.chat_format import ROLES, iterate_records
from tiwizi.conversations import (
    COLUMN_ROLES,
    LAYOUT_COLUMNS,
    Message,
    Record,
    RecordFormatError,
    check_layout,
    describe_file,
    expand_record,
    find_enclosing_release,
    inherit_terms,
    is_table_file,
    make_private,
    parse_conversation,
    read_record_file,
)
from tiwizi.dataset_builders.readers.chats import is_message_table
from tiwizi.dataset_builders.sources.listing import is_archive
from tiwizi.dataset_builders.synthetic.recipes import InstructionSource
from tiwizi.dataset_builders.synthetic.rows import CRITERIA, LABELS, Row, redact_rows
from tiwizi.errors import TiwiziError
from tiwizi.inputs import open_dataset
from tiwizi.licenses import (
    LICENSE_COLUMNS,
    UNKNOWN_LICENSE,
    parse_license_cell,
    rank_openness,
    resolve_row_license,
    restate_license,
)
from tiwizi.manifest import LOCAL_PREFIX, MANIFEST_FILENAME, Input, Manifest
from tiwizi.recipes import make_location_portable
from tiwizi.release import is_release, read_manifest
from tiwizi.tables import TableReadOptions, read_table_batches
from tiwizi.textfiles import read_lines, strip_compression_suffix
from tiwizi.utils.logging import logger

REJECTED_PATH = f"{LOCAL_PREFIX}rejected.jsonl"
_LABEL_ALIASES = {"domain": "topic", "task": "category", "generator": "model"}
_TEXT_COLUMNS = ("text", "sentence", "q1", "q2")
_RELEASE_COLUMNS = {"id", "source", "licence"}
"""With `messages` or `chosen`, these identify a release's rows, however their files were moved or packed."""


def resolve_record_license(declared: str | None, record: Mapping[str, Any]) -> str:
    """Return the strictest of `declared`, the source's license if it is known, and those in `record`."""
    for name, value in record.items():
        if name.strip().lower() in LICENSE_COLUMNS:
            for cell in map(str, value if isinstance(value, list) else [value]):
                declared = resolve_row_license(declared, cell) if parse_license_cell(cell) else declared
    return declared or UNKNOWN_LICENSE


def _merge_consecutive_messages(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if message["role"] not in ROLES:
            raise RecordFormatError(
                f"only system, user and assistant turns of plain text are read, not '{message['role']}'"
            )
        if merged and merged[-1]["role"] == message["role"]:
            previous = merged.pop()
            message = previous | message | {"content": f"{previous['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged


def _convert_to_row(record: Record, *, needs_answer: bool) -> Row:
    conversation = parse_conversation(record)
    messages = _merge_consecutive_messages(conversation.messages)
    row = Row(system=messages.pop(0)["content"] if messages[0]["role"] == "system" else "")
    if len(messages) == 1 or (len(messages) % 2 and not needs_answer):
        messages.append({"role": "assistant", "content": ""})
    if not messages or [message["role"] for message in messages] != ["user", "assistant"] * (
        len(messages) // 2
    ):
        raise RecordFormatError("the roles must alternate user, assistant, and end with assistant")
    supplied_text = conversation.supplied_text or record.get("supplied_text")
    row.input = supplied_text if isinstance(supplied_text, str) else ""
    row.replace_messages([*filter(None, [row.system]), *(message["content"] for message in messages)])
    answers = dict(enumerate(messages[1::2]))
    row.masked_turns = frozenset(index for index, answer in answers.items() if "weight" in answer)
    if needs_answer and len(row.masked_turns) == len(answers):
        raise RecordFormatError("every answer has weight 0")
    if conversation.rejected:
        answers[-1], row.rejected_answer = conversation.rejected, conversation.rejected["content"]
    row.reasoning = {
        index: answer["reasoning_content"]
        for index, answer in answers.items()
        if "reasoning_content" in answer
    }
    return row


def parse_record(record: Record, *, needs_answer: bool = True) -> Row:
    """Convert `record` to a row, which is rejected as `unreadable` if it has no supported layout."""
    try:
        row = _convert_to_row(record, needs_answer=needs_answer)
    except RecordFormatError as error:
        return Row().reject("unreadable", problem=str(error))
    labels = {name: record.get(name) or record.get(_LABEL_ALIASES.get(name, name)) for name in LABELS}
    row.labels = {name: label.strip() for name, label in labels.items() if isinstance(label, str) and label}
    return row


def restore_metadata(row: Row, record: Record) -> None:
    """Copy the judge's scores and the passage from `record`, a row of a release, to `row`."""
    scores = {name: record[name] for name in CRITERIA if record.get(name) in range(1, 6)}
    if scores and isinstance(record.get("judge"), str):
        row.judge, row.scores, row.judge_reason = record["judge"], scores, record.get("judge_reason")
    if isinstance(record.get("passage"), str):
        row.passage, row.split = record["passage"], record.get("passage_split")
        row.attribution = {name: record[name] for name in ("url", "author") if record.get(name)}


def read_candidates(out: Path) -> Iterator[Record]:
    """Yield the rejected rows and then the kept rows of the release at `out`, as far as its files exist."""
    if not is_release(out):
        return
    if (out / REJECTED_PATH).is_file():
        yield from map(json.loads, (out / REJECTED_PATH).read_bytes().splitlines())
    for shard in read_manifest(out).shards:
        if (out / shard.path).is_file():
            frame = pl.read_parquet(out / shard.path, glob=False)
            yield from frame.with_columns(split=pl.lit(shard.split)).iter_rows(named=True)


def _has_release_columns(names: list[str]) -> bool:
    return _RELEASE_COLUMNS.issubset(names) and not {"messages", "chosen"}.isdisjoint(names)


class _Dataset(NamedTuple):
    source: Input
    records: list[tuple[str, Record]]
    """Each record, after its position."""
    columns: list[str]
    frames: list[pl.DataFrame]
    """The records or a sample of them, from which their privacy is detected."""
    unreadable_rows: list[Row]
    manifest: Manifest | None
    """That of the release whose rows the records are."""

    def iterate_records(self, columns: Mapping[str, str]) -> Iterator[tuple[str, Record]]:
        """Yield each example with its origin: its position, and its own id if it has one."""
        for origin, record in self.records:
            origin += "" if record.get("id") is None else f", id {record['id']}"
            instances = expand_record(record, columns)
            for number, instance in enumerate(instances, 1):
                yield f"{origin}, instance {number}" if len(instances) > 1 else origin, instance


def _load_dataset(location: str, mapped_columns: Mapping[str, str], *, prompts_only: bool) -> _Dataset:
    path = Path(location)
    if path.is_file() and is_archive(path.name):
        raise TiwiziError(f"{location} is an archive: unpack it, and name its directory or its files")
    if prompts_only and not mapped_columns and strip_compression_suffix(path).suffix.lower() == ".txt":
        lines = [(f"line {number}", {"text": text}) for number, text in enumerate(read_lines(path), 1)]
        return _Dataset(describe_file(path), list(lines), ["text"], [], [], None)
    if is_table_file(path):
        return _load_file(path, [*_TEXT_COLUMNS, *mapped_columns.values()])
    opened = open_dataset(location)
    frames = {split: rows.collect() for split, rows in opened.splits.items()}
    records: list[tuple[str, Record]] = [
        (f"{split} row {number}", record)
        for split, frame in frames.items()
        for number, record in enumerate(iterate_records(frame), 1)
    ]
    # The recipe names the source as it was typed, and only that spelling is removed if it is private.
    source = inherit_terms(opened.inputs[0], opened.inputs)
    if source.private:
        source = source.model_copy(update={"location": make_location_portable(location)})
    columns = [name for frame in frames.values() for name in frame.columns]
    return _Dataset(source, records, columns, list(frames.values()), [], opened.manifest)


def _load_file(path: Path, extra_columns: list[str]) -> _Dataset:
    file = read_record_file(path, extra_columns)
    unreadable_rows = [
        Row(source=path.name, origin=f"line {line}").reject("unreadable", problem=problem, text=text)
        for line, text, problem in file.unreadable
    ]
    frames, options = [], TableReadOptions(LAYOUT_COLUMNS.union(name.lower() for name in extra_columns))
    with suppress(pl.exceptions.PolarsError):  # Raised if no single type fits a field.
        frames = [table.frame for table in islice(read_table_batches(path, options), 1)]
    columns, release = file.columns, find_enclosing_release(path)
    manifest = read_manifest(release) if release and _has_release_columns(columns) else None
    records = [(f"line {line}", record) for line, record in file.records]
    frames = frames or [pl.DataFrame(schema=columns)]
    return _Dataset(describe_file(path), records, columns, frames, unreadable_rows, manifest)


def find_privacy_reason(frames: list[pl.DataFrame], has_manifest: bool) -> str | None:
    """Return why the columns of `frames` suggest private text, unless a manifest records their terms."""
    if has_manifest:
        return None
    if _has_release_columns([name for frame in frames for name in frame.columns]):
        return f"it has rows of a Tiwizi release without the {MANIFEST_FILENAME} that records their terms"
    return (
        "it has sender and time columns, like a chat export" if any(map(is_message_table, frames)) else None
    )


def _resolve_privacy(dataset: _Dataset, config: InstructionSource) -> Input:
    """Return the input of `dataset`, private if `config` says so or if its columns suggest private text."""
    source = dataset.source
    if config.private is not None:
        return make_private(source) if config.private else source.model_copy(update={"private": False})
    reason = find_privacy_reason(dataset.frames, dataset.manifest is not None)
    if reason:
        logger.info(
            f"{source.name} is treated as private: {reason}. If it is not, set 'private: false' in a recipe."
        )
    return make_private(source) if reason else source


def _resolve_source_license(config: InstructionSource, own_license: str, default: str | None) -> str | None:
    """Return the stricter of the source's `own_license` and the user's, or None if neither is known."""
    if config.licence:
        return restate_license(config.licence, [own_license])
    known = [name for name in (own_license, default) if name and name != UNKNOWN_LICENSE]
    return min(known, key=rank_openness, default=None)


def load_source(
    config: InstructionSource, default_license: str | None, default_credit: str, *, prompts_only: bool = False
) -> tuple[list[Row], list[Input]]:
    """Return the rows of the source `config`, with contact details redacted, and an input per license.

    A row's license is the strictest of its own cell, the source's card, and `config.licence` or else
    `default_license`. With `prompts_only`, a record needs no answer and a text file has a prompt per line.
    """
    dataset = _load_dataset(config.location, config.columns, prompts_only=prompts_only)
    if not prompts_only:
        check_layout(config.location, dataset.columns, config.columns)
    source = _resolve_privacy(dataset, config)
    # A release's overall license is that of its strictest row, and each row has its own.
    own_license = UNKNOWN_LICENSE if dataset.manifest else source.licence
    declared = _resolve_source_license(config, own_license, default_license)
    if (requested := config.licence or default_license) and declared not in (None, requested):
        logger.info(f"{source.name}: it is under {declared}, which is used instead of {requested}")
    rows, iterate_rows = [], _iterate_prompts if prompts_only else _iterate_examples
    for row, record in iterate_rows(dataset, config.columns):
        row.source, row.licence = source.name, resolve_record_license(declared, record)
        rows.append(row)
    redact_rows(rows)
    row_counts = Counter(row.licence for row in rows)
    if row_counts["other"] and declared != "other":
        logger.info(
            f"{row_counts['other']:,} rows of {source.name} have an unrecognized license, and are never "
            "pushed. If it is an open license, replace it with its id, such as cc-by-4.0."
        )
    credit = config.credit or source.credit or default_credit
    inputs = {name: source.model_copy(update={"credit": credit, "licence": name}) for name in row_counts}
    for row in rows:
        row.input_source, row.publishable = inputs[row.licence], inputs[row.licence].publishable
    return rows + dataset.unreadable_rows, list(inputs.values())


def _iterate_examples(dataset: _Dataset, columns: Mapping[str, str]) -> Iterator[tuple[Row, Record]]:
    is_synthetic = dataset.manifest is not None and "synthetic" in dataset.manifest.metadata.get("tags", ())
    for origin, record in dataset.iterate_records(columns):
        row = parse_record(record)
        row.origin, row.is_synthetic = origin, is_synthetic and "generator" in row.labels
        if _has_release_columns(list(record)):
            restore_metadata(row, record)
        yield row, record


def _iterate_prompts(dataset: _Dataset, columns: Mapping[str, str]) -> Iterator[tuple[Row, Record]]:
    """Yield the prompts of `dataset`. Its answers may be missing or be lists, and are ignored."""
    for origin, record in dataset.iterate_records(columns):
        answer_columns = (*COLUMN_ROLES["output"], "rejected")
        row = parse_record(
            {name: record[name] for name in record if name not in answer_columns}, needs_answer=False
        )
        texts = [Row(record[name]) for name in _TEXT_COLUMNS if isinstance(record.get(name), str)]
        for prompt in (row, *texts):
            if prompt.prompt.strip():
                prompt.origin = origin
                yield prompt, record


def load_references(location: str) -> tuple[list[Row], Input]:
    """Return the prompts of the `against` dataset at `location` as rows without answers, and its input."""
    dataset = _load_dataset(location, {}, prompts_only=True)
    rows = [strip_answers(row) for row, _ in _iterate_prompts(dataset, {})]
    if not rows:
        raise TiwiziError(
            f"--against {location} has no prompts: none in 'messages', 'instruction', 'question' or 'text'"
        )
    for row in rows:
        row.source, row.input_source = dataset.source.name, dataset.source
    redact_rows(rows)  # The rows that they are compared with are redacted.
    return rows, dataset.source


def strip_answers(row: Row) -> Row:
    """Return a reference with only the user's turns of `row`."""
    follow_ups = [(user, "") for user, _ in row.follow_ups]
    return Row(row.instruction, row.input, follow_ups=follow_ups, source=row.source, origin=row.origin)
