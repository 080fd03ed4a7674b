"""`tiwizi dpo` on a real small model: accuracy on held-out pairs, before and after.

    python -m benchmarks.preferences --out runs/dpo

Each prompt is an English sentence of Tatoeba. The chosen answer is its Kabyle translation, and the rejected
one is that translation in chat spelling. There is one validation, so no checkpoint is selected on the pairs.
"""

import argparse
import os
from pathlib import Path

import polars as pl

from tiwizi import DpoRecipe, dpo
from tiwizi.normalize import ChatRespeller, Normalizer
from tiwizi.profiles import load_profile
from tiwizi.textfiles import read_lines

TRAIN_COUNT, HELD_OUT_COUNT, BATCH_SIZE = 64, 50, 4
MAX_CHARACTERS = 25


def write_pairs(directory, seed):
    profile = load_profile("kab")
    normalize, respell = Normalizer(profile), ChatRespeller(profile)
    lines = read_lines(Path(os.environ["TIWIZI_DATA"], "kab/parallel/tatoeba-eng-kab.tsv.xz"))
    rows = [
        ("Translate into Kabyle.", english, normalize(kabyle), respell(normalize(kabyle)))
        for english, kabyle, *_ in (line.split("\t") for line in lines)
        if len(kabyle) <= MAX_CHARACTERS
    ]
    pairs = (
        pl.DataFrame(rows, ["system", "prompt", "chosen", "rejected"], orient="row")
        .filter(pl.col("chosen") != pl.col("rejected"))
        .unique("prompt", maintain_order=True)
        .unique("chosen", maintain_order=True)
        .sample(TRAIN_COUNT + HELD_OUT_COUNT, shuffle=True, seed=seed)
    )
    directory.mkdir(parents=True)
    pairs.head(TRAIN_COUNT).write_ndjson(directory / "train.jsonl")
    pairs.tail(HELD_OUT_COUNT).write_ndjson(directory / "validation.jsonl")
    return directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    recipe = DpoRecipe(
        model_name_or_path=options.base,
        dataset_name=write_pairs(options.out / "pairs", options.seed),
        lang="kab",
        learning_rate=options.learning_rate,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=1,
        eval_steps=TRAIN_COUNT // BATCH_SIZE,
        seed=options.seed,
    )
    print("| Metric | Held-out pairs | 95% interval |\n|---|--:|--:|")
    for result in dpo(recipe, options.out / "model").results:
        print(f"| {result.metric} | {result.value:.0%} | {result.low:.0%} to {result.high:.0%} |")


if __name__ == "__main__":
    main()
