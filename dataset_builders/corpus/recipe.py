"""The recipe of `build`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tiwizi.dataset_builders.sources import Source
from tiwizi.dataset_builders.sources.recipe import ExcludePatterns
from tiwizi.errors import suggest_choice
from tiwizi.recipes import Language, Location, Recipe, validate_recipe

BUILTIN_RECIPES = Path(__file__).parents[1] / "recipes"
FilterName = Literal[
    "too_short", "mostly_symbols", "other_alphabet", "markup", "garbled", "spaced_letters", "repetitive"
]


class Filters(Recipe):
    """Settings of the quality filters."""

    min_words: int = Field(1, ge=1)
    """Reject rows with fewer words."""
    without: list[FilterName] = []
    """Quality filters to disable."""


class Deduplication(Recipe):
    """Settings of near-duplicate removal."""

    engine: Literal["builtin", "text-dedup"] = "builtin"
    """Implementation that finds candidate pairs of near-duplicate documents."""
    threshold: float = Field(0.8, ge=0.5, le=1)
    """Jaccard similarity of word 5-grams at which a document is a near-duplicate."""


class Splits(Recipe):
    """Settings of split assignment."""

    validation: float = Field(0.02, ge=0, lt=0.5)
    """Fraction of each source for the validation split."""
    test: float = Field(0.02, ge=0, lt=0.5)
    """Fraction of each source for the test split."""
    redraw: bool = False
    """Reassign all splits, ignoring those of the previous version."""


class Slurm(Recipe):
    """Settings of the Slurm executor."""

    partition: str
    """Slurm partition for --executor slurm."""
    time: str = "01:00:00"
    """Time limit of each Slurm task."""
    qos: str = ""
    """Slurm quality of service."""
    memory_gb: int = Field(4, ge=1)
    """Memory of each Slurm task, in GB."""
    sbatch: dict[str, str | int] = {}
    """Additional sbatch options, such as account."""


class Execution(Recipe):
    """Settings of parallel preprocessing."""

    executor: Literal["none", "local", "slurm"] = "none"
    """Run preprocessing in this process, in local processes or on Slurm."""
    tasks: int = Field(8, ge=1)
    """Number of tasks that the executor divides the files into."""
    workers: int | None = Field(None, ge=1)
    """Maximum number of processes that decode PDFs, or of an executor's tasks; by default one per core."""
    slurm: Slurm | None = None
    """Settings of the Slurm executor."""

    @model_validator(mode="after")
    def _check_partition(self) -> Self:
        if self.executor == "slurm" and self.slurm is None:
            raise ValueError("the slurm executor needs 'slurm: {partition: NAME}'")
        return self


class CorpusRecipe(Recipe):
    """The settings of `build`: `lang`, `sources`, `title`, `description`, `known_limits`, `skip`, `exclude`,
    `evaluation_sets`, `identifier`, `filters`, `deduplication`, `splits`, `respell`, `previous`, `execution`.
    """

    lang: Language
    """Language code, or the directory of a profile."""
    sources: list[Source] = Field(min_length=1)
    """Files, directories, archives, URLs and Hub datasets to read."""
    title: str | None = None
    """Title of the dataset card."""
    description: str = ""
    """Description for the dataset card."""
    known_limits: list[str] = []
    """Known limitations to list in the dataset card."""
    skip: list[str] = []
    """Names of sources and evaluation sets to skip."""
    exclude: ExcludePatterns = Field([], exclude_if=lambda patterns: not patterns)
    """Files, directories or patterns to exclude from all sources; each must match."""
    evaluation_sets: list[Source] = []
    """Evaluation sets whose sentences are removed from the corpus."""
    identifier: Literal["builtin", "glotlid", "none"] = "builtin"
    """Language identifier that rejects rows in other languages."""
    filters: Filters = Filters()
    """Settings of the quality filters."""
    deduplication: Deduplication = Deduplication()
    """Settings of near-duplicate removal."""
    splits: Splits = Splits()
    """Settings of split assignment."""
    respell: bool = True
    """Add the config respelt, if the language has a chat spelling."""
    previous: Location | None = None
    """Directory or Hub id of the version whose splits are kept; by default, the one in --out."""
    execution: Execution = Field(Execution(), exclude=True)
    """Settings of parallel preprocessing, which do not affect the rows."""

    @model_validator(mode="after")
    def _check_source_names(self) -> Self:
        names = [source.label for source in self.sources]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two sources are named '{name}': set a distinct 'name' on one of them")
        names += [source.label for source in self.evaluation_sets]
        for name in self.skip:
            if name not in names:
                raise ValueError(f"no source is called '{name}'; {suggest_choice(name, names)}")
        return self


def make_sources(locations: Sequence[str], options: Mapping[str, Any]) -> list[Source]:
    """Return a source with the keys `options` for each of `locations`. Duplicate names get a number."""
    sources, seen = [], Counter[str]()
    for location in dict.fromkeys(locations):
        source = validate_recipe(Source, {"location": location, **options}, "options")
        seen[source.label] += 1
        name = f"{source.label}-{seen[source.label]}" if seen[source.label] > 1 else None
        sources.append(source.model_copy(update={"name": name}))
    return sources
