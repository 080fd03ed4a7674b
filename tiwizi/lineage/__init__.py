"""A model with all that it descends from: a full-precision base, new rows and LoRA adapters."""

from tiwizi.lineage.merging import check_merge, load_model, load_tokenizer, write_merged
from tiwizi.lineage.weights import Adapter, Lineage, Rows, open_lineage

__all__ = [
    "Adapter",
    "Lineage",
    "Rows",
    "check_merge",
    "load_model",
    "load_tokenizer",
    "open_lineage",
    "write_merged",
]
