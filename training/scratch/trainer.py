"""The pretraining trainer, its CUDA graph and its default optimizer, Muon."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad
from transformers import Trainer, TrainingArguments

from tiwizi.errors import TiwiziError
from tiwizi.training.core.decoder import IGNORE_INDEX, DecoderForward, attend_causally, compile_region
from tiwizi.training.core.execution import Execution, choose_execution
from tiwizi.training.core.run import TrainingRun
from tiwizi.training.scratch.recipes import PretrainRecipe
from tiwizi.training.scratch.setup import PretrainingSetup

GRAPH_WARMUP_STEPS = 2


class PretrainTrainer(Trainer):
    """Trains `model` on full windows of tokens, in the way that `execution` states."""

    def __init__(
        self,
        model: Any,
        arguments: TrainingArguments,
        execution: Execution,
        residual_dropout: float,
        **options: Any,
    ) -> None:
        super().__init__(model, arguments, **options)
        if execution.custom_forward:
            _add_training_forward(model, execution, residual_dropout)
        # A small model's kernels finish faster than Python launches them. A graph overwrites its gradients,
        # and bypasses DDP's hooks.
        self.use_cuda_graph = (
            execution.custom_forward
            and execution.compiled
            and not execution.checkpointed_layers
            and arguments.device.type == "cuda"
            and arguments.world_size == arguments.gradient_accumulation_steps == 1
        )
        self.graphed_step: GraphedStep | None = None

    def floating_point_ops(self, inputs: Any) -> int:
        """Skip the trainer's FLOP count, which visits every parameter for every batch."""
        return 0

    def training_step(
        self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        if not self.use_cuda_graph:
            return super().training_step(model, inputs, num_items_in_batch)
        if not model.training:
            model.train()
        if self.graphed_step is None:
            self.graphed_step = GraphedStep(
                lambda input_ids: model(input_ids=input_ids, labels=input_ids)["loss"],
                list(model.parameters()),
                inputs["input_ids"],
            )
        return self.graphed_step.replay(inputs["input_ids"], self.accelerator.scaler)


class GraphedStep:
    """The forward and backward pass of `compute_loss`, captured for batches shaped like `input_ids`."""

    def __init__(
        self,
        compute_loss: Callable[[torch.Tensor], torch.Tensor],
        weights: Sequence[torch.Tensor],
        input_ids: torch.Tensor,
    ) -> None:
        self.weights, self.input_ids = weights, input_ids.clone()
        self.one = torch.ones((), device=input_ids.device)
        self.loss_scale = self.one.clone()

        def run_step() -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
            loss = compute_loss(self.input_ids)
            return loss.detach(), torch.autograd.grad(loss * self.loss_scale, weights)

        # Compilation and autotuning synchronize, which a capture forbids, so they run first.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(GRAPH_WARMUP_STEPS):
                run_step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.loss, self.gradients = run_step()

    def replay(self, input_ids: torch.Tensor, scaler: torch.amp.GradScaler | None) -> torch.Tensor:
        """Set the weights' gradients for `input_ids`, multiplied by `scaler`'s scale, and return the loss."""
        self.input_ids.copy_(input_ids)
        if scaler is not None:
            self.loss_scale.copy_(scaler.scale(self.one))
        self.graph.replay()
        for weight, gradient in zip(self.weights, self.gradients, strict=True):
            weight.grad = gradient
        return self.loss.clone()


def _add_training_forward(model: Any, execution: Execution, residual_dropout: float) -> None:
    """Replace `model`'s forward pass in training mode. Evaluation keeps the library's."""
    original_forward = model.forward
    decoder = model.base_model
    run_decoder = DecoderForward(decoder, execution.compiled, execution.checkpointed_layers, residual_dropout)
    attend = partial(attend_causally, dropout=model.config.attention_dropout)
    sum_loss = compile_region(_sum_loss, execution.compiled)

    @wraps(original_forward)
    def forward(*arguments: Any, **batch: Any) -> Any:
        if not (model.training and "labels" in batch):
            return original_forward(*arguments, **batch)
        input_ids, targets = batch["input_ids"], batch["labels"][:, 1:]
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        hidden = run_decoder(decoder.embed_tokens(input_ids), position_ids, attend)
        loss = sum_loss(decoder.norm, model.lm_head, hidden, pad(targets, (0, 1), value=IGNORE_INDEX))
        target_count = batch.get("num_items_in_batch")
        return {"loss": loss / (targets.numel() if target_count is None else target_count)}

    model.forward = forward


def _sum_loss(norm: Any, head: Any, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    logits = head(norm(hidden)).flatten(0, 1).float()
    return cross_entropy(logits, targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")


MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Five is usual. In a narrow model on a CPU they are a fifth of a step, and three learn as well.
ITERATIONS, NARROW_ITERATIONS, MAX_NARROW_WIDTH = 5, 3, 192
ADAMW_STEP_SIZE = 0.2


def orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Return `matrices` with the same singular vectors, and singular values near 1, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    result: torch.Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if result.is_cuda:
        result = result.half()  # Every entry is now at most about 1.
    for _ in range(NARROW_ITERATIONS if result.shape[1] <= MAX_NARROW_WIDTH else ITERATIONS):
        gram = result @ result.mT
        result = torch.baddbmm(result, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result.to(matrices.dtype)


class Muon(torch.optim.AdamW):
    """Muon for `model`'s layer matrices, and AdamW for its embeddings and norms.

    `torch.optim.Muon` works in bf16, which a T4 and most CPUs only emulate, one matrix at a time. The method
    is Keller Jordan's; the step size is Moonshot's, which matches that of AdamW.
    """

    def __init__(self, model: Any, recipe: PretrainRecipe) -> None:
        embedding_ids = {
            id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)
        }
        embedding_ids.add(id(model.get_output_embeddings().weight))
        weights = list(model.parameters())
        rate = recipe.learning_rate * recipe.embedding_rate_factor
        groups: list[dict[str, Any]] = [
            {
                "params": [
                    weight for weight in weights if weight.ndim == 2 and id(weight) not in embedding_ids
                ]
            },
            {"params": [weight for weight in weights if id(weight) in embedding_ids], "lr": rate},
            {"params": [weight for weight in weights if weight.ndim < 2], "lr": rate, "weight_decay": 0.0},
        ]
        betas = (recipe.adam_beta1, recipe.adam_beta2)
        # Given `fused` as an argument, AdamW would tell the fp16 scaler to leave overflowed steps to `step`.
        groups = [group | {"fused": True} for group in groups]
        super().__init__(groups, recipe.learning_rate, betas, weight_decay=recipe.weight_decay)

    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        with torch.no_grad():
            for shape, weights in by_shape.items():
                gradients = [weight.grad for weight in weights]
                momenta = [self._get_momentum(weight) for weight in weights]
                torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
                torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov momentum
                updates = orthogonalize(torch.stack(gradients)).contiguous()
                step_size = group["lr"] * ADAMW_STEP_SIZE * max(shape) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, updates.unbind(), alpha=-step_size)
                for weight in weights:
                    weight.grad = None  # AdamW skips a weight that has no gradient.
        return super().step(closure)

    def _get_momentum(self, weight: torch.Tensor) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            # AdamW expects a `step` in every state that it loads.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum: torch.Tensor = state["momentum"]
        return momentum


def make_trainer(setup: PretrainingSetup, run: TrainingRun, model: Any) -> Trainer:
    """Return the trainer of `model` for `run`, on the windows of `setup`."""
    recipe = setup.recipe
    muon = recipe.optim == "muon"
    execution = choose_execution(recipe, model, setup.steps)
    if recipe.residual_dropout and not execution.custom_forward:
        raise TiwiziError("residual_dropout needs a Llama-style model and sdpa attention; use dropout")
    arguments = run.make_arguments(
        TrainingArguments,
        execution,
        max_steps=setup.steps,
        # The windows come shuffled, with the replayed ones spread evenly among them.
        train_sampling_strategy="sequential",
        optim="adamw_torch" if muon else recipe.optim,
    )
    model.to(arguments.device)
    return PretrainTrainer(
        model,
        arguments,
        execution,
        recipe.residual_dropout,
        train_dataset=setup.make_training_windows(),
        eval_dataset=setup.make_validation_windows(),
        optimizers=(Muon(model, recipe) if muon else None, None),
    )
