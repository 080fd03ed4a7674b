"""The `tiwizi` command. It finds the subcommand in `COMMANDS`, and imports only that subcommand's code."""

import argparse
import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

import tiwizi
from tiwizi.commands import COMMANDS
from tiwizi.errors import UsageError, find_close_match, handle_cli_errors, name_paths_in_write_errors

HELP_PATH = Path(__file__).with_name("help.txt")
"""Each command's help, which `scripts/write_help.py` generates: importing a recipe can take a second."""
HELP_FLAGS = ("-h", "--help")
LOGGING_FLAGS = ("--quiet", "--verbose")


def main(argv: Sequence[str] | None = None) -> None:
    # Windows writes to a pipe in a code page that has no ɣ.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # With torch loaded, the cycle collector would take a second during the imports and another at exit.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    logger = logging.getLogger("tiwizi")
    level = logger.level
    try:
        # Twice, since under polars one Ctrl-C is raised again while the first is being reported.
        with handle_cli_errors(), handle_cli_errors():
            _dispatch(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
    finally:
        # --quiet and --verbose last for this call only.
        logger.setLevel(level or logging.INFO)


def run_command(name: str, arguments: Sequence[str]) -> None:
    """Call the handler of the command `name` with the `arguments` that follow the name."""
    from tiwizi.utils.files import get_cache_root

    with name_paths_in_write_errors(_find_output_path(arguments), f"the cache in {get_cache_root()}"):
        resolve_name(f"tiwizi.{COMMANDS[name].handler}")(arguments)


def _dispatch(words: list[str]) -> None:
    logging_flags = []
    while words and words[0] in LOGGING_FLAGS:
        logging_flags.append(words.pop(0))
    if words[:1] == ["--version"]:
        print(f"tiwizi {tiwizi.__version__}")
        return
    is_group = bool(words) and any(name.startswith(f"{words[0]} ") for name in COMMANDS)
    prefix = f"{words.pop(0)} " if is_group else ""
    if words and words[0] in HELP_FLAGS:
        print(_format_overview(prefix))
        return
    hint = f"(see 'tiwizi {prefix}--help')"
    if not words:
        raise UsageError(f"a command is required {hint}")
    name, arguments = prefix + words[0], words[1:]
    if name not in COMMANDS:
        choices = [choice.removeprefix(prefix) for choice in COMMANDS if choice.startswith(prefix)]
        match = find_close_match(words[0], {*choices, *(choice.split()[0] for choice in choices)})
        ending = f"; did you mean '{prefix}{match}'?" if match else f" {hint}"
        raise UsageError(f"unknown command '{name}'{ending}")
    if len(arguments) == 1 and arguments[0] in HELP_FLAGS:
        sections = HELP_PATH.read_text(encoding="utf-8").split("\f\n")
        print(next(text for text in sections if text.startswith(f"usage: tiwizi {name} ")), end="")
    else:
        run_command(name, [*logging_flags, *arguments])


def _format_overview(prefix: str) -> str:
    """Return the help that lists the commands whose names start with `prefix`."""
    rows = [f"  {name:<19}{command.summary}" for name, command in COMMANDS.items() if name.startswith(prefix)]
    return "\n\n".join(
        [
            "usage: tiwizi [--version] [--quiet | --verbose] COMMAND [arguments]",
            str(tiwizi.__doc__),
            "\n".join(["commands:", *rows]),
            "'tiwizi COMMAND --help' lists a command's flags. Start with: tiwizi demo",
        ]
    )


def _find_output_path(arguments: Sequence[str]) -> str:
    """Return the output path in `arguments`, whichever command they are for."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", "--output_dir", "--output-dir", nargs="?")
    return parser.parse_known_args(arguments)[0].out or "the command's output"


def _skip_final_collection() -> None:
    # Triton's bindings would report every uncollected object as a leak, in 26 lines on stderr.
    if "triton" not in sys.modules:
        gc.freeze()
