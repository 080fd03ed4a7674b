"""Continuing a BPE, and growing a model's embeddings to match."""

import json
import shutil
import unicodedata

import polars as pl
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from tests.support.bases import create_base_tokenizer, load_qwen_tokenizer, write_base
from tests.support.tiny_model import generate_sentences, write_corpus
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.comparison import measure_tokens_per_word
from tiwizi.release import read_manifest
from tiwizi.textfiles import read_lines
from tiwizi.training.adapters.extend import extend, extend_tokenizer
from tiwizi.training.adapters.recipes import ExtendRecipe
from tiwizi.training.adapters.vocabulary import continue_bpe, count_weighted_words

TEXTS = [*generate_sentences(), *["Ad ečč deg été, ečč!"] * 50]
FRAGMENTS = st.lists(st.sampled_from(" ".join(TEXTS[-60:]).split()) | st.text(max_size=4)).map(" ".join)


def make_frame(texts, **columns):
    return pl.LazyFrame({"text": texts, **columns})


@pytest.fixture(scope="module")
def pair():
    before = create_base_tokenizer()
    return before, *extend_tokenizer(before, make_frame(TEXTS), 150)


@given(text=FRAGMENTS)
@example(text="ečč été ɣer iḍelli")
@example(text="def f(x):\n\treturn x ** 2  # 😀 <|im_end|>")
def test_any_text_round_trips_and_new_tokens_only_join_old_ones(pair, text):
    before, after, pieces = pair
    ids = after.encode(text)

    assert after.decode(ids) == unicodedata.normalize("NFC", text)
    assert [old for token in ids for old in pieces.get(token, [token])] == before.encode(text)


def test_old_ids_stay_and_every_new_token_is_reachable(pair):
    before, after, pieces = pair

    assert before.get_vocab().items() <= after.get_vocab().items()
    assert list(pieces) == list(range(len(before), len(after)))
    assert len(after.encode(" ečč")) == len(after.encode(" été")) == 1
    for token in pieces:
        assert [
            found.id for found in after.backend_tokenizer.model.tokenize(after.convert_ids_to_tokens(token))
        ] == [token]


def test_the_same_text_gives_the_same_merges(pair):
    before, after, _ = pair

    assert extend_tokenizer(before, make_frame(TEXTS), 150)[0].get_vocab() == after.get_vocab()


def test_short_stock_sentences_weigh_a_tenth_of_prose():
    prose = "Deg taddart-nneɣ, yal aseggas, ad nejmaɛ azemmur akken ma nella, si tṣebḥit alamma d tameddit."
    documents = [f"sentences{row % 20}.csv" for row in range(1000)] + ["book.txt"] * 100
    counts = count_weighted_words(make_frame(["Yusa-d Tom."] * 1000 + [prose] * 100, document=documents))

    assert counts[" azemmur"] == pytest.approx(counts[" Tom"], rel=0.2)
    assert counts[" yusa"] > counts[" Yusa"] > counts["Yusa"]


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("add", [5, 50])
def test_new_rows_start_at_the_mean_of_their_pieces_and_padding_never_shrinks(add, tied, corpus, tmp_path):
    base = write_base(tmp_path / "base", tied=tied, padding=28)
    extend(ExtendRecipe(base=base, data=corpus, add=add), tmp_path / "out")

    old, new = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("base", "out"))
    before, after = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("base", "out"))
    assert len(new) == len(old) + add
    for side in ("get_input_embeddings", "get_output_embeddings"):
        was, now = getattr(before, side)().weight, getattr(after, side)().weight
        assert len(now) == len(old) + max(28, add)
        assert torch.equal(now[: len(old)], was[: len(old)])
        for token in range(len(old), len(new)):
            pieces = old.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(token))
            torch.testing.assert_close(now[token], was[[piece.id for piece in pieces]].mean(0))


def test_a_tied_head_that_the_checkpoint_repeats_grows_too(base, corpus, tmp_path):
    weights = shutil.copytree(base, tmp_path / "base") / "model.safetensors"
    tensors = load_file(weights)
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()},
        tmp_path / "both",
        {"format": "pt"},
    )
    (tmp_path / "both").replace(weights)
    extend(ExtendRecipe(base=weights.parent, data=corpus, add=50), tmp_path / "out")

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_extending_twice_leaves_all_new_tokens_to_train(base, corpus, chats, tmp_path):
    extend(ExtendRecipe(base=base, data=corpus, add=10), tmp_path / "once")
    extend(ExtendRecipe(base=tmp_path / "once", data=chats, add=10), tmp_path / "twice")

    first = len(create_base_tokenizer())
    assert json.loads((tmp_path / "twice" / "extension.json").read_text())["new_ids"] == [
        *range(first, first + 20)
    ]


def test_a_bare_tokenizer_gives_a_tokenizer_and_too_little_text_is_told(corpus, cli, tmp_path):
    create_base_tokenizer().save_pretrained(tmp_path / "base")
    result = cli("tokenizer", "extend", tmp_path / "base", "--data", corpus, "--out", tmp_path / "out")

    manifest = read_manifest(tmp_path / "out")
    assert manifest.kind == "tokenizer"
    assert f"only {manifest.counts['new_tokens']} tokens worth adding" in result.err
    assert manifest.scores["tokens_per_word"] < manifest.scores["base_tokens_per_word"] / 2


def test_nothing_to_learn_and_other_algorithms_are_rejected(base, tmp_path):
    with pytest.raises(TiwiziError, match="no token to add"):
        extend(ExtendRecipe(base=base, data=write_corpus(tmp_path / "data", ["1 2"] * 20)), tmp_path / "out")
    with pytest.raises(TiwiziError, match="this is WordLevel"):
        continue_bpe(Tokenizer(models.WordLevel({"a": 0}, "a")), {"a": 3}, 5)
    assert not (tmp_path / "out").exists()


def test_qwens_real_vocabulary(data):
    kabyle = read_lines(data / "kab/books/anzaren.txt")
    before = load_qwen_tokenizer(data)
    continued = continue_bpe(before.backend_tokenizer, count_weighted_words(make_frame(kabyle)), 500)
    after = continued.tokenizer

    assert after.token_to_id("<|im_end|>") == 151_645
    assert list(continued.pieces) == list(range(151_646, 152_146))
    for code, most in {"kab": 0.9, "eng": 1, "fra": 1}.items():
        lines = read_lines(data / f"kab/parallel/flores200/{code}_Latn.devtest")[:100]
        old, new = before(lines)["input_ids"], [after.encode(line).ids for line in lines]
        assert after.decode_batch(new) == before.batch_decode(old)
        assert sum(map(len, new)) <= most * sum(map(len, old))


def test_a_sentencepiece_vocabulary_gains_the_letters_that_it_spelt_in_bytes(data, tmp_path):
    shutil.copy(data / "tokenizers/mistral_v3.model", tmp_path / "tokenizer.model")
    before = LlamaTokenizer.from_pretrained(tmp_path)
    after, _ = extend_tokenizer(before, make_frame(TEXTS), 100)

    text = "Amɣar yeẓra tiẓurin iḍelli. 𐤀"
    assert after.decode(after.encode(text, add_special_tokens=False)) == text
    assert {"▁tiẓurin", "▁iḍelli"} <= set(after.tokenize(text))
    assert measure_tokens_per_word(after, TEXTS) < measure_tokens_per_word(before, TEXTS) / 2
