"""Settings that are chosen from the size of the training text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpora import generate_texts
from tests.support.tiny_model import generate_sentences, write_corpus
from tiwizi import PretrainRecipe, plan_pretraining, pretrain
from tiwizi.training.scratch.recipes import (
    CHARACTERS_PER_TOKEN,
    MAX_FLOP,
    SHAPE_KEYS,
    STORED_VOCAB_FACTORS,
    ModelSize,
    resolve_auto_settings,
)
from tiwizi.training.scratch.texts import open_pretraining_sources


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, True),
        ({"seed": 1, "learning_rate": 1e-3}, True),
        ({"max_steps": 5}, False),
        ({"num_train_epochs": 1}, False),
        ({"hidden_size": 96}, False),
        ({"optim": "adamw_torch"}, False),
        ({"auto_settings": False}, False),
        ({"auto_settings": True, "max_steps": 5}, True),
    ],
)
def test_auto_settings_apply_unless_the_recipe_defines_the_run(keys, expected):
    assert PretrainRecipe(**keys).auto_settings == expected


def test_stated_keys_are_kept_even_at_their_default_value():
    stated = {"hidden_size": 192, "weight_decay": 0.1, "vocab_size": 300, "num_train_epochs": 1}
    resolved = resolve_auto_settings(PretrainRecipe(auto_settings=True, **stated), 12_000_000)
    assert resolved.model_dump(include=set(stated)) == stated
    assert resolved.residual_dropout > 0 and not resolved.auto_settings


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**9))
def test_any_text_size_gives_a_valid_recipe_within_the_compute_budget(character_count):
    resolved = resolve_auto_settings(PretrainRecipe(), character_count)
    assert PretrainRecipe(**resolved.model_dump()) == resolved
    size = ModelSize(**resolved.model_dump(include={*SHAPE_KEYS, "vocab_size"}))
    assert (
        6 * size.parameters * resolved.num_train_epochs * character_count / CHARACTERS_PER_TOKEN <= MAX_FLOP
    )


def test_the_dry_run_and_the_release_state_the_chosen_settings(tmp_path):
    recipe = PretrainRecipe(dataset_name=write_corpus(tmp_path / "corpus", generate_sentences(100)))
    plan, manifest = plan_pretraining(recipe), pretrain(recipe, tmp_path / "model")
    assert plan.parameters == manifest.counts["parameters"] < 200_000 and not plan.warnings
    assert manifest.recipe["num_train_epochs"] > 10 and not manifest.recipe["auto_settings"]


def test_an_unfinished_run_with_the_fixed_defaults_resumes_with_them(tmp_path):
    keys = {"dataset_name": write_corpus(tmp_path / "corpus"), "per_device_train_batch_size": 4}
    assert not pretrain(
        PretrainRecipe(**keys, auto_settings=False, time_limit=1e-9), tmp_path / "model"
    ).complete
    plan = plan_pretraining(PretrainRecipe(**keys, output_dir=str(tmp_path / "model")))
    manifest = pretrain(PretrainRecipe(**keys), tmp_path / "model")
    assert plan.parameters == manifest.counts["parameters"]
    assert manifest.complete and (manifest.recipe["hidden_size"], manifest.recipe["num_train_epochs"]) == (
        192,
        1,
    )


@pytest.mark.parametrize("checkpoint_repo", [None, "me/checkpoints"])
def test_an_unfinished_run_keeps_the_size_that_0_3_0_chose(tmp_path, hub, checkpoint_repo):
    corpus = write_corpus(tmp_path / "corpus", generate_texts(6000))
    keys = {"dataset_name": corpus, "max_steps": 2, "checkpoint_repo": checkpoint_repo, "auto_settings": True}
    recipe = PretrainRecipe(**keys)
    sources = open_pretraining_sources(recipe)
    earlier = sources.resolve_recipe(recipe, STORED_VOCAB_FACTORS[0])
    assert earlier.vocab_size > sources.resolve_recipe(recipe).vocab_size
    assert not pretrain(earlier.model_copy(update={"time_limit": 1e-9}), tmp_path / "model").complete
    manifest = pretrain(recipe, tmp_path / ("other-machine" if checkpoint_repo else "model"))
    assert manifest.complete and manifest.recipe["vocab_size"] == earlier.vocab_size


def test_the_stored_vocab_factor_gives_the_settings_of_0_3_0():
    resolved = resolve_auto_settings(PretrainRecipe(), 3_000_000, STORED_VOCAB_FACTORS[0])
    keys = ["hidden_size", "vocab_size", "max_length", "per_device_train_batch_size", "num_train_epochs"]
    keys += ["learning_rate", "weight_decay", "residual_dropout"]
    assert [getattr(resolved, key) for key in keys] == [256, 1792, 256, 16, 24, 0.005, 0.38, 0.1]
