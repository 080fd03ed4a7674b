import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiwizi.dataset_builders.tasks.from_corpus import (
    extract_leading_sentences,
    extract_template,
    split_passage,
)

# All model-written.
SENTENCE = "Yella yiwen wergaz deg taddart."


@pytest.mark.parametrize(
    "rest",
    ["Wehmen 1ɣaci.", "Llant tuddar : .", "Yenna-yas : « Azul.", "Iruḥ ɣerLezzayer.", "= Awal =.", "Syin"],
)
def test_an_answer_ends_before_an_artifact(rest):
    assert extract_leading_sentences(f"{SENTENCE} {rest}", 200) == SENTENCE


def test_one_long_sentence_is_cut_between_clauses():
    first = "Mi d-yewweḍ wergaz-nni ɣer taddart n lejdud-is,"
    rest = "yufa akk tiwwura medlent, ulac win i as-d-yerran awal deg tejmaɛt."
    assert split_passage(f"{first} {rest}", 200) == (first, rest)


@given(
    st.lists(st.sampled_from([SENTENCE, "Ih,", "«", "»", "(ass-a)", "ɣer wexxam", "M."]), max_size=30),
    st.integers(20, 300),
)
def test_prompt_and_answer_are_the_start_of_their_paragraph(parts, max_characters):
    paragraph = " ".join(parts)
    joined = " ".join(split_passage(paragraph, max_characters) or ())
    assert paragraph.startswith(joined) and len(joined) <= max_characters
    assert joined.count("«") == joined.count("»")


def test_stubs_about_two_places_share_a_template():
    stub = "{} (s tefransist: {}) d taɣiwant n {}, zedɣen-tt {} n yimezdaɣen."
    one, other = (
        stub.format("At Yanni", "Beni Yenni", "Tizi", "5.737"),
        stub.format("Aqbu", "Akbou", "Bgayet", 9),
    )
    assert (
        extract_template(one, "At Yanni")
        == extract_template(other, "Aqbu")
        != extract_template(SENTENCE, "Yella")
    )
