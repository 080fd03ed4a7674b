"""Cards as the Hub validates them and as visitors read them."""

import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from tests.support.hub_cards import find_card_errors, parse_front_matter
from tests.support.releases import OPEN, write_files, write_texts
from tiwizi import push
from tiwizi.cards import render_card
from tiwizi.inputs import open_dataset, open_model
from tiwizi.manifest import Input, Manifest, Result
from tiwizi.release import read_manifest, update_manifest

RESULT = Result(dataset="my-directory (test)", metric="bits_per_character", value=2.5)


def read_card(hub, repo, repo_type="model"):
    return hub.repos[repo_type, repo].get_files()["README.md"].decode()


@pytest.fixture
def model(tmp_path):
    """A model trained on the local corpus `my-directory`."""
    write_texts(tmp_path / "my-directory", ["Azul."])
    inputs, recipe = open_dataset(tmp_path / "my-directory").inputs, {"dataset_name": "my-directory"}
    write_files(tmp_path / "model", "model", {"config.json": "{}"}, inputs, recipe=recipe, results=[RESULT])
    return tmp_path / "model"


@given(
    name=st.text(),
    dataset=st.text(min_size=1),
    value=st.floats(),
    suffix=st.sampled_from(["", " (test)", " test"]),
)
def test_any_dataset_name_gives_a_valid_model_index(name, dataset, value, suffix):
    results = [Result(dataset=text + suffix, metric="accuracy", value=value) for text in (name, dataset)]
    manifest = Manifest(kind="model", card="base", title="Test", inputs=[Input(name=name)], results=results)
    assert find_card_errors(render_card(manifest, "me/model", "v1.0.0"), "model") == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("my corpus (test)", {"type": "my-corpus", "split": "test", "revision": "abc"}),
        ("my corpus (rows held out of train)", {"type": "my-corpus", "split": "train", "revision": "abc"}),
        (
            "my corpus words test: a (5 of 9)",
            {"type": "my-corpus", "config": "words", "split": "test", "revision": "abc"},
        ),
        ("o/d@v1.0.0 validation", {"type": "o/d", "split": "validation", "revision": "v1.0.0"}),
        ("flores/dev.tsv, Kabyle to English", {"type": "flores-dev.tsv"}),
        ("آزمون", {"type": "evaluation-set"}),
    ],
)
def test_the_model_index_has_the_split_and_the_revision(name, expected):
    inputs, results = [Input(name="my corpus", revision="abc")], [RESULT.model_copy(update={"dataset": name})]
    card = render_card(Manifest(kind="model", card="base", title="Test", inputs=inputs, results=results))
    assert parse_front_matter(card)["model-index"][0]["results"][0]["dataset"] == {"name": name} | expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("fas_Arab", {"language": ["fa", "fas"]}),
        ("uzn_Latn", {"language": ["uz", "uzn"]}),
        ("kab_Latn", {"language": ["kab"]}),
        ("qaa_Latn", {"language_bcp47": ["qaa"]}),
    ],
)
def test_the_language_has_its_two_letter_tag(code, expected):
    metadata = parse_front_matter(render_card(Manifest(kind="model", title="Test", language=code)))
    assert {key: value for key, value in metadata.items() if key.startswith("language")} == expected


def test_releases_that_were_pushed_earlier_are_linked(hub, model, tmp_path):
    write_files(tmp_path / "gguf", "gguf", {"a.gguf": "weights"}, open_model(model).inputs)
    commit = push(tmp_path / "my-directory", "me/corpus", "v1.0.0").commit
    push(model, "me/model", "v1.0.0")
    push(tmp_path / "gguf", "me/gguf", "v1.0.0")
    data = ModelCard(read_card(hub, "me/model")).data
    result = data.eval_results[0]
    assert data.datasets == ["me/corpus"]
    assert (result.dataset_type, result.dataset_split, result.dataset_revision) == (
        "me/corpus",
        "test",
        commit,
    )
    card = read_card(hub, "me/gguf")
    assert (ModelCard(card).data.base_model, ModelCard(card).data.base_model_relation) == (
        "me/model",
        "quantized",
    )
    assert "[me/corpus](https://huggingface.co/datasets/me/corpus)" in card
    assert "| me/corpus (test) | Bits per character | 2.500 |" in card
    assert "my-directory" not in card + read_card(hub, "me/model")


@pytest.mark.parametrize("state", ["never pushed", "private", "deleted", "rebuilt"])
def test_a_public_card_links_only_the_public_copy_of_the_same_release(hub, model, tmp_path, state):
    if state == "rebuilt":
        write_texts(tmp_path / "my-directory", ["Other."])
    if state != "never pushed":
        push(tmp_path / "my-directory", "me/corpus", "v1.0.0", public=state != "private")
    if state == "deleted":
        hub.repos.clear()
    push(model, "me/model", "v1.0.0", public=True)
    card = read_card(hub, "me/model")
    assert "unpublished corpus (test)" in card
    assert "me/corpus" not in card
    assert "my-directory" not in card


def test_a_new_link_does_not_make_a_pushed_version_another_release(hub, model, tmp_path):
    first = push(model, "me/model", "v1.0.0")
    push(tmp_path / "my-directory", "me/corpus", "v1.0.0")
    assert push(model, "me/model", "v1.0.0") == first


def test_an_edited_card_with_an_outdated_model_index_is_repaired_and_linked(hub, model, tmp_path):
    card = (model / "README.md").read_text().replace("type: my-directory", "type: my-directory (test)")
    (model / "README.md").write_text(card.replace("tags:", "thumbnail: mine\ntags:") + "\nTanemmirt.\n")
    push(tmp_path / "my-directory", "me/corpus", "v1.0.0")
    push(model, "me/model", "v1.0.0")
    card = read_card(hub, "me/model")
    assert ("Tanemmirt." in card, "thumbnail: mine" in card, "my-directory" in card) == (True, True, False)


def test_a_rejected_card_is_one_line_and_creates_no_repository(hub, cli, tmp_path):
    manifest = write_files(tmp_path / "model", "model", {"config.json": "{}"}, [OPEN])
    update_manifest(
        tmp_path / "model", manifest.model_copy(update={"metadata": {"base_model": "/a/b", "license": "x"}})
    )
    outcome = cli("push", tmp_path / "model", "me/model", "--version", "v1.0.0")
    assert (outcome.code, outcome.err.count("\n"), hub.repos) == (1, 1, {})
    assert "base_model" in outcome.err


def test_the_releases_of_format_1_are_accepted_and_linked(hub, data, tmp_path):
    if not (data.parent / "format-1").is_dir():
        pytest.skip("the format 1 samples are not beside TIWIZI_DATA")
    demo = shutil.copytree(data.parent / "format-1/demo", tmp_path / "demo")
    for name in ("corpus", "tokenizer", "model", "gguf"):
        push(demo / name, f"me/{name}", "v1.0.0", public=True)
    assert parse_front_matter(read_card(hub, "me/model"))["datasets"] == ["me/corpus"]
    assert parse_front_matter(read_card(hub, "me/gguf"))["base_model"] == "me/model"
    assert "| me/corpus (test) | Bits per character | 3.439 |" in read_card(hub, "me/gguf")


@pytest.mark.parametrize("pushed", [True, False])
def test_a_score_on_a_rebuilt_corpus_has_the_revision_that_was_scored(hub, model, tmp_path, pushed):
    corpus = tmp_path / "my-directory"
    trained_commit = push(corpus, "me/corpus", "v1.0.0").commit
    revision = write_texts(corpus, ["Other."]).content_hash
    scored_commit = push(corpus, "me/corpus", "v2.0.0").commit if pushed else None
    results = [RESULT, Result(dataset=RESULT.dataset, metric="accuracy", value=0.5, revision=revision)]
    update_manifest(model, read_manifest(model).model_copy(update={"results": results}))
    push(model, "me/model", "v1.0.0")
    scores = ModelCard(read_card(hub, "me/model")).data.eval_results
    assert [(score.dataset_type, score.dataset_revision) for score in scores] == [
        ("me/corpus", trained_commit),
        ("me/corpus", scored_commit) if pushed else ("unpublished-corpus", revision),
    ]


@pytest.mark.parametrize("name", ["o/d test", "o/d@main test", "other test", "flores.tsv"])
def test_the_revision_of_a_result_overrides_that_of_the_input(name):
    result = Result(dataset=name, metric="accuracy", value=1, revision="new")
    manifest = Manifest(
        kind="model", title="Test", inputs=[Input(name="o/d", revision="old")], results=[result]
    )
    assert (
        parse_front_matter(render_card(manifest))["model-index"][0]["results"][0]["dataset"]["revision"]
        == "new"
    )
