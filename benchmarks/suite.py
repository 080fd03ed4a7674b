"""The benchmarks behind docs/figures.md, each with the arguments that its figures were measured with."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workspace import MissingRequirementError, Workspace

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SFT_FLAGS = ["--seconds=330", "--embedding-learning-rate=3e-3", "--only", "stock", "tiwizi", "extended"]


@dataclass(frozen=True)
class Benchmark:
    module: str
    arguments: Callable[[Workspace], list[str | Path]] = lambda _: []
    needs_data: bool = True


def build_corpus(workspace: Workspace) -> Path:
    sources = [workspace.data / "kab/corpus-kab.tar.xz", workspace.data / "kab/books"]
    return workspace.build_input("corpus", "build", *sources, "--lang", "kab", "--license", "cc-by-sa-4.0")


def curate_persian(workspace: Workspace) -> Path:
    rows = workspace.data / "fa/instructions-4007.jsonl"
    return workspace.build_input("persian", "curate", rows, "--lang", "fa", "--license", "apache-2.0")


def get_corpus_peer_arguments(workspace: Workspace) -> list[str | Path]:
    for_datatrove = ["datatrove==0.10.1", "spacy", "orjson", "xxhash<4", "regex", "tokenizers"]
    python = workspace.install_peer("corpus", *for_datatrove, "text-dedup==0.4.1")
    return ["peers", "--peer-python", python]


def get_chat_page_arguments(workspace: Workspace) -> list[str | Path]:
    if not shutil.which("chromium"):
        raise MissingRequirementError("there is no chromium on PATH")
    return [
        workspace.build_input("chat-gguf", "gguf", CHAT_MODEL, "--quant", "Q8_0"),
        CHAT_MODEL,
        "--rounds",
        "3",
    ]


def get_gpu_arguments(workspace: Workspace, name: str) -> list[str | Path]:
    if not workspace.run_python("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"):
        raise MissingRequirementError("there is no NVIDIA GPU")
    return [build_corpus(workspace), "--out", workspace.reset_run_directory(name)]


# The quick ones come first.
BENCHMARKS = {
    "identification": Benchmark("identification"),
    "language-context": Benchmark("language_context"),
    "small-files": Benchmark("corpus", lambda _: ["small-files"]),
    "duplicates": Benchmark("duplicates"),
    "reading": Benchmark("reading"),
    "generation": Benchmark(
        "generation",
        lambda workspace: ["--curator", workspace.install_peer("curator", "bespokelabs-curator==0.1.31")],
        needs_data=False,
    ),
    "embeddings": Benchmark("embeddings"),
    "gguf-export": Benchmark(
        "gguf_export",
        lambda workspace: [CHAT_MODEL, "--converter", workspace.fetch_gguf_converter()],
        needs_data=False,
    ),
    "eval-harness": Benchmark(
        "eval_harness",
        lambda workspace: [
            CHAT_MODEL,
            "--harness-python",
            workspace.install_peer("lm-eval", "lm-eval[hf]==0.4.13"),
        ],
    ),
    "quantization": Benchmark("quantization", lambda _: [CHAT_MODEL]),
    "chat-page": Benchmark("chat_page", get_chat_page_arguments, needs_data=False),
    "review": Benchmark("review", lambda workspace: [build_corpus(workspace)]),
    "vocabulary": Benchmark("vocabulary", lambda workspace: [build_corpus(workspace)]),
    "decoding": Benchmark("decoding", lambda _: ["--seed", "11"]),
    "persian-pdfs": Benchmark("persian_pdfs"),
    "scans": Benchmark("scans"),
    "corpus-growth": Benchmark("corpus", lambda _: ["growth"]),
    "features": Benchmark("features"),
    "corpus-peers": Benchmark("corpus", get_corpus_peer_arguments),
    "adapt": Benchmark(
        "adapting",
        lambda workspace: ["adapt", build_corpus(workspace), "--out", workspace.reset_run_directory("adapt")],
    ),
    "sft": Benchmark(
        "adapting",
        lambda workspace: [
            "sft",
            curate_persian(workspace),
            "--out",
            workspace.reset_run_directory("sft"),
            *SFT_FLAGS,
        ],
    ),
    "dpo": Benchmark("preferences", lambda workspace: ["--out", workspace.reset_run_directory("dpo")]),
    "tuning-stages": Benchmark(
        "tuning_stages",
        lambda workspace: [build_corpus(workspace), "--out", workspace.reset_run_directory("tuning-stages")],
    ),
    "stopping": Benchmark(
        "stopping",
        lambda workspace: [curate_persian(workspace), "--out", workspace.reset_run_directory("stopping")],
    ),
    "chat-stages": Benchmark(
        "chat_stages",
        lambda workspace: [build_corpus(workspace), "--out", workspace.reset_run_directory("chat-stages")],
    ),
    "pretraining": Benchmark(
        "pretraining",
        lambda workspace: [build_corpus(workspace), "--out", workspace.reset_run_directory("pretraining")],
    ),
    "data-limited": Benchmark(
        "data_limited",
        lambda workspace: [
            build_corpus(workspace),
            "--out",
            workspace.reset_run_directory("data-limited"),
            "--stride=64",
        ],
    ),
    "training-memory": Benchmark("training_memory", lambda _: []),
    "gpu-check": Benchmark("gpu_check", lambda workspace: get_gpu_arguments(workspace, "gpu-check")),
    "gpu-speed": Benchmark(
        "gpu_speed",
        lambda workspace: [
            *get_gpu_arguments(workspace, "gpu-speed"),
            "--unsloth",
            workspace.install_peer("unsloth", "unsloth"),
        ],
    ),
    "gpu-memory": Benchmark(
        "gpu_speed", lambda workspace: [*get_gpu_arguments(workspace, "gpu-memory"), "--memory"]
    ),
}
