"""The entry point that the training scripts share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tiwizi.command_parser import CommandParser, RecipeOptions
from tiwizi.errors import require_extra
from tiwizi.flags import Flag, generate_flags
from tiwizi.manifest import Manifest
from tiwizi.training.core.recipe import TrainingRecipe, create_arguments_model

RECIPES = Path(__file__).parent.parent / "recipes"
# A repeated flag overrides a setting, but a user who names two datasets expects both to be trained on.
DATASET_KEYS = ("dataset_name", "dataset_config", "replay_dataset")
PRECISION_SWITCHES = {precision: ("precision", precision) for precision in ("fp16", "bf16")}


class TrainingOptions(RecipeOptions):
    dry_run: bool = False
    """Print the steps, memory and time that the run would take, and stop."""


def launch[R: TrainingRecipe](
    argv: Sequence[str] | None,
    *,
    name: str,
    recipe_type: type[R],
    stage: Callable[[R, Path], Manifest],
    plan: Callable[[R], object],
) -> None:
    """Parse `argv` for the command `name`, then run `stage`, or print `plan` for a dry run."""
    remedy = "combine them with 'tiwizi build' or 'tiwizi curate'"
    if "datasets" in recipe_type.model_fields:
        remedy = "list them after --datasets"
    recipe, options = CommandParser(
        name,
        TrainingOptions,
        recipe_type,
        aliases={"out": "output_dir"},
        switches=PRECISION_SWITCHES,
        extra_flags=_list_trainer_flags(recipe_type),
        unrepeatable=dict.fromkeys(DATASET_KEYS, remedy),
    ).parse(argv)
    require_extra("train", "torch", "transformers", "accelerate")
    if options.dry_run:
        summary = str(plan(recipe))
    else:
        out = Path(recipe.output_dir or Path("models", Path(options.config or name).stem)).expanduser()
        scores = stage(recipe, out).scores
        summary = "\n".join([*(f"{key}: {value:.4f}" for key, value in scores.items()), str(out)])
    from tiwizi.training.core.execution import is_main_process

    if is_main_process():
        print(summary)


def _list_trainer_flags(recipe_type: type[TrainingRecipe]) -> list[Flag]:
    """Return a hidden flag for each field of the trainer's config class that `recipe_type` lacks."""
    return [
        replace(flag, is_hidden=True)
        for flag in generate_flags(create_arguments_model(recipe_type.config_classes))
        if flag.key not in {*recipe_type.model_fields, *PRECISION_SWITCHES}
    ]
