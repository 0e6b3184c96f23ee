"""Numbers as spreadsheets write them: with either decimal mark, marks between thousands, and a true minus sign."""

import contextlib
import re

import pyarrow as pa
import pyarrow.compute as pc

_THOUSANDS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"  # With either mark.
_MINUS = "\N{MINUS SIGN}"
_GROUPING = {".": f"[,{_THOUSANDS}]", ",": f"[.{_THOUSANDS}]"}
_PATTERNS = {
    mark: re.compile(
        f"(?i)^[-+{_MINUS}]?(?:(?:(?:[1-9][0-9]{{0,2}}(?:{grouping}[0-9]{{3}})+|[0-9]+)(?:[{mark}][0-9]*)?"
        f"|[{mark}][0-9]+)(?:e[-+{_MINUS}]?[0-9]+)?|nan|inf|infinity)$"
    )
    for mark, grouping in _GROUPING.items()
}


def is_number(text: str, marks: str = ".,") -> bool:
    return any(_PATTERNS[mark].match(text) for mark in marks)


def standard_form(cells: pa.Array, mark: str) -> pa.Array:
    """The cells as Arrow parses numbers, NULL where one is no number with this decimal mark."""
    cells = pc.if_else(pc.match_substring_regex(cells, _PATTERNS[mark].pattern), cells, None)
    cells = pc.replace_substring_regex(cells, _GROUPING[mark], "")
    return pc.replace_substring(pc.replace_substring(cells, mark, "."), _MINUS, "-")


def parse(cells: pa.Array) -> pa.Array:
    """Integers if all are written as such, and otherwise doubles. Raises `ArrowInvalid` for any other text."""
    if (cells.drop_null() if cells.null_count else cells)[-1].as_py().lstrip("-").isdigit():
        for type_ in (pa.int64(), pa.uint64()):  # Seeds run to 2^64 - 1, and a double would round neighbours together.
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(type_)
    return cells.cast(pa.float64())
