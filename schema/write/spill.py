"""Holds the rows of open episodes. A block's rows are sorted by episode, so an episode's piece of it is one read."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..read.shard import ranges
from .log import Batch
from .scratch import Scratch
from .signature import Field, Leaf, Signature
from .wide import WideRows

_MEMORY = 8 << 20  # Short episodes end while their rows are still here.
_LARGE_PIECE = 1 << 18  # Such pieces are copied one at a time, which saves joining them.
# An episode's rows in one segment. `first` is the first one's tick.
PIECE = np.dtype([(name, np.int64) for name in ("episode", "segment", "start", "count", "first")])


class Table(NamedTuple):
    """Some of the rows of batches that share a signature: those at `rows`, counted over all the batches.

    `owners` and `ticks` have an item for each of those, and `leaves` the pieces of each leaf, a batch at a time.
    """

    signature: Signature
    owners: np.ndarray
    ticks: np.ndarray
    rows: np.ndarray
    leaves: list[Sequence[Any]]

    def some(self, index: np.ndarray) -> "Table":
        return self._replace(owners=self.owners[index], ticks=self.ticks[index], rows=self.rows[index])

    def pieces(self, position: int) -> list[np.ndarray]:
        """A leaf on the rows of each batch."""
        _, dtype, shape, _, _ = self.signature.leaves[position]
        return [
            np.frombuffer(b"".join(piece), dtype).reshape(len(piece), *shape)
            if type(piece) is list and type(piece[0]) is bytes
            else np.asarray(piece, dtype)
            for piece in self.leaves[position]
        ]

    def leaf(self, position: int) -> np.ndarray:
        """A leaf on the rows of all the batches."""
        return joined(self.pieces(position))

    def copy_leaf(self, position: int, target: np.ndarray, places: np.ndarray | slice) -> None:
        """Put a leaf's rows at these places of an array whose items are as many bytes."""
        pieces = self.pieces(position)
        if pieces[0].nbytes < _LARGE_PIECE:
            target[places] = joined(pieces).reshape(-1).view(target.dtype).take(self.rows)
            return
        place_of_row = np.full(sum(map(len, pieces)), -1)
        place_of_row[self.rows] = np.arange(len(target))[places]
        for piece, own in zip(pieces, np.split(place_of_row, np.cumsum(list(map(len, pieces)))), strict=False):
            used = slice(None) if own.min() >= 0 else np.flatnonzero(own >= 0)
            target[own[used]] = piece.reshape(-1).view(target.dtype)[used]

    def part(self, fields: Mapping[Field, Field], present: Mapping[int, bool]) -> "Table":
        signature, kept = self.signature.part(fields, present)
        return self._replace(signature=signature, leaves=[self.leaves[position] for position in kept])

    def resolved(self) -> Iterator["Table"]:
        """A table without optional values for each combination of those that the rows have."""
        optional = [position for position, leaf in enumerate(self.signature.leaves) if leaf.is_presence]
        if not optional:
            yield self
            return
        present = np.column_stack([self.leaf(position).take(self.rows) for position in optional])
        packed = np.packbits(present, axis=1)
        order = np.lexsort(packed.T)
        for index in np.split(order, np.flatnonzero(np.diff(packed[order], axis=0).any(axis=1)) + 1):
            pattern = dict(zip(optional, present[index[0]].tolist(), strict=True))
            yield self.some(index).part({field: field for field in self.signature.columns}, pattern)


def tables_of(batches: Iterable[Batch]) -> Iterator[Table]:
    """Join the batches that share a signature. Where they have no owners, those are all 0."""
    by_signature: dict[Signature, list[Batch]] = {}
    for batch in batches:
        by_signature.setdefault(batch.signature, []).append(batch)
    for signature, group in by_signature.items():
        counts = np.array([len(batch.ticks) for batch in group])
        if all(type(batch.ticks) is range for batch in group):
            ticks = ranges(np.array([batch.ticks[0] for batch in group]), counts)
        else:
            ticks = np.concatenate([np.asarray(batch.ticks, np.int64) for batch in group])
        if all(isinstance(batch.owners, int | None) for batch in group):
            owners = np.repeat([batch.owners or 0 for batch in group], counts)
        else:
            owners = np.concatenate([np.full(len(batch.ticks), batch.owners, np.int64) for batch in group])
        leaves = list(zip(*(batch.leaves for batch in group), strict=True))
        yield Table(signature, owners, ticks, np.arange(len(ticks)), leaves)  # type: ignore[arg-type]


class Segment:
    """One block's records of one signature, by episode and then by tick."""

    def __init__(
        self,
        signature: Signature,
        block: int,
        owners: np.ndarray,
        counts: np.ndarray,
        records: np.ndarray,
        scratch: Scratch,
    ) -> None:
        self.signature, self.block, self.owners = signature, block, owners
        self.edges = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        self.firsts = records["tick"].take(self.edges[:-1])
        self.is_live = np.ones(len(owners), bool)
        self.live_rows = len(records)
        self._blob = scratch.keep(records.view(np.uint8))

    def read(self, starts: np.ndarray, counts: np.ndarray, into: np.ndarray) -> None:
        """Copy stretches of records to the start of an array whose items are as many bytes."""
        rows = ranges(starts, counts)
        self._blob.mapped(into.dtype).take(rows, out=into[: len(rows)], mode="clip")  # Another mode would copy twice.

    def live_records(self) -> np.ndarray:
        records = np.empty(self.live_rows, f"V{self.signature.record.itemsize}")
        self.read(self.edges[:-1][self.is_live], np.diff(self.edges)[self.is_live], records)
        return records.view(self.signature.record)


class Spill:
    """The segments that still have rows of an episode that is not assembled."""

    def __init__(self, folder: Path | None) -> None:
        self.scratch = Scratch(folder, _MEMORY)
        self.wide = WideRows(folder, self.scratch)
        self.segments: list[Segment] = []
        self._blocks = itertools.count()

    def add(self, tables: Iterable[Table]) -> None:
        """Add a block's rows. Those whose owner is below 0 are left out."""
        by_signature: dict[Signature, list[Table]] = {}
        for table in tables:
            if len(table.rows) and table.owners.min() < 0:
                table = table.some(np.flatnonzero(table.owners >= 0))
            if len(table.rows):
                for resolved in table.resolved():
                    by_signature.setdefault(resolved.signature, []).append(resolved)
        block = next(self._blocks)
        wide_rows: dict[tuple[int, Leaf], list[_WideRow]] = {}
        for signature, group in by_signature.items():
            owners, records = _sorted_records(signature, group, wide_rows)
            edges = np.concatenate([[0], np.flatnonzero(owners[1:] != owners[:-1]) + 1, [len(owners)]])
            self.segments.append(Segment(signature, block, owners[edges[:-1]], np.diff(edges), records, self.scratch))
        for (owner, leaf), rows in wide_rows.items():
            rows.sort(key=operator.itemgetter(0))
            first = self.wide.add(owner, leaf, [row[1] for row in rows])
            for number, (_, _, numbers, position) in enumerate(rows, first):
                numbers[position] = number

    def take(self, ids: np.ndarray) -> tuple[np.ndarray, list[Segment]]:
        """The pieces of these episodes, by episode and then by tick, and the segments that they refer to.

        `ids` ascend, and a piece's `episode` is a position in them. The caller is then the last to use these rows.
        """
        pieces = [np.empty(0, PIECE)]
        segments: list[Segment] = []
        for segment in self.segments:
            low, high = ids.searchsorted((segment.owners[0], segment.owners[-1] + 1)).tolist()
            at = segment.owners.searchsorted(ids[low:high])
            if len(found := np.flatnonzero(segment.owners.take(at) == ids[low:high])):
                at, own = at[found], np.empty(len(found), PIECE)
                own["episode"], own["segment"], own["first"] = found + low, len(segments), segment.firsts[at]
                own["start"], own["count"] = segment.edges[at], segment.edges[at + 1] - segment.edges[at]
                segment.is_live[at] = False
                segment.live_rows -= int(own["count"].sum())
                pieces.append(own)
                segments.append(segment)
        self.segments = [self._compacted(segment) for segment in self.segments if segment.live_rows]
        every = np.concatenate([own.view(f"V{PIECE.itemsize}") for own in pieces]).view(PIECE)
        return every.take(order_by(every["episode"], every["first"])) if len(every) else every, segments

    def _compacted(self, segment: Segment) -> Segment:
        """Copy the rows that are left of a segment once they are few, so that a long episode keeps only its own."""
        if 8 * segment.live_rows > segment.edges[-1]:
            return segment
        live = np.flatnonzero(segment.is_live)
        counts = np.diff(segment.edges)[live]
        records = segment.live_records()
        self.scratch.tidy()
        return Segment(segment.signature, segment.block, segment.owners[live], counts, records, self.scratch)


# A wide row's tick and bytes, and where its number in its stream is to be written.
_WideRow = tuple[int, Any, np.ndarray, int]


def _sorted_records(
    signature: Signature, tables: list[Table], wide_rows: dict[tuple[int, Leaf], list[_WideRow]]
) -> tuple[np.ndarray, np.ndarray]:
    """The tables' owners and records, by owner and then by tick. Their wide rows go into `wide_rows`."""
    owners, ticks = (joined(parts) for parts in zip(*((one.owners, one.ticks) for one in tables), strict=True))
    records, places = np.empty(len(owners), signature.record), None
    if not ((owners[1:] > owners[:-1]) | ((owners[1:] == owners[:-1]) & (ticks[1:] > ticks[:-1]))).all():
        order, places = order_by(owners, ticks), np.empty(len(owners), np.intp)
        owners, ticks, places[order] = owners.take(order), ticks.take(order), np.arange(len(order))
    records["tick"], done = ticks, 0
    for table in tables:
        own = slice(done, done := done + len(table.rows))
        at = own if places is None else places[own]
        for position, leaf in enumerate(signature.leaves):
            if leaf.is_wide:
                pieces = (piece if type(piece) is list else np.asarray(piece) for piece in table.leaves[position])
                values, numbers = list(itertools.chain(*pieces)), records[str(position)]
                columns = owners[at], ticks[at], table.rows, np.arange(len(owners))[at]
                for owner, tick, row, place in zip(*map(np.ndarray.tolist, columns), strict=True):
                    wide_rows.setdefault((owner, leaf), []).append((tick, values[row], numbers, place))
            elif leaf.nbytes:
                table.copy_leaf(position, records[str(position)], at)
    return owners, records


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def order_by(owners: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """The order by owner and then by tick. It is quick for a few stretches that are in order already."""
    ticks = ticks - ticks.min()
    return ((owners - owners.min()) * (ticks.max() + 1) + ticks).argsort(kind="stable")
