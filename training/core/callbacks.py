"""Trainer callbacks for the time limit, divergence, checkpoints and the progress bar."""

import math
import time
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tiwizi.errors import TiwiziError
from tiwizi.training.core.checkpoints import Checkpoints, HubCheckpoints
from tiwizi.training.core.recipe import TrainingRecipe
from tiwizi.utils.logging import track_progress


class DivergenceError(TiwiziError):
    def __init__(self, subject: str, state: TrainerState, arguments: TrainingArguments) -> None:
        remedy = "lower learning_rate" + (", or set precision to fp32" if arguments.fp16 else "")
        super().__init__(
            f"{subject} NaN or infinite by step {state.global_step}; nothing is released: {remedy}"
        )


class TimeLimitCallback(TrainerCallback):
    """Requests periodic and final checkpoints, and stops before a step would exceed `recipe.time_limit`."""

    def __init__(self, recipe: TrainingRecipe, start_time: float) -> None:
        self.deadline = start_time + 60 * (recipe.time_limit or math.inf)
        self.interval = 60 * recipe.checkpoint_minutes
        self.last_save_time = self.step_start_time = time.monotonic()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        now = time.monotonic()
        next_step_ends, self.step_start_time = now + (now - self.step_start_time), now
        timed_out, is_save_due = next_step_ends >= self.deadline, now - self.last_save_time >= self.interval
        if args.world_size > 1:
            # Every rank must act at the same step, or the others would wait for ever.
            flags = torch.tensor([timed_out, is_save_due], dtype=torch.int32, device=args.device)
            torch.distributed.all_reduce(flags)
            timed_out, is_save_due = map(bool, flags.tolist())
        is_last_step = state.global_step >= state.max_steps
        control.should_evaluate |= is_last_step
        control.should_save |= timed_out or is_save_due or is_last_step or control.should_evaluate
        control.should_training_stop |= timed_out

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Any validated step may turn out to be the best one.
        control.should_save |= control.should_evaluate

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_start_time = time.monotonic()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.last_save_time = time.monotonic()


class DivergenceCallback(TrainerCallback):
    """Raises `DivergenceError` before a NaN can be saved. Add it after `TimeLimitCallback`."""

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        if control.should_save:
            # The logged loss sums every step since the last log, so no NaN slips between two.
            control.should_log = True
            trained = [weight for weight in context["model"].parameters() if weight.requires_grad]
            if not torch.stack([weight.isfinite().all() for weight in trained]).all():
                raise DivergenceError("the weights became", state, args)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **context: Any
    ) -> None:
        for key, subject in (("loss", "the loss"), ("eval_loss", "the validation loss")):
            if not math.isfinite(context["logs"].get(key, 0)):
                raise DivergenceError(f"{subject} became", state, args)


class CheckpointCallback(TrainerCallback):
    """Marks each checkpoint complete once every rank has written it, and uploads it to `hub_checkpoints`."""

    def __init__(
        self, checkpoints: Checkpoints, hub_checkpoints: HubCheckpoints | None, earlier_seconds: float
    ) -> None:
        self.checkpoints = checkpoints
        self.hub_checkpoints = hub_checkpoints
        self.start_time = time.monotonic() - earlier_seconds

    @property
    def seconds(self) -> float:
        """Training time, including that before any resumption."""
        return time.monotonic() - self.start_time

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.world_size > 1:
            torch.distributed.barrier()
        if state.is_world_process_zero:
            step, best = state.global_step, state.best_global_step
            self.checkpoints.add(step, best_step=best, finished=step >= state.max_steps, seconds=self.seconds)
            if self.hub_checkpoints:
                self.hub_checkpoints.upload({step, best or step})


class ProgressCallback(TrainerCallback):
    """Shows the step count and the latest losses."""

    def __init__(self) -> None:
        self.losses: dict[str, str] = {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.bar: Any = track_progress(description="training", total=state.max_steps, unit="step")
        self.bar.n = self.bar.last_print_n = self.bar.initial = state.global_step

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    def on_log(self, *_: Any, **context: Any) -> None:
        names = {"loss": "loss", "eval_loss": "validation"}
        self.losses |= {names[key]: f"{value:.3f}" for key, value in context["logs"].items() if key in names}
        self.bar.set_postfix(self.losses, refresh=False)

    def close(self) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
