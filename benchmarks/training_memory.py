"""The peak memory of each built-in training recipe on a T4, simulated without a GPU, beside the dry run's.

    python -m benchmarks.training_memory

Two optimizer steps run in fp16 autocast on fake tensors, which have shapes and no data, with the operators
that CUDA uses for attention and dropout. Each storage goes through a model of PyTorch's caching allocator.
The comparison leaves out the weights, whose size is exact, and the CUDA context. NF4 layers are simulated
as 16-bit ones, and every optimizer but Muon as AdamW. `gpu_speed --memory` measures a real GPU.
"""

import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from benchmarks.gpu_inputs import (
    NEW_TOKEN_COUNT,
    QWEN_VOCAB_SIZE,
    RECIPE_BASES,
    STAGES,
    create_base_config,
    get_stage_name,
)
from tiwizi.recipes import load_recipe
from tiwizi.training.adapters import trainer as tuning_trainer
from tiwizi.training.adapters.model import add_adapter
from tiwizi.training.core import decoder, execution, memory
from tiwizi.training.core.launch import RECIPES
from tiwizi.training.scratch import trainer as pretraining_trainer
from tiwizi.training.scratch.recipes import PretrainRecipe
from tiwizi.training.scratch.setup import create_config, create_model

T4 = execution.Hardware("cuda", "T4", "fp16", "sdpa", varlen_attention=False, memory=15 * 10**9, processes=1)
MEBIBYTE = 1 << 20


def attend_efficiently(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    mask = attn_mask if attn_mask is None else attn_mask.expand(*query.shape[:3], -1)
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, mask, True, dropout_p, is_causal)[0]


def apply_fused_dropout(values, p=0.5, training=True, inplace=False):
    return torch.native_dropout(values, p, True)[0] if p and training else values


@contextmanager
def simulate_cuda():
    """Make tensors fake, and the code that depends on the device choose as it does on CUDA."""
    replacements = {
        "scaled_dot_product_attention": (attend_efficiently, [torch.nn.functional, decoder]),
        "dropout": (apply_fused_dropout, [torch.nn.functional, decoder]),
        "CPU_BLOCK_TOKENS": (decoder.GPU_BLOCK_TOKENS, [decoder]),
        "MAX_CPU_CHUNK_LOGITS": (memory.MAX_GPU_CHUNK_LOGITS, [memory]),
    }
    with ExitStack() as stack:
        for name, (replacement, modules) in replacements.items():
            for module in modules:
                stack.enter_context(patch.object(module, name, replacement))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def make_fake(model):
    """Replace the meta tensors of `model` with fake CPU tensors, since autocast ignores the meta device."""
    copies = {}
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor not in copies:
                    copy = torch.empty(tensor.shape, dtype=tensor.dtype)
                    is_parameter = tensors is module._parameters
                    copies[tensor] = torch.nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
                tensors[name] = copies.get(tensor)


def create_skeleton(name, recipe):
    """Return the model that the built-in recipe `name` trains, on the meta device."""
    with torch.device("meta"):
        if isinstance(recipe, PretrainRecipe):
            # A second stage has the shape of the first.
            shape = load_built_in_recipe(name.removesuffix("-chat"))
            config = create_config(shape.model_copy(update={"dropout": recipe.dropout}), shape.vocab_size, 0)
            return create_model(config, None, "sdpa")
        config = create_base_config(RECIPE_BASES[name], QWEN_VOCAB_SIZE + NEW_TOKEN_COUNT * ("kab" in name))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16)
        names = SimpleNamespace(embedding_names=["model.embed_tokens.weight"])
        model = add_adapter(model, names, recipe, list(range(recipe.add_tokens)))
        execution.upcast_trainable_weights(model)
        return model


def prepare_step(model, recipe, settings):
    """Return a function that computes the loss of one batch, and the optimizer."""
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], fused=True
    )
    if isinstance(recipe, PretrainRecipe):
        if settings.custom_forward:
            pretraining_trainer._add_training_forward(model, settings, recipe.residual_dropout)
        input_ids = torch.zeros(recipe.per_device_train_batch_size, recipe.max_length, dtype=torch.long)
        model.config.use_cache = False
        if settings.checkpointed_layers and not settings.custom_forward:
            model.activation_checkpointing_enable()
        if recipe.optim == "muon":
            optimizer = pretraining_trainer.Muon(model, recipe)
        return lambda: model(input_ids=input_ids, labels=input_ids)["loss"], optimizer
    tuning_trainer._add_packed_forward(model.get_base_model(), settings)
    random = np.random.default_rng(0)

    def compute_loss():
        # Packed rows are nearly full, and their sequences differ in length.
        token_count = round(settings.batch_tokens * random.uniform(0.9, 1))
        ends = random.choice(token_count - 1, token_count // 300, replace=False) + 1
        lengths = np.diff([0, *sorted(ends), token_count])
        row = {"input_ids": [0] * token_count, "labels": [0] * token_count, "seq_lengths": lengths}
        return model.get_base_model()(**tuning_trainer.collate_packed_rows([row]))

    return compute_loss, optimizer


class CachingAllocator:
    """PyTorch's CUDA allocator with its default settings and no memory limit, on one stream."""

    def __init__(self):
        self.free_blocks = {
            True: {},
            False: {},
        }  # For the small and the large pool, each block's size by address.
        self.reserved_bytes = self.next_address = 0

    def allocate(self, byte_count):
        """Return the best-fitting block for `byte_count`, as the arguments of `free`."""
        size = round_up(byte_count, 512)
        is_small = size <= MEBIBYTE
        pool = self.free_blocks[is_small]
        fitting = [(length, address) for address, length in pool.items() if length >= size]
        if fitting:
            length, address = min(fitting)
            del pool[address]
        else:
            length = 20 * MEBIBYTE if MEBIBYTE < size < 10 * MEBIBYTE else round_up(size, 2 * MEBIBYTE)
            address = self.next_address
            self.next_address += length + 1  # The gap keeps blocks of different segments from merging.
            self.reserved_bytes += length
        if length - size > (0 if is_small else MEBIBYTE):
            pool[address + size], length = length - size, size
        return pool, address, length

    @staticmethod
    def free(pool, address, length):
        length += pool.pop(address + length, 0)
        start = next((start for start, size in pool.items() if start + size == address), address)
        pool[start] = address - start + length


def round_up(count, multiple):
    return count + -count % multiple


class AllocationTracker(TorchDispatchMode):
    """Gives each storage that an operator creates a block of `allocator`, for as long as it lives."""

    def __init__(self, model):
        super().__init__()
        self.storages = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
        self.allocator = CachingAllocator()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **kwargs or {})
        for output in tree_leaves(outputs):
            if (
                torch.is_tensor(output)
                and output.numel()
                and (storage := output.untyped_storage()) not in self.storages
            ):
                self.storages.add(storage)
                weakref.finalize(storage, self.allocator.free, *self.allocator.allocate(storage.nbytes()))
        return outputs


def simulate_reserved_bytes(model, recipe, settings):
    """Return what two steps of the meta `model`, of at most two batches each, reserve beyond its weights."""
    with simulate_cuda():
        make_fake(model.train())
        compute_loss, optimizer = prepare_step(model, recipe, settings)
        with AllocationTracker(model) as tracker:
            for _ in range(2):
                for _ in range(min(recipe.gradient_accumulation_steps, 2)):
                    with torch.autocast("cpu", torch.float16):
                        loss = compute_loss()
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return tracker.allocator.reserved_bytes


def compare_memory(model, recipe):
    """Return the estimated and the simulated memory of `recipe` on the meta `model`, in gigabytes."""
    is_tuning = not isinstance(recipe, PretrainRecipe)
    choose = partial(execution.choose_execution, recipe, model, None, chunked_loss=is_tuning)
    with patch.object(execution, "choose_hardware", return_value=T4):
        settings, dry_run = choose(), choose(quantized=is_tuning and recipe.load_in_4bit)
    excluded_bytes = memory.PROCESS_BYTES + sum(weight.nbytes for weight in model.parameters())
    return {
        "checkpointed": settings.checkpointed_layers,
        "dry run": dry_run.peak_bytes / 1e9,
        "estimated": (settings.peak_bytes - excluded_bytes) / 1e9,
        "simulated": simulate_reserved_bytes(model, recipe, settings) / 1e9,
    }


def load_built_in_recipe(name, **keys):
    stage_name = get_stage_name(name)
    if name == "kab-36m-chat":
        keys |= {"model_name_or_path": "first-stage", "replay_dataset": "corpus"}
    return load_recipe(STAGES[stage_name][1], name, keys, [RECIPES / stage_name])


def main():
    rows = []
    for name in (path.stem for path in sorted(RECIPES.glob("*/*.yaml"))):
        for keys in ({}, {"gradient_checkpointing": name not in RECIPE_BASES}):
            recipe = load_built_in_recipe(name, **keys)
            sizes = compare_memory(create_skeleton(name, recipe), recipe)
            rows.append({"recipe": name, "is default": not keys} | sizes)
    table = pl.DataFrame(rows).with_columns(error=pl.col("estimated") / pl.col("simulated") - 1)
    with pl.Config(tbl_formatting="MARKDOWN", tbl_rows=-1, tbl_width_chars=200, float_precision=2):
        print(table)


if __name__ == "__main__":
    main()
