"""The commands that build instruction datasets: `instruct`, `synth`, `curate` and `topics`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from tiwizi.command_parser import CommandParser, RecipeOptions, ReleaseOptions
from tiwizi.commands import COMMANDS
from tiwizi.details import InstructionsDetails, TasksDetails
from tiwizi.recipes import load_recipe

if TYPE_CHECKING:
    from tiwizi.dataset_builders.synthetic.estimate import Estimate
    from tiwizi.manifest import Manifest

PRICE_HELP = "A price is given as --price MODEL=IN,OUT, such as --price my-model=0.15,0.60."


class FilterOptions(ReleaseOptions):
    dry_run: bool = False
    """Estimate the calls and the cost, and stop."""


class TopicsOptions(RecipeOptions):
    out: Path
    """The topic tree file. New domains are appended to it."""


def run_instruct(argv: Sequence[str]) -> None:
    from tiwizi.dataset_builders.tasks.recipe import TasksRecipe

    parser = CommandParser(
        "instruct", ReleaseOptions, TasksRecipe, appended={"skip"}, get_epilog=_describe_tasks
    )
    recipe, options = parser.parse(argv)
    from tiwizi.dataset_builders.tasks.instruct import instruct

    manifest = instruct(recipe, options.out)
    print(f"{options.out}: {sum(manifest.counts.values()):,} rows")
    details = manifest.get_details(TasksDetails)
    for name, task in (details.local or details).tasks.items():
        print(f"  {name}: {task.train:,} train, {task.validation:,} validation, {task.test:,} test")
    for kind, count in (details.redactions or {}).items():
        print(f"  redacted: {count:,} {kind.replace('_', ' ')}")
    if manifest.withheld_rows:
        print(
            f"{manifest.withheld_rows:,} rows are never published: their source is private or restricted. "
            "If it only lacks a license, set 'licence:' on the source, in this recipe or the corpus's."
        )


def _describe_tasks(config: str | None) -> str:
    """Return the help on the task kinds, and on the task names in `config` or in the built-in recipes."""
    from tiwizi.dataset_builders.tasks.recipe import Task, TasksRecipe

    kinds = [
        kind for task_type in get_args(Task) for kind in get_args(task_type.model_fields["kind"].annotation)
    ]
    sentences, command = [f"Task kinds: {', '.join(kinds)}."], COMMANDS["instruct"]
    for name in [config] if config else command.list_builtin_recipes():
        recipe = load_recipe(TasksRecipe, name, {"corpus": "corpus"}, command.get_recipe_directories())
        sentences.append(
            f"Task names in {name}, for --skip: {', '.join(task.label for task in recipe.tasks)}."
        )
    return " ".join(sentences)


def run_synth(argv: Sequence[str]) -> None:
    from tiwizi.dataset_builders.synthetic.recipes import SynthRecipe

    recipe, options = CommandParser(
        "synth",
        FilterOptions,
        SynthRecipe,
        aliases={"model": "models", "answer-model": "answer_models", "task": "tasks", "price": "prices"},
        converters={"prices": _parse_prices, "task_weights": _parse_assignments},
        get_epilog=lambda _: f"{_describe_synth_tasks()} {PRICE_HELP}",
    ).parse(argv)
    from tiwizi.dataset_builders.synthetic.estimate import ASSUMED_YIELD, estimate_synth
    from tiwizi.dataset_builders.synthetic.synth import StoppedEarly, synth

    if options.dry_run:
        _print_estimates(estimate_synth(recipe, options.out), recipe.budget)
        print(
            f"This assumes a yield of {ASSUMED_YIELD:.0%}, Qwen's tokenizer and no reasoning tokens. After a "
            "run of --rows 20 into the same --out, the estimate uses the billed tokens."
        )
        return
    try:
        _print_release(synth(recipe, options.out), options.out)
    except StoppedEarly as error:
        _print_release(error.manifest, options.out)
        raise


def _describe_synth_tasks() -> str:
    from tiwizi.dataset_builders.synthetic.prompts import load_prompts
    from tiwizi.profiles import load_profile

    # The built-in languages share their tasks.
    prompts = load_prompts(load_profile("fa"))
    return f"Task names: {', '.join(prompts.tasks)}. With --corpus: {', '.join(prompts.passage_tasks)}."


def run_curate(argv: Sequence[str]) -> None:
    from tiwizi.dataset_builders.synthetic.recipes import CurateRecipe

    recipe, options = CommandParser(
        "curate",
        FilterOptions,
        CurateRecipe,
        positional=["sources"],
        aliases={"price": "prices", "column": "columns"},
        converters={"prices": _parse_prices, "columns": _parse_assignments},
        get_epilog=lambda _: PRICE_HELP,
    ).parse(argv)
    from tiwizi.dataset_builders.synthetic.curate import curate
    from tiwizi.dataset_builders.synthetic.estimate import estimate_curate

    if options.dry_run:
        _print_estimates(estimate_curate(recipe), recipe.budget)
    else:
        _print_release(curate(recipe, options.out), options.out)


def run_topics(argv: Sequence[str]) -> None:
    from tiwizi.dataset_builders.synthetic.recipes import TopicsRecipe

    recipe, options = CommandParser(
        "topics",
        TopicsOptions,
        TopicsRecipe,
        aliases={"domain": "domains", "price": "prices"},
        converters={"prices": _parse_prices},
        get_epilog=lambda _: PRICE_HELP,
    ).parse(argv)
    from tiwizi.dataset_builders.synthetic.topics import grow_topics

    tree = grow_topics(recipe, options.out)
    print(f"{options.out}: {len(tree):,} domains, {sum(map(len, tree.values())):,} subtopics")


def _parse_assignments(texts: list[str]) -> dict[str, str]:
    if not all("=" in text for text in texts):
        raise ValueError("expected KEY=VALUE")
    return dict(text.split("=", 1) for text in texts)


def _parse_prices(texts: list[str]) -> dict[str, list[str]]:
    prices = {name: amounts.split(",") for name, _, amounts in (text.rpartition("=") for text in texts)}
    if not all(name and len(amounts) == 2 for name, amounts in prices.items()):
        raise ValueError("expected MODEL=IN,OUT, such as my-model=0.15,0.60")
    return prices


def _print_estimates(estimates: "list[Estimate]", budget: float | None) -> None:
    for estimate in estimates:
        tokens = f"{estimate.tokens_in:,} tokens in, {estimate.tokens_out:,} out"
        cost = (
            f"give --price {estimate.model}=IN,OUT for the cost"
            if estimate.cost is None
            else f"${estimate.cost:,.2f}"
        )
        print(f"{estimate.model}: {estimate.calls:,} calls, {tokens}; {cost}")
    total = sum(estimate.cost or 0 for estimate in estimates)
    priced = all(estimate.cost is not None for estimate in estimates)
    print(
        f"Total: about {sum(estimate.calls for estimate in estimates):,} calls"
        + (f" and ${total:,.2f}." if priced else ".")
    )
    if budget is not None and total > budget:
        print(f"The budget of ${budget:g} would stop the run early.")


def _print_release(manifest: "Manifest", out: Path) -> None:
    from tiwizi.dataset_builders.synthetic.export import format_counts
    from tiwizi.dataset_builders.synthetic.loading import REJECTED_PATH
    from tiwizi.licenses import LICENSE_HINT, UNKNOWN_LICENSE
    from tiwizi.utils.logging import logger

    details = manifest.get_details(InstructionsDetails)
    print(f"{out}: {manifest.counts['kept']:,} rows kept of {manifest.counts['candidates']:,}")
    for stage in details.funnel:
        print(f"  {stage.stage}: {format_counts(stage.removed) or 'none removed'}")
    for name, usage in details.usage.items():
        cost = "" if usage.cost is None else f", ${usage.cost:.4f}"
        print(f"  {name}: {usage.calls:,} calls, {usage.tokens_in + usage.tokens_out:,} tokens{cost}")
    if details.normalized_rows:
        print(f"  normalization changed {details.normalized_rows:,} rows")
    if redactions := details.redactions:
        print(f"  redacted: {format_counts(redactions).replace('_', ' ')}")
    if manifest.counts["rejected"]:
        logger.info(f"Each rejected row is in {out / REJECTED_PATH}, with its reason.")
    if not details.judge:
        logger.info("No --judge was given: the rows are unjudged, and the card says so.")
    if UNKNOWN_LICENSE in manifest.licences:
        logger.info(f"Rows with an unknown license load locally but are never pushed: {LICENSE_HINT}.")
