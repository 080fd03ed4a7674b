"""Tokens per second through the chat page, beside bare llama.cpp and transformers on the same CPU.

python -m benchmarks.chat_page GGUF_RELEASE SOURCE_MODEL [--quant Q8_0] [--threads 1]
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import psutil
import torch
from gradio_client import Client
from playwright.sync_api import sync_playwright
from transformers import AutoModelForCausalLM

from tiwizi.spaces.engine import Engine, Sampling
from tiwizi.spaces.prompts import Prompter
from tiwizi.training.export.space import fetch_gguf

QUESTION = "Write a long story about a village that gathers its olives together."
MAX_NEW_TOKENS = 256
GREEDY = Sampling(temperature=0, max_tokens=MAX_NEW_TOKENS)
TRUNCATION_NOTICE = "Truncated at the length limit."
"""The page shows it only if it generated `MAX_NEW_TOKENS` tokens."""


@contextmanager
def start_server(path: str, threads: int) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "tiwizi", "chat", path, "--threads", str(threads)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().split()[2], psutil.Process(server.pid)
        finally:
            server.kill()


def send_message(client: Client, question: str, tokens: int = MAX_NEW_TOKENS) -> str:
    shown, _ = client.predict(question, "", 0, GREEDY.top_p, GREEDY.repeat_penalty, tokens, api_name="/chat")
    return str(shown[-1]["content"][0]["text"])


def generate_with_client(client: Client) -> None:
    assert TRUNCATION_NOTICE in send_message(client, QUESTION)


@contextmanager
def open_browser_tab(url: str) -> Iterator[Any]:
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        tab = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_loopback]
        ).new_page()
        tab.goto(url)
        tab.get_by_text("Settings").click()
        tab.get_by_label("number input for Temperature").fill("0")
        tab.get_by_label("number input for Max tokens").fill(str(MAX_NEW_TOKENS))
        tab.get_by_text("Settings").click()
        yield tab


def generate_in_browser(tab: Any) -> None:
    tab.locator("#message textarea").fill(QUESTION)
    tab.keyboard.press("Enter")
    tab.wait_for_function(
        "cut => document.querySelector('#chat').textContent.includes(cut)", arg=TRUNCATION_NOTICE, polling=25
    )


def clear_chat(tab: Any) -> None:
    tab.locator("#actions").get_by_text("Clear").click()
    tab.wait_for_selector("#chat .reply", state="detached")


def generate_with_llama_cpp(engine: Engine, prompt: list[int]) -> None:
    list(islice(engine.llama.generate(prompt, temp=0, repeat_penalty=GREEDY.repeat_penalty), MAX_NEW_TOKENS))


def generate_with_transformers(model: Any, prompt: list[int]) -> None:
    ids = torch.tensor([prompt])
    limits = {
        "min_new_tokens": MAX_NEW_TOKENS,
        "max_new_tokens": MAX_NEW_TOKENS,
        "repetition_penalty": GREEDY.repeat_penalty,
    }
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)


def measure_time(run: Callable[[], object], process: psutil.Process) -> tuple[float, float]:
    """Return the wall time of `run`, and the CPU seconds that `process` used meanwhile."""
    start_time, start_cpu_seconds = time.perf_counter(), sum(process.cpu_times()[:2])
    run()
    return time.perf_counter() - start_time, sum(process.cpu_times()[:2]) - start_cpu_seconds


def report_cache_reuse(engine: Engine, prompter: Prompter) -> None:
    first = engine.submit(prompter.encode_chat("", [QUESTION]), GREEDY)
    first.future.result()
    prompt = prompter.encode_chat("", [QUESTION, first.text, "What happened next?"])
    for cache in ("with", "without"):
        start_time = time.perf_counter()
        reply = engine.submit(prompt, Sampling(max_tokens=1))
        reply.future.result()
        seconds = time.perf_counter() - start_time
        print(f"Turn 2 {cache} cache: {reply.cached_token_count} of {len(prompt)} cached, {seconds:.2f} s")
        engine.llama.reset()


def report_concurrent_clients(url: str) -> None:
    topics = ["olives", "figs", "goats", "rivers", "looms", "bees", "snow", "bread"]
    clients = [Client(url, verbose=False, analytics_enabled=False) for _ in topics]
    questions = [f"Write one sentence about {thing}." for thing in topics]
    sequential = [
        send_message(client, question, 32) for client, question in zip(clients, questions, strict=True)
    ]
    for client in clients:
        client.predict(api_name="/clear")
    with ThreadPoolExecutor(8) as pool:
        concurrent_replies = list(pool.map(partial(send_message, tokens=32), clients, questions))
    equal_count = sum(map(str.__eq__, sequential, concurrent_replies))
    print(
        f"8 concurrent clients: {len(set(concurrent_replies))} distinct replies, {equal_count} as when alone"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("source")
    parser.add_argument("--quant")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    path, own_process = fetch_gguf(options.gguf, options.quant), psutil.Process()
    engine = Engine(path, threads=options.threads)
    prompter = Prompter(engine.llama)
    prompt = prompter.encode_chat("", [QUESTION])
    timings = defaultdict(list)
    with ExitStack() as stack:
        url, server = stack.enter_context(start_server(str(path), options.threads))
        client, tab = (
            Client(url, verbose=False, analytics_enabled=False),
            stack.enter_context(open_browser_tab(url)),
        )
        generate_with_llama_cpp(engine, prompt)
        generate_with_client(client)
        for _ in range(options.rounds):
            client.predict(api_name="/clear")
            timings["bare llama.cpp"].append(
                measure_time(partial(generate_with_llama_cpp, engine, prompt), own_process)
            )
            timings["the page, Gradio's client"].append(
                measure_time(partial(generate_with_client, client), server)
            )
            timings["the page, Chromium"].append(measure_time(partial(generate_in_browser, tab), server))
            clear_chat(tab)
        report_concurrent_clients(url)
    report_cache_reuse(engine, prompter)
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(options.source, dtype=dtype)
        timings[f"transformers, {dtype}"].append(
            measure_time(partial(generate_with_transformers, model, prompt), own_process)
        )

    print(f"Load average {psutil.getloadavg()[0]:.1f}")
    print("| Through | Tokens per second | Tokens per CPU second |\n|---|--:|--:|")
    for name, rounds in timings.items():
        seconds, cpu_seconds = map(median, zip(*rounds, strict=True))
        print(f"| {name} | {MAX_NEW_TOKENS / seconds:.1f} | {MAX_NEW_TOKENS / cpu_seconds:.1f} |")


if __name__ == "__main__":
    main()
