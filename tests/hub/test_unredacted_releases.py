"""`push` scans the rows of a release whose stage did not redact them."""

import json
import shutil

import polars as pl
import pytest

from tests.support.releases import OPEN
from tiwizi import TiwiziError, push
from tiwizi.hub import policy
from tiwizi.manifest import Manifest
from tiwizi.release import create_release

REPO = "me/release"
INSTRUCTIONS = {
    "language_name": "Kabyle",
    "judge": None,
    "stopped": None,
    "funnel": [],
    "usage": {},
    "plots": {},
    "dedup": {"plain": True, "bar": 0.9},
    "coverage": {},
    "diversity": dict.fromkeys(
        ("four_commonest_openings", "distinct_word_pairs", "with_supplied_text", "with_later_turns"), 0
    )
    | {"median_answer_words": 1},
}
DETAILS = {
    "corpus": {},
    "instructions": INSTRUCTIONS | {"generated": False},
    "tasks": {"language_name": "Kabyle", "tasks": {}},
}


def write_rows(out, kind, columns, **details):
    with create_release(out) as writer:
        writer.add_shard(pl.DataFrame({"source": OPEN.name} | columns), split="train", publishable=True)
        fields = {"counts": {"candidates": 1, "kept": 1}, "recipe": {"encoder": "e"}, "inputs": [OPEN]}
        writer.finish(Manifest(kind=kind, title="Test", details=DETAILS[kind] | details, **fields))
    return out


def build_conversation(answer):
    return {"messages": [[{"role": "user", "content": "Azul"}, {"role": "assistant", "content": answer}]]}


@pytest.mark.parametrize("kind", DETAILS)
@pytest.mark.parametrize(
    ("secret", "label"),
    [
        ("dihya@gmail.com", "e-mail addresses"),
        ("+213 555 12 34 56", "phone numbers"),
        ("https://files.org/a.pdf?X-Amz-Signature=abc", "URL credentials"),
    ],
)
def test_contact_details_stop_the_push_and_are_not_printed(hub, tmp_path, kind, secret, label):
    text = f"Aru i {secret} tura."
    write_rows(tmp_path / "out", kind, {"text": [text]} if kind == "corpus" else build_conversation(text))
    with pytest.raises(TiwiziError, match=f"{label} in .*build the release again") as error:
        push(tmp_path / "out", REPO, "v1.0.0")
    assert secret not in str(error.value) and not hub.requests


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("column", ["translation", "author", "document", "url"])
def test_every_text_column_and_batch_is_scanned(hub, tmp_path, monkeypatch, column, dtype):
    monkeypatch.setattr(policy, "_ROWS_PER_BATCH", 2)
    cells = pl.Series([None, "a", "b", "https://files.org/a?token=abc"], dtype=dtype)
    write_rows(tmp_path / "out", "corpus", {"text": list("abcd"), column: cells})
    with pytest.raises(TiwiziError, match=f"URL credentials in '{column}'"):
        push(tmp_path / "out", REPO, "v1.0.0")


@pytest.mark.parametrize(
    ("kind", "columns", "details"),
    [
        (
            "corpus",
            {"id": ["0555123456abcdef"], "text": ["12/01/2020"], "url": ["https://a.org/0555123456"]},
            {},
        ),
        ("instructions", build_conversation("Write to user@example.com: `y = x@w.reshape(2)`"), {}),
        ("instructions", build_conversation("For example, ali@gmail.com"), {"generated": True}),
    ],
)
def test_what_a_rebuild_would_keep_is_pushed(hub, tmp_path, kind, columns, details):
    assert push(write_rows(tmp_path / "out", kind, columns, **details), REPO, "v1.0.0").commit


def test_an_unredacted_earlier_version_keeps_the_repository_private(hub, tmp_path, monkeypatch):
    out = write_rows(tmp_path / "out", "corpus", {"text": ["Azul."], "document": ["dihya@gmail.com.txt"]})
    with monkeypatch.context() as patch:
        patch.setattr(policy, "_is_redacted", lambda manifest: True)
        push(out, REPO, "v1.0.0")
    write_rows(out, "corpus", {"text": ["Azul."], "document": ["[email]"]}, redacted={"email_addresses": 1})
    with pytest.raises(TiwiziError, match=r"v1\.0\.0, which has rows with e-mail addresses"):
        push(out, REPO, "v2.0.0", public=True)


def test_the_format_1_instructions_are_pushed(hub, data, tmp_path):
    if not (data.parent / "format-1").is_dir():
        pytest.skip("the format 1 samples are not beside TIWIZI_DATA")
    out = shutil.copytree(data.parent / "format-1/instructions", tmp_path / "out")
    push(out, REPO, "v1.0.0")
    pushed = json.loads(hub.repos["dataset", REPO].get_files()["manifest.json"])
    assert pushed["details"] == json.loads((out / "manifest.json").read_bytes())["details"]
