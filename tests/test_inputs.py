"""Every way of opening an input carries its private and gated status."""

import shutil

import pytest

from tests.support.releases import OPEN, write_dataset, write_files, write_texts
from tiwizi.errors import TiwiziError
from tiwizi.hub.publish import push
from tiwizi.inputs import mark_hub_input, mark_local_input, open_dataset, open_model
from tiwizi.manifest import Input

FILES = {"README.md": "---\nlicense: mit\n---\n", "train.jsonl": '{"text": "Azul."}\n', "config.json": "{}"}
CHAT = Input(name="chat", licence="cc0-1.0", private=True)


@pytest.mark.parametrize(("private", "gated"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("repo_type", ["dataset", "model"])
def test_a_repository_marks_its_input_by_id_and_by_cache_path(hub, repo_type, private, gated):
    commit = hub.add(repo_type, "o/r", FILES, private=private, gated=gated)
    opened = (open_dataset if repo_type == "dataset" else open_model)("o/r")
    streamed = mark_hub_input(Input(name="r", location="o/r", revision=commit), repo_type)
    cached = mark_local_input(Input(name="r"), opened.directory / "train.jsonl")
    for source in (opened.inputs[0], streamed, cached):
        assert (source.private, source.publish, source.repository.commit) == (private, not gated, commit)


@pytest.mark.parametrize("publishable_only", [False, True])
def test_the_sources_of_a_private_release_are_private(hub, tmp_path, publishable_only):
    write_texts(tmp_path / "corpus", ["Azul."])
    push(tmp_path / "corpus", "me/corpus", "v1.0.0")
    opened = open_dataset("me/corpus", publishable_only=publishable_only)
    assert [source.private for source in (*opened.inputs, *opened.manifest.inputs)] == [True] * 3
    assert opened.inputs[0].licence == OPEN.licence


@pytest.mark.parametrize("private", [False, True])
def test_an_unreachable_hub_gives_its_last_answer_or_else_private(hub, monkeypatch, tmp_path, private):
    hub.add("model", "o/r", FILES, private=private)
    open_model("o/r")
    hub.fail(".")
    assert open_model("o/r").inputs[0].private == private
    monkeypatch.setenv("TIWIZI_CACHE", str(tmp_path / "empty-cache"))
    assert open_model("o/r").inputs[0].private


def test_a_rate_limited_request_is_retried_after_the_reset(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", (delays := []).append)
    hub.add("model", "o/r", FILES)
    hub.rate_limit_reset = 120
    hub.fail("GET /api/models", 429, times=1)
    assert not open_model("o/r").inputs[0].private
    assert delays == [120]


def test_a_gate_without_access_is_a_clear_error(hub):
    hub.add("model", "o/r", FILES, gated=True)
    hub.repos["model", "o/r"].access_granted = False
    with pytest.raises(TiwiziError, match="o/r is gated"):
        open_model("o/r")


def test_a_renamed_repository_with_a_paginated_listing_opens_completely(hub):
    hub.max_siblings = hub.page_size = 2
    hub.add("model", "o/old", {f"{index}.json": "{}" for index in range(5)}, private=True)
    hub.rename("model", "o/old", "o/new")
    opened = open_model("o/old")
    assert (len(list(opened.directory.iterdir())), opened.inputs[0].private) == (5, True)


def test_withheld_rows_stay_private_when_opened_without_their_manifest(tmp_path):
    corpus = tmp_path / "corpus"
    write_dataset(corpus, [("default", "train", source.name, ["a"]) for source in (OPEN, CHAT)], [OPEN, CHAT])
    assert open_dataset(corpus / "local/data/default").inputs[0].private
    assert not open_dataset(corpus / "data/default").inputs[0].private
    (corpus / "manifest.json").unlink()
    assert open_dataset(corpus).inputs[0].private
    shutil.move(corpus / "README.md", tmp_path)
    assert mark_local_input(OPEN, corpus).private


def test_a_model_that_lost_its_manifest_is_private(tmp_path):
    write_files(tmp_path / "model", "model", {"config.json": "{}"}, [CHAT])
    (tmp_path / "model/manifest.json").unlink()
    assert open_model(tmp_path / "model").inputs[0].private
