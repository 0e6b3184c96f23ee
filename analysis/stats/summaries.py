"""Summaries of a column, with intervals."""

from typing import Any

import numpy as np
import pyarrow as pa

from .biases import checked_rows
from .columns import Names, names_of
from .formulas import Floats
from .intervals import Intervals
from .results import Evidence, Metadata, result_table
from .samples import Counts, Samples


def summary(
    rows: Any,
    value: str = "total_reward",
    *,
    by: Names = "run",
    unit: Names = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    interval: str | None = None,
) -> pa.Table:
    """Summarise the column `value` of a DuckDB relation, Arrow table or DataFrame, in groups.

    Returns the `by` columns, then `n`, `mean`, `std` (over n - 1), `min`, `median`, `max`, `iqm`, and
    `low` and `high`: the interval of the mean, NULL when n is 1.

    The interval is Wilson's for a column of two values, such as 0 and 1, and otherwise Student's t.
    `interval="percentile"` gives the percentile bootstrap, which is too narrow with few values. Only that uses
    `resamples` and `seed`. Of the table `outcomes`, only the episodes that have the value count.

    Rows count as independent. Where they are not, name the column of independent repeats as `unit`: the rows
    of each are averaged first, and `n` counts the repeats. The result's `schema.metadata[b"note"]` says how
    the interval was made.
    """
    intervals, by = Intervals(confidence, resamples, seed, interval), names_of(by)
    checked = checked_rows(rows, value, by, unit)
    keys, groups = checked.groups(by)
    return result_table(keys, group_statistics(groups, intervals), mean_metadata(checked.evidence, groups, intervals))


def mean_metadata(evidence: Evidence, groups: Samples, intervals: Intervals) -> Metadata:
    methods = ["Wilson's" if rate else "Student's t" for rate in np.unique(groups.is_rate)]
    return evidence.metadata("the mean", groups.sizes, intervals, methods, equal_values_note(groups))


def equal_values_note(groups: Samples) -> str:
    is_flat = (groups.variances == 0) & ~groups.is_rate
    return " Where all values are equal, it is Wilson's, for a rarer value that has not come up." * bool(is_flat.any())


def group_statistics(groups: Samples, intervals: Intervals) -> dict[str, pa.Array]:
    """The columns of a summary."""
    values, starts, sizes = groups.values, groups.starts, groups.sizes
    most, cut = values[starts + sizes - 1], sizes // 4
    rank = np.arange(len(values)) - groups.each(starts)
    is_central = (groups.each(cut) <= rank) & (rank < groups.each(sizes - cut))
    with np.errstate(invalid="ignore"):
        median = values[starts + (sizes - 1) // 2] / 2 + values[starts + sizes // 2] / 2
        iqm = groups.sums(np.where(is_central, values, 0)) / (sizes - 2 * cut)
    if intervals.calibrated:
        bounds = groups.mean_intervals(intervals.confidence)
    else:
        bounds = np.transpose([intervals.mean_interval(sample) for sample in groups.split()])
    has_nan = np.isnan(most)  # NaN is sorted last.

    def column(numbers: Floats, counts: Counts | None = None) -> pa.Array:
        """NaN for a group that has one, and otherwise NULL where the count is 1."""
        return pa.array(np.where(has_nan, np.nan, numbers), mask=None if counts is None else (counts == 1) & ~has_nan)

    low, high = (column(end, groups.counts) for end in bounds)
    return {
        "n": pa.array(sizes, pa.int64()),
        "mean": column(groups.means),
        "std": column(np.sqrt(groups.variances), sizes),
        "min": column(values[starts]),
        "median": column(median),
        "max": column(most),
        "iqm": column(iqm),
        "low": low,
        "high": high,
    }
