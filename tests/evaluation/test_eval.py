import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from huggingface_hub import ModelCard

from tests.support.bases import create_base_tokenizer, write_base
from tests.support.chat_model import CHATML, LONG_WORD, build_byte_level_tokenizer, build_random_model
from tests.support.llm import LlmServer
from tests.support.releases import OPEN, write_dataset
from tiwizi.evaluation.answers import estimate_win_rate
from tiwizi.evaluation.benchmark import load_benchmark
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.evaluation.report import ModelResults, Report
from tiwizi.evaluation.runtime import score_reference_answers
from tiwizi.evaluation.scoring import evaluate_models, resolve_models, write_evaluation
from tiwizi.evaluation.testsets import load_builtin_prompts
from tiwizi.llm import Client, Model
from tiwizi.manifest import Input, Manifest
from tiwizi.profiles import load_profile
from tiwizi.release import create_release, read_manifest
from tiwizi.training.export.stage import GgufRecipe, export_gguf

SMALL_RUN_FLAGS = ["--limit", 4, "--max-new-tokens", 6]
PROMPTS = ["Azul", "Anida tezdeɣḍ ass-a a gma?", "D acu?"]


@pytest.fixture(scope="module")
def chat(write_model, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "chat")


def load_runtime(location, **settings):
    (resolved,) = resolve_models([str(location)])
    return resolved.load_runtime(EvalRecipe(models=[location], max_new_tokens=8, **settings))


def test_eval_writes_scores_updates_cards_and_caches_results(cli, write_model, make_model, tmp_path):
    models = write_model(tmp_path / "a"), write_model(tmp_path / "b", make_model(1), template=None)
    (tmp_path / "x.kab").write_text("Yeɣra adlis.\n" * 5, encoding="utf-8")
    (tmp_path / "x.eng").write_text("He read a book.\n" * 5)
    command = [
        "eval",
        *models,
        "--parallel",
        tmp_path / "x.kab",
        tmp_path / "x.eng",
        *SMALL_RUN_FLAGS,
        "--out",
        tmp_path / "out",
    ]
    before = read_manifest(models[0]).content_hash
    first = cli(*command)
    assert first.code == 0, first.err
    assert re.match(r"\| Metric +\| Data +\| a +\| b +\|", first.out)
    scores = json.loads((tmp_path / "out/scores.json").read_text(encoding="utf-8"))["scores"]
    first_scores = [score for score in scores if score["model"] == "a"]
    assert {"bits_per_character", "accuracy", "chrf++", "answers_in_language", "stops"} <= {
        s["metric"] for s in first_scores
    }
    again = cli(*command)
    assert (again.out, again.err.count("using cached results")) == (first.out, 2)
    (models[1] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert re.findall(r"(\w): using cached results", cli(*command).err) == ["a"]
    indexed = ModelCard.load(models[0] / "README.md").data.eval_results
    assert sorted(result.metric_value for result in indexed) == sorted(
        round(s["value"], 4) for s in first_scores
    )
    assert read_manifest(models[0]).content_hash == before
    release = read_manifest(tmp_path / "out")
    assert release.complete
    assert set(release.to_published().files) == {"scores.json", "README.md"}


def test_bits_are_reported_per_source_and_private_sources_are_omitted_from_the_card(write_model, tmp_path):
    sources = [OPEN, Input(name="family-chat", private=True)]
    shards = [
        ("default", "test", OPEN.name, ["Azul fell-awen."]),
        ("default", "test", "family-chat", ["Ih", "Ala"]),
    ]
    write_dataset(tmp_path / "corpus", [*shards, ("default", "train", OPEN.name, ["Tiwizi"])], sources)
    model = write_model(tmp_path / "model")
    report = evaluate_models(
        EvalRecipe(models=[model], tasks=["bits"], texts=[tmp_path / "corpus"]), tmp_path / "out"
    )
    overall, chat, proverbs = (score.estimate for score in report.results[0].scores)
    assert (overall.n, chat.n, proverbs.n) == (3, 2, 1)
    assert overall.value == pytest.approx((chat.value * 7 + proverbs.value * 16) / 23)
    assert [result.dataset for result in read_manifest(model).results] == ["corpus test: proverbs"]
    assert read_manifest(tmp_path / "out").private


def test_samples_of_one_split_are_told_apart_in_the_model_index(write_model, tmp_path):
    write_dataset(tmp_path / "corpus", [("default", "test", OPEN.name, PROMPTS)], [OPEN])
    model = write_model(tmp_path / "model")
    for limit in (3, 2):
        evaluate_models(EvalRecipe(models=[model], tasks=["bits"], texts=[tmp_path / "corpus"], limit=limit))
    (entry,) = ModelCard.load(model / "README.md").data.to_dict()["model-index"][0]["results"]
    assert (entry["dataset"]["name"], entry["dataset"]["split"]) == ("corpus test", "test")
    assert [(metric["name"], metric["config"]) for metric in entry["metrics"]] == [
        (f"Bits per character: {name}", name) for name in ("corpus test", "corpus test (2 of 3)")
    ]


def test_an_adapter_scores_like_its_merged_model(chat, make_model, write_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = make_model()
    base.name_or_path = str(chat)
    adapted = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    merged = write_model(tmp_path / "merged", adapted.merge_and_unload())
    base_bits, actual, expected = (
        load_runtime(item).scorer.compute_text_bits(PROMPTS) for item in (chat, tmp_path / "adapter", merged)
    )
    assert actual == pytest.approx(expected, rel=1e-4)
    assert actual != pytest.approx(base_bits, rel=1e-3)


def test_a_gguf_file_scores_and_answers_like_its_model(cli, chat, tmp_path):
    pytest.importorskip("llama_cpp")
    exported = cli("gguf", chat, "--quant", "F16", "--out", tmp_path / "gguf")
    assert exported.code == 0, exported.err
    model, file = load_runtime(chat), load_runtime(tmp_path / "gguf")
    assert file.scorer.compute_text_bits(PROMPTS) == pytest.approx(
        model.scorer.compute_text_bits(PROMPTS), rel=0.01
    )
    messages = [{"role": "user", "content": "Azul"}]
    assert file.apply_chat_template(messages) == model.apply_chat_template(messages)
    losses = [
        score_reference_answers(item, [(messages, PROMPTS[1])], 0)["answer_loss"].value
        for item in (file, model)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert file.generate_answers(PROMPTS) == model.generate_answers(PROMPTS)
    assert file.complete_lines(PROMPTS) == model.complete_lines(PROMPTS)


def test_token_limit_follows_the_references_and_batch_size_follows_memory(chat, monkeypatch):
    (resolved,) = resolve_models([str(chat)])
    loaded = resolved.load_runtime(EvalRecipe(models=[chat]))
    loaded.scorer = replace(loaded.scorer, context=2048)
    limits = [
        loaded.compute_token_limit(references) for references in ([], ["Ih"], ["Ih", "س" * 200], ["س" * 900])
    ]
    assert limits == [768, 192, 600, 1024]
    assert loaded.compute_batch_size(1000) == 32
    # A token's keys and values take 256 bytes.
    memory = SimpleNamespace(total=loaded.model.get_memory_footprint() + 2 * 5 * 1000 * 256)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert loaded.compute_batch_size(1000) == 5


def test_a_base_model_is_evaluated_without_its_untrained_chat_template(tmp_path):
    tokenizer = create_base_tokenizer()
    tokenizer.chat_template = CHATML
    assert not load_runtime(write_base(tmp_path, tokenizer=tokenizer)).follows_instructions
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [len(tokenizer) - 1]}))
    tuned = load_runtime(tmp_path)
    assert tuned.follows_instructions
    assert tuned.scorer.end_ids == [tokenizer.eos_token_id, len(tokenizer) - 1]


def test_long_gguf_tokens_are_decoded_completely(tmp_path):
    tokenizer = build_byte_level_tokenizer()
    for part in (build_random_model(tokenizer), tokenizer):
        part.save_pretrained(tmp_path / "model")
    export_gguf(GgufRecipe(model=tmp_path / "model", quants=["F16"]), tmp_path / "gguf")
    file = load_runtime(tmp_path / "gguf")
    assert file.decode(file.scorer.encode(LONG_WORD)) == LONG_WORD


def test_answers_do_not_depend_on_the_batch_and_sampling_is_seeded(chat):
    assert load_runtime(chat).generate_answers(PROMPTS) == load_runtime(chat, batch_size=1).generate_answers(
        PROMPTS
    )
    same, again, other = (
        load_runtime(chat, temperature=1, seed=seed).generate_answers(PROMPTS) for seed in (1, 1, 2)
    )
    assert same == again != other


def test_generation_in_rounds_matches_unbatched_generation(chat):
    loaded = load_runtime(chat)
    loaded.stop_ids = set(range(0, 400, 25))
    prompts = [loaded.scorer.encode(text) for text in load_builtin_prompts(load_profile("kab"))[:12]]
    outputs = loaded.generate_tokens(prompts, 40, stop_at_newline=False)
    assert len(set(map(len, outputs))) >= 3
    for prompt, tokens in zip(prompts, outputs, strict=True):
        plain = loaded.model.generate(
            torch.tensor([prompt]), max_new_tokens=40, eos_token_id=[*loaded.stop_ids]
        )
        assert (prompt + tokens)[: plain.shape[1]] == plain[0].tolist()


def write_chats(path, chats, **columns):
    records = [
        {
            "messages": [
                {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(chat)
            ]
        }
        for chat in chats
    ]
    pl.DataFrame(records).with_columns(**columns).write_ndjson(path)
    return path


def test_held_out_answers_are_scored_after_their_questions_which_the_model_then_answers(chat, tmp_path):
    chats = [["Azul", "Ansuf", "Anida?", "Da"], ["Suqel: Ih", "Yes"]]
    file = write_chats(tmp_path / "chats.jsonl", chats, language=pl.Series(["kab", "eng"]))
    settings = {"tasks": ["bits", "answers"], "max_new_tokens": 4, "update_cards": False}
    report = evaluate_models(EvalRecipe(models=[chat], texts=[file], **settings))
    scores = {score.metric: score.estimate for score in report.results[0].scores}
    loaded, end = load_runtime(chat), "<|endoftext|>"
    nats = count = 0
    for before, answer in [
        (f"user: Azul{end}", "Ansuf"),
        (f"user: Azul{end}assistant: Ansuf{end}user: Anida?{end}", "Da"),
        (f"user: Suqel: Ih{end}", "Yes"),
    ]:
        prompt_ids, answer_ids = map(loaded.tokenizer.encode, (f"{before}assistant:", answer + end))
        loss = loaded.model(
            torch.tensor([prompt_ids + answer_ids]),
            labels=torch.tensor([[-100] * len(prompt_ids) + answer_ids]),
        ).loss
        nats, count = nats + loss.item() * len(answer_ids), count + len(answer_ids)
    assert scores["answer_loss"].value == pytest.approx(nats / count, rel=1e-4)
    assert scores["answer_bits_per_character"].value == pytest.approx(nats / math.log(2) / 13, rel=1e-4)
    assert (report.prompts, scores["stops"].n) == (["Azul"], 1)


def test_a_private_multiple_choice_set_is_omitted_from_the_card(write_model, tmp_path):
    questions = pl.DataFrame({"text": ["Azul", "Ala"], "category": ["greeting", "refusal"]})
    with create_release(tmp_path / "diary") as writer:
        writer.add_shard(questions, split="test", publishable=False)
        writer.finish(Manifest(kind="corpus", title="Diary", inputs=[Input(name="diary", private=True)]))
    model = write_model(tmp_path / "model")
    recipe = EvalRecipe(models=[model], tasks=["choices"], choices=[tmp_path / "diary"], limit=2)

    manifest = write_evaluation(recipe, str(tmp_path / "out"))

    assert [result.dataset for result in read_manifest(model).results] == ["english-choices.tsv (2 of 100)"]
    assert manifest.private
    assert manifest.details["builtin_sets"] == ["english-choices.tsv"]


def test_the_manifest_records_only_what_was_scored(write_model, tmp_path):
    (tmp_path / "test.txt").write_text("Azul fell-awen.\n")
    model = write_model(tmp_path / "model")
    recipe = EvalRecipe(models=[model], tasks=["bits", "translation"], texts=[tmp_path / "test.txt"])

    manifest = write_evaluation(recipe, tmp_path / "out")

    assert manifest.recipe["tasks"] == ["bits"]
    assert (manifest.details["has_generations"], manifest.details["builtin_sets"]) == (False, [])
    card = (tmp_path / "out/README.md").read_text(encoding="utf-8")
    assert not re.search("model-written|report.html|translation", card)


def test_private_instructions_never_reach_a_judge_or_an_endpoint(tmp_path):
    messages = pl.read_ndjson(write_chats(tmp_path / "chats.jsonl", [["Tuffirt", "Ih"]]))
    with create_release(tmp_path / "set") as writer:
        writer.add_shard(messages, split="test", publishable=False)
        writer.finish(Manifest(kind="corpus", title="Chats", inputs=[Input(name="chat", private=True)]))
    recipe = EvalRecipe(models=["a"], texts=[tmp_path / "set"], tasks=["answers"])
    alone, judged, served = (
        load_benchmark(recipe.model_copy(update=update), load_profile("kab")).prompts
        for update in ({}, {"judge": Model(name="j")}, {"models": ["a", "m@http://127.0.0.1/v1"]})
    )
    assert (alone.texts, alone.private) == (["Tuffirt"], True)
    assert "Tuffirt" not in judged.texts + served.texts


def test_an_answer_has_stopped_only_if_the_model_ended_it(chat):
    loaded = load_runtime(chat)
    assert not loaded.generate_answers(["Azul" * 200])[0].stopped
    with torch.no_grad():
        loaded.model.lm_head.weight.zero_()  # Every token ties, and the first is the end token.
    assert [(answer.text, answer.stopped) for answer in loaded.generate_answers(["Azul"])] == [("", True)]


def test_a_lossy_tokenizer_gets_no_bits_per_character(cli, write_model, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"</s>": 0, "<unk>": 1}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    lossy = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    result = cli(
        "eval", write_model(tmp_path / "words", own_tokenizer=lossy), "--tasks", "bits", *SMALL_RUN_FLAGS
    )
    assert "is lossy" in result.err
    assert "Bits" not in result.out


def test_a_diverged_model_is_named_and_earlier_scores_are_kept(cli, chat, write_model, make_model, tmp_path):
    model = make_model()
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    broken = write_model(tmp_path / "broken", model)
    result = cli(
        "eval", chat, broken, "--tasks", "bits", "--no-card", *SMALL_RUN_FLAGS, "--out", tmp_path / "out"
    )
    assert "broken returns non-finite logits" in result.err
    assert not read_manifest(tmp_path / "out").complete
    assert read_manifest(tmp_path / "out").details["table"][0] == ["Metric", "Data", "chat"]
    assert "stopped before its end" in (tmp_path / "out/README.md").read_text(encoding="utf-8")
    assert read_manifest(chat).results == read_manifest(broken).results == []


def test_the_html_report_escapes_text_and_marks_direction_and_foreign_sentences(tmp_path):
    arabic = "السماء زرقاء بسبب تشتت الضوء في الجو."
    answer = f"Python یک زبان ساده و خوب است. {arabic}\n<script>alert(1)</script>"
    results = ModelResults("<b>model</b>", answers=[answer], stopped=[False])
    settings = EvalRecipe(models=["x"]).dump_portable()
    Report(load_profile("fa"), settings, [results], ["<img src=x>"]).write_files(tmp_path)
    page = (tmp_path / "local/report.html").read_text(encoding="utf-8")
    assert not re.search("<script|<img|<b>", page)
    assert f'<p dir="rtl">Python یک زبان ساده و خوب است.<mark title="arb_Arab"> {arabic}</mark></p>' in page
    assert "truncated at the token limit" in page


def parse_judge_payload(body):
    return json.JSONDecoder().raw_decode(body["messages"][1]["content"])[0]


@pytest.mark.parametrize(
    ("verdict", "rate", "judged"),
    [
        (lambda pair: "first", 0.5, 3),
        (lambda pair: "first" if pair["first"] == "good" else "second", 2.5 / 3, 3),
        (lambda pair: "tie" if pair["prompt"] == "p" else "nonsense", 0.5, 2),
    ],
)
def test_the_judge_sees_both_orders_and_unjudged_prompts_are_excluded(tmp_path, verdict, rate, judged):
    with LlmServer(lambda body: {"better": verdict(parse_judge_payload(body))}) as server:
        judge = Model(name="judge", base_url=server.url)
        with Client(tmp_path, [judge]) as client:
            result = estimate_win_rate(
                client, judge, "Kabyle", "pqr", ["good", "good", "same"], ["bad", "bad", "same"]
            )
    assert (result.value, result.n) == (pytest.approx(rate), judged)


def test_a_second_run_sends_no_judge_request(cli, chat, write_model, make_model, tmp_path):
    other = write_model(tmp_path / "other", make_model(1))
    with LlmServer(lambda body: {"better": "tie"}) as server:
        flags = [
            "--tasks",
            "answers",
            "--judge",
            "/home/me/j",
            "--base-url",
            server.url,
            "--no-card",
            *SMALL_RUN_FLAGS,
        ]
        results = [cli("eval", chat, other, *flags, "--out", tmp_path / "out") for _ in range(2)]
    assert re.search(r"Judge win rate.*against chat.*\| +\| 50\.0%", results[1].out)
    assert len(server.bodies) == 8
    assert "/home/me" not in results[1].out
    assert server.url not in (tmp_path / "out/manifest.json").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent --lang kab", "no such"),
        ("absent.gguf --lang kab", "no such file"),
        ("junk.gguf --lang kab", "not a GGUF model"),
        ("junk.gguf", "give --lang"),
        ("MODEL --out MODEL", "which this would replace"),
        ("MODEL --out .", "not a Tiwizi release"),
        ("MODEL --tasks translation", "no data for translation"),
        ("MODEL --tasks bitz", "tasks"),
        ("MODEL --text absent.txt", "no such file"),
        ("MODEL --text empty.txt", "no rows"),
        ("MODEL --choices empty.txt", "empty.txt"),
        ("MODEL --judge j", "two models"),
        ("MODEL --limit 0", "limit"),
    ],
)
def test_invalid_input_gives_a_one_line_error(cli, chat, tmp_path, monkeypatch, arguments, cause):
    if "junk" in arguments:
        pytest.importorskip("llama_cpp")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "junk.gguf").write_text("junk")
    (tmp_path / "empty.txt").write_text("\n")
    result = cli("eval", *(chat if word == "MODEL" else word for word in arguments.split()))
    is_usage_error = cause in ("tasks", "limit")
    assert (result.code, result.out, result.err.count("\n")) == (2 if is_usage_error else 1, "", 1)
    assert cause in result.err
