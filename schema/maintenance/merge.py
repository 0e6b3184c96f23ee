"""Merges another database into this one, by copying those of its files that hold something new."""

import collections
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from ..errors import Error, FileInUse, FileRemoved, listing, warn
from ..read.shard import close_shards
from ..scenes.stored import assets_in
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.folder import LABEL, RUNS, DatabaseFolder, new_file_name
from ..storage.parts import closes, closings_in, contains, linked
from ..storage.snapshot import Snapshot, displaced, distinct, joined
from ..storage.versions import conflicting_derived, version_of
from ..write.shard import ShardWriter
from .copying import copy_episodes
from .delete import free_deleted_runs
from .destination import Destination, Undecidable, destinations_of, other_versions, with_assets
from .verify import damage_in

# Deletion markers go first, so that a kill never shows an episode that the source has deleted.
_COPY_ORDER = ("deletion", "run", "asset", "episodes", "derived", "replacement", "frames", "scenes", "notes")
_SORTING_ROUNDS = 3  # A deletion that is moved to its run may leave some of that run's files to be moved in turn.
_SMALL_BYTES = 1 << 23  # Smaller files go to and from S3 several at a time. An upload is held in memory.


def merge(catalog: Catalog, other: object) -> None:
    """Merge the database at the path `other`. What cannot be merged is listed in an error, after the rest is done."""
    if not isinstance(other, str | os.PathLike):
        raise Error(f"merge takes a database or its path, not {other!r:.80}.")
    source = Catalog(DatabaseFolder(other, read_only=True), twin=catalog)
    source.folder.require()
    if source.folder.path == catalog.folder.path:
        raise Error(f"{catalog.folder.path} cannot be merged into itself. Name another database.")
    catalog.folder.create()
    close_shards()
    for message in source.folder.misnamed_folders():
        warn(message)
    runs, problems = source.snapshots(), []
    parts = {part for run in runs for part in run.parts}
    for run in sorted(runs, key=lambda run: run.claim() if run.files else ()):
        problems += source.on_latest(run, lambda theirs: _merge_run(catalog, source.folder, theirs, parts))
    if any(run.was_deleted or run.later for run in runs):  # A deletion spares the parts that its run did not have.
        problems += sort_parts(catalog)
    catalog.snapshots([run.id for run in runs])  # Episodes that the caller holds then see what was added.
    catalog.refresh_names({run.label["name"] for run in runs})
    if problems:
        raise Error("\n".join([f"all of {source.folder.path} was merged, except for this:", *dict.fromkeys(problems)]))


def sort_parts(catalog: Catalog) -> list[str]:
    """Move the files that a copy or a merged deletion has left in the wrong run, and remove those of deleted runs."""
    for _ in range(_SORTING_ROUNDS):
        problems, runs = [], catalog.snapshots()
        if not (leaving := displaced(runs)) and not any(run.later for run in runs):
            break
        for run in leaving:
            [run] = catalog.snapshots([run.id])  # A run that was moved before may have added to it.
            problems += _move(catalog, run, [run], [*run.later, *run.replaced, *run.files])
        for run_id in [run.id for run in runs if run.later]:
            if (run := catalog.snapshots([run_id])[0]).later:
                problems += _move(catalog, run, list(_later_runs(run)), run.later)
    free_deleted_runs(catalog, [run.id for run in catalog.snapshots() if run.was_deleted])
    return problems


def _move(catalog: Catalog, run: Snapshot, leaving: Sequence[Snapshot], files: Sequence[FileSummary]) -> list[str]:
    """Merge `leaving` into the runs where it belongs, and then remove its files from the folder of `run`."""
    folder, names = catalog.folder, [closing["name"] for closing in run.closings]
    try:
        if problems := [found for one in leaving for found in _merge_run(catalog, folder, one, set(), one is run)]:
            return problems
        if run not in leaving and run.exists and run.label["name"] not in names:  # The copy replaced run.json too.
            folder.write_label(run.id, names[-1], run.label["tags"])
        # What says whose an episode is, or that it was deleted, goes last.
        files = sorted(files, key=lambda file: -_COPY_ORDER.index(file.kind))
        folder.remove(run.id, *(file.key.name for file in files))
        if run in leaving:
            folder.remove(run.id, LABEL)
            folder.remove_leftovers(run.id)
    except FileRemoved:  # Another process is doing the same.
        pass
    except FileInUse as error:
        return [str(error)]
    catalog.refresh_names([run.description["name"], run.label["name"], *names])
    return []


def _later_runs(run: Snapshot) -> Iterator[Snapshot]:
    """The files that a run leaves out. That they were copied into one folder does not make them one run."""
    for files in linked(run.later):
        first = files[0].description["run"]
        name = [first["name"], *(closing["name"] for closing in closings_in(files))][-1]
        yield Snapshot(run.id, {"name": name, "tags": first["tags"]}, with_assets(files, run), [])


def _merge_run(
    catalog: Catalog, source: DatabaseFolder, theirs: Snapshot, source_parts: set[str], is_leaving: bool = False
) -> list[str]:
    """Copy what is new in one run of the source, and return the problems that were found."""
    problems = [] if theirs.was_deleted else list(theirs.damage)
    try:
        destinations = destinations_of(catalog, theirs, source_parts, is_leaving) if theirs.files else []
    except Undecidable as error:
        return [*problems, str(error)]
    for destination in destinations:
        share, ours, name = destination
        if ours.was_deleted and (share.exists or share.parts <= ours.parts):
            _warn_if_unseen(ours, share, source)
            continue
        problems += _copy_new_files(catalog.folder, source, destination)
        if name != share.label["name"]:
            catalog.refresh_names([name])
            warn(
                f"{source.path} has a part of the job {share.description['name']!r} that could be of more than one of "
                f"its runs, such as one that was deleted or renamed while incomplete. It is kept in the run {name!r}. "
                "Parts that you know to be of one run stay together if you merge them into a new database."
            )
    return problems + [found for one in _later_runs(theirs) for found in _merge_run(catalog, source, one, set())]


def _copy_new_files(folder: DatabaseFolder, source: DatabaseFolder, destination: Destination) -> list[str]:
    theirs, ours, name = destination
    files = [file for file in theirs.files if file.description.get("whole_run")] or theirs.files
    conflicts = conflicting_derived(files, ours.files)
    problems = [f"{problem} Derive it here under another name." for problem in conflicts.values()]
    refused = {file.description["name"] for file in files if file.key in conflicts}  # Their markers too.
    labelled = theirs.was_deleted or folder.current_names([ours.id])[0] is not None
    if labelled and theirs.exists:  # The run keeps the name that it has here, so it was not renamed.
        files = [file for file in files if not closes(file)]
    files = sorted(files, key=lambda file: _COPY_ORDER.index(file.kind))
    new = _new_files([file for file in files if file.description.get("name") not in refused], theirs, ours)
    copy = functools.partial(
        _copy_file, folder, source, ours.id, {file.key.name for file in (*ours.files, *ours.later)}
    )
    for (kind, is_small), alike in itertools.groupby(new, lambda one: (one.kind, one.key.size < _SMALL_BYTES)):
        each = (source if source.is_remote else folder).store.map if is_small else map
        problems += filter(None, each(copy, alike))
        if not labelled and kind != "deletion":
            folder.write_label(ours.id, name, theirs.label["tags"])
            labelled = True
    if not labelled and ours.exists:  # An earlier merge was killed.
        folder.write_label(ours.id, name, theirs.label["tags"])
    has_new_episodes = any(file.kind == "episodes" for file in new)
    if has_new_episodes and len(numbers := other_versions(ours, theirs.finished.rows)):
        warn(
            f"{source.path} has other versions of episode {listing(numbers.tolist())} of run {ours.label['name']!r}, "
            "and one version of each counts. If they are from another policy, merge each job into a new database."
        )
    return problems


def _new_files(files: Sequence[FileSummary], theirs: Snapshot, ours: Snapshot) -> list[FileSummary]:
    """Those of `files` that add something to our run, judged in terms that compaction does not change."""
    identical = {(file.key.name, file.key.size) for file in ours.files}
    if not (files := [file for file in files if (file.key.name, file.key.size) not in identical]):
        return []
    deleted = np.union1d(ours.deleted, theirs.deleted)
    new, groups = set(), collections.defaultdict(list)
    files = [file for file in files if not ours.versions.is_replaced(file)]
    for file in sorted((*ours.files, *files), key=version_of, reverse=True):
        name = file.description.get("name")
        groups[file.kind, name and (name, version_of(file))].append(file)
    for (kind, _), group in groups.items():  # Of equal rows, the first counts, and ours come first.
        rows = joined([file.episodes for file in group])
        file_of = np.repeat(np.arange(len(group)), [len(file.episodes) for file in group])
        wanted = np.full(len(rows), kind not in ("run", "asset", "notes"))
        if kind != "deletion":  # Deleted episodes are not wanted, nor interrupted ones that were finished here.
            wanted &= ~np.isin(rows["episode"], deleted)
            wanted &= (rows["interrupted"] == 0) | ~np.isin(rows["episode"], ours.numbers)
        new |= {id(group[position]) for position in np.flatnonzero(np.bincount(file_of[distinct(rows, wanted)]))}

    names, planned = {file.key.name for file in ours.files}, ours.planned
    if assets := theirs.assets.keys() - ours.assets.keys():
        kept = [(file, np.flatnonzero(~np.isin(file.episodes["episode"], deleted))) for file in theirs.files]
        assets &= assets_in(theirs, kept) if len(deleted) else assets
    found = []
    for file in files:
        its_planned = file.description["run"]["planned_episodes"]
        plans_more = its_planned is not None and (planned is None or its_planned > planned)
        is_new_header = (file.kind == "run" or closes(file)) and file.key.name not in names
        is_new_header |= file.kind == "replacement" and not ours.versions.counts(file)
        is_new_header |= file.description.get("asset") in assets
        has_new_note = file.kind == "notes" and (damage_in(file) or ours.notes.lacks(file, deleted))
        if id(file) in new or plans_more or is_new_header or has_new_note:
            found.append(file)
            planned = its_planned if plans_more else planned
    return found


def _copy_file(
    folder: DatabaseFolder, source: DatabaseFolder, run_id: str, used: set[str], file: FileSummary
) -> str | None:
    """Copy a file, or the share of it that its summary describes, into a run. Returns its damage, if any."""
    stored, name = file.open(), file.key.name
    if damage := damage_in(file._replace(episodes=stored.episodes)):
        return damage
    is_whole = stored.description["run"].get("parts") == file.description["run"].get("parts")

    def write(target: BinaryIO) -> None:
        if is_whole and run_id == file.key.run_id:
            source.store.copy_out(f"{RUNS}/{run_id}/{name}", target)
            return
        shard = ShardWriter(folder.workspace())  # Each file states its run's id and parts, so it is written anew.
        positions = np.flatnonzero(np.isin(stored.episodes["episode"], file.episodes["episode"]))
        for _ in copy_episodes(file, positions, lambda: shard):
            pass
        shard.write(target, file.description | {"run": file.description["run"] | {"id": run_id}})

    # Keeping its name replaces any half-copied file, and lets rsync see that it is the same file.
    folder.put(run_id, name if is_whole and name not in used else new_file_name(file.kind), write)
    return None


def _warn_if_unseen(deleted: Snapshot, theirs: Snapshot, source: DatabaseFolder) -> None:
    """Warn if a deleted run has episodes in the source that it did not have here, since nobody chose to lose those."""
    is_known = deleted.closings[-1]["episodes"] is None and theirs.parts <= deleted.parts
    if not is_known and theirs.exists and (unseen := int((~contains(deleted.ranges, theirs.numbers)).sum())):
        warn(
            f"the run {theirs.label['name']!r} was deleted here, so {unseen:,} more episodes of it in {source.path} "
            "are not merged. To keep them, merge that database into another one, or record them under another name."
        )
