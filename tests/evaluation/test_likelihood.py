import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tiwizi.evaluation.likelihood import (
    Scorer,
    estimate_bits_per_character,
    make_model_scorer,
    measure_bits_per_character,
)
from tiwizi.utils.confidence_intervals import estimate_fraction, estimate_proportion, estimate_ratio

TEXTS = ["Azul fell-awen.", "Iḍelli nruḥ ɣer ssuq, nuɣ-d tazart d zzit.", "Ih"]
BIGRAM_LOGITS = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))


def make_byte_scorer(logits, context=16):
    return Scorer(lambda text: list(text.encode()), logits, 0, [0], context, batch_tokens=64)


def test_a_uniform_model_scores_eight_bits_per_byte_and_seven_per_end():
    scorer = make_byte_scorer(lambda batch: [np.zeros((len(tokens), 256), np.float32) for tokens in batch])
    bits = scorer.compute_text_bits(["aɣ", "x" * 100])
    assert bits == pytest.approx([3 * 8 + 7, 100 * 8 + 7])
    assert estimate_bits_per_character(bits, ["aɣ", "x" * 100]).value == pytest.approx(838 / 104)


@settings(max_examples=60)
@given(st.lists(st.text("abɣ ", max_size=40), min_size=1, max_size=4), st.integers(2, 20))
def test_windows_score_each_token_once(texts, context):
    """A bigram model needs one token of context, so windows must not change its score."""
    scorer = make_byte_scorer(lambda batch: [BIGRAM_LOGITS[tokens] for tokens in batch], context)
    log_probs = BIGRAM_LOGITS.log_softmax(-1)
    expected = []
    for text in texts:
        tokens = [0, *text.encode()]
        total = log_probs[tokens[:-1], tokens[1:]].sum() + log_probs[tokens[-1], [0, 10]].logsumexp(0)
        expected.append(-float(total) / math.log(2))
    assert scorer.compute_text_bits(texts) == pytest.approx(expected, rel=1e-4)


@settings(max_examples=40)
@given(st.binary(min_size=1, max_size=30), st.binary(max_size=30), st.integers(2, 20))
def test_every_reply_token_and_no_prompt_token_is_scored(prompt, reply, context):
    scorer = make_byte_scorer(lambda batch: [BIGRAM_LOGITS[tokens] for tokens in batch], context)
    tokens = [prompt[-1], *reply, 7]
    expected = -float(BIGRAM_LOGITS.log_softmax(-1)[tokens[:-1], tokens[1:]].sum()) / math.log(2)
    assert scorer.compute_reply_bits([([*prompt], [*reply])], [7]) == pytest.approx([expected], rel=1e-4)


def test_one_token_choices_share_a_pass_and_score_as_if_alone():
    passes = []
    scorer = make_byte_scorer(
        lambda batch: passes.extend(batch) or [BIGRAM_LOGITS[tokens] for tokens in batch]
    )
    pairs = [("Topic:", "a"), ("Topic:", "bc"), ("Topic:", "d"), ("x" * 40, "a")]
    together = scorer.compute_continuation_bits(pairs)
    assert sorted(map(len, passes)) == [8, 15]
    assert together == [scorer.compute_continuation_bits([pair])[0] for pair in pairs]
    assert together[0] == pytest.approx(
        -float(BIGRAM_LOGITS.log_softmax(-1)[ord(":"), ord("a")]) / math.log(2)
    )


def test_batched_bits_agree_with_the_models_own_loss(make_model, tokenizer):
    model = make_model()
    scorer = make_model_scorer(model, tokenizer)
    assert scorer.compute_text_bits(TEXTS) == pytest.approx(
        replace(scorer, batch_size=1).compute_text_bits(TEXTS), rel=1e-5
    )
    tokens = torch.tensor([[0, *tokenizer.encode(TEXTS[1])]])
    loss = model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1) / math.log(2)
    assert scorer.compute_continuation_bits([("", TEXTS[1])]) == pytest.approx([loss], rel=1e-5)


def test_a_special_tokens_name_in_the_text_stays_text(make_model, tokenizer):
    assert 0 not in make_model_scorer(make_model(), tokenizer).encode("a <|endoftext|> b")


def test_training_mode_is_restored(make_model, tokenizer):
    model = make_model().train()
    estimate = measure_bits_per_character(model, tokenizer, TEXTS)
    assert model.training
    assert estimate.low < estimate.value < estimate.high


def test_intervals_have_about_95_percent_coverage():
    generator = np.random.default_rng(0)
    proportions = [estimate_proportion((generator.random(50) < 0.3).tolist()) for _ in range(400)]
    means = [estimate_ratio(generator.normal(2, 1, 60).tolist(), [1] * 60) for _ in range(40)]
    assert 0.92 < np.mean([item.low < 0.3 < item.high for item in proportions]) < 0.98
    assert np.mean([item.low < 2 < item.high for item in means]) > 0.85
    assert np.mean([item.high - item.low for item in means]) == pytest.approx(2 * 1.96 / 60**0.5, rel=0.1)


def test_identical_outcomes_give_an_interval_of_nonzero_width():
    assert estimate_proportion([1] * 10) == pytest.approx((1, 0.7225, 1, 10), abs=1e-4)
    assert estimate_fraction([3] * 10, [3] * 10) == estimate_proportion([1] * 10)
