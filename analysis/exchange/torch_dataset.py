"""Stored steps as a map-style dataset for torch's DataLoader. It needs no torch itself."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...schema.arguments import whole_number
from ...schema.caching import cached_property
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound, warn
from .fields import Field, Keys, nested
from .step_table import table_of

_CACHE_BYTES = 1 << 28  # In each process. Fields that do not fit, and images, are read item by item.
_PAD = " pad=True keeps every step."


class TorchDataset:
    """An item for each step: a dict of NumPy values by column, which a DataLoader turns into tensors.

    A column with offsets has a row for each, counted from the item's step. None crosses the end of an episode. Each
    agent's steps count as an episode of their own.

    Args:
        episodes: A run, an episode, or any list of episodes, such as `db.episodes` gives.
        columns: Stored columns or fields of them, `next_observation`, `terminated`, `truncated` or `t`. A dict gives
            each its offsets or None, as in `{"observation": [-1, 0], "action": range(16)}`. Steps on which one of them
            is absent are left out, with a `DataWarning`.
        window: Above 1, it gives every column the offsets `range(window)`.
        pad: Keep the steps whose offsets reach outside the episode. Its first or last row then repeats, which
            `NAME_is_pad` marks.
    """

    def __init__(
        self,
        episodes: Episode | Iterable[Episode],
        columns: str | Sequence[str] | Mapping[str, Iterable[int] | None],
        *,
        window: int = 1,
        pad: bool = False,
    ) -> None:
        self._offsets, self._pad = _offsets_of(columns, whole_number("window", window, 1)), bool(pad)
        self._table = table_of(episodes, "a TorchDataset")
        self._columns = {name: self._table.named(name) for name in self._offsets}
        self._fields = list(dict.fromkeys(field for parts in self._columns.values() for field in parts.values()))
        starts, stops = self._segments()
        reach = np.concatenate([[0], *(own for own in self._offsets.values() if own is not None and not pad)])
        self._before, needed = -int(reach.min()), int(np.ptp(reach)) + 1
        fits = stops - starts >= needed
        if not fits.any():
            raise Error(f"no episode has {needed:,} steps in a row with all of these columns.{_PAD * (needed > 1)}")
        left_out = np.setdiff1d(self._table.track_of(starts), self._table.track_of(starts[fits]))
        if len(left_out):
            warn(f"{len(left_out):,} episodes have fewer than {needed:,} steps in a row, and are left out.{_PAD}")
        self._starts, self._stops = starts[fits], stops[fits]
        self._edges = np.concatenate([[0], np.cumsum(self._stops - self._starts - needed + 1)])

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
        steps = self._starts[segments] + self._before + items - self._edges[segments]
        tracks = self._table.track_of(steps)[:, None]
        of_track = self._table.edges[tracks], self._table.edges[tracks + 1]
        of_segment = self._starts[segments, None], self._stops[segments, None]
        columns: dict[str, Iterable[Any]] = {}
        for name, offsets in self._offsets.items():
            wanted = steps[:, None] + (0 if offsets is None else offsets)
            starts, stops = of_segment if any(one.has_gaps for one in self._columns[name].values()) else of_track
            rows = wanted.clip(starts, stops - 1)
            parts = {keys: self._values(field, rows) for keys, field in self._columns[name].items()}
            if offsets is None:
                parts = {
                    keys: [own[0] for own in values] if type(values) is list else values[:, 0]
                    for keys, values in parts.items()
                }
            columns[name] = _nested_rows(parts)
            if self._pad and offsets is not None:
                columns[f"{name}_is_pad"] = rows != wanted
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def __repr__(self) -> str:
        return f"<TorchDataset: {len(self):,} items with {', '.join(self._columns)}>"

    @cached_property
    def _cache(self) -> dict[Field, np.ndarray]:
        """The fields that are kept whole in memory, smallest first."""
        cache, room, steps = {}, _CACHE_BYTES, self._table.step_count
        for field in sorted(self._fields, key=lambda field: field.row_bytes):
            if not (field.wide or field.ragged or field.text) and (room := room - field.row_bytes * steps) >= 0:
                cache[field] = np.empty((steps, *field.shape), field.dtype)
                for start, stop in self._table.blocks(field.row_bytes):
                    cache[field][start:stop] = self._table.values(field, start, stop)
        return cache

    def _values(self, field: Field, steps: np.ndarray) -> Any:
        """A field's rows for each item, from the steps [items, offsets]."""
        if field in self._cache:
            return self._cache[field][steps]
        values: list[Any] = [None] * len(steps)
        # Item by item in stored order, so that each compressed chunk is decompressed once.
        for item in np.argsort(steps[:, 0]).tolist():
            own = sorted(set(wanted := steps[item].tolist()))
            if not field.wide or own[-1] - own[0] < len(own):
                rows = self._table.values(field, own[0], own[-1] + 1)
                rows = rows if wanted == [*range(own[0], own[-1] + 1)] else rows[steps[item] - own[0]]
            else:
                rows = np.concatenate([self._table.values(field, step, step + 1) for step in own])
                rows = rows[np.searchsorted(own, wanted)]
            values[item] = list(rows) if rows.dtype == object else rows
        return values

    def _segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the ranges of consecutive steps that lie in one track and have every field."""
        table = self._table
        with_gaps = [field for field in self._fields if field.has_gaps]
        lacking = np.zeros(table.step_count if with_gaps else 0, bool)
        for field in with_gaps:
            absent = table.absent(field)
            if absent.any():
                warn(f"{field.name!r} is absent on {absent.sum():,} of {table.step_count:,} steps, which are left out.")
            lacking |= absent
        cuts = np.union1d(table.edges, np.flatnonzero(lacking[1:] != lacking[:-1]) + 1)
        whole = ~lacking[cuts[:-1]] if with_gaps else slice(None)
        return cuts[:-1][whole], cuts[1:][whole]


def _offsets_of(columns: Any, window: int) -> dict[str, np.ndarray | None]:
    if not columns:
        raise Error('a TorchDataset needs columns, such as ["observation", "action"].')
    if not isinstance(columns, Mapping):
        columns = dict.fromkeys(
            [columns] if isinstance(columns, str) else columns, range(window) if window > 1 else None
        )
    elif window > 1:
        raise Error("give either a window or each column's offsets.")
    found: dict[str, np.ndarray | None] = {}
    for name, given in columns.items():
        found[name] = own = None if given is None else np.array(list(given) if isinstance(given, Iterable) else [])
        if own is not None and (own.ndim != 1 or own.dtype.kind != "i"):
            raise Error(f"the offsets of {name!r} count steps, as [-1, 0] or range(16) do, and {given!r:.80} does not.")
    return found


def _nested_rows(parts: dict[Keys, Any]) -> Iterable[Any]:
    """A column's value for each item, from its fields' values for each item."""
    if () in parts:
        return parts[()]
    return (nested(dict(zip(parts, row, strict=True))) for row in zip(*parts.values(), strict=True))
