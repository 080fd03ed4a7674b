import pytest
from tokenizers import ByteLevelBPETokenizer

from tiwizi.evaluation.comparison import TokenCost, compare_tokenizers, count_words
from tiwizi.profiles import load_profile


@pytest.fixture
def bytes_tokenizer(tmp_path):
    """One token a byte, saved with a truncation that must be ignored."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a"], 256, show_progress=False)
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_a_hyphenated_form_is_one_word():
    assert count_words(["Yenna-yas m'ara - 12", "می\u200cروم"]) == 3


def test_costs_are_counted_as_documented(bytes_tokenizer):
    costs = compare_tokenizers([str(bytes_tokenizer)], ["aḍar-is ɣ"], load_profile("kab"), ["his foot"])
    assert costs == [TokenCost("tokenizer.json", 12 / 2, 9 / 12, 12 / 9, 8 / 2, 12 / 8)]


def test_qwen_and_mistral_fertility_matches_published_values(cli, data, tmp_path):
    flores = data / "kab/parallel/flores200"
    tokenizers = data / "tokenizers/qwen.tiktoken", data / "tokenizers/mistral_v3.model"
    flags = ["--text", flores / "kab_Latn.devtest", "--english", flores / "eng_Latn.devtest"]
    result = cli(
        "tokenizer", "compare", *tokenizers, "--lang", "kab", *flags, "--plot", tmp_path / "plot.svg"
    )
    per_word = [float(line.split("|")[2]) for line in result.out.splitlines()[2:]]
    assert per_word == pytest.approx([2.70, 2.94], abs=0.02)
    assert "qwen.tiktoken" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_unmeasured_columns_are_omitted(cli, bytes_tokenizer):
    heading = cli("tokenizer", "compare", bytes_tokenizer.parent, "--lang", "fa").out.splitlines()[0]
    assert [cell.strip() for cell in heading.split("|")[1:-1]] == [
        "Tokenizer",
        "Tokens per word",
        "Characters per token",
    ]


@pytest.mark.parametrize("name", ["bad.json", "bad.model", "bad.tiktoken"])
def test_an_invalid_tokenizer_file_is_named_in_the_error(cli, tmp_path, name):
    (tmp_path / name).write_text("junk")
    result = cli("tokenizer", "compare", tmp_path / name, "--lang", "kab")
    assert result.code == 1
    assert f"{name} is not a readable tokenizer" in result.err
