import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiwizi.errors import find_close_match, suggest_choice

KEYS = ["seed", "max_steps", "eval_steps", "max_length", "max_tokens", "learning_rate", "num_train_epochs"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("sead", "seed"),
        ("MAX_STEPS", "max_steps"),
        ("max_seq_length", "max_length"),
        ("epochs", "num_train_epochs"),
        ("deepspeed", None),
        ("save_steps", None),
        ("min_tokens", None),
        ("", None),
    ],
)
def test_only_a_close_match_is_suggested(word, expected):
    assert find_close_match(word, KEYS) == expected


@given(st.sampled_from(KEYS), st.data())
def test_a_transposed_or_omitted_letter_is_corrected(key, data):
    index = data.draw(st.integers(0, len(key) - 2))
    assert find_close_match(key[:index] + key[index + 1] + key[index] + key[index + 2 :], KEYS) == key
    assert find_close_match(key[:index] + key[index + 1 :], KEYS) == key


def test_all_choices_are_listed_if_none_is_close():
    assert suggest_choice("deepspeed", ["seed", "lang"]) == "choose from lang, seed"
