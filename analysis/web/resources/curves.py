"""The overview's learning curves: the points that `rollbook plot` draws, each with the runs that it leads to."""

import collections
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from ....schema.runtime.terminal import printable
from ...plots.curve_grid import curve_table
from ...plots.curve_rows import DEFAULT_VALUE, DEFAULT_X
from ...sql.engine import Engine
from ...stats.intervals import Intervals
from ...stats.results import read_metadata
from .findings import Measured
from .groups import Group, checkpoint_step, rows_of


class Point(TypedDict):
    step: float
    n: int
    mean: float
    low: float | None
    high: float | None
    runs: list[str]  # Those of the line's runs that are nearer to this point than to any other.
    complete: bool


class Curve(TypedDict):
    label: str
    points: list[Point]


class Curves(TypedDict):
    lines: list[Curve]
    caption: str


def learning_curves(
    engine: Engine, groups: Sequence[Group], names: Mapping[str, str], unit: list[str], measured: Measured | None
) -> dict[str, Curves]:
    """For each environment, a line for each group of checkpoints, or for each of its agents."""
    if not groups:
        return {}
    group_of = {group.key: group for group in groups}
    agents = ["agent"] * (
        not measured and any(file.agents for group in groups for run in group.runs for file in run.files)
    )
    source, value = measured or ("agent_episodes" if agents else "episodes", DEFAULT_VALUE)
    rows = rows_of(engine, source, groups, "curve")
    by, intervals = ["curve", *agents], Intervals()
    curve, grids, table = curve_table(rows, value, DEFAULT_X, by, unit, "env", None, intervals)
    lines = collections.defaultdict(list)
    for row in table.to_pylist():
        lines[row["env"], row["curve"], row.get("agent")].append(row)

    figures: dict[str, Curves] = {}
    for (env, key, agent), line in lines.items():
        group = group_of[key]
        points: list[Point] = [
            Point(
                step=row[curve.x],
                n=row["n"],
                mean=row["mean"],
                low=row["low"],
                high=row["high"],
                runs=[],
                complete=True,
            )
            for row in line
        ]
        steps = np.array([point["step"] for point in points])
        for run in group.runs:
            nearest = points[np.abs(steps - checkpoint_step(run)).argmin()]
            nearest["runs"].append(names[run.id])
            nearest["complete"] &= run.complete
        caption = "; ".join(filter(None, [read_metadata(table, "caption"), grids.get(repr([env]))]))
        label = f"{group.label}, {printable(agent)}" if agent else group.label
        figures.setdefault(group.env, {"lines": [], "caption": caption})["lines"].append(
            {"label": label, "points": points}
        )
    return figures
