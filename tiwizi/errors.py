"""User-facing errors, which the command line reports in one line and without a traceback."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from importlib.util import find_spec

MODULES_OF_EXTRA = {
    "pdf": ["pymupdf", "fontTools", "bidi"],
    "ocr": ["tesserocr", "PIL"],
    "synth": ["openai", "aiohttp", "sentence_transformers", "scipy"],
    "train": [
        *("torch", "transformers", "tokenizers", "accelerate", "peft", "trl", "bitsandbytes", "evaluate"),
        *("sacrebleu", "safetensors", "sentencepiece", "tiktoken", "psutil"),
    ],
    "gguf": ["gguf", "llama_cpp", "gradio", "markdown_it"],
    "review": ["gradio", "markdown_it", "starlette"],
    "scale": ["datatrove"],
    "text-dedup": ["text_dedup"],
    "glotlid": ["fasttext"],
}
EXTRA_OF_MODULE = {module: extra for extra, modules in MODULES_OF_EXTRA.items() for module in modules}

WRITE_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
MIN_SIMILARITY = 0.8
"""Up to this `difflib` ratio, names are similar only by a common part, as `min_tokens` and `max_tokens`."""


class TiwiziError(Exception):
    """An error that the user can fix. Its message names the cause and, where there is one, the remedy."""


class UsageError(TiwiziError):
    """An invalid command line or recipe. The process exits with status 2."""


def check_format_version(version: int, supported_version: int, location: object) -> None:
    """Reject the data at `location` if its format `version` is newer than `supported_version`."""
    if version > supported_version:
        raise TiwiziError(f"{location} has format {version}, written by a newer Tiwizi: upgrade to open it")


def find_close_match(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` most likely misspells or abbreviates, or None if no choice is close."""
    word, similarities = word.lower(), {}
    for choice in sorted(choices):
        candidate = choice.lower()
        similarity = SequenceMatcher(None, word, candidate).ratio()
        is_abbreviation = len(word) >= 3 and re.search(rf"(?<![a-z0-9]){re.escape(word)}", candidate)
        if similarity > MIN_SIMILARITY or is_abbreviation or _differs_by_one_typo(word, candidate):
            similarities[choice] = similarity
    return max(similarities, key=similarities.__getitem__, default=None)


def _differs_by_one_typo(word: str, choice: str) -> bool:
    """Whether one substitution or one transposition turns `word` into `choice`, as `kba` into `kab`."""
    if len(word) != len(choice) or len(word) < 3:
        return False
    differences = [pair for pair in zip(word, choice, strict=True) if pair[0] != pair[1]]
    return len(differences) == 1 or (len(differences) == 2 and differences[0] == differences[1][::-1])


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about the unknown name `word`: a close match, or else all `choices`."""
    choices = sorted(choices)
    match = find_close_match(word, choices)
    return f"did you mean '{match}'?" if match else f"choose from {', '.join(choices)}"


def require_extra(extra: str, *modules: str) -> None:
    """Raise if one of `modules`, by default all those of `extra`, is not installed."""
    for module in modules or MODULES_OF_EXTRA[extra]:
        if find_spec(module) is None:
            raise TiwiziError(_format_install_hint(module, extra))


def describe_missing_extra(error: ModuleNotFoundError) -> str | None:
    """Return a message that names the extra with the missing module, or None if no extra has it."""
    module = (error.name or "").partition(".")[0]
    return _format_install_hint(module, EXTRA_OF_MODULE[module]) if module in EXTRA_OF_MODULE else None


def _format_install_hint(module: str, extra: str) -> str:
    return (
        f"{module} is missing: install the '{extra}' extra, with pip install \".[{extra}]\" in the checkout"
    )


@contextmanager
def name_paths_in_write_errors(*paths: object) -> Iterator[None]:
    """Name `paths`, which the block writes to, in a write error that names no file.

    Only opening a file gives an `OSError` its filename. A full disk fails later, and polars and safetensors
    report it in exception types of their own.
    """
    try:
        yield
    except Exception as error:
        causes = [cause for cause in map(os.strerror, WRITE_ERROR_CODES) if cause in str(error)]
        if not causes or isinstance(error, TiwiziError) or getattr(error, "filename", None):
            raise
        raise TiwiziError(f"cannot write to {' or '.join(map(str, paths))}: {causes[0]}") from error


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Report an error that is not a bug in one line on stderr, and exit with a non-zero status."""
    try:
        yield
    except KeyboardInterrupt:
        print("tiwizi: interrupted", file=sys.stderr)
        raise SystemExit(130) from None
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. The flush at exit would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except (TiwiziError, OSError, ModuleNotFoundError) as error:
        cause = _describe_error(error)
        if cause is None or os.environ.get("TIWIZI_DEBUG"):
            raise
        print("tiwizi: error: " + " ".join(cause.splitlines()), file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


def _describe_error(error: Exception) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        return describe_missing_extra(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
