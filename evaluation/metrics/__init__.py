"""`evaluate` modules. Each file loads offline with `evaluate.load(path)`, which needs one import per line."""

from pathlib import Path
from typing import Any

from tiwizi.errors import TiwiziError, require_extra, suggest_choice


def load_metric(name: str) -> Any:
    """Load one of Tiwizi's metrics as an `evaluate.Metric`, offline.

    Args:
        name: `answer_form`, `bits_per_character`, `choice_accuracy` or `chrf_plus_plus`.
    """
    paths = {path.stem: path for path in Path(__file__).parent.glob("[a-z]*.py")}
    if name not in paths:
        raise TiwiziError(f"unknown metric '{name}'; {suggest_choice(name, paths)}")
    require_extra("train", "evaluate")
    import evaluate

    return evaluate.load(str(paths[name]))
