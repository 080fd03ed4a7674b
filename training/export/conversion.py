"""Converting a model and its tokenizer to GGUF, with one tensor in memory at a time."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter, TokenType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tiwizi.chat_format import find_end_of_turn_id
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import adds_bos_token
from tiwizi.licenses import combine_licenses
from tiwizi.lineage import Lineage
from tiwizi.spaces.metadata import METADATA_KEY, ModelMetadata
from tiwizi.spaces.prompts import LINE_TEMPLATE, NO_SPACE_KEY, TEXT_SPACE_KEY, build_messages
from tiwizi.training.export.families import (
    FAMILIES,
    ROPE_TYPES,
    check_architecture,
    check_tokenizer,
    get_context_length,
    get_head_size,
    get_layer_config,
    get_pre_tokenizer_name,
    get_rope_parameters,
)
from tiwizi.utils.logging import track_progress

_BYTE = re.compile("<0x[0-9A-F]{2}>")
_NO_MERGE = -1e9
_MAX_FREQUENCY_FACTOR = 1e30
"""A RoPE frequency that is divided by it leaves its dimensions unrotated."""
HEAD_NAME = "lm_head.weight"


@dataclass(frozen=True)
class Vocabulary:
    """A Hugging Face tokenizer, with what GGUF records about it."""

    tokenizer: Any
    backend: dict[str, Any]
    """The content of `tokenizer.json`."""
    pre_tokenizer: str | None
    """llama.cpp's name for a byte-level tokenizer's rules; None for the SentencePiece kind."""
    embedding_count: int
    stop_ids: list[int]
    """The tokens that end a reply, starting with the template's end-of-turn token."""
    template: str

    @property
    def has_space_prefix(self) -> bool:
        """Whether a space is prepended to the text, which llama.cpp also does after each control token."""
        return self.pre_tokenizer is None and self.tokenizer.tokenize("a")[0].startswith("▁")

    @property
    def space_key(self) -> str | None:
        """The metadata key to set if the model saw a space before a text, and none after a control token."""
        tokenizer = self.tokenizer
        stop_text = tokenizer.convert_ids_to_tokens(self.stop_ids[0])
        if (
            not (self.has_space_prefix and tokenizer.chat_template)
            or tokenizer.tokenize(f"{stop_text}a")[-1] != "a"
        ):
            return None
        first_id = tokenizer.apply_chat_template(build_messages("", ["a"]), return_dict=False)[0]
        return TEXT_SPACE_KEY if first_id in tokenizer.added_tokens_decoder else NO_SPACE_KEY

    def write(self, writer: GGUFWriter) -> None:
        tokens, types = zip(*self._list_tokens(), strict=True)
        merges = self.backend["model"]["merges"]
        # Ollama reads Gemma 4's vocabulary as merges, and any other SentencePiece vocabulary as scores.
        is_gemma4 = writer.arch == "gemma4" and not self.has_space_prefix
        model = "gpt2" if self.pre_tokenizer else "gemma4" if is_gemma4 else "llama"
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if model != "llama":
            writer.add_token_merges([" ".join(pair) for pair in merges])
        if self.pre_tokenizer:
            writer.add_bool("tokenizer.ggml.clean_spaces", False)
        else:
            # llama.cpp joins the pair whose result scores best, so a token's score is its first merge's rank.
            ranks = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([ranks.get(token, _NO_MERGE) for token in tokens])
            writer.add_add_space_prefix(self.has_space_prefix and self.space_key != TEXT_SPACE_KEY)
        if self.space_key:
            writer.add_bool(self.space_key, True)
        # For Gemma 4, llama.cpp adds the BOS token regardless, and Ollama would add a second one.
        writer.add_add_bos_token(adds_bos_token(self.tokenizer) and model != "gemma4")
        self._write_special_tokens(writer)
        writer.add_chat_template(self.template)

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        tokenizer = self.tokenizer
        eos_id = self.stop_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        writer.add_eos_token_id(eos_id)
        # If omitted, the BOS id would be 11, whatever that is in this vocabulary.
        writer.add_bos_token_id(eos_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        writer.add_add_eos_token(False)
        others = [token for token in self.stop_ids if token != eos_id]
        for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
            add(token)
        if tokenizer.pad_token_id is not None:
            writer.add_pad_token_id(tokenizer.pad_token_id)

    def _list_tokens(self) -> Iterator[tuple[str, TokenType]]:
        """Yield a token and its type for every embedding: llama.cpp loads no file with fewer."""
        bpe_tokens = {token_id: token for token, token_id in self.backend["model"]["vocab"].items()}
        # Gemma also lists its runs of spaces as added tokens, which llama.cpp would decode as "▁".
        added = {
            token["id"]: token
            for token in self.backend["added_tokens"]
            if token["content"].strip("▁") or token["id"] not in bpe_tokens
        }
        for token_id in range(self.embedding_count):
            if token_id in added:
                is_control = added[token_id]["special"] or token_id in self.stop_ids
                yield added[token_id]["content"], TokenType.CONTROL if is_control else TokenType.USER_DEFINED
            elif token_id in bpe_tokens:
                is_byte = not self.pre_tokenizer and _BYTE.fullmatch(bpe_tokens[token_id])
                yield bpe_tokens[token_id], TokenType.BYTE if is_byte else TokenType.NORMAL
            else:
                yield f"[PAD{token_id}]", TokenType.UNUSED


def read_vocabulary(tokenizer: Any, embedding_count: int, stop_ids: Sequence[int]) -> Vocabulary:
    """Describe `tokenizer` for a model with `embedding_count` embeddings and the generation `stop_ids`."""
    check_tokenizer(tokenizer)
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    size = max([*backend["model"]["vocab"].values(), *tokenizer.added_tokens_decoder]) + 1
    if size > embedding_count:
        raise TiwiziError(
            f"the tokenizer has {size:,} tokens but the model only {embedding_count:,} embedding rows: "
            "they do not belong together, or the embeddings were never resized"
        )
    # A config may still name the stop token of another vocabulary, where it is now an ordinary token.
    configured_ids = [token for token in stop_ids if token in tokenizer.added_tokens_decoder]
    candidates = (find_end_of_turn_id(tokenizer), tokenizer.eos_token_id, *configured_ids)
    stop_ids = list(dict.fromkeys(token for token in candidates if token is not None))
    if not stop_ids:
        raise TiwiziError("the tokenizer has no end token, so a reply would never stop: set its eos_token")
    template = tokenizer.get_chat_template() if tokenizer.chat_template else LINE_TEMPLATE
    # These tags only mark the tokens with a training loss, and some runtimes cannot parse them.
    template = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", template)
    template = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", template)
    return Vocabulary(
        tokenizer, backend, get_pre_tokenizer_name(backend), embedding_count, stop_ids, template
    )


@dataclass(frozen=True)
class TextWeight:
    """A weight of the text model. A vision or audio encoder is not exported."""

    stored_name: str
    """Its name in the lineage."""
    gguf_name: str
    shape: tuple[int, ...]


def list_text_weights(lineage: Lineage) -> dict[str, TextWeight]:
    """Return the weights to export, by their name in a text-only model. Raise if one cannot be exported."""
    config, model_name = lineage.config.get_text_config(), lineage.opened.inputs[0].name
    check_architecture(config, model_name)
    family, skeleton = FAMILIES[config.model_type], lineage.skeleton
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    tensor_map = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    decoder = skeleton.get_decoder()
    prefix = next(name for name, module in skeleton.named_modules() if module is decoder)
    tensors = {f"model.{name}": (f"{prefix}.{name}", tensor) for name, tensor in decoder.state_dict().items()}
    if (head := dict(skeleton.named_parameters()).get(HEAD_NAME)) is not None:
        tensors[HEAD_NAME] = HEAD_NAME, head
    weights = {}
    for name, (stored_name, tensor) in tensors.items():
        if stored_name not in lineage.shapes:
            raise TiwiziError(
                f"{model_name} lacks {stored_name}: a file of its weights is missing or incomplete"
            )
        is_embedding = stored_name in lineage.embedding_names
        shape = (config.vocab_size, *tensor.shape[1:]) if is_embedding else tuple(tensor.shape)
        if lineage.shapes[stored_name] != shape:
            raise TiwiziError(
                f"{stored_name} of {model_name} does not have the shape that its config.json gives"
            )
        module, _, suffix = name.rpartition(".")
        gguf_name = tensor_map.get_name(
            f"{module}.{family.renamed_suffixes.get(suffix, suffix)}", (".weight", ".bias")
        )
        if gguf_name is None:
            raise TiwiziError(f"{model_name} has {stored_name}, which llama.cpp has no tensor for")
        weights[name] = TextWeight(stored_name, gguf_name, shape)
    return weights


def count_parameters(lineage: Lineage) -> int:
    return sum(math.prod(weight.shape) for weight in list_text_weights(lineage).values())


def write_gguf(
    lineage: Lineage, vocabulary: Vocabulary, model_metadata: ModelMetadata, path: Path, quant: str = "F16"
) -> None:
    """Write the merged weights of `lineage` to the GGUF file `path`. `quant` is F16 or BF16."""
    config, weights = lineage.config.get_text_config(), list_text_weights(lineage).values()
    family = FAMILIES[config.model_type]
    # Norms, biases and convolutions stay in 32 bits, as llama.cpp's kernels expect.
    types = {weight: GGMLQuantizationType[quant if len(weight.shape) == 2 else "F32"] for weight in weights}
    with closing(GGUFWriter(path, family.architecture)) as writer:
        writer.add_name(model_metadata.title)
        writer.add_string(
            "general.license", combine_licenses(source.licence for source in lineage.opened.inputs)
        )
        writer.add_string(METADATA_KEY, model_metadata.to_json())
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
        _write_sampling(writer, lineage.generation_config)
        metadata = _build_dimensions(config) | _build_rope_metadata(config) | family.build_metadata(config)
        for key, value in metadata.items():
            getattr(writer, f"add_{key}")(value)
        vocabulary.write(writer)
        for weight, tensor_type in types.items():
            shape = weight.shape[::2] if len(weight.shape) == 3 else weight.shape  # A depthwise convolution.
            byte_count = math.prod(shape) * gguf.GGML_QUANT_SIZES[tensor_type][1]
            writer.add_tensor_info(weight.gguf_name, shape, np.dtype(np.float32), byte_count, tensor_type)
        if (factors := _compute_frequency_factors(config)) is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in track_progress(types, description="Converting", total=len(types), unit="tensor"):
            values = lineage.load_weight(weight.stored_name).numpy()
            values = family.convert_weight(config, weight.gguf_name, values)
            writer.write_tensor_data(_encode_tensor(values, types[weight], weight.stored_name))
        if factors is not None:
            writer.write_tensor_data(factors)


def _encode_tensor(values: np.ndarray, tensor_type: GGMLQuantizationType, name: str) -> np.ndarray:
    """Return the bytes of `values`, the weight `name`, in the floating-point `tensor_type`."""
    dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[tensor_type.name]
    weight = torch.from_numpy(values).to(dtype).contiguous()
    if not all(bound.isfinite() for bound in weight.aminmax()):
        raise TiwiziError(
            f"{name} contains NaN or values too large for 16 bits: the training may have diverged"
        )
    return weight.view(torch.uint8).numpy()


def _write_sampling(writer: gguf.GGUFWriter, generation_config: Any) -> None:
    """Write the sampling defaults that `generation_config` sets. Greedy decoding is temperature 0."""
    temperature: Any = 0.0 if generation_config.do_sample is False else generation_config.temperature
    for add_key, value in (
        (writer.add_sampling_temp, temperature),
        (writer.add_sampling_top_p, generation_config.top_p),
        (writer.add_sampling_top_k, generation_config.top_k),
        (writer.add_sampling_min_p, generation_config.min_p),
        (writer.add_sampling_penalty_repeat, generation_config.repetition_penalty),
    ):
        if value is not None:
            add_key(value)


def _build_dimensions(config: Any) -> dict[str, Any]:
    layer = get_layer_config(config)
    dimensions = {
        "vocab_size": config.vocab_size,
        "context_length": get_context_length(config),
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": layer.intermediate_size,
        "head_count": layer.num_attention_heads,
        "head_count_kv": layer.num_key_value_heads,
        "key_length": get_head_size(config),
        "value_length": get_head_size(config),
    }
    return dimensions | (
        {"layer_norm_rms_eps": config.rms_norm_eps} if hasattr(config, "rms_norm_eps") else {}
    )


def _compute_scaled_frequencies(config: Any) -> tuple[torch.Tensor, float]:
    """Return the RoPE frequencies and attention factor of the full-attention layers, from transformers."""
    layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
    compute = ROPE_INIT_FUNCTIONS[get_rope_parameters(config)["rope_type"]]
    return compute(get_layer_config(config), layer_type=layer_type)


def _build_rope_metadata(config: Any) -> dict[str, Any]:
    rope = get_rope_parameters(config)
    metadata = {
        "rope_dimension_count": int(get_head_size(config) * rope.get("partial_rotary_factor", 1)),
        "rope_freq_base": rope["rope_theta"],
    }
    if rope["rope_type"] not in ("linear", "yarn"):
        return metadata
    factor = rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"]
    metadata |= {"rope_scaling_type": gguf.RopeScalingType(rope["rope_type"]), "rope_scaling_factor": factor}
    if rope["rope_type"] == "yarn":
        # llama.cpp multiplies its attention factor by YaRN's default one.
        default_attention_factor = 1 + 0.1 * math.log(max(factor, 1))
        metadata |= {
            "rope_scaling_orig_ctx_len": rope["original_max_position_embeddings"],
            "rope_scaling_attn_factors": _compute_scaled_frequencies(config)[1] / default_attention_factor,
            **{f"rope_scaling_yarn_{key}": rope[key] for key in ("beta_fast", "beta_slow") if rope.get(key)},
        }
    return metadata


def _compute_frequency_factors(config: Any) -> np.ndarray | None:
    """Return the divisor of each RoPE frequency, for a scaling that llama.cpp does not compute itself."""
    rope, size = get_rope_parameters(config), get_head_size(config)
    if rope["rope_type"] in ROPE_TYPES:
        return None
    unscaled: torch.Tensor = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    return (unscaled / _compute_scaled_frequencies(config)[0]).clamp(max=_MAX_FREQUENCY_FACTOR).numpy()
