"""Finds the table in a CSV file, as programs and spreadsheets save it, and has Arrow split it into cells."""

import functools
import re
import sys
import unicodedata
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from ...schema.errors import Error
from .column_names import LABEL_NAMES, is_score, is_step
from .files import warn_of_cut_row
from .numbers import is_number

_SEPARATORS = ";\t,|"  # The comma comes late, since it may be a decimal mark.
_HEADER_LINES = 50  # How far down the header may be.
_TOTAL = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)


class Cells(NamedTuple):
    """The text in a CSV file: its header, and a column for each name, NULL where a cell is empty."""

    file: str
    header: list[str]
    columns: list[pa.Array]
    separator: str

    def error(self, row: int, fault: str) -> Error:
        text = self.separator.join(column[row].as_py() or "" for column in self.columns).rstrip(self.separator)
        return Error(f"{self.file}: the row {text[:120]!r} {fault}.")


class _Header(NamedTuple):
    """A line as a header, split at the separator that suits it best."""

    score: int
    known: int  # How many of its names are wanted, or are the usual ones of a step, a score or a label.
    separator: str


def read_cells(file: str, text: str, wanted: frozenset[str]) -> Cells:
    """The cells below the header. `wanted` are the names that will be used, in lower case."""
    text = unicodedata.normalize("NFC", text)
    start, (_, known, separator) = _find_header(text, wanted)
    text = _whole_rows(file, text[start:], separator)
    columns = [column.chunk(0) for column in _split(file, text, separator).columns] if text.strip() else []
    header = [(column[0].as_py() or "").strip() for column in columns]
    cells = Cells(file, header, [column[1:] for column in columns], separator)
    if not known and (names := list(filter(None, header))) and 2 * sum(map(is_number, names)) >= len(names):
        raise Error(f"{file} must have a header that names its columns, but starts with {separator.join(header)!r}.")
    if columns and len(columns[0]) > 1:
        _check_rows(cells)
    return cells


def _find_header(text: str, wanted: frozenset[str]) -> tuple[int, _Header]:
    """Where the line starts that looks most like a header. Titles and comments may come before it."""
    candidates: list[tuple[int, _Header]] = []
    start = 0
    while start < len(text) and len(candidates) < _HEADER_LINES:
        end = text.find("\n", start) + 1 or len(text)
        candidates.append((start, header := _as_header(text[start:end], wanted)))
        if header.score == sys.maxsize or (header.known > 1 and text[end : end + 1].isdigit()):
            break
        start = end
    return max(candidates, key=lambda candidate: candidate[1].score, default=(0, _Header(0, 0, ",")))


@functools.lru_cache(256)
def _as_header(line: str, wanted: frozenset[str]) -> _Header:
    if line.lstrip('" ').startswith("#{"):  # The JSON that a monitor file starts with.
        return _Header(-1, 0, ",")
    readings = []
    for separator in [separator for separator in _SEPARATORS if separator in line] or ",":
        cells = {cell.strip().strip('"').strip().casefold() for cell in line.split(separator)} - {""}
        names = {cell for cell in cells if cell in wanted or not is_number(cell)}
        known = sum(name in wanted or name in LABEL_NAMES or is_step(name) or is_score(name) for name in names)
        score = sys.maxsize if wanted and wanted <= names else len(names) + known + len(names & wanted)
        readings.append(_Header(score, known, separator))
    return max(readings, key=lambda reading: reading.score)


def _whole_rows(file: str, text: str, separator: str) -> str:
    """The text from the header on, without blank rows, the headers of later jobs, and the rows that were cut short."""
    header, _, body = text.partition("\n")
    width = header.count(separator)
    jobs = body.split(f"{header}\n") if width else [body]
    for number, job in enumerate(jobs[:-1]):
        if job and not job.endswith("\n"):
            warn_of_cut_row(file)
            jobs[number] = job[: job.rfind("\n") + 1]
    # A fence, as round a table copied from Markdown, is blank too. The first look ahead passes most lines quickly.
    blank = f'\n(?=[ \t{separator}`\n]|"")(?:(?:[ \t{separator}]|"")+|```|(?=\n))(?![^\n])'
    text = re.sub(blank, "", "".join([header, "\n", *jobs]))
    start, quoted, end = f"(?<![^{separator}\n])", '"[^"]*+(?:""[^"]*+)*+"', f"(?![^{separator}\n])"
    if '"' not in text or re.fullmatch(f'(?:[^"]*+{start}{quoted}{end})*+[^"]*+', text):
        return text

    # Arrow takes a quote after a space for text, and a quote that is never closed for one long cell.
    cut: list[int] = []

    def unpadded(cell: re.Match[str]) -> str:
        if not cell[1]:
            rest = cell.string[cell.end() :]
            if any(line.count(separator) >= width for line in rest.split("\n")[1:]):
                row = cell.string.count("\n", 0, cell.start())
                raise Error(f"cannot read {file} as CSV. Look for an unclosed quote. It opens after row {row:,}.")
            cut.append(len(rest) + 1)
        return cell[1] or '"'

    text = re.sub(f'{start} *(?:({quoted}) *{end}|")', unpadded, text)
    if cut:
        warn_of_cut_row(file)
        return text[: text.rfind("\n", 0, -cut[0]) + 1]
    return text


def _split(file: str, text: str, separator: str) -> pa.Table:
    """Every cell as text, with the header as the first row. Empty cells at the end of a row may be left out."""
    uneven: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    data = (text if text.endswith("\n") else f"{text}\n").encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data), autogenerate_column_names=True),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=set_aside),
            _as_text(data.count(separator.encode(), 0, data.find(b"\n")) + 1),
        )
    except (pa.ArrowInvalid, OverflowError) as error:
        raise Error(f"cannot read {file} as CSV: {error}. Past 2 GB, save it as Parquet.") from None
    if not uneven:
        return table
    evened = {}
    for row in uneven:
        lacking = row.expected_columns - row.actual_columns
        if "\n" in row.text or not row.text.endswith(separator * -lacking):
            raise Error(f"{file}: the row {row.text[:120]!r} {_uneven_fault(separator, lacking < 0)}.")
        evened[row.text] = row.text + separator * lacking if lacking > 0 else row.text[:lacking]
    *lines, last = text.split("\n")
    if last in evened and len(evened[last]) > len(last):
        warn_of_cut_row(file)
        last = ""
    return _split(file, "\n".join(evened.get(line, line) for line in [*lines, last]), separator)


@functools.lru_cache(64)
def _as_text(width: int) -> pyarrow.csv.ConvertOptions:
    types = {f"f{position}": pa.string() for position in range(width)}
    return pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types, null_values=[""], strings_can_be_null=True)


def _uneven_fault(separator: str, more: bool = True) -> str:
    return (
        f"has {'more' if more else 'fewer'} cells than the header has names. "
        f"Name every column, and put quotes round a cell that holds {separator!r}"
    )


def _check_rows(cells: Cells) -> None:
    """Refuse a cell to the right of the last name, and a last row that sums the others."""
    for name, column in zip(reversed(cells.header), reversed(cells.columns), strict=True):
        if name:
            break
        for row, cell in enumerate(column.to_pylist()):
            if cell and cell.strip():
                raise cells.error(row, _uneven_fault(cells.separator))
    column = next((column for column in cells.columns if column[-1].is_valid), cells.columns[0])
    first = column[-1].as_py() or ""
    if _TOTAL.fullmatch(first.strip()) and column.to_pylist().count(first) == 1:
        raise cells.error(-1, "looks like a row of totals. Delete it")
