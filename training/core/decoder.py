"""The training forward pass of Llama-style decoders, in regions that `torch.compile` fuses.

It calls the model's own modules, so LoRA and NF4 layers work unchanged. A layer is two regions, before and
after attention. All layers share the compiled code, and attention may take a new layout for each batch:
plain causal batches, or one packed row of sequences that must not attend to each other.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import rotate_half

IGNORE_INDEX = -100
# In these, an embedding is a matrix row and a logit is a dot product, with no scale, cap or bias.
SUPPORTED_MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3"})

type AttentionFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps query, key and value to the attention output, each of shape (batch, position, head, head_dim)."""


def is_supported(config: Any, max_length: int) -> bool:
    """Return whether `DecoderForward` equals the model's forward pass on up to `max_length` tokens."""
    window = getattr(config, "sliding_window", None)
    return config.model_type in SUPPORTED_MODEL_TYPES and (window is None or window >= max_length)


@cache
def compile_region[F: Callable[..., Any]](function: F, enabled: bool) -> F:
    """Return `function`, compiled for static shapes if `enabled`."""
    return torch.compile(function, dynamic=False) if enabled else function  # type: ignore[return-value]


@dataclass(frozen=True)
class DecoderForward:
    """Runs the layers of `decoder`, a transformers base model such as `LlamaModel`."""

    decoder: Any
    compiled: bool = False
    checkpointed_layers: int = 0
    """How many layers, from the first, recompute their activations in the backward pass."""
    residual_dropout: float = 0.0
    """Dropout on the embeddings and on each residual branch."""
    layer_context: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    """Returns the context in which a layer runs, and in which it is recomputed."""

    def __call__(
        self, embeddings: torch.Tensor, position_ids: torch.Tensor, attend: AttentionFunction
    ) -> torch.Tensor:
        """Return the last layer's output for `embeddings`, before the final norm."""
        training = self.decoder.training
        rate = self.residual_dropout if training else 0.0
        # Evaluation batches have other shapes, and are too few to repay a compilation.
        before_attention = compile_region(_project_inputs, self.compiled and training)
        after_attention = compile_region(_apply_residual_branches, self.compiled and training)
        cos, sin = (angles.unsqueeze(2) for angles in self.decoder.rotary_emb(embeddings, position_ids))

        def run_layer(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
            with self.layer_context(layer):
                attended = attend(*before_attention(layer, hidden, cos, sin))
                output: torch.Tensor = after_attention(layer, hidden, attended, rate)
            return output

        # With frozen embeddings, the first layer would otherwise need compiled code of its own.
        hidden: torch.Tensor = dropout(embeddings, rate).requires_grad_() if training else embeddings
        for index, layer in enumerate(self.decoder.layers):
            if training and index < self.checkpointed_layers:
                hidden = checkpoint(run_layer, layer, hidden, use_reentrant=False)
            else:
                hidden = run_layer(layer, hidden)
        return hidden


def _project_inputs(
    layer: Any, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    attention = layer.self_attn
    normalized = layer.input_layernorm(hidden)
    query, key, value = (
        projection(normalized).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):  # Qwen3
        query, key = attention.q_norm(query), attention.k_norm(key)
    if getattr(attention, "use_rope", True):  # SmolLM3 omits positions in some layers.
        query, key = query * cos + rotate_half(query) * sin, key * cos + rotate_half(key) * sin
    return query.to(value.dtype), key.to(value.dtype), value


def _apply_residual_branches(
    layer: Any, hidden: torch.Tensor, attended: torch.Tensor, dropout_rate: float
) -> torch.Tensor:
    hidden = hidden + dropout(layer.self_attn.o_proj(attended.flatten(-2)), dropout_rate)
    return hidden + dropout(layer.mlp(layer.post_attention_layernorm(hidden)), dropout_rate)


# A GPU is faster with few large calls, a CPU with little masked arithmetic.
GPU_BLOCK_TOKENS, CPU_BLOCK_TOKENS = 512, 96
MASK_ALIGNMENT = 16


def attend_causally(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Return SDPA's output under the additive `mask`, or under a causal mask if it is None."""
    key, value = _match_heads(query, key, value)
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None)
    return output.transpose(1, 2).contiguous()


def make_varlen_attention(lengths: Sequence[int], device: torch.device) -> AttentionFunction:
    """Return one FlashAttention call over sequences of `lengths`. It needs 16 bits on Ampere or newer."""
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
    max_length = max(lengths)

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = (states.squeeze(0) for states in (query, *_match_heads(query, key, value)))
        output = varlen_attn(query, key, value, offsets, offsets, max_length, max_length, window_size=(-1, 0))
        assert isinstance(output, torch.Tensor)
        return output.unsqueeze(0)

    return attend


def make_block_attention(
    lengths: Sequence[int], device: torch.device, dtype: torch.dtype, dropout: float = 0.0
) -> AttentionFunction:
    """Return one SDPA call for each group of neighboring sequences of `lengths`.

    Under a mask, SDPA computes every pair of tokens. Splitting the row skips most of the masked pairs.
    """
    on_gpu = device.type == "cuda"
    blocks = group_lengths(lengths, GPU_BLOCK_TOKENS if on_gpu else CPU_BLOCK_TOKENS)
    sizes = [sum(block) for block in blocks]
    sequence_ids = torch.repeat_interleave(torch.tensor(lengths), output_size=sum(lengths))
    sequence_ids = sequence_ids.to(device, non_blocking=True)
    masks = [
        _make_mask(ids, dtype) if len(block) > 1 else None
        for block, ids in zip(blocks, sequence_ids.split(sizes), strict=True)
    ]

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        parts = (states.split(sizes, dim=1) for states in (query, *_match_heads(query, key, value)))
        # cuDNN, the default on recent GPUs, would build a new execution plan for each block size.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if on_gpu else nullcontext():
            outputs = [
                attend_causally(queries, keys, values, mask, dropout)
                for queries, keys, values, mask in zip(*parts, masks, strict=True)
            ]
        return torch.cat(outputs, dim=1)

    return attend


def group_lengths(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Group neighboring `lengths` while their sum is at most `max_tokens`."""
    groups: list[list[int]] = []
    total = 0
    for length in lengths:
        if groups and total + length <= max_tokens:
            groups[-1].append(length)
            total += length
        else:
            groups.append([length])
            total = length
    return groups


def _make_mask(sequence_ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """SDPA would convert a boolean mask, or copy one with unaligned rows, again in every layer."""
    size = len(sequence_ids)
    allowed = (sequence_ids[:, None] == sequence_ids).tril_()
    padded = allowed.new_full((1, 1, size, size + -size % MASK_ALIGNMENT), -torch.inf, dtype=dtype)
    return padded[..., :size].masked_fill_(allowed, 0)


def _match_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """On a T4, grouped-query attention would fall back to the kernel that stores every score."""
    groups = query.shape[2] // key.shape[2]
    if groups == 1:
        return key, value
    return key.repeat_interleave(groups, dim=2), value.repeat_interleave(groups, dim=2)
