"""The model of a tuning stage: opening its base, adding an adapter, and saving the result.

A saved model depends on nothing local: it is one adapter on a Hub base, or a merged model.
"""

import copy
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from tiwizi.compat import import_bitsandbytes
from tiwizi.devices import get_device
from tiwizi.errors import TiwiziError, check_format_version, require_extra, suggest_choice
from tiwizi.lineage import (
    Adapter,
    Lineage,
    Rows,
    check_merge,
    load_model,
    load_tokenizer,
    open_lineage,
    write_merged,
)
from tiwizi.lineage.merging import load_pretrained
from tiwizi.lineage.weights import ADAPTER_WEIGHTS, PEFT_PREFIX, ROWS_SUFFIX, Factors, parse_adapter
from tiwizi.training.adapters.recipes import ALL_LINEAR, TuningRecipe
from tiwizi.training.core.execution import Hardware

EXTENSION = "extension.json"
EXTENSION_FORMAT = 1


class HubOrigin(NamedTuple):
    """The Hub model to which an adapter can be applied."""

    repo: str
    revision: str


@dataclass(frozen=True)
class BaseModelState:
    """A base model's lineage and tokenizer, with the tokens that it has not been trained on."""

    lineage: Lineage
    tokenizer: Any
    origin: HubOrigin | None
    pieces: dict[int, list[int]]
    """For each token that has no embedding yet, the existing tokens that spell it."""
    untrained: list[int]
    """The tokens of `pieces`, and those whose embeddings `extend` has only initialized."""

    def with_tokens(self, tokenizer: Any, pieces: Mapping[int, list[int]]) -> "BaseModelState":
        """Return a copy with `tokenizer`, whose new tokens are spelled by `pieces`."""
        untrained = sorted({*self.untrained, *pieces})
        return replace(self, tokenizer=tokenizer, pieces={**self.pieces, **pieces}, untrained=untrained)

    def grow_lineage(self) -> Lineage:
        """Return the lineage with each new token's embedding set to the mean of its pieces."""
        if not self.pieces:
            return self.lineage
        rows = {}
        for name in self.lineage.embedding_names:
            matrix = self.lineage.load_weight(name)
            rows[name] = Rows(
                list(self.pieces), torch.stack([matrix[old].mean(0) for old in self.pieces.values()])
            )
        return self.lineage.with_adapter(Adapter(rows=rows))

    def write_extension_record(self, directory: Path) -> None:
        """Record the origin in `directory`, so that a later adapter can apply to the unextended model."""
        origin = self.origin._asdict() if self.origin and not self.lineage.adapters else None
        record = {"format": EXTENSION_FORMAT, "base": origin, "new_ids": self.untrained}
        (directory / EXTENSION).write_text(json.dumps(record) + "\n", encoding="utf-8")


def open_base_model(location: str, *, base_weights: bool = True) -> BaseModelState:
    """Open the model at `location`. A dry run needs no `base_weights`."""
    lineage = open_lineage(location, base_weights=base_weights)
    origin = HubOrigin(lineage.hub_base.name, lineage.hub_base.revision) if lineage.hub_base else None
    untrained = []
    if (lineage.base / EXTENSION).is_file() and not lineage.adapters:
        record = json.loads((lineage.base / EXTENSION).read_bytes())
        check_format_version(record["format"], EXTENSION_FORMAT, location)
        origin = HubOrigin(**record["base"]) if record["base"] else origin
        untrained = record["new_ids"]
    return BaseModelState(lineage, load_tokenizer(lineage), origin, {}, untrained)


def load_base_model(lineage: Lineage, recipe: TuningRecipe, hardware: Hardware, work: Path) -> Any:
    """Load `lineage`, merged and quantized as `recipe` states. Temporary files go under `work`."""
    if not recipe.load_in_4bit:
        dtype = hardware.compute_dtype if recipe.use_peft else torch.float32
        # The whole of a model that will be sharded may not fit on one device.
        model = load_model(lineage, dtype, "cpu" if recipe.is_sharded else get_device())
    elif not lineage.adapters:
        model = _load_quantized(lineage.base, hardware)
    else:
        # Earlier adapters go into full-precision weights first: rounding to 4 bits comes last, and once.
        with tempfile.TemporaryDirectory(dir=work, ignore_cleanup_errors=True) as directory:
            write_merged(lineage, Path(directory), hardware.compute_dtype)
            model = _load_quantized(Path(directory), hardware)
    # Left alone, transformers takes SDPA wherever the architecture allows it.
    if recipe.attn_implementation and not hardware.varlen_attention:
        try:
            model.set_attn_implementation(hardware.attention)
        except ValueError:
            raise TiwiziError(
                f"the model cannot use {hardware.attention}: set attn_implementation to eager"
            ) from None
    return model


def _load_quantized(directory: Path, hardware: Hardware) -> Any:
    require_extra("train", "bitsandbytes")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.compute_dtype,
    )
    import_bitsandbytes()
    model = load_pretrained(
        directory, hardware.compute_dtype, quantization_config=nf4, device_map=get_device()
    )
    # On such a CPU, the first validation would repack the weights for a kernel that has no backward pass.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def add_adapter(model: Any, lineage: Lineage, recipe: TuningRecipe, trained_ids: list[int]) -> Any:
    """Add LoRA to `model`, and make the input and output embeddings of `trained_ids` trainable."""
    if not recipe.use_peft:
        return model
    import_bitsandbytes()
    embeddings = [
        name.removesuffix(".weight") for name in lineage.embedding_names if name.endswith(".weight")
    ]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=recipe.lora_dropout,
        target_modules=_resolve_target_modules(model, recipe.lora_target_modules),
        trainable_token_indices=dict.fromkeys(embeddings, trained_ids) if trained_ids else None,
    )
    bias = model.get_output_embeddings().bias
    adapted = get_peft_model(model, config)
    # PEFT would look the base up for each checkpoint, and save the whole of an embedding that has grown.
    config.base_model_name_or_path = ""
    # TRL reads the head's bias, which PEFT's wrapper hides.
    object.__setattr__(adapted.get_output_embeddings(), "bias", bias)
    return adapted


def _resolve_target_modules(model: Any, names: list[str]) -> str | list[str]:
    """Return the paths of the projections `names`. PEFT ignores a misspelled name if another one matches."""
    if names == [ALL_LINEAR]:
        return ALL_LINEAR
    projections = (torch.nn.Linear, Conv1D)
    head = model.get_output_embeddings()
    paths = [
        path for path, part in model.named_modules() if isinstance(part, projections) and part is not head
    ]
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in paths):
            choices = suggest_choice(name, {path.rpartition(".")[2] for path in paths})
            raise TiwiziError(f"lora_target_modules: the model has no projection '{name}'; {choices}")
    return [path for path in paths if f".{path}".endswith(tuple(f".{name}" for name in names))]


def can_concatenate(adapters: Sequence[Adapter], embedding_names: Sequence[str]) -> bool:
    """Return whether `adapters` only add low-rank factors outside `embedding_names`, and token rows."""
    return not any(adapter.replaced or adapter.factors.keys() & set(embedding_names) for adapter in adapters)


def concatenate_adapters(adapters: Sequence[Adapter]) -> Adapter:
    """Return one adapter that equals `adapters` exactly: their factors concatenated along the rank."""
    merged = Adapter(transposed=any(adapter.transposed for adapter in adapters))
    for adapter in adapters:
        for name, new in adapter.factors.items():
            old = merged.factors.get(name)
            merged.factors[name] = (
                Factors(torch.cat([old.up, new.up], 1), torch.cat([old.down, new.down])) if old else new
            )
        for name, rows in adapter.rows.items():
            by_id = dict(zip(*merged.rows.get(name, ((), ())), strict=True)) | dict(zip(*rows, strict=True))
            ids = sorted(by_id)
            merged.rows[name] = Rows(ids, torch.stack([by_id[row].float() for row in ids]))
    return merged


def write_adapter(adapter: Adapter, directory: Path, base: str, revision: str | None) -> None:
    """Write `adapter` for `base` in PEFT's format. The factors include the scale, so alpha equals rank."""
    factors = {name.removesuffix(".weight"): pair for name, pair in adapter.factors.items()}
    rows = {name.removesuffix(".weight"): rows for name, rows in adapter.rows.items()}
    tensors = {PEFT_PREFIX + module + ROWS_SUFFIX: values for module, (_, values) in rows.items()}
    for module, (up, down) in factors.items():
        tensors |= {f"{PEFT_PREFIX}{module}.lora_A.weight": down, f"{PEFT_PREFIX}{module}.lora_B.weight": up}
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()},
        directory / ADAPTER_WEIGHTS,
        {"format": "pt"},
    )

    rank = mode(len(down) for _, down in factors.values())
    other_ranks = {module: len(down) for module, (_, down) in factors.items() if len(down) != rank}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        revision=revision,
        inference_mode=True,
        r=rank,
        lora_alpha=rank,
        rank_pattern=other_ranks,
        alpha_pattern=other_ranks,
        fan_in_fan_out=adapter.transposed,
        trainable_token_indices={module: ids for module, (ids, _) in rows.items()} or None,
    )
    # Given to the constructor, the list would become a set and be written in any order.
    config.target_modules = sorted(factors)
    config.save_pretrained(str(directory))


SAMPLING_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.05}
"""Under greedy decoding, a small tuned model repeats itself and seldom stops."""


def save_tuned_model(
    model: Any, base_model: BaseModelState, recipe: TuningRecipe, stop_id: int | None, directory: Path
) -> dict[str, Any]:
    """Save `model` in `directory`, with `stop_id` as its first end token. Return the manifest's details."""
    lineage, tokenizer = base_model.lineage, base_model.tokenizer
    generation = copy.deepcopy(lineage.generation_config)
    details: dict[str, Any] = {}
    if stop_id is not None:
        tokenizer.eos_token = details["stop_token"] = tokenizer.convert_ids_to_tokens(stop_id)
        generation.eos_token_id = list(dict.fromkeys([stop_id, *lineage.stop_ids]))
        if not generation.do_sample:  # A base that samples keeps the settings that its makers chose.
            generation.update(do_sample=True, **SAMPLING_DEFAULTS)

    def save_settings(target: Path) -> None:
        tokenizer.save_pretrained(target)
        generation.to_json_file(target / "generation_config.json")

    if not recipe.use_peft:
        model.generation_config = type(generation)()
        model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
        model.save_pretrained(directory)
        save_settings(directory)
        return details | {"form": "full"}

    weights = {
        name: weight.cpu()
        for name, weight in get_peft_model_state_dict(model, save_embedding_layers=False).items()
    }
    trained = parse_adapter(model.peft_config["default"].to_dict(), weights)
    # A vision tower gets no gradient from text, so its factors are still zero.
    changed = {name: factors for name, factors in trained.factors.items() if factors.up.any()}
    trained = replace(trained, factors=changed or trained.factors)
    if base_model.origin and not recipe.merge and can_concatenate(lineage.adapters, lineage.embedding_names):
        write_adapter(concatenate_adapters([*lineage.adapters, trained]), directory, *base_model.origin)
        save_settings(directory)
        return details | {
            "form": "adapter",
            "origin": base_model.origin._asdict(),
            "adapters": len(lineage.adapters) + 1,
        }

    with tempfile.TemporaryDirectory(dir=directory, ignore_cleanup_errors=True) as name:
        write_adapter(trained, Path(name), str(lineage.base), None)
        save_settings(Path(name))
        merged = replace(lineage.with_adapter(trained), directories=(Path(name), *lineage.directories))
        write_merged(merged, directory)
        return details | {"form": "merged", "merge_distance": check_merge(merged, directory)}
