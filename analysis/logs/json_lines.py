"""Logs with a JSON object on each line, as Weights & Biases, Stable-Baselines3 and many training loops write them."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...schema.errors import Error, warn
from .files import read_text

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # Weights & Biases writes these as text.


def read_json_lines(file: str) -> pa.Table:
    """A row for each object, or for each in a file that is one list. The key `b` within `a` is the column `a.b`."""
    text = read_text(Path(file))
    lines = [text] if text.lstrip().startswith("[") else text.split("\n")
    records: list[Any] = []
    for number, line in enumerate(lines, 1):
        try:
            parsed = json.loads(line) if line.strip() else []
        except (ValueError, RecursionError) as error:
            if number < len(lines) or not records:
                raise Error(f"line {number:,} of {file} is not JSON ({error}). Give each object one line.") from None
            warn(f"the last line of {file} is cut short, and is left out. Read it again once training has ended.")
            break
        records += parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(record, dict) for record in records):
        raise Error(f'{file} must hold JSON objects, such as {{"step": 100, "reward": 1.5}}, one on each line.')
    return pa.table(_columns(records, ""))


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
