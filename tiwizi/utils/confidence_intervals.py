"""Scores with 95% confidence intervals, which reflect the sampling of the test set's rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLE_COUNT = 1000
Z_95 = 1.959964


class Estimate(NamedTuple):
    """A `value` measured on `n` rows, with the confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float
    n: int


def bootstrap_statistic(
    rows: ArrayLike, statistic: Callable[[NDArray[np.float64]], float], seed: int = 0
) -> Estimate:
    """Estimate `statistic`, a function of the column sums of `rows`, with a percentile bootstrap."""
    table = np.asarray(rows, np.float64)
    generator, row_count = np.random.default_rng(seed), len(table)
    resampled_values = [
        statistic(np.bincount(generator.integers(row_count, size=row_count), minlength=row_count) @ table)
        for _ in range(RESAMPLE_COUNT)
    ]
    low, high = np.nanpercentile(resampled_values, [2.5, 97.5])
    return Estimate(float(statistic(table.sum(axis=0))), float(low), float(high), row_count)


def estimate_ratio(
    numerators: Sequence[float], denominators: Sequence[float], seed: int = 0
) -> Estimate | None:
    """Estimate `sum(numerators) / sum(denominators)`. Return None if every denominator is 0."""
    rows = [row for row in zip(numerators, denominators, strict=True) if row[1]]
    return bootstrap_statistic(rows, lambda sums: sums[0] / sums[1], seed) if rows else None


def estimate_fraction(
    numerators: Sequence[float], denominators: Sequence[float], seed: int = 0
) -> Estimate | None:
    """Like `estimate_ratio` for a ratio in [0, 1], with Wilson's interval if the bootstrap's has no width."""
    estimate = estimate_ratio(numerators, denominators, seed)
    if estimate and math.isclose(estimate.low, estimate.high):
        return estimate_proportion([estimate.value] * estimate.n)
    return estimate


def estimate_proportion(outcomes: Sequence[float]) -> Estimate:
    """Estimate the mean of `outcomes` with Wilson's interval, which has a width even if all are equal."""
    n = len(outcomes)
    mean = sum(outcomes) / n
    center = (mean + Z_95**2 / (2 * n)) / (1 + Z_95**2 / n)
    margin = Z_95 * math.sqrt(mean * (1 - mean) / n + Z_95**2 / (4 * n**2)) / (1 + Z_95**2 / n)
    return Estimate(mean, max(min(center - margin, mean), 0.0), min(max(center + margin, mean), 1.0), n)
