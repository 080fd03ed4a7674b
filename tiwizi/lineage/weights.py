"""Resolving a model to its base and PEFT adapters, and computing one merged weight at a time."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tiwizi.errors import TiwiziError
from tiwizi.inputs import MODEL_FILES, TOKENIZER_FILES, OpenedModel, open_model
from tiwizi.manifest import Input, merge_provenance

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
# With these, the adapted weight is not the base's plus a product of two factors.
LORA_VARIANT_KEYS = (
    "use_dora",
    "lora_bias",
    "use_qalora",
    "alora_invocation_tokens",
    "target_parameters",
    "layer_replication",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# These change the base's weights as training begins, and the adapter does not hold that change.
BASE_MODIFYING_INITIALIZATIONS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Factors(NamedTuple):
    """The weight gains `up @ down`; `up` is already scaled."""

    up: torch.Tensor
    down: torch.Tensor


class Rows(NamedTuple):
    """The rows `ids` are set to `values`; the matrix grows if it must."""

    ids: list[int]
    values: torch.Tensor


@dataclass(frozen=True)
class Adapter:
    """Each mapping is keyed by the name of a weight."""

    factors: dict[str, Factors] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    replaced: dict[str, torch.Tensor] = field(default_factory=dict)
    transposed: bool = False
    """Whether projections are stored transposed, as in GPT-2."""

    @property
    def names(self) -> set[str]:
        return {*self.factors, *self.rows, *self.replaced}

    def keeps_tied(self, first: str, second: str) -> bool:
        """Return whether the tied weights `first` and `second` remain equal under this adapter."""
        one, other = self.replaced.get(first), self.replaced.get(second)
        is_equal = one is other if one is None or other is None else torch.equal(one, other)
        return is_equal and not self.factors.keys() & {first, second}

    def get_adapted_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the weight `name`, now `shape`, once this adapter is applied."""
        shape = tuple(self.replaced[name].shape) if name in self.replaced else shape
        return (max(shape[0], max(self.rows[name].ids) + 1), *shape[1:]) if name in self.rows else shape

    def apply(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return the float32 `weight` of `name` with this adapter applied. It may be overwritten."""
        if name in self.replaced:
            weight = self.replaced[name].to(torch.float32, copy=True)
        if name in self.factors:
            up, down = self.factors[name]
            weight = weight.addmm_(down.T, up.T) if self.transposed else weight.addmm_(up, down)
        if name in self.rows:
            ids, values = self.rows[name]
            missing = self.get_adapted_shape(name, tuple(weight.shape))[0] - len(weight)
            if missing:
                weight = torch.cat([weight, weight.new_zeros(missing, *weight.shape[1:])])
            weight[ids] = values.float()
        return weight


def read_adapter_config(directory: Path) -> dict[str, Any]:
    """Read the PEFT config in `directory`, and reject anything but plain LoRA."""
    try:
        settings: dict[str, Any] = json.loads((directory / ADAPTER_CONFIG).read_bytes())
    except ValueError:
        raise TiwiziError(f"{directory / ADAPTER_CONFIG} is not valid JSON") from None
    variant = next((key for key in LORA_VARIANT_KEYS if settings.get(key)), None)
    if settings.get("peft_type") != "LORA" or variant:
        raise _make_unsupported_error(directory, variant or settings.get("peft_type"))
    if (start := str(settings.get("init_lora_weights")).lower()).startswith(BASE_MODIFYING_INITIALIZATIONS):
        raise _make_unsupported_error(directory, start)
    return settings


def read_adapter(directory: Path) -> Adapter:
    """Read the PEFT adapter in `directory`."""
    try:
        tensors = load_file(directory / ADAPTER_WEIGHTS)
    except FileNotFoundError:
        raise TiwiziError(f"{directory} has no {ADAPTER_WEIGHTS}: save the adapter again with PEFT") from None
    except SafetensorError as error:
        raise TiwiziError(f"{directory / ADAPTER_WEIGHTS} is damaged ({error})") from None
    return parse_adapter(read_adapter_config(directory), tensors, directory)


def parse_adapter(
    settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], directory: Path | None = None
) -> Adapter:
    """Build an adapter from PEFT's config `settings` and state dict `tensors`. Errors name `directory`."""
    adapter = Adapter(transposed=bool(settings.get("fan_in_fan_out")))
    for key, tensor in tensors.items():
        name = key.removeprefix(PEFT_PREFIX)
        if name.endswith(".lora_A.weight"):
            module = name.removesuffix(".lora_A.weight")
            up = tensors[key.replace(".lora_A.", ".lora_B.")].float() * _compute_scale(
                settings, module, len(tensor)
            )
            adapter.factors[f"{module}.weight"] = Factors(up, tensor.float())
        elif name.endswith(ROWS_SUFFIX):
            module = name.removesuffix(ROWS_SUFFIX)
            table = settings["trainable_token_indices"]
            # A tied head has no entry of its own.
            if ids := _match_pattern(table, module) if isinstance(table, dict) else table:
                adapter.rows[f"{module}.weight"] = Rows(ids, tensor)
        elif re.search(r"\.(modules_to_save|original_module)\.", name):
            continue  # PEFT saves a grown embedding once more under its plain name.
        elif ".lora_" not in name:
            adapter.replaced[re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", name)] = tensor
        elif not name.endswith(".lora_B.weight"):
            raise _make_unsupported_error(directory, name)
    return adapter


def _compute_scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    alpha = _match_pattern(settings.get("alpha_pattern") or {}, module, settings["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def _match_pattern(by_pattern: Mapping[str, Any], module: str, default: Any = None) -> Any:
    """Return the value of the key of `by_pattern` that matches the end of the path `module`."""
    return next(
        (value for end, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({end})", module)), default
    )


def _make_unsupported_error(directory: Path | None, reason: object) -> TiwiziError:
    return TiwiziError(
        f"{directory} is not a plain LoRA adapter ({reason}): merge it with PEFT, then name the result"
    )


MAX_LINEAGE_LENGTH = 16


@dataclass(frozen=True)
class _StoredWeight:
    file: Path
    key: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Lineage:
    """A full-precision base model and the adapters that apply to it."""

    opened: OpenedModel
    """The requested model, whose inputs include those of its base."""
    base: Path
    hub_base: Input | None
    """The base's Hub id and commit; None for a local directory."""
    adapters: tuple[Adapter, ...] = ()
    """In the order in which they apply."""
    directories: tuple[Path, ...] = ()
    """The adapters' directories, latest first."""

    def with_adapter(self, adapter: Adapter) -> "Lineage":
        return replace(self, adapters=(*self.adapters, adapter))

    def find_newest_file(self, file: str) -> Path | None:
        """Return the directory of the latest adapter, or else the base, that contains `file`."""
        return next(
            (directory for directory in (*self.directories, self.base) if (directory / file).is_file()), None
        )

    @cached_property
    def config(self) -> Any:
        config = self._load_base_config()
        if self.adapters:
            set_vocab_size(config, self.shapes[self.embedding_names[0]][0])
            if self.stop_ids:
                config.get_text_config().eos_token_id = self.stop_ids[0]
        return config

    @cached_property
    def generation_config(self) -> GenerationConfig:
        directory = self.find_newest_file("generation_config.json")
        return (
            GenerationConfig.from_pretrained(directory)
            if directory
            else GenerationConfig.from_model_config(self._load_base_config())
        )

    @property
    def stop_ids(self) -> list[int]:
        stops = self.generation_config.eos_token_id
        return [stops] if isinstance(stops, int) else list(stops or [])

    @cached_property
    def skeleton(self) -> Any:
        """The base model on the meta device."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self._load_base_config(), trust_remote_code=False)

    @cached_property
    def embedding_names(self) -> list[str]:
        """The weights that have a row for each token: the input's, then the output's unless it is tied.

        Gemma 4's small models have a third, with each token's input to every layer.
        """
        embeddings = [self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings()]
        if _has_per_layer_embeddings(self.skeleton.config.get_text_config()):
            embeddings.append(self.skeleton.get_per_layer_input_embeddings())
        names = {id(weight): name for name, weight in self.skeleton.named_parameters()}
        return list(
            dict.fromkeys(names[id(weight)] for embedding in embeddings for weight in embedding.parameters())
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: stored.shape for name, stored in self._stored.items()}
        for adapter in self.adapters:
            self._check_adapter_shapes(adapter, shapes)
            shapes = {name: adapter.get_adapted_shape(name, shape) for name, shape in shapes.items()}
        return shapes

    def get_stored_key(self, name: str) -> str:
        """Return the key of the weight `name` in the base's files, under which other programs expect it."""
        return self._stored[name].key

    def load_weight(self, name: str) -> torch.Tensor:
        """Return the merged weight `name` in float32."""
        stored = self._stored[name]
        with safe_open(stored.file, "pt") as file:
            weight: torch.Tensor = file.get_tensor(stored.key).to(torch.float32, copy=True)
        for adapter in self.adapters:
            weight = adapter.apply(name, weight)
        return weight

    @cached_property
    def _stored(self) -> dict[str, _StoredWeight]:
        """The stored weights by their name in the loaded model, without a tied head."""
        if getattr(self._load_base_config(), "quantization_config", None):
            base = self.hub_base.name if self.hub_base else self.base
            where = f" in {ADAPTER_CONFIG}, as base_model_name_or_path" if self.directories else ""
            raise TiwiziError(f"{base} has quantized weights: name its full-precision model{where}")
        names = self.skeleton.state_dict()
        # Gemma 3, for one, is stored under other names than it has once loaded.
        renamings = [
            mapping
            for mapping in get_model_conversion_mapping(self.skeleton)
            if isinstance(mapping, WeightRenaming)
        ]
        found = {}
        for path in _list_weight_files(self.base):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a mapping)
                        renamed, _ = rename_source_key(
                            key, renamings, [], self.skeleton.base_model_prefix, names
                        )
                        name = renamed if renamed in names else key
                        found[name] = _StoredWeight(path, key, tuple(file.get_slice(key).get_shape()))
            except SafetensorError as error:
                raise TiwiziError(f"{path} is damaged ({error})") from None
        return {name: stored for name, stored in found.items() if name not in self._tied}

    @cached_property
    def _tied(self) -> set[str]:
        every_name = {name for name, _ in self.skeleton.named_parameters(remove_duplicate=False)}
        return every_name - {name for name, _ in self.skeleton.named_parameters()}

    def _check_adapter_shapes(self, adapter: Adapter, shapes: dict[str, tuple[int, ...]]) -> None:
        name = self.opened.inputs[0].name
        if not all(adapter.keeps_tied(self.embedding_names[0], head) for head in self._tied):
            raise TiwiziError(f"{name} unties tied embeddings: untie the base and merge it with PEFT first")
        unknown = adapter.names - shapes.keys() - self._tied
        for weight, (up, down) in adapter.factors.items():
            if sorted(shapes.get(weight, ())) != sorted((len(up), down.shape[1])):
                unknown.add(weight)
        if unknown:
            raise TiwiziError(f"{name} does not fit its base, which has no {min(unknown)} of that shape")

    def _load_base_config(self) -> PreTrainedConfig:
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(self.base, trust_remote_code=False)
        except ValueError as error:
            raise TiwiziError(f"{self.base}: {str(error).splitlines()[0]}") from None
        return config


def set_vocab_size(config: PreTrainedConfig, size: int) -> None:
    """Give every token embedding of `config` `size` rows."""
    text_config = config.get_text_config()
    if _has_per_layer_embeddings(text_config):
        text_config.vocab_size_per_layer_input = size
    text_config.vocab_size = size


def _has_per_layer_embeddings(config: Any) -> bool:
    width = getattr(config, "hidden_size_per_layer_input", 0)
    return bool(width) and config.vocab_size_per_layer_input == config.vocab_size


def _list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files in `directory`. A missing shard is an error."""
    index, single_file = directory / "model.safetensors.index.json", directory / "model.safetensors"
    files = [single_file]
    if index.is_file() and not single_file.is_file():
        files = [
            directory / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    if missing := [file.name for file in files if not file.is_file()]:
        raise TiwiziError(f"{directory} has no weights in {missing[0]}")
    return files


def open_lineage(location: str, *, base_weights: bool = True) -> Lineage:
    """Open the model or adapter at `location`, a directory or Hub id. A dry run needs no `base_weights`."""
    files = MODEL_FILES if base_weights else [*TOKENIZER_FILES, ADAPTER_WEIGHTS]
    chain = [open_model(location, files)]
    while (chain[-1].directory / ADAPTER_CONFIG).is_file():
        if len(chain) == MAX_LINEAGE_LENGTH:
            raise TiwiziError(
                f"{location} descends from itself: check base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        location = read_base_location(chain[-1].directory)
        chain.append(open_model(location, files))
    *adapted, base = chain
    if not (base.directory / "config.json").is_file():
        raise TiwiziError(f"{location} is not a model: it has no config.json")
    return Lineage(
        opened=replace(chain[0], inputs=merge_provenance(*(link.inputs for link in chain))),
        base=base.directory,
        hub_base=None if Path(location).is_dir() else base.inputs[0],
        adapters=tuple(read_adapter(link.directory) for link in reversed(adapted)),
        directories=tuple(link.directory for link in adapted),
    )


def read_base_location(adapter: Path) -> str:
    """Return the location of the base model that the directory `adapter` names."""
    settings = read_adapter_config(adapter)
    base: str | None = settings.get("base_model_name_or_path")
    if not base:
        raise TiwiziError(f"{adapter / ADAPTER_CONFIG} does not name its base: set base_model_name_or_path")
    return f"{base}@{settings['revision']}" if settings.get("revision") and not Path(base).is_dir() else base
