import errno
import json
import re
from pathlib import Path

import pytest
from datasets import load_dataset
from hypothesis import given
from hypothesis import strategies as st

from tests.support.crashes import FILE_CHANGES, kill_at_each_event
from tests.support.releases import OPEN, write_dataset, write_files, write_texts
from tiwizi.cards import join_card, split_card
from tiwizi.errors import TiwiziError
from tiwizi.inputs import open_dataset, open_model
from tiwizi.manifest import Input
from tiwizi.release import create_release, is_card_edited, read_manifest, update_manifest
from tiwizi.utils.files import hash_path, list_files


@pytest.fixture
def out(tmp_path):
    write_texts(tmp_path / "corpus", ["Azul."])
    return tmp_path / "corpus"


def test_load_dataset_shows_the_new_rows_after_a_rebuild(out, tmp_path):
    def load_texts():
        return list(load_dataset(str(out), cache_dir=tmp_path / "cache")["train"]["text"])

    assert load_texts() == ["Azul."]
    write_texts(out, ["Ansuf."])
    assert load_texts() == ["Ansuf."]


def test_a_release_is_reproducible_and_leaves_no_staging_directory(out, tmp_path):
    write_texts(tmp_path / "again", ["Azul."])
    assert hash_path(out) == hash_path(tmp_path / "again")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "corpus"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_leaves_the_previous_release_intact(out, failure):
    before = hash_path(out)
    with pytest.raises(type(failure)), create_release(out) as writer:
        (writer.directory / "half").write_text("half")
        raise failure
    assert hash_path(out) == before
    assert [path.name for path in out.parent.iterdir()] == ["corpus"]


def test_replacement_is_atomic_under_sigkill_and_keeps_user_files(tmp_path):
    out, seen = tmp_path / "model", set()

    def write(content):
        write_files(out, "model", {"a": content, "b/c": content})

    write("old")
    (out / "notes").write_text("mine")
    for _ in kill_at_each_event(lambda: write("new"), FILE_CHANGES):
        assert all(hash_path(out / name) == sha for name, sha in read_manifest(out).files.items())
        seen.add(tuple((out / name).read_text() for name in ("a", "b/c", "notes")))
        write("old")
        assert list(tmp_path.iterdir()) == [out]
    assert seen == {("old", "old", "mine"), ("new", "new", "mine")}


def test_a_release_is_replaced_only_by_its_own_kind(tmp_path):
    write_files(tmp_path / "model", "adapter", {"weights": ""})
    write_files(tmp_path / "model", "model", {"weights": "days of training"})
    with pytest.raises(TiwiziError, match="contains a model"):
        write_texts(tmp_path / "model", ["Azul."])
    assert (tmp_path / "model/weights").read_text() == "days of training"


def test_invalid_details_are_a_one_line_error(out):
    manifest = read_manifest(out)
    with pytest.raises(TiwiziError, match="was it edited"):
        update_manifest(out, manifest.model_copy(update={"card": "gguf"}))
    (out / "manifest.json").write_text(
        json.dumps(json.loads(manifest.to_json()) | {"details": {"funnel": 1}})
    )
    with pytest.raises(TiwiziError, match=r"is damaged \(details.funnel"):
        read_manifest(out)


def test_a_card_that_was_only_saved_again_is_not_edited(out):
    card = out / "README.md"
    card.write_text(card.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert not is_card_edited(out, read_manifest(out))


@pytest.fixture
def private_model(tmp_path):
    write_files(tmp_path, "model", {"weights": ""}, [Input(name="chat", private=True)])
    return tmp_path / "manifest.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_was_saved_again_keeps_its_privacy(private_model, encoding):
    private_model.write_text(private_model.read_text(), encoding=encoding, newline="\r\n")
    assert open_model(str(private_model.parent)).inputs[1].private


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("(?s).*", "", "not valid JSON"),
        (r"\n}", ",}", "not valid JSON .*line"),
        ('"model"', '"Model"', "damaged .kind"),
        ('"weights"', '"../weights"', "outside the release"),
    ],
)
def test_a_corrupt_manifest_is_an_error(private_model, pattern, damage, cause):
    private_model.write_text(re.sub(pattern, damage, private_model.read_text()))
    with pytest.raises(TiwiziError, match=cause):
        open_model(str(private_model.parent))


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("\ufeff---\r\nlicense: mit\r\n---\r\n", "mit"),
        ("---\nlicense: [mit, cc-by-nc-4.0]\n---", "cc-by-nc-4.0"),
        ("---\nlicense: [mit\n---\n", "unknown"),
        ("---\nlicense: mit\ntags: [tiwizi]\n---\n", "unknown"),
        ("---\nA title\n---\n", "unknown"),
    ],
)
def test_an_external_card_gives_its_license_or_unknown(tmp_path, card, licence):
    (tmp_path / "README.md").write_bytes(card.encode())
    assert open_model(str(tmp_path)).inputs[0].licence == licence


@pytest.mark.parametrize("name", ["thesis.docx", "manifest.json"])
def test_a_directory_that_is_not_a_release_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"name": "mine", "format": 1}')
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(TiwiziError, match="not a Tiwizi release"):
            write_texts(out, ["Azul."])
    assert list_files(tmp_path) == [name]


def test_user_files_survive_a_rebuild(out):
    (out / "notes").mkdir()
    (out / "notes" / "todo.txt").write_text("mine")
    (out / "README.md").write_text("my card")
    manifest = write_texts(out, ["Ansuf."])
    kept = {
        (out / name).read_text() for name in list_files(out) if name not in (*manifest.files, "manifest.json")
    }
    assert kept == {"mine", "my card"}


def test_a_concurrent_writer_is_rejected(out):
    with pytest.raises(TiwiziError, match="another process"), create_release(out):
        write_texts(out, ["Ansuf."])


def test_a_newer_format_asks_for_an_upgrade(out):
    (out / "manifest.json").write_text(json.dumps({"format": 2, "tiwizi": "9.0"}))
    with pytest.raises(TiwiziError, match=r"format 2, written by a newer Tiwizi"):
        open_dataset(str(out))


def test_a_format_1_manifest_round_trips():
    directory = Path(__file__).parent / "format_1"
    stored = json.loads((directory / "manifest.json").read_text(encoding="utf-8"))
    assert json.loads(read_manifest(directory).to_json()) == stored


def test_a_model_inherits_only_the_sources_of_its_rows(tmp_path):
    tales, chat = Input(name="tales", licence="cc-by-nc-4.0"), Input(name="chat", private=True)
    shards = [
        ("default", "train", "proverbs", ["a"]),
        ("default", "train", "chat", ["b"]),
        ("nc", "train", "tales", ["c"]),
    ]
    write_dataset(tmp_path / "corpus", shards, [OPEN, tales, chat])
    location = str(tmp_path / "corpus")
    assert open_dataset(location, publishable_only=True).inputs[1:] == [OPEN]
    assert open_dataset(location, "nc").inputs[0].licence == "cc-by-nc-4.0"
    write_files(tmp_path / "model", "model", {"weights": ""}, open_dataset(location).inputs)
    gguf = write_files(tmp_path / "gguf", "gguf", {"weights": ""}, open_model(str(tmp_path / "model")).inputs)
    assert (gguf.private, gguf.licence) == (True, "unknown")


def test_a_file_edited_in_a_release_gives_it_another_revision(tmp_path):
    manifest = write_files(tmp_path / "model", "model", {"chat_template.jinja": "a"})
    (tmp_path / "model/README.md").write_text("Mine")
    assert open_model(str(tmp_path / "model")).inputs[0].revision == manifest.content_hash
    (tmp_path / "model/chat_template.jinja").write_text("b")
    assert open_model(str(tmp_path / "model")).inputs[0].revision != manifest.content_hash


def test_user_text_is_escaped_in_a_card(tmp_path):
    hostile_source = OPEN.model_copy(
        update={"credit": "<img src=x> [a](b) | c\n# d", "location": "x://a`b|c"}
    )
    write_dataset(
        tmp_path / "corpus",
        [("default", "train", hostile_source.name, ["a"])],
        [hostile_source],
        recipe={"note": "```"},
    )
    card = (tmp_path / "corpus" / "README.md").read_text()
    assert r"| &lt;img src=x&gt; \[a\](b) \| c \# d |" in card
    assert r"`` x://a`b\|c ``" in card
    assert "````yaml" in card


@given(st.dictionaries(st.sampled_from(["title", "tags"]), st.text(" \n-:#'ɣ0no")), st.text(" \n-ɣ"))
def test_split_card_inverts_join_card(metadata, body):
    parsed, text = split_card(join_card(metadata, body), "card")
    assert (parsed, text.strip()) == (metadata, body.strip())


def test_a_hand_edited_export_is_reported_and_backed_up(tmp_path, capfd):
    out = tmp_path / "set"
    write_files(out, "instructions", {"alpaca/train.json": "[]"})
    (out / "alpaca/train.json").write_text("[1]")
    write_files(out, "instructions", {"alpaca/train.json": "[]"})
    assert "are not applied: make them with 'tiwizi review" in capfd.readouterr().err
    assert [path.read_text() for path in out.glob("local/edited-*.json")] == ["[1]"]
