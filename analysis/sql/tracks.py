"""Reads a column of many tracks at once, whatever their layouts. A track is one agent's part of one episode.

Sparse info keys give nearly every episode a layout of its own, and each agent has its own arrays. Joining them here
gives a few large reads, where there would otherwise be some for each layout.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...schema.layout import ABSENT, MAX_ITEMS, Layout, Node
from ...schema.read.decode import item_counts
from ...schema.read.shard import Shard, ranges
from .types import MAX_FIELDS

Nodes = Mapping[int, Node]  # A column's node in each group of tracks that has the column.
Counts = NDArray[np.int64]  # A number of rows for each track.
RowType = tuple[np.dtype, tuple[int, ...]]


class JoinedTracks:
    """Tracks of one shard, as a `decode.Source` for the nodes that `join` returns.

    Tracks of one agent and one layout form a group. `layouts` has an item for each group. `groups` and `first_offsets`
    have one for each track: its group, and its episode's first row of the shard's offsets.
    """

    def __init__(self, shard: Shard, layouts: Sequence[Layout], groups: Counts, first_offsets: Counts) -> None:
        self._shard = shard
        self._layouts = layouts
        self._groups = groups
        self._first_offsets = first_offsets
        # Each array's row type, and what reads it. So a column's fields are read only if they are asked for.
        self._arrays: list[tuple[RowType, Callable[[], np.ndarray]]] = []

    def whole(self, array: Any) -> np.ndarray:
        return self._arrays[array][1]()

    def read(self, array: int, start: int, stop: int) -> np.ndarray:
        rows = self.whole(array)
        with self._shard.checked:
            if stop > len(rows):
                raise ValueError("a column is short of rows")
        return rows[start:stop]

    def row_type(self, array: int) -> RowType:
        return self._arrays[array][0]

    def items_before(self, array: int, row: int, member: int | None = None) -> int:
        return int(item_counts(self.read(array, 0, row), member).sum())

    def join(self, nodes: Nodes, counts: Counts) -> Node:
        """One node for a column's rows in all the tracks. It is absent in the groups that `nodes` lacks."""
        # For each form that a row can take: each group's node of that form, and its position in the group's choice.
        forms: dict[Hashable, dict[int, tuple[Node, int]]] = collections.defaultdict(dict)
        choices = {}
        for group, node in nodes.items():
            node = node.children[0] if node.kind == "whole" else node
            if node.kind == "choice":
                choices[group] = node.values
            for position, member in enumerate(node.children if node.kind == "choice" else (node,)):
                if member.kind != "absent" and member.keys != ():
                    form = self._form(group, member)
                    while group in (alike := forms[form]):  # One choice may have two members of one form.
                        form = (form,)
                    alike[group] = member, position
        if not forms:
            return ABSENT
        first = next(iter(forms.values()))
        if len(forms) == 1 and not choices and (len(first) == len(self._layouts) or self._covers(first, counts)):
            return self._join_alike({group: node for group, (node, _) in first.items()}, counts)

        # Only the tracks that have the column are looked at, since with ever-new keys they are very few.
        tracks = np.flatnonzero(self._by_group(dict.fromkeys(nodes, 0))[self._groups] == 0)
        rows = ranges((np.cumsum(counts) - counts)[tracks], counts[tracks])
        track_of_row = np.repeat(tracks, counts[tracks])
        group_of_row = self._groups[track_of_row]
        stored = np.zeros(len(track_of_row), np.int64)
        if choices:
            stored[self._by_group(choices)[group_of_row] >= 0] = self._gather(choices, counts)
        which, members = np.full(counts.sum(), -1, np.int16), []
        for number, form_nodes in enumerate(forms.values()):
            positions = self._by_group({group: position for group, (_, position) in form_nodes.items()})
            chosen = (stored == positions[group_of_row]) & (stored >= 0)
            which[rows[chosen]] = number
            member_counts = np.bincount(track_of_row[chosen], minlength=len(counts))
            member_nodes = {group: node for group, (node, _) in form_nodes.items()}
            members.append(self._join_alike(member_nodes, member_counts))
        return Node("choice", self._add(which), children=tuple(members))

    def _covers(self, groups: Mapping[int, object], counts: Counts) -> bool:
        """Whether every track that has rows is in one of these groups."""
        return not counts[self._by_group(dict.fromkeys(groups, 0))[self._groups] < 0].any()

    def _form(self, group: int, node: Node) -> Hashable:
        """What nodes must share for their rows to be joined. Dicts are joined key by key."""
        if node.kind == "dict":
            return node.kind
        if node.kind == "whole":
            return self._form(group, node.children[0])
        names = self._layouts[group].arrays
        if node.kind == "array" and node.values is not None:
            return self._shard.row_type(names[node.values])
        row_types = [self._shard.row_type(names[array]) for array in (node.values, node.sizes) if array is not None]
        return node.kind, node.keys, *row_types, *(self._form(group, child) for child in node.children)

    def _join_alike(self, nodes: Nodes, counts: Counts) -> Node:
        """As `join`, for nodes of one form that have a value in every row."""
        group, first = next(iter(nodes.items()))
        if first.kind in ("dict", "tuple"):
            fields: dict[str | int, dict[int, Node]] = collections.defaultdict(dict)
            for group, node in nodes.items():
                for key, child in node.fields().items():
                    fields[key][group] = child
            if len(fields) > max(MAX_FIELDS, *(len(node.children) for node in nodes.values())):
                return ABSENT  # SQL leaves it out.
            children = tuple(self.join(field, counts) for field in fields.values())
            return first._replace(keys=tuple(fields) if first.keys else None, children=children)
        if first.sizes is not None:
            sizes = self._gather({group: node.sizes for group, node in nodes.items()}, counts)
            with self._shard.checked:
                items = (sizes if sizes.ndim == 2 else sizes[:, None]).cumprod(axis=1, dtype=float)
                # The bytes of text are bounded by their dataset, which may be compressed.
                most = np.inf if first.kind in ("text", "bytes") else max(MAX_ITEMS, self._shard.unpacked_size)
                if sizes.dtype.kind != "i" or (sizes < 0).any() or items.max(axis=1).sum() > most:
                    raise ValueError("a column declares more items than the file can hold")
            ends = np.concatenate([[0], np.cumsum(items[:, -1].astype(np.int64))])[np.cumsum(counts)]
            first, counts = first._replace(sizes=self._add(sizes)), np.diff(ends, prepend=0)
        if first.values is None:
            items_node = self.join({group: node.children[0] for group, node in nodes.items()}, counts)
            return first._replace(children=(items_node,))
        arrays = {group: node.values for group, node in nodes.items()}
        read = functools.partial(JoinedTracks._gather, weakref.proxy(self), arrays, counts)  # A cycle would hold files.
        row_type = self._shard.row_type(self._layouts[group].arrays[first.values])
        self._arrays.append((row_type, functools.cache(read)))
        return first._replace(values=len(self._arrays) - 1)

    def _gather(self, arrays: Mapping[int, int | None], counts: Counts) -> np.ndarray:
        """The rows of one array of each of some groups, track after track. Each dataset is read once."""
        names = {group: self._layouts[group].arrays[array] for group, array in arrays.items() if array is not None}
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names.values()))}
        dataset_of = self._by_group({group: numbers[name] for group, name in names.items()})[self._groups]
        tracks = np.flatnonzero((dataset_of >= 0) & (counts > 0))
        if not len(tracks):
            dtype, shape = self._shard.row_type(next(iter(numbers)))
            return np.empty((0, *shape), dtype)
        datasets = [self._shard.dataset(name) for name in numbers]
        dataset_of, counts = dataset_of[tracks], counts[tracks]
        with self._shard.checked:
            offsets = self._first_offsets[tracks] + self._by_group(arrays)[self._groups[tracks]]
            starts, stops = self._shard.offsets[offsets].T
            available = np.array([dataset.rows for dataset in datasets])
            if (stops - starts < counts).any() or (np.bincount(dataset_of, counts, len(datasets)) > available).any():
                raise ValueError(f"{datasets[0].name} is short of rows")
            if len(datasets) == 1 and (starts[1:] == starts[:-1] + counts[:-1]).all():
                return datasets[0].read(int(starts[0]), int(starts[0] + counts.sum()))
            rows = np.empty((counts.sum(), *datasets[0].shape), datasets[0].dtype)
            targets = np.cumsum(counts) - counts
            order = np.argsort(dataset_of, kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(dataset_of[order])) + 1):
                low, high = int(starts[own].min()), int((starts[own] + counts[own]).max())
                dataset = datasets[dataset_of[own[0]]]
                if high - low > counts[own].sum() + len(own) * dataset.chunk_rows:  # They lie far apart.
                    for start, target, count in np.column_stack([starts[own], targets[own], counts[own]]).tolist():
                        rows[target : target + count] = dataset.read(start, start + count)
                    continue
                span = dataset.read(low, high)
                rows[ranges(targets[own], counts[own])] = span[ranges(starts[own] - low, counts[own])]
            return rows

    def _by_group(self, values: Mapping[int, int | None]) -> Counts:
        """An array with each group's value, and -1 for the other groups."""
        array = np.full(len(self._layouts), -1)
        array[list(values)] = list(values.values())
        return array

    def _add(self, array: np.ndarray) -> int:
        self._arrays.append(((array.dtype, array.shape[1:]), lambda: array))
        return len(self._arrays) - 1
