"""Splits a CSV file into cells, as programs and spreadsheets save it. Ambiguous input is an error."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...schema.errors import Error
from .files import read_text

Row = list[str]

SEPARATORS = ";\t,|"  # The comma comes late, since it may be a decimal mark.
TOTAL = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)
_HEADER_ROWS = 50  # How far down the header may be.
_MONITOR_COMMENT = re.compile(r'^\s*#\s*\{.*"t_start".*', re.MULTILINE)  # JSON, whose quotes are not those of CSV.


class Cells(NamedTuple):
    """The text in a CSV file: its header, and the rows below it that are not blank. All have one length."""

    path: Path
    header: Row
    rows: list[Row]
    separator: str

    def quote(self, row: Row) -> str:
        """A row as a message shows it."""
        return repr(self.separator.join(row).rstrip(self.separator)[:120])


class _Candidate(NamedTuple):
    """One way to parse a CSV file: a separator, and the row to take as the header."""

    separator: str
    rows: list[Row]
    header_index: int
    header_score: int
    filled_cells: int  # In the header.


def read_cells(path: Path, header_score: Callable[[Row], int]) -> Cells:
    """Read a file with each separator in turn. The header is the first row with the highest `header_score`."""
    text, candidates, failure = _MONITOR_COMMENT.sub("", read_text(path), count=1), [], ""
    for separator in [separator for separator in SEPARATORS if separator in text] or ",":
        try:
            rows = _parse_csv(text, separator)
        except csv.Error as error:
            failure = str(error)
            continue
        for position, row in enumerate(rows[:_HEADER_ROWS]):
            candidates.append(_Candidate(separator, rows, position, header_score(row), sum(map(bool, row))))
    best = max(candidates, key=lambda one: (one.header_score, -one.header_index, one.filled_cells), default=None)
    split = best and best.filled_cells > 1 and any(any(row[1:]) for row in best.rows[best.header_index + 1 :])
    if failure and not (best and best.header_score and split):
        raise Error(f"cannot read {path} as CSV. Look for an unclosed quote. {failure}")
    if best is None or best.header_index + 1 == len(best.rows):
        raise Error(f"{path} has no rows of scores. It needs a header, and a row for each score below it.")
    cells = Cells(path, best.rows[best.header_index], best.rows[best.header_index + 1 :], best.separator)
    _check_rows(cells)
    return cells


def _parse_csv(text: str, separator: str) -> list[Row]:
    """The rows that are not blank, padded to one length, with their cells stripped."""
    # Strict parsing reports a quote that is never closed, but it also refuses spaces after a closing quote.
    quoted_cell = f'(?<![^{separator}\n]) *"[^"]*(?:""[^"]*)*"'
    text = re.sub(f"({quoted_cell})(?: +(?=[{separator}]|$))?", r"\1", text, flags=re.MULTILINE)
    rows: list[Row] = []
    # A cell may hold a whole histogram. The limit is shared with the rest of the process, so it is put back.
    earlier_limit = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        for row in csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True):
            if any(row := [unicodedata.normalize("NFC", cell).strip() for cell in row]):
                rows.append(row)
    except csv.Error as error:
        raise csv.Error(f"It opens after row {len(rows):,} ({error}).") from None
    finally:
        csv.field_size_limit(earlier_limit)
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _check_rows(cells: Cells) -> None:
    """Refuse a cell under no name, and a last row that sums the others."""
    path, header, rows, separator = cells
    width = max(position for position, name in enumerate(header) if name) + 1
    for row in rows:
        if any(row[width:]):
            raise Error(
                f"{path}: the row {cells.quote(row)} has more cells than the header has names. "
                f"Name every column, and put quotes round a cell that holds {separator!r}."
            )
    first = next(filter(None, rows[-1]))
    if TOTAL.fullmatch(first) and not any(first in row for row in rows[:-1]):
        raise Error(f"{path} ends in what looks like a row of totals, {cells.quote(rows[-1])}. Delete that row.")
