"""Short runs of `adapt`, `sft` and `dpo` on tiny models."""

import json

import torch
from transformers import AutoTokenizer

from tests.support.bases import compute_logits
from tiwizi import AdaptRecipe, DpoRecipe, SftRecipe, adapt, dpo, sft

QUICK = {
    "max_steps": 4,
    "eval_steps": 4,
    "max_length": 96,
    "learning_rate": 0.01,
    "lora_r": 4,
    "lora_alpha": 8,
    "validation_tokens": 60,
}
PROBE = "<|im_start|>Aqcic yečča aɣrum iḍelli.<|im_end|>"


def run_adapt(model, data, out, **keys):
    return adapt(AdaptRecipe(model_name_or_path=model, dataset_name=data, **(QUICK | keys)), out)


def run_sft(model, data, out, **keys):
    return sft(SftRecipe(model_name_or_path=model, dataset_name=data, **(QUICK | keys)), out)


def run_dpo(model, data, out, **keys):
    keys = QUICK | {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 2} | keys
    return dpo(DpoRecipe(model_name_or_path=model, dataset_name=data, **keys), out)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def assert_same_logits(directory, first, second, tolerance=1e-4):
    ids = AutoTokenizer.from_pretrained(directory).encode(PROBE)
    torch.testing.assert_close(
        compute_logits(first, ids), compute_logits(second, ids), atol=tolerance, rtol=0
    )
