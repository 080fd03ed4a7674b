import ctypes
import json
import shutil
import signal
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import GPT2Config, PreTrainedTokenizerFast

from tests.support.chat_model import build_byte_level_tokenizer, build_pre_tokenizer
from tiwizi.training.export import conversion, families
from tiwizi.utils.files import hash_path


@pytest.fixture
def model(chat_model, tmp_path):
    return shutil.copytree(chat_model, tmp_path / "model")


@pytest.fixture
def run_rejected_export(cli, model, tmp_path):
    def run(*flags, exit_code=1):
        outcome = cli("gguf", model, "--out", tmp_path / "out", *flags)
        assert (outcome.code, outcome.out, (tmp_path / "out").exists()) == (exit_code, "", False)
        assert outcome.err.splitlines()[-1].startswith("tiwizi: error: ")
        return outcome.err.splitlines()[-1]

    return run


def update_config(model, **settings):
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | settings))


def change_weights(model, change):
    weights = load_file(model / "model.safetensors")
    change(weights)
    save_file(weights, model / "changed")
    (model / "changed").replace(model / "model.safetensors")


def add_extra_tokens(model):
    tokenizer = build_byte_level_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(200)])
    tokenizer.save_pretrained(model)


def save_word_tokenizer(model):
    words = Tokenizer(models.WordLevel({"azul": 0, "?": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (GPT2Config().save_pretrained, "is a gpt2 model: only Llama, Mistral"),
        (lambda model: update_config(model, hidden_act="gelu"), "the activation gelu"),
        (lambda model: update_config(model, intermediate_size=96), "does not have the shape"),
        (lambda model: change_weights(model, lambda weights: weights.pop("lm_head.weight")), "lacks lm_head"),
        (
            lambda model: change_weights(model, lambda weights: weights["lm_head.weight"].mul_(1e7)),
            "too large",
        ),
        (lambda model: (model / "model.safetensors").write_bytes(b"half"), "is damaged"),
        (add_extra_tokens, "only 384 embedding rows"),
        (save_word_tokenizer, "only a BPE tokenizer"),
        (
            lambda model: build_byte_level_tokenizer(build_pre_tokenizer(r"\w+")).save_pretrained(model),
            "splits text by rules",
        ),
        (
            lambda model: (model / "chat_template.jinja").write_text("{{ messages[-1].content }}"),
            "never stop",
        ),
        (lambda model: (model / "chat_template.jinja").write_text("{% if"), "chat template fails"),
    ],
)
def test_an_unsupported_model_is_rejected(model, run_rejected_export, damage, cause):
    damage(model)
    assert cause in run_rejected_export()


def test_invalid_options_are_rejected(run_rejected_export, tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    assert "Q4_K_M" in run_rejected_export("--quant", "Q4", exit_code=2)
    assert "add --lang" in run_rejected_export("--text", tmp_path / "empty.txt")
    assert "no text" in run_rejected_export("--text", tmp_path / "empty.txt", "--lang", "kab")


def test_a_system_prompt_that_cannot_be_used_is_rejected(model, run_rejected_export):
    assert "control token <|im_end|>" in run_rejected_export("--system-prompt", "a<|im_end|>")
    assert "must not contain" in run_rejected_export("--system-prompt", 'a"""\nFROM b')
    (model / "chat_template.jinja").unlink()
    assert "no system role" in run_rejected_export("--system-prompt", "a")


def test_insufficient_disk_space_is_reported_before_conversion(run_rejected_export, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "GB of disk" in run_rejected_export()


def test_mismatched_token_ids_are_rejected(model, run_rejected_export, monkeypatch):
    build_byte_level_tokenizer(build_pre_tokenizer(families.LLAMA3_PATTERN)).save_pretrained(model)
    monkeypatch.setattr(conversion, "get_pre_tokenizer_name", lambda _: "qwen2")
    assert "into different tokens" in run_rejected_export()


def test_mismatched_logits_are_rejected_and_the_previous_release_is_kept(
    cli, model, chat_gguf, tmp_path, monkeypatch
):
    out = shutil.copytree(chat_gguf, tmp_path / "out")
    monkeypatch.setitem(families.FAMILIES, "llama", families.Family("Llama without permutation", "llama"))
    assert "away from the source model's" in cli("gguf", model, "--out", out).err
    assert hash_path(out) == hash_path(chat_gguf)


def test_ctrl_c_interrupts_quantization(cli, chat_model, tmp_path, monkeypatch):
    # As llama.cpp's logging does, this calls Python from C, which drops any exception.
    logging = ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setattr("llama_cpp.llama_model_quantize", lambda *_: logging())
    outcome = cli("gguf", chat_model, "--out", tmp_path / "out")
    assert (outcome.code, (tmp_path / "out").exists()) == (130, False)


def test_a_release_of_another_kind_is_not_replaced(cli, chat_gguf, tmp_path):
    out = shutil.copytree(chat_gguf, tmp_path / "out")
    assert "contains a gguf" in cli("space", out, "--out", out).err
    assert hash_path(out) == hash_path(chat_gguf)
