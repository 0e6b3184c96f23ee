"""Means with their intervals, and histograms, for the table of runs."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from ...plots.bins import histogram_edges
from ...stats.bootstrap import Bootstrap
from ...stats.summaries import mean_interval

# The bootstrap draws 10,000 numbers for each value. In a database of over MANY_EPISODES episodes that would keep the
# page waiting, so a mean of over LARGE_SAMPLE values gets Student's interval, which at that size is nearly the same.
MANY_EPISODES = 20_000
LARGE_SAMPLE = 200

_BOOTSTRAP = Bootstrap(confidence=0.95, resamples=10_000, seed=0)  # As `summary` by default.
_MAX_REMEMBERED = 20_000
_remembered: dict[bytes, tuple[float, float]] = {}  # By a hash of the values. A live page asks again at every change.


class Estimate(TypedDict):
    """A mean and its 95% interval. What cannot be computed from `n` values is None."""

    n: int
    mean: float | None
    low: float | None
    high: float | None


class Bar(NamedTuple):
    """A bin of a histogram that is not empty."""

    left: float
    right: float
    size: int
    least: float  # The least and the greatest value in it, which select exactly its episodes.
    most: float


def estimate(values: NDArray[np.float64], *, binary: bool, quick: bool) -> Estimate:
    """With `binary`, the interval is Wilson's. With `quick`, a large sample gets Student's."""
    values, count = np.sort(values), len(values)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(values.mean()) if count else None
    if mean is None or count == 1 or not np.isfinite(mean):
        return {"n": count, "mean": mean, "low": None, "high": None}
    if binary or _BOOTSTRAP.calibrated:
        low, high = mean_interval(values, _BOOTSTRAP, "Wilson" if binary else "Student")
    else:
        low, high = _bootstrap_interval(values)
    return {"n": count, "mean": mean, "low": float(low), "high": float(high)}


def _bootstrap_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    key = hashlib.sha256(values.tobytes()).digest()
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        low, high = mean_interval(values, _BOOTSTRAP, "percentile")
        found = _remembered[key] = low, high
    return found


def histograms(groups: Sequence[NDArray[np.float64]]) -> list[list[Bar]]:
    """The histogram of each group's finite values, all with the same bins."""
    finite = [np.sort(values[np.isfinite(values)]) for values in groups]
    if not any(map(len, finite)):
        return [[] for _ in groups]
    edges = histogram_edges(np.concatenate(finite), max(300, *map(len, finite)))

    def bars(values: NDArray[np.float64]) -> list[Bar]:
        cuts = [0, *values.searchsorted(edges[1:-1]).tolist(), len(values)]
        bins = zip(edges.tolist(), edges[1:].tolist(), cuts, cuts[1:], strict=False)
        return [Bar(left, right, b - a, float(values[a]), float(values[b - 1])) for left, right, a, b in bins if a < b]

    return [bars(values) for values in finite]
