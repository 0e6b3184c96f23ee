"""Reads many episodes at a time, so that a measure of short episodes is a few operations on whole arrays."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...schema.columns import Columns
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound
from ...schema.run import Run
from ...schema.storage.snapshot import group_by_layout
from ..episode_data.series import check_episode
from ..sql.selection import Selection

_STEPS_AT_ONCE = 1 << 16


class Part(NamedTuple):
    """Some episodes of one run."""

    run: Run
    numbers: NDArray[np.int64]  # One may repeat.
    places: NDArray[np.intp]  # Where each came among all the episodes that were given.
    agent: str | None = None  # None stands for every agent.
    interrupted: bool = False


Episodes = Episode | Iterable[Episode] | list[Part]


class Batch(NamedTuple):
    """One agent's tracks in episodes that are stored alike. They have the columns of `example`, in its shapes."""

    example: Episode  # The longest.
    columns: Columns
    places: NDArray[np.intp]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.columns.tracks["length"]

    def read(self, column: str) -> Any:
        """A column of all the episodes, end to end."""
        if not self.columns.has(column):
            self.example.read(column)  # This raises an error that suggests similar names.
        return self.columns.read(column, 0, int(self.columns.counts(column).sum()))


def parts_of(episodes: Episodes) -> list[Part]:
    """A run, a query's episodes or any others, by run. The first two need no object for each episode."""
    if isinstance(episodes, str | np.ndarray) or not isinstance(episodes, Episode | Iterable):
        raise Error(f"expected a run, an episode or a list of episodes, not {episodes!r:.80}.")
    if isinstance(episodes, Run):
        numbers = episodes._current_snapshot().numbers
        parts = [Part(episodes, numbers, np.arange(len(numbers)))]
    elif isinstance(episodes, Selection):
        parts = [Part(*found) for found in episodes._by_run()]
    else:
        parts = []
        found: dict[tuple[Run, str | None, bool], list[tuple[int, int]]] = {}
        given: Iterable[Episode | Part] = [episodes] if isinstance(episodes, Episode) else episodes
        for place, one in enumerate(given):
            if isinstance(one, Part):
                parts.append(one)
            else:
                check_episode(one)
                found.setdefault((one.run, one._agent, one._interrupted), []).append((one.index, place))
        for (run, agent, interrupted), pairs in found.items():
            numbers, places = np.transpose(pairs)
            parts.append(Part(run, numbers, places, agent, interrupted))
    if not any(len(part.numbers) for part in parts):
        raise Error("there are no finished episodes to measure.")
    return parts


def batches_of(parts: Iterable[Part]) -> Iterator[Batch]:
    """Yield batches of bounded size. A compaction meanwhile raises `FileRemoved`, and then a new call succeeds."""
    for run, numbers, places, agent, interrupted in parts:
        snapshot = run._current_snapshot()
        rows, stored_at = snapshot.interrupted if interrupted else snapshot.finished
        if not (is_stored := np.isin(numbers, rows["episode"])).all():
            raise NotFound(f"episode {numbers[~is_stored][0]} of run {run.name!r} has been deleted.")
        order = np.argsort(numbers, kind="stable")
        positions, places = rows["episode"].searchsorted(numbers[order]), places[order]
        layouts = [at[positions] for at in (stored_at, *(() if interrupted else snapshot.added.values()))]
        for group in group_by_layout(layouts):
            # A file's rows cannot be read twice at once, so a repeat starts a new batch.
            blocks = rows["length"][positions[group]].cumsum() // _STEPS_AT_ONCE
            for chosen in np.split(group, np.flatnonzero((np.diff(blocks) > 0) | (np.diff(positions[group]) == 0)) + 1):
                whole = Columns(snapshot, positions[chosen], agent, interrupted)
                for name in [agent] if agent else whole.agents:
                    own = whole if name == whole.agent else Columns(snapshot, positions[chosen], name, interrupted)
                    longest = int(positions[chosen][own.tracks["length"].argmax()])
                    yield Batch(Episode(run, snapshot, longest, interrupted, name or None), own, places[chosen])
