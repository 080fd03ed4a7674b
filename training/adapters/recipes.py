"""The recipes of `tokenizer extend`, `adapt`, `sft`, `dpo` and `merge`. Keys that TRL has keep its names."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from tiwizi.licenses import parse_license
from tiwizi.recipes import Language, Location, Recipe
from tiwizi.training.core.recipe import TrainingRecipe

MAX_NEW_TOKENS = 100_000
MAX_REPLAY_FRACTION = 0.95
MAX_WEIGHT = 100
ALL_LINEAR = "all-linear"

License = Annotated[str, AfterValidator(parse_license)]


class ExtendRecipe(Recipe):
    """The settings of `extend`."""

    base: Location
    """A model, an adapter or a tokenizer: a directory or a Hub id."""
    data: Location
    """A corpus or an instruction dataset: a directory or a Hub id."""
    dataset_config: str | None = None
    """The dataset's config name."""
    add: PositiveInt = Field(default=8000, le=MAX_NEW_TOKENS)
    """The number of tokens to add."""
    lang: Language | None = None
    """The language, if the dataset does not state it."""
    publishable_only: bool = False
    """Exclude private rows and those of unknown license."""
    tokenizer_only: bool = False
    """Write the tokenizer without the model's weights."""


class MergeRecipe(Recipe):
    """The settings of `merge`."""

    model: Location
    """The adapter: a directory or a Hub id."""
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """The dtype of the merged weights; the base's by default."""


class TuningRecipe(TrainingRecipe):
    """The settings that `adapt`, `sft` and `dpo` share."""

    supports_sharding: ClassVar = True

    use_peft: bool = True
    """Train a LoRA adapter; false trains every weight."""
    load_in_4bit: bool = False
    """Hold the frozen weights in NF4 (QLoRA)."""
    lora_r: PositiveInt = 16
    """The LoRA rank."""
    lora_alpha: PositiveInt = 32
    """The LoRA scale times the rank."""
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the input of each LoRA layer."""
    lora_target_modules: list[str] = Field(default=[ALL_LINEAR], min_length=1)
    """The projections to adapt, such as q_proj and v_proj."""
    validation_tokens: PositiveInt = 100_000
    """The approximate number of tokens in each validation."""
    merge: bool = False
    """Write a merged model, and not an adapter."""

    @model_validator(mode="after")
    def _check_quantization(self) -> Self:
        if self.load_in_4bit and not self.use_peft:
            raise ValueError(
                "4-bit weights cannot be trained: set use_peft to true, or load_in_4bit to false"
            )
        return self


class Replay(Recipe):
    """Data that the model should not forget."""

    dataset_name: Location
    """A release directory, a Hub id, a .txt file with one document per line or, for sft, conversations."""
    dataset_config: str | None = None
    """The dataset's config name."""
    share: float = Field(gt=0, lt=1)
    """Its fraction of all training tokens."""
    column: str = "text"
    """The column that contains the text."""
    licence: License | None = None
    """The license of a file; a dataset's card states its own."""


class PackedRecipe(TuningRecipe):
    """The settings that `adapt` and `sft` share, which both train on the next token."""

    config_classes: ClassVar = ("TrainingArguments", "SFTConfig")

    add_tokens: int = Field(default=0, ge=0, le=MAX_NEW_TOKENS)
    """Tokens to add to the vocabulary first; ignored for an untrained output of extend."""
    embedding_learning_rate: PositiveFloat | None = None
    """The learning rate of new and chat template tokens; learning_rate by default."""
    packing: bool = True
    """Fill each row of max_length tokens with several examples; false gives each example a row."""
    per_device_train_batch_size: PositiveInt = 1
    """Packed rows per forward pass on each device."""
    per_device_eval_batch_size: PositiveInt = 1
    """Packed rows per validation batch on each device."""
    replay: list[Replay] = []
    """Other data to mix in, each as {dataset_name: ..., share: 0.2}."""

    @model_validator(mode="after")
    def _check_replay_fraction(self) -> Self:
        if sum(source.share for source in self.replay) > MAX_REPLAY_FRACTION:
            raise ValueError(f"the replay shares add up to more than {MAX_REPLAY_FRACTION} of all tokens")
        return self

    @property
    def target_fraction(self) -> float:
        """The fraction of training tokens that is not replay."""
        return 1 - sum(replay.share for replay in self.replay)


class AdaptRecipe(PackedRecipe):
    """The settings of `adapt`."""

    dataset_text_field: str = "text"
    """The column that contains the text."""
    join_rows: bool = False
    """Join the neighboring rows of a document, such as a book's paragraphs."""


class DatasetOptions(Recipe):
    """How to read a dataset of conversations."""

    dataset_config: str | None = None
    """The dataset's config name."""
    dataset_train_split: str = "train"
    """The split to train on."""
    dataset_test_split: str | None = None
    """The split to validate on; by default, validation, or else rows held out of training."""
    columns: dict[str, str] = {}
    """The columns of a table in no known layout, such as {instruction: q, output: a}."""
    licence: License | None = None
    """The license of a file; a dataset's card states its own."""


class ConversationDataset(DatasetOptions):
    """One dataset of a mixture."""

    dataset_name: Location
    """A release directory, a Hub id or a file."""
    weight: float = Field(default=1, gt=0, le=MAX_WEIGHT)
    """How many times its rows are used in each epoch; below 1, the fraction that is used."""


class ConversationRecipe(TuningRecipe, DatasetOptions):
    """The data settings that `sft` and `dpo` share."""

    dataset_name: Location | None = None
    """The dataset: a release directory, a Hub id or a file, in any layout that curate reads."""
    datasets: list[ConversationDataset] = []
    """More datasets, each as a location or as {dataset_name: ..., weight: 2}."""

    @field_validator("datasets", mode="before")
    @classmethod
    def _expand_locations(cls, values: Any) -> Any:
        if not isinstance(values, list):
            return values
        return [{"dataset_name": item} if isinstance(item, str | os.PathLike) else item for item in values]

    @model_validator(mode="after")
    def _check_dataset_options(self) -> Self:
        for key, field in DatasetOptions.model_fields.items():
            if self.datasets and not self.dataset_name and getattr(self, key) != field.default:
                raise ValueError(f"'{key}' applies to dataset_name only: give it to each of 'datasets'")
        return self

    def list_datasets(self) -> list[ConversationDataset]:
        """Return `dataset_name` with its options, if it is set, and then `datasets`."""
        if self.datasets and not self.dataset_name:
            return self.datasets
        options = self.model_dump(include=set(DatasetOptions.model_fields))
        return [
            ConversationDataset(dataset_name=self.get_required("dataset_name"), **options),
            *self.datasets,
        ]


class SftRecipe(PackedRecipe, ConversationRecipe):
    """The settings of `sft`."""

    key_aliases: ClassVar = TrainingRecipe.key_aliases | {
        "chat_template_path": "chat_template",
        "completion_only_loss": "assistant_only_loss",
    }

    max_length: int = Field(default=1024, ge=8)
    """Tokens per packed row, and the maximum for one conversation."""
    chat_template: Location | None = None
    """chatml, or a .jinja file; the model's own by default."""
    assistant_only_loss: bool = True
    """Train on the assistant's turns only; false trains on every token."""


class DpoRecipe(ConversationRecipe):
    """The settings of `dpo`."""

    config_classes: ClassVar = ("TrainingArguments", "DPOConfig")

    beta: PositiveFloat = 0.1
    """How strongly the model is held to the one that it starts from."""
    learning_rate: PositiveFloat = 1e-5
    """The peak learning rate; use about 1e-6 if use_peft is false."""
    max_length: int = Field(default=1024, ge=8)
    """The maximum number of tokens in a prompt with one answer."""
    per_device_train_batch_size: PositiveInt = 1
    """Pairs per forward pass on each device."""
    per_device_eval_batch_size: PositiveInt = 1
    """Pairs per validation batch on each device."""
    gradient_accumulation_steps: PositiveInt = 8
    """Batches per optimizer step."""

    @property
    def needs_model_forward(self) -> bool:
        return True
