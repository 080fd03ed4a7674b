"""The tokenizer, model and token windows of a pretraining run: how they are created, scored and saved."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    GPT2Config,
    LlamaConfig,
)

from tiwizi.details import ModelShape, PretrainDetails
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import measure_bits_per_character
from tiwizi.lineage.merging import load_pretrained, read_tokenizer
from tiwizi.manifest import Manifest, Result
from tiwizi.profiles import load_profile
from tiwizi.training.core.checkpoints import list_hub_runs
from tiwizi.training.core.dry_run import Plan, count_steps, plan_training
from tiwizi.training.core.execution import choose_execution, get_process_count
from tiwizi.training.core.run import TrainingResult, open_checkpoints
from tiwizi.training.scratch.recipes import STORED_VOCAB_FACTORS, PretrainRecipe, get_size_warning
from tiwizi.training.scratch.texts import PretrainingSources, TextSplits
from tiwizi.training.scratch.tokenizer import CHAT_TEMPLATE, count_word_types, is_word_level, learn_tokenizer
from tiwizi.training.scratch.windows import TokenStream, WindowDataset, encode_rows

PLANNED_KEYS = ["num_hidden_layers", "hidden_size", "learning_rate", "weight_decay", "residual_dropout"]
# A validation reads about a hundredth of what training does, within these numbers of tokens.
VALIDATION_TOKEN_RANGE = (16_384, 262_144)


@dataclass(frozen=True)
class PretrainingSetup:
    """Each part is computed on first use, so that a dry run does only what it needs."""

    recipe: PretrainRecipe
    sources: PretrainingSources

    @property
    def texts(self) -> TextSplits:
        assert self.sources.texts is not None
        return self.sources.texts

    @cached_property
    def tokenizer(self) -> Any:
        if self.sources.parent:
            return load_row_tokenizer(self.sources.parent.directory, self.sources.parent.inputs[0].name)
        return learn_tokenizer([self.texts.train], self.recipe.tokenizer_kind, self.recipe.vocab_size)

    @cached_property
    def config(self) -> Any:
        if self.sources.parent is None:
            # The recipe's size stands even if the text gives fewer tokens. A new tokenizer's end token is 0.
            return create_config(self.recipe, self.recipe.vocab_size, end_token=0)
        if self.recipe.model_name_or_path:
            return load_config(self.recipe, self.sources.parent.directory)
        return create_config(self.recipe, len(self.tokenizer), self.tokenizer.eos_token_id)

    @property
    def from_scratch(self) -> bool:
        """Whether this stage and every earlier one were trained by `pretrain`."""
        if not (self.sources.parent and self.recipe.model_name_or_path):
            return True
        manifest = self.sources.parent.manifest
        return bool(
            manifest and isinstance(manifest.details, PretrainDetails) and manifest.details.from_scratch
        )

    def create_model(self, attention: str) -> Any:
        """Return the new or loaded model, with the attention implementation `attention`."""
        weights = (
            self.sources.parent.directory if self.sources.parent and self.recipe.model_name_or_path else None
        )
        return create_model(self.config, weights, attention)

    @cached_property
    def stream(self) -> TokenStream:
        return self._make_stream(self.texts.train, self.recipe.rows_in_order, self.recipe.seed)

    def _make_stream(self, texts: pl.Series, run_length: int, seed: int) -> TokenStream:
        return TokenStream(encode_rows(texts, self.tokenizer), self.recipe.max_length, run_length, seed)

    @cached_property
    def steps(self) -> int:
        windows = math.ceil(self.stream.windows_per_epoch / (1 - self.recipe.replay_fraction))
        return count_steps(self.recipe, windows)

    @property
    def windows_per_step(self) -> int:
        return self.recipe.rows_per_step * get_process_count()

    def make_training_windows(self) -> WindowDataset:
        replay = (
            self._make_stream(self.sources.replay.train, 1, self.recipe.seed) if self.sources.replay else None
        )
        return WindowDataset(
            self.stream, self.steps * self.windows_per_step, replay, self.recipe.replay_fraction
        )

    def make_validation_windows(self) -> WindowDataset:
        """Return validation windows, which are the same for every seed."""
        stream = self._make_stream(self.texts.validation, self.recipe.rows_in_order, seed=0)
        min_count, max_count = (
            math.ceil(tokens / self.recipe.max_length) for tokens in VALIDATION_TOKEN_RANGE
        )
        count = min(max(self.steps * self.windows_per_step // 100, min_count), max_count)
        return WindowDataset(stream, min(count, stream.windows_per_epoch))

    @cached_property
    def word_counts(self) -> dict[str, int]:
        if not is_word_level(self.tokenizer):
            return {}
        return count_word_types(self.texts.train, self.texts.validation, self.tokenizer)

    def make_plan(self) -> Plan:
        """Return the dry run. Without a dataset, it has only what the recipe determines."""
        recipe, has_data = self.recipe, self.recipe.dataset_name is not None
        config = self.config  # Outside the block, as it may load a tokenizer.
        with torch.device("meta"):
            model = create_model(config, None, "eager")
        steps = self.steps if has_data else max(recipe.max_steps, 0)
        plan = plan_training(
            recipe,
            model,
            choose_execution(recipe, model, steps),
            data_tokens=self.stream.tokens if has_data else None,
            steps=steps,
            tokens_per_step=self.windows_per_step * recipe.max_length,
        )
        if plan.data_tokens is None or plan.tokens is None:
            plan.metadata["Data"] = "none: add --dataset_name for tokens, tokens per parameter and epochs"
            return plan
        epochs = plan.tokens * (1 - recipe.replay_fraction) / plan.data_tokens
        plan.metadata["Epochs"] = f"{epochs:,.2f}"
        plan.metadata["Settings"] = " ".join(f"--{key} {getattr(recipe, key)}" for key in PLANNED_KEYS)
        if self.sources.replay:
            plan.metadata["Replay"] = f"{recipe.replay_fraction:.0%} of each batch"
        plan.metadata |= {
            name.replace("_", " ").capitalize(): f"{n:,}" for name, n in self.word_counts.items()
        }
        is_new_and_unregularized = not (recipe.model_name_or_path or recipe.residual_dropout)
        if is_new_and_unregularized and (warning := get_size_warning(plan.parameters, plan.data_tokens)):
            plan.warnings.append(warning)
        return plan


def load_row_tokenizer(directory: Path, location: str) -> Any:
    """Load the tokenizer in `directory`, which needs an end token. Errors name `location`."""
    tokenizer = read_tokenizer(directory)
    if tokenizer.eos_token_id is None:
        raise TiwiziError(f"the tokenizer of {location} has no end token to put between rows")
    return tokenizer


def create_config(recipe: PretrainRecipe, vocab_size: int, end_token: int) -> Any:
    """Return the config of a new model of `recipe`'s shape, with `vocab_size` tokens."""
    shared: dict[str, Any] = {
        "vocab_size": vocab_size,
        "initializer_range": recipe.initializer_range,
        "tie_word_embeddings": True,
        # No padding id: Llama would zero that row's gradient, and it is the end token's.
        "bos_token_id": end_token,
        "eos_token_id": end_token,
    }
    if recipe.architecture == "gpt2":
        config: Any = GPT2Config(
            n_layer=recipe.num_hidden_layers,
            n_embd=recipe.hidden_size,
            n_head=recipe.num_attention_heads,
            n_inner=recipe.intermediate_size,
            n_positions=recipe.max_length,
            **shared,
        )
    else:
        config = LlamaConfig(
            num_hidden_layers=recipe.num_hidden_layers,
            hidden_size=recipe.hidden_size,
            num_attention_heads=recipe.num_attention_heads,
            intermediate_size=recipe.intermediate_size,
            max_position_embeddings=recipe.max_length,
            **shared,
        )
    return _set_dropout(config, recipe.dropout)


def load_config(recipe: PretrainRecipe, directory: Path) -> Any:
    """Load the config in `directory`, with `recipe`'s dropout."""
    location = recipe.model_name_or_path
    if not (directory / "config.json").is_file():
        raise TiwiziError(f"{location} is not a complete model: it has no config.json")
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if recipe.max_length > config.max_position_embeddings:
        limit = config.max_position_embeddings
        raise TiwiziError(f"{location} has a context of {limit} tokens: add --max_length {limit}")
    return _set_dropout(config, recipe.dropout)


def _set_dropout(config: Any, dropout: float) -> Any:
    # The stock Llama has the first only.
    for name in ("attention_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"):
        if hasattr(config, name):
            setattr(config, name, dropout)
    return config


def create_model(config: Any, weights: Path | None, attention: str) -> Any:
    """Return an fp32 model of `config`, loaded from `weights` or else initialized randomly."""
    if weights:
        return load_pretrained(weights, torch.float32, config=config, attn_implementation=attention)
    return AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
    )


def resolve_resumable_recipe(
    recipe: PretrainRecipe, sources: PretrainingSources, out: Path
) -> PretrainRecipe:
    """Resolve `auto_settings`, as an earlier version did if its run is in `out` or `checkpoint_repo`."""
    if not recipe.auto_settings:
        return recipe
    current = sources.resolve_recipe(recipe)
    earlier = [sources.resolve_recipe(recipe, factor) for factor in STORED_VOCAB_FACTORS]
    format_1 = recipe.model_copy(update={"auto_settings": False})
    hub_runs = list_hub_runs(recipe.checkpoint_repo) if recipe.checkpoint_repo else set()
    for candidate in (current, *earlier, format_1):
        checkpoints = open_checkpoints(candidate, out, sources.inputs)
        if latest := checkpoints.find_latest():
            if not latest.read_metadata()["finished"]:
                return candidate
        elif checkpoints.directory.name in hub_runs:
            return candidate
    return current


MAX_SCORED_CHARACTERS = 1_000_000


def save_model(setup: PretrainingSetup, model: Any, result: TrainingResult, directory: Path) -> Manifest:
    """Save `model` and its tokenizer in `directory`, score it, and return the manifest of `result`."""
    tokenizer, end = setup.tokenizer, setup.tokenizer.eos_token_id
    model.config.use_cache = True
    model.generation_config = GenerationConfig(bos_token_id=end, eos_token_id=end, pad_token_id=end)
    model.save_pretrained(directory)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    return _build_manifest(setup, model.num_parameters(), result, _score_model(setup, model))


def _score_model(setup: PretrainingSetup, model: Any) -> list[Result]:
    """Score `model` on the test split, which took no part in selecting its weights."""
    if is_word_level(setup.tokenizer):
        # Its loss omits case, spaces and the spelling of unknown words, so its bits would be too low.
        return []
    texts = setup.texts.test
    texts = texts.gather_every(int(texts.str.len_chars().sum()) // MAX_SCORED_CHARACTERS + 1)
    bits = measure_bits_per_character(
        model, setup.tokenizer, texts.to_list(), context=setup.recipe.max_length
    )
    dataset = setup.texts.test_name
    return [
        Result(dataset=dataset, metric="bits_per_character", value=bits.value, low=bits.low, high=bits.high)
    ]


def _make_title(language: str | None, parameters: int) -> str:
    size = f"{parameters / 1e6:.3g} M parameters"
    with suppress(TiwiziError):  # A language of the user's own has a name only in its profile directory.
        if language:
            return f"{load_profile(language).name} language model of {size}"
    return f"Language model of {size}" + (f" for {language}" if language else "")


def _build_manifest(
    setup: PretrainingSetup, parameters: int, result: TrainingResult, results: list[Result]
) -> Manifest:
    recipe, texts, config = setup.recipe, setup.texts, setup.config
    scores = {f"test_{score.metric}": score.value for score in results}
    if result.validation_loss is not None:
        scores["validation_loss"] = result.validation_loss
    return Manifest(
        kind="model",
        title=recipe.title or _make_title(recipe.lang or texts.language, parameters),
        language=texts.language,
        recipe=recipe.dump_portable(),
        inputs=setup.sources.inputs,
        counts={
            "parameters": parameters,
            "data_tokens": setup.stream.tokens,
            "trained_tokens": result.best_step * setup.windows_per_step * recipe.max_length,
            **setup.word_counts,
        },
        scores=scores,
        results=results,
        details=PretrainDetails(
            from_scratch=setup.from_scratch,
            replayed=recipe.replay_fraction,
            message_format="rows",
            spelling="chat" if texts.is_chat else "standard",
            shape=ModelShape(
                architecture=config.model_type,
                layers=config.num_hidden_layers,
                width=config.hidden_size,
                vocabulary=config.vocab_size,
                context=config.max_position_embeddings,
            ),
        ),
        metadata={"library_name": "transformers", "pipeline_tag": "text-generation"},
    )
