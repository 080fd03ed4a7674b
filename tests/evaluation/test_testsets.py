import json

import polars as pl
import pytest

from tiwizi.errors import TiwiziError
from tiwizi.evaluation.multiple_choice import (
    ENGLISH_QUESTIONS_PATH,
    Question,
    compute_choice_costs,
    read_question_set,
)
from tiwizi.evaluation.recipe import DataSource, ParallelFiles
from tiwizi.evaluation.testsets import (
    Sampler,
    read_prompts,
    read_text_sets,
    read_translation_sets,
)
from tiwizi.profiles import load_profile

FULL_SAMPLE = Sampler(10_000, 0)


def read_all_questions(path, language="kab"):
    return read_question_set(DataSource(location=str(path)), load_profile(language), FULL_SAMPLE)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "candidates": ["a", "b", "c"], "answer": "2"},
        {"question": "Q", "choices": ["a", "b", "c"], "answer": 1},
        {"question": "Q", "choices": ["a", "b", "c"], "answer": "b"},
    ],
)
def test_each_published_format_gives_the_same_question(tmp_path, row):
    (tmp_path / "set.jsonl").write_text(json.dumps(row))
    assert read_all_questions(tmp_path / "set.jsonl").questions == [Question("Q", ["a", "b", "c"], 1)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"question": "Q", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"},
            Question("Question: Q\nAnswer:", ["a", "b"], 1),
        ),
        (
            {"flores_passage": "Yeεya.", "question": "Q ", "correct_answer_num": "4", "dialect": "kab_Latn"}
            | {f"mc_answer{number}": f"m{number}" for number in range(1, 5)},
            Question("P: Yeɛya.\nQ: Q\nA: m1\nB: m2\nC: m3\nD: m4\nAnswer:", list("ABCD"), 3),
        ),
        (
            {"question": "Q", "answer": "C", "subject": "anatomy"}
            | {"option_a": "None", "option_b": "NA", "option_c": "0", "option_d": "d"},
            Question("Q\nA. None\nB. NA\nC. 0\nD. d\nAnswer:", list("ABCD"), 2),
        ),
    ],
    ids=["ARC", "Belebele", "Global-MMLU"],
)
def test_standard_sets_get_the_prompts_of_lm_evaluation_harness(tmp_path, row, expected):
    (tmp_path / "set.jsonl").write_text(json.dumps(row))
    assert read_all_questions(tmp_path / "set.jsonl").questions == [expected]
    if "choices" not in row:
        pl.DataFrame([row]).rename(lambda name: name.replace("_", " ").title()).write_csv(
            tmp_path / "set.csv"
        )
        assert read_all_questions(tmp_path / "set.csv").questions == [expected]


def test_normalization_can_be_disabled(tmp_path):
    (tmp_path / "set.jsonl").write_text(json.dumps({"question": "Yeεya", "choices": ["ε", "b"], "answer": 0}))
    source = DataSource(location=tmp_path / "set.jsonl")
    questions = read_question_set(source, load_profile("kab"), FULL_SAMPLE, normalize=False).questions
    assert questions == [Question("Yeεya", ["ε", "b"], 0)]


def test_a_spreadsheet_of_questions_as_excel_saves_it(tmp_path):
    text = "My quiz;;;\r\nQuestion;Answer;Wrong 1;Wrong 2\r\nAnwa?;NA;Yeεya;\r\n"
    (tmp_path / "quiz.csv").write_text(text, encoding="utf-8-sig", newline="")
    assert read_all_questions(tmp_path / "quiz.csv").questions == [Question("Anwa?", ["NA", "Yeɛya"], 0)]


@pytest.mark.parametrize(("question", "answer"), [("Q", "0"), ("Q", None), (" ", "1")])
def test_a_row_without_a_question_or_a_valid_answer_is_named(tmp_path, question, answer):
    row = {"question": question, "candidates": ["a", "b"], "answer": answer}
    (tmp_path / "set.jsonl").write_text(json.dumps(row))
    with pytest.raises(TiwiziError, match="row 1"):
        read_all_questions(tmp_path / "set.jsonl")


def test_label_bias_does_not_change_the_predicted_topic(tmp_path):
    class BiasedScorer:
        def compute_continuation_bits(self, pairs):
            return [10 * ("health" in label) - (label.strip() in prompt) for prompt, label in pairs]

    (tmp_path / "topics.tsv").write_text(
        "index_id\tcategory\ttext\n1\tsports\tof sports\n2\thealth\tof health\n"
    )
    costs = compute_choice_costs(BiasedScorer(), read_all_questions(tmp_path / "topics.tsv"))
    assert [row.index(min(row)) for row in costs] == [1, 0]


def test_the_english_set_has_a_hundred_questions_of_four_distinct_choices():
    questions = read_all_questions(ENGLISH_QUESTIONS_PATH).questions
    assert len({question.prompt for question in questions}) == 100
    assert {len(set(question.choices)) for question in questions} == {4}


def test_real_sets_are_read_completely(data):
    topics = read_all_questions(data / "kab/parallel/sib200/test.tsv")
    assert (topics.name, len(topics.questions), len(topics.questions[0].choices)) == (
        "sib200/test.tsv",
        204,
        7,
    )
    assert len(read_all_questions(data / "fa/parsinlu-multiple-choice.jsonl", "fa").questions) == 1050


@pytest.fixture
def parallel(tmp_path):
    (tmp_path / "set.kab").write_text("".join(f"Yeγra {n} n yidlisen.\n" for n in range(8)), encoding="utf-8")
    (tmp_path / "set.fra").write_text("".join(f"Il a lu {n} livres.\n" for n in range(8)) + "\n")
    return tmp_path / "set.kab", tmp_path / "set.fra"


def read_both_directions(own, other, sample=FULL_SAMPLE):
    return read_translation_sets(ParallelFiles(own=own, other=other), load_profile("kab"), sample)


def test_translation_has_both_directions_and_excludes_few_shot_examples(parallel):
    out, backward = read_both_directions(*parallel)
    assert (out.target_language, backward.target_language) == ("French", "Kabyle")
    assert backward.pairs[-1] == ("Il a lu 7 livres.", "Yeɣra 7 n yidlisen.")
    assert (len(out.pairs), len(out.examples), len({*out.pairs, *out.examples})) == (5, 3, 8)
    assert read_both_directions(*parallel, Sampler(2, 0))[0].name == "set.kab (2 of 5), Kabyle to French"


def test_swapped_or_misaligned_files_are_rejected(parallel):
    own, other = parallel
    with pytest.raises(TiwiziError, match="name it first"):
        read_both_directions(other, own)
    other.write_text("Une ligne.\n")
    with pytest.raises(TiwiziError, match="has 8 lines"):
        read_both_directions(own, other)


def test_prompts_in_a_table_are_its_cells_with_their_supplied_text(tmp_path):
    (tmp_path / "a.csv").write_text("Instruction;Input;output\nSuqel:;Hello;Azul\nAnwa-k?;;Nekk\n")
    assert read_prompts(tmp_path / "a.csv") == ["Suqel:\n\nHello", "Anwa-k?"]
    (tmp_path / "b.jsonl").write_text('{"asked": "Anwa-k?"}')
    with pytest.raises(TiwiziError, match="prompt, instruction"):
        read_prompts(tmp_path / "b.jsonl")


def test_conversations_serve_as_plain_text_for_tokenizers(tmp_path):
    messages = [{"role": "user", "content": "Anwa-k?"}, {"role": "assistant", "content": "D nekk."}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    [result] = read_text_sets(DataSource(location=str(tmp_path / "a.jsonl")), load_profile("kab"))
    assert result.texts == ["Anwa-k?\nD nekk."]
    for record in ({"instruction": "Anwa-k?"}, {"messages": "Anwa-k?"}):
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        with pytest.raises(TiwiziError, match="tiwizi curate"):
            read_text_sets(DataSource(location=str(tmp_path / "a.jsonl")), load_profile("kab"))
