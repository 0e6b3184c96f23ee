"""What a format's writer is given. It collects what the export leaves out or changes, for one warning at the end."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, listing, warn
from ..sql.outcomes import outcomes_of
from .fields import TEXT, Field
from .step_table import StepTable

_NOT_PLAIN_TEXT = re.compile("[\0\ud800-\udfff]")
BAD_NAME = "the name is taken, or not allowed"
NO_PLACE = "the format has no place for them"


class ExportJob:
    """One export of a table of steps."""

    path: Path  # The temporary file or folder to write.

    def __init__(self, format: str, table: StepTable, constants: Mapping[str, Mapping[str, Any]], target: Path) -> None:
        self.format, self.table = format, table
        self.constants = constants  # By run id.
        self.target = target  # The path that the user asked for.
        self.done = 0.0  # The fraction that is written, for the progress bar.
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

    def require(self, *columns: str) -> None:
        for column in columns:
            if not self.table.fields_of(column):
                raise Error(f"{self.format} needs {column}s, and these episodes have none. Export as parquet or npz.")

    def rectangular(self, fields: Iterable[Field]) -> Iterator[Field]:
        """The fields that fit one NumPy or HDF5 array. The others are left out."""
        for field in fields:
            if field.ragged:
                self.leave_out_field(field, "rows differ in shape or type")
            elif field.text and any(map(_NOT_PLAIN_TEXT.search, self.table.texts(field))):
                self.leave_out_field(field, "the text holds a NUL or is not Unicode")
            else:
                yield field

    def identifiers(self) -> dict[str, np.ndarray]:
        """Each track's `run` and `episode`, its `agent` and `seed` if some track has one, and its annotations."""
        tracks, groups = self.table.tracks, self.table.groups
        found = {"run": np.array([group.run_name for group in groups], TEXT)[tracks["group"]]}
        found["episode"] = tracks["episode"]
        if any(group.agent for group in groups):
            found["agent"] = np.array([group.agent for group in groups], TEXT)[tracks["group"]]
        if tracks["has_seed"].any():
            found["seed"] = np.ma.masked_array(tracks["seed"], ~tracks["has_seed"])
        for name, column in self.table.annotations.items():
            if pa.types.is_struct(column.type):
                self.leave_out(name, "an annotation of several types: export as parquet")
                continue
            blank = pa.scalar("" if column.type == pa.large_string() else np.nan if column.type == "double" else 0)
            values = column.fill_null(blank.cast(column.type)).to_numpy(zero_copy_only=False)
            found[name] = np.ma.masked_array(values, column.is_null().to_numpy(zero_copy_only=False))
        return found

    def is_flag(self, field: Field) -> bool:
        """Whether a field is one 0 or 1 on each step that has it. Only such a one may stand for success or an end."""
        if not field.is_real or math.prod(field.shape) != 1:
            return False
        return all(((block == 0) | (block == 1) | np.isnan(block)).all() for block in self.table.read(field))

    def successes(self) -> list[bool | None]:
        """Each track's `success` in the table `outcomes`. For one of several agents, only an annotation counts."""
        table, annotated = self.table, self.table.annotations.get("success")
        found = [None] * len(table.tracks) if annotated is None else annotated.to_pylist()
        for track, (group, position) in enumerate(table.tracks[["group", "position"]].tolist()):
            if found[track] is None and not table.groups[group].agent:
                values, known, _ = outcomes_of(table.groups[group].run)
                found[track] = bool(values[position, 0]) if known[position, 0] else None
        return found

    def splits(self) -> dict[Field, np.ndarray]:
        """Which tracks are in each split. A split is a flag `info.split.NAME` that changes in no track."""
        table, splits = self.table, {}
        for field in table.fields_of("info"):
            if field.keys[1:-1] == ("split",) and field.dtype == np.bool_ and not field.shape:
                flags = np.concatenate(list(table.read(field)))
                inside = flags[table.edges[:-1]]
                if (inside.repeat(table.tracks["length"]) == flags).all():
                    splits[field] = inside
        return splits


class UniqueNames:
    """The names that are in use inside one exported file.

    With `as_paths`, names are paths, as in HDF5, and no name may be both an array and a group.
    """

    def __init__(self, taken: Iterable[str] = (), as_paths: bool = False) -> None:
        self._arrays = set(taken)
        self._groups: set[str] = set()
        self._as_paths = as_paths

    def claim(self, name: str) -> bool:
        """Reserve a name. Returns False if it is taken or not allowed."""
        parts = name.split("/") if self._as_paths else [name]
        groups = {"/".join(parts[:size]) for size in range(1, len(parts))}
        if _NOT_PLAIN_TEXT.search(name) or {"", "."} & set(parts):
            return False
        if name in self._arrays or name in self._groups or groups & self._arrays:
            return False
        self._arrays.add(name)
        self._groups |= groups
        return True
