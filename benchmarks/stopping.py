"""Why a small tuned model does not stop: its trainer, the length of its run, or its size.

    python -m benchmarks.stopping INSTRUCTIONS --out DIR [--runs NAME...] [--concurrency N]

Each run differs from `tiwizi` in one respect. All train LoRA on the same rows, at the same rate and with
one packed row per step; a GPU uses NF4 weights and a CPU fp32. Each model answers held-out questions greedily
and with the sampling defaults that `sft` saves, and then as a GGUF file with the chat page's defaults.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import polars as pl
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from trl import SFTConfig, SFTTrainer

from tiwizi import GgufRecipe, export_gguf
from tiwizi.devices import get_device
from tiwizi.evaluation.answers import count_repeated_ngrams
from tiwizi.inputs import open_dataset
from tiwizi.lineage import load_model, load_tokenizer, open_lineage
from tiwizi.spaces.engine import Engine, Sampling
from tiwizi.spaces.prompts import Prompter
from tiwizi.training.adapters.model import SAMPLING_DEFAULTS
from tiwizi.training.adapters.recipes import SftRecipe
from tiwizi.training.core.execution import choose_hardware, retain_freed_memory
from tiwizi.training.core.inputs import read_splits
from tiwizi.training.sft import sft

HAS_GPU = get_device() != "cpu"
SMALL_BASE, LARGE_BASE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
LEARNING_RATE, MAX_LENGTH = 2e-3, 1024
# Nearly all reference answers are shorter than this.
MAX_NEW_TOKENS, PROMPT_COUNT = 1024, 64 if HAS_GPU else 16
PAGE_PROMPT_COUNT = 30
DECODINGS = {"greedy": {"top_k": 1}, "sampled": SAMPLING_DEFAULTS}
PROCESSORS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


def prepare_process():
    retain_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan again for each batch's length.


def train_tiwizi(base, data, steps, output_directory):
    keys = {"max_steps": steps, "eval_steps": steps, "per_device_train_batch_size": 1}
    keys |= {"learning_rate": LEARNING_RATE, "max_length": MAX_LENGTH, "validation_tokens": 2000}
    sft(SftRecipe(model_name_or_path=base, dataset_name=data, load_in_4bit=HAS_GPU, **keys), output_directory)


def train_stock(base, data, steps, output_directory):
    hardware = choose_hardware()
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=hardware.compute_dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=hardware.compute_dtype, quantization_config=nf4 if HAS_GPU else None, use_kernels=False
    )
    arguments = SFTConfig(
        str(output_directory),
        max_steps=steps,
        per_device_train_batch_size=1,
        packing=True,
        learning_rate=LEARNING_RATE,
        warmup_steps=0.05,
        max_length=MAX_LENGTH,
        activation_checkpointing=False,
        use_cpu=not HAS_GPU,
        fp16=hardware.precision == "fp16",
        bf16=hardware.precision == "bf16",
        save_strategy="no",
        report_to="none",
    )
    chats = read_splits(open_dataset(data), "messages")["train"]["messages"].to_list()
    rows = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = SFTTrainer(model, arguments, train_dataset=rows, peft_config=adapter)
    trainer.train()
    trainer.save_model()


RUNS = {
    "tiwizi": (train_tiwizi, SMALL_BASE, 40),
    "stock-trl": (train_stock, SMALL_BASE, 40),
    "longer": (train_tiwizi, SMALL_BASE, 160),
    "larger": (train_tiwizi, LARGE_BASE, 40),
}


@torch.inference_mode()
def measure_stop_probability(model, tokenizer, chats):
    """Return the median probability of the stop token after the reference answers of `chats`."""
    probabilities = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt")
        logits = model(**inputs.to(model.device), logits_to_keep=1).logits[0, -1]
        probabilities.append(logits.float().softmax(-1)[tokenizer.eos_token_id].item())
    return median(probabilities)


def generate_answers(model, tokenizer, chats):
    """Return each decoding's answers, and whether each stopped. All decodings share one batch."""
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats] * len(DECODINGS),
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    ).to(model.device)
    processors = [
        LogitsProcessorList(make(settings[key]) for key, make in PROCESSORS.items() if settings.get(key))
        for settings in DECODINGS.values()
    ]

    def process_logits(input_ids, logits):
        parts = zip(processors, input_ids.split(len(chats)), logits.split(len(chats)), strict=True)
        return torch.cat([process(ids, scores) for process, ids, scores in parts])

    torch.manual_seed(0)
    neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None, "repetition_penalty": 1.0}
    tokens = model.generate(
        **prompts, **neutral, do_sample=True, max_new_tokens=MAX_NEW_TOKENS, logits_processor=[process_logits]
    )[:, prompts["input_ids"].shape[1] :]
    return pl.DataFrame(
        {
            "decoding": [name for name in DECODINGS for _ in range(len(chats))],
            "answer": tokenizer.batch_decode(tokens, skip_special_tokens=True),
            "stopped": (tokens == tokenizer.eos_token_id).any(1).tolist(),
        }
    )


def count_page_stops(model_directory, chats):
    """Export the model to Q8_0, and count the answers to `chats` that stop under the chat page's defaults."""
    directory = model_directory.with_name(f"{model_directory.name}-gguf")
    export_gguf(GgufRecipe(model=model_directory, quants=["Q8_0"]), directory)
    with closing(Engine(next(directory.glob("*.gguf")))) as engine:
        prompter, defaults = Prompter(engine.llama), Sampling.from_metadata(engine.llama.metadata)
        reasons = [
            engine.submit(prompter.encode_messages(chat[:-1]), replace(defaults, seed=seed)).future.result()
            for seed, chat in enumerate(chats)
        ]
    return reasons.count("finished")


def read_held_out_chats(data, count):
    return read_splits(open_dataset(data), "messages")["validation"]["messages"].shuffle(0)[:count].to_list()


def measure_run(name, data, directory):
    """Train and score the run `name`, and return its table row."""
    train, base, steps = RUNS[name]
    train(base, data, steps, directory / name)
    lineage = open_lineage(str(directory / name))
    model = load_model(lineage, choose_hardware().compute_dtype, get_device())
    tokenizer = load_tokenizer(lineage)
    chats = read_held_out_chats(data, PROMPT_COUNT)
    cells = [name, f"{measure_stop_probability(model, tokenizer, chats):.2f}"]
    answers = generate_answers(model, tokenizer, chats)
    answers.write_ndjson(directory / f"{name}.jsonl")
    for rows in answers.partition_by("decoding", maintain_order=True):
        repeated_count, span_count = map(sum, zip(*map(count_repeated_ngrams, rows["answer"]), strict=True))
        cells += [f"{rows['stopped'].sum()} of {rows.height}", f"{repeated_count / max(span_count, 1):.0%}"]
    chats = read_held_out_chats(data, PAGE_PROMPT_COUNT)
    cells.append(f"{count_page_stops(directory / name, chats)} of {len(chats)}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--concurrency", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    headings = [f"{metric}, {name}" for name in DECODINGS for metric in ("Stop", "Repetition")]
    headings.append("Stop, chat page")
    print(f"| Run | Stop probability | {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) + 1)}")
    with ProcessPoolExecutor(
        options.concurrency, get_context("spawn"), prepare_process, max_tasks_per_child=1
    ) as pool:
        for run in [pool.submit(measure_run, name, options.data, options.out) for name in options.runs]:
            print(run.result(), flush=True)


if __name__ == "__main__":
    main()
