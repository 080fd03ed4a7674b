"""The steps that `adapt`, `sft` and `dpo` share: opening the base, training on examples, and releasing."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from tiwizi.details import MixtureComponent, TuningDetails
from tiwizi.errors import TiwiziError
from tiwizi.lineage.weights import set_vocab_size
from tiwizi.manifest import Input, Manifest, Result, merge_provenance
from tiwizi.profiles import load_profile
from tiwizi.training.adapters.extend import extend_tokenizer
from tiwizi.training.adapters.model import (
    BaseModelState,
    add_adapter,
    load_base_model,
    open_base_model,
    save_tuned_model,
)
from tiwizi.training.adapters.recipes import PackedRecipe, TuningRecipe
from tiwizi.training.adapters.trainer import TRL_SETTINGS, Example, PackedTrainer, count_tokens, pack_examples
from tiwizi.training.core.decoder import IGNORE_INDEX
from tiwizi.training.core.dry_run import Plan, count_steps, plan_training
from tiwizi.training.core.execution import Execution, choose_execution, get_process_count
from tiwizi.training.core.inputs import TuningDataset, flatten_to_text
from tiwizi.training.core.recipe import TrainingRecipe
from tiwizi.training.core.run import TrainingResult, TrainingRun
from tiwizi.training.export.families import find_export_error
from tiwizi.utils.files import get_work_directory
from tiwizi.utils.logging import logger

PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class TuningSources:
    """The datasets and the base model of a tuning stage."""

    datasets: Sequence[TuningDataset]
    base_model: BaseModelState
    language: str | None

    @property
    def inputs(self) -> list[Input]:
        dataset_inputs = (dataset.inputs for dataset in self.datasets)
        return merge_provenance(self.base_model.lineage.opened.inputs, *dataset_inputs)


class MixturePart(NamedTuple):
    """A dataset or a replay source, with its tokens in one epoch."""

    name: str
    token_count: int
    requested_fraction: float


@dataclass(frozen=True)
class TrainingData:
    """The tokenized examples of a stage, with the base model whose tokenizer produced them."""

    base_model: BaseModelState
    train: list[Example]
    validation: list[Example]
    details: dict[str, Any]
    """The fields of `TuningDetails` that describe the data."""
    mixture: list[MixturePart]
    inputs: list[Input] = field(default_factory=list)
    control_ids: list[int] = field(default_factory=list)
    """Existing tokens whose embeddings are trained too."""
    stop_id: int | None = None
    max_example_length: int = 0
    """In tokens, before truncation."""
    measure: Callable[[Any], list[Result]] = lambda _: []

    @property
    def trained_ids(self) -> list[int]:
        return sorted({*self.base_model.untrained, *self.control_ids})


def open_sources(
    recipe: TuningRecipe, datasets: Sequence[TuningDataset], *, base_weights: bool = True
) -> TuningSources:
    """Open the base model of `recipe`, check its context length, and warn if it cannot be exported."""
    model = recipe.get_required("model_name_or_path")
    base_model = open_base_model(model, base_weights=base_weights)
    config = base_model.lineage.skeleton.config
    context = getattr(config.get_text_config(), "max_position_embeddings", math.inf)
    if recipe.max_length > context:
        raise TiwiziError(
            f"{model} reads at most {context:,} tokens: lower max_length from {recipe.max_length:,}"
        )
    if problem := find_export_error(config, base_model.tokenizer):
        logger.warning(f"{model} can be trained, but 'tiwizi gguf' will reject the result: {problem}")
    language = load_profile(recipe.lang).code if recipe.lang else datasets[0].language
    return TuningSources(datasets, base_model, language or base_model.lineage.opened.language)


def add_new_tokens(base_model: BaseModelState, rows: pl.LazyFrame, add: int) -> BaseModelState:
    """Return `base_model` with `add` tokens learned from `rows`, unless it already has untrained ones."""
    if add and len(base_model.untrained) > len(base_model.pieces):
        logger.info("The model has untrained tokens from extend: they are trained, and no more are added.")
    elif add:
        return base_model.with_tokens(*extend_tokenizer(base_model.tokenizer, flatten_to_text(rows), add))
    return base_model


def list_mixture_parts(
    sources: TuningSources, token_counts: Sequence[int], target_fraction: float = 1
) -> list[MixturePart]:
    """Return the datasets of `sources` with their `token_counts`, which make up `target_fraction`."""
    return [
        MixturePart(dataset.name, count, target_fraction * count / sum(token_counts))
        for dataset, count in zip(sources.datasets, token_counts, strict=True)
    ]


def count_required_tokens(recipe: TrainingRecipe) -> float:
    """Return how many tokens `recipe` trains on: infinity unless it sets `max_steps`."""
    return recipe.max_steps * _count_tokens_per_step(recipe) if recipe.max_steps > 0 else math.inf


def _count_tokens_per_step(recipe: TrainingRecipe) -> int:
    return recipe.rows_per_step * recipe.max_length * get_process_count()


def _choose_execution(recipe: TuningRecipe, model: Any, steps: int) -> Execution:
    return choose_execution(recipe, model, steps, quantized=recipe.load_in_4bit, chunked_loss=True)


def load_trainable_model(run: TrainingRun, recipe: TuningRecipe, training_data: TrainingData) -> Any:
    """Load the base of `training_data` with its new tokens, and add the adapter that `recipe` states."""
    base_model = training_data.base_model
    frozen = load_base_model(base_model.grow_lineage(), recipe, run.hardware, get_work_directory(run.out))
    return add_adapter(frozen, base_model.lineage, recipe, training_data.trained_ids)


def get_ddp_settings(model: Any) -> dict[str, Any]:
    """Return the trainer arguments that let DDP skip a vision tower, which gets no gradient from text."""
    return {"ddp_find_unused_parameters": model.config.get_text_config() is not model.config}


def train_and_release(
    run: TrainingRun, recipe: PackedRecipe, sources: TuningSources, training_data: TrainingData
) -> Manifest:
    """Train or resume `run` on `training_data`, and write its release."""
    log_mixture(training_data.mixture)
    model = load_trainable_model(run, recipe, training_data)
    is_padded = needs_padding(recipe, model.config)
    train, validation = (
        arrange_rows(examples, recipe, is_padded)
        for examples in (training_data.train, training_data.validation)
    )
    settings = dict(TRL_SETTINGS)
    if is_padded and recipe.packing:
        # Each row pads to a length of its own, so rows are not batched together.
        settings |= dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 1)
        settings["gradient_accumulation_steps"] = recipe.rows_per_step
    execution = _choose_execution(recipe, model, count_steps(recipe, len(train)))
    with run.explain_argument_errors():
        trainer = PackedTrainer(
            model,
            run.make_arguments(SFTConfig, execution, get_ddp_settings(model), **settings),
            training_data.base_model.tokenizer,
            train,
            validation,
            recipe.embedding_learning_rate or recipe.learning_rate,
            execution,
        )
        if is_padded:
            trainer.data_collator = collate_padded_rows
        result = run.train(trainer)
    return release_model(run, recipe, sources, training_data, model, result)


def needs_padding(recipe: PackedRecipe, config: Any) -> bool:
    """Return whether the examples of a batch must be separate, padded sequences for the model of `config`.

    The state of a recurrent or convolutional layer would pass from one example to the next, and the
    trainer's label smoothing shifts the labels of whole sequences.
    """
    config = config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    is_recurrent = not hasattr(config, "num_attention_heads") or not set(layer_types) <= PACKABLE_LAYER_TYPES
    return is_recurrent or bool(recipe.trainer_args.get("label_smoothing_factor"))


def arrange_rows(examples: Sequence[Example], recipe: PackedRecipe, is_padded: bool) -> Dataset:
    """Return `examples` in rows of at most `max_length` tokens, including any padding."""
    if recipe.packing and not is_padded:
        return pack_examples(examples, recipe.max_length, recipe.seed)
    groups: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: len(example.inputs)):
        if recipe.packing and groups and (len(groups[-1]) + 1) * len(example.inputs) <= recipe.max_length:
            groups[-1].append(example)
        else:
            groups.append([example])
    return Dataset.from_dict(
        {
            "input_ids": [np.concatenate([inputs for inputs, _ in group]) for group in groups],
            "labels": [np.concatenate([targets for _, targets in group]) for group in groups],
            "seq_lengths": [[len(inputs) for inputs, _ in group] for group in groups],
        }
    )


def collate_padded_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Make each example of `rows` a sequence of the batch, with unshifted labels."""
    sequences = []
    for row in rows:
        ends = np.cumsum(row["seq_lengths"]).tolist()
        for start, end in zip([0, *ends], ends, strict=False):
            inputs, targets = row["input_ids"][start:end], row["labels"][start:end]
            sequences.append({"input_ids": [*inputs, targets[-1]], "labels": [IGNORE_INDEX, *targets]})
    return dict(DataCollatorForLanguageModeling(pad_token_id=0)(sequences))


def release_model(
    run: TrainingRun,
    recipe: TuningRecipe,
    sources: TuningSources,
    training_data: TrainingData,
    model: Any,
    result: TrainingResult,
    loss_unit: str = "nats per token",
) -> Manifest:
    """Measure and save the trained `model`, and return the manifest of its release."""
    base_model = training_data.base_model

    def write(directory: Path) -> Manifest:
        trained = model
        if recipe.is_sharded:
            unset_hf_deepspeed_config()  # Under ZeRO-3, loading would shard the weights again.
            trained = load_trainable_model(run, recipe, training_data)
            run.load_checkpoint(trained, result.best_step)
        results = training_data.measure(trained)
        saved = save_tuned_model(trained, base_model, recipe, training_data.stop_id, directory)
        scores = {"validation_loss": result.validation_loss} | {
            score.metric: score.value for score in results
        }
        details = TuningDetails(
            **training_data.details,
            **saved,
            mixture=_describe_mixture(training_data.mixture),
            base=base_model.lineage.opened.inputs[0].name,
            data=sources.datasets[0].name,
        )
        return Manifest(
            kind="adapter" if saved["form"] == "adapter" else "model",
            card="adapter",
            title=recipe.title or run.out.resolve().name,
            language=sources.language,
            recipe=recipe.dump_portable(),
            inputs=merge_provenance(sources.inputs, training_data.inputs),
            counts={
                "tokens": count_tokens(training_data.train),
                "new_tokens": len(base_model.untrained),
                "trained_weights": _count_trained_weights(trained),
            },
            scores={name: value for name, value in scores.items() if value is not None},
            results=results,
            details=details,
            metadata=_build_card_metadata(base_model, saved["form"]),
        )

    return run.write_release(result, write, loss_unit)


def _count_trained_weights(model: Any) -> int:
    """Count the trainable weights of `model`, less those of a vision tower, which get no gradient."""
    text_modules = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    return sum(weight.numel() for weight in text_modules.parameters() if weight.requires_grad)


def _describe_mixture(parts: Sequence[MixturePart]) -> list[MixtureComponent]:
    total = sum(part.token_count for part in parts)
    return [
        MixtureComponent(name=name, asked=requested_fraction, share=count / total, tokens=count)
        for name, count, requested_fraction in parts
    ]


def log_mixture(parts: Sequence[MixturePart]) -> None:
    """Log the actual and requested token fractions of `parts`, if there are several."""
    for part in _describe_mixture(parts) if len(parts) > 1 else ():
        fractions = f"{part.share:.1%} of the mixture ({part.asked:.1%} requested)"
        logger.info(f"{part.name}: {part.tokens:,} tokens, {fractions}")


def _build_card_metadata(base_model: BaseModelState, form: str) -> dict[str, Any]:
    metadata = {
        "library_name": "peft" if form == "adapter" else "transformers",
        "pipeline_tag": "text-generation",
    }
    if base_model.origin:
        metadata["base_model"] = base_model.origin.repo
        metadata["base_model_relation"] = "adapter" if form == "adapter" else "finetune"
    return metadata


def create_skeleton(recipe: TuningRecipe, training_data: TrainingData) -> Any:
    """Return the model that `load_trainable_model` would, on the meta device."""
    base_model = training_data.base_model
    config = copy.deepcopy(base_model.lineage.skeleton.config)
    set_vocab_size(config, max(config.get_text_config().vocab_size, len(base_model.tokenizer)))
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        return add_adapter(skeleton, base_model.lineage, recipe, training_data.trained_ids)


def plan_tuning(recipe: PackedRecipe, training_data: TrainingData) -> Plan:
    """Return the dry run of `recipe`, whose replay is not yet in `training_data`."""
    model = create_skeleton(recipe, training_data)
    data_tokens = round(count_tokens(training_data.train) / recipe.target_fraction)
    row_length = recipe.max_length
    if not recipe.packing:
        row_length = round(count_tokens(training_data.train) / len(training_data.train))
    steps = count_steps(recipe, math.ceil(data_tokens / row_length))
    plan = plan_training(
        recipe,
        model,
        _choose_execution(recipe, model, steps),
        data_tokens=data_tokens,
        steps=steps,
        tokens_per_step=recipe.rows_per_step * row_length * get_process_count(),
    )
    if untrained := training_data.base_model.untrained:
        plan.metadata["New tokens"] = f"{len(untrained):,}"
    if recipe.replay:
        plan.metadata["Replay"] = ", ".join(
            f"{replay.share:.0%} {replay.dataset_name}" for replay in recipe.replay
        )
    return plan
