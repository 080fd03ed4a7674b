"""Profiles as people edit them."""

import pytest

from tiwizi.profiles import load_profile


def write_profile(directory, lines):
    (directory / "profile.yaml").write_text(f"name: Test\n{lines}\n", encoding="utf-8")
    return directory


@pytest.mark.parametrize("letters", ["aḍɣ", "a ḍ ɣ", "a, ḍ, ɣ", "[a, ḍ, ɣ]", "Aa Ḍḍ Ɣɣ", "ad\u0323ɣ"])
def test_letters_may_be_listed_in_any_way(tmp_path, letters):
    assert load_profile(write_profile(tmp_path, f"code: qaa_Latn\nletters: {letters}")).letters == "aḍɣ"


def test_an_emptied_key_takes_its_default_and_a_digit_needs_no_quotes(tmp_path):
    profile = load_profile(
        write_profile(tmp_path, "code: qaa_Latn\nletters: aɛ\nlookalikes:\nchat_spelling: {ɛ: 3}")
    )
    assert (profile.lookalikes, profile.chat_spelling) == ({}, {"ɛ": "3"})


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("code: qaa_Latn\nletters: ''", "letters"),
        ("code: qaa_Qwer\nletters: a\nlookalikes: {ε: ɛ}", "not a Unicode script"),
        ("code: qaa_Latn\nletters: a\nlookalikes: {gh: ɣ}", "needs a rule"),
        ("code: qaa_Latn\nletters: a\nlookalikes: {ğ: ǧ, ǧ: ğ}", "both a key and a value"),
        ("code: qaa_Latn\nletters: a\nprotect: (", "not a valid pattern"),
        ("code: qaa_Latn\nletters: a\nrules: [{find: a, when: 'a(?=b)', replace: b}]", "look-around"),
        ("code: qaa_Latn\nletters: a\nrules: [{find: (a), replace: '\\2'}]", "group 2"),
    ],
)
def test_an_invalid_profile_is_reported_before_any_text_is_read(cli, tmp_path, lines, cause):
    (tmp_path / "empty.txt").touch()
    result = cli("normalize", tmp_path / "empty.txt", "--lang", write_profile(tmp_path, lines))
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert cause in result.err
