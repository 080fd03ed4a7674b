"""The LLM client beside curator, against a loopback server that takes 200 ms, with 50 calls at once.

    python -m benchmarks.generation [--curator PYTHON]

PYTHON is the interpreter of an environment with bespokelabs-curator. Throughput is counted at the server,
from the first request to the last answer, so neither client's start-up counts.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tests.support.llm import Answer, LlmServer

LATENCY, CONCURRENCY, RETRY_AFTER = 0.2, 50, 1
REPLY = {"instruction": "یک پرسش " * 10, "input": "", "output": "این پاسخ است. " * 50}


class Endpoint:
    """The same attempts of the same requests fail for every client."""

    def __init__(self, *, faulty: bool) -> None:
        self._faulty = faulty
        self._attempt_counts: Counter[str] = Counter()
        self._not_before: dict[str, float] = {}
        self.times: list[float] = []
        self.early_retry_count = 0

    def __call__(self, body: dict[str, Any]) -> Answer:
        if not body["messages"] or not body["messages"][-1]["content"].startswith("Example"):
            return Answer({"name": "A", "age": 1})  # Curator probes for rate limits and for JSON output.
        prompt, now = body["messages"][-1]["content"], time.monotonic()
        self.times.append(now)
        self._attempt_counts[prompt] += 1
        self.early_retry_count += now < self._not_before.get(prompt, 0)
        random_value = (
            random.Random(f"{prompt} {self._attempt_counts[prompt]}").random() if self._faulty else 1
        )
        if random_value < 0.10:
            self._not_before[prompt] = now + RETRY_AFTER
            return Answer("Rate limit reached", 429, headers={"Retry-After": str(RETRY_AFTER)})
        return Answer("Server error", 500) if random_value < 0.15 else Answer(REPLY, delay=LATENCY)


def measure_client(name: str, python: str, requests: int, *, faulty: bool) -> str:
    endpoint, script = Endpoint(faulty=faulty), Path(__file__).with_name("generation_clients.py")
    with LlmServer(endpoint) as server, tempfile.TemporaryDirectory() as directory:
        command = [python, str(script), name, server.url, str(requests), str(CONCURRENCY), directory]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr[-3000:])
    result = json.loads(process.stdout.splitlines()[-1])
    rate = result["rows"] / (endpoint.times[-1] + LATENCY - endpoint.times[0])
    cells = [
        name,
        "10% 429, 5% 500" if faulty else "none",
        f"{rate:.0f} ({rate * LATENCY / CONCURRENCY:.0%})",
        f"{1000 * result['cpu'] / requests:.2f}",
        requests - result["rows"],
        endpoint.early_retry_count,
        server.max_in_flight,
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curator", metavar="PYTHON")
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    print("| Client | Faults | Rows/s (of ceiling) | CPU ms/row | Lost | Early retries | Max in flight |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for faulty in (False, True):
        for name, python in (("tiwizi", sys.executable), ("curator", arguments.curator)):
            if python:
                print(measure_client(name, python, arguments.requests, faulty=faulty), flush=True)


if __name__ == "__main__":
    main()
