"""Rows from the user's material, from several models, and as preference pairs."""

import json

import polars as pl
import pytest

from tests.support.instructions import (
    build_scores,
    create_model_handler,
    generate_persian,
    read_rejected_rows,
    read_released_rows,
    write_example,
)
from tests.support.llm import Answer, LlmServer
from tiwizi import CorpusRecipe, CurateRecipe, SynthRecipe, TiwiziError, build, curate, synth
from tiwizi.dataset_builders.synthetic.estimate import ASSUMED_YIELD, estimate_synth
from tiwizi.inputs import open_dataset

pytestmark = pytest.mark.usefixtures("toy_encoder")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def server():
    with LlmServer(create_model_handler()) as server:
        yield server


@pytest.fixture
def make_recipe(server):
    defaults = {"lang": "fa", "models": ["a"], "judge": "judge", "base_url": server.url}
    return lambda **keys: SynthRecipe(**defaults | keys)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory, sources = tmp_path_factory.mktemp("corpus"), []
    for name, terms in {
        "open": {"licence": "cc-by-sa-4.0"},
        "diary": {"licence": "mit", "private": True},
    }.items():
        records = [
            {"text": f"{generate_persian(f'{name} {index}', 70)}.", "url": f"https://a.org/{index}"}
            for index in range(40)
        ]
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        sources.append({"name": name, "location": directory / f"{name}.jsonl", **terms})
    build(
        CorpusRecipe(lang="fa", sources=sources, splits={"validation": 0.2, "test": 0.2}),
        directory / "corpus",
    )
    return directory / "corpus"


def get_requests(server, model):
    return [body["messages"] for body in server.bodies if body["model"] == model]


def test_grounded_rows_carry_the_license_split_and_url_of_their_passage(make_recipe, server, corpus, out):
    manifest = synth(make_recipe(corpus=corpus, rows=32), out)
    rows = read_released_rows(out)
    passages = pl.concat(
        split.with_columns(split=pl.lit(name)) for name, split in open_dataset(corpus).splits.items()
    )
    expected = passages.filter(source="open").select("text", "split", "url", "licence").collect().rows()
    assert set(rows.select("passage", "split", "url", "licence").rows()) <= set(expected)
    assert (rows.height, rows["split"].n_unique(), manifest.licence, manifest.private) == (
        32,
        3,
        "cc-by-sa-4.0",
        False,
    )
    for row in rows.to_dicts():
        question, answer = (message["content"] for message in row["messages"][:2])
        assert (answer == row["passage"]) == (row["task"] == "backtranslation")
        assert question.endswith(row["passage"]) == (
            row["task"] not in ("backtranslation", "passage_question")
        )
    judged = [json.loads(messages[-1]["content"]) for messages in get_requests(server, "judge")]
    assert {material["passage"] for material in judged} == set(rows["passage"])
    curate(CurateRecipe(lang="fa", sources=[out]), out.with_name("again"))
    assert sorted(read_released_rows(out.with_name("again")).select("id", "split", "url").rows()) == sorted(
        rows.select("id", "split", "url").rows()
    )


def test_an_unsuitable_passage_costs_one_call_and_is_replaced(make_recipe, server, corpus, out):
    empty = {"instruction": "", "input": "", "output": ""}
    server.answer = create_model_handler(
        lambda body: empty if ".1.\n" in body["messages"][-1]["content"] else write_example(body)
    )
    synth(make_recipe(corpus=corpus, rows=8, tasks=["passage_question"]), out)
    assert [row["reason"] for row in read_rejected_rows(out)] == ["unsuitable passage"] * 8
    assert len(get_requests(server, "a")) == 16 + read_released_rows(out).filter(difficulty="hard").height


def test_a_passage_that_the_generator_copies_is_attached_once(make_recipe, server, corpus, out):
    def copy_passage(body):
        passage, written = json.loads(body["messages"][-1]["content"].split("\n")[1]), write_example(body)
        return written | {"instruction": f"{passage}\n{written['instruction']}"}

    server.answer = create_model_handler(copy_passage)
    synth(make_recipe(corpus=corpus, rows=2, tasks=["passage_summary"]), out)
    assert [
        row["messages"][0]["content"].count(row["passage"]) for row in read_released_rows(out).to_dicts()
    ] == [1, 1]


def test_rows_of_private_passages_stay_local_and_leave_with_their_permission(make_recipe, corpus, out):
    manifest = synth(make_recipe(corpus=corpus, rows=12, withheld_passages=True), out)
    assert manifest.withheld_rows == read_released_rows(out).filter(source="diary").height > 0
    assert "diary" not in manifest.to_published().to_json()
    assert not synth(make_recipe(corpus=corpus, rows=12), out).private
    with pytest.raises(TiwiziError, match="withheld-passages"):
        synth(make_recipe(corpus=corpus, corpus_sources=["diary"]), out)


def test_seed_examples_are_shown_never_copied_and_their_privacy_persists(make_recipe, server, tmp_path, out):
    seeds = [
        {"instruction": generate_persian(index), "output": generate_persian(index + 10)}
        for index in range(1, 6)
    ]
    (tmp_path / "seeds.json").write_text(json.dumps(seeds))
    server.answer = create_model_handler(
        lambda body: seeds[0] if "example 1.1 " in str(body) else write_example(body)
    )
    examples = {"location": tmp_path / "seeds.json", "private": True}
    assert synth(make_recipe(examples=examples, rows=3, tasks=["false_premise"]), out).withheld_rows == 3
    assert [row["reason"] for row in read_rejected_rows(out)] == ["in another set"]
    assert {
        sum(seed["instruction"] in messages[-1]["content"] for seed in seeds)
        for messages in get_requests(server, "a")
    } == {3}
    assert synth(make_recipe(rows=3), out).withheld_rows >= 2


def test_given_questions_are_answered_retried_and_never_rewritten(make_recipe, server, tmp_path, out):
    questions = [generate_persian(index) for index in range(5)]
    (path := tmp_path / "questions.txt").write_text(
        "\n".join([*questions, "", questions[0]]), encoding="utf-8"
    )
    server.answer = create_model_handler(
        judge=lambda material: build_scores(1 if material["example"][0]["content"] == questions[4] else 5)
    )
    manifest = synth(make_recipe(questions=path), out)
    assert [
        messages[0]["content"] for messages in read_released_rows(out)["messages"].to_list()
    ] == questions[:4]
    assert sorted(row["reason"] for row in read_rejected_rows(out)) == ["duplicate"] + ["low score"] * 3
    assert (manifest.complete, manifest.withheld_rows, len(get_requests(server, "a"))) == (True, 4, 4 + 3)
    server.bodies.clear()
    assert (synth(make_recipe(questions=path, licence="mit"), out).withheld_rows, server.bodies) == (0, [])


def test_another_model_answers_each_turn_that_the_generator_writes(make_recipe, server, out):
    manifest = synth(make_recipe(answer_models=["b"], tasks=["system_chat"], rows=4), out)
    conversations = [
        [message["content"] for message in row] for row in read_released_rows(out)["messages"].to_list()
    ]
    requests = [[message["content"] for message in messages] for messages in get_requests(server, "b")]
    for system, *turns in conversations:
        assert len(turns) >= 4
        assert any(request[0].endswith(system) and request[1:] == turns[:-1] for request in requests)
    assert not any('"output"' in messages[-1]["content"] for messages in get_requests(server, "a"))
    assert [source.name for source in manifest.inputs] == ["a", "b"]


def test_a_hard_row_is_the_evolution_of_its_draft(make_recipe, server, out):
    synth(make_recipe(tasks=["question"], rows=10), out)
    evolutions = [
        body for body in server.bodies if "Rewrite it to be harder" in body["messages"][-1]["content"]
    ]
    hard = [
        messages[0]["content"]
        for messages in read_released_rows(out).filter(difficulty="hard")["messages"].to_list()
    ]
    assert sorted(hard) == sorted(write_example(body)["instruction"] for body in evolutions) != []


@pytest.mark.parametrize(
    ("task", "output", "reason"),
    [
        ("safety", "متأسفم، نمی‌توانم به این درخواست پاسخ بدهم.", None),
        ("false_premise", "متأسفم، نمی‌توانم به این درخواست پاسخ بدهم.", "refusal"),
        ("structured", {"city": "Yazd"}, None),
        ("structured", '{"city": Yazd}', "invalid JSON"),
        ("translate_out", generate_persian(1), "wrong language"),
    ],
)
def test_the_checks_depend_on_the_task(make_recipe, server, out, task, output, reason):
    replies = iter([{"output": output}])
    server.answer = create_model_handler(lambda body: write_example(body) | next(replies, {}))
    synth(make_recipe(tasks=[task], rows=1), out)
    assert [row["reason"] for row in read_rejected_rows(out)] == [reason] * bool(reason)


def test_generated_contact_details_are_redacted_before_the_judge(make_recipe, server, out):
    server.answer = create_model_handler(
        lambda body: write_example(body) | {"output": f"{generate_persian(1)} dihya@gmail.com"}
    )
    manifest = synth(make_recipe(tasks=["false_premise"], rows=1), out)
    assert manifest.details.redactions == {"email_addresses": 1}
    assert "dihya" not in read_released_rows(out).write_json() + str(get_requests(server, "judge"))


def test_pairs_are_judged_in_both_orders_and_the_estimate_counts_their_calls(make_recipe, server, out):
    recipe = make_recipe(models=["a", "b", "c"], answers=3, rows=12, tasks=["question", "chat"])
    estimated_calls = sum(estimate.calls for estimate in estimate_synth(recipe, out)) * ASSUMED_YIELD
    synth(recipe, out)
    rows = read_released_rows(out).to_dicts()
    comparisons = [json.loads(messages[-1]["content"]) for messages in get_requests(server, "judge")]
    compared = {
        (material["first"], material["second"]) for material in comparisons if "conversation" in material
    }
    for row in rows:
        chosen, worse = row["chosen"][0]["content"], row["rejected"][0]["content"]
        assert {(chosen, worse), (worse, chosen)} <= compared
        assert (len(chosen) >= len(worse), row["prompt"][-1]["role"], "messages" in row) == (
            True,
            "user",
            False,
        )
    assert (len(rows), len(server.bodies)) == (12, pytest.approx(estimated_calls, abs=2))
    assert "`DPOTrainer`" in (out / "README.md").read_text(encoding="utf-8")


def test_a_judge_that_always_prefers_the_first_answer_gives_no_pair(make_recipe, server, out):
    server.answer = create_model_handler(prefer=lambda _: {"reason": "", "preferred": "first"})
    with pytest.raises(TiwiziError, match=r"yield collapsed.*no preference"):
        synth(make_recipe(answers=2, rows=5, tasks=["question"]), out)


def test_a_run_that_stops_inside_a_row_resumes_without_repeating_a_call(make_recipe, server, out):
    answer = create_model_handler()
    server.answer = lambda body: Answer("Pay", 402) if len(server.bodies) == 20 else answer(body)
    recipe = make_recipe(answer_models=["b", "c"], answers=2, rows=6, concurrency=1)
    with pytest.raises(TiwiziError, match="out of credit"):
        synth(recipe, out)
    assert synth(recipe, out).counts["kept"] == 6
    assert len(server.bodies) == len({json.dumps(body) for body in server.bodies}) + 1
