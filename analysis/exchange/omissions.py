"""Collects what an export leaves out or changes, for one warning at the end."""

import re
from collections.abc import Iterable, Iterator

from ...schema.errors import Error, listing, warn
from .fields import Field
from .step_table import StepTable

_NOT_PLAIN_TEXT = re.compile("[\0\ud800-\udfff]")
BAD_NAME = "the name is taken, or not allowed"


class Omissions:
    """What one export could not write as it was stored."""

    def __init__(self, format: str) -> None:
        self.format = format
        self._left_out: dict[str, dict[str, None]] = {}  # Names by reason. The inner dicts are ordered sets.
        self._notes: dict[str, None] = {}

    def leave_out(self, name: str, why: str) -> None:
        self._left_out.setdefault(why, {})[name] = None

    def leave_out_field(self, field: Field, why: str) -> None:
        """Leave out a field. For an observation or an action raise instead, since the export would be useless."""
        if field.column in ("observation", "next_observation", "action"):
            raise Error(
                f"{self.format} cannot hold {field.name!r} ({why}). Choose episodes that are alike with where=, "
                "or export as parquet."
            )
        self.leave_out(field.name, why)

    def note(self, sentence: str) -> None:
        """Report a change to the data. The sentence lacks its subject, which is the export."""
        self._notes[sentence] = None

    def warn(self) -> None:
        """Issue one `DataWarning` that lists everything, if there is anything."""
        lists = [f"{listing(names, 50)} ({why})" for why, names in self._left_out.items()]
        sentences = [f"leaves out {'; '.join(lists)}."] if lists else []
        sentences += self._notes
        if sentences:
            warn(f"the {self.format} export {' It '.join(sentences)}")


def rectangular_fields(table: StepTable, fields: Iterable[Field], omissions: Omissions) -> Iterator[Field]:
    """The fields that fit one NumPy or HDF5 array. The others are left out."""
    for field in fields:
        if field.ragged:
            omissions.leave_out_field(field, "rows differ in shape or type")
        elif field.text and any(map(_NOT_PLAIN_TEXT.search, texts(table, field))):
            omissions.leave_out_field(field, "the text holds a NUL or is not Unicode")
        else:
            yield field


def texts(table: StepTable, field: Field) -> Iterator[str]:
    """Every value of a field of text."""
    stored = table.stored_field(field)
    for block in table.blocks(field.row_bytes, 0, int(table.row_edges(stored)[-1])):
        yield from (text for text in table.rows(stored, *block) if text is not None)


class UniqueNames:
    """The names that are in use inside one exported file.

    With a separator, names are paths, as in HDF5, and no name may be both an array and a group.
    """

    def __init__(self, taken: Iterable[str] = (), separator: str | None = None) -> None:
        self._arrays = set(taken)
        self._groups: set[str] = set()
        self._separator = separator

    def claim(self, name: str) -> bool:
        """Reserve a name. Returns False if it is taken or not allowed."""
        parts = name.split(self._separator) if self._separator else [name]
        groups = {(self._separator or "").join(parts[:size]) for size in range(1, len(parts))}
        if _NOT_PLAIN_TEXT.search(name) or {"", "."} & set(parts):
            return False
        if name in self._arrays or name in self._groups or groups & self._arrays:
            return False
        self._arrays.add(name)
        self._groups |= groups
        return True
