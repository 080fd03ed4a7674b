import io
import logging

import polars as pl
import pytest
from datasets import load_dataset
from huggingface_hub import HfApi

from tests.support.crashes import REQUESTS, kill_at_each_event
from tests.support.hub import TOKEN
from tests.support.releases import OPEN, write_dataset, write_files, write_texts
from tiwizi.errors import TiwiziError
from tiwizi.hub.publish import push
from tiwizi.inputs import open_dataset, open_model
from tiwizi.manifest import Input

REPO = "me/corpus"
UNLICENSED = Input(name="scans", location="scans")
CHAT = Input(name="chat with Dihya", location="Dihya.txt", licence="cc0-1.0", private=True)
VOICE = Input(name="voice", licence="cc0-1.0", publish=False)


@pytest.fixture(autouse=True)
def _skip_retry_delays(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)


@pytest.fixture
def out(tmp_path):
    write_texts(tmp_path / "corpus", ["Azul."])
    return tmp_path / "corpus"


def load_texts(revision, config=None):
    return {
        split: list(rows["text"]) for split, rows in load_dataset(REPO, config, revision=revision).items()
    }


def test_a_push_is_one_commit_and_one_tag_in_a_private_repository(hub, out, cli):
    outcome = cli("push", out, REPO, "--version", "v1.0.0")
    repo = hub.repos["dataset", REPO]
    assert (outcome.code, outcome.out) == (0, f"{hub.url}/datasets/{REPO}/tree/v1.0.0\n")
    assert (len(repo.commits), repo.tags, repo.private) == (2, {"v1.0.0": repo.head}, True)
    assert load_texts("v1.0.0") == {"train": ["Azul."]}
    assert f'load_dataset("{REPO}", revision="v1.0.0")' in repo.get_files()["README.md"].decode()


def test_a_new_version_drops_stale_shards_and_leaves_other_configs_and_old_tags(hub, out):
    old = [("default", "train", OPEN.name, [text]) for text in "abc"] + [
        ("default", "test", OPEN.name, ["d"])
    ]
    write_dataset(out, [*old, ("gone", "train", OPEN.name, ["e"])])
    push(out, REPO, "v1.0.0")
    repo = hub.repos["dataset", REPO]
    theirs = "configs:\n- config_name: theirs\n  data_files: theirs.parquet\n"
    pl.DataFrame({"text": ["f"]}).write_parquet(parquet := io.BytesIO())
    card = repo.get_files()["README.md"].decode().replace("configs:\n", theirs)
    hub.add("dataset", REPO, {"README.md": card, "theirs.parquet": parquet.getvalue()})
    write_texts(out, ["new"])
    push(out, REPO, "v2.0.0")
    assert load_texts("v2.0.0") == {"train": ["new"]}
    assert load_texts("v2.0.0", "theirs") == {"train": ["f"]}
    assert load_texts("v1.0.0") == {"train": ["a", "b", "c"], "test": ["d"]}
    assert sum(name.startswith("data/") for name in repo.get_files()) == 1


def test_a_version_never_moves(hub, out):
    first = push(out, REPO, "v1.0.0")
    assert push(out, REPO, "v1.0.0") == first
    write_texts(out, ["Other."])
    with pytest.raises(TiwiziError, match="versions never move"):
        push(out, REPO, "v1.0.0")
    assert hub.repos["dataset", REPO].head == first.commit


def test_restricted_rows_load_here_and_are_never_sent(hub, out, cli):
    sources = [OPEN, UNLICENSED, CHAT, VOICE]
    shards = [("default", "train", source.name, [f"text of {source.name}"]) for source in sources]
    write_dataset(
        out, shards, sources, recipe={"sources": [CHAT.location]}, details={"local": {CHAT.name: 1}}
    )
    (out / "notes.txt").write_text("Dihya")
    assert load_dataset(str(out))["train"].num_rows == 4
    outcome = cli("push", out, REPO, "--version", "v1.0.0", "--public")
    assert "3 rows stayed on this machine" in outcome.err
    assert "--license" in outcome.err
    assert load_texts("v1.0.0") == {"train": ["text of proverbs"]}
    assert len(hub.blobs) == 1
    assert not any(
        b"Dihya" in body or b"local/" in body for body in hub.repos["dataset", REPO].get_files().values()
    )


def test_a_dataset_without_a_license_is_rejected_with_a_hint(hub, out):
    write_dataset(out, [("default", "train", "scans", ["a"])], [UNLICENSED])
    with pytest.raises(TiwiziError, match="--license"):
        push(out, REPO, "v1.0.0")
    assert not hub.requests


@pytest.mark.parametrize(("source", "cause"), [(CHAT, "private text"), (UNLICENSED, "scans is unknown")])
def test_a_model_of_restricted_text_is_never_public(hub, tmp_path, source, cause):
    write_files(tmp_path / "model", "model", {"model.safetensors": "weights"}, [OPEN, source])
    with pytest.raises(TiwiziError, match=cause):
        push(tmp_path / "model", "me/model", "v1.0.0", public=True)
    push(tmp_path / "model", "me/model", "v1.0.0")
    fetched = open_model("me/model@v1.0.0").inputs[-1]
    assert (fetched.licence, fetched.private) == (source.licence, source.private)
    assert not any(b"Dihya" in body for body in hub.repos["model", "me/model"].get_files().values())
    write_files(tmp_path / "model", "model", {"model.safetensors": "clean"})
    with pytest.raises(TiwiziError, match=r"contains v1\.0\.0, which cannot be public"):
        push(tmp_path / "model", "me/model", "v2.0.0", public=True)
    assert hub.repos["model", "me/model"].private


def test_visibility_changes_only_when_asked(hub, out):
    push(out, REPO, "v1.0.0")
    push(out, REPO, "v1.0.0", public=True)
    assert not hub.repos["dataset", REPO].private
    with pytest.raises(TiwiziError, match="is public: add --public"):
        push(out, REPO, "v1.0.1")


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("PUT /blobs", {"skip": 1}),
        ("PUT /blobs", {"skip": 1, "halfway": True}),
        ("PUT /blobs", {"skip": 1, "status": 429}),
        ("PUT /blobs", {"skip": 1, "status": 500}),
        ("/commit/", {"halfway": True}),
        ("/tag/", {}),
    ],
)
def test_an_interrupted_push_keeps_the_previous_version_and_a_rerun_completes(hub, out, step, fault):
    first = push(out, REPO, "v1.0.0")
    write_dataset(out, [("default", "train", OPEN.name, [text]) for text in "ab"])
    hub.fail(step, **fault)
    with pytest.raises(TiwiziError, match="the Hub"):
        push(out, REPO, "v2.0.0")
    repo = hub.repos["dataset", REPO]
    assert repo.tags == {"v1.0.0": first.commit}
    assert repo.head == first.commit or step == "/tag/"
    hub.faults.clear()
    push(out, REPO, "v2.0.0")
    assert (read_pushed_texts(hub, "v2.0.0"), len(repo.commits)) == (["a", "b"], 3)


def read_pushed_texts(hub, version):
    files = hub.repos["dataset", REPO].get_files(version)
    return [
        text
        for name in sorted(files)
        if name.startswith("data/")
        for text in pl.read_parquet(files[name])["text"]
    ]


@pytest.mark.parametrize("dropped", [ConnectionError, TimeoutError])
def test_a_dropped_xet_upload_is_retried(hub, out, monkeypatch, dropped):
    def commit(*arguments, **options):
        monkeypatch.setattr(HfApi, "create_commit", real)
        raise dropped

    real = HfApi.create_commit
    monkeypatch.setattr(HfApi, "create_commit", commit)
    assert push(out, REPO, "v1.0.0").commit == hub.repos["dataset", REPO].tags["v1.0.0"]


def test_a_cached_model_opens_without_output(hub, capfd):
    hub.add("model", "me/base", {"config.json": "{}"})
    open_model("me/base")
    capfd.readouterr()
    open_model("me/base")
    assert capfd.readouterr().err == ""


def test_the_clients_retries_show_no_signed_url(hub, out, monkeypatch):
    monkeypatch.setattr(logging.getLogger("huggingface_hub").handlers[0], "stream", log := io.StringIO())
    hub.fail("PUT /blobs", 500, times=1)
    push(out, REPO, "v1.0.0")
    assert "/blobs/" in log.getvalue()
    assert "secret" not in log.getvalue()


@pytest.mark.parametrize("halfway", [False, True])
@pytest.mark.parametrize("step", ["/create", "/commit/", "/tag/", "/settings"])
def test_a_request_whose_response_is_lost_is_not_repeated(hub, out, step, halfway):
    hub.add("dataset", REPO, {".gitattributes": ""}, private=True)
    hub.fail(step, times=1, after_applying=True, halfway=halfway)
    push(out, REPO, "v1.0.0", public=True)
    repo = hub.repos["dataset", REPO]
    assert (len(repo.commits), repo.tags, repo.private) == (2, {"v1.0.0": repo.head}, False)


def test_a_kill_before_any_request_leaves_no_part_of_a_version(hub, out):
    # A redacted corpus is not scanned: Polars deadlocks in a forked child.
    write_texts(out, ["Azul."], details={"redacted": {}})
    for _ in kill_at_each_event(lambda: push(out, REPO, "v1.0.0"), REQUESTS):
        repo = hub.repos.get(("dataset", REPO))
        assert not repo or (not repo.tags and len(repo.get_files()) in (1, 4))
        push(out, REPO, "v1.0.0")
        assert (read_pushed_texts(hub, "v1.0.0"), len(hub.repos["dataset", REPO].commits)) == (["Azul."], 2)
        hub.repos.clear()
        hub.blobs.clear()


@pytest.mark.parametrize("file", ["manifest.json", ".parquet"])
def test_a_truncated_download_is_an_error(hub, out, file):
    push(out, REPO, "v1.0.0")
    hub.fail(f"GET .*/resolve/.*{file}", after_applying=True, halfway=True)
    for _ in ("while it drops", "once it is gone"):
        with pytest.raises(TiwiziError, match="no such directory, and the Hub could not be reached"):
            open_dataset(REPO)
        hub.fail(".")
    hub.faults.clear()
    assert open_dataset(REPO).splits["train"].collect()["text"].to_list() == ["Azul."]


def test_an_untagged_private_commit_keeps_the_repository_private(hub, tmp_path):
    write_files(tmp_path / "model", "model", {"model.safetensors": "weights"}, [OPEN, CHAT])
    hub.fail("/tag/", times=4)
    with pytest.raises(TiwiziError, match="could not be reached"):
        push(tmp_path / "model", "me/model", "v1.0.0")
    write_files(tmp_path / "model", "model", {"model.safetensors": "clean"})
    push(tmp_path / "model", "me/model", "v1.0.0")
    with pytest.raises(TiwiziError, match=r"contains commit .*cannot be public"):
        push(tmp_path / "model", "me/model", "v1.0.0", public=True)


@pytest.mark.parametrize("now", [{"private": True}, {"licence": "unknown"}, None])
def test_withdrawn_rows_keep_the_repository_private(hub, out, now):
    def build(*sources):
        write_dataset(out, [("default", "train", source.name, [source.name]) for source in sources], sources)

    letters = Input(name="letters", licence="cc0-1.0", rows=1)
    build(OPEN, letters)
    push(out, REPO, "v1.0.0")
    build(OPEN, *([letters.model_copy(update=now)] if now else []))
    with pytest.raises(TiwiziError, match=r"v1\.0\.0, with 1 rows"):
        push(out, REPO, "v1.1.0", public=True)
    assert hub.repos["dataset", REPO].private


def test_foreign_files_keep_the_repository_private(hub, out):
    push(out, REPO, "v1.0.0")
    hub.add("dataset", REPO, {"speakers.csv": "names"})
    with pytest.raises(TiwiziError, match="contains other files"):
        push(out, REPO, "v1.0.0", public=True)


def test_a_commit_that_is_always_rejected_is_an_error(hub, out):
    hub.fail("/commit/", 412)
    with pytest.raises(TiwiziError, match="pull requests"):
        push(out, REPO, "v1.0.0")
    assert sum("/commit/" in request for request in hub.requests) == 4


@pytest.mark.parametrize(
    ("token", "cause"), [("", "no Hugging Face token"), (TOKEN + "x", "rejected the token")]
)
def test_a_missing_or_wrong_token_is_one_line(hub, out, cli, monkeypatch, token, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    outcome = cli("push", out, REPO, "--version", "v1.0.0")
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert cause in outcome.err
    assert TOKEN not in outcome.err


def test_a_space_that_needs_a_plan_explains_the_choices(hub, tmp_path):
    write_files(tmp_path / "space", "space", {"app.py": ""}, metadata={"sdk": "gradio"})
    hub.fail("/repos/create", 402)
    with pytest.raises(TiwiziError, match="ZeroGPU"):
        push(tmp_path / "space", "me/space", "v1.0.0")


def test_one_kind_does_not_replace_another(hub, tmp_path):
    write_files(tmp_path / "model", "model", {"model.safetensors": "weights"})
    write_files(tmp_path / "gguf", "gguf", {"model.gguf": "weights"})
    push(tmp_path / "model", "me/model", "v1.0.0")
    with pytest.raises(TiwiziError, match="contains a model"):
        push(tmp_path / "gguf", "me/model", "v1.1.0")


def test_a_changed_file_is_rejected_and_an_edited_card_is_sent(hub, out):
    card = out / "README.md"
    card.write_text(card.read_text() + "\nTanemmirt i yimɛiwnen.\n")
    push(out, REPO, "v1.0.0")
    sent = hub.repos["dataset", REPO].get_files()["README.md"].decode()
    assert "Tanemmirt" in sent
    assert f'load_dataset("{REPO}", revision="v1.0.0")' in sent
    next(out.rglob("*.parquet")).write_bytes(b"other")
    with pytest.raises(TiwiziError, match="has changed"):
        push(out, REPO, "v1.0.1")


@pytest.mark.parametrize(
    ("source", "edit", "cause"),
    [(OPEN, "license: [", "README.md, line"), (UNLICENSED, "mine: 1\nlicense:", "not published")],
)
def test_an_edited_card_that_would_be_wrong_on_the_hub_is_rejected(hub, out, source, edit, cause):
    write_dataset(out, [("default", "train", each.name, ["a"]) for each in (OPEN, source)], [OPEN, source])
    (out / "README.md").write_text((out / "README.md").read_text().replace("license:", edit))
    with pytest.raises(TiwiziError, match=cause):
        push(out, REPO, "v1.0.0")
    assert not hub.requests


def test_a_pushed_dataset_opens_by_version_with_its_commit_and_license(hub, out):
    pushed = push(out, REPO, "v1.0.0", public=True)
    opened = open_dataset(f"{REPO}@v1.0.0")
    assert opened.splits["train"].collect()["text"].to_list() == ["Azul."]
    release, source = opened.inputs
    assert (release.name, release.revision, release.licence, source) == (
        REPO,
        pushed.commit,
        OPEN.licence,
        OPEN,
    )
    with pytest.raises(TiwiziError, match="no such version"):
        open_dataset(f"{REPO}@v9.0.0")
    with pytest.raises(TiwiziError, match="no such repository"):
        open_dataset("me/absent")
