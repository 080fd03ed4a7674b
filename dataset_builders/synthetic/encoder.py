"""Sentence embeddings, cached in a SQLite file per encoder."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tiwizi.errors import TiwiziError, require_extra
from tiwizi.inputs import open_model
from tiwizi.utils.files import get_cache_directory, hash_path, hash_text

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

Vectors = NDArray[np.float32]
FORMAT = 1
MAX_PADDING_FRACTION = 0.1
TOKENS_PER_BATCH = {"cpu": 1024, "accelerator": 16_384}


def batch_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indexes with similar `lengths`, each of at most `max_tokens` with padding.

    sentence-transformers sorts by characters into batches of fixed size, which adds more padding.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        padded = lengths[index] * (len(batch) + 1)
        if batch and (
            padded > max_tokens or lengths[index] > lengths[batch[0]] * (1 + MAX_PADDING_FRACTION) + 1
        ):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class Encoder:
    """The sentence-transformers model at `location`. It is loaded only on a cache miss."""

    def __init__(self, location: str) -> None:
        require_extra("synth", "sentence_transformers")
        self._location = location
        identity = hash_path(Path(location)) if Path(location).exists() else location
        name = hash_text(identity)[:16]
        self._cache_path = get_cache_directory("embeddings") / f"{name}-format{FORMAT}.sqlite"

    @contextmanager
    def _open_cache(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._cache_path, timeout=60)) as cache, cache:
                cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                cache.execute("CREATE TABLE IF NOT EXISTS origin (location TEXT)")
                yield cache
        except sqlite3.DatabaseError as error:
            raise TiwiziError(
                f"{self._cache_path}: {error}; it is only a cache, and may be deleted"
            ) from None

    def encode(self, texts: Sequence[str]) -> Vectors:
        """Return a unit vector for each of `texts`, which must not be empty, from the cache if possible."""
        keys = {text: hashlib.sha256(text.encode()).digest()[:16] for text in texts}
        with self._open_cache() as cache:
            select = "SELECT vector FROM vectors WHERE key = ?"
            entries = {text: cache.execute(select, (key,)).fetchone() for text, key in keys.items()}
            if uncached := [text for text, row in entries.items() if row is None]:
                entries |= {
                    text: (row.tobytes(),) for text, row in zip(uncached, self.compute(uncached), strict=True)
                }
                rows = [(keys[text], entries[text][0]) for text in uncached]
                cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
        return np.stack([np.frombuffer(entries[text][0], np.float32) for text in texts])

    def compute(self, texts: Sequence[str]) -> Vectors:
        """Encode `texts` with the model, bypassing the cache."""
        # Full precision on purpose: int8 is faster, but moves cosines by enough to change what is removed.
        model = self._model
        tokens = model.tokenizer(list(texts), truncation=True, max_length=model.max_seq_length)["input_ids"]
        max_tokens = TOKENS_PER_BATCH["cpu" if model.device.type == "cpu" else "accelerator"]
        vectors: dict[int, Vectors] = {}
        for batch in batch_by_length([len(ids) for ids in tokens], max_tokens):
            encoded = model.encode(
                [texts[index] for index in batch],
                batch_size=len(batch),
                normalize_embeddings=True,
                show_progress_bar=False,
            )
            vectors.update(zip(batch, np.asarray(encoded, np.float32), strict=True))
        return np.stack([vectors[index] for index in range(len(texts))])

    def _resolve_directory(self) -> Path:
        """Return the model's directory. A Hub model is pinned to the commit that filled its cache."""
        if Path(self._location).exists():
            return open_model(self._location).directory
        with self._open_cache() as cache:
            pinned = cache.execute("SELECT location FROM origin").fetchone()
            opened = open_model(pinned[0] if pinned else self._location)
            if not pinned:
                source = opened.inputs[0]
                cache.execute("INSERT INTO origin VALUES (?)", (f"{source.name}@{source.revision}",))
        return opened.directory

    @cached_property
    def _model(self) -> "SentenceTransformer":
        directory = self._resolve_directory()
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            model: SentenceTransformer = SentenceTransformer(str(directory))
        except (ValueError, OSError) as error:
            raise TiwiziError(f"{self._location} does not load as a sentence encoder: {error}") from None
        return model
