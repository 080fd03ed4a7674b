"""Resolves a chain's recipe and flags into the validated recipe of each stage."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tiwizi.commands import STAGES, Command
from tiwizi.errors import TiwiziError, UsageError, suggest_choice
from tiwizi.recipes import (
    Language,
    Recipe,
    expand_dotted_keys,
    find_recipe,
    load_recipe,
    merge_overrides,
    read_yaml,
    validate_recipe,
)

BUILTIN_RECIPES = Path(__file__).parent / "recipes"
_REFERENCE_PATTERN = re.compile(r"\$([\w-]+)([/\\].+)?")


class StageConfig(Recipe):
    name: str = Field(pattern=r"^[\w-]+$")
    """The stage's directory under `--out`. Later stages refer to it as `$name`."""
    run: str
    """The command to run."""
    recipe: str | None = None
    """A built-in recipe of that command, or a YAML file."""
    settings: dict[str, Any] | None = Field(None, alias="with")
    """Keys that override those of `recipe`."""
    condition: str | None = Field(None, alias="if")
    """An option. The stage runs only if its value is not empty."""
    provides: str | None = None
    """An option to whose values the stage's directory is added, so that it need not be given."""


class ChainRecipe(Recipe):
    lang: Language | None = None
    """The language of each stage that sets none."""
    options: dict[Annotated[str, Field(pattern=r"^\w+$")], Any] = {}
    """Values that stages refer to as `$name` and that `--name` overrides. An empty one is required."""
    stages: list[StageConfig] = Field(min_length=1)
    """The stages, in the order in which they run."""

    @model_validator(mode="after")
    def _validate_option_names(self) -> Self:
        for config in self.stages:
            for name in {config.condition, config.provides}.difference(self.options, [None]):
                raise ValueError(f"stage '{config.name}' names '{name}', which is not an option")
        return self


@dataclass(frozen=True)
class PlannedStage:
    command: Command
    recipe: Recipe
    directory: Path


def load_chain(recipe: str | Path) -> ChainRecipe:
    """Load the chain `recipe`, a YAML file or the name of a built-in chain."""
    return load_recipe(ChainRecipe, recipe, builtin=[BUILTIN_RECIPES])


def plan_chain(recipe: str | Path, out: Path, flags: Mapping[str, Any]) -> dict[str, PlannedStage]:
    """Validate every stage of the chain `recipe` before any runs, and return the stages by name.

    Args:
        recipe: The chain's YAML file, or the name of a built-in chain.
        out: The directory that receives one release directory per stage.
        flags: Overrides, keyed by an option's name or by `stage.key`.
    """
    from tiwizi.profiles import load_profile
    from tiwizi.release import check_replaceable

    chain, directory = load_chain(recipe), find_recipe(recipe, [BUILTIN_RECIPES]).resolve().parent
    variables = _resolve_options(chain, flags, str(recipe))
    stage_flags = expand_dotted_keys({key: value for key, value in flags.items() if "." in key})
    stages = {}
    for config in chain.stages:
        try:
            if not _is_enabled(config, variables):
                if config.name in stage_flags:
                    raise UsageError(
                        f"it has flags, but runs only with {_format_flag(str(config.condition))}"
                    )
                continue
            if config.name.lower() in map(str.lower, variables):
                raise UsageError("two stages or options have this name")
            settings = merge_overrides(config.settings or {}, stage_flags.get(config.name, {}))
            settings = _substitute_variables(settings, variables)
            command = get_stage(config)
            if "lang" in command.load_recipe_type().model_fields and chain.lang:
                settings = {"lang": chain.lang} | settings
            stage_recipe = _load_stage_recipe(config, settings, flags, directory)
            if language := getattr(stage_recipe, "lang", None):
                load_profile(language)
            check_replaceable(out / config.name)
        except TiwiziError as error:
            error_type = UsageError if isinstance(error, UsageError) else TiwiziError
            raise error_type(f"{recipe}, stage '{config.name}': {error}") from None
        stages[config.name] = PlannedStage(command, stage_recipe, out / config.name)
        variables[config.name] = str((out / config.name).resolve())
        if config.provides:
            given = variables[config.provides] or []
            variables[config.provides] = [
                *(given if isinstance(given, list) else [given]),
                variables[config.name],
            ]
    return stages


def _is_enabled(config: StageConfig, options: Mapping[str, Any]) -> bool:
    return config.condition is None or bool(options[config.condition])


def get_stage(config: StageConfig) -> Command:
    """Return the command that `config` runs."""
    if config.run not in STAGES:
        raise UsageError(f"cannot run '{config.run}'; {suggest_choice(config.run, STAGES)}")
    return STAGES[config.run]


def find_option_uses(chain: ChainRecipe, name: str) -> list[str]:
    """Return each `stage.key` whose value refers to the option `name`."""
    return [
        f"{config.name}.{key}"
        for config in chain.stages
        for key, value in (config.settings or {}).items()
        if re.search(rf"\${name}(?![\w-])", str(value))
    ]


def _resolve_options(chain: ChainRecipe, flags: Mapping[str, Any], chain_name: str) -> dict[str, Any]:
    """Return the value of each option of `chain`, from `flags` or else its default."""
    known_keys = [*chain.options, *(f"{config.name}.KEY" for config in chain.stages)]
    for key in flags:
        if re.sub(r"\..*", ".KEY", key) not in known_keys:
            hint = suggest_choice(_format_flag(re.sub(r"\..*", ".KEY", key)), map(_format_flag, known_keys))
            raise UsageError(f"{chain_name} has no flag {_format_flag(key)}; {hint}")
    options = {name: flags.get(name, default) for name, default in chain.options.items()}
    provided = {config.provides for config in chain.stages if _is_enabled(config, options)}
    missing = [name for name, value in options.items() if value is None and name not in provided]
    if missing_flags := list(map(_format_flag, missing)):
        raise UsageError(f"{chain_name} needs {' and '.join(missing_flags)}")
    return options


def _format_flag(key: str) -> str:
    return "--" + (key if "." in key else key.replace("_", "-"))


def _substitute_variables(value: Any, variables: Mapping[str, Any]) -> Any:
    """Return `value` with each `$name` replaced by that option's value or that stage's directory."""
    if isinstance(value, dict):
        return {key: _substitute_variables(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        items = []
        for item in value:
            result = _substitute_variables(item, variables)
            # An option that is a list is spliced into the list that refers to it.
            items += result if isinstance(item, str) and isinstance(result, list) else [result]
        return items
    reference = _REFERENCE_PATTERN.fullmatch(value) if isinstance(value, str) else None
    if reference is None:
        return value
    name, subpath = reference.groups()
    if name not in variables:
        hint = f"; {suggest_choice(name, variables)}" if variables else ""
        raise UsageError(f"no earlier stage or option is called '{name}'{hint}")
    return f"{variables[name]}{subpath}" if subpath else variables[name]


def _load_stage_recipe(
    config: StageConfig, settings: dict[str, Any], flags: Mapping[str, Any], chain_directory: Path
) -> Recipe:
    """Return `config.recipe` overridden by `settings`, whose paths are relative to `chain_directory`."""
    command = get_stage(config)
    if config.recipe is None:
        return validate_recipe(command.load_recipe_type(), settings, "with", chain_directory, [(flags, None)])
    local_path = chain_directory / config.recipe
    path = find_recipe(
        local_path if local_path.is_file() else config.recipe, command.get_recipe_directories()
    )
    return validate_recipe(
        command.load_recipe_type(),
        merge_overrides(read_yaml(path), settings),
        config.recipe,
        path.resolve().parent,
        [(flags, None), (settings, chain_directory)],
    )
