"""The figures of the overview: for each environment, a row for each run or group of runs, and learning curves."""

import collections
import json
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from ....schema.errors import Damaged
from ....schema.layout import known_returns
from ....schema.runtime.terminal import printable
from ....schema.storage.catalog import Catalog
from ....schema.storage.snapshot import Snapshot
from ...sql.outcomes import OUTCOME_COLUMNS, outcomes_of
from ...sql.tables import agent_rows
from ...stats.biases import run_biases
from ...stats.formulas import is_rate
from .estimates import LARGE_SAMPLE, MANY_EPISODES, Bar, Estimate, estimate, histograms
from .provenance import Parent, parent_of, provenance

_MAX_AGENTS = 12  # How many of a run's agents get a row of their own.
_MAX_GROUP_REMARKS = 3


class Landmark(TypedDict):
    """The worst, median or best return, and an episode that has it or, for a median, is next below it."""

    value: float
    run: str
    episode: int


class Row(Estimate):
    """The returns of a run, of one of its agents, or of a group of runs. In a group, `n` counts runs."""

    label: str
    runs: list[str]
    agent: str | None  # None for the sum over all agents.
    episodes: int
    landmarks: list[Landmark]  # Worst, median and best of the returns that are not NaN.
    bars: list[Bar]
    success: Estimate | None
    complete: bool
    remarks: list[str]  # What a reader must know about these figures.


class Point(Estimate):
    """The returns of the runs of a curve at one checkpoint step."""

    step: int
    runs: list[str]
    complete: bool


class Curve(TypedDict):
    label: str
    points: list[Point]


class Section(TypedDict):
    """The runs of one environment, which share an axis of returns."""

    env: str
    rows: list[Row]
    curves: list[Curve]


class RunSettings(TypedDict):
    name: str
    entries: list[tuple[str, str]]
    parent: Parent | None


class Overview(TypedDict):
    sections: list[Section]
    method: str  # What the figures and their intervals are.
    provenance: list[RunSettings]  # Only in the overview that is not grouped.


class _Returns(NamedTuple):
    """The episodes of a run, or of one of its agents."""

    run: Snapshot
    name: str
    rows: NDArray[np.void]  # Of EPISODE_ROW.
    agent: str | None = None

    @property
    def values(self) -> NDArray[np.float64]:
        """Episodes without rewards have none."""
        return known_returns(self.rows)


def overview(catalog: Catalog, runs: Sequence[Snapshot], tag: str | None = None) -> Overview:
    """With `tag`, the runs that share its value make one row and one curve."""
    by_env: dict[str, list[_Returns]] = collections.defaultdict(list)
    for run in runs:
        env = printable(run.description["env"] or "No environment named")
        by_env[env].append(_Returns(run, catalog.names[run.id], run.finished.rows))
    quick = sum(len(run.numbers) for run in runs) > MANY_EPISODES
    settings: list[RunSettings] = [
        {"name": catalog.names[run.id], "entries": provenance(run), "parent": parent_of(catalog, run)}
        for run in (runs if tag is None else ())
    ]
    sections = [_Environment(members, tag, quick).section(env) for env, members in by_env.items()]
    return {"sections": sections, "method": _method(tag, quick), "provenance": settings}


def _method(tag: str | None, quick: bool) -> str:
    if tag is None:
        text = (
            "Returns of finished episodes. The interval is the 95% percentile bootstrap of the mean, resampling "
            "episodes: it measures one policy, not a training method. Values that are all 0 or 1 get Wilson's interval."
        )
    else:
        text = (
            "Each run counts once, by its mean, and in the table a sweep counts by its last checkpoint. The interval "
            "is the 95% percentile bootstrap, resampling runs. The histogram and its ends are of their episodes."
        )
    large = f" As the database is large, a mean of over {LARGE_SAMPLE} values gets Student's interval instead."
    return text + large * quick


class _Environment:
    """Works out the section for the runs of one environment."""

    def __init__(self, members: list[_Returns], tag: str | None, quick: bool) -> None:
        self._members, self._tag, self._quick = members, tag, quick
        self._agents = {member.name: _agents(member) for member in members}
        agents = [part.values for parts in self._agents.values() for part in parts]
        self._agents_binary = is_rate(agents)
        # The sums of a zero-sum game are all 0, but they are no rate.
        self._binary = is_rate([member.values for member in members]) and not any((one < 0).any() for one in agents)

    def section(self, env: str) -> Section:
        if self._tag is None:
            parts = [part for member in self._members for part in (member, *self._agents[member.name][:_MAX_AGENTS])]
            groups = [(part.name if part.agent is None else part.agent, [part]) for part in parts]
        else:
            groups = [(label, _last_checkpoints(members)) for label, members in self._grouped(self._members).items()]
        bars = histograms([np.concatenate([member.values for member in members]) for _, members in groups])
        rows = [self._row(label, members, own) for (label, members), own in zip(groups, bars, strict=True)]
        in_sweeps = [member for member in self._members if _checkpoint_step(member) is not None]
        curves = [self._curve(label, members) for label, members in self._grouped(in_sweeps).items()]
        return {"env": env, "rows": rows, "curves": curves}

    def _grouped(self, members: list[_Returns]) -> dict[str, list[_Returns]]:
        """The runs by the value of the tag, or without one by their sweep."""
        groups = collections.defaultdict(list)
        for member in members:
            tags = member.run.label["tags"]
            if self._tag is None:
                label = str(member.run.description["sweep"])
            elif self._tag in tags:
                label = f"{self._tag} = {json.dumps(tags[self._tag], ensure_ascii=False, sort_keys=True)}"
            else:
                label = f"no {self._tag}"
            groups[printable(label)].append(member)
        return groups

    def _estimate(self, per_run: list[NDArray[np.float64]], binary: bool) -> Estimate:
        """Over the episodes of a single run, but over the means of the runs in a group."""
        if self._tag is None and len(per_run) == 1:
            return estimate(per_run[0], binary=binary, quick=self._quick)
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.array([values.mean() for values in per_run if len(values)])
        return estimate(means, binary=False, quick=self._quick)

    def _row(self, label: str, members: list[_Returns], bars: list[Bar]) -> Row:
        agent, remarks, successes = members[0].agent, [], []
        for member in members if agent is None else ():
            own: list[str] = []
            try:
                own += run_biases(member.run, member.name)
                successes.append(_successes(member.run))
            except Damaged as error:
                own.append(str(error))
            interrupted = len(member.run.interrupted.rows)
            if interrupted and not any(remark.startswith("interrupted") for remark in own):  # Unless a bias says it.
                own.append(f"The interrupted episodes of {member.name} ({interrupted:,}) are in no figure.")
            remarks += [*own, *member.run.damage]
            if self._tag is None and (count := len(self._agents[member.name])):
                left_out = f" The first {_MAX_AGENTS} are shown, and rollbook stats lists all." * (count > _MAX_AGENTS)
                remarks.append(f"The sum over {count:,} agents.{left_out}")
        if len(members) > 1 and len(remarks) > _MAX_GROUP_REMARKS:
            remarks[_MAX_GROUP_REMARKS:] = ["These runs have more remarks. Group by run to see them."]
        episodes = sum(len(member.rows) for member in members)
        if agent is None and any(np.isnan(member.values).any() for member in members):
            remarks.append("The worst, median and best, and the histogram, leave out the returns that are NaN.")
        if 0 < (known := sum(map(len, successes))) < episodes:
            remarks.append(f"Success is known for {known:,} of the {episodes:,} episodes.")
        binary = self._binary if agent is None else self._agents_binary
        return {
            **self._estimate([member.values for member in members], binary),
            "label": printable(label),
            "runs": [member.name for member in members],
            "agent": agent,
            "episodes": episodes,
            "landmarks": _landmarks(members),
            "bars": bars,
            "success": self._estimate(successes, True) if known else None,
            "complete": agent is not None or all(member.run.complete for member in members),
            "remarks": [printable(remark) for remark in remarks],
        }

    def _curve(self, label: str, members: list[_Returns]) -> Curve:
        by_step = collections.defaultdict(list)
        for member in members:
            by_step[_checkpoint_step(member) or 0].append(member)
        points: list[Point] = [
            {
                **self._estimate([member.values for member in at_step], self._binary),
                "step": step,
                "runs": [member.name for member in at_step],
                "complete": all(member.run.complete for member in at_step),
            }
            for step, at_step in sorted(by_step.items())
        ]
        return {"label": label, "points": points}


def _checkpoint_step(member: _Returns) -> int | None:
    """None for a run that is in no sweep."""
    description = member.run.description
    return None if description["sweep"] is None else description["checkpoint_step"]


def _last_checkpoints(members: list[_Returns]) -> list[_Returns]:
    """The runs that are in no sweep, and the last of each sweep."""
    in_sweeps = [member for member in members if _checkpoint_step(member) is not None]
    in_sweeps.sort(key=lambda member: _checkpoint_step(member) or 0)
    last = {member.run.description["sweep"]: member for member in in_sweeps}
    return [*(member for member in members if _checkpoint_step(member) is None), *last.values()]


def _agents(member: _Returns) -> list[_Returns]:
    """The returns of each agent, if the run has several."""
    if not any(file.agents for file in member.run.files):
        return []
    rows, names = agent_rows(member.run)
    agents, which = np.unique(names, return_inverse=True)
    parts = [member._replace(rows=rows[which == number], agent=agent) for number, agent in enumerate(agents.tolist())]
    return parts if len(parts) > 1 else []


def _successes(run: Snapshot) -> NDArray[np.float64]:
    """1 or 0 for each episode that says whether it succeeded."""
    outcomes, column = outcomes_of(run), OUTCOME_COLUMNS.index("success")
    return outcomes.values[outcomes.known[:, column], column]


def _landmarks(members: list[_Returns]) -> list[Landmark]:
    values = np.concatenate([member.rows["total_reward"] for member in members])
    numbers = np.concatenate([member.rows["episode"] for member in members])
    owners = np.repeat(np.arange(len(members)), [len(member.rows) for member in members])
    order = np.argsort(values, kind="stable")[: (~np.isnan(values)).sum()]  # NaN and no return sort last.
    if not len(order):
        return []
    worst, below, above, best = order[[0, (len(order) - 1) // 2, len(order) // 2, -1]].tolist()
    median = (float(values[below]) + float(values[above])) / 2
    return [
        {"value": float(value), "run": members[owners[at]].name, "episode": int(numbers[at])}
        for at, value in ((worst, values[worst]), (below, median), (best, values[best]))
    ]
