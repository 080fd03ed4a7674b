"""Inputs of the GPU benchmarks: real text, Qwen's real vocabulary, and random weights of the real shapes."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.bases import build_chat, load_qwen_tokenizer, write_chats
from tests.support.releases import OPEN, write_dataset
from tiwizi.inputs import open_dataset
from tiwizi.recipes import load_recipe
from tiwizi.training.adapt import adapt
from tiwizi.training.adapters.extend import extend_tokenizer
from tiwizi.training.adapters.model import EXTENSION, EXTENSION_FORMAT
from tiwizi.training.adapters.recipes import AdaptRecipe, SftRecipe
from tiwizi.training.core.launch import RECIPES
from tiwizi.training.pretrain import pretrain
from tiwizi.training.scratch.recipes import PretrainRecipe
from tiwizi.training.scratch.setup import PretrainingSetup
from tiwizi.training.scratch.texts import open_pretraining_sources
from tiwizi.training.sft import sft

SHAPE_KEYS = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
# The model type, SHAPE_KEYS and the key-value heads. All have heads of 128 and tied embeddings.
BASES = {
    "qwen3-1.7b": ("qwen3", 28, 2048, 6144, 16, 8),
    "qwen2.5-3b": ("qwen2", 36, 2048, 11008, 16, 2),
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 32, 8),
}
RECIPE_BASES = {
    "kab-adapt": "qwen3-1.7b",
    "kab-sft": "qwen3-1.7b",
    "fa-qlora": "qwen2.5-3b",
    "fa-qlora-apache": "qwen3-4b",
}
STAGES = {"pretrain": (pretrain, PretrainRecipe), "adapt": (adapt, AdaptRecipe), "sft": (sft, SftRecipe)}
QWEN_VOCAB_SIZE, NEW_TOKEN_COUNT = 151_936, 8000
SAMPLE_ROW_COUNT = 40_000
# Warm-up steps and timed steps. A step of kab-adapt is eight batches.
STEP_COUNTS = {"pretrain": (20, 100), "adapt": (2, 3), "sft": (4, 8)}
PEER_RECIPES = ["kab-36m", "fa-qlora", "kab-adapt"]


def get_stage_name(recipe_name):
    return next(RECIPES.glob(f"*/{recipe_name}.yaml")).parent.name


def load_benchmark_recipe(name, inputs, **overrides):
    """Return the stage function and the built-in recipe `name`, on the data and bases in `inputs`."""
    stage_name = get_stage_name(name)
    stage, recipe_type = STAGES[stage_name]
    steps = sum(STEP_COUNTS[stage_name])
    keys = {"dataset_name": inputs / "sample", "max_steps": steps, "eval_steps": steps, "warmup_steps": 0.1}
    if stage_name != "pretrain":
        keys |= {"model_name_or_path": inputs / RECIPE_BASES[name], "validation_tokens": 4000}
    if stage_name == "sft":
        keys["dataset_name"] = inputs / "persian"
    if name == "kab-adapt":
        keys["replay"] = [{"dataset_name": inputs / "english.txt", "share": 0.3}]
    if name == "kab-36m-chat":
        keys |= {"model_name_or_path": inputs / "kab-36m", "replay_dataset": inputs / "sample"}
    if "chat" in name:
        keys["dataset_config"] = "default"
    return stage, load_recipe(recipe_type, name, keys | overrides, [RECIPES / stage_name])


def create_base_config(name, vocab_size, eos_token_id=None):
    model_type, *shape, key_value_heads = BASES[name]
    return AutoConfig.for_model(
        model_type,
        **dict(zip(SHAPE_KEYS, shape, strict=True)),
        num_key_value_heads=key_value_heads,
        head_dim=128,
        vocab_size=vocab_size,
        tie_word_embeddings=True,
        eos_token_id=eos_token_id,
    )


def write_text_inputs(corpus, inputs):
    """Write all but the weights into `inputs`. It needs no GPU."""
    data = Path(os.environ["TIWIZI_DATA"])
    splits = {name: rows.collect() for name, rows in open_dataset(str(corpus)).splits.items()}
    texts = {name: rows["text"].shuffle(0).to_list() for name, rows in splits.items()}
    counts = {"train": SAMPLE_ROW_COUNT, "validation": 500, "test": 500}
    write_dataset(
        inputs / "sample", [("default", name, OPEN.name, texts[name][:n]) for name, n in counts.items()]
    )

    pairs = pl.read_ndjson(data / "fa/instructions-4007.jsonl").select("instruction", "output")
    write_chats(inputs / "persian", [build_chat(*pair) for pair in pairs.iter_rows()])
    # Replay is web pages, so it is given their lengths.
    english = (data / "langid/eng_Latn.tatoeba.txt").read_text(encoding="utf-8").split()
    random = np.random.default_rng(0)
    pages = [" ".join(random.choice(english, int(size))) for size in random.lognormal(6.1, 0.9, 150)]
    (inputs / "english.txt").write_text("\n".join(pages), encoding="utf-8")

    qwen = load_qwen_tokenizer(data)
    for name in BASES:
        tokenizer = qwen
        if name == RECIPE_BASES["kab-adapt"]:
            tokenizer, pieces = extend_tokenizer(qwen, splits["train"].lazy(), NEW_TOKEN_COUNT)
        tokenizer.save_pretrained(inputs / name)
        if tokenizer is not qwen:
            record = {"format": EXTENSION_FORMAT, "base": None, "new_ids": sorted(pieces)}
            (inputs / name / EXTENSION).write_text(json.dumps(record), encoding="utf-8")
        vocab_size = QWEN_VOCAB_SIZE + len(tokenizer) - len(qwen)
        create_base_config(name, vocab_size, tokenizer.eos_token_id).save_pretrained(inputs / name)
    for name in PEER_RECIPES:
        write_peer_examples(name, inputs)


def write_peer_examples(name, inputs):
    """Write the recipe `name` and the tokens that Tiwizi trains on, for the peers."""
    stage, recipe = load_benchmark_recipe(name, inputs)
    (inputs / f"{name}.json").write_text(recipe.model_dump_json(), encoding="utf-8")
    if stage is pretrain:
        setup = PretrainingSetup(recipe, open_pretraining_sources(recipe))
        setup.config.save_pretrained(inputs / name)
        setup.tokenizer.save_pretrained(inputs / name)
        windows = setup.make_training_windows()
        np.save(inputs / f"{name}.npy", np.stack([windows[i]["input_ids"] for i in range(len(windows))]))
        return
    with patch(
        "tiwizi.training.adapters.tuning.train_and_release", side_effect=lambda *arguments: arguments[-1]
    ):
        examples = stage(recipe, inputs / "unused").train
    # TRL shifts the labels itself, so each example gains its last target as an input.
    rows = {
        "input_ids": [[*ids.tolist(), max(int(targets[-1]), 0)] for ids, targets in examples],
        "labels": [[-100, *targets.tolist()] for _, targets in examples],
    }
    pl.DataFrame(rows).write_parquet(inputs / f"{name}.parquet")


def write_random_weights(directory):
    """Write bf16 weights for the config in `directory`, unless it has some."""
    if not any(directory.glob("*.safetensors")):
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(directory), dtype=torch.bfloat16
            )
        model.save_pretrained(directory)
