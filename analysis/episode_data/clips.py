"""A clip is a range of the environment's steps. This finds the rows of a column that it shows.

Wherever a clip is optional, None is the whole episode.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from ...schema.episode import Episode
from ...schema.errors import Error, warn
from . import clock, series


def clip_of(episode: Episode, start: int | None, stop: int | None) -> range:
    """The steps from `start` up to `stop`, counted as in a slice. A choice that leaves none is an error."""
    [clip] = clips_of([episode], start, stop)
    return clip


def clips_of(episodes: Sequence[Episode], start: int | None, stop: int | None) -> list[range]:
    """Each episode's `clip_of`. Where several are shown together, one that ends before `start` has an empty clip."""
    for name, step in {"start": start, "stop": stop}.items():
        if isinstance(step, bool) or not isinstance(step, numbers.Integral | None):
            raise Error(f"{name} must be a step's number, or a negative one to count from the end, not {step!r:.80}.")
    lengths = [len(clock.parent_episode(episode)) for episode in episodes]
    clips = [range(length)[start:stop] for length in lengths]
    length = max(lengths)
    if not any(clips) and (start, stop) != (None, None):
        if start is not None and start >= length:
            raise Error(f"start={start} is past the end: {_extent(episodes, lengths)}. Choose an earlier start.")
        raise Error(
            f"start={start} and stop={stop} leave no step, since stop must come after start, and a negative one counts "
            f"from the end: {_extent(episodes, lengths)}."
        )
    return clips


def warn_of_late_stop(episodes: Sequence[Episode], stop: int | None) -> None:
    lengths = [len(clock.parent_episode(episode)) for episode in episodes]
    if stop is not None and stop > max(lengths):
        warn(f"stop={stop} is past the end, so the clip is shorter: {_extent(episodes, lengths)}. Leave stop out.")


def _extent(episodes: Sequence[Episode], lengths: list[int]) -> str:
    length = max(lengths)
    longest = series.caption(clock.parent_episode(episodes[lengths.index(length)]))
    return f"{'the longest, ' if len(episodes) > 1 else ''}{longest}, has {length:,} step{'' if length == 1 else 's'}"


def with_final_state(episode: Episode, clip: range) -> range:
    """The clip, and the final observation's step too if the clip runs to the episode's end."""
    return range(clip.start, clip.stop + (clip.stop == len(clock.parent_episode(episode))))


class Timeline:
    """When each of a column's `count` rows is shown. There are T rows, or T + 1 as for observations."""

    def __init__(self, track: Episode, count: int) -> None:
        self.steps = clock.env_steps(track, count)
        self.end = len(clock.parent_episode(track)) + count - len(track)  # The step after the last that has a row.

    def row_at(self, t: int) -> tuple[int, bool]:
        """The latest row at or before step t, or -1, and whether it belongs to step t itself."""
        t = min(t, self.end - 1)
        row = int(self.steps.searchsorted(t, "right")) - 1
        return row, bool(self.steps[row] == t)

    def rows_in(self, clip: range | None) -> range:
        """The rows that a clip shows, from the latest at its start. There is at least one, to give the shape."""
        if clip is None:
            return range(len(self.steps))
        first = max(0, self.row_at(clip.start)[0])
        return range(first, max(first + 1, int(self.steps.searchsorted(clip.stop))))


class BlockCache:
    """Gives one row at a time, and reads `size` of them at once, but none ahead from `stop` on."""

    def __init__(self, read: Callable[[slice], Any], size: int, stop: int) -> None:
        self._read, self._size, self._stop = read, size, stop
        self._first, self._block = 0, ()

    def __getitem__(self, row: int) -> Any:
        if not self._first <= row < self._first + len(self._block):
            self._first, self._block = row, self._read(slice(row, max(row + 1, min(row + self._size, self._stop))))
        return self._block[row - self._first]
