"""How many episodes it takes to tell two runs apart."""

import bisect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ...schema.errors import Error
from .biases import checked_rows
from .bootstrap import Bootstrap
from .comparisons import comparison_table, pairs_of, require_baseline
from .formulas import Floats, normal_quantile, t_quantile
from .groups import (
    Names,
    check_finite,
    describe_group,
    group_indices,
    grouped_values,
    names_of,
    relation_of,
)
from .results import Metadata, what_is_resampled

_MOST = 10**12


def episodes_needed(
    rows: Any,
    value: str = "total_reward",
    *,
    baseline: Any,
    detect: float,
    by: Names = "run",
    power: float = 0.8,
    confidence: float = 0.95,
) -> pa.Table:
    """How many episodes of each run it takes to detect a difference of `detect` from the run `baseline`.

    `rows` are a pilot. With that many new episodes, the interval of the difference excludes 0 with the chance `power`,
    if the values spread as the pilot's do. For a rate, `detect=0.1` is ten points above the baseline's, and -0.1 is ten
    below.

    Returns the `by` columns, then `baseline`, `paired` and `episodes`. Two runs are `paired` if they share most of
    their seeds. The count is then for `paired_difference` on shared seeds, and otherwise for `difference`.
    """
    Bootstrap(confidence, 1, 0)  # Checks it.
    require_baseline(baseline)
    if not isinstance(power, numbers.Real) or not 0 < power < 1:
        raise Error(f"power must lie between 0 and 1, as 0.8 does, not {power!r:.80}.")
    if not isinstance(detect, numbers.Real) or not 0 < abs(float(detect)) < np.inf:
        raise Error(f"detect (--detect) must be the difference to find, a number other than 0, not {detect!r:.80}.")
    by, relation = names_of(by), relation_of(rows)
    rows_are = what_is_resampled(relation, None)
    relation, bias_note, _ = checked_rows(relation, value, by, None, by[1:])
    keys, groups = grouped_values(relation, value, by, None)
    by_seed: list[dict[Any, float]] = [{}] * len(keys)
    if "seed" in relation.columns and "seed" not in by:
        cells, seeded = grouped_values(relation, value, [*by, "seed"], None)
        seeds, means = cells["seed"].to_pylist(), seeded.moments(seeded.values)[0]
        by_seed = [{seeds[at]: means[at] for at in own if seeds[at] is not None} for own in group_indices(cells, by)]
    pairs, paired, counts = list(pairs_of(keys, baseline)), [], []
    for pair in pairs:
        (ours, theirs), (our_seeds, their_seeds) = (groups[at] for at in pair), (by_seed[at] for at in pair)
        both = np.array([[mean, their_seeds[seed]] for seed, mean in our_seeds.items() if seed in their_seeds]).T
        shared = both.size // 2
        paired.append(shared > max(1, min(len(our_seeds), len(their_seeds)) / 2))
        names = [describe_group(keys, at, by) for at in pair]
        if not all([check_finite(ours, value, names[0]), check_finite(theirs, value, names[1])]):
            counts.append(None)
            continue
        if min(len(ours), len(theirs)) < 2:
            raise Error(f"{names[0]} and {names[1]} need two values each, and better 30, to show how they spread.")
        is_rate = np.isin(both if paired[-1] else np.append(ours, theirs), (0, 1)).all()
        if is_rate and not 0 <= round(theirs.mean() + detect, 12) <= 1:
            raise Error(
                f"the baseline's rate is {theirs.mean():.3g}, which cannot change by {detect:+g}. "
                "Give detect as a fraction, and as a negative one for a fall."
            )
        if is_rate:
            chance = _rate_power(both if paired[-1] else None, theirs.mean(), float(detect), confidence)
        else:
            samples = [both[0] - both[1]] if paired[-1] else [ours, theirs]
            if not any(map(np.ptp, samples)):
                raise Error(f"{value} differs by a constant between {names[0]} and {names[1]}, so it shows no spread.")
            chance = _t_power(np.array([sample.var(ddof=1) for sample in samples]), float(detect), confidence)
        count = 2 + bisect.bisect_left(range(2, _MOST), power, key=chance)
        if count == _MOST:
            raise Error(f"a difference of {detect:g} takes over {_MOST:,} episodes to detect.")
        # Where the pilot repeats each seed, the count is of seeds that are repeated as often.
        repeats = max(len(ours) / len(our_seeds), len(theirs) / len(their_seeds)) if paired[-1] else 1
        counts.append(int(np.ceil(count * repeats)))
    note = (
        f"{value}; with this many {rows_are} of each, the {confidence * 100:.10g}% interval of a difference of "
        f"{detect:+g} excludes 0 in {power * 100:.10g}% of experiments, on shared seeds where paired. That takes the "
        f"spread of these values (n = {groups.sizes.min():,} or more) as the true one.{bias_note}"
    )
    columns = {"paired": pa.array(paired), "episodes": pa.array(counts, pa.int64())}
    return comparison_table(keys, pairs, columns, Metadata(value=value, resampled=rows_are, caption="", note=note))


def _t_power(variances: Floats, difference: float, confidence: float) -> Callable[[int], float]:
    """The power for each n of the paired t interval, from one variance, or of Welch's, from two."""
    from scipy.special import nctdtr

    def power(n: int) -> float:
        degrees = (n - 1) * variances.sum() ** 2 / (variances**2).sum()
        shift = abs(difference) / np.sqrt(variances.sum() / n)
        # SciPy gives NaN far out in the tail.
        return 1 - float(np.nan_to_num(nctdtr(degrees, shift, t_quantile(confidence, degrees))))

    return power


def _rate_power(both: Floats | None, rate: float, difference: float, confidence: float) -> Callable[[int], float]:
    """The power for each n of the adjusted Wald interval, from the pilot's pairs [2, N], or else of Newcombe's."""
    from scipy.special import ndtr

    size, other = abs(difference), rate + difference
    if both is None:
        null, padding = (rate + other) * (1 - (rate + other) / 2), 0
        variance = rate * (1 - rate) + other * (1 - other)
    else:  # The share of pairs that differ: the pilot's, or more if the difference needs that.
        wins, losses = (both[0] > both[1]).mean(), (both[0] < both[1]).mean()
        null, padding = min(1, max(wins + losses, 2 * min(wins, losses) + size)), 2
        variance = null - size**2
    z = normal_quantile(confidence)
    return lambda n: float(ndtr((n * size - z * np.sqrt(n * null + padding)) / np.sqrt(n * max(variance, 1e-12))))
