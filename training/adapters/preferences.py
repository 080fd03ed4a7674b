"""Preference pairs as examples, TRL's `DPOTrainer` on them, and the accuracy on held-out pairs."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from trl.trainer.dpo_config import DPOConfig

from tiwizi.compat import create_pretokenized_dpo_trainer
from tiwizi.errors import TiwiziError
from tiwizi.manifest import Manifest, Result
from tiwizi.training.adapters.chats import COMPLETE, TRUNCATED, ChatFormat, apply_template, read_mixture
from tiwizi.training.adapters.recipes import DpoRecipe
from tiwizi.training.adapters.trainer import Example, count_tokens
from tiwizi.training.adapters.tuning import (
    TrainingData,
    TuningSources,
    create_skeleton,
    get_ddp_settings,
    list_mixture_parts,
    load_trainable_model,
    log_mixture,
    release_model,
)
from tiwizi.training.core.decoder import IGNORE_INDEX
from tiwizi.training.core.dry_run import Plan, count_steps, plan_training
from tiwizi.training.core.execution import Execution, choose_execution, get_process_count, is_main_process
from tiwizi.training.core.run import TrainingRun
from tiwizi.utils.confidence_intervals import estimate_proportion
from tiwizi.utils.logging import track_progress

EQUAL_ANSWERS = "dropped: the two answers are equal within max_length"


def prepare_pairs(recipe: DpoRecipe, sources: TuningSources, pair_count: float = math.inf) -> TrainingData:
    """Tokenize `pair_count` training pairs and the validation pairs; chosen and rejected alternate."""
    if not sources.base_model.tokenizer.chat_template or sources.base_model.untrained:
        raise TiwiziError(
            f"{sources.inputs[0].name} has no chat template, or has untrained tokens: run 'tiwizi sft' first"
        )
    base_model = apply_template(sources.base_model, None)
    chat_format = ChatFormat(base_model.tokenizer)

    def encode(rows: list[dict[str, Any]]) -> Iterator[tuple[str, list[Example]]]:
        chats = [
            [*({**message, "weight": 0} for message in row["prompt"]), *row[side]] if row["prompt"] else None
            for row in rows
            for side in ("chosen", "rejected")
        ]
        # An example lacks its last token, which TRL reads too.
        encoded = chat_format.encode(chats, recipe.max_length - 1)
        for row, (chosen, rejected) in zip(rows, batched(encoded, 2), strict=True):
            if not row["prompt"]:
                yield "dropped: not a preference pair", []
            elif not (chosen.example and rejected.example):
                yield (rejected if chosen.example else chosen).status, []
            elif np.array_equal(chosen.example.targets, rejected.example.targets):
                yield EQUAL_ANSWERS, []
            else:
                is_truncated = TRUNCATED in (chosen.status, rejected.status)
                yield TRUNCATED if is_truncated else COMPLETE, [chosen.example, rejected.example]

    train = read_mixture(recipe, sources, "train", encode, max_examples=2 * pair_count)
    validation = read_mixture(recipe, sources, "validation", encode, max_tokens=recipe.validation_tokens)
    return TrainingData(
        base_model,
        train.examples,
        validation.examples,
        {"stage": "dpo", "chats": dict(train.status_counts)},
        list_mixture_parts(sources, train.token_counts),
        stop_id=chat_format.stop_id,
        max_example_length=chat_format.max_seen_length + 1,
    )


def count_required_pairs(recipe: DpoRecipe) -> float:
    """Return how many pairs `recipe` trains on: infinity unless it sets `max_steps`."""
    return recipe.max_steps * recipe.rows_per_step * get_process_count() if recipe.max_steps > 0 else math.inf


def train_on_pairs(
    run: TrainingRun, recipe: DpoRecipe, sources: TuningSources, training_data: TrainingData
) -> Manifest:
    """Train or resume `run`, with the model that it starts from as the reference, and write its release."""
    log_mixture(training_data.mixture)
    model = load_trainable_model(run, recipe, training_data)
    reference_scores = score_pairs(model, training_data.validation) if is_main_process() else None
    train = create_pair_dataset(training_data.train)
    defaults = get_ddp_settings(model) | {
        # This spares a second copy of the weights. LoRA needs none: its reference is the adapter turned off.
        "precompute_ref_log_probs": not (recipe.use_peft or recipe.is_sharded),
        "pad_to_multiple_of": "auto" if run.hardware.device == "cuda" else None,
    }
    execution = _choose_execution(recipe, model, count_steps(recipe, len(train)))
    arguments = run.make_arguments(
        DPOConfig, execution, defaults, beta=recipe.beta, max_length=recipe.max_length
    )
    # Left to itself, TRL would load the reference from the base's directory, without the earlier adapters.
    needs_copy = not recipe.use_peft and (recipe.is_sharded or not arguments.precompute_ref_log_probs)
    with run.explain_argument_errors():
        trainer = create_pretokenized_dpo_trainer(
            model=model,
            ref_model=copy.deepcopy(model).requires_grad_(False) if needs_copy else None,
            args=arguments,
            train_dataset=train,
            eval_dataset=create_pair_dataset(training_data.validation),
            processing_class=training_data.base_model.tokenizer,
        )
        result = run.train(trainer)

    def measure(trained_model: Any) -> list[Result]:
        assert reference_scores is not None
        scores = score_pairs(trained_model, training_data.validation)
        return [
            Result(dataset=sources.datasets[0].validation_name, metric=metric, **_estimate_accuracy(margins))
            for metric, margins in (
                ("reward_accuracy", scores - reference_scores),
                ("preference_accuracy", scores),
                ("base_preference_accuracy", reference_scores),
            )
        ]

    training_data = replace(training_data, measure=measure)
    return release_model(run, recipe, sources, training_data, model, result, loss_unit="nats per pair")


def create_pair_dataset(examples: Sequence[Example]) -> Dataset:
    """Return the alternating chosen and rejected `examples` in the columns of TRL's preference collator."""
    rows = []
    for pair in batched(examples, 2):
        prompt_length = min(_count_prompt_tokens(example) for example in pair)
        chosen, rejected = (np.append(inputs, targets[-1]) for inputs, targets in pair)
        # A token can span the prompt's end and an answer's start, and then differs between the two.
        differences = np.flatnonzero(chosen[:prompt_length] != rejected[:prompt_length])
        end = differences.min(initial=prompt_length)
        rows.append({"prompt_ids": chosen[:end], "chosen_ids": chosen[end:], "rejected_ids": rejected[end:]})
    return Dataset.from_list(rows)


def _count_prompt_tokens(example: Example) -> int:
    return int(np.argmax(example.targets != IGNORE_INDEX)) + 1


@torch.no_grad()
def score_pairs(model: Any, examples: Sequence[Example]) -> NDArray[np.float64]:
    """Return, for each pair of `examples`, the chosen answer's log-probability minus the rejected one's."""
    model.eval()
    scores = []
    for example in track_progress(examples, description="scoring", unit=" answers"):
        inputs, targets = (torch.tensor(ids, dtype=torch.long, device=model.device) for ids in example)
        answer = targets[_count_prompt_tokens(example) - 1 :]
        logits = model(input_ids=inputs[None], logits_to_keep=len(answer), use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[-len(answer) :].float(), answer, reduction="sum")
        scores.append(-loss.item())
    return np.subtract(scores[::2], scores[1::2])


def _estimate_accuracy(margins: NDArray[np.float64]) -> dict[str, Any]:
    """Return the fraction of positive `margins`, with its interval. A tie counts as half."""
    value, low, high, _ = estimate_proportion(((np.sign(margins) + 1) / 2).tolist())
    return {"value": value, "low": low, "high": high}


def _choose_execution(recipe: DpoRecipe, model: Any, steps: int) -> Execution:
    # A pair is two sequences.
    sized = recipe.model_copy(update={"per_device_train_batch_size": 2 * recipe.per_device_train_batch_size})
    return choose_execution(sized, model, steps, quantized=recipe.load_in_4bit, chunked_loss=True)


def plan_pairs(recipe: DpoRecipe, training_data: TrainingData) -> Plan:
    """Return the dry run of `recipe` on `training_data`."""
    model, pair_count = create_skeleton(recipe, training_data), len(training_data.train) // 2
    steps, data_tokens = count_steps(recipe, pair_count), count_tokens(training_data.train)
    return plan_training(
        recipe,
        model,
        _choose_execution(recipe, model, steps),
        data_tokens=data_tokens,
        steps=steps,
        tokens_per_step=round(data_tokens / pair_count * recipe.rows_per_step * get_process_count()),
    )
