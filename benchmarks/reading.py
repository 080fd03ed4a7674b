"""Reading corpus-kab in each format: Tiwizi, datatrove's readers and `load_dataset`.

    TIWIZI_DATA=... python -m benchmarks.reading

It needs the `scale` and `dev` extras: datatrove's JSONL reader needs orjson, and does not install it.
Imports are not timed. Tiwizi and `load_dataset` alternate, and each one's best of three runs is shown.
"""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "POLARS_MAX_THREADS": "1"}

import datasets
import polars as pl
from datatrove.pipeline.readers import CSVReader, JsonlReader, ParquetReader
from loguru import logger

from tiwizi.dataset_builders.sources import Source, fetch_source
from tiwizi.profiles import load_profile

DATATROVE = {".csv": CSVReader, ".jsonl": JsonlReader, ".parquet": ParquetReader}
BUILDERS = {".csv": "csv", ".jsonl": "json", ".parquet": "parquet", ".txt": "text"}


def read_with_tiwizi(path: Path) -> int:
    return sum(
        rows.height for rows in fetch_source(Source(location=str(path)), load_profile("kab")).batches()
    )


def read_with_datatrove(path: Path) -> int:
    return sum(1 for _ in DATATROVE[path.suffix](str(path.parent), glob_pattern=path.name).run())


def read_with_datasets(path: Path) -> int:
    with tempfile.TemporaryDirectory() as cache:
        return len(
            datasets.load_dataset(BUILDERS[path.suffix], data_files=str(path), cache_dir=cache)["train"]
        )


class Timing(NamedTuple):
    cpu: float
    wall: float
    rows: int

    def __str__(self) -> str:
        return f"{self.cpu:.2f} ({self.wall:.2f}), {self.rows:,}"


def time_reader(read: Callable[[], int]) -> Timing:
    cpu, wall = time.process_time(), time.perf_counter()
    rows = read()
    return Timing(time.process_time() - cpu, time.perf_counter() - wall, rows)


def main() -> None:
    logger.remove()
    datasets.disable_progress_bars()
    archive = Path(os.environ["TIWIZI_DATA"], "kab/corpus-kab.tar.xz")
    source = fetch_source(Source(location=str(archive)), load_profile("kab"))
    rows = pl.concat(source.batches()).select("line", "text")
    unpacked = Path(os.path.commonpath([part.path for part in source.parts]))
    print("CPU seconds (wall seconds), rows\n\n| Format | Tiwizi | datatrove | datasets |\n|---|--:|--:|--:|")
    print(f"| its {len(source.parts)} files | {time_reader(partial(read_with_tiwizi, unpacked))} | | |")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "rows.txt").write_text(rows["text"].str.join("\n").item(), encoding="utf-8")
        rows.write_csv(directory / "rows.csv")
        rows.write_ndjson(directory / "rows.jsonl")
        rows.write_parquet(directory / "rows.parquet")
        for path in sorted(directory.iterdir()):
            peer = time_reader(partial(read_with_datatrove, path)) if path.suffix in DATATROVE else ""
            runs = [
                (time_reader(partial(read_with_tiwizi, path)), time_reader(partial(read_with_datasets, path)))
                for _ in range(3)
            ]
            tiwizi_timing, datasets_timing = map(min, zip(*runs, strict=True))
            print(f"| {path.suffix} | {tiwizi_timing} | {peer} | {datasets_timing} |")


if __name__ == "__main__":
    main()
