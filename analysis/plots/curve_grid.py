"""Puts training runs that were logged at different steps on one grid, so that they can be averaged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..sql.engine import sql_errors
from ..stats.biases import checked_rows
from ..stats.columns import column_sql, numeric_sql, relation_of
from ..stats.formulas import Floats
from ..stats.groups import group_indices
from ..stats.intervals import Intervals
from ..stats.log_biases import abandoned_rows, training_run_columns
from ..stats.results import result_table, what_is_resampled
from ..stats.summaries import group_statistics, mean_metadata
from .curve_rows import CurveRows, curve_rows, is_recorded, with_training_runs

_MAX_DEFAULT_BINS = 50
_MIN_SHARED = 0.8  # Runs that have this share of each other's steps only lack a few, and need no grid.


class _TrainingRun(NamedTuple):
    """A run's distinct steps [N] in order, and the sum and the number of its values at each."""

    steps: Floats
    sums: Floats
    counts: Floats


def curve_table(
    rows: Any,
    value: str,
    x: str,
    by: list[str],
    unit: list[str],
    task: str | None,
    bins: int | None,
    intervals: Intervals,
) -> tuple[CurveRows, dict[str, str], pa.Table]:
    """The rows and the grids of `_on_grid`, and the `summary` of each point of each line."""
    curve = curve_rows(rows, value, x, by, unit, task)
    lines = [*curve.task, *curve.by]
    with sql_errors():
        if bins and not curve.unit and is_recorded(curve.rows):
            relation, unit = with_training_runs(curve.rows)
            curve = curve._replace(rows=relation, unit=unit)
        checked = checked_rows(curve.rows, curve.value, [*lines, curve.x], curve.unit, alike=lines)
        curve, grids = _on_grid(curve._replace(rows=checked.relation), bins)
        evidence = checked.evidence._replace(resampled=what_is_resampled(curve.rows, curve.unit))
        if isinstance(rows, list | tuple) and (dropped := abandoned_rows(map(relation_of, rows))):
            evidence = evidence._replace(caption=f"; {dropped}")  # The joined table no longer shows them.
    keys, points = checked._replace(relation=curve.rows, unit=curve.unit).groups([*lines, curve.x])
    points = points.along(group_indices(keys, lines), intervals.confidence)
    metadata = mean_metadata(evidence, points, intervals)
    return curve, grids, result_table(keys, group_statistics(points, intervals), metadata)


def _on_grid(curve: CurveRows, bins: int | None) -> tuple[CurveRows, dict[str, str]]:
    """The rows on a grid for each panel, and words that state each grid, by the `repr` of the panel's task.

    Without `bins`, only the lines whose runs do not share their steps move to a grid.
    """
    relation, value, x, by, unit, task = curve
    if not unit and not is_recorded(relation):
        unit = training_run_columns(relation, [*task, *by])
    if not unit and bins is None:
        return curve, {}
    keys, runs = _training_runs(curve._replace(unit=unit))
    panels, grids = group_indices(keys, task), {}
    points = [(run.steps, run.sums / run.counts) for run in runs]
    for panel in panels if runs else []:
        lines = [[panel[position] for position in line] for line in group_indices(keys.take(panel), by)]
        moved = [run for line in lines if bins or not _aligned([runs[run] for run in line]) for run in line]
        low, high = min(runs[run].steps[0] for run in panel), max(runs[run].steps[-1] for run in panel)
        if not moved or low == high:
            continue
        count = bins or min(_MAX_DEFAULT_BINS, max(2, round(np.median([len(runs[run].steps) for run in moved]))))
        for run in moved:
            points[run] = _regrid(runs[run], np.linspace(low, high, count + 1))
        width = (high - low) / count
        name = repr([keys[column][panel[0]].as_py() for column in task])
        grids[name] = f"grid of {count:,} bins of {f'{width:,.0f}' if width >= 100 else f'{width:.3g}'}"
    if not grids:
        return curve, {}
    lengths = [len(steps) for steps, _ in points]
    owners = np.repeat(np.arange(len(runs)), lengths)
    columns = {name: keys[name].take(owners) for name in keys.column_names}
    steps, values = (np.concatenate(arrays) for arrays in zip(*points, strict=True))
    return curve._replace(rows=relation_of(pa.table(columns | {x: steps, value: values})), unit=unit), grids


def _regrid(run: _TrainingRun, edges: Floats) -> tuple[Floats, Floats]:
    """The centres of the bins that lie within a run's first and last step, and its value at each.

    Each bin's values are averaged, and placed at their mean step. The value at a centre is interpolated between those.
    A run that is too short to span any centre counts at the nearest.
    """
    centres = (edges[:-1] + edges[1:]) / 2
    is_inside = (run.steps[0] <= centres) & (centres <= run.steps[-1])
    if not is_inside.any():
        is_inside[np.searchsorted(edges[1:-1], run.steps.mean())] = True
    centres = centres[is_inside]
    bins = np.unique(np.searchsorted(edges[1:-1], run.steps), return_inverse=True)[1]
    counts = np.bincount(bins, run.counts)
    steps, values = np.bincount(bins, run.steps * run.counts) / counts, np.bincount(bins, run.sums) / counts
    return centres, np.interp(centres, steps, values)


def _aligned(runs: Sequence[_TrainingRun]) -> bool:
    """Whether runs mostly have the same steps, where they overlap."""
    steps, present = np.unique(np.concatenate([run.steps for run in runs]), return_counts=True)
    firsts, lasts = (np.sort([run.steps[end] for run in runs]) for end in (0, -1))
    spanning = np.searchsorted(firsts, steps, "right") - np.searchsorted(lasts, steps, "left")
    return bool(present[spanning > 1].sum() >= _MIN_SHARED * spanning[spanning > 1].sum())


def _training_runs(curve: CurveRows) -> tuple[pa.Table, list[_TrainingRun]]:
    """Each training run, and a row of its task, by and unit columns."""
    relation, value, x, by, unit, task = curve
    names = list(dict.fromkeys([*task, *by, *unit]))
    keys = [f"key{position}" for position in range(len(names))]
    named = [f"{column_sql(relation, name)} AS {key}" for name, key in zip(names, keys, strict=True)]
    numbers = f"{column_sql(relation, x)}::DOUBLE AS x, coalesce({numeric_sql(relation, value)}, 'nan')"
    relation = relation.project(", ".join([*named, f"{numbers} AS value"]))
    lists = "list(x ORDER BY x, value) AS x, list(value ORDER BY x, value) AS value"
    table = relation.aggregate(", ".join([*keys, lists]), ", ".join(keys)).filter("x IS NOT NULL").order("ALL")
    table = table.to_arrow_table()
    runs = []
    for all_steps, values in zip(table["x"], table["value"], strict=True):
        steps, positions, counts = np.unique(all_steps.values.to_numpy(), return_inverse=True, return_counts=True)
        sums = np.bincount(positions, values.values.to_numpy()).astype(np.float64)
        runs.append(_TrainingRun(steps, sums, counts.astype(np.float64)))
    return table.select(keys).rename_columns(names), runs
