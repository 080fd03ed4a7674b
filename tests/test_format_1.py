"""Everything that release 0.1.0 stored still opens. The samples are in `format-1`, beside the real data."""

import json
import math
import shutil
from importlib.resources import files
from pathlib import Path
from urllib.request import urlopen

import polars as pl
import pytest

import tiwizi
from tests.support.instructions import toy_encoder
from tests.support.llm import LlmServer
from tests.support.user_files import answer_any_schema

__all__ = ["toy_encoder"]

RELEASES = {
    "demo/corpus": "corpus",
    "demo/tokenizer": "tokenizer",
    "demo/model": "model",
    "demo/gguf": "gguf",
    "instructions": "instructions",
}
PRETRAIN = """pretrain --config laptop --dataset_name demo/corpus --tokenizer_name_or_path demo/tokenizer
    --hidden_size 32 --num_hidden_layers 1 --num_attention_heads 2 --intermediate_size 64
    --max_length 32 --max_steps 400 --eval_steps 100 --output_dir interrupted"""


@pytest.fixture(autouse=True)
def _work_in_a_copy(data, tmp_path, monkeypatch):
    samples, copy = data.parent / "format-1", tmp_path / "format-1"
    if not samples.is_dir():
        pytest.skip("there is no format-1 directory beside TIWIZI_DATA")
    shutil.copytree(samples, copy)
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o755)
    monkeypatch.chdir(copy)


def read_rows(release, columns):
    """Return the sorted rows of every shard, each with its config and split."""
    return sorted(
        (shard.config, shard.split, *map(str, row))
        for shard in tiwizi.read_manifest(release).shards
        for row in pl.read_parquet(Path(release, shard.path), columns=columns).rows()
    )


def assert_contains(actual, stored):
    """`actual` has every stored value, and may have more keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(actual[key], value)
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_contains(*pair)
    else:
        assert actual == stored


@pytest.mark.parametrize(("release", "kind"), RELEASES.items())
def test_a_manifest_is_read_without_loss(release, kind):
    stored = json.loads(Path(release, "manifest.json").read_bytes())
    manifest = tiwizi.read_manifest(release)
    assert manifest.kind == kind
    del stored["format"]
    assert_contains(json.loads(manifest.to_json()), stored)


def test_the_corpus_loads(tmp_path):
    from datasets import load_dataset

    dataset = load_dataset(str(Path("demo/corpus").resolve()), cache_dir=str(tmp_path / "datasets"))
    assert dataset.num_rows == {"train": 102, "validation": 10, "test": 14}


def test_the_model_loads_and_has_its_trained_weights():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lineage = tiwizi.open_lineage("demo/model")
    tokens = AutoTokenizer.from_pretrained("demo/model")("Azul fell-awen.", return_tensors="pt").input_ids
    ours, theirs = (
        model(tokens, labels=tokens).loss.item()
        for model in (tiwizi.load_model(lineage), AutoModelForCausalLM.from_pretrained("demo/model"))
    )
    assert ours == pytest.approx(theirs)
    assert ours < math.log(len(tiwizi.load_tokenizer(lineage)))


@pytest.mark.parametrize("out", ["demo/corpus", "elsewhere"])
def test_a_rebuilt_corpus_has_the_same_row_ids_and_splits(out):
    expected = read_rows("demo/corpus", ["id", "text"])
    sample = files("tiwizi.chain") / "recipes/demo-sample.txt"
    source = {"location": sample, "licence": "apache-2.0", "continuous": False}

    tiwizi.build(
        tiwizi.CorpusRecipe(lang="kab", sources=[source], splits={"validation": 0.1, "test": 0.1}), out
    )

    assert [row for row in read_rows(out, ["id", "text"]) if row[0] != "sentences"] == expected


def test_the_gguf_file_is_served():
    from gradio_client import Client

    with tiwizi.serve_chat("demo/gguf") as url:
        assert b"Tiwizi demo model" in urlopen(url).read()
        client = Client(url, verbose=False, analytics_enabled=False)
        messages, _ = client.predict("Azul", "", 0, 1, 1, 8, api_name="/chat")
    assert [message["role"] for message in messages] == ["user", "assistant"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_is_pushed(hub, release):
    manifest = tiwizi.read_manifest(release)

    tiwizi.push(release, "speaker/stored", "v1.0.0")

    pushed = hub.repos[manifest.repo_type, "speaker/stored"].get_files("v1.0.0")
    expected = {name for name in manifest.files if not name.startswith("local/")}
    assert expected | {"manifest.json"} <= pushed.keys()
    assert all(
        pushed[name] == Path(release, name).read_bytes() for name in expected - {"README.md", "Modelfile"}
    )


def test_an_interrupted_run_resumes_at_step_100(cli):
    # The time limit, which may differ between a run and its resumption, stops it after one more step.
    result = cli(*PRETRAIN.split(), "--time_limit", 1e-6)

    assert result.code == 0, result.err
    assert "checkpoint-100" in result.err
    assert 100 < tiwizi.read_manifest("interrupted").details["training"]["steps"] <= 400


def test_a_rerun_of_synth_keeps_its_rows_and_sends_no_request(cli, toy_encoder, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    expected = read_rows("instructions", ["id", "messages"])
    command = "synth --lang fa --model a --model b --judge j --rows 20 --out instructions"

    with LlmServer(answer_any_schema) as server:
        result = cli(*command.split(), "--base-url", server.url)

    assert (result.code, server.bodies) == (0, []), result.err
    assert len(expected) == 20
    assert read_rows("instructions", ["id", "messages"]) == expected


def test_saved_font_keys_give_the_same_words(cli):
    result = cli("decode", "short.pdf", "--keys", "short.yaml")

    assert result.code == 0, result.err
    assert result.out.split() == Path("short.decoded.txt").read_text(encoding="utf-8").split()


def test_a_drafted_profile_is_accepted_with_its_statistics(cli, data):
    lines = (data / "langid/ewe_Latn.flores.txt").read_text(encoding="utf-8").splitlines()[:20]
    english = "The village has twelve houses and a well."
    Path("text.txt").write_text("\n".join([*lines, english]), encoding="utf-8")

    result = cli("build", "text.txt", "--lang", "ewe", "--license", "cc-by-sa-4.0", "--out", "corpus")

    assert result.code == 0, result.err
    manifest = tiwizi.read_manifest("corpus")
    assert (manifest.language, manifest.counts["rejected_other_language"]) == ("ewe_Latn", 1)
