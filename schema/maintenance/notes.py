"""Writes notes on episodes and steps. Each change is a new file, and `storage.notes` says which note counts.

A new file also takes in the small files before it, as in a log-structured merge tree. So a run has few files of notes
however many are written, and each note is rewritten only a few times.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from ..arguments import whole_number
from ..episode import Episode, locate
from ..errors import Error, FileInUse, NotFound
from ..records import FileDescription, Note
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.folder import DatabaseFolder
from ..storage.notes import latest_at, latest_notes, place_of
from ..storage.snapshot import Snapshot
from ..write.shard import ShardWriter

_MAX_TEXT_LENGTH = 100_000
_JOIN_BITS = 3  # Once 2 ** 3 files hold about equally many notes, they are joined.


def note(catalog: Catalog, episode: object, text: object, step: int | None) -> None:
    """Write, replace or remove a note, as `Database.note` describes."""
    folder = catalog.folder
    folder.require()
    folder.check_writable()
    if not isinstance(episode, Episode):
        raise Error(f"a note goes on one episode, such as run[3], not on {episode!r:.80}.")
    if episode._agent:
        raise Error(f"a note goes on the whole episode, not on one agent's track. Pass run[{episode.index}].")
    if step is not None and (step := whole_number("step", step, 0)) >= len(episode):
        raise Error(f"{episode._title()} has no step {step}: its steps are 0 to {len(episode) - 1}.")
    now, digest = datetime.now(UTC), bytes(episode._row["digest"])
    new: Note = {
        "episode": episode.index,
        "digest": digest.hex(),
        "step": step,
        "text": _check_text(text),
        "created_at": "",
    }
    [run] = catalog.snapshots([episode.run.id])
    if not run.exists or locate(run, episode.index, digest, episode._interrupted) is None:
        raise NotFound(f"{episode._title()} is not in {folder.path}, so no note was written.")
    old = latest_at(run.files, place_of(new))
    if old is None and text is None:
        return
    if old is not None:  # The new note must be the later, even if the old one's machine has a clock that is ahead.
        now = max(now, datetime.fromisoformat(old["created_at"]) + timedelta(microseconds=1))
    new["created_at"] = now.isoformat(timespec="microseconds")
    files = _files_to_take_in(run)
    _publish(folder, run, files, [new])
    with contextlib.suppress(FileInUse):  # A file that stays only repeats notes.
        folder.remove(run.id, *(file.key.name for file in files))


def compact_notes(folder: DatabaseFolder, run: Snapshot) -> None:
    """Join a run's notes in one file."""
    files = _notes_files(run)
    if len(files) > 1 or any(len(file.description["notes"]) > len(_worth_keeping(run, [file])) for file in files):
        _publish(folder, run, files)
        folder.remove(run.id, *(file.key.name for file in files))


def _notes_files(run: Snapshot) -> list[FileSummary]:
    return [file for file in run.files if file.kind == "notes"]


def _files_to_take_in(run: Snapshot) -> list[FileSummary]:
    """The files that a new note's file replaces, as adding one to a number carries over its lowest digits."""

    def size_class(count: int) -> int:
        return (count.bit_length() - 1) // _JOIN_BITS

    files = sorted(_notes_files(run), key=lambda file: len(file.description["notes"]))
    counts, taken = [len(file.description["notes"]) for file in files], 0
    while True:
        alike = sum(size_class(count) <= size_class(1 + sum(counts[:taken])) for count in counts[taken:])
        if alike + 1 < 2**_JOIN_BITS:
            return files[:taken]
        taken += alike


def _worth_keeping(run: Snapshot, files: Sequence[FileSummary], new: Sequence[Note] = ()) -> list[Note]:
    """Removals stay, so that a merge does not bring their notes back."""
    deleted = set(run.deleted.tolist()) if files else ()
    latest = latest_notes(files) | {place_of(note): note for note in new}
    return [latest[place] for place in sorted(latest) if place[0] not in deleted]


def _publish(folder: DatabaseFolder, run: Snapshot, files: Sequence[FileSummary], new: Sequence[Note] = ()) -> None:
    """Publish one file with the notes of `files` and the `new` ones."""
    if notes := _worth_keeping(run, files, new):
        description: FileDescription = {"kind": "notes", "run": run.description, "notes": notes}
        folder.publish(run.id, "notes", functools.partial(ShardWriter().write, description=description))


def _check_text(text: object) -> str | None:
    if text is None:
        return None
    if not isinstance(text, str) or not text.strip() or len(text) > _MAX_TEXT_LENGTH:
        raise Error(
            f"a note is text of 1 to {_MAX_TEXT_LENGTH:,} characters, not {text!r:.80}. None (--remove) removes one."
        )
    if re.search("[\ud800-\udfff]", text):
        raise Error(f"the note {text!r:.80} holds a character that is not text.")
    return text
