import random

import pytest

from tiwizi.sentences import ends_sentence, has_terminal_punctuation, split_markdown, split_sentences


@pytest.mark.parametrize(
    "expected",
    [
        ["Yusa-d.", "Yeqqim!", "Acu?"],
        ["Yenna-d M. Mammeri d Dr. Ali.", "Iruḥ."],
        ["« Acu ? » i d-yenna.", "« Ulac. »", "Iruḥ… yuɣal-d."],
        ["کجا رفتی؟", "به خانه."],
        ["ሰላም ነው።", "እንዴት ነህ።"],
    ],
)
def test_split_sentences(expected):
    assert split_sentences(" ".join(expected)) == expected


def test_custom_terminators_replace_the_defaults():
    assert split_sentences("Τι; Ναι. Όχι", terminators=";") == ["Τι;", "Ναι. Όχι"]
    assert ends_sentence("Τι;", terminators=";")


@pytest.mark.parametrize(
    ("text", "is_sentence", "is_terminal"),
    [("Iruḥ. »", True, True), ("Yenna :", False, True), ("Iruḥ.)12", False, True), ("Iruḥ,", False, False)],
)
def test_line_ends_accept_more_than_sentence_ends(text, is_sentence, is_terminal):
    assert (ends_sentence(text), has_terminal_punctuation(text)) == (is_sentence, is_terminal)


def test_split_markdown_keeps_a_code_block_in_one_segment():
    assert list(split_markdown("ih. ala\n```a. b\n```")) == [
        ("ih.", False),
        (" ala", False),
        ("\n", False),
        ("```a. b\n```", True),
    ]


def test_splitting_loses_no_character():
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices(["A", "b", " ", " ", ".", "؟", "»", "\n", "```"], k=20))
        assert " ".join(split_sentences(text)) == text
        assert "".join(segment for segment, _ in split_markdown(text)) == text
