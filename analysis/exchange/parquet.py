"""Exports the SQL table `steps` as Parquet, together with the large arrays, such as images, that SQL leaves out."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...schema.read.shard import ranges
from ..sql.step_columns import StepColumns, pieces_of
from ..sql.steps import step_types
from ..sql.types import SqlType
from .fields import Field
from .job import BAD_NAME, ExportJob, UniqueNames
from .step_table import StepTable

_IDENTIFIERS = ("run_id", "run", "episode", "agent")
_ROW_GROUP_BYTES = 1 << 24
_MAX_ROW_GROUP_ROWS = 1 << 17


def write(job: ExportJob) -> None:
    table, fields = job.table, job.table.step_fields()
    # These are read as arrays, and the others as SQL reads them.
    apart = [field for field in fields if field.wide or field.column in table.stand_ins]
    names, as_arrays = UniqueNames(), []
    for field in apart:
        if field.dtype is None or field.dtype.kind == "c":
            job.leave_out(field.name, "large, and complex or of more than one shape")
        elif not names.claim(field.name):
            job.leave_out(field.name, BAD_NAME)
        else:
            as_arrays.append(field)
    columns = {field.column.partition(".")[0].lower() for field in fields if field not in apart}

    types = step_types(table.runs, columns | {"observation"})
    types = {
        name: own for name, own in types.items() if name.lower() in {*_IDENTIFIERS, *columns} and not own.is_left_out
    }
    for name in columns.difference(map(str.lower, types)):
        job.leave_out(name, "a dict with more keys than SQL holds")
    per_track = {"seed": pa.array(table.tracks["seed"], mask=~table.tracks["has_seed"]), **table.annotations}
    for name in [name for name in per_track if name.lower() in columns or not names.claim(name)]:
        if per_track.pop(name).is_valid().true_count:
            job.leave_out(f"the episode's {name}", BAD_NAME)
    size = min(_MAX_ROW_GROUP_ROWS, max(1, _ROW_GROUP_BYTES // sum(field.row_bytes for field in fields)))
    with job.path.open("wb") as file, contextlib.ExitStack() as closing:
        writer, start = None, 0
        for steps in _steps_in_order(table, types, size):
            stop = start + len(steps)
            arrays = {name: steps[name].cast(pa.int64() if name == "episode" else pa.string()) for name in _IDENTIFIERS}
            tracks = table.track_of(np.arange(start, stop))
            arrays |= {name: column.take(tracks) for name, column in per_track.items()}
            arrays |= {name: steps[name] for name in types if name not in _IDENTIFIERS}
            arrays |= {field.name: _nested_lists(table, field, start, stop) for field in as_arrays}
            row_group = pa.table(arrays)
            writer = writer or closing.enter_context(
                # Looking for repeats among floats takes longer than compressing them.
                pq.ParquetWriter(file, row_group.schema, compression="zstd", use_dictionary=list(_IDENTIFIERS))
            )
            writer.write_table(row_group)
            job.done, start = stop / table.step_count, stop
    assert start == table.step_count


def _steps_in_order(table: StepTable, types: Mapping[str, SqlType], size: int) -> Iterator[pa.Table]:
    """The table's steps, `size` or fewer at a time. Whole episodes are read, and then put in order."""
    for first, stop in itertools.pairwise(
        [*np.unique(table.edges[:-1] // size, return_index=True)[1], len(table.tracks)]
    ):
        tracks = table.tracks[first:stop]
        groups = [table.groups[group] for group in tracks["group"].tolist()]
        by_run = collections.defaultdict(list)
        for group, position in zip(groups, tracks["position"].tolist(), strict=True):
            by_run[group.run, group.run_name].append(position)
        batches: list[pa.RecordBatch] = []
        starts, done = {}, 0
        for (run, name), positions in by_run.items():
            for piece in pieces_of(run, np.unique(positions)):
                batches += (columns := StepColumns(run, piece)).batches(name, types)
                for episode, agent, length in columns.tracks():
                    starts[run, episode, agent], done = done, done + length
        own = [
            starts[group.run, episode, group.agent]
            for group, episode in zip(groups, tracks["episode"].tolist(), strict=True)
        ]
        steps = pa.Table.from_batches(batches).take(ranges(np.array(own), tracks["length"]))
        yield from (steps.slice(start, size) for start in range(0, len(steps), size))


def _nested_lists(table: StepTable, field: Field, start: int, stop: int) -> pa.Array:
    """A large field as nested lists, the form in which SQL gives smaller arrays."""
    values = table.values(field, start, stop).ravel()
    array = pa.array(values.astype(np.float32) if values.dtype == np.float16 else values)
    for size in reversed(field.shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    if not field.has_gaps:
        return array
    return array.take(pa.array(np.arange(stop - start), mask=table.absent(field, start, stop)))
