"""One training run, from a recipe to a release, around a transformers or TRL trainer."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PrinterCallback, Trainer, TrainerState, TrainingArguments, get_scheduler, set_seed
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from tiwizi.compat import ignore_saved_loss_scale, use_one_gpu
from tiwizi.details import TrainingSummary
from tiwizi.errors import TiwiziError
from tiwizi.hub.publish import check_push_target, push
from tiwizi.manifest import Input, Manifest
from tiwizi.plots import write_line_chart
from tiwizi.release import create_release, read_manifest
from tiwizi.training.core.callbacks import (
    CheckpointCallback,
    DivergenceCallback,
    ProgressCallback,
    TimeLimitCallback,
)
from tiwizi.training.core.checkpoints import Checkpoint, Checkpoints, HubCheckpoints
from tiwizi.training.core.dry_run import OUT_OF_MEMORY_HINT
from tiwizi.training.core.execution import (
    Execution,
    choose_hardware,
    get_process_count,
    is_main_process,
    retain_freed_memory,
    silence_library_warnings,
    upcast_trainable_weights,
)
from tiwizi.training.core.recipe import RESUME_INDEPENDENT_KEYS, TrainingRecipe, select_resume_arguments
from tiwizi.utils.files import get_work_directory
from tiwizi.utils.logging import logger

TRAINER_KEYS = {
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "optim",
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "max_grad_norm",
    "seed",
    "eval_steps",
    "logging_steps",
}


@dataclass(frozen=True)
class TrainingResult:
    """How a run ended. All fields but `losses` are stored in the manifest."""

    steps: int
    planned_steps: int
    best_step: int
    """The step whose weights the model now has."""
    validation_loss: float | None
    seconds: float
    losses: dict[str, list[tuple[float, float]]]

    @property
    def finished(self) -> bool:
        return self.steps >= self.planned_steps


def open_checkpoints(recipe: TrainingRecipe, out: Path, inputs: Sequence[Input]) -> Checkpoints:
    """Return the checkpoints of this run. `inputs` count by content, so a moved directory still resumes."""
    excluded: Any = dict.fromkeys(RESUME_INDEPENDENT_KEYS, True) | {"datasets": {"__all__": {"licence"}}}
    settings = recipe.model_dump(mode="json", exclude=excluded, context={"location": lambda _: "(an input)"})
    settings["trainer_args"] = select_resume_arguments(recipe.dump_portable()["trainer_args"])
    # A key that a later release adds must not orphan a run that never set it.
    fields = type(recipe).model_fields
    settings = {key: value for key, value in settings.items() if value != fields[key].default}
    settings |= {"inputs": [source.revision for source in inputs], "processes": get_process_count()}
    if recipe.is_sharded:  # Its optimizer state has another format, which the trainer would silently skip.
        settings["sharded"] = True
    retained_count = recipe.trainer_args.get("save_total_limit")
    return Checkpoints(get_work_directory(out) / "checkpoints", settings, retained_count)


class TrainingRun:
    """The hardware, checkpoints and time limit of a run of `recipe` on `inputs` into `out`.

    Create it before any slow work: it validates the precision and the Hub repositories, and starts the
    time limit.
    """

    def __init__(self, recipe: TrainingRecipe, out: Path, inputs: Sequence[Input]) -> None:
        self.start_time = time.monotonic()
        self.recipe, self.out = recipe, out
        self.hardware = choose_hardware(recipe.precision, recipe.attn_implementation)
        on_cpu = self.hardware.device == "cpu"
        if recipe.trainer_args.get("use_cpu") and not on_cpu:
            raise TiwiziError("use_cpu cannot be changed: set CUDA_VISIBLE_DEVICES='' to hide the GPUs")
        if recipe.is_sharded and not recipe.supports_sharding:
            raise TiwiziError(
                "this stage supports neither FSDP nor DeepSpeed: use 'accelerate launch --multi_gpu'"
            )
        if recipe.push_to_hub:
            check_push_target(recipe.hub_revision)
        self.checkpoints = open_checkpoints(recipe, out, inputs)
        repo = recipe.checkpoint_repo
        self.hub_checkpoints = HubCheckpoints(repo, self.checkpoints) if repo and is_main_process() else None
        if on_cpu:
            retain_freed_memory()
        silence_library_warnings()
        set_seed(recipe.seed)

    def make_arguments[A: TrainingArguments](
        self, kind: type[A], execution: Execution, defaults: Mapping[str, Any] = {}, **fixed: Any
    ) -> A:
        """Return trainer arguments of class `kind`, from the recipe and `execution`.

        The recipe's `trainer_args` may override `defaults`, but not `fixed`, on which the stage depends.
        """
        for key, value in self.recipe.trainer_args.items():
            if fixed.get(key, value) != value:
                raise TiwiziError(f"{key} cannot be changed: this stage's batches depend on {fixed[key]!r}")
        hardware = self.hardware
        on_cpu = hardware.device == "cpu"
        settings: dict[str, Any] = self.recipe.model_dump(include=TRAINER_KEYS) | {
            "output_dir": str(self.checkpoints.directory),
            # Both are stated: TRL turns bf16 on unless it is told not to.
            "fp16": hardware.precision == "fp16",
            "bf16": hardware.precision == "bf16",
            "activation_checkpointing": execution.checkpointed_layers > 0 and not execution.custom_forward,
            "torch_compile": execution.compiled and not execution.custom_forward,
            # A blocking copy would wait for the previous step's kernels.
            "accelerator_config": {"non_blocking": hardware.device == "cuda"},
            "dataloader_pin_memory": hardware.device == "cuda",
            "ddp_backend": "gloo" if on_cpu and hardware.processes > 1 else None,
            "ddp_find_unused_parameters": False,
            "eval_strategy": "steps",
            "metric_for_best_model": "loss",
            "prediction_loss_only": True,
            "save_steps": self.recipe.eval_steps,
            "logging_first_step": True,
            # The filter would report a NaN as the average of the losses before it.
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
            "report_to": "none",
            "run_name": self.out.resolve().name,
        }
        # `Checkpoints` deletes old checkpoints, since the trainer might delete the only complete one.
        fixed |= {"use_cpu": on_cpu, "save_total_limit": None}
        try:
            arguments = kind(**(settings | dict(defaults) | self.recipe.trainer_args | fixed))
            _check_schedule(arguments)
        except (ValueError, TypeError, ImportError, OSError) as error:
            raise TiwiziError(f"the trainer rejects the recipe: {error}") from None
        if hardware.precision == "fp32":
            arguments.mixed_precision = "no"  # A saved `accelerate config` may say otherwise.
        if arguments.n_gpu > 1:
            # Trainer would use DataParallel, which silently multiplies the batch size.
            logger.info(
                f"Using one of {arguments.n_gpu} GPUs; 'accelerate launch --multi_gpu' uses them all."
            )
            use_one_gpu(arguments)
        return arguments

    @contextmanager
    def explain_argument_errors(self) -> Iterator[None]:
        """Name `trainer_args` in an error from the trainer, which checks some only when it uses them."""
        try:
            yield
        except (ValueError, ImportError, RuntimeError) as error:
            if not self.recipe.trainer_args:
                raise
            keys = ", ".join(self.recipe.trainer_args)
            raise TiwiziError(f"the trainer failed with {keys} set: {error}") from error

    def train(self, trainer: Trainer) -> TrainingResult:
        """Train or resume with `trainer`, and leave its model with the weights of lowest validation loss.

        A sharded model keeps its last weights: pass an unsharded one to `load_checkpoint`.
        """
        assert trainer.model is not None
        _configure_sharding(trainer)
        upcast_trainable_weights(trainer.model)
        start = self._find_resume_checkpoint(trainer)
        metadata = start.read_metadata() if start else {}
        checkpoint_callback, bar = (
            CheckpointCallback(self.checkpoints, self.hub_checkpoints, metadata.get("seconds", 0)),
            ProgressCallback(),
        )
        trainer.remove_callback(PrinterCallback)
        for callback in (
            TimeLimitCallback(self.recipe, self.start_time),
            DivergenceCallback(),
            checkpoint_callback,
        ):
            trainer.add_callback(callback)
        if start:
            # Trainer would skip the weights whose saved names differ from their loaded ones.
            self._restore_weights(trainer, start.step)
        if start and metadata["finished"]:
            # Trainer would take one more step.
            trainer.state = TrainerState.load_from_json(str(start.directory / TRAINER_STATE_NAME))
            return self._load_best_weights(trainer, metadata["seconds"])
        if trainer.accelerator.scaler is None:
            # If the run began in fp16, Trainer would give its loss scale to a scaler that is not there.
            ignore_saved_loss_scale(trainer)
        if is_main_process():
            trainer.add_callback(bar)
        try:
            trainer.train(resume_from_checkpoint=str(start.directory) if start else None)
        except torch.OutOfMemoryError:
            raise TiwiziError(f"{self.hardware.name} ran out of memory: {OUT_OF_MEMORY_HINT}") from None
        except SafetensorError as error:
            raise TiwiziError(f"a checkpoint in {self.checkpoints.directory} failed: {error}") from None
        finally:
            bar.close()
        return self._load_best_weights(trainer, checkpoint_callback.seconds)

    def _find_resume_checkpoint(self, trainer: Trainer) -> Checkpoint | None:
        if is_main_process():
            if self.hub_checkpoints:
                self.hub_checkpoints.download()
            self.checkpoints.remove_incomplete()
            if start := self.checkpoints.find_latest():
                logger.info(f"Resuming from {start.directory.name} in {self.checkpoints.directory}.")
            else:
                self.checkpoints.report_other_runs()
        trainer.accelerator.wait_for_everyone()
        return self.checkpoints.find_latest()

    def _load_best_weights(self, trainer: Trainer, seconds: float) -> TrainingResult:
        state = trainer.state
        step = state.global_step
        # A timed-out run is validated only now, so that its checkpoint equals an uninterrupted run's.
        loss = dict(_get_logged_values(state, "eval_loss")).get(step) or trainer.evaluate()["eval_loss"]
        best = self.checkpoints.get_checkpoint(state.best_global_step or step)
        if state.best_metric is not None and state.best_metric < loss and best.read_metadata():
            self._restore_weights(trainer, best.step)
            step, loss = best.step, state.best_metric
        losses = {
            "training": _get_logged_values(state, "loss"),
            "validation": _get_logged_values(state, "eval_loss"),
        }
        return TrainingResult(state.global_step, state.max_steps, step, loss, seconds, losses)

    def _restore_weights(self, trainer: Trainer, step: int) -> None:
        if not self.recipe.is_sharded:
            self.load_checkpoint(trainer.model, step)

    def load_checkpoint(self, model: Any, step: int) -> None:
        """Load the weights of `step` into `model`. `load_best_model_at_end` would need their first path."""
        directory = self.checkpoints.get_checkpoint(step).directory
        if (directory / ADAPTER_SAFE_WEIGHTS_NAME).is_file():
            model.load_adapter(directory, model.active_adapter, is_trainable=True)
            return
        saved = type(model).from_pretrained(
            directory, dtype=torch.float32, trust_remote_code=False, use_kernels=False
        )
        model.load_state_dict(saved.state_dict())

    def write_release(
        self, result: TrainingResult, write: Callable[[Path], Manifest], loss_unit: str = "nats per token"
    ) -> Manifest:
        """Write the release of `result`. `write` saves the model and returns its manifest, on rank 0 only."""
        if is_main_process():
            with create_release(self.out) as writer:
                manifest = write(writer.directory)
                fields = asdict(result) | {"hardware": str(self.hardware), "finished": result.finished}
                del fields["losses"]
                lines = {name: points for name, points in result.losses.items() if points}
                write_line_chart(
                    writer.directory / "loss.svg",
                    lines,
                    title="Loss",
                    x_label="step",
                    y_label=loss_unit,
                )
                details = manifest.details.model_copy(update={"training": TrainingSummary(**fields)})
                writer.finish(manifest.model_copy(update={"details": details, "complete": result.finished}))
            if result.finished:
                self.checkpoints.remove_finished_runs()
            else:
                reached = f"step {result.steps:,} of {result.planned_steps:,}"
                logger.info(f"Stopped by the time limit at {reached}. Run the same command again to resume.")
        if self.hardware.processes > 1:
            torch.distributed.barrier()
        if self.recipe.push_to_hub and result.finished and is_main_process():
            self._push_release()
        return read_manifest(self.out)

    def _push_release(self) -> None:
        recipe = self.recipe
        repo = recipe.hub_model_id or self.out.resolve().name
        try:
            pushed = push(self.out, repo, recipe.hub_revision, public=not recipe.hub_private_repo)
        except TiwiziError as error:
            raise TiwiziError(f"{self.out} is written, but not pushed: {error}") from None
        logger.info(f"Pushed to {pushed.url}")


def _check_schedule(arguments: TrainingArguments) -> None:
    """Build the schedule of `arguments` now, since `Trainer` would reject it only after loading the data."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=arguments.learning_rate)
    options: Any = arguments.lr_scheduler_kwargs
    get_scheduler(arguments.lr_scheduler_type, optimizer, 0, 1, dict(options or {}))


def _get_logged_values(state: TrainerState, key: str) -> list[tuple[float, float]]:
    return [(entry["step"], entry[key]) for entry in state.log_history if key in entry]


def _configure_sharding(trainer: Trainer) -> None:
    """Make FSDP and ZeRO-3 gather the weights into each checkpoint, from which the release is written."""
    state = trainer.accelerator.state
    model: Any = trainer.model
    if trainer.is_fsdp_enabled:
        state.fsdp_plugin.state_dict_config = state.fsdp_plugin.optim_state_dict_config = None
        state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    elif trainer.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3:
        if any("trainable_tokens" in name for name, _ in model.named_parameters()):
            raise TiwiziError(
                "ZeRO-3 cannot gather the token embeddings that LoRA trains: use stage 2, or use_peft false"
            )
        zero_config = state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero_config["stage3_gather_16bit_weights_on_model_save"] = True
