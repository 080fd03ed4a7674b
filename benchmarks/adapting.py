"""`tiwizi adapt` and `tiwizi sft` against stock TRL: same base, rank, rate, batch and wall time.

    python -m benchmarks.adapting adapt CORPUS --out runs/kab
    python -m benchmarks.adapting sft INSTRUCTIONS --out runs/fa

Each trainer runs in its own process, on one thread. Its clock starts before it loads the model, reads the
data or learns its tokens. The learning rate follows that clock, so that every schedule ends on time.
"""

import argparse
import math
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, trainer
from trl import SFTConfig, SFTTrainer

from tiwizi.evaluation.likelihood import estimate_bits_per_character
from tiwizi.evaluation.recipe import EvalRecipe
from tiwizi.evaluation.runtime import score_reference_answers
from tiwizi.evaluation.torch_runtime import TorchRuntime
from tiwizi.inputs import open_dataset
from tiwizi.lineage import open_lineage
from tiwizi.training.adapt import adapt
from tiwizi.training.adapters.recipes import AdaptRecipe, SftRecipe
from tiwizi.training.core.execution import retain_freed_memory
from tiwizi.training.core.inputs import read_splits
from tiwizi.training.sft import sft

BASES = {"adapt": "HuggingFaceTB/SmolLM2-135M", "sft": "HuggingFaceTB/SmolLM2-135M-Instruct"}
COLUMNS = {"adapt": "text", "sft": "messages"}
WARM_UP = 0.05
# More than a thread can take, so that no trainer runs out of rows.
MAX_TOKENS_PER_SECOND = 300
TRAINERS = {
    "stock": "Stock TRL, packed, fp32, no recomputation",
    "memory": "+ freed memory is kept",
    "tiwizi": "+ chunked loss and block attention (Tiwizi)",
    "extended": "+ new tokens (Tiwizi, add_tokens)",
}


class WallClockCallback(TrainerCallback):
    """Sets the rate by the time that is left, stops the run, and counts what went through its steps."""

    def __init__(self, seconds):
        self.start_time = time.perf_counter()
        self.deadline = self.start_time + seconds
        self.steps, self.batches = [], []

    def on_train_begin(self, *_, model, processing_class, **__):
        self.tokenizer, self.training_start_time = processing_class, time.perf_counter()
        model.register_forward_pre_hook(self.record_batch, with_kwargs=True)

    def record_batch(self, model, _, inputs):
        if model.training:
            self.batches.append(inputs["input_ids"].flatten().tolist())

    def on_step_begin(self, *_, **__):
        self.step_start_time = time.perf_counter()

    def on_pre_optimizer_step(self, *_, optimizer, **__):
        middle = (self.step_start_time + time.perf_counter()) / 2
        done = min(1, (middle - self.training_start_time) / (self.deadline - self.training_start_time))
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))

    def on_step_end(self, _, __, control, **___):
        self.end_time = time.perf_counter()
        self.steps.append(self.end_time - self.step_start_time)
        control.should_training_stop = self.end_time + self.steps[-1] / 2 > self.deadline

    def get_metrics(self):
        texts = self.tokenizer.batch_decode(self.batches, skip_special_tokens=True)
        return {
            "Tokens per second": sum(map(len, self.batches)) / sum(self.steps),
            "Characters per second": sum(map(len, texts)) / sum(self.steps),
            "Steps": len(self.steps),
            "Set-up s": self.training_start_time - self.start_time,
            "Total s": self.end_time - self.start_time,
        }


def get_shared_settings(options):
    return {
        "max_steps": math.ceil(options.seconds * MAX_TOKENS_PER_SECOND / options.max_length),
        "max_length": options.max_length,
        "per_device_train_batch_size": 1,
        "learning_rate": options.learning_rate,
        "lr_scheduler_type": "constant",
        "seed": options.seed,
    }


def run_stock(options, out):
    column, settings = COLUMNS[options.stage], get_shared_settings(options)
    rows = read_splits(open_dataset(options.data), column)["train"].select(column)
    row_count = settings["max_steps"] * (32 if column == "text" else 2)
    rows = rows.sample(min(rows.height, row_count), seed=options.seed, shuffle=True)
    arguments = SFTConfig(
        str(out),
        **settings,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        packing=True,
        assistant_only_loss=options.stage == "sft",
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    stock = SFTTrainer(options.base, arguments, train_dataset=Dataset.from_polars(rows), peft_config=lora)
    stock.remove_callback(PrinterCallback)
    stock.train()
    stock.save_model()


def run_tiwizi(options, out, add_tokens):
    stage, recipe = (adapt, AdaptRecipe) if options.stage == "adapt" else (sft, SftRecipe)
    keys = get_shared_settings(options)
    keys |= {"add_tokens": add_tokens, "embedding_learning_rate": options.embedding_learning_rate}
    keys |= {"model_name_or_path": options.base, "dataset_name": options.data, "validation_tokens": 1}
    stage(recipe(**keys, eval_steps=keys["max_steps"]), out)


def run_trainer(name, options, out):
    torch.set_num_threads(1)
    clock = WallClockCallback(options.seconds)
    trainer.DEFAULT_CALLBACKS.append(clock)
    if name == "memory":
        retain_freed_memory()
    if name in ("stock", "memory"):
        run_stock(options, out)
    else:
        run_tiwizi(options, out, options.add_tokens if name == "extended" else 0)
    return clock.get_metrics() | {"Held-out bits per character": measure_held_out_bits(options, str(out))}


def measure_held_out_bits(options, location):
    """As `tiwizi eval` scores them: for conversations, each answer and its stop, given the question."""
    retain_freed_memory()
    column = COLUMNS[options.stage]
    rows = read_splits(open_dataset(options.data), column)["validation"][column].shuffle(0)
    rows = rows.head(options.scored_rows).to_list()
    runtime = TorchRuntime(location, EvalRecipe(models=[location], context=2048))
    if options.stage == "adapt":
        return estimate_bits_per_character(runtime.scorer.compute_text_bits(rows), rows).value
    turns = [(chat[:-1], chat[-1]["content"]) for chat in rows]
    return score_reference_answers(runtime, turns, options.seed)["answer_bits_per_character"].value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=BASES)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True, help="a new directory, for the adapters")
    parser.add_argument("--seconds", type=float, default=200, help="for each trainer")
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--concurrency", type=int, default=1, help="concurrent trainers; give each a core")
    parser.add_argument("--base")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--add-tokens", type=int, default=2000)
    parser.add_argument("--max-length", type=int, help="512 for adapt, 1024 for sft")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--embedding-learning-rate", type=float, default=1e-2)
    parser.add_argument("--scored-rows", type=int, help="300 for adapt, 12 for sft")
    options = parser.parse_args()
    options.base = options.base or BASES[options.stage]
    options.max_length = options.max_length or {"adapt": 512, "sft": 1024}[options.stage]
    options.scored_rows = options.scored_rows or {"adapt": 300, "sft": 12}[options.stage]
    options.out.mkdir(parents=True)
    open_lineage(options.base)  # No trainer pays for the download.

    with ProcessPoolExecutor(options.concurrency, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {name: pool.submit(run_trainer, name, options, options.out / name) for name in options.only}
    results = {TRAINERS[name]: run.result() for name, run in runs.items()}
    headings = next(iter(results.values()))
    print("| Trainer |", " | ".join(headings), "|\n|---|" + "--:|" * len(headings))
    for name, metrics in results.items():
        *rates, bits = metrics.values()
        print(f"| {name} |", " | ".join(f"{rate:.0f}" for rate in rates), f"| {bits:.3f} |")


if __name__ == "__main__":
    main()
