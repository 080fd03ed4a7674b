import json

import pytest

from tests.support.corpora import KABYLE, build_corpus, write_source
from tests.support.instructions import generate_persian, toy_encoder
from tests.support.legacy_pdf import COMMON_KEY, STORY, Face, write_page
from tiwizi.dataset_builders.synthetic.curate import curate
from tiwizi.dataset_builders.synthetic.recipes import CurateRecipe

__all__ = ["toy_encoder"]

MARKUP = "<img src=x onerror=alert(1)> ${alert(2)} {{value}} Azul"
FRENCH = "Je ne sais pas pourquoi il est parti si tôt ce matin."


@pytest.fixture
def build_release(tmp_path):
    """Return a function that builds `corpus` from sentences, and from a PDF with one unsolved glyph."""
    (tmp_path / "books").mkdir()
    pdf = write_page(STORY[:2], face := Face(COMMON_KEY | {"Ж": "\ue123"}))
    write_page([*STORY[2:], "Yufa-d taЖrzuft deg uxxam-nni ɣer tmeddit."], face, pdf).save(
        tmp_path / "books/story.pdf"
    )
    sources = [
        write_source(tmp_path / "sentences", [*KABYLE, KABYLE[0], MARKUP, FRENCH]),
        {"location": str(tmp_path / "books"), "licence": "cc0-1.0"},
    ]
    return lambda *more: build_corpus(tmp_path / "corpus", *sources, *more, identifier="builtin")


@pytest.fixture
def curate_release(tmp_path, toy_encoder):
    """Return a function that curates `set` from three Persian rows and one with an English answer."""
    answers = [
        *(generate_persian(seed, 20) for seed in range(3)),
        "This answer is written in plain English, by mistake.",
    ]
    records = [
        {"instruction": f"{generate_persian(answer, 5)} `i++`", "output": answer} for answer in answers
    ]
    (tmp_path / "rows.json").write_text(json.dumps(records))
    recipe = CurateRecipe(lang="fa", sources=[str(tmp_path / "rows.json")], licence="cc0-1.0")
    return lambda: curate(recipe, tmp_path / "set")
