"""The licenses, privacy and redaction of the inputs of `curate`, followed to what `push` would send."""

import json
import shutil

import polars as pl
import pytest

from tests.support.instructions import (
    create_model_handler,
    generate_persian,
    read_rejected_rows,
    read_released_rows,
)
from tests.support.llm import LlmServer
from tiwizi import CurateRecipe, TiwiziError, curate
from tiwizi.cards import render_card

pytestmark = pytest.mark.usefixtures("toy_encoder")


def make_record(seed, **fields):
    return {"instruction": generate_persian(seed), "output": generate_persian(f"{seed} answer", 25)} | fields


def dump_records(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def write_records(tmp_path):
    def write(name, *records):
        (tmp_path / name).write_text(dump_records(*records))
        return tmp_path / name

    return write


@pytest.fixture
def run_curate(tmp_path):
    def run(*sources, name="set", **keys):
        return curate(CurateRecipe(lang="fa", sources=sources, **{"licence": "mit"} | keys), tmp_path / name)

    return run


def read_published_text(manifest, directory):
    published = manifest.to_published()
    paths = [directory / name for name in published.files if name != "README.md"]
    texts = [
        pl.read_parquet(path).write_ndjson()
        if path.suffix == ".parquet"
        else path.read_text(encoding="utf-8")
        for path in paths
    ]
    return "\n".join([published.to_json(), render_card(published), *texts])


@pytest.mark.parametrize("status", ["private", "gated"])
def test_rows_of_a_private_or_gated_dataset_stay_local_through_a_second_curation(
    hub, run_curate, write_records, tmp_path, status
):
    files = {"README.md": "---\nlicense: mit\n---\n", "train.jsonl": dump_records(make_record(1))}
    hub.add("dataset", "me/diary", files, **{status: True})
    manifest = run_curate("me/diary@main", write_records("open.jsonl", make_record(2)))
    assert (manifest.withheld_rows, manifest.private) == (1, status == "private")
    published = read_published_text(manifest, tmp_path / "set")
    assert (generate_persian(1) in published, generate_persian(2) in published) == (False, True)
    assert ("diary" in published) == (status == "gated")
    assert "includes 1 kept rows that are not published" in published
    assert generate_persian(1) not in read_published_text(
        run_curate(tmp_path / "set", name="again"), tmp_path / "again"
    )


def test_a_private_reference_set_is_neither_named_nor_sent_to_the_judge(
    hub, run_curate, write_records, tmp_path
):
    words = generate_persian(1, 20).split()
    hub.add("dataset", "me/exam", {"test.jsonl": dump_records({"question": " ".join(words)})}, private=True)
    source = write_records("rows.jsonl", make_record(1, instruction=" ".join(words[:-1])), make_record(2))
    with LlmServer(create_model_handler()) as server:
        manifest = run_curate(source, against=["me/exam"], judge=f"judge@{server.url}")
    assert [row["reason"] for row in read_rejected_rows(tmp_path / "set")] == ["in another set"]
    assert (len(server.bodies), manifest.private) == (1, False)
    published = read_published_text(manifest, tmp_path / "set")
    assert ("me/exam" in published, "the 1 prompts of" in published) == (False, True)
    assert "the judge decided" not in published


def lose_manifest(release):
    (release / "manifest.json").unlink()
    return release


DETACHED = {
    "directory": lose_manifest,
    "shard": lambda release: next(release.glob("local/data/default/*")),
    "renamed shard": lambda release: shutil.copy(
        next(release.glob("local/data/*/*")), release.parent / "a.parquet"
    ),
    "alpaca file": lambda release: lose_manifest(release) / "local/alpaca/train.json",
    "moved local": lambda release: shutil.move(release / "local", release.parent) + "/alpaca/train.json",
    "copied local": lambda release: shutil.copytree(release / "local/data", release.parent / "copy"),
}


@pytest.mark.parametrize("form", DETACHED)
def test_withheld_rows_stay_withheld_without_their_manifest(hub, run_curate, write_records, tmp_path, form):
    diary = {"location": write_records("diary.jsonl", make_record(1)), "private": True}
    run_curate(diary, write_records("open.jsonl", make_record(2)), name="release")
    manifest = run_curate(DETACHED[form](tmp_path / "release"))
    assert (manifest.private, manifest.to_published().shards) == (True, [])


def test_a_zip_file_is_rejected_by_name(run_curate, write_records, tmp_path):
    run_curate(write_records("open.jsonl", make_record(2)), name="release")
    with pytest.raises(TiwiziError, match=r"release\.zip.*unpack"):
        run_curate(shutil.make_archive(tmp_path / "release", "zip", tmp_path / "release"))


@pytest.mark.parametrize("pattern", ["alpaca/*", "data/default/*"])
def test_a_published_file_of_a_release_keeps_its_license(run_curate, write_records, tmp_path, pattern):
    run_curate(write_records("rows.jsonl", make_record(1)), name="release", licence="cc-by-nc-4.0")
    manifest = run_curate(next((tmp_path / "release").glob(pattern)))
    assert (manifest.licences, manifest.withheld_rows) == (["cc-by-nc-4.0"], 0)


def test_a_chat_log_is_private_unless_the_recipe_says_otherwise(run_curate, write_records):
    path = write_records("log.jsonl", make_record(1, sender="Dihya", timestamp="2024-03-01 10:15"))
    assert run_curate(path).withheld_rows == 1
    assert run_curate({"location": path, "private": False}).withheld_rows == 0


@pytest.mark.parametrize(
    ("declared", "fields", "expected"),
    [
        ("mit", {"License": "all-rights-reserved"}, "all-rights-reserved"),
        ("mit", {"license": "Proprietary"}, "other"),
        ("cc0-1.0", {"license": "CC-BY 2.0"}, "cc-by-2.0"),
        ("cc-by-nc-4.0", {"license": "mit"}, "cc-by-nc-4.0"),
        ("mit", {"licenses": ["mit", "cc-by-sa-4.0"]}, "cc-by-sa-4.0"),
    ],
)
def test_the_stricter_license_stands(run_curate, write_records, tmp_path, declared, fields, expected):
    path = write_records("rows.jsonl", make_record(1, **fields))
    assert run_curate(path, licence=declared).licences == [expected]
    assert run_curate({"location": path, "licence": declared}).licences == [expected]
    assert read_released_rows(tmp_path / "set")["licence"].to_list() == [expected]


def test_contact_details_are_redacted_in_every_field_before_the_judge(run_curate, write_records, tmp_path):
    address = "dihya@gmail.com"
    record = make_record(1, system=f"{generate_persian(3)} {address}", topic=address, id=address)
    record |= {
        "history": [
            [f"{generate_persian(4)} ۰۹۱۲۱۲۳۴۵۶۷", f"{generate_persian(5)} https://a.ir/?token=dihya"]
        ]
    }
    with LlmServer(create_model_handler()) as server:
        manifest = run_curate(write_records("rows.jsonl", record), judge=f"judge@{server.url}")
    published = read_published_text(manifest, tmp_path / "set")
    assert [trace for trace in ("dihya", "۱۲۳۴") if trace in published + str(server.bodies)] == []
    assert manifest.details["redactions"] == {"email_addresses": 3, "phone_numbers": 1, "url_credentials": 1}
    assert "e-mail addresses (3), " in published


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "has no prompts"),
        ("What is the capital of Iran?\nName a river in Asia.\n", "0 of its 2 prompts are in Persian"),
        ("ما هي عاصمة المملكة العربية السعودية؟\n", "0 of its 1 prompts are in Persian"),
        ("What is the capital of Iran?\n" * 200 + generate_persian(1), "1 of its 201 prompts"),
    ],
    ids=["empty", "english", "arabic", "stray line"],
)
def test_an_empty_or_foreign_reference_set_is_an_error(run_curate, write_records, tmp_path, content, message):
    (tmp_path / "exam.txt").write_text(content, encoding="utf-8")
    with pytest.raises(TiwiziError, match=message):
        run_curate(write_records("rows.jsonl", make_record(1)), against=[tmp_path / "exam.txt"])
    assert not (tmp_path / "set").exists()
