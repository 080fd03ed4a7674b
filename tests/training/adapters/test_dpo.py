"""`dpo`, from preference pairs to a release."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.support.bases import build_chat, create_base_tokenizer, publish_base, write_base
from tests.support.tiny_model import generate_sentences
from tests.support.tuning import QUICK, assert_same_logits, run_dpo, run_sft, write_records
from tiwizi import DpoRecipe, dpo, plan_dpo
from tiwizi.errors import TiwiziError
from tiwizi.training.adapters import preferences
from tiwizi.training.adapters.chats import CHATML

PAIRS = [
    {"prompt": f"{index} {sentence}", "chosen": "Ala.", "rejected": "No."}
    for index, sentence in enumerate(generate_sentences(100))
]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS)


@pytest.fixture(scope="module")
def chat_base(tmp_path_factory):
    tokenizer = create_base_tokenizer()
    tokenizer.chat_template = CHATML
    return write_base(tmp_path_factory.mktemp("chat_base"), tokenizer=tokenizer)


def test_held_out_accuracy_rises_and_the_adapter_contains_the_earlier_one(
    hub, base, chats, pairs, trained, cli, tmp_path
):
    run_sft(publish_base(hub, base), chats, tmp_path / "sft", max_steps=2, add_tokens=10)
    out = tmp_path / "dpo"
    manifest = run_dpo(
        tmp_path / "sft", pairs, out, max_steps=12, eval_steps=12, beta=0.01, validation_tokens=999
    )

    scores = manifest.scores
    assert scores["base_preference_accuracy"] < 0.5 < scores["preference_accuracy"]
    assert scores["reward_accuracy"] == 1
    assert (manifest.details["adapters"], manifest.details["chats"]) == (2, {"complete": 24})
    assert_same_logits(out, trained[1], AutoPeftModelForCausalLM.from_pretrained(out))
    assert "tuned by DPO on the preference pairs of" in (out / "README.md").read_text()
    assert cli("merge", out, "--out", tmp_path / "merged").code == 0
    assert "apply_chat_template" in (tmp_path / "merged" / "README.md").read_text()


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_resumed_run_keeps_its_reference_and_ends_on_the_same_weights(use_peft, chat_base, pairs, tmp_path):
    keys = {"use_peft": use_peft, "max_steps": 3, "warmup_steps": 0}
    uninterrupted = run_dpo(chat_base, pairs, tmp_path / "uninterrupted", **keys)
    stopped = run_dpo(chat_base, pairs, tmp_path / "parts", time_limit=1e-6, **keys)
    resumed = run_dpo(chat_base, pairs, tmp_path / "parts", **keys)

    assert (stopped.complete, resumed.complete) == (False, True)
    assert resumed.files["model.safetensors"] == uninterrupted.files["model.safetensors"]
    assert resumed.scores == uninterrupted.scores


def test_trl_gets_the_served_prompt_and_each_answer_with_its_stop_token(chat_base, monkeypatch, tmp_path):
    prompt = build_chat("Acu?", "Ala.", "Amek?")
    rows = [
        {"chosen": [*prompt, *build_chat("", "Ih.")[1:]], "rejected": [*prompt, *build_chat("", "No.")[1:]]},
        *PAIRS[:1],
    ]
    monkeypatch.setattr(preferences, "train_on_pairs", lambda *arguments: arguments[-1])
    path = write_records(tmp_path / "implicit.jsonl", rows)
    data = dpo(DpoRecipe(model_name_or_path=chat_base, dataset_name=path), tmp_path / "out")

    (row,) = preferences.create_pair_dataset(data.train)
    tokenizer, model = data.base_model.tokenizer, AutoModelForCausalLM.from_pretrained(chat_base)
    assert row["prompt_ids"] == tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode([row["chosen_ids"], row["rejected_ids"]]) == ["Ih.<|im_end|>", "No.<|im_end|>"]
    chosen, rejected = (
        -len(answer)
        * model(
            input_ids=torch.tensor([row["prompt_ids"] + answer]),
            labels=torch.tensor([[-100] * len(row["prompt_ids"]) + answer]),
        ).loss.item()
        for answer in (row["chosen_ids"], row["rejected_ids"])
    )
    assert preferences.score_pairs(model, data.train) == pytest.approx([chosen - rejected], abs=1e-4)


def test_unusable_pairs_are_counted_and_a_held_out_prompt_is_not_trained_on(chat_base, tmp_path):
    rows = [
        {"prompt": "Acu?", "chosen": "Ih.", "rejected": "Ih. "},
        {"prompt": "Amek?", "chosen": "Ih.", "rejected": "No. " * 99},
        {"prompt": "Acu? " * 99, "chosen": "Ih.", "rejected": "No."},
        {"instruction": "Acu?", "output": "Ih."},
        *PAIRS[:4],
        PAIRS[3] | {"rejected": "Ih."},
    ]
    path = write_records(tmp_path / "pairs.jsonl", rows)

    plan = plan_dpo(DpoRecipe(model_name_or_path=chat_base, dataset_name=path, **QUICK))

    assert set(plan.metadata["Pairs"].split("; ")) == {
        "3 complete",
        "1 truncated",
        "1 dropped: the prompt fills max_length",
        "1 dropped: the two answers are equal within max_length",
        "1 dropped: not a preference pair",
    }


def test_a_base_model_and_a_dataset_without_pairs_are_rejected(base, chat_base, chats, pairs, tmp_path):
    with pytest.raises(TiwiziError, match="run 'tiwizi sft' first"):
        run_dpo(base, pairs, tmp_path / "out")
    with pytest.raises(TiwiziError, match="no row with both 'chosen' and 'rejected'"):
        run_dpo(chat_base, chats, tmp_path / "out")
    with pytest.raises(TiwiziError, match="failed with loss_type set: Unknown loss type: sigmod"):
        run_dpo(chat_base, pairs, tmp_path / "out", loss_type=["sigmod"])
