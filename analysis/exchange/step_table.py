"""Selected episodes as one long table of steps, whose fields can be read a block at a time."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.caching import cached_property
from ...schema.columns import Columns, StoredColumn
from ...schema.episode import Episode, missing_column_error
from ...schema.errors import Error, NotFound, suggest
from ...schema.layout import Node, row_count
from ...schema.read import decode
from ...schema.read.shard import ShardRows, ranges
from ...schema.read.video import Clip
from ...schema.storage.snapshot import Snapshot, group_by_layout
from ...schema.values import common_dtype
from ..sql.annotations import annotation_column, annotation_names
from .fields import Field, Keys, absent_rows, field_of, leaves

# A row of `StepTable.tracks`. `order` is the episode's index in the selection, and `group` indexes `StepTable.groups`.
# `position` is the episode's index in its run's snapshot, where `steps_before` steps come before it.
_TRACK = np.dtype(
    [(name, "i8") for name in ("order", "group", "position", "steps_before", "episode", "length")]
    + [("seed", "u8"), ("has_seed", "?"), ("terminated", "?"), ("truncated", "?")]
)
_BLOCK_BYTES = 1 << 23
_INDEX_BYTES = 32  # What it takes to find one step's row.
_MAX_STEPS_SKIPPED = 4096  # Reading through a gap of this size costs about as much as a second read.
# Fields that follow from the lengths and end flags of the tracks.
_COMPUTED_FIELDS = (
    Field(("t",), np.dtype("i8")),
    Field(("terminated",), np.dtype(bool)),
    Field(("truncated",), np.dtype(bool)),
)

_Reader = Callable[[Node, decode.Source, int, int], np.ndarray]


class TrackGroup(NamedTuple):
    """One agent's tracks in the episodes of a run that have the same layout, and so can be read together."""

    run: Snapshot
    run_name: str
    agent: str
    interrupted: bool
    nodes: dict[Keys, Node]
    fields: dict[Keys, Field]


class StepTable:
    """The steps of some episodes, numbered from 0 with their tracks end to end, in the order of the episodes.

    A track is one agent's steps in one episode. The table holds no open file and no database, so it can be pickled.

    Attributes:
        tracks: A structured array with a row for each track. One without steps is left out.
        edges: The first step of each track, and then the number of steps.
        fields: The stored fields of all tracks, each with a dtype that fits them all.
    """

    def __init__(self, episodes: Iterable[Episode], stand_ins: Mapping[str, str] | None = None) -> None:
        """`stand_ins` names the stored column or field that takes the place of a column, such as "reward"."""
        self.stand_ins = stand_ins or {}
        self.groups: list[TrackGroup] = []
        by_origin = collections.defaultdict(list)
        for order, episode in enumerate(episodes):
            snapshot, position = episode._location
            key = snapshot, episode.run.name, episode._agent, episode._interrupted
            by_origin[key].append((order, position))
        parts = [part for key, found in by_origin.items() for part in self._add_groups(*key, *np.array(found).T)]
        unsorted = np.concatenate([np.empty(0, _TRACK), *parts])
        self.tracks = unsorted[np.argsort(unsorted["order"], kind="stable")]
        self.edges = np.concatenate([[0], np.cumsum(self.tracks["length"])])
        self.step_count = int(self.edges[-1])
        self.runs = list(dict.fromkeys(group.run for group in self.groups))
        # For columns with T rows in a track of T steps, and for those with T + 1.
        self._row_edges = {0: self.edges, 1: self.edges + np.arange(len(self.edges))}

        stored: dict[Keys, Field] = {}
        self._groups_with: dict[Keys, list[int]] = collections.defaultdict(list)
        for number, group in enumerate(self.groups):
            for keys, field in group.fields.items():
                stored[keys] = field.merged_with(stored.get(keys, field))
                self._groups_with[keys].append(number)
        self.fields = [
            field if len(self._groups_with[keys]) == len(self.groups) else field._replace(has_gaps=True)
            for keys, field in stored.items()
        ]

    def step_fields(self) -> list[Field]:
        """The fields of a step, stored and computed, in the order of the SQL table `steps`."""
        first = {name: self.fields_of(name) for name in ("observation", "action", "reward")}
        following = self.fields_of("next_observation")
        rest = [field for field in self.fields if field.column not in (*first, "t", "reset_info", "frame")]
        t, *flags = _COMPUTED_FIELDS
        return [t, *first["observation"], *following, *first["action"], *first["reward"], *flags, *rest]

    def fields_of(self, column: str) -> list[Field]:
        """The fields of a stored column, or of `next_observation`."""
        if column == "next_observation":
            return [field._replace(keys=(column, *field.keys[1:])) for field in self.fields_of("observation")]
        return [field for field in self.fields if field.column == column]

    def frames(self) -> list[Field]:
        """The field `frame`, if there is one. With several agents, frames do not line up with any one's steps."""
        return [] if any(group.agent for group in self.groups) else self.fields_of("frame")

    def named(self, name: str) -> dict[Keys, Field]:
        """The fields of a step under a dotted name, by their keys inside it."""
        known: dict[str, dict[Keys, Field]] = {}
        for field in self.step_fields() + self.frames():
            for depth in range(1, len(field.keys) + 1):
                known.setdefault(".".join(map(str, field.keys[:depth])), {})[field.keys[depth:]] = field
        if not isinstance(name, str) or name not in known:
            raise NotFound(f"these episodes have no column {name!r}. {suggest(str(name), known, 'columns')}")
        if () in known[name] and len(known[name]) > 1:
            raise Error(
                f"{name!r} has fields in some of these episodes and none in others. Choose ones that are alike."
            )
        return known[name]

    def clip(self, field: Field, track: int) -> Clip | None:
        """A camera's packets, if it is stored so. It must have a picture on each of the track's steps."""
        group, length = self.groups[self.tracks["group"][track]], int(self.tracks["length"][track])
        leaves = [node for node in group.nodes[field.keys].walk() if node.kind == "array"]
        if len(leaves) != 1 or not leaves[0].video or leaves[0].values is None:
            return None
        return self._source(group, self.tracks["position"][[track]], field).clip(leaves[0].values, 0, length)

    def _source(self, group: TrackGroup, positions: np.ndarray, field: Field) -> ShardRows:
        columns = Columns(group.run, positions, None if field.column == "frame" else group.agent, group.interrupted)
        return self._stored(columns, group.run_name)[field.column].rows

    def keys_on(self, start: int, stop: int) -> set[Keys]:
        """The keys of the stored fields that any of the steps start to stop may have."""
        first, last = self.track_of(np.array([start, stop - 1]))
        return {keys for group in set(self.tracks["group"][first : last + 1]) for keys in self.groups[group].nodes}

    def track_of(self, steps: np.ndarray) -> np.ndarray:
        """The index of each step's track."""
        return np.searchsorted(self.edges, steps, "right") - 1

    @cached_property
    def annotations(self) -> dict[str, pa.Array]:
        """Each annotation that some track's episode has, with a value for each track."""
        runs = self.runs
        firsts = dict(zip(runs, itertools.accumulate([0, *(len(run.numbers) for run in runs)]), strict=False))
        rows = np.array([firsts[group.run] for group in self.groups])[self.tracks["group"]] + self.tracks["position"]
        columns = {name: annotation_column(runs, name).array.take(rows) for name in annotation_names(runs)}
        return {name: column for name, column in columns.items() if column.null_count < len(column)}

    def blocks(self, row_bytes: int, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Split a range, by default all steps, into (start, stop) pairs that are small enough to read at once."""
        stop = self.step_count if stop is None else stop
        return itertools.pairwise([*range(start, stop, max(1, _BLOCK_BYTES // row_bytes)), stop])

    def values(self, field: Field, start: int, stop: int) -> np.ndarray:
        """The values of one of `step_fields` on steps start to stop, with NaN, 0 or None where it is absent."""
        if field not in _COMPUTED_FIELDS:
            return self._on_steps(self._rows, field, start, stop)
        steps = np.arange(start, stop)
        track_indices = self.track_of(steps)
        if field.column != "t":
            return self.tracks[field.column][track_indices] & (steps + 1 == self.edges[track_indices + 1])
        t = steps - self.edges[track_indices]
        for stored_t in self.fields_of("t"):
            t = np.where(self.absent(stored_t, start, stop), t, self._rows(stored_t, start, stop))
        return t

    def read(self, field: Field, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """`values` a block at a time, by default of all steps."""
        return (self.values(field, *block) for block in self.blocks(field.row_bytes, start, stop))

    def read_track(self, field: Field, track: int) -> Iterator[np.ndarray]:
        """A stored field's rows in a track, a block at a time: T + 1 of an observation, one of a reset's info."""
        start, stop = self._edges_of(field)[track : track + 2].tolist()
        return (self._rows(field, *block) for block in self.blocks(field.row_bytes, start, stop))

    def texts(self, field: Field) -> Iterator[str]:
        """Every stored value of a field of text."""
        stored = field.stored()
        for block in self.blocks(field.row_bytes, 0, int(self._edges_of(stored)[-1])):
            yield from (text for text in self._rows(stored, *block) if text is not None)

    def absent(self, field: Field, start: int = 0, stop: int | None = None) -> np.ndarray:
        """For each of the steps start to stop, by default all, whether one of `step_fields` is absent."""
        stop = self.step_count if stop is None else stop
        if not field.has_gaps:
            return np.zeros(stop - start, bool)
        blocks = self.blocks(_INDEX_BYTES, start, stop)
        return np.concatenate([self._on_steps(self._absent_rows, field, *block) for block in blocks])

    def has_final_observations(self) -> bool:
        """Whether some track has its final observation, or a field of it."""
        return any(not self.absent(field)[self.edges[1:] - 1].all() for field in self.fields_of("next_observation"))

    def _edges_of(self, field: Field) -> np.ndarray:
        """Where each track starts among all of a stored field's rows, and where the last one ends."""
        if field.column == "reset_info":
            return np.arange(len(self.edges))
        return self._row_edges[row_count(field.column, 0)]

    def _rows(self, field: Field, start: int, stop: int) -> np.ndarray:
        """Rows of a stored field, counted as in `_edges_of`."""
        dtype = np.dtype(object) if field.dtype is None else field.dtype
        blank = {"f": np.nan, "c": np.nan, "O": None}.get(dtype.kind, 0)

        def read(node: Node, source: decode.Source, first: int, last: int) -> np.ndarray:
            if field.ragged:
                return np.fromiter(decode.rows(node, source, first, last), object, last - first)
            found = np.ma.getdata(decode.column(node, source, first, last))
            if found.dtype != dtype and common_dtype([found, np.empty(0, dtype)]) != dtype:
                raise Error(
                    f"{field.name!r} is {found.dtype} in some of these episodes, and no dtype holds both that and "
                    "the others exactly. Choose episodes of one run."
                )
            return found.astype(dtype, copy=False)

        return self._gather(field, start, stop, read, lambda: np.full((stop - start, *field.shape), blank, dtype))

    def _absent_rows(self, field: Field, start: int, stop: int) -> np.ndarray:
        return self._gather(field, start, stop, absent_rows, lambda: np.ones(stop - start, bool))

    def _on_steps(
        self, read: Callable[[Field, int, int], np.ndarray], field: Field, start: int, stop: int
    ) -> np.ndarray:
        """Call `read` on the stored rows behind some steps, and keep one row for each step."""
        rows, stored = np.arange(start, stop), field.stored()
        if row_count(stored.column, 0):  # Each earlier track has one more row than steps.
            rows += self.track_of(rows) + (field.column == "next_observation")
        found = read(stored, int(rows[0]), int(rows[-1]) + 1)
        return found if len(found) == len(rows) else found[rows - rows[0]]

    def _gather(
        self, field: Field, start: int, stop: int, read: _Reader, blank: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Read a range of rows that may span many tracks. Tracks that lack the field keep the values of `blank()`."""
        edges = self._edges_of(field)
        first, last = (np.searchsorted(edges, (start, stop - 1), "right") - 1).tolist()

        def read_tracks(indices: np.ndarray, low: int, high: int) -> np.ndarray | None:
            group = self.groups[self.tracks["group"][indices[0]]]
            if field.keys not in group.nodes:
                return None
            return read(
                group.nodes[field.keys], self._source(group, self.tracks["position"][indices], field), low, high
            )

        if first == last:
            found = read_tracks(np.array([first]), start - int(edges[first]), stop - int(edges[first]))
            return blank() if found is None else found
        rows = blank()
        for indices in (np.array([first]), *self._split_by_locality(first + 1, last, field), np.array([last])):
            starts, stops = edges[indices].clip(min=start), edges[1:][indices].clip(max=stop)
            low = int(starts[0] - edges[indices[0]])
            found = read_tracks(indices, low, low + int((stops - starts).sum()))
            if found is not None:
                rows[ranges(starts - start, stops - starts)] = found
        return rows

    def _stored(self, columns: Columns, run_name: str) -> dict[str, StoredColumn]:
        """An agent's columns, with the stand-ins in their places."""
        stored = dict(columns.stored)
        for name, source in self.stand_ins.items() if columns.agent is not None else ():
            if (found := columns.find(source)) is None:
                raise missing_column_error(
                    f"episode {columns.episodes['episode'][0]} of run {run_name!r}", source, columns
                )
            kind, shape = found.type()
            if name == "reward" and not (
                found.node.kind == "array" and shape == "()" and np.dtype(kind).kind in "biuf"
            ):
                raise Error(f"{source!r} cannot stand in for the reward, which needs one number on every step.")
            replaced = (source, "reward_vector") if name == "reward" else (source,)
            stored = {key: column for key, column in stored.items() if key not in replaced} | {name: found}
        return stored

    def _split_by_locality(self, first: int, stop: int, field: Field) -> list[np.ndarray]:
        """Those of the tracks first to stop that have a field, in sets close enough on disk to be read at once."""
        groups = self.tracks["group"][first:stop]
        order = np.lexsort((self.tracks["position"][first:stop], groups))
        order = order[np.isin(groups[order], self._groups_with[field.keys])] + first
        in_order = self.tracks[order]
        skipped = np.diff(in_order["steps_before"]) - in_order["length"][:-1]
        repeated = np.diff(in_order["position"]) == 0
        cuts = np.flatnonzero((np.diff(in_order["group"]) != 0) | (skipped > _MAX_STEPS_SKIPPED) | repeated) + 1
        return np.split(order, cuts) if len(order) else []

    def _add_groups(
        self, run: Snapshot, name: str, agent: str | None, interrupted: bool, orders: np.ndarray, positions: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Append the groups of some episodes of one run to `groups`, and yield the `_TRACK` rows of each."""
        rows, places = run.interrupted if interrupted else run.finished
        steps_before = np.cumsum(rows["length"]) - rows["length"]
        if interrupted:  # Each may hold part of one more step, so they cannot be read end to end.
            groups: Iterable[np.ndarray] = np.arange(len(positions))[:, None]
        else:
            groups = group_by_layout([found[positions] for found in (places, *run.added.values())])
        for chosen in groups:
            at = positions[chosen]
            whole = Columns(run, at, agent, interrupted)
            shared = {key: column for key, column in whole.stored.items() if key == "frame"}
            for each_agent in [agent] if agent else whole.agents:
                columns = Columns(run, at, each_agent, interrupted)
                if not columns.tracks["length"].any():
                    continue
                nodes, fields = {}, {}
                for column, (node, source) in (shared | self._stored(columns, name)).items():
                    for keys, leaf in leaves((column,), node):
                        nodes[keys], fields[keys] = leaf, field_of(keys, leaf, source)
                part = np.empty(len(at), _TRACK)
                part["order"], part["position"], part["steps_before"] = orders[chosen], at, steps_before[at]
                part["group"] = len(self.groups)
                for key in ("episode", "seed", "has_seed"):
                    part[key] = columns.episodes[key]
                for key in ("length", "terminated", "truncated"):
                    part[key] = columns.tracks[key]
                self.groups.append(TrackGroup(run, name, each_agent, interrupted, nodes, fields))
                yield part[part["length"] > 0]


def table_of(episodes: Episode | Iterable[Episode], taker: str) -> StepTable:
    """The table of what a user has given `taker`, with the columns that the episodes have now."""

    def each() -> Iterator[Episode]:
        for episode in episodes if isinstance(episodes, Iterable) else [episodes]:
            if not isinstance(episode, Episode):
                raise Error(f"{taker} takes a run or episodes, as from db.run or db.episodes, not {episodes!r:.80}.")
            episode._use_latest_snapshot()
            yield episode

    if not (table := StepTable(each())).step_count:
        raise Error(f"{taker} needs at least one episode with a step, and none was given.")
    return table
