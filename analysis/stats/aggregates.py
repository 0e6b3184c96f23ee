"""Performance over a suite of tasks, after Agarwal et al. (2021) and their library, rliable."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from ...schema.errors import Error
from .columns import Names
from .formulas import Floats, Variance, flat_interval, fraction_interval
from .intervals import Intervals, bincount_rows
from .results import float_columns, result_table
from .samples import Samples
from .suites import build_suite

METRICS = ("mean", "median", "iqm", "optimality_gap")
_THRESHOLDS_AT_ONCE = 256


def aggregate(
    rows: Any,
    value: str,
    *,
    by: Names,
    task: str,
    reference: Any = None,
    unit: Names = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    interval: str | None = None,
) -> pa.Table:
    """Score each group over a suite of tasks, with intervals.

    Returns the `by` columns, then `metric`, `estimate`, `low` and `high`. `mean` and `median` are over the
    tasks' means. `iqm` is the mean of all N scores without the lowest and the highest N // 4, and
    `optimality_gap` is their mean shortfall from 1. Every task counts the same, however many runs it has.

    Each row is one run on one task, unless `unit` names the column of runs, whose rows are then averaged
    first. `reference` is a table of three columns: the task, the score that maps to 0, the score that maps to 1.

    The intervals allow for other runs on the same tasks, and need two runs of each. `schema.metadata[b"note"]`
    says how they were made. `interval="percentile"` gives rliable's stratified bootstrap, which is too narrow with
    few runs. Only that uses `resamples` and `seed`.
    """
    intervals = Intervals(confidence, resamples, seed, interval)
    scores = build_suite(rows, value, by, task, reference, unit)
    estimates = [row for group in scores.groups for row in metric_rows(group, intervals)]
    columns = {"metric": list(METRICS) * len(scores.groups), **float_columns(estimates, "estimate", "low", "high")}
    metadata = scores.metadata("the estimate", intervals, "stratified t, and for the median each task's own bounds")
    return result_table(scores.repeated_keys(len(METRICS)), columns, metadata)


def metric_rows(group: Samples, intervals: Intervals) -> Floats:
    """A row for each of the metrics: its estimate, then the bounds of its interval if it has one."""
    if not group.finite.all():
        return np.full((len(METRICS), 3), np.nan)
    metrics, total = _metrics_function(group), len(group.values)
    estimate = metrics(np.ones((1, total), np.intp))[0]
    if group.counts.min() == 1:
        return estimate[:, None]
    if intervals.calibrated:
        return np.column_stack([estimate, *_metric_intervals(group, estimate, intervals.confidence)])
    resampled = [metrics(bincount_rows(drawn, total)) for drawn in intervals.stratified(group.sizes)]
    return np.column_stack([estimate, *intervals.percentile_interval(np.concatenate(resampled))])


def _metric_intervals(group: Samples, estimate: Floats, confidence: float) -> Floats:
    """The calibrated bounds [2, 4] of the metrics."""
    scores, total, cut = group.values, len(group.values), len(group.values) // 4
    # The median of noisy means is biased, so no interval around it will do. But it rises with each task's mean.
    median = np.median(group.mean_intervals(confidence), axis=1)
    pooled, count, kept = group.pooled(), group.counts.sum(), total - 2 * cut
    low, high = ends = pooled.ends[:, 0]
    if pooled.is_rate[0]:  # Then the other two metrics follow from the mean.
        variance = group.variance_of_mean((scores - low) / (high - low))
        rate = fraction_interval(((estimate[0] - low) / (high - low)).clip(0, 1), variance, count, confidence)
        mean, iqm = (low + (high - low) * share for share in (rate, ((rate * total - cut) / kept).clip(0, 1)))
        gap = (1 - rate[::-1]) * max(1 - low, 0) + rate[::-1] * max(1 - high, 0)
        return np.column_stack([mean, median, iqm, gap])

    def interval(metric: str, variance: Variance, ends: Floats, possible: Floats) -> Floats:
        value = estimate[METRICS.index(metric)]
        if not variance.total:
            return flat_interval(value, ends, count, confidence)
        return variance.t_interval(value, confidence).clip(*possible)

    # A trimmed mean of h scores has the variance of the winsorised ones times (n - 1) / (h (h - 1)), on h - 1 degrees
    # of freedom (Tukey and McLaughlin, 1963). Here each task has its share of both.
    order = scores.argsort()
    ranks = np.cumsum(group.weights[order]) * total / group.weights.sum()
    quartiles = scores[order[np.searchsorted(ranks, [cut + 1e-6, total - cut - 1e-6])]]
    parts, degrees = group.variance_of_mean(scores.clip(*quartiles))
    winsorised = Variance(parts * total * (total - 1) / (kept * (kept - 1)), degrees * (kept - 1) / (total - 1))
    possible = pooled.possible(confidence)[:, 0]
    gap_ends, possible_gaps = (1 - pair[::-1].clip(max=1) for pair in (ends, possible))
    mean = interval("mean", group.variance_of_mean(scores), ends, possible)
    median = median if np.ptp(possible) == 0 else median.clip(*possible)
    iqm = interval("iqm", winsorised, ends, possible)
    gap = interval("optimality_gap", group.variance_of_mean(scores.clip(max=1)), gap_ends, possible_gaps)
    return np.column_stack([mean, median, iqm, gap])


def _metrics_function(group: Samples) -> Callable[[NDArray[np.intp | np.float64]], Floats]:
    """A function from how often [B, N] each of the group's scores was drawn to the four metrics [B, 4].

    Working from counts lets the interquartile mean sort the scores once, instead of once for each resample.
    """
    sizes, total, weights = group.sizes, len(group.values), group.weights
    starts, order, cut = group.starts, group.values.argsort(), total // 4
    shortfalls = np.maximum(1 - group.values, 0) * weights
    sorted_scores, sorted_weights = group.values[order], (weights * total / weights.sum())[order]

    def metrics(drawn: NDArray[np.intp | np.float64]) -> Floats:
        counts = np.asarray(drawn, np.float64)
        means = np.sort(np.add.reduceat(counts * group.values, starts, axis=1) / sizes)
        median = (means[:, (len(sizes) - 1) // 2] + means[:, len(sizes) // 2]) / 2
        # The same fraction of the weight is trimmed from each end, so a score at a cut-off counts in part.
        edges = np.zeros((len(counts), total + 1))
        np.cumsum(counts.take(order, axis=1) * sorted_weights, axis=1, out=edges[:, 1:])
        iqm = _dot_rows(np.diff(edges.clip(cut, total - cut, out=edges)), sorted_scores) / (total - 2 * cut)
        return np.column_stack([means.mean(axis=1), median, iqm, _dot_rows(counts, shortfalls) / weights.sum()])

    return metrics


def _dot_rows(rows: Floats, vector: Floats) -> Floats:
    """Rows [B, N] times a vector [N]. One product for each row, so that rounding does not depend on B."""
    return (rows[:, None] @ vector)[:, 0]


def performance_profile(
    rows: Any,
    value: str,
    *,
    by: Names,
    task: str,
    thresholds: Sequence[float] | Floats | None = None,
    reference: Any = None,
    unit: Names = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    interval: str | None = None,
) -> pa.Table:
    """The fraction of runs that score above each threshold, averaged over tasks.

    Returns the `by` columns, then `threshold`, `fraction`, and `low` and `high`, which are pointwise
    intervals. By default the thresholds are round numbers that span the scores. The other
    arguments are those of `aggregate`.
    """
    intervals = Intervals(confidence, resamples, seed, interval)
    scores = build_suite(rows, value, by, task, reference, unit)
    levels = _default_thresholds(scores.groups) if thresholds is None else _checked_thresholds(thresholds)
    blocks = np.split(levels, range(_THRESHOLDS_AT_ONCE, len(levels), _THRESHOLDS_AT_ONCE))
    estimates = [row for group in scores.groups for block in blocks for row in _profile_rows(group, block, intervals)]
    columns = {"threshold": np.tile(levels, len(scores.groups)), **float_columns(estimates, "fraction", "low", "high")}
    metadata = scores.metadata("each fraction", intervals, "stratified Wilson's")
    return result_table(scores.repeated_keys(len(levels)), columns, metadata)


def _profile_rows(group: Samples, levels: Floats, intervals: Intervals) -> Floats:
    """As `metric_rows`, for each of the sorted thresholds."""
    if not group.finite.all():
        return np.full((len(levels), 3), np.nan)
    sizes = group.sizes[:, None]
    above = (sizes - np.array([np.searchsorted(scores, levels, "right") for scores in group.split()])) / sizes
    fraction = above.mean(axis=0)
    if group.counts.min() == 1:
        return fraction[:, None]
    if intervals.calibrated:
        variance = Variance(above * (1 - above) / (group.counts[:, None] - 1) / len(group) ** 2, group.counts - 1)
        bounds = fraction_interval(fraction, variance, group.counts.sum(), intervals.confidence)
        return np.column_stack([fraction, *bounds])
    # For each score, how many thresholds it fails to exceed.
    unbeaten, weights, draws = len(levels) - np.searchsorted(levels, group.values), group.weights, []
    for drawn in intervals.stratified(group.sizes, len(levels)):
        counts = bincount_rows(unbeaten.take(drawn), len(levels) + 1, weights).cumsum(axis=1)
        draws.append(counts[:, -2::-1] / counts[:, -1:])
    return np.column_stack([fraction, *intervals.percentile_interval(np.concatenate(draws))])


def _checked_thresholds(thresholds: ArrayLike) -> Floats:
    """The user's thresholds, sorted and without repeats."""
    levels = np.asarray(thresholds)
    if levels.dtype.kind not in "iuf" or not levels.size or not np.isfinite(levels).all():
        raise Error(f"thresholds must be a list of finite numbers, not {thresholds!r:.80}.")
    return np.unique(levels.astype(np.float64))


def _default_thresholds(groups: Sequence[Samples]) -> Floats:
    """Up to about 250 multiples of 1, 2 or 5 times a power of ten, from below the least score to the greatest."""
    values = np.concatenate([group.values[np.isfinite(group.values)] for group in groups])
    least, most = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    span = (most - least) or abs(most) or 1.0
    power = math.floor(math.log10(span / 250))
    digit = next((digit for digit in (1, 2, 5) if span / (digit * 10.0**power) <= 250), 10)
    step = digit * 10.0**power
    # Parsed from text, so that the threshold 0.3 equals a score of 0.3 exactly, which 3 * 0.1 does not.
    multiples = range(math.floor(least / step) - 1, math.floor(most / step) + 2)
    return np.unique([float(f"{multiple * digit}e{power}") for multiple in multiples])
