import json
import shutil

import pytest
import torch

from tests.support.tiny_model import create_tiny_recipe, generate_sentences, write_corpus
from tiwizi.errors import TiwiziError
from tiwizi.release import read_manifest
from tiwizi.training.core.checkpoints import COMPLETION_MARKER, Checkpoints, list_checkpoints
from tiwizi.training.pretrain import pretrain

RANDOM = {"dropout": 0.1, "gradient_accumulation_steps": 2}


def list_saved_checkpoints(out):
    found = (out.parent / f"{out.name}.work").glob("checkpoints/*/checkpoint-*")
    return {int(directory.name.rpartition("-")[2]): directory for directory in found}


@pytest.fixture(scope="module")
def uninterrupted(tiny_corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "model"
    pretrain(create_tiny_recipe(tiny_corpus, **RANDOM), out)
    return out


def test_a_time_limit_stops_cleanly_and_the_rerun_matches_an_uninterrupted_run(
    tiny_corpus, uninterrupted, tmp_path, expire_time_limit, have_equal_weights, capsys
):
    out = tmp_path / "model"
    expire_time_limit(3)
    stopped = pretrain(create_tiny_recipe(tiny_corpus, time_limit=60, **RANDOM), out)
    assert (stopped.complete, stopped.details["training"]["steps"]) == (False, 3)
    assert "stopped the run at step 3 of 6" in (out / "README.md").read_text(encoding="utf-8")

    moved = shutil.copytree(tiny_corpus, tmp_path / "moved")
    finished = pretrain(create_tiny_recipe(moved, **RANDOM), out)
    assert "Resuming from checkpoint-3" in capsys.readouterr().err
    assert finished.complete and have_equal_weights(out, uninterrupted)
    assert finished.scores == read_manifest(uninterrupted).scores


def test_a_real_time_limit_stops_the_run(tiny_corpus, tmp_path):
    manifest = pretrain(create_tiny_recipe(tiny_corpus, time_limit=1e-6), tmp_path / "model")
    assert manifest.details["training"]["steps"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda directory: (directory / "trainer_state.json").unlink(),
        lambda directory: (directory / "optimizer.pt").write_bytes(b"PK"),
        lambda directory: (directory / COMPLETION_MARKER).write_text('{"form'),
    ],
    ids=["no state", "truncated optimizer", "truncated marker"],
)
def test_an_incomplete_checkpoint_is_skipped_and_named(
    tiny_corpus, uninterrupted, tmp_path, damage, have_equal_weights, capsys
):
    out = tmp_path / "model"
    shutil.copytree(uninterrupted.with_name("model.work"), tmp_path / "model.work")
    damage(list_saved_checkpoints(out)[6])
    pretrain(create_tiny_recipe(tiny_corpus, **RANDOM), out)
    messages = capsys.readouterr().err
    assert "Skipping checkpoint-6" in messages and "Resuming from checkpoint-4" in messages
    assert have_equal_weights(out, uninterrupted)


def test_a_run_begun_in_fp16_resumes_without_a_loss_scale(
    tiny_corpus, uninterrupted, tmp_path, have_equal_weights
):
    out = tmp_path / "model"
    shutil.copytree(uninterrupted.with_name("model.work"), tmp_path / "model.work")
    shutil.rmtree(list_saved_checkpoints(out)[6])
    torch.save(torch.amp.GradScaler("cpu").state_dict(), list_saved_checkpoints(out)[4] / "scaler.pt")
    manifest = pretrain(create_tiny_recipe(tiny_corpus, **RANDOM), out)
    assert have_equal_weights(out, uninterrupted)
    assert manifest.title.startswith("Kabyle language model of ")


def test_a_finished_run_takes_no_further_step(tiny_corpus, uninterrupted, tmp_path, have_equal_weights):
    shutil.copytree(uninterrupted.with_name("model.work"), tmp_path / "model.work")
    manifest = pretrain(create_tiny_recipe(tiny_corpus, **RANDOM), tmp_path / "model")
    assert manifest.details["training"]["steps"] == 6 and have_equal_weights(
        tmp_path / "model", uninterrupted
    )


def test_other_data_starts_a_new_run_and_leaves_the_unfinished_run_alone(tmp_path, expire_time_limit, capsys):
    out, corpus = tmp_path / "model", write_corpus(tmp_path / "corpus")
    expire_time_limit(1)
    pretrain(create_tiny_recipe(corpus, time_limit=60), out)
    write_corpus(corpus, generate_sentences(seed=1))
    pretrain(create_tiny_recipe(corpus, max_steps=2), out)
    assert "differs in max_steps, inputs" in capsys.readouterr().err
    assert list_saved_checkpoints(out).keys() == {1, 2}


def test_only_the_two_newest_checkpoints_and_the_best_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path, {})
    for step in (5, 10, 15, 20, 100):
        checkpoints.get_checkpoint(step).directory.mkdir(parents=True)
        checkpoints.add(step, best_step=min(step, 10), finished=False, seconds=0)
    assert [checkpoint.step for checkpoint in list_checkpoints(checkpoints.directory)] == [10, 20, 100]


def test_a_checkpoint_of_a_later_format_is_rejected_and_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path, {})
    checkpoints.get_checkpoint(1).directory.mkdir(parents=True)
    (checkpoints.get_checkpoint(1).directory / COMPLETION_MARKER).write_text(json.dumps({"format": 2}))
    with pytest.raises(TiwiziError, match="newer Tiwizi"):
        checkpoints.remove_incomplete()
    assert checkpoints.get_checkpoint(1).directory.exists()


def test_a_run_resumes_on_another_machine_from_a_private_repository(
    tiny_corpus, uninterrupted, hub, tmp_path, expire_time_limit, have_equal_weights
):
    expire_time_limit(3)
    keys = RANDOM | {"checkpoint_repo": "me/checkpoints"}
    pretrain(create_tiny_recipe(tiny_corpus, time_limit=60, **keys), tmp_path / "first" / "model")
    pretrain(create_tiny_recipe(tiny_corpus, **keys), tmp_path / "second" / "model")
    assert have_equal_weights(tmp_path / "second" / "model", uninterrupted)
    assert any("GET" in request and "checkpoint-3/optimizer.pt" in request for request in hub.requests)
    repo = hub.repos["model", "me/checkpoints"]
    assert repo.private and len(repo.commits) == 1
    assert {name.split("/")[2] for name in repo.get_files() if "/" in name} == {"checkpoint-6"}


@pytest.mark.parametrize(
    ("private", "files", "message"),
    [(False, {}, "is public"), (True, {"model.safetensors": "mine"}, "holds other files")],
)
def test_checkpoints_never_go_to_a_public_or_a_used_repository(
    tiny_corpus, hub, tmp_path, private, files, message
):
    head = hub.add("model", "me/mine", files, private=private)
    with pytest.raises(TiwiziError, match=message):
        pretrain(create_tiny_recipe(tiny_corpus, checkpoint_repo="me/mine"), tmp_path / "model")
    assert hub.repos["model", "me/mine"].head == head


def test_a_failed_upload_does_not_end_the_training(tiny_corpus, hub, tmp_path, capsys):
    hub.fail("POST .*/commit/", 403)
    manifest = pretrain(
        create_tiny_recipe(tiny_corpus, checkpoint_repo="me/kept", max_steps=2), tmp_path / "model"
    )
    assert manifest.complete and "checkpoint-2 may be on this machine only" in capsys.readouterr().err
