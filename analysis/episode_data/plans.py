"""The plans that a chunked policy stored, on the time axis of the actions that were then taken."""

from typing import NamedTuple

import numpy as np

from ...schema.episode import Episode
from ...schema.errors import Error
from . import series


class StoredPlan(NamedTuple):
    times: np.ndarray  # [H]: the step that each action was meant for. Those past the episode's end are left out.
    actions: np.ndarray  # [H, D]


def action_column(plan: str) -> str:
    """The actions that a column of plans, or a field of one, led to."""
    return ".".join("action" if part == "plan" else part for part in plan.split("."))


def is_plan(track: Episode, column: str) -> bool:
    """Whether each row that a column has is a series of the track's actions."""
    if (action := action_column(column)) == column or column not in track or action not in track or not len(track):
        return False
    first, shape = track.read(column, 0, 1), np.shape(track.read(action, 0, 1))[1:]
    if isinstance(first, dict | tuple):
        return False
    plan = next((row for row in track[column] if row is not None), None) if first[0] is None else first[0]
    return plan is not None and np.ndim(plan) > 0 and np.shape(plan)[1:] == shape


def read_plans(track: Episode, column: series.Column, clip: range | None = None) -> tuple[str, list[StoredPlan]]:
    """The name of the actions' column, and the plans that reach into a clip."""
    if not isinstance(column, str) or not is_plan(track, column):
        if isinstance(column, str):
            track.read(column, 0, 1)  # If it is missing, this suggests similar names.
        raise Error(f"{series.name_in_errors(column)} holds no plans of actions, as rollbook.chunked stores them.")
    times, plans = track["t"], []
    for row, plan in enumerate(track[column]):
        if plan is not None and not np.ma.is_masked(plan):
            own = times[row : row + len(plan)]
            if clip is None or (own[0] < clip.stop and own[-1] >= clip.start):
                plans.append(StoredPlan(own, np.asarray(plan, float).reshape(len(plan), -1)[: len(own)]))
    return action_column(column), plans
