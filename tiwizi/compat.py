"""Every use of a library's private API, where it has no public equivalent.

`pyproject.toml` caps each of these libraries below its next minor version, and `tests/test_compat.py`
has a test for each function: run them before raising a cap. Libraries are imported late, inside functions.
The one use outside this module is `spaces/app.py:_configure_queue`, since a Space runs without Tiwizi.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sacrebleu.metrics.chrf import CHRF
    from transformers import Trainer, TrainingArguments


def count_chrf_ngrams(
    metric: "CHRF", hypotheses: Sequence[str], references: Sequence[str]
) -> list[list[int]]:
    """Return each sentence's n-gram counts. The public methods count again for every bootstrap resample."""
    counts: list[list[int]] = metric._extract_corpus_statistics(hypotheses, [references])
    return counts


def compute_chrf_score(metric: "CHRF", count_sums: list[int]) -> float:
    """Return the corpus score for the column sums of `count_chrf_ngrams`."""
    return metric._compute_f_score(count_sums)


def use_one_gpu(arguments: "TrainingArguments") -> None:
    """Keep `Trainer` from using DataParallel. `n_gpu` has no setter, and CUDA may be initialized already."""
    arguments._n_gpu = 1


def ignore_saved_loss_scale(trainer: "Trainer") -> None:
    """Let `trainer`, which has no gradient scaler, resume from a checkpoint that was saved in fp16."""
    trainer._load_scaler = lambda checkpoint: None  # type: ignore[method-assign]


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, before PEFT does, and without its kernel from the Hub.

    On a CPU with AVX512-BF16, the import downloads and runs that kernel, which only inference uses, or
    else warns that `trust_remote_code=True` would allow it.
    """
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        from unittest.mock import Mock, patch

        with patch("kernels.get_kernel", return_value=Mock(gemm_4bit_forward=None)):
            import_module("bitsandbytes")


def create_pretokenized_dpo_trainer(**arguments: Any) -> "Trainer":
    """Return a `DPOTrainer` for datasets that have token ids. Only `SFTTrainer` has an option for that."""
    from trl.trainer.dpo_trainer import DPOTrainer

    class PretokenizedDPOTrainer(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    return PretokenizedDPOTrainer(**arguments)
