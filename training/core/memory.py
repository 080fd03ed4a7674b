"""Estimates the peak memory of training. `benchmarks/training_memory.py` checks it against a simulation."""

from dataclasses import dataclass
from typing import Any

import torch

NF4_BYTES_PER_WEIGHT = 0.516
MAX_CPU_CHUNK_LOGITS, MAX_GPU_CHUNK_LOGITS = 1 << 25, 5 << 24
PROCESS_BYTES = 0.8e9
"""The interpreter and libraries, or the CUDA context."""
# What an allocator reserves for each byte of activations.
CUDA_FRAGMENTATION, HOST_FRAGMENTATION = 1.1, 1.6
MAX_ESTIMATE_ERROR = 0.15


def get_loss_chunk_size(vocab_size: int, device_type: str) -> int:
    """Return how many tokens' logits the chunked loss computes at once; a power of two."""
    max_logits = MAX_GPU_CHUNK_LOGITS if device_type == "cuda" else MAX_CPU_CHUNK_LOGITS
    return 1 << max(max_logits // vocab_size, 1).bit_length() - 1


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device."""

    fixed_bytes: float
    """The process, weights, gradients and optimizer state."""
    logit_bytes: float
    layer_bytes: float
    """The activations that one layer keeps for the backward pass."""
    layer_input_bytes: float
    layer_count: int

    def get_peak_bytes(self, checkpointed_layers: int) -> float:
        """Return the peak when the first `checkpointed_layers` keep only their input."""
        stored_bytes = (self.layer_count - checkpointed_layers) * self.layer_bytes
        stored_bytes += checkpointed_layers * self.layer_input_bytes
        # The logits are freed before a layer is recomputed, or holds the gradients that pass through it.
        return self.fixed_bytes + stored_bytes + max(self.logit_bytes, self.layer_bytes)

    def count_checkpointed_layers(self, available_bytes: float) -> int:
        """Return the fewest checkpointed layers that leave a margin in `available_bytes`."""
        max_bytes = available_bytes / (1 + MAX_ESTIMATE_ERROR)
        fitting = (count for count in range(self.layer_count) if self.get_peak_bytes(count) <= max_bytes)
        return next(fitting, self.layer_count)


def estimate_memory(
    model: Any,
    device_type: str,
    compute_dtype: torch.dtype,
    *,
    batch_tokens: int,
    compiled: bool,
    quantized: bool,
    chunked_loss: bool,
) -> MemoryEstimate:
    """Estimate the memory that `model`, which may be on the meta device, needs to train on `batch_tokens`."""
    config, size = model.config.get_text_config(), compute_dtype.itemsize
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    trained_count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)

    def count_frozen_bytes(weight: Any) -> float:
        if state := getattr(weight, "quant_state", None):
            return float(state.shape.numel() * NF4_BYTES_PER_WEIGHT)
        is_projection = weight.ndim == 2 and len(weight) != config.vocab_size
        return float(weight.numel() * (NF4_BYTES_PER_WEIGHT if quantized and is_projection else size))

    # A trained weight has a gradient and two moments in 32 bits, and under autocast a 16-bit copy.
    weight_bytes = sum(map(count_frozen_bytes, frozen)) + trained_count * (16 if size == 4 else 18)
    # The residual stream is in the type of the weights.
    residual_bytes = config.hidden_size * (size if frozen else 4)
    layer_bytes = _count_layer_bytes(model, size, residual_bytes, compiled=compiled, is_frozen=bool(frozen))
    chunk = get_loss_chunk_size(config.vocab_size, device_type) if chunked_loss else batch_tokens
    logit_bytes = min(chunk, batch_tokens) * config.vocab_size * (2 * size if compiled else 12)

    factor = CUDA_FRAGMENTATION if device_type == "cuda" else HOST_FRAGMENTATION
    return MemoryEstimate(
        fixed_bytes=PROCESS_BYTES + weight_bytes,
        logit_bytes=factor * logit_bytes,
        layer_bytes=factor * batch_tokens * layer_bytes,
        layer_input_bytes=factor * batch_tokens * residual_bytes,
        layer_count=config.num_hidden_layers,
    )


def _count_layer_bytes(
    model: Any, size: int, residual_bytes: int, *, compiled: bool, is_frozen: bool
) -> float:
    """Return the bytes per token that a layer of `model` saves, if a computed value has `size` bytes."""
    config = model.config.get_text_config()
    width: int = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 4 * width
    # Gemma 4's layers differ in `head_dim`, and its config raises if asked for all of them.
    head_dim = getattr(config.per_layer_config[0], "head_dim", None) or 0
    query_width: int = config.num_attention_heads * head_dim or width
    if compiled:
        return 2 * residual_bytes + size * (2 * width + 5 * query_width + 2.5 * inner)
    if not is_frozen:
        return 4 * 4 * width + size * (4 * width + 4 * query_width + 4 * inner)
    modules = dict(model.get_decoder().named_modules())
    # A norm saves its input in 32 bits. Qwen3 also normalizes queries, and half as many keys.
    normalized_count = 2 * width + 1.5 * query_width * any(name.endswith(".q_norm") for name in modules)
    # Under dropout, each LoRA layer saves a mask and its own copy of its input.
    masked_count: int = sum(
        module.in_features
        for module in modules.values()
        if any(isinstance(part, torch.nn.Dropout) for part in getattr(module, "lora_dropout", {}).values())
    )
    if masked_count:
        input_bytes = (size + 1) * masked_count / config.num_hidden_layers
    else:
        input_bytes = size * (2 * width + query_width + inner)
    return float(4 * normalized_count + size * (4 * query_width + 3 * inner) + input_bytes)
