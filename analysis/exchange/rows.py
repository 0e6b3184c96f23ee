"""The rows of a query's result as JSON values and as CSV, for the commands and for the viewer."""

import csv
import decimal
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from ...schema.runtime.terminal import printable

_WRITTEN_AS_IS = (int, float, type(None))


def unmixed(value: Any) -> Any:
    """The value itself, where it comes in a struct with a member for each type that its column has."""
    if not isinstance(value, dict) or len(value) < 2:
        return value
    members = [member for member in value.values() if member is not None]
    if len(members) > 1:
        return value
    from ..sql.types import is_mixed  # Arrow is slow to import.

    return next(iter(members), None) if is_mixed(list(map(str, value))) else value


def json_ready(value: Any) -> Any:
    """Convert a value to what strict JSON can hold.

    NaN and the infinities become text, so that they are not taken for null. So does a decimal with more digits than
    a float holds.
    """
    if isinstance(value, dict):
        value = unmixed(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, decimal.Decimal):
        if value == value.to_integral_value():
            return int(value)
        return float(value) if decimal.Decimal(repr(float(value))) == value else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def flat_cell(value: Any) -> Any:
    """A value as one cell of a table: lists and structs are JSON, and booleans are true and false."""
    value = unmixed(value)
    if isinstance(value, dict | list | tuple):
        return json.dumps(json_ready(value), ensure_ascii=False)
    return str(value).lower() if isinstance(value, bool) else value


def spreadsheet_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe in front keeps it text."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def write_csv_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula is escaped, and so is text that would command a terminal."""
    to_terminal = file.isatty()

    def cell(value: Any) -> Any:
        if not isinstance(value := flat_cell(value), str):
            return value
        return printable(spreadsheet_text(value)) if to_terminal else spreadsheet_text(value)

    csv.writer(file, lineterminator="\n").writerows(
        [value if type(value) in _WRITTEN_AS_IS else cell(value) for value in row]
        for row in itertools.chain([columns], rows)
    )
