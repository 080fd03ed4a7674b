"""Reads text files, Word documents and PDFs, decoding legacy fonts and joining hard-wrapped lines."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tiwizi.dataset_builders.docx import CELL_END, read_document_text
from tiwizi.dataset_builders.pdf.datatypes import UNSOLVED, Book, Passage
from tiwizi.dataset_builders.pdf.glossary import extract_text_entries, find_entry_candidates
from tiwizi.dataset_builders.pdf.legacy_text import (
    SAMPLE_LENGTH,
    decode_legacy_passages,
    decode_text,
    looks_legacy,
)
from tiwizi.dataset_builders.readers.parts import Part, ReadOptions, concat_in_line_order
from tiwizi.sentences import STRONG_TERMINATORS, TERMINATORS
from tiwizi.tables.table import split_lines
from tiwizi.textfiles import read_text_blocks
from tiwizi.utils.logging import logger

MAX_BOOK_CHARACTERS = 1_500_000
"""A longer file is a collection, and its lines may go to different splits."""

_SAMPLE_CHARACTERS = 12_000
_MIN_PROSE_WIDTH = 40
_MIN_FILL_RATIO = 0.7
"""Of the page width. Letters differ in width, so the character count of a full line varies."""
_LINE_TERMINATORS = TERMINATORS + ':»"'
_INNER_BOUNDARY = re.compile(rf"[{STRONG_TERMINATORS}] +\w")
_FINAL_TERMINATOR = rf"[{TERMINATORS}]\W*$"
_LEADING_DASH, _LEADING_LOWERCASE = r"^\s*[–—-]", r"^\s*\p{Ll}"

_SAMPLE_LINES = 300

MIN_DECODED_FRACTION = 0.005
_is_legacy_keystroke = re.compile(r"[^\d\s\u0300-\u1fff\ufb50-\ufeff]").fullmatch
_BOOK_SCHEMA = pl.Schema(
    {
        "text": pl.String,
        "line": pl.UInt32,
        "problem": pl.String,
        "kind": pl.String,
        "ocr_confidence": pl.Float32,
        "translation": pl.String,
        "translation_language": pl.String,
    }
)


def read_plain(part: Part) -> Iterator[pl.DataFrame]:
    for first_line, block in read_text_blocks(part.path, part.options.encoding):
        yield parse_text_block(block, first_line, part)


def parse_text_block(block: str, first_line: int, part: Part) -> pl.DataFrame:
    """Return the rows of the text `block`, decoded and unwrapped if needed, numbered from `first_line`."""
    lines = split_lines(block, first_line)
    if part.options.format == "chat":
        return _parse_prose(lines, block, first_line, part)
    if (decoded := _decode_legacy_block(block, first_line, part)) is not None:
        return decoded
    lines = decode_legacy_cells(lines, part)
    texts = lines["text"]
    if find_entry_candidates(texts.filter(texts != "")).any() and (
        entries := extract_text_entries(prose := texts.to_list(), part.profile)
    ):
        rows = _parse_prose(lines.with_columns(text=pl.Series(prose)), "\n".join(prose), first_line, part)
        return concat_in_line_order(rows, convert_book(Book(part.name, entries), first_line))
    return _parse_prose(lines, block, first_line, part)


def _parse_prose(lines: pl.DataFrame, block: str, first_line: int, part: Part) -> pl.DataFrame:
    """Return `lines`, the decoded lines of `block`, as paragraphs if they are hard-wrapped."""
    if part.format == "word":
        # Tabs stay until normalization, because they separate the fields of some chats.
        lines = lines.with_columns(pl.col("text").str.replace_all(CELL_END, "", literal=True))
    is_wrapped = is_hard_wrapped(block) if part.options.wrapped is None else part.options.wrapped
    if is_wrapped and part.options.format != "chat":
        return _unwrap_block(lines["text"].str.join("\n").item(), first_line, part)
    lines = lines.filter(pl.col("text").str.contains(r"\S"))
    may_be_book = first_line == 1 and len(block) <= MAX_BOOK_CHARACTERS
    return lines.with_columns(continuous=~is_sentence_list(pl.col("text")) if may_be_book else False)


def read_word(part: Part) -> Iterator[pl.DataFrame]:
    yield parse_text_block(read_document_text(part.path), 1, part)


def is_hard_wrapped(text: str) -> bool:
    """Return whether `text` has full lines that continue on the next, with sentence ends inside them."""
    # Sample the middle, since a book starts with titles and a table of contents.
    start = max(0, len(text) - _SAMPLE_CHARACTERS) // 2
    lines = [*filter(None, map(str.strip, text[start : start + _SAMPLE_CHARACTERS].split("\n")))]
    width = sorted(map(len, lines))[len(lines) * 9 // 10] if len(lines) > 3 else 0
    if width < _MIN_PROSE_WIDTH:
        return False
    unterminated = [
        line
        for line, below in pairwise(lines)
        if line[-1] not in _LINE_TERMINATORS and not below[0].isupper()
    ]
    continued_count = sum(len(line) >= _MIN_FILL_RATIO * width for line in unterminated)
    inner_boundary_count = sum(map(bool, map(_INNER_BOUNDARY.search, lines)))
    # Sentences without capitals and final punctuation also seem to continue, but vary in length.
    has_terminators = sum(line[-1] in _LINE_TERMINATORS for line in lines) >= 0.03 * len(lines)
    is_filled = continued_count >= (0.55 if has_terminators else 0.9) * len(unterminated)
    return is_filled and continued_count >= 0.25 * len(lines) and inner_boundary_count >= 0.04 * len(lines)


def is_sentence_list(lines: pl.Expr) -> pl.Expr:
    """Test whether `lines` are independent sentences. A sentence-split book has dialogue and fragments."""

    def compute_match_fraction(pattern: str) -> pl.Expr:
        return lines.str.contains(pattern).mean().fill_null(0)

    # A leading lowercase letter is no evidence in a file without capitals.
    has_capitals = compute_match_fraction(r"\p{Lu}") > 0.02
    return (
        (
            compute_match_fraction(_LEADING_DASH) + compute_match_fraction(_LEADING_LOWERCASE) * has_capitals
            < 0.02
        )
        & (compute_match_fraction(_INNER_BOUNDARY.pattern) < 0.25)
        & (compute_match_fraction(_FINAL_TERMINATOR) > 0.6)
    )


def read_pdfs(parts: Sequence[Part]) -> Iterator[pl.DataFrame]:
    """Yield a frame for each of `parts`, all of one source. An unreadable PDF is one rejected row."""
    from tiwizi.dataset_builders.pdf.books import decode_books

    first = parts[0]
    books = decode_books(
        [part.path.parent if part.companions else part.path for part in parts],  # Page images are one book.
        first.profile,
        workers=first.workers,
        **_get_decoding_options(first.options),
    )
    for part, book in zip(parts, books, strict=True):
        rows = convert_book(book)
        if rows.height and rows["problem"].is_not_null().all():
            logger.info(f"{part.name} gave no text: {_describe_main_loss(rows, book)}")
        yield rows


def _describe_main_loss(rows: pl.DataFrame, book: Book) -> str:
    """Return the problem of the whole `book`, or else the reason that covers the most pages of its `rows`."""
    if problem := next(
        (problem for problem in book.problems if not problem.page and problem.reason != "repaired"), None
    ):
        return problem.message
    losses = rows.group_by("problem").agg(pages=pl.col("line").n_unique(), rows=pl.len())
    reason, page_count, _ = losses.sort("pages", "rows", "problem").row(-1)
    details = (
        f" ({problem.message})" for problem in book.problems if problem.reason.replace("-", " ") == reason
    )
    return f"{reason} on {page_count:,} of {book.page_count:,} pages{next(details, '')}"


def _decode_legacy_block(text: str, first_line: int, part: Part) -> pl.DataFrame | None:
    """Return the decoded rows of `text`, numbered from `first_line`, or None if it is not legacy text."""
    if not looks_legacy(text, part.profile):
        return None
    return convert_book(_decode_part_text(text, part, unwrap=part.options.wrapped is not False), first_line)


def decode_legacy_cells(rows: pl.DataFrame, part: Part) -> pl.DataFrame:
    """Decode the legacy passages in the `text` of `rows`: a table's cells, or the lines of a text file."""
    is_table = part.format == "table"
    lines = cells = rows["text"].cast(pl.String).fill_null("")
    if is_table and cells.str.contains("\n", literal=True).any():
        lines = lines.str.split("\n").explode()
    decode = partial(_decode_part_text, part=part, unwrap=False)
    # `_decode_legacy_block` has already tested a text file as a whole.
    sample = lines.gather_every(len(lines) // _SAMPLE_LINES + 1) if is_table else lines.clear()
    if len(sample) and looks_legacy("\n".join(sample.str.head(SAMPLE_LENGTH)), part.profile):
        decoded = {passage.page - 1: passage.text for passage in decode("\n".join(lines)).passages}
    else:
        decoded = decode_legacy_passages(lines, part.profile, decode)
    if not decoded:
        return rows
    logger.info(f"{part.name}: decoded {len(decoded):,} lines from a legacy font")
    lines = lines.clone().scatter(list(decoded), list(decoded.values()))
    if len(lines) == len(cells):
        cells = lines
    else:
        row_indexes = np.repeat(np.arange(rows.height), cells.str.count_matches("\n", literal=True) + 1)
        replaced = pl.DataFrame({"row": row_indexes, "text": lines})
        cells = replaced.group_by("row", maintain_order=True).agg(pl.col("text").str.join("\n"))["text"]
    is_unsolved = cells.str.contains(UNSOLVED, literal=True) & (cells != rows["text"])
    return rows.with_columns(text=cells, problem=pl.when(is_unsolved).then(pl.lit("unsolved glyph")))


def _decode_part_text(text: str, part: Part, unwrap: bool) -> Book:
    return decode_text(
        text, part.profile, name=part.name, unwrap=unwrap, **_get_decoding_options(part.options)
    )


def _unwrap_block(text: str, first_line: int, part: Part) -> pl.DataFrame:
    """Return the paragraphs of the hard-wrapped `text` as rows, numbered from `first_line`."""
    from tiwizi.charmodel.model import has_model, load_model
    from tiwizi.dataset_builders.pdf.paragraphs import Dehyphenator, unwrap_lines

    lines = [line.strip() for line in text.split("\n")]
    model = load_model(part.profile) if has_model(part.profile) else None
    rows = convert_book(
        Book(part.name, unwrap_lines(lines, Dehyphenator(model, [*filter(None, lines)]))), first_line
    )
    # Wrapped text is prose, so a short line that leaves its sentence unfinished is not verse.
    paragraph = pl.col("text")
    is_continuation = paragraph.str.contains(r"^[\p{Ll},;:»]") & paragraph.shift().str.contains(
        r"[\p{L}\p{N},;:«]$"
    )
    runs = rows.group_by((~is_continuation).fill_null(True).cum_sum().alias("run"), maintain_order=True)
    return runs.agg(paragraph.str.join(" "), pl.exclude("text").first()).drop("run")


def _get_decoding_options(options: ReadOptions) -> dict[str, Any]:
    keys = Path(options.font_keys) if options.font_keys else None
    return {"keys": keys, "words": [Path(words) for words in options.word_lists]}


def convert_book(book: Book, first_line: int = 1) -> pl.DataFrame:
    """Return the passages, glossary pairs and problems of `book` as rows, numbered from `first_line`.

    For a PDF, `line` is the page number.
    """
    rows = pl.DataFrame(list(_iterate_book_rows(book)), schema=_BOOK_SCHEMA).sort("line", maintain_order=True)
    return rows.with_columns(
        pl.col("line").fill_null(1) + (first_line - 1),
        pl.col("problem").str.replace_all("-", " "),
        page=pl.col("line") if book.page_count else pl.lit(None, pl.UInt32),
        page_count=pl.lit(book.page_count, pl.UInt32),
        title=pl.lit(book.title, pl.String),
        decoding=pl.lit(_describe_decoding(book), pl.String),
        continuous=True,
    )


def _iterate_book_rows(book: Book) -> Iterator[dict[str, Any]]:
    for passage in book.list_solved_passages():
        row = _convert_passage(passage)
        for pair in passage.pairs:
            yield row | {
                "text": pair.term,
                "translation": pair.translation,
                "translation_language": pair.language,
            }
        if not passage.pairs:
            yield row | {"problem": "unpaired-entry" if passage.kind == "glossary" else None}
    held_back = book.held_back
    for rejected in held_back:
        yield _convert_passage(rejected) | {"problem": rejected.reason}
    reported = {(rejected.page, rejected.reason) for rejected in held_back}
    for problem in book.problems:
        if (problem.page, problem.reason) not in reported and problem.reason != "undecoded-font":
            yield {"text": problem.message, "line": problem.page, "problem": problem.reason}


def _convert_passage(passage: Passage) -> dict[str, Any]:
    return {
        "text": passage.text,
        "line": passage.page,
        "kind": passage.kind,
        "ocr_confidence": passage.confidence,
    }


def _describe_decoding(book: Book) -> str | None:
    """Return how the text of `book` was obtained, or None for a Unicode text file."""
    from_text_layer = [passage.confidence is None for passage in (*book.passages, *book.noise_pages)]
    counts: Counter[bool] = Counter()
    for entry in (entry for font in book.fonts for entry in font.entries):
        if entry.plaintext not in (None, entry.keystroke):
            counts[bool(_is_legacy_keystroke(entry.keystroke))] += entry.count
    # A Unicode book has a few decoded glyphs too, such as ligatures and bullets.
    min_count = MIN_DECODED_FRACTION * sum(font.count for font in book.fonts)
    is_legacy = counts[True] > min_count
    layer = "repaired text layer" if counts[False] > min_count else "text layer"
    methods = {
        layer: book.page_count and any(from_text_layer) and not is_legacy,
        "legacy font": is_legacy,
        "font keys": book.used_key,
        "OCR": not all(from_text_layer),
    }
    return ", ".join(method for method, is_used in methods.items() if is_used) or None
