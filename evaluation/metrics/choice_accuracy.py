"""Accuracy on multiple choice."""

from typing import Any

import datasets
import evaluate

from tiwizi.utils.confidence_intervals import estimate_proportion


class ChoiceAccuracy(evaluate.Metric):  # type: ignore[misc]
    def _info(self) -> evaluate.MetricInfo:
        features = {
            "predictions": datasets.List(datasets.Value("float64")),
            "references": datasets.Value("int32"),
        }
        return evaluate.MetricInfo(
            description="The fraction of questions whose answer costs least; an n-way tie counts 1/n.",
            inputs_description="predictions: the cost of each choice. references: the 0-based answer index.",
            citation="",
            features=datasets.Features(features),
        )

    def _compute(self, predictions: list[list[float]], references: list[int]) -> dict[str, Any]:
        outcomes = [
            (costs[answer_index] == min(costs)) / costs.count(min(costs))
            for costs, answer_index in zip(predictions, references, strict=True)
        ]
        return {"accuracy": estimate_proportion(outcomes)}
