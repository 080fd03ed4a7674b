"""Finds the model that reads a language's scans, and the words and fonts for training one."""

import os
import string
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiwizi.charmodel.model import has_model, load_model
from tiwizi.dataset_builders.ocr.network import read_network
from tiwizi.errors import TiwiziError
from tiwizi.profiles import LANGUAGES_DIRECTORY, Profile

if TYPE_CHECKING:
    from tiwizi.dataset_builders.ocr.rendering import Vocabulary

RECOGNIZER_FILENAME = "recognizer.npz"
TESSERACT_SUFFIX = ".traineddata"
TESSDATA_DIRECTORIES = (
    "/usr/share/tessdata",
    "/usr/share/tesseract/tessdata",
    "/usr/local/share/tessdata",
    "/opt/homebrew/share/tessdata",
    "C:/Program Files/Tesseract-OCR/tessdata",
)
FONT_SUFFIXES = (".ttf", ".otf")
MAX_WORDS_PER_LANGUAGE = 60_000
QUOTED_WORD_FRACTION = 0.3
MIN_QUOTED_LETTER_FREQUENCY = 5e-5


def find_model(profile: Profile) -> Path | None:
    """Return a recognizer for `profile` or, failing that, Tesseract's model of the language."""
    return find_recognizer(profile) or find_tesseract_model(profile)


def get_tesseract_filename(profile: Profile) -> str:
    return profile.code.partition("_")[0] + TESSERACT_SUFFIX


def find_tesseract_model(profile: Profile) -> Path | None:
    """Return Tesseract's model for `profile`: in its directory, in `TESSDATA_PREFIX`, or installed."""
    directories = [
        profile.directory,
        *map(Path, filter(None, [os.environ.get("TESSDATA_PREFIX")])),
        Path(sys.prefix, "share/tessdata"),
        *sorted(Path("/usr/share/tesseract-ocr").glob("*/tessdata"), reverse=True),
        *map(Path, TESSDATA_DIRECTORIES),
    ]
    paths = (directory / get_tesseract_filename(profile) for directory in directories)
    return next((path for path in paths if path.is_file()), None)


def find_recognizer(profile: Profile) -> Path | None:
    """Return the recognizer in the directory of `profile`, or else a built-in one with all its letters."""
    if (path := profile.directory / RECOGNIZER_FILENAME).is_file():
        return path
    for path in sorted(LANGUAGES_DIRECTORY.glob(f"*/{RECOGNIZER_FILENAME}")):
        if profile.letters and set(profile.letters) <= set(read_network(path).alphabet):
            return path
    return None


def build_vocabulary(
    profile: Profile, older_letters: str = "", quoted_languages: Sequence[str] = ()
) -> "Vocabulary":
    """Return the letters and words of `profile` and `quoted_languages`, with `older_letters` added."""
    from tiwizi.dataset_builders.ocr.rendering import Vocabulary

    quoted_models = [load_model(code) for code in quoted_languages if has_model(code)]
    quoted_letters = {
        letter
        for model in quoted_models
        for letter, frequency in model.letters.items()
        if letter.isalpha() and frequency > MIN_QUOTED_LETTER_FREQUENCY
    }
    own_letters = profile.letters + older_letters
    letters = "".join(sorted({*own_letters, *quoted_letters, *string.ascii_lowercase}))
    weights: dict[str, float] = defaultdict(float)
    fractions = [(model, QUOTED_WORD_FRACTION / len(quoted_models)) for model in quoted_models]
    for model, fraction in [(load_model(profile), 1 - QUOTED_WORD_FRACTION), *fractions]:
        words = sorted(filter(set(letters).issuperset, model.counts), key=lambda word: -model.counts[word])
        # Flattened counts give the network more distinct words than running text would.
        flattened = {word: model.counts[word] ** 0.7 for word in words[:MAX_WORDS_PER_LANGUAGE]}
        total = sum(flattened.values())
        for word, weight in flattened.items():
            weights[word] += fraction * weight / total
    return Vocabulary(letters, dict(weights), profile.lookalikes)


def list_font_files(paths: Sequence[Path]) -> list[Path]:
    """Return the font files among `paths` and under those that are directories, sorted by name."""
    candidates = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path])]
    files = sorted(
        (file for file in candidates if file.suffix.lower() in FONT_SUFFIXES), key=lambda file: file.name
    )
    if not files:
        raise TiwiziError(f"no .ttf or .otf file in {', '.join(map(str, paths))}")
    return files
