"""The recipe keys of one source."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    SerializationInfo,
    field_validator,
    model_validator,
)

from tiwizi.dataset_builders.readers.parts import Column, ReadOptions, ensure_list
from tiwizi.errors import TiwiziError
from tiwizi.licenses import parse_license
from tiwizi.manifest import PRIVATE_PLACEHOLDER
from tiwizi.recipes import Location, is_public_dump, make_location_portable


def _dump_patterns(patterns: list[str], info: SerializationInfo) -> list[str]:
    # A pattern may be a local path, or name a private file or the author who asked for its removal.
    return [PRIVATE_PLACEHOLDER] * len(patterns) if is_public_dump(info) else patterns


ExcludePatterns = Annotated[list[str], BeforeValidator(ensure_list), PlainSerializer(_dump_patterns)]


class Source(ReadOptions):
    """A file, directory, archive, URL or Hub dataset at `location`, with its terms and reading options.

    `licence`, `credit`, `private` and `publish` are its terms; `files`, `exclude` and `config` select files.
    """

    location: Location
    """File, directory, archive, URL or Hub id (owner/name or owner/name@revision)."""
    name: str | None = None
    """Name in rows, cards and messages; by default, that of the location."""
    licence: str | None = None
    """License id; by default, that of the Hub card or the format. Rows without one are never published."""
    credit: str = ""
    """Attribution for the dataset card."""
    trust: int = Field(50, ge=0, le=100)
    """Priority among equally licensed duplicates; the highest is retained."""
    private: bool | None = None
    """Never publish the rows, or anything derived from them."""
    publish: bool | None = None
    """Set to false for text that may be trained on but not redistributed."""
    optional: bool = False
    """Skip the source if its path does not exist."""
    files: Annotated[list[str], BeforeValidator(ensure_list)] = []
    """Patterns of the files to read; under a URL, the names to download."""
    exclude: ExcludePatterns = []
    """Files, directories or patterns to exclude; each must match."""
    order_column: Column | None = Field(None, exclude_if=lambda name: name is None)
    """Numeric column that orders the rows of each document, across all files."""
    single_words: bool = False
    """Treat the rows as single words, and write them to the config words."""
    config: str | None = None
    """Config of a Hub dataset or a Tiwizi release."""
    sha256: str | None = None
    """Expected hash of the files, as a manifest records it."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_location(cls, data: Any) -> Any:
        return {"location": data} if isinstance(data, str | os.PathLike) else data

    @field_validator("licence")
    @classmethod
    def _parse_license(cls, value: str | None) -> str | None:
        try:
            return None if value is None else parse_license(value)
        except TiwiziError as error:
            raise ValueError(str(error)) from None

    @property
    def is_url(self) -> bool:
        return "://" in self.location

    @property
    def label(self) -> str:
        """The name of the source in rows, cards and messages."""
        location = make_location_portable(self.location)
        if self.is_url:
            return self.name or location.rstrip("/").rpartition("/")[2]
        # Only a Hub id still has a slash, and its revision is no part of its name.
        return self.name or (location.partition("@")[0] if "/" in location else location)

    @property
    def is_absent(self) -> bool:
        return self.optional and not self.is_url and not Path(self.location).exists()
