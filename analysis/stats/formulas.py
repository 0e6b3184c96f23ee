"""Intervals that have a formula, and the quantiles that they need. Each returns its lower and upper bounds."""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _normal_quantile(confidence: float) -> float:
    """The z for which a standard normal variable lies within ±z with this probability."""
    return -statistics.NormalDist().inv_cdf((1 - confidence) / 2)


@functools.lru_cache(maxsize=256)
def t_quantile(confidence: float, degrees: float) -> float:
    """Likewise for Student's t with at least 1 degree of freedom, which need not be a whole number."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle) ** (degrees - 1). That has a
    # finite range, so the midpoint rule integrates it to about six digits.
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 8193)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], np.append(0, mass), edges))


def welch_degrees(strata: Sequence[NDArray[np.float64]]) -> float:
    """The degrees of freedom of a sum of the strata's means. They are few where one stratum has most of the spread.

    This is Welch's (1947) form. Satterthwaite's simpler one comes out too low where the strata are small.
    """
    repeated = [values for values in strata if len(values) > 1]
    degrees = np.array([len(values) - 1 for values in repeated])
    variances = np.array([values.var(ddof=1) / len(values) for values in repeated])
    if not variances.any():
        return float(max(1, degrees.sum()))
    return float(1 / ((variances / variances.sum()) ** 2 / (degrees + 2)).sum() - 2)


def student_interval(values: NDArray[np.float64], confidence: float) -> NDArray[np.float64]:
    """Student's t interval for the mean of values [N]."""
    margin = t_quantile(confidence, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    return np.array([values.mean() - margin, values.mean() + margin])


def wilson_interval(rate: ArrayLike, trials: ArrayLike, confidence: float) -> NDArray[np.float64]:
    """Wilson's score interval [2, ...] for rates [...]."""
    p, shrinkage = np.asarray(rate), _normal_quantile(confidence) ** 2 / np.asarray(trials)
    centre, margin = p + shrinkage / 2, np.sqrt(shrinkage * (p * (1 - p) + shrinkage / 4))
    low, high = (centre - margin) / (1 + shrinkage), (centre + margin) / (1 + shrinkage)
    return np.array([np.where(p == 0, 0, low), np.where(p == 1, 1, high)])  # Exact at the ends, despite rounding.


def paired_rates_interval(gains: NDArray[np.float64], confidence: float) -> NDArray[np.float64]:
    """The adjusted Wald interval for the mean of gains [N] of -1, 0 or 1: Wald's, with one more win and loss."""
    padded = np.append(gains, [-1, 1])
    margin = _normal_quantile(confidence) * padded.std() / math.sqrt(len(padded))
    return np.clip([padded.mean() - margin, padded.mean() + margin], -1, 1)


def is_rate(groups: Sequence[NDArray[np.float64]]) -> bool:
    """Whether every value in every group is 0 or 1, apart from NaN."""
    return all(((values == 0) | (values == 1) | np.isnan(values)).all() for values in groups)
