"""The publication check, which every row passes between its reader and a shard.

`RowScreener` sees each row as it is read: it finds chats, resolves the row's license and redacts the columns
that are hashed. `assign_terms` then groups the rows of each source by license and privacy,
`mark_publishable` marks a row only if its group is, and `redact_for_release` redacts every string column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from tiwizi.dataset_builders.corpus.batches import Batch
from tiwizi.dataset_builders.corpus.hashing import Indexes
from tiwizi.dataset_builders.readers import Part
from tiwizi.dataset_builders.readers.chat_detection import MAX_HEADER_GAP, DetectedChat, detect_chats
from tiwizi.dataset_builders.readers.chats import read_pasted_chat, redact_chat_frames
from tiwizi.dataset_builders.sources import FetchedSource
from tiwizi.licenses import resolve_row_license
from tiwizi.manifest import Input
from tiwizi.pii_redaction import (
    REDACTION_KINDS,
    RedactedColumn,
    redact_contact_details,
    redact_urls,
)
from tiwizi.utils.files import hash_text
from tiwizi.utils.logging import logger

_RECORD_FORMATS = ("table", "mediawiki", "tatoeba", "common-voice")
_SCREENED_COLUMNS = ["text", "translation"]


@dataclass(frozen=True)
class RowTerms:
    """`inputs` has an entry for each combination of source, license and privacy that some row has."""

    inputs: list[Input]
    source_indexes: list[int]
    """For each of `inputs`, the index of its source."""
    input_indexes: Indexes
    """For each row of the corpus, an index into `inputs`."""


class RowScreener:
    """Screens the batches of `parts`, which belong to the source `fetched`, in reading order."""

    def __init__(self, fetched: FetchedSource, parts: Sequence[Part]) -> None:
        self._fetched = fetched
        self._parts = {part.name: part for part in parts}
        self._record_files = [part.name for part in parts if part.format in _RECORD_FORMATS]
        self._previous_rows = pl.DataFrame(schema={"file": pl.String, "text": pl.String})

    def screen_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add `private`, `file_has_chat` and the redaction counts to `rows`, and resolve their `license`."""
        source = self._fetched.source
        rows = rows.with_columns(private="chat", file_has_chat=False)
        # With both keys set, the user has stated what the files are and that they are public.
        if source.private is not False or source.format == "auto":
            rows = self._separate_chats(rows)
        if source.private is False:
            rows = rows.with_columns(private=False, file_has_chat=False)
        declared = self._fetched.input.licence
        licenses = {
            cell: resolve_row_license(declared, cell) for cell in rows["license"].drop_nulls().unique()
        }
        rows = rows.with_columns(
            pl.col("license").replace_strict(licenses, default=declared, return_dtype=pl.String),
            **dict.fromkeys(REDACTION_KINDS, pl.lit(0, pl.UInt32)),
        )
        for column in rows.select(_SCREENED_COLUMNS):
            if column.count():
                rows = _apply_redaction(rows, redact_contact_details(column))
        return rows

    def _separate_chats(self, rows: pl.DataFrame) -> pl.DataFrame:
        # A chat may start at the end of the previous batch.
        offset = self._previous_rows.height
        text = pl.col("text")
        if rows["translation"].count():
            text = pl.concat_str(_SCREENED_COLUMNS, separator="\n", ignore_nulls=True)
        scanned = pl.concat(
            [self._previous_rows, rows.select("file", text=pl.when(~pl.col("chat")).then(text))]
        )
        self._previous_rows = scanned.tail(3 * MAX_HEADER_GAP)
        chats = [chat for chat in detect_chats(scanned, self._record_files) if chat.last_row >= offset]
        if not chats:
            return rows
        is_message = np.zeros(rows.height, bool)
        for chat in chats:
            is_message[max(chat.first_row - offset, 0) : chat.last_row - offset + 1] = True
        by_file: dict[str, list[DetectedChat]] = {}
        for chat in chats:
            by_file.setdefault(chat.file, []).append(chat)
        rows = rows.with_row_index("row").with_columns(is_message=is_message)
        rows = rows.with_columns(pl.col("is_message") & pl.col("file").is_in(list(by_file)))
        frames = [rows.filter(~pl.col("is_message"))]
        for (file,), messages in rows.filter("is_message").partition_by("file", as_dict=True).items():
            frames.append(self._convert_to_messages(messages, by_file[file]))
        # Nothing marks where the first message starts or the last one ends, so the whole file is private.
        private_files = list({chat.file for chat in chats if not chat.is_self_contained})
        rows = pl.concat(frames).sort("row").drop("row", "is_message")
        return rows.with_columns(file_has_chat=pl.col("file").is_in(private_files))

    def _convert_to_messages(self, rows: pl.DataFrame, chats: list[DetectedChat]) -> pl.DataFrame:
        part = self._parts[chats[0].file]
        if self._fetched.source.private is None:
            extent = "its messages are" if all(chat.is_self_contained for chat in chats) else "the file is"
            logger.info(
                f"{part.name} contains a chat from line {rows['line'][0]:,}, so {extent} private; if it is "
                f"not a chat, set 'private: false' and 'format: {part.format}' on the source in a recipe"
            )
        senders = list({sender for chat in chats for sender in chat.senders})
        messages = next(redact_chat_frames([read_pasted_chat(rows, senders)], part))
        cleared = ("url", "author", "translation", "translation_language")
        return rows.with_columns(
            messages["text"].fill_null(""),
            *messages.select("problem", "document", "continuous", "chat"),
            **dict.fromkeys(cleared, pl.lit(None, pl.String)),
            private=True,
        )


def assign_terms(sources: Sequence[FetchedSource], batches: Sequence[Batch]) -> RowTerms:
    """Group the rows of `batches` by source, license and privacy. Each group is an input of the release."""
    chat_files: dict[int, list[str]] = {}
    for batch in batches:
        files = batch.read_rows(["file", "file_has_chat"]).filter("file_has_chat")["file"].unique()
        chat_files.setdefault(batch.source_index, []).extend(files)
    runs = []
    for batch in batches:
        private = pl.col("private") | sources[batch.source_index].input.private
        if chat_files[batch.source_index]:
            private |= pl.col("file").cast(pl.String).is_in(chat_files[batch.source_index])
        terms = batch.read_rows(["license", "private", "file"]).select("license", private=private)
        is_start = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in terms.columns)
        runs.append(
            terms.with_row_index("start", batch.span.start)
            .filter(is_start)
            .with_columns(pl.col("license").cast(pl.String), source=batch.source_index)
        )
    all_runs, keys = pl.concat(runs), ["source", "private", "license"]
    groups = all_runs.select(keys).unique().sort(keys).with_columns(count=pl.len().over("source"))
    inputs = [
        _derive_input(sources[index].input, license_id, private, is_only_group=count == 1)
        for index, private, license_id, count in groups.iter_rows()
    ]
    indexes = all_runs.join(groups.with_row_index(), on=keys, maintain_order="left")["index"].to_numpy()
    lengths = np.diff(all_runs["start"].to_numpy().astype(np.int64), append=batches[-1].span.stop)
    return RowTerms(inputs, groups["source"].to_list(), np.repeat(indexes, lengths))


def _derive_input(source: Input, license_id: str, private: bool, is_only_group: bool) -> Input:
    derived = source.model_copy(update={"licence": license_id, "private": private})
    if is_only_group or derived == source:
        return derived
    qualifiers = [license_id] * (license_id != source.licence) + ["private"] * (private != source.private)
    # A published manifest masks the location and the credit of a private input wherever they occur.
    masked = {"location": "", "credit": ""} if private != source.private else {}
    return derived.model_copy(update={"name": f"{source.name} ({', '.join(qualifiers)})", **masked})


def mark_publishable(rows: pl.DataFrame, inputs: Sequence[Input]) -> pl.DataFrame:
    """Add `publishable` to `rows`, from the one of `inputs` that their `input_index` selects."""
    publishable = pl.Series([source.publishable for source in inputs]).gather(rows["input_index"])
    return rows.with_columns(publishable=publishable & ~pl.col("private"))


def redact_for_release(rows: pl.DataFrame) -> pl.DataFrame:
    """Redact every string column of `rows`, and their document names.

    Normalization can reveal a number or an address, so a text is redacted again unless it `is_redacted`,
    which means that it has not changed since `RowScreener` redacted it.
    """
    redactors: dict[str, Callable[[pl.Series], RedactedColumn]] = {
        "url": redact_urls,
        "text": partial(redact_contact_details, mask=~rows["is_redacted"]),
    }
    for column in rows.select(pl.col(pl.String)):
        rows = _apply_redaction(rows, redactors.get(column.name, redact_contact_details)(column))
    return redact_document_names(rows)


def redact_document_names(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with each `document` named as in a release."""
    # Documents whose names differ only in a redacted part stay distinct. The suffix is too short to invert.
    names = rows["document"].unique().drop_nulls().cast(pl.String)
    pairs = zip(names, redact_contact_details(names).texts, strict=True)
    if renamed := {old: f"{new}#{hash_text(old)[:4]}" for old, new in pairs if old != new}:
        rows = rows.with_columns(pl.col("document").cast(pl.String).replace(renamed))
    return rows


def _apply_redaction(rows: pl.DataFrame, redacted: RedactedColumn) -> pl.DataFrame:
    return rows.with_columns(
        redacted.texts, *(pl.col(counts.name) + counts for counts in redacted.row_counts)
    )
