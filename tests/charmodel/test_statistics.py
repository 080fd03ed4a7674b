import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import polars as pl
import pytest

from tests.support.releases import OPEN, write_dataset
from tests.support.tiny_model import generate_sentences
from tiwizi.charmodel.drafting import draft_profile
from tiwizi.charmodel.identify import load_identifier
from tiwizi.charmodel.model import load_model
from tiwizi.charmodel.statistics import remove_overlapping_texts
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.release import read_manifest
from tiwizi.utils.files import list_files


def generate_lines(consonants, vowels, lines, seed=0):
    generator = random.Random(seed)

    def generate_word():
        return "".join(
            generator.choice(consonants) + generator.choice(vowels) for _ in range(generator.randint(1, 3))
        )

    return [" ".join(generate_word() for _ in range(8)).capitalize() + "." for _ in range(lines)]


def write_lines(path, lines):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.fixture
def drafted_directory(cli, tmp_path):
    lines = [*generate_lines("kŋɣw", "ɔɛu", 1200), "Kεŋu Σkuwɔ γɔwu ŋɔ kç.", "Καλημέρα"]
    result = cli(
        "profile", write_lines(tmp_path / "text.txt", lines), "--code", "qaa_Latn", "--out", tmp_path / "qaa"
    )
    assert result.code == 0, result.err
    return tmp_path / "qaa"


def test_a_drafted_profile_has_the_letters_lookalikes_and_statistics(drafted_directory):
    profile = load_profile(drafted_directory)
    assert (set(profile.letters), set(profile.special_letters)) == (set("kŋɣwɔɛu"), set("ŋɣɔɛ"))
    assert profile.lookalikes == {"ε": "ɛ", "Σ": "Ɛ", "γ": "ɣ"}
    assert "Rare letters, possibly foreign: ç" in (drafted_directory / "profile.yaml").read_text(
        encoding="utf-8"
    )
    texts = pl.Series(
        [*generate_lines("kŋɣw", "ɔɛu", 1, seed=9), "Nous allons au village.", "Ad nruḥ ɣer taddart."]
    )
    assert load_identifier(profile).identify(texts)["language"].to_list() == [
        "qaa_Latn",
        "fra_Latn",
        "kab_Latn",
    ]


def test_right_to_left_direction_is_inferred(cli, tmp_path):
    text = write_lines(tmp_path / "text.txt", [*generate_lines("בגדל", "אוי", 40), "Some English here"])
    assert cli("profile", text, "--code", "qab_Hebr", "--out", tmp_path / "out").code == 0
    profile = load_profile(tmp_path / "out")
    assert (profile.direction, profile.letters, profile.special_letters) == ("rtl", "אבגדויל", "")
    assert load_identifier(profile) is None  # So few words would make its own text look foreign.


@pytest.mark.parametrize(
    ("code", "lines", "lookalikes"),
    [
        ("ewe_Latn", [*generate_lines("kʋdz", "aɔe", 60), "טami nɔטe טelɔ ʋami nɔʋe ʋelɔ"], {"ט": "ʋ"}),
        ("pus_Arab", generate_lines("بتسل", "اییي", 60), {}),
        ("urd_Arab", [*generate_lines("بتسل", "ای", 60), *generate_lines("بتسل", "اي", 20)], {"ي": "ی"}),
    ],
    ids=["proven-by-words", "two-letters-of-one-alphabet", "two-keyboards"],
)
def test_lookalikes_are_drafted_on_evidence(tmp_path, code, lines, lookalikes):
    assert draft_profile(lines, code, tmp_path / "out").lookalikes == lookalikes


@pytest.mark.parametrize(
    ("code", "consonants", "vowels", "variants"),
    [
        ("ewe_Latn", "kwdz", ["a", "o", "o", "ò"], {"ò": "ὸ"}),
        ("ewe_Latn", "kwdz", ["a", "ɛ", "e", "ɛ́", "ë"], {"ɛ́": "έ", "ë": "ё"}),
        ("yor_Latn", "kjṣs", ["o", "ọ", "ẹ́", "é"], {"ọ": "o\u0329", "ẹ́": "é\u0329", "ṣ": "s\u0329"}),
        ("uzn_Latn", ["k", "t", "gʻ"], ["i", "oʻ", "aʼ"], {"ʻ": "‘", "ʼ": "'"}),
        ("hau_Latn", ["k", "t"], ["i", "u", "a’a"], {"’": "'"}),
        ("ckb_Arab", "بلهد", "ەاۆێ", {"ە": "ه\u200c"}),
        ("prs_Arab", "بلمد", ["ا", "و", "ی\u200cها"], {"\u200c": "\xad", "د": "\ufeaa"}),
    ],
)
def test_a_draft_unifies_the_variant_spellings_of_its_sample(tmp_path, code, consonants, vowels, variants):
    lines = [line.lower() for line in generate_lines(consonants, vowels, 90)]
    typed = pl.Series(lines).str.replace_many(variants).to_list()
    draft = draft_profile([*lines[:60], *typed[60:]], code, tmp_path / "out")
    assert list(map(Normalizer(load_profile(tmp_path / "out")), typed)) == lines
    assert draft.letters == draft_profile(lines, code, tmp_path / "clean").letters


def test_a_drafted_apostrophe_rule_keeps_quotation_marks(tmp_path):
    draft_profile([*generate_lines("kt", ["i", "oʻ"], 40), "ko'ti"], "uzn_Latn", tmp_path / "out")
    assert Normalizer(load_profile(tmp_path / "out"))("Ko' ko’ti 'kito'") == "Koʻ koʻti 'kito'"


def test_an_interrupted_draft_does_not_block_a_rerun(tmp_path, monkeypatch):
    lines, out = generate_lines("kt", "ai", 260), tmp_path / "out"
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(Path, "rename", Mock(side_effect=KeyboardInterrupt))
        killed.setattr(shutil, "rmtree", Mock())
        draft_profile(lines, "hau_Latn", out)
    assert not out.exists()
    draft_profile(lines, "hau_Latn", out)
    assert list_files(tmp_path) == ["out/profile.yaml", "out/words.npz"]
    assert (load_profile(out).name, load_profile(out).tag) == ("Hausa", "ha")


CHAIN = """
lang: mine
stages:
  - {name: corpus, run: build, with: {sources: [{location: text.txt, licence: cc0-1.0}]}}
  - name: model
    run: pretrain
    with: {dataset_name: $corpus, vocab_size: 300, num_hidden_layers: 1, hidden_size: 64,
      num_attention_heads: 2, intermediate_size: 64, max_length: 64, max_steps: 3,
      per_device_train_batch_size: 2}
  - {name: scores, run: eval, with: {models: [$model], texts: [$corpus], tasks: [bits]}}
  - {name: gguf, run: gguf, with: {model: $model, quants: [Q8_0]}}
  - {name: space, run: space, with: {model: $gguf}}
"""


def test_a_new_language_goes_from_a_text_file_to_a_space(cli, tmp_path):
    text = write_lines(
        tmp_path / "text.txt", [*generate_lines("بتسڵک", "ایۆە", 400), "كاسە بۆ", "This one is in English."]
    )
    assert cli("profile", text, "--code", "ckb_Arab", "--out", tmp_path / "mine").code == 0
    result = cli("run", write_lines(tmp_path / "chain.yaml", [CHAIN]), "--out", tmp_path / "runs")
    assert result.code == 0, result.err
    assert {read_manifest(tmp_path / "runs" / name).language for name in ("model", "scores", "space")} == {
        "ckb_Arab"
    }
    rows = pl.read_parquet(tmp_path / "runs/corpus/data/default/*")["text"]
    assert (len(rows), "کاسە بۆ" in rows) == (401, True)
    for name in ("corpus", "scores", "gguf", "space"):
        card = (tmp_path / "runs" / name / "README.md").read_text(encoding="utf-8")
        assert ("Central Kurdish" in card, "Kabyle" in card, str(tmp_path) in card) == (True, False, False)


def test_a_user_supplied_neighbor_is_identified(cli, drafted_directory, tmp_path):
    neighbor_file = write_lines(tmp_path / "near.txt", generate_lines("kŋwz", "ɔɛ", 200))
    assert cli("statistics", neighbor_file, "--lang", drafted_directory, "--neighbour", "qac_Latn").code == 0
    predictions = load_identifier(load_profile(drafted_directory)).identify(
        pl.Series(generate_lines("kŋwz", "ɔɛ", 5, seed=3))
    )
    assert set(predictions["language"]) == {"qac_Latn"}


def test_statistics_of_a_builtin_language_go_to_a_copy_and_count_only_its_own_text(cli, tmp_path):
    kabyle_lines = ["Yeγra adlis-nni.", "Yeɣra adlis-nni.", "Yeɣra tabrat n iîîef.", "Tamacahut n tsekkurt."]
    text = write_lines(tmp_path / "text.txt", [*kabyle_lines, "Je ne sais pas ce que tu veux dire."])
    flags = [
        "--hold-out",
        write_lines(tmp_path / "test.txt", kabyle_lines[3:]),
        "--words",
        write_lines(tmp_path / "w.txt", ["Tiwizi"]),
    ]
    assert "--out DIR" in cli("statistics", text, "--lang", "kab").err
    assert cli("statistics", text, "--lang", "kab", "--out", tmp_path / "mine", *flags).code == 0
    model = load_model(load_profile(tmp_path / "mine"))
    assert model.counts == {"yeɣra": 2, "adlis": 1, "nni": 1, "tabrat": 1, "n": 1, "tiwizi": 1}
    assert model.pairs == {"adlis-nni": 1}
    assert len(load_model(load_profile("kab")).counts) > 100_000


def test_only_the_training_split_of_a_dataset_is_counted(cli, drafted_directory, tmp_path):
    shards = [("default", "train", OPEN.name, ["ŋɔ ŋɔ\nɣɛ"]), ("default", "test", OPEN.name, ["wuwu"])]
    write_dataset(tmp_path / "corpus", shards)
    assert cli("statistics", tmp_path / "corpus", "--lang", drafted_directory).code == 0
    assert load_model(load_profile(drafted_directory)).counts == {"ŋɔ": 2, "ɣɛ": 1}


def test_held_out_text_is_found_across_its_line_breaks():
    held_out = ["one two three", "Four, five six seven"]
    texts = ["zero two three four five six seven!", "two three four five six", "One two three."]
    assert remove_overlapping_texts(texts, held_out) == ["two three four five six"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("profile text.txt --code tachelhit --out new", "such as shi_Latn"),
        ("profile text.txt --code qaa_Qwer --out new", "not a Unicode script"),
        ("profile text.txt --code qaa_Arab --out new", "0 words in the script Arab"),
        ("profile text.txt --code qaa_Latn --out .", "not empty"),
        ("profile absent.txt --code qaa_Latn --out new", "no such file"),
        ("statistics text.txt --lang kab --out .", "neither empty nor a profile"),
        ("statistics text.txt --lang fa --out new", "no Persian words"),
        ("statistics text.txt --lang kab --neighbour ../x --out new", "such as shi_Latn"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_writes_nothing(
    cli, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "text.txt", generate_lines("kt", "ai", 40))
    result = cli(*arguments.split())
    assert (result.code, result.err.count("\n")) == (1, 1)
    assert cause in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_a_builtin_language_can_be_drafted(cli, tmp_path):
    (tmp_path / "tales.txt").write_text("\n".join(generate_sentences(200)), "utf-8")

    assert cli("profile", tmp_path / "tales.txt", "--code", "kab_Latn", "--out", tmp_path / "kab").code == 0
    assert "ɣ" in load_profile(tmp_path / "kab").letters
