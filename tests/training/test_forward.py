"""The custom forward passes give the same loss and gradients as the library's."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments
from trl import SFTConfig

from tests.support.bases import create_base_tokenizer, write_base
from tests.support.tiny_model import generate_sentences
from tiwizi.lineage import load_model, open_lineage
from tiwizi.training.adapters import trainer
from tiwizi.training.adapters.documents import tokenize_documents
from tiwizi.training.adapters.model import add_adapter, load_base_model
from tiwizi.training.adapters.recipes import SftRecipe
from tiwizi.training.adapters.trainer import TRL_SETTINGS, Example, PackedTrainer, pack_examples
from tiwizi.training.core import decoder, memory
from tiwizi.training.core.decoder import IGNORE_INDEX
from tiwizi.training.core.execution import choose_execution, choose_hardware
from tiwizi.training.scratch.recipes import PretrainRecipe
from tiwizi.training.scratch.trainer import PretrainTrainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAX_RELATIVE_ERROR = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.1}
T4_KEYS = {"precision": "fp16", "attn_implementation": "sdpa"}


def measure_relative_error(actual, expected):
    actual, expected = (torch.cat([part.float().flatten() for part in parts]) for parts in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def get_trained_weights(model):
    return [
        weight for name, weight in model.named_parameters() if weight.requires_grad and "vision" not in name
    ]


def check_packed_forward(directory, model_type, base_options, keys):
    tokenizer = create_base_tokenizer()
    lineage = open_lineage(str(write_base(directory, model_type, **base_options)))
    recipe = SftRecipe(
        **{"lora_r": 8, "max_length": 256, "per_device_train_batch_size": 3, "precision": "fp32"} | keys
    )
    trained_ids = sorted(set(tokenizer.encode(" aɣrum")))
    reference, model = (
        add_adapter(
            load_base_model(lineage, recipe, choose_hardware(precision), directory),
            lineage,
            recipe,
            trained_ids,
        )
        for precision in ("fp32", recipe.precision)
    )
    for expected, weight in zip(get_trained_weights(reference), get_trained_weights(model), strict=True):
        weight.data = expected.data.normal_(std=0.1).clone()

    examples = list(
        tokenize_documents(tokenizer, [[*generate_sentences(8), " ".join(generate_sentences(4))]], 256)
    )
    inputs, targets = examples[0]
    examples[0] = Example(
        inputs, np.where(np.arange(len(inputs)) < 5, IGNORE_INDEX, targets).astype(np.int32)
    )
    logits = [
        reference.eval()(input_ids=torch.tensor(inputs, device=DEVICE)[None]).logits[0]
        for inputs, _ in examples
    ]
    targets = torch.tensor(np.concatenate([example.targets for example in examples]), device=DEVICE)
    expected_loss = cross_entropy(torch.cat(logits), targets.long())
    expected_gradients = torch.autograd.grad(expected_loss, get_trained_weights(reference))

    rows, execution = pack_examples(examples, 256, 0), choose_execution(recipe, model, 1)
    arguments = SFTConfig(
        directory, use_cpu=DEVICE == "cpu", bf16=False, activation_checkpointing=False, **TRL_SETTINGS
    )
    trainer = PackedTrainer(model, arguments, tokenizer, rows, rows, 0.1, execution)
    batch = {
        name: value.to(DEVICE) if torch.is_tensor(value) else value
        for name, value in trainer.data_collator(rows.to_list()).items()
    }
    with torch.autocast(DEVICE, execution.hardware.compute_dtype, enabled=recipe.precision != "fp32"):
        loss = trainer.compute_loss(model.train(model_type != "gpt2"), batch)
    gradients = [gradient / 256 for gradient in torch.autograd.grad(loss * 256, get_trained_weights(model))]

    tolerance = MAX_RELATIVE_ERROR[recipe.precision]
    assert loss.item() == pytest.approx(expected_loss.item(), rel=tolerance / 10)
    assert measure_relative_error(gradients, expected_gradients) < tolerance
    return execution


@pytest.mark.parametrize(
    ("model_type", "base_options", "keys", "custom_forward"),
    [
        ("qwen3", {}, {}, True),
        ("qwen3", {}, {"gradient_checkpointing": True}, True),
        ("qwen3", {}, {"use_peft": False}, True),
        ("qwen3", {}, {"attn_implementation": "eager"}, False),
        ("qwen2", {"tied": False}, {}, True),
        ("qwen2", {"tied": False}, {"use_peft": False}, True),
        ("llama", {}, {"load_in_4bit": True}, True),
        ("smollm3", {"no_rope_layer_interval": 2}, {}, True),
        ("mistral", {}, {}, True),
        ("mistral", {"sliding_window": 8}, {}, False),
        ("gemma2", {}, {}, False),
        ("gemma3", {}, {}, False),
        ("gpt2", {}, {}, False),
    ],
)
def test_packed_loss_and_gradients_equal_those_of_separate_examples(
    model_type, base_options, keys, custom_forward, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "MAX_CPU_CHUNK_LOGITS", 20_000)
    assert check_packed_forward(tmp_path, model_type, base_options, keys).custom_forward == custom_forward


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_inputs_stay_in_16_bits_under_autocast(checkpointing, tmp_path, monkeypatch):
    monkeypatch.setattr("tiwizi.training.core.execution.list_fast_precisions", lambda: ["fp16", "fp32"])
    dtypes = set()

    def record_dtype(module, inputs):
        is_lora_down = isinstance(module, torch.nn.Linear) and module.out_features == 8
        if is_lora_down and torch.is_autocast_enabled(DEVICE):
            dtypes.add(inputs[0].dtype)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_dtype):
        check_packed_forward(tmp_path, "qwen3", {}, T4_KEYS | {"gradient_checkpointing": checkpointing})
    assert dtypes == {torch.float16}


def test_padding_to_the_compiled_shape_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MAX_CPU_CHUNK_LOGITS", 20_000)
    with torch.compiler.set_stance("force_eager"):
        assert check_packed_forward(tmp_path, "qwen3", {}, {"torch_compile": True}).compiled


@needs_gpu
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen3", T4_KEYS),
        ("qwen2", T4_KEYS | {"load_in_4bit": True, "gradient_checkpointing": True}),
        ("qwen3", {"precision": "bf16", "attn_implementation": "varlen", "gradient_checkpointing": True}),
        ("qwen2", {"precision": "bf16", "attn_implementation": "varlen", "load_in_4bit": True}),
    ],
)
def test_compiled_16_bit_gradients_agree_with_fp32(model_type, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "GPU_BLOCK_TOKENS", 96)
    monkeypatch.setattr(memory, "MAX_GPU_CHUNK_LOGITS", 20_000)
    assert check_packed_forward(tmp_path, model_type, {}, keys | {"torch_compile": True}).compiled


def test_the_chunked_loss_works_on_16_bit_weights_under_a_loss_scale():
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(16, 50, bias=False), torch.randn(9, 16), torch.randint(50, (9,))
    ids = torch.tensor([3, 49])
    expected = cross_entropy(head(hidden), targets, reduction="sum")
    (gradient,) = torch.autograd.grad(expected, head.weight)
    rows = head.weight[ids].detach().requires_grad_()

    with torch.autocast("cpu", torch.float16):
        embeddings = trainer.TokenEmbeddings(head.half().requires_grad_(False), ids, rows)
        loss = trainer.sum_cross_entropy(embeddings, hidden.half().requires_grad_(), targets)
    (loss * 1024).backward()

    torch.testing.assert_close(loss, expected, atol=0.02, rtol=0)
    torch.testing.assert_close(rows.grad / 1024, gradient[ids], atol=0.005, rtol=0)


def make_pretrain_trainer(directory, **keys):
    model = load_model(open_lineage(str(write_base(directory, "llama"))), device=DEVICE)
    reference = copy.deepcopy(model)
    recipe = PretrainRecipe(precision="fp32", **keys)
    arguments = TrainingArguments(directory, use_cpu=DEVICE == "cpu")
    trainer = PretrainTrainer(model, arguments, choose_execution(recipe, model, 1), recipe.residual_dropout)
    trainer.current_gradient_accumulation_steps = 1
    return trainer, reference


@pytest.mark.parametrize(
    "keys", [{}, {"gradient_checkpointing": True}, pytest.param({"torch_compile": True}, marks=needs_gpu)]
)
def test_pretraining_steps_give_the_gradients_of_the_library(keys, tmp_path):
    trainer, reference = make_pretrain_trainer(tmp_path, **keys)
    for _ in range(2):  # A CUDA graph must follow its new input.
        tokens = torch.randint(300, (4, 24), device=DEVICE)
        expected_loss = reference(tokens, labels=tokens).loss
        expected_gradients = torch.autograd.grad(expected_loss, list(reference.parameters()))
        trainer.model.zero_grad()
        loss = trainer.training_step(trainer.model, {"input_ids": tokens, "labels": tokens})
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
        gradients = [weight.grad for weight in trainer.model.parameters()]
        assert measure_relative_error(gradients, expected_gradients) < 1e-4
    assert trainer.use_cuda_graph == ("torch_compile" in keys)


def test_residual_dropout_applies_in_training_only(tmp_path):
    trainer, reference = make_pretrain_trainer(tmp_path, residual_dropout=0.5)
    tokens = torch.randint(300, (4, 24), device=DEVICE)
    batch = {"input_ids": tokens, "labels": tokens}
    assert len({trainer.model.train()(**batch)["loss"].item() for _ in range(3)}) == 3
    assert trainer.model.eval()(**batch).loss == reference(**batch).loss
