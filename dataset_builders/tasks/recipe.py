"""The recipe of `instruct`, with a class for each kind of task."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tiwizi.dataset_builders.readers.parts import Column
from tiwizi.dataset_builders.sources import Source
from tiwizi.errors import suggest_choice
from tiwizi.llm import Model
from tiwizi.recipes import Language, Location, Recipe

BUILTIN_RECIPES = Path(__file__).parent / "recipes"


class _Task(Recipe):
    kind: str
    """The type of task."""
    name: str | None = None
    """The task's name in rows and in `skip`; by default, derived from `kind`."""
    rows: int = Field(2000, ge=1)
    """The maximum number of training rows. Held-out rows are additional."""
    max_characters: int = Field(2000, ge=20)
    """The maximum length of the source text in a row."""

    @property
    def label(self) -> str:
        return self.name or self.kind


class PromptedTask(_Task):
    prompts: list[str] = []
    """Templates that replace the language's own."""


class CorpusTask(PromptedTask):
    sources: list[str] = []
    """Use only the rows of these sources of the corpus."""
    config: str | None = None
    """The corpus's config to read."""


class Translation(CorpusTask):
    kind: Literal["translation"]
    language: str
    """The other language, as the corpus's config `parallel_<language>` names it."""

    @property
    def label(self) -> str:
        return self.name or f"translation-{self.language}"


class Spelling(CorpusTask):
    kind: Literal["spelling"]


class Continuation(CorpusTask):
    kind: Literal["continuation"]


class WhatIs(CorpusTask):
    kind: Literal["what-is"]


class TableTask(_Task):
    source: Source
    """The table to read, as a source of `build`."""
    where: dict[Column, str] = {}
    """Use only the records that have these values."""
    roles: ClassVar[tuple[str, ...]] = ()
    """The keys that name a column."""

    @property
    def columns_by_role(self) -> dict[str, str]:
        return {role: column for role in self.roles if (column := getattr(self, role))}


class Conjugation(PromptedTask, TableTask):
    roles = ("verb", "tense", "person", "form")
    kind: Literal["conjugation"]
    verb: Column = "verb"
    """The column of the verb's citation form."""
    tense: Column = "tense"
    """The column of the tense."""
    person: Column = "person"
    """The column of the grammatical person."""
    form: Column = "form"
    """The column of the conjugated form."""


class Definitions(PromptedTask, TableTask):
    roles = ("word", "definition")
    kind: Literal["definitions"]
    word: Column = "word"
    """The column of the headword."""
    definition: Column = "definition"
    """The column of the definition."""
    language: str | None = None
    """The language of the definitions, if it is not the recipe's."""


class InstructionTask(TableTask):
    roles = ("instruction", "output")
    language: str = "eng"
    """The language of the source."""
    instruction: Column | None = None
    """The column of the instruction, for records that are not in Alpaca, ShareGPT or `messages` format."""
    output: Column | None = None
    """The column of the answer, for records that are not in Alpaca, ShareGPT or `messages` format."""

    @property
    def label(self) -> str:
        return self.name or f"{self.kind}-{self.language}"


class Replay(InstructionTask):
    kind: Literal["replay"]


class Translated(InstructionTask):
    kind: Literal["translated"]
    model: Model
    """The translation model, as NAME or NAME@URL."""
    back_model: Model | None = None
    """The back-translation model. A different one does not repeat the errors of `model`."""
    min_agreement: float = Field(55, ge=0, le=100)
    """The minimum chrF between each turn and its back-translation."""
    concurrency: int = Field(8, ge=1)
    """The maximum number of calls in flight per endpoint."""
    budget: float | None = Field(None, gt=0)
    """The maximum cost in US dollars; needs the models' prices."""


Task = Translation | Spelling | Continuation | WhatIs | Conjugation | Definitions | Replay | Translated


class TasksRecipe(Recipe):
    """The corpus and the tasks of `instruct`."""

    lang: Language
    """A language code or a profile directory."""
    tasks: list[Annotated[Task, Field(discriminator="kind")]] = Field(min_length=1)
    """The tasks to build, each a mapping with a `kind`."""
    corpus: Location | None = None
    """A release of `build`, as a directory or a Hub id."""
    title: str | None = None
    """The title of the dataset card."""
    description: str = ""
    """The first paragraph of the dataset card."""
    skip: list[str] = []
    """The names of tasks to omit."""
    held_out: float = Field(0.05, ge=0, le=0.25)
    """The maximum size of the validation and test splits, as a fraction of a task's `rows`."""
    publishable_only: bool = False
    """Omit the corpus's rows that may not be published."""

    @property
    def selected_tasks(self) -> list[Task]:
        return [task for task in self.tasks if task.label not in self.skip]

    @model_validator(mode="after")
    def _validate_tasks(self) -> Self:
        names = [task.label for task in self.tasks]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two tasks are called '{name}': give one of them another 'name'")
        for name in self.skip:
            if name not in names:
                raise ValueError(f"no task is called '{name}'; {suggest_choice(name, names)}")
        if not self.selected_tasks:
            raise ValueError("every task is skipped")
        if self.corpus is None and any(isinstance(task, CorpusTask) for task in self.selected_tasks):
            raise ValueError("name the output of 'tiwizi build' with --corpus DIR, or with 'corpus:'")
        return self
