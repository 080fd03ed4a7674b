"""The typed `details` of a manifest: one model per card template, whose field names are the JSON keys.

A field with a default is absent from some stored manifests. Unknown keys are kept, and unset fields are not
written, so a manifest serializes as it was read.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

type Number = int | float
"""Unlike `float`, it serializes 0 as 0."""
type Counts = dict[str, int]
type Spelling = Literal["standard", "chat"]

REDACTION_LABELS = {
    "email_addresses": "e-mail addresses",
    "phone_numbers": "phone numbers",
    "url_credentials": "URL credentials",
}
"""The display name of each key of a count of redactions."""


class Record(BaseModel):
    """A JSON object in `details`."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, ser_json_inf_nan="constants")

    @model_serializer(mode="wrap")
    def _omit_unset_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset_fields = type(self).model_fields.keys() - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in unset_fields}


class Details(Record):
    """What a card shows beyond the common fields. All but `local` is published: no private text or path."""

    def __getitem__(self, key: str) -> Any:
        """Return the JSON value at `key`, which may be one that this version has no field for."""
        return self.model_dump()[key]

    def __contains__(self, key: str) -> bool:
        return key in self.model_fields_set


class RowCounts(Record):
    """The rows of one source of a corpus, or of all of them."""

    rows_in: int
    kept: int
    rejected: int
    shortened: int
    words: int
    reasons: Counts
    """The rejected rows by reason, most frequent first."""


class EvaluationSetReference(Record):
    name: str
    revision: str


class ConfigChanges(Record):
    """Row counts of one config, relative to the previous version."""

    added: int
    removed: int
    moved: int


class CorpusChanges(Record):
    configs: dict[str, ConfigChanges]
    new_sources: list[str]
    updated_sources: list[str]
    dropped_sources: list[str]


class ErrorRate(Record):
    """The rows of a random sample that a reviewer dropped or edited, with a 95% Wilson interval."""

    rows: int
    errors: int
    low: Number
    high: Number


class ReviewSummary(Record):
    """The number of decisions from `tiwizi review` that a stage applied, by kind."""

    kept: int
    dropped: int
    edited: int
    documents: int
    letters: int
    unmatched: int
    sample: ErrorRate | None


class DocumentSummary(Record):
    """What a corpus kept of one book or file. Words are counted between spaces."""

    source: str
    document: str
    title: str | None
    pages: int | None
    unread_pages: int
    """The pages that gave no text, such as pictures."""
    decoding: str | None
    splits: Counts
    """The words kept in each split, most first."""
    lost: Counts
    """The words lost for each reason, most first."""


class DocumentTable(Record):
    documents: list[DocumentSummary]
    unlisted: int
    """The number of other documents."""


class CorpusDetails(Details):
    language_name: str = ""
    identifier: str | None = None
    funnel: RowCounts | None = None
    redacted: Counts | None = None
    """The redactions by kind. None if the build did not redact."""
    sources: dict[str, RowCounts] = {}
    evaluation_sets: list[EvaluationSetReference] = []
    left_out: list[str] = []
    changes: CorpusChanges | None = None
    documents: DocumentTable | None = None
    """The documents that have a published row."""
    review: ReviewSummary | None = None


class FilterStage(Record):
    stage: str
    removed: Counts
    left: int


class Deduplication(Record):
    plain: bool
    """Whether the similarity is the cosine of the prompts alone."""
    bar: Number
    """The similarity threshold."""
    judged_pairs: int = 0


class ModelUsage(Record):
    calls: int
    tokens_in: int
    tokens_out: int
    truncated: int
    refused: int = 0
    cost: Number | None
    """In US dollars; None if the model has no price."""
    changes: list[str]
    """The request parameters that were adapted to the endpoint."""


class LabelCoverage(Record):
    """The number of distinct values of a label, and the row counts of its least and most frequent value."""

    values: int
    fewest: int
    most: int


class Diversity(Record):
    four_commonest_openings: Number
    distinct_word_pairs: Number
    with_supplied_text: Number
    with_later_turns: Number
    median_answer_words: int


class InstructionsDetails(Details):
    generated: bool
    """True for `synth`, False for `curate`."""
    language_name: str
    judge: str | None
    stopped: str | None
    """What is missing, if the run stopped early."""
    unplanned_rows: int = 0
    normalized_rows: int | None = None
    """The kept rows that normalization changed. None if they were not counted."""
    synthetic_rows: int = 0
    """The kept rows that `synth` generated, in this run or in a curated release."""
    grounded_rows: int = 0
    """The kept rows that were generated from a passage of a corpus."""
    preference_pairs: int = 0
    unjudged_rows: int = 0
    funnel: list[FilterStage]
    dedup: Deduplication
    reference_prompts: list[int] = []
    redactions: Counts | None = None
    """The redactions by kind. None if the stage did not redact."""
    usage: dict[str, ModelUsage]
    plots: dict[str, str]
    """The title of each chart, by path."""
    coverage: dict[str, LabelCoverage]
    diversity: Diversity
    review: ReviewSummary | None = None


class TaskSummary(Record):
    kind: str
    train: int
    validation: int
    test: int
    characters: int
    dropped: Counts
    model: str | None


class LocalTasks(Record):
    """The summaries over all rows, including the withheld ones."""

    tasks: dict[str, TaskSummary]


class TasksDetails(Details):
    language_name: str
    tasks: dict[str, TaskSummary]
    redactions: Counts | None = None
    """The redactions by kind. None if the stage did not redact."""
    local: LocalTasks | None = None


class TokenizerDetails(Details):
    method: str | None = None
    spelling: Spelling = "standard"


class ExtensionDetails(Details):
    """An extended tokenizer, with or without the resized model."""

    base: str
    scored_split: str


class ModelShape(Record):
    architecture: str
    layers: int
    width: int
    vocabulary: int
    context: int


class TrainingSummary(Record):
    steps: int
    planned_steps: int
    best_step: int
    validation_loss: Number | None
    seconds: Number
    hardware: str
    finished: bool


class PretrainDetails(Details):
    from_scratch: bool = False
    replayed: Number = 0
    """The fraction of each batch that came from the replay dataset."""
    message_format: Literal["rows"] | None = None
    """`rows` if each chat message is one training row, closed by the end token."""
    spelling: Spelling = "standard"
    shape: ModelShape | None = None
    training: TrainingSummary | None = None


class MixtureComponent(Record):
    """A dataset in a training mixture, with its requested (`asked`) and actual (`share`) token fraction."""

    name: str
    asked: Number
    share: Number
    tokens: int


class BaseModelReference(Record):
    repo: str
    revision: str


class TuningDetails(Details):
    """A fine-tuned model or adapter."""

    stage: str
    """The command that trained it, such as `adapt` or `sft`."""
    chats: Counts = {}
    stop_token: str | None = None
    mixture: list[MixtureComponent] = []
    form: Literal["adapter", "merged", "full"]
    origin: BaseModelReference | None = None
    adapters: int = 0
    merge_distance: Number | None = None
    base: str
    data: str
    training: TrainingSummary | None = None


class MergeDetails(Details):
    adapter: str
    merge_distance: Number
    chat: bool


class GgufFile(Record):
    name: str
    quant: str
    bytes: int
    bits_per_character: Number
    logit_distance: Number
    same_top_token: Number
    """The top-1 agreement with the source model."""
    kl_divergence: Number | None = None
    """From the source model, in nats per token."""
    imatrix: bool = False
    """Whether it was quantized with an importance matrix."""
    tokens_per_second: Number
    threads: int


class GgufDetails(Details):
    files: list[GgufFile]
    kind: str
    introduction: str
    one_line: bool
    context: int
    source_bits_per_character: Number
    f16_logit_distance: Number
    own_text: bool = False
    english: bool = False
    stops: list[str]
    sentencepiece: bool
    calibration_tokens: int = 0
    system_prompt: str = ""
    server_flags: str = ""
    """What llama-server needs on its command line because it does not read it from the file."""


class SpaceDetails(Details):
    format: int
    repo: str | None
    """The repository that the Space downloads `file` from; None if it has a copy."""
    revision: str | None
    file: str
    sha256: str
    hardware: str
    system_prompt: str | None = None
    """Replaces the default system prompt of `file`."""


class EvaluationDetails(Details):
    table: list[list[str]]
    has_generations: bool = True
    builtin_sets: list[str] | None = None
    """The names of the built-in test sets that were scored. None if they were not recorded."""


DETAILS_TYPES: dict[str, type[Details]] = {
    "corpus": CorpusDetails,
    "instructions": InstructionsDetails,
    "tasks": TasksDetails,
    "tokenizer": TokenizerDetails,
    "extension": ExtensionDetails,
    "model": PretrainDetails,
    "adapter": TuningDetails,
    "merged": MergeDetails,
    "gguf": GgufDetails,
    "space": SpaceDetails,
    "evaluation": EvaluationDetails,
}
"""By card template, which is `Manifest.card` or else `Manifest.kind`."""
