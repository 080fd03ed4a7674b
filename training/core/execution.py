"""How a run executes: its device, precision, attention kernel, compilation and checkpointing."""

import ctypes
import os
import platform
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from logging import LogRecord, getLogger
from typing import Any

import psutil
import torch
from transformers.utils import logging

from tiwizi.devices import (
    DTYPES,
    DeviceType,
    get_device,
    get_device_type,
    get_local_rank,
    is_ampere_or_newer,
    list_fast_precisions,
)
from tiwizi.errors import TiwiziError
from tiwizi.training.core.decoder import is_supported
from tiwizi.training.core.memory import estimate_memory
from tiwizi.training.core.recipe import Attention, Precision, TrainingRecipe
from tiwizi.utils.logging import logger

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_IGNORED_WARNINGS = (
    "missing keys in the checkpoint model loaded: ['lm_head.weight'].",
    "new PAD/BOS/EOS tokens",
)


@dataclass(frozen=True)
class Hardware:
    device: DeviceType
    name: str
    precision: str
    attention: Attention
    varlen_attention: bool
    """Whether packed sequences use PyTorch's variable-length FlashAttention kernel."""
    memory: int
    """Bytes that this process may use on its device."""
    processes: int

    @property
    def compute_dtype(self) -> torch.dtype:
        """For frozen weights and for arithmetic. Trainable weights are always float32."""
        return DTYPES[self.precision]

    def __str__(self) -> str:
        count = f"{self.processes} × " if self.processes > 1 else ""
        return (
            f"{count}{self.name}, {self.precision}, {'varlen' if self.varlen_attention else self.attention}"
        )


def choose_hardware(precision: Precision = "auto", attention: Attention | None = None) -> Hardware:
    """Return this process's hardware, after checking that it supports `precision` and `attention`."""
    device, usable, local_rank = get_device_type(), list_fast_precisions(), get_local_rank()
    if device == "cuda":
        name = torch.cuda.get_device_name(local_rank)
        free, total = torch.cuda.mem_get_info(local_rank)
        limit = int(total * torch.cuda.get_per_process_memory_fraction(local_rank))
        memory = min(free + torch.cuda.memory_reserved(local_rank), limit)
    else:
        name = "Apple GPU" if device == "mps" else f"CPU (threads: {torch.get_num_threads()})"
        memory = psutil.virtual_memory().total

    chosen = usable[0] if precision == "auto" else precision
    if chosen not in usable:
        raise TiwiziError(f"{name} has no fast {chosen}: set precision to auto, or {' or '.join(usable)}")
    supports_flash = is_ampere_or_newer() and chosen != "fp32"
    if attention == "flash_attention_2" and not (supports_flash and find_spec("flash_attn")):
        raise TiwiziError(
            "flash_attention_2 needs an Ampere or newer GPU, 16 bits and the flash-attn package"
        )
    if (varlen := attention == "varlen") and not supports_flash:
        raise TiwiziError("varlen attention needs an Ampere or newer GPU and 16 bits")
    # Outside the packed forward pass, a model with varlen attention uses SDPA.
    return Hardware(
        device,
        name,
        chosen,
        attention if attention and not varlen else "sdpa",
        varlen,
        memory,
        get_process_count(),
    )


def upcast_trainable_weights(model: torch.nn.Module) -> None:
    """Cast `model`'s trainable weights to fp32: the fp16 scaler requires it, and bf16 loses small updates."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def retain_freed_memory() -> None:
    """Keep glibc from returning large blocks to the kernel; the page faults cost a fifth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def get_process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def silence_library_warnings() -> None:
    """Hide transformers' progress bars, and its warnings about expected conditions."""
    logging.disable_progress_bar()
    for name in ("transformers.trainer", "transformers.trainer_utils"):
        getLogger(name).addFilter(_is_relevant)


def _is_relevant(record: LogRecord) -> bool:
    return not any(remark in record.getMessage() for remark in _IGNORED_WARNINGS)


# A shorter run does not repay the compilation.
MIN_COMPILED_BATCHES = 500


@dataclass(frozen=True)
class Execution:
    """Choices that affect a run's speed and memory, but not its result."""

    hardware: Hardware
    batch_tokens: int
    """The most tokens in one forward pass."""
    custom_forward: bool
    """Whether `DecoderForward` replaces the model's own forward pass."""
    compiled: bool
    checkpointed_layers: int
    peak_bytes: float
    """The estimated peak memory on each device."""


def choose_execution(
    recipe: TrainingRecipe,
    model: Any,
    steps: int | None,
    *,
    quantized: bool = False,
    chunked_loss: bool = False,
) -> Execution:
    """Resolve the `auto` settings of `recipe` for `steps` steps of `model`, which needs no weights."""
    hardware = choose_hardware(recipe.precision, recipe.attn_implementation)
    on_gpu = hardware.device == "cuda"
    batch_tokens = recipe.per_device_train_batch_size * recipe.max_length
    is_replaceable = hardware.attention == "sdpa" and not recipe.needs_model_forward
    custom_forward = is_replaceable and is_supported(model.config, recipe.max_length)

    compiled = recipe.torch_compile
    if compiled == "auto":
        is_long = not steps or steps * recipe.gradient_accumulation_steps >= MIN_COMPILED_BATCHES
        compiled = on_gpu and custom_forward and is_long and can_compile(get_device())

    memory = estimate_memory(
        model,
        hardware.device,
        hardware.compute_dtype,
        batch_tokens=batch_tokens,
        compiled=compiled,
        quantized=quantized,
        chunked_loss=chunked_loss,
    )
    if recipe.gradient_checkpointing == "auto":
        checkpointed_layers = memory.count_checkpointed_layers(hardware.memory)
    else:
        checkpointed_layers = memory.layer_count if recipe.gradient_checkpointing else 0
    if checkpointed_layers and not custom_forward:
        checkpointed_layers = memory.layer_count
    peak_bytes = memory.get_peak_bytes(checkpointed_layers)
    return Execution(hardware, batch_tokens, custom_forward, compiled, checkpointed_layers, peak_bytes)


@cache
def can_compile(device: str) -> bool:
    """Return whether `torch.compile`, which needs Triton and a C compiler, works on `device`."""
    try:
        torch.compile(lambda values: (values + 1).sum(-1))(torch.ones(8, 8, device=device))
    except RuntimeError as error:
        logger.info(
            f"Training without torch.compile, which fails on this machine: {str(error).splitlines()[0]}"
        )
        return False
    return True
