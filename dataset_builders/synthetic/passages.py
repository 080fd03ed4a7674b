"""Opens a corpus with the terms of each row, and cuts it into the passages that ground generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import polars as pl
import regex

from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.inputs import open_dataset
from tiwizi.licenses import combine_licenses
from tiwizi.manifest import Input
from tiwizi.profiles import Profile
from tiwizi.sentences import split_sentences
from tiwizi.utils.files import hash_text

MIN_PASSAGE_CHARACTERS, TARGET_PASSAGE_CHARACTERS, MAX_PASSAGE_CHARACTERS = 300, 900, 2500
MIN_PROSE_LINE_CHARACTERS = 50
"""A document with a shorter mean line, or one that `build` split by row, is a list of unrelated sentences."""
MIN_LETTER_FRACTION = 0.7
"""Excludes tables of contents, indexes and bibliographies."""
MAX_PASSAGES = 200_000


@dataclass(frozen=True)
class Corpus:
    rows: pl.LazyFrame
    """Those of all splits, with a `split` column."""
    release: Input
    sources: list[Input]

    def find_source(self, row: Mapping[str, Any]) -> Input:
        """Return the input of `row`, under the row's own license. A source may have an input per license."""
        named = [source for source in self.sources if source.name == row["source"]]
        matching = [source for source in named if source.licence == row["licence"]] or named
        source = min(matching, key=lambda source: (source.publishable, not source.private))
        return source.model_copy(update={"licence": combine_licenses([source.licence, row["licence"]])})


def open_corpus(
    location: str,
    profile: Profile,
    source_names: Sequence[str],
    config: str = "default",
    *,
    publishable_only: bool,
) -> Corpus:
    """Open the rows of `config` from `source_names` (all if empty), in the language of `profile`."""
    opened = open_dataset(location, config, publishable_only=publishable_only)
    if opened.manifest is None or opened.manifest.kind != "corpus":
        raise TiwiziError(f"{location} is not a corpus: build one from it with 'tiwizi build'")
    if opened.language != profile.code:
        raise TiwiziError(f"{location} is in {opened.language}, not {profile.code}")
    names = {source.name for source in opened.manifest.inputs}
    selected_names = []
    for name in source_names:
        # `build` lists rows with terms of their own as `NAME (LICENSE)` or `NAME (private)`.
        pattern = regex.compile(rf"{regex.escape(name)}(?: \([\w., -]+\))?")
        if not (matches := list(filter(pattern.fullmatch, names))):
            raise TiwiziError(f"the corpus has no source '{name}'; {suggest_choice(name, names)}")
        selected_names += matches
    rows = pl.concat(split.with_columns(split=pl.lit(name)) for name, split in opened.splits.items())
    rows = rows.filter(pl.col("source").is_in(selected_names)) if source_names else rows
    return Corpus(rows, opened.inputs[0], opened.manifest.inputs)


class Passage(NamedTuple):
    text: str
    split: str
    source: Input
    attribution: dict[str, str]

    @property
    def id(self) -> str:
        return hash_text(self.text)[:16]


def extract_passages(corpus: Corpus, *, joins_short_lines: bool, publishable_only: bool) -> list[Passage]:
    """Return passages of consecutive lines of one document and split, in a stable pseudo-random order.

    `joins_short_lines` treats every document as connected text. `publishable_only` also omits the rows of a
    private or gated repository.
    """
    terms, length = ["source", "licence", "split", "url", "author"], pl.col("text").str.len_chars()
    is_prose = (length.mean() >= MIN_PROSE_LINE_CHARACTERS) & (pl.col("split").n_unique() == 1)
    is_connected = pl.lit(joins_short_lines) | is_prose.over("source", "document")
    run = pl.struct(*terms, "document", row=pl.when(~is_connected).then("id")).rle_id()
    text = pl.col("text")
    records = (
        corpus.rows.with_columns(run=run, text=text.str.split("\n"))
        .explode("text", empty_as_null=False)
        .with_columns(part=((length.cum_sum() - length) // TARGET_PASSAGE_CHARACTERS).over("run"))
        .group_by("run", "part")
        .agg(text.str.join("\n").str.strip_chars(), pl.col("id", *terms).first())
        .filter(
            length >= MIN_PASSAGE_CHARACTERS,
            text.str.count_matches(r"[\p{L}\p{M}]") >= MIN_LETTER_FRACTION * length,
        )
        # Row ids are hashes.
        .sort(pl.col("part").rank("dense").over("id"), "id")
        .head(MAX_PASSAGES)
        .collect()
    )
    sources = {
        (row["source"], row["licence"]): corpus.find_source(row)
        for row in records.select("source", "licence").unique().to_dicts()
    }
    passages = (
        Passage(
            _truncate_passage(row["text"]),
            row["split"],
            sources[row["source"], row["licence"]],
            {name: row[name] for name in ("url", "author") if row[name]},
        )
        for row in records.iter_rows(named=True)
    )
    return [
        passage
        for passage in passages
        if passage.text and (passage.source.publishable or not publishable_only)
    ]


def _truncate_passage(text: str) -> str:
    if len(text) <= MAX_PASSAGE_CHARACTERS:
        return text
    prefixes = accumulate(split_sentences(text[: 2 * MAX_PASSAGE_CHARACTERS]), "{} {}".format)
    return max(takewhile(lambda prefix: len(prefix) <= MAX_PASSAGE_CHARACTERS, prefixes), key=len, default="")
