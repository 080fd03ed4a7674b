"""Regenerate tiwizi/cli/help.txt. Run it after changing a recipe's keys, defaults or docstrings."""

import io
from contextlib import redirect_stdout, suppress

from tiwizi.cli import HELP_PATH, run_command
from tiwizi.commands import COMMANDS


def generate_help(name: str) -> str:
    """Return the help that the parser of the command `name` generates."""
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        run_command(name, ["--help"])
    return output.getvalue()


if __name__ == "__main__":
    HELP_PATH.write_text("\f\n".join(map(generate_help, COMMANDS)), encoding="utf-8", newline="\n")
