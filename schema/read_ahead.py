"""Reads a column of several episodes at once, for a caller that goes through a run's episodes in order.

Finding and decoding a short episode's rows costs far more than the rows themselves, and about as much for hundreds.
"""

from typing import Any

import numpy as np

from .columns import Columns
from .read import rearrange
from .storage.snapshot import Snapshot

_MIN_STREAK = 4
_MAX_EPISODES = 1024
_MAX_BYTES = 1 << 22


class ReadAhead:
    """One column of one agent in a run. Each episode's rows are given out once, so the caller may change them."""

    def __init__(self) -> None:
        self._next = self._streak = 0  # The position that would come next, and how many came in order before it.
        self._ready: dict[int, Any] = {}

    def take(self, run: Snapshot, position: int, agent: str | None, column: str) -> Any:
        """The column of the finished episode at `position`, or None if it has to be read on its own."""
        if position == self._next - 1:
            return None
        if position != self._next:
            self._streak, self._ready = 0, {}
        self._next, self._streak = position + 1, self._streak + 1
        if position not in self._ready and self._streak > _MIN_STREAK:
            self._read(run, position, agent, column)
        return self._ready.pop(position, None)

    def _read(self, run: Snapshot, first: int, agent: str | None, column: str) -> None:
        """Look as far ahead as the caller has come, and read the episodes that are stored as the first is."""
        window = slice(first, first + min(self._streak, _MAX_EPISODES))
        keys = [
            one[field][window] for one in (run.finished.places, *run.added.values()) for field in ("file", "layout")
        ]
        positions = first + np.flatnonzero(np.all([key == key[0] for key in keys], axis=0))
        columns = Columns(run, positions, agent)
        if not columns.has(column):
            return
        stored = columns.find(column) or columns.find(column.removeprefix("next_")) or columns.stored["action"]
        # Whether rows of several types are masked depends on which episodes are read together.
        is_mixed = any(node.kind == "choice" and len(node.children) > 1 for node in stored.node.walk())
        if is_mixed or stored.size() > _MAX_BYTES:
            self._streak //= 4
            return
        edges = [0, *columns.counts(column).cumsum().tolist()]
        pieces = rearrange.cut(columns.read(column, 0, edges[-1]), edges)
        self._ready.update(zip(positions.tolist(), pieces, strict=True))
