from functools import cache

import numpy as np
import polars as pl
import pytest

from tests.support.corpora import KABYLE
from tiwizi.charmodel.identify import load_identifier
from tiwizi.dataset_builders.corpus.preprocessing import identify_in_context
from tiwizi.profiles import load_profile

CHAT = "ur zrigh ara anda thellidh, azekka ad rohagh gher thaddarth"
FRENCH = "Nous irons demain au village pour voir nos parents."


@cache
def get_identifier():
    return load_identifier(load_profile("kab"))


def label_rows(evidence, **columns):
    defaults = {"file": "a", "document": "a", "continuous": True, "page": None}
    rows = pl.DataFrame({"row": range(evidence.shape[1])}).with_columns(
        **{name: pl.lit(value) for name, value in (defaults | columns).items()}
    )
    return identify_in_context(get_identifier(), evidence, rows)["language"].to_list()


def label_texts(texts, **columns):
    return label_rows(get_identifier().compute_log_likelihoods(pl.Series(texts)), **columns)


def build_evidence(*rows):
    """Each of `rows` maps labels to their log-likelihoods; other labels are very unlikely."""
    labels = get_identifier().labels
    return np.array([[row.get(label, -50) for row in rows] for label in labels], np.float32)


def test_a_printed_book_has_no_chat_spelling_unless_it_is_mostly_typed_so():
    assert "kab_Latn-chat" not in label_texts([*KABYLE, CHAT], page=1)
    assert label_texts([CHAT] * 5 + KABYLE[:1], page=1) == ["kab_Latn-chat"] * 5 + ["kab_Latn"]
    assert label_texts([*KABYLE, CHAT], continuous=False)[-1] == "kab_Latn-chat"


def test_an_interjection_in_a_book_is_not_chat_spelling():
    standard, interjection = {"kab_Latn": -1}, {"kab_Latn": -9, "kab_Latn-chat": -1}
    assert set(label_rows(build_evidence(*[standard] * 300, interjection, standard))) == {"kab_Latn"}


@pytest.mark.parametrize(("language", "other"), [("kab_Latn", "rif_Latn"), ("rif_Latn", "kab_Latn")])
def test_the_document_decides_between_relatives_unless_the_row_is_certain(language, other):
    evidence = build_evidence(
        *[{language: -1, other: -12}] * 200, {language: -3, other: -1}, {language: -1}, {other: -1}
    )
    assert label_rows(evidence, continuous=False) == [language] * 202 + [other]


def test_neighbors_decide_an_ambiguous_row():
    kabyle, french, ambiguous = {"kab_Latn": -1}, {"fra_Latn": -1}, {"kab_Latn": -1, "fra_Latn": -1}
    evidence = build_evidence(
        *[kabyle] * 10, ambiguous, *[kabyle] * 10, *[french] * 5, ambiguous, *[french] * 5
    )
    assert [label_rows(evidence)[index] for index in (10, 26)] == ["kab_Latn", "fra_Latn"]


def test_a_foreign_row_is_rejected_in_any_document():
    assert label_texts([*KABYLE * 200, "Heureusement", *KABYLE, FRENCH])[1000::6] == ["fra_Latn"] * 2


def test_a_document_does_not_affect_the_next():
    evidence = build_evidence(*[{"fra_Latn": -1}] * 50, {"kab_Latn": -1, "fra_Latn": -1})
    assert label_rows(evidence, document=pl.Series(["a"] * 50 + ["b"]))[-1] == "kab_Latn"
