"""The metadata of a release directory, as stored in `manifest.json`."""

import json
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tiwizi import __version__
from tiwizi.details import DETAILS_TYPES, Details
from tiwizi.errors import TiwiziError, check_format_version
from tiwizi.licenses import UNKNOWN_LICENSE, combine_licenses, may_publish
from tiwizi.recipes import describe_validation_error
from tiwizi.utils.files import hash_text

FORMAT_VERSION = 1
MANIFEST_FILENAME = "manifest.json"
CARD_FILENAME = "README.md"
LOCAL_PREFIX = "local/"
"""Nothing under this directory of a release is ever pushed."""
PRIVATE_PLACEHOLDER = "(private)"
DERIVED_CONFIGS = ("respelt", "sentences")
"""The configs of a corpus that repeat the text of `default`."""

Kind = Literal[
    "corpus", "instructions", "tasks", "tokenizer", "model", "adapter", "gguf", "space", "evaluation"
]
RepoType = Literal["dataset", "model", "space"]
Visibility = Literal["public", "gated", "private", "unknown"]


def _validate_file_name(name: str) -> str:
    # Windows reads both slashes as separators.
    if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
        raise ValueError(f"{name} is outside the release")
    return name


FileName = Annotated[str, AfterValidator(_validate_file_name)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


def _optional_field() -> Any:
    """Return a field that is omitted when None, so that older records serialize and hash unchanged."""
    return Field(None, exclude_if=lambda value: value is None)


class Repository(_Record):
    """A Hub repository at one commit."""

    id: str
    type: RepoType
    commit: str
    visibility: Visibility
    """As of the last query; `unknown` if the Hub was unreachable."""

    @property
    def is_hidden(self) -> bool:
        return self.visibility in ("private", "unknown")


class Input(_Record):
    """A source, a dataset or a base model that went into a release."""

    name: str
    location: str = ""
    revision: str = ""
    """A Hub commit, or the SHA-256 of the files."""
    licence: str = UNKNOWN_LICENSE
    credit: str = ""
    private: bool = False
    """Its text is never published, and nothing made from it may be public."""
    publish: bool = True
    """False where terms beyond the license forbid re-hosting the text, though not training on it."""
    rows: int | None = None
    kind: Kind | None = _optional_field()
    """Set if the input is itself a release."""
    repository: Repository | None = _optional_field()
    """The Hub repository that it was read from."""
    published_as: Repository | None = _optional_field()
    """Where a local release was pushed. Only `push` sets it."""

    @property
    def hub_repository(self) -> Repository | None:
        """The repository that is this input, as opposed to one that only contains it."""
        is_own = self.repository is not None and self.repository.commit == self.revision
        return self.published_as or (self.repository if is_own else None)

    @property
    def has_hidden_repository(self) -> bool:
        """Whether `private` is due to the repository alone, and so ends when that becomes public."""
        return self.private and self.repository is not None and self.repository.is_hidden

    @property
    def publishable(self) -> bool:
        return self.publish and not self.private and may_publish(self.licence)

    def with_repository(self, repository: Repository) -> "Input":
        """Return a copy that is private if `repository` is, and not publishable if it is gated."""
        if self.private:
            return self
        publish = self.publish and repository.visibility != "gated"
        return self.model_copy(
            update={"repository": repository, "private": repository.is_hidden, "publish": publish}
        )


class Shard(_Record):
    """One Parquet file of a dataset."""

    path: FileName
    config: str
    split: str
    rows: int


class Result(_Record):
    """A score as the card's `model-index` lists it."""

    task: str = "text-generation"
    dataset: str
    metric: str
    value: float
    low: float | None = None
    high: float | None = None
    revision: str | None = _optional_field()
    """The `Input.revision` of `dataset` when it was scored, which may differ from the one trained on."""


class Manifest(_Record):
    """The kind, recipe, inputs, results and file hashes of a release."""

    format: int = FORMAT_VERSION
    tiwizi: str = __version__
    kind: Kind
    card: str | None = None
    """The name of the card's template, if it differs from `kind`."""
    title: str
    description: str = ""
    language: str | None = None
    """A profile's code, such as `kab_Latn`."""
    recipe: dict[str, Any] = {}
    inputs: list[Input] = []
    counts: dict[str, int] = {}
    scores: dict[str, float] = {}
    results: list[Result] = []
    source_results: list[Result] = Field([], exclude_if=lambda results: not results)
    """The `results` of the model that a GGUF release was converted from."""
    details: SerializeAsAny[Details] = Field(default_factory=Details, validate_default=True)
    """An instance of the card's type in `DETAILS_TYPES`; a dict is validated as one."""
    metadata: dict[str, Any] = {}
    """More keys for the card's front matter, such as `base_model` or `sdk`."""
    shards: list[Shard] = []
    files: dict[FileName, str] = {}
    """The SHA-256 of every other file of the release."""
    complete: bool = True
    """False when a time limit or a budget stopped the work early: `tiwizi run` then stops."""
    fingerprint: str = ""
    """The hash of the stage's recipe and inputs, by which `tiwizi run` skips an unchanged stage."""

    @field_validator("details", mode="before")
    @classmethod
    def _validate_details(cls, details: object, info: ValidationInfo) -> Details:
        details_type = DETAILS_TYPES.get(info.data.get("card") or info.data.get("kind", ""), Details)
        if isinstance(details, Details) and not isinstance(details, details_type):
            details = details.model_dump()
        # The files of a release without details can still be read; `get_details` reports their absence.
        if details == {} and any(field.is_required() for field in details_type.model_fields.values()):
            return Details()
        return details_type.model_validate(details)

    def get_details[T: Details](self, details_type: type[T]) -> T:
        """Return `details`, which must be an instance of `details_type`."""
        if not isinstance(self.details, details_type):
            raise TiwiziError(
                f"the {MANIFEST_FILENAME} of '{self.title}' has no {details_type.__name__}; was it edited?"
            )
        return self.details

    @property
    def repo_type(self) -> RepoType:
        if self.kind in ("corpus", "instructions", "tasks"):
            return "dataset"
        return "space" if self.kind == "space" else "model"

    @property
    def licences(self) -> list[str]:
        return sorted({source.licence for source in self.inputs}) or [UNKNOWN_LICENSE]

    @property
    def licence(self) -> str:
        return combine_licenses(self.licences)

    @property
    def private(self) -> bool:
        return any(source.private for source in self.inputs)

    @property
    def content_hash(self) -> str:
        """The hash of all files but the card, so that adding scores does not change it."""
        listing = sorted((path, file_hash) for path, file_hash in self.files.items() if path != CARD_FILENAME)
        return hash_text(json.dumps(listing))

    @property
    def withheld_rows(self) -> int:
        """The rows under `local/`. Those of `DERIVED_CONFIGS` are not counted."""
        return sum(
            shard.rows
            for shard in self.shards
            if shard.path.startswith(LOCAL_PREFIX) and shard.config not in DERIVED_CONFIGS
        )

    def to_published(self) -> "Manifest":
        """Return the manifest that `push` sends: without local files or the name of a private source."""
        details = self.details.model_dump(exclude={"local"})
        published = self.model_copy(
            update={
                "shards": [shard for shard in self.shards if not shard.path.startswith(LOCAL_PREFIX)],
                "files": {
                    path: file_hash
                    for path, file_hash in self.files.items()
                    if not path.startswith(LOCAL_PREFIX)
                },
                "details": self.details.model_validate(details),
                "fingerprint": "",
            }
        )
        if self.repo_type != "dataset":
            # A model cannot omit a source. If one is private, so is the model.
            anonymous_fields = {
                "name": PRIVATE_PLACEHOLDER,
                "location": "",
                "credit": "",
                "repository": None,
                "published_as": None,
            }
            inputs = [
                source.model_copy(update=anonymous_fields)
                if source.private and not source.has_hidden_repository
                else source
                for source in self.inputs
            ]
            return published.model_copy(update={"inputs": inputs})
        secrets = {
            text for source in self.inputs if source.private for text in _list_identifying_strings(source)
        }
        return published.model_copy(
            update={
                "inputs": [source for source in self.inputs if source.publishable],
                "recipe": _redact_strings(self.recipe, secrets),
                "details": self.details.model_validate(_redact_strings(details, secrets)),
            }
        )

    def to_json(self) -> str:
        # The derived fields are written for readers that do not have Tiwizi.
        content = self.model_dump(mode="json") | {"licences": self.licences, "private": self.private}
        return json.dumps(content, ensure_ascii=False, indent=1) + "\n"


def _list_identifying_strings(source: Input) -> list[str]:
    return [text for text in (source.name, source.location, source.credit) if text]


def _redact_strings(value: Any, secrets: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redact_strings(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_strings(item, secrets) for item in value]
    return PRIVATE_PLACEHOLDER if isinstance(value, str) and value in secrets else value


class NotAReleaseError(TiwiziError):
    """The directory or repository has no Tiwizi manifest. A corrupt manifest is a plain `TiwiziError`."""


def parse_manifest(content: bytes, location: str) -> Manifest:
    """Parse the `content` of a `manifest.json`. Errors name `location`."""
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise TiwiziError(f"{location}: its {MANIFEST_FILENAME} is not valid JSON ({error})") from None
    if not isinstance(fields, dict) or "tiwizi" not in fields:
        raise NotAReleaseError(
            f"{location} is not a Tiwizi release: its {MANIFEST_FILENAME} has no 'tiwizi' key"
        )
    if isinstance(fields.get("format"), int):
        check_format_version(fields["format"], FORMAT_VERSION, location)
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise TiwiziError(
            f"{location}: its {MANIFEST_FILENAME} is damaged ({describe_validation_error(error)})"
        ) from None


def merge_provenance(*groups: Iterable[Input]) -> list[Input]:
    """Return the inputs in `groups` without duplicates. Licenses and privacy propagate through them."""
    unique: dict[Input, Input] = {}
    for source in (source for group in groups for source in group):
        # Earlier releases lack these fields. A duplicate would change the name of a checkpoint directory.
        ignored = {"kind": None, "published_as": None}
        if source.repository and source.repository.visibility == "public":
            ignored["repository"] = None
        unique.setdefault(source.model_copy(update=ignored), source)
    return list(unique.values())
