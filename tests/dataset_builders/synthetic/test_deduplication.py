import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.instructions import embed_word_pairs, generate_persian
from tiwizi.dataset_builders.synthetic.deduplication import (
    Deduplicator,
    DuplicateRule,
    VectorIndex,
    compute_exact_key,
)
from tiwizi.dataset_builders.synthetic.encoder import Encoder, batch_by_length
from tiwizi.dataset_builders.synthetic.prompts import load_prompts
from tiwizi.dataset_builders.synthetic.recipes import ENCODER, FilterRecipe
from tiwizi.dataset_builders.synthetic.rows import Row
from tiwizi.profiles import load_profile

PROMPTS = load_prompts(load_profile("fa"))
RULE = DuplicateRule(FilterRecipe(lang="fa"), PROMPTS, "fas_Arab")
PREFIX = generate_persian("preamble", 40)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Row("حاصل ۱۲ ضرب در ۷ چند است؟"), Row("حاصل 12 ضرب در 8 چند است؟")),
        (Row("حاصل 12 + 7 چند است؟"), Row("حاصل 12 - 7 چند است؟")),
        (Row("حلقه در C++ چیست؟"), Row("حلقه در C# چیست؟")),
        (Row("چرا باید پیش از خواب قهوه بخورم؟"), Row("چرا نباید پیش از خواب قهوه بخورم؟")),
        (
            Row("این متن را خلاصه کن", generate_persian(1, 6)),
            Row("این متن را خلاصه کن", generate_persian(2, 30)),
        ),
        (Row("خلاصه کن", generate_persian(1)), Row("به انگلیسی برگردان", generate_persian(1))),
        (Row("یک برنامهٔ هفتگی ناهار بنویس"), Row("برای شام در طول هفته برنامه می‌خواهم")),
        (
            Row("قد برج میلاد چند متر است", output="چهارصد"),
            Row("قد برج آزادی چند متر است", output="چهل و پنج"),
        ),
        (Row("وصف کن\n\nسیب، انار", output="ترش"), Row("شرح بده\n\nانار، گلابی", output="شیرین")),
        (Row("چرا", output="ساده", system="معلم باش"), Row("چرا", output="دقیق", system="استاد باش")),
        (Row("چرا", output="خوب", rejected_answer="بد"), Row("چرا", output="خوب", rejected_answer="بدتر")),
        (Row(f"{PREFIX} پایتخت کجاست"), Row(f"{PREFIX} شعری بگو")),
    ],
)
def test_a_number_a_negation_or_another_text_makes_another_question(one, other):
    assert compute_exact_key(one) != compute_exact_key(other)
    assert RULE.are_distinguishable(one, other)


def test_digits_punctuation_and_half_spaces_make_no_other_question():
    assert compute_exact_key(Row("۱۲ کتاب\u200cخوب چیست؟")) == compute_exact_key(Row("12 کتاب خوب چیست"))


def test_answers_move_the_score_unless_they_are_labels():
    answer = generate_persian(1, 40)
    assert RULE.score(Row("a", output=answer), Row("b", output=answer + " بله"), 0.86) > RULE.threshold
    assert RULE.score(Row("a", output=answer), Row("b", output="one two " * 20), 0.93) < RULE.threshold
    assert RULE.score(Row("a", output="مثبت"), Row("b", output="مثبت"), 0.86) < RULE.threshold
    assert RULE.score(Row("a", output="تهران"), Row("b", output="بغداد"), 0.98) < RULE.threshold


def test_short_answers_that_only_repeat_the_question_confirm_nothing():
    one = Row("یک فرسخ چند متر است", output="یک فرسخ شش هزار متر است")
    assert (
        RULE.score(one, Row("هر ذرع چند متر می‌شود", output="هر ذرع نزدیک یک متر است"), 0.95) < RULE.threshold
    )
    assert RULE.score(one, Row("هر فرسخ چند متر می‌شود", output="هر فرسخ شش هزار متر"), 0.95) > RULE.threshold


def test_the_cosine_is_ignored_for_a_language_that_the_encoder_does_not_support():
    rule = DuplicateRule(FilterRecipe(lang="kab"), PROMPTS, "kab_Latn")
    assert rule.score(Row("Amek tettiliḍ ass-a?"), Row("Anida tezdeɣ yemma-k?"), 0.95) < rule.threshold


class WordPairEncoder:
    encode = staticmethod(embed_word_pairs)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(14, 24)), min_size=1, max_size=25), st.integers(1, 9)
)
def test_the_result_does_not_depend_on_blocks_and_every_retained_row_is_kept(shapes, size):
    def deduplicate(block):
        rows = [
            Row(" ".join(generate_persian(seed, 20).split()[:words]), output="بله") for seed, words in shapes
        ]
        deduplicator = Deduplicator(
            WordPairEncoder, RULE, lambda pairs: [len(b.prompt) % 2 == 0 for _, b in pairs]
        )
        for start in range(0, len(rows), block):
            deduplicator.apply(rows[start : start + block])
        kept = {row.id for row in rows if not row.rejection}
        assert {row.evidence["duplicate_of"] for row in rows if row.rejection} <= kept
        return [row.rejection for row in rows]

    assert deduplicate(size) == deduplicate(100)


def test_the_search_finds_what_a_full_comparison_finds():
    vectors = np.random.default_rng(0).normal(size=(900, 12)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    index = VectorIndex()
    for block in np.split(vectors[:300], 6):
        index.add(block)
    found = [sorted(index for index, _ in near) for near in index.find_nearest(vectors[300:], 0.7)]
    assert found == [list(np.flatnonzero(row >= 0.7)) for row in vectors[300:] @ vectors[:300].T]
    assert any(found)


@given(st.lists(st.integers(1, 128), max_size=60))
def test_batches_contain_each_text_once_with_little_padding(lengths):
    batches = list(batch_by_length(lengths, 256))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    padded = sum(len(batch) * lengths[batch[-1]] for batch in batches)
    assert padded <= 1.1 * sum(lengths) + len(lengths)


def test_the_real_encoder_and_the_default_rule_still_meet_their_figures(data):
    def load_records(name):
        return map(json.loads, (data / "fa" / name).read_text(encoding="utf-8").splitlines())

    answers = {row["instruction"]: row["output"] for row in load_records("instructions-4007.jsonl")}
    pairs = list(load_records("duplicate-pairs.jsonl"))
    encoder = Encoder(ENCODER)
    encoder.encode([pair[side] for pair in pairs for side in "ab"])
    found = []
    for pair in pairs:
        rows = [Row(pair[side], output=answers[pair[side]]) for side in "ab"]
        Deduplicator(encoder, RULE).apply(rows)
        found += [pair["duplicate"]] if rows[1].rejection else []
    assert sum(found) / len(found) >= 0.9
    assert sum(found) / sum(pair["duplicate"] for pair in pairs) >= 48 / 54


def test_an_encoder_stays_at_the_version_that_filled_its_cache(hub, toy_encoder):
    for version in ("first", "second"):
        hub.add("model", "me/encoder", {"config.json": version})
        assert (Encoder("me/encoder")._resolve_directory() / "config.json").read_text() == "first"


@pytest.mark.parametrize(
    ("prompt", "answers", "expected"),
    [
        ("Raise five to the power of two.", ("thirty-two", "twenty-five"), True),
        ("Raise two to the power of six.", ("thirty-two", "sixty-four"), True),
        ("Please raise two to the power of five.", ("thirty-two", "thirty-two"), False),
    ],
)
def test_templated_rows_that_differ_in_one_detail_are_distinct(prompt, answers, expected):
    template = (
        "The result is {}. A power is a repeated product of its base, once for each unit of the exponent."
    )
    rows = [
        Row(text, "", template.format(answer))
        for text, answer in zip(("Raise two to the power of five.", prompt), answers, strict=True)
    ]
    assert RULE.are_distinguishable(*rows) == expected
