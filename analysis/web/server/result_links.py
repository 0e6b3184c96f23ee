"""Which episode each row of a query's result names, so that the page links to those that can be played."""

from collections.abc import Mapping, Sequence

import numpy as np

from ....schema.storage.snapshot import Snapshot
from .query_process import ResultPage


def result_links(
    result: ResultPage, runs: Sequence[Snapshot], names: Mapping[str, str]
) -> list[dict[str, str | None] | None]:
    """For each row, the fields of the player's address or None. The run is given by its id, which outlasts a rename."""
    by_id, by_name = {run.id: run for run in runs}, {names[run.id]: run for run in runs}
    columns = [column["name"].lower() for column in result["columns"]]

    def link(row: dict[str, str | None]) -> dict[str, str | None] | None:
        if "run_id" in row or "run" in row:
            run = by_id.get(row["run_id"] or "") if "run_id" in row else by_name.get(row["run"] or "")
        else:
            run = runs[0] if len(runs) == 1 else None
        episode, step = row.get("episode") or "", row.get("t") or row.get("step") or ""
        if run is None or not episode.isdecimal() or len(episode) > 18 or run.positions(np.array([int(episode)])) < 0:
            return None
        return {
            "run": run.id,
            "episode": episode,
            "agent": row.get("agent"),
            "step": step if step.isdecimal() else None,
        }

    # Of two columns with one name, as a join gives, the first counts.
    return [link(dict(zip(columns[::-1], row[::-1], strict=True))) for row in result["rows"]]
