import pytest

from tests.support.instructions import toy_encoder

__all__ = ["toy_encoder"]


@pytest.fixture(autouse=True)
def _no_account(monkeypatch):
    monkeypatch.setattr("tiwizi.llm.executor.INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr("tiwizi.llm.batch.DEBOUNCE_SECONDS", 0.05)
    for variable in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(variable, raising=False)
