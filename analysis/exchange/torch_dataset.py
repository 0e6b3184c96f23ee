"""Stored steps as a map-style dataset for torch's DataLoader. It needs no torch itself."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound, suggest, warn
from .fields import Field, Keys, nested
from .step_table import StepTable

_CACHE_BYTES = 1 << 28  # In each process. Fields that do not fit, and images, are read item by item.


class TorchDataset:
    """Transitions, or windows of consecutive steps that never cross the end of an episode.

    An item is a dict of NumPy values by column, which a DataLoader turns into tensors. With a `window`
    above 1, each value has that many rows. Each agent's steps count as an episode of their own.

    Args:
        episodes: A run, an episode, or any list of episodes, such as `db.episodes` gives.
        columns: Stored columns or fields of them, `next_observation`, `terminated`, `truncated` or `t`.
            Steps on which one of them is absent are left out, with a `DataWarning`.
    """

    def __init__(self, episodes: Episode | Iterable[Episode], columns: str | Sequence[str], *, window: int = 1) -> None:
        self._window = whole_number("window", window, 1)
        self._table = StepTable(_each_episode(episodes))
        if not self._table.step_count:
            raise Error("a TorchDataset needs at least one episode with a step, and none was given.")
        names = [columns] if isinstance(columns, str) else list(columns or ())
        if not names:
            raise Error('a TorchDataset needs columns, such as ["observation", "action"].')
        self._columns = {name: self._fields_of(name) for name in names}
        self._fields = list(dict.fromkeys(field for parts in self._columns.values() for field in parts.values()))
        starts, stops = self._segments()
        counts = stops - starts - self._window + 1
        if not (counts > 0).any():
            raise Error(f"no episode has {self._window:,} steps in a row with all of these columns.")
        self._starts, self._edges = starts[counts > 0], np.concatenate([[0], np.cumsum(counts[counts > 0])])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Many items at once. A DataLoader asks for each batch in this way."""
        items = np.fromiter(map(operator.index, indices), np.int64)
        if len(outside := items[(items < -len(self)) | (items >= len(self))]):
            raise NotFound(f"there is no item {outside[0]}: the dataset has {len(self):,}.")
        items %= len(self)
        segments = np.searchsorted(self._edges, items, "right") - 1
        firsts = self._starts[segments] + items - self._edges[segments]
        steps = firsts if self._window == 1 else firsts[:, None] + np.arange(self._window)

        values: dict[Field, Any] = {field: cached[steps] for field, cached in self._cache.items()}
        uncached = [field for field in self._fields if field not in values]
        values |= {field: [None] * len(items) for field in uncached}
        if uncached:
            # Item by item in stored order, so that each compressed chunk is decompressed once.
            for item in np.argsort(firsts).tolist():
                first = int(firsts[item])
                for field in uncached:
                    values[field][item] = self._read_window(field, first)
        columns = [
            _nested_rows({keys: values[field] for keys, field in parts.items()}) for parts in self._columns.values()
        ]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def __repr__(self) -> str:
        kind = "transitions" if self._window == 1 else f"windows of {self._window:,} steps"
        return f"<TorchDataset: {len(self):,} {kind} with {', '.join(self._columns)}>"

    @functools.cached_property
    def _cache(self) -> dict[Field, np.ndarray]:
        """The fields that are kept whole in memory, smallest first."""
        cache, room, steps = {}, _CACHE_BYTES, self._table.step_count
        for field in sorted(self._fields, key=lambda field: field.row_bytes):
            if not (field.wide or field.ragged or field.text) and (room := room - field.row_bytes * steps) >= 0:
                cache[field] = np.empty((steps, *field.shape), field.dtype)
                for start, stop in self._table.blocks(field.row_bytes):
                    cache[field][start:stop] = self._table.values(field, start, stop)
        return cache

    def _read_window(self, field: Field, first: int) -> Any:
        rows = self._table.values(field, first, first + self._window)
        if self._window == 1:
            return rows[0]
        return list(rows) if rows.dtype == object else rows

    def _fields_of(self, name: str) -> dict[Keys, Field]:
        """The fields of a column, by their keys inside it."""
        known: dict[str, dict[Keys, Field]] = {}
        # With several agents, frames do not line up with any one agent's steps.
        single_agent = not any(group.agent for group in self._table.groups)
        for field in self._table.step_fields() + (self._table.fields_of("frame") if single_agent else []):
            for depth in range(1, len(field.keys) + 1):
                known.setdefault(".".join(map(str, field.keys[:depth])), {})[field.keys[depth:]] = field
        if name not in known:
            raise NotFound(f"these episodes have no column {name!r}. {suggest(str(name), known, 'columns')}")
        if () in known[name] and len(known[name]) > 1:
            raise Error(
                f"{name!r} has fields in some of these episodes and none in others. Choose ones that are alike."
            )
        return known[name]

    def _segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the ranges of consecutive steps that lie in one track and have every field."""
        table = self._table
        with_gaps = [field for field in self._fields if field.has_gaps]
        lacking = np.zeros(table.step_count if with_gaps else 0, bool)
        for field in with_gaps:
            absent = np.concatenate([table.absent(field, *block) for block in table.blocks(32)])
            if absent.any():
                warn(f"{field.name!r} is absent on {absent.sum():,} of {table.step_count:,} steps, which are left out.")
            lacking |= absent
        cuts = np.union1d(table.edges, np.flatnonzero(lacking[1:] != lacking[:-1]) + 1)
        whole = ~lacking[cuts[:-1]] if with_gaps else slice(None)
        return cuts[:-1][whole], cuts[1:][whole]


def _each_episode(episodes: Episode | Iterable[Episode]) -> Iterable[Episode]:
    for episode in episodes if isinstance(episodes, Iterable) else [episodes]:
        if not isinstance(episode, Episode):
            raise Error(f"a TorchDataset takes a run or episodes, as from db.run or db.episodes, not {episodes!r:.80}.")
        episode._use_latest_snapshot()
        yield episode


def _nested_rows(parts: dict[Keys, Any]) -> Iterable[Any]:
    """A column's value for each item, from its fields' values for each item."""
    if () in parts:
        return parts[()]
    return (nested(dict(zip(parts, row, strict=True))) for row in zip(*parts.values(), strict=True))
