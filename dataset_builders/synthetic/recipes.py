"""The recipes of `synth`, `curate` and `grow_topics`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, model_validator

from tiwizi.errors import suggest_choice
from tiwizi.licenses import parse_license
from tiwizi.llm.model import BaseUrl, KeyVariable, Model, ModelName
from tiwizi.recipes import Language, Location, Recipe

BUILTIN_RECIPE_DIRECTORIES = [Path(__file__).parent / "recipes"]
ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
Licence = Annotated[str, AfterValidator(parse_license)]
CommonCheck = Literal["empty", "too_long", "garbled", "wrong_language", "addresses_the_judge", "duplicate"]
GeneratorCheck = Literal["refusal", "echo", "repetition", "truncated", "template_token", "strict_language"]
"""These detect a generator's failures. In a user's rows, the same text may be intended."""


class EndpointRecipe(Recipe):
    """The settings that all the models of a run share. A model's own setting takes precedence."""

    lang: Language
    """A language code or a profile directory."""
    base_url: BaseUrl | None = Field(default=None, exclude=True)
    """The OpenAI-compatible endpoint; by default, OPENAI_BASE_URL or OpenAI's."""
    api_key_env: KeyVariable | None = Field(default=None, exclude=True)
    """The name of the environment variable that contains the API key."""
    prices: dict[ModelName, tuple[NonNegativeFloat, NonNegativeFloat]] = {}
    """By model name: US dollars per million input tokens, and per million output tokens."""
    max_tokens: int | None = Field(default=None, ge=16)
    """The maximum number of output tokens per call; by default, 4096."""
    batch: bool = False
    """Use the Batch API, which costs half and takes up to a day."""
    concurrency: int = Field(default=8, ge=1, le=1000)
    """The maximum number of calls in flight per endpoint."""
    timeout: float = Field(default=300, gt=0)
    """The timeout of a call, in seconds."""
    budget: float | None = Field(default=None, ge=0)
    """The maximum cost in US dollars, over all runs into the same output directory; needs prices."""

    def apply_defaults(self, model: Model) -> Model:
        """Return `model` with this recipe's value for each setting that it leaves unset."""
        common = {"price": self.prices.get(model.name), "max_tokens": self.max_tokens, "batch": self.batch}
        unset = {key: value for key, value in common.items() if value and key not in model.model_fields_set}
        return model.with_endpoint(self.base_url, self.api_key_env).model_copy(update=unset)


class FilterRecipe(EndpointRecipe):
    """The settings that `synth` and `curate` share."""

    title: str | None = None
    """The title of the dataset card."""
    prompts: Location | None = None
    """A YAML file whose keys replace those of the built-in prompts."""
    judge: Model | None = None
    """The model that scores rows, as NAME or NAME@URL."""
    min_score: float = Field(default=3.5, ge=1, le=5)
    """The minimum mean score from the judge, from 1 to 5."""
    min_each_score: int = Field(default=3, ge=1, le=5)
    """The minimum of each of the judge's scores, from 1 to 5."""
    skip_checks: list[CommonCheck | GeneratorCheck] = []
    """The checks to turn off."""
    other_languages: list[str] = []
    """The codes of other languages that rows may be in, as for replay."""
    normalize: bool = True
    """Normalize the text, except quotations, supplied text and rows about spelling."""
    encoder: Location = ENCODER
    """The sentence-transformers model for semantic deduplication, as a directory or a Hub id."""
    duplicate_score: float | None = Field(default=None, gt=0.2, le=1)
    """The threshold of the duplicate score, which combines prompt cosine similarity and answer overlap."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """Replaces the duplicate score: prompts with at least this cosine similarity are duplicates."""
    against: list[Location] = []
    """Earlier releases and evaluation sets, whose prompts must not recur."""
    validation_share: float = Field(default=0.05, ge=0, lt=0.5)
    """The fraction of rows in the validation split."""
    test_share: float = Field(default=0.05, ge=0, lt=0.5)
    """The fraction of rows in the test split."""
    export: bool = Field(default=False, exclude=True)
    """Send no request, and release the cached rows."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        thresholds = [self.threshold, self.duplicate_score]
        if None not in thresholds:
            raise ValueError("give 'threshold' or 'duplicate_score', not both")
        if self.encoder != ENCODER and not any(thresholds):
            raise ValueError("a custom 'encoder' needs its own 'threshold' or 'duplicate_score'")
        names = [model.name for model in self.called_models]
        for name in self.prices.keys() - names:
            hint = f"; {suggest_choice(name, names)}" if names else ""
            raise ValueError(f"a price is given for '{name}', which is not a model of this run{hint}")
        return self

    @property
    def checks(self) -> set[str]:
        """The names of the checks that are on."""
        return {*get_args(CommonCheck), *get_args(GeneratorCheck)}.difference(self.skip_checks)

    @property
    def served_judge(self) -> Model | None:
        return self.apply_defaults(self.judge) if self.judge else None

    @property
    def called_models(self) -> list[Model]:
        return [self.apply_defaults(self.judge)] if self.judge else []


class InstructionSource(Recipe):
    """A source of instructions, with the license and attribution of its rows."""

    location: Location
    """A file, a release directory or a Hub id."""
    licence: Licence | None = None
    """The license of the source's rows."""
    credit: str = ""
    """The attribution of the source."""
    # Omitted from dumps when unset, so that the fingerprints of existing pipeline stages stay valid.
    private: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    """Overrides the detected privacy. Private rows are never pushed."""
    columns: dict[str, str] = {}
    """The source's column for each role, such as `instruction` or `output`, if it has another name."""

    @model_validator(mode="before")
    @classmethod
    def _parse_location(cls, value: Any) -> Any:
        return {"location": value} if isinstance(value, str | Path) else value


class SynthRecipe(FilterRecipe):
    """The generators, topics, filters and budget of `synth`."""

    models: list[Model] = Field(min_length=1)
    """The generators, each as NAME or NAME@URL."""
    rows: int = Field(default=1000, ge=1, le=1_000_000)
    """The number of rows to keep after filtering. With `questions`, the default is all of them."""
    topics: Location | None = None
    """A topic tree file that replaces the language's."""
    tasks: list[str] = []
    """The task types to generate; by default, all."""
    task_weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    """The relative frequency of task types, by name. The built-in weights add up to 100."""
    corpus: Location | None = None
    """A corpus release, whose passages replace the topics. Rows take their passage's license and split."""
    corpus_sources: list[str] = []
    """The sources of `corpus` to use; by default, all that have connected text."""
    withheld_passages: bool = False
    """Also send private and restricted passages to the models. Their rows are never pushed."""
    examples: InstructionSource | None = None
    """Seed examples, of which each request shows a few."""
    questions: InstructionSource | None = None
    """Prompts to answer, instead of generating them: a table, or a text file with one per line."""
    answer_models: list[Model] = []
    """The models that answer, each as NAME or NAME@URL; by default, the generator of the question."""
    answers: int = Field(default=1, ge=1, le=16)
    """The number of answers per prompt. With two or more, the release has preference pairs."""
    licence: Licence = "apache-2.0"
    """The license of the generated rows."""
    seed: int = 0
    """The seed of the sampling plan."""
    min_yield: float = Field(default=0.05, gt=0, le=1)
    """Abort when a smaller fraction of recent rows passes the filters."""
    top_up: bool = False
    """Generate more rows when stricter filters leave a finished run with fewer than `rows`."""

    @model_validator(mode="after")
    def _validate_material(self) -> Self:
        if self.answers > 1 and not self.judge:
            raise ValueError("'answers' > 1 needs a 'judge' to compare them")
        exclusions = {
            "questions": ("corpus", "topics", "examples", "tasks", "task_weights"),
            "corpus": ("topics",),
        }
        for name, others in exclusions.items():
            for other in others:
                if getattr(self, name) and getattr(self, other):
                    raise ValueError(f"give '{name}' or '{other}', not both")
        if not self.corpus and (self.corpus_sources or self.withheld_passages):
            raise ValueError("'corpus_sources' and 'withheld_passages' need a 'corpus'")
        return self

    @property
    def answerers(self) -> list[Model]:
        return [self.apply_defaults(model) for model in self.answer_models or self.models]

    @property
    def generators(self) -> list[Model]:
        return [self.apply_defaults(model) for model in self.models]

    @property
    def called_models(self) -> list[Model]:
        return [*self.generators, *(self.answerers if self.answer_models else ()), *super().called_models]


class CurateRecipe(FilterRecipe):
    """The sources and filters of `curate`."""

    sources: list[InstructionSource] = Field(min_length=1)
    """Files, release directories or Hub ids of instructions."""
    licence: Licence | None = None
    """The license of the rows. A stricter one on a source's card or in a row takes precedence."""
    credit: str = ""
    """The attribution of the sources that state none."""
    columns: dict[str, str] = {}
    """The column for each role, such as `instruction` or `output`, in the sources that map none."""
    extra_checks: list[GeneratorCheck] = []
    """Checks for a generator's failures to turn on, if the rows are a model's unreviewed output."""

    @property
    def checks(self) -> set[str]:
        disabled = {*get_args(GeneratorCheck), *([] if self.judge else ["addresses_the_judge"])}
        return super().checks - disabled.difference(self.extra_checks)


class TopicsRecipe(EndpointRecipe):
    """The model and the domains of `grow_topics`."""

    model: Model | None = None
    """The model that proposes domains and subtopics, as NAME or NAME@URL."""
    domains: list[str] = []
    """The names of domains to add."""
    new_domains: int = Field(default=0, ge=0, le=200)
    """The number of further domains for the model to propose."""
    subtopics: int = Field(default=8, ge=1, le=50)
    """The number of subtopics per new domain."""
