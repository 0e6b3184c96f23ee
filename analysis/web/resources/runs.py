"""The overview: for each environment, a row for each run or group of runs, and learning curves.

The figures, their description and the remarks on them are those of `summary`, and so of `rollbook stats`.
"""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ....schema.errors import Error, FileRemoved, collected_warnings, warn
from ....schema.layout import known_returns
from ....schema.runtime.terminal import printable
from ....schema.storage.catalog import Catalog
from ....schema.storage.snapshot import Snapshot
from ...plots.bins import histogram_edges
from ...sql.engine import Engine
from ...sql.outcomes import OUTCOME_COLUMNS, outcomes_of
from ...sql.tables import agent_rows
from ...sql.types import quoted
from ...stats.results import read_metadata
from ...stats.summaries import summary
from .curves import Curves, learning_curves
from .findings import Measured, measured_episodes
from .groups import Group, by_label, checkpoint_step, one_checkpoint_each, rows_of, tag_labels
from .provenance import Parent, parent_of, provenance

T = TypeVar("T")
Figures = dict[str, Any]  # A row of `summary`.

_MAX_AGENTS = 12  # How many of a run's agents get a row of their own.
_NO_FIGURES: Figures = {"n": 0, **dict.fromkeys(("mean", "min", "median", "max", "low", "high"))}


class Bar(NamedTuple):
    """A bin of a histogram that is not empty."""

    left: float
    right: float
    size: int
    least: float  # The least and the greatest value in it, which select exactly its episodes.
    most: float


class Row(TypedDict):
    """A run or a group of runs, or one of their agents."""

    label: str
    runs: list[str]
    agent: str | None  # None for the sum over all agents.
    episodes: int
    returns: Figures  # In a group, they are of the runs' means.
    success: Figures | None
    landmarks: list[int]  # The numbers of a run's worst, median and best episodes.
    bars: list[Bar]
    complete: bool
    remarks: list[str]  # What this row covers.


class Section(TypedDict):
    """The runs of one environment, which share an axis of returns."""

    env: str
    rows: list[Row]
    curves: Curves | None


class RunSettings(TypedDict):
    name: str
    entries: list[tuple[str, str]]
    parent: Parent | None


class Overview(TypedDict):
    sections: list[Section]
    method: str  # What the figures and their intervals are.
    remarks: list[str]  # The warnings of the statistics.
    provenance: list[RunSettings]  # Only in the overview that is not grouped.


def overview(
    engine: Engine, catalog: Catalog, runs: Sequence[Snapshot], tag: str | None = None, measure: str | None = None
) -> Overview:
    """With `tag`, the runs that share its value make one row and one curve. A `measure` stands in for the return."""
    measured = None if measure is None else (measured_episodes(runs, measure), measure)
    names = {run.id: catalog.names[run.id] for run in runs}
    labels = names if tag is None else tag_labels(runs, tag)
    groups = by_label(runs if tag is None else one_checkpoint_each(runs), labels)
    checkpoints = [run for run in runs if checkpoint_step(run) is not None and len(run.numbers)]
    lines = by_label(checkpoints, labels if tag else {run.id: str(run.description["sweep"]) for run in checkpoints})
    with collected_warnings() as remarks:
        table = _Table(engine, groups, names, tag is not None, measured)
        curves = _or_remark(lambda: learning_curves(engine, lines, names, ["sweep"] if tag else [], measured)) or {}
    by_env = collections.defaultdict(list)
    for group in groups:
        by_env[group.env].append(group)
    incomplete = {run.incomplete_message(names[run.id]) for run in runs if not run.complete}  # `site` has these.
    return {
        "sections": [{"env": env, "rows": table.rows(own), "curves": curves.get(env)} for env, own in by_env.items()],
        "method": table.note,
        "remarks": [printable(remark) for remark in dict.fromkeys(remarks) if remark not in incomplete],
        "provenance": [
            {"name": names[run.id], "entries": provenance(run), "parent": parent_of(catalog, run)}
            for run in (runs if tag is None else ())
        ],
    }


def _or_remark(compute: Callable[[], T]) -> T | None:
    """A statistic that is refused, or whose files are damaged, leaves the rest of the page standing."""
    try:
        return compute()
    except FileRemoved:
        raise
    except Error as error:
        warn(str(error))
        return None


class _Table:
    """The rows of the table of runs. Each statistic is computed for all of them at once."""

    def __init__(
        self, engine: Engine, groups: list[Group], names: Mapping[str, str], grouped: bool, measured: Measured | None
    ) -> None:
        self._engine, self._groups, self._names, self._grouped = engine, groups, names, grouped
        runs = [run for group in groups for run in group.runs]
        table, self._value = measured or ("episodes", "total_reward")
        self._episodes = (
            _measured_rows(engine, runs, measured) if measured else {run: run.finished.rows for run in runs}
        )
        self._agents = {run: agents for run in runs if not measured and len(agents := _rows_by_agent(run)) > 1}
        self._successes = {run: count for run in runs if (count := _or_remark(partial(_known_successes, run)))}
        self._returns, self.note = self._summary(table, self._value, {run for run in runs if len(self._episodes[run])})
        with collected_warnings():  # These would only repeat what was said of the same episodes.
            self._returns |= self._summary("agent_episodes", "total_reward", self._agents, "agent")[0]
            self._success, _ = self._summary("outcomes", "success", self._successes)

    def _summary(
        self, table: str, value: str, runs: Collection[Snapshot], *by: str
    ) -> tuple[dict[tuple[str, ...], Figures], str]:
        """The summary of these runs, by a group's key and `by`, and its note."""
        groups = [group._replace(runs=[run for run in group.runs if run in runs]) for group in self._groups]
        keys, unit = (["group", *by], "run") if self._grouped else (["run", *by], None)

        def compute() -> pa.Table:
            return summary(rows_of(self._engine, table, groups, keys[0]), value, by=keys, unit=unit)

        if not runs or (result := _or_remark(compute)) is None:
            return {}, ""
        return {tuple(map(row.pop, keys)): row for row in result.to_pylist()}, read_metadata(result, "note")

    def rows(self, groups: list[Group]) -> list[Row]:
        """The rows of one environment's groups, whose histograms have the same bins."""
        parts: list[tuple[Group, str | None, NDArray[np.void]]] = []
        for group in groups:
            parts.append((group, None, np.concatenate([self._episodes[run] for run in group.runs])))
            each = [self._agents[run] for run in group.runs if run in self._agents]
            for agent in sorted(set().union(*each))[:_MAX_AGENTS]:
                parts.append((group, agent, np.concatenate([agents[agent] for agents in each if agent in agents])))
        bars = _histograms([known_returns(episodes) for *_, episodes in parts])
        return [self._row(*part, own) for part, own in zip(parts, bars, strict=True)]

    def _row(self, group: Group, agent: str | None, episodes: NDArray[np.void], bars: list[Bar]) -> Row:
        key = group.key if self._grouped else self._names[group.runs[0].id]
        returns = self._returns.get((key,) if agent is None else (key, agent), _NO_FIGURES)
        if agent is None and group.runs[0] in self._agents and returns["min"] == returns["max"]:
            returns = returns | {"low": None, "high": None}  # The sums of a zero-sum game are all 0, but are no rate.
        return {
            "label": group.label if agent is None else printable(agent),
            "runs": [self._names[run.id] for run in group.runs],
            "agent": agent,
            "episodes": len(episodes),
            "returns": returns,
            "success": self._success.get((key,)) if agent is None else None,
            "landmarks": [] if self._grouped else episodes["episode"][worst_median_best(episodes)].tolist(),
            "bars": bars,
            "complete": agent is not None or all(run.complete for run in group.runs),
            "remarks": list(self._coverage(group.runs)) if agent is None else [],
        }

    def _coverage(self, runs: list[Snapshot]) -> Iterator[str]:
        episodes = sum(len(run.numbers) for run in runs)
        yield from (printable(message) for run in runs for message in run.damage)
        if self._grouped and (steps := sorted({step for run in runs if (step := checkpoint_step(run)) is not None})):
            which = f"steps {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"step {steps[0]:,}"
            yield f"Checkpoints of {which}: the nearest to where this environment's shortest sweep ends."
        if count := len(set().union(*(self._agents.get(run, ()) for run in runs))):
            left_out = f" The first {_MAX_AGENTS} are shown, and rollbook stats lists all." * (count > _MAX_AGENTS)
            yield f"The sum over {count:,} agents.{left_out}"
        if (valued := sum(len(self._episodes[run]) for run in runs)) < episodes:
            yield f"Only {valued:,} of the {episodes:,} episodes have a value of {self._value.partition('=')[0]}."
        if 0 < (known := sum(self._successes.get(run, 0) for run in runs)) < episodes:
            yield f"Success is known for {known:,} of the {episodes:,} episodes."
        annotated = sum(len(run.notes.counted("success").episode) for run in runs if run in self._successes)
        if 0 < annotated < known:
            yield f"Success is annotated in {annotated:,} episodes, and the environment's in {known - annotated:,}."


def _measured_rows(engine: Engine, runs: Sequence[Snapshot], measured: Measured) -> dict[Snapshot, NDArray[np.void]]:
    """Each run's rows of EPISODE_ROW that have a value, with that in place of the return."""
    table, value = measured
    lists = f"list(episode) AS numbers, list({quoted(value)}::DOUBLE) AS values"
    found = engine.fetch(f"SELECT run_id, {lists} FROM {table} GROUP BY run_id", None, runs)
    by_id, rows = {run.id: run for run in runs}, {run: run.finished.rows[:0] for run in runs}
    for run_id, numbers, values in zip(found["run_id"].to_pylist(), found["numbers"], found["values"], strict=True):
        run, order = by_id[run_id], np.argsort(numbers.values.to_numpy())
        rows[run] = run.finished.rows[run.positions(numbers.values.to_numpy()[order])]
        rows[run]["total_reward"] = values.values.to_numpy()[order]
    return rows


def _rows_by_agent(run: Snapshot) -> dict[str, NDArray[np.void]]:
    """Each named agent's rows of EPISODE_ROW."""
    if not any(file.agents for file in run.files):
        return {}
    rows, names = agent_rows(run)
    agents, which = np.unique(names, return_inverse=True)
    return {agent: rows[which == number] for number, agent in enumerate(agents.tolist())}


def _known_successes(run: Snapshot) -> int:
    """How many episodes say whether they succeeded, or are annotated with it."""
    known = outcomes_of(run).known[:, OUTCOME_COLUMNS.index("success")]
    if "success" in run.notes.types:
        known = known | np.isin(run.numbers, run.notes.counted("success").episode)
    return int(known.sum())


def worst_median_best(episodes: NDArray[np.void]) -> NDArray[np.intp]:
    """Their positions among rows of EPISODE_ROW, or none if no return is a number. Of two medians, it is the lower."""
    returns = episodes["total_reward"]
    order = np.argsort(returns, kind="stable")[: (~np.isnan(returns)).sum()]  # NaN and no return sort last.
    return order[[0, (len(order) - 1) // 2, -1]] if len(order) else order


def _histograms(groups: Sequence[NDArray[np.float64]]) -> list[list[Bar]]:
    """The histogram of each group's finite values, all with the same bins."""
    finite = [np.sort(values[np.isfinite(values)]) for values in groups]
    if not any(map(len, finite)):
        return [[] for _ in groups]
    edges = histogram_edges(np.concatenate(finite), max(300, *map(len, finite)))

    def bars(values: NDArray[np.float64]) -> list[Bar]:
        cuts = [0, *values.searchsorted(edges[1:-1]).tolist(), len(values)]
        bins = zip(edges.tolist(), edges[1:].tolist(), cuts, cuts[1:], strict=False)
        return [Bar(left, right, b - a, float(values[a]), float(values[b - 1])) for left, right, a, b in bins if a < b]

    return [bars(values) for values in finite]
