"""Selects the device and the precision, for training and evaluation alike."""

import os
from typing import Literal

import torch

DeviceType = Literal["cuda", "mps", "cpu"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
AMPERE_COMPUTE_CAPABILITY = 8


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_device_type() -> DeviceType:
    """Return the available accelerator, or `cpu` if there is none or `ACCELERATE_USE_CPU` is set."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def get_device() -> str:
    """Return this process's device: `cuda:<LOCAL_RANK>`, `mps` or `cpu`."""
    device_type = get_device_type()
    return f"cuda:{get_local_rank()}" if device_type == "cuda" else device_type


def is_ampere_or_newer() -> bool:
    """Return whether this process's device is a CUDA GPU with native bf16 and FlashAttention."""
    # `torch.cuda.is_bf16_supported()` is also true on a T4, which only emulates bf16.
    return (
        get_device_type() == "cuda"
        and torch.cuda.get_device_capability(get_local_rank())[0] >= AMPERE_COMPUTE_CAPABILITY
    )


def list_fast_precisions() -> list[str]:
    """Return the keys of `DTYPES` that are fast on this process's device, with the preferred one first."""
    if get_device_type() != "cuda":
        return ["fp32"]
    return ["bf16", "fp16", "fp32"] if is_ampere_or_newer() else ["fp16", "fp32"]
