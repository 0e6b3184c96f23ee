"""The calibrated intervals. Each is a formula, and returns its lower and upper bounds along the first axis."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


class Variance(NamedTuple):
    """The estimated variance of a sum, as its independent parts [K, ...] and the degrees of freedom [K] of each."""

    parts: Floats
    degrees: NDArray[np.intp]

    @property
    def total(self) -> Floats:
        return self.parts.sum(axis=0)

    def t_quantile(self, confidence: float) -> Floats:
        """With Satterthwaite's (1946) degrees of freedom, which are few where a few parts have most of the variance."""
        shares = self.parts / np.where(self.total > 0, self.total, 1)
        return t_quantile(confidence, 1 / np.maximum((shares.T**2 / self.degrees).sum(axis=-1), 1 / self.degrees.sum()))


def t_quantile(confidence: float, degrees: ArrayLike) -> Floats:
    """The t for which Student's variable lies within ±t with this probability."""
    from scipy.special import stdtrit

    distinct, positions = np.unique(degrees, return_inverse=True)
    return -stdtrit(distinct, (1 - confidence) / 2)[positions].reshape(np.shape(degrees))


def normal_quantile(confidence: float) -> float:
    from scipy.special import ndtri

    return float(-ndtri((1 - confidence) / 2))


def around(estimate: ArrayLike, margin: ArrayLike) -> Floats:
    return np.array([np.subtract(estimate, margin), np.add(estimate, margin)])


def student_interval(mean: ArrayLike, std: Floats | float, count: ArrayLike, confidence: float) -> Floats:
    """Student's t interval [2, ...] for means [...]. It is NaN for a single value."""
    return around(mean, t_quantile(confidence, np.subtract(count, 1)) * std / np.sqrt(count))


def wilson_interval(rate: ArrayLike, trials: ArrayLike, confidence: float) -> Floats:
    """Wilson's score interval [2, ...] for rates [...]."""
    p, shrinkage = np.asarray(rate), normal_quantile(confidence) ** 2 / np.asarray(trials)
    low, high = around(p + shrinkage / 2, np.sqrt(shrinkage * (p * (1 - p) + shrinkage / 4))) / (1 + shrinkage)
    return np.array([np.where(p == 0, 0, low), np.where(p == 1, 1, high)])  # Exact at the ends, despite rounding.


def fraction_interval(fraction: Floats, variance: Variance, count: int, confidence: float) -> Floats:
    """Wilson's interval for fractions [...] of `count` values from several strata.

    The number of trials is Korn and Graubard's (1998) effective one: as many as would have this variance, and fewer
    where the variance is itself uncertain. For one stratum of zeros and ones it is `count`.
    """
    varies = variance.total > 0
    trials = count * fraction * (1 - fraction) / (count - 1) / np.where(varies, variance.total, 1)
    trials *= np.minimum(t_quantile(confidence, count - 1) / variance.t_quantile(confidence), 1) ** 2
    return wilson_interval(fraction, np.where(varies, trials, count), confidence)


def welch_interval(means: Floats, variances: Floats, counts: NDArray[np.intp], confidence: float) -> Floats:
    """Welch's interval of means[0] - means[1], from two independent samples' statistics [2]."""
    variance = Variance(variances / counts, counts - 1)
    return around(means[0] - means[1], variance.t_quantile(confidence) * np.sqrt(variance.total))


def newcombe_interval(rates: Floats, counts: NDArray[np.intp], confidence: float) -> Floats:
    """Newcombe's (1998) interval of rates[0] - rates[1], which combines the Wilson intervals of the two."""
    below, above = np.abs(wilson_interval(rates, counts, confidence) - rates)
    return rates[0] - rates[1] + np.array([-np.hypot(below[0], above[1]), np.hypot(above[0], below[1])])


def paired_interval(both: Floats, confidence: float) -> tuple[Floats, str]:
    """The interval of the mean of both[0] - both[1], from finite pairs [2, N], and the name of its method."""
    gains = both[0] - both[1]
    if np.isin(both, (0, 1)).all():
        return _adjusted_wald_interval(gains, 1, confidence).clip(-1, 1), "adjusted Wald"
    bounds, untied = student_interval(gains.mean(), gains.std(ddof=1), len(gains), confidence), gains[gains != 0]
    if 0 < len(untied) < min(len(gains), sign_test_size(confidence)):
        # t takes a few differences among many ties for more evidence than they are, just as it does for rates.
        low, high = _adjusted_wald_interval(gains, np.sqrt(np.mean(untied**2)), confidence)
        if low < bounds[0] or high > bounds[1]:
            return np.array([min(low, bounds[0]), max(high, bounds[1])]), "adjusted Wald"
    return bounds, "paired t"


def _adjusted_wald_interval(gains: Floats, size: float, confidence: float) -> Floats:
    """Bonett and Price's (2012) interval for the mean of gains [N]: Wald's, with one more win and loss of this size."""
    padded = np.append(gains, [-size, size])
    return around(padded.mean(), normal_quantile(confidence) * padded.std() / np.sqrt(len(padded)))


def sign_test_size(confidence: float) -> float:
    """It takes this many values for all to fall on one side of their centre by more than chance: over 5, at 95%."""
    return float(1 - np.log2(1 - confidence))
