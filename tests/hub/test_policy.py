"""What `push` rejects: unpublishable rows, a history that must stay private, and other people's files."""

import polars as pl
import pytest

from tests.support.releases import OPEN, write_dataset, write_files, write_texts
from tiwizi import TiwiziError, push
from tiwizi.inputs import open_dataset, open_model
from tiwizi.manifest import Input, Manifest
from tiwizi.release import create_release

REPO = "me/release"
CHAT = Input(name="chat with Dihya", licence="cc0-1.0", private=True)
FILES = {"README.md": "---\nlicense: mit\n---\n", "train.jsonl": '{"text": "Azul."}\n'}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "release"


def write_rows(out, columns, inputs=(OPEN,), kind="corpus"):
    """Write `columns` as a published shard, as a stage with a fault would."""
    with create_release(out) as writer:
        rows = pl.DataFrame({"source": OPEN.name} | columns).select(pl.exclude(pl.Null))
        writer.add_shard(rows, split="train", publishable=True)
        writer.finish(Manifest(kind=kind, card="base", title="Test", inputs=list(inputs)))


def write_model(out, inputs, kind="model", weights="weights"):
    write_files(out, kind, {"model.safetensors": weights}, inputs)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"source": [OPEN.name, CHAT.name]}, "not a publishable input"),
        ({"source": [OPEN.name, "unlisted"]}, "not a publishable input"),
        ({"source": [OPEN.name, None]}, "not a publishable input"),
        ({"source": None}, "no 'source' column"),
        ({"licence": ["mit", "all-rights-reserved"]}, "does not allow publishing"),
        ({"licence": ["mit", None]}, "does not allow publishing"),
        ({"url": [None, "https://me:secret@example.org/a"]}, "password"),
    ],
)
def test_an_unpublishable_row_in_a_published_shard_stops_the_push(hub, out, cells, cause):
    write_rows(out, {"text": ["a", "b"]} | cells, [OPEN, CHAT])
    with pytest.raises(TiwiziError, match=cause):
        push(out, REPO, "v1.0.0")
    assert not hub.requests


def test_a_release_that_lists_no_input_is_not_public(hub, out):
    write_model(out, [])
    with pytest.raises(TiwiziError, match="lists no inputs"):
        push(out, REPO, "v1.0.0", public=True)


def test_withheld_rows_are_counted_once(hub, out):
    shards = [
        (config, "train", source.name, ["a", "b"])
        for config in ("default", "respelt")
        for source in (OPEN, CHAT)
    ]
    write_dataset(out, shards, [OPEN, CHAT])
    assert push(out, REPO, "v1.0.0").withheld_rows == 2


def test_an_edited_card_cannot_name_a_models_private_source(hub, out):
    write_model(out, [OPEN, CHAT])
    (out / "README.md").write_text((out / "README.md").read_text() + "Mine\n")
    with pytest.raises(TiwiziError, match="was edited"):
        push(out, REPO, "v1.0.0")


MESSAGES = [[{"role": "user", "content": text}] for text in ("a", "diary")]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"text": ["a", "diary"]}, {"text": ["a", "b"]}),
        ({"text": ["mail 12 Rue Didouche"]}, {"text": ["mail [email]"]}),
        ({"text": ["a"], "translation": ["diary"]}, {"text": ["a"]}),
        ({"text": ["a"], "author": ["Dihya"]}, {"text": ["a"], "author": [""]}),
        ({"messages": MESSAGES}, {"messages": MESSAGES[:1]}),
    ],
)
@pytest.mark.parametrize("pushed_between", [False, True])
def test_a_removed_row_keeps_the_repository_private(hub, out, first, second, pushed_between):
    hub.page_size = 1
    write_rows(out, first)
    push(out, REPO, "v1.0.0")
    write_rows(out, second)
    if pushed_between:
        push(out, REPO, "v2.0.0")
        del hub.repos["dataset", REPO].tags["v1.0.0"]
    with pytest.raises(TiwiziError, match="1 rows that this release removes"):
        push(out, REPO, "v2.0.0", public=True)
    assert hub.repos["dataset", REPO].private


def test_added_rows_and_a_renamed_source_do_not_keep_the_repository_private(hub, out):
    write_texts(out, ["a", "b"])
    push(out, REPO, "v1.0.0")
    renamed = OPEN.model_copy(update={"name": "sayings"})
    write_dataset(
        out, [("default", "train", "sayings", ["b", "c"]), ("words", "test", "sayings", ["a"])], [renamed]
    )
    push(out, REPO, "v2.0.0", public=True)
    assert not hub.repos["dataset", REPO].private


@pytest.mark.parametrize("ref", ["refs/heads/draft", "refs/pr/1", "replaced shard"])
def test_other_content_anywhere_in_the_repository_keeps_it_private(hub, out, ref):
    manifest = write_texts(out, ["a"])
    push(out, REPO, "v1.0.0")
    if ref == "replaced shard":
        hub.add("dataset", REPO, {manifest.shards[0].path: "diary"})
    else:
        hub.repos["dataset", REPO].other_refs[ref] = {"diary.txt": b"diary"}
    with pytest.raises(TiwiziError, match="contains other files"):
        push(out, REPO, "v1.0.0", public=True)


@pytest.mark.parametrize("kind", ["tokenizer", "model", "adapter", "gguf"])
def test_weights_trained_on_a_removed_row_keep_the_repository_private(hub, out, tmp_path, kind):
    corpus = tmp_path / "corpus"
    write_texts(corpus, ["a", "diary"])
    write_model(out, open_dataset(corpus).inputs, kind)
    push(out, REPO, "v1.0.0")
    write_texts(corpus, ["a"])
    write_model(out, open_dataset(corpus).inputs, kind, "retrained")
    with pytest.raises(TiwiziError, match="made from a revision of corpus"):
        push(out, REPO, "v2.0.0", public=True)
    assert hub.repos["model", REPO].private


@pytest.mark.parametrize("corpus_grows", [False, True])
def test_weights_trained_on_the_same_or_on_public_rows_may_become_public(hub, out, tmp_path, corpus_grows):
    corpus, model = tmp_path / "corpus", tmp_path / "model"
    for index in (1, 2):
        if index == 1 or corpus_grows:
            write_texts(corpus, ["a", "b"][:index], inputs=[OPEN.model_copy(update={"revision": str(index)})])
        write_model(model, open_dataset(corpus).inputs, weights=f"run {index}")
        write_model(out, open_model(model).inputs, "gguf", f"run {index}")
        push(out, REPO, f"v{index}.0.0", public=index == 2)
        if corpus_grows:
            push(corpus, "me/corpus", f"v{index}.0.0", public=True)
    assert not hub.repos["model", REPO].private


def test_a_model_of_a_private_dataset_is_public_only_once_the_dataset_is(hub, out, tmp_path):
    write_texts(tmp_path / "corpus", ["a"])
    push(tmp_path / "corpus", "me/corpus", "v1.0.0")
    write_model(out, open_dataset("me/corpus").inputs)
    push(out, REPO, "v1.0.0")
    with pytest.raises(TiwiziError, match="private repository me/corpus"):
        push(out, REPO, "v1.0.0", public=True)
    push(tmp_path / "corpus", "me/corpus", "v1.0.0", public=True)
    push(out, REPO, "v1.0.0", public=True)
    assert not hub.repos["model", REPO].private


@pytest.mark.parametrize(
    ("kind", "state", "cause"),
    [
        ("model", {"private": True}, "private repository o/d"),
        ("model", None, "private or deleted repository o/d"),
        ("model", {"gated": True}, None),
        ("instructions", {"private": True}, "private repository o/d"),
        ("instructions", {"gated": True}, "gated"),
        ("instructions", {}, None),
    ],
)
def test_an_input_with_no_recorded_visibility_is_looked_up(hub, out, kind, state, cause):
    commit = "0" * 40 if state is None else hub.add("dataset", "o/d", FILES, **state)
    inputs = [Input(name="o/d", location="o/d", revision=commit, licence="mit")]
    if kind == "model":
        write_model(out, inputs)
    else:
        write_rows(out, {"text": ["a"], "source": ["o/d"]}, inputs, kind)
    if cause:
        with pytest.raises(TiwiziError, match=cause):
            push(out, REPO, "v1.0.0", public=True)
        assert not hub.blobs
    else:
        push(out, REPO, "v1.0.0", public=True)
        assert len(hub.blobs) == 1


@pytest.mark.parametrize(
    "files",
    [{"README.md": "# Mine\n"}, {"data/default/train-0.parquet": "rows"}, {"manifest.json": "{}"}, FILES],
)
def test_a_first_push_leaves_a_repository_made_by_hand_unchanged(hub, out, files):
    commit = hub.add("dataset", REPO, files, private=True)
    write_texts(out, ["a"])
    with pytest.raises(TiwiziError, match=r"did not push|not a Tiwizi release"):
        push(out, REPO, "v1.0.0")
    assert hub.repos["dataset", REPO].head == commit


def test_a_repository_just_created_on_the_website_takes_a_first_push(hub, out):
    hub.add("dataset", REPO, {".gitattributes": "", "README.md": FILES["README.md"]}, private=True)
    write_texts(out, ["a"])
    assert push(out, REPO, "v1.0.0", public=True).commit == hub.repos["dataset", REPO].head


def test_a_later_push_neither_deletes_nor_replaces_added_files(hub, out):
    hub.max_siblings = hub.page_size = 2
    write_files(out, "model", {"data/a.bin": "1", "old.bin": "1"})
    push(out, REPO, "v1.0.0")
    hub.add("model", REPO, {"data/mine.bin": "mine"})
    write_files(out, "model", {"data/a.bin": "2"})
    push(out, REPO, "v2.0.0")
    files = hub.repos["model", REPO].get_files()
    assert (files["data/mine.bin"], "old.bin" in files) == (b"mine", False)
    write_files(out, "model", {"data/mine.bin": "3"})
    with pytest.raises(TiwiziError, match=r"did not push \(data/mine\.bin\)"):
        push(out, REPO, "v3.0.0")


def test_a_push_follows_a_renamed_repository(hub, out):
    write_texts(out, ["a"])
    push(out, REPO, "v1.0.0")
    hub.rename("dataset", REPO, "me/renamed")
    assert push(out, REPO, "v1.0.1").url == f"{hub.url}/datasets/me/renamed/tree/v1.0.1"
    assert list(hub.repos) == [("dataset", "me/renamed")]


def test_a_push_waits_for_the_rate_limit_window(hub, out, monkeypatch):
    monkeypatch.setattr("time.sleep", (delays := []).append)
    write_texts(out, ["a"])
    hub.rate_limit_reset = 200
    hub.fail("/repos/create", 429, times=1)
    push(out, REPO, "v1.0.0")
    assert delays == [200]
