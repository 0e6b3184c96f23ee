"""The first step at which two episodes differ in an observation or an action, for many pairs at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...schema.columns import Columns
from ...schema.layout import is_wide
from ...schema.read import rearrange
from ...schema.read.shard import ranges
from ...schema.storage.snapshot import Snapshot, group_by_layout

Indices = NDArray[np.int64]
NEVER = np.iinfo(np.int64).max  # The first difference of a pair that has none.
_IMAGE_ROWS_AT_ONCE = 32


class _Side:
    """One agent's tracks on one side of some pairs. The episodes share a file and a layout, and may repeat."""

    def __init__(self, run: Snapshot, positions: Indices, agent: str) -> None:
        self._run, self._positions, self._agent = run, positions, agent
        unique, self._track_of_pair = np.unique(positions, return_inverse=True)
        self.columns = Columns(run, unique, agent, frames=False)
        self.lengths: Indices = self.columns.tracks["length"][self._track_of_pair]

    def of_pair(self, pair: int) -> "_Side":
        return _Side(self._run, self._positions[pair : pair + 1], self._agent)

    def has_images(self, name: str) -> bool:
        """Whether a column has arrays so large that it must be read a few rows at a time."""
        node, rows = self.columns.stored[name]
        return any(is_wide(rows.row_type(part.values)[1]) for part in node.walk() if part.values is not None)

    def first_rows(self, name: str, counts: Indices) -> Any:
        """The first `counts[i]` rows of each pair's track, concatenated."""
        sizes = self.columns.counts(name)
        starts = (np.cumsum(sizes) - sizes)[self._track_of_pair]
        return rearrange.take(self.columns.read(name, 0, int(sizes.sum())), ranges(starts, counts))

    def env_steps(self, rows: Indices) -> Indices:
        """For a row of each pair's track, the environment's step at which the agent saw its observation."""
        steps = self.first_rows("t", self.lengths)
        steps = np.append(steps if len(steps) else [], -1).astype(np.int64)
        starts, acted = np.cumsum(self.lengths) - self.lengths, rows < self.lengths
        # The final observation has no row in `t`. It follows the last move, or in a turn-based game, the game.
        final = steps[np.where(self.lengths > 0, starts + self.lengths - 1, -1)] + 1
        if self._run.description.get("turn_based"):
            final = self.columns.episodes["length"][self._track_of_pair]
        return np.where(acted, steps[np.where(acted, starts + rows, -1)], final)


def first_differences(
    a: Snapshot, positions_a: Indices, b: Snapshot, positions_b: Indices, only: str | None = None
) -> Indices:
    """For each pair of finished episodes, the first step whose observation or action differs, or `NEVER`.

    Values are compared as numbers, whatever their dtypes, and NaN equals NaN. Where one episode ends and the other
    goes on, they differ at that step. `only` names the one agent to look at.
    """
    first = np.full(len(positions_a), NEVER)
    unequal = np.flatnonzero(a.finished.rows["digest"][positions_a] != b.finished.rows["digest"][positions_b])
    places = [a.finished.places[positions_a[unequal]], b.finished.places[positions_b[unequal]]]
    for group in group_by_layout(places):
        pairs = unequal[group]
        runs = [(a, positions_a[pairs]), (b, positions_b[pairs])]
        agents = [Columns(run, positions[:1], None, frames=False).agents for run, positions in runs]
        for agent in {name for names in agents for name in names if only in (None, name)}:
            sides = [_Side(*run, agent) for run, names in zip(runs, agents, strict=True) if agent in names]
            # An agent that only one episode has is a difference from its first row on.
            rows = _first_different_rows(*sides) if len(sides) == 2 else np.zeros(len(pairs), np.int64)
            steps = np.min([side.env_steps(rows) for side in sides], axis=0) if agent else rows
            first[pairs] = np.minimum(first[pairs], np.where(rows == NEVER, NEVER, steps))
    return first


def _first_different_rows(a: _Side, b: _Side) -> Indices:
    shorter = np.minimum(a.lengths, b.lengths)
    first = np.where(a.lengths == b.lengths, NEVER, shorter)
    # Each column is compared only up to the first difference found so far, so images come last.
    for name in ("t", "action", "observation") if a.columns.agent else ("action", "observation"):
        counts = np.minimum(first, shorter + (name == "observation"))
        if a.has_images(name) or b.has_images(name):
            for pair in np.flatnonzero(counts).tolist():
                found = _first_different_image(a.of_pair(pair), b.of_pair(pair), name, int(counts[pair]))
                first[pair] = min(first[pair], found)
        elif counts.any():
            differing = np.flatnonzero(
                _rows_differ(a.first_rows(name, counts), b.first_rows(name, counts), counts.sum())
            )
            stops = np.cumsum(counts)
            starts = stops - counts
            nearest = np.append(differing, NEVER)[np.searchsorted(differing, starts)]
            first = np.where(nearest < stops, nearest - starts, first)
    return first


def _first_different_image(a: _Side, b: _Side, name: str, count: int) -> int:
    for start in range(0, count, _IMAGE_ROWS_AT_ONCE):
        stop = min(count, start + _IMAGE_ROWS_AT_ONCE)
        differs = _rows_differ(a.columns.read(name, start, stop), b.columns.read(name, start, stop), stop - start)
        if differs.any():
            return start + int(differs.argmax())
    return NEVER


def _rows_differ(a: Any, b: Any, count: int) -> NDArray[np.bool_]:
    """Compare two columns of `count` rows, row by row."""
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return np.any([np.zeros(count, bool), *(_rows_differ(a[key], b[key], count) for key in a)], axis=0)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return _rows_differ(dict(enumerate(a)), dict(enumerate(b)), count)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape:
        values_a, values_b = np.ma.getdata(a), np.ma.getdata(b)
        differs = (values_a != values_b) & ((values_a == values_a) | (values_b == values_b))  # NaN equals NaN.
        if np.ma.is_masked(a) or np.ma.is_masked(b):
            absent_a, absent_b = np.ma.getmaskarray(a), np.ma.getmaskarray(b)
            differs = np.where(absent_a | absent_b, absent_a != absent_b, differs)
        return differs.any(axis=tuple(range(1, a.ndim)))
    return ~np.fromiter(map(_same_value, rearrange.split(a, count), rearrange.split(b, count)), bool, count)


def _same_value(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same_value(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same_value, a, b))
    if isinstance(a, np.ndarray | np.generic) and isinstance(b, np.ndarray | np.generic):
        return bool(np.array_equal(a, b, equal_nan=True))
    return type(a) is type(b) and a == b
