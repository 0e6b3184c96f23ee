"""What `rollbook ls` and `rollbook show` report about a run or an episode."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from ..schema.columns import Columns
from ..schema.episode import Episode
from ..schema.errors import warn
from ..schema.layout import known_returns
from ..schema.run import Run, columns_of_each_layout
from ..schema.storage.catalog import Catalog


class RunRow(NamedTuple):
    run: str
    env: str | None
    episodes: int
    steps: int
    mean_return: float | None
    complete: bool
    created_at: datetime


def list_runs(catalog: Catalog) -> list[RunRow]:
    """A row for each run, oldest first, with a warning for each incomplete one."""
    rows = []
    for run in catalog.all():
        name, episodes = catalog.names[run.id], run.finished.rows
        if not run.complete:
            warn(run.incomplete_message(name))
        mean = float(returns.mean()) if len(returns := known_returns(episodes)) else None
        created = datetime.fromisoformat(run.description["created_at"]).astimezone()
        steps = int(episodes["length"].sum())
        rows.append(RunRow(name, run.description["env"], len(episodes), steps, mean, run.complete, created))
    return rows


def run_details(run: Run) -> dict[str, Any]:
    """A run's counts, provenance, tags and columns, ready for JSON."""
    snapshot = run._current_snapshot()
    return {
        "run": run.name,
        "id": run.id,
        "episodes": len(snapshot.numbers),
        "steps": int(snapshot.finished.rows["length"].sum()),
        "complete": snapshot.complete,
        "interrupted": len(snapshot.interrupted.rows),
        **run.provenance,
        "tags": run.tags,
        "labels": run.labels,
        "constants": list(run.constants),
        "columns": _column_types(columns_of_each_layout(snapshot)),
    }


def episode_details(episode: Episode) -> dict[str, Any]:
    """An episode's seed, totals and columns, ready for JSON."""
    tracks = [episode, *(episode.agent(agent) for agent in episode.agents)]
    return {
        "run": episode.run.name,
        "id": episode.run.id,
        "episode": episode.index,
        "seed": episode.seed,
        "length": len(episode),
        "total_reward": episode.total_reward,
        "terminated": episode.terminated,
        "truncated": episode.truncated,
        "annotations": episode.annotations,
        "columns": _column_types(track._open() for track in tracks),
    }


def _column_types(layouts: Iterable[Columns]) -> list[dict[str, str]]:
    """The name, type and row shape of each column. Its agent is given too, where agents have names."""
    found = dict.fromkeys(
        ("" if name == "frame" else columns.agent or "", name, *stored.type())
        for columns in layouts
        for name, stored in columns.leaves()
    )
    multi_agent = any(agent for agent, *_ in found)
    return [
        ({"agent": agent} if multi_agent else {}) | {"column": name, "type": dtype, "shape": shape}
        for agent, name, dtype, shape in found
    ]
