import re
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.support.releases import write_texts
from tests.support.tiny_model import TINY, create_tiny_recipe
from tiwizi.recipes import load_recipe
from tiwizi.release import read_manifest
from tiwizi.training import pretrain as script
from tiwizi.training.core.launch import RECIPES
from tiwizi.training.scratch.recipes import SIZES, PretrainRecipe, get_size_warning

BUILTIN = [RECIPES / "pretrain"]


@pytest.fixture
def config(tiny_corpus, tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_text(yaml.safe_dump(TINY | {"dataset_name": str(tiny_corpus)}), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("kab-36m", 36_317_696),
        ("kab-36m-muon", 36_317_696),
        ("kab-chat-11m", 11_408_256),
        ("kab-baseline-gpt", 43_205_632),
    ],
)
def test_the_builtin_recipes_have_their_sizes(cli, name, parameters):
    assert re.search(f"Parameters +{parameters:,}\n", cli("pretrain", "--config", name, "--dry-run").out)


def test_the_reference_schedules_are_those_published():
    first = load_recipe(PretrainRecipe, "kab-36m", {}, BUILTIN)
    inputs = {"model_name_or_path": "first", "replay_dataset": "corpus"}
    second = load_recipe(PretrainRecipe, "kab-36m-chat", inputs, BUILTIN)
    assert (first.max_steps, first.rows_per_step * first.max_length, first.warmup_steps) == (6548, 16384, 300)
    assert (first.learning_rate, second.learning_rate, second.max_steps) == (6e-4, 3e-4, 300)
    assert first.lr_scheduler_kwargs == second.lr_scheduler_kwargs == {"min_lr_rate": 0.1}
    assert (second.replay_share, second.dropout) == (0.2, 0.1)


def test_a_dry_run_prints_the_plan_warns_of_the_size_and_writes_nothing(cli, tiny_corpus, tmp_path):
    flags = ["--config", "kab-36m", "--dataset_name", tiny_corpus, "--output_dir", tmp_path / "model"]
    plan = cli("pretrain", *flags, "--dry-run").out
    for line in ("Tokens of data", "Tokens per parameter", "Epochs", "Memory", "Time", "Warning"):
        assert re.search(f"^{line}", plan, re.MULTILINE)
    assert "give only --dataset_name" in plan
    assert "Warning" not in cli("pretrain", *flags[2:], "--dry-run").out
    assert not list(tmp_path.iterdir())


def test_the_size_warning_flags_only_an_oversized_model():
    assert "far too many" in get_size_warning(43_270_000, 995_159)
    assert get_size_warning(36_317_696, 35_000_000) is None
    assert script.plan_pretraining(PretrainRecipe(**asdict(SIZES[3]))).parameters == SIZES[3].parameters


def test_flags_override_the_recipe_under_trls_names(cli, config, tmp_path):
    flags = ["--max_steps", 3, "--learning-rate=1e-3", "--gradient_checkpointing", "--title", "123"]
    schedule = ["--lr_scheduler_type", "cosine_with_min_lr", "--lr_scheduler_kwargs", "{min_lr_rate: 0.5}"]
    result = cli("pretrain", "--config", config, "--output_dir", tmp_path / "model", *flags, *schedule)
    recipe = read_manifest(tmp_path / "model").recipe
    assert (recipe["max_steps"], recipe["learning_rate"], recipe["gradient_checkpointing"]) == (3, 1e-3, True)
    assert result.out.startswith("test_bits_per_character: ") and recipe["title"] == "123"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text_column", "txt"], "did you mean 'text'"),
        (["--dataset_name", "nowhere"], "no such directory"),
        (["--dataset_config", "conversations"], "has no config"),
        (["--optim", "moon"], "moon"),
        (["--lr_scheduler_type", "cosin"], "cosin"),
        (["--lr_scheduler_type", "cosine_with_min_lr"], "min_lr"),
        (["--lr_scheduler_type", "cosine", "--lr_scheduler_kwargs", "{floor: 1}"], "floor"),
        (["--config", "kab-36m-chat"], "add --replay_dataset"),
        (["--config", "kab-36m-chat", "--replay_dataset", "corpus"], "add --model_name_or_path"),
        (["--bf16"], "has no fast bf16"),
    ],
)
def test_an_invalid_setting_is_reported_in_one_line(cli, config, tmp_path, monkeypatch, flags, message):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    result = cli("pretrain", "--config", config, "--output_dir", tmp_path / "model", *flags)
    assert result.code in (1, 2) and message in result.err.splitlines()[-1]
    assert not (tmp_path / "model").exists()


def test_a_missing_dataset_too_few_rows_and_a_foreign_output_directory_are_rejected(
    cli, config, tmp_path, tiny_model
):
    assert "add --dataset_name" in cli("pretrain", "--config", "laptop").err
    write_texts(tmp_path / "one", ["Azul."])
    assert "too few rows" in cli("pretrain", "--config", config, "--dataset_name", tmp_path / "one").err
    assert "not a Tiwizi release" in cli("pretrain", "--config", config, "--output_dir", tmp_path).err
    longer = ["--model_name_or_path", tiny_model, "--max_length", 512, "--dry-run"]
    assert "add --max_length 64" in cli("pretrain", "--config", config, *longer).err


def test_two_gloo_ranks_learn_what_one_does_with_their_joint_batch(
    config, tiny_corpus, tmp_path, monkeypatch
):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    flags = ["--config", config, "--output_dir", tmp_path / "two", "--per_device_train_batch_size", "4"]
    result = subprocess.run(
        [sys.executable, *launcher, script.__file__, *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("test_bits_per_character") == 1
    assert read_manifest(tmp_path / "two").details["training"]["hardware"].startswith("2 × CPU")

    script.pretrain(create_tiny_recipe(tiny_corpus), tmp_path / "one")
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert all(torch.allclose(one[name], two[name], atol=1e-4) for name in one)


@pytest.mark.parametrize("command", ["pretrain", "adapt", "sft"])
def test_invalid_input_is_rejected_before_torch_is_imported(command, tiny_corpus, tmp_path):
    flags = ["--model_name_or_path", tmp_path, "--dataset_name", tiny_corpus, "--dataset_config", "absent"]
    arguments = [sys.executable, "-X", "importtime", "-m", "tiwizi", command, *flags]
    stderr = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path, check=False).stderr
    assert "has no config 'absent'" in stderr
    assert re.search(r"\| +polars$", stderr, re.MULTILINE) and not re.search(
        r"\| +torch$", stderr, re.MULTILINE
    )
