"""Which of the notes in a run's files count: for each episode and step, the latest."""

import bisect
from collections.abc import Iterable

from ..records import Note
from .file_summary import FileSummary

# An episode's number and digest, and a step, which is -1 for the episode as a whole.
NotePlace = tuple[int, str, int]


def place_of(note: Note) -> NotePlace:
    return note["episode"], note["digest"], -1 if note["step"] is None else note["step"]


def precedence(note: Note) -> tuple[str, str]:
    """Of two notes in one place, the greater counts. The text settles a tie, so that all readers agree."""
    return note["created_at"], note["text"] or ""


def latest_notes(files: Iterable[FileSummary]) -> dict[NotePlace, Note]:
    """The note that counts in each place, in the order of the places. One whose text is None removes the others."""
    notes = (note for file in files for note in file.description.get("notes", ()))
    return {place_of(note): note for note in sorted(notes, key=lambda note: (place_of(note), precedence(note)))}


def latest_at(files: Iterable[FileSummary], place: NotePlace) -> Note | None:
    """The note that counts in one place. Each file has its notes in the order of their places."""
    found = []
    for notes in (file.description.get("notes", []) for file in files):
        found += notes[bisect.bisect_left(notes, place, key=place_of) : bisect.bisect(notes, place, key=place_of)]
    return max(found, key=precedence, default=None)
