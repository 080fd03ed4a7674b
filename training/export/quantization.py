"""Quantizing a GGUF file, with an importance matrix computed from text in the model's language."""

import ctypes
import io
import os
import random
import shutil
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch

from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import Scorer
from tiwizi.training.export.families import FAMILIES
from tiwizi.training.export.verification import ReferenceModel
from tiwizi.utils.logging import track_progress

MAX_BITS_PER_WEIGHT = {
    "F16": 16,
    "BF16": 16,
    "Q8_0": 8.5,
    "Q6_K": 8.5,
    "Q5_K_M": 6.5,
    "Q4_K_M": 6,
    "IQ4_XS": 5.5,
}
"""Upper bounds: llama.cpp keeps some tensors at a higher precision."""
IMATRIX_QUANTS = ("Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS")
"""The types for which llama.cpp uses an importance matrix."""
QUANTIZATION_BUFFER_BYTES = 256 << 20
CALIBRATION_TOKENS = 4096
MIN_CALIBRATION_TOKENS = 512
CALIBRATION_BATCH_SIZE = 8

type ImportanceMatrix = Mapping[str, np.ndarray]
"""The mean square of each input feature of a weight, by GGUF tensor name."""


def check_disk_space(parameter_count: int, quants: Iterable[str], directory: Path) -> None:
    """Raise unless `directory` has space for `quants` and for the F16 file that they are made from."""
    required_bytes = parameter_count * sum(MAX_BITS_PER_WEIGHT[quant] for quant in {"F16", *quants}) / 8
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise TiwiziError(
            f"the export needs {required_bytes / 1e9:.1f} GB of disk, and {free_bytes / 1e9:.1f} GB are free"
        )


def sample_calibration_tokens(
    scorer: Scorer, texts: Sequence[str], token_count: int = CALIBRATION_TOKENS
) -> list[list[int]]:
    """Return up to `token_count` tokens of a seeded sample of `texts`, as sequences that fill the context."""
    tokens: list[int] = []
    for text in random.Random(0).sample(texts, len(texts)):
        if len(tokens) >= token_count:
            break
        tokens += scorer.encode(text + "\n")
    length = scorer.context - 1
    sequence_count = min(len(tokens) // length, token_count // scorer.context)
    return [[scorer.start, *tokens[index * length : (index + 1) * length]] for index in range(sequence_count)]


@torch.inference_mode()
def compute_importance_matrix(reference: ReferenceModel, sequences: list[list[int]]) -> ImportanceMatrix:
    """Run `reference` on `sequences` of equal length, and measure the input of each linear layer."""
    model, sums = reference.model, dict[Any, torch.Tensor]()

    def add_squares(weight: Any, _: object, inputs: tuple[torch.Tensor, ...]) -> None:
        sums[weight] = sums.get(weight, 0) + inputs[0].flatten(0, -2).square().sum(0)

    with ExitStack() as hooks:
        for name, module in model.model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                hook = partial(add_squares, reference.weights[f"{name}.weight"])
                hooks.enter_context(module.register_forward_pre_hook(hook))
        batches = torch.tensor(sequences).split(CALIBRATION_BATCH_SIZE)
        for batch in track_progress(batches, description="Calibrating", total=len(batches), unit="batch"):
            output = model.model(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False)
            add_squares(reference.head, None, (output.last_hidden_state,))
    convert_weight, matrix = FAMILIES[model.config.model_type].convert_weight, {}
    for weight, total in sums.items():
        # The conversion may reorder the columns of a weight, so it is applied to their importance too.
        columns = np.broadcast_to(total.numpy() / sum(map(len, sequences)), weight.shape)
        matrix[weight.gguf_name] = convert_weight(model.config, weight.gguf_name, columns)[0].copy()
    return matrix


def quantize_gguf(f16: Path, quant: str, path: Path, imatrix: ImportanceMatrix | None = None) -> None:
    """Quantize the file `f16` to the type `quant`, as the file `path`."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    settings.max_buf_size = QUANTIZATION_BUFFER_BYTES
    if imatrix:
        entries: list[Any] = [
            (name.encode(), values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(values))
            for name, values in imatrix.items()
        ]
        # An empty entry ends the array.
        array = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
        settings.imatrix = ctypes.cast(array, ctypes.POINTER(llama_cpp.llama_model_imatrix_data))
    pointer: Any = ctypes.byref(settings)
    # llama.cpp logs each tensor whose width is not a multiple of 256, which gets a higher precision.
    # On the main thread, Ctrl-C would be raised inside its logging callback, and lost there.
    with redirect_stderr(io.StringIO()) as log, ThreadPoolExecutor(1) as thread:
        source, target = os.fsencode(f16), os.fsencode(path)
        failed = thread.submit(llama_cpp.llama_model_quantize, source, target, pointer).result()
    if failed:
        reason = log.getvalue().strip().rpartition("\n")[2]
        raise TiwiziError(f"llama.cpp could not write {path.name} ({reason})")
