"""Reads stored episodes a row at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..schema.columns import Columns
from ..schema.episode import Episode
from ..schema.errors import FileRemoved
from ..schema.read import decode
from ..schema.run import Run
from ..schema.storage.snapshot import Snapshot, group_by_layout

# One agent's part of an episode: from a column's name to its rows, each as it was recorded. One that it lacks has none.
StoredTrack: TypeAlias = Callable[[str], Iterable[Any]]
StoredEpisode: TypeAlias = tuple[int, int | None, dict[str, StoredTrack]]  # Its number, seed and tracks.

_BYTES_AT_ONCE = 16 << 20
_SEEN_COLUMNS = ("observation", "info", "reset_info", "t")


def tracks_of(episode: Episode, keep: bool = False) -> dict[str, StoredTrack]:
    """Each agent's track. With `keep`, a column that is small is read only once."""

    def rows(agent: str, name: str) -> Iterable[Any]:
        track = episode.agent(agent)
        if name == "t" and not agent:
            return range(len(track))
        if name not in track:
            return ()
        if keep and track._open().stored[name].size() < _BYTES_AT_ONCE:
            kept[agent, name] = list(track._rows(name))
            return kept[agent, name]
        return track._rows(name)

    kept: dict[tuple[str, str], list[Any]] = {}
    return {agent: lambda name, agent=agent: kept.get((agent, name)) or rows(agent, name) for agent in episode.agents}  # type: ignore[misc]


def stored_episodes(run: Run, numbers: Sequence[int]) -> Iterator[StoredEpisode]:
    """What the agents saw in each episode. Short ones are read many at a time."""
    snapshot = run._current_snapshot()
    positions = snapshot.positions(np.array(numbers, np.int64))
    positions = positions[positions >= 0]  # An episode may have been deleted meanwhile.
    for group in group_by_layout([snapshot.finished.places[positions]]):
        yield from _read_together(run, snapshot, positions[np.sort(group)])


def _read_together(run: Run, snapshot: Snapshot, positions: np.ndarray) -> Iterator[StoredEpisode]:
    tracks: list[dict[str, StoredTrack]] = []
    with contextlib.suppress(FileRemoved):  # Each episode then finds its new file by itself.
        tracks = _tracks_at(snapshot, positions) if len(positions) > 1 else []
    if not tracks and len(positions) > 1:
        for half in np.array_split(positions, 2):
            yield from _read_together(run, snapshot, half)
        return
    tracks = tracks or [tracks_of(Episode(run, snapshot, int(positions[0])))]
    rows = snapshot.finished.rows[positions][["episode", "seed", "has_seed"]].tolist()
    for (number, seed, has_seed), own in zip(rows, tracks, strict=True):
        yield number, seed if has_seed else None, own


def _tracks_at(snapshot: Snapshot, positions: np.ndarray) -> list[dict[str, StoredTrack]]:
    """The tracks of episodes that share a file and a layout, or none if they are too large to read at once."""
    agents = list(snapshot.rows_at(snapshot.finished.places[positions[:1]]).layout.agents)
    by_agent = {agent: Columns(snapshot, positions, agent, with_added=False) for agent in agents}
    sizes = (own.stored[name].size() for own in by_agent.values() for name in _SEEN_COLUMNS if name in own.stored)
    if sum(sizes) > _BYTES_AT_ONCE:
        return []
    tracks: list[dict[str, StoredTrack]] = [{} for _ in positions]
    for agent, columns in by_agent.items():
        split = {}
        for name in _SEEN_COLUMNS:
            edges = [0, *columns.counts(name).cumsum().tolist()]
            if name in columns.stored:
                rows = decode.rows(*columns.stored[name], 0, edges[-1])
            else:
                rows = columns.read(name, 0, edges[-1]).tolist()
            split[name] = [rows[start:stop] for start, stop in itertools.pairwise(edges)]
        for track, *own in zip(tracks, *split.values(), strict=True):
            track[agent] = dict(zip(split, own, strict=True)).__getitem__
    return tracks
