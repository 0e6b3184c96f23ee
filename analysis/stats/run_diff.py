"""Two runs compared seed by seed."""

import contextlib
import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, NotFound, collected_warnings, warn
from ...schema.layout import lacks_rewards
from ...schema.run import Run
from ...schema.storage.files import retry_if_removed
from ...schema.storage.snapshot import Snapshot
from ..episode_data.divergence import NEVER, Indices, first_differences
from ..sql.engine import Engine, sql_errors
from .biases import TASK_SETTINGS, differing_settings
from .columns import numeric_sql
from .formulas import paired_interval


class MeanChange(NamedTuple):
    """The mean over seeds of the second run's return less the first's, with its 95% interval."""

    seeds: int
    difference: float
    low: float
    high: float


def diff(a: Run, b: Run, value: str = "total_reward") -> pa.Table:
    """Compare two runs on the seeds that they share, in the order of the seeds.

    Returns `seed`, `return_a`, `return_b`, `difference` (b minus a), and `first_difference`: the first step whose
    observation or action differs, or NULL if none does. A seed that a run repeats, as a branch does, has a row for
    each repeat. `value` may be another column of `outcomes`, such as `success`: then `success_a` and `success_b`.
    """
    return diff_with_episodes(a, b, value).drop_columns(["episode_a", "episode_b"])


@retry_if_removed
def diff_with_episodes(a: Run, b: Run, value: str = "total_reward") -> pa.Table:
    """As `diff`, with the episodes' numbers in two more columns."""
    for run in (a, b):
        if not isinstance(run, Run):
            raise Error(f"diff compares two runs, such as db.run('old') and db.run('new'), not {run!r:.80}.")
    first, second = a._current_snapshot(), b._current_snapshot()
    positions_a, positions_b = _pair_by_seed(first, second, f"{a.name!r} and {b.name!r}")
    for run, snapshot, positions in ((a, first, positions_a), (b, second, positions_b)):
        if not snapshot.complete:
            warn(snapshot.incomplete_message(run.name))
        if unpaired := len(snapshot.numbers) - len(np.unique(positions)):
            warn(
                f"{unpaired:,} episodes of run {run.name!r} are left out of the diff, since their seeds are unknown or "
                "not in the other run. Record both with the same seeds to compare them all."
            )
    if settings := differing_settings([first.description, second.description], TASK_SETTINGS):
        warn(
            f"the runs {a.name!r} and {b.name!r} differ in {' and '.join(settings)}, so the diff is not of their "
            "policies alone. `rollbook show` gives each one's settings."
        )
    rows_a, rows_b = first.finished.rows[positions_a], second.finished.rows[positions_b]
    options_a, options_b = _reset_options(first, rows_a["episode"]), _reset_options(second, rows_b["episode"])
    if unlike := sum(own != other for own, other in zip(options_a, options_b, strict=True)):
        warn(
            f"in {unlike:,} of the pairs of {a.name!r} and {b.name!r}, the episodes have different reset_options. "
            "Unless that is the experiment, record each seed with the same ones."
        )
    steps = first_differences(first, positions_a, second, positions_b)
    values_a, lacking_a = _values(a, first, positions_a, value)
    values_b, lacking_b = _values(b, second, positions_b, value)
    name, what = ("return", "rewards") if value == "total_reward" else (value, value)
    with np.errstate(invalid="ignore"):
        difference = values_b - values_a
    if (lacking := lacking_a | lacking_b).any():
        warn(f"in {lacking.sum():,} of the pairs of {a.name!r} and {b.name!r}, an episode has no {what} to compare.")
    if undefined := int(np.isnan(difference[~lacking]).sum()):
        plural = "returns" if value == "total_reward" else f"values of {value}"
        warn(f"the {plural} of {a.name!r} and {b.name!r} have no difference (NaN) in {undefined:,} of the pairs.")
    return pa.table(
        {
            "seed": rows_a["seed"],
            f"{name}_a": pa.array(values_a, mask=lacking_a),
            f"{name}_b": pa.array(values_b, mask=lacking_b),
            "difference": pa.array(difference, mask=lacking),
            "first_difference": pa.array(steps, mask=steps == NEVER),
            "episode_a": rows_a["episode"],
            "episode_b": rows_b["episode"],
        }
    )


def _values(run: Run, snapshot: Snapshot, positions: Indices, value: str) -> tuple[np.ndarray, np.ndarray]:
    """A column of `outcomes` for the episodes at these positions, and whether each lacks it."""
    if value == "total_reward":
        rows = snapshot.finished.rows[positions]
        return rows[value], lacks_rewards(rows)
    with collected_warnings(), contextlib.closing(Engine(run._catalog)) as engine, sql_errors():
        outcomes = engine.query("FROM outcomes ORDER BY episode", None, [snapshot])
        try:
            column = outcomes.project(numeric_sql(outcomes, value)).to_arrow_table()[0].take(positions)
        except NotFound as error:
            raise NotFound(f"in the outcomes of run {run.name!r}, {error}") from None
    return column.to_numpy(), column.is_null().to_numpy()


def worst_first(pairs: pa.Table) -> pa.Table:
    """The rows of a diff by ascending difference, with NaN and NULL last."""
    return pairs.take(np.argsort(pairs["difference"].to_numpy(), kind="stable"))


def mean_change(a: Run, b: Run, pairs: pa.Table) -> MeanChange:
    """Estimate the change from the rows of a diff, or raise an error that says why it cannot be judged."""
    for run in (a, b):
        if not run.complete:
            raise Error(f"cannot judge the change, since run {run.name!r} is incomplete. Resume it first.")
    name = pairs.column_names[1].removesuffix("_a")
    if pairs["difference"].null_count:
        raise Error(f"cannot judge the change, since an episode has no {'rewards' if name == 'return' else name}.")
    if not np.isfinite(pairs["difference"].to_numpy()).all():
        raise Error(f"cannot judge the change, since a {name} is NaN or infinite.")
    if len(pairs["seed"].unique()) < 2:
        raise Error("cannot judge the change from fewer than two shared seeds. Record more episodes.")
    seed_of_pair = np.unique(pairs["seed"].to_numpy(), return_inverse=True)[1]
    sums = [np.bincount(seed_of_pair, pairs[f"{name}_{side}"].to_numpy()) for side in "ba"]
    both = np.array(sums) / np.bincount(seed_of_pair)
    return MeanChange(both.shape[1], float((both[0] - both[1]).mean()), *paired_interval(both, 0.95)[0].tolist())


def _reset_options(run: Snapshot, numbers: Indices) -> list[str]:
    """The reset options of each of these episodes, as text that is equal where they are."""
    stored = run.description.get("reset_options")
    if isinstance(stored, list):
        return [json.dumps(stored[number] or None, sort_keys=True) for number in numbers.tolist()]
    return [json.dumps(stored or None, sort_keys=True)] * len(numbers)


def _pair_by_seed(a: Snapshot, b: Snapshot, names: str) -> tuple[Indices, Indices]:
    """The positions of the paired episodes in each run.

    Repeats of a seed are paired in order, and the side that has fewer goes on with its last.
    """
    by_seed, seeds = [], []
    for run in (a, b):
        rows = run.finished.rows
        known = np.flatnonzero(rows["has_seed"])
        by_seed.append(known[np.argsort(rows["seed"][known], kind="stable")])
        seeds.append(rows["seed"][by_seed[-1]])
    shared = np.intersect1d(seeds[0], seeds[1])
    if not len(shared):
        raise Error(f"the runs {names} have no seed in common, so they cannot be paired. Record both with one seed=.")
    starts = [np.searchsorted(side, shared) for side in seeds]
    counts = [np.searchsorted(side, shared, "right") - start for side, start in zip(seeds, starts, strict=True)]
    pairs = np.maximum(*counts)
    seed_of_pair = np.repeat(np.arange(len(shared)), pairs)
    repeat = np.arange(pairs.sum()) - (np.cumsum(pairs) - pairs)[seed_of_pair]
    positions_a, positions_b = (
        positions[start[seed_of_pair] + np.minimum(repeat, count[seed_of_pair] - 1)]
        for positions, start, count in zip(by_seed, starts, counts, strict=True)
    )
    return positions_a, positions_b
