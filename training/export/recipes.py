"""The recipes of `tiwizi gguf` and `tiwizi space`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from tiwizi.hub.access import parse_hub_id
from tiwizi.recipes import Language, Location, Recipe

Quant = Annotated[
    Literal["F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS"],
    BeforeValidator(lambda name: str(name).strip().upper()),
]


class GgufRecipe(Recipe):
    """Export `model` once for each of `quants`, verified on `text` in `lang`, under the name `title`."""

    model: Location
    """Directory or Hub id of the model or LoRA adapter to export."""
    quants: list[Quant] = Field(["Q4_K_M"], min_length=1)
    """Quantization types; the Modelfile, the chat page and the Space use the first."""
    lang: Language | None = None
    """Language code or profile directory; by default the language in the model's manifest."""
    text: Location | None = None
    """Text file or corpus to verify and calibrate on; by default, built-in sentences verify the files."""
    imatrix: bool = True
    """Quantize with an importance matrix computed from `text`, if that is given."""
    system_prompt: str | None = None
    """System prompt for conversations that have none; by default the chat template's own."""
    title: str | None = None
    """Name on the card, the chat page and the files; by default the model's."""

    @field_validator("quants", mode="before")
    @classmethod
    def _split_quants(cls, quants: object) -> object:
        return quants.split(",") if isinstance(quants, str) else quants


class SpaceRecipe(Recipe):
    """Serve the `quant` file of the GGUF release `model`, or of its copy at `model_repo`, on `hardware`."""

    model: Location
    """GGUF release: a Hub id is pinned to its commit, and a directory's file is copied into the Space."""
    model_repo: str | None = None
    """Where the GGUF directory is or will be pushed (owner/name@v1.0.0), for the Space to download it."""
    quant: Quant | None = None
    """Quantization type of the file to serve; by default the release's first."""
    hardware: Literal["zero", "cpu"] = "zero"
    """Space hardware; cpu needs a paid plan, and a free account can host two zero (ZeroGPU) Spaces."""
    system_prompt: str | None = None
    """Default system prompt of the chat page; by default the GGUF file's."""

    @field_validator("model_repo")
    @classmethod
    def _validate_model_repo(cls, location: str | None) -> str | None:
        if location is not None and not ((target := parse_hub_id(location)) and target.revision):
            raise ValueError(f"'{location}' is not of the form owner/name@v1.0.0")
        return location
