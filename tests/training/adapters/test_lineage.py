"""Merging adapters that PEFT wrote, a weight at a time."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.bases import compute_logits, write_base
from tiwizi.errors import TiwiziError
from tiwizi.lineage import check_merge, load_model, merging, open_lineage, write_merged

IDS = [5, 80, 7, 300, 12]


def write_adapter(model, directory, **settings):
    torch.manual_seed(1)
    adapted = get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", **({"r": 4, "target_modules": "all-linear"} | settings))
    )
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    adapted.save_pretrained(directory)
    return adapted


def load_pretrained_model(directory):
    return AutoModelForCausalLM.from_pretrained(directory)


@pytest.mark.parametrize(
    ("tied", "rows", "settings"),
    [
        (
            True,
            None,
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 3}},
        ),
        (True, 400, {"trainable_token_indices": [7, 399]}),
        (False, 400, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_the_merge_gives_pefts_logits_in_memory_and_in_shards(tied, rows, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "SHARD_BYTES", 100_000)
    model = load_pretrained_model(write_base(tmp_path / "base", tied=tied))
    model.resize_token_embeddings(rows, mean_resizing=False)
    expected = compute_logits(write_adapter(model, tmp_path / "adapter", **settings), IDS)

    lineage = open_lineage(str(tmp_path / "adapter"))
    write_merged(lineage, tmp_path / "merged")

    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 2
    for merged in (load_model(lineage), load_pretrained_model(tmp_path / "merged")):
        torch.testing.assert_close(compute_logits(merged, IDS), expected, atol=1e-4, rtol=0)


def test_an_adapter_on_an_adapter_applies_both(base, tmp_path):
    first = write_adapter(load_pretrained_model(base), tmp_path / "first").merge_and_unload()
    first.name_or_path = str(tmp_path / "first")
    expected = compute_logits(write_adapter(first, tmp_path / "second", r=2), IDS)

    lineage = open_lineage(str(tmp_path / "second"))
    write_merged(lineage, tmp_path / "merged", torch.bfloat16)

    torch.testing.assert_close(compute_logits(load_model(lineage), IDS), expected, atol=1e-4, rtol=0)
    assert load_pretrained_model(tmp_path / "merged").dtype == torch.bfloat16
    assert 0 < check_merge(lineage, tmp_path / "merged") < 0.03
    with pytest.raises(TiwiziError, match="away from the adapter's"):
        check_merge(lineage, base)


def test_a_model_goes_straight_to_its_device_and_takes_no_kernels_from_the_hub(base, tmp_path):
    write_adapter(load_pretrained_model(base), tmp_path)
    model = load_model(open_lineage(str(tmp_path)), torch.float16, "meta")

    assert {(weight.device.type, weight.dtype) for weight in model.parameters()} == {("meta", torch.float16)}
    assert not model.use_kernels


def test_a_model_too_large_for_the_gpu_gives_a_one_line_error(base, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(TiwiziError, match="does not fit on the GPU"):
        load_model(open_lineage(str(base)))


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (
            lambda base, _: update_json(base / "config.json", quantization_config={"load_in_4bit": True}),
            "quantized",
        ),
        (lambda base, _: write_base(base, hidden_size=32), "does not fit its base"),
        (lambda base, _: (base / "model.safetensors").unlink(), "has no weights"),
        (lambda _, adapter: (adapter / "adapter_model.safetensors").write_text("cut"), "is damaged"),
        (lambda _, adapter: update_json(adapter / "adapter_config.json", use_dora=True), "not a plain LoRA"),
        (
            lambda _, adapter: update_json(
                adapter / "adapter_config.json", init_lora_weights="pissa_niter_4"
            ),
            "(pissa_niter_4)",
        ),
        (lambda _, adapter: (adapter / "adapter_model.safetensors").unlink(), "save the adapter again"),
        (
            lambda _, adapter: update_json(
                adapter / "adapter_config.json", base_model_name_or_path=str(adapter)
            ),
            "from itself",
        ),
        (
            lambda base, adapter: write_adapter(
                load_pretrained_model(base), adapter, modules_to_save=["lm_head"]
            ),
            "unties tied",
        ),
    ],
)
def test_what_cannot_be_merged_correctly_is_rejected(corrupt, cause, cli, tmp_path):
    base = write_base(tmp_path / "base")
    write_adapter(load_pretrained_model(base), tmp_path / "adapter")
    corrupt(base, tmp_path / "adapter")

    result = cli("merge", tmp_path / "adapter", "--out", tmp_path / "out")

    assert result.code == 1
    assert cause in result.err
    assert not (tmp_path / "out").exists()


def test_a_base_that_has_lost_a_shard_is_not_extended(base, corpus, cli, tmp_path):
    directory = shutil.copytree(base, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(directory, max_shard_size="20KB")
    lost = max(directory.glob("*.safetensors"))
    lost.unlink()

    result = cli("tokenizer", "extend", directory, "--data", corpus, "--add", 40, "--out", tmp_path / "wide")

    assert f"has no weights in {lost.name}" in result.err
    assert not (tmp_path / "wide").exists()
