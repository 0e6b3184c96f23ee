"""Reads a run's notes and annotations, and says which count: for each name, episode and step, the latest.

Both are stored as entries. A note is a text under the name NOTE, which no annotation can have.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from ..read import decode
from ..read.shard import ShardRows
from ..records import Note, NotesSummary
from .file_summary import FileKey, FileSummary

NOTE = "_note"
REMOVED, BOOL, INTEGER, FLOAT, TEXT = range(5)
Value = bool | int | float | str
_EPOCH, _TICK = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class Entries(NamedTuple):
    """What was written under one name, as int64 arrays. docs/format.md gives their meaning."""

    episode: np.ndarray
    digest: np.ndarray
    step: np.ndarray
    stamp: np.ndarray
    type: np.ndarray
    value: np.ndarray
    texts: Sequence[str] = ()

    def take(self, chosen: np.ndarray | slice) -> "Entries":
        return Entries._make([*(array[chosen] for array in self[:-1]), self.texts])

    def values(self) -> list[Value]:
        decoded = zip(self.type.tolist(), self.value.tolist(), self.value.view("<f8").tolist(), strict=True)
        return [
            self.texts[value] if type_ == TEXT else real if type_ == FLOAT else bool(value) if type_ == BOOL else value
            for type_, value, real in decoded
        ]


def stamp_of(moment: datetime) -> int:
    return (moment - _EPOCH) // _TICK


def short_digests(digests: np.ndarray) -> np.ndarray:
    return digests.astype("S8").view("<i8")


def latest(parts: Sequence[Entries]) -> Entries:
    """The entry that counts in each place, removals too, by episode and step. Each part is in that form already."""
    if len(parts) == 1:
        return parts[0]
    texts = sorted({text for part in parts for text in part.texts})
    rank, arrays = {text: position for position, text in enumerate(texts)}, [[np.empty(0, "<i8")] * 6]
    for part in parts:
        value, is_text = part.value.copy(), part.type == TEXT
        value[is_text] = np.array([rank[text] for text in part.texts], "<i8")[value[is_text]]
        arrays.append([part.episode, part.digest, part.step, part.stamp, part.type, value])
    keys = [np.concatenate(column) for column in zip(*arrays, strict=True)]
    order = np.argsort(keys[0], kind="stable")
    is_repeat = np.diff(keys[0][order], prepend=-1) == 0
    shared = np.flatnonzero(is_repeat | np.roll(is_repeat, -1))  # Only these need the slower sort by every key.
    order[shared] = among = order[shared][np.lexsort([key[order[shared]] for key in reversed(keys)])]
    outdated = shared[:-1][np.all([key[among[1:]] == key[among[:-1]] for key in keys[:3]], axis=0)]
    return Entries._make([*keys, texts]).take(np.delete(order, outdated))


def summary_of(file: FileSummary) -> NotesSummary:
    if "notes" not in file.description:
        return file.description["entries"]
    stamps = _format_2_entries(file).stamp
    return {"types": {NOTE: [TEXT]}, "count": len(stamps), "stamp": int(stamps.max(initial=0))}


def _format_2_entries(file: FileSummary) -> Entries:
    notes = file.description["notes"]
    digests = short_digests(np.array([bytes.fromhex(note["digest"]) for note in notes], "S32"))
    rows = [
        (
            note["episode"],
            digests[position],
            -1 if note["step"] is None else note["step"],
            stamp_of(datetime.fromisoformat(note["created_at"])),
            REMOVED if note["text"] is None else TEXT,
            position,
        )
        for position, note in enumerate(notes)
    ]
    return Entries._make([*np.array(rows, "<i8").reshape(-1, 6).T, [note["text"] or "" for note in notes]])


def read_entries(file: FileSummary, name: str) -> Entries:
    if "notes" in file.description:
        return _format_2_entries(file)
    rows = ShardRows(file.open(), [0])
    with rows.shard.checked:
        [stored] = decode.rows(rows.layout.columns["constants"].fields()[name], rows, 0, 1)
        arrays = [stored[key].astype("<i8", casting="safe") for key in Entries._fields[:-1]]
        found = Entries._make([*arrays, list(stored["texts"])])
        "".join(found.texts).encode()  # Refuses what is not text.
        used = found.value[found.type == TEXT]
        if (
            {array.shape for array in arrays} != {(len(found.episode),)}
            or (np.diff(found.episode, prepend=0) < 0).any()
            or ((found.type < REMOVED) | (found.type > TEXT) | (found.stamp < 0) | (found.step < -1)).any()
            or (found.stamp > summary_of(file)["stamp"]).any()
            or ((used < 0) | (used >= len(found.texts))).any()
        ):
            raise ValueError("its entries are not valid")
    return found


class Notes:
    """The notes and annotations of one snapshot. A name's entries are read when they are first needed.

    Attributes:
        types: By name, the types that its entries have, whether or not those still count.
        stamp: The latest of any entry.
    """

    def __init__(
        self, files: Sequence[FileSummary], episodes: Sequence[np.ndarray], earlier: "Notes | None" = None
    ) -> None:
        """`episodes` has the tables of those that count, each in the order of their numbers."""
        self.files = [file for file in files if file.kind == "notes"]
        self.summaries = {file.key: summary_of(file) for file in self.files}
        self.stamp = max((summary["stamp"] for summary in self.summaries.values()), default=0)
        self.types: dict[str, set[int]] = {}
        for name, types in sorted(item for summary in self.summaries.values() for item in summary["types"].items()):
            self.types.setdefault(name, set()).update(types)
        self._episodes = episodes
        self._read: dict[FileKey, dict[str, Entries]] = {
            key: earlier._read.get(key, {}) if earlier else {} for key in self.summaries
        }
        self._counted: dict[str, Entries] = {}

    @property
    def annotations(self) -> list[str]:
        """The names that may have a value."""
        return [name for name, types in self.types.items() if types and name != NOTE]

    def stored(self, name: str, files: Sequence[FileSummary] | None = None) -> list[Entries]:
        """A name's entries in each of the files that has some."""
        having = [
            file for file in (self.files if files is None else files) if name in self.summaries[file.key]["types"]
        ]
        for file in having:
            if name not in self._read[file.key]:
                self._read[file.key][name] = read_entries(file, name)
        return [self._read[file.key][name] for file in having]

    def counted(self, name: str) -> Entries:
        """The values that a name has on the episodes that count."""
        if name not in self._counted:
            found = latest(self.stored(name))
            present = np.zeros(len(found.episode), bool)
            for rows in filter(len, self._episodes if name == NOTE else self._episodes[:1]):
                at = np.searchsorted(rows["episode"], found.episode).clip(max=len(rows) - 1)
                present |= (rows["episode"][at] == found.episode) & (short_digests(rows["digest"][at]) == found.digest)
            present &= found.type != REMOVED
            self._counted[name] = found if present.all() else found.take(present)
        return self._counted[name]

    def on_episode(self, name: str, row: np.void) -> Entries:
        found = self.counted(name)
        own = found.take(slice(*found.episode.searchsorted([row["episode"], row["episode"] + 1])))
        return own.take(own.digest == short_digests(np.array([row["digest"]])))

    def annotations_on(self, row: np.void) -> dict[str, Value]:
        return {name: value for name in self.annotations for value in self.on_episode(name, row).values()}

    def notes_on(self, row: np.void) -> list[Note]:
        """An episode's own note first, and then those on its steps."""
        own = self.on_episode(NOTE, row)
        steps = [None if step < 0 else step for step in own.step.tolist()]
        return [{"step": step, "text": str(text)} for step, text in zip(steps, own.values(), strict=True)]

    def lacks(self, file: FileSummary, deleted: np.ndarray) -> bool:
        """Whether another database's file has an entry that would count here."""
        for name in summary_of(file)["types"]:
            ours, theirs = self.stored(name), read_entries(file, name)
            both = latest([*ours, theirs.take(~np.isin(theirs.episode, deleted))])
            # With no rows, `theirs` only makes the positions of the texts agree.
            if not all(map(np.array_equal, both[:-1], latest([*ours, theirs.take(slice(0))])[:-1])):
                return True
        return False
