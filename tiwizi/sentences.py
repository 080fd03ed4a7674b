"""Sentence-ending punctuation, and the sentence-boundary rules built on it.

Each script has its own code points for these marks, so one set serves every language.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

import regex

if TYPE_CHECKING:
    import numpy as np
    import polars as pl

STRONG_TERMINATORS = ".!?؟۔።。।"
"""Full stops and question and exclamation marks. Safe in a character class of `re`, `regex` and Polars."""
TERMINATORS = STRONG_TERMINATORS + "…"
"""Also the ellipsis, which often marks a pause inside a sentence."""

_ABBREVIATION = r"\b(?:\p{Lu}|(?![AEIOU])\p{Lu}(?![aeiou])\p{Ll})"
_TERMINAL_PUNCTUATION = regex.compile(rf'[{TERMINATORS}:][ »”")]*\d{{0,2}}$')
_MARKDOWN_SEGMENT = regex.compile(
    rf"(?s)(```.*?(?:```|$))|(?:(?!```)[^\n]).*?(?:[{STRONG_TERMINATORS}]+(?=\s|$)|(?=\n|```|$))|\n"
)


@cache
def compile_boundary_pattern(terminators: str = TERMINATORS) -> regex.Pattern[str]:
    """Return a pattern for the space between two sentences, the first ending in one of `terminators`.

    It does not match after an initial or a title of two consonants ("Dr."), or before a lowercase letter
    or closing punctuation, where the sentence around a quotation continues.
    """
    # `\K` instead of a lookbehind lets the search skip to the next terminator.
    return regex.compile(rf'[{terminators}](?: ?»|[”"])?\K (?=[^\p{{Ll}}»”!?.,;:)])(?<!{_ABBREVIATION}\. )')


def split_sentences(paragraph: str, terminators: str = TERMINATORS) -> list[str]:
    """Split `paragraph` into sentences. Joining them with one space restores it."""
    return compile_boundary_pattern(terminators).split(paragraph)


def split_sentence_column(texts: "pl.Series") -> tuple["np.ndarray", "pl.Series"]:
    """Return the index in `texts` of each of their sentences, and the sentences. A line break ends one."""
    indexes = texts.str.contains(rf'[{TERMINATORS}][»”"]? \P{{Ll}}').arg_true()
    if len(indexes):
        # By default, `regex` releases and reacquires the GIL for every match.
        replace = partial(compile_boundary_pattern().sub, "\n", concurrent=False)
        texts = texts.clone().scatter(indexes, list(map(replace, texts.gather(indexes))))
    return _explode_lines(texts)


def split_clause_column(texts: "pl.Series") -> tuple["np.ndarray", "pl.Series"]:
    """Like `split_sentence_column`, but split after every terminator and colon, whatever follows it.

    Editions that differ in capitals or quotation marks have different sentences, but the same clauses.
    """
    return _explode_lines(texts.str.replace_all(rf'([{TERMINATORS}:](?: ?[»”"]\.?)*) ', "$1\n"))


def _explode_lines(texts: "pl.Series") -> tuple["np.ndarray", "pl.Series"]:
    import numpy as np

    lines = texts.str.split("\n")
    return np.repeat(np.arange(len(texts)), lines.list.len()), lines.explode()


def tabulate_sentences(texts: "pl.Series", *, clauses: bool = False) -> "pl.DataFrame":
    """Return the `text` of each sentence or clause, with the index of its `row` in `texts` and its `line`."""
    rows, lines = _explode_lines(texts)
    line_indexes, parts = (split_clause_column if clauses else split_sentence_column)(lines)
    return parts.to_frame("text").with_columns(row=rows[line_indexes], line=line_indexes)


def join_sentence_table(sentences: "pl.DataFrame", row_count: int) -> "pl.Series":
    """Invert `tabulate_sentences` for `row_count` texts. One with no row in `sentences` is empty."""
    import polars as pl

    for columns, separator in ((["row", "line"], " "), (["row"], "\n")):
        sentences = sentences.group_by(columns, maintain_order=True).agg(pl.col("text").str.join(separator))
    return pl.repeat("", row_count, eager=True).scatter(sentences["row"], sentences["text"])


def ends_sentence(text: str, terminators: str = TERMINATORS) -> bool:
    """Return whether `text` ends in one of `terminators`, with at most one closing quotation mark."""
    return bool(regex.search(rf'[{terminators}] ?[»”"]?$', text))


def has_terminal_punctuation(line: str) -> bool:
    """Return whether a paragraph can end with the printed `line`.

    Unlike `ends_sentence`, this accepts a colon, closing brackets and a trailing footnote number.
    """
    return bool(_TERMINAL_PUNCTUATION.search(line))


def split_markdown(text: str) -> Iterator[tuple[str, bool]]:
    """Yield `(segment, is_code)` for each sentence, line break and fenced code block of `text`.

    The segments concatenate to `text`. Case is ignored, since generated text is not reliably capitalized.
    """
    for match in _MARKDOWN_SEGMENT.finditer(text):
        yield match[0], bool(match[1])
