"""The calibrated intervals. Each is a formula, and returns its lower and upper bounds along the first axis."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


class Variance(NamedTuple):
    """The estimated variance of a sum, as its independent parts [K, ...] and the degrees of freedom [K] of each."""

    parts: Floats
    degrees: np.ndarray

    @property
    def total(self) -> Floats:
        return self.parts.sum(axis=0)

    def t_quantile(self, confidence: float) -> Floats:
        """With Satterthwaite's (1946) degrees of freedom, which are few where a few parts have most of the variance."""
        shares = self.parts / np.where(self.total > 0, self.total, 1)
        return t_quantile(confidence, 1 / np.maximum((shares.T**2 / self.degrees).sum(axis=-1), 1 / self.degrees.sum()))

    def t_interval(self, estimate: ArrayLike, confidence: float) -> Floats:
        """Student's interval for one part, and Welch's for more."""
        return around(estimate, self.t_quantile(confidence) * np.sqrt(self.total))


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


def wilson_interval(rate: ArrayLike, trials: ArrayLike, confidence: float) -> Floats:
    """Wilson's score interval [2, ...] for rates [...]."""
    p, shrinkage = np.asarray(rate), normal_quantile(confidence) ** 2 / np.asarray(trials)
    low, high = around(p + shrinkage / 2, np.sqrt(shrinkage * (p * (1 - p) + shrinkage / 4))) / (1 + shrinkage)
    return np.array([np.where(p == 0, 0, low), np.where(p == 1, 1, high)])  # Exact at the ends, despite rounding.


def flat_interval(value: Floats, ends: Floats, count: ArrayLike, confidence: float) -> Floats:
    """The interval [2, ...] for the mean of equal values: Wilson's bound on a share at each of the `ends` [2, ...]."""
    return np.asarray(
        value + (widened(ends) - value) * wilson_interval(np.zeros(np.shape(count)), count, confidence)[1]
    )


def widened(ends: Floats) -> Floats:
    """The ends [2, ...] of scales. One that has a single value reaches from there to 0, or from 0 to 1."""
    return np.where(ends[0] < ends[1], ends, [np.minimum(ends[0], 0), np.maximum(ends[1], 0) + (ends[1] == 0)])


def scale_of(values: Floats) -> tuple[Floats, bool]:
    """The ends [2] of a column's finite values, and whether it is a rate: whether it takes no value but those two.

    A few values may be two by chance, unless they are 0 and 1.
    """
    values = values[np.isfinite(values)]
    if ((values == 0) | (values == 1)).all():
        return np.array([0.0, 1.0]), True
    low, high = ends = np.array([values.min(), values.max()])
    return ends, bool(low < high and len(values) >= 6 and ((values == low) | (values == high)).all())


def fraction_interval(fraction: Floats, variance: Variance, count: int, confidence: float) -> Floats:
    """Wilson's interval for fractions [...] of `count` values from several strata.

    The number of trials is Korn and Graubard's (1998) effective one: as many as would have this variance, and fewer
    where the variance is itself uncertain. For one stratum of zeros and ones it is `count`.
    """
    varies = variance.total > 0
    trials = count * fraction * (1 - fraction) / (count - 1) / np.where(varies, variance.total, 1)
    trials *= np.minimum(t_quantile(confidence, count - 1) / variance.t_quantile(confidence), 1) ** 2
    return wilson_interval(fraction, np.where(varies, trials, count), confidence)


def newcombe_interval(means: Floats, bounds: Floats) -> Floats:
    """Newcombe's (1998) interval of means[0] - means[1], which combines the intervals [2, 2] of the two."""
    below, above = np.abs(bounds - means)
    return means[0] - means[1] + np.array([-np.hypot(below[0], above[1]), np.hypot(above[0], below[1])])


def paired_interval(both: Floats, confidence: float) -> tuple[Floats, str]:
    """The interval of the mean of both[0] - both[1], from finite pairs [2, N], and the name of its method."""
    gains, (ends, is_rate) = both[0] - both[1], scale_of(both)
    span = float(np.ptp(widened(ends)))
    if is_rate:
        return _adjusted_wald_interval(gains, span, confidence).clip(-span, span), "adjusted Wald"
    bounds = around(gains.mean(), t_quantile(confidence, len(gains) - 1) * gains.std(ddof=1) / np.sqrt(len(gains)))
    untied = gains[gains != 0]
    if len(untied) < min(len(gains), sign_test_size(confidence)) or np.allclose(gains, gains[0], 1e-9, 0):
        # t takes equal differences, or a few among many ties, for more evidence than they are, as it does for rates.
        low, high = _adjusted_wald_interval(gains, np.sqrt(np.mean(untied**2)) if len(untied) else span, confidence)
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
