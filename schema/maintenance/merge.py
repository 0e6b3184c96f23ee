"""Merges another database into this one, by copying those of its files that hold something new."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from ..errors import Error, FileInUse, FileRemoved, listing, warn
from ..read.shard import close_shards
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.folder import RUNS, DatabaseFolder
from ..storage.notes import latest_notes, place_of, precedence
from ..storage.parts import linked, overlapping
from ..storage.snapshot import Snapshot, conflicting_derived
from ..write.shard import ShardWriter
from .copying import copy_episodes
from .delete import free_deleted_run
from .destination import destinations_of
from .verify import damage_in

# Deletion markers go first, so that a kill never shows an episode that the source has deleted.
_COPY_ORDER = ("deletion", "run", "episodes", "derived", "frames", "notes")


class _Item(NamedTuple):
    """One thing that a file holds: a row of its `episodes` table or, with episode -1, the file as a whole."""

    kind: str
    name: str | None  # Of the derived columns, or of the whole file.
    episode: int = -1
    interrupted: bool = False
    digest: bytes = b""
    has_frames: bool = False


def merge(catalog: Catalog, other: object) -> None:
    """Merge the database at the path `other`. What cannot be merged is listed in an error, after the rest is done."""
    if not isinstance(other, str | os.PathLike):
        raise Error(f"merge takes a database or its path, not {other!r:.80}.")
    folder = catalog.folder
    source = Catalog(DatabaseFolder(other, read_only=True), indexed=False)
    source.folder.require()
    if source.folder.path == folder.path:
        raise Error(f"{folder.path} cannot be merged into itself. Name another database.")
    folder.create()
    close_shards()
    problems = []
    merged = sorted(source.snapshots(), key=lambda run: not run.closings)
    kept_apart = {part for run in merged if run.closings for part in run.parts}
    for message in source.folder.misnamed_folders():
        warn(message)
    for theirs in merged:
        while True:
            with contextlib.suppress(FileRemoved):
                problems += _merge_run(catalog, source.folder, theirs, kept_apart)
                break
            [theirs] = source.snapshots([theirs.id])
    if any(run.was_deleted for run in merged):  # A deletion spares the parts that its run did not have.
        problems += [
            problem for run in catalog.snapshots() if run.later for problem in separate_later_run(catalog, run)
        ]
    catalog.refresh_names([run.label["name"] for run in merged])
    if problems:
        raise Error("\n".join([f"all of {source.folder.path} was merged, except for this:", *dict.fromkeys(problems)]))


def separate_later_run(catalog: Catalog, run: Snapshot) -> list[str]:
    """Move the files of other parts out of a deleted or renamed run's folder. Returns the problems found."""
    folder = catalog.folder
    try:
        problems = _merge_later(catalog, folder, run)
    except FileRemoved:  # Another process is doing the same.
        return []
    if not problems:
        if run.exists and run.label["name"] == run.description["name"]:  # The copy replaced run.json too.
            folder.write_label(run.id, run.closings[-1]["name"], run.label["tags"])
        try:
            for file in run.later:
                folder.remove(run.id, file.key.name)
        except FileInUse as error:
            problems.append(str(error))
    catalog.refresh_names([run.description["name"], run.label["name"]])
    return problems


def _merge_later(catalog: Catalog, source: DatabaseFolder, run: Snapshot) -> list[str]:
    """Merge the files that a run leaves out. That they were copied into one folder does not make them one run."""
    parts = (Snapshot(run.id, None, files, []) for files in linked(run.later))
    return [problem for part in parts for problem in _merge_run(catalog, source, part, set())]


def _merge_run(catalog: Catalog, source: DatabaseFolder, theirs: Snapshot, kept_apart: set[str]) -> list[str]:
    """Copy what is new in one run of the source, and return the problems that were found."""
    if not theirs.files:
        return theirs.damage
    runs, name = destinations_of(catalog, theirs, kept_apart)
    problems = []
    # The source may have joined parts that are kept apart here.
    if (len(runs) > 1 or runs[0].closings) and len(groups := linked(theirs.files)) > 1:
        for files in groups:
            problems += _merge_run(catalog, source, Snapshot(theirs.id, theirs.label, files, theirs.damage), kept_apart)
    elif len(runs) > 1 and theirs.exists and any(run.exists for run in runs):
        problems.append(f"the run {name!r} joins parts of {len(runs)} runs here. Merge it into another database.")
    else:
        for ours in runs:
            if ours.was_deleted and (theirs.exists or theirs.parts <= ours.parts):
                _warn_if_unseen(ours, theirs, source)
                continue
            problems += _copy_new_files(catalog.folder, source, theirs, ours, name)
            if theirs.was_deleted:
                free_deleted_run(catalog, ours.id)
            catalog.snapshots([ours.id])
    if name != theirs.label["name"]:
        catalog.refresh_names([name])
        warn(
            f"{source.path} has a part of the job {theirs.label['name']!r} that could be of more than one of its runs, "
            f"such as one that was deleted or renamed while incomplete. It is kept in the run {name!r}. Parts that "
            "you know to be of one run stay together if you merge them into a new database."
        )
    return problems + _merge_later(catalog, source, theirs)


def _copy_new_files(
    folder: DatabaseFolder, source: DatabaseFolder, theirs: Snapshot, ours: Snapshot, name: str
) -> list[str]:
    files = [file for file in theirs.files if file.description.get("whole_run")] or theirs.files
    problems = [] if theirs.was_deleted else list(theirs.damage)
    conflicts = conflicting_derived(files, ours.files)
    problems += [f"{problem} Derive it here under another name." for problem in conflicts.values()]
    labelled = theirs.was_deleted or folder.current_names([ours.id])[0] is not None
    unwanted = {*conflicts, *(file.key for file in _outdated_notes(theirs, ours))}
    if labelled and not theirs.was_deleted:  # The run keeps the name that it has here, so it was not renamed.
        unwanted |= {file.key for file in files if "closing" in file.description}
    files = [file for file in files if file.key not in unwanted]
    identical = {(file.key.name, file.key.size) for file in ours.files}
    any_different = any((file.key.name, file.key.size) not in identical for file in files)
    present = {item for file in ours.files for item in _items_in(file)} if any_different else set()
    deleted = set(ours.deleted.tolist()) | set(theirs.deleted.tolist())
    finished = set(ours.numbers.tolist()) | deleted
    planned = ours.planned
    used_names = {file.key.name for file in (*ours.files, *ours.later)}
    added_episodes = False
    for file in sorted(files, key=lambda file: _COPY_ORDER.index(file.description["kind"])):
        kind, file_planned = file.description["kind"], file.description["run"]["planned_episodes"]
        new = set() if (file.key.name, file.key.size) in identical else _items_in(file) - present
        if kind not in ("deletion", "run"):
            # Deleted episodes are not wanted, nor interrupted ones that were finished here.
            new = {item for item in new if item.episode not in (finished if item.interrupted else deleted)}
        if new or (file_planned is not None and (planned is None or file_planned > planned)):
            if damage := damage_in(file):
                problems.append(damage)
                continue
            if ours.id == theirs.id:
                copy = functools.partial(_copy, source, file)
            else:
                copy = functools.partial(_copy_with_id, folder, ours.id, file)
            if file.key.name in used_names:
                folder.publish(ours.id, kind, copy)
            else:  # Keeping its name replaces any half-copied file, and lets rsync see that it is the same file.
                folder.put(ours.id, file.key.name, copy)
            present |= new
            added_episodes |= kind == "episodes"
            planned = file_planned if planned is None else max(planned, file_planned or 0)
        if not labelled and kind != "deletion":
            folder.write_label(ours.id, name, theirs.label["tags"])
            labelled = True
    if added_episodes and ours.exists:
        _warn_if_unlike(ours, theirs, source)
    return problems


def _copy(source: DatabaseFolder, file: FileSummary, target: BinaryIO) -> int:
    """Copy a file of the source into `target`, and return its format."""
    source.store.copy_out(f"{RUNS}/{file.key.run_id}/{file.key.name}", target)
    return file.description["format"]


def _copy_with_id(folder: DatabaseFolder, run_id: str, file: FileSummary, target: BinaryIO) -> int:
    """As `_copy`, for a run that has another id here. Each file states its run's id, so it is written anew."""
    description = file.description.copy()
    description["run"] = {**description["run"], "id": run_id}
    shard = ShardWriter(folder.workspace())
    for _ in copy_episodes(file, np.arange(len(file.episodes)), lambda: shard):
        pass
    return shard.write(target, description)


def _outdated_notes(theirs: Snapshot, ours: Snapshot) -> Sequence[FileSummary]:
    """Their files of notes in which every note is known here, has been replaced, or is on a deleted episode."""
    known, deleted = latest_notes(ours.files), set(ours.deleted.tolist())
    return [
        file
        for file in theirs.files
        if file.description["kind"] == "notes"
        and all(
            note["episode"] in deleted
            or (place_of(note) in known and precedence(note) <= precedence(known[place_of(note)]))
            for note in file.description["notes"]
        )
    ]


def _warn_if_unseen(deleted: Snapshot, theirs: Snapshot, source: DatabaseFolder) -> None:
    """Warn if a deleted run has episodes in the source that it did not have here, since nobody chose to lose those."""
    is_known = deleted.closings[-1]["episodes"] is None and theirs.parts <= deleted.parts
    seen = overlapping(deleted.ranges, np.column_stack([theirs.numbers] * 2))
    unseen = 0 if is_known or not theirs.exists else int((~seen).sum())
    if unseen:
        warn(
            f"the run {theirs.label['name']!r} was deleted here, so {unseen:,} more episodes of it in {source.path} "
            "are not merged. To keep them, merge that database into another one, or record them under another name."
        )


def _warn_if_unlike(ours: Snapshot, theirs: Snapshot, source: DatabaseFolder) -> None:
    """Warn if episodes have joined a run that they may not belong to."""
    at = ours.positions(theirs.numbers)
    both = at >= 0
    differing = theirs.numbers[both][ours.finished.rows["digest"][at[both]] != theirs.finished.rows["digest"][both]]
    if len(differing):
        warn(
            f"{source.path} has other versions of episode {listing(differing.tolist())} of run {ours.label['name']!r}, "
            "and one version of each counts. If they are from another policy, merge each job into a new database."
        )
    elif ours.description.get("wrappers") != theirs.description.get("wrappers"):
        warn(
            f"the part of run {ours.label['name']!r} in {source.path} gave its wrappers other arguments. "
            "If those change the episodes, delete the run and record its parts alike."
        )


def _items_in(file: FileSummary) -> set[_Item]:
    """What a file adds to its run, in terms that compaction does not change."""
    kind = file.description["kind"]
    if kind in ("run", "notes") or "closing" in file.description or file.description.get("whole_run"):
        return {_Item(kind, file.key.name)}
    name = file.description.get("name")
    rows = file.episodes[["episode", "interrupted", "digest", "has_frames"]].tolist()
    # A copy with frames also provides the episode without them.
    return {
        _Item(kind, name, episode, interrupted, digest, frames)
        for episode, interrupted, digest, has_frames in rows
        for frames in {False, has_frames}
    }
