"""Install the last commit outside the checkout, with each extra alone, and use what was installed.

    python -m scripts.check_installs [EXTRA...] [--via wheel git] [--python 3.12 3.14] [--resolve-only]

An extra's commands must work with it. With the base alone, each that fails must name the extra to install.
Packages come at their newest, as a user gets them, through uv and its variables: on Linux,
UV_TORCH_BACKEND=cpu saves gigabytes. `synth` downloads its encoder; nothing else leaves this machine.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tests.support.hub import TOKEN, HubDouble
from tests.support.llm import LlmServer
from tests.support.user_files import answer_any_schema, write_user_files
from tiwizi import demo

ROOT = Path(__file__).resolve().parent.parent
KABYLE = "--lang kab --license cc0-1.0"
CORPUS = f"build tales english.tsv pairs.xlsx {KABYLE} --test 0.1 --validation 0.1 --out corpus"
TASKS = "instruct kabyle.yaml --corpus corpus --out tasks"
TRAINING_SETUP_COMMANDS = [CORPUS, TASKS, "push demo/model me/base --version v1.0.0"]
STEP = "--max_steps 1 --max_length 128 --per_device_train_batch_size 1"
OPEN_PAGE = """import tiwizi, urllib.request
with tiwizi.{} as url:
    urllib.request.urlopen(url)"""
# Arguments of `tiwizi`, or of `python` where they begin with -c.
COMMANDS = {
    "base": [
        "normalize --lang kab book.txt",
        "decode copied-from-a-book.txt --report text.html",
        CORPUS,
        TASKS,
        "profile texts --code mzb_Latn --out tumzabt",
        "statistics corpus --lang kab --words kab.dic --out my-kabyle",
        "push corpus me/corpus --version v1.0.0",
        f"build me/corpus@v1.0.0 {KABYLE} --out again",
    ],
    "pdf": ["decode book.pdf --report book.html", f"build book.pdf {KABYLE} --out book"],
    "ocr": ["decode pages/1.png"],
    "review": [shlex.join(["-c", OPEN_PAGE.format("serve_review('demo/corpus')")])],
    "synth": [
        "synth --lang fa --model writer --judge judge --rows 4 --out persian",
        "curate alpaca.json --lang fa --license mit --out cleaned",
        "topics --lang fa --model writer --domain sailing --out topics.yaml",
    ],
    "train": [
        "tokenizer train --data corpus --vocab-size 300 --out tokenizer",
        "tokenizer compare tokenizer --lang kab --plot tokens.svg",
        f"pretrain --dataset_name corpus --num_hidden_layers 1 --vocab_size 300 {STEP} --output_dir model",
        "tokenizer extend me/base --data corpus --add 10 --out extended",
        f"adapt --model_name_or_path extended --dataset_name corpus {STEP} --output_dir adapted",
        f"sft --model_name_or_path model --dataset_name tasks --load_in_4bit {STEP} --output_dir tuned",
        f"dpo --model_name_or_path tuned --dataset_name preferences.jsonl {STEP} --output_dir preferred",
        "merge adapted --out merged",
        "eval demo/model --parallel kab_Latn.devtest eng_Latn.devtest --limit 2 --max-new-tokens 2",
    ],
    "gguf": [
        "demo",
        "gguf demo/model --out gguf",
        "eval demo/gguf --limit 2 --max-new-tokens 2",
        "space demo/gguf --out space",
        shlex.join(["-c", OPEN_PAGE.format("serve_chat('demo/gguf')")]),
    ],
    "scale": [f"build tales {KABYLE} --executor local --tasks 2 --workers 1 --out shared"],
    "text-dedup": [f"build books/novel.txt {KABYLE} --dedup-engine text-dedup --out deduplicated"],
    # Its model is a download of over a gigabyte.
    "glotlid": ["-c 'import fasttext, tiwizi.charmodel.identify'"],
    "all": ["demo", f"build book.pdf {KABYLE} --executor local --tasks 1 --out book"],
}
WITHOUT_TORCH = {"base", "pdf", "ocr", "review", "scale", "text-dedup", "glotlid"}
PYTHON_VERSIONS = ["3.12", "3.14", "3.15"]
# PyMuPDF depends on onnxruntime, which has no build for 3.15.
UNSUPPORTED_EXTRAS = {"3.15": {"pdf", "ocr", "all"}}


@dataclass
class Installation:
    """An environment with one extra, and a directory of inputs in which its commands run."""

    python: Path
    directory: Path
    variables: dict[str, str]
    hub_url: str

    def run(self, command: str) -> subprocess.CompletedProcess[str]:
        program = self.python if command.startswith("-c") else self.python.with_name("tiwizi")
        hub = {"HF_ENDPOINT": self.hub_url, "HF_TOKEN": TOKEN, "HF_HOME": str(self.directory / "hub")}
        variables = self.variables | ({} if command in COMMANDS["synth"] else hub)
        line = [str(program), *shlex.split(command)]
        return subprocess.run(line, cwd=self.directory, env=variables, capture_output=True, encoding="utf-8")

    def find_failures(self, extra: str) -> list[str]:
        setup_commands = TRAINING_SETUP_COMMANDS if extra == "train" else []
        failures = [
            f"{command}\n{result.stderr[-2000:]}"
            for command in [*setup_commands, *COMMANDS[extra]]
            if (result := self.run(command)).returncode
        ]
        if extra in WITHOUT_TORCH and self.run("-c 'import torch'").returncode == 0:
            failures.append(f"{extra} installs torch")
        return failures + (self.find_unclear_errors() if extra == "base" else [])

    def find_unclear_errors(self) -> list[str]:
        """Return the commands of other extras that fail without naming the extra to install."""
        failures = []
        for extra in [extra for extra in COMMANDS if extra not in ("base", "all")]:
            for command in (command for command in COMMANDS[extra] if not command.startswith("-c")):
                result = self.run(command)
                expected = rf"\ntiwizi: error: .*'{extra}' extra.*\n$"
                if result.returncode and not re.search(expected, f"\n{result.stderr}"):
                    failures.append(
                        f"{command}\nshould ask for '{extra}', but said:\n{result.stderr[-2000:]}"
                    )
        return failures


def run_uv(*arguments: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
    result = subprocess.run([sys.executable, "-m", "uv", *arguments], capture_output=True, encoding="utf-8")
    if check and result.returncode:
        sys.exit(result.stderr)
    return result


def check_extra(extra: str, source: str, python: str, scratch: Path, inputs: Path | None) -> list[str]:
    """Install `extra` from the URL `source`, and return its failures. Without `inputs`, only resolve it."""
    environment = scratch / "environment"
    run_uv("venv", "--clear", "--python", python, environment)
    requirement = f"{'tiwizi' if extra == 'base' else f'tiwizi[{extra}]'} @ {source}"
    flags = [] if inputs else ["--dry-run"]
    result = run_uv("pip", "install", *flags, "--python", environment, requirement, check=False)
    if result.returncode or inputs is None:
        return [result.stderr[-2000:]] if result.returncode else []
    directory = Path(shutil.copytree(inputs, mkdtemp(dir=scratch), dirs_exist_ok=True))
    with LlmServer(answer_any_schema) as llm, HubDouble() as hub:
        variables = {name: value for name, value in os.environ.items() if name != "OPENAI_API_KEY"} | {
            "OPENAI_BASE_URL": llm.url,
            "TIWIZI_CACHE": str(directory / "cache"),
            "HF_HUB_DISABLE_XET": "1",
            "PYTHONPATH": "",
            # Each environment replaces the last, so their libraries are compiled once.
            "PYTHONPYCACHEPREFIX": str(scratch / "bytecode"),
        }
        interpreter = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        return Installation(interpreter, directory, variables, hub.url).find_failures(extra)


def write_inputs(directory: Path) -> Path:
    write_user_files(directory)
    (directory / "kabyle.yaml").write_text("{lang: kab, tasks: [{kind: translation, language: eng}]}")
    demo(directory / "demo")
    return directory


def check_installs(options: argparse.Namespace, scratch: Path) -> bool:
    clone = scratch / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    run_uv("build", clone, "--out-dir", scratch)
    sources = {"wheel": next(scratch.glob("*.whl")).as_uri(), "git": f"git+{clone.as_uri()}"}
    inputs = None if options.resolve_only else write_inputs(scratch / "inputs")
    passed = True
    for python in options.python:
        run_uv("venv", "--clear", "--python", python, scratch / "environment")
        version = run_uv("python", "find", "--show-version", scratch / "environment").stdout.rpartition(".")[
            0
        ]
        for method, extra in product(options.via, options.extras or COMMANDS):
            if extra in UNSUPPORTED_EXTRAS.get(version, ()):
                continue
            failures = check_extra(extra, sources[method], python, scratch, inputs)
            status = "FAILED" if failures else "works" if inputs else "resolves"
            print(f"Python {version}, {extra}, from {method}: {status}", *failures, sep="\n\n", flush=True)
            passed &= not failures
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("extras", nargs="*", metavar="EXTRA", help=", ".join(COMMANDS))
    parser.add_argument("--via", nargs="+", choices=["wheel", "git"], default=["wheel", "git"])
    parser.add_argument("--python", nargs="+", default=PYTHON_VERSIONS, help="versions or interpreter paths")
    parser.add_argument("--resolve-only", action="store_true", help="resolve dependencies, and run nothing")
    options = parser.parse_args()
    for unknown in set(options.extras) - COMMANDS.keys():
        parser.error(f"no extra is called {unknown}")
    with TemporaryDirectory(prefix="tiwizi-installs-") as scratch:
        sys.exit(not check_installs(options, Path(scratch)))


if __name__ == "__main__":
    main()
