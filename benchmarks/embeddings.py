"""The search for duplicates among 100,000 embeddings, and the speed of encoding.

    TIWIZI_DATA=... python benchmarks/embeddings.py

The search is exhaustive, so its cost does not depend on the vectors. These are sampled with the mean and the
covariance of real ones, and one in a hundred is an injected near-duplicate.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tiwizi.dataset_builders.synthetic.deduplication import Deduplicator, DuplicateRule
from tiwizi.dataset_builders.synthetic.encoder import Encoder, Vectors
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import ENCODER, FilterRecipe
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.inputs import open_model
from tiwizi.profiles import load_profile

ROW_COUNT, DUPLICATE_COUNT, ENCODED_COUNT = 100_000, 1000, 512
AS_LETTERS = str.maketrans("0123456789", "abcdefghij")


@contextmanager
def report_time(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"| {name} | {time.perf_counter() - wall:.2f} | {time.process_time() - cpu:.2f} |", flush=True)


class SampledEncoder(Encoder):
    def __init__(self, real: Vectors) -> None:
        generator, centered = np.random.default_rng(0), real - real.mean(axis=0)
        _, spread, axes = np.linalg.svd(centered / len(real) ** 0.5, full_matrices=False)
        self._vectors = (
            generator.standard_normal((ROW_COUNT, len(spread)), np.float32) * spread
        ) @ axes + real.mean(axis=0)
        self._vectors[-DUPLICATE_COUNT:] = (
            self._vectors[:DUPLICATE_COUNT] + 0.15 * self._vectors[DUPLICATE_COUNT : 2 * DUPLICATE_COUNT]
        )
        self._vectors /= np.linalg.norm(self._vectors, axis=1, keepdims=True)
        self.index_by_text = {str(index).translate(AS_LETTERS): index for index in range(ROW_COUNT)}

    def encode(self, texts: Sequence[str]) -> Vectors:
        return np.asarray(self._vectors[[self.index_by_text[text] for text in texts]])


def main() -> None:
    lines = (
        Path(os.environ["TIWIZI_DATA"], "fa/instructions-4007.jsonl").read_text(encoding="utf-8").splitlines()
    )
    texts = [json.loads(line)["instruction"] for line in lines]
    encoder, profile = Encoder(ENCODER), load_profile("fa")
    sampled_encoder = SampledEncoder(encoder.encode(texts))
    rows = [Row(text) for text in sampled_encoder.index_by_text]
    print("| Job | Seconds | CPU seconds |\n|---|--:|--:|")
    with report_time(f"dedup of {ROW_COUNT:,} embeddings"):
        Deduplicator(
            sampled_encoder, DuplicateRule(FilterRecipe(lang="fa"), load_prompts(profile), profile.code)
        ).apply(rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    found_count = sum(row.rejection is not None for row in rows[-DUPLICATE_COUNT:])

    from sentence_transformers import SentenceTransformer

    baseline, sample = (
        SentenceTransformer(str(open_model(ENCODER).directory), device="cpu"),
        texts[:ENCODED_COUNT],
    )
    baseline.encode(texts[-8:])
    encoder.compute(texts[-8:])
    with report_time(f"encoding {ENCODED_COUNT} prompts, sentence-transformers with default batching"):
        baseline.encode(sample, normalize_embeddings=True)
    with report_time("the same, in Tiwizi's batches"):
        encoder.compute(sample)
    with report_time("the same, from the cache"):
        encoder.encode(sample)
    print(f"\nFound {found_count:,} of {DUPLICATE_COUNT:,} injected duplicates; peak memory: {peak:.2f} GB.")


if __name__ == "__main__":
    main()
