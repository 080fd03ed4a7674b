import gc
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.hub import HubDouble

pytest_plugins = ["tests.support.tiny_model"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")

# The models are too small to gain from threads, and two workers' threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)


def pytest_collection_finish():
    # The libraries are loaded by now. A full collection would go through their million objects each time.
    gc.freeze()


def pytest_unconfigure():
    # Triton's bindings would report the frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TIWIZI_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data():
    """The directory of real data. Tests that need it skip without it."""
    directory = os.environ.get("TIWIZI_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("TIWIZI_DATA does not name the directory of real data")
    return Path(directory).resolve()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A loopback Hub that this process, and those it starts, use in place of the real one."""
    with HubDouble() as double:
        double.patch_environment(monkeypatch, tmp_path / "hf-home")
        yield double


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Run `tiwizi` in this process."""
    from tiwizi.cli import main

    def run(*arguments):
        capfd.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        return Outcome(code, *capfd.readouterr())

    return run
