"""Train a small language model from scratch, or continue training one on chat.

accelerate launch training/pretrain.py --config laptop --dataset_name corpus --output_dir model
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.errors import handle_cli_errors
from tiwizi.manifest import Manifest
from tiwizi.training.core.launch import launch
from tiwizi.training.scratch.recipes import PretrainRecipe
from tiwizi.utils.files import get_work_directory
from tiwizi.utils.logging import logger

if TYPE_CHECKING:
    from tiwizi.training.core.dry_run import Plan


def pretrain(recipe: PretrainRecipe, out: str | Path) -> Manifest:
    """Train a model, or resume doing so, and release the weights with the lowest validation loss.

    Args:
        recipe: The dataset, the model's shape and the training settings.
        out: The release directory to write. Checkpoints go to `<out>.work`.
    """
    from tiwizi.training.core.inputs import check_output
    from tiwizi.training.scratch.texts import open_pretraining_sources

    check_output(Path(out), "model", recipe.model_name_or_path, recipe.tokenizer_name_or_path)
    recipe.get_required("dataset_name")
    sources = open_pretraining_sources(recipe)
    # Imported only now, because torch takes seconds to load.
    from tiwizi.training.core.execution import is_main_process
    from tiwizi.training.core.run import TrainingRun
    from tiwizi.training.scratch.setup import PretrainingSetup, resolve_resumable_recipe, save_model
    from tiwizi.training.scratch.trainer import make_trainer

    recipe = resolve_resumable_recipe(recipe, sources, Path(out))
    run = TrainingRun(recipe, Path(out), sources.inputs)
    setup = PretrainingSetup(recipe, sources)
    plan = setup.make_plan()
    if is_main_process():
        logger.info(plan)

    model = setup.create_model(run.hardware.attention)
    with run.explain_argument_errors():
        result = run.train(make_trainer(setup, run, model))
    return run.write_release(result, lambda directory: save_model(setup, model, result, directory))


def plan_pretraining(recipe: PretrainRecipe) -> "Plan":
    """Return the size, steps, memory and time that `recipe` would take. Nothing is written."""
    from tiwizi.training.scratch.texts import open_pretraining_sources

    sources = open_pretraining_sources(recipe)
    from tiwizi.training.scratch.setup import PretrainingSetup, resolve_resumable_recipe

    out = Path(recipe.output_dir).expanduser() if recipe.output_dir else None
    if out and get_work_directory(out, create=False).is_dir():
        recipe = resolve_resumable_recipe(recipe.model_copy(update={"checkpoint_repo": None}), sources, out)
    return PretrainingSetup(sources.resolve_recipe(recipe), sources).make_plan()


def main(argv: Sequence[str] | None = None) -> None:
    launch(argv, name="pretrain", recipe_type=PretrainRecipe, stage=pretrain, plan=plan_pretraining)


if __name__ == "__main__":
    with handle_cli_errors():
        main()
