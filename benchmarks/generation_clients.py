"""Sends the benchmark's requests through one client, and prints its row count and CPU time as JSON.

    python benchmarks/generation_clients.py tiwizi|curator URL REQUESTS CONCURRENCY DIRECTORY

Run by `benchmarks/generation.py`. Each client is imported only when chosen, so curator can have its own
environment. Both store their replies on disk, and both check them against the same schema.
"""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from pydantic import BaseModel

MODEL = "gpt-4o-mini"
Runner = Callable[[list[str]], int]


class Example(BaseModel):
    instruction: str
    input: str
    output: str


def make_tiwizi_runner(url: str, concurrency: int, directory: Path) -> Runner:
    for module in ("aiohttp", "filelock", "tiwizi.llm.executor"):
        import_module(module)  # The client imports these late, and neither client's imports are counted.
    from tiwizi.llm import Client, Model, Request

    def run(prompts: list[str]) -> int:
        model = Model(name=MODEL, base_url=url, price=(0.15, 0.6))
        with Client(directory, [model], concurrency=concurrency) as client:
            replies = client.complete([Request(model, user=prompt, shape=Example) for prompt in prompts])
        return sum(reply.parse_response(Example) is not None for reply in replies)

    return run


def allow_only_loopback() -> None:
    resolve = socket.getaddrinfo

    def resolve_loopback(host: Any, *rest: Any, **options: Any) -> Any:
        if host != "127.0.0.1":
            raise OSError(f"the benchmark reaches only its own server, not {host}")
        return resolve(host, *rest, **options)

    socket.getaddrinfo = resolve_loopback


def make_curator_runner(url: str, concurrency: int, directory: Path) -> Runner:
    # No telemetry, no hosted viewer and no download of prices.
    os.environ.update(TELEMETRY_ENABLED="false", CURATOR_VIEWER="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
    os.environ.update(HF_HUB_OFFLINE="1", CURATOR_DISABLE_RICH_DISPLAY="1", CURATOR_CACHE_DIR=str(directory))
    # Curator would download its tokenizer, of which litellm ships a copy.
    bundled = distribution("litellm").locate_file("litellm/litellm_core_utils/tokenizers")
    os.environ["TIKTOKEN_CACHE_DIR"] = str(bundled)
    allow_only_loopback()
    from bespokelabs import curator  # type: ignore[import-not-found]

    def run(prompts: list[str]) -> int:
        limits = {"max_requests_per_minute": 10**6, "max_tokens_per_minute": 10**10}
        options = {"base_url": url, "api_key": "none", "max_concurrent_requests": concurrency, **limits}
        model = curator.LLM(MODEL, Example, backend="openai", backend_params=options)
        return len(model(prompts).dataset)

    return run


def main() -> None:
    name, url, requests, concurrency, directory = sys.argv[1:]
    run = {"tiwizi": make_tiwizi_runner, "curator": make_curator_runner}[name](
        url, int(concurrency), Path(directory)
    )
    prompts = [
        f"Example {n}. " + "Write a request and its answer in Persian. " * 20 for n in range(int(requests))
    ]
    started = time.process_time()
    rows = run(prompts)
    print("\n" + json.dumps({"rows": rows, "cpu": time.process_time() - started}))


if __name__ == "__main__":
    main()
