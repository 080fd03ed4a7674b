"""The rows that a run is measured on, when its dataset brings none."""

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.inputs import OpenedDataset
from tiwizi.manifest import Input
from tiwizi.training.core.inputs import MAX_HELD_OUT_ROWS, read_splits


def make_train_only_dataset(**columns):
    return OpenedDataset(None, [Input(name="rows")], None, {"train": pl.LazyFrame(columns)})


@settings(max_examples=25)
@given(st.integers(3, 60_000), st.integers(1, 3))
def test_no_row_is_lost_and_none_is_in_both_splits(distinct, copies):
    texts = [f"row {number}" for number in range(distinct)] * copies

    splits = read_splits(make_train_only_dataset(text=texts), "text")

    train, held = (set(splits[name]["text"]) for name in ("train", "validation"))
    assert not train & held
    assert train | held == set(texts)
    assert 1 <= splits["validation"].height <= min(max(1, len(texts) * 0.06), MAX_HELD_OUT_ROWS * 1.02)


def test_rows_sorted_by_task_are_held_out_from_every_task():
    chats = [
        [{"role": "user", "content": task}, {"role": "assistant", "content": str(number)}]
        for task in "abcd"
        for number in range(1000)
    ]

    held = read_splits(make_train_only_dataset(messages=chats), "messages")["validation"][
        "messages"
    ].to_list()

    assert {chat[0]["content"] for chat in held} == set("abcd")
