"""Turns finished episodes of the buffer into a shard's arrays, with no Python call for each episode or step.

The result equals what a `Track` makes of the same values, digests included.
"""

import functools
import hashlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...layout import ABSENT, EPISODE_ROW, NO_RETURN, TRACK_ROW, Node
from ...read.shard import ranges
from ..column_buffer import max_plain_rows
from ..episode_arrays import ArrayKey, ColumnNodes, ColumnPath
from ..episode_buffer import DIGEST_PREFIX, digest_array_header
from ..shard_writer import ShardBatch
from ..spill_file import block_checksums
from ..track import STEP_MARKS
from .column import IRREGULAR, VARIANT_BITS, VARIANT_MASK, Column, Variant

# The buffer's columns, by agent and name. `outputs` is a dict of the policy's outputs, and `frame` has the agent "".
_BufferColumns = Mapping[tuple[str, str], Column]
STEP_COLUMNS = ("action", "reward", "info", "outputs")
_NEVER = np.iinfo(np.int64).max


class Selection:
    """Some rows of each of several episodes: `counts[i]` of them, listed in `order` from `starts[i]` on."""

    def __init__(self, order: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
        self._order = order
        self._starts = starts
        self.counts = counts

    @functools.cached_property
    def index(self) -> np.ndarray:
        """The rows' positions in the buffer, episode after episode."""
        return self._order.take(ranges(self._starts, self.counts)).astype(np.intp, copy=False)

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """Where each episode starts in `index`."""
        return self.counts.cumsum() - self.counts


class Episodes(NamedTuple):
    """Whole episodes in the buffer: their rows of the `episodes` table, and where their values are."""

    table: np.ndarray
    order: np.ndarray  # The buffer's rows, by episode and then by time.
    starts: np.ndarray  # Of each episode in `order`.
    first_step: int  # Which of an episode's rows holds its first action: 0 or 1.

    def some(self, index: np.ndarray) -> "Episodes":
        return self._replace(table=self.table[index], starts=self.starts[index])

    def selections(self) -> dict[str, Selection]:
        """The rows that each column uses."""
        lengths = self.table["length"]
        states = Selection(self.order, self.starts, lengths + 1)
        steps = Selection(self.order, self.starts + self.first_step, lengths)
        resets = Selection(self.order, self.starts, np.ones_like(lengths))
        by_name = dict.fromkeys(STEP_COLUMNS, steps)
        return {"observation": states, "frame": states, "reset_info": resets, **by_name}


class _Survey:
    """Finds what sets the layouts of some episodes apart, and which of them need a `Track`."""

    def __init__(self, count: int) -> None:
        self.traits: list[np.ndarray] = []  # Each has a row for each episode.
        self.irregular = np.zeros(count, bool)

    def visit(self, column: Column, rows: Selection, used: np.ndarray, name: str) -> None:
        """Look at a column. `used` marks at least the buffer's rows that `rows` lists."""
        variant = column.only_variant(used)
        if variant is None:
            self._visit_varied(column, rows, None, name)
        elif not _is_plain(variant, name):
            self.irregular[:] = True
        elif all(field.only_variant(used) for field in variant.fields.values()):
            for field in variant.fields.values():
                self.visit(field, rows, used, "")
        else:
            self._visit_fields(variant, rows, None)

    def _visit_varied(self, column: Column, rows: Selection, within: np.ndarray | None, name: str) -> None:
        """Look at a column that may differ between rows. `within` marks those on which its dict or tuple is present."""
        if not column.variants:
            return
        numbers = (column.cells(rows.index) & VARIANT_MASK).astype(np.uint8)
        bits = np.left_shift(np.uint8(1), numbers)
        seen = np.bitwise_or.reduceat(bits if within is None else bits * within, rows.edges)
        self.traits.append(seen[:, None])
        variants = seen >> 1
        self.irregular |= variants & (variants - 1) > 0
        for variant in column.variants.values():
            if not _is_plain(variant, name):
                self.irregular |= seen & (1 << variant.number) > 0
            elif variant.fields:
                self._visit_fields(variant, rows, numbers == variant.number)

    def _visit_fields(self, variant: Variant, rows: Selection, within: np.ndarray | None) -> None:
        for field in variant.fields.values():
            self._visit_varied(field, rows, within, "")
        if isinstance(variant.example, dict) and len(variant.fields) > 1:
            firsts = np.column_stack([_first_appearance(field, rows) for field in variant.fields.values()])
            self.traits.append(firsts.argsort(axis=1, kind="stable").astype(np.uint16).view(np.uint8))


def _first_appearance(field: Column, rows: Selection) -> np.ndarray:
    """For each episode, a number that sorts a dict's keys by their first row, and then by their place in it."""
    cells = field.cells(rows.index)
    moments = np.arange(len(cells)) << 16 | cells >> VARIANT_BITS
    return np.minimum.reduceat(np.where(cells > 0, moments, _NEVER), rows.edges)


def _is_plain(variant: Variant, name: str) -> bool:
    """Whether a variant of the column `name`, or with "" of a field, can be cut without a `Track`."""
    if variant.number == IRREGULAR or name == "frame":
        return False
    values = variant.values
    if values is None:
        return True
    return values.ndim == 1 if name == "reward" else max_plain_rows(values.dtype, values.shape[1:]) > 0


def group_by_layout(
    columns: _BufferColumns, episodes: Episodes, used: Mapping[str, np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """The positions of the episodes that share each layout, and of those that need a `Track`."""
    survey, selections = _Survey(len(episodes.table)), episodes.selections()
    for (_, name), column in columns.items():
        if column.variants:
            survey.visit(column, selections[name], used[name], name)
    regular = np.flatnonzero(~survey.irregular)
    groups = [regular] if len(regular) else []
    if survey.traits and groups:
        traits = np.ascontiguousarray(np.hstack(survey.traits)[regular])
        _, kinds, sizes = np.unique(traits.view(f"V{traits.shape[1]}")[:, 0], return_inverse=True, return_counts=True)
        groups = np.split(regular[kinds.argsort(kind="stable")], sizes.cumsum()[:-1])
    return groups, np.flatnonzero(survey.irregular)


class _Arrays:
    """The arrays of episodes that share a layout, joined. The first episode shows what the layout is."""

    def __init__(self) -> None:
        self.keys: list[ArrayKey] = []
        self.values: list[np.ndarray] = []
        self.counts: list[np.ndarray] = []

    def add(self, path: ColumnPath, values: np.ndarray, counts: np.ndarray) -> int:
        self.keys.append(ArrayKey(path, values.dtype, values.shape[1:]))
        self.values.append(values)
        self.counts.append(counts)
        return len(self.keys) - 1

    def node(self, path: ColumnPath, column: Column, index: np.ndarray, counts: np.ndarray) -> Node:
        """Add the arrays of a column, and return the tree that says how to read them."""
        numbers = column.cells(index[: counts[0]]) & VARIANT_MASK
        if not numbers.any():
            return ABSENT
        variant = column.variant(numbers.max())
        if numbers.all():
            return self._variant_node(path, variant, index, counts)
        present = column.cells(index) > 0
        which = self.add((*path, "which"), present.view(np.int8) - np.int8(1), counts)
        counts = np.add.reduceat(present, counts.cumsum() - counts, dtype=np.int64)
        return Node("choice", which, None, None, (self._variant_node(path, variant, index[present], counts),))

    def _variant_node(self, path: ColumnPath, variant: Variant, index: np.ndarray, counts: np.ndarray) -> Node:
        if variant.values is not None:
            return Node("array", self.add(path, variant.values.take(index, axis=0), counts))
        is_dict = isinstance(variant.example, dict)
        keys = tuple(variant.keys_on(index[: counts[0]]) if is_dict else variant.fields)
        names = keys if is_dict else getattr(variant.example, "_fields", None)
        children = [
            self.node((*path, str(name)), variant.fields[key], index, counts)
            for key, name in zip(keys, names or keys, strict=True)
        ]
        return Node("dict" if is_dict else "tuple", None, None, names, tuple(children))


def cut(columns: _BufferColumns, agents: Sequence[str], episodes: Episodes, gamma: float) -> ShardBatch:
    """Episodes that share a layout, as a shard takes them."""
    table, selections, arrays = episodes.table, episodes.selections(), _Arrays()
    lengths = selections["action"].counts
    steps = ranges(np.zeros_like(lengths), lengths)
    owners = np.repeat(np.arange(len(table)), lengths)
    discounts = np.multiply.accumulate(np.r_[1.0, np.full(lengths.max() - 1, float(gamma))]).take(steps)
    tracks = np.zeros((len(table), len(agents)), TRACK_ROW)
    agent_nodes: list[tuple[str, ColumnNodes]] = []
    for agent, track in zip(agents, tracks.T, strict=True):
        nodes = {}
        for name in ("observation", "action", "reward", "info", "reset_info"):
            rows = selections[name]
            nodes[name] = arrays.node((agent, name), columns[agent, name], rows.index, rows.counts)
            if name == "reward" and nodes[name] == ABSENT:
                del nodes[name]
                arrays.add((agent, STEP_MARKS), np.zeros(len(steps), np.uint8), lengths)
                track["total_reward"] = track["discounted_return"] = NO_RETURN
            elif name == "reward":
                # `bincount` adds in order, as a plain loop does, so that both agree to the last bit.
                track["total_reward"] = np.bincount(owners, arrays.values[-1])
                with np.errstate(all="ignore"):
                    track["discounted_return"] = np.bincount(owners, discounts * arrays.values[-1])
        if agent:
            nodes["t"] = Node("array", arrays.add((agent, "t"), steps.astype(np.int64, copy=False), lengths))
        outputs = arrays.node((agent,), columns[agent, "outputs"], selections["outputs"].index, lengths)
        agent_nodes.append((agent, (*nodes.items(), *zip(map(str, outputs.keys or ()), outputs.children, strict=True))))
        for field in ("length", "terminated", "truncated"):
            track[field] = table[field]
    for field in ("total_reward", "discounted_return"):
        # Python's `sum` rounds differently from NumPy's.
        table[field] = list(map(sum, tracks[field].tolist())) if len(agents) > 1 else tracks[field][:, 0]
    table["digest"] = _digests(table, arrays)
    return ShardBatch(table, tracks, tuple(arrays.keys), tuple(agent_nodes), arrays.values, arrays.counts)


def _digests(table: np.ndarray, arrays: _Arrays) -> np.ndarray:
    """The digest that `EpisodeBuffer.finalize` would give each episode."""
    prefixes = np.zeros(len(table), DIGEST_PREFIX)
    for field in DIGEST_PREFIX.names or ():
        prefixes[field] = table[field]
    parts: list[Iterator[bytes | memoryview]] = [iter(prefixes.view(f"V{prefixes.itemsize}").tolist())]
    for (path, dtype, shape), values, counts in zip(arrays.keys, arrays.values, arrays.counts, strict=True):
        data, row_bytes = values.reshape(-1).view(np.uint8).data, values.nbytes // len(values)
        stops = counts.cumsum() * row_bytes
        starts = stops - counts * row_bytes
        parts.append(itertools.repeat(digest_array_header(path[-1], dtype.kind, row_bytes)))
        # Each full block of a long episode counts by its checksum. Rewards count as they are.
        block_rows = max_plain_rows(dtype, shape) + 1
        if path[1:] != ("reward",) and (blocks := counts // block_rows).any():
            block_bytes = block_rows * row_bytes
            block_starts = np.repeat(starts, blocks) + ranges(np.zeros_like(blocks), blocks) * block_bytes
            checksums = block_checksums(_slices(data, block_starts, block_starts + block_bytes))
            ends = blocks.cumsum()
            parts.append(_slices(memoryview(checksums), 4 * (ends - blocks), 4 * ends))
            starts = starts + blocks * block_bytes
        parts.append(_slices(data, starts, stops))
    hashes = map(hashlib.sha256, map(b"".join, zip(*parts, strict=False)))
    digests = np.frombuffer(b"".join(map(operator.methodcaller("digest"), hashes)), np.uint8).reshape(-1, 32)
    return np.frombuffer(digests[:, :16].tobytes().hex().encode(), EPISODE_ROW["digest"])


def _slices(data: memoryview, starts: np.ndarray, stops: np.ndarray) -> Iterator[memoryview]:
    return map(data.__getitem__, map(slice, starts.tolist(), stops.tolist()))
