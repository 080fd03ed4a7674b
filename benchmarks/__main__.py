"""Run the benchmarks, one at a time. All of them take some hours on two cores.

    TIWIZI_DATA=... python -m benchmarks [NAME...] [--out DIR]

Each one's tables go to DIR/NAME.md, and its commands and progress to DIR/NAME.log. Inputs and peers are
kept in DIR for the next run. To change a benchmark's settings, run its own module.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.suite import BENCHMARKS, Benchmark
from benchmarks.workspace import MissingRequirementError, Workspace


def run_benchmark(name: str, benchmark: Benchmark, out: Path) -> str:
    # The previous tables are replaced only after a successful run.
    tables, unfinished = out / f"{name}.md", out / f"{name}.unfinished.md"
    with (out / f"{name}.log").open("w", encoding="utf-8") as log:
        workspace = Workspace(out, log)
        try:
            if benchmark.needs_data:
                print("Data:", workspace.data, file=log)
            arguments = benchmark.arguments(workspace)
        except MissingRequirementError as reason:
            return f"skipped: {reason}"
        start = time.perf_counter()
        with unfinished.open("w", encoding="utf-8") as file:
            if not workspace.run_python("-u", "-m", f"benchmarks.{benchmark.module}", *arguments, out=file):
                return f"failed: see {log.name}"
    return f"{time.perf_counter() - start:.0f} s: {unfinished.replace(tables)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument(
        "--out", type=Path, default=Path("out/benchmarks"), metavar="DIR", help="out/benchmarks"
    )
    options = parser.parse_args()
    for unknown in set(options.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is called {unknown}; choose from {', '.join(BENCHMARKS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.names or BENCHMARKS:
        print(f"{name:<16}", end="", flush=True)
        print(status := run_benchmark(name, BENCHMARKS[name], options.out.resolve()), flush=True)
        failed |= status.startswith("failed")
    sys.exit(failed)


if __name__ == "__main__":
    main()
