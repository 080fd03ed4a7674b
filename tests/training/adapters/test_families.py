"""Tuning the model families that people choose for small languages, with their real chat templates."""

from collections import Counter
from importlib.resources import files

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from trl import SFTConfig

from tests.support.bases import (
    MULTIMODAL_CONFIGS,
    build_chat,
    compute_logits,
    create_base_tokenizer,
    create_family_tokenizer,
    publish_base,
    write_base,
    write_family_model,
)
from tests.support.tiny_model import generate_sentences
from tests.support.tuning import QUICK, assert_same_logits, run_adapt, run_sft
from tiwizi import MergeRecipe, SftRecipe, merge, plan_sft
from tiwizi.lineage import load_model, open_lineage
from tiwizi.training.adapters import tuning
from tiwizi.training.adapters.chats import ChatFormat
from tiwizi.training.adapters.documents import tokenize_documents
from tiwizi.training.adapters.trainer import TRL_SETTINGS, PackedTrainer
from tiwizi.training.core.decoder import IGNORE_INDEX
from tiwizi.training.core.execution import choose_execution

STOP_TOKENS = {
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "mistral": "</s>",
    "smollm3": "<|im_end|>",
    "cohere2": "<|END_RESPONSE|>",
    "qwen3_5": "<|im_end|>",
}


@pytest.fixture(scope="module", params=STOP_TOKENS)
def family_base(request, tmp_path_factory):
    return write_family_model(tmp_path_factory.mktemp("family") / request.param, request.param)


def test_new_tokens_and_a_template_are_trained_into_an_adapter_that_merges(
    family_base, hub, chats, trained, caplog, tmp_path
):
    family, out = family_base.name, tmp_path / "out"
    keys = {"max_length": 1600 if family == "cohere2" else 300, "max_steps": 1, "warmup_steps": 0}
    manifest = run_sft(publish_base(hub, family_base), chats, out, add_tokens=20, **keys)
    merge(MergeRecipe(model=out), tmp_path / "merged")

    assert (manifest.details["stop_token"], manifest.counts["new_tokens"]) == (STOP_TOKENS[family], 20)
    assert "will reject" not in caplog.text
    assert not [name for name in open_lineage(str(out)).adapters[0].names if "vision" in name]
    assert_same_logits(out, trained[0], AutoPeftModelForCausalLM.from_pretrained(out))
    loader = AutoModelForImageTextToText if family in MULTIMODAL_CONFIGS else AutoModelForCausalLM
    assert_same_logits(out, trained[0], loader.from_pretrained(tmp_path / "merged"))


def test_no_example_of_a_batch_changes_the_loss_of_another(family_base, tmp_path):
    model, tokenizer = load_model(open_lineage(str(family_base))), create_base_tokenizer()
    recipe = SftRecipe(max_length=128, use_peft=False)
    examples = list(tokenize_documents(tokenizer, [generate_sentences(3)], 128))
    logits = torch.cat([compute_logits(model, inputs.tolist()) for inputs, _ in examples])
    targets = torch.tensor(np.concatenate([example.targets for example in examples])).long()

    is_padded = tuning.needs_padding(recipe, model.config)
    rows = tuning.arrange_rows(examples, recipe, is_padded)
    arguments = SFTConfig(tmp_path, use_cpu=True, bf16=False, **TRL_SETTINGS)
    trainer = PackedTrainer(model, arguments, tokenizer, rows, rows, 0.1, choose_execution(recipe, model, 1))
    collate = tuning.collate_padded_rows if is_padded else trainer.data_collator
    loss = trainer.compute_loss(model, collate(rows.to_list()))

    assert (len(rows), is_padded) == (1, family_base.name == "qwen3_5")
    assert loss.item() == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item(), rel=1e-5)


def test_padded_rows_keep_every_example_and_fit_max_length():
    examples = list(
        tokenize_documents(
            create_base_tokenizer(), [[*generate_sentences(40), " ".join(generate_sentences(9))]], 128
        )
    )
    rows = tuning.arrange_rows(examples, SftRecipe(max_length=128), is_padded=True)

    assert max(len(lengths) * max(lengths) for lengths in rows["seq_lengths"]) <= 128
    assert sorted(np.concatenate(list(rows["seq_lengths"]))) == sorted(len(inputs) for inputs, _ in examples)
    assert len(tuning.arrange_rows(examples, SftRecipe(packing=False), is_padded=False)) == len(examples)


def test_full_tuning_resumes_a_model_whose_weights_are_saved_under_other_names(corpus, tmp_path):
    base = write_family_model(tmp_path / "base", "qwen3_5")
    keys = {"use_peft": False, "max_steps": 2, "warmup_steps": 0, "per_device_train_batch_size": 2}
    uninterrupted = run_adapt(base, corpus, tmp_path / "uninterrupted", **keys)
    run_adapt(base, corpus, tmp_path / "parts", time_limit=1e-6, **keys)
    resumed = run_adapt(base, corpus, tmp_path / "parts", **keys)

    assert resumed.files["model.safetensors"] == uninterrupted.files["model.safetensors"]
    assert load_model(open_lineage(str(tmp_path / "parts"))).config.model_type == "qwen3_5_text"


def test_a_base_that_cannot_be_exported_is_named_before_training(chats, caplog, tmp_path):
    base = write_base(tmp_path / "base", "lfm2", layer_types=["conv", "full_attention"])
    plan_sft(SftRecipe(model_name_or_path=base, dataset_name=chats, **QUICK))

    assert "'tiwizi gguf' will reject the result: it is a lfm2 model" in caplog.text


@pytest.mark.parametrize(
    ("family", "template"),
    [("gemma4", "gemma4_v10"), ("cohere2", "cohere2"), ("qwen3_5", "qwen3_5_think"), ("mistral", "mistral")],
)
def test_an_answer_follows_the_prompt_that_is_served_and_loses_only_its_reasoning(family, template):
    tokenizer = create_family_tokenizer(family)
    tokenizer.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text()
    answer = "<think>\nHm.\n</think>\n\nIh." if family == "qwen3_5" else "Ih."
    question = build_chat("Acu?" if family != "mistral" else "Acu")
    (example,) = ChatFormat(tokenizer).tokenize([[[*question, build_chat("", answer)[1]]]], 2048, Counter())

    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, enable_thinking=False)
    assert example.inputs.tolist()[: len(prompt["input_ids"])] == prompt["input_ids"]
    targets = tokenizer.decode(example.targets[example.targets != IGNORE_INDEX])
    assert targets.split()[-1] == "Ih." + STOP_TOKENS[family]
    assert "Hm." not in tokenizer.decode(example.inputs)


def test_qlora_keeps_its_backward_pass_after_a_validation_on_a_cpu_with_avx512_bf16(
    base, chats, trained, monkeypatch, tmp_path
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    run_sft(base, chats, tmp_path / "out", load_in_4bit=True, max_steps=1)

    states = [weight.quant_state for weight in trained[0].parameters() if hasattr(weight, "quant_state")]
    assert {getattr(state, "packing_format_for_cpu", False) for state in states} == {False}
