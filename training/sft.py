"""Teach a model to follow instructions, with QLoRA, LoRA or every weight.

accelerate launch training/sft.py --config fa-qlora --dataset_name instructions
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.errors import handle_cli_errors
from tiwizi.manifest import Input, Manifest, merge_provenance
from tiwizi.training.adapters.recipes import SftRecipe
from tiwizi.training.core.launch import launch
from tiwizi.utils.files import hash_text

if TYPE_CHECKING:
    from tiwizi.training.core.dry_run import Plan


def sft(recipe: SftRecipe, out: str | Path) -> Manifest:
    """Tune a model on conversations, or resume doing so, and return the release's manifest.

    Args:
        recipe: The base model, the datasets and the training settings.
        out: The release directory to write. Checkpoints go to `<out>.work`.
    """
    from tiwizi.training.adapters.mixture import open_conversation_datasets
    from tiwizi.training.core.inputs import check_output

    check_output(Path(out), "adapter", recipe.model_name_or_path)
    datasets = open_conversation_datasets(recipe)
    # Imported only now, because torch takes seconds to load.
    from tiwizi.training.adapters import chats, replay, tuning
    from tiwizi.training.core.run import TrainingRun

    replays = replay.open_replay_sources(recipe)
    sources = tuning.open_sources(recipe, datasets)
    base_model = chats.apply_template(sources.base_model, recipe.chat_template)
    # A run resumes only under the template that it started with.
    template = Input(name="chat template", revision=hash_text(base_model.tokenizer.get_chat_template()))
    inputs = merge_provenance(sources.inputs, *(source.inputs for source in replays))
    run = TrainingRun(recipe, Path(out), [*inputs, template])

    token_count = tuning.count_required_tokens(recipe) * recipe.target_fraction
    training_data = chats.prepare_conversations(recipe, sources, base_model, token_count)
    chats.log_status_counts("Conversations", training_data, recipe)
    training_data = replay.mix_replay(training_data, recipe, replays)
    return tuning.train_and_release(run, recipe, sources, training_data)


def plan_sft(recipe: SftRecipe) -> "Plan":
    """Return the steps, memory and time that `recipe` would take, without downloading the base's weights."""
    from tiwizi.training.adapters.mixture import open_conversation_datasets

    datasets = open_conversation_datasets(recipe)
    from tiwizi.training.adapters import chats, tuning

    sources = tuning.open_sources(recipe, datasets, base_weights=False)
    base_model = chats.apply_template(sources.base_model, recipe.chat_template)
    training_data = chats.prepare_conversations(recipe, sources, base_model, math.inf)
    plan = tuning.plan_tuning(recipe, training_data)
    return chats.add_status_counts(plan, "Conversations", training_data, recipe)


def main(argv: Sequence[str] | None = None) -> None:
    launch(argv, name="sft", recipe_type=SftRecipe, stage=sft, plan=plan_sft)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
