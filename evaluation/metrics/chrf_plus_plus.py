"""chrF++, as sacreBLEU computes it, with a confidence interval."""

from typing import Any

import datasets
import evaluate
from sacrebleu.metrics.chrf import CHRF

from tiwizi.compat import compute_chrf_score, count_chrf_ngrams
from tiwizi.normalize import Normalizer
from tiwizi.profiles import load_profile
from tiwizi.utils.confidence_intervals import bootstrap_statistic


class ChrfPlusPlus(evaluate.Metric):  # type: ignore[misc]
    def _info(self) -> evaluate.MetricInfo:
        features = {"predictions": datasets.Value("string"), "references": datasets.Value("string")}
        return evaluate.MetricInfo(
            description="F-score of character 6-grams and word bigrams, from 0 to 100.",
            inputs_description="lang: normalize predictions and references with this language's profile.",
            citation="Maja Popović (2017), chrF++: words helping character n-grams.",
            features=datasets.Features(features),
        )

    def _compute(
        self, predictions: list[str], references: list[str], lang: str | None = None, seed: int = 0
    ) -> dict[str, Any]:
        normalize = Normalizer(load_profile(lang)) if lang else str
        chrf = CHRF(word_order=2)
        # N-grams are counted once per sentence, as in sacreBLEU's bootstrap, so resampling is cheap.
        counts = count_chrf_ngrams(chrf, list(map(normalize, predictions)), list(map(normalize, references)))
        return {
            "chrf++": bootstrap_statistic(counts, lambda sums: compute_chrf_score(chrf, sums.tolist()), seed)
        }
