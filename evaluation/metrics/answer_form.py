"""Reference-free metrics of generated answers: language, unknown words, repetition and stopping."""

from typing import Any

import datasets
import evaluate

from tiwizi.evaluation.answers import score_answers
from tiwizi.profiles import load_profile


class AnswerForm(evaluate.Metric):  # type: ignore[misc]
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Reference-free metrics: language, unknown words, repetition, stopping.",
            inputs_description="predictions: answers. stopped: ended before the limit. lang: their language.",
            citation="",
            features=datasets.Features(
                {"predictions": text, "prompts": text, "stopped": datasets.Value("bool")}
            ),
        )

    def _compute(
        self, predictions: list[str], prompts: list[str], stopped: list[bool], lang: str, seed: int = 0
    ) -> dict[str, Any]:
        return score_answers(prompts, predictions, stopped, load_profile(lang), seed)
