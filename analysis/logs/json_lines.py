"""Logs in JSON: an object on each line, as many training loops write them, or a list of runs, as Dreamer publishes."""

import contextlib
import json
from typing import Any

import numpy as np
import pyarrow as pa

from ...schema.errors import Error
from .column_names import is_step
from .files import read_text, warn_of_cut_row

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # Weights & Biases writes these as text.


def read_json(file: str) -> pa.Table:
    """A row for each object, or for each step of one that lists steps. The key `b` within `a` is the column `a.b`."""
    text = read_text(file)
    try:
        records = parsed if isinstance(parsed := json.loads(text), list) else [parsed]
    except (ValueError, RecursionError):
        records = _parse_lines(file, text.split("\n"))
    if not all(isinstance(record, dict) for record in records):
        raise Error(f'{file} must hold JSON objects, such as {{"step": 100, "reward": 1.5}}, one on each line.')
    first = records[0] if records else {}
    steps = [key for key, cell in first.items() if isinstance(cell, list) and (key == "xs" or is_step(key))]
    return _rows_of_runs(file, records, steps[0]) if steps else pa.table(_columns(records, ""))


def _parse_lines(file: str, lines: list[str]) -> list[Any]:
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            appended = _appended_object(line)
            if not appended and (number < len(lines) or not records):
                raise Error(f"line {number:,} of {file} is not JSON ({error}). Give each object one line.") from None
            warn_of_cut_row(file)
            records += appended
    return records


def _appended_object(line: str) -> list[Any]:
    """The object that a second job wrote straight after one that was cut short. Both start with the same key."""
    if line.startswith("{") and (start := line.rfind(line.partition(":")[0], 1)) > 0:
        with contextlib.suppress(ValueError, RecursionError):
            return [json.loads(line[start:])]
    return []


def _rows_of_runs(file: str, runs: list[dict[str, Any]], step: str) -> pa.Table:
    """A row for each item of the runs' lists. Dreamer's `xs` and `ys` are also the `step` and the `score`."""
    listed = [key for key, cell in runs[0].items() if isinstance(cell, list) and len(cell) == len(runs[0][step])]
    listed += [key for key in ("ys",) if key in runs[0] and key not in listed]
    for number, run in enumerate(runs, 1):
        if not all(isinstance(run.get(key), list) for key in listed) or len({len(run[key]) for key in listed}) > 1:
            raise Error(f"run {number:,} of {file} must have lists of one length under {' and '.join(listed)}.")
    owners = np.repeat(np.arange(len(runs)), [len(run[step]) for run in runs])
    shared = _columns([{key: cell for key, cell in run.items() if key not in listed} for run in runs], "")
    columns = {name: column.take(owners) for name, column in shared.items()}
    for key in listed:
        cells = [cell for run in runs for cell in run[key]]
        columns[key] = _array(cells, set(map(type, cells)) - {type(None)})
    added = {name: columns[key] for name, key in (("step", "xs"), ("score", "ys")) if key in listed}
    return pa.table(columns | added)


def _columns(records: list[dict[str, Any]], prefix: str) -> dict[str, pa.Array]:
    columns: dict[str, pa.Array] = {}
    for key in {key: None for record in records for key in record}:
        cells = [record.get(key) for record in records]
        types = set(map(type, cells)) - {type(None)}
        if types == {dict}:
            columns |= _columns([cell or {} for cell in cells], f"{prefix}{key}.")
        else:
            columns[prefix + key] = _array(cells, types)
    return columns


def _array(cells: list[Any], types: set[type]) -> pa.Array:
    """Numbers, truth values or text. Anything else, and any mixture, is kept as its JSON."""
    if types == {int} and all(cell is None or -(2**63) <= cell < 2**63 for cell in cells):
        return pa.array(cells, pa.int64())
    if types <= {float} or types == {bool}:
        return pa.array(cells)
    if types <= {int, float, str} and types != {int} and all(c in _NOT_FINITE for c in cells if isinstance(c, str)):
        return pa.array([None if cell is None else float(cell) for cell in cells], pa.float64())
    return pa.array([cell if isinstance(cell, str | None) else json.dumps(cell) for cell in cells], pa.string())
