"""One stored run."""

import copy
import numbers
from collections.abc import Iterator
from typing import Any, Self, overload

import numpy as np

from .columns import Columns
from .episode import Episode, missing_column_error
from .errors import Error, NotFound, listing, suggest
from .read import decode, rearrange
from .read.shard import ShardRows, ranges
from .records import RunDescription
from .storage.catalog import Catalog
from .storage.files import retry_if_removed
from .storage.snapshot import Snapshot, group_by_layout


class Run:
    """The episodes of one policy in one environment. It always reflects the files as they are at the moment."""

    def __init__(self, catalog: Catalog, run_id: str) -> None:
        self._catalog = catalog
        self._id = run_id

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        """The run's name, followed by `@` and the start of its id if another run shares it."""
        return self._catalog.names[self._id]

    @property
    def tags(self) -> dict[str, Any]:
        return copy.deepcopy(self._current_snapshot().label["tags"])

    @property
    def labels(self) -> dict[str, list[str]]:
        """Names for the discrete actions or outputs in a column, by column."""
        return copy.deepcopy(self._current_snapshot().description["labels"])

    @property
    def provenance(self) -> dict[str, Any]:
        """How the run was made: environment, policy, checkpoint, settings and package versions."""
        snapshot = self._current_snapshot()
        hidden = ("id", "name", "tags", "labels", "parts")
        shown = {key: value for key, value in snapshot.description.items() if key not in hidden}
        return copy.deepcopy(shown | {"planned_episodes": snapshot.planned})

    @property
    @retry_if_removed
    def constants(self) -> dict[str, Any]:
        """The values that were stored once for the whole run, with `constants=`."""
        for file in self._current_snapshot().files:
            if file.kind == "run":
                rows = ShardRows(file.open(), [0])
                return decode.rows(rows.layout.columns["constants"], rows, 0, 1)[0]
        raise Error(f"the file that holds the constants of run {self.name!r} is missing. Copy its folder again.")

    @property
    @retry_if_removed
    def columns(self) -> list[str]:
        """The names of the columns that any finished episode has, for any agent."""
        return list(
            dict.fromkeys(
                name for columns in columns_of_each_layout(self._current_snapshot()) for name in columns.names()
            )
        )

    @property
    def complete(self) -> bool:
        """Whether every episode that was asked for is here."""
        return self._current_snapshot().complete

    @property
    def interrupted(self) -> list[Episode]:
        """The episodes whose recording stopped before they ended. Everything else leaves them out."""
        snapshot = self._current_snapshot()
        return [
            Episode(self, snapshot, position, interrupted=True) for position in range(len(snapshot.interrupted.rows))
        ]

    @retry_if_removed
    def read(self, column: str, *, agent: str | int | None = None, final: bool = True) -> Any:
        """A column of all finished episodes, concatenated in episode order, and masked where one lacks it.

        `final=False` leaves out each episode's final observation or frame, so that the rows pair with the actions.
        """
        agent = None if agent is None else str(agent)
        snapshot = self._current_snapshot()
        if not len(snapshot.numbers):
            raise Error(f"run {self.name!r} has no finished episodes to read.")
        # Episodes that share a file and a layout are read together, and put back in order afterwards.
        parts, positions, counts = [], [], []
        agents: dict[str, None] = {}
        for group in group_by_layout([snapshot.finished.places, *snapshot.added.values()]):
            columns = Columns(snapshot, group, agent)
            agents |= dict.fromkeys(columns.agents)
            if agent is None or agent in columns.agents:
                positions.append(group)
                counts.append(columns.counts(str(column)))
                parts.append(columns.read(column, 0, int(counts[-1].sum())) if columns.has(str(column)) else None)
                last = columns
        if not parts:
            raise NotFound(f"run {self.name!r} has no agent {agent!r}. {suggest(str(agent), agents, 'agents')}")
        if agent is None and len(agents) > 1 and column != "frame":
            raise NotFound(f"run {self.name!r} has the agents {listing(agents)}. Choose one with agent=.")
        if all(part is None for part in parts):
            raise missing_column_error(f"run {self.name!r}", str(column), last)
        joined = rearrange.concatenate(parts, [int(count.sum()) for count in counts])
        order, sizes = np.argsort(np.concatenate(positions)), np.concatenate(counts)
        dropped = not final and str(column).partition(".")[0] in ("observation", "frame")
        if (np.diff(order) == 1).all() and not dropped:
            return joined
        return rearrange.take(joined, ranges((np.cumsum(sizes) - sizes)[order], sizes[order] - dropped))

    def __len__(self) -> int:
        return len(self._current_snapshot().numbers)

    def __iter__(self) -> Iterator[Episode]:
        snapshot = self._current_snapshot()
        return (Episode(self, snapshot, position) for position in range(len(snapshot.numbers)))

    @overload
    def __getitem__(self, number: int) -> Episode: ...
    @overload
    def __getitem__(self, number: slice) -> list[Episode]: ...
    def __getitem__(self, number: int | slice) -> Episode | list[Episode]:
        """The episode with this number. A slice or a negative number counts the finished episodes."""
        snapshot = self._current_snapshot()
        present = snapshot.numbers
        if isinstance(number, slice):
            return [Episode(self, snapshot, position) for position in range(len(present))[number]]
        if not isinstance(number, numbers.Integral):
            raise NotFound(f"a run is indexed by an episode's number, not by {number!r}. For a column, use run.read.")
        position = int(len(present) + number if number < 0 else np.searchsorted(present, min(number, 2**63 - 1)))
        if 0 <= position < len(present) and (number < 0 or present[position] == number):
            return Episode(self, snapshot, position)
        if number in snapshot.interrupted.rows["episode"].tolist():
            raise NotFound(f"episode {number} of run {self.name!r} was interrupted. It is in run.interrupted.")
        has = f"{len(present):,}, numbered from {present[0]} to {present[-1]}" if len(present) else "none"
        raise NotFound(f"run {self.name!r} has no episode {number}: it has {has}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __copy__(self) -> Self:
        return self  # It holds nothing that can change.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_run, (self._catalog, self._id, self.name)

    def __repr__(self) -> str:
        try:
            run = self._current_snapshot()
        except NotFound:
            return f"<run {self.name!r}: deleted>"
        return f"<run {self.name!r}: {len(run.numbers):,} episodes{'' if run.complete else ', incomplete'}>"

    def _current_snapshot(self) -> Snapshot:
        return self._catalog.get(self._id)


def _unpickled_run(catalog: Catalog, run_id: str, name: str) -> Run:
    catalog.names[run_id] = name
    return Run(catalog, run_id)


def columns_of_each_layout(run: Snapshot) -> Iterator[Columns]:
    """The columns of one episode of each layout in a run, for each agent and for the episode itself."""
    for group in group_by_layout([run.finished.places, *run.added.values()]):
        columns = Columns(run, group[:1], None)
        if len(columns.agents) > 1:
            yield from (Columns(run, group[:1], agent) for agent in columns.agents)
        yield columns


def created_run(catalog: Catalog, description: RunDescription) -> Run:
    """The `Run` for one that has just been created, without reading the folder."""
    catalog.names.setdefault(description["id"], description["name"])
    return Run(catalog, description["id"])
