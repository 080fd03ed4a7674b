import threading
from types import SimpleNamespace

import pytest

pytest.importorskip("llama_cpp")

from tests.support.chat_model import chat_gguf, chat_model, engine  # noqa: F401
from tiwizi.spaces.app import build_page, launch_page
from tiwizi.spaces.conversation import Chat
from tiwizi.spaces.engine import make_token_decoder
from tiwizi.spaces.metadata import ModelMetadata


class Gate:
    """Blocks each `llama.eval` call until the test releases it."""

    def __init__(self, llama):
        self.allowed, self.reached, self.tokens_read = threading.Semaphore(0), threading.Semaphore(0), []
        step = llama.eval

        def evaluate_when_released(tokens):
            if tokens:
                self.reached.release()
                assert self.allowed.acquire(timeout=60)
                self.tokens_read.append(len(tokens))
            step(tokens)

        llama.eval = evaluate_when_released

    def wait_until_blocked(self):
        assert self.reached.acquire(timeout=60)

    def step(self, count=1):
        """Release `count` calls, and wait until the next one blocks."""
        for _ in range(count):
            self.allowed.release()
            self.wait_until_blocked()

    def open(self):
        self.allowed.release(100_000)


@pytest.fixture
def gate(engine):  # noqa: F811
    gate = Gate(engine.llama)
    yield gate
    gate.open()


@pytest.fixture
def model_metadata(engine):  # noqa: F811
    return ModelMetadata.from_metadata(engine.llama.metadata)


@pytest.fixture
def page(engine, model_metadata):  # noqa: F811
    """The page on loopback, with the text of each prompt that the model was given, and each reply."""
    prompts, replies, submit, decode_token = [], [], engine.submit, make_token_decoder(engine.llama)

    def record_prompt(prompt, *arguments, **options):
        prompts.append(b"".join(map(decode_token, prompt)).decode())
        replies.append(submit(prompt, *arguments, **options))
        return replies[-1]

    engine.submit = record_prompt
    blocks = build_page(chat := Chat(engine, model_metadata))
    yield SimpleNamespace(url=launch_page(blocks), chat=chat, prompts=prompts, replies=replies)
    blocks.close(verbose=False)
