"""Finds a column by its dotted name among the arrays of some episodes, and reads it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .layout import SCENE, Node, row_count
from .read import decode, rearrange
from .read.shard import ShardRows, ranges
from .storage.snapshot import Snapshot

# Columns that are computed from the stored ones when they are read.
COMPUTED_COLUMNS = ("t", "next_observation", "terminated", "truncated")


class StoredColumn(NamedTuple):
    """A column's place in the layout, and the arrays to decode it from."""

    node: Node
    rows: ShardRows

    def size(self) -> int:
        """About the bytes that its rows take once they are read, each as a Python object."""
        size = 0
        for codec, sizes in (node.video for node in self.node.walk() if node.video):
            size += int(np.diff(self.rows.spans(sizes), axis=0).sum()) * math.prod(codec.shape)
        for array in {at for node in self.node.walk() for at in (node.values, node.sizes) if at is not None}:
            (starts, stops), dataset = self.rows.spans(array), self.rows.dataset(array)
            size += int((stops - starts).sum()) * (
                dataset.nbytes // max(1, dataset.rows) + (1 if dataset.compressed else 100)
            )
        return size

    def type(self) -> tuple[str, str]:
        """For display: the type of a column without fields, and the shape of one row."""
        if self.node.kind == "array" and self.node.values is not None:
            dtype, shape = self.rows.row_type(self.node.values)
            return dtype.name, str(shape)
        return (self.node.kind, "()") if self.node.kind in ("text", "bytes", "absent") else ("ragged", "varies")


class Columns:
    """One agent's columns in some episodes that share a file and a layout, with added frames and derived columns.

    `positions` index the run's finished episodes, or its interrupted ones. With `agent=None`, a single-agent episode
    gives all its columns, and a multi-agent one only those that belong to no agent, such as `frame`.
    """

    def __init__(
        self,
        run: Snapshot,
        positions: np.ndarray,
        agent: str | None,
        interrupted: bool = False,
        frames: bool = True,
        with_added: bool = True,
    ) -> None:
        rows = run.rows_at((run.interrupted if interrupted else run.finished).places[positions])
        self.agents = list(rows.layout.agents)
        self.agent = self.agents[0] if agent is None and len(self.agents) == 1 else agent
        self.episodes = rows.episodes
        self.tracks = rows.tracks(self.agent) if self.agent in self.agents and self.agent else rows.episodes
        self.stored = self._columns_in(rows, "", shared=not agent)
        if interrupted or not with_added:  # Frames and derived columns are added only to finished episodes.
            return
        for name, places in run.added.items():
            if places["file"][positions[0]] >= 0 and (frames or name != "frame"):
                prefix = "" if name == "frame" else f"{name}."
                self.stored |= self._columns_in(run.rows_at(places[positions]), prefix, shared=not agent)

    def _columns_in(self, rows: ShardRows, prefix: str, shared: bool) -> dict[str, StoredColumn]:
        """The agent's columns in one file, and with `shared` also those that belong to no agent."""
        nodes = rows.layout.agents.get(self.agent, {}) if self.agent is not None else {}
        nodes = nodes | rows.layout.columns if shared else nodes
        return {prefix + name: StoredColumn(node, rows) for name, node in nodes.items() if name != SCENE}

    def names(self) -> list[str]:
        """The names of the stored top-level columns, without `reset_info`."""
        return [name for name in self.stored if name != "reset_info"]

    def leaves(self) -> Iterable[tuple[str, StoredColumn]]:
        """Each column or field that has no fields of its own, with its dotted name."""
        for name in self.names():
            node, rows = self.stored[name]
            yield from ((path, StoredColumn(leaf, rows)) for path, leaf in decode.leaves(name, node))

    def counts(self, name: str) -> np.ndarray:
        """How many rows the column has in each episode."""
        top = name.partition(".")[0]
        lengths = (self.episodes if top == "frame" else self.tracks)["length"]
        return np.ones_like(lengths) if top == "reset_info" else lengths + row_count(top, 0)

    def find(self, name: str) -> StoredColumn | None:
        """The stored column or field with this dotted name, if there is one."""
        if name in self.stored:
            return self.stored[name]
        for top, (node, rows) in self.stored.items():
            if name.startswith(f"{top}.") and (part := decode.select(node, name[len(top) + 1 :])):
                return StoredColumn(part, rows)
        return None

    def has(self, name: str) -> bool:
        """Whether a column is stored or can be computed."""
        if name.partition(".")[0] == "next_observation":
            name = name.removeprefix("next_")
        return self.find(name) is not None or (name in COMPUTED_COLUMNS and "action" in self.stored)

    def read(self, name: str, start: int, stop: int) -> Any:
        """Rows `start` to `stop` of a column, counted over all the episodes. Check `has(name)` first."""
        if stored := self.find(name):
            return decode.column(stored.node, stored.rows, start, stop)
        lengths = self.tracks["length"]
        if name == "t":
            return ranges(np.zeros_like(lengths), lengths)[start:stop]
        if name in ("terminated", "truncated"):
            flags = np.zeros(lengths.sum(), bool)
            flags[np.cumsum(lengths)[lengths > 0] - 1] = self.tracks[name][lengths > 0]
            return flags[start:stop]
        if len(lengths) == 1:
            return self.read(name.removeprefix("next_"), start + 1, stop + 1)
        observations = self.read(name.removeprefix("next_"), 0, int(lengths.sum()) + len(lengths))
        return rearrange.take(observations, self.step_rows()[start:stop] + 1)

    def step_rows(self) -> np.ndarray:
        """For each step, the row of its observation. They differ because each episode has one more observation."""
        lengths = self.tracks["length"]
        return ranges(np.cumsum(lengths + 1) - (lengths + 1), lengths)
