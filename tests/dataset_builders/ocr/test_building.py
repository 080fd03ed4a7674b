"""Which images `build` reads, and their rows."""

from textwrap import wrap

import polars as pl
import pytest

from tests.support.legacy_pdf import STORY
from tests.support.scans import draw_page
from tiwizi.dataset_builders.readers.formats import read_parts
from tiwizi.dataset_builders.sources.fetching import fetch_source
from tiwizi.dataset_builders.sources.recipe import Source


def list_parts(path, profile, **options):
    return fetch_source(Source(location=str(path), **options), profile).parts


def test_a_directory_of_page_images_is_one_document_with_confidences(kabyle, tmp_path):
    for number, text in enumerate(STORY[:2], 1):
        draw_page(wrap(text, 56)).save(tmp_path / f"{number}.png")
    rows = pl.concat(read_parts(list_parts(tmp_path, kabyle)))
    assert (rows["document"].n_unique(), rows["page"].min(), rows["page_count"][0]) == (1, 1, 2)
    assert set(rows["decoding"]) == {"OCR"}
    assert rows["ocr_confidence"].is_between(0.8, 1).all()


def test_an_excluded_page_is_not_read_with_its_directory(kabyle, tmp_path):
    for name in ("1.png", "2.png", "3.png"):
        (tmp_path / name).write_bytes(b"\x89PNG")
    parts = list_parts(tmp_path, kabyle, exclude=["2.png"])
    assert [(part.name, part.companions) for part in parts] == [("1.png", ()), ("3.png", ())]


@pytest.mark.parametrize("files", [[], ["*"]])
def test_the_photos_of_a_chat_are_not_read(kabyle, tmp_path, files):
    (tmp_path / "chat.txt").write_text("12/03/2021, 10:15 - Dihya: azul\n12/03/2021, 10:16 - Idir: azul\n")
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8")
    assert [part.name for part in list_parts(tmp_path, kabyle, files=files)] == ["chat.txt"]
