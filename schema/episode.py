"""One stored episode."""

import bisect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from .columns import Columns
from .errors import Error, FileRemoved, NotFound, listing, suggest
from .layout import lacks_rewards
from .read import decode
from .read_ahead import ReadAhead
from .records import Note
from .storage.files import retry_if_removed
from .storage.snapshot import Snapshot

if TYPE_CHECKING:
    from .run import Run

T = TypeVar("T")
_BLOCK_BYTES = 1 << 18


class Episode:
    """An episode of T steps, read from disk on demand.

    `observation` and `frame` have T + 1 rows: the reset first, the true final state last. Every other
    column has T. Row t holds the policy's outputs on `observation[t]`, the action that was sent, and the
    reward and info that came back.
    """

    def __init__(
        self,
        run: "Run",
        snapshot: Snapshot,
        position: int,
        interrupted: bool = False,
        agent: str | None = None,
    ) -> None:
        self._run = run
        self._interrupted = interrupted
        self._agent = agent
        self._location = snapshot, position  # Replaced whole, so that no thread pairs a position with another snapshot.
        # Of the row, only its place in a file differs in a later snapshot, and `has_frames`.
        self._row: np.void = (snapshot.interrupted if interrupted else snapshot.finished).rows[position]
        self._totals = self._open().tracks[0] if agent else self._row

    @property
    def run(self) -> "Run":
        return self._run

    @property
    def index(self) -> int:
        """The episode's number in its run."""
        return int(self._row["episode"])

    @property
    def seed(self) -> int | None:
        return int(self._row["seed"]) if self._row["has_seed"] else None

    @property
    def total_reward(self) -> float | None:
        """The sum of the rewards, or None if the episode was stored without any."""
        return None if lacks_rewards(self._totals) else float(self._totals["total_reward"])

    @property
    def terminated(self) -> bool:
        return bool(self._totals["terminated"])

    @property
    def truncated(self) -> bool:
        return bool(self._totals["truncated"])

    @property
    def columns(self) -> list[str]:
        """The names of the stored columns. A field inside one is read with a dot: "info.lives"."""
        return self._open().names()

    @property
    def agents(self) -> list[str]:
        """The names of the agents. The only agent of a Gymnasium environment is named ""."""
        return [self._agent] if self._agent else self._open().agents

    @property
    def reset_info(self) -> Any:
        """The info that came with the first observation."""
        return next(self._rows("reset_info"))

    @property
    @retry_if_removed
    def annotations(self) -> dict[str, bool | int | float | str]:
        """The values that `Database.annotate` has given the episode, by name."""
        return self._run._current_snapshot().notes.annotations_on(self._row)

    def agent(self, name: str | int) -> "Episode":
        """One agent's part of the episode. Its column `t` counts the environment's steps, not the agent's."""
        agents = self.agents
        if str(name) not in agents:
            raise NotFound(f"{self._title()} has no agent {name!r}. {suggest(str(name), agents, 'agents')}")
        return self._with_agent(str(name))

    def read(self, column: str, start: int | None = None, stop: int | None = None) -> Any:
        """Rows `start` to `stop` of a column, counted as in a slice. Only those rows are loaded."""
        return self._retry_if_moved(self._read, column, start, stop)

    def __getitem__(self, column: str) -> Any:
        return self._retry_if_moved(self._read, column, None, None)

    def __contains__(self, column: object) -> bool:
        return isinstance(column, str) and self._open().has(column)

    def __len__(self) -> int:
        return int(self._totals["length"])

    __iter__ = None  # Otherwise Python would iterate by asking for the columns 0, 1, 2.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Episode) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __copy__(self) -> Self:
        return self  # It holds nothing that can change.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._run, self.index, bytes(self._row["digest"]), self._interrupted, self._agent
        _find_episode(*arguments)  # An error here reaches the caller, and one in unpickling may hang a process pool.
        return _find_episode, arguments

    def __repr__(self) -> str:
        state = ", interrupted" if self._interrupted else ""
        total = "no rewards" if self.total_reward is None else f"return {self.total_reward:.6g}"
        return f"<{self._title()}: {len(self):,} steps, {total}{state}>"

    @property
    def _snapshot(self) -> Snapshot:
        return self._location[0]

    def _with_agent(self, agent: str | None) -> "Episode":
        """One agent's part of the same episode, or with None the whole of it."""
        snapshot, position = self._location
        return Episode(self._run, snapshot, position, self._interrupted, agent)

    @retry_if_removed
    def _notes(self) -> list[Note]:
        """The notes that the episode has now: its own first, and then those on its steps."""
        return self._run._current_snapshot().notes.notes_on(self._row)

    def _identity(self) -> tuple[str, int, bytes, str]:
        return self._snapshot.id, self.index, bytes(self._row["digest"]), self._agent or ""

    def _title(self) -> str:
        """How messages refer to this episode."""
        agent = f"agent {self._agent!r} in " if self._agent else ""
        return f"{agent}episode {self.index} of run {self._run.name!r}"

    def _read(self, column: str, start: int | None, stop: int | None) -> Any:
        if start is None and stop is None and isinstance(column, str) and not self._interrupted:
            self._use_latest_snapshot()
            (snapshot, position), key = self._location, (ReadAhead, column, self._agent)
            ahead = snapshot.cache.get(key) or snapshot.cache.setdefault(key, ReadAhead())
            if (rows := ahead.take(snapshot, position, self._agent, column)) is not None:
                return rows
        columns = self._open_with_column(column)
        try:
            first, last, _ = slice(start, stop).indices(int(columns.counts(column)[0]))
        except TypeError:
            raise Error(f"start and stop must be whole numbers, not {start!r} and {stop!r}.") from None
        return columns.read(column, first, max(first, last))

    def _rows(self, column: str) -> Iterator[Any]:
        """A stored column's rows one at a time, each as it was recorded."""
        count = int(self._open_with_column(column).counts(column)[0])
        block = max(
            64, int(count * _BLOCK_BYTES / (1 + self._retry_if_moved(lambda: self._open().stored[column].size())))
        )

        def read(start: int) -> list[Any]:
            return decode.rows(*self._open_with_column(column).stored[column], start, min(count, start + block))

        for start in range(0, count, block):
            yield from self._retry_if_moved(read, start)

    def _retry_if_moved(self, read: Callable[..., T], *arguments: object) -> T:
        """Call `read`. If another process has compacted the episode into another file, find it and try again."""
        while True:
            stale = self._location[0]
            try:
                return read(*arguments)
            except FileRemoved:
                self._run._catalog.snapshots([stale.id])
                self._use_latest_snapshot()
                if self._snapshot is stale:
                    raise NotFound(f"{self._title()} has been deleted.") from None

    def _use_latest_snapshot(self) -> None:
        """Switch to the run's newest snapshot if it has this same episode, to see columns that were added since."""
        own = self._location[0]
        if (latest := self._run._catalog.latest(own.id)) is not own and latest is not None:
            found = locate(latest, self.index, bytes(self._row["digest"]), self._interrupted)
            self._location = found or self._location

    def _open(self) -> Columns:
        """The episode's columns, ready to read."""

        def open_columns() -> Columns:
            snapshot, position = self._location
            return Columns(snapshot, np.array([position]), self._agent, self._interrupted)

        self._use_latest_snapshot()
        # Not cached: a list of episodes must not hold a file open for each of its shards.
        return self._retry_if_moved(open_columns)

    def _open_with_column(self, name: str) -> Columns:
        """As `_open`, but raises `NotFound` unless the column exists."""
        if not isinstance(name, str):
            raise NotFound(f"an episode is indexed by a column's name, as episode['action'][0], not by {name!r}.")
        columns = self._open()
        if not columns.has(name):
            raise missing_column_error(self._title(), name, columns)
        return columns


def whole_episode(given: object, caller: str, *, allow_interrupted: bool = False) -> Episode:
    """Return `given` if it is a finished episode with all its agents. `caller` names the method in the error."""
    if not isinstance(given, Episode):
        raise Error(f"{caller} was given {given!r:.80}, which is not an episode, such as run[3].")
    if given._agent:
        raise Error(f"{caller} takes the whole episode, not one agent's track. Pass run[{given.index}].")
    if given._interrupted and not allow_interrupted:
        raise Error(f"{given._title()} was interrupted, and {caller} takes only finished episodes.")
    return given


def locate(snapshot: Snapshot, number: int, digest: bytes, interrupted: bool) -> tuple[Snapshot, int] | None:
    """Where a snapshot has this very episode, if it has."""
    rows = (snapshot.interrupted if interrupted else snapshot.finished).rows
    position = bisect.bisect_left(rows["episode"], number)
    if position < len(rows) and (rows["episode"][position], rows["digest"][position]) == (number, digest):
        return snapshot, position
    return None


def _find_episode(run: "Run", number: int, digest: bytes, interrupted: bool, agent: str | None) -> Episode:
    """The episode as its run has it now."""
    location = locate(run._current_snapshot(), number, digest, interrupted)
    if location is None:
        raise NotFound(f"episode {number} of run {run.name!r} has been deleted.")
    return Episode(run, *location, interrupted, agent)


def missing_column_error(owner: str, name: str, columns: Columns) -> NotFound:
    """The error for a column that `owner`, an episode or a run, does not have."""
    if name == "frame" and columns.agent and len(columns.agents) > 1:
        return NotFound(f"{owner} has no frames of its own: they belong to the episode.")
    if name == "frame":
        return NotFound(
            f"{owner} has no frames. Record with frames=True (--frames), or add them with render. "
            "If it has a scene, analysis.draw draws that."
        )
    if columns.agent is None:
        return NotFound(f"{owner} has the agents {listing(columns.agents)}. Choose one to read {name!r} from.")
    if name == "reward":
        return NotFound(f"{owner} has no column 'reward': it was stored without rewards. Name another column.")
    known = dict.fromkeys([*columns.names(), *(path for path, _ in columns.leaves())])
    return NotFound(f"{owner} has no column {name!r}. {suggest(name, known, 'columns')}")
