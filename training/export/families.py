"""The model families and tokenizers that can be exported to GGUF, and how each differs from Llama.

Training reads this module too, so it imports neither torch nor gguf. The conversion takes tensor names from
the `gguf` package and the common dimensions from the config: a family's entry lists only the rest.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiwizi.chat_format import find_end_of_turn_id
from tiwizi.errors import TiwiziError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_PREFIX}{_UPPER}*{_LOWER}+", f"{_PREFIX}{_UPPER}+{_LOWER}*")
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_PATTERN = rf"{_CONTRACTIONS}|{_PREFIX}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN35_PATTERN = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
TEKKEN_PATTERN = "|".join([*_CASED_WORDS, r"\p{N}", rf"{_SYMBOLS}[\r\n/]*", _SPACES])
AYA_PATTERNS = (
    r"\d{1,3}(?=(?:\d{3})*\b)",
    "|".join(
        [
            *(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS),
            r"\p{N}{1,3}",
            rf"{_SYMBOLS}[\r\n/]*",
            _SPACES,
        ]
    ),
)
_PRE_TOKENIZER_NAMES = {
    ("GPT-2",): "gpt-2",
    ("Digits", "GPT-2"): "smollm",
    (QWEN_PATTERN,): "qwen2",
    (QWEN35_PATTERN,): "qwen35",
    (LLAMA3_PATTERN,): "llama-bpe",
    (TEKKEN_PATTERN,): "tekken",
    AYA_PATTERNS: "tiny_aya",
}
ROPE_TYPES = ("default", "linear", "yarn")
"""The kinds of RoPE scaling that llama.cpp computes for every architecture."""


@dataclass(frozen=True)
class Family:
    """How a transformers model type maps to the llama.cpp `architecture`. Functions take the text config."""

    name: str
    architecture: str
    build_metadata: Callable[[Any], dict[str, Any]] = lambda config: {}
    """Returns the family's own GGUF metadata: the key `x` is written by `GGUFWriter.add_x`."""
    convert_weight: Callable[[Any, str, np.ndarray], np.ndarray] = lambda config, name, weight: weight
    """Returns the weight with the GGUF `name` as llama.cpp expects it."""
    find_limits: Callable[[Any], dict[str, bool]] = lambda config: {}
    """Tells, for each feature that llama.cpp lacks in this architecture, whether the config uses it."""
    renamed_suffixes: Mapping[str, str] = field(default_factory=dict)
    """For the weights that the tensor map of `gguf` knows under another name."""
    activation: str = "silu"
    rope_types: tuple[str, ...] = ROPE_TYPES
    has_sliding_window: bool = False


def get_layer_config(config: Any, layer_type: str = "full_attention") -> Any:
    """Return the settings of the layers of `layer_type`. In Gemma 4, the head size depends on it."""
    return config.per_layer_config[layer_type] if config.is_heterogeneous else config


def get_head_size(config: Any, layer_type: str = "full_attention") -> int:
    layer = get_layer_config(config, layer_type)
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)


def get_rope_parameters(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    return dict(config.rope_parameters.get(layer_type, config.rope_parameters))


def _list_sliding_layers(config: Any) -> list[bool]:
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        return [bool(getattr(config, "sliding_window", None))] * int(config.num_hidden_layers)
    return [layer_type == "sliding_attention" for layer_type in layer_types]


def get_context_length(config: Any) -> int:
    """Return the context length of the GGUF file.

    Where llama.cpp has no sliding window, it is the window's size, up to which full attention is identical.
    """
    is_capped = any(_list_sliding_layers(config)) and not FAMILIES[config.model_type].has_sliding_window
    return int(min(config.max_position_embeddings, config.sliding_window if is_capped else math.inf))


def _interleave_rope_halves(config: Any, name: str, weight: np.ndarray) -> np.ndarray:
    """Transformers pairs the two halves of a head for RoPE; llama.cpp's Llama pairs adjacent dimensions."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return weight
    halves = weight.reshape(-1, 2, get_head_size(config) // 2, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _find_full_attention_interval(config: Any) -> int | None:
    """Return n if exactly every nth layer has full attention."""
    indexes = [index for index, kind in enumerate(config.layer_types) if kind == "full_attention"]
    is_regular = indexes and indexes == list(range(indexes[0], config.num_hidden_layers, indexes[0] + 1))
    return indexes[0] + 1 if is_regular else None


def _build_sliding_window_metadata(config: Any) -> dict[str, Any]:
    return {
        "sliding_window": config.sliding_window,
        # Older versions of llama.cpp read only an interval.
        "sliding_window_pattern": _find_full_attention_interval(config) or _list_sliding_layers(config),
        "rope_freq_base_swa": get_rope_parameters(config, "sliding_attention")["rope_theta"],
    }


def _build_cohere_metadata(config: Any) -> dict[str, Any]:
    return {"logit_scale": config.logit_scale, "layer_norm_eps": config.layer_norm_eps}


def _find_cohere_limits(config: Any) -> dict[str, bool]:
    return {
        "untied embeddings": not config.tie_word_embeddings,
        "query and key normalization": getattr(config, "use_qk_norm", False),
    }


def _build_gemma_metadata(config: Any) -> dict[str, Any]:
    # In llama.cpp, 0 disables soft-capping.
    return _build_sliding_window_metadata(config) | {
        "final_logit_softcapping": config.final_logit_softcapping or 0.0
    }


def _convert_gemma3_weight(config: Any, name: str, weight: np.ndarray) -> np.ndarray:
    """Norms are stored as offsets from 1. The query norm also corrects llama.cpp's fixed attention scale."""
    if name.endswith("attn_q_norm.weight"):
        is_27b = config.num_hidden_layers == 62
        scalar = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        return np.asarray((weight + 1) * math.sqrt(scalar / config.query_pre_attn_scalar))
    return weight + 1 if name.endswith("norm.weight") else weight


def _build_gemma4_metadata(config: Any) -> dict[str, Any]:
    layers = [get_layer_config(config, layer_type) for layer_type in config.layer_types]
    first_shared_layer = len(layers) - config.num_kv_shared_layers
    sliding_keys = ("key_length_swa", "value_length_swa", "rope_dimension_count_swa")
    return _build_gemma_metadata(config) | {
        **dict.fromkeys(sliding_keys, get_head_size(config, "sliding_attention")),
        "rope_dimension_count": get_head_size(config),
        "sliding_window_pattern": _list_sliding_layers(config),
        "shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [
            config.intermediate_size
            * (2 if config.use_double_wide_mlp and index >= first_shared_layer else 1)
            for index in range(len(layers))
        ],
    }


def _build_qwen35_metadata(config: Any) -> dict[str, Any]:
    return {
        "ssm_conv_kernel": config.linear_conv_kernel_dim,
        "ssm_state_size": config.linear_key_head_dim,
        "ssm_group_count": config.linear_num_key_heads,
        "ssm_time_step_rank": config.linear_num_value_heads,
        "ssm_inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": _find_full_attention_interval(config),
        "rope_dimension_sections": [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0],
    }


def _find_qwen35_limits(config: Any) -> dict[str, bool]:
    return {
        "full attention at irregular intervals": not _find_full_attention_interval(config),
        "linear attention heads of two sizes": config.linear_key_head_dim != config.linear_value_head_dim,
    }


def _convert_qwen35_weight(config: Any, name: str, weight: np.ndarray) -> np.ndarray:
    """Transformers groups the value heads of linear attention by key head, and llama.cpp tiles them."""

    def tile_heads(rows: np.ndarray, head_size: int) -> np.ndarray:
        # Query and key rows, if any, come before the value rows.
        start = len(rows) - config.linear_num_value_heads * head_size
        order = np.arange(start, len(rows)).reshape(config.linear_num_key_heads, -1, head_size)
        return rows[[*range(start), *order.swapaxes(0, 1).ravel()]]

    match name.split(".")[2:3]:
        case ["attn_qkv" | "attn_gate" | "ssm_conv1d"]:
            return tile_heads(weight.reshape(len(weight), -1), config.linear_value_head_dim)
        case ["ssm_out"]:
            return tile_heads(weight.T, config.linear_value_head_dim).T
        case ["ssm_alpha" | "ssm_beta" | "ssm_dt"]:
            return tile_heads(weight, 1)
        case ["ssm_a"]:
            return tile_heads(-np.exp(weight), 1)
        case ["ssm_norm"]:
            return weight
    return weight + 1 if name.endswith("norm.weight") else weight


_LLAMA_ROPE_TYPES = (*ROPE_TYPES, "llama3")
FAMILIES = {
    "llama": Family("Llama", "llama", convert_weight=_interleave_rope_halves, rope_types=_LLAMA_ROPE_TYPES),
    "mistral": Family(
        "Mistral", "llama", convert_weight=_interleave_rope_halves, rope_types=_LLAMA_ROPE_TYPES
    ),
    "smollm3": Family(
        "SmolLM3",
        "smollm3",
        convert_weight=_interleave_rope_halves,
        find_limits=lambda config: {
            "no_rope_layers other than every fourth": any(
                bool(has_rope) != (index % 4 < 3) for index, has_rope in enumerate(config.no_rope_layers)
            )
        },
    ),
    "qwen2": Family("Qwen2", "qwen2"),
    "qwen3": Family("Qwen3", "qwen3"),
    "qwen3_5_text": Family(
        "Qwen3.5",
        "qwen35",
        _build_qwen35_metadata,
        _convert_qwen35_weight,
        _find_qwen35_limits,
        renamed_suffixes={"dt_bias": "dt_proj.bias"},
    ),
    "gemma3_text": Family(
        "Gemma 3",
        "gemma3",
        _build_gemma_metadata,
        _convert_gemma3_weight,
        lambda config: {"bidirectional attention": config.use_bidirectional_attention},
        activation="gelu_pytorch_tanh",
        has_sliding_window=True,
    ),
    "gemma4_text": Family(
        "Gemma 4",
        "gemma4",
        _build_gemma4_metadata,
        find_limits=lambda config: {"a mixture of experts": config.enable_moe_block},
        renamed_suffixes={"layer_scalar": "layer_scalar.weight"},
        activation="gelu_pytorch_tanh",
        rope_types=("proportional",),
        has_sliding_window=True,
    ),
    "cohere": Family("Cohere", "command-r", _build_cohere_metadata, find_limits=_find_cohere_limits),
    "cohere2": Family(
        "Cohere 2",
        "cohere2",
        lambda config: _build_cohere_metadata(config) | _build_sliding_window_metadata(config),
        find_limits=_find_cohere_limits,
        has_sliding_window=True,
    ),
}
"""By the `model_type` of the text config."""


def find_export_error(config: Any, tokenizer: Any) -> str | None:
    """Return why `tiwizi gguf` rejects a model with this transformers `config` and `tokenizer`, or None."""
    try:
        check_architecture(config, "it")
        check_tokenizer(tokenizer)
    except TiwiziError as error:
        return str(error)
    return None


def check_architecture(config: Any, model_name: str) -> None:
    """Raise unless llama.cpp runs the text model of `config`. `model_name` starts the error message."""
    config = config.get_text_config()
    family = FAMILIES.get(config.model_type)
    if family is None:
        names = ", ".join(family.name for family in FAMILIES.values())
        raise TiwiziError(f"{model_name} is a {config.model_type} model: only {names} can be exported")
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    rope = get_rope_parameters(config)
    limits = {
        f"the activation {activation}": activation != family.activation,
        f"{rope['rope_type']} RoPE scaling": rope["rope_type"] not in family.rope_types,
        "YaRN with truncate=false": not rope.get("truncate", True),
    }
    for feature, is_used in (limits | family.find_limits(config)).items():
        if is_used:
            raise TiwiziError(f"{model_name} uses {feature}, which cannot be exported")


def check_tokenizer(tokenizer: Any) -> None:
    """Raise unless llama.cpp can tokenize as `tokenizer` does, and stop where its template ends a turn."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TiwiziError("the tokenizer has no tokenizer.json, so it cannot be exported")
    get_pre_tokenizer_name(json.loads(tokenizer.backend_tokenizer.to_str()))
    if tokenizer.chat_template and find_end_of_turn_id(tokenizer) is None:
        raise TiwiziError(
            "the chat template puts no special token after an answer, so a reply would never stop"
        )


def get_pre_tokenizer_name(backend: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for the split rules of `backend`, a `tokenizer.json`; None for SentencePiece.

    llama.cpp's converter derives the name from a hash of some token ids, which one new merge can change.
    """
    model = backend["model"]
    if model["type"] != "BPE":
        raise TiwiziError(f"the tokenizer is {model['type']}, and only a BPE tokenizer can be exported")
    if model["byte_fallback"]:
        return None
    name = _PRE_TOKENIZER_NAMES.get(
        tuple(_list_pre_tokenizer_steps(backend["pre_tokenizer"] or {"type": "None"}))
    )
    if name is None:
        raise TiwiziError(
            "the tokenizer splits text by rules that cannot be exported: "
            "those of GPT-2, SmolLM, Qwen, Llama 3, Mistral, Cohere and SentencePiece can"
        )
    # Under Llama 3's name, a word of the vocabulary is one token even if no merges lead to it.
    return "dbrx" if name == "llama-bpe" and not model["ignore_merges"] else name


def _list_pre_tokenizer_steps(step: dict[str, Any]) -> Iterator[str]:
    if step["type"] == "Sequence":
        for inner in step["pretokenizers"]:
            yield from _list_pre_tokenizer_steps(inner)
    elif step["type"] == "Split":
        yield step["pattern"].get("Regex", "")
    elif step["type"] != "ByteLevel":
        yield step["type"]
    elif step["use_regex"]:
        yield "GPT-2"
