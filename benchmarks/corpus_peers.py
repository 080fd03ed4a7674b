"""The corpus job on datatrove or text-dedup: normalize, filter, exact and near dedup, Parquet.

    python benchmarks/corpus_peers.py datatrove|text-dedup ROWS.jsonl OUT

Run by `benchmarks/corpus.py`. It imports nothing of Tiwizi, so the peers can have their own environment.
Their normalization and filtering are minimal, and they identify no language.
"""

import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_LOOKALIKES = str.maketrans("εΣγΓ", "ɛƐɣƔ")
# Without `check_false_positive`, text-dedup removes both copies of a duplicate.
_TEXT_DEDUP_CONFIG = """
input = {{ input_type = "local_hf_dataset", read_arguments = {{ dataset_path = "{out}/distinct" }} }}
output = {{ output_dir = "{out}/result" }}
debug = {{}}

[algorithm]
algorithm_name = "minhash"
text_column = "text"
num_perm = 250
ngram_size = 5
threshold = 0.8
min_length = 1
num_proc = 1
check_false_positive = true
"""


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_LOOKALIKES).split())


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def run_datatrove(rows: Path, out: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import exact_dedup as exact
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter, ParquetWriter

    def clean_documents(documents: Iterable[Any], _rank: int, _world_size: int) -> Iterator[Any]:
        for document in documents:
            document.text = normalize_text(document.text)
            if has_letters(document.text):
                yield document

    def get_text(document: Any) -> str:
        return str(document.text)

    def get_path(name: str) -> str:
        return str(out / name)

    exact_config = exact.ExactDedupConfig(get_text)
    source = JsonlReader(str(rows.parent), glob_pattern=rows.name)
    stages = [
        [source, clean_documents, exact.ExactDedupSignature(get_path("hashes"), exact_config)],
        [exact.ExactFindDedups(get_path("hashes"), get_path("copies"), exact_config)],
        [
            *(source, clean_documents, exact.ExactDedupFilter(get_path("copies"), exact_config)),
            JsonlWriter(get_path("distinct"), compression=None),
            minhash.MinhashDedupSignature(get_path("signatures"), language="kab"),
        ],
        [minhash.MinhashDedupBuckets(get_path("signatures"), get_path("buckets"), lines_to_buffer=1000)],
        [minhash.MinhashDedupCluster(get_path("buckets"), get_path("removed"))],
        [
            JsonlReader(get_path("distinct")),
            minhash.MinhashDedupFilter(get_path("removed")),
            ParquetWriter(get_path("kept")),
        ],
    ]
    for number, stage in enumerate(stages):
        tasks = (
            minhash.MinhashConfig().num_buckets if isinstance(stage[0], minhash.MinhashDedupBuckets) else 1
        )
        LocalPipelineExecutor(stage, tasks, workers=1, logging_dir=get_path(f"logs/{number}")).run()


def run_text_dedup(rows: Path, out: Path) -> None:
    import datasets
    from text_dedup.config.base import load_config_from_toml
    from text_dedup.minhash import main

    seen: set[str] = set()

    def is_new(text: str) -> bool:
        new = text not in seen and has_letters(text)
        seen.add(text)
        return new

    dataset = datasets.Dataset.from_json(str(rows), cache_dir=str(out / "cache"))
    dataset = dataset.map(lambda batch: {"text": list(map(normalize_text, batch["text"]))}, batched=True)
    dataset = dataset.filter(lambda batch: list(map(is_new, batch["text"])), batched=True)
    dataset.save_to_disk(out / "distinct")
    (out / "config.toml").write_text(_TEXT_DEDUP_CONFIG.format(out=out.as_posix()), encoding="utf-8")
    main(load_config_from_toml(out / "config.toml"))
    datasets.load_from_disk(out / "result").to_parquet(out / "kept" / "rows.parquet")


if __name__ == "__main__":
    {"datatrove": run_datatrove, "text-dedup": run_text_dedup}[sys.argv[1]](*map(Path, sys.argv[2:]))
