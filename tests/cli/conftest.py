import importlib
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

import tiwizi
from tiwizi.cli import main

ENTRY_POINTS = """
    adapt audit build compare_tokenizers curate decode_file demo draft_profile evaluate_models export_gguf
    extend grow_topics instruct learn_statistics merge normalize_lines plan_adapt plan_pretraining plan_sft
    pretrain push run serve_chat sft synth train_tokenizer write_space
"""
FILES = {
    "tachelhit/profile.yaml": "code: shi_Latn\nname: Tachelhit\nletters: abc",
    "my-kabyle/profile.yaml": "code: kab_Latn\nname: Kabyle\nletters: abc",
    "curate.yaml": "lang: fa\nsources: [a.jsonl]",
    "eval.yaml": "models: [model]",
    "tales.yaml": """
lang: kab
options: {texts: null, license: mit}
stages:
  - {name: corpus, run: build, with: {sources: [{location: $texts, licence: $license}]}}
  - {name: model, run: pretrain, recipe: laptop, with: {dataset_name: $corpus}}
  - {name: gguf, run: gguf, with: {model: $model}}
""",
    **dict.fromkeys(
        [
            "book.txt",
            "texts/a.txt",
            "corpus/a.txt",
            "test.txt",
            "tarifit.txt",
            "kab_Latn.devtest",
            "eng_Latn.devtest",
        ],
        "Azul fell-awen, amek tellam?\n",
    ),
}


@dataclass
class Call(BaseException):
    """Raised in place of running the function `name`."""

    name: str
    arguments: tuple
    keywords: dict


@pytest.fixture
def get_call(tmp_path, monkeypatch):
    """Return a function that runs a command line up to its call of the Python API, and returns that call."""
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")

    def intercept(module, name):
        def raise_call(*arguments, **keywords):
            raise Call(name, arguments, keywords)

        monkeypatch.setattr(importlib.import_module(module), name, raise_call)

    for module, name in [(getattr(tiwizi, name).__module__, name) for name in ENTRY_POINTS.split()]:
        intercept(module, name)
    intercept(tiwizi.learn_statistics.__module__, "learn_neighbor_statistics")
    intercept("tiwizi.dataset_builders.synthetic.estimate", "estimate_synth")
    intercept("tiwizi.dataset_builders.synthetic.estimate", "estimate_curate")

    def run(command_line):
        with pytest.raises(Call) as call:
            main(shlex.split(command_line))
        return call.value

    return run
