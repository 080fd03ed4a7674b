"""The parser of every command and training script. Its flags are generated from pydantic models.

argparse splits the arguments and formats the help. Values stay text until the models validate them, so that a
flag and a recipe file accept the same values, and only the flags that were given override a recipe.
"""

import argparse
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

from pydantic import BaseModel

from tiwizi.commands import COMMANDS
from tiwizi.errors import TiwiziError, UsageError, find_close_match
from tiwizi.flags import Flag, generate_flags
from tiwizi.recipes import (
    Recipe,
    RecipeError,
    expand_dotted_keys,
    find_recipe,
    merge_overrides,
    read_yaml,
    validate_recipe,
)

HELP_WIDTH = 100
BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0"}
COMMON_ALIASES = {"license": "licence", "neighbor": "neighbour", "output-dir": "out"}
FLAG_PATTERN = re.compile(r"--([\w.-]+)(=.*)?", re.DOTALL)

type Converter = Callable[[list[str]], Any]
"""Converts the values of one occurrence of a flag that has its own syntax. It may raise `ValueError`."""


class Options(Recipe):
    """The flags of a command that are not keys of its recipe."""

    quiet: bool = False
    """Log only warnings and errors, and hide progress bars."""
    verbose: bool = False
    """Log debug messages too."""


class RecipeOptions(Options):
    config: str | None = None
    """A YAML recipe, which the other flags override. It may also be the first argument."""


class ReleaseOptions(RecipeOptions):
    out: Path
    """The release directory to write."""


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


class _HelpFormatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        # A flag or a value must not be split at a hyphen.
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in self._split_lines(text, width))


class _RecordFlag(argparse.Action):
    """Appends the flag's name and values to `occurrences`, which keeps the order across aliases."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.occurrences.append((self.dest, [values] if isinstance(values, str) else values or ["true"]))


class CommandParser[O: Options, R: Recipe]:
    """Parses the arguments of the command `name` into its options and its recipe.

    Args:
        name: The command's key in `COMMANDS`.
        options_type: The model of the flags that are not recipe keys.
        recipe_type: The model of the recipe, if the command has one.
        positional: The keys that positional arguments set, in order. A list takes all that remain.
        aliases: More flag names, each with the key that it sets.
        switches: Flags without a value, each with the key and the value that it sets.
        converters: By key, the converters of flags that have their own syntax.
        extra_flags: Flags that no model declares. Their values go to `overrides`.
        appended: The list keys whose flags extend the recipe's list instead of replacing it.
        unrepeatable: The keys whose flags reject a second value, each with a remedy for the message.
        get_epilog: Returns more help text, given the recipe on the command line.
    """

    def __init__(
        self,
        name: str,
        options_type: type[O],
        recipe_type: type[R] | None = None,
        *,
        positional: Sequence[str] = (),
        aliases: Mapping[str, str] = {},
        switches: Mapping[str, tuple[str, str]] = {},
        converters: Mapping[str, Converter] = {},
        extra_flags: Sequence[Flag] = (),
        appended: Collection[str] = (),
        unrepeatable: Mapping[str, str] = {},
        get_epilog: Callable[[str | None], str] = lambda config: "",
    ) -> None:
        self.name, self.options_type, self.recipe_type = name, options_type, recipe_type
        self.positional, self.switches, self.converters = positional, switches, converters
        self.appended, self.unrepeatable, self.get_epilog = appended, unrepeatable, get_epilog
        self.command = COMMANDS[name]
        option_flags = list(generate_flags(options_type))
        # The flags that every command has come last in the help.
        option_flags.sort(key=lambda flag: flag.key in Options.model_fields)
        flags = [*option_flags, *(generate_flags(recipe_type) if recipe_type else ()), *extra_flags]
        self.flags = {flag.key: flag for flag in flags}
        self.option_keys = {flag.key for flag in option_flags} - {flag.key for flag in extra_flags}
        self.aliases = {
            alias: key for alias, key in {**COMMON_ALIASES, **aliases}.items() if key in self.flags
        }
        self.keys_by_name = self.aliases | {flag.name: flag.key for flag in flags}
        self.overrides: dict[str, Any] = {}
        """After `parse_options`, the values given for the recipe, by dotted key."""
        self._typed_names: dict[str, str] = {}
        self._parser = self._build_argument_parser()

    def parse(self, argv: Sequence[str] | None) -> tuple[R, O]:
        """Return the recipe, with the flags in `argv` applied, and the options."""
        options = self.parse_options(argv)
        return self.load_recipe(options), options

    def parse_options(self, argv: Sequence[str] | None) -> O:
        """Return the options in `argv`, set the log level, and keep the other values in `overrides`."""
        arguments = list(self._normalize_arguments(sys.argv[1:] if argv is None else argv))
        namespace = self._parser.parse_intermixed_args(arguments, argparse.Namespace(occurrences=[]))
        values: dict[str, Any] = {}
        for key, texts in namespace.occurrences:
            self._store_value(values, key, texts)
        self._store_positionals(values, namespace.positionals)
        if namespace.help:
            self._parser.epilog = self.get_epilog(values.get("config"))
            self._parser.print_help()
            raise SystemExit(0)
        self.overrides = {key: value for key, value in values.items() if key not in self.option_keys}
        options = self._validate(
            self.options_type, {key: values[key] for key in values.keys() & self.option_keys}
        )
        if options.quiet and options.verbose:
            self.raise_usage_error("give --quiet or --verbose, not both")
        if options.quiet or options.verbose:
            logging.getLogger("tiwizi").setLevel(logging.WARNING if options.quiet else logging.DEBUG)
        return options

    def load_recipe(self, options: O) -> R:
        """Return the recipe that `options.config` names, if any, with `overrides` applied."""
        from tiwizi.utils.logging import logger

        config, values, directory = cast("RecipeOptions", options).config, {}, None
        if config is not None:
            path = find_recipe(config, self.command.get_recipe_directories())
            values, directory = read_yaml(path), path.resolve().parent
        overrides = expand_dotted_keys(self.overrides)
        merged = merge_overrides(values, overrides)
        for key in overrides.keys() & self.appended:
            items = values.get(key) or []
            merged[key] = [*(items if isinstance(items, list) else [items]), *overrides[key]]
        recipe = self._validate(cast("type[R]", self.recipe_type), merged, config, directory)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(f"Recipe: {recipe.dump_portable()}")
        return recipe

    def raise_usage_error(self, message: str) -> NoReturn:
        self._parser.error(message)

    def _build_argument_parser(self) -> _ArgumentParser:
        usage = ["%(prog)s", *["[RECIPE]"] * issubclass(self.options_type, RecipeOptions)]
        for flag in (self.flags[key] for key in self.positional):
            argument = flag.name.upper() + "..." * flag.is_list
            usage.append(argument if flag.is_required and not self.recipe_type else f"[{argument}]")
        summary = self.command.summary
        parser = _ArgumentParser(
            prog=f"tiwizi {self.name}",
            usage=" ".join([*usage, "[flags]"]),
            description=f"{summary[0].upper()}{summary[1:]}. Flags take hyphens or underscores.",
            formatter_class=partial(_HelpFormatter, width=HELP_WIDTH, max_help_position=32),
            allow_abbrev=False,
            add_help=False,
        )
        parser.add_argument("positionals", nargs="*", help=argparse.SUPPRESS)
        arguments = parser.add_argument_group("arguments, which are flags too")
        options, keys = parser.add_argument_group("options"), parser.add_argument_group("recipe keys")
        for flag in self.flags.values():
            nargs: str | int | None = "+" if flag.is_list or flag.key in self.converters else None
            if bool in flag.types:
                nargs = 0 if flag.key in self.option_keys else "?"
            help_text = flag.format_help([alias for alias, key in self.aliases.items() if key == flag.key])
            if flag.key == "config" and (builtin_recipes := self.command.list_builtin_recipes()):
                help_text += f" Built in: {', '.join(builtin_recipes)}."
            group = (
                arguments
                if flag.key in self.positional
                else options
                if flag.key in self.option_keys
                else keys
            )
            group.add_argument(
                f"--{flag.name}",
                dest=flag.key,
                action=_RecordFlag,
                nargs=nargs,
                metavar="RECIPE" if flag.key == "config" else flag.metavar,
                help=argparse.SUPPRESS if flag.is_hidden else help_text.replace("%", "%%"),
            )
        for switch, (key, value) in self.switches.items():
            keys.add_argument(
                f"--{switch}", action="store_true", help=f"Short for --{self.flags[key].name} {value}."
            )
        options.add_argument("-h", "--help", action="store_true", help="Show this help.")
        return parser

    def _normalize_arguments(self, argv: Sequence[str]) -> Iterator[str]:
        """Yield `argv` with each flag under its canonical name, and each boolean key with a value."""
        for index, argument in enumerate(argv):
            if argument == "--":
                yield from argv[index:]
                return
            match = FLAG_PATTERN.fullmatch(argument)
            if match is None or argument == "--help":
                yield argument
                continue
            name, value = match[1].replace("_", "-"), match[2] or ""
            if name in self.switches and not value:
                key, constant = self.switches[name]
                yield f"--{self.flags[key].name}={constant}"
                continue
            if name not in self.keys_by_name:
                self._reject_unknown_flag(match[1])
            flag = self.flags[self.keys_by_name[name]]
            self._typed_names[flag.key] = match[1]
            next_word = "".join(argv[index + 1 : index + 2]).lower()
            takes_boolean = bool in flag.types and flag.key not in self.option_keys
            if takes_boolean and not value and next_word not in {*BOOLEAN_WORDS, *flag.choices}:
                value = "=true"
            yield f"--{flag.name}{value}"

    def _reject_unknown_flag(self, typed_name: str) -> NoReturn:
        if typed_name.replace("_", "-") in self.switches:
            self.raise_usage_error(f"--{typed_name} takes no value")
        suggestion = find_close_match(typed_name.replace("_", "-"), [*self.keys_by_name, *self.switches])
        if suggestion is None:
            self.raise_usage_error(f"unknown flag --{typed_name}")
        suggestion = suggestion.replace("-", "_") if "_" in typed_name else suggestion
        raise UsageError(f"unknown flag --{typed_name}; did you mean '--{suggestion}'?")

    def _store_value(self, values: dict[str, Any], key: str, texts: list[str]) -> None:
        """Add one occurrence of a flag to `values`. Lists accumulate; otherwise the last value wins."""
        flag, previous = self.flags[key], values.get(key)
        is_custom = key in self.converters and not all(text.startswith("{") for text in texts)
        try:
            if len(texts) > 1 and not (flag.is_list or is_custom):
                raise ValueError(f"expected one mapping, got {len(texts)}")
            value = self.converters[key](texts) if is_custom else flag.convert_values(texts)
        except (ValueError, TiwiziError) as error:
            raise UsageError(f"invalid value for {self._describe_key(key)}: {error}") from None
        if key in self.unrepeatable and previous not in (None, value):
            raise UsageError(
                f"{self._describe_key(key)} takes one value, but got both {previous} and {value}: "
                + self.unrepeatable[key]
            )
        if previous and value and flag.is_list:
            value = previous + value
        elif previous and value and is_custom:
            value = previous | value
        values[key] = value

    def _store_positionals(self, values: dict[str, Any], words: list[str]) -> None:
        takes_recipe = issubclass(self.options_type, RecipeOptions) and "config" not in values
        if takes_recipe and words and self._is_recipe(words[0]):
            values["config"], *words = words
        for key in self.positional:
            if words and self.flags[key].is_list:
                values[key], words = [*words, *values.get(key, [])], []
            elif words and key not in values:
                values[key], *words = words
        if words:
            self.raise_usage_error(f"unexpected argument '{words[0]}'")

    def _is_recipe(self, word: str) -> bool:
        if not self.positional or word.lower().endswith((".yaml", ".yml")):
            return True
        # A bare word that is not a path can only be the name of a built-in recipe, or a misspelling of one.
        return (
            bool(self.command.recipe_directory)
            and word.replace("-", "").isalnum()
            and not Path(word).exists()
        )

    def _describe_key(self, key: str) -> str:
        name = self._typed_names.get(key, self.flags[key].name)
        return f"--{name}" if name.replace("_", "-") == self.flags[key].name else f"--{name} ({key})"

    def _validate[M: BaseModel](
        self,
        model_type: type[M],
        values: dict[str, Any],
        config: str | None = None,
        directory: Path | None = None,
    ) -> M:
        """Validate `values`, and raise a `UsageError` that names the flag or the recipe at fault."""
        for flag in generate_flags(model_type):
            if flag.is_required and flag.key not in values:
                self._reject_missing_key(flag, model_type is self.recipe_type)
        try:
            model = validate_recipe(
                model_type, values, config or "options", directory, [(self.overrides, None)]
            )
        except RecipeError as error:
            keys = [key for key in self._typed_names if f"{error.key}.".startswith(f"{key}.")]
            if not keys or (config and keys[0] in self.appended):
                raise
            subkey = re.sub(r"^[\d.]*", "", error.key.removeprefix(keys[0]))
            problem = f"{subkey}: {error.problem}" if subkey else error.problem
            raise UsageError(f"invalid value for {self._describe_key(keys[0])}: {problem}") from None
        if language := getattr(model, "lang", None):
            from tiwizi.profiles import load_profile

            try:
                load_profile(language)
            except TiwiziError as error:
                raise UsageError(str(error)) from None
        return model

    def _reject_missing_key(self, flag: Flag, is_recipe_key: bool) -> NoReturn:
        name = flag.name.upper() if flag.key in self.positional else f"--{flag.name}"
        message = f"{name} is required" + ", unless a recipe sets it" * is_recipe_key
        list_keys = [key for key in self._typed_names if self.flags[key].is_list]
        if flag.key in self.positional and list_keys:
            message += (
                f"; give it before --{self._typed_names[list_keys[0]]}, which takes every value after it"
            )
        self.raise_usage_error(message)
