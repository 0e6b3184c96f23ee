"""Summaries of a column, with intervals."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .biases import checked_rows
from .bootstrap import Bootstrap
from .formulas import is_rate, paired_rates_interval, student_interval, wilson_interval
from .groups import Names, check_groups_finite, grouped_values, names_of
from .results import Method, float_columns, interval_metadata, result_table, what_is_resampled

_STATISTICS = ("mean", "std", "min", "median", "max", "iqm", "low", "high")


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

    The interval is Wilson's where every value is 0 or 1, and otherwise the percentile bootstrap.
    `interval="percentile"` always gives the latter. `"calibrated"` gives Student's t in its place, which is not
    too narrow with few values. Of the table `outcomes`, only the episodes that have the value count.

    Rows are resampled as if independent. Where they are not, name the column of independent repeats as
    `unit`: the rows of each are averaged first, and `n` counts the repeats. The result's
    `schema.metadata[b"note"]` says what was resampled.
    """
    return summarise(rows, value, names_of(by), unit, Bootstrap(confidence, resamples, seed, interval))


def summarise(
    rows: Any, value: str, by: list[str], unit: Names, bootstrap: Bootstrap, alike: list[str] | None = None
) -> pa.Table:
    """`summary`, with the `alike` of `checked_rows`."""
    relation, bias_note = checked_rows(rows, value, by, unit, alike)
    keys, groups = grouped_values(relation, value, by, unit)
    check_groups_finite(keys, groups, value)
    sizes = [len(values) for values in groups]
    method = interval_method(groups, bootstrap)
    columns = float_columns([group_statistics(values, bootstrap, method) for values in groups], _STATISTICS)
    metadata = interval_metadata(value, "the mean", what_is_resampled(relation, unit), sizes, bootstrap, method)
    metadata["note"] += bias_note
    return result_table(keys, {"n": pa.array(sizes, pa.int64()), **columns}, metadata)


def interval_method(groups: list[NDArray[np.float64]], bootstrap: Bootstrap) -> Method:
    """How the intervals of these groups' means are made."""
    if bootstrap.method != "percentile" and is_rate(groups):
        return "Wilson"
    return "Student" if bootstrap.calibrated else "percentile"


def group_statistics(values: NDArray[np.float64], bootstrap: Bootstrap, method: Method) -> dict[str, float]:
    """The summary statistics of sorted values [N]."""
    if np.isnan(values).any():
        return dict.fromkeys(_STATISTICS, np.nan)
    cut = len(values) // 4
    with np.errstate(invalid="ignore"):
        row = {"mean": values.mean(), "min": values[0], "median": np.median(values), "max": values[-1]}
        row["iqm"] = values[cut : len(values) - cut].mean()
        if len(values) > 1:
            row["std"] = values.std(ddof=1)
            finite = np.isfinite(values).all()
            row["low"], row["high"] = mean_interval(values, bootstrap, method) if finite else (np.nan, np.nan)
    return row


def mean_interval(values: NDArray[np.float64], bootstrap: Bootstrap, method: Method) -> NDArray[np.float64]:
    """The lower and upper bounds for the mean of finite values [N]."""
    match method:
        case "Wilson":
            return wilson_interval(values.mean(), len(values), bootstrap.confidence)
        case "Student":
            return student_interval(values, bootstrap.confidence)
        case "adjusted Wald":
            return paired_rates_interval(values, bootstrap.confidence)
    return bootstrap.percentile_interval(bootstrap.means(values))
