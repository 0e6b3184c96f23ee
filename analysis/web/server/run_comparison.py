"""Two runs compared seed by seed, a page at a time. The figures and remarks are those of `rollbook diff`."""

from typing import Any, TypedDict

import numpy as np

from ....schema.errors import Error, collected_warnings
from ....schema.run import Run
from ....schema.runtime.terminal import printable
from ...episode_data.divergence import first_differences
from ...stats.run_diff import diff_with_episodes, mean_change, worst_first
from .episode_list import PAGE_ROWS


class ComparisonPage(TypedDict):
    total: int
    rows: list[dict[str, Any]]  # Of `diff_with_episodes`, with the seed as text, and the `agent` that differs first.
    change: dict[str, float] | None  # A `MeanChange`.
    remarks: list[str]


class RunComparison:
    def __init__(self, a: Run, b: Run) -> None:
        self._runs = a._current_snapshot(), b._current_snapshot()
        with collected_warnings() as self._remarks:
            self._pairs = worst_first(diff_with_episodes(a, b))
        self._change: dict[str, float] | None = None
        try:
            self._change = mean_change(a, b, self._pairs)._asdict()
        except Error as error:
            self._remarks.append(f"The viewer {error}")

    def page(self, start: int) -> ComparisonPage:
        rows = [row | {"seed": str(row["seed"])} for row in self._pairs.slice(start, PAGE_ROWS).to_pylist()]
        self._name_agents(rows)
        return {"total": len(self._pairs), "rows": rows, "change": self._change, "remarks": self._remarks}

    def _name_agents(self, rows: list[dict[str, Any]]) -> None:
        """In a turn-based game none is named, so that the player follows whose turn it is."""
        a, b = self._runs
        for agent in (
            () if a.description.get("turn_based") else sorted({one for file in a.files for one in file.agents})
        ):
            if left := [row for row in rows if row["first_difference"] is not None and "agent" not in row]:
                at_a, at_b = np.array([(row["episode_a"], row["episode_b"]) for row in left]).T
                steps = first_differences(a, a.positions(at_a), b, b.positions(at_b), agent)
                for row, step in zip(left, steps, strict=True):
                    if step == row["first_difference"]:
                        row["agent"] = printable(agent)
