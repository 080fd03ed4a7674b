"""A model's sampling defaults reach its GGUF metadata, its Modelfile and the chat page."""

import asyncio
import shutil
from contextlib import closing

import gguf
import gradio as gr
import pytest
from transformers import GenerationConfig

from tiwizi import GgufRecipe, export_gguf
from tiwizi.spaces.app import build_page
from tiwizi.spaces.conversation import Chat, Conversation
from tiwizi.spaces.engine import SAMPLING_KEYS, Engine, Sampling
from tiwizi.spaces.metadata import ModelMetadata

ALL_SETTINGS = {"temperature": 0.45, "top_p": 0.8, "top_k": 20, "min_p": 0.1}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            ALL_SETTINGS | {"do_sample": True, "repetition_penalty": 1.2},
            ALL_SETTINGS | {"repeat_penalty": 1.2},
        ),
        ({"do_sample": False}, {"temperature": 0.0}),
        ({}, {}),
    ],
)
def test_the_generation_config_sets_the_sampling_defaults(
    chat_model, tmp_path, monkeypatch, settings, expected
):
    model = shutil.copytree(chat_model, tmp_path / "model")
    GenerationConfig.from_pretrained(model, **settings).save_pretrained(model)
    export_gguf(GgufRecipe(model=model, quants=["Q8_0"]), str(tmp_path / "gguf"))
    path = tmp_path / "gguf/model-Q8_0.gguf"

    fields = gguf.GGUFReader(path).fields
    stored = {name: fields[key].contents() for name, key in SAMPLING_KEYS.items() if key in fields}
    assert stored == pytest.approx(expected)

    sampling = Sampling(**expected)
    modelfile = (tmp_path / "gguf/Modelfile").read_text()
    for name in SAMPLING_KEYS:
        assert f"\nPARAMETER {name} {getattr(sampling, name)}\n" in modelfile

    async def send_message(chat):
        async for _ in chat.stream_reply(Conversation(), "1", "", Sampling(max_tokens=1)):
            pass

    with closing(Engine(path, threads=1)) as engine:
        chat, generate, options = Chat(engine, ModelMetadata("model")), engine.llama.generate, {}
        monkeypatch.setattr(
            engine.llama,
            "generate",
            lambda tokens, **kwargs: options.update(kwargs) or generate(tokens, **kwargs),
        )
        asyncio.run(send_message(chat))
        sliders = [block.value for block in build_page(chat).blocks.values() if isinstance(block, gr.Slider)]
    assert sliders[:3] == [sampling.temperature, sampling.top_p, sampling.repeat_penalty]
    assert chat.default_sampling == sampling
    assert (options["top_k"], options["min_p"]) == (sampling.top_k, sampling.min_p)
