"""A CSV file as a table: quickly where a program wrote it, and otherwise cell by cell, with the same result."""

import functools
import re
import sys
import unicodedata
from collections.abc import Sequence, Set
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...schema.errors import Error
from .column_names import LABEL_NAMES, is_score, is_step
from .csv_cells import SEPARATORS, TOTAL, Row, read_cells
from .text_columns import TextColumn, check_decimal, is_number, spelling

_INTEGER, _DOUBLE, _TEXT, _EMPTY = pa.int64(), pa.float64(), pa.string(), pa.null()
_ON_ONE_THREAD = pyarrow.csv.ReadOptions(use_threads=False)  # Threads cost more than they save on a small file.
_ONLY_EMPTY_IS_NULL = pyarrow.csv.ConvertOptions(
    null_values=[""], strings_can_be_null=True, true_values=[], false_values=[]
)


class CsvReader(NamedTuple):
    """Reads CSV files. `numbers` (measurements) and `labels` (such as the method) are the columns that will be used.

    Those are checked where a file has them. Whether any other column is a measurement is judged by its name.
    """

    decimal: str | None = None
    numbers: Sequence[str] = ()
    labels: Sequence[str] = ()
    alone: bool = False  # Whether the file is the only one, so that it has all the columns that can be used.

    def finds_all_in(self, columns: Sequence[str]) -> bool:
        """Whether a lone table with these columns has every one that will be used, so that none is looked for."""
        wanted = set(map(str.casefold, [*self.numbers, *self.labels]))
        return self.alone and bool(wanted) and wanted <= set(map(str.casefold, columns))

    def read(self, file: str, data: bytes, also_numbers: Sequence[str] = ()) -> pa.Table:
        """The table in a file's bytes."""
        check_decimal(self.decimal)
        if not self.alone and not data.strip():
            return pa.table({})
        numbers = {*map(str.casefold, self.numbers), *also_numbers}
        labels = set(map(str.casefold, self.labels))
        table = None if self.decimal == "," else _read_plain(data, numbers, LABEL_NAMES | labels, bool(also_numbers))
        # Speed matters less for a lone table than that a condition finds 1.1 and 1.10 apart in any of its columns.
        if table is None or self.finds_all_in(table.column_names):
            return self._read_by_cell(Path(file), numbers, labels)
        return table

    def _read_by_cell(self, path: Path, numbers: set[str], labels: set[str]) -> pa.Table:
        """Read cell by cell, allowing for what spreadsheets and people do to a file."""
        wanted = numbers | labels
        cells = read_cells(path, lambda row: _header_score(row, wanted))
        folded = [name.casefold() for name in cells.header]
        all_named = self.finds_all_in(cells.header)
        columns = {}
        for position, (name, key) in enumerate(zip(cells.header, folded, strict=True)):
            by_name = not all_named and (is_step(name) or is_score(name))
            if folded.count(key) > 1 and (key in wanted or by_name):
                raise Error(f"{path} has {folded.count(key)} columns named {key!r}. Rename all but one.")
            if name and folded.count(key) == 1:
                column = TextColumn(cells, position, self.decimal)
                if key in labels or (not all_named and key in ("method", "task")):
                    column.check_labels()
                columns[name] = column.numbers() if key in numbers else column.labels()
                if by_name and key not in labels and pa.types.is_string(columns[name].type) and column.has_number():
                    columns[name] = column.numbers()
        return pa.table(columns)


def _header_score(row: Row, wanted: set[str]) -> int:
    """How much a row looks like the header. One that has every wanted name is the header for certain."""
    names = {cell.casefold() for cell in row if cell and not is_number(cell)}
    if wanted and wanted <= {cell.casefold() for cell in row}:
        return sys.maxsize
    if len(names) == 1 and re.search(f"[{SEPARATORS}]", "".join(names)):  # A whole line, split at the wrong separator.
        return 0
    known = sum(name in wanted or name in LABEL_NAMES or is_step(name) or is_score(name) for name in names)
    return len(names) + known + len(names & wanted)


def _read_plain(data: bytes, numbers: set[str], labels: Set[str], has_comment: bool) -> pa.Table | None:
    """Read a file as programs write it, with Arrow's fast parser. None if anything in it needs a closer look."""
    if has_comment and data.startswith(b"#"):
        data = data.partition(b"\n")[2]
    # Arrow takes a quote that is never closed for a long cell, and 0x10 for a number.
    if data.count(b'"') % 2 or b"0x" in data or b"0X" in data:
        return None
    try:
        table = pyarrow.csv.read_csv(pa.BufferReader(data), _ON_ONE_THREAD, convert_options=_ONLY_EMPTY_IS_NULL)
        schema = table.schema
        names = tuple(schema.names)
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return None
    if not _is_plain_header(names):
        return None
    every_column_has_gaps = True
    for name, column in zip(names, table.columns, strict=True):
        key, type_ = name.casefold(), column.type
        every_column_has_gaps = every_column_has_gaps and column.null_count > 0
        if type_ == _TEXT:
            plain = key not in numbers and _is_plain_text(column.unique().drop_null().to_pylist())
        else:  # As doubles, the labels 1.1 and 1.10 would be one, and so would large seeds.
            plain = type_ in (_INTEGER, _EMPTY) or (type_ == _DOUBLE and key not in labels)
        if not plain or (key in labels and column.null_count):
            return None
    if every_column_has_gaps:  # Only then can a row be blank.
        table = table.filter(functools.reduce(pc.or_, (column.is_valid() for column in table.columns)))
    return table.drop_columns("") if "" in names else table


@functools.lru_cache(64)
def _is_plain_header(names: tuple[str, ...]) -> bool:
    """Whether these are distinct names. Only the first may be empty, as pandas leaves that of its index."""
    named = names[1:] if names[0] == "" else names
    split_wrongly = re.search("[;\t|]", "".join(names))
    return len(named) > 1 and all(named) and not split_wrongly and _is_plain_text(named)


def _is_plain_text(cells: Sequence[str]) -> bool:
    """Whether distinct cells need no cleaning, and none is a number, a total, or another's spelling."""
    return len(set(map(spelling, cells))) == len(cells) and all(
        cell.isprintable()
        and cell == unicodedata.normalize("NFC", cell).strip()
        and not is_number(cell)
        and not TOTAL.fullmatch(cell)
        for cell in cells
    )
