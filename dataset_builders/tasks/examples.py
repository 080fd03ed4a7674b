"""A task's examples, and their sampling and splitting by a hash of their text, which needs no seed."""

import hashlib
import json
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

import polars as pl

from tiwizi.chat_format import Chat
from tiwizi.manifest import Input
from tiwizi.pii_redaction import redact_texts, redact_urls
from tiwizi.utils.files import hash_text

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@dataclass(frozen=True)
class Example:
    messages: Chat
    language: str
    """The ISO 639-3 code of the answer's language."""
    split: Split
    source: Input
    url: str | None = None
    author: str | None = None
    redactions: Counter[str] = field(default_factory=Counter)

    @property
    def id(self) -> str:
        return hash_text(json.dumps(self.messages))[:16]

    @property
    def texts(self) -> list[str]:
        return [message["content"] for message in self.messages]

    @property
    def character_count(self) -> int:
        return sum(map(len, self.texts))

    def replace_texts(self, texts: list[str]) -> "Example":
        """Return a copy whose messages have the contents `texts`."""
        pairs = zip(self.messages, texts, strict=True)
        return replace(self, messages=[message | {"content": text} for message, text in pairs])


@dataclass
class TaskResult:
    examples: list[Example]
    corpus: Input | None = None
    """The release through which the examples' sources were read."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of rejected candidates, by reason."""


def build_messages(prompt: str, answer: str) -> Chat:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def redact_examples(examples: list[Example]) -> list[Example]:
    """Return `examples` without contact details or URL credentials, which are added to their `redactions`."""
    texts = iter(
        redact_texts([text for example in examples for text in (*example.texts, example.author or "")])
    )
    urls = redact_urls(pl.Series([example.url for example in examples], dtype=pl.String))
    redacted = []
    for example, url, url_counts in zip(
        examples, urls.texts, urls.row_counts.iter_rows(named=True), strict=True
    ):
        results = [next(texts) for _ in range(len(example.messages) + 1)]
        *contents, author = (text for text, _ in results)
        counts = sum((counts for _, counts in results), example.redactions + Counter(url_counts))
        redacted.append(
            replace(example.replace_texts(contents), url=url, author=author or None, redactions=counts)
        )
    return redacted


def hash_to_unit_interval(*keys: str) -> float:
    """Hash `keys` to [0, 1). The value fixes splits and samples, so it must never change."""
    return int.from_bytes(hashlib.blake2b("\0".join(keys).encode(), digest_size=6).digest()) / 2**48


def assign_split(key: str, held_out_fraction: float) -> Split:
    """Return the split of `key`. It is the same in every task, so a held-out word is held out of all."""
    hash_value = hash_to_unit_interval("split", key.lower())
    if hash_value < held_out_fraction:
        return "validation"
    return "test" if hash_value >= 1 - held_out_fraction else "train"


def compute_split_sizes(train_size: int, held_out_fraction: float) -> dict[str, int]:
    """Return the maximum size of each split: `train_size`, and `held_out_fraction` of it for each other."""
    return {
        split: train_size if split == "train" else math.ceil(train_size * held_out_fraction)
        for split in SPLITS
    }


def sort_by_hash(candidates: pl.DataFrame, key: pl.Expr, task_name: str) -> pl.DataFrame:
    hash_values = [hash_to_unit_interval(task_name, text) for text in candidates.select(key).to_series()]
    return candidates.sort(pl.Series(hash_values, dtype=pl.Float64), maintain_order=True)


def sample_splits(
    candidates: pl.DataFrame, key: pl.Expr, task_name: str, train_size: int, held_out_fraction: float
) -> pl.DataFrame:
    """Sample each `split` of `candidates` by the hash of `key`. A larger `train_size` only adds rows."""
    sizes = compute_split_sizes(train_size, held_out_fraction)
    max_size = pl.col("split").replace_strict(sizes, return_dtype=pl.Int64)
    return sort_by_hash(candidates, key, task_name).filter(pl.int_range(pl.len()).over("split") < max_size)
