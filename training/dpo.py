"""Tune an instruction-following model on preference pairs, with direct preference optimization.

accelerate launch training/dpo.py --model_name_or_path models/kab-sft --dataset_name pairs
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.errors import handle_cli_errors
from tiwizi.manifest import Manifest
from tiwizi.training.adapters.recipes import DpoRecipe
from tiwizi.training.core.launch import launch

if TYPE_CHECKING:
    from tiwizi.training.core.dry_run import Plan


def dpo(recipe: DpoRecipe, out: str | Path) -> Manifest:
    """Tune a model on preference pairs, or resume doing so, and return the release's manifest.

    Args:
        recipe: The model, which is also the reference, the datasets and the training settings.
        out: The release directory to write. Checkpoints go to `<out>.work`.
    """
    from tiwizi.training.adapters.mixture import open_conversation_datasets
    from tiwizi.training.core.inputs import check_output

    check_output(Path(out), "adapter", recipe.model_name_or_path)
    datasets = open_conversation_datasets(recipe, pairs=True)
    # Imported only now, because torch takes seconds to load.
    from tiwizi.training.adapters import chats, preferences, tuning
    from tiwizi.training.core.run import TrainingRun

    sources = tuning.open_sources(recipe, datasets)
    run = TrainingRun(recipe, Path(out), sources.inputs)

    training_data = preferences.prepare_pairs(recipe, sources, preferences.count_required_pairs(recipe))
    chats.log_status_counts("Pairs", training_data, recipe)
    return preferences.train_on_pairs(run, recipe, sources, training_data)


def plan_dpo(recipe: DpoRecipe) -> "Plan":
    """Return the steps, memory and time that `recipe` would take, without downloading the base's weights."""
    from tiwizi.training.adapters.mixture import open_conversation_datasets

    datasets = open_conversation_datasets(recipe, pairs=True)
    from tiwizi.training.adapters import chats, preferences, tuning

    training_data = preferences.prepare_pairs(
        recipe, tuning.open_sources(recipe, datasets, base_weights=False)
    )
    return chats.add_status_counts(
        preferences.plan_pairs(recipe, training_data), "Pairs", training_data, recipe
    )


def main(argv: Sequence[str] | None = None) -> None:
    launch(argv, name="dpo", recipe_type=DpoRecipe, stage=dpo, plan=plan_dpo)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
