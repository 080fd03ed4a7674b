import itertools
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiwizi.charmodel.model import (
    SYMBOL_COUNT,
    CharModel,
    WordCounts,
    count_words,
    load_model,
    read_counts,
    read_model,
    write_counts,
)
from tiwizi.charmodel.words import find_hyphenated_pairs, read_word_lists, split_words
from tiwizi.errors import TiwiziError
from tiwizi.profiles import LANGUAGES_DIRECTORY, load_profile


@pytest.fixture(scope="module")
def kabyle():
    return load_model(load_profile("kab"))


def score_word(model, word):
    return model.log_probabilities([word])[0]


def test_words_are_split_at_hyphens_and_apostrophes_and_keep_diacritics():
    assert split_words("Yenna-yas: m'ara Iḍelli, 2019, s3igh") == [
        "yenna",
        "yas",
        "m",
        "ara",
        "iḍelli",
        "s3igh",
    ]
    assert split_words("ad\u0323ar") == ["aḍar"]
    assert find_hyphenated_pairs("Yenna-yas-d - awal") == ["yenna-yas", "yas-d"]


def test_arabic_and_persian_keyboards_give_the_same_words():
    assert split_words("كتاب\u200cهاي خُوب") == split_words("کتاب های خوب")


def test_the_probabilities_of_all_words_add_up_to_nearly_one():
    model = CharModel({"a": 50, "ab": 20, "ba": 9, "b": 1, "aa": 1, "bb": 2, "aba": 1})
    words = ["".join(letters) for length in range(13) for letters in itertools.product("ab", repeat=length)]
    assert 0.95 < np.exp(model.log_probabilities(words)).sum() <= 1


def test_an_unseen_letter_gets_the_unigram_backoff_probability():
    # One word of one letter: every level holds counts of 1, discounted by 0.95.
    spelling = CharModel({"a": 1}).score_spellings(["z"])[0]
    assert spelling == pytest.approx(math.log(0.95**5 / SYMBOL_COUNT * (0.05 / 2 + 0.95 / SYMBOL_COUNT)))


@given(st.lists(st.text(max_size=12), max_size=6))
def test_any_word_has_a_finite_score_that_ignores_its_batch(kabyle, words):
    batch_scores = kabyle.log_probabilities(words)
    assert np.isfinite(batch_scores).all()
    assert batch_scores == pytest.approx([score_word(kabyle, word) for word in words])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("ɣer", "$er"), ("aṭas", "aîas"), ("iḍelli", "ivelli"), ("tettwaḥemmleḍ", "tettwaḍemmleḥ")],
)
def test_correct_spelling_scores_higher_than_legacy_font_text(kabyle, right, wrong):
    assert score_word(kabyle, right) > score_word(kabyle, wrong) + 3


def test_french_is_likelier_in_french(kabyle):
    words = ["algérie", "ouvrage", "publié", "être"]
    assert (load_model("fra_Latn").log_probabilities(words) > kabyle.log_probabilities(words)).all()


@pytest.mark.parametrize(
    ("left", "right", "is_spelling"),
    [
        ("yenna", "yas", True),
        ("d", "yusa", True),
        ("d", "nesuzur", True),
        ("tamur", "t", False),
        ("tad", "dart", False),
    ],
)
def test_a_line_end_hyphen_is_distinguished_from_a_lexical_one(kabyle, left, right, is_spelling):
    assert (kabyle.hyphen_log_odds([(left, right)])[0] > 0) == is_spelling


def test_shipped_kabyle_has_no_lookalike_or_legacy_letter(kabyle):
    assert set(kabyle.letters) == set(load_profile("kab").letters)
    assert set(list(kabyle.letters)[:2]) == {"a", "e"}


def test_shipped_kabyle_has_no_french_word_that_was_taken_for_legacy_keystrokes(kabyle):
    as_deciphered = str.maketrans("oévâ", "ǧẓḍɛ")
    french = {word for word in load_model("fra_Latn").counts if len(word) > 4}
    assert ({word.translate(as_deciphered) for word in french} - french) & kabyle.counts.keys() == set()


def test_shipped_statistics_are_small_and_credited():
    files = list(LANGUAGES_DIRECTORY.glob("**/*words.npz"))
    assert sum(file.stat().st_size for file in files) < 4 << 20
    assert all("(" in str(np.load(file)["credit"]) for file in files)


def test_stored_counts_give_the_same_bytes_and_the_same_model(tmp_path):
    counts = count_words(["Yenna-yas awal, yenna-d ayen."])
    write_counts(counts, tmp_path / "a.npz")
    write_counts(WordCounts(dict(reversed(counts.words.items())), counts.pairs), tmp_path / "b.npz")
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()
    stored = read_model(tmp_path / "a.npz")
    assert stored.pairs == {"yenna-yas": 1, "yenna-d": 1}
    assert score_word(stored, "yennas") == score_word(CharModel(counts.words), "yennas")


def test_rewritten_statistics_are_read_again(tmp_path):
    for time, word in enumerate(["old", "new"]):
        write_counts(WordCounts({word: 1}), tmp_path / "a.npz")
        os.utime(tmp_path / "a.npz", (time, time))
        assert list(read_model(tmp_path / "a.npz").counts) == [word]


def test_corrupt_newer_and_missing_statistics_are_reported(tmp_path):
    (tmp_path / "cut.npz").write_bytes((LANGUAGES_DIRECTORY / "fra_Latn/words.npz").read_bytes()[:999])
    np.savez(tmp_path / "new.npz", format=99)
    for name, cause in (("cut.npz", "corrupt"), ("new.npz", "newer")):
        with pytest.raises(TiwiziError, match=cause):
            read_counts(tmp_path / name, "words")
    with pytest.raises(TiwiziError, match="tiwizi statistics"):
        load_model("xyz_Latn")


def test_a_word_list_adds_words_and_changes_no_count(tmp_path):
    (tmp_path / "mine.txt").write_text("Zorglub\r\nle\r\n", encoding="utf-16")
    plain, extended = load_model("fra_Latn"), load_model("fra_Latn", [tmp_path / "mine.txt"])
    assert extended.counts == plain.counts | {"zorglub": 1}
    assert score_word(extended, "zorglub") > score_word(plain, "zorglub") + 5


def test_hunspell_affixes_are_applied_and_a_circumfix_needs_both_halves(tmp_path):
    (tmp_path / "x.aff").write_text(
        "SET UTF-8\nCIRCUMFIX X\nNEEDAFFIX N\nFORBIDDENWORD F\n"
        "PFX T Y 1\nPFX T 0 t/X .\nSFX D Y 1\nSFX D 0 eḍ/TX [^a]\n"
        "PFX Y Y 1\nPFX Y 0 i .\nSFX P Y 1\nSFX P a in a\n",
        encoding="utf-8",
    )
    (tmp_path / "x.dic").write_text("3\nruḥ/DYN\ntala/PD\nxxx/F\n", encoding="utf-8")
    assert read_word_lists([tmp_path / "x.dic"]) == ["iruḥ", "tala", "talin", "truḥeḍ"]
    (tmp_path / "x.aff").unlink()
    with pytest.raises(TiwiziError, match=r"put x\.aff beside it"):
        read_word_lists([tmp_path / "x.dic"])
