"""Writes notes on episodes and steps. Each change is a new file, and `storage.notes` says which note counts."""

import functools
import re
from datetime import UTC, datetime, timedelta

from ..arguments import whole_number
from ..episode import Episode
from ..errors import Error, NotFound
from ..records import FileDescription, Note
from ..storage.catalog import Catalog
from ..storage.folder import DatabaseFolder
from ..storage.notes import latest_notes, place_of
from ..storage.snapshot import Snapshot
from ..write.shard import ShardWriter

_MAX_TEXT_LENGTH = 100_000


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
    rows = (run.interrupted if episode._interrupted else run.finished).rows
    if not run.exists or digest not in rows["digest"][rows["episode"] == episode.index].tolist():
        raise NotFound(f"{episode._title()} is not in {folder.path}, so no note was written.")
    old = latest_notes(run.files).get(place_of(new))
    if old is None and text is None:
        return
    if old is not None:  # The new note must be the later, even if the old one's machine has a clock that is ahead.
        now = max(now, datetime.fromisoformat(old["created_at"]) + timedelta(microseconds=1))
    new["created_at"] = now.isoformat(timespec="microseconds")
    _publish(folder, run, [new])


def compact_notes(folder: DatabaseFolder, run: Snapshot) -> None:
    """Join a run's notes in one file. Removals stay, so that a merge does not bring their notes back."""
    files = [file for file in run.files if file.description["kind"] == "notes"]
    deleted = set(run.deleted.tolist())
    kept = [note for note in latest_notes(files).values() if note["episode"] not in deleted]
    if len(files) > 1 or any(len(file.description["notes"]) > len(kept) for file in files):
        if kept:
            _publish(folder, run, kept)
        for file in files:
            folder.remove(run.id, file.key.name)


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


def _publish(folder: DatabaseFolder, run: Snapshot, notes: list[Note]) -> None:
    description: FileDescription = {"kind": "notes", "run": run.description, "notes": notes}
    folder.publish(run.id, "notes", functools.partial(ShardWriter().write, description=description))
