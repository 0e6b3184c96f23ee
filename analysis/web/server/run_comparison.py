"""Two runs compared seed by seed, a page at a time. The figures and remarks are those of `rollbook diff`."""

from typing import Any, TypedDict

from ....schema.errors import Error, collected_warnings
from ....schema.run import Run
from ...stats.run_diff import diff_with_episodes, mean_change, worst_first
from .episode_list import PAGE_ROWS


class ComparisonPage(TypedDict):
    total: int
    rows: list[dict[str, Any]]  # Of `diff_with_episodes`, with the seed as text.
    change: dict[str, float] | None  # A `MeanChange`.
    remarks: list[str]


class RunComparison:
    def __init__(self, a: Run, b: Run) -> None:
        with collected_warnings() as self._remarks:
            self._pairs = worst_first(diff_with_episodes(a, b))
        self._change: dict[str, float] | None = None
        try:
            self._change = mean_change(a, b, self._pairs)._asdict()
        except Error as error:
            self._remarks.append(f"The viewer {error}")

    def page(self, start: int) -> ComparisonPage:
        rows = [row | {"seed": str(row["seed"])} for row in self._pairs.slice(start, PAGE_ROWS).to_pylist()]
        return {"total": len(self._pairs), "rows": rows, "change": self._change, "remarks": self._remarks}
