"""A CSV file as a table of numbers and labels. Ambiguous input is an error."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...schema.errors import Error
from .column_names import LABEL_NAMES, is_score, is_step
from .csv_cells import Cells, read_cells
from .numbers import is_number, parse, standard_form


class CsvReader(NamedTuple):
    """Reads CSV files. `numbers` (measurements) and `labels` (such as the method) are the columns that will be used.

    Those are checked where a file has them. Whether any other column is a measurement is judged by its name.
    """

    decimal: str | None = None
    numbers: Sequence[str] = ()
    labels: Sequence[str] = ()
    restores: bool | None = None  # Whether a fall in step is a restore, if the user has said so.
    alone: bool = False  # Whether the file is the only one, so that it has all the columns that can be used.

    def finds_all_in(self, columns: Sequence[str]) -> bool:
        """Whether a lone table with these columns has every one that will be used, so that none is looked for."""
        wanted = set(map(str.casefold, [*self.numbers, *self.labels]))
        return self.alone and bool(wanted) and wanted <= set(map(str.casefold, columns))

    def read(self, file: str, text: str) -> pa.Table:
        numbers, labels = frozenset(map(str.casefold, self.numbers)), frozenset(map(str.casefold, self.labels))
        cells = read_cells(file, text, numbers | labels)
        keys = [name.casefold() for name in cells.header]
        all_named = self.finds_all_in(keys)
        columns = {}
        for name, key, column in zip(cells.header, keys, cells.columns, strict=True):
            measured = not all_named and key not in labels and (is_step(name) or is_score(name))
            if keys.count(key) > 1 and (measured or key in numbers or key in labels):
                raise Error(f"{file} has {keys.count(key)} columns named {key!r}. Rename all but one.")
            if not name or keys.count(key) > 1:
                continue
            if key in labels or (not all_named and key in ("method", "task")):
                _check_labels(cells, name, column)
            if key in numbers:
                columns[name] = self.as_numbers(cells, name, column)
            elif all_named or key in labels or key in LABEL_NAMES:
                columns[name] = self.as_labels(cells, name, column)
            else:
                columns[name] = self._as_numbers_or_text(cells, name, column, measured)
        return pa.table(columns)

    def as_numbers(self, cells: Cells, name: str, column: pa.Array) -> pa.Array:
        """One decimal mark must fit every cell, and leave no doubt."""
        if column.null_count == len(column):
            return pa.nulls(len(column), pa.float64())
        marks = self.decimal or ".,"
        # A point is a decimal mark between commas, or where it cannot be one between thousands.
        if "." in marks and (self.decimal or cells.separator == "," or not is_number(column[0].as_py() or "0", ",")):
            with contextlib.suppress(pa.ArrowInvalid):
                return parse(column)
        column = _stripped(column)
        if not self.decimal and cells.separator == "," and not pc.any(pc.match_substring(column, ",")).as_py():
            marks = "."
        best, *others = sorted((standard_form(column, mark) for mark in marks), key=lambda form: form.null_count)
        if best.null_count > column.null_count:
            row = pc.index(pc.and_(best.is_null(), column.is_valid()), True).as_py()
            odd = column[row].as_py()
            fault = "has another decimal mark than expected" if is_number(odd) else "is not a number"
            raise cells.error(row, f"has {odd!r} for {name}, which {fault}. Correct it, or delete the row")
        if others and others[0].null_count == best.null_count:
            first, second = (form.cast(pa.float64()).to_numpy(zero_copy_only=False) for form in (best, others[0]))
            for row in np.flatnonzero((first != second) & ~np.isnan(first))[:1].tolist():
                choice = f"{first[row]:.10g} or {second[row]:.10g}"
                fault = f"has {column[row].as_py()!r} for {name}, which may be {choice}"
                raise cells.error(row, f"{fault}. Pass --decimal '.' or ',' (decimal=)")
        return parse(best) if best.null_count < len(best) else best.cast(pa.float64())

    def as_labels(self, cells: Cells, name: str, column: pa.Array) -> pa.Array:
        """Numbers if every cell is one and no two become equal, as the versions 1.1 and 1.10 would. Otherwise text."""
        values = self._as_numbers_or_text(cells, name, column, measured=False)
        if values.type == pa.string() or len(values.unique()) == len(_stripped(column.unique()).unique()):
            return values
        return _stripped(column)

    def _as_numbers_or_text(self, cells: Cells, name: str, column: pa.Array, measured: bool) -> pa.Array:
        """A column that is named like a measurement is text only if it holds no number."""
        first = (column[0].as_py() or "").strip() if len(column) else ""
        if measured or not first or first[0].isdigit() or is_number(first):
            try:
                return self.as_numbers(cells, name, column)
            except Error:
                if measured and any(map(is_number, _stripped(column).unique().drop_null().to_pylist())):
                    raise
        return _stripped(column)


def _stripped(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def _check_labels(cells: Cells, name: str, column: pa.Array) -> None:
    """Refuse an empty cell, or one label spelled two ways, which would split its group in two."""
    spellings: dict[str, str] = {}
    for cell in column.unique().to_pylist():
        if not (label := (cell or "").strip()):
            raise cells.error(column.to_pylist().index(cell), f"has no {name}. Fill it in, or delete the row")
        plain = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label))).casefold()
        if (first := spellings.setdefault(re.sub(r"\.0*$", "", plain), label)) != label:
            raise Error(
                f"{cells.file}: {name} is spelled both {first!r} and {label!r}. "
                "Spell them alike, or give them different names if they are different."
            )
