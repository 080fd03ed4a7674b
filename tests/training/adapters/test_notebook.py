"""The Kaggle and Colab notebook, cell by cell, at a tiny size."""

import json
import stat
import subprocess
import sys
from itertools import islice
from pathlib import Path
from urllib.request import url2pathname

import pytest

from tests.support.bases import ENGLISH, publish_base
from tiwizi.release import read_manifest

NOTEBOOK = Path(__file__).parents[3] / "notebooks" / "adapt.ipynb"
TINY = ["--max_steps", 1, "--eval_steps", 1, "--max_length", 96, "--lora_r", 2, "--validation_tokens", 20]
TINY += ["--gradient_accumulation_steps", 1]


def execute_cells(overrides):
    """Yield the namespace after each code cell. `overrides` replaces names after the tagged cells."""
    namespace = {}
    for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
            namespace |= overrides if cell["metadata"].get("tags") else {}
            yield namespace


def execute_notebook(cli, gpu_count=0, **parameters):
    def run_module(module, *arguments):
        if module == "tiwizi":
            result = cli(*arguments)
            assert result.code == 0, result.err
        else:
            subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)

    *_, namespace = execute_cells(parameters | {"run_module": run_module, "count_gpus": lambda: gpu_count})
    return read_manifest(namespace["model"])


@pytest.fixture
def eval_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["--tasks", "answers", "--limit", 2, "--max-new-tokens", 2]


def test_kabyle_goes_from_the_base_to_a_private_adapter(hub, base, corpus, chats, eval_flags, cli):
    Path("english.txt").write_text("\n".join(ENGLISH))
    replay = ["--replay", "{dataset_name: english.txt, share: 0.2, licence: cc0}"]
    flags = {
        "adapt": [*TINY, *replay, "--model_name_or_path", publish_base(hub, base)],
        "sft": TINY,
        "eval": eval_flags,
    }

    manifest = execute_notebook(cli, CORPUS=corpus, INSTRUCTIONS=chats, HUB_USER="speaker", FLAGS=flags)

    assert (manifest.language, manifest.details["adapters"]) == ("kab_Latn", 2)
    assert manifest.results
    pushed = hub.repos["model", "speaker/kab-sft"]
    assert pushed.private
    assert {"adapter_model.safetensors", "tokenizer.json"} <= pushed.get_files("v1.0.0").keys()


def test_persian_runs_qlora_on_two_devices_with_the_same_effective_batch(base, chats, eval_flags, cli):
    sft_flags = [*TINY, "--gradient_accumulation_steps", 4, "--model_name_or_path", base]

    manifest = execute_notebook(
        cli, 2, LANGUAGE="fa", INSTRUCTIONS=chats, FLAGS={"sft": sft_flags, "eval": eval_flags}
    )

    assert (manifest.language, manifest.recipe["load_in_4bit"]) == ("fas_Arab", True)
    assert manifest.details["training"]["hardware"].startswith("2 × ")
    assert manifest.recipe["gradient_accumulation_steps"] == 2


def test_a_read_only_checkout_is_installed_from_a_writable_copy(tmp_path):
    (tmp_path / "tiwizi").mkdir()
    (tmp_path / "tiwizi" / "build.py").touch(mode=0o444)
    for directory in (tmp_path / "tiwizi", tmp_path):
        directory.chmod(0o555)
    modes = {}

    def record_modes(*arguments):
        checkout = Path(url2pathname(arguments[-1].removeprefix("tiwizi[train] @ file://")))
        modes.update({path.name: path.stat().st_mode for path in [checkout, *checkout.rglob("*")]})

    *_, namespace = islice(execute_cells({}), 2)
    namespace["run_module"] = record_modes
    namespace["install_tiwizi"](str(tmp_path))

    assert "build.py" in modes
    assert all(mode & stat.S_IWUSR for mode in modes.values())
