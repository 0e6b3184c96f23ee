"""Prints rows as a table for people, or as CSV or JSON for programs."""

import csv
import decimal
import itertools
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from ..schema.terminal import printable
from .options import Format

_MOST_TABLE_ROWS = 1000


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]], format: Format) -> None:
    if format is Format.table:
        _print_table(columns, rows)
    elif format is Format.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows(map(_csv_cell, row) for row in itertools.chain([columns], rows))
    else:
        keys = [name if name not in columns[:i] else f"{name}_{i}" for i, name in enumerate(columns)]
        opening = "["
        for row in rows:
            print(opening, json.dumps(json_ready(dict(zip(keys, row, strict=True)))), sep="\n", end="")
            opening = ","
        print("[]" if opening == "[" else "\n]")


def json_ready(value: Any) -> Any:
    """A value as strict JSON holds it. NaN and the infinities become text, so that they are not taken for null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return json.dumps(json_ready(value))
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # A spreadsheet runs text that starts like a formula. The apostrophe keeps it text.
    text = f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")) else value
    return printable(text) if sys.stdout.isatty() else text


def cell_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{printable(str(key))}: {cell_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(cell_text, value))}]"
    return "NULL" if value is None else str(value).lower() if isinstance(value, bool) else printable(str(value))


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Columns are as wide as their cells: a number that is wrapped or cut would be misread."""
    from rich.cells import cell_len

    shown = list(itertools.islice(rows, _MOST_TABLE_ROWS + 1))
    lines = [list(map(printable, columns)), *(list(map(cell_text, row)) for row in shown[:_MOST_TABLE_ROWS])]
    widths = [max(cell_len(line[i]) for line in lines) for i in range(len(columns))]
    numeric = [any(type(row[i]) in (int, float, decimal.Decimal) for row in shown) for i in range(len(columns))]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [pad + cell if right else cell + pad for cell, pad, right in zip(line, pads, numeric, strict=True)]
        print("  ".join(cells).rstrip())
    if len(shown) > _MOST_TABLE_ROWS:
        print(f"(only the first {_MOST_TABLE_ROWS:,} rows: --format csv or json prints them all)")
