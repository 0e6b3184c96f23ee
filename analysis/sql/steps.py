"""The table `steps`, which DuckDB reads straight from the shards: only the columns and the runs that a query needs."""

import collections
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
from numpy.typing import NDArray

from ...schema.errors import Error, FileRemoved
from ...schema.read.forms import layout_forms
from ...schema.storage.catalog import Catalog
from ...schema.storage.files import MAX_RETRIES
from ...schema.storage.snapshot import Snapshot, cached_per_run
from .column_cache import CACHE_BYTES, ColumnCache
from .step_columns import BUILT_IN, NamedRun, StepColumns, locations, pieces_of
from .types import NULL, SqlType, arrow_type, type_of, unify

# The stored columns that every table of steps has, each with the type that it has if no run stores it.
_STORED = {
    "observation": NULL,
    "action": NULL,
    "reward": SqlType("float64"),
    "reward_vector": SqlType("list", (SqlType("float64"),)),
    "info": NULL,
    "derived": NULL,
}
_ORDER = "run_id run episode agent t observation next_observation action reward reward_vector terminated truncated"
_LABEL = pa.dictionary(pa.int32(), pa.string())

_Stored = tuple[str, SqlType, SqlType]  # A column's name, its type, and its type if its integers are at their worst.


def step_types(runs: Sequence[Snapshot], to_measure: Collection[str] = ()) -> dict[str, SqlType]:
    """Each column's type over some runs. Names that differ only in case are one column, spelled as first seen.

    Whether integers fit beside floats depends on their values. Those of the columns `to_measure`, in lower case, are
    read to find out. Any others are taken to fit, and refused as they are read if they do not.
    """
    spellings = {name: name for name in _STORED}
    found: dict[str, dict[SqlType, None]] = collections.defaultdict(dict)
    found_at_worst: dict[str, dict[SqlType, None]] = collections.defaultdict(dict)
    for name, type_, at_worst in dict.fromkeys(own for run in runs for own in _stored_types(run)):
        name = spellings.setdefault(name.lower(), name)
        found[name][type_] = found_at_worst[name][at_worst] = None
    types = _STORED | {name: unify(own) for name, own in found.items()}
    for name, own in found_at_worst.items():
        if name.lower() in to_measure and arrow_type(unify(own)) != arrow_type(types[name]):
            types[name] = unify(StepColumns(run, piece).measure(name) for run in runs for piece in pieces_of(run))
    types |= BUILT_IN | {"next_observation": types["observation"], "frame": SqlType("wide")}
    return {name: types[name] for name in (*_ORDER.split(), *types)}


@cached_per_run
def _stored_types(run: Snapshot) -> list[_Stored]:
    """Each column in each layout that the run's finished episodes use. It opens no shard."""
    found: dict[_Stored, None] = {}
    lines = functools.cache(lambda file: run.files[file].forms.split(b"\n"))
    for source, places in locations(run).items():
        files, layouts = places["file"], places["layout"]
        changes = np.flatnonzero((np.diff(files, prepend=-1) != 0) | (np.diff(layouts, prepend=-1) != 0))
        for file, layout in dict.fromkeys(zip(files[changes].tolist(), layouts[changes].tolist(), strict=True)):
            if file >= 0:  # The line of a damaged layout is empty, and reading it again raises the error.
                line = lines(file)[layout] or layout_forms(run.files[file].open(), layout)
                found.update(dict.fromkeys(_types_in(line, source.removeprefix("derived."))))
    return list(found)


@functools.lru_cache(maxsize=256)
def _types_in(forms: bytes, derived_name: str) -> list[_Stored]:
    agents = json.loads(forms)
    if derived_name:
        agents = [{"derived": ["dict", [derived_name], [["dict", [*own], [*own.values()]]]]} for own in agents if own]
    columns = ((name, form) for own in agents for name, form in own.items() if name not in ("reset_info", "t"))
    return [(name, type_of(form), type_of(form, at_worst=True)) for name, form in columns]


def schema_of(types: Mapping[str, SqlType]) -> pa.Schema:
    labels = ("run_id", "run", "agent")
    return pa.schema(
        {name: _LABEL if name in labels else arrow_type(own) for name, own in types.items() if not own.is_left_out}
    )


@dataclass(frozen=True, eq=False)
class _Piece:
    """One of `pieces_of` a run. The cache knows its columns by this object."""

    positions: NDArray[np.intp]
    steps: int


@cached_per_run
def _pieces(run: Snapshot) -> list[_Piece]:
    return [_Piece(own, int(run.finished.rows["length"][own].sum())) for own in pieces_of(run)]


class Steps(ds.Dataset):  # type: ignore[misc]
    """DuckDB gives a dataset's `scanner` the columns and the filter of each scan."""

    def __init__(
        self, catalog: Catalog, cache: ColumnCache, runs: Sequence[NamedRun], types: Mapping[str, SqlType]
    ) -> None:
        self._catalog, self._cache, self._runs, self._types = catalog, cache, runs, types
        self._schema = schema_of(types)

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: Sequence[str] | None = None, filter: pc.Expression = None, **_: object) -> object:
        """In place of Arrow's own scanner, which would read far ahead of a query with a LIMIT."""
        names = self._schema.names if columns is None else list(columns)
        schema = pa.schema(map(self._schema.field, names))
        return SimpleNamespace(to_reader=lambda: pa.RecordBatchReader.from_batches(schema, self._scan(names, filter)))

    def _scan(self, names: list[str], condition: pc.Expression) -> Iterator[pa.RecordBatch]:
        words = set() if condition is None else set(re.findall(r"\w+", str(condition)))
        types = {name: self._types[name] for name in self._schema.names if name in names or name in words}
        runs = self._runs
        if words & {"run", "run_id"}:
            runs = [runs[position] for position in self._possible(condition, list(map(_facts_of, runs)))]
        pieces = [(named, piece) for named in runs for piece in _pieces(named.run)]
        if "episode" in words:
            spans = ((_facts_of(named), *named.run.numbers[one.positions[[0, -1]]].tolist()) for named, one in pieces)
            facts = [known & (pc.field("episode") >= low) & (pc.field("episode") <= high) for known, low, high in spans]
            pieces = [pieces[position] for position in self._possible(condition, facts)]
        steps = sum(piece.steps for _, piece in pieces)
        for named, piece in pieces:
            for batch in self._cached(named, piece, types, CACHE_BYTES / max(1, steps)):
                yield (batch if condition is None else batch.filter(condition)).select(names)

    def _cached(
        self, named: NamedRun, piece: _Piece, types: Mapping[str, SqlType], row_bytes: float
    ) -> Iterator[pa.RecordBatch]:
        """A piece's steps. They are kept only if a row is small enough that the whole scan would fit."""
        keys = {name: (piece, named.name, name, type_) for name, type_ in types.items()}
        kept = {name: column for name, key in keys.items() if (column := self._cache.get(key)) is not None}
        missing = {name: type_ for name, type_ in types.items() if name not in kept}
        if not missing:
            yield from pa.table(kept).to_batches()
            return
        batches, done, fits = [], 0, True
        for batch in self._read(named, piece.positions, missing):
            rows = slice(done, done := done + len(batch))
            table = pa.table({name: kept[name][rows] if name in kept else batch[name] for name in types})
            if fits := fits and table.nbytes <= row_bytes * len(batch):
                batches.append(batch)
            yield from table.to_batches()
        for name in missing if fits and batches else ():
            self._cache.put(keys[name], pa.chunked_array([batch[name] for batch in batches]))

    def _possible(self, condition: pc.Expression, facts: list[pc.Expression]) -> list[int]:
        """The positions of the facts that do not rule the condition out. Arrow works that out only for files."""
        schema = pa.schema(field.with_type(pa.string()) if field.type == _LABEL else field for field in self._schema)
        names, system = list(map(str, range(len(facts)))), pyarrow.fs.LocalFileSystem()
        files = ds.FileSystemDataset.from_paths(names, schema, ds.IpcFileFormat(), system, partitions=facts)
        return sorted(int(file.path) for file in files.get_fragments(condition))

    def _read(self, named: NamedRun, piece: NDArray[np.intp], types: Mapping[str, SqlType]) -> Iterator[pa.RecordBatch]:
        """A relation may be fetched long after it was made. If the run was compacted, this goes on in its new files."""
        run, positions, done = named.run, piece, 0
        for attempts_left in reversed(range(MAX_RETRIES)):
            try:
                at, files = 0, np.array([places["file"][positions] for places in locations(run).values()])
                for some in np.split(positions, np.flatnonzero(np.diff(files).any(axis=0)) + 1):
                    for batch in StepColumns(run, some).batches(named.name, types):
                        if (at := at + len(batch)) > done:
                            yield batch.slice(len(batch) - (at - done))
                            done = at
                return
            except FileRemoved:
                if not attempts_left:
                    raise
                run = self._catalog.get(run.id)
                positions = _positions_now(named, piece, run, "derived" in types)


def _positions_now(named: NamedRun, piece: NDArray[np.intp], now: Snapshot, reads_derived: bool) -> NDArray[np.intp]:
    """Where a later snapshot has the episodes of a piece. It is an error unless it has the same values."""
    rows = named.run.finished.rows[piece]
    positions = now.positions(rows["episode"])
    if (positions < 0).any() or (now.finished.rows["digest"][positions] != rows["digest"]).any():
        raise Error(f"episodes of the run {named.name!r} have been deleted since this query was made. Make it again.")
    if reads_derived and not all(now.versions.counts(file) for file in named.run.files if file.kind == "derived"):
        raise Error(f"derived columns of the run {named.name!r} have changed since this query was made. Make it again.")
    return positions


def _facts_of(named: NamedRun) -> pc.Expression:
    return (pc.field("run") == named.name) & (pc.field("run_id") == named.run.id)
