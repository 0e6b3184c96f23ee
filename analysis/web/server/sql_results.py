"""A query's result for the SQL page, and as a CSV file."""

import csv
import io
import re
from collections.abc import Iterator
from typing import TypedDict

from ...exchange.spreadsheet import as_text
from ...sql.restricted_process import TextRows

_MAX_CELL_LENGTH = 10_000  # On the page. A download holds every character.
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\([\d, ]*\)")


class ResultColumn(TypedDict):
    name: str
    type: str
    numeric: bool


class ResultPage(TypedDict):
    columns: list[ResultColumn]
    rows: list[list[str | None]]
    more: bool  # Whether the result has further rows.
    warnings: list[str]


def result_page(result: TextRows, max_rows: int) -> ResultPage:
    columns: list[ResultColumn] = [
        {"name": name, "type": type_, "numeric": bool(_NUMERIC_TYPE.fullmatch(type_))}
        for name, type_ in zip(result.rows.column_names, result.types, strict=True)
    ]
    cells = (column.to_pylist() for column in result.rows.slice(0, max_rows).columns)
    rows = [[_shortened(text) for text in row] for row in zip(*cells, strict=True)]
    return {"columns": columns, "rows": rows, "more": len(result.rows) > max_rows, "warnings": result.warnings}


def _shortened(text: str | None) -> str | None:
    if text is None or len(text) <= _MAX_CELL_LENGTH:
        return text
    return f"{text[:_MAX_CELL_LENGTH]}… ({len(text) - _MAX_CELL_LENGTH:,} more characters are in the download)"


def csv_pieces(result: TextRows) -> Iterator[str]:
    """The text of a CSV file. Text that a spreadsheet would run as a formula is escaped, and numbers are not."""
    numeric = [bool(_NUMERIC_TYPE.fullmatch(type_)) for type_ in result.types]
    yield _csv_text([[as_text(name) for name in result.rows.column_names]])
    for batch in result.rows.to_batches(max_chunksize=10_000):
        columns = [
            [text if is_number or text is None else as_text(text) for text in column.to_pylist()]
            for column, is_number in zip(batch.columns, numeric, strict=True)
        ]
        yield _csv_text([list(row) for row in zip(*columns, strict=True)])


def _csv_text(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()
