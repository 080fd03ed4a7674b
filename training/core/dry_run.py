"""The dry run: the size, memory and time of a recipe, computed without training."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from tiwizi.training.core.execution import Execution, Hardware, get_process_count
from tiwizi.training.core.recipe import TrainingRecipe

# KabyLLM's 36 M model trained on 107 M tokens in 46 minutes on a T4.
T4_FLOPS = 9.7e12
# The fraction of the matmul rate that a training step reaches.
EFFICIENCY = {"cpu": 0.7, "cuda": 0.35, "mps": 0.35}
MAX_CPU_SECONDS = 2 * 3600
OUT_OF_MEMORY_HINT = "halve per_device_train_batch_size and double gradient_accumulation_steps"


@dataclass
class Plan:
    """What a run will cost. Printing it gives the dry run's table."""

    parameters: int
    trainable: int
    steps: int | None
    tokens: int | None
    """Tokens in the whole run, over all epochs."""
    data_tokens: int | None
    memory: float
    """Bytes on each device."""
    metadata: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        width = max(map(len, self.metadata))
        lines = [f"{name:<{width}}  {value}" for name, value in self.metadata.items()]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def count_steps(recipe: TrainingRecipe, rows: int) -> int:
    """Return the optimizer steps that `recipe` takes over `rows` training sequences."""
    if recipe.max_steps > 0:
        return recipe.max_steps
    processes = get_process_count()
    return math.ceil(recipe.num_train_epochs * math.ceil(rows / (recipe.rows_per_step * processes)))


def plan_training(
    recipe: TrainingRecipe,
    model: Any,
    execution: Execution,
    *,
    data_tokens: int | None,
    steps: int | None,
    tokens_per_step: int,
) -> Plan:
    """Describe a run of `steps` steps of `model`, which may be on the meta device."""
    hardware, memory, config = execution.hardware, execution.peak_bytes, model.config.get_text_config()
    parameters = sum(weight.numel() for weight in model.parameters())
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    tokens = steps * tokens_per_step if steps else None
    plan = Plan(parameters, trainable, steps, tokens, data_tokens, memory)

    metadata = plan.metadata
    metadata["Parameters"] = f"{parameters:,}" + (
        f" ({trainable:,} trained)" if trainable < parameters else ""
    )
    if data_tokens:
        metadata["Tokens of data"] = f"{data_tokens:,}"
        metadata["Tokens per parameter"] = f"{data_tokens / trainable:,.3g}"
    if tokens:
        metadata["Steps"] = f"{steps:,} of {tokens_per_step:,} tokens ({tokens:,} in all)"
    if tokens and data_tokens:
        metadata["Epochs"] = f"{tokens / data_tokens:,.2f}"
    metadata["Hardware"] = str(hardware)
    metadata["Memory"] = f"about {memory / 1e9:.1f} GB of {hardware.memory / 1e9:.0f} GB"
    metadata["Compiled"] = "yes" if execution.compiled else "no"
    metadata["Checkpointed layers"] = f"{execution.checkpointed_layers} of {config.num_hidden_layers}"
    if tokens:
        recomputed = execution.checkpointed_layers / config.num_hidden_layers
        flops = tokens * count_flops_per_token(config, recipe.max_length, parameters, trainable, recomputed)
        seconds = flops / (_measure_flops(hardware) * hardware.processes)
        metadata["Time"] = (
            f"about {format_duration(seconds)} here, {format_duration(flops / T4_FLOPS)} on one T4"
        )
        if hardware.device == "cpu" and seconds > MAX_CPU_SECONDS:
            plan.warnings.append(
                f"this takes {format_duration(seconds)} on this CPU: use a GPU, or lower max_steps"
            )
    if memory > hardware.memory:
        plan.warnings.append(f"the run may not fit in memory: {OUT_OF_MEMORY_HINT}")
    return plan


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 120:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def count_flops_per_token(
    config: Any, max_length: int, parameters: int, trainable: int, recomputed_fraction: float = 0
) -> float:
    """Return the FLOP of a forward and backward pass that reruns `recomputed_fraction` of the layers."""
    attention = 4 * config.num_hidden_layers * config.hidden_size * max_length
    forward = 2 * parameters + attention
    backward = 2 * parameters + 2 * trainable + 2 * attention
    return float(forward * (1 + recomputed_fraction) + backward)


def _measure_flops(hardware: Hardware) -> float:
    """Estimate the training FLOP per second of `hardware` from a timed matrix product."""
    size = 512 if hardware.device == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=hardware.compute_dtype, device=hardware.device)
    timings = []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # Reading a value waits for the device.
        timings.append(time.perf_counter() - started)
    return EFFICIENCY[hardware.device] * 2 * size**3 / min(timings)
