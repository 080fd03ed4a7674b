"""Runs a transformers model, or an adapter merged into its base."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import psutil
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    GenerationConfig,
    StoppingCriteriaList,
)
from transformers.cache_utils import DynamicLayer
from transformers.utils import logging

from tiwizi.chat_format import Chat, stops_at_end_of_turn
from tiwizi.devices import DTYPES, get_device, list_fast_precisions
from tiwizi.evaluation.likelihood import count_shared_tokens, get_max_shared_length, make_model_scorer
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.evaluation.runtime import Runtime
from tiwizi.lineage import load_model, load_tokenizer, open_lineage
from tiwizi.utils.logging import logger

MAX_FLOAT32_PARAMETERS = 2_000_000_000
TOKENS_PER_ROUND = 4
GROUPED_ATTENTION = "tiwizi_grouped_sdpa"


def select_dtype(precision: str, parameter_count: int) -> torch.dtype:
    """Resolve `precision`. `auto` is float32 where it fits, so that scores do not depend on the hardware."""
    if precision != "auto":
        return DTYPES[precision]
    if parameter_count <= MAX_FLOAT32_PARAMETERS:
        return torch.float32
    # A device with no fast 16-bit type still needs one to fit the weights.
    return DTYPES[next((name for name in list_fast_precisions() if name != "fp32"), "bf16")]


class PreallocatedCacheLayer(DynamicLayer):
    """A KV cache layer that appends in place, up to `max_length` tokens.

    `DynamicLayer` copies its contents for every new token, and `StaticLayer` attends over its full length.
    """

    def __init__(self, max_length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capacity = max_length
        self._buffers: list[torch.Tensor] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start, states = self.get_seq_length(), (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*states)
            self._buffers = [
                state.new_empty(*state.shape[:2], self._capacity, state.shape[3]) for state in states
            ]
        end = start + key_states.shape[2]
        for buffer, state in zip(self._buffers, states, strict=True):
            buffer[:, :, start:end] = state
        return self._set_length(end)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        length = self.get_seq_length()
        for buffer in self._buffers:
            buffer[: len(beam_idx), :, :length] = buffer[beam_idx, :, :length]
        self._buffers = [buffer[: len(beam_idx)] for buffer in self._buffers]
        self._set_length(length)

    def _set_length(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = keys, values = [buffer[:, :, :length] for buffer in self._buffers]
        return keys, values


def create_kv_cache(config: Any, max_length: int) -> DynamicCache:
    """Return a cache for `max_length` tokens. Sliding-window and recurrent layers keep their own classes."""
    cache = DynamicCache(config=config)
    cache.layers = [
        PreallocatedCacheLayer(max_length) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
    return cache


def count_kv_elements_per_token(config: Any) -> int:
    config = config.get_text_config()
    return 2 * sum(
        (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)
        * int(getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)
        for layer in (
            config.per_layer_config if config.is_heterogeneous else [config] * config.num_hidden_layers
        )
    )


def compute_grouped_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """SDPA. For one new token, the query heads that share a key head become rows of one query.

    With a mask, transformers would copy the whole cache once for each of those heads.
    """
    batch_size, head_count, length, head_size = query.shape
    if length > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(batch_size, key.shape[1], -1, head_size),
        key,
        value,
        attention_mask,
        scale=options["scaling"],
    )
    return output.reshape(batch_size, 1, head_count, -1), None


class TorchRuntime(Runtime):
    """The model or adapter at `location`, a directory or a Hub id."""

    def __init__(self, location: str, recipe: EvalRecipe) -> None:
        logging.disable_progress_bar()
        lineage = open_lineage(location)
        dtype = select_dtype(recipe.precision, sum(map(math.prod, lineage.shapes.values())))
        self.recipe = recipe
        self.tokenizer = load_tokenizer(lineage)
        self.model = load_model(lineage, dtype, get_device())
        if get_max_shared_length(self.model.config):
            AttentionInterface.register(GROUPED_ATTENTION, compute_grouped_attention)
            AttentionMaskInterface.register(GROUPED_ATTENTION, AttentionMaskInterface()["sdpa"])
            self.model.get_decoder().set_attn_implementation(GROUPED_ATTENTION)
        # A model's own sampling settings, such as a repetition penalty, would bias the metrics.
        self.model.generation_config = GenerationConfig()
        scorer = make_model_scorer(self.model, self.tokenizer, recipe.context)
        if not stops_at_end_of_turn(self.tokenizer, lineage.stop_ids):
            logger.info(
                f"{location} does not stop at its chat template's end of turn: evaluating it as a base model"
            )
            self.tokenizer.chat_template = None
        self.template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else None
        self.stop_ids = {*lineage.stop_ids, *scorer.end_ids}
        # Instruction tuning changes the EOS token, and plain text still ends with the base's.
        self.scorer = replace(scorer, end_ids=sorted(self.stop_ids))

    def compute_batch_size(self, sequence_length: int) -> int:
        """The KV cache gets half of the memory that the weights leave."""
        model = self.model
        is_cuda = model.device.type == "cuda"
        total_bytes = torch.cuda.mem_get_info(model.device)[1] if is_cuda else psutil.virtual_memory().total
        sequence_bytes = sequence_length * count_kv_elements_per_token(model.config) * model.dtype.itemsize
        max_batch_size = (total_bytes - model.get_memory_footprint()) // (2 * sequence_bytes)
        return int(max(1, min(self.recipe.batch_size, max_batch_size)))

    def apply_chat_template(self, chat: Chat) -> list[int]:
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
        return list(self.tokenizer.apply_chat_template(chat, **options))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    @torch.inference_mode()
    def generate_tokens(
        self, prompts: Sequence[list[int]], max_new_tokens: int, stop_at_newline: bool
    ) -> list[list[int]]:
        """Finished sequences are removed from the batch every `TOKENS_PER_ROUND` tokens."""
        stop_ids = sorted(self.stop_ids)
        tokens, mask, cache = self._start_batch(prompts, max_new_tokens)
        sampling = {"do_sample": True, "temperature": self.recipe.temperature, "top_k": 0}
        torch.manual_seed(self.recipe.seed)
        active_outputs = outputs = [list[int]() for _ in prompts]
        for generated_count in range(0, max_new_tokens, TOKENS_PER_ROUND):
            tokens = self.model.generate(
                input_ids=tokens,
                attention_mask=mask,
                cache=cache,
                max_new_tokens=min(TOKENS_PER_ROUND, max_new_tokens - generated_count),
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
                use_cache=True,
                stopping_criteria=StoppingCriteriaList([self._ends_with_newline] if stop_at_newline else []),
                **(sampling if self.recipe.temperature else {}),
            )
            new_tokens = tokens[:, mask.shape[1] :]
            for output, row in zip(active_outputs, new_tokens.tolist(), strict=True):
                output += row
            # A sequence that finished earlier in the round is padded with a stop token.
            is_finished = torch.isin(new_tokens[:, -1], new_tokens.new_tensor(stop_ids))
            is_finished |= self._ends_with_newline(new_tokens) & stop_at_newline
            active = torch.where(~is_finished)[0]
            if not len(active):
                break
            if len(active) < len(active_outputs):
                cache.reorder_cache(cast(torch.LongTensor, active))
            active_outputs = [active_outputs[index] for index in active.tolist()]
            tokens, mask = tokens[active], torch.cat([mask, torch.ones_like(new_tokens)], dim=1)[active]
        return outputs

    def _start_batch(
        self, prompts: Sequence[list[int]], max_new_tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor, DynamicCache]:
        """Return the padded `prompts`, their attention mask, and a cache that contains their common prefix.

        Few-shot examples and system prompts are thus computed once. The padding follows them.
        """
        width, device = max(map(len, prompts)), self.model.device
        cache = create_kv_cache(self.model.config, width + max_new_tokens)
        can_share = len(prompts) > 1 and get_max_shared_length(self.model.config) >= width + max_new_tokens
        shared_count = count_shared_tokens([prompt[:-1] for prompt in prompts]) if can_share else 0
        if shared_count:
            prefix = torch.tensor([prompts[0][:shared_count]], device=device)
            prefix_cache = self.model.get_decoder()(input_ids=prefix, use_cache=True).past_key_values
            for index, layer in enumerate(prefix_cache.layers):
                if layer.keys is None:  # In Gemma 4, the last layers read the cache of earlier ones.
                    continue
                keys, values = (
                    state.expand(len(prompts), -1, -1, -1) for state in (layer.keys, layer.values)
                )
                cache.update(keys, values, index)

        def pad_rows(rows: Sequence[list[int]], value: int) -> torch.Tensor:
            padded = [row[:shared_count] + [value] * (width - len(row)) + row[shared_count:] for row in rows]
            return torch.tensor(padded, device=device)

        return pad_rows(prompts, min(self.stop_ids)), pad_rows([[1] * len(row) for row in prompts], 0), cache

    def _ends_with_newline(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor(
            ["\n" in self.decode([token]) for token in tokens[:, -1].tolist()], device=tokens.device
        )
