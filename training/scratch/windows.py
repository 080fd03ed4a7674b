"""Training sequences. Each is a function of its index and the seed, so a resumed run reads the same ones."""

from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tiwizi.training.scratch.tokenizer import iterate_batches


def encode_rows(texts: pl.Series, tokenizer: PreTrainedTokenizerFast) -> pa.LargeListArray:
    """Return the token ids of each of `texts`, preceded by the end token that separates rows."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True  # A row that spells out the end token does not end there.
    separator = [tokenizer.eos_token_id]
    tokens, lengths = [], [0]
    for batch in iterate_batches(texts, "encoding"):
        rows = [separator + row.ids for row in backend.encode_batch_fast(batch, add_special_tokens=False)]
        tokens.append(np.fromiter(chain.from_iterable(rows), np.int32))
        lengths += map(len, rows)
    return pa.LargeListArray.from_arrays(np.cumsum(lengths), np.concatenate(tokens))


class TokenStream:
    """Endless windows of `length` tokens over `rows`, reshuffled each epoch in runs of `run_length` rows."""

    def __init__(self, rows: pa.LargeListArray, length: int, run_length: int, seed: int) -> None:
        self.rows, self.run_length, self.seed = rows, run_length, seed
        self.tokens = len(rows.values)
        self.length = length
        self.windows_per_epoch = max(self.tokens // length, 1)
        self._shuffle_epoch(0)

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        epoch, position = divmod(index, self.windows_per_epoch)
        if epoch != self._epoch:
            self._shuffle_epoch(epoch)
        indices = self._starts[position] + np.arange(self.length)
        return np.asarray(self._text.take(indices, mode="wrap"), np.int64)

    def _shuffle_epoch(self, epoch: int) -> None:
        generator = np.random.default_rng([self.seed, epoch])
        runs = np.arange(len(self.rows)) // self.run_length
        shuffled = self.rows.take(np.argsort(generator.permutation(runs[-1] + 1)[runs], kind="stable"))
        row_starts = shuffled.offsets.to_numpy()
        grid = generator.integers(self.length) + np.arange(self.windows_per_epoch) * self.length
        grid %= self.tokens
        # A prompt starts with the end token, so a window does too if its row began just before it.
        nearest = row_starts[np.searchsorted(row_starts, grid, side="right") - 1]
        starts = np.where(grid - nearest <= self.length // 4, nearest, grid)
        self._epoch = epoch
        self._text: NDArray[np.int32] = shuffled.values.to_numpy()
        self._starts = generator.permutation(starts)


class WindowDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """The first `count` windows of `stream`, with `replay_fraction` of every batch taken from `replay`."""

    def __init__(
        self, stream: TokenStream, count: int, replay: TokenStream | None = None, replay_fraction: float = 0
    ) -> None:
        self.stream, self.count, self.replay = stream, count, replay
        self.replay_fraction = replay_fraction

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        replayed = int(index * self.replay_fraction)
        if self.replay and int((index + 1) * self.replay_fraction) > replayed:
            window = torch.from_numpy(self.replay[replayed])
        else:
            window = torch.from_numpy(self.stream[index - replayed])
        return {"input_ids": window, "labels": window}
