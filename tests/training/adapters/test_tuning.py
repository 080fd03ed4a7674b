"""`adapt` and `sft`, from a recipe to a directory that others can load."""

import copy
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.bases import (
    ENGLISH,
    build_chat,
    create_base_tokenizer,
    publish_base,
    write_base,
    write_chats,
)
from tests.support.releases import write_texts
from tests.support.tiny_model import generate_sentences
from tests.support.tuning import QUICK, assert_same_logits, run_adapt, run_sft
from tiwizi.errors import TiwiziError
from tiwizi.lineage import load_model, load_tokenizer, open_lineage
from tiwizi.release import read_manifest
from tiwizi.training.adapters.chats import set_chat_template
from tiwizi.training.adapters.model import SAMPLING_DEFAULTS
from tiwizi.training.adapters.recipes import Replay, SftRecipe
from tiwizi.training.adapters.replay import ReplaySource
from tiwizi.training.sft import plan_sft


@pytest.mark.parametrize(
    ("kind", "tied"), [("qwen3", True), ("qwen2", False), ("gemma3", True), ("gpt2", True)]
)
def test_the_saved_model_is_the_trained_one_with_new_rows_changed_in_both_embeddings(
    kind, tied, corpus, trained, cli, tmp_path
):
    base = write_base(tmp_path / "base", kind, tied=tied)
    assert (
        cli("tokenizer", "extend", base, "--data", corpus, "--add", 40, "--out", tmp_path / "wide").code == 0
    )
    manifest = run_adapt(tmp_path / "wide", corpus, tmp_path / "out")

    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("wide", "out"))
    assert manifest.kind == "model"
    assert_same_logits(tmp_path / "out", trained[0], after)
    old = len(AutoTokenizer.from_pretrained(base))
    for side in ("get_input_embeddings", "get_output_embeddings"):
        changed = (getattr(before, side)().weight != getattr(after, side)().weight).any(1)
        assert not changed[:old].any()
        assert changed[old:].sum() >= 20
    assert (after.get_input_embeddings().weight is after.get_output_embeddings().weight) == tied


@pytest.mark.parametrize("tied", [True, False])
def test_a_complete_lineage_is_one_adapter_that_needs_no_ancestor_directory(
    tied, hub, corpus, chats, trained, cli, tmp_path
):
    name = publish_base(hub, write_base(tmp_path / "base", tied=tied))
    assert (
        cli("tokenizer", "extend", name, "--data", corpus, "--add", 40, "--out", tmp_path / "wide").code == 0
    )
    run_adapt(tmp_path / "wide", corpus, tmp_path / "first")
    manifest = run_sft(
        tmp_path / "first", chats, tmp_path / "second", lora_r=2, lora_target_modules=["q_proj"]
    )
    for ancestor in ("base", "wide", "first"):
        shutil.rmtree(tmp_path / ancestor)
    # The base moves on; the adapter stays with the commit that it was trained on.
    publish_base(hub, write_base(tmp_path / "later", tied=tied, hidden_size=32))

    out = tmp_path / "second"
    assert (manifest.kind, manifest.details["adapters"], manifest.metadata["base_model"]) == (
        "adapter",
        2,
        name,
    )
    assert_same_logits(out, trained[1], AutoPeftModelForCausalLM.from_pretrained(out))
    assert_same_logits(out, trained[1], load_model(open_lineage(str(out))))
    assert cli("merge", out, "--out", tmp_path / "merged").code == 0
    assert_same_logits(out, trained[1], AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    assert {source.licence for source in read_manifest(tmp_path / "merged").inputs} >= {
        "apache-2.0",
        "cc-by-4.0",
    }
    assert not [path.name for path in out.iterdir() if str(tmp_path).encode() in path.read_bytes()]


def test_a_third_party_dataset_with_tool_calls_extra_keys_and_parts_is_trained_on_and_scored(
    base, cli, tmp_path
):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    rows = [build_chat(question, "Ih.") for question in generate_sentences(20)]
    rows[0] = [rows[0][0], call, {"role": "tool", "content": "1", "name": "f"}, rows[0][1]]
    rows[1][0] |= {"content": [{"type": "text", "text": "Acu?"}], "name": "Ali"}
    (tmp_path / "theirs").mkdir()
    for split, question in (("train", "Acu?"), ("validation", "Amek?")):
        lines = [json.dumps({"messages": [*build_chat(question, "Ih."), *row]}) for row in rows]
        (tmp_path / "theirs" / f"{split}.jsonl").write_text("\n".join(lines))

    plan = plan_sft(SftRecipe(model_name_or_path=base, dataset_name=tmp_path / "theirs"))
    scored = cli("eval", base, "--lang", "kab", "--tasks", "bits", "--text", tmp_path / "theirs")

    assert plan.metadata["Conversations"] == "19 complete; 1 dropped: uses tools"
    assert "theirs validation, less 1 unusable" in scored.out


def test_the_cards_example_runs_in_a_fresh_process(hub, base, chats, tmp_path):
    run_sft(publish_base(hub, base), chats, tmp_path / "out", add_tokens=40)
    example = re.search(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text(), re.DOTALL)[1]
    example = (
        example.replace("path/to/this/directory", "out")
        + "print(model.get_input_embeddings().weight.shape[0])"
    )

    result = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)

    assert result.stdout.split()[-1:] == [str(len(create_base_tokenizer()) + 40)], result.stderr


@pytest.mark.parametrize("chat_tokens", [True, False])
def test_a_base_model_learns_to_stop_under_lora(chat_tokens, chats, tmp_path):
    base = write_base(tmp_path / "base", tied=False, tokenizer=create_base_tokenizer(chat_tokens))
    run_sft(base, chats, tmp_path / "out", max_steps=20, eval_steps=20)

    lineage = open_lineage(str(tmp_path / "out"))
    model, tokenizer = load_model(lineage), load_tokenizer(lineage)
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    prompt = tokenizer.apply_chat_template(
        build_chat("Gma yuɣ seksu."), add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, do_sample=False, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "Ih.<|im_end|>"
    assert model.generation_config.do_sample
    assert SAMPLING_DEFAULTS.items() <= model.generation_config.to_dict().items()
    assert lineage.stop_ids == [stop, create_base_tokenizer().eos_token_id]
    assert not torch.equal(
        open_lineage(str(base)).load_weight("lm_head.weight")[stop], model.lm_head.weight[stop]
    )


def test_qlora_merges_into_the_full_precision_base(hub, base, corpus, chats, trained, tmp_path):
    run_adapt(publish_base(hub, base), corpus, tmp_path / "first", add_tokens=40)
    keys = {"load_in_4bit": True, "lora_target_modules": ["q_proj"], "gradient_checkpointing": True}
    manifest = run_sft(tmp_path / "first", chats, tmp_path / "out", merge=True, **keys)

    first, merged = (open_lineage(str(tmp_path / name)) for name in ("first", "out"))
    assert trained[1].is_loaded_in_4bit
    assert manifest.details["merge_distance"] < 1e-4
    untouched, adapted = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kq")
    assert torch.equal(merged.load_weight(untouched), first.load_weight(untouched))
    change = merged.load_weight(adapted) - first.load_weight(adapted)
    assert torch.linalg.matrix_rank(change, atol=1e-5) == QUICK["lora_r"]


def test_full_tuning_saves_every_weight(base, chats, trained, tmp_path):
    run_sft(base, chats, tmp_path / "out", use_peft=False)

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_logits(tmp_path / "out", trained[0], saved)
    assert not torch.equal(saved.model.norm.weight, open_lineage(str(base)).load_weight("model.norm.weight"))
    assert saved.generation_config.eos_token_id[0] == create_base_tokenizer().convert_tokens_to_ids(
        "<|im_end|>"
    )


def test_a_resumed_run_ends_on_the_same_weights(base, corpus, tmp_path):
    keys = {"add_tokens": 40, "embedding_learning_rate": 0.003}
    uninterrupted = run_adapt(base, corpus, tmp_path / "uninterrupted", **keys)
    stopped = run_adapt(base, corpus, tmp_path / "parts", time_limit=1e-6, **keys)
    resumed = run_adapt(base, corpus, tmp_path / "parts", **keys)

    assert (stopped.complete, resumed.complete) == (False, True)
    assert resumed.files["model.safetensors"] == uninterrupted.files["model.safetensors"]


def test_accumulating_gradients_equals_a_larger_batch(base, chats, tmp_path):
    run_sft(base, chats, tmp_path / "batch", per_device_train_batch_size=2, optim="sgd", max_grad_norm=0)
    run_sft(base, chats, tmp_path / "steps", gradient_accumulation_steps=2, optim="sgd", max_grad_norm=0)

    models = [AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("batch", "steps")]
    assert_same_logits(tmp_path / "batch", *models)


def test_replay_is_mixed_by_tokens_and_propagates_its_license(hub, base, corpus, tmp_path):
    pages = [" ".join(ENGLISH[start : start + 12]) for start in range(100)]
    lines = "".join(json.dumps({"body": page}) + "\n" for page in pages)
    hub.add(
        "dataset", "maker/pages", {"train.jsonl": lines, "README.md": "---\nlicense: cc-by-nc-4.0\n---\n"}
    )
    (tmp_path / "few.txt").write_text("Le pain est bon.\n\n")
    replay = [
        {"dataset_name": "maker/pages", "column": "body", "share": 0.3},
        {"dataset_name": write_texts(tmp_path / "short", ENGLISH) and tmp_path / "short", "share": 0.1},
        {"dataset_name": tmp_path / "few.txt", "licence": "cc0", "share": 0.1},
    ]
    manifest = run_adapt(
        base, corpus, tmp_path / "out", replay=replay, max_steps=2, per_device_train_batch_size=24
    )

    own, long, short, few = manifest.details["mixture"]
    assert long["tokens"] / own["tokens"] == pytest.approx(0.3 / 0.5, abs=0.05)
    assert short["tokens"] / own["tokens"] == pytest.approx(0.1 / 0.5, abs=0.02)
    assert few["tokens"] == 4 * (len(create_base_tokenizer().encode("Le pain est bon.")) + 1)
    assert sum(part["share"] for part in manifest.details["mixture"]) == pytest.approx(1)
    assert f"{few['share']:.1%} | 10.0%" in (tmp_path / "out" / "README.md").read_text()
    assert manifest.licence == "cc-by-nc-4.0"


def test_the_card_takes_a_noncommercial_license_from_the_base(chats, tmp_path):
    manifest = run_sft(
        write_base(tmp_path / "base", "qwen2", licence="qwen-research"), chats, tmp_path / "out"
    )

    assert manifest.licence == "qwen-research"
    assert "license_name: qwen-research" in (tmp_path / "out" / "README.md").read_text()


def test_rows_that_lose_their_answer_are_counted_and_none_left_is_an_error(base, tmp_path):
    long = " ".join(generate_sentences(8))
    pairs = [(long, "Ih.")] * 10 + [("Acu?", long)] * 20 + [("Acu?", "Ih.")] * 33
    rows = [build_chat(f"{number} {question}", answer) for number, (question, answer) in enumerate(pairs)]
    manifest = run_sft(
        base,
        write_chats(tmp_path / "some", rows),
        tmp_path / "out",
        max_steps=-1,
        max_length=64,
        per_device_train_batch_size=16,
    )

    # The last three are held out.
    assert manifest.details["chats"] == {
        "dropped: the prompt fills max_length": 10,
        "truncated": 20,
        "complete": 30,
    }
    with pytest.raises(TiwiziError, match=r"no training conversation fits.*9 dropped: the prompt fills"):
        run_sft(base, write_chats(tmp_path / "none", rows[:10]), tmp_path / "empty", max_length=64)
    assert not (tmp_path / "empty").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora_target_modules", "q_proj", "v_prog"], "no projection 'v_prog'; did you mean 'v_proj'"),
        (["--load_in_4bit", "--use_peft", "false"], "4-bit weights cannot be trained"),
        (["--max_length", 10**6], "reads at most"),
        (["--chat_template", "absent.jinja"], "absent.jinja"),
    ],
)
def test_a_wrong_setting_gives_a_one_line_error(flags, cause, base, chats, cli, tmp_path):
    result = cli(
        "sft", "--model_name_or_path", base, "--dataset_name", chats, "--out", tmp_path / "out", *flags
    )

    assert result.code == (2 if "--use_peft" in flags else 1)
    assert cause in result.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_the_wrong_kind_of_input_is_named(base, corpus, chats, tmp_path):
    with pytest.raises(TiwiziError, match="nor 'messages'"):
        run_sft(base, corpus, tmp_path / "out")
    with pytest.raises(TiwiziError, match="no column 'text'"):
        run_adapt(base, chats, tmp_path / "out")
    with pytest.raises(TiwiziError, match="corpus is not a model"):
        run_adapt(corpus, corpus, tmp_path / "out")


@pytest.mark.parametrize(
    ("command", "recipe"),
    [("adapt", "kab-adapt"), ("sft", "kab-sft"), ("sft", "fa-qlora"), ("sft", "fa-qlora-apache")],
)
def test_a_dry_run_of_each_recipe_fetches_no_weights(command, recipe, hub, base, corpus, chats, cli):
    data = corpus if command == "adapt" else chats
    result = cli(
        command,
        "--config",
        recipe,
        "--model_name_or_path",
        publish_base(hub, base),
        "--dataset_name",
        data,
        "--dry-run",
    )

    assert result.code == 0, result.err
    assert "trained)" in result.out
    assert not [request for request in hub.requests if "safetensors" in str(request)]


def test_two_processes_train_one_adapter(base, corpus, tmp_path):
    flags = [f"--{key}={value}" for key, value in (QUICK | {"add_tokens": 40}).items()]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    script = ["-m", "tiwizi.training.adapt", f"--model_name_or_path={base}", f"--dataset_name={corpus}"]

    result = subprocess.run(
        [*launch, *script, *flags, f"--output_dir={tmp_path / 'out'}"], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr[-3000:]
    assert read_manifest(tmp_path / "out").details["training"]["hardware"].startswith("2 ×")


@pytest.mark.parametrize(
    "command",
    [
        "adapt --model_name_or_path {model} --dataset_name {corpus}",
        "sft --model_name_or_path {model} --dataset_name {corpus}",
        "pretrain --model_name_or_path {model} --dataset_name {corpus}",
        "tokenizer extend {model} --data {corpus}",
        "merge {model}",
    ],
)
def test_no_stage_writes_over_the_model_that_it_starts_from(command, tiny_model, corpus, cli, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")

    result = cli(*command.format(model=model, corpus=corpus).split(), "--out", model / ".." / "model")

    assert "is what this starts from" in result.err
    assert read_manifest(model) == read_manifest(tiny_model)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_template_and_a_replay_file_saved_on_windows_read_as_clean_ones(encoding, newline, tmp_path):
    template, lines = tmp_path / "chat.jinja", tmp_path / "replay.txt"
    template.write_text("{% for it in messages %}\n{{ it.content }}\n{% endfor %}\n", encoding, None, newline)
    lines.write_text("L'été est chaud.\n\nLe pain est bon.\n", encoding, None, newline)
    tokenizer = copy.deepcopy(create_base_tokenizer())

    set_chat_template(tokenizer, str(template))
    examples = ReplaySource(Replay(dataset_name=lines, share=0.1), False).tokenize(tokenizer, 64, 1000, 0)

    assert tokenizer.apply_chat_template(build_chat("Acu?", "Ih."), tokenize=False) == "Acu?\nIh.\n"
    texts = {tokenizer.decode(example.inputs[1:]) for example in examples}
    assert texts == {"L'été est chaud.", "Le pain est bon."}
