import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.corpora import generate_texts
from tiwizi.dataset_builders.corpus.clustering import find_clusters
from tiwizi.dataset_builders.corpus.hashing import TextBlock, format_ids, hash_texts, parse_ids


def compute_keys(*texts):
    return hash_texts(pl.Series(texts, dtype=pl.String)).tolist()


@pytest.mark.parametrize(
    "texts",
    [
        ["Yenna-yas: «Azul!»", "yenna yas azul", "YENNAYAS, AZUL…"],
        ["Ɣer Ḍelli", "ɣer ḍelli."],
        ["می\u200cروم", "می روم", "میروم؟"],
        ["3,5 km", "3.5 km"],
    ],
)
def test_case_punctuation_and_spacing_do_not_change_a_key(texts):
    assert len(set(compute_keys(*texts))) == 1


def test_letters_diacritics_numbers_and_symbols_change_a_key():
    texts = ["izi", "iẓi", "iz\u0331i", "ızı", "35", "3.5", "36", "-35", "35 %", "3+5", "izi 🙂", "iiz"]
    assert len(set(compute_keys(*texts))) == len(texts)


def test_ids_are_the_same_in_every_release():
    ids = format_ids(hash_texts(pl.Series(["Azul fell-awen.", "سلام"])))
    assert ids.to_list() == ["0f08a7d87a78f335", "4eac42cc8ec53ab6"]
    assert parse_ids(ids).tolist() == compute_keys("Azul fell-awen.", "سلام")


@given(
    st.lists(st.text(st.sampled_from("aɣḍ3-. \n،ی") | st.characters(codec="utf-8"), max_size=12), max_size=6)
)
def test_a_key_does_not_depend_on_adjacent_rows(texts):
    assert compute_keys(*texts) == [compute_keys(text)[0] for text in texts]


def test_keys_do_not_depend_on_block_boundaries():
    texts = generate_texts(9000)
    assert compute_keys(*texts)[3000:] == compute_keys(*texts[3000:])


@given(st.text("abɣ", min_size=1, max_size=20), st.data())
def test_hash_without_spans_equals_the_key_of_the_remainder(text, data):
    start = data.draw(st.integers(0, len(text)))
    stop = data.draw(st.integers(start, len(text)))
    block = TextBlock(pl.Series(["tala", text]))
    keys = block.hash_without_spans(np.array([1]), np.array([4 + start]), np.array([4 + stop]))
    assert keys.tolist() == compute_keys(text[:start] + text[stop:])


@given(st.lists(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 9)), max_size=15), max_size=3))
def test_clusters_are_connected_components(parts):
    expected = list(range(20))
    for part in parts:
        for one, other in (
            (a, b) for a, signature in part for b, other_signature in part if signature == other_signature
        ):
            low, high = sorted((expected[one], expected[other]))
            expected = [low if label == high else label for label in expected]
    arrays = (np.array(part, np.int64).reshape(-1, 2).T for part in parts)
    assert (
        find_clusters(np.arange(20), ((rows, hashes.astype(np.uint64)) for rows, hashes in arrays)).tolist()
        == expected
    )
