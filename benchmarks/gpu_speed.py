"""Training throughput and peak memory on a GPU, beside the stock Trainer, stock TRL and Unsloth.

    python -m benchmarks.gpu_speed CORPUS --out DIR [--unsloth PYTHON] [--concurrency N] [--memory]

All trainers get the same weights, tokens, batch and optimizer, under a cap of 15 GB. fp16 runs use only the
attention kernel that a T4 has. Jobs may load and compile concurrently, but each is timed alone.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
import polars as pl
import torch

from benchmarks import gpu_inputs
from benchmarks.gpu_inputs import PEER_RECIPES, RECIPE_BASES, STEP_COUNTS
from benchmarks.workspace import NO_TELEMETRY
from tiwizi.devices import list_fast_precisions
from tiwizi.training.core.launch import RECIPES

OFFLINE = NO_TELEMETRY | {"UNSLOTH_DISABLE_STATISTICS": "1", "HF_HUB_OFFLINE": "1"}
# 6 FLOP per parameter, and causal attention: 6 x layers x width x length.
KAB_36M_FLOPS_PER_TOKEN = 6 * 36_317_696 + 6 * 10 * 512 * 512


def list_speed_jobs(precisions, has_unsloth):
    for precision in precisions:
        for recipe in PEER_RECIPES:
            is_adapter = recipe in RECIPE_BASES
            peers = ["trl", *["unsloth"] * has_unsloth] if is_adapter else ["trainer"]
            for trainer in [*peers, "tiwizi"]:
                yield recipe, trainer, precision, {}
            # The settings that would become the defaults, if they are measured to help.
            keys = {"torch_compile": True} | (
                {"attn_implementation": "varlen"} if is_adapter and precision == "bf16" else {}
            )
            yield recipe, "tiwizi", precision, keys
            if is_adapter:
                yield recipe, "tiwizi", precision, keys | {"gradient_checkpointing": "auto"}


def list_memory_jobs():
    return [(path.stem, "tiwizi", "fp16", {}) for path in sorted(RECIPES.glob("*/*.yaml"))]


def count_tokens(recipe, inputs):
    """Return the training tokens that all trainers share, or 0 if `recipe` has no peer."""
    if recipe not in PEER_RECIPES:
        return 0
    if recipe in RECIPE_BASES:
        return int((pl.read_parquet(inputs / f"{recipe}.parquet")["input_ids"].list.len() - 1).sum())
    return np.load(inputs / f"{recipe}.npy").size


def run_job(job, inputs, unsloth_python):
    recipe, trainer, precision, overrides = job
    settings = {
        "recipe": recipe,
        "trainer": trainer,
        "precision": precision,
        "overrides": overrides,
        "inputs": str(inputs),
        "base": str(inputs / RECIPE_BASES.get(recipe, recipe)),
        "warmup_steps": STEP_COUNTS[gpu_inputs.get_stage_name(recipe)][0],
        "token_count": count_tokens(recipe, inputs),
    }
    python = unsloth_python if trainer == "unsloth" else sys.executable
    environment = os.environ | OFFLINE | {"UNSLOTH_COMPILE_LOCATION": str(inputs / "unsloth-cache")}
    command = [python, "-m", "benchmarks.gpu_trainers", json.dumps(settings)]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    name = "-".join([recipe, trainer, precision, *overrides])
    (inputs / f"{name}.log").write_text(process.stdout + process.stderr, encoding="utf-8")
    if process.returncode:
        return {"error": process.stderr.strip().rpartition("\n")[2][:200]}
    return json.loads(process.stdout.splitlines()[-1])


def measure_matmul_rate(size=8192, repetitions=20):
    """Return the FLOP per second of a large fp16 matrix product."""
    matrix = torch.randn(size, size, dtype=torch.float16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    matrix @ matrix
    start.record()
    for _ in range(repetitions):
        matrix @ matrix
    end.record()
    end.synchronize()
    return repetitions * 2 * size**3 / (start.elapsed_time(end) / 1000)


def format_row(job, result, matmul_rate):
    recipe, trainer, precision, overrides = job
    label = f"| {recipe} | {precision} | {trainer} {overrides or ''} |"
    if "error" in result:
        return f"{label} {result['error']} |"
    throughput = f"{result['tokens_per_second']:,.0f}"
    if recipe == "kab-36m":
        throughput += (
            f" ({result['tokens_per_second'] * KAB_36M_FLOPS_PER_TOKEN / matmul_rate:.0%} of matmul)"
        )
    memory = [result.get(f"{name}_bytes", 0) / 1e9 for name in ("training", "peak", "reserved", "estimated")]
    cells = [throughput, *(f"{size:.2f}" for size in memory), result.get("checkpointed_layers", "")]
    return label + "".join(
        f" {cell} |" for cell in [*cells, f"{result['loss']:.2f}", round(result["setup_seconds"])]
    )


def run_jobs(jobs, inputs, unsloth_python, concurrency):
    for name in {RECIPE_BASES.get(recipe, "kab-36m") for recipe, *_ in jobs}:
        gpu_inputs.write_random_weights(inputs / name)
    matmul_rate = measure_matmul_rate()
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {matmul_rate / 1e12:.0f} TFLOP/s\n")
    headings = [
        "Tokens/s",
        "Training GB",
        "Peak GB",
        "Reserved GB",
        "Dry run GB",
        "Checkpointed",
        "Loss",
        "Setup s",
    ]
    print(
        "| Recipe | Precision | Trainer |", " | ".join(headings), "|\n" + "|---" * (len(headings) + 3) + "|"
    )
    with ThreadPoolExecutor(concurrency) as pool:
        for group in batched(jobs, concurrency):
            results = pool.map(lambda job: run_job(job, inputs, unsloth_python), group)
            for job, result in zip(group, results, strict=True):
                print(format_row(job, result, matmul_rate), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="for inputs and logs; about 20 GB")
    parser.add_argument("--unsloth", metavar="PYTHON", help="the Python of an environment with Unsloth")
    parser.add_argument(
        "--precisions", nargs="+", default=list_fast_precisions()[:-1], choices=["fp16", "bf16"]
    )
    parser.add_argument("--concurrency", type=int, default=1, help="jobs loaded at once; each needs 16 GB")
    parser.add_argument("--memory", action="store_true", help="run every built-in recipe, with no peer")
    options = parser.parse_args()
    inputs = options.out.resolve()
    if not (inputs / f"{PEER_RECIPES[-1]}.parquet").exists():
        gpu_inputs.write_text_inputs(options.corpus, inputs)
    jobs = (
        list_memory_jobs() if options.memory else list_speed_jobs(options.precisions, bool(options.unsloth))
    )
    run_jobs(list(jobs), inputs, options.unsloth, options.concurrency)


if __name__ == "__main__":
    main()
