"""Reads the steps of some episodes as columns of the table `steps`, in Arrow batches of bounded size."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.errors import Error
from ...schema.layout import Node, is_wide, row_count
from ...schema.read.shard import Shard, ranges
from ...schema.storage.snapshot import Snapshot
from .arrow import Misfit, measured_type, struct_of, to_arrow
from .tracks import JoinedTracks
from .types import SqlType, arrow_type

_PIECE_STEPS = 1 << 17
_BATCH_CELLS = 1 << 22  # Steps times values. In Arrow, a field takes room on the steps that lack it too.
# The columns that follow from the episodes' own rows.
BUILT_IN = {
    **dict.fromkeys(("run_id", "run", "agent"), SqlType("text")),
    **dict.fromkeys(("episode", "t"), SqlType("int64")),
    **dict.fromkeys(("terminated", "truncated"), SqlType("bool")),
}


class NamedRun(NamedTuple):
    """A run, and the name that the column `run` shows for it."""

    run: Snapshot
    name: str


def locations(run: Snapshot) -> dict[str, NDArray[np.void]]:
    """The places of the finished episodes: under "" in their shards, and under "derived.NAME" in those files."""
    return {"": run.finished.places} | {name: places for name, places in run.added.items() if name != "frame"}


def pieces_of(run: Snapshot, chosen: NDArray[np.intp] | None = None) -> list[NDArray[np.intp]]:
    """Ascending positions of finished episodes, by default all, in pieces whose columns lie in the same files."""
    chosen = np.arange(len(run.numbers)) if chosen is None else chosen
    files = np.array([places["file"][chosen] for places in locations(run).values()])
    order = np.lexsort(files)
    lengths = run.finished.rows["length"][chosen[order]]
    is_first = np.diff(files[:, order], prepend=-2).any(axis=0)
    before = lengths.cumsum() - lengths
    in_files = (before - np.maximum.accumulate(before * is_first)) // _PIECE_STEPS
    pieces = np.split(chosen[order], np.flatnonzero(is_first | (np.diff(in_files, prepend=0) != 0)))[1:]
    return sorted(pieces, key=lambda piece: piece[0])


class _FileTracks:
    """Where some tracks are in one file, and the nodes of their columns. See `JoinedTracks` for groups."""

    def __init__(self, shard: Shard, positions: NDArray[np.int64], agent_of: NDArray[np.int64], agents: list[str]):
        with shard.checked:
            episodes = shard.episodes.take(positions)
        pairs, self._groups = np.unique(episodes["layout"] * len(agents) + agent_of, return_inverse=True)
        self._shard, self._first_offsets = shard, episodes["first_offset"]
        self._layouts = [shard.layout(pair // len(agents)) for pair in pairs.tolist()]
        self.columns: dict[str, dict[int, Node]] = collections.defaultdict(dict)  # By name in lower case.
        for group, pair in enumerate(pairs.tolist()):
            for name, node in self._layouts[group].agents.get(agents[pair % len(agents)], {}).items():
                self.columns[name.lower()][group] = node

    def values_in_a_row(self, column: str) -> int:
        """About how many numbers a row of a column has."""
        arrays = {
            self._layouts[group].arrays[part.values]
            for group, node in self.columns[column].items()
            for part in node.walk()
            if part.kind == "array" and part.values is not None
        }
        return sum(
            math.prod(shape) for _, shape in map(self._shard.row_type, arrays) if len(shape) == 1 or not is_wide(shape)
        )

    def joined(self, column: str, tracks: slice, lengths: NDArray[np.int64]) -> tuple[Node, JoinedTracks, int]:
        """The node of a column over some tracks, its arrays, and its number of rows."""
        source = JoinedTracks(self._shard, self._layouts, self._groups[tracks], self._first_offsets[tracks])
        counts = lengths + row_count(column, 0)
        return source.join(self.columns[column], counts), source, int(counts.sum())


class StepColumns:
    """The tracks of some episodes that have their columns in the same files, in the order of episode and agent."""

    def __init__(self, run: Snapshot, positions: NDArray[np.intp]) -> None:
        self._run = run
        places = run.finished.places[positions]
        shard = run.files[places["file"][0]].open()
        layouts, layout_of = np.unique(places["layout"], return_inverse=True)
        numbers: dict[str, int] = {}
        by_layout = [[numbers.setdefault(a, len(numbers)) for a in shard.layout(i).agents] for i in layouts.tolist()]
        self._agents = list(numbers) or [""]
        sizes = np.array([len(agents) for agents in by_layout])
        episode_of = np.repeat(np.arange(len(positions)), sizes[layout_of])
        listed = np.array([agent for agents in by_layout for agent in agents], np.int64)
        self._agent_of = listed[ranges((np.cumsum(sizes) - sizes)[layout_of], sizes[layout_of])]
        with shard.checked:
            episodes = shard.episodes.take(places["position"])
            self._numbers = episodes["episode"][episode_of]
            single = self._agents == [""]
            self._tracks = (
                episodes[episode_of] if single else shard.tracks.take(ranges(episodes["first_track"], sizes[layout_of]))
            )
        self._files = {}
        for name, all_places in locations(run).items():
            if (file := all_places["file"][positions[0]]) >= 0:
                in_file = all_places["position"][positions][episode_of]
                self._files[name] = _FileTracks(run.files[file].open(), in_file, self._agent_of, self._agents)

    def tracks(self) -> Iterator[tuple[int, str, int]]:
        """Each track's episode, agent and length."""
        agents = map(self._agents.__getitem__, self._agent_of.tolist())
        return zip(self._numbers.tolist(), agents, self._tracks["length"].tolist(), strict=True)

    def measure(self, column: str) -> SqlType:
        """A stored column's type here, with what its integers' values show."""

        def of(source: str, name: str) -> SqlType:
            return measured_type(*self._files[source].joined(name.lower(), slice(None), self._tracks["length"])[:2])

        if column != "derived":
            return of("", column)
        outputs = {source: tuple(file.columns) for source, file in self._files.items() if source}
        types = (SqlType("struct", tuple(of(source, name) for name in own), own) for source, own in outputs.items())
        return SqlType("struct", tuple(types), tuple(source.removeprefix("derived.") for source in outputs))

    def batches(self, run_name: str, types: Mapping[str, SqlType]) -> Iterator[pa.RecordBatch]:
        lengths, own = self._tracks["length"], self._files[""]
        cells = sum(1 for type_ in types.values() for _ in type_.walk())
        if lengths.sum() * cells * 1024 > _BATCH_CELLS and len(lengths) > 1:
            cells += sum(
                own.values_in_a_row(name.lower().removeprefix("next_")) for name in types if types[name].children
            )
            derived = [file for source, file in self._files.items() if source and "derived" in types]
            cells += sum(file.values_in_a_row(name) for file in derived for name in list(file.columns))
        batch_of = (np.cumsum(lengths) - lengths) // max(1, _BATCH_CELLS // cells)
        starts = np.flatnonzero(np.diff(batch_of, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=False):
            read = functools.cache(functools.partial(self._stored, run_name, slice(start, stop)))
            columns = {
                name: self._column(name, run_name, slice(start, stop), type_, read) for name, type_ in types.items()
            }
            yield pa.record_batch(columns)

    def _column(self, name: str, run_name: str, tracks: slice, type_: SqlType, read: "_Read") -> pa.Array:
        lengths = self._tracks["length"][tracks]
        count, ends = int(lengths.sum()), np.cumsum(lengths)
        match name:
            case "run_id" | "run":
                return _labels(np.zeros(count, np.int32), [run_name if name == "run" else self._run.id])
            case "agent":
                return _labels(np.repeat(self._agent_of[tracks].astype(np.int32), lengths), self._agents)
            case "episode":
                return pa.array(np.repeat(self._numbers[tracks], lengths))
            case "t" if self._agents == [""]:  # A named agent has a stored one.
                return pa.array(ranges(np.zeros_like(lengths), lengths))
            case "terminated" | "truncated":
                flags = np.zeros(count, bool)
                flags[ends[lengths > 0] - 1] = self._tracks[name][tracks][lengths > 0]
                return pa.array(flags)
            case "observation" | "next_observation":  # Each track has one more of them than steps.
                firsts = ends - lengths + np.arange(len(lengths)) + (name == "next_observation")
                return read("", "observation", type_).take(ranges(firsts, lengths))
            case "derived" if len(self._files) == 1:
                return pa.nulls(count, arrow_type(type_))
            case "derived" if type_.kind == "struct":
                policies = [
                    struct_of(
                        [read(f"derived.{key}", str(output), own) for output, own in outputs.fields().values()],
                        outputs,
                        count,
                    )
                    if f"derived.{key}" in self._files
                    else pa.nulls(count, arrow_type(outputs))
                    for key, outputs in type_.fields().values()
                ]
                return struct_of(policies, type_, count)
        return read("", name, type_)

    def _stored(self, run_name: str, tracks: slice, source: str, name: str, type_: SqlType) -> pa.Array:
        try:
            return to_arrow(*self._files[source].joined(name.lower(), tracks, self._tracks["length"][tracks]), type_)
        except Misfit:
            column = f"{source}.{name}".removeprefix(".")
            raise Error(
                f"{column} has different types in different runs, and this query also reads {run_name!r}, whose values "
                f"do not fit the others'. Choose the runs with runs= (--runs), or name {column} and one of its members."
            ) from None


_Read = Callable[[str, str, SqlType], pa.Array]


def _labels(indices: NDArray[np.int32], names: list[str]) -> pa.Array:
    return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()), safe=False)
