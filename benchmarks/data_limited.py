"""The best model from a fixed corpus: the default settings against KabyLLM's, at their best epoch.

    python -m benchmarks.data_limited CORPUS --out DIR [--stride 1|16|64] [--concurrency N]

CORPUS is `tiwizi build` of corpus-kab and kab/books. Four books and FLORES are removed from its training
rows, with every row that shares six words with them. The full size needs a GPU. `--stride N` suits a CPU: it
takes every Nth row, and a reference model with about as many parameters per token as `kab-36m` has.
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

import polars as pl

from benchmarks.vocabulary import remove_overlapping_rows
from tests.support.releases import OPEN, write_dataset
from tiwizi.devices import get_device
from tiwizi.evaluation.likelihood import measure_bits_per_character
from tiwizi.inputs import open_dataset
from tiwizi.lineage import load_model, load_tokenizer, open_lineage
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.recipes import load_recipe
from tiwizi.textfiles import read_lines
from tiwizi.training.core.launch import RECIPES
from tiwizi.training.pretrain import pretrain
from tiwizi.training.scratch.recipes import ModelSize, PretrainRecipe

# Settings are chosen on the validation split and the tuning books, and reported on the rest.
BOOKS = {"tuning books": ["amezgun", "anzaren"], "books": ["amakrad", "ussanditmurt"]}
MAX_SCORED_ROWS = 1000
REFERENCE_KEYS = {"spelling": "standard", "max_steps": -1}
SMALL_KEYS = {"max_length": 128, "rows_in_order": 1, "warmup_steps": 0.05}
# For each stride, the keys that scale `kab-36m` down, and the lengths in epochs that are tried.
REFERENCES = {
    1: ({}, [4, 6, 9]),
    16: (
        SMALL_KEYS | asdict(ModelSize(4, 192, 3, 512, 2048)) | {"per_device_train_batch_size": 16},
        [10, 14],
    ),
    64: (SMALL_KEYS | asdict(ModelSize(3, 96, 3, 256, 1024)) | {"per_device_train_batch_size": 8}, [24, 40]),
}
MAX_HELD_OUT_STRIDE = 8


def write_inputs(corpus, output_directory, stride):
    """Write the training corpus and the held-out texts into `output_directory`."""
    splits = {name: rows.collect() for name, rows in open_dataset(str(corpus)).splits.items()}
    rows, texts = pl.concat(splits.values()), {}
    for name, books in BOOKS.items():
        is_in_books = pl.col("document").str.contains_any([f"{book}.txt" for book in books])
        texts[name] = rows.filter(is_in_books)["text"]
    flores = read_lines(Path(os.environ["TIWIZI_DATA"], "kab/parallel/flores200/kab_Latn.devtest"))
    texts["FLORES"] = pl.Series(map(Normalizer(load_profile("kab")), flores))
    book_names = [book for books in BOOKS.values() for book in books]
    splits["train"] = remove_overlapping_rows(splits["train"], pl.concat(texts.values()), book_names)
    strides = dict.fromkeys(splits, min(stride, MAX_HELD_OUT_STRIDE)) | {"train": stride}
    shards = [
        ("default", name, OPEN.name, split["text"].gather_every(strides[name]))
        for name, split in splits.items()
    ]
    write_dataset(output_directory / "corpus", shards)
    samples = {name: group.shuffle(0).head(MAX_SCORED_ROWS).to_list() for name, group in texts.items()}
    (output_directory / "held-out.json").write_text(json.dumps(samples), encoding="utf-8")


def train_and_score(name, config, overrides, output_directory):
    """Train the built-in recipe `config` with `overrides`, and return its bits per character on each set."""
    keys = {"dataset_name": output_directory / "corpus"} | overrides
    manifest = pretrain(
        load_recipe(PretrainRecipe, config, keys, [RECIPES / "pretrain"]), output_directory / name
    )
    lineage = open_lineage(str(output_directory / name))
    model, tokenizer = load_model(lineage, device=get_device()), load_tokenizer(lineage)
    texts = json.loads((output_directory / "held-out.json").read_bytes())
    scores = {
        set_name: measure_bits_per_character(model, tokenizer, rows).value for set_name, rows in texts.items()
    }
    return {
        "name": name,
        "parameters": manifest.counts["parameters"],
        "epochs": manifest.counts["trained_tokens"] / manifest.counts["data_tokens"],
        "test": manifest.scores["test_bits_per_character"],
    } | scores


def list_runs(seeds, stride):
    size_keys, epoch_counts = REFERENCES[stride]
    for seed in seeds:
        yield f"default-{seed}", None, {"seed": seed}
        # Each length has a complete schedule, which scores better than stopping a long run early.
        for epochs in epoch_counts:
            keys = REFERENCE_KEYS | size_keys | {"seed": seed, "num_train_epochs": epochs}
            yield f"reference-{epochs}-{seed}", "kab-36m", keys


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1])
    parser.add_argument("--stride", type=int, choices=REFERENCES, default=1)
    parser.add_argument("--concurrency", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    if not (options.out / "held-out.json").exists():
        write_inputs(options.corpus, options.out, options.stride)
    with ProcessPoolExecutor(options.concurrency, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [
            pool.submit(train_and_score, *run, options.out)
            for run in list_runs(options.seeds, options.stride)
        ]
    with pl.Config(tbl_formatting="MARKDOWN", tbl_rows=-1, tbl_cols=-1, float_precision=3):
        print(pl.DataFrame([run.result() for run in runs]))


if __name__ == "__main__":
    main()
