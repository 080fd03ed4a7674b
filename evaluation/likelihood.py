"""The negative log-likelihood of text, in bits, under any model that returns logits."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from tiwizi.errors import TiwiziError
from tiwizi.inputs import END_OF_TEXT
from tiwizi.utils.confidence_intervals import Estimate, estimate_ratio
from tiwizi.utils.logging import track_progress

DEFAULT_CONTEXT_LENGTH = 1024
MAX_LOGITS_PER_CPU_BATCH = 1 << 25
MAX_TOKENS_PER_BATCH = 8192
TREE_TOKENS = 384
"""A prefix tree is closed at this size, because attention over it is quadratic."""
PREFIX_SHARING_MODEL_TYPES = {
    *("llama", "mistral", "smollm3", "qwen2", "qwen3"),
    *("gemma3_text", "gemma4_text", "cohere", "cohere2"),
}
"""These models accept any attention mask and position ids. Recurrent layers and ALiBi ignore them."""

Logits = Callable[[list[list[int]]], Iterable[Any]]
"""Maps a batch of sequences to one [position, vocabulary] tensor or array each, possibly right-padded."""


@dataclass(frozen=True)
class Window:
    """The `tokens` of one forward pass."""

    tokens: list[int]
    prefix_length: int
    """The number of leading tokens that are context and not scored; at least 1."""
    is_final: bool = False
    """Whether the end of the text is scored after the last token."""

    @property
    def input_ids(self) -> list[int]:
        return self.tokens if self.is_final or len(self.tokens) == 1 else self.tokens[:-1]


@dataclass
class PrefixTree:
    """Windows packed into one sequence, in which a prefix that they share occurs once."""

    tokens: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For the index of each window, the indexes of its input in `tokens`."""

    def build_mask(self) -> torch.Tensor:
        """Return a matrix that tells whether each token attends to each other: its ancestors and itself."""
        mask = np.zeros((len(self.tokens), len(self.tokens)), dtype=bool)
        for path in self.paths.values():
            mask[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
        return torch.from_numpy(mask)


@dataclass(frozen=True)
class Scorer:
    """Scores text with `logits`, in windows of at most `context` tokens."""

    encode: Callable[[str], list[int]]
    """Tokenizes plain text. It neither adds nor parses special tokens."""
    logits: Logits
    start: int
    """The id of the token that precedes a text."""
    end_ids: Sequence[int]
    """The tokens that may end a text, in addition to a line feed."""
    context: int
    batch_tokens: int = 1
    batch_size: int = 64
    adds_bos: bool = True
    """Whether the tokenizer itself adds `start`."""
    tree_logits: Callable[[PrefixTree, list[int]], torch.Tensor] | None = None
    """Returns the logits at the given indexes of a tree whose depth is at most `max_tree_depth`."""
    max_tree_depth: int = 0

    def encode_prompt(self, text: str) -> list[int]:
        """Tokenize `text` as lm-evaluation-harness does: after `start` only if the tokenizer adds it."""
        return [self.start] * (self.adds_bos or not text) + self.encode(text)

    def compute_text_bits(self, texts: Sequence[str]) -> list[float]:
        """Return the bits of each of `texts` and of its end, conditioned on the start token alone."""
        pairs = [([self.start], self.encode(text)) for text in texts]
        return self.compute_reply_bits(pairs, {*self.end_ids, *self.encode("\n")[-1:]})

    def compute_reply_bits(
        self, pairs: Sequence[tuple[list[int], list[int]]], end_ids: Collection[int]
    ) -> list[float]:
        """For each `(prompt, reply)` of `pairs`, return the bits of the reply and any one of `end_ids`."""
        groups = [list(self._split_windows(prompt + reply, len(prompt))) for prompt, reply in pairs]
        bits = iter(self._score_windows([window for group in groups for window in group], sorted(end_ids)))
        return [sum(next(bits) for _ in group) for group in groups]

    def compute_continuation_bits(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each `(prompt, continuation)` of `pairs`, return the bits of the continuation.

        A pair longer than `context` is truncated on the left.
        """
        windows = []
        for prompt, continuation in pairs:
            # Encoded together, because a token may span the boundary.
            prompt_ids = self.encode_prompt(prompt)
            tokens = (
                self.encode_prompt(prompt + continuation)
                if prompt
                else prompt_ids + self.encode(continuation)
            )
            scored_count = len(tokens) - count_shared_tokens([prompt_ids, tokens])
            truncated = tokens[-self.context :]
            windows.append(Window(truncated, max(len(truncated) - scored_count, 1)))
        long_windows = [window for window in windows if len(window.tokens) > self.max_tree_depth]
        short_windows = [window for window in windows if len(window.tokens) <= self.max_tree_depth]
        long_bits, short_bits = (
            iter(self._score_windows(long_windows, [])),
            iter(self._score_trees(short_windows)),
        )
        return [
            next(long_bits if len(window.tokens) > self.max_tree_depth else short_bits) for window in windows
        ]

    @torch.inference_mode()
    def _score_trees(self, windows: Sequence[Window]) -> list[float]:
        """Score `windows` with one pass over each shared prefix, and logits only where a token is scored."""
        bits, trees = [0.0] * len(windows), list(_pack_into_trees(windows))
        for tree in track_progress(trees, description="scoring", total=len(trees), unit="batch"):
            assert self.tree_logits
            scored = [
                (index, node, target)
                for index, path in tree.paths.items()
                for node, target in zip(
                    path[windows[index].prefix_length - 1 :],
                    windows[index].tokens[windows[index].prefix_length :],
                    strict=False,
                )
            ]
            window_indexes, nodes, targets = np.array(scored, dtype=int).reshape(-1, 3).T
            unique_nodes, rows = np.unique(nodes, return_inverse=True)
            log_probs = self.tree_logits(tree, unique_nodes.tolist()).float().log_softmax(-1)
            for index, value in zip(window_indexes, log_probs[rows, targets].tolist(), strict=True):
                bits[index] -= value / math.log(2)
        return bits

    def _split_windows(self, tokens: list[int], offset: int) -> Iterator[Window]:
        """Yield half-overlapping windows that score each of `tokens[offset:]` exactly once."""
        end = min(max(self.context, offset + self.context // 2), len(tokens))
        while True:
            begin = max(end - self.context, 0)
            yield Window(tokens[begin:end], offset - begin, is_final=end == len(tokens))
            if end == len(tokens):
                return
            offset, end = end, min(end + self.context // 2, len(tokens))

    def _score_windows(self, windows: Sequence[Window], end_ids: list[int]) -> list[float]:
        bits = [0.0] * len(windows)
        groups = _group_by_prefix(windows)
        batches = list(self._batch_by_length([len(windows[group[0]].input_ids) for group in groups]))
        with torch.inference_mode():
            for batch in track_progress(batches, description="scoring", total=len(batches), unit="batch"):
                outputs = self.logits([windows[groups[group_index][0]].input_ids for group_index in batch])
                totals = {
                    index: _sum_log_probabilities(torch.as_tensor(logits), windows[index], end_ids)
                    for group_index, logits in zip(batch, outputs, strict=True)
                    for index in groups[group_index]
                }
                # Reading a value synchronizes with the device, so it is done once per batch.
                for index, total in zip(totals, torch.stack(list(totals.values())).tolist(), strict=True):
                    bits[index] = -total / math.log(2)
        return bits

    def _batch_by_length(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yield batches of indexes by descending `lengths`, for minimal padding and early peak memory."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        offset = 0
        while offset < len(order):
            size = min(max(self.batch_tokens // lengths[order[offset]], 1), self.batch_size)
            yield order[offset : offset + size]
            offset += size


def count_shared_tokens(sequences: Sequence[Sequence[int]]) -> int:
    """Return the length of the longest prefix that all `sequences` have."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _pack_into_trees(windows: Sequence[Window]) -> Iterator[PrefixTree]:
    tree, path = PrefixTree(), list[int]()
    for index in sorted(range(len(windows)), key=lambda index: windows[index].input_ids):
        input_ids = windows[index].input_ids
        shared_count = count_shared_tokens([input_ids, [tree.tokens[node] for node in path]])
        # A tree may outgrow its size, rather than repeat a long prefix in the next one.
        max_size = TREE_TOKENS if shared_count < len(input_ids) / 3 else 2 * max(TREE_TOKENS, len(input_ids))
        if tree.tokens and len(tree.tokens) + len(input_ids) - shared_count > max_size:
            yield tree
            tree, shared_count = PrefixTree(), 0
        new_tokens = input_ids[shared_count:]
        path = [*path[:shared_count], *range(len(tree.tokens), len(tree.tokens) + len(new_tokens))]
        tree.tokens += new_tokens
        tree.paths[index] = path
    if tree.tokens:
        yield tree


def _group_by_prefix(windows: Sequence[Window]) -> list[list[int]]:
    """Group the indexes of `windows` whose input is a prefix of the first's, to share a forward pass."""
    groups: list[list[int]] = []
    longest_input: list[int] = []
    for index in sorted(range(len(windows)), key=lambda index: windows[index].input_ids, reverse=True):
        input_ids = windows[index].input_ids
        if longest_input[: len(input_ids)] != input_ids:
            groups.append([])
            longest_input = input_ids
        groups[-1].append(index)
    return groups


def _sum_log_probabilities(logits: torch.Tensor, window: Window, end_ids: list[int]) -> torch.Tensor:
    log_probs = logits[window.prefix_length - 1 : len(window.input_ids)].float().log_softmax(-1)
    targets, end_targets = (
        torch.tensor(ids, dtype=torch.long).to(log_probs.device, non_blocking=log_probs.is_cuda)
        for ids in (window.tokens[window.prefix_length :], end_ids)
    )
    total = log_probs[: len(targets)].gather(1, targets[:, None]).sum()
    return total + log_probs[-1].index_select(0, end_targets).logsumexp(0) if window.is_final else total


def adds_bos_token(tokenizer: Any) -> bool:
    return bool(tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def make_tokenizer_scorer(tokenizer: Any, logits: Logits, context: int, **options: Any) -> Scorer:
    """Return a scorer for a transformers `tokenizer` and any `logits`. `options` is passed to `Scorer`."""
    # A chat model's BOS and EOS tokens delimit turns; its pretraining documents ended with the base's EOS.
    separators = [tokenizer.added_tokens_encoder.get(END_OF_TEXT), tokenizer.eos_token_id]
    end_ids = [token for token in separators if token is not None]
    return Scorer(
        encode=lambda text: tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        ),
        logits=logits,
        start=tokenizer.bos_token_id if adds_bos_token(tokenizer) else end_ids[0],
        end_ids=end_ids,
        context=context,
        adds_bos=adds_bos_token(tokenizer),
        **options,
    )


def get_max_shared_length(config: Any) -> int:
    """Return the length up to which sequences can share a prefix's computation in a model with `config`."""
    config = config.get_text_config()
    if config.model_type not in PREFIX_SHARING_MODEL_TYPES:
        return 0
    return int(getattr(config, "sliding_window", None) or config.max_position_embeddings)


def make_model_scorer(model: Any, tokenizer: Any, context: int | None = None, batch_size: int = 64) -> Scorer:
    """Return a scorer for a transformers `model` in evaluation mode, limited to `context` tokens."""

    def compute_logits(sequences: list[list[int]]) -> Any:
        # Right padding is invisible to causal attention.
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
        padded = padded.to(model.device)
        return model(input_ids=padded, attention_mask=torch.ones_like(padded), use_cache=False).logits

    def compute_tree_logits(tree: PrefixTree, indexes: list[int]) -> Any:
        mask = tree.build_mask().to(model.device)
        bias = torch.where(mask, 0, torch.finfo(model.dtype).min).to(model.dtype)
        return model(
            input_ids=torch.tensor([tree.tokens], device=model.device),
            attention_mask=bias[None, None],
            position_ids=mask.sum(1)[None] - 1,
            logits_to_keep=torch.tensor(indexes, dtype=torch.long, device=model.device),
            use_cache=False,
        ).logits[0]

    config = model.config.get_text_config()
    max_logits = MAX_LOGITS_PER_CPU_BATCH * (8 if model.device.type == "cuda" else 1)
    max_positions = getattr(config, "max_position_embeddings", DEFAULT_CONTEXT_LENGTH)
    return make_tokenizer_scorer(
        tokenizer,
        compute_logits,
        min(context or DEFAULT_CONTEXT_LENGTH, max_positions),
        batch_tokens=min(max_logits // config.vocab_size, MAX_TOKENS_PER_BATCH),
        batch_size=batch_size,
        tree_logits=compute_tree_logits,
        max_tree_depth=get_max_shared_length(config),
    )


def estimate_bits_per_character(bits: Sequence[float], texts: Sequence[str], seed: int = 0) -> Estimate:
    """Divide the total `bits` by the characters of `texts`. The end of each text counts as one character."""
    estimate = estimate_ratio(bits, [len(text) + 1 for text in texts], seed)
    if estimate is None:
        raise TiwiziError("there is no text to score")
    return estimate


def measure_bits_per_character(
    model: Any, tokenizer: Any, texts: Sequence[str], *, context: int | None = None, batch_size: int = 64
) -> Estimate:
    """Score `texts` with the transformers `model` in evaluation mode, then restore its training mode."""
    was_training = model.training
    try:
        scorer = make_model_scorer(model.eval(), tokenizer, context, batch_size)
        return estimate_bits_per_character(scorer.compute_text_bits(texts), texts)
    finally:
        model.train(was_training)
