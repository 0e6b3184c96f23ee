"""The table `steps`, which DuckDB reads straight from the shards: only the columns and the runs that a query needs."""

import collections
import functools
import json
import re
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from ...schema.storage.snapshot import Snapshot
from .step_columns import BUILT_IN, NamedRun, StepColumns, locations, pieces_of
from .types import NULL, SqlType, arrow_type, at_worst, type_of, unify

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

_types_of_runs: weakref.WeakKeyDictionary[Snapshot, list[tuple[str, SqlType]]] = weakref.WeakKeyDictionary()


def step_types(runs: Sequence[Snapshot], to_measure: Collection[str] = ()) -> dict[str, SqlType]:
    """Each column's type over some runs. Names that differ only in case are one column, spelled as first seen.

    Whether integers fit beside floats depends on their values. Those of the columns `to_measure`, in lower case, are
    read to find out. Any others are taken to fit, and refused as they are read if they do not.
    """
    spellings = {name: name for name in _STORED}
    found: dict[str, dict[SqlType, None]] = collections.defaultdict(dict)
    for name, type_ in dict.fromkeys(pair for run in runs for pair in _stored_types(run)):
        found[spellings.setdefault(name.lower(), name)][type_] = None
    types = _STORED | {name: unify(own) for name, own in found.items()}
    for name, own in found.items():
        if (
            name.lower() in to_measure
            and len(own) > 1
            and arrow_type(unify(map(at_worst, own))) != arrow_type(types[name])
        ):
            types[name] = unify(StepColumns(run, piece).measure(name) for run in runs for piece in pieces_of(run))
    types |= BUILT_IN | {"next_observation": types["observation"], "frame": SqlType("wide")}
    return {name: types[name] for name in (*_ORDER.split(), *types)}


def _stored_types(run: Snapshot) -> list[tuple[str, SqlType]]:
    """The name and type of each column in each layout that the run's finished episodes use. It opens no shard."""
    if run not in _types_of_runs:
        found: dict[tuple[str, SqlType], None] = {}
        for source, places in locations(run).items():
            files, layouts = places["file"], places["layout"]
            changes = np.flatnonzero((np.diff(files, prepend=-1) != 0) | (np.diff(layouts, prepend=-1) != 0))
            lines = functools.cache(lambda file: run.files[file].forms.split(b"\n"))
            for file, layout in dict.fromkeys(zip(files[changes].tolist(), layouts[changes].tolist(), strict=True)):
                if file >= 0:  # The line of a damaged layout is empty, and reading it again raises the error.
                    line = lines(file)[layout] or layout_forms(run.files[file].open(), layout)
                    found.update(dict.fromkeys(_types_in(line, source.removeprefix("derived."))))
        _types_of_runs[run] = list(found)
    return _types_of_runs[run]


@functools.lru_cache(maxsize=256)
def _types_in(forms: bytes, derived_name: str) -> list[tuple[str, SqlType]]:
    agents = [{name: type_of(form) for name, form in own.items()} for own in json.loads(forms)]
    if derived_name:
        outputs = (SqlType("struct", tuple(own.values()), tuple(own)) for own in agents)
        return [("derived", SqlType("struct", (own,), (derived_name,))) for own in outputs if own.keys]
    return [(name, type_) for own in agents for name, type_ in own.items() if name not in ("reset_info", "t")]


def schema_of(types: Mapping[str, SqlType]) -> pa.Schema:
    labels = ("run_id", "run", "agent")
    return pa.schema(
        {name: _LABEL if name in labels else arrow_type(own) for name, own in types.items() if not own.is_left_out}
    )


class Steps(ds.Dataset):  # type: ignore[misc]
    """DuckDB gives a dataset's `scanner` the columns and the filter of each scan."""

    def __init__(self, catalog: Catalog, runs: Sequence[NamedRun], types: Mapping[str, SqlType]) -> None:
        self._catalog, self._runs, self._types = catalog, runs, types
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
        read = {name: self._types[name] for name in self._schema.names if name in names or name in words}
        runs = self._runs
        if words & {"run", "run_id"}:
            facts = [(pc.field("run") == name) & (pc.field("run_id") == run.id) for run, name in runs]
            runs = [runs[position] for position in self._possible(condition, facts)]
        for run, name in runs:
            pieces = pieces_of(run)
            if "episode" in words:
                known = (pc.field("run") == name) & (pc.field("run_id") == run.id)
                spans = (run.numbers[piece[[0, -1]]].tolist() for piece in pieces)
                facts = [known & (pc.field("episode") >= low) & (pc.field("episode") <= high) for low, high in spans]
                pieces = [pieces[position] for position in self._possible(condition, facts)]
            for piece in pieces:
                for batch in self._read(NamedRun(run, name), piece, read):
                    yield (batch if condition is None else batch.filter(condition)).select(names)

    def _possible(self, condition: pc.Expression, facts: list[pc.Expression]) -> list[int]:
        """The positions of the facts that do not rule the condition out. Arrow works that out only for files."""
        schema = pa.schema(field.with_type(pa.string()) if field.type == _LABEL else field for field in self._schema)
        names, system = list(map(str, range(len(facts)))), pyarrow.fs.LocalFileSystem()
        files = ds.FileSystemDataset.from_paths(names, schema, ds.IpcFileFormat(), system, partitions=facts)
        return sorted(int(file.path) for file in files.get_fragments(condition))

    def _read(self, named: NamedRun, piece: NDArray[np.intp], types: Mapping[str, SqlType]) -> list[pa.RecordBatch]:
        """Some episodes' steps. If another process has compacted the run, they are found in its new files."""
        (run, name), wanted = named, named.run.finished.rows[["episode", "digest"]][piece]
        for _ in range(MAX_RETRIES):
            try:
                return [
                    batch for some in pieces_of(run, piece) for batch in StepColumns(run, some).batches(name, types)
                ]
            except FileRemoved:
                run = self._catalog.get(run.id)
                piece = run.positions(wanted["episode"])
                if (piece < 0).any() or (run.finished.rows["digest"][piece] != wanted["digest"]).any():
                    break
        raise Error(f"episodes of the run {name!r} have been deleted since this query was made. Make it again.")
