"""The recipe of `tiwizi eval`."""

import re
from typing import Any, Literal, get_args

from pydantic import Field, model_validator

from tiwizi.llm import Model
from tiwizi.recipes import Language, Location, Recipe, validate_recipe

Task = Literal["bits", "translation", "choices", "answers"]


class DataSource(Recipe):
    """A file, or a dataset with its config and split."""

    location: Location
    """A file, a release directory or a Hub id."""
    config: str | None = None
    """The dataset's config."""
    split: str | None = None
    """The dataset's split; by default, test or else validation."""

    @model_validator(mode="before")
    @classmethod
    def _parse_location(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"location": value}


class ParallelFiles(Recipe):
    """Two line-aligned files that are translations of each other."""

    own: Location
    """The file in the evaluated language."""
    other: Location
    """The file in the other language."""
    other_language: str | None = None
    """The other language's English name; by default, inferred from a code such as `eng` in the file name."""


class EvalRecipe(Recipe):
    """The models, test sets and generation settings of `evaluate_models` and `write_evaluation`."""

    models: list[Location] = Field(min_length=1)
    """Directories or Hub ids of models and adapters, GGUF files or releases, or endpoints as NAME@URL."""
    lang: Language | None = None
    """The language; by default, the one in the models' manifests."""
    tasks: list[Task] = Field(default=list(get_args(Task)), min_length=1)
    """The tasks to run; one with no data is skipped."""
    texts: list[DataSource] = []
    """Held-out text or conversations: files, release directories or Hub ids."""
    parallel: list[ParallelFiles] = []
    """Pairs of line-aligned files to translate in both directions."""
    choices: list[DataSource] = []
    """Multiple-choice sets: files, release directories or Hub ids."""
    prompts: Location | None = None
    """A file of prompts to answer; by default, the held-out conversations' or the built-in ones."""
    normalize: bool = True
    """Normalize multiple-choice and parallel text; false scores it as published, as other tools do."""
    limit: int = Field(default=2000, ge=1)
    """The maximum number of rows sampled from each source or test set."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """The maximum length of an answer; by default, derived from each set's references."""
    temperature: float = Field(default=0.0, ge=0)
    """The sampling temperature; 0 decodes greedily."""
    context: int = Field(default=2048, ge=16)
    """The maximum context length, in tokens."""
    batch_size: int = Field(default=32, ge=1)
    """The maximum number of answers generated at once."""
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    """The weights' dtype; auto is fp32 up to 2 billion parameters, and 16 bits above."""
    seed: int = Field(default=0, ge=0)
    """The seed for sampling rows, generating and bootstrapping."""
    judge: Model | None = None
    """A model, as NAME or NAME@URL, that compares each model's answers with the first model's."""
    endpoint_key_env: str | None = Field(default=None, pattern="^[A-Z_][A-Z0-9_]*$", exclude=True)
    """The environment variable that contains the API key of the endpoints among the models."""
    update_cards: bool = True
    """Add the scores to the cards of local releases."""

    def dump_portable(self) -> dict[str, Any]:
        """An endpoint is recorded by the name of its model, because its URL may be private."""
        settings = super().dump_portable()
        settings["models"] = [
            endpoint.label if (endpoint := parse_endpoint(location)) else portable_location
            for location, portable_location in zip(self.models, settings["models"], strict=True)
        ]
        return settings


def parse_endpoint(location: str) -> Model | None:
    """Return the model at an OpenAI-compatible endpoint, if `location` has the form `NAME@URL`."""
    if not re.search("@https?://", location):
        return None
    name, url = re.split("@(?=https?://)", location, maxsplit=1)
    return validate_recipe(Model, {"name": name, "base_url": url}, "models")
