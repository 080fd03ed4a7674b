"""Each family, with its real chat template, in llama.cpp and on the chat page's engine."""

import subprocess
import sys
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AddedToken, AutoConfig, AutoModelForCausalLM

from tests.evaluation.test_eval import load_runtime
from tests.support.bases import (
    build_chat,
    create_family_tokenizer,
    train_sentencepiece_bpe,
    write_chats,
    write_family_model,
)
from tests.support.chat_model import build_byte_level_tokenizer, build_random_model, save_model
from tests.support.tiny_model import generate_sentences
from tests.support.tuning import run_sft
from tests.training.export.test_stage import assert_same_logits
from tiwizi import GgufRecipe, export_gguf
from tiwizi.spaces.engine import Engine, Sampling, load_llama
from tiwizi.training.export.families import find_export_error, get_context_length

SYSTEM_PROMPT = 'You are "Tiziri" {{ 1 }}.\nAzul \\ می\u200cروم'
LINEAR_GLOBAL_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def randomize_constants(directory):
    """Some weights are initialized to 1, which would hide their loss or a wrong order."""
    weights = load_file(directory / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("layer_scalar", "dt_bias")):
            weights[name] = weight * torch.empty_like(weight).uniform_(0.5, 1.5)
        if name.endswith("q_norm.weight") and directory.name == "gemma4":
            weights[name] = weight / 6  # Gemma 4 has no other attention scale.
    save_file(weights, directory / "changed")
    (directory / "changed").replace(directory / "model.safetensors")


def generate_text(engine, prompt):
    reply = engine.submit(prompt, Sampling(temperature=0, repeat_penalty=1, max_tokens=8))
    reply.future.result()
    return reply.text


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3", {"query_pre_attn_scalar": 8}),
        ("gemma3_text", {"rope_parameters": LINEAR_GLOBAL_ROPE}),
        ("gemma4", {}),
        ("mistral", {}),
        ("smollm3", {}),
        ("cohere2", {}),
        ("qwen3_5", {}),
    ],
)
def test_a_family_is_exported_and_chats(tmp_path, model_type, settings):
    directory = write_family_model(tmp_path / model_type, model_type, **settings)
    randomize_constants(directory)
    recipe = GgufRecipe(model=directory, quants="F16", system_prompt=SYSTEM_PROMPT)
    assert export_gguf(recipe, tmp_path / "out").details.kind == "assistant"
    path = tmp_path / f"out/{model_type}-F16.gguf"
    assert_same_logits(
        load_llama(path, 256, logits_all=True), AutoModelForCausalLM.from_pretrained(directory)
    )

    # Retry, and another user's message, roll the cache back past the sliding window or the recurrent state.
    prompt = list(range(270, 300)) * 2
    with closing(Engine(path, context=256, threads=1)) as engine:
        expected = generate_text(engine, prompt)
        assert generate_text(engine, prompt) == expected
        generate_text(engine, prompt[:40] + prompt[::-1])
        assert generate_text(engine, prompt) == expected


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral", "smollm3", "cohere2", "qwen3_5"])
def test_an_adapter_with_new_tokens_scores_the_same_as_its_gguf_file(tmp_path, family):
    chats = write_chats(
        tmp_path / "chats", [build_chat(question, "Ih.") for question in generate_sentences(20)]
    )
    settings = {"max_length": 1600 if family == "cohere2" else 300, "max_steps": 1, "warmup_steps": 0}
    base, adapter = write_family_model(tmp_path / "base", family), tmp_path / "adapter"
    run_sft(base, chats, adapter, add_tokens=20, per_device_train_batch_size=1, **settings)
    export_gguf(GgufRecipe(model=adapter, quants="F16", lang="kab"), tmp_path / "gguf")
    source, file = load_runtime(adapter), load_runtime(tmp_path / "gguf")
    texts = generate_sentences(3)
    assert file.encode_prompt(build_chat(texts[0])) == source.encode_prompt(build_chat(texts[0]))
    assert file.scorer.compute_text_bits(texts) == pytest.approx(
        source.scorer.compute_text_bits(texts), rel=0.01
    )


def test_runs_of_spaces_among_gemmas_added_tokens_decode_as_spaces(tmp_path):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    bpe = train_sentencepiece_bpe(special)
    bpe["vocab"]["▁▁"] = len(bpe["vocab"])
    bpe["merges"].append(("▁", "▁"))
    tokenizer = type(create_family_tokenizer("gemma3"))(**bpe)
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    directory = save_model(tmp_path / "model", build_random_model(tokenizer), tokenizer)
    export_gguf(GgufRecipe(model=directory, quants="F16"), tmp_path / "out")
    assert load_llama(tmp_path / "out/model-F16.gguf", 64).detokenize([bpe["vocab"]["▁▁"]]) == b"  "


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("gpt2", {}, "it is a gpt2 model"),
        ("smollm3", {"no_rope_layer_interval": 3}, "no_rope_layers"),
        ("cohere2", {"tie_word_embeddings": False}, "untied embeddings"),
        ("gemma4_text", {"enable_moe_block": True}, "mixture of experts"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
    ],
)
def test_the_reason_is_known_without_weights(model_type, settings, cause):
    config = AutoConfig.for_model(model_type, **settings)
    assert cause in find_export_error(config, build_byte_level_tokenizer())


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "mistral", "smollm3", "cohere2", "qwen3_5"])
def test_the_default_configs_are_exportable(model_type):
    assert find_export_error(AutoConfig.for_model(model_type), build_byte_level_tokenizer()) is None


def test_the_context_ends_at_a_sliding_window_that_llama_cpp_lacks():
    assert get_context_length(AutoConfig.for_model("mistral", sliding_window=512)) == 512
    assert get_context_length(AutoConfig.for_model("gemma3_text", sliding_window=512)) > 512


def test_the_check_imports_no_model_library():
    code = (
        "import sys, tiwizi.training.export.families; print({'torch', 'gguf', 'llama_cpp'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
