"""The recipes of `tokenizer train` and `pretrain`, and the settings that follow from the data's size."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from tiwizi.recipes import Language, Location, Recipe
from tiwizi.training.core.recipe import TrainingRecipe

Spelling = Literal["standard", "chat"]
TokenizerKind = Literal["bpe", "word"]
MIN_VOCAB_SIZE = 257
DEFAULT_REPLAY_FRACTION = 0.2
SHAPE_KEYS = frozenset({"num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"})
MANUAL_KEYS = SHAPE_KEYS | {"max_steps", "num_train_epochs", "model_name_or_path", "architecture", "optim"}
"""A recipe that states one of these has `auto_settings` off, unless it also states that."""


class TokenizerRecipe(Recipe):
    """The settings of `train_tokenizer`."""

    data: Location
    """The dataset: a release directory or a Hub id."""
    dataset_config: str | None = None
    """The dataset's config name."""
    publishable_only: bool = False
    """Exclude private rows and those of unknown license."""
    lang: Language | None = None
    """The language, if the dataset does not state it."""
    kind: TokenizerKind = "bpe"
    """Byte-level BPE, or lowercase words."""
    vocab_size: int = Field(default=8192, ge=MIN_VOCAB_SIZE, le=1_000_000)
    """The maximum number of tokens."""
    spelling: Spelling = "standard"
    """chat respells the dataset by the language's rules first."""
    chat_data: Location | None = None
    """A corpus whose conversations are also trained on."""
    chat_weight: int = Field(default=10, ge=1, le=1000)
    """How many times chat_data is counted."""


class PretrainRecipe(TrainingRecipe):
    """The settings of `pretrain`. Without `auto_settings`, the defaults train `laptop` for one epoch."""

    auto_settings: bool = False
    """Choose unstated keys from the data's size; on unless a shape, a length or an optimizer is given."""
    text_column: str = "text"
    """The dataset column to train on."""
    spelling: Spelling = "standard"
    """chat respells the dataset by the language's rules."""
    rows_in_order: PositiveInt = 1
    """Rows are shuffled in runs of this many; 1 shuffles them all."""
    replay_dataset: Location | None = None
    """A corpus that fills part of each batch, to prevent forgetting."""
    replay_share: float | None = Field(default=None, gt=0, lt=1)
    """The fraction of each batch taken from replay_dataset; 0.2 by default."""
    replay_spelling: Spelling = "chat"
    """The spelling of replay_dataset."""

    tokenizer_name_or_path: Location | None = None
    """A tokenizer to use; by default one is trained on the dataset."""
    tokenizer_kind: TokenizerKind = "bpe"
    """The kind of tokenizer to train."""
    vocab_size: int = Field(default=4096, ge=MIN_VOCAB_SIZE, le=1_000_000)
    """The size of the tokenizer to train."""

    architecture: Literal["llama", "gpt2"] = "llama"
    """The model architecture."""
    num_hidden_layers: PositiveInt = 4
    """The number of decoder layers."""
    hidden_size: PositiveInt = 192
    """The width of the residual stream."""
    num_attention_heads: PositiveInt = 3
    """Attention heads per layer."""
    intermediate_size: PositiveInt = 512
    """The width of the MLP."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the attention weights of a Llama, or on every branch of GPT-2."""
    residual_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on a Llama's embeddings and residual branches."""
    initializer_range: PositiveFloat = 0.02
    """The standard deviation of the initial weights."""

    max_length: int = Field(default=128, ge=8)
    """Tokens per sequence, and the model's context length."""
    per_device_train_batch_size: PositiveInt = 16
    """Sequences per forward pass on each device."""
    per_device_eval_batch_size: PositiveInt = 16
    """Sequences per validation batch on each device."""
    optim: str = "muon"
    """muon, or an optimizer name of transformers, such as adamw_torch_fused."""
    learning_rate: PositiveFloat = 7e-3
    """The peak learning rate."""
    embedding_rate_factor: PositiveFloat = 3.0
    """With muon, the multiple of learning_rate that embeddings and norms use."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Decoupled weight decay."""
    adam_beta2: float = Field(default=0.95, ge=0, lt=1)
    """Adam's decay rate for the second moment."""

    @model_validator(mode="before")
    @classmethod
    def _enable_auto_settings(cls, values: Any) -> Any:
        is_automatic = isinstance(values, Mapping) and MANUAL_KEYS.isdisjoint(values)
        return {"auto_settings": True, **values} if is_automatic else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        # Rotary positions turn a head's numbers in pairs.
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be a multiple of twice num_attention_heads")
        if self.auto_settings and (
            self.model_name_or_path or (self.architecture, self.optim) != ("llama", "muon")
        ):
            raise ValueError("auto_settings needs a new model with architecture llama and optim muon")
        if self.model_name_or_path and self.tokenizer_name_or_path:
            raise ValueError("a model brings its own tokenizer: drop tokenizer_name_or_path")
        if self.replay_share and not self.replay_dataset:
            raise ValueError("there is nothing to replay: add --replay_dataset, the first stage's corpus")
        if self.replay_dataset and not self.model_name_or_path:
            raise ValueError(
                "replay is for a second stage: add --model_name_or_path, the first stage's model"
            )
        return self

    @property
    def replay_fraction(self) -> float:
        """The fraction of each batch that is replayed."""
        return (self.replay_share or DEFAULT_REPLAY_FRACTION) if self.replay_dataset else 0


# KabyLLM's baseline had 43 parameters a token and learnt its corpus by heart; its 36 M model had about one.
MAX_PARAMETERS_PER_TOKEN = 4

# Tuned on 190,000 and 750,000 characters of Kabyle; see docs/figures.md. The square roots extrapolate from
# there to about the batch that KabyLLM used for 120 M characters.
CHARACTERS_PER_TOKEN = 2.75
PARAMETERS_PER_TOKEN = 6
VOCAB_FACTOR = 0.5
"""The vocabulary size over the square root of the character count."""
STORED_VOCAB_FACTORS = [1.0]
"""Those of checkpoints up to 0.3.0, which are found by a hash of the settings that were chosen for them."""
EPOCHS = 24
RESIDUAL_DROPOUT = 0.1
MIN_AUTO_VOCAB_SIZE, MAX_AUTO_VOCAB_SIZE, VOCAB_SIZE_MULTIPLE = 384, 8192, 128
BATCH_TOKENS_PER_SQRT_CHARACTER, MIN_BATCH_TOKENS, MAX_BATCH_TOKENS = 2.35, 1024, 16_384
LEARNING_RATE_TIMES_SQRT_WIDTH = 0.08
# Weight decay forgets an update in 1 / (learning_rate * weight_decay) steps; this is that time in epochs.
DECAY_EPOCHS = 2.0
MAX_WEIGHT_DECAY = 1.0
MAX_NARROW_WIDTH, NARROW_CONTEXT, WIDE_CONTEXT = 192, 128, 256
# About ten hours on a T4. A large corpus gets a smaller model, then fewer epochs, to stay within it.
MAX_FLOP = 3.5e17
MIN_EPOCHS_BEFORE_SHRINKING = 8


@dataclass(frozen=True)
class ModelSize:
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int

    @property
    def parameters(self) -> int:
        """The parameter count of a Llama of this shape with a tied head."""
        width = self.hidden_size
        layer = 4 * width * width + 3 * width * self.intermediate_size + 2 * width
        return self.num_hidden_layers * layer + self.vocab_size * width + width


SIZES = [
    ModelSize(2, 64, 2, 192, 512),
    ModelSize(3, 96, 3, 256, 1024),
    ModelSize(4, 128, 2, 384, 2048),
    ModelSize(4, 192, 3, 512, 4096),
    ModelSize(6, 256, 4, 768, 4096),
    ModelSize(8, 384, 6, 1024, 8192),
    ModelSize(10, 512, 8, 1408, 8192),
    ModelSize(12, 768, 12, 2048, 16384),
]


def resolve_auto_settings(
    recipe: PretrainRecipe, character_count: int, vocab_factor: float = VOCAB_FACTOR
) -> PretrainRecipe:
    """Return `recipe` with its unstated keys chosen for `character_count` characters."""
    keys: dict[str, Any] = {"auto_settings": False}

    def choose(key: str, value: float) -> Any:
        keys[key] = getattr(recipe, key) if key in recipe.model_fields_set else value
        return keys[key]

    tokens, scale = max(character_count / CHARACTERS_PER_TOKEN, 1), math.sqrt(character_count)
    vocab_size = round(vocab_factor * scale / VOCAB_SIZE_MULTIPLE) * VOCAB_SIZE_MULTIPLE
    vocab_size = choose("vocab_size", min(max(vocab_size, MIN_AUTO_VOCAB_SIZE), MAX_AUTO_VOCAB_SIZE))
    if recipe.model_fields_set & SHAPE_KEYS:
        size = ModelSize(**recipe.model_dump(include=set(SHAPE_KEYS)), vocab_size=vocab_size)
    else:
        max_parameters = min(
            PARAMETERS_PER_TOKEN * tokens, MAX_FLOP / (6 * tokens * MIN_EPOCHS_BEFORE_SHRINKING)
        )
        size = _find_size([replace(size, vocab_size=vocab_size) for size in SIZES], max_parameters)
    choose("num_train_epochs", min(EPOCHS, max(MAX_FLOP // (6 * size.parameters * tokens), 1)))

    max_length = choose(
        "max_length", NARROW_CONTEXT if size.hidden_size <= MAX_NARROW_WIDTH else WIDE_CONTEXT
    )
    batch_tokens = min(max(BATCH_TOKENS_PER_SQRT_CHARACTER * scale, MIN_BATCH_TOKENS), MAX_BATCH_TOKENS)
    batch_size = choose(
        "per_device_train_batch_size", max(2 ** round(math.log2(batch_tokens)) // max_length, 1)
    )
    steps_per_epoch = tokens / (batch_size * max_length * recipe.gradient_accumulation_steps)
    rate = choose("learning_rate", round(LEARNING_RATE_TIMES_SQRT_WIDTH / math.sqrt(size.hidden_size), 4))
    choose("weight_decay", min(round(1 / (rate * steps_per_epoch * DECAY_EPOCHS), 2), MAX_WEIGHT_DECAY))
    choose("residual_dropout", RESIDUAL_DROPOUT)
    return recipe.model_copy(update=asdict(size) | keys)


def _find_size(sizes: list[ModelSize], max_parameters: float) -> ModelSize:
    """Return the last of `sizes` that has at most `max_parameters`, or else the first."""
    return next((size for size in reversed(sizes) if size.parameters <= max_parameters), sizes[0])


def get_size_warning(parameters: int, tokens: int) -> str | None:
    """Return a warning if `parameters` would memorize `tokens` without regularization."""
    if parameters <= max(MAX_PARAMETERS_PER_TOKEN * tokens, SIZES[0].parameters):
        return None
    return (
        f"{parameters:,} parameters are far too many for {tokens:,} tokens and would memorize them. "
        "Find more text, or give only --dataset_name: the size and regularization then follow from the data"
    )
