import shutil

import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM, Trainer

from tests.support.releases import OPEN, write_dataset, write_texts
from tests.support.tiny_model import create_tiny_recipe, generate_sentences, write_corpus
from tiwizi.errors import TiwiziError
from tiwizi.evaluation.likelihood import measure_bits_per_character
from tiwizi.hub.publish import push
from tiwizi.manifest import Input
from tiwizi.release import read_manifest
from tiwizi.training.pretrain import pretrain
from tiwizi.training.scratch.setup import PretrainingSetup
from tiwizi.training.scratch.texts import open_pretraining_sources, open_texts
from tiwizi.training.scratch.trainer import Muon, orthogonalize

FAMILY = Input(name="family", private=True)


def make_setup(recipe):
    return PretrainingSetup(recipe, open_pretraining_sources(recipe))


def test_the_release_is_a_stock_llama_whose_score_can_be_checked(tiny_model, tiny_corpus):
    model, tokenizer = (kind.from_pretrained(tiny_model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    manifest = read_manifest(tiny_model)
    assert type(model) is LlamaForCausalLM and model.num_parameters() == manifest.counts["parameters"]
    bits = measure_bits_per_character(model, tokenizer, open_texts(str(tiny_corpus)).test.to_list()).value
    assert bits == pytest.approx(manifest.scores["test_bits_per_character"], abs=1e-4)
    assert bits < 0.6


def test_a_reply_is_the_next_row_and_ends_by_itself(tiny_model):
    model, tokenizer = (kind.from_pretrained(tiny_model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": generate_sentences()[0]}], return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert reply[-1] == tokenizer.eos_token_id
    assert tokenizer.decode(reply[:-1]) in generate_sentences(1536)


def test_the_card_has_the_revision_the_settings_the_plot_and_the_score(tiny_model, tiny_corpus):
    card, manifest = (tiny_model / "README.md").read_text(encoding="utf-8"), read_manifest(tiny_model)
    bits = round(manifest.scores["test_bits_per_character"], 3)
    for fact in (read_manifest(tiny_corpus).content_hash[:12], "`muon`", "(loss.svg)", f"{bits} bits per"):
        assert fact in card
    assert "validation" in (tiny_model / "loss.svg").read_text(encoding="utf-8")
    assert str(tiny_corpus.parent) not in card + manifest.to_json()
    assert not [name for name in manifest.files if name.endswith((".bin", ".pt", ".pth"))]


def test_the_best_weights_are_released_when_the_model_overfits(tmp_path):
    held_out = ["Tamurt n Leqbayel tezga tecbeḥ deg tefsut."] * 4
    splits = {"train": generate_sentences(6), "validation": held_out, "test": held_out}
    write_dataset(tmp_path / "corpus", [("default", name, OPEN.name, rows) for name, rows in splits.items()])
    recipe = create_tiny_recipe(tmp_path / "corpus", max_steps=30, eval_steps=5, learning_rate=0.02)
    training = pretrain(recipe, tmp_path / "model").details["training"]
    assert training["best_step"] < training["steps"] == 30
    tokens = torch.stack(
        [window["input_ids"] for window in list_windows(make_setup(recipe).make_validation_windows())]
    )
    loss = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(training["validation_loss"], abs=1e-4)


def list_windows(windows):
    return [windows[index] for index in range(len(windows))]


@pytest.mark.parametrize("step", [0, 3, 5])
def test_one_nan_loss_stops_the_run_and_the_last_release_is_kept(
    tiny_corpus, tiny_model, tmp_path, monkeypatch, step
):
    out, real = shutil.copytree(tiny_model, tmp_path / "model"), Trainer.training_step

    def run_overflowing_step(self, *arguments):
        # As under fp16, where the scaler spares the weights and only the loss shows it.
        return real(self, *arguments) * (float("nan") if self.state.global_step == step else 1)

    monkeypatch.setattr(Trainer, "training_step", run_overflowing_step)
    with pytest.raises(TiwiziError, match=r"loss became NaN .* nothing is released"):
        pretrain(create_tiny_recipe(tiny_corpus), out)
    assert read_manifest(out) == read_manifest(tiny_model)


def test_a_run_that_really_diverges_saves_and_releases_nothing(tiny_corpus, tmp_path):
    with pytest.raises(TiwiziError, match="NaN"):
        pretrain(create_tiny_recipe(tiny_corpus, learning_rate=1e30, warmup_steps=0), tmp_path / "model")
    assert not (tmp_path / "model").exists() and not list(tmp_path.rglob("*.safetensors"))


def test_the_chat_stage_replays_the_respelt_corpus_and_stays_private(tiny_model, tiny_corpus, tmp_path, hub):
    chat = write_corpus(
        tmp_path / "chat", [f"azul {n}" for n in range(99)], config="conversations", source=FAMILY
    )
    recipe = create_tiny_recipe(
        chat,
        dataset_config="conversations",
        model_name_or_path=str(tiny_model),
        replay_dataset=str(tiny_corpus),
        per_device_train_batch_size=10,
    )
    setup = make_setup(recipe)
    texts = [
        setup.tokenizer.decode(window["input_ids"]) for window in list_windows(setup.make_training_windows())
    ]
    for start in range(0, len(texts), 10):
        assert sum("azul" not in text for text in texts[start : start + 10]) == 2
    assert "gh" in "".join(texts) and not set("ɣɛčḍ-") & set("".join(texts))

    manifest = pretrain(recipe, tmp_path / "model")
    assert manifest.private and manifest.details["spelling"] == "chat"
    with pytest.raises(TiwiziError, match="private"):
        push(tmp_path / "model", "me/chat", "v1.0.0", public=True)


def test_the_word_baseline_reports_its_counts_and_no_bits(tiny_corpus, tmp_path):
    recipe = create_tiny_recipe(tiny_corpus, architecture="gpt2", tokenizer_kind="word", optim="adamw_torch")
    manifest = pretrain(recipe, tmp_path / "model")
    assert "test_bits_per_character" not in manifest.scores
    assert f"{manifest.counts['word_types']} word types" in (tmp_path / "model/README.md").read_text("utf-8")


def test_missing_splits_are_held_out_with_no_copy_left_in_training(tmp_path):
    write_texts(tmp_path / "corpus", generate_sentences(100) * 2)
    texts = open_texts(str(tmp_path / "corpus"))
    assert (len(texts.test), len(texts.validation)) == (10, 9)
    assert not pl.concat([texts.test, texts.validation]).is_in(texts.train.implode()).any()
    assert texts.test_name == "corpus (rows held out of train)"


def test_rows_cut_from_train_are_not_called_test_when_that_split_is_blank(tmp_path):
    shards = [("default", "train", OPEN.name, generate_sentences(100)), ("default", "test", OPEN.name, [" "])]
    write_dataset(tmp_path / "corpus", shards)
    assert open_texts(str(tmp_path / "corpus")).test_name == "corpus (rows held out of train)"


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16), (1, 200, 400)])
def test_orthogonalizing_keeps_the_singular_vectors_and_equalizes_the_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalize(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert ((diagonal > 0.65) & (diagonal < 1.25)).all()
    assert torch.allclose(values, diagonal.diag_embed(), atol=1e-3)


def test_muon_under_the_fp16_scaler_skips_an_overflowed_step(tiny_corpus):
    recipe = create_tiny_recipe(tiny_corpus)
    model, scaler = make_setup(recipe).create_model("sdpa"), torch.amp.GradScaler("cpu")
    optimizer, tokens = Muon(model, recipe), torch.arange(16)[None]

    def step_changes_weights(factor):
        before = [weight.clone() for weight in model.parameters()]
        model.zero_grad()
        scaler.scale(model(tokens, labels=tokens).loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        return {not torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True)}

    assert step_changes_weights(float("inf")) == {False}
    assert step_changes_weights(1) == {True}
