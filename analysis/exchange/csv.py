"""Steps as CSV: a row for each step, and a column for each number."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ...schema.layout import NARROW_VALUES
from .fields import TEXT, Field
from .job import BAD_NAME, ExportJob, UniqueNames
from .rows import spreadsheet_text


def write(job: ExportJob) -> None:
    table, identifiers = job.table, job.identifiers()
    names = UniqueNames(["run", "episode", "agent"] & identifiers.keys())
    fields = []
    for field in table.step_fields():
        if field.wide:
            job.leave_out(field.name, f"over {NARROW_VALUES:,} values a step")
        elif all(map(names.claim, _headings(field))):
            fields.append(field)
        else:
            job.leave_out(field.name, BAD_NAME)
    for name in [name for name in identifiers if name not in ("run", "episode", "agent") and not names.claim(name)]:
        job.leave_out(f"the episode's {name}", BAD_NAME)
        del identifiers[name]
    headings = [*identifiers, *(heading for field in fields for heading in _headings(field))]
    widths = [len(_headings(field)) for field in fields]
    # A field with gaps counts for less, or thousands of ever-new keys would make the blocks a few rows each.
    row_bytes = 16 * len(identifiers) + sum((2 if field.has_gaps else 16) * len(_headings(field)) for field in fields)
    identifier_cells = [_cells(np.ma.getdata(values), np.ma.getmaskarray(values)) for values in identifiers.values()]

    with job.path.open("wb") as file:
        for start, stop in table.blocks(row_bytes):
            track_indices = table.track_of(np.arange(start, stop))
            columns = [cells.take(track_indices) for cells in identifier_cells]
            present, blank = table.keys_on(start, stop), pa.nulls(stop - start)
            for field, width in zip(fields, widths, strict=True):
                if field.has_gaps and field.stored().keys not in present:  # As most ever-new keys are.
                    columns += [blank] * width
                else:
                    columns += _columns(field, table.values(field, start, stop), table.absent(field, start, stop))
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns, names=headings), file, options)
            job.done = stop / table.step_count


def _headings(field: Field) -> list[str]:
    """A heading for each number in a row of the field, such as `observation[0]`."""
    parts = (".real", ".imag") if field.dtype is not None and field.dtype.kind == "c" else ("",)
    subscripts = ["".join(f"[{i}]" for i in index) for index in np.ndindex(field.shape)]
    return [f"{field.name}{subscript}{part}" for subscript in subscripts for part in parts]


def _columns(field: Field, values: np.ndarray, absent: np.ndarray) -> Iterator[pa.Array]:
    """The cells under each of `_headings(field)`."""
    if field.ragged:
        values = np.array(
            [row if isinstance(row, str) else json.dumps(row, default=_json_default) for row in values], TEXT
        )
    for column in values.reshape(len(values), values[0:1].size).T:
        for part in (column.real, column.imag) if column.dtype.kind == "c" else (column,):
            yield _cells(part, absent)


def _cells(values: np.ndarray, absent: np.ndarray) -> pa.Array:
    if values.dtype == TEXT:  # UTF-8 forbids a lone surrogate, so it is written as an escape.
        texts = [spreadsheet_text(text or "").encode(errors="backslashreplace") for text in values]
        return pa.array(texts, "string", absent)
    # Most readers parse a number as float64, and the shortest digits of a float32 would then give another value.
    return pa.array(values.astype(np.float64) if values.dtype.kind == "f" else values, mask=absent)


def _json_default(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)
