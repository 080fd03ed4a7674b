"""Reads the test sets: held-out text and conversations, parallel text and prompts."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tiwizi.charmodel.identify import load_identifier
from tiwizi.chat_format import Chat, find_conversation_error, has_messages, normalize_messages
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.evaluation.recipe import DataSource, ParallelFiles
from tiwizi.inputs import open_dataset
from tiwizi.normalize import Normalizer
from tiwizi.profiles import Profile
from tiwizi.recipes import make_location_portable
from tiwizi.tables import TABLE_SUFFIXES, read_table
from tiwizi.textfiles import read_lines, strip_compression_suffix

PROMPTS_FILENAME = "eval-prompts.txt"
PROMPT_COLUMNS = ("prompt", "instruction", "question", "text")
BUILTIN_PROMPTS_NAME = "Tiwizi's prompts"
FEW_SHOT_COUNT = 3
LANGUAGE_BY_CODE = {
    **dict.fromkeys(("en", "eng"), "English"),
    **dict.fromkeys(("fr", "fra"), "French"),
    **dict.fromkeys(("ar", "ara", "arb"), "Arabic"),
}


@dataclass(frozen=True)
class TextSet:
    name: str
    texts: list[str]
    private: bool = False


@dataclass(frozen=True)
class ConversationSet:
    name: str
    turns: list[tuple[Chat, str]]
    """For each assistant message: the messages before it, and its text."""
    private: bool
    prompts: TextSet
    """The first user message of each conversation that is answered in the evaluated language."""


@dataclass(frozen=True)
class TranslationSet:
    """One direction of a parallel corpus, as `(source, reference)` pairs."""

    name: str
    source_language: str
    target_language: str
    pairs: list[tuple[str, str]]
    examples: list[tuple[str, str]]
    """Few-shot examples for base models. They are never scored."""


@dataclass(frozen=True)
class Sampler:
    limit: int
    seed: int

    def __call__[T](self, name: str, rows: Sequence[T]) -> tuple[str, list[T]]:
        """Return `name`, with the sample size if `rows` were subsampled, and at most `limit` of `rows`."""
        if not rows:
            raise TiwiziError(f"{name} has no rows to score")
        if len(rows) <= self.limit:
            return name, list(rows)
        indexes = sorted(random.Random(self.seed).sample(range(len(rows)), self.limit))
        return f"{name} ({self.limit} of {len(rows)})", [rows[index] for index in indexes]


def get_set_name(location: str) -> str:
    """Return the display name of `location`. A name like `test.tsv` gets its directory (not $HOME)."""
    path = Path(location)
    is_generic = path.is_file() and path.stem.lower() in ("train", "dev", "validation", "test")
    directory = path.resolve().parent
    if is_generic and directory != Path.home():
        return f"{directory.name}/{path.name}"
    return make_location_portable(location)


def _get_suffix(path: Path) -> str:
    return strip_compression_suffix(path).suffix.lower()


def read_named_table(
    source: DataSource, expected_columns: Sequence[str]
) -> tuple[str, pl.DataFrame, set[str]]:
    """Return the display name of `source`, its table, and the names of its private inputs."""
    path, name = Path(source.location), get_set_name(source.location)
    if path.is_file():
        table = read_table(path, expected_columns)
        # A score on part of a set would be reported as the complete set's, so only a title may be skipped.
        invalid_rows = table.unreadable.filter(pl.col("problem") != "above the header")
        if len(invalid_rows):
            line, problem = invalid_rows.select("line", "problem").row(0)
            raise TiwiziError(f"{path}, line {line}: {problem}")
        return name, table.frame, set()
    if not path.exists() and _get_suffix(path) in {*TABLE_SUFFIXES, ".txt", ".devtest"}:
        raise TiwiziError(f"{path}: no such file")
    dataset = open_dataset(source.location, source.config)
    split = source.split or next((split for split in ("test", "validation") if split in dataset.splits), None)
    if split is None:
        raise TiwiziError(f"{name} has no test or validation split: name one with 'split' in a recipe")
    if split not in dataset.splits:
        raise TiwiziError(f"{name} has no split '{split}'; {suggest_choice(split, dataset.splits)}")
    private_sources = {parent.name for parent in dataset.inputs if parent.private}
    name = " ".join(filter(None, [name, source.config, split]))
    return name, dataset.splits[split].collect(), private_sources


def read_dataset_revisions(sources: Sequence[DataSource]) -> dict[str, str]:
    """Return the revision of each dataset among `sources`, by the prefix of its test sets' names."""
    revisions = {}
    for source in sources:
        if not Path(source.location).is_file():
            prefix = " ".join(filter(None, [get_set_name(source.location), source.config, source.split]))
            revisions[prefix] = open_dataset(source.location, source.config).inputs[0].revision
    return revisions


def read_held_out_table(source: DataSource) -> tuple[str, pl.DataFrame, set[str]]:
    """Return the name, table and private inputs of `source`. A text file gives one `text` row per line."""
    path = Path(source.location)
    if path.is_file() and _get_suffix(path) not in TABLE_SUFFIXES:
        table = pl.DataFrame({"text": read_lines(path)}, {"text": pl.String})
        return get_set_name(source.location), table, set()
    name, table, private_sources = read_named_table(source, ["text", "messages"])
    table = normalize_messages(table.lazy()).collect()
    # A file's `source` column may have any number of values, with unknown privacy.
    return name, table.drop("source", strict=False) if path.is_file() else table, private_sources


def read_text_sets(source: DataSource, profile: Profile) -> list[TextSet]:
    """Read the held-out text of `source`, as `split_by_source` returns it."""
    return split_by_source(*read_held_out_table(source), profile)


def split_by_source(
    name: str, table: pl.DataFrame, private_sources: set[str], profile: Profile
) -> list[TextSet]:
    """Return the normalized text of `table` as one set, followed by a set per source if it has several."""
    if "text" not in table.columns:
        try:
            contents = pl.col("messages").list.eval(pl.element().struct["content"])
            table = table.with_columns(text=contents.list.join("\n"))
        except pl.exceptions.PolarsError:
            raise TiwiziError(
                f"{name} has no column 'text', nor 'messages' as 'tiwizi curate' writes them; "
                f"it has {', '.join(table.columns)}"
            ) from None
    texts = Normalizer(profile).column(table["text"].cast(pl.String).fill_null(""))
    table = table.with_columns(text=texts).filter(pl.col("text").str.strip_chars() != "")
    text_sets = [TextSet(name, table["text"].to_list(), bool(private_sources))]
    if "source" in table.columns and table["source"].n_unique() > 1:
        groups = table.sort("source", maintain_order=True).group_by("source", maintain_order=True)
        for (source,), rows in groups:
            text_sets.append(TextSet(f"{name}: {source}", rows["text"].to_list(), source in private_sources))
    return text_sets


def parse_conversation_set(
    name: str, table: pl.DataFrame, private: bool, profile: Profile, sample: Sampler
) -> ConversationSet:
    """Sample the valid `messages` of `table`. They are not normalized, because `sft` trains on them as is."""
    rows = table.to_dicts() if has_messages(table.schema) else []
    rows = [row for row in rows if _is_scorable(row["messages"] or [])]
    if not rows:
        raise TiwiziError(
            f"{name}: 'messages' is not a list of 'role' and 'content' with an answer; "
            "'tiwizi curate' converts other formats"
        )
    if unusable_count := table.height - len(rows):
        name = f"{name}, less {unusable_count} unusable"
    name, rows = sample(name, rows)
    turns = [
        (row["messages"][:index], message["content"].strip())
        for row in rows
        for index, message in enumerate(row["messages"])
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    language_codes = (None, profile.code, profile.code.partition("_")[0])
    prompts = [
        next(message["content"] for message in row["messages"] if message["role"] == "user")
        for row in rows
        if row.get("language") in language_codes
    ]
    return ConversationSet(name, turns, private, TextSet(name, prompts, private))


def _is_scorable(chat: Chat) -> bool:
    return (
        not find_conversation_error(chat)
        and next(message["role"] for message in chat if message["role"] != "system") == "user"
    )


def read_translation_sets(
    files: ParallelFiles, profile: Profile, sample: Sampler, *, normalize: bool = True
) -> list[TranslationSet]:
    """Return both translation directions of `files`, with the evaluated language as the source first."""
    texts, translations = read_aligned_lines(Path(files.own), Path(files.other))
    normalizer = Normalizer(profile)
    texts = list(map(normalizer, texts)) if normalize else texts
    if identifier := load_identifier(profile):
        own_count, other_count = (
            identifier.identify(normalizer.column(pl.Series(lines, dtype=pl.String)))["keep"].sum()
            for lines in (texts, translations)
        )
        if other_count > own_count:
            raise TiwiziError(f"{files.other} is the {profile.name} file: name it first")
    own, other = profile.name, files.other_language or _infer_language_name(Path(files.other))
    pairs = list(zip(texts, translations, strict=True))
    if len(pairs) <= FEW_SHOT_COUNT:
        raise TiwiziError(f"{files.own} needs over {FEW_SHOT_COUNT} lines: that many are few-shot examples")
    # Short examples fit in a small context, but the shortest tenth are uninformative.
    by_length = sorted(range(len(pairs)), key=lambda index: len(texts[index]))
    example_indexes = by_length[len(pairs) // 10 :][:FEW_SHOT_COUNT]
    examples = [pairs[index] for index in example_indexes]
    pairs = [pair for index, pair in enumerate(pairs) if index not in example_indexes]
    name, pairs = sample(get_set_name(files.own), pairs)
    return [
        TranslationSet(f"{name}, {own} to {other}", own, other, pairs, examples),
        TranslationSet(f"{name}, {other} to {own}", other, own, _swap_pairs(pairs), _swap_pairs(examples)),
    ]


def read_aligned_lines(first_path: Path, second_path: Path) -> tuple[list[str], list[str]]:
    """Return the lines of two line-aligned files, without the pairs in which either line is blank."""
    first, second = ([line.strip() for line in read_lines(path)] for path in (first_path, second_path))
    for lines in (first, second):
        while lines and not lines[-1]:
            lines.pop()
    if len(first) != len(second):
        raise TiwiziError(
            f"{first_path} has {len(first)} lines and {second_path} has {len(second)}: "
            "they must be aligned line by line"
        )
    pairs = [pair for pair in zip(first, second, strict=True) if all(pair)]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _swap_pairs(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(target, source) for source, target in pairs]


def _infer_language_name(path: Path) -> str:
    for code in reversed(re.split("[^a-z]+", path.name.lower())):
        if code in LANGUAGE_BY_CODE:
            return LANGUAGE_BY_CODE[code]
    raise TiwiziError(
        f"cannot infer the language of {path}: add its English name, as in --parallel OWN OTHER Spanish"
    )


def read_prompts(path: Path) -> list[str]:
    """Return the lines of the text file `path`, or a table's prompt column joined with its `input` column."""
    if _get_suffix(path) not in TABLE_SUFFIXES:
        return [line.strip() for line in read_lines(path) if line.strip() and not line.startswith("# ")]
    name, table, _ = read_named_table(DataSource(location=str(path)), [*PROMPT_COLUMNS, "input"])
    column = next((column for column in PROMPT_COLUMNS if table.schema.get(column) == pl.String), None)
    if column is None:
        raise TiwiziError(f"{name} needs a text column named one of {', '.join(PROMPT_COLUMNS)}")
    parts = pl.col(column, "^input$").cast(pl.String).str.strip_chars().replace("", None)
    prompts = table.select(pl.concat_str(parts, separator="\n\n", ignore_nulls=True)).to_series()
    return list(filter(None, prompts))


def load_builtin_prompts(profile: Profile) -> list[str]:
    """Return the evaluation prompts in the directory of `profile`, or else its example prompts."""
    path = profile.directory / PROMPTS_FILENAME
    return read_prompts(path) if path.is_file() else profile.example_prompts
