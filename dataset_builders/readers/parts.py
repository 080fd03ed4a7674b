"""The input of every reader (`Part`, `ReadOptions`) and the schema of its output."""

import codecs
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BeforeValidator, field_validator

from tiwizi.profiles import Profile
from tiwizi.recipes import Location, Recipe

ROW_SCHEMA = pl.Schema(
    {
        # Not normalized. For an unreadable row, the raw line.
        "text": pl.String,
        "document": pl.String,
        # Whether the document's rows are one running text, which must not be spread over splits.
        "continuous": pl.Boolean,
        "file": pl.String,
        "line": pl.UInt32,
        "url": pl.String,
        "author": pl.String,
        # The row's own license cell, unparsed. The stricter of it and the source's license applies.
        "license": pl.String,
        # A sentence with three translations is three rows.
        "translation": pl.String,
        "translation_language": pl.String,
        # A message is private unless its source sets `private: false`.
        "chat": pl.Boolean,
        # Why the row cannot be used; null for a valid one.
        "problem": pl.String,
        # The 1-based page of a PDF where the row starts.
        "page": pl.UInt32,
        # `note` for a footnote or an endnote, `glossary` for a glossary entry; null for running text.
        "kind": pl.String,
        # From 0 to 1, for a row that OCR read.
        "ocr_confidence": pl.Float32,
        # The next three describe the document, and are equal on all of its rows.
        "title": pl.String,
        "page_count": pl.UInt32,
        # How the text was obtained, such as `legacy font`; null for a plain Unicode file.
        "decoding": pl.String,
    }
)

FormatName = Literal[
    "text",
    "table",
    "word",
    "pdf",
    "html",
    "epub",
    "subtitles",
    "gettext",
    "tmx",
    "parallel",
    "tatoeba",
    "common-voice",
    "mediawiki",
    "whatsapp",
    "messenger",
]


def _normalize_column_name(name: object) -> object:
    return str(name).strip().lower() if isinstance(name, str | int) else name


def ensure_list(value: Any) -> list[Any]:
    """Return `value` as a list: empty for None, and of one item for a scalar."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


Column = Annotated[str, BeforeValidator(_normalize_column_name)]
"""A case-insensitive header, `outer.inner` for a nested field, or a 1-based index."""


class ReadOptions(Recipe):
    """Options for reading a source's files. Whatever is left unset is detected from the files."""

    format: FormatName | Literal["auto", "chat"] = "auto"
    """File format; `chat` detects it as `auto` does and treats each line or cell as a private message."""
    column: Annotated[list[Column], BeforeValidator(ensure_list)] = []
    """Text column, by name or 1-based index; of several, the first that a file has is used."""
    translation_column: Column | None = None
    """Column with the translation of the text."""
    translation_language: str | None = None
    """Language of the translation column; by default inferred from the column's name."""
    document_column: Column | None = None
    """Column with the id of the document that each row belongs to."""
    url_column: Column | None = None
    """Column with each row's source URL."""
    author_column: Column | None = None
    """Column with each row's author, for attribution."""
    continuous: bool | None = None
    """Whether each document is running text that must stay in one split; detected by default."""
    wrapped: bool | None = None
    """Whether lines are hard-wrapped and must be joined into paragraphs; detected by default."""
    encoding: str | None = None
    """Text encoding of files that are not Unicode, such as cp1252 or cp1256."""
    font_keys: Location | None = None
    """Corrected font key file from `tiwizi decode --save-keys`, or a directory of them."""
    word_lists: list[Location] = []
    """Word lists or Hunspell .dic files that extend the lexicon used to decode legacy fonts."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"'{name}' is not a text encoding; try cp1252 or cp1256") from None
        # Naming UTF-8 must not turn a byte-order mark into text.
        return None if name and codecs.lookup(name).name == "utf-8" else name


@dataclass(frozen=True)
class Part:
    """One file to read. It is the unit of work, and can be sent to another process."""

    path: Path
    name: str
    """Its path inside the source."""
    format: FormatName
    options: ReadOptions
    profile: Profile
    companions: tuple[Path, ...] = ()
    """Files that are read with it: its translations, or Tatoeba's links."""
    may_be_unrelated: bool = False
    """Whether it was found in a directory, and so may be unrelated to the corpus."""
    workers: int | None = None
    """The number of processes that decode PDFs; by default, one per core."""

    @cached_property
    def size(self) -> int:
        return self.path.stat().st_size


def apply_row_schema(rows: pl.DataFrame) -> pl.DataFrame:
    """Cast `rows`, which have at least `text`, `line` and `file`, to `ROW_SCHEMA` with its defaults."""
    defaults = {"document": pl.col("file"), "continuous": pl.lit(False), "chat": pl.lit(False)}
    rows = rows.with_columns(
        pl.lit(None, dtype).alias(name) for name, dtype in ROW_SCHEMA.items() if name not in rows.columns
    )
    is_empty = ~pl.col("text").str.contains(r"\S").fill_null(False)
    return rows.with_columns(
        *(pl.col(name).fill_null(default) for name, default in defaults.items()),
        pl.col("text").fill_null(""),
        pl.col("problem").fill_null(pl.when(is_empty).then(pl.lit("empty"))),
    ).select(pl.col(name).cast(dtype) for name, dtype in ROW_SCHEMA.items())


def concat_in_line_order(*rows: pl.DataFrame) -> pl.DataFrame:
    """Concatenate the frames `rows`, such as valid and unreadable ones, sorted by `line`."""
    non_empty = [frame for frame in rows if frame.height] or [rows[0]]
    if len(non_empty) == 1:
        return non_empty[0]
    return pl.concat(non_empty, how="diagonal_relaxed").sort("line", maintain_order=True)
