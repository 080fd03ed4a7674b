"""Loads and validates `profile.yaml`, which describes a language's alphabet and normalization rules."""

import unicodedata
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import regex
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tiwizi.errors import TiwiziError, suggest_choice
from tiwizi.recipes import Recipe, read_yaml, validate_recipe
from tiwizi.spaces.labels import LABEL_NAMES

LANGUAGES_DIRECTORY = Path(__file__).parent / "languages"
PROFILE_FILENAME = "profile.yaml"
Repair = Literal[
    "line_ends", "half_spaces", "invisible", "presentation_forms", "ligatures", "nfc", "hyphens", "spaces"
]
DEFAULT_REPAIRS: list[Repair] = [name for name in get_args(Repair) if name != "half_spaces"]

CODE_PATTERN = r"^[a-z]{3}_[A-Z][a-z]{3}$"
URLS_AND_CODE_PATTERN = r"\b(?:https?://|www\.)[!-~]+|@[0-9A-Za-z.-]+|```(?:[^`]++|`(?!``))*+```"


def _validate_pattern(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"not a valid pattern: {error}") from None
    return pattern


def _parse_alphabet(letters: str | list[str]) -> str:
    """Return the distinct lowercase `letters`. Separators keep a combining mark from composing."""
    listed = " ".join(map(str, letters)) if isinstance(letters, list) else str(letters)
    composed = unicodedata.normalize("NFC", listed.lower())
    return "".join(dict.fromkeys(regex.sub(r"[\s,]", "", composed)))


Pattern = Annotated[str, AfterValidator(_validate_pattern)]
Alphabet = Annotated[str, BeforeValidator(_parse_alphabet)]
Letter = Annotated[str, AfterValidator(lambda letter: unicodedata.normalize("NFC", letter))]


class ProfileRule(Recipe):
    """A rule of `tiwizi.rules`, in the form that `profile.yaml` uses."""

    find: Pattern
    """The pattern to replace, for the `regex` package."""
    when: Pattern | None = None
    """A prefilter without look-around, which matches in every text that the rule would change."""
    unless: Pattern | None = None
    """A pattern for spans that this rule skips."""
    replace: str | None = None
    """The replacement template."""
    table: dict[str, str] | None = None
    """The replacement of each matched text."""
    form: Literal["NFC", "NFKC"] | None = None
    """The Unicode normal form to apply to the match."""

    @field_validator("when")
    @classmethod
    def _validate_prefilter(cls, pattern: str | None) -> str | None:
        if regex.search(r"(?<!\\)(?:\(\?<?[=!]|\\[1-9])", pattern or ""):
            raise ValueError("look-around and back-references belong in 'find'")
        return pattern

    @model_validator(mode="after")
    def _validate_action(self) -> Self:
        if [self.replace, self.table, self.form].count(None) != 2:
            raise ValueError("a rule needs exactly one of 'replace', 'table' and 'form'")
        for group in regex.findall(r"\\(?:g<)?([1-9]\d*)", self.replace or ""):
            if int(group) > regex.compile(self.find).groups:
                raise ValueError(f"'replace' uses group {group}, which 'find' lacks")
        return self


class Clitics(Recipe):
    """The clitics that attach with a hyphen `before` or `after` their host."""

    before: list[str] = []
    after: list[str] = []


class Relative(Recipe):
    """How the language identifier weighs a closely related language."""

    shared_fraction: float = Field(0, ge=0, lt=1)
    """The fraction of its words that is scored as the profile's language, to make up for a small sample."""
    log_prior: float = 0
    """Its natural log-prior. The profile's language has 1.5, and other candidates have 0."""


class Profile(Recipe):
    """The keys of a language's `profile.yaml`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # Chat spells letters with digits.

    directory: Path
    """The directory that contains the profile and the language's other data."""
    code: str = Field(pattern=CODE_PATTERN)
    """ISO 639-3 and script, such as `kab_Latn`."""
    name: str
    """The language's English name."""
    aliases: list[str] = []
    """Other names and codes of the language."""
    direction: Literal["ltr", "rtl"] = "ltr"
    """The text direction."""
    letters: Alphabet = Field(min_length=1)
    """The alphabet, in lower case."""
    special_letters: Alphabet = ""
    """The letters that common keyboards lack."""
    extra_keys: str = ""
    """More buttons for the chat page, beside `special_letters`."""
    lookalikes: dict[str, Letter] = {}
    """Characters typed for a letter, folded only in words that are otherwise in this alphabet."""
    repairs: list[Repair] = DEFAULT_REPAIRS
    """The common normalization steps that apply to this language."""
    protect: Pattern | None = URLS_AND_CODE_PATTERN
    """A pattern for spans, such as code, that no rule may touch."""
    rules: list[ProfileRule] = []
    """The language's own normalization rules."""
    clitics: Clitics = Clitics()
    """The clitics whose hyphens are repaired."""
    chat_spelling: dict[Letter, str] = {}
    """How each lower-case letter is typed in chat."""
    relatives: dict[str, Relative] = {}
    """Settings of the language identifier for closely related languages, by code."""
    example_prompts: list[str] = []
    """The prompts shown on the chat page."""
    labels: dict[str, str] = {}
    """The chat page's texts in this language, by their names in `spaces/labels.py`. The rest stay English."""

    @field_validator("labels")
    @classmethod
    def _validate_label_names(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in sorted(labels.keys() - LABEL_NAMES):
            raise ValueError(f"unknown label '{name}'; {suggest_choice(name, LABEL_NAMES)}")
        return labels

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if value is not None}

    @model_validator(mode="after")
    def _validate_lookalikes(self) -> Self:
        for lookalike in self.lookalikes:
            if len(lookalike) != 1:
                raise ValueError(f"lookalikes: '{lookalike}' is not one character, so it needs a rule")
            if self.lookalikes[lookalike] in self.lookalikes:
                raise ValueError(f"lookalikes: '{self.lookalikes[lookalike]}' is both a key and a value")
        if self.lookalikes:
            get_script_pattern(self.code)
        return self

    @property
    def tag(self) -> str:
        """The language's shortest code, for HTML's `lang` attribute."""
        return min([*self.aliases, self.code.partition("_")[0]], key=len)


def get_script_pattern(code: str) -> str:
    """Return a pattern for one character of the script of the language `code`."""
    script = code.partition("_")[2]
    try:
        return _validate_pattern(rf"\p{{Script_Extensions={script}}}")
    except ValueError:
        raise TiwiziError(f"'{script}' is not a Unicode script code, such as Latn, Arab or Tfng") from None


def load_profile(language: str | Path) -> Profile:
    """Load the profile of `language`: an alias (`kab`, `fa`), a full code, or a profile directory."""
    if Path(language, PROFILE_FILENAME).is_file():
        return _read_profile(Path(language).resolve())
    if Path(language).name == PROFILE_FILENAME:
        raise TiwiziError(f"{language} is a file: give its directory as the language")
    directories = _index_builtin_profiles()
    name = str(language).lower().replace("-", "_")
    if name not in directories:
        raise TiwiziError(
            f"'{language}' is not a built-in language or a directory with a {PROFILE_FILENAME}; "
            f"{suggest_choice(name, directories)}"
        )
    return _read_builtin_profile(directories[name])


def _read_profile(directory: Path) -> Profile:
    return validate_recipe(
        Profile,
        read_yaml(directory / PROFILE_FILENAME) | {"directory": directory},
        str(directory / PROFILE_FILENAME),
    )


_read_builtin_profile = cache(_read_profile)


@cache
def _index_builtin_profiles() -> dict[str, Path]:
    directories = {}
    for path in LANGUAGES_DIRECTORY.glob(f"*/{PROFILE_FILENAME}"):
        content = read_yaml(path)
        for name in (
            content["code"],
            content["code"].partition("_")[0],
            content["name"],
            *content.get("aliases", []),
        ):
            directories[name.lower()] = path.parent
    return directories
