"""GGUF releases in llama-server and Ollama, which must build the prompt that the model was trained on."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx2
import pytest
from transformers import AutoTokenizer

from tests.support.bases import write_family_model
from tests.support.chat_model import EXCHANGES
from tests.training.export.test_families import SYSTEM_PROMPT
from tiwizi import GgufRecipe, export_gguf
from tiwizi.manifest import Manifest
from tiwizi.spaces.prompts import build_messages

needs_llama_server = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama-server is not on PATH"
)
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on PATH")
QUESTION = "Azul, amek tettiliḍ?"
CONVERSATIONS = [("", ["Q1"]), ("Other.", ["Q1", "A1", "Q2"]), ("", ["Q1", "A1", "Q2", "A2", "Q3"])]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(command, port, environment=None):
    transport = httpx2.HTTPTransport(retries=7)
    with (
        subprocess.Popen(command, env=environment) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=120) as client,
    ):
        try:
            while client.get("/health").status_code == 503:
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def run_llama_server(path):
    port = find_free_port()
    options = ["-c", "256", "--jinja", "-t", "1", "--host", "127.0.0.1", "--port", str(port)]
    return run_server(["llama-server", "-m", path, *options], port)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A function that creates a model from a release, and returns a function that sends it messages."""
    port, home = find_free_port(), tmp_path_factory.mktemp("ollama")
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    with run_server(["ollama", "serve"], port, environment) as client:

        def create_model(release):
            subprocess.run(
                ["ollama", "create", "m", "-f", "Modelfile"], cwd=release, env=environment, check=True
            )
            body = {"model": "m", "stream": False, "options": {"num_thread": 1, "temperature": 0}}
            return lambda messages, **options: client.post(
                "/api/chat", json=body | {"messages": messages} | options
            ).json()

        yield create_model


# Qwen3.5 has tools and thinking, Mistral moves the system prompt, and Ollama renders Gemma 4 itself.
@pytest.fixture(scope="module", params=["qwen3_5_text", "mistral", "gemma4_text"])
def tuned(request, tmp_path_factory):
    """The GGUF release of a tuned model, and pairs of messages and the prompt that `sft` would render."""
    directory = write_family_model(tmp_path_factory.mktemp("tuned") / "model", request.param)
    details = {"stage": "sft", "form": "full", "base": "base", "data": "chats"}
    manifest = Manifest(kind="model", card="adapter", title="Tuned", details=details)
    (directory / "manifest.json").write_text(manifest.to_json())
    release = directory.with_name("gguf")
    export_gguf(GgufRecipe(model=directory, quants="F16", system_prompt=SYSTEM_PROMPT), release)
    tokenizer, cases = AutoTokenizer.from_pretrained(directory), []
    for system, texts in CONVERSATIONS:
        prompt = tokenizer.apply_chat_template(
            build_messages(system or SYSTEM_PROMPT, texts),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        cases.append((build_messages(system, texts), prompt.removeprefix(tokenizer.bos_token or "")))
    return release, cases


@needs_llama_server
def test_llama_server_answers_from_the_file_and_stops(chat_gguf):
    with run_llama_server(chat_gguf / "by-heart-Q8_0.gguf") as client:
        request = {"messages": build_messages("", [QUESTION]), "temperature": 0}
        choice = client.post("/v1/chat/completions", json=request).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (EXCHANGES[QUESTION], "stop")


@needs_llama_server
def test_llama_server_renders_the_training_prompt(tuned):
    release, cases = tuned
    with run_llama_server(release / "model-F16.gguf") as client:
        for messages, expected in cases:
            assert client.post("/apply-template", json={"messages": messages}).json()["prompt"] == expected


@needs_ollama
def test_ollama_answers_from_the_modelfile_and_stops(ollama, chat_gguf):
    reply = ollama(chat_gguf)(build_messages("", [QUESTION]))
    assert (reply["message"]["content"], reply["done_reason"]) == (EXCHANGES[QUESTION], "stop")


@needs_ollama
def test_ollama_renders_the_training_prompt(ollama, tuned):
    release, cases = tuned
    send_messages = ollama(release)
    for messages, expected in cases:
        rendered = send_messages(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
        if "PARSER" in (release / "Modelfile").read_text():
            expected = expected.replace("\u200c", "")  # SYSTEM has no escapes, and Ollama deletes it.
        assert rendered.removeprefix("<bos>") == expected
