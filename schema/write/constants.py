"""Encodes values that belong to no episode: a run's constants, and a scene's assets."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import warn
from ..layout import EPISODE_ROW, TRACK_ROW, Layout, Node
from ..read.decode import item_counts
from .checks import Checks
from .gather import Records, Window
from .layouts import Widening, plan_column
from .log import Log
from .shard import ArrayKey, ShardWriter
from .signature import Field
from .spill import Spill, tables_of
from .wide import Stream


class Encoded(NamedTuple):
    """One column in memory, as the `Source` that `decode` reads."""

    node: Node
    keys: list[ArrayKey]
    arrays: list[np.ndarray]

    def read(self, array: int, start: int, stop: int) -> np.ndarray:
        return self.arrays[array][start:stop]

    def whole(self, array: Any) -> np.ndarray:
        return self.arrays[array]

    def row_type(self, array: int) -> tuple[np.dtype, tuple[int, ...]]:
        return self.keys[array].dtype, self.keys[array].shape

    def items_before(self, array: int, row: int, member: int | None = None) -> int:
        return int(item_counts(self.read(array, 0, row), member).sum())


def encode(name: str, values: Sequence[Any], widening: Widening) -> Encoded:
    """The values as the rows of one column, by the same way as an episode's."""
    log, spill = Log(Checks({}, warn, may_conflict=widening == "never"), lambda: None), Spill(None)
    spill.add(tables_of(log.batches(0, range(len(values)), {Field("", name): list(values)}, None)[:-1]))
    streams: dict[Hashable, Stream] = spill.wide.finish([0]).get(0, {})
    segments = sorted(spill.segments, key=lambda segment: segment.firsts[0])
    signatures, first = [segment.signature for segment in segments], np.zeros(1, np.int64)
    records = {i: Records(one.live_records(), first, one.edges[1:]) for i, one in enumerate(segments)}
    plan = plan_column(name, signatures, widening)
    window = Window(signatures, records, 1, lambda _, leaf: streams[leaf])
    arrays = [window.array(key, source)[0] for key, source in zip(plan.keys, plan.sources, strict=True)]
    return Encoded(plan.layout.columns[name], plan.keys, arrays)


def constants_file(constants: Mapping[str, Any]) -> ShardWriter:
    """A file whose one episode of one row holds the constants."""
    encoded, shard, row = encode("constants", [constants], "always"), ShardWriter(), np.zeros(1, EPISODE_ROW)
    layout, row["length"] = Layout((), {"constants": encoded.node}, {}), 1
    datasets = shard.datasets(layout, encoded.keys)
    for dataset, array in zip(datasets, encoded.arrays, strict=True):
        dataset.append(array)
        dataset.end_episode()
    offsets = np.array([(0, len(array)) for array in encoded.arrays], "<i8")
    shard.add(layout, datasets, row, np.empty(0, TRACK_ROW), offsets)
    return shard
