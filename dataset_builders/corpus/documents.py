"""The table of documents: what was kept and lost of each book or file, and how to recover a large loss."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

import polars as pl

from tiwizi.dataset_builders.corpus.deduplication import DUPLICATE_REASONS
from tiwizi.dataset_builders.corpus.publication import redact_document_names
from tiwizi.dataset_builders.corpus.review_decisions import DROPPED_REASON
from tiwizi.dataset_builders.corpus.versions import SPLIT_NAMES
from tiwizi.details import DocumentSummary, DocumentTable
from tiwizi.manifest import LOCAL_PREFIX
from tiwizi.pii_redaction import redact_contact_details

DOCUMENTS_FILE = LOCAL_PREFIX + "documents.parquet"
MAX_LISTED_DOCUMENTS = 100

_KEYS = ["source", "document"]
_MESSAGE_REASONS = ["needs_ocr", "encrypted", "broken", "repaired", "empty", "no_main_text"]
"""A row with one of these has a message in place of text."""
_INTENDED_REASONS = [
    *DUPLICATE_REASONS,
    DROPPED_REASON,
    "evaluation_sentence",
    "notice",
    "translator_credits",
]
_MIN_LOSS_FRACTION, _MIN_LOST_WORDS = 0.15, 20
_MIN_PAGES, _MIN_WORDS_PER_PAGE = 10, 10
_SAMPLE_SIZE, _MAX_LISTED_LOSSES = 10, 20
_MAX_TITLE_WIDTH = 30
_OCR_REMEDY = "install the ocr extra, or else find a sharper scan or the author's file"
_FONT_REMEDY = "run `tiwizi decode FILE --report report.html`, correct the keys, and pass them as --font-keys"
_REMEDIES = {
    **dict.fromkeys(["needs_ocr", "garbage_text"], _OCR_REMEDY),
    "low_ocr_confidence": "find a sharper scan, or correct those rows in `tiwizi review`",
    **dict.fromkeys(["unsolved_glyph", "undecoded_font", "garbled", "mostly_symbols"], _FONT_REMEDY),
    "encrypted": "save a copy without the password",
    "broken": "get another copy of the file",
    "lost_letters": "save the original again as UTF-8",
    "unpaired_entry": "add the glossary as a table with a translation column",
    "other_language": "read those rows in `tiwizi review`, and keep any that are in the language",
}
_DEFAULT_REMEDY = "see samples of its rejected rows with --audit"


def count_document_words(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the words and pages of the annotated `rows` for each document, `reason` and `split`."""
    reason, words = pl.col("reason"), pl.col("words").cast(pl.Int64)
    is_book = pl.col("continuous") & ~pl.col("chat")
    counts = (
        rows.lazy()
        .with_columns(is_book=is_book, split=pl.when(reason.is_null()).then("split"))
        .group_by("source", "file", "is_book", "reason", "split", book=pl.when(is_book).then("document"))
        .agg(
            pl.col("title", "page_count", "decoding", "publishable").first(),
            # A pair whose text is retained elsewhere is neither kept nor lost.
            words=(words * (pl.col("is_retained") | reason.is_not_null())).sum(),
            repeated_words=pl.col("repeated_words").cast(pl.Int64).sum(),
            pages=pl.col("page").count().cast(pl.Int64),
        )
        .collect()
        .cast(dict.fromkeys(["source", "file", "book", "title", "decoding", "reason"], pl.String))
    )
    repeated = counts.filter(pl.col("repeated_words") > 0, reason.is_null()).with_columns(
        reason=pl.lit("duplicate_passage"), words="repeated_words", split=pl.lit(None, pl.Int8)
    )
    return pl.concat([counts, repeated]).with_columns(document=pl.coalesce("book", "file"))


def write_documents(counts: Sequence[pl.DataFrame], directory: Path) -> pl.DataFrame:
    """Merge the `counts` of all batches into a row for each document, and write them under `directory`."""
    reason, words = pl.col("reason"), pl.col("words")
    is_message = reason.is_in(_MESSAGE_REASONS).fill_null(False)
    rows = pl.concat(counts).with_columns(
        words=words * ~is_message,
        name=pl.coalesce("reason", pl.lit(pl.Series(SPLIT_NAMES)).gather(pl.col("split"))),
        is_kept=reason.is_null(),
    )
    documents = rows.group_by(_KEYS).agg(
        pl.col("title", "decoding", "is_book").max(),
        pages=pl.col("page_count").max(),
        unread_pages=(pl.col("pages") * (reason == "needs_ocr")).sum(),
        problem=reason.filter(is_message & (reason != "empty")).min(),
        is_published=(pl.col("publishable") & pl.col("is_kept")).any(),
    )
    totals = rows.group_by(*_KEYS, "is_kept", "name").agg(words.sum()).filter(words > 0)
    totals = totals.sort("words", "name", descending=[True, False])
    for column, is_kept in (("splits", True), ("lost", False)):
        lists = totals.filter(is_kept=is_kept).group_by(_KEYS).agg(pl.struct("name", "words").alias(column))
        documents = documents.join(lists, on=_KEYS, how="left").with_columns(pl.col(column).fill_null([]))
    documents = redact_document_names(documents).with_columns(
        redact_contact_details(documents["title"]).texts, kept_words=_sum_words("splits")
    )
    documents = documents.sort("is_book", "kept_words", *_KEYS, descending=[True, True, False, False])
    (directory / LOCAL_PREFIX).mkdir(exist_ok=True)
    documents.rechunk().write_parquet(directory / DOCUMENTS_FILE)
    return documents


def _sum_words(column: str, skipped_names: Sequence[str] = ()) -> pl.Expr:
    entry = pl.element().struct
    return pl.col(column).list.eval(entry["words"] * ~entry["name"].is_in(skipped_names)).list.sum()


def _summarize_document(row: dict[str, Any]) -> DocumentSummary:
    counts = {key: {entry["name"]: entry["words"] for entry in row[key]} for key in ("splits", "lost")}
    return DocumentSummary(**{key: row[key] for key in DocumentSummary.model_fields} | counts)


def build_document_table(documents: pl.DataFrame, limit: int = MAX_LISTED_DOCUMENTS) -> DocumentTable | None:
    """Return up to `limit` of `documents`, or None if none is a book. Other files are listed if all fit."""
    if not documents["is_book"].any():
        return None
    listed = documents.filter("is_book") if documents.height > limit else documents
    summaries = [*map(_summarize_document, listed.head(limit).iter_rows(named=True))]
    return DocumentTable(documents=summaries, unlisted=documents.height - len(summaries))


def format_documents(directory: Path) -> Iterator[str]:
    """Yield the table of all documents of the release in `directory`, and a line for each large loss."""
    documents = pl.read_parquet(directory / DOCUMENTS_FILE, glob=False)
    # A collection of thousands of articles has too many to read on a terminal.
    limit = MAX_LISTED_DOCUMENTS if documents["is_book"].sum() <= MAX_LISTED_DOCUMENTS else _SAMPLE_SIZE
    if table := build_document_table(documents, limit):
        cells = [["Document", "Pages", "Words", "Decoding", "Split", "Words lost"]]
        cells += map(_format_cells, table.documents)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            aligned = map("{:{}{}}".format, row, "<>><<<", widths)
            yield f"  {'  '.join(aligned)}".rstrip()
        if table.unlisted:
            yield f"  {table.unlisted:,} more documents are in {directory / DOCUMENTS_FILE}."
    yield from _describe_losses(documents)


def _format_cells(document: DocumentSummary) -> list[str]:
    title = f" ({shorten(document.title, _MAX_TITLE_WIDTH, placeholder='…')})" if document.title else ""
    lost = [f"{words:,} {reason}" for reason, words in document.lost.items()]
    return [
        _make_printable(document.document + title),
        f"{document.pages:,}" if document.pages else "",
        f"{sum(document.splits.values()):,}",
        document.decoding or "",
        "+".join(document.splits),
        ", ".join([f"{document.unread_pages:,} unread pages"] * bool(document.unread_pages) + lost),
    ]


def _make_printable(text: str) -> str:
    """A file name or a title may contain terminal escape sequences."""
    return "".join(
        character if character.isprintable() or character == "\u200c" else " " for character in text
    )


def _describe_losses(documents: pl.DataFrame) -> Iterator[str]:
    """Yield the cause and the remedy for each of `documents` that lost much other than duplicates."""
    lost, read, pages = pl.col("lost_words"), pl.col("read_words"), pl.col("pages")
    documents = documents.with_columns(
        lost_words=_sum_words("lost", _INTENDED_REASONS), read_words=pl.col("kept_words") + _sum_words("lost")
    ).with_columns(
        has_lost_words=(lost >= _MIN_LOST_WORDS) & (lost >= _MIN_LOSS_FRACTION * read),
        has_lost_pages=pl.col("unread_pages") >= _MIN_LOSS_FRACTION * pages,
        is_unreadable=pl.col("problem").is_not_null() & (read == 0),
        is_sparse=(pages >= _MIN_PAGES) & (read < _MIN_WORDS_PER_PAGE * pages),
    )
    damaged = documents.filter(
        pl.any_horizontal("has_lost_words", "has_lost_pages", "is_unreadable", "is_sparse")
    )
    damaged = damaged.sort(pl.col("kept_words") / read.clip(1), maintain_order=True)
    for row in damaged.head(_MAX_LISTED_LOSSES).iter_rows(named=True):
        yield f"{_make_printable(row['document'])} {_describe_loss(row)}."
    if damaged.height > _MAX_LISTED_LOSSES:
        yield f"{damaged.height - _MAX_LISTED_LOSSES:,} more documents lost much: see {DOCUMENTS_FILE}."


def _describe_loss(row: dict[str, Any]) -> str:
    if row["has_lost_pages"]:
        return f"has {row['unread_pages']:,} of {row['pages']:,} pages with no readable text: {_OCR_REMEDY}"
    if row["is_unreadable"]:
        return f"gave no text ({row['problem']}): {_REMEDIES.get(row['problem'], _DEFAULT_REMEDY)}"
    if row["has_lost_words"]:
        reason = next(entry["name"] for entry in row["lost"] if entry["name"] not in _INTENDED_REASONS)
        loss = f"lost {row['lost_words'] / row['read_words']:.0%} of its words, most as {reason}"
        return f"{loss}: {_REMEDIES.get(reason, _DEFAULT_REMEDY)}"
    return f"gave only {row['read_words']:,} words from {row['pages']:,} pages: {_OCR_REMEDY}"
