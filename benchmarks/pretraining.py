"""The default optimizer settings against KabyLLM's, on the laptop model, whole process, over two seeds.

    python benchmarks/pretraining.py CORPUS --out DIR

Both get the same data, tokenizer, model and batch. The reference takes its optimizer, rates, schedule and
share of warm-up from `kab-36m`. `tuned-adamw` is the reference with a rate that suits so small a model:
it shows how much of the gain is only that. Results are appended to DIR/results.jsonl as they come.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tiwizi.recipes import read_yaml
from tiwizi.release import is_release, read_manifest
from tiwizi.training.core.launch import RECIPES
from tiwizi.utils.files import get_work_directory

OPTIMIZER_KEYS = ["optim", "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "weight_decay"]
TUNED_RATE = 3e-3


def get_reference_settings() -> dict[str, Any]:
    published = read_yaml(RECIPES / "pretrain" / "kab-36m.yaml")
    settings = {key: published[key] for key in OPTIMIZER_KEYS}
    return settings | {"warmup_steps": published["warmup_steps"] / published["max_steps"]}


def time_run(out: Path, settings: dict[str, Any]) -> dict[str, float]:
    shutil.rmtree(get_work_directory(out))  # A checkpoint left by an earlier benchmark would be resumed.
    flags = [
        f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"
        for key, value in settings.items()
    ]
    command = [sys.executable, "-m", "tiwizi.training.pretrain", "--config=laptop", f"--out={out}", *flags]
    before, started = os.times(), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall, after = time.perf_counter() - started, os.times()
    manifest = read_manifest(out)
    return {
        "tokens": manifest.counts["trained_tokens"],
        "bits": manifest.scores["test_bits_per_character"],
        "wall": wall,
        "cpu": after.children_user + after.children_system - before.children_user - before.children_system,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--reference-steps", type=int, default=2000)
    parser.add_argument("--default-steps", type=int, default=760)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--runs", nargs="+", default=["reference", "default"], help="and tuned-adamw")
    options = parser.parse_args()

    tokenizer = options.out / "tokenizer"
    if not is_release(tokenizer):
        from tiwizi.cli import main as tiwizi

        size = read_yaml(RECIPES / "pretrain" / "laptop.yaml")["vocab_size"]
        tiwizi(["tokenizer", "train", str(options.corpus), f"--vocab-size={size}", f"--out={tokenizer}"])
    runs = {
        "reference": get_reference_settings() | {"max_steps": options.reference_steps},
        "default": {"max_steps": options.default_steps},
        "tuned-adamw": get_reference_settings()
        | {"max_steps": options.default_steps, "learning_rate": TUNED_RATE},
    }
    print("| Recipe | Seed | Tokens | Test bits per character | Wall s | CPU s |\n|---|--:|--:|--:|--:|--:|")
    for seed in options.seeds:
        for name in options.runs:
            shared = {"dataset_name": options.corpus, "tokenizer_name_or_path": tokenizer, "seed": seed}
            result = {"name": name, "seed": seed} | time_run(
                options.out / f"{name}-{seed}", shared | runs[name]
            )
            with (options.out / "results.jsonl").open("a", encoding="utf-8") as results:
                print(json.dumps(result), file=results)
            row = "| {name} | {seed} | {tokens:,} | {bits:.3f} | {wall:.0f} | {cpu:.0f} |"
            print(row.format(**result), flush=True)


if __name__ == "__main__":
    main()
