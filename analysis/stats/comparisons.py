"""Compares methods or runs: the probability of improvement, and differences, paired by seed or not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, NotFound, listing, suggest, warn
from ..logs.column_names import LOG_FILE
from ..logs.joining import group_numbers
from .biases import checked_rows
from .columns import Names, names_of, relation_of
from .formulas import Floats, Variance, fraction_interval, newcombe_interval, paired_interval
from .groups import check_finite, describe_groups, group_indices, group_keys, grouped_values
from .intervals import Intervals, bincount_rows
from .results import Metadata, float_columns, result_table, what_is_resampled
from .samples import Samples
from .suites import build_suite
from .summaries import equal_values_note

_ESTIMATES = ("mean", "baseline_mean", "difference", "low", "high")
_OUTCOMES = ("wins", "ties", "losses")
_UNDEFINED = [np.nan] * len(_ESTIMATES)  # Where some value is not finite.


def probability_of_improvement(
    rows: Any,
    value: str,
    *,
    by: Names,
    task: str | None,
    baseline: Any = None,
    reference: Any = None,
    unit: Names = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    interval: str | None = None,
) -> pa.Table:
    """The chance that a run of one group beats a run of another on a task picked at random. A tie counts half.

    Returns the `by` columns, then `baseline`, `probability`, `low` and `high`, for each group against
    `baseline`, or by default against every other. Of several `by` columns the first is compared, and the
    rest are held equal. The two groups' runs count as independent. `task=None` means that there is only one
    task. The other arguments are those of `aggregate`.
    """
    intervals = Intervals(confidence, resamples, seed, interval)
    scores = build_suite(rows, value, by, task, reference, unit, compared=True)
    pairs = list(pairs_of(scores.keys, baseline))
    estimates: dict[tuple[int, int], list[float]] = {}
    for first, second in map(sorted, pairs):  # Each pair is estimated once, so that its two directions agree.
        if (first, second) not in estimates:
            estimates[first, second] = _improvement(scores.groups[first], scores.groups[second], intervals)
            chance, *bounds = estimates[first, second]
            estimates[second, first] = [1 - number for number in (chance, *reversed(bounds))]
    measures = float_columns([estimates[pair] for pair in pairs], "probability", "low", "high")
    metadata = scores.metadata("the probability of beating the baseline", intervals, "stratified Wilson's")
    return comparison_table(scores.keys, pairs, measures, metadata)


def _improvement(first: Samples, second: Samples, intervals: Intervals) -> list[float]:
    """The probability that `first` beats `second`, then the bounds of its interval if it has one."""
    if not (first.finite.all() and second.finite.all()):
        return [np.nan] * 3
    beaten = _shares_beaten(first, second)
    chance = (first.sums(beaten) / first.sizes).mean()
    if min(first.counts.min(), second.counts.min()) == 1:
        return [chance]
    if intervals.calibrated:  # With DeLong's variance, which has a part from each side's runs.
        a, b = first.variance_of_mean(beaten), second.variance_of_mean(_shares_beaten(second, first))
        variance = Variance(np.append(a.parts, b.parts), np.append(a.degrees, b.degrees))
        count = min(first.counts.sum(), second.counts.sum())
        return [chance, *fraction_interval(chance, variance, count, intervals.confidence)]
    rng, draws = intervals.rng(), np.zeros(intervals.resamples)
    for ours, theirs in zip(first.split(), second.split(), strict=True):
        m, n, wins = len(ours), len(theirs), []
        below, not_above = np.searchsorted(theirs, ours, "left"), np.searchsorted(theirs, ours, "right")
        for count in intervals.blocks(m + n):
            # Column j counts the draws that fell among the second group's j lowest scores.
            lower = bincount_rows(rng.integers(n, size=(count, n)) + 1, n + 1).cumsum(axis=1)
            drawn = bincount_rows(rng.integers(m, size=(count, m)), m)
            wins.append((drawn * (lower[:, below] + lower[:, not_above])).sum(axis=1))
        draws += np.concatenate(wins) / (2 * m * n)
    return [chance, *intervals.percentile_interval(draws / len(first))]


def _shares_beaten(first: Samples, second: Samples) -> Floats:
    """For each of the first's scores, the share of the second's on that task that it beats. A tie counts half."""
    return np.concatenate(
        [
            (theirs.searchsorted(ours, "left") + theirs.searchsorted(ours, "right")) / (2 * len(theirs))
            for ours, theirs in zip(first.split(), second.split(), strict=True)
        ]
    )


def paired_difference(
    rows: Any,
    value: str = "total_reward",
    *,
    baseline: Any,
    by: Names = "run",
    unit: Names = "seed",
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    interval: str | None = None,
) -> pa.Table:
    """Compare each run with the run `baseline`, on the seeds that the two share.

    Returns the `by` columns, then `baseline`, `n` (the pairs), `mean` and `baseline_mean` over those pairs,
    `difference` (the first less the second) with its interval `low` to `high`, and `wins`, `ties`, `losses`.
    `unit` is the column that pairs rows. Rows of one group that share a unit are averaged first, and a unit
    that only one side has is left out with a warning. Of several `by` columns the first is compared, and
    the rest are held equal.

    The interval is the paired t interval, or the adjusted Wald interval where every value is 0 or 1 or nearly all
    pairs are tied. `interval` is as in `summary`.
    """
    intervals, by, unit = Intervals(confidence, resamples, seed, interval), names_of(by), names_of(unit)
    if not unit:
        raise Error('unit must name the column that pairs the rows, such as "seed".')
    require_baseline(baseline)
    # Pairing on a column such as env or tags.level holds it equal. Any two runs may share a seed.
    alike = by[1:] + [name for name in unit if name not in ("seed", "episode")]
    relation = relation_of(rows)
    checked = checked_rows(relation, value, by, unit if LOG_FILE in relation.columns else [], alike)
    cells, groups = grouped_values(checked.relation, value, by + unit)
    for name in unit:
        if cells[name].null_count:
            raise Error(
                f"{name} is missing in some rows, so they cannot be paired. Leave them out, or pair on another."
            )
    members = group_indices(cells, by)
    keys, units = group_keys(cells, by, members), group_numbers(cells, unit)
    pairs, names, paired_on = list(pairs_of(keys, baseline)), describe_groups(keys, by), " and ".join(unit)
    sizes, estimates, methods = [], [], []
    outcomes: list[list[int]] = []
    for group, other in pairs:
        ours, theirs = np.array(members[group]), np.array(members[other])
        both_named = f"{names[group]} and {names[other]}"
        shared, our_places, their_places = np.intersect1d(units[ours], units[theirs], True, return_indices=True)
        if not len(shared):
            raise Error(
                f"{both_named} have no {paired_on} in common, so they cannot be paired. "
                "Record them with the same seed, or compare them unpaired with difference (--kind difference)."
            )
        if len(shared) < max(len(ours), len(theirs)):
            warn(
                f"{both_named} are paired on {len(shared):,} values of {paired_on}. Left out are "
                f"{len(ours) - len(shared):,} of the first's and {len(theirs) - len(shared):,} of the second's."
            )
        both = groups.means[[ours[our_places], theirs[their_places]]]
        sizes.append(len(shared))
        if not check_finite(both[0], value, names[group]) & check_finite(both[1], value, names[other]):
            estimates.append(_UNDEFINED)
            outcomes.append([])
            continue
        gains = both[0] - both[1]
        estimates.append([*both.mean(axis=1), gains.mean()])
        outcomes.append([(gains > 0).sum(), (gains == 0).sum(), (gains < 0).sum()])
        if len(shared) > 1:
            bounds, method = paired_interval(both, intervals.confidence)
            if not intervals.calibrated:
                bounds = intervals.mean_interval(np.sort(gains))
            estimates[-1] += _possible_difference(bounds, groups.limits[:, ours], groups.limits[:, theirs])
            methods.append(method)
    of_episodes = "episodes in " if what_is_resampled(relation, unit).startswith("episodes") else ""
    evidence = checked.evidence._replace(resampled=f"{of_episodes}pairs of one {paired_on}")
    metadata = evidence.metadata("the difference", sizes, intervals, methods or ["paired t"])
    if (most := groups.sizes.max()) > 1:
        metadata["note"] += f" Up to {most:,} rows share a {paired_on}, and were averaged first."
    return comparison_table(keys, pairs, _difference_columns(sizes, estimates, outcomes), metadata)


def difference(
    rows: Any,
    value: str = "total_reward",
    *,
    baseline: Any,
    by: Names = "run",
    unit: Names = None,
    confidence: float = 0.95,
) -> pa.Table:
    """Compare each run with the run `baseline`, where they share no seeds, as on a real robot.

    Returns the columns of `paired_difference`. `n` counts the run's own values, and with no pairs, `wins`, `ties` and
    `losses` are NULL. The interval is Welch's, or Newcombe's for rates and equal values. `unit` is as in `summary`.
    """
    intervals, by = Intervals(confidence), names_of(by)
    require_baseline(baseline)
    checked = checked_rows(rows, value, by, unit, by[1:])
    keys, groups = checked.groups(by)
    pairs, finite, errors = list(pairs_of(keys, baseline)), groups.finite, groups.squared_errors
    own_bounds, is_wilsons = groups.mean_intervals(confidence), groups.is_rate | (groups.variances == 0)
    estimates, methods = [], []
    for pair in map(list, pairs):
        means, counts = groups.means[pair], groups.counts[pair]
        methods.append("Newcombe's" if is_wilsons[pair].all() else "Welch's")
        estimates.append([*means, means[0] - means[1]] if finite[pair].all() else _UNDEFINED)
        if finite[pair].all() and counts.min() > 1:
            if is_wilsons[pair].all():
                bounds = newcombe_interval(means, own_bounds[:, pair])
            else:
                bounds = Variance(errors[pair], counts - 1).t_interval(means[0] - means[1], confidence)
            estimates[-1] += _possible_difference(bounds, *groups.limits[:, pair].T)
    columns = _difference_columns([groups.sizes[ours] for ours, _ in pairs], estimates, [[]] * len(pairs))
    evidence = checked.evidence._replace(resampled=f"{checked.evidence.resampled}, unpaired")
    metadata = evidence.metadata("the difference", groups.sizes, intervals, methods, equal_values_note(groups))
    return comparison_table(keys, pairs, columns, metadata)


def require_baseline(baseline: Any) -> None:
    if baseline is None:
        raise Error("this comparison needs a baseline (--baseline): the run that the others are compared with.")


def _possible_difference(bounds: Floats, ours: Floats, theirs: Floats) -> list[float]:
    """Clip the bounds of a difference to what the two sides' `Samples.limits` allow."""
    return list(bounds.clip(ours[0].min() - theirs[1].max(), ours[1].max() - theirs[0].min()))


def _difference_columns(
    sizes: list[int], estimates: list[list[float]], outcomes: list[list[int]]
) -> dict[str, pa.Array]:
    counts = {name: cells.cast(pa.int64()) for name, cells in float_columns(outcomes, *_OUTCOMES).items()}
    return {"n": pa.array(sizes, pa.int64())} | float_columns(estimates, *_ESTIMATES) | counts


def pairs_of(keys: pa.Table, baseline: Any) -> Iterator[tuple[int, int]]:
    """Yield the row indices (group, baseline) of each comparison. The two differ only in the first column."""
    if not keys.num_columns:
        raise Error("by must name the column that holds what is compared.")
    compared, *fixed = keys.column_names
    names = keys[compared].to_pylist()
    # Compared as text too, since the command line passes a numeric baseline as a string.
    is_baseline = [baseline is None or name == baseline or str(name) == baseline for name in names]
    if not any(is_baseline):
        known = dict.fromkeys(map(str, names))
        raise NotFound(f"there is no {compared} {baseline!r}. {suggest(str(baseline), known, 'choices')}")
    for positions in group_indices(keys, fixed):
        if len(positions) < 2 or not any(is_baseline[position] for position in positions):
            raise Error(
                f"{describe_groups(keys.select(fixed), fixed)[positions[0]]} has only {compared} "
                f"{listing(names[p] for p in positions)}. A comparison needs the baseline and one other."
            )
        yield from (
            (ours, theirs) for ours in positions for theirs in positions if is_baseline[theirs] and ours != theirs
        )


def comparison_table(
    keys: pa.Table, pairs: list[tuple[int, int]], columns: dict[str, pa.Array], metadata: Metadata
) -> pa.Table:
    """A row for each pair: the group's keys, the baseline's name, then `columns`."""
    ours, theirs = map(list, zip(*pairs, strict=True))
    return result_table(keys.take(ours), {"baseline": keys.column(0).take(theirs), **columns}, metadata)
