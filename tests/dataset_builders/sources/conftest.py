import pytest

from tests.support.web import WebServer
from tiwizi.utils import retry


@pytest.fixture(autouse=True)
def _disable_retry_delays(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))
    # A later test may be given the same port, and must not find this one's downloads.
    monkeypatch.setenv("TIWIZI_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def web():
    with WebServer() as server:
        yield server
