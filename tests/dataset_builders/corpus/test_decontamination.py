import pytest

from tests.support.corpora import KABYLE, build_corpus, write_source
from tests.support.sources import fetch_location
from tiwizi.dataset_builders.corpus.decontamination import read_evaluation_sets
from tiwizi.errors import TiwiziError
from tiwizi.profiles import load_profile

FRENCH = ["Le train est arrivé en retard ce matin.", "Nous avons mangé ensemble.", "Il pleut depuis hier."]


def read_set(location):
    return read_evaluation_sets([fetch_location(location)], load_profile("kab"), uses_identifier=True)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [([""], "no readable text"), (["Доброе утро."], "another script"), (FRENCH, "identified as fra_Latn")],
)
def test_a_set_with_no_sentence_in_the_language_is_an_error(tmp_path, texts, cause):
    with pytest.raises(TiwiziError, match=f"has no sentence in Kabyle .*{cause}"):
        read_set(write_source(tmp_path / "a", texts)["location"])


def test_a_multilingual_set_is_accepted(tmp_path):
    assert len(read_set(write_source(tmp_path / "a", FRENCH * 50 + KABYLE)["location"]).row_keys) == 8


@pytest.mark.parametrize("name", ["tatoeba_challenge/fra-kab.fra", "flores200/eng_Latn.devtest"])
def test_the_other_language_of_a_parallel_set_is_an_error(data, name):
    with pytest.raises(TiwiziError, match="has no sentence in Kabyle"):
        read_set(data / "kab/parallel" / name)


@pytest.mark.parametrize(
    ("index", "expected"),
    [(0, "1 rows matched and were removed."), (4, "No row matched, so nothing was removed.")],
)
def test_the_card_states_what_was_removed(tmp_path, index, expected):
    evaluation_set = write_source(tmp_path / "tests", [KABYLE[index]])
    corpus = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", KABYLE[:3]), evaluation_sets=[evaluation_set]
    )
    assert expected in corpus.card
