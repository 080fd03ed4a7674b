"""The keys that every training recipe has, and those that it passes on to transformers and TRL.

Where TRL has a name for a setting, that is its name here. The names and types of the trainer's arguments are
parsed from the installed source: importing it takes seconds, and a misspelled flag must fail at once.
"""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Union

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializationInfo,
    ValidationError,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)

from tiwizi.errors import UsageError, suggest_choice
from tiwizi.recipes import Language, Location, Recipe, is_public_dump

CONFIG_SOURCES = {
    "TrainingArguments": ("transformers", "training_args.py"),
    "SFTConfig": ("trl", "trainer/sft_config.py"),
    "DPOConfig": ("trl", "trainer/dpo_config.py"),
}
"""The package and file that define each config class."""
_PLAIN_TYPES: dict[str, Any] = {"bool": bool, "int": int, "float": float, "str": str, "dict": dict}


class Restriction(NamedTuple):
    """Why a field cannot be set. Its `accepted` values describe what happens anyway."""

    reason: str
    accepted: tuple[Any, ...] = ()


_NO_RESUME = "a stopped run could not resume exactly"
_BEST_WEIGHTS = "the release has the weights with the lowest validation loss"
_ROUNDED_WEIGHTS = Restriction("it would round the weights that are released", (False,))
_ONE_COMMIT = "only the finished release is pushed; checkpoint_repo keeps checkpoints on the Hub"
_OWN_BATCHES = "the batches are already tokenized and labeled"
RESTRICTIONS = {
    "resume_from_checkpoint": Restriction("repeating the command resumes the run", ("true", "True")),
    "save_only_model": Restriction(_NO_RESUME, (False,)),
    "ignore_data_skip": Restriction(_NO_RESUME, (False,)),
    "auto_find_batch_size": Restriction(_NO_RESUME, (False,)),
    "dataloader_in_order": Restriction(_NO_RESUME, (True,)),
    "dataloader_drop_last": Restriction("it would drop validation rows too, or all of them", (False,)),
    "save_on_each_node": Restriction("only the first node's checkpoints are marked complete", (False,)),
    "enable_jit_checkpoint": Restriction("its checkpoints are not marked complete; set time_limit", (False,)),
    "load_best_model_at_end": Restriction(_BEST_WEIGHTS, (True,)),
    "metric_for_best_model": Restriction(_BEST_WEIGHTS, ("loss", "eval_loss")),
    "greater_is_better": Restriction(_BEST_WEIGHTS, (False,)),
    "logging_nan_inf_filter": Restriction("it would hide a diverged run, which would be released", (False,)),
    "bf16_full_eval": _ROUNDED_WEIGHTS,
    "fp16_full_eval": _ROUNDED_WEIGHTS,
    "hub_token": Restriction("the manifest records the recipe; set HF_TOKEN, or run 'hf auth login'"),
    "hub_strategy": Restriction(_ONE_COMMIT, ("end",)),
    "hub_always_push": Restriction(_ONE_COMMIT, (False,)),
    "parallelism_config": Restriction("it is a Python object; use 'accelerate config'"),
    "prediction_loss_only": Restriction("validation computes only the loss", (True,)),
    "remove_unused_columns": Restriction(_OWN_BATCHES, (False,)),
    "label_names": Restriction(_OWN_BATCHES, (["labels"],)),
    "dataset_kwargs": Restriction(_OWN_BATCHES),
    "truncation_mode": Restriction("a row that is too long keeps its start", ("keep_start",)),
    "packing_strategy": Restriction("the others split texts, or let them attend to each other", ("bfd",)),
    "eos_token": Restriction("the stop token is the one that ends an answer in the chat template"),
    "model_init_kwargs": Restriction("use precision, attn_implementation and load_in_4bit"),
    "trust_remote_code": Restriction("no code from a model's repository is run", (False,)),
}
IGNORED_FIELDS = frozenset({"padding_free", "eval_packing", "shuffle_dataset"})
"""They select how TRL lays out the batches that it prepares itself, and change no loss."""
CONFIG_FILE_FIELDS = frozenset({"deepspeed", "fsdp_config", "accelerator_config"})
"""Their value may be a local path, which a manifest must not contain."""
_RESUME_INDEPENDENT_FIELD = re.compile(
    r"report_to|run_name|project|disable_tqdm|skip_memory_metrics|debug|use_cpu|local_rank|dataset_num_proc"
    r"|(trackio|save|log|logging|dataloader|ddp|torch|do|activation|gradient_checkpointing)_.*"
)
_MODEL_FORWARD_FIELDS = (
    "neftune_noise_alpha",
    "label_smoothing_factor",
    "use_liger_kernel",
    "torch_compile_backend",
    "torch_compile_mode",
)


@cache
def create_arguments_model(config_classes: tuple[str, ...]) -> type[BaseModel]:
    """Return a model with an optional field for each field of the installed `config_classes`."""
    fields: dict[str, Any] = {}
    for name, annotation in (field for class_name in config_classes for field in _parse_fields(class_name)):
        # A flag's value is text, so `str` is tried last.
        members = sorted({*_convert_annotation(annotation), type(None)}, key=lambda member: member is str)
        mode: Any = {"union_mode": "left_to_right"} if len(members) > 2 else {}
        fields[name] = Union[*members], Field(None, **mode)
    return create_model("TrainerArguments", __config__=ConfigDict(allow_inf_nan=False), **fields)


def _parse_fields(class_name: str) -> Iterator[tuple[str, ast.expr]]:
    """Yield the name and annotation of each field of `class_name`, if its package is installed."""
    package, path = CONFIG_SOURCES[class_name]
    if not ((spec := find_spec(package)) and spec.origin):
        return
    for node in ast.parse((Path(spec.origin).parent / path).read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for statement in node.body:
                match statement:
                    case ast.AnnAssign(target=ast.Name(name)) if not name.startswith("_"):
                        yield name, statement.annotation


def _convert_annotation(annotation: ast.expr) -> list[Any]:
    """Return the members of the union `annotation`. An enum is given by name, and checked by the trainer."""
    match annotation:
        case ast.BinOp(left=left, right=right):
            return [*_convert_annotation(left), *_convert_annotation(right)]
        case ast.Constant(value):
            return [type(value)]
        case ast.Subscript(value=ast.Name("list"), slice=item):
            return [list[Union[*_convert_annotation(item)]]]  # type: ignore[misc]
        case ast.Subscript(value=ast.Name("Literal"), slice=item) | ast.Subscript(value=item):
            return _convert_annotation(item)
        case ast.Name(name):
            return [_PLAIN_TYPES.get(name, str)]
    return [str]


def validate_trainer_arguments(
    values: Mapping[str, Any], config_classes: tuple[str, ...], recipe_keys: Sequence[str]
) -> dict[str, Any]:
    """Return `values` with the types that `config_classes` declare, less those that change nothing.

    Raises:
        ValueError: A key is unknown, restricted or one of `recipe_keys`, or a value has the wrong type.
    """
    model = create_arguments_model(config_classes)
    for key in values:
        if key in recipe_keys:
            raise ValueError(f"'{key}' is a key of the recipe itself: move it out of trainer_args")
        if key not in model.model_fields:
            raise ValueError(f"unknown key '{key}'; {suggest_choice(str(key), model.model_fields)}")
    try:
        arguments = model.model_validate(values).model_dump(exclude_none=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None
    for key in arguments.keys() & RESTRICTIONS.keys():
        if arguments.pop(key) not in RESTRICTIONS[key].accepted:
            raise ValueError(f"{key} cannot be changed: {RESTRICTIONS[key].reason}")
    if arguments.get("save_strategy") in ("no", "best"):
        raise ValueError(f"save_strategy must be steps or epoch: {_NO_RESUME}")
    return {key: value for key, value in arguments.items() if key not in IGNORED_FIELDS}


def select_resume_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that must be equal in a run and its resumption."""
    return {key: value for key, value in arguments.items() if not _RESUME_INDEPENDENT_FIELD.fullmatch(key)}


def requires_model_forward(arguments: Mapping[str, Any]) -> bool:
    """Return whether one of `arguments` acts only on the model's own forward pass and the trainer's loss."""
    return any(map(arguments.get, _MODEL_FORWARD_FIELDS)) or arguments.get("loss_type", "nll") != "nll"


Precision = Literal["auto", "fp32", "fp16", "bf16"]
Attention = Literal["sdpa", "varlen", "flash_attention_2", "eager"]

RESUME_INDEPENDENT_KEYS = frozenset(
    {
        "title",
        "licence",
        "time_limit",
        "checkpoint_minutes",
        "checkpoint_repo",
        "logging_steps",
        "per_device_eval_batch_size",
        "gradient_checkpointing",
        "torch_compile",
        "precision",
        "attn_implementation",
    }
)
"""Keys that may differ between a run and its resumption, which may be on another machine."""


class TrainingRecipe(Recipe):
    """The settings that `pretrain`, `adapt`, `sft` and `dpo` share."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)
    config_classes: ClassVar[tuple[str, ...]] = ("TrainingArguments",)
    """The classes whose fields are accepted as keys too."""
    supports_sharding: ClassVar[bool] = False
    """Whether the stage can write its release after training under FSDP or DeepSpeed."""
    key_aliases: ClassVar[dict[str, str]] = {"activation_checkpointing": "gradient_checkpointing"}
    """Fields of `config_classes`, each with the recipe key that has its meaning."""

    dataset_name: Location | None = None
    """The dataset: a release directory or a Hub id."""
    dataset_config: str | None = None
    """The dataset's config name."""
    publishable_only: bool = False
    """Exclude private rows and those of unknown license, so that the model may be public."""
    model_name_or_path: Location | None = None
    """The model to start from: a directory or a Hub id."""
    output_dir: str | None = Field(default=None, exclude=True)
    """The release directory to write; models/<recipe> by default."""
    title: str | None = None
    """The title of the model card."""
    lang: Language | None = None
    """The language, if the dataset does not state it."""

    max_length: int = Field(default=512, ge=8)
    """Tokens per sequence."""
    max_steps: int = Field(default=-1, ge=-1)
    """Optimizer steps; a positive value overrides num_train_epochs."""
    num_train_epochs: PositiveFloat = 1
    """Passes over the training data."""
    per_device_train_batch_size: PositiveInt = 8
    """Sequences per forward pass on each device."""
    per_device_eval_batch_size: PositiveInt = 8
    """Sequences per validation batch on each device."""
    gradient_accumulation_steps: PositiveInt = 1
    """Batches per optimizer step."""

    optim: str = "adamw_torch_fused"
    """An optimizer name of transformers."""
    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate."""
    lr_scheduler_type: str = "linear"
    """A learning rate schedule of transformers, such as linear or cosine."""
    lr_scheduler_kwargs: dict[str, Any] = {}
    """Arguments of the schedule, such as {min_lr_rate: 0.1}."""
    warmup_steps: NonNegativeFloat = 0.05
    """Warmup steps or, below 1, a fraction of all steps."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """Adam's decay rate for the first moment."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """Adam's decay rate for the second moment."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The norm to which gradients are clipped; 0 disables clipping."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """The seed of initialization, shuffling and dropout."""

    eval_steps: PositiveFloat = 0.1
    """Steps between validations, each with a checkpoint; below 1, a fraction of the run."""
    logging_steps: PositiveFloat = 10
    """Steps between logged training losses; below 1, a fraction of the run."""
    time_limit: PositiveFloat | None = None
    """Minutes after which to save and stop. Repeating the command resumes the run."""
    checkpoint_minutes: PositiveFloat = 30
    """The maximum time between two checkpoints."""
    checkpoint_repo: str | None = Field(default=None, exclude=True)
    """A private Hub repository that keeps the checkpoints, to resume on another machine."""
    push_to_hub: bool = Field(default=False, exclude=True)
    """Publish the finished release, as 'tiwizi push' does."""
    hub_model_id: str | None = Field(default=None, exclude=True)
    """The repository for push_to_hub; by default, the name of the output directory."""
    hub_revision: str = Field(default="v1.0.0", exclude=True)
    """The version tag for push_to_hub."""
    hub_private_repo: bool = Field(default=True, exclude=True)
    """Whether the repository for push_to_hub is private."""

    precision: Precision = "auto"
    """The compute precision; auto takes the fastest that the device supports."""
    attn_implementation: Attention | None = None
    """The attention kernel: sdpa by default; varlen is PyTorch's FlashAttention over packed rows."""
    gradient_checkpointing: bool | Literal["auto"] = False
    """Recompute activations in the backward pass; auto does so in the fewest layers that fit in memory."""
    torch_compile: bool | Literal["auto"] = False
    """Compile the model; auto does so for long runs of Llama-style models on an NVIDIA GPU."""
    trainer_args: dict[str, Any] = {}
    """Other fields of the trainer's config class. Each is also a key and a flag, such as --report_to."""

    @model_validator(mode="before")
    @classmethod
    def _collect_trainer_arguments(cls, data: Any) -> Any:
        """Move the top-level keys of `data` that belong to the trainer into `trainer_args`."""
        if not isinstance(data, Mapping) or data.keys() <= cls.model_fields.keys():
            return data
        values = {key: value for key, value in data.items() if key not in cls.key_aliases}
        values |= {key: data[alias] for alias, key in cls.key_aliases.items() if alias in data}
        bf16, fp16 = values.pop("bf16", None), values.pop("fp16", None)
        if bf16 and fp16:
            raise ValueError("bf16 and fp16 cannot both be true")
        if bf16 is not None or fp16:
            values.setdefault("precision", "bf16" if bf16 else "fp16" if fp16 else "fp32")
        fields = create_arguments_model(cls.config_classes).model_fields.keys() - cls.model_fields.keys()
        arguments = {key: values.pop(key) for key in data if key in fields and key in values}
        nested = values.get("trainer_args", {})
        return values | {"trainer_args": {**nested, **arguments} if isinstance(nested, Mapping) else nested}

    @field_validator("trainer_args")
    @classmethod
    def _check_trainer_arguments(cls, values: dict[str, Any]) -> dict[str, Any]:
        recipe_keys = [*cls.model_fields, *cls.key_aliases, "bf16", "fp16"]
        return validate_trainer_arguments(values, cls.config_classes, recipe_keys) if values else values

    @field_serializer("trainer_args")
    def _dump_trainer_arguments(self, values: dict[str, Any], info: SerializationInfo) -> dict[str, Any]:
        path_keys = CONFIG_FILE_FIELDS if is_public_dump(info) else ()
        return {
            key: Path(value).name if key in path_keys and isinstance(value, str) else value
            for key, value in values.items()
        }

    @field_validator("max_steps")
    @classmethod
    def _check_max_steps(cls, steps: int) -> int:
        if steps == 0:
            raise ValueError("max_steps must be >= 1, or -1 to use num_train_epochs; got 0")
        return steps

    @property
    def rows_per_step(self) -> int:
        """Sequences per optimizer step in one process."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP or DeepSpeed is on, through `trainer_args` or `accelerate launch`."""
        return any(
            self.trainer_args.get(name) or os.environ.get(f"ACCELERATE_USE_{name.upper()}") == "true"
            for name in ("fsdp", "deepspeed")
        )

    @property
    def needs_model_forward(self) -> bool:
        """Whether a setting depends on the model's own forward pass, so that no faster one may replace it."""
        return self.is_sharded or requires_model_forward(self.trainer_args)

    def get_required(self, key: str) -> str:
        """Return the value of `key`, or raise `UsageError` if it is unset."""
        value = getattr(self, key)
        if not value:
            raise UsageError(f"'{key}' is required: add --{key}, or set it in the recipe")
        return str(value)
