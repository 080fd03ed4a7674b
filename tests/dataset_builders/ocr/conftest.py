import pytest

from tiwizi.profiles import load_profile


@pytest.fixture(scope="session")
def kabyle():
    return load_profile("kab")
