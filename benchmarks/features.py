"""Every feature through the command line and through Python, on a small and a large input.

    TIWIZI_DATA=... python -m benchmarks.features [--only NAME...] [--size small|large] [--through cli|python]

Each run is a whole process, alone, with an empty cache. The LLM and the Hub are on loopback and answer at
once; `chat` is timed until it serves. Start-up is the time in imports, as `-X importtime` gives it, and the
rate leaves it out.
"""

import argparse
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.feature_inputs import Inputs
from benchmarks.feature_jobs import BASE, FEATURES, OUT, SINGLE_SIZE_FEATURES, Job
from benchmarks.meter import CommandError, ProcessCost, measure_process
from tests.support.hub import TOKEN, HubDouble
from tests.support.instructions import write_example
from tests.support.llm import LlmServer
from tests.support.user_files import answer_any_schema
from tiwizi.dataset_builders.synthetic.recipes import ENCODER
from tiwizi.inputs import open_model

SIZES, INTERFACES = ["small", "large"], ["cli", "python"]
HEADING = "| Feature | Input | Start-up s | Wall s | CPU s | Per second | Peak MB | Slowest imports |"


@dataclass
class FeatureRunner:
    inputs: Inputs

    def get_output(self, name: str) -> str:
        out = self.inputs.directory / "cli" / name
        if not out.exists():
            self.run(name, FEATURES[name](self.inputs, self.get_output), "cli")
        return str(out)

    def answer_request(self, body: dict[str, Any]) -> object:
        def get_real_row(body: dict[str, Any]) -> dict[str, Any]:
            rows = self.inputs.persian_rows
            row = rows[zlib.crc32(body["messages"][-1]["content"].encode()) % len(rows)]
            return write_example(body) | {"instruction": row["instruction"], "output": row["output"]}

        return answer_any_schema(body, get_real_row)

    def run(self, name: str, job: Job, interface: str) -> ProcessCost:
        out = self.inputs.directory / interface / name
        out.parent.mkdir(exist_ok=True)
        if interface == "cli":
            arguments = ["-m", "tiwizi", *(str(out if word == OUT else word) for word in job.command)]
        else:
            arguments = ["-c", f"from pathlib import Path\nout = Path({str(out)!r})\n{job.python}"]
        with LlmServer(self.answer_request) as llm, HubDouble() as hub, TemporaryDirectory() as cache:
            variables = {"OPENAI_BASE_URL": llm.url, "OPENAI_API_KEY": "", "TIWIZI_CACHE": cache}
            if name == "push":
                variables |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
            return measure_process(
                [sys.executable, "-X", "importtime", *arguments], os.environ | variables, job.stop_at
            )

    def measure_feature(self, name: str, interfaces: list[str]) -> str:
        job = FEATURES[name](self.inputs, self.get_output)
        costs = [self.run(name, job, interface) for interface in interfaces]
        shutil.rmtree(self.inputs.directory / "python", ignore_errors=True)

        def format_metric(get_metric: Callable[[ProcessCost], float], format_spec: str) -> str:
            return " / ".join(format(get_metric(cost), format_spec) for cost in costs)

        cells = [
            name,
            f"{job.amount:,} {job.unit}" if job.amount > 1 else job.unit,
            format_metric(lambda cost: cost.imports.total(), ".2f"),
            format_metric(lambda cost: cost.wall, ".2f"),
            format_metric(lambda cost: cost.cpu, ".2f"),
            format_metric(lambda cost: job.amount / (cost.wall - cost.imports.total()), ",.1f")
            if job.amount > 1
            else "",
            format_metric(lambda cost: cost.megabytes, ",.0f"),
            ", ".join(
                f"{module} {seconds:.1f}"
                for module, seconds in costs[0].imports.most_common(3)
                if seconds > 0.1
            ),
        ]
        return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES), metavar="NAME")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args()
    data, start, failed = Path(os.environ["TIWIZI_DATA"]).resolve(), time.perf_counter(), False
    for model in (BASE, ENCODER):
        open_model(model)  # No feature pays for a download.
    print(f"Through {' / '.join(options.through)}.\n\n{HEADING}\n|---|---|--:|--:|--:|--:|--:|---|")
    with TemporaryDirectory(prefix="tiwizi-features-") as scratch:
        runners = [FeatureRunner(Inputs(data, Path(scratch, size), size)) for size in options.size]
        for name in (name for name in FEATURES if name in options.only):
            for runner in runners[:1] if name in SINGLE_SIZE_FEATURES else runners:
                runner.inputs.directory.mkdir(exist_ok=True)
                try:
                    print(runner.measure_feature(name, options.through), flush=True)
                except CommandError as failure:
                    failed = True
                    print(failure, file=sys.stderr)
                    print(f"| {name} | {runner.inputs.size}: failed | | | | | | |", flush=True)
    print(f"\n{time.perf_counter() - start:.0f} seconds in total.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
