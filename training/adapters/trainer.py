"""Packing examples into rows, and TRL's trainer on them, with a faster forward pass where it applies.

PEFT copies the whole embedding matrix to insert the trained rows and takes a gradient for all of it; TRL
computes the logits twice. Here they are computed once, a chunk at a time, and only the trained rows get a
gradient.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from datasets.table import InMemoryTable
from numpy.typing import NDArray
from peft import PeftModel
from peft.helpers import disable_input_dtype_casting
from peft.utils.other import TrainableTokensWrapper
from trl.data_utils import pack_dataset
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling, SFTTrainer

from tiwizi.training.core.decoder import (
    IGNORE_INDEX,
    DecoderForward,
    compile_region,
    make_block_attention,
    make_varlen_attention,
)
from tiwizi.training.core.execution import Execution
from tiwizi.training.core.memory import get_loss_chunk_size


class TokenEmbeddings(NamedTuple):
    """The input embedding or the output head."""

    module: Any
    trained_ids: torch.Tensor | None
    """Sorted token ids; None if every row is trained."""
    trained_rows: torch.Tensor


def get_token_embeddings(module: Any) -> TokenEmbeddings:
    """Separate `module`, which PEFT may have wrapped, into its matrix and its trained rows."""
    if isinstance(module, TrainableTokensWrapper):
        tokens: Any = module.token_adapter
        ids = torch.tensor(tokens.token_indices["default"], device=tokens.base_layer.weight.device)
        return TokenEmbeddings(tokens.base_layer, ids, tokens.trainable_tokens_delta["default"])
    if module.weight.requires_grad:
        return TokenEmbeddings(module, None, module.weight)
    return TokenEmbeddings(module, module.weight.new_zeros(0, dtype=torch.long), module.weight[:0].detach())


def embed_tokens(embeddings: TokenEmbeddings, input_ids: torch.Tensor) -> torch.Tensor:
    """Return the vectors of `input_ids`."""
    module, ids, rows = embeddings
    vectors: torch.Tensor = module(input_ids)
    if ids is None or not len(ids):
        return vectors
    slots = torch.searchsorted(ids, input_ids).clamp_(max=len(ids) - 1)
    trained = torch.nn.functional.embedding(slots, rows).to(vectors.dtype)
    return torch.where((ids[slots] == input_ids).unsqueeze(-1), trained, vectors)


def sum_cross_entropy(
    head: TokenEmbeddings, hidden: torch.Tensor, targets: torch.Tensor, compiled: bool = False
) -> torch.Tensor:
    """Return the summed loss of `targets` (token,) given `hidden` (token, hidden_size)."""
    module, ids, rows = head
    weight = module.weight.detach()
    if ids is not None:
        # PEFT never reads these rows of the frozen matrix, so they can hold the current values.
        weight.data.index_copy_(0, ids, rows.detach().to(weight.dtype))
    device = weight.device.type
    if torch.is_autocast_enabled(device):
        weight = weight.to(torch.get_autocast_dtype(device))
    loss: torch.Tensor = _ChunkedCrossEntropy.apply(
        hidden, rows, weight, ids, targets, torch.is_grad_enabled(), compiled
    )
    return loss


def _compute_loss_and_gradient(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The gradient of the logits is their softmax, minus one at the target."""
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    counted = targets != IGNORE_INDEX
    loss = -(log_probabilities.gather(1, targets.clamp(min=0)) * counted).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return loss, log_probabilities.exp_().sub_(is_target.to(torch.int8)).to(logits.dtype)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that no logits are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        rows: torch.Tensor,
        weight: torch.Tensor,
        ids: torch.Tensor | None,
        targets: torch.Tensor,
        needs_gradient: bool,
        compiled: bool,
    ) -> torch.Tensor:
        size, count = get_loss_chunk_size(len(weight), weight.device.type), len(hidden)
        compute = compile_region(_compute_loss_and_gradient, compiled)
        # Compiled code takes one shape. A padded position has a zero state, so it adds nothing to `rows`.
        padding = -count % size if compiled else 0
        hidden = torch.nn.functional.pad(hidden.to(weight.dtype), (0, 0, 0, padding))
        targets = torch.nn.functional.pad(targets, (0, padding), value=IGNORE_INDEX)
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        rows_gradient = torch.zeros_like(rows, dtype=torch.float32)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            chunk_loss, logits_gradient = compute(hidden[chunk] @ weight.T, targets[chunk, None])
            loss += chunk_loss
            if needs_gradient:
                hidden_gradient[chunk] = logits_gradient @ weight
                trained = logits_gradient if ids is None else logits_gradient.index_select(1, ids)
                rows_gradient += trained.T @ hidden[chunk]
                del trained
            del logits_gradient
        ctx.save_for_backward(hidden_gradient[:count], rows_gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden_gradient, rows_gradient = ctx.saved_tensors
        return hidden_gradient.float() * scale, rows_gradient * scale, None, None, None, None, None


TRL_SETTINGS: dict[str, Any] = {
    "max_length": None,
    "remove_unused_columns": False,
    "dataset_kwargs": {"skip_prepare_dataset": True},
}


@dataclass(frozen=True)
class PackedLayout:
    """What the host needs to know of a batch. The trainer leaves it there, so reading it does not sync."""

    lengths: list[int]


class PackedTrainer(SFTTrainer):
    """Trains `model` on the packed rows of `train`, in the way that `execution` states."""

    def __init__(
        self,
        model: Any,
        arguments: SFTConfig,
        tokenizer: Any,
        train: Dataset,
        validation: Dataset,
        embedding_learning_rate: float,
        execution: Execution,
    ) -> None:
        collate = collate_packed_rows if execution.custom_forward else collate_for_trl
        super().__init__(model, arguments, collate, train, validation, tokenizer)
        # The loss is divided by the targets of a whole step, however many batches it takes.
        self.model_accepts_loss_kwargs = True
        self.embedding_learning_rate = embedding_learning_rate
        self.execution = execution
        self.rows = [weight for name, weight in model.named_parameters() if "trainable_tokens" in name]
        if execution.custom_forward:
            _add_packed_forward(model.get_base_model() if isinstance(model, PeftModel) else model, execution)

    def create_optimizer(self, *arguments: Any, **options: Any) -> Any:
        """Give the trained rows their own learning rate, and no weight decay: it erases rare tokens."""
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*arguments, **options)
        rows = {id(weight) for weight in self.rows}
        if is_new and rows:
            for group in optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if id(weight) not in rows]
            optimizer.add_param_group(
                {"params": self.rows, "lr": self.embedding_learning_rate, "weight_decay": 0.0}
            )
        return optimizer

    def floating_point_ops(self, inputs: Any) -> int:
        """Skip the trainer's FLOP count, which visits every parameter for every batch."""
        return 0

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not self.execution.custom_forward:
            compute_trl_loss: Any = super().compute_loss
            return compute_trl_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = model(**inputs)
        if num_items_in_batch is None:
            return loss / len(inputs["target_positions"])
        # The count is of every process's targets, and their gradients will be averaged.
        processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return loss * processes / num_items_in_batch


def collate_for_trl(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate packed `rows` into one, for the model's own forward pass."""
    batch = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)(rows)
    targets = torch.tensor([[target for row in rows for target in row["labels"]]])
    # The trainer counts targets only in a batch that has `labels`; `shift_labels` says that they are shifted.
    return dict(batch, labels=targets, shift_labels=targets)


def collate_packed_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate packed `rows` into one, for the forward pass of `_add_packed_forward`."""
    input_ids, targets, lengths = (
        np.concatenate([row[column] for row in rows], dtype=np.int64)
        for column in ("input_ids", "labels", "seq_lengths")
    )
    positions = np.arange(len(input_ids)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    labels = torch.from_numpy(targets)[None]
    return {
        "input_ids": torch.from_numpy(input_ids)[None],
        "position_ids": torch.from_numpy(positions)[None],
        "labels": labels,
        "shift_labels": labels,
        "target_positions": torch.from_numpy(np.flatnonzero(targets != IGNORE_INDEX)),
        "layout": PackedLayout(lengths.tolist()),
    }


def _skip_input_casts(layer: Any) -> AbstractContextManager[Any]:
    """PEFT would copy the input of each LoRA layer to fp32, only for autocast to copy it back."""
    is_autocast = torch.is_autocast_enabled(next(layer.parameters()).device.type)
    return disable_input_dtype_casting(layer) if is_autocast else nullcontext()


def _add_packed_forward(model: Any, execution: Execution) -> None:
    """Make `model` return a packed batch's summed loss. DDP and autocast wrap its `forward`."""
    original_forward = model.forward
    embeddings = get_token_embeddings(model.get_input_embeddings())
    head = get_token_embeddings(model.get_output_embeddings())
    run_decoder = DecoderForward(
        model.base_model, execution.compiled, execution.checkpointed_layers, layer_context=_skip_input_casts
    )
    hardware = execution.hardware

    @wraps(original_forward)
    def forward(*arguments: Any, layout: PackedLayout | None = None, **batch: Any) -> Any:
        if layout is None:
            return original_forward(*arguments, **batch)
        input_ids, position_ids, lengths = batch["input_ids"], batch["position_ids"], layout.lengths
        compiled = execution.compiled and model.training
        # Compiled code takes one shape. The padding is a sequence of its own, with no targets.
        if compiled and (padding := execution.batch_tokens - sum(lengths)):
            pad = partial(torch.nn.functional.pad, pad=(0, padding))
            input_ids, position_ids, lengths = pad(input_ids), pad(position_ids), [*lengths, padding]
        dropout = model.config.attention_dropout if model.training else 0.0
        if hardware.varlen_attention and not dropout:
            attend = make_varlen_attention(lengths, input_ids.device)
        else:
            attend = make_block_attention(lengths, input_ids.device, hardware.compute_dtype, dropout)
        hidden = run_decoder(embed_tokens(embeddings, input_ids), position_ids, attend)
        positions = batch["target_positions"]
        hidden = model.base_model.norm(hidden[0].index_select(0, positions))
        return sum_cross_entropy(head, hidden, batch["shift_labels"][0, positions], compiled)

    model.forward = forward


class Example(NamedTuple):
    """`targets[n]` is the token after `inputs[n]`, so the last token needs no position of its own."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.inputs) for example in examples)


def take_tokens(examples: Iterable[Example], tokens: float) -> list[Example]:
    """Return the first of `examples` that together reach `tokens`, or all of them."""
    taken = []
    for example in examples:
        taken.append(example)
        tokens -= len(example.inputs)
        if tokens <= 0:
            break
    return taken


def pack_examples(examples: Sequence[Example], max_length: int, seed: int) -> Dataset:
    """Shuffle `examples` by `seed`, and pack them, unsplit, into rows of `max_length` by best fit."""
    shuffled = [examples[index] for index in np.random.default_rng(seed).permutation(len(examples)).tolist()]
    inputs, targets = zip(*shuffled, strict=True)
    offsets = np.cumsum([0, *map(len, inputs)])
    columns = {"input_ids": inputs, "labels": targets}
    table = pa.table(
        {name: pa.LargeListArray.from_arrays(offsets, np.concatenate(rows)) for name, rows in columns.items()}
    )
    # Naming the fingerprints saves hashing every token.
    options = {"new_fingerprint": "packed", "desc": "Packing"}
    return pack_dataset(Dataset(InMemoryTable(table), fingerprint="examples"), max_length, "bfd", options)
