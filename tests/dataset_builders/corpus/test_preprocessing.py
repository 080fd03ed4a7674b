import polars as pl
import pytest

from tests.support.corpora import KABYLE, build_corpus, generate_texts, write_source

DOCUMENT = generate_texts(1, words=300)[0]
KEPT_TEXTS = [
    *("Ih.", "Azul!", "Ddu.", "Deg 1998.", "D wa i d a t-id-yawi, a Ba!", "Ha ha ha ha!", "Tanemmirt 🙂🙂"),
    *(
        "Yerza ɣer Aït Ménguellet.",
        "Ssuma d 5$ kan.",
        "Awal «λόγος» d agrigi.",
        "3 < 4 yerna 5 > 2, d tidet.",
    ),
    f"{DOCUMENT} [[Tala]] \ufffd https://example.org",
]
REJECTION_REASONS = {
    "\u200b": "empty",
    "1998.": "no_letters",
    "x 12.50 13.75 14.00 15.25 16.50": "mostly_symbols",
    "ⵜⴰⵎⴰⵣⵉⵖⵜ": "other_alphabet",
    "Tala [[aman|n waman]]<br>": "markup",
    "Ẓer https://example.org/a/long/address": "markup",
    "Yeffe\ufffd seg uxxam.": "garbled",
    "Yeffeɣ seg uxxam.".encode().decode("latin-1"): "garbled",
    "Yenna-yas tamazi$t.": "garbled",
    "T a m u r t n n e ɣ": "spaced_letters",
    " ".join(["Sit da i wakken ad tkecmeḍ."] * 30): "repetitive",
}


@pytest.fixture(scope="module")
def filtered(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filtered")
    return build_corpus(directory / "out", write_source(directory / "a", [*KEPT_TEXTS, *REJECTION_REASONS]))


def test_short_sentences_and_documents_with_one_flaw_are_kept(filtered):
    assert filtered.get_texts() == sorted(KEPT_TEXTS)


def test_each_rejected_row_is_logged_with_its_reason_and_location(filtered):
    assert filtered.rejected["reason"].to_list() == list(REJECTION_REASONS.values())
    assert filtered.rejected.select("file", "line").row(0) == ("a.jsonl", len(KEPT_TEXTS) + 1)


def test_rows_read_equal_kept_plus_rejected_including_unreadable_rows(tmp_path):
    rows = write_source(tmp_path / "a", [KABYLE[0], "", KABYLE[0], "a" * 8_000_001])
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write('{"text": "Azul\n')
    corpus = build_corpus(tmp_path / "out", rows)
    assert [corpus.manifest.counts[key] for key in ("rows_in", "kept", "rejected")] == [5, 1, 4]
    assert corpus.rejected["reason"].to_list() == ["empty", "duplicate", "too_long", "invalid_json"]
    assert corpus.rejected["text"].str.len_chars().to_list() == [0, len(KABYLE[0]), 8_000_001, 14]


def test_filters_can_be_set(tmp_path):
    rows = write_source(tmp_path / "a", ["Azul.", "Ẓer <b>tala</b>."])
    corpus = build_corpus(tmp_path / "out", rows, filters={"min_words": 2, "without": ["markup"]})
    assert corpus.get_texts() == ["Ẓer <b>tala</b>."]


def test_other_languages_are_rejected_and_chat_spelling_has_its_own_config(tmp_path):
    chat = "thamourth negh thel3ali, achou ithekhedmedh daghen"
    foreign = ["Nous partirons demain matin de bonne heure.", "The children were playing in the street."]
    corpus = build_corpus(
        tmp_path / "out", write_source(tmp_path / "a", [*KABYLE, chat, *foreign]), identifier="builtin"
    )
    assert corpus.get_texts() == sorted(KABYLE)
    assert corpus.read_rows()["language_score"].min() > 0.9
    assert corpus.get_texts("chat_spelling") == [chat]
    log = corpus.rejected.select("reason", "language").rows()
    assert log == [("other_language", "fra_Latn"), ("other_language", "eng_Latn")]


def test_evaluation_sentences_are_removed_in_any_spelling_and_position(tmp_path):
    long = generate_texts(1, words=20)[0]
    tests = write_source(tmp_path / "tests", [KABYLE[1].replace("ɛ", "ε"), "Azul.", long])
    paragraph = f"{KABYLE[0]} «{KABYLE[1]}» {KABYLE[2]}\n{KABYLE[1]}\n{KABYLE[3]}"
    edited = long.replace(" ", " daɣen ", 1)
    rows = write_source(
        tmp_path / "a", [KABYLE[1].lower(), "azul !", edited, paragraph, f"Azul. {KABYLE[4]}"]
    )
    corpus = build_corpus(tmp_path / "out", rows, evaluation_sets=[tests])
    assert corpus.get_texts() == [f"Azul. {KABYLE[4]}", f"{KABYLE[0]} {KABYLE[2]}\n\n{KABYLE[3]}"]
    assert corpus.rejected["reason"].to_list() == ["evaluation_sentence"] * 3
    assert corpus.manifest.counts["shortened"] == 1
    assert [item.name for item in corpus.manifest.inputs] == ["a"]


def test_a_contaminated_or_untranslated_pair_is_rejected(tmp_path):
    tests = write_source(tmp_path / "tests", [KABYLE[0], "The second."])
    texts = [f"{KABYLE[4]} {KABYLE[0]}", KABYLE[1], KABYLE[2], KABYLE[3]]
    translations = ["The first.", "The second.", KABYLE[2], "The fourth."]
    pairs = pl.DataFrame({"text": texts, "en": translations}).to_dicts()
    rows = write_source(tmp_path / "a", pairs, translation_column="en", translation_language="eng")
    corpus = build_corpus(tmp_path / "out", rows, evaluation_sets=[tests])
    assert corpus.get_texts("parallel_eng") == corpus.get_texts() == [KABYLE[3]]
    assert corpus.rejected["reason"].to_list() == [
        "evaluation_sentence",
        "evaluation_sentence",
        "untranslated",
    ]
