import pytest

from tiwizi.dataset_builders.pdf.files import decode_pdf
from tiwizi.profiles import load_profile


@pytest.fixture(scope="session")
def kabyle():
    return load_profile("kab")


@pytest.fixture
def decode_generated(kabyle, tmp_path):
    """Return a function that saves a `Pdf` and decodes it."""
    return lambda pdf: decode_pdf(pdf.save(tmp_path / "book.pdf"), kabyle)
