"""Two runs compared seed by seed, a page at a time."""

from typing import Any, TypedDict

from ....schema.errors import Error
from ....schema.run import Run
from ...stats.run_diff import diff_with_episodes, mean_change, worst_first
from ..resources.estimates import MANY_EPISODES
from .episode_list import PAGE_ROWS


class ComparisonPage(TypedDict):
    total: int
    rows: list[dict[str, Any]]  # Of `diff_with_episodes`, with the seed as text.
    change: dict[str, float] | None  # A `MeanChange`.
    remarks: list[str]


class RunComparison:
    def __init__(self, a: Run, b: Run) -> None:
        self._pairs = worst_first(diff_with_episodes(a, b))
        self._change: dict[str, float] | None = None
        self._remarks = [
            f"{unpaired:,} episodes of {run.name} are left out, since their seeds are unknown or not in the other run."
            for run, column in ((a, "episode_a"), (b, "episode_b"))
            if (unpaired := len(run) - len(self._pairs[column].unique()))
        ]
        if a.provenance["env"] != b.provenance["env"]:
            self._remarks.append("The runs are of different environments.")
        if len(self._pairs) > MANY_EPISODES:
            self._remarks.append(
                "The viewer cannot estimate the change quickly from so many pairs. rollbook diff does."
            )
            return
        try:
            self._change = mean_change(a, b, self._pairs)._asdict()
        except Error as error:
            self._remarks.append(f"The viewer {error}")

    def page(self, start: int) -> ComparisonPage:
        rows = [row | {"seed": str(row["seed"])} for row in self._pairs.slice(start, PAGE_ROWS).to_pylist()]
        return {"total": len(self._pairs), "rows": rows, "change": self._change, "remarks": self._remarks}
