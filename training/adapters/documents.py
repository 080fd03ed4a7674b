"""Plain text as training examples."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import make_tokenizer_scorer, measure_bits_per_character
from tiwizi.manifest import Result
from tiwizi.training.adapters.recipes import AdaptRecipe
from tiwizi.training.adapters.trainer import Example, count_tokens, take_tokens
from tiwizi.training.adapters.tuning import TrainingData, TuningSources, add_new_tokens, list_mixture_parts
from tiwizi.training.core.inputs import iterate_shuffled_batches
from tiwizi.utils.logging import track_progress

CHARACTERS_PER_TOKEN = 2.5


def tokenize_documents(tokenizer: Any, batches: Iterable[list[str]], max_length: int) -> Iterator[Example]:
    """Yield an example for each text of `batches`, or several if it is longer than `max_length` tokens."""
    # The same start and end tokens as when bits per character are measured.
    scorer = make_tokenizer_scorer(tokenizer, lambda _: (), max_length)
    for texts in batches:
        for ids in tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]:
            tokens = np.array([scorer.start, *ids, scorer.end_ids[0]], dtype=np.int32)
            for start in range(0, len(tokens) - 1, max_length):
                window = tokens[start : start + max_length + 1]
                yield Example(window[:-1], window[1:])


def join_rows(rows: pl.DataFrame, max_length: int) -> pl.Series:
    """Join neighboring `rows` of one document into texts of at most about `max_length` tokens."""
    if "document" not in rows.columns:
        raise TiwiziError("join_rows needs a 'document' column: build the dataset with 'tiwizi build'")
    run = pl.struct("^(source|document)$").rle_id()
    characters = (pl.col("text").str.len_chars().cast(pl.Int64) + 1).cum_sum()
    parts = rows.with_columns(run=run, part=characters // int(max_length * CHARACTERS_PER_TOKEN))
    return parts.group_by("run", "part", maintain_order=True).agg(pl.col("text").str.join("\n"))["text"]


def prepare_documents(recipe: AdaptRecipe, sources: TuningSources, tokens: float) -> TrainingData:
    """Tokenize about `tokens` tokens of training text, and the validation text."""
    (dataset,) = sources.datasets
    splits = dataset.splits
    base_model = add_new_tokens(sources.base_model, splits["train"].lazy(), recipe.add_tokens)
    texts = join_rows(splits["train"], recipe.max_length) if recipe.join_rows else splits["train"]["text"]
    examples = tokenize_documents(
        base_model.tokenizer, iterate_shuffled_batches(texts, recipe.seed), recipe.max_length
    )
    train = take_tokens(track_progress(examples, description="tokenizing", unit=" documents"), tokens)

    # Chosen by characters, so that models with different tokenizers are measured on the same text.
    candidates = splits["validation"]["text"].shuffle(recipe.seed)
    before = candidates.str.len_chars().cum_sum().shift(fill_value=0)
    held_out = candidates.filter(before < recipe.validation_tokens * CHARACTERS_PER_TOKEN).to_list()

    def measure(model: Any) -> list[Result]:
        bits = measure_bits_per_character(model, base_model.tokenizer, held_out, context=recipe.max_length)
        return [
            Result(
                dataset=dataset.validation_name,
                metric="bits_per_character",
                value=bits.value,
                low=bits.low,
                high=bits.high,
            )
        ]

    validation = list(tokenize_documents(base_model.tokenizer, [held_out], recipe.max_length))
    mixture = list_mixture_parts(sources, [count_tokens(train)], recipe.target_fraction)
    return TrainingData(base_model, train, validation, {"stage": "adapt"}, mixture, measure=measure)
