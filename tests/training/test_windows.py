from itertools import pairwise

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.training.scratch.windows import TokenStream, WindowDataset


def make_numbered_rows(lengths, first=1):
    """Every token of a row is the row's number, after the separator 0."""
    rows = [[0] + [number] * length for number, length in enumerate(lengths, first)]
    return pa.array(rows, pa.large_list(pa.int32()))


@settings(max_examples=50)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(1, 5), st.randoms())
def test_a_window_depends_on_its_index_alone_and_contains_complete_rows(lengths, run_length, random):
    one, other = (TokenStream(make_numbered_rows(lengths), 16, run_length, seed=3) for _ in range(2))
    in_turn = [one[index] for index in range(20)]
    for index in random.sample(range(20), 20):
        assert np.array_equal(other[index], in_turn[index]) and len(in_turn[index]) == 16
        for start, end in pairwise(np.flatnonzero(in_turn[index] == 0)):
            row = in_turn[index][start + 1 : end]
            assert row.tolist() == [row[0]] * lengths[row[0] - 1]


def test_an_epoch_reads_nearly_every_row_and_the_next_has_another_order():
    stream = TokenStream(make_numbered_rows([5, 9, 14] * 300), 128, 1, seed=0)
    count = stream.windows_per_epoch
    first, second = ([stream[epoch * count + index] for index in range(count)] for epoch in range(2))
    assert len(np.unique(first)) > 0.97 * 900
    assert not {window.tobytes() for window in first} & {window.tobytes() for window in second}
    assert all(window[0] == 0 for window in first)


def test_a_conversation_keeps_its_order():
    stream = TokenStream(make_numbered_rows([1] * 400), 32, 200, seed=0)
    for index in range(25):
        messages = stream[index][1::2]
        assert all(then == now + 1 or now % 200 == 0 for now, then in pairwise(messages))


@settings(max_examples=25)
@given(st.floats(0.05, 0.95), st.integers(1, 40))
def test_every_batch_has_its_fraction_of_replay(fraction, batch):
    chat, corpus = (TokenStream(make_numbered_rows([3] * 50, first), 8, 1, seed=0) for first in (1, 1000))
    windows = WindowDataset(chat, 5 * batch, corpus, fraction)
    replayed = [windows[index]["input_ids"].max() >= 1000 for index in range(len(windows))]
    for start in range(0, len(windows), batch):
        assert abs(sum(replayed[start : start + batch]) - fraction * batch) <= 1
