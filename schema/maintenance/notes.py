"""Writes notes, and the files that hold notes and annotations. `storage.notes` says which entry counts.

Each change is a new file, which also takes in the small files before it, as in a log-structured merge tree. So a run
has few such files however many changes are made, and each entry is rewritten only a few times.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from ..arguments import whole_number
from ..episode import locate, whole_episode
from ..errors import Damaged, Error, FileInUse, FileRemoved, NotFound
from ..layout import EPISODE_ROW, TRACK_ROW, Layout, Node
from ..records import FileDescription, NotesSummary
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.folder import DatabaseFolder
from ..storage.notes import NOTE, REMOVED, TEXT, Entries, latest, short_digests, stamp_of
from ..storage.snapshot import Snapshot
from ..write.shard import ArrayKey, ShardWriter

MAX_TEXT_LENGTH = 100_000
_JOIN_BITS = 3  # Once 2 ** 3 files hold about equally many entries, they are joined.


class Values(NamedTuple):
    """The last three fields of `Entries`."""

    type: np.ndarray
    value: np.ndarray
    texts: Sequence[str] = ()


def note(catalog: Catalog, episode: object, text: object, step: int | None) -> None:
    """Write, replace or remove a note, as `Database.note` describes."""
    folder = catalog.folder
    folder.require()
    folder.check_writable()
    episode = whole_episode(episode, "note", allow_interrupted=True)
    if step is not None and (step := whole_number("step", step, 0)) >= len(episode):
        raise Error(f"{episode._title()} has no step {step}: its steps are 0 to {len(episode) - 1}.")
    texts = [] if text is None else [_check_text(text)]
    [run] = catalog.snapshots([episode.run.id])
    if not run.exists or locate(run, episode.index, bytes(episode._row["digest"]), episode._interrupted) is None:
        raise NotFound(f"{episode._title()} is not in {folder.path}, so no note was written.")
    values = Values(np.array([TEXT if texts else REMOVED]), np.array([0]), texts)
    row = np.array([episode._row])
    write_entries(folder, run, row["episode"], row["digest"], {NOTE: values}, -1 if step is None else step)


def write_entries(
    folder: DatabaseFolder,
    run: Snapshot,
    numbers: np.ndarray,
    digests: np.ndarray,
    values: Mapping[str, Values],
    step: int = -1,
) -> None:
    """Store values for the episodes with these ascending numbers, in one file."""
    # Later than all that the run has, even from a machine whose clock is ahead.
    stamp = max(stamp_of(datetime.now(UTC)), run.notes.stamp + 1)
    places = numbers, short_digests(digests), np.full(len(numbers), step), np.full(len(numbers), stamp)
    new = {name: Entries(*places, *own) for name, own in values.items()}
    files = _files_to_take_in(run, len(numbers) * len(new))
    try:
        entries = _joined(run, files, new)
    except (FileRemoved, Damaged):  # Another writer has joined them, or verify will name one.
        entries, files = new, []
    _publish(folder, run, entries)
    with contextlib.suppress(FileInUse):  # A file that stays only repeats entries.
        folder.remove(run.id, *(file.key.name for file in files))


def compact_notes(folder: DatabaseFolder, run: Snapshot) -> None:
    """Join a run's notes and annotations in one file."""
    files = run.notes.files
    entries = _joined(run, files, {})
    if len(files) > 1 or _count(entries) < sum(summary["count"] for summary in run.notes.summaries.values()):
        _publish(folder, run, entries)
        folder.remove(run.id, *(file.key.name for file in files))


def _files_to_take_in(run: Snapshot, new: int) -> list[FileSummary]:
    """The files that one of `new` entries replaces, as adding one to a number carries over its lowest digits."""

    def size_class(count: int) -> int:
        return (count.bit_length() - 1) // _JOIN_BITS

    files = sorted(run.notes.files, key=lambda file: run.notes.summaries[file.key]["count"])
    counts, taken = [run.notes.summaries[file.key]["count"] for file in files], 0
    while True:
        alike = sum(size_class(count) <= size_class(new + sum(counts[:taken])) for count in counts[taken:])
        if alike + 1 < 2**_JOIN_BITS:
            return files[:taken]
        taken += alike


def _joined(run: Snapshot, files: Sequence[FileSummary], new: Mapping[str, Entries]) -> dict[str, Entries]:
    """What to keep of `files` and the `new` entries. Removals stay, so that a merge does not bring values back."""
    kept = {}
    for name in sorted({*new, *run.notes.types}):
        found = latest([*run.notes.stored(name, files), *([new[name]] if name in new else [])])
        if len(run.deleted):
            found = found.take(~np.isin(found.episode, run.deleted))
        if len(found.episode):
            kept[name] = found
    return kept


def _count(entries: Mapping[str, Entries]) -> int:
    return sum(len(own.episode) for own in entries.values())


def _publish(folder: DatabaseFolder, run: Snapshot, entries: Mapping[str, Entries]) -> None:
    if not entries:
        return
    summary: NotesSummary = {
        "types": {name: (np.flatnonzero(np.bincount(own.type)[1:]) + 1).tolist() for name, own in entries.items()},
        "count": _count(entries),
        "stamp": max(int(own.stamp.max()) for own in entries.values()),
    }
    shard = _file_of(entries)
    description: FileDescription = {"kind": "notes", "run": run.description, "entries": summary}
    folder.publish(run.id, "notes", functools.partial(shard.write, description=description))


def _file_of(entries: Mapping[str, Entries]) -> ShardWriter:
    """The entries as a file's one row of constants. Arrays of fixed shape would be padded to a chunk of many rows."""
    keys: list[ArrayKey] = []
    arrays: list[np.ndarray] = []

    def add(array: np.ndarray, *path: str) -> int:
        keys.append(ArrayKey(("", *path), array.dtype, array.shape[1:]))
        arrays.append(array)
        return len(arrays) - 1

    def node(name: str, own: Entries) -> Node:
        value, is_text = own.value.copy(), own.type == TEXT
        used = np.bincount(value[is_text], minlength=len(own.texts)) > 0
        value[is_text] = (used.cumsum() - 1)[value[is_text]]
        fields = [
            Node("ragged", add(_narrowed(array), name, key), add(np.array([[len(array)]]), "sizes"))
            for key, array in list(own._replace(value=value)._asdict().items())[:-1]
        ]
        texts = [text.encode() for text in itertools.compress(own.texts, used)]
        content, sizes = np.frombuffer(b"".join(texts), np.uint8), np.array(list(map(len, texts)), np.int64)
        text = Node("text", add(content, name, "texts"), add(sizes, name, "text_sizes"))
        fields.append(Node("list", sizes=add(np.array([len(texts)]), name, "text_count"), children=(text,)))
        return Node("dict", keys=Entries._fields, children=tuple(fields))

    nodes = tuple(itertools.starmap(node, entries.items()))
    layout = Layout((), {"constants": Node("dict", keys=tuple(entries), children=nodes)}, {})
    shard, row = ShardWriter(), np.zeros(1, EPISODE_ROW)
    datasets, row["length"] = shard.datasets(layout, keys), 1
    for dataset, array in zip(datasets, arrays, strict=True):
        dataset.append(array)
    shard.add(layout, datasets, row, np.empty(0, TRACK_ROW), np.array([(0, len(array)) for array in arrays], "<i8"))
    return shard


def _narrowed(array: np.ndarray) -> np.ndarray:
    """In the smallest signed type that holds it, since compressing takes most of a large write's time."""
    return array.astype(np.min_scalar_type(min(-1, int(array.min()), -1 - int(array.max()))))


def _check_text(text: object) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_TEXT_LENGTH:
        raise Error(
            f"a note is text of 1 to {MAX_TEXT_LENGTH:,} characters, not {text!r:.80}. None (--remove) removes one."
        )
    if re.search("[\ud800-\udfff]", text):
        raise Error(f"the note {text!r:.80} holds a character that is not text.")
    return text
