"""Opening and checking what a training stage reads and writes, before the slow import of torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tiwizi.chat_format import has_messages, normalize_messages
from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.inputs import TOKENIZER_FILES, OpenedDataset, open_dataset, open_model
from tiwizi.licenses import UNKNOWN_LICENSE
from tiwizi.manifest import Input, Kind
from tiwizi.release import check_replaceable
from tiwizi.training.core.recipe import TrainingRecipe

HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_ROWS = 2000
HELD_OUT_BLOCK_SIZE = 20
HELD_OUT_NAME = "rows held out of train"
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 16, 1024

Splits = dict[str, pl.DataFrame]


def select_split(dataset: OpenedDataset, split: str, column: str) -> pl.LazyFrame:
    """Return the rows of `split` that have a value in `column`, after validating that column's type."""
    name = dataset.inputs[0].name
    if split not in dataset.splits:
        raise TiwiziError(f"{name} has no '{split}' split; it has {', '.join(dataset.splits)}")
    rows = dataset.splits[split]
    rows = normalize_messages(rows) if column == "messages" else rows
    schema = rows.collect_schema()
    if column == "messages" and not has_messages(schema):
        raise TiwiziError(
            f"{name} has no column 'messages' of roles and contents: convert it with 'tiwizi curate'"
        )
    if column not in schema:
        raise TiwiziError(f"{name} has no column '{column}'; {suggest_choice(column, schema)}")
    if column != "messages" and schema[column] != pl.String:
        raise TiwiziError(f"the column '{column}' of {name} holds {schema[column]}, not text")
    return rows if column == "messages" else rows.filter(pl.col(column).str.contains(r"\S"))


def find_main_column(dataset: OpenedDataset) -> str:
    """Return `messages` for a dataset of conversations, and otherwise `text`."""
    columns = next(iter(dataset.splits.values())).collect_schema()
    return "messages" if "messages" in columns and "text" not in columns else "text"


def flatten_to_text(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Return `rows` with a `text` column; a conversation gives one row for each message."""
    if "text" in rows.collect_schema():
        return rows
    messages = rows.select(pl.col("messages").explode(empty_as_null=False))
    return messages.select(text=pl.col("messages").struct.field("content")).drop_nulls()


def name_held_out_split(dataset: OpenedDataset, split: str, column: str) -> str:
    """Return `split` if `dataset` has rows of `column` in it, or else a name for the rows that replace it."""
    has_rows = split in dataset.splits and select_split(dataset, split, column).head(1).collect().height
    return split if has_rows else HELD_OUT_NAME


def read_splits(dataset: OpenedDataset, column: str, held_out: Sequence[str] = ("validation",)) -> Splits:
    """Read `column` of the train split and of the `held_out` splits. A missing one is cut from train."""

    def read(split: str) -> pl.DataFrame:
        return select_split(dataset, split, column).select(column, pl.col("^(source|document)$")).collect()

    splits = {"train": read("train")}
    for name in held_out:
        if name_held_out_split(dataset, name, column) == name:
            splits[name] = read(name)
        else:
            splits["train"], splits[name] = hold_out_rows(splits["train"], column)
    if splits["train"].is_empty():
        raise TiwiziError(f"{dataset.inputs[0].name} has too few rows to train on and to hold some out")
    return splits


def hold_out_rows(rows: pl.DataFrame, column: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split `rows` into train and held-out rows, with no value of `column` in both.

    Blocks keep neighboring rows together, and are spread evenly in case the rows are sorted.
    """
    count = min(max(int(rows.height * HELD_OUT_FRACTION), 1), MAX_HELD_OUT_ROWS)
    blocks = -(-count // HELD_OUT_BLOCK_SIZE)
    stretch = max(rows.height // blocks, 1)
    held = rows.filter(pl.int_range(pl.len()) % stretch >= stretch - count // blocks)
    return rows.join(held, on=column, how="anti", maintain_order="left"), held


def iterate_shuffled_batches(values: pl.Series, seed: int) -> Iterator[list[Any]]:
    """Yield `values`, shuffled by `seed`, in growing batches, so that a short run prepares few of them."""
    order = np.random.default_rng(seed).permutation(len(values))
    start, size = 0, MIN_BATCH_SIZE
    while start < len(order):
        yield values.gather(order[start : start + size]).to_list()
        start, size = start + size, min(size * 2, MAX_BATCH_SIZE)


@dataclass(frozen=True)
class TuningDataset:
    """A dataset of `adapt`, `sft` or `dpo`, with its `train` and `validation` rows."""

    inputs: list[Input]
    splits: Splits
    validation_name: str
    """The split that the validation rows came from, or `HELD_OUT_NAME`."""
    language: str | None
    weight: float = 1

    @property
    def name(self) -> str:
        return self.inputs[0].name


def check_base_exists(recipe: TrainingRecipe) -> None:
    """Raise if `recipe` names no base model, or one that is neither a directory nor on the Hub."""
    if not Path(model := recipe.get_required("model_name_or_path")).is_dir():
        open_model(model, TOKENIZER_FILES)


def open_text_dataset(recipe: TrainingRecipe, column: str) -> TuningDataset:
    """Read `column` of the dataset of `recipe` as `text`, after checking that its base model exists."""
    check_base_exists(recipe)
    location = recipe.get_required("dataset_name")
    dataset = open_dataset(location, recipe.dataset_config, publishable_only=recipe.publishable_only)
    splits = {name: rows.rename({column: "text"}) for name, rows in read_splits(dataset, column).items()}
    return TuningDataset(
        dataset.inputs, splits, name_held_out_split(dataset, "validation", column), dataset.language
    )


def fill_license(inputs: list[Input], license_id: str | None) -> list[Input]:
    """Return `inputs` with `license_id` on the first, unless that states a license of its own."""
    if license_id and inputs[0].licence == UNKNOWN_LICENSE:
        return [inputs[0].model_copy(update={"licence": license_id}), *inputs[1:]]
    return inputs


def check_output(out: Path, kind: Kind, *starting_points: str | None) -> None:
    """Reject an `out` that holds other data, or that is one of `starting_points`, which would be lost."""
    check_replaceable(out, kind)
    if any(start and Path(start).resolve() == out.resolve() for start in starting_points):
        raise TiwiziError(f"{out} is what this starts from, and would be replaced: choose another directory")
