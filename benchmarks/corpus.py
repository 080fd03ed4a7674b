"""End-to-end cost of `tiwizi build`, datatrove and text-dedup on all of corpus-kab.

    TIWIZI_DATA=... python -m benchmarks.corpus peers [--peer-python PATH]
    TIWIZI_DATA=... python -m benchmarks.corpus growth
    TIWIZI_DATA=... python -m benchmarks.corpus small-files

`peers` needs datatrove (with spacy, orjson and xxhash<4) and text-dedup in the Python that it is given.
`growth` builds the same input and ten times as much. Both run on sentences and on long documents.
`small-files` builds 20,000 text files of 10 distinct lines each.
"""

import argparse
import os
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.meter import ProcessCost, measure_process
from benchmarks.workspace import NO_TELEMETRY
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.release import read_manifest
from tiwizi.textfiles import read_lines
from tiwizi.utils.files import list_files

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
OFFLINE = NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}


def measure_command(*command: str | Path) -> ProcessCost:
    return measure_process(command, os.environ | ONE_THREAD | OFFLINE)


def format_cost(cost: ProcessCost) -> str:
    return f"{cost.cpu:.1f} | {cost.wall:.1f} | {cost.megabytes:,.0f}"


def run_tiwizi(source: Path, out: Path, *options: str) -> ProcessCost:
    shutil.rmtree(out, ignore_errors=True)
    terms = ["--lang", "kab", "--license", "cc-by-sa-4.0"]
    return measure_command(sys.executable, "-m", "tiwizi", "build", source, *terms, "--out", out, *options)


def load_lines(corpus: Path) -> pl.DataFrame:
    files = (pl.DataFrame({"file": name, "text": read_lines(corpus / name)}) for name in list_files(corpus))
    return pl.concat(file for file in files if file.height).filter(pl.col("text").str.contains(r"\S"))


def generate_variant_corpus(lines: pl.DataFrame, number: int) -> pl.DataFrame:
    """Return new text with the duplicate rate of `lines`: last words are shuffled, seeded by `number`."""
    distinct = lines.select("text").unique(maintain_order=True)
    endings = pl.col("text").str.extract(r"(\S+)\s*$").shuffle(seed=number)
    changed = distinct.with_columns(new=pl.col("text").str.replace(r"\S+\s*$", "") + endings)
    return (
        lines.join(changed, on="text", maintain_order="left").select("file", text="new") if number else lines
    )


def generate_documents(lines: pl.DataFrame, seed: int) -> list[str]:
    """Join `lines` into documents of 10 to 200 lines. A fifth get a copy with up to 5% of words deleted."""
    generator, texts = random.Random(seed), Normalizer(load_profile("kab")).column(lines["text"]).to_list()
    documents, start = [], 0
    while start < len(texts):
        length = generator.randint(10, 200)
        documents.append(" ".join(texts[start : start + length]))
        start += length
        if generator.random() < 0.2:
            deletion_rate = generator.uniform(0, 0.05)
            documents.append(
                " ".join(word for word in documents[-1].split() if generator.random() > deletion_rate)
            )
    return documents


def write_rows(path: Path, texts: list[str] | pl.Series) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame({"text": texts}).with_row_index("id", 1).cast({"id": pl.String}).write_ndjson(path)
    return path


def find_similar_pairs(documents: list[str]) -> set[tuple[int, int]]:
    """Return the pairs of `documents` with Jaccard >= 0.8, by a sparse matrix product, without Tiwizi."""
    import regex
    from sklearn.feature_extraction.text import CountVectorizer

    words = regex.compile(r"[\p{L}\p{M}\p{N}\p{S}]+").findall
    counter = CountVectorizer(tokenizer=words, token_pattern=None, ngram_range=(5, 5), binary=True)
    sets = counter.fit_transform(documents)
    overlaps = (sets @ sets.T).tocoo()
    sizes = overlaps.diagonal()
    left, right, shared = overlaps.row, overlaps.col, overlaps.data
    is_similar = (left < right) & (5 * shared >= 4 * (sizes[left] + sizes[right] - shared))
    return set(zip((left[is_similar] + 1).tolist(), (right[is_similar] + 1).tolist(), strict=True))


def format_accuracy(removed: set[int], pairs: set[tuple[int, int]]) -> str:
    """Format the precision and recall of the `removed` rows, given the true near-duplicate `pairs`."""
    precision = len(removed & {row for pair in pairs for row in pair}) / len(removed)
    return f"{precision:.4f} | {sum(not removed.isdisjoint(pair) for pair in pairs) / len(pairs):.4f}"


def score_release(out: Path, pairs: set[tuple[int, int]]) -> str:
    log = pl.read_parquet(out / "local" / "rejected")
    filtered = set(log.filter(pl.col("duplicate_of").is_null())["line"])
    return format_accuracy(set(log["line"]) - filtered, {pair for pair in pairs if filtered.isdisjoint(pair)})


def benchmark_peers(corpus: Path, scratch_directory: Path, inputs: list[str], python: str) -> None:
    lines = load_lines(corpus)
    documents = generate_documents(lines, seed=0)
    pairs = find_similar_pairs(documents)
    long_rows = write_rows(scratch_directory / "documents.jsonl", documents)
    # The peers get one clean JSONL file instead of the 265 raw files.
    jobs = [
        ("sentences", lines.height, corpus, write_rows(scratch_directory / "sentences.jsonl", lines["text"])),
        ("documents", len(documents), long_rows, long_rows),
    ]
    print(f"{len(pairs):,} pairs of documents reach a Jaccard similarity of 0.8\n")
    print("| Input | Tool | CPU s | Wall s | Peak MB | Rows per CPU s | CPU ratio | Precision | Recall |")
    for name, rows, tiwizi_input, peer_input in (job for job in jobs if job[0] in inputs):
        out, is_long = scratch_directory / "out", name == "documents"
        tiwizi_cost = sorted((run_tiwizi(tiwizi_input, out) for _ in range(3)), key=lambda cost: cost.cpu)[1]
        results = {"Tiwizi": (tiwizi_cost, score_release(out, pairs) if is_long else "|")}
        if is_long:
            cost = run_tiwizi(tiwizi_input, out, "--dedup-engine", "text-dedup")
            results["Tiwizi, text-dedup engine"] = cost, score_release(out, pairs)
        for peer in ("datatrove", "text-dedup"):
            shutil.rmtree(out)
            cost = measure_command(python, Path(__file__).with_name("corpus_peers.py"), peer, peer_input, out)
            removed = set(range(1, rows + 1)) - set(pl.read_parquet(out / "kept")["id"].cast(pl.Int64))
            results[peer] = cost, format_accuracy(removed, pairs) if is_long else "|"
        for tool, (cost, scores) in results.items():
            speed = f"{rows / cost.cpu:,.0f} | {cost.cpu / tiwizi_cost.cpu:.1f}"
            print(f"| {rows:,} {name} | {tool} | {format_cost(cost)} | {speed} | {scores} |", flush=True)


def benchmark_growth(corpus: Path, scratch_directory: Path, inputs: list[str]) -> None:
    lines = load_lines(corpus)
    for number in range(10):
        copy = generate_variant_corpus(lines, number)
        write_rows(
            scratch_directory / "documents" / str(number) / "rows.jsonl",
            generate_documents(copy, seed=number),
        )
        for (name,), file in copy.partition_by("file", as_dict=True).items():
            path = scratch_directory / "sentences" / str(number) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(file["text"].str.join("\n").item() + "\n", encoding="utf-8")
    print("| Input | Rows read | Rows kept | CPU s | Wall s | Peak MB | Growth in CPU time |")
    for name in inputs:
        costs = []
        for source in (scratch_directory / name / "0", scratch_directory / name):
            costs.append(run_tiwizi(source, scratch_directory / "out"))
            counts = read_manifest(scratch_directory / "out").counts
            rows = f"{counts['rows_in']:,} | {counts['kept']:,}"
            print(
                f"| {name} | {rows} | {format_cost(costs[-1])} | {costs[-1].cpu / costs[0].cpu:.1f} |",
                flush=True,
            )


def benchmark_small_files(corpus: Path, scratch_directory: Path) -> None:
    lines = load_lines(corpus)["text"].unique(maintain_order=True)
    (directory := scratch_directory / "files").mkdir()
    for index in range(20_000):
        (directory / f"{index}.txt").write_text("\n".join(lines.slice(10 * index, 10)), encoding="utf-8")
    print("| Input | CPU s | Wall s | Peak MB |")
    print(f"| 20,000 files | {format_cost(run_tiwizi(directory, scratch_directory / 'out'))} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["peers", "growth", "small-files"])
    parser.add_argument("--peer-python", default=sys.executable)
    kinds = ["sentences", "documents"]
    parser.add_argument("--inputs", nargs="+", choices=kinds, default=kinds)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        with tarfile.open(Path(os.environ["TIWIZI_DATA"], "kab", "corpus-kab.tar.xz")) as archive:
            archive.extractall(scratch_directory / "corpus", filter="data")
        if arguments.job == "peers":
            benchmark_peers(
                scratch_directory / "corpus", scratch_directory, arguments.inputs, arguments.peer_python
            )
        elif arguments.job == "small-files":
            benchmark_small_files(scratch_directory / "corpus", scratch_directory)
        else:
            benchmark_growth(scratch_directory / "corpus", scratch_directory, arguments.inputs)


if __name__ == "__main__":
    main()
