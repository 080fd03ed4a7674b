"""Tasks built from a corpus. Rows keep its splits, so no model is evaluated on its training text."""

import random
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import accumulate, takewhile
from typing import Any

import polars as pl
import regex

from tiwizi.charmodel.statistics import load_chat_spellings
from tiwizi.dataset_builders.synthetic.passages import Corpus, open_corpus
from tiwizi.dataset_builders.tasks.context import TaskContext
from tiwizi.dataset_builders.tasks.examples import (
    Example,
    TaskResult,
    build_messages,
    compute_split_sizes,
    sample_splits,
    sort_by_hash,
)
from tiwizi.dataset_builders.tasks.recipe import Continuation, CorpusTask, Spelling, Translation, WhatIs
from tiwizi.errors import TiwiziError
from tiwizi.sentences import compile_boundary_pattern, ends_sentence, split_sentences

MIN_PROMPT_CHARACTERS = 40
MIN_ANSWER_CHARACTERS = 60
_CLAUSE_BOUNDARY = regex.compile(r"(?<=[,;:،؛]) ")
# A digit for a letter, what a lost heading, list or template leaves behind, and two sentences run together.
_ARTIFACT = regex.compile(r"=|\d\p{Ll}{3}|\p{Ll}\d|[:,;] ?[.,]|\( ?[,;)]|\p{Ll}{2}[.,!?]?\p{Lu}")
_VARIABLE_TEXT = regex.compile(r"\([^)]*\)|\p{Lu}[\w'-]*|[^\p{L} ]")
MIN_DESCRIPTION_CHARACTERS = 40
MAX_ROWS_PER_TEMPLATE = 3
"""More would teach a model to answer any name with a place and a made-up population."""
_TEXT = pl.col("text")
Record = Mapping[str, Any]


def _is_balanced(text: str) -> bool:
    """Tell whether every quotation mark and bracket in `text` is paired."""
    return text.count('"') % 2 == 0 and all(
        text.count(left) == text.count(right) for left, right in ("«»", "“”", "()")
    )


def extract_leading_sentences(paragraph: str, max_characters: int) -> str:
    """Return the longest run of clean first sentences of `paragraph` within `max_characters`, or ""."""
    clean = takewhile(lambda sentence: not _ARTIFACT.search(sentence), split_sentences(paragraph))
    prefixes = takewhile(lambda text: len(text) <= max_characters, accumulate(clean, "{} {}".format))
    return max((text for text in prefixes if ends_sentence(text) and _is_balanced(text)), default="")


def split_passage(paragraph: str, max_characters: int) -> tuple[str, str] | None:
    """Split the leading sentences of `paragraph` into prompt and answer, between sentences or clauses."""
    text = extract_leading_sentences(paragraph, max_characters)
    for boundary in (compile_boundary_pattern(), _CLAUSE_BOUNDARY):
        candidates = [(text[: match.start()], text[match.end() :]) for match in boundary.finditer(text)]
        valid = [
            (first, rest)
            for first, rest in candidates
            if len(first) >= MIN_PROMPT_CHARACTERS
            and len(rest) >= MIN_ANSWER_CHARACTERS
            and _is_balanced(first)
        ]
        if valid:
            # The answer is what is trained on, so it gets the larger part.
            return min(valid, key=lambda parts: abs(2 * len(parts[0]) - len(parts[1])))
    return None


def extract_template(description: str, title: str) -> str:
    """Return `description` without `title`, names and numbers. Bot-generated stubs then become equal."""
    return " ".join(_VARIABLE_TEXT.sub(" ", description.replace(title, " ")).split())


def _build_example(corpus: Corpus, row: Record, prompt: str, answer: str, language: str) -> Example:
    messages, source = build_messages(prompt, answer), corpus.find_source(row)
    return Example(messages, language, row["split"], source, row["url"], row["author"])


def _open_corpus(task: CorpusTask, context: TaskContext, config: str = "default") -> Corpus:
    recipe = context.recipe
    return open_corpus(
        str(recipe.corpus),
        context.profile,
        task.sources,
        task.config or config,
        publishable_only=recipe.publishable_only,
    )


def build_translation(task: Translation, context: TaskContext) -> TaskResult:
    """Each sampled sentence pair gives an example in each direction."""
    corpus = _open_corpus(task, context, f"parallel_{task.language}")
    render_from_other = context.build_renderer(task, "translation-from", "text", other_language=task.language)
    render_to_other = context.build_renderer(
        task, "translation-to", "text", other_language=task.language, answer_in_other=True
    )
    text_length, translation_length = _TEXT.str.len_chars(), pl.col("translation").str.len_chars()
    translation_key = pl.col("translation").str.to_lowercase().str.replace_all(r"\W", "")
    # The corpus keeps variants of a sentence together, but not two wordings of one foreign sentence.
    leaks = (pl.col("split") != "train") & (pl.col("split").n_unique().over(translation_key) > 1)
    reason = (
        pl.when(text_length + translation_length > task.max_characters)
        .then(pl.lit("too long"))
        .when(
            (text_length > 3 * translation_length + 10)
            | (translation_length > 3 * text_length + 10)
            | _TEXT.eq(pl.col("translation"))
        )
        .then(pl.lit("not a translation"))
        .when(leaks)
        .then(pl.lit("translation is in another split"))
    )
    pairs = corpus.rows.with_columns(reason=reason).collect()
    examples = []
    valid_pairs, pair_count = pairs.filter(pl.col("reason").is_null()), max(1, task.rows // 2)
    for row in sample_splits(
        valid_pairs, pl.col("id"), task.label, pair_count, context.recipe.held_out
    ).to_dicts():
        examples += [
            _build_example(
                corpus, row, render_from_other(text=row["translation"]), row["text"], context.language
            ),
            _build_example(corpus, row, render_to_other(text=row["text"]), row["translation"], task.language),
        ]
    return TaskResult(examples, corpus.release, Counter(pairs["reason"].drop_nulls()))


def _is_clean(context: TaskContext) -> pl.Expr:
    """Match text that starts a sentence, and has no letter outside the alphabet."""
    letters = "".join(f"\\x{{{ord(letter):x}}}" for letter in context.profile.letters)
    starts = ~_TEXT.str.contains(r"^[\p{Ll},.;:)»]")
    return starts & _TEXT.str.to_lowercase().str.contains(rf"^[{letters}\d\s\p{{P}}\u200c]+$")


def _sample_answers[T](
    candidates: pl.DataFrame, extract: Callable[[Record], T | None], task: CorpusTask, context: TaskContext
) -> tuple[list[tuple[Record, T]], int]:
    """Apply `extract` to `candidates` in hash order until each split is full. Also count its failures."""
    remaining = compute_split_sizes(task.rows, context.recipe.held_out)
    results, skipped_count = list[tuple[Record, T]](), 0
    for row in sort_by_hash(candidates, pl.col("id"), task.label).iter_rows(named=True):
        if not remaining[row["split"]]:
            continue
        if answer := extract(row):
            remaining[row["split"]] -= 1
            results.append((row, answer))
        else:
            skipped_count += 1
    return results, skipped_count


def _apply_chat_spelling(
    text: str, chat_spellings: Mapping[str, list[str]], letters: "regex.Pattern[str]"
) -> str:
    """Respell `text` as in chat, with one of the `chat_spellings` for each of `letters` throughout."""
    generator = random.Random(text)
    choices = {
        letter: spellings[int(generator.random() * len(spellings))]
        for letter, spellings in chat_spellings.items()
    }
    typed = letters.sub(lambda match: choices[match[0]], text.lower())
    typed = regex.sub(r"(?<=\w)-(?=\w)", " " if generator.random() < 0.4 else "", typed)
    return typed.removesuffix(".") if generator.random() < 0.7 else typed


def build_spelling(task: Spelling, context: TaskContext) -> TaskResult:
    """The prompt gives a sentence in chat spelling, and the answer is the original."""
    if not (chat_spellings := load_chat_spellings(context.profile)):
        raise TiwiziError(f"the profile of {context.profile.name} has no 'chat_spelling'")
    corpus = _open_corpus(task, context)
    render_prompt = context.build_renderer(task, "spelling", "text")
    letters = regex.compile(r"\L<letters>", letters=list(chat_spellings))
    # Without a letter that chat lacks, or a hyphen, there would be nothing to repair.
    is_respellable = _TEXT.str.to_lowercase().str.contains_any([*context.profile.chat_spelling, "-"])
    has_valid_length = _TEXT.str.count_matches(" ").is_between(2, 40) & (
        2 * _TEXT.str.len_chars() <= task.max_characters
    )
    candidates = corpus.rows.filter(has_valid_length & is_respellable & _is_clean(context)).collect()
    sentences, _ = _sample_answers(
        candidates, lambda row: extract_leading_sentences(row["text"], task.max_characters), task, context
    )
    examples = [
        _build_example(
            corpus,
            row,
            render_prompt(text=_apply_chat_spelling(text, chat_spellings, letters)),
            text,
            context.language,
        )
        for row, text in sentences
    ]
    return TaskResult(examples, corpus.release)


def build_continuation(task: Continuation, context: TaskContext) -> TaskResult:
    """Prompt and answer are from one paragraph: after deduplication, adjacent rows may be unrelated."""
    corpus = _open_corpus(task, context)
    render_prompt = context.build_renderer(task, "continuation", "text")
    is_long = _TEXT.str.len_chars() > MIN_PROMPT_CHARACTERS + MIN_ANSWER_CHARACTERS
    paragraphs = corpus.rows.filter(is_long).with_columns(_TEXT.str.split("\n")).explode("text")
    paragraphs = paragraphs.filter(is_long & _is_clean(context) & _TEXT.str.contains(r"\p{P} "))
    candidates = paragraphs.with_columns(id=_TEXT).unique("id", keep="first", maintain_order=True).collect()
    passages, _ = _sample_answers(
        candidates, lambda row: split_passage(row["text"], task.max_characters), task, context
    )
    examples = [
        _build_example(corpus, row, render_prompt(text=first), rest, context.language)
        for row, (first, rest) in passages
    ]
    return TaskResult(examples, corpus.release)


def build_what_is(task: WhatIs, context: TaskContext) -> TaskResult:
    """The prompt gives an article's title, and the answer is its lead, unless that is a list or a stub."""
    corpus = _open_corpus(task, context)
    render_prompt = context.build_renderer(task, "what-is", "title")
    is_article = (
        pl.lit(True) if task.sources else pl.col("url").str.contains(r"^https?://[\w.-]+\.wikipedia\.org/")
    )
    articles = corpus.rows.filter(is_article).with_columns(_TEXT.str.extract(r"^(.*)")).collect()
    titles = context.normalizer.column(articles["document"])
    subject = pl.col("document").str.replace(r" \(.*\)$", "").str.to_lowercase()
    start = _TEXT.str.head(subject.str.len_chars() + 60).str.to_lowercase()
    describes = start.str.contains(subject, literal=True) & subject.str.contains(r"\p{L}")
    # Two dumps of a wiki may hold the same article, edited.
    candidates = (
        articles.with_columns(document=titles)
        .filter(describes)
        .filter(pl.col("document").is_first_distinct())
    )
    templates = Counter[str]()

    def extract_description(row: Record) -> str | None:
        text = extract_leading_sentences(row["text"], task.max_characters)
        templates[template := extract_template(text, row["document"])] += 1
        return (
            text
            if len(text) >= MIN_DESCRIPTION_CHARACTERS and templates[template] <= MAX_ROWS_PER_TEMPLATE
            else None
        )

    described, skipped_count = _sample_answers(candidates, extract_description, task, context)
    examples = [
        _build_example(corpus, row, render_prompt(title=row["document"]), text, context.language)
        for row, text in described
    ]
    dropped = {
        "opening is no description": articles.height - candidates.height,
        "stub or list": skipped_count,
    }
    return TaskResult(examples, corpus.release, +Counter(dropped))
