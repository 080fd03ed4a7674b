import pytest

pytest.importorskip("llama_cpp")

from tests.support.chat_model import chat_gguf, chat_model, engine  # noqa: F401
