"""Extending a BPE vocabulary: more merges over the base's tokens, ranked after its own.

Every existing merge still comes first, so no text takes more tokens than before and decoding is unchanged.
`add_tokens` guarantees neither.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import polars as pl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tiwizi.errors import TiwiziError

# The trainer starts from characters, so each base token is written as one character from here on.
FIRST_PLACEHOLDER_CODE_POINT = 0x10000
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
WORD_START = "\u2581"
# A few merges spell a token that exists, and are passed over.
EXTRA_MERGE_COUNT = 256
MIN_FREQUENCY = 2


@dataclass(frozen=True)
class ExtendedBpe:
    tokenizer: Tokenizer
    pieces: dict[int, list[int]]
    """For the id of each new token, the base's ids for the same text."""


def continue_bpe(base: Tokenizer, counts: Mapping[str, int], add: int) -> ExtendedBpe:
    """Add at most `add` tokens to `base`. `counts` has words as they occur, each with its leading space."""
    content = json.loads(base.to_str())
    model = content["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise TiwiziError(f"only a byte-level or SentencePiece BPE can be extended; this is {model['type']}")
    vocabulary: dict[str, int] = model["vocab"]
    # Special tokens are numbered from the end of the vocabulary, unless they are in it.
    vocabulary |= {token["content"]: token["id"] for token in content["added_tokens"]}
    first_id = max(vocabulary.values()) + 1
    pieces: dict[int, list[int]] = {}

    def append(token: str, old_ids: list[int]) -> None:
        vocabulary[token] = first_id + len(pieces)
        pieces[vocabulary[token]] = old_ids

    for letter in _find_missing_letters(model, counts)[:add]:
        append(letter, [piece.id for piece in base.model.tokenize(letter)])
    with_letters = Tokenizer.from_str(json.dumps(content)) if pieces else base

    for left, right in _learn_merges(_count_token_runs(with_letters, counts), add + EXTRA_MERGE_COUNT):
        if len(pieces) == add:
            break
        if left in vocabulary and right in vocabulary and left + right not in vocabulary:
            halves = vocabulary[left], vocabulary[right]
            append(left + right, [piece for half in halves for piece in pieces.get(half, [half])])
            model["merges"].append([left, right])
    return ExtendedBpe(Tokenizer.from_str(json.dumps(content)), pieces)


def _find_missing_letters(model: dict[str, Any], counts: Mapping[str, int]) -> list[str]:
    """Return the frequent letters that SentencePiece spells in byte tokens, which no merge can join."""
    if not model.get("byte_fallback"):
        return []
    letters: Counter[str] = Counter()
    for word, count in counts.items():
        for letter in word:
            if letter.isalpha() and letter not in model["vocab"]:
                letters[letter] += count
    common = max(MIN_FREQUENCY, sum(counts.values()) // 100_000)
    return [letter for letter, count in letters.most_common() if count >= common]


def _count_token_runs(tokenizer: Tokenizer, counts: Mapping[str, int]) -> Counter[tuple[str, ...]]:
    """Count the token sequences that merges may join: those inside one pre-tokenized piece."""
    fixed = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    runs: Counter[tuple[str, ...]] = Counter()
    for word, count in counts.items():
        for piece in _pre_tokenize(tokenizer, word):
            tokens = [token.value for token in tokenizer.model.tokenize(piece)]
            for joinable, run in groupby(
                tokens, lambda token: not (token in fixed or BYTE_TOKEN.fullmatch(token))
            ):
                if joinable and len(joined := tuple(run)) > 1:
                    runs[joined] += count
    return runs


def _pre_tokenize(tokenizer: Tokenizer, word: str) -> list[str]:
    pieces = [tokenizer.normalizer.normalize_str(word) if tokenizer.normalizer else word]
    if tokenizer.pre_tokenizer:
        pieces = [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(pieces[0])]
    # SentencePiece marks the start of any text as a space, but these words stand inside one.
    if pieces and pieces[0].startswith(WORD_START):
        pieces[0] = WORD_START * word.startswith(" ") + pieces[0].lstrip(WORD_START)
    return pieces


def _learn_merges(runs: Counter[tuple[str, ...]], max_merges: int) -> Iterator[tuple[str, str]]:
    alphabet = sorted({token for run in runs for token in run})
    placeholders = {
        token: chr(FIRST_PLACEHOLDER_CODE_POINT + number) for number, token in enumerate(alphabet)
    }
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words = (("".join(map(placeholders.__getitem__, run)) + " ") * count for run, count in runs.items())
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + max_merges, min_frequency=MIN_FREQUENCY, show_progress=False
    )
    learner.train_from_iterator(words, trainer)
    spelling = {ord(placeholder): token for token, placeholder in placeholders.items()}
    for left, right in json.loads(learner.to_str())["model"]["merges"]:
        yield left.translate(spelling), right.translate(spelling)


MAX_CHARACTERS = 200_000_000
# A row weighs as much as its length, up to this.
FULL_WEIGHT_LENGTH = 100
# A collection weighs as the square root of its fraction of the text, or of this one if it is smaller.
MIN_COLLECTION_FRACTION = 0.01
# A word's repeats within one segment of text, such as a name's, count for less than their number.
SEGMENT_CHARACTERS = 40_000
REPETITION_EXPONENT = 0.7
# Where a row's first word would stand in prose: on a new line, after a full stop, inside a sentence.
FIRST_WORD_WEIGHTS = 0.15, 0.4, 0.65
MAX_WORDS = 3_000_000
# Letters with what comes before them, or a run without letters: no pre-tokenizer joins across these cuts.
WORD_PATTERN = r" ?[^\s\p{L}\p{M}]*[\p{L}\p{M}]+| ?[^\s\p{L}\p{M}]+"


def count_weighted_words(rows: pl.LazyFrame) -> dict[str, int]:
    """Return word counts for the `text` of `rows`, weighted to resemble running prose.

    A small language's corpus is mostly short example sentences from one or two collections. Unweighted, they
    spend the vocabulary on stock phrases and capitalized first words. A word includes its leading space.
    """
    word, weight = pl.col("word"), pl.col("weight")
    words = (
        _weight_rows(rows)
        .select("segment", "weight", word=pl.col("text").str.extract_all(WORD_PATTERN))
        .explode("word", empty_as_null=False)
        .group_by("segment", "word")
        .agg(weight.sum(), seen=pl.len())
        .collect(engine="streaming")
    )
    first = word.str.contains(r"^\p{L}")
    forms = word, " " + word, " " + word.str.to_lowercase()
    spread = [
        words.filter(first).with_columns(word=form, weight=(weight * fraction).cast(pl.Int64))
        for form, fraction in zip(forms, FIRST_WORD_WEIGHTS, strict=True)
    ]
    scale = min(int(words["seen"].sum()), MAX_WORDS)
    counts = (
        pl.concat([words.filter(~first), *spread])
        .group_by("segment", "word")
        # Whole numbers add up alike in any order, so the same text always gives the same merges.
        .agg((weight.sum() ** REPETITION_EXPONENT).cast(pl.Int64))
        .group_by("word")
        .agg(weight.sum())
        .with_columns((weight / weight.sum() * scale).round().cast(pl.Int64))
        .filter(weight > 0)
        .sort("word")
    )
    return dict(counts.iter_rows())


def _weight_rows(rows: pl.LazyFrame) -> pl.LazyFrame:
    length = pl.col("text").str.len_chars().cast(pl.Int64)
    characters = rows.select(length.sum()).collect(engine="streaming").item()
    rows = rows.gather_every(characters // MAX_CHARACTERS + 1)
    # Files that differ only by a number are parts of one collection.
    names = [pl.col(name).cast(pl.String) for name in ("source", "document") if name in rows.collect_schema()]
    collection = [name.str.replace_all(r"\d+", "") for name in names]
    size = length.sum().over(collection) if collection else length.sum()
    fraction = (size / length.sum()).clip(MIN_COLLECTION_FRACTION)
    return rows.select(
        "text",
        segment=length.cum_sum() // SEGMENT_CHARACTERS,
        weight=(1000 * length.clip(0, FULL_WEIGHT_LENGTH) / fraction.sqrt()).cast(pl.Int64),
    )
