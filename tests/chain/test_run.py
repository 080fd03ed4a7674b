from typing import get_type_hints

import pytest

import tiwizi
from tests.support.releases import write_files, write_texts
from tests.support.sources import write_source_files
from tests.support.web import WebServer
from tiwizi.chain.plan import BUILTIN_RECIPES, plan_chain
from tiwizi.chain.run import compute_fingerprint, run
from tiwizi.commands import STAGES
from tiwizi.dataset_builders.corpus.recipe import CorpusRecipe
from tiwizi.errors import TiwiziError
from tiwizi.llm import Model
from tiwizi.manifest import Result
from tiwizi.recipes import Location, Recipe
from tiwizi.release import read_manifest, update_manifest

SAMPLE = (BUILTIN_RECIPES / "demo-sample.txt").read_bytes()
SCORE = Result(dataset="tales", metric="accuracy", value=0.5)
CHAIN = """
lang: kab
stages:
  - name: corpus
    run: build
    with: {sources: [{location: lines.txt, licence: cc0-1.0}]}
  - name: tokenizer
    run: tokenizer train
    with: {data: $corpus, vocab_size: 260}
"""


@pytest.fixture
def chain(tmp_path):
    (tmp_path / "lines.txt").write_bytes(SAMPLE)
    (tmp_path / "chain.yaml").write_text(CHAIN)
    return tmp_path / "chain.yaml"


def run_stale_stages(chain):
    return [name for name, result in run(chain, chain.parent / "out").items() if not result.skipped]


def test_only_the_stages_whose_inputs_changed_run_again(chain, tmp_path):
    assert run_stale_stages(chain) == ["corpus", "tokenizer"]
    (tmp_path / "lines.txt").touch()
    assert run_stale_stages(chain) == []
    chain.write_text(CHAIN.replace("260", "261"))
    assert run_stale_stages(chain) == ["tokenizer"]
    (tmp_path / "out/tokenizer/tokenizer.json").unlink()
    assert run_stale_stages(chain) == ["tokenizer"]
    (tmp_path / "lines.txt").write_bytes(SAMPLE.replace(b"Jeddi", b"Baba"))
    assert run_stale_stages(chain) == ["corpus", "tokenizer"]


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("vocab_size", "vocab_sise", "stage 'tokenizer'.*did you mean 'vocab_size'"),
        ("$corpus", "$corpos", "did you mean 'corpus'"),
        ("tokenizer train", "tokeniser train", "did you mean 'tokenizer train'"),
        ("lang: kab", "lang: kba", "did you mean 'kab'"),
        ("name: tokenizer", "name: corpus", "two stages"),
        ("with: {data", "wth: {data", "did you mean 'with'"),
    ],
)
def test_an_error_in_a_later_stage_is_raised_before_any_runs(chain, tmp_path, original, replacement, message):
    chain.write_text(CHAIN.replace(original, replacement))
    with pytest.raises(TiwiziError, match=message):
        run_stale_stages(chain)
    assert not (tmp_path / "out").exists()


PERSIAN = {"instructions": "mine.jsonl", "model_repo": "me/gguf@v1.0.0"}


def test_flags_set_options_and_keys_and_null_unsets_one(cli, monkeypatch, tmp_path):
    recipes = []
    monkeypatch.setattr("tiwizi.chain.run._run_stage", lambda _, stage: recipes.append(stage.recipe))
    monkeypatch.setattr("tiwizi.cli.chain._print_results", len)
    flags = "--base me/base --adapter.max-steps=7 --adapter.time_limit null --gguf.quants [F16,Q8_0]"
    cli("run", "persian", "--instructions", "a", "--model-repo", "me/b@v1", *flags.split(), "--out", tmp_path)
    _, adapter, scores, gguf, _ = recipes
    assert (adapter.max_steps, adapter.time_limit, adapter.load_in_4bit) == (7, None, True)
    assert (scores.models, gguf.quants) == (["me/base", str(tmp_path / "adapter")], ["F16", "Q8_0"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "needs --instructions and --model-repo"),
        (PERSIAN | {"licence": "mit"}, "did you mean '--license'"),
        (PERSIAN | {"adaptor.seed": 1}, "did you mean '--adapter.KEY'"),
        (PERSIAN | {"adapter.sead": 1}, "stage 'adapter'.*did you mean 'seed'"),
        (PERSIAN | {"model_repo": "me/gguf"}, "stage 'space'.*owner/name@v1"),
    ],
)
def test_an_invalid_flag_is_named(tmp_path, flags, message):
    with pytest.raises(TiwiziError, match=message):
        plan_chain("persian", tmp_path, flags)


def test_a_path_in_a_flag_is_relative_to_the_working_directory(chain, tmp_path):
    def get_source_location(flags):
        return plan_chain(chain, tmp_path / "out", flags)["corpus"].recipe.sources[0].location

    assert get_source_location({}) == str(tmp_path / "lines.txt")
    assert get_source_location({"corpus.sources": ["lines.txt"]}) == "lines.txt"


def test_a_hub_input_changes_with_its_commit_and_not_by_going_offline(hub):
    job = Job(data="me/moving")
    hub.add("dataset", "me/moving", {"a.txt": "a"})
    first = compute_fingerprint(job)
    hub.add("dataset", "me/moving", {"a.txt": "b"})
    second = compute_fingerprint(job)
    hub.fail(".")
    assert first != second == compute_fingerprint(job)


class Job(Recipe):
    data: Location


def test_a_directory_fingerprint_covers_only_the_files_that_build_reads(tmp_path):
    write_source_files(tmp_path, {"texts/a.txt": "a", "drive/b.txt": "b"})
    (tmp_path / "texts/linked").symlink_to(tmp_path / "drive")
    first = compute_fingerprint(job := Job(data=tmp_path / "texts"))
    write_source_files(
        tmp_path, {"texts/.git/index": "1", "texts/.DS_Store": "1", "texts/runs/corpus.work/log": "1"}
    )
    write_texts(tmp_path / "texts/runs/corpus", ["Azul."])
    assert compute_fingerprint(job) == first
    write_source_files(tmp_path, {"drive/b.txt": "c"})
    assert compute_fingerprint(job) != first


def test_a_model_fingerprint_covers_its_files_and_title_but_not_its_card(tmp_path):
    job, manifest = Job(data=tmp_path / "m"), write_files(tmp_path / "m", "model", {"config.json": "a"})
    first = compute_fingerprint(job)
    update_manifest(tmp_path / "m", manifest.model_copy(update={"results": [SCORE]}))
    assert compute_fingerprint(job) == first
    update_manifest(tmp_path / "m", manifest.model_copy(update={"title": "Other"}))
    second = compute_fingerprint(job)
    write_source_files(tmp_path, {"m/config.json": "b"})
    assert first != second != compute_fingerprint(job)


@pytest.mark.parametrize("source", [{"location": "/a.txt"}, {"location": "/", "files": ["a.txt"]}])
def test_a_download_changes_with_its_file_though_the_server_rejects_head(source):
    with WebServer() as web:
        recipe = CorpusRecipe(lang="kab", sources=[source | {"location": web.url + source["location"]}])
        fingerprints = []
        for text in (b"a", b"a", b"b"):
            web.files["a.txt"] = text
            fingerprints.append(compute_fingerprint(recipe))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_the_name_of_an_absent_source_is_not_sent_to_the_hub(hub):
    compute_fingerprint(CorpusRecipe(lang="kab", sources=[{"location": "chats/dihya", "optional": True}]))
    compute_fingerprint(Job(data="chats/dihya.txt"))
    assert hub.requests == []


def test_a_models_parameters_are_settings_though_no_manifest_has_them():
    low, high = (Model(name="m", parameters={"reasoning_effort": effort}) for effort in ("low", "high"))
    assert compute_fingerprint(low) != compute_fingerprint(high)
    assert low.dump_portable() == high.dump_portable()


def test_a_stage_that_rewrites_identical_files_keeps_the_scores_on_its_card(chain, tmp_path):
    result = run(chain, tmp_path / "out")["tokenizer"]
    update_manifest(result.folder, result.manifest.model_copy(update={"results": [SCORE]}))
    assert run(chain, tmp_path / "out", {"tokenizer.chat_weight": 2})["tokenizer"].manifest.results == [SCORE]
    assert run(chain, tmp_path / "out", {"tokenizer.vocab_size": 261})["tokenizer"].manifest.results == []


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_each_stage_takes_its_recipe(stage):
    assert get_type_hints(getattr(tiwizi, stage.function))["recipe"] is stage.load_recipe_type()
    assert all(any(directory.glob("*.yaml")) for directory in stage.get_recipe_directories())


def test_the_demo_reaches_a_gguf_file_offline(cli, hub, tmp_path):
    result = cli("demo", "--out", tmp_path / "demo")
    assert result.code == 0, result.err
    assert "only demonstrates the pipeline" in result.out
    assert f"chat {tmp_path / 'demo/gguf'}" in result.out
    assert next((tmp_path / "demo/gguf").glob("*.gguf")).read_bytes()[:4] == b"GGUF"
    assert read_manifest(tmp_path / "demo/gguf").licence == "apache-2.0"
    assert hub.requests == []


def test_the_persian_chain_can_start_from_synth(tmp_path):
    flags = {"generator": ["a"], "synth.judge": "j", "model_repo": "me/b@v1"}
    for given in ({}, {"instructions": "mine.json"}):
        stages = plan_chain("persian", tmp_path, flags | given)
        locations = [source.location for source in stages["data"].recipe.sources]
        assert locations == [*given.values(), str(tmp_path / "synth")]
    assert stages["synth"].recipe.judge.name == "j"
    with pytest.raises(TiwiziError, match="runs only with --generator"):
        plan_chain("persian", tmp_path, flags | given | {"generator": []})
