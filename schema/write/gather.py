"""Makes a planned array from the records of some episodes, with no Python call for each episode or step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..read.shard import ranges
from .layouts import Source, Value
from .shard import ArrayKey
from .signature import Leaf, Signature
from .spill import order_by
from .wide import Stream


class Records(NamedTuple):
    """One signature's records, by episode and then by tick. `counts[i]` of them in turn are of `episodes[i]`."""

    rows: np.ndarray
    episodes: np.ndarray
    counts: np.ndarray


class Window:
    """All the records of `count` episodes, or those of some blocks of one. `records` is by position in `signatures`."""

    def __init__(
        self,
        signatures: Sequence[Signature],
        records: Mapping[int, Records],
        count: int,
        stream: Callable[[int, Leaf], Stream],
    ) -> None:
        self._signatures, self._records, self._count, self._stream = signatures, records, count, stream
        self._orders: dict[tuple[int, ...], np.ndarray] = {}

    def array(self, key: ArrayKey, source: Source) -> tuple[np.ndarray, np.ndarray]:
        """An array's rows, by episode and then by tick, and how many each episode has."""
        if source.constants is not None:
            return self._constants(source.values, source.constants)
        by_signature: dict[int, list[Value]] = {}
        for value in source.values:
            if value.signature in self._records:
                by_signature.setdefault(value.signature, []).append(value)
        parts = [self._part(key, source, values) for values in by_signature.values()]
        if not parts:
            return np.empty((0, *key.shape), key.dtype), np.zeros(self._count, np.int64)
        counts = np.zeros(self._count, np.int64)
        for position, (_, sizes) in zip(by_signature, parts, strict=True):
            _, episodes, rows = self._records[position]
            added = rows * sizes if isinstance(sizes, int) else np.add.reduceat(sizes, rows.cumsum() - rows)
            np.add.at(counts, episodes, added)
        if len(parts) == 1:
            return parts[0][0], counts
        items, order = np.concatenate([items for items, _ in parts]), self._order(tuple(by_signature))
        if not all(isinstance(sizes, int) and sizes == 1 for _, sizes in parts):
            lengths = [len(self._records[position].rows) for position in by_signature]
            each = np.concatenate([np.broadcast_to(sizes, n) for (_, sizes), n in zip(parts, lengths, strict=True)])
            order = ranges((each.cumsum() - each)[order], each[order])
        return items.take(order, axis=0), counts

    def _constants(self, values: Sequence[Value], constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        signatures = np.array([value.signature for value in values], np.intp)  # They ascend.
        used = tuple(position for position in dict.fromkeys(signatures.tolist()) if position in self._records)
        if not used:
            return constants[:0], np.zeros(self._count, np.int64)
        of_rows = np.repeat(used, [len(self._records[position].rows) for position in used]).take(self._order(used))
        sizes = np.bincount(signatures)
        episodes = np.concatenate([self._records[position].episodes for position in used])
        is_entry = np.array([value.is_entry for value in values])
        own_rows = np.bincount(signatures, ~is_entry)
        rows = np.concatenate([self._records[position].counts * own_rows[position] for position in used])
        index = (sizes.cumsum() - sizes).take(of_rows)
        index = index if sizes.max() == 1 else ranges(index, sizes.take(of_rows))
        if is_entry.any():
            entries = is_entry.take(index)
            index, replacing = index[~entries], index[entries]
            index[(~entries).cumsum()[entries] - 1] = replacing
        return constants.take(index, axis=0), np.bincount(episodes, rows, self._count).astype(np.int64)

    def _order(self, positions: tuple[int, ...]) -> np.ndarray:
        """The order of these signatures' records, once they are joined, by episode and then by tick."""
        if positions not in self._orders:
            found = [self._records[position] for position in positions]
            ticks = np.concatenate([records.rows["tick"] for records in found])
            episodes = np.concatenate([np.repeat(records.episodes, records.counts) for records in found])
            self._orders[positions] = order_by(episodes, ticks)
        return self._orders[positions]

    def _part(self, key: ArrayKey, source: Source, values: list[Value]) -> tuple[np.ndarray, int | np.ndarray]:
        """What one signature's records give, and how many rows of it each record does."""
        count = len(self._records[values[0].signature].rows)
        if source.how == "times":
            return np.zeros(count, key.dtype), 1
        arrays = [self._leaf(value.signature, value.leaf + (source.how == "sizes")) for value in values]
        if source.how == "sums":
            rows = arrays[0].reshape(count, -1).sum(axis=1, dtype=key.dtype) if arrays[0].ndim > 1 else arrays[0]
            return rows.astype(key.dtype, copy=False), 1
        flat = [array.reshape(count, math.prod(array.shape[1:])).astype(key.dtype, copy=False) for array in arrays]
        joined = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)
        if source.how != "items":
            return joined.reshape(count * len(values), *key.shape), len(values)
        if values[0].form.kind == "array":
            return joined.reshape(-1), joined.shape[1]
        lengths = [self._leaf(value.signature, value.leaf + 1) for value in values]
        is_used = [np.arange(own.shape[1], dtype=np.int32) < n[:, None] for own, n in zip(flat, lengths, strict=True)]
        return joined[np.concatenate(is_used, axis=1)], np.sum(lengths, axis=0)

    def _leaf(self, signature: int, position: int) -> np.ndarray:
        leaf, (rows, episodes, counts) = self._signatures[signature].leaves[position], self._records[signature]
        if not leaf.nbytes:
            return np.empty((len(rows), *leaf.shape), leaf.dtype)
        stored = np.ascontiguousarray(rows[str(position)])
        if not leaf.is_wide:
            return stored.view(leaf.dtype).reshape(len(rows), *leaf.shape)
        pieces = zip(episodes.tolist(), np.split(stored, counts.cumsum()[:-1]), strict=True)
        return np.concatenate([self._stream(episode, leaf).read(numbers) for episode, numbers in pieces])
