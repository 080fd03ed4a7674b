"""The libraries' private APIs still behave as `tiwizi.compat` expects, and no other module uses one."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.support.tiny_model import create_tiny_recipe
from tiwizi import compat, pretrain

ROOT = Path(__file__).parents[1]
CAPPED_LIBRARIES = ["accelerate", "gradio", "peft", "sacrebleu", "transformers", "trl"]


@pytest.mark.parametrize("library", CAPPED_LIBRARIES)
def test_a_library_whose_private_api_is_used_has_a_version_cap(library):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [
        Requirement(line) for extra in project["optional-dependencies"].values() for line in extra
    ]
    specifiers = [requirement.specifier for requirement in requirements if requirement.name == library]
    assert specifiers
    assert all("<" in {clause.operator for clause in specifier} for specifier in specifiers)


def test_chrf_from_summed_counts_equals_the_public_corpus_score():
    from sacrebleu.metrics.chrf import CHRF

    metric, hypotheses, references = CHRF(word_order=2), ["Azul", "D izi, ih"], ["Azul fell-ak", "D iẓi"]
    counts = compat.count_chrf_ngrams(metric, hypotheses, references)
    assert len(counts) == len(hypotheses)
    score = compat.compute_chrf_score(metric, np.sum(counts, axis=0).tolist())
    assert score == pytest.approx(metric.corpus_score(hypotheses, [references]).score)


def test_use_one_gpu_sets_the_public_gpu_count(tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments(tmp_path, use_cpu=True)
    assert arguments.n_gpu == 0
    compat.use_one_gpu(arguments)
    assert arguments.n_gpu == 1


def test_a_saved_loss_scale_is_ignored_without_a_scaler(tiny_corpus, tmp_path):
    import torch

    assert not pretrain(create_tiny_recipe(tiny_corpus, time_limit=1e-9), tmp_path / "model").complete
    (checkpoint,) = tmp_path.rglob("checkpoint-*")
    torch.save(torch.amp.GradScaler("cpu").state_dict(), checkpoint / "scaler.pt")
    assert pretrain(create_tiny_recipe(tiny_corpus), tmp_path / "model").complete


def test_bitsandbytes_is_imported_without_a_kernel_from_the_hub():
    script = """
import ctypes, kernels
from tiwizi.compat import import_bitsandbytes

find_function = ctypes.CDLL.__getattr__
ctypes.CDLL.__getattr__ = lambda library, name: (
    (lambda: True) if name == "has_avx512bf16_cpu" else find_function(library, name)
)
kernels.get_kernel = lambda *_, **__: print("fetched")
import_bitsandbytes()
from bitsandbytes.backends.cpu import ops
print(ops.gemm_4bit_forward_kernel)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (result.stdout, result.stderr) == ("None\n", "")
