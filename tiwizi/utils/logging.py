"""Log messages and progress bars. Both go to stderr, so that stdout holds only results."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _StderrHandler(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


logger = logging.getLogger("tiwizi")
"""Its level, INFO unless the application has set another, also turns the progress bars on or off."""
logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def track_progress[T](
    items: Iterable[T] | None = None, *, description: str, total: float | None = None, unit: str = "it"
) -> "tqdm[T]":
    """Wrap `items` in a bar that appears after one second, and updates seldom outside a terminal."""
    on_terminal = sys.stderr.isatty()
    bar: tqdm[Any] = tqdm(
        items,
        desc=description,
        total=total,
        unit=unit,
        unit_scale=total is None or total >= 10_000,
        delay=1,
        mininterval=0.2 if on_terminal else 5,
        position=None if on_terminal else 0,
        file=sys.stderr,
        disable=not logger.isEnabledFor(logging.INFO),
    )
    return bar
