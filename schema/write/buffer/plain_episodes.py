"""Gathers the finished episodes of plain environments, and cuts them together as those of a simulator are."""

import collections
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...layout import EPISODE_ROW
from ..episode_buffer import EpisodeBuffer
from ..shard_writer import ShardBatch, ShardWriter
from .batches import Partial, Rows
from .column import Column
from .cut import Episodes, cut
from .plain_rows import PlainRows, split_decisions

_EPISODE_BYTES = 400  # Roughly what an episode takes apart from its rows.
_RowTypes = tuple[np.dtype, tuple[int, ...], np.dtype]  # Of an observation, its shape, and of a decision.


class PlainEpisodes:
    """Finished episodes whose steps are all in `PlainRows`. `size` estimates their bytes."""

    def __init__(self, gamma: float) -> None:
        self.size = 0
        self._gamma = gamma
        self._by_types: dict[_RowTypes, list[EpisodeBuffer]] = collections.defaultdict(list)

    def add(self, buffer: EpisodeBuffer, rows: PlainRows) -> None:
        assert rows.decision_dtype is not None
        self._by_types[rows.dtype, rows.shape, rows.decision_dtype].append(buffer)
        buffer.finalized = True
        self.size += buffer.length * (len(rows.observations[0]) + len(rows.decisions[0]) + 8) + _EPISODE_BYTES

    def move_into(self, shard: ShardWriter) -> None:
        for types, buffers in list(self._by_types.items()):
            shard.add_batch(self._cut(buffers, *types))
            del self._by_types[types]
        self.size = 0

    def _cut(
        self, buffers: list[EpisodeBuffer], dtype: np.dtype, shape: tuple[int, ...], decision_dtype: np.dtype
    ) -> ShardBatch:
        rows = _each("plain_rows", buffers)
        table = np.zeros(len(buffers), EPISODE_ROW)
        table["episode"], table["length"] = _each("number", buffers), _each("length", buffers)
        table["terminated"], table["truncated"] = _each("terminated", rows), _each("truncated", rows)
        table["seed"] = np.array([buffer.seed or 0 for buffer in buffers], np.uint64)
        table["has_seed"] = [buffer.seed is not None for buffer in buffers]
        counts = table["length"] + 1
        starts = counts.cumsum() - counts
        is_step = np.ones(counts.sum(), bool)
        is_step[starts] = False
        actions, outputs = split_decisions(_joined(_each("decisions", rows)), decision_dtype)
        values: dict[str, Rows] = {
            "observation": np.frombuffer(_joined(_each("observations", rows)), dtype).reshape(-1, *shape),
            "action": Partial(actions, is_step),
            "reward": Partial(np.frombuffer(b"".join(_each("rewards", rows))), is_step),
            "outputs": Partial(outputs, is_step),
            "info": {},
            "reset_info": {},
        }
        columns = {("", name): Column() for name in values}
        for (_, name), column in columns.items():
            column.write(slice(0, len(is_step)), values[name])
        return cut(columns, [""], Episodes(table, np.arange(len(is_step)), starts, 1), self._gamma)


def _each(attribute: str, items: Iterable[object]) -> list[Any]:
    return list(map(operator.attrgetter(attribute), items))


def _joined(episodes: Iterable[list[bytes]]) -> bytes:
    return b"".join(map(b"".join, episodes))
