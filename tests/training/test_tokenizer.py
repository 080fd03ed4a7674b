import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.tiny_model import create_tiny_recipe, generate_sentences, write_corpus
from tiwizi.manifest import Input
from tiwizi.release import read_manifest
from tiwizi.training.pretrain import pretrain
from tiwizi.training.scratch.tokenizer import count_word_types, learn_tokenizer
from tiwizi.training.scratch.windows import encode_rows


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@given(text=st.text())
@example(text="Ečč , yenna-yas : d\u0323 می\u200cروم 😂\r\n  x")
def test_any_text_comes_back_as_it_was(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_saved_tokenizer_splits_as_the_trained_one(tokenizer):
    trained = learn_tokenizer([pl.Series(generate_sentences()[:360])], "bpe", 384)
    text = "Ameddakel-iw yewwi-d 2024 aɣrum, m'ara."
    assert tokenizer.encode(text) == trained.encode(text)


def test_a_row_that_spells_the_end_token_stays_one_row(tokenizer):
    row = encode_rows(pl.Series(["a <|endoftext|> b"]), tokenizer)[0].as_py()
    assert row.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(row[1:]) == "a <|endoftext|> b"


def test_the_command_learns_from_the_train_split_alone(cli, tmp_path):
    corpus = write_corpus(tmp_path / "corpus", generate_sentences(90) + ["xyzzy xyzzy xyzzy"] * 10)
    done = cli("tokenizer", "train", "--data", corpus, "--vocab-size", 300, "--out", tmp_path / "tokens")
    assert done.code == 0 and "300 tokens" in done.out
    assert AutoTokenizer.from_pretrained(tmp_path / "tokens").tokenize("xyzzy") == list("xyzzy")


def test_weighted_chat_gains_tokens_and_makes_the_model_private(cli, tiny_corpus, tmp_path):
    private, out = Input(name="family", private=True), tmp_path / "tokens"
    chat = write_corpus(tmp_path / "chat", ["hhhh"] * 40, config="conversations", source=private)
    cli("tokenizer", "train", tiny_corpus, "--chat-data", chat, "--vocab-size", 262, "--out", out)
    assert "hhhh" in AutoTokenizer.from_pretrained(out).get_vocab() and read_manifest(out).private
    model = pretrain(
        create_tiny_recipe(tiny_corpus, tokenizer_name_or_path=str(out), max_steps=1), tmp_path / "model"
    )
    assert model.private and model.details["shape"]["vocabulary"] == 262


def test_words_are_lower_cased_split_at_hyphens_and_counted():
    train = pl.Series(["Yenna-yas azul.", "yenna azul"])
    words = learn_tokenizer([train], "word", 300)
    assert words.tokenize("YENNA-yas tanemmirt") == ["yenna", "-", "yas", "<unk>"]
    assert count_word_types(train, pl.Series(["Azul a gma"]), words) == {
        "word_types": 5,
        "types_seen_once": 3,
        "validation_words": 3,
        "unknown_validation_words": 2,
    }
