"""Reads multiple-choice sets in their published layouts, and computes the cost of each choice.

Belebele, Global-MMLU and ARC get the prompts of lm-evaluation-harness, so that their scores are comparable.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tiwizi.errors import TiwiziError
from tiwizi.evaluation.recipe import DataSource
from tiwizi.evaluation.testsets import Sampler, read_named_table
from tiwizi.normalize import Normalizer
from tiwizi.profiles import LANGUAGES_DIRECTORY, Profile

if TYPE_CHECKING:
    from tiwizi.evaluation.likelihood import Scorer

ENGLISH_QUESTIONS_PATH: Path = LANGUAGES_DIRECTORY / "eng_Latn" / "english-choices.tsv"
LETTERS = ("A", "B", "C", "D")


@dataclass(frozen=True)
class Question:
    prompt: str
    choices: list[str]
    answer_index: int


@dataclass(frozen=True)
class QuestionSet:
    name: str
    questions: list[Question]
    has_shared_labels: bool
    """Whether every question has the same choices, as in classification."""
    private: bool = False


def read_question_set(
    source: DataSource, profile: Profile, sample: Sampler, *, normalize: bool = True
) -> QuestionSet:
    """Read and sample the multiple-choice set `source`. `normalize` applies the rules of `profile` to it."""
    name, table, private_sources = read_named_table(source, ["question", "answer", "text", "category"])
    table = table.rename(lambda column: "_".join(column.lower().split()))
    if "question" in table.columns:
        labels = []
    elif {"text", "category"} <= set(table.columns):
        labels = sorted(table["category"].drop_nulls().cast(str).unique())
    else:
        raise TiwiziError(
            f"{name} is not a multiple-choice set: its columns should be text and category; question, answer "
            "and wrong_1, wrong_2...; question, choices and answer; or those of Belebele or Global-MMLU"
        )
    normalizer = Normalizer(profile) if normalize else str

    def read_text(value: object) -> str:
        if value is None:
            raise ValueError
        return normalizer(str(value))

    questions = []
    for number, row in enumerate(table.iter_rows(named=True), 1):
        try:
            question = (
                _parse_topic_question(row, labels, read_text) if labels else _parse_question(row, read_text)
            )
        except (KeyError, ValueError, TypeError, AttributeError):
            raise TiwiziError(
                f"{name}, row {number}: a field is missing, or the answer is none of the choices"
            ) from None
        questions.append(question)
    return QuestionSet(
        *sample(name, questions), has_shared_labels=bool(labels), private=bool(private_sources)
    )


def _parse_topic_question(
    row: Mapping[str, Any], labels: list[str], read_text: Callable[[Any], str]
) -> Question:
    prompt = f"{read_text(row['text']).strip()}\nTopic:"
    return Question(prompt, list(map(read_text, labels)), labels.index(str(row["category"])))


def _parse_question(row: Mapping[str, Any], read_text: Callable[[Any], str]) -> Question:
    prompt = read_text(row["question"]).strip()
    if not prompt:
        raise ValueError
    if "flores_passage" in row:  # Belebele's index is 1-based.
        lines = [
            f"{letter}: {read_text(row[f'mc_answer{number}'])}" for number, letter in enumerate(LETTERS, 1)
        ]
        lines = [f"P: {read_text(row['flores_passage'])}", f"Q: {prompt}", *lines, "Answer:"]
        return Question("\n".join(lines), list(LETTERS), (1, 2, 3, 4).index(int(row["correct_answer_num"])))
    if "option_a" in row:  # Global-MMLU
        lines = [f"{letter}. {read_text(row[f'option_{letter.lower()}'])}" for letter in LETTERS]
        return Question(
            "\n".join([prompt, *lines, "Answer:"]), list(LETTERS), LETTERS.index(row["answer"].strip())
        )
    if "candidates" in row:  # ParsiNLU's index is 1-based.
        choices, index = row["candidates"], int(row["answer"]) - 1
    elif "answerkey" in row:  # ARC
        prompt = f"Question: {prompt}\nAnswer:"
        choices, index = row["choices"]["text"], row["choices"]["label"].index(row["answerkey"])
    elif "choices" in row:  # MMLU's index is 0-based.
        choices, answer = row["choices"], row["answer"]
        index = answer if isinstance(answer, int) else choices.index(answer)
    else:
        distractors = [
            text for column, text in row.items() if column.startswith("wrong") and text not in (None, "")
        ]
        choices, index = [row["answer"], *distractors], 0
    if len(choices) < 2 or not 0 <= index < len(choices):
        raise ValueError
    return Question(prompt, [read_text(choice).strip() for choice in choices], index)


def compute_choice_costs(scorer: "Scorer", question_set: QuestionSet) -> Sequence[Sequence[float]]:
    """Return the cost of each choice of each question. The model's prediction is the lowest-cost choice."""
    questions = question_set.questions
    pairs = [(question.prompt, f" {choice}") for question in questions for choice in question.choices]
    bits = scorer.compute_continuation_bits(pairs)
    if question_set.has_shared_labels:
        # Subtracting each label's mean removes the model's prior over the labels.
        table = np.reshape(bits, (len(questions), -1))
        return [row.tolist() for row in table - table.mean(axis=0)]
    # The space before a choice is not one of its characters.
    costs = iter(cost / max(len(text) - 1, 1) for cost, (_, text) in zip(bits, pairs, strict=True))
    return [[next(costs) for _ in question.choices] for question in questions]
