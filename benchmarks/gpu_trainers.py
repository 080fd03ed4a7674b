"""One timed training run of `gpu_speed`. The peers import nothing of Tiwizi, so they run in any environment.

python -m benchmarks.gpu_trainers JOB_JSON
"""

import fcntl
import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

SHARED_KEYS = [
    *("max_steps", "per_device_train_batch_size", "gradient_accumulation_steps", "optim", "learning_rate"),
    *("warmup_steps", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm", "seed", "logging_steps"),
]
MEMORY_CAP_BYTES = 15e9


def make_timer(job, lock, result):
    """Return a callback that times the steps after the warm-up, while no other job holds `lock`."""
    import torch
    from transformers import TrainerCallback

    class StepTimer(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == job.warmup_steps:
                torch.cuda.synchronize()
                result["setup_seconds"] = time.perf_counter() - job.started
                fcntl.flock(lock, fcntl.LOCK_EX)
                self.started = time.perf_counter()
            elif state.global_step == state.max_steps:
                torch.cuda.synchronize()
                seconds = time.perf_counter() - self.started
                fcntl.flock(lock, fcntl.LOCK_UN)
                row_count = args.per_device_train_batch_size * args.gradient_accumulation_steps
                row_count *= state.max_steps - job.warmup_steps
                token_count = row_count * job.token_count / len(train_dataloader.dataset)
                result["tokens_per_second"] = token_count / seconds
                result["training_bytes"] = torch.cuda.max_memory_allocated()
                fcntl.flock(lock, fcntl.LOCK_SH)

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                result["loss"] = float(logs["loss"])

    return StepTimer()


def read_peer_settings(job, output_directory):
    recipe = json.loads(Path(job.inputs, f"{job.recipe}.json").read_bytes())
    settings = {key: recipe[key] for key in SHARED_KEYS} | {
        "output_dir": output_directory,
        "fp16": job.precision == "fp16",
        "bf16": job.precision == "bf16",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_first_step": True,
    }
    lora = {key: recipe.get(key) for key in ("lora_alpha", "lora_dropout")} | {"r": recipe.get("lora_r")}
    return recipe, settings, lora


def run_trainer(job, timer, output_directory):
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

    _, settings, _ = read_peer_settings(job, output_directory)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(Path(job.inputs, job.recipe)), dtype=torch.float32
    )
    windows = torch.from_numpy(np.load(Path(job.inputs, f"{job.recipe}.npy")))
    rows = [{"input_ids": window, "labels": window} for window in windows]
    arguments = TrainingArguments(**settings)
    Trainer(model, arguments, train_dataset=rows, callbacks=[timer]).train()


def train_packed(job, timer, model, tokenizer, settings, **options):
    from datasets import Dataset
    from pyarrow import parquet
    from trl import SFTConfig, SFTTrainer

    rows = Dataset.from_dict(parquet.read_table(Path(job.inputs, f"{job.recipe}.parquet")).to_pydict())
    arguments = SFTConfig(**settings, packing=True)
    trainer = SFTTrainer(
        model=model, args=arguments, train_dataset=rows, processing_class=tokenizer, **options
    )
    trainer.add_callback(timer)
    trainer.train()


def run_trl(job, timer, output_directory):
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    recipe, settings, lora = read_peer_settings(job, output_directory)
    dtype = torch.float16 if job.precision == "fp16" else torch.bfloat16
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(
        job.base,
        dtype=dtype,
        device_map="cuda:0",
        use_kernels=False,
        quantization_config=nf4 if recipe["load_in_4bit"] else None,
    )
    targets = recipe["lora_target_modules"]
    adapter = LoraConfig(
        task_type="CAUSAL_LM", target_modules=targets if len(targets) > 1 else targets[0], **lora
    )
    settings["max_length"] = recipe["max_length"]
    train_packed(job, timer, model, AutoTokenizer.from_pretrained(job.base), settings, peft_config=adapter)


def run_unsloth(job, timer, output_directory):
    import torch
    from unsloth import FastLanguageModel

    recipe, settings, lora = read_peer_settings(job, output_directory)
    model, tokenizer = FastLanguageModel.from_pretrained(
        job.base,
        max_seq_length=recipe["max_length"],
        dtype=torch.float16 if job.precision == "fp16" else torch.bfloat16,
        load_in_4bit=recipe["load_in_4bit"],
    )
    if len(recipe["lora_target_modules"]) > 1:
        lora["target_modules"] = recipe["lora_target_modules"]
    model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing="unsloth", **lora)
    train_packed(job, timer, model, tokenizer, settings | {"max_length": recipe["max_length"]})


def run_tiwizi(job, timer, output_directory):
    """Run the whole stage but for saving the release. Return what the dry run would have said."""
    from unittest.mock import patch

    from transformers import trainer

    from benchmarks.gpu_inputs import load_benchmark_recipe
    from tiwizi.training.core.run import TrainingRun

    keys = {"precision": job.precision} | job.overrides
    stage, recipe = load_benchmark_recipe(job.recipe, Path(job.inputs), **keys)
    trainer.DEFAULT_CALLBACKS.append(timer)
    with (
        patch.object(TrainingRun, "write_release"),
        patch.object(
            TrainingRun, "make_arguments", autospec=True, side_effect=TrainingRun.make_arguments
        ) as spy,
    ):
        stage(recipe, Path(output_directory, "model"))
    execution = spy.call_args.args[2]
    return {"estimated_bytes": execution.peak_bytes, "checkpointed_layers": execution.checkpointed_layers}


def main():
    job = SimpleNamespace(**json.loads(sys.argv[1]), started=time.perf_counter())
    with Path(job.inputs, "gpu.lock").open("w") as lock, tempfile.TemporaryDirectory() as directory:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if job.trainer == "unsloth":
            import unsloth  # noqa: F401 (it patches transformers and TRL, so it comes first)
        import torch

        torch.cuda.set_per_process_memory_fraction(min(MEMORY_CAP_BYTES / torch.cuda.mem_get_info()[1], 1.0))
        if job.precision == "fp16":  # A T4 has neither kernel.
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_cudnn_sdp(False)
        result = {}
        run = {"trainer": run_trainer, "trl": run_trl, "unsloth": run_unsloth, "tiwizi": run_tiwizi}[
            job.trainer
        ]
        result |= run(job, make_timer(job, lock, result), directory) or {}
        result |= {
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }
        print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
