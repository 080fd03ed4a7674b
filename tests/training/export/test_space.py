import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from gradio_client import Client

from tests.support.releases import write_files
from tiwizi.errors import TiwiziError
from tiwizi.hub.publish import push
from tiwizi.training.export import space
from tiwizi.training.export.space import fetch_gguf

# Any import of Tiwizi fails, and ZeroGPU's package is a double.
SPACE_SCRIPT = """
import runpy, sys, types
sys.modules["tiwizi"] = None
zero = sys.modules["spaces"] = types.ModuleType("spaces")
zero.GPU = lambda function: print("GPU function declared")
runpy.run_path("app.py", run_name="__main__")
"""


def parse_front_matter(card):
    return yaml.safe_load(card.split("---\n")[1])


def test_the_pushed_space_runs_alone_on_the_pinned_model(hub, cli, chat_gguf, tmp_path):
    commit = push(chat_gguf, "me/tiny-gguf", "v1.0.0").commit
    assert cli("space", "me/tiny-gguf", "--quant", "q8_0", "--out", tmp_path / "space").code == 0
    assert not [
        request for request in hub.requests if request.startswith("GET") and request.endswith(".gguf")
    ]
    hub.add("model", "me/tiny-gguf", {"by-heart-Q8_0.gguf": "a later file"})
    push(tmp_path / "space", "me/chat", "v1.0.0")

    published = hub.repos["space", "me/chat"]
    assert (published.settings["hardware"], published.settings["sdk"]) == ("zero-a10g", "gradio")
    metadata = parse_front_matter(published.get_files()["README.md"].decode())
    assert (metadata["app_file"], metadata["models"]) == ("app.py", ["me/tiny-gguf"])
    assert f"gradio=={metadata['sdk_version']}\n" in published.get_files()["requirements.txt"].decode()
    assert json.loads(published.get_files()["space.json"])["revision"] == commit
    root = tmp_path / "root"
    root.mkdir()
    for name, content in published.get_files().items():
        (root / name).write_bytes(content)

    environment = os.environ | {"SPACES_ZERO_GPU": "true", "CPU_CORES": "1"}
    command = [sys.executable, "-u", "-c", SPACE_SCRIPT]
    with subprocess.Popen(command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True) as app:
        try:
            assert app.stdout.readline() == "GPU function declared\n"
            client = Client(app.stdout.readline().split()[-1], verbose=False, analytics_enabled=False)
            shown, _ = client.predict("Azul,  amek tettilid\u0323?", "", 0, 1, 1, 100, api_name="/chat")
        finally:
            app.kill()
    assert "Aql-i bxir, iḍelli ččiɣ aɣrum." in shown[1]["content"][0]["text"]


def test_a_402_on_a_cpu_space_explains_the_choices(hub, cli, chat_gguf, tmp_path):
    cli("space", chat_gguf, "--hardware", "cpu", "--out", tmp_path / "space")
    assert json.loads((tmp_path / "space/manifest.json").read_text())["details"]["hardware"] == "cpu-basic"
    hub.fail("POST /api/repos/create", 402)
    outcome = cli("push", tmp_path / "space", "me/chat", "--version", "v1.0.0")
    assert outcome.code == 1
    assert all(choice in outcome.err for choice in ("paid plan", "--hardware zero", "tiwizi chat"))


def test_a_local_model_is_copied_in_up_to_the_limit(cli, chat_gguf, tmp_path, monkeypatch):
    cli("space", chat_gguf, "--out", tmp_path / "space")
    file = json.loads((tmp_path / "space/space.json").read_text())["file"]
    assert (tmp_path / "space" / file).read_bytes() == (chat_gguf / "by-heart-F16.gguf").read_bytes()
    monkeypatch.setattr(space, "MAX_COPIED_MODEL_BYTES", 1000)
    assert "--model-repo" in cli("space", chat_gguf, "--out", tmp_path / "space").err


def test_a_space_stores_its_system_prompt(cli, chat_gguf, tmp_path):
    cli("space", chat_gguf, "--system-prompt", "Kečč d Tiziri.", "--out", tmp_path / "space")
    assert json.loads((tmp_path / "space/space.json").read_text())["system_prompt"] == "Kečč d Tiziri."


def test_a_space_is_pushed_only_after_the_file_that_it_downloads(hub, cli, chat_gguf, tmp_path):
    cli("space", chat_gguf, "--model-repo", "me/gguf@v2.0.0", "--out", tmp_path / "space")
    assert not list(tmp_path.glob("space/*.gguf"))
    write_files(tmp_path / "other", "gguf", {"by-heart-F16.gguf": "another model"})
    for version in ("v1.0.0", "v2.0.0", "v3.0.0"):  # With no repository, no such tag, and another file.
        with pytest.raises(TiwiziError, match="push the GGUF release as that version first"):
            push(tmp_path / "space", "me/chat", "v1.0.0")
        push(tmp_path / "other", "me/gguf", version)
    hub.repos.clear()
    push(chat_gguf, "me/gguf", "v2.0.0")
    push(tmp_path / "space", "me/chat", "v1.0.0")
    assert json.loads(hub.repos["space", "me/chat"].get_files()["space.json"])["revision"] == "v2.0.0"


def test_a_space_of_a_private_model_cannot_be_public(hub, cli, chat_gguf, tmp_path):
    model = shutil.copytree(chat_gguf, tmp_path / "gguf")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["inputs"].append({"name": "family chat", "private": True})
    (model / "manifest.json").write_text(json.dumps(manifest))
    cli("space", model, "--out", tmp_path / "space")
    assert (
        "cannot be public"
        in cli("push", tmp_path / "space", "me/chat", "--version", "v1.0.0", "--public").err
    )


def test_chat_fetches_only_the_file_that_it_serves(hub, chat_gguf):
    push(chat_gguf, "me/tiny-gguf", "v1.0.0")
    path = fetch_gguf("me/tiny-gguf@v1.0.0", "Q8_0")
    assert [file.name for file in path.parent.glob("*.gguf")] == ["by-heart-Q8_0.gguf"]
    assert (
        "hf download me/tiny-gguf by-heart-F16.gguf Modelfile --revision v1.0.0"
        in (path.parent / "README.md").read_text()
    )
