"""Run each GPU path on a small model, and compare its result with that of fp32 or of the CPU.

    python -m benchmarks.gpu_check CORPUS --out DIR [--concurrency N]

CORPUS is a text dataset of some thousands of rows. A path passes if it is within 2% of its reference.
"""

import argparse
import math
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel

from tests.support.bases import build_chat, write_chats
from tiwizi import evaluate_models, read_manifest
from tiwizi.dataset_builders.synthetic.encoder import Encoder
from tiwizi.devices import list_fast_precisions
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.inputs import open_dataset
from tiwizi.training.adapt import adapt
from tiwizi.training.adapters.merge import merge
from tiwizi.training.adapters.recipes import AdaptRecipe, MergeRecipe, SftRecipe
from tiwizi.training.pretrain import pretrain
from tiwizi.training.scratch.recipes import PretrainRecipe
from tiwizi.training.sft import sft

TOLERANCE = 0.02
MODES = {
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16", "attn_implementation": "sdpa"},
    "fp16-compiled": {"precision": "fp16", "attn_implementation": "sdpa", "torch_compile": True},
    "bf16": {"precision": "bf16"},
    "bf16-compiled": {"precision": "bf16", "attn_implementation": "varlen", "torch_compile": True},
}
PRETRAINING = {"muon": {}, "adamw": {"optim": "adamw_torch_fused", "learning_rate": 2e-3}}


def run_pretraining(name, mode, corpus, directory, interrupt=False):
    keys = PRETRAINING[name] | MODES[mode] | {"dataset_name": corpus, "max_steps": 100, "eval_steps": 100}
    output_directory = directory / f"{name}-{mode}{'-resumed' * interrupt}"
    if interrupt:
        assert not pretrain(PretrainRecipe(**keys, time_limit=1e-6), output_directory).complete
    return pretrain(PretrainRecipe(**keys), output_directory).scores["validation_loss"]


def run_tuning(name, mode, corpus, directory, interrupt=False):
    keys = MODES[mode] | {"model_name_or_path": directory / "muon-fp32", "max_length": 128, "max_steps": 20}
    keys |= {
        "per_device_train_batch_size": 8,
        "learning_rate": 2e-3,
        "eval_steps": 20,
        "validation_tokens": 2000,
    }
    if name == "adapt":
        stage, recipe = adapt, AdaptRecipe(**keys, dataset_name=corpus, add_tokens=200)
    else:
        keys |= {"load_in_4bit": True, "chat_template": "chatml", "optim": "adamw_bnb_8bit"}
        stage, recipe = sft, SftRecipe(**keys, dataset_name=directory / "chats")
    output_directory = directory / f"{name}-{mode}{'-resumed' * interrupt}"
    if interrupt:
        assert not stage(recipe.model_copy(update={"time_limit": 1e-6}), output_directory).complete
    return stage(recipe, output_directory).scores["validation_loss"]


def run_merge(_, device, corpus, directory):
    """Merge a random adapter, evaluate it on `device`, and return its bits per character."""
    base, adapter = directory / "muon-fp32", directory / f"adapter-{device}"
    torch.manual_seed(0)
    lora = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, lora_alpha=1
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(adapter)
    merge(MergeRecipe(model=adapter), directory / f"merged-{device}")
    recipe = EvalRecipe(
        models=[str(directory / f"merged-{device}")], texts=[corpus], lang="kab", tasks=["bits"], limit=200
    )
    evaluate_models(recipe)
    return read_manifest(directory / f"merged-{device}").results[0].value


def run_encoder(_, device, corpus, directory):
    """Return the mean cosine distance among rows, under a random encoder of MiniLM-L12's shape."""
    encoder, tokenizer = (
        directory / f"encoder-{device}",
        AutoTokenizer.from_pretrained(directory / "muon-fp32"),
    )
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokenizer), hidden_size=384, intermediate_size=1536)).save_pretrained(
        encoder
    )
    tokenizer.save_pretrained(encoder)
    vectors = Encoder(str(encoder)).compute(read_texts(corpus)[:200])
    return float(np.mean(1 - vectors @ vectors.T))


def run_on_device(function, name, device, *arguments):
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return function(name, device, *arguments)


def read_texts(corpus):
    return open_dataset(corpus).splits["train"].collect()["text"].to_list()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--concurrency", type=int, default=1, help="runs that share the GPU")
    options = parser.parse_args()
    paths = options.corpus, options.out
    texts = read_texts(options.corpus)[:4000]
    write_chats(
        options.out / "chats", [build_chat(*pair) for pair in zip(texts[::2], texts[1::2], strict=False)]
    )
    runs = {}
    with ProcessPoolExecutor(options.concurrency, get_context("spawn"), max_tasks_per_child=1) as pool:
        for train, names in ((run_pretraining, PRETRAINING), (run_tuning, ["adapt", "sft-nf4"])):
            for name in names:
                modes = [mode for mode, keys in MODES.items() if keys["precision"] in list_fast_precisions()]
                runs[name] = {mode: pool.submit(train, name, mode, *paths) for mode in modes}
                runs[name]["fp16, resumed"] = pool.submit(train, name, "fp16", *paths, interrupt=True)
            runs["muon"]["fp32"].result()  # The base of all that follows.
        for name, function in (("merge, eval", run_merge), ("encoder", run_encoder)):
            runs[name] = {
                device: pool.submit(run_on_device, function, name, device, *paths)
                for device in ("cpu", "cuda")
            }

    print(f"torch {torch.__version__}\n\n| Path | Mode | Value | Result |\n|---|---|--:|---|")
    failure_count = 0
    for name, modes in runs.items():
        values = {mode: math.nan if run.exception() else run.result() for mode, run in modes.items()}
        for mode, value in values.items():
            passed = math.isclose(value, next(iter(values.values())), rel_tol=TOLERANCE)
            failure_count += not passed
            verdict = "passed" if passed else f"FAILED {modes[mode].exception()!r}"
            print(f"| {name} | {mode} | {value:.4f} | {verdict} |")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
