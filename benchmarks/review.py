"""The time that the review page takes to open a corpus and to answer searches.

python -m benchmarks.review CORPUS
"""

import argparse
import time
from pathlib import Path

from tiwizi.review.page import Review
from tiwizi.review.rows import Query

QUERIES = [
    Query(view="browse", search="tamurt"),
    Query(view="browse", search="γef", status="kept", min_score=0.5, document="t"),
    Query(view="doubtful"),
    Query(view="doubtful", search="a"),
    Query(view="sample"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    directory, start_time = parser.parse_args().corpus, time.perf_counter()
    review = Review(directory)
    print(f"Opened {review.table.rows.height:,} rows in {time.perf_counter() - start_time:.1f} s")
    for query in QUERIES:
        start_time, start_cpu_seconds = time.perf_counter(), time.process_time()
        review.list_rows(query)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_seconds
        print(f"{seconds:.3f} s, {cpu_seconds:.3f} CPU s: {query.model_dump(exclude_defaults=True)}")


if __name__ == "__main__":
    main()
