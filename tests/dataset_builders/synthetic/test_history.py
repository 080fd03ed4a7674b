"""Rows that were paid for survive a change of plan, and caches of format 1 stay usable."""

import json
import shutil
import time

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.instructions import (
    build_scores,
    create_model_handler,
    read_rejected_rows,
    read_released_rows,
    write_example,
)
from tests.support.llm import LlmServer
from tiwizi.dataset_builders.synthetic import heuristic_filters
from tiwizi.dataset_builders.synthetic.export import hash_group
from tiwizi.dataset_builders.synthetic.filters import Filters, open_client
from tiwizi.dataset_builders.synthetic.generation import GenerationLoop
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import SynthRecipe
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.dataset_builders.synthetic.sampling_plan import RequestBuilder
from tiwizi.dataset_builders.synthetic.synth import synth
from tiwizi.profiles import load_profile

pytestmark = pytest.mark.usefixtures("toy_encoder")
TREE = {"Food": ["bread", "tea"], "Sea": ["boats", "fish"]}


def make_recipe(server, directory, *, tree=TREE, prompts=None, **keys):
    """The recipe has only what format 1 had: rows of one call, with no system prompt."""
    prompts = {"difficulties": {"easy": {"brief": "easy"}}} | (prompts or {})
    keys["task_weights"] = dict.fromkeys(("system_prompt", "system_chat", "translate_out", "structured"), 0)
    for name, content in (("topics", tree), ("prompts", prompts)):
        if content:
            keys[name] = str(directory / f"{name}.yaml")
            (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return SynthRecipe(**{"lang": "fa", "models": ["a"], "judge": "judge", "base_url": server.url} | keys)


def run_synth(server, directory, **keys):
    """Return the released rows, and the number of requests sent."""
    request_count = len(server.bodies)
    synth(make_recipe(server, directory, **keys), str(directory / "set"))
    return read_released_rows(directory / "set"), len(server.bodies) - request_count


def remove_history(directory):
    """Leave the cache as format 1 first wrote it: completion records only."""
    path = directory / "set.work/replies.jsonl"
    path.write_bytes(b"".join(line for line in path.read_bytes().splitlines(True) if b'{"note"' not in line))


def omit_some_inputs(body):
    return write_example(body) | ({"input": ""} if ".1 on such" in body["messages"][-1]["content"] else {})


CHANGES = {
    "seed": {"seed": 1},
    "topics": {"tree": TREE | {"Sky": ["stars"]}},
    "prompts": {"prompts": {"guidance": "Be warm.", "lengths": {"short": 30}}},
    "tasks": {"tasks": ["question", "chat"]},
}


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_paid_rows_survive_a_changed_plan_and_only_the_shortfall_is_generated(tmp_path, change, has_history):
    with LlmServer(create_model_handler(omit_some_inputs)) as server:
        original, _ = run_synth(server, tmp_path, rows=16)
        original_rejections = read_rejected_rows(tmp_path / "set")
        if not has_history:
            remove_history(tmp_path)
        unchanged, request_count = run_synth(server, tmp_path, rows=16, **CHANGES[change])
        assert (unchanged.equals(original), request_count) == (True, 0)
        assert read_rejected_rows(tmp_path / "set") == original_rejections != []
        assert "other settings" in (tmp_path / "set/README.md").read_text(encoding="utf-8")
        server.answer = create_model_handler()
        extended, request_count = run_synth(server, tmp_path, rows=20, **CHANGES[change])
    assert set(original["id"]) < set(extended["id"])
    assert (extended.height, request_count) == (20, 2 * 4)


def test_the_shortfall_goes_to_a_new_domain_first(tmp_path):
    with LlmServer(create_model_handler()) as server:
        run_synth(server, tmp_path, rows=16, tasks=["question"])
        rows, _ = run_synth(server, tmp_path, rows=24, tasks=["question"], **CHANGES["topics"])
    assert dict(rows["domain"].value_counts().rows()) == {"Food": 8, "Sea": 8, "Sky": 8}


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.sampled_from([{}, *CHANGES.values()]), st.integers(1, 8)), min_size=3, max_size=4)
)
def test_no_sequence_of_plans_pays_for_more_than_its_largest_release(tmp_path_factory, runs):
    directory = tmp_path_factory.mktemp("runs")
    with LlmServer(create_model_handler()) as server:
        for change, row_count in runs:
            assert run_synth(server, directory, rows=row_count, **change)[0].height == row_count
    assert len(server.bodies) == 2 * max(row_count for _, row_count in runs)


def test_examples_without_history_or_release_are_kept_unlabeled(tmp_path):
    with LlmServer(create_model_handler()) as server:
        original, _ = run_synth(server, tmp_path, rows=16)
        remove_history(tmp_path)
        shutil.rmtree(tmp_path / "set")
        rows, request_count = run_synth(server, tmp_path, rows=16, **CHANGES["prompts"])
    assert (set(rows["id"]), request_count) == (set(original["id"]), 0)
    assert rows["domain"].null_count() == 16


def test_rows_of_a_removed_generator_return_with_it(tmp_path):
    with LlmServer(create_model_handler()) as server:
        original, _ = run_synth(server, tmp_path, rows=4)
        assert set(run_synth(server, tmp_path, rows=4, models=["b"], seed=1)[0]["generator"]) == {"b"}
        rows, request_count = run_synth(server, tmp_path, rows=4, seed=2)
    assert (rows.equals(original), request_count) == (True, 0)


def test_rejections_under_earlier_prompts_do_not_abort_the_next_plan(cli, tmp_path):
    with LlmServer(create_model_handler(judge=lambda _: build_scores(1))) as server:
        flags = ["--lang", "fa", "--model", "a", "--judge", "judge", "--base-url", server.url, "--rows", 20]
        assert "yield collapsed" in cli("synth", *flags, "--out", tmp_path / "set").err
        server.answer = create_model_handler()
        assert cli("synth", *flags, "--seed", 1, "--out", tmp_path / "set").code == 0


def test_a_changed_plan_keeps_the_rows_of_an_interrupted_batch(tmp_path):
    with LlmServer(create_model_handler()) as server:
        server.batches_wait = True
        recipe = make_recipe(server, tmp_path, rows=6, batch=True)
        with open_client(recipe, tmp_path / "set") as client:
            loop = GenerationLoop(
                recipe, RequestBuilder(recipe), Filters(recipe, client, tmp_path), client, tmp_path
            )

            def interrupt_once_submitted():
                if server.batches:
                    raise KeyboardInterrupt
                time.sleep(0.02)

            loop._update_progress = interrupt_once_submitted
            with pytest.raises(KeyboardInterrupt):
                loop.run()
        server.batches_wait = False
        rows, request_count = run_synth(server, tmp_path, rows=6, batch=True, seed=1)
    assert (rows.height, request_count, len(server.batches)) == (6, 2 * 6, 2)


def test_the_rows_of_a_batch_that_format_1_left_outstanding_are_kept(tmp_path):
    with LlmServer(create_model_handler()) as server:
        original, _ = run_synth(server, tmp_path, rows=4, batch=True, judge=None)
        shutil.rmtree(tmp_path / "set")
        notes = [{"note": "batch", "name": name, "value": []} for name in ("deleted", "file-0")]
        (tmp_path / "set.work/replies.jsonl").write_text("".join(json.dumps(note) + "\n" for note in notes))
        for seed in (1, 2):
            rows, request_count = run_synth(server, tmp_path, rows=4, judge=None, seed=seed)
            assert (set(rows["id"]), request_count) == (set(original["id"]), 0)


def write_earlier_release(server, directory, monkeypatch, **keys):
    """Finish a run as a version with three scores, no floor, no redaction and other filters did."""
    prompts = {"judge": load_prompts(load_profile("fa")).previous_judge}
    with monkeypatch.context() as patch:
        patch.setattr("tiwizi.dataset_builders.synthetic.generation.redact_rows", lambda _: None)
        patch.setattr(heuristic_filters, "_QUOTATION", "")
        patch.setattr(heuristic_filters, "_is_echo", lambda row: row.origin == "row 3, try 1")
        patch.setattr(heuristic_filters, "_is_repetitive", lambda _: False)
        rows, _ = run_synth(server, directory, prompts=prompts, min_each_score=1, **keys)
    next((directory / "set.work").glob("finished-*")).unlink()
    manifest = json.loads((path := directory / "set/manifest.json").read_bytes())
    del manifest["recipe"]["answers"], manifest["recipe"]["min_each_score"]
    path.write_text(json.dumps(manifest))
    return rows


def write_outdated_example(body):
    """Today's filters would change or reject each of these answers."""
    suffixes = [" «او مي رود»", " dihya@gmail.com", " " + "ها" * 20]
    written = write_example(body)
    return written | {"output": written["output"] + suffixes[len(written["output"]) % 3]}


@pytest.mark.parametrize("judge", ["judge", None])
def test_a_finished_run_of_an_earlier_version_keeps_its_rows_and_splits(tmp_path, monkeypatch, judge):
    with LlmServer(
        create_model_handler(write_outdated_example, lambda _: build_scores(5) | {"relevance": 1})
    ) as server:
        original = write_earlier_release(server, tmp_path, monkeypatch, rows=20, judge=judge)
        original_rejections = read_rejected_rows(tmp_path / "set")
        for _ in range(2):
            rows, request_count = run_synth(server, tmp_path, rows=20, judge=judge)
            assert (rows.equals(original), request_count) == (True, 0)
            assert read_rejected_rows(tmp_path / "set") == original_rejections != []


def test_the_floor_applies_to_new_scores_and_on_request_to_released_ones(tmp_path, monkeypatch, caplog):
    low_scores = [{"relevance": 1}] * 2
    with LlmServer(
        create_model_handler(judge=lambda _: build_scores(5) | (low_scores.pop() if low_scores else {}))
    ) as server:
        original = write_earlier_release(server, tmp_path, monkeypatch, rows=4)
        run_synth(server, tmp_path, rows=4)
        assert "Kept 2 rows of the earlier release that have a score under 3" in caplog.text
        assert "at least 1 in each" in (tmp_path / "set/README.md").read_text(encoding="utf-8")
        rows, request_count = run_synth(server, tmp_path, rows=4, min_each_score=3)
        assert (rows["relevance"].to_list(), request_count) == ([5, 5], 0)
        low_scores.append({"relevance": 1})
        rows, _ = run_synth(server, tmp_path, rows=6)
    assert set(original["id"]) < set(rows["id"])
    assert (sorted(rows["relevance"]), low_scores) == ([1, 1, 5, 5, 5, 5], [])


def test_against_still_removes_a_row_of_an_earlier_release(tmp_path, monkeypatch):
    with LlmServer(create_model_handler()) as server:
        original = write_earlier_release(server, tmp_path, monkeypatch, rows=4)
        (path := tmp_path / "exam.txt").write_text(original["messages"][0][0]["content"], encoding="utf-8")
        rows, request_count = run_synth(server, tmp_path, rows=4, against=[str(path)])
    assert (rows["id"].to_list(), request_count) == (original["id"].to_list()[1:], 0)


def test_rows_of_several_calls_survive_changed_prompts(tmp_path):
    keys = {"rows": 12, "answer_models": ["b", "c"], "answers": 2}
    difficulties = {"difficulties": {"hard": {"brief": "hard"}}}
    with LlmServer(create_model_handler()) as server:
        original, _ = run_synth(server, tmp_path, prompts=difficulties, **keys)
        rows, request_count = run_synth(server, tmp_path, prompts={"guidance": "Be warm."}, seed=1, **keys)
    assert (rows.equals(original), request_count) == (True, 0)


def test_row_ids_and_split_hashes_are_stable():
    """These values are in users' releases."""
    row = Row("question", output="answer")
    assert (row.id, hash_group([row])) == ("e4c072b632dbc26c", 0.12232255087438659)


@pytest.mark.parametrize("flags", [[], ["--seed", 1], ["--task", "question"]])
def test_the_cache_of_format_1_keeps_its_rows_without_a_request(cli, data, tmp_path, flags):
    samples = data.parent / "format-1"
    if not samples.is_dir():
        pytest.skip("no format-1 samples beside TIWIZI_DATA")
    for name in ("instructions", "instructions.work"):
        shutil.copytree(samples / name, tmp_path / name, copy_function=shutil.copyfile)
    for directory in tmp_path.glob("instructions*/**/"):
        directory.chmod(0o700)
    out = tmp_path / "instructions"
    with LlmServer(write_example) as server:
        flags = ["--model", "a", "b", "--judge", "j", "--rows", 20, "--base-url", server.url, *flags]
        assert cli("synth", "--lang", "fa", *flags, "--out", out).code == 0
    expected = read_released_rows(samples / "instructions")
    assert read_released_rows(out).select(expected.columns).rows() == expected.rows()
    assert (server.bodies, len(read_rejected_rows(out))) == ([], 27)
    assert json.loads((out / "manifest.json").read_text(encoding="utf-8"))["complete"]
