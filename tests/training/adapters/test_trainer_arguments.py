"""Fields of transformers' and TRL's config classes, given as keys and flags."""

import dataclasses
import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import TrainingArguments
from trl import DPOConfig, SFTConfig

from tests.support.bases import build_chat
from tests.support.tiny_model import create_tiny_recipe
from tests.support.tuning import QUICK, run_sft, write_records
from tiwizi import AdaptRecipe, DpoRecipe, PretrainRecipe, SftRecipe, pretrain
from tiwizi.errors import TiwiziError
from tiwizi.training.core.checkpoints import list_checkpoints
from tiwizi.training.core.recipe import IGNORED_FIELDS, RESTRICTIONS, create_arguments_model
from tiwizi.training.core.run import open_checkpoints


@pytest.mark.parametrize(
    ("recipe_type", "config_class"),
    [(PretrainRecipe, TrainingArguments), (SftRecipe, SFTConfig), (DpoRecipe, DPOConfig)],
)
def test_every_installed_field_is_known_and_accepts_its_default(recipe_type, config_class):
    fields = {field.name: field.default for field in dataclasses.fields(config_class) if field.init}
    assert create_arguments_model(recipe_type.config_classes).model_fields.keys() == fields.keys()

    other_keys = {*recipe_type.model_fields, *recipe_type.key_aliases, *RESTRICTIONS, *IGNORED_FIELDS}
    defaults = {
        key: value
        for key, value in fields.items()
        if key not in {*other_keys, "bf16", "fp16"} and value not in (None, dataclasses.MISSING)
    }
    assert recipe_type(**defaults).trainer_args.keys() == defaults.keys()


def test_every_restriction_names_an_installed_field():
    assert {*RESTRICTIONS, *IGNORED_FIELDS} <= {field.name for field in dataclasses.fields(SFTConfig)}


def test_a_trl_recipe_maps_to_the_keys_that_have_its_meaning():
    keys = {"bf16": True, "chat_template_path": "chat.jinja", "load_best_model_at_end": True, "tf32": "true"}
    recipe = SftRecipe(**keys, activation_checkpointing=True, deepspeed="/home/user/zero.json")

    assert (recipe.precision, recipe.chat_template, recipe.gradient_checkpointing) == (
        "bf16",
        "chat.jinja",
        True,
    )
    assert recipe.dump_portable()["trainer_args"] == {"tf32": True, "deepspeed": "zero.json"}
    assert recipe.is_sharded
    assert AdaptRecipe(**AdaptRecipe(save_steps=3).model_dump()).trainer_args == {"save_steps": 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--neftune_noise_alfa 5", "did you mean '--neftune_noise_alpha'"),
        ("--save_steps often", "save_steps: Input should be a valid number"),
        ("--neftune_noise_alpha nan", "finite"),
        ("--save_only_model", "save_only_model cannot be changed: a stopped run could not resume"),
        ("--save_strategy no", "could not resume"),
        ("--trust_remote_code true", "no code from a model's repository is run"),
        ("--hub_token hf_secret", "set HF_TOKEN"),
        ("--trainer_args {seed:\t1}", "move it out of trainer_args"),
    ],
)
def test_a_wrong_or_restricted_field_is_a_usage_error(flags, message, cli):
    result = cli("sft", *flags.split(" "))

    assert (result.code, message in result.err, "hf_secret" in result.err) == (2, True, False), result.err


def test_only_fields_that_change_the_weights_start_a_new_run(tmp_path):
    plain, tracked, noisy = (
        open_checkpoints(SftRecipe(**keys), tmp_path, []).directory
        for keys in ({}, {"report_to": "tensorboard", "save_steps": 5}, {"neftune_noise_alpha": 5})
    )
    assert plain == tracked != noisy


def test_stating_a_license_afterwards_does_not_start_a_new_run(tmp_path):
    recipes = [
        SftRecipe(dataset_name="a.jsonl", datasets=[{"dataset_name": "b.jsonl", **keys}], **keys)
        for keys in ({}, {"licence": "mit"})
    ]
    assert len({open_checkpoints(recipe, tmp_path, []).directory for recipe in recipes}) == 1


def test_a_sharded_run_is_released_from_its_best_checkpoint(base, chats, monkeypatch, tmp_path):
    plain = run_sft(base, chats, tmp_path / "plain", attn_implementation="eager")
    monkeypatch.setattr(SftRecipe, "is_sharded", True)
    sharded = run_sft(base, chats, tmp_path / "sharded", attn_implementation="eager")

    assert sharded.files["model.safetensors"] == plain.files["model.safetensors"]


def test_pretrain_rejects_sharding_and_another_row_order(corpus, tmp_path):
    with pytest.raises(TiwiziError, match="neither FSDP nor DeepSpeed"):
        pretrain(create_tiny_recipe(corpus, deepspeed="zero.json"), tmp_path / "out")
    with pytest.raises(TiwiziError, match="train_sampling_strategy cannot be changed"):
        pretrain(create_tiny_recipe(corpus, train_sampling_strategy="random"), tmp_path / "out")


def test_tensorboard_and_save_steps_write_beside_the_release(base, chats, cli, tmp_path):
    flags = [f"--{key}={value}" for key, value in QUICK.items()]
    flags += ["--report_to", "tensorboard", "--save_steps", 1, "--save_total_limit", 3, "--logging_steps", 1]
    result = cli(
        "sft", "--model_name_or_path", base, "--dataset_name", chats, "--out", tmp_path / "out", *flags
    )

    assert result.code == 0, result.err
    (events,) = (tmp_path / "out.work").rglob("events.out.tfevents.*")
    assert [event.step for event in EventAccumulator(str(events)).Reload().Scalars("train/loss")] == [
        1,
        2,
        3,
        4,
    ]
    assert [checkpoint.step for checkpoint in list_checkpoints(events.parents[2])] == [2, 3, 4]
    assert not list((tmp_path / "out").rglob("events*"))


def test_a_field_that_changes_the_loss_takes_effect(base, chats, tmp_path):
    def get_first_loss(**keys):
        out = tmp_path / "-".join(["out", *keys])
        run_sft(base, chats, out, max_steps=1, merge=True, **keys)
        (state,) = tmp_path.glob(f"{out.name}.work/*/*/*/trainer_state.json")
        return json.loads(state.read_text())["log_history"][0]["loss"]

    plain = get_first_loss(packing=False)

    assert get_first_loss(packing=False, neftune_noise_alpha=15) != pytest.approx(plain, abs=1e-3)
    assert get_first_loss(packing=False, loss_type="dft") < plain / 10
    with pytest.warns(FutureWarning, match="label_smoothing_factor"):
        assert get_first_loss(packing=False, label_smoothing_factor=1e-6) == pytest.approx(plain, abs=1e-3)


def test_push_to_hub_publishes_one_private_version_through_the_guards(hub, base, chats, tmp_path):
    keys = {"push_to_hub": True, "hub_model_id": "me/tuned", "max_steps": 2}
    run_sft(base, chats, tmp_path / "out", time_limit=1e-6, **keys)
    assert not hub.repos

    run_sft(base, chats, tmp_path / "out", **keys)

    (repo,) = hub.repos.values()
    assert (repo.private, list(repo.tags)) == (True, ["v1.0.0"])
    assert not [name for name in repo.get_files() if "checkpoint" in name]
    unlicensed = write_records(
        tmp_path / "rows.jsonl", [{"messages": build_chat(text, "Ih.")} for text in "abc"]
    )
    with pytest.raises(TiwiziError, match=r"is written, but not pushed: .* cannot be public"):
        run_sft(base, unlicensed, tmp_path / "public", hub_private_repo=False, **keys)
    with pytest.raises(TiwiziError, match="'main' is not a version"):
        run_sft(base, chats, tmp_path / "early", hub_revision="main", **keys)
    assert not (tmp_path / "early.work").exists()
