from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import training_memory
from benchmarks.gpu_inputs import BASES, RECIPE_BASES
from tiwizi.errors import TiwiziError
from tiwizi.recipes import load_recipe
from tiwizi.training.adapters.model import add_adapter
from tiwizi.training.adapters.recipes import AdaptRecipe
from tiwizi.training.core import execution
from tiwizi.training.core.execution import choose_hardware, upcast_trainable_weights
from tiwizi.training.core.launch import RECIPES
from tiwizi.training.core.recipe import TrainingRecipe
from tiwizi.training.core.run import TrainingRun


@pytest.fixture
def gpu(monkeypatch):
    def simulate(name, capability, flash=False, free_bytes=15e9):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, 15.8e9))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
        monkeypatch.setattr(execution, "can_compile", lambda _: True)
        monkeypatch.setattr(execution, "find_spec", lambda _: flash or None)

    return simulate


@pytest.mark.parametrize(
    ("capability", "flash", "precision", "varlen_attention"),
    [
        ((6, 0), False, "fp16", False),
        ((7, 5), True, "fp16", False),
        ((8, 0), False, "bf16", True),
        ((8, 6), True, "bf16", True),
        ((9, 0), True, "bf16", True),
    ],
)
def test_the_gpu_generation_decides_precision_and_attention(
    gpu, capability, flash, precision, varlen_attention
):
    gpu("GPU", capability, flash)
    chosen = choose_hardware()
    assert (chosen.device, chosen.precision, chosen.attention) == ("cuda", precision, "sdpa")
    assert not chosen.varlen_attention
    if varlen_attention:
        assert choose_hardware(attention="varlen").varlen_attention
    else:
        with pytest.raises(TiwiziError, match="needs an Ampere"):
            choose_hardware(attention="varlen")


def test_a_t4_that_claims_bf16_gets_fp16_with_bf16_stated_off(gpu, tmp_path):
    gpu("Tesla T4", (7, 5))
    run = TrainingRun(TrainingRecipe(), tmp_path / "out", [])
    given = run.make_arguments(lambda **settings: SimpleNamespace(n_gpu=1, **settings), make_execution())
    assert (given.fp16, given.bf16, given.use_cpu) == (True, False, False)
    with pytest.raises(TiwiziError, match="Tesla T4 has no fast bf16"):
        choose_hardware("bf16")
    with pytest.raises(TiwiziError, match="needs an Ampere"):
        choose_hardware(attention="flash_attention_2")


@pytest.mark.parametrize("name", [path.stem for path in sorted(RECIPES.glob("*/*.yaml"))])
def test_the_memory_formula_fits_every_recipe_on_a_t4_without_more_checkpointing(gpu, name):
    recipe = training_memory.load_built_in_recipe(name)
    model, is_tuning = training_memory.create_skeleton(name, recipe), name in RECIPE_BASES
    gpu("Tesla T4", (7, 5))
    chosen = execution.choose_execution(
        recipe, model, None, quantized=is_tuning and recipe.load_in_4bit, chunked_loss=is_tuning
    )
    assert chosen.peak_bytes < 12e9
    assert bool(chosen.checkpointed_layers) == is_tuning


@pytest.mark.parametrize(
    ("name", "checkpointing"), [("kab-36m", False), ("kab-adapt", True), ("fa-qlora", False)]
)
def test_the_memory_formula_is_within_15_percent_of_a_simulated_run(name, checkpointing, monkeypatch):
    for base, (model_type, _, *shape) in list(BASES.items()):
        monkeypatch.setitem(BASES, base, (model_type, 4, *shape))
    recipe = training_memory.load_built_in_recipe(name, gradient_checkpointing=checkpointing)
    sizes = training_memory.compare_memory(training_memory.create_skeleton(name, recipe), recipe)
    assert sizes["estimated"] == pytest.approx(sizes["simulated"], rel=0.15)


def test_the_memory_estimate_is_above_the_peak_measured_on_smollm2():
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    model = make_meta_model(AdaptRecipe(), "llama", 49_152, 30, 576, 1536, **shape)
    assert 2.9e9 < make_execution(AdaptRecipe(), model).peak_bytes < 3.6e9


def make_meta_model(recipe, kind, rows, layers, width, inner, **shape):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, vocab_size=rows, **sizes, **shape)
        )
        names = SimpleNamespace(embedding_names=["model.embed_tokens.weight"])
        return add_adapter(model, names, recipe, list(range(recipe.add_tokens)))


def make_execution(recipe=None, model=None, steps=1000):
    recipe = recipe or AdaptRecipe()
    model = model or make_meta_model(recipe, "llama", 300, 2, 64, 128)
    return execution.choose_execution(recipe, model, steps, quantized=recipe.load_in_4bit, chunked_loss=True)


def test_less_free_memory_checkpoints_more_layers_unless_the_recipe_decides(gpu):
    recipe = load_recipe(AdaptRecipe, RECIPES / "adapt/kab-adapt.yaml", {"gradient_checkpointing": "auto"})
    model = make_meta_model(
        recipe, "qwen3", 159_936, 28, 2048, 6144, num_attention_heads=16, tie_word_embeddings=True
    )
    counts = []
    for free_bytes in (15e9, 12e9, 6e9):
        gpu("Tesla T4", (7, 5), free_bytes=free_bytes)
        counts.append(make_execution(recipe, model).checkpointed_layers)
    assert counts[0] < counts[1] < counts[2] == 28
    disabled = recipe.model_copy(update={"gradient_checkpointing": False})
    assert make_execution(disabled, model).checkpointed_layers == 0


def test_auto_compiles_only_long_gpu_runs(gpu, monkeypatch):
    gpu("Tesla T4", (7, 5))
    recipe = AdaptRecipe(torch_compile="auto")
    assert make_execution(recipe).compiled and not make_execution(recipe, steps=100).compiled
    assert not make_execution(AdaptRecipe()).compiled
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert not make_execution(recipe).compiled


def test_fp32_on_a_new_gpu_does_without_flash_attention(gpu):
    gpu("A100", (8, 0), flash=True)
    with pytest.raises(TiwiziError, match="16 bits"):
        choose_hardware("fp32", "varlen")


def test_a_cpu_run_is_fp32_even_under_trl_defaults(monkeypatch, tmp_path):
    from trl import SFTConfig

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    arguments = TrainingRun(TrainingRecipe(), tmp_path / "out", []).make_arguments(
        SFTConfig, make_execution()
    )
    assert (arguments.bf16, arguments.fp16, arguments.logging_nan_inf_filter) == (False, False, False)
    assert arguments.mixed_precision == "no" and not arguments.activation_checkpointing


def test_trainable_weights_become_fp32_and_frozen_ones_stay():
    layer = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    layer.weight.requires_grad_(False)
    upcast_trainable_weights(layer)
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.bfloat16, torch.float32)
