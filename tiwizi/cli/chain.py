"""The `run` and `demo` commands."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiwizi.chain.plan import ChainRecipe, find_option_uses, get_stage, load_chain
from tiwizi.command_parser import CommandParser, Options, RecipeOptions
from tiwizi.flags import Flag, generate_flags

if TYPE_CHECKING:
    from tiwizi.chain.run import StageResult

DEMO_NEXT_STEPS = """
A model wrote the sample, and a model this small only demonstrates the pipeline: it has not learned Kabyle.

Next:
  {tiwizi} chat {gguf}
  {tiwizi} build YOUR_FILES --lang kab --license cc-by-4.0 --out corpus
  {tiwizi} pretrain --config laptop --dataset_name corpus --output_dir model
  {tiwizi} push corpus YOU/corpus --version v1.0.0"""
SWITCHES = ("-h", "--help", "--quiet", "--verbose")


class DemoOptions(Options):
    out: Path = Path("out/demo")
    """The directory that receives one release directory per stage."""


class ChainOptions(RecipeOptions):
    out: Path
    """The directory that receives one release directory per stage."""


def run_demo(argv: Sequence[str]) -> None:
    options = CommandParser("demo", DemoOptions).parse_options(argv)
    from tiwizi.chain.run import demo

    results = demo(options.out)
    _print_results(results)
    # After `make demo` the environment is not active, so the bare name would not be found.
    program = (
        "tiwizi" if shutil.which("tiwizi") else shlex.quote(str(Path(sys.executable).with_name("tiwizi")))
    )
    print(DEMO_NEXT_STEPS.format(tiwizi=program, gguf=shlex.quote(str(results["gguf"].folder))))


def run_chain(argv: Sequence[str]) -> None:
    recipe, is_help = _find_recipe_argument(argv), "--help" in argv or "-h" in argv
    chain = load_chain(recipe) if recipe else None
    flags = list(_generate_option_flags(chain)) if chain else []
    # The help does not list the stages' keys, so it does not wait for their recipes to be imported.
    if chain and (not is_help or any(word.startswith("--") and "." in word for word in argv)):
        flags += _generate_stage_flags(chain)
    parser: CommandParser[ChainOptions, Any] = CommandParser(
        "run", ChainOptions, extra_flags=flags, get_epilog=lambda _: _describe_stages(chain)
    )
    if recipe is None and not is_help:
        parser.raise_usage_error("RECIPE is required, as the first argument")
    options = parser.parse_options(argv)
    from tiwizi.chain.run import run

    _print_results(run(str(recipe), options.out, parser.overrides))


def _find_recipe_argument(argv: Sequence[str]) -> str | None:
    """Return the recipe in `argv`. It defines the other flags, so it is needed before they can be parsed."""
    for previous, word in pairwise(["", *argv]):
        if word.startswith("--config="):
            return word.partition("=")[2]
        is_flag_value = previous.startswith("-") and "=" not in previous and previous not in SWITCHES
        if previous == "--config" or not (word.startswith("-") or is_flag_value):
            return word
    return None


def _generate_option_flags(chain: ChainRecipe) -> Iterator[Flag]:
    for name, default in chain.options.items():
        yield Flag(
            name,
            description=f"Sets {', '.join(find_option_uses(chain, name)) or 'no key'}.",
            default=default,
            is_list=isinstance(default, list),
            is_required=default is None,
            accepts_yaml=True,
        )


def _generate_stage_flags(chain: ChainRecipe) -> Iterator[Flag]:
    for stage in chain.stages:
        for flag in generate_flags(get_stage(stage).load_recipe_type()):
            yield replace(flag, key=f"{stage.name}.{flag.key}", accepts_yaml=True, is_hidden=True)


def _describe_stages(chain: ChainRecipe | None) -> str:
    text = "--STAGE.KEY VALUE sets a recipe key of one stage."
    if chain is None:
        return f"'tiwizi run RECIPE --help' lists the recipe's options and stages. {text}"
    stages = ", ".join(f"{stage.name} ({stage.run})" for stage in chain.stages)
    return f"{text} The stages are {stages}; 'tiwizi COMMAND --help' lists their keys."


def _print_results(results: "dict[str, StageResult]") -> None:
    width = max(map(len, results))
    for name, result in results.items():
        print(f"{name:<{width}}  {result.folder}{'  (unchanged)' if result.skipped else ''}")
