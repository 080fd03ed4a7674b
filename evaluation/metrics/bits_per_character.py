"""Bits per character, from the negative log-likelihood of each text."""

from typing import Any

import datasets
import evaluate

from tiwizi.evaluation.likelihood import estimate_bits_per_character


class BitsPerCharacter(evaluate.Metric):  # type: ignore[misc]
    def _info(self) -> evaluate.MetricInfo:
        features = {"predictions": datasets.Value("float64"), "references": datasets.Value("string")}
        return evaluate.MetricInfo(
            description="Total bits over total characters; the end of each text is one character.",
            inputs_description="predictions: the bits of each text, its end included. references: the texts.",
            citation="",
            features=datasets.Features(features),
        )

    def _compute(self, predictions: list[float], references: list[str], seed: int = 0) -> dict[str, Any]:
        return {"bits_per_character": estimate_bits_per_character(predictions, references, seed)}
