"""Damage is decided by passage, however small a part of its file the passage is."""

import random

import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, write_source
from tests.support.legacy_pdf import COMMON_KEY, STORY, encipher_text
from tests.support.sources import read_source_texts, write_source_files

MODERN = [f"Ɣer {text} Yeẓra ɣef waya." for text in generate_texts(400)]


def insert_passage(passage, position):
    if position != "scattered":
        return [*MODERN[:position], *passage, *MODERN[position:]]
    return random.Random(0).sample([*MODERN, *passage], len(MODERN) + len(passage))


@pytest.mark.parametrize("position", [0, 250, 400, "scattered"])
@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_a_legacy_passage_is_decoded(tmp_path, position, name):
    lines = insert_passage([encipher_text(line, COMMON_KEY) for line in STORY], position)
    path = write_source_files(tmp_path, {name: "text\n" * (name == "a.tsv") + "\n".join(lines)})
    assert read_source_texts(path, wrapped=False) == insert_passage(STORY, position)


def test_foreign_names_and_chat_spelling_are_not_decoded(tmp_path):
    lines = [
        *MODERN[:50],
        "Yella deg Mönchengladbach akked Kurów, ur yelli ara deg Logroño.",
        *MODERN[50:99],
        *["ur yes3i ara ça va😂 amek akka ad nrou7"] * 5,
    ]
    assert (
        read_source_texts(write_source_files(tmp_path, {"a.txt": "\n".join(lines)}), wrapped=False) == lines
    )


@pytest.mark.parametrize("position", [0, 250, "scattered"])
def test_rows_with_question_marks_for_letters_are_rejected(tmp_path, position):
    damaged = [text.encode("cp1252", "replace").decode("cp1252") for text in KABYLE if not text.isascii()]
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", insert_passage(damaged, position)))
    assert sorted(corpus.rejected.select("text", "reason").rows()) == [
        (text, "lost_letters") for text in sorted(damaged)
    ]


def test_question_marks_without_a_space_are_not_damage(tmp_path):
    texts = [
        "Amek?amek?amek tella?",
        "Acu ?acu ?",
        "Anwa?nekk-ini?",
        "Wali https://example.org/?page=2 tura kan a gma.",
    ]
    corpus = build_corpus(tmp_path / "out", write_source(tmp_path / "a", [*texts, *KABYLE]))
    assert "lost_letters" not in corpus.manifest.details["funnel"]["reasons"]
