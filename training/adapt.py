"""Continue the pretraining of a multilingual model on one language.

accelerate launch training/adapt.py --config kab-adapt --dataset_name corpus
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.errors import handle_cli_errors
from tiwizi.manifest import Manifest, merge_provenance
from tiwizi.training.adapters.recipes import AdaptRecipe
from tiwizi.training.core.launch import launch

if TYPE_CHECKING:
    from tiwizi.training.core.dry_run import Plan


def adapt(recipe: AdaptRecipe, out: str | Path) -> Manifest:
    """Continue the pretraining of a base model, or resume doing so, and return the release's manifest.

    Args:
        recipe: The base model, the dataset and the training settings.
        out: The release directory to write. Checkpoints go to `<out>.work`.
    """
    from tiwizi.training.core.inputs import check_output, open_text_dataset

    check_output(Path(out), "adapter", recipe.model_name_or_path)
    dataset = open_text_dataset(recipe, recipe.dataset_text_field)
    # Imported only now, because torch takes seconds to load.
    from tiwizi.training.adapters import documents, replay, tuning
    from tiwizi.training.core.run import TrainingRun

    replays = replay.open_replay_sources(recipe)
    sources = tuning.open_sources(recipe, [dataset])
    run = TrainingRun(
        recipe, Path(out), merge_provenance(sources.inputs, *(source.inputs for source in replays))
    )

    token_count = tuning.count_required_tokens(recipe) * recipe.target_fraction
    training_data = documents.prepare_documents(recipe, sources, token_count)
    training_data = replay.mix_replay(training_data, recipe, replays)
    return tuning.train_and_release(run, recipe, sources, training_data)


def plan_adapt(recipe: AdaptRecipe) -> "Plan":
    """Return the steps, memory and time that `recipe` would take, without downloading the base's weights."""
    from tiwizi.training.core.inputs import open_text_dataset

    dataset = open_text_dataset(recipe, recipe.dataset_text_field)
    from tiwizi.training.adapters import documents, tuning

    sources = tuning.open_sources(recipe, [dataset], base_weights=False)
    return tuning.plan_tuning(recipe, documents.prepare_documents(recipe, sources, math.inf))


def main(argv: Sequence[str] | None = None) -> None:
    launch(argv, name="adapt", recipe_type=AdaptRecipe, stage=adapt, plan=plan_adapt)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
