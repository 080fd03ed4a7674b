from pathlib import Path

import evaluate
import pytest
import sacrebleu

from tiwizi.evaluation import metrics
from tiwizi.evaluation.answers import count_repeated_ngrams, identify_sentences, score_answers
from tiwizi.evaluation.report import detect_text_direction
from tiwizi.evaluation.testsets import load_builtin_prompts
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile

PERSIAN = "آسمان به دلیل پراکندگی نور آبی دیده می‌شود."
ARABIC = "السماء زرقاء بسبب تشتت الضوء في الغلاف الجوي."


@pytest.fixture
def compute(monkeypatch, tmp_path):
    """Loads a metric by its path, as a user of `evaluate` would, with no network."""
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path)

    def run(name, **inputs):
        return evaluate.load(str(Path(metrics.__file__).with_name(f"{name}.py"))).compute(**inputs)

    return run


def test_chrf_matches_sacrebleu_after_normalization(compute):
    outputs, references = ["Yeɛya aṭas.", "Ruḥeɣ ɣer wexxam."], ["Yeɛya aṭas ass-a.", "Ad ruḥeɣ s axxam."]
    greek = [text.replace("ɛ", "ε").replace("ɣ", "γ") for text in references]
    score = compute("chrf_plus_plus", predictions=outputs, references=greek, lang="kab")["chrf++"]
    assert score.value == pytest.approx(sacrebleu.corpus_chrf(outputs, [references], word_order=2).score)
    assert score.low < score.value < score.high


def test_a_tie_between_choices_gets_fractional_credit(compute):
    costs = [[1, 2, 3], [3, 1, 2], [5, 5, 5, 5]]
    assert compute("choice_accuracy", predictions=costs, references=[0, 0, 0])["accuracy"].value == 1.25 / 3


def test_bits_and_answers_load_as_modules_too(compute):
    bits = compute("bits_per_character", predictions=[10, 20], references=["abc", "ḍ"])
    assert bits["bits_per_character"].value == 5
    form = compute("answer_form", predictions=[PERSIAN], prompts=["چرا؟"], stopped=[True], lang="fa")
    assert form["answers_in_language"].value == form["stops"].value == 1


def test_arabic_sentences_in_a_persian_answer_are_detected():
    answers = [f"{PERSIAN} {PERSIAN} {ARABIC}", PERSIAN, "بله، حتماً.", ""]
    scores = score_answers(["چرا؟"] * 4, answers, [False, True, True, True], load_profile("fa"))
    assert scores["answers_in_language"].value == 2 / 4
    assert scores["sentences_in_language"].value == 4 / 5
    assert scores["stops"].value == 3 / 4


def test_code_and_a_copy_of_the_prompt_are_not_evidence():
    code = f"{PERSIAN}\n```python\nprint('this is not the answer. It is code')\n```"
    kept, copied = identify_sentences(["کد بنویس", PERSIAN], [code, PERSIAN[:25]], load_profile("fa"))
    assert [sentence.language for sentence in kept] == ["fas_Arab", None, None]
    assert [sentence.language for sentence in copied] == [None]


def test_unknown_words_are_those_that_the_statistics_lack():
    scores = score_answers(["?"], ["Yenna-yas qwxzq awal."], [True], load_profile("kab"))
    assert scores["unknown_words"].value == 1 / 4


def test_a_loop_is_repetition_even_inside_one_word():
    assert count_repeated_ngrams(PERSIAN)[0] == 0
    assert count_repeated_ngrams("la" * 60) == (99, 101)


def test_direction_follows_most_words_and_code_is_left_to_right():
    texts = ["Python یک زبان است", "Azul", f"```\n{PERSIAN}\n```", "12"]
    assert list(map(detect_text_direction, texts)) == ["rtl", "ltr", "ltr", "ltr"]


@pytest.mark.parametrize("language", ["kab", "fa"])
def test_each_language_has_a_hundred_clean_prompts_in_that_language(language):
    profile = load_profile(language)
    prompts = load_builtin_prompts(profile)
    assert len(set(prompts)) == len(prompts) >= 100
    assert list(map(Normalizer(profile), prompts)) == prompts
    scores = score_answers([""] * len(prompts), prompts, [True] * len(prompts), profile)
    assert scores["answers_in_language"].value >= 0.98
