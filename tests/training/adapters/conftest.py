import pytest

from tests.support.bases import build_chat, write_base, write_chats
from tests.support.tiny_model import generate_sentences, write_corpus
from tiwizi.training.adapters import tuning


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """Tied and padded, like Qwen3-1.7B-Base."""
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="package")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "corpus")


@pytest.fixture(scope="package")
def chats(tmp_path_factory):
    rows = [build_chat(question, "Ih.") for question in generate_sentences(100)]
    return write_chats(tmp_path_factory.mktemp("chats") / "chats", rows)


@pytest.fixture
def trained(monkeypatch):
    """The models as they were in memory when training ended."""
    models, save = [], tuning.save_tuned_model
    monkeypatch.setattr(
        tuning, "save_tuned_model", lambda model, *rest: models.append(model) or save(model, *rest)
    )
    return models
