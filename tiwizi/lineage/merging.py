"""A lineage as one plain model, in memory or on disk."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tiwizi.compat import import_bitsandbytes
from tiwizi.errors import TiwiziError
from tiwizi.lineage.weights import Lineage
from tiwizi.utils.logging import track_progress

SHARD_BYTES = 1 << 30
PROBE_TOKENS = 48
# A larger model is checked in 16 bits, as it would not fit a laptop in 32.
MAX_FLOAT32_PARAMETERS = 1_000_000_000
# Of the logits' spread. On SmolLM2, bfloat16 weights move them by 0.004, and bfloat16 sums by 0.02.
TOLERANCE = 0.06


def load_tokenizer(lineage: Lineage) -> Any:
    """Load the tokenizer of `lineage`: that of its latest adapter that has one, or else the base's."""
    directory = lineage.find_newest_file("tokenizer_config.json") or lineage.base
    return read_tokenizer(directory)


def read_tokenizer(directory: Path) -> Any:
    """Load the tokenizer in `directory`."""
    # Given only a model's config, transformers would make up a tokenizer with an empty vocabulary.
    if not any((directory / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise TiwiziError(f"{directory} has no tokenizer")
    return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)


def load_model(lineage: Lineage, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    """Load `lineage` in `dtype` on `device`, in evaluation mode, with every adapter merged."""
    config = lineage.config
    model = load_pretrained(lineage.base, dtype, device_map=None if device == "cpu" else device)
    if lineage.adapters:
        _grow_embeddings(model, config.get_text_config().vocab_size)
        with torch.no_grad():
            for name in {
                name for adapter in lineage.adapters for name in adapter.names & lineage.shapes.keys()
            }:
                model.get_parameter(name).copy_(lineage.load_weight(name))
        model.generation_config = lineage.generation_config
    return model.eval()


def write_merged(
    lineage: Lineage, directory: Path, dtype: torch.dtype | None = None, tokenizer: Any = None
) -> None:
    """Write `lineage` to `directory` as a plain model, a shard at a time. `dtype` defaults to the base's."""
    dtype = dtype or lineage.config.dtype or torch.float32
    directory.mkdir(parents=True, exist_ok=True)
    shards = split_state_dict_into_shards_factory(
        lineage.shapes,
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    if shards.is_sharded:
        weight_map = {lineage.get_stored_key(name): file for name, file in shards.tensor_to_filename.items()}
        index = {"metadata": shards.metadata, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    for file, names in track_progress(
        shards.filename_to_tensors.items(), description="Merging", unit="shard"
    ):
        save_file(
            {lineage.get_stored_key(name): _load_finite_weight(lineage, name, dtype) for name in names},
            directory / file,
            {"format": "pt"},
        )
    type(lineage.config).from_dict(lineage.config.to_dict(), dtype=dtype).save_pretrained(directory)
    # vLLM opens a model that has a vision tower only with its processor's settings.
    for path in lineage.base.glob("*processor_config.json"):
        shutil.copyfile(path, directory / path.name)
    # `save_pretrained` refuses settings that many published models have.
    lineage.generation_config.to_json_file(directory / "generation_config.json")
    (load_tokenizer(lineage) if tokenizer is None else tokenizer).save_pretrained(directory)


def check_merge(lineage: Lineage, directory: Path) -> float:
    """Return the relative error of the logits of the model in `directory` against PEFT's for `lineage`."""
    weights = sum(map(math.prod, lineage.shapes.values()))
    dtype = torch.float32 if weights <= MAX_FLOAT32_PARAMETERS else torch.bfloat16
    probe = _make_probe(lineage)
    with torch.no_grad():
        expected = _load_with_peft(lineage, dtype)(input_ids=probe).logits.float()
        merged = load_pretrained(directory, dtype)(input_ids=probe).logits.float()
    # A shift of all the logits changes no probability.
    expected, merged = (logits - logits.mean(-1, keepdim=True) for logits in (expected, merged))
    distance = float((merged - expected).norm() / expected.norm())
    if not distance <= TOLERANCE:
        raise TiwiziError(
            f"the merged model's logits are {distance:.0%} away from the adapter's: nothing was written"
        )
    return distance


def _make_probe(lineage: Lineage) -> torch.Tensor:
    """Return token ids of ordinary text, followed by tokens whose embeddings were trained."""
    text = "A village gathers the olives together, and each house is helped in its turn. " * 4
    ids = load_tokenizer(lineage)(text)["input_ids"][: PROBE_TOKENS - 8]
    changed = sorted(
        {row for adapter in lineage.adapters for rows in adapter.rows.values() for row in rows.ids}
    )
    context = getattr(lineage.config.get_text_config(), "max_position_embeddings", PROBE_TOKENS)
    return torch.tensor([(ids + changed[:4] + changed[-4:])[-context:]])


def _load_with_peft(lineage: Lineage, dtype: torch.dtype) -> Any:
    from peft import PeftModel

    import_bitsandbytes()
    model = load_pretrained(lineage.base, dtype)
    _grow_embeddings(model, lineage.config.get_text_config().vocab_size)
    for directory in reversed(lineage.directories):
        model = PeftModel.from_pretrained(
            model.merge_and_unload() if isinstance(model, PeftModel) else model, directory
        )
    return model.eval()


def load_pretrained(directory: Path, dtype: torch.dtype, **options: Any) -> Any:
    """Load the model in `directory`, with no remote code and no kernels from the Hub."""
    try:
        return AutoModelForCausalLM.from_pretrained(
            directory, dtype=dtype, trust_remote_code=False, use_kernels=False, **options
        )
    except torch.OutOfMemoryError:
        raise TiwiziError(
            "the model does not fit on the GPU: train it with load_in_4bit, and score it as a GGUF file"
        ) from None


def _grow_embeddings(model: Any, rows: int) -> None:
    if rows > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _load_finite_weight(lineage: Lineage, name: str, dtype: torch.dtype) -> torch.Tensor:
    weight = lineage.load_weight(name).to(dtype)
    if not weight.isfinite().all():
        raise TiwiziError(
            f"{name} is not finite in {dtype} once merged: the adapter diverged, or needs float32"
        )
    return weight
