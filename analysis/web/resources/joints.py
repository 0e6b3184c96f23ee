"""The chart of one joint at a time: what was commanded, what was measured, and what a chunked policy planned."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....schema.episode import Episode
from ...episode_data import grids, plans, series
from ...episode_data.value_ranges import finite_range
from .charts import MIN_TILE_BINS, ChartDescription, NumberChart, Tile
from .encoding import pack_array

_STATE = "observation.state"


class JointChart(NumberChart):
    """A group of lines for each value of the action. A tile of exact values also has the plans for its steps."""

    def __init__(self, track: Episode, firsts: dict[str, Any]) -> None:
        super().__init__(track, "action")
        action, state, labels = firsts["action"], firsts.get(_STATE), track.run.labels
        is_vector = isinstance(action, np.ndarray) and action.ndim == 2 and action.dtype.kind == "f"
        self._names: list[str] = labels.get("action") or list(map(str, range(len(action[0]) if is_vector else 0)))
        self._has_plans = is_vector and plans.is_plan(track, "plan")
        self._measured: list[int] = []  # For each joint, its place in the state.
        if is_vector and isinstance(state, np.ndarray) and state.ndim == 2 and state.dtype.kind == "f":
            known = labels.get(_STATE) or list(map(str, range(state.size if state.size == len(self._names) else 0)))
            self._measured = list(map(known.index, self._names)) if set(self._names) <= set(known) else []

    @property
    def about(self) -> str:
        """It is empty if there is nothing to show beside the action."""
        return " and ".join([f"beside {_STATE}"] * bool(self._measured) + ["the latest plan as dots"] * self._has_plans)

    @functools.cached_property
    def description(self) -> ChartDescription:
        joints = self._loaded.values.reshape(self._steps, len(self._names), -1)[self._loaded.flags[:, 0] == 0]
        ranges = [
            finite_range([joints[:, joint], *(plan.actions[:, joint] for plan in self._plans)])
            for joint in range(len(self._names))
        ]
        labels = ["commanded", "measured"][: joints.shape[2]]
        groups = [(name, len(labels)) for name in self._names]
        return {**self._loaded.description, "labels": labels * len(groups), "groups": groups, "ranges": ranges}

    def size(self) -> int:
        return 2 * super().size() + sum(plan.actions.nbytes for plan in self._plans)

    def tile(self, level: int, index: int) -> Tile:
        tile, steps = super().tile(level, index), self._tile_steps(level, index)
        own = [plan for plan in self._plans if plan.times[0] < steps.stop and plan.times[-1] >= steps.start]
        if own and not level:
            rows = [np.column_stack([np.full(len(times), times[0]), times, actions]) for times, actions in own]
            tile["plans"] = pack_array(np.vstack(rows))
        return tile

    def _tile_bins(self, width: int) -> int:
        return MIN_TILE_BINS if self._has_plans else super()._tile_bins(width)

    def _is_heatmap(self, shape: tuple[int, ...]) -> bool:
        return False

    @functools.cached_property
    def _plans(self) -> list[plans.StoredPlan]:
        return plans.read_plans(self._track, "plan")[1] if self._has_plans else []

    def _read(self) -> tuple[NDArray[Any], grids.Grid]:
        lines = [series.read_rows(self._track, "action")]
        lines += [series.read_rows(self._track, _STATE)[: len(lines[0]), self._measured]] if self._measured else []
        rows = np.ma.stack(lines, axis=2).reshape(len(lines[0]), -1)
        return rows, grids.build_grid(self._track, rows)
