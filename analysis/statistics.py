"""Summaries of a column, with intervals."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..schema.description import whole_number
from ..schema.errors import Error, warn
from .groups import grouped

_MEASURES = ("mean", "std", "min", "median", "max", "iqm", "low", "high")
_DRAWS_AT_ONCE = 1 << 20


def summary(
    rows: Any,
    value: str = "total_reward",
    *,
    by: str | Sequence[str] | None = "run",
    unit: str | Sequence[str] | None = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> pa.Table:
    """Summarise the column `value` of a DuckDB relation, Arrow table or DataFrame, in groups.

    Returns the `by` columns, then `n`, `mean`, `std` (over n - 1), `min`, `median`, `max`, `iqm`, and
    `low` and `high`: the percentile bootstrap interval of the mean, NULL when n is 1.

    Rows are resampled as if independent. Where they are not, name the column of independent repeats as
    `unit`: the rows of each are averaged first, and `n` counts the repeats.
    """
    if not isinstance(confidence, numbers.Real) or not 0 < confidence < 1:
        raise Error(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence!r}.")
    resamples, seed = whole_number("resamples", resamples, 1), whole_number("seed", seed, 0, 2**64 - 1)
    keys, groups = grouped(rows, value, by, unit)
    if clashes := {"n", *_MEASURES} & set(keys.column_names):
        raise Error(f"cannot group by {clashes.pop()!r}: the result has a column of that name. Rename it.")
    measures = []
    for position, values in enumerate(groups):
        if bad := int((~np.isfinite(values)).sum()):
            group = ", ".join(f"{name} {keys[name][position].as_py()!r}" for name in keys.column_names) or "the table"
            warn(f"{value} is missing, NaN or infinite in {bad:,} of the {len(values):,} values for {group}.")
        # A generator for each group, so that its interval does not depend on which others are present.
        measures.append(_measure(values, confidence, resamples, np.random.default_rng(seed)))
    columns = {name: keys[name] for name in keys.column_names}
    columns["n"] = pa.array([len(values) for values in groups], pa.int64())
    return pa.table(columns | {name: pa.array([row.get(name) for row in measures], pa.float64()) for name in _MEASURES})


def _measure(
    values: NDArray[np.float64], confidence: float, resamples: int, rng: np.random.Generator
) -> dict[str, Any]:
    if np.isnan(values).any():
        return dict.fromkeys(_MEASURES, np.nan)
    with np.errstate(invalid="ignore"):
        found = {"mean": values.mean(), "min": values[0], "median": np.median(values), "max": values[-1]}
        found["iqm"] = interquartile_mean(values)
        if len(values) > 1:
            found["std"] = values.std(ddof=1)
            tails = (1 - confidence) / 2, (1 + confidence) / 2
            found["low"], found["high"] = np.quantile(bootstrap_means(values, resamples, rng), tails)
    return found


def interquartile_mean(values: NDArray[np.float64]) -> float:
    """The mean of values [N] without the lowest and the highest N // 4."""
    cut = len(values) // 4
    return float(np.sort(values)[cut : len(values) - cut].mean())


def bootstrap_means(values: NDArray[np.float64], resamples: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """The means [resamples] of samples drawn from values [N] with replacement."""
    count = len(values)
    distinct, repeats = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        return np.full(resamples, values.mean())
    by_counts = len(distinct) * 16 < count  # Drawing how often each value appears is the same, and quicker.
    block = max(1, _DRAWS_AT_ONCE // (len(distinct) if by_counts else count))
    means = []
    for start in range(0, resamples, block):
        size = min(block, resamples - start)
        if by_counts:
            means.append(rng.multinomial(count, repeats / count, size) @ distinct / count)
        else:
            means.append(values[rng.integers(count, size=(size, count))].mean(axis=1))
    return np.concatenate(means)
