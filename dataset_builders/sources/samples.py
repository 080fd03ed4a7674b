"""Reading the text sample from which a profile and its statistics are estimated."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from tiwizi.charmodel.statistics import validate_language_code
from tiwizi.dataset_builders.sources.fetching import fetch_source
from tiwizi.dataset_builders.sources.recipe import Source
from tiwizi.errors import TiwiziError
from tiwizi.hub.access import parse_hub_id
from tiwizi.inputs import open_dataset
from tiwizi.profiles import LANGUAGES_DIRECTORY, Profile
from tiwizi.release import is_release


def read_sample(locations: Sequence[str], language: Profile | str) -> list[str]:
    """Return the lines of text in `locations`.

    Args:
        locations: sources that `build` reads. Of a release or a Hub dataset, only the train split is read.
        language: a profile, or the code of a language that has none yet.
    """
    if isinstance(language, str):
        code = validate_language_code(language)
        language = Profile(directory=LANGUAGES_DIRECTORY / code, code=code, name=code, letters="a")
    texts = (text for location in locations for text in _read_texts(location, language))
    return [line for text in texts for line in text.split("\n")]


def _read_texts(location: str, profile: Profile) -> Iterator[str]:
    if is_release(Path(location)) or (not Path(location).exists() and parse_hub_id(location)):
        train = open_dataset(location).splits.get("train")
        if train is None or "text" not in train.collect_schema():
            raise TiwiziError(f"{location} has no train split with a column 'text'")
        yield from train.select(pl.col("text").cast(pl.String)).collect().to_series().drop_nulls()
        return
    for rows in fetch_source(Source(location=location), profile).batches():
        yield from rows.filter(pl.col("problem").is_null())["text"]
