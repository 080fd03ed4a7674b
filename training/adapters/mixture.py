"""The conversation datasets of `sft` and `dpo`: opened before torch loads, and mixed by weight."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tiwizi.conversations import is_table_file, open_conversations
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.training.adapters.recipes import ConversationDataset, ConversationRecipe
from tiwizi.training.core.inputs import (
    HELD_OUT_FRACTION,
    HELD_OUT_NAME,
    TuningDataset,
    check_base_exists,
    fill_license,
    hold_out_rows,
    iterate_shuffled_batches,
)

type Encoder[T] = Callable[[list[dict[str, Any]]], Iterable[T]]
"""Converts a batch of rows to as many items."""


def open_conversation_datasets(recipe: ConversationRecipe, *, pairs: bool = False) -> list[TuningDataset]:
    """Read the conversations, or the preference `pairs`, of each dataset of `recipe`.

    A training row that is in any dataset's validation rows is removed. For pairs, one prompt is one row.
    """
    check_base_exists(recipe)
    columns = ["prompt", "chosen", "rejected", "problem"] if pairs else ["messages", "problem"]
    datasets = [
        _open_dataset(source, columns, recipe.publishable_only, needs_validation=index == 0)
        for index, source in enumerate(recipe.list_datasets())
    ]
    held_out = pl.concat(dataset.splits["validation"] for dataset in datasets)
    for index, dataset in enumerate(datasets):
        train = dataset.splits["train"].join(held_out, on=columns[0], how="anti", maintain_order="left")
        if train[columns[0]].drop_nulls().is_empty():
            raise TiwiziError(f"{dataset.name} has too few rows: none is left besides those for validation")
        datasets[index] = replace(dataset, splits=dataset.splits | {"train": train})
    return datasets


def _open_dataset(
    source: ConversationDataset, columns: list[str], publishable_only: bool, *, needs_validation: bool
) -> TuningDataset:
    """Read `columns` of `source`. The first of them is null in a row that cannot be trained on."""
    # A file states no license, so its rows are publishable only once `source.licence` is applied.
    is_licensed_file = bool(source.licence) and is_table_file(Path(source.dataset_name))
    opened = open_conversations(
        source.dataset_name,
        source.dataset_config,
        columns=source.columns,
        publishable_only=publishable_only and not is_licensed_file,
    )
    inputs = fill_license(opened.inputs, source.licence)
    name, is_usable = inputs[0].name, pl.col(columns[0]).is_not_null()
    if publishable_only and is_licensed_file and not inputs[0].publishable:
        raise TiwiziError(f"{name} has no row that may be published")

    def read_split(split: str) -> pl.DataFrame:
        if split not in opened.splits:
            raise TiwiziError(f"{name} has no '{split}' split; {suggest_choice(split, opened.splits)}")
        return opened.splits[split].select(columns).collect()

    train = read_split(source.dataset_train_split)
    usable = train.filter(is_usable)
    if usable.is_empty():
        expected = "conversation" if columns[0] == "messages" else "row with both 'chosen' and 'rejected'"
        problem = train["problem"].drop_nulls().first()
        raise TiwiziError(f"{name} has no {expected}" + (f": {problem!s}" if problem else ""))
    split = source.dataset_test_split or "validation"
    validation = train.clear()
    if source.dataset_test_split or split in opened.splits:
        validation = read_split(split).filter(is_usable)
    # Each row of a small added dataset, such as the model's identity, is there to be learned.
    if validation.is_empty() and (needs_validation or usable.height * HELD_OUT_FRACTION >= 1):
        split, validation = HELD_OUT_NAME, hold_out_rows(usable, columns[0])[1]
    splits = {"train": train, "validation": validation}
    return TuningDataset(inputs, splits, split, opened.language, source.weight)


def iterate_mixture[T](
    datasets: Sequence[TuningDataset], split: str, encode: Encoder[T], seed: int
) -> Iterator[tuple[int, T]]:
    """Yield one epoch of `split`, each item after the index of its dataset, in an order that `seed` fixes.

    A dataset gives its `weight` times its training rows. They are spread evenly, so a run that reads only a
    part has the same proportions. Each row is passed to `encode` once.
    """
    tables = [dataset.splits[split] for dataset in datasets]
    row_counts = [
        max(round(dataset.weight * table.height), 1) if split == "train" else table.height
        for dataset, table in zip(datasets, tables, strict=True)
    ]
    streams = [
        cycle(chain.from_iterable(map(encode, iterate_shuffled_batches(table.to_struct(), seed))))
        for table in tables
    ]
    schedule = np.repeat(np.arange(len(datasets)), row_counts)
    progress = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in row_counts])
    for index in schedule[np.argsort(progress, kind="stable")].tolist():
        yield index, next(streams[index])
