"""How many episodes it takes to tell two runs apart."""

import bisect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ...schema.errors import Error
from .biases import checked_rows
from .columns import Names, names_of
from .comparisons import comparison_table, pairs_of, require_baseline
from .formulas import Floats, normal_quantile, t_quantile
from .groups import describe_groups, group_indices, grouped_values
from .intervals import Intervals, check_probability

_MOST = 10**12


def episodes_needed(
    rows: Any,
    value: str = "total_reward",
    *,
    baseline: Any,
    detect: float,
    by: Names = "run",
    unit: Names = None,
    power: float = 0.8,
    confidence: float = 0.95,
) -> pa.Table:
    """How many episodes of each run it takes to detect a difference of `detect` from the run `baseline`.

    `rows` are a pilot. With that many new episodes, the interval of the difference excludes 0 with the chance `power`,
    if the values spread as the pilot's do. For a rate, `detect=0.1` is ten points above the baseline's, and -0.1 is ten
    below. Of logs, or with `unit`, the count is of training runs, as `difference` counts them.

    Returns the `by` columns, then `baseline`, `paired` and `episodes`. Two runs are `paired` if they share most of
    their seeds. The count is then for `paired_difference` on shared seeds, and otherwise for `difference`.
    """
    intervals, by = Intervals(confidence), names_of(by)
    require_baseline(baseline)
    check_probability("power", power, 0.8)
    if not isinstance(detect, numbers.Real) or not 0 < abs(float(detect)) < np.inf:
        raise Error(f"detect (--detect) must be the difference to find, a number other than 0, not {detect!r:.80}.")
    checked = checked_rows(rows, value, by, unit, by[1:])
    keys, groups = checked.groups(by)
    by_seed: list[dict[Any, float]] = [{}] * len(keys)
    if "seed" in checked.relation.columns and "seed" not in by and (not unit or "seed" in names_of(unit)):
        cells, seeded = grouped_values(checked.relation, value, [*by, "seed"])
        seeds, means = cells["seed"].to_pylist(), seeded.means
        by_seed = [{seeds[at]: means[at] for at in own if seeds[at] is not None} for own in group_indices(cells, by)]
    pairs, names, paired, counts = list(pairs_of(keys, baseline)), describe_groups(keys, by), [], []
    for pair in map(list, pairs):
        (ours, theirs), (our_seeds, their_seeds) = (groups[at] for at in pair), (by_seed[at] for at in pair)
        both = np.array([[mean, their_seeds[seed]] for seed, mean in our_seeds.items() if seed in their_seeds]).T
        shared = both.size // 2
        paired.append(shared > max(1, min(len(our_seeds), len(their_seeds)) / 2))
        if not groups.finite[pair].all():
            counts.append(None)
            continue
        both_named = " and ".join(names[at] for at in pair)
        if groups.counts[pair].min() < 2:
            raise Error(f"{both_named} need two values each, and better 30, to show how they spread.")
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
                raise Error(f"{value} differs by a constant between {both_named}, so it shows no spread.")
            variances = np.var(samples, axis=1, ddof=1) if paired[-1] else (groups.squared_errors * groups.counts)[pair]
            chance = _t_power(variances, float(detect), confidence)
        count = 2 + bisect.bisect_left(range(2, _MOST), power, key=chance)
        if count == _MOST:
            raise Error(f"a difference of {detect:g} takes over {_MOST:,} episodes to detect.")
        # Where the pilot repeats each seed, the count is of seeds that are repeated as often. A copy is no repeat.
        repeats = max(1, *groups.counts[pair] / [len(our_seeds), len(their_seeds)]) if paired[-1] else 1
        counts.append(int(np.ceil(count * repeats)))
    rows_are = "training runs" if checked.unit else checked.evidence.resampled
    note = (
        f"{value}: with this many {rows_are} of each, the {intervals.level} interval of a difference of "
        f"{detect:+g} excludes 0 in {power * 100:.10g}% of experiments, on shared seeds where paired. That takes the "
        f"spread of these values (n = {groups.counts.min():,} or more) as the true one.{checked.evidence.note}"
    )
    columns = {"paired": pa.array(paired), "episodes": pa.array(counts, pa.int64())}
    return comparison_table(keys, pairs, columns, {"value": value, "resampled": rows_are, "note": note})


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
