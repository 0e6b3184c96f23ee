"""Reads a column of a CSV file's cells as numbers or as labels. Ambiguous input is an error."""

import contextlib
import re
import unicodedata

import pyarrow as pa

from ...schema.errors import Error
from .csv_cells import Cells

_THOUSANDS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # With either mark.
_SIGN = "[-+\N{MINUS SIGN}]?"


class _NumberFormat:
    """Numbers with one decimal mark. `other` is the other mark, which may separate thousands."""

    def __init__(self, mark: str, other: str) -> None:
        whole = f"[1-9][0-9]{{0,2}}(?:[{other}{_THOUSANDS}][0-9]{{3}})+|[0-9]+"
        digits = f"(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
        self._pattern = re.compile(f"{_SIGN}(?:(?:{digits})(?:e{_SIGN}[0-9]+)?|nan|inf|infinity)", re.I | re.ASCII)
        self._as_python = str.maketrans(f"{mark}\N{MINUS SIGN}", ".-", other + _THOUSANDS)

    def parse(self, text: str) -> float | None:
        return float(text.translate(self._as_python)) if self._pattern.fullmatch(text) else None


_NUMBER_FORMATS = {".": _NumberFormat(".", ","), ",": _NumberFormat(",", ".")}


def check_decimal(decimal: str | None) -> None:
    if decimal not in (None, *_NUMBER_FORMATS):
        raise Error(f"decimal (--decimal) is the mark before a fraction, '.' or ',', not {decimal!r}.")


def is_number(text: str) -> bool:
    return any(each.parse(text) is not None for each in _NUMBER_FORMATS.values())


def spelling(label: str) -> str:
    """Equal for labels that a reader would take for the same."""
    return re.sub(r"\.0*$", "", "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label))).casefold())


class TextColumn:
    """The cells of one column, as text."""

    def __init__(self, file: Cells, position: int, decimal: str | None) -> None:
        self.name = file.header[position]
        self._file, self._decimal = file, decimal
        self._cells = [row[position] for row in file.rows]
        self._distinct = [cell for cell in dict.fromkeys(self._cells) if cell]

    def numbers(self) -> pa.Array:
        """Doubles, NULL where a cell is empty."""
        values = self._parse_numbers()
        return pa.array([values.get(cell) for cell in self._cells], pa.float64())

    def labels(self) -> pa.Array:
        """Numbers if every cell is one and no two become equal, as the versions 1.1 and 1.10 would. Otherwise text."""
        if all(re.fullmatch("0|-?[1-9][0-9]{0,37}", cell) for cell in self._distinct):
            # Seeds run to 2^64 - 1, and a double would round neighbours together.
            whole = {cell: int(cell) for cell in self._distinct}
            for type_, least in ((pa.int64(), -(2**63)), (pa.uint64(), 0)):
                if all(least <= number < least + 2**64 for number in whole.values()):
                    return pa.array([whole.get(cell) for cell in self._cells], type_)
        with contextlib.suppress(Error):
            values = self._parse_numbers()
            if len(set(values.values())) == len(values):
                return pa.array([values.get(cell) for cell in self._cells])
        return pa.array([cell or None for cell in self._cells])

    def has_number(self) -> bool:
        return any(map(is_number, self._distinct))

    def check_labels(self) -> None:
        """Refuse an empty cell, or one label spelled two ways, which would split its group in two."""
        if "" in self._cells:
            raise self._error("", f"has no {self.name}. Fill it in, or delete the row")
        spellings: dict[str, str] = {}
        for cell in self._distinct:
            first = spellings.setdefault(spelling(cell), cell)
            if first != cell:
                raise Error(
                    f"{self._file.path}: {self.name} is spelled both {first!r} and {cell!r}. "
                    "Spell them alike, or give them different names if they are different."
                )

    def _parse_numbers(self) -> dict[str, float]:
        """The number in each distinct cell. One decimal mark must fit them all, and leave no doubt."""
        # A comma-separated file with no comma inside these cells uses the decimal point.
        plain = self._file.separator == "," and not any("," in cell for cell in self._distinct)
        marks = self._decimal or ("." if plain else ".,")
        readings = []
        for mark in marks:
            reading = {}
            for cell in self._distinct:
                if (number := _NUMBER_FORMATS[mark].parse(cell)) is None:
                    break
                reading[cell] = number
            readings.append(reading)
        best = max(readings, key=len)
        if len(best) < len(self._distinct):
            odd = self._distinct[len(best)]
            fault = "has another decimal mark than expected" if is_number(odd) else "is not a number"
            raise self._error(odd, f"has {odd!r} for {self.name}, which {fault}. Correct it, or delete the row")
        for other in readings:
            if other is best or len(other) < len(best):
                continue
            # Compared by repr, since NaN does not equal itself.
            if odd := next((cell for cell in best if repr(best[cell]) != repr(other[cell])), ""):
                choice = f"{best[odd]:.10g} or {other[odd]:.10g}"
                raise self._error(odd, f"has {odd!r} for {self.name}, which may be {choice}. Pass --decimal '.' or ','")
        return best

    def _error(self, cell: str, fault: str) -> Error:
        row = self._file.rows[self._cells.index(cell)]
        return Error(f"{self._file.path}: the row {self._file.quote(row)} {fault}.")
