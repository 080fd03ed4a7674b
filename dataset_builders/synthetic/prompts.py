"""The prompt templates of the generators and the judge, and the patterns of the heuristic filters."""

from pathlib import Path
from string import Template
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tiwizi.dataset_builders.synthetic.recipes import GeneratorCheck
from tiwizi.profiles import Pattern, Profile
from tiwizi.recipes import Recipe, read_yaml, validate_recipe

PROMPTS_FILENAME = "prompts.yaml"
BUILTIN_PROMPTS_PATH = Path(__file__).with_name(PROMPTS_FILENAME)
PATTERN_KEYS = ("negation", "refusal", "asks_translation", "asks_verbatim", "addresses_judge")


class Option(Recipe):
    """One value of an axis of the sampling plan."""

    brief: str
    weight: NonNegativeFloat = Field(default=1, allow_inf_nan=False)


class Style(Option):
    excludes: list[str] = []
    """The tasks, registers and difficulties that contradict it."""


class Task(Option):
    input: bool = False
    """Whether the task operates on a text that the user supplies."""
    turns: bool = False
    """Whether the task is a multi-turn conversation."""
    system: bool = False
    """Whether the conversation has a system prompt."""
    structured: bool = False
    """Whether the answer must be valid JSON."""
    specialized: bool = False
    """Whether the task is planned only in the domains that list it."""
    evolve: bool = True
    """Whether the request may be rewritten to be harder."""
    passage: Literal["hidden", "supplied", "answer"] | None = None
    """The role of the passage, in a task for a corpus."""
    answer: str = ""
    """An instruction for a separate answer model."""
    answer_language: str | None = None
    """The code of the answer's language, if it is not the dataset's."""
    skip_checks: list[GeneratorCheck] = []


class Prompts(Recipe):
    """The keys of `prompts.yaml`."""

    language: str
    writer: str
    brief: str
    passage_brief: str
    length: str
    no_answer: str
    examples: str
    keys: str
    with_system: str
    instruction: str
    with_input: str
    without_input: str
    output: str
    follow_ups: str
    guidance: str
    openings: str
    evolve: str
    evolutions: list[str] = Field(min_length=1)
    answerer: str
    answer_passage: str
    next_turn: str
    tasks: dict[str, Task] = Field(min_length=1)
    passage_tasks: dict[str, Task] = Field(min_length=1)
    registers: dict[str, str] = Field(min_length=1)
    lengths: dict[str, PositiveInt] = Field(min_length=1)
    """The target length of an answer, in words."""
    difficulties: dict[str, Option] = Field(min_length=1)
    styles: dict[str, Style] = Field(min_length=1)
    askers: list[str] = Field(min_length=1)
    preference_judge: str
    judge: str
    judge_passage: str
    previous_judge: str
    pair_judge: str
    domains: str
    subtopics: str
    audience: str
    negation: Pattern
    refusal: Pattern
    asks_translation: Pattern
    asks_verbatim: Pattern
    addresses_judge: Pattern
    contrasts: list[list[Pattern]] = []
    """Sets of mutually exclusive terms. Prompts with different members of a set are not duplicates."""
    # Excluded from dumps, which identify a finished run: it changes no request.
    tokens_per_word: PositiveFloat | None = Field(default=None, exclude=True)
    """For cost estimates."""

    def render(self, template: str, **values: object) -> str:
        """Substitute `values`, `$language`, `$guidance` and `$openings` in `template`."""
        return Template(template).safe_substitute(
            values, language=self.language, guidance=self.guidance, openings=self.openings
        )


def load_prompts(profile: Profile, override_path: str | None = None) -> Prompts:
    """Merge the built-in prompts, those of `profile` and `override_path`. Patterns accumulate."""
    paths = [BUILTIN_PROMPTS_PATH, *profile.directory.glob(PROMPTS_FILENAME)]
    paths += [Path(override_path)] if override_path else []
    merged = {"language": profile.name}
    for path in paths:
        for key, value in read_yaml(path).items():
            merged[key] = f"{merged[key]}|{value}" if key in PATTERN_KEYS and key in merged else value
    return validate_recipe(Prompts, merged, str(paths[-1]))
