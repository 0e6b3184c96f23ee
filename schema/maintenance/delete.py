"""Deletes runs and episodes by publishing a deletion marker: a file that tells every reader to ignore them."""

import collections
import errno
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..episode import Episode, whole_episode
from ..errors import Error, FileInUse, warn
from ..layout import EPISODE_ROW
from ..read.shard import close_shards
from ..records import FileDescription
from ..run import Run
from ..storage.catalog import Catalog
from ..storage.folder import LABEL, DatabaseFolder, new_file_name
from ..storage.snapshot import Snapshot
from ..write.shard import ShardWriter

_EpisodeKey = tuple[int, bool]  # Its number, and whether it was interrupted.


def delete(catalog: Catalog, what: object) -> None:
    """Delete a run, a run's name, an episode, or a list of them. All are checked before any is deleted."""
    folder = catalog.folder
    folder.require()
    folder.check_writable()
    runs, episodes = _runs_and_episodes(catalog, what)
    found = {run.id: run for run in catalog.snapshots(list({*runs, *episodes}))}
    for run_id, run in found.items():
        if not run.files:
            raise Error(f"the run with the id {run_id} is not in {folder.path}, so nothing was deleted.")
    room = _make_room(folder, [found[run_id] for run_id in runs if not found[run_id].was_deleted])
    for run_id in runs:
        if not found[run_id].was_deleted:
            _mark_deleted(folder, found[run_id], room)
    free_deleted_runs(catalog, list(runs))  # First, since that makes room.
    for run_id in episodes.keys() - runs:
        marked = found[run_id].gather("deletion").rows[["episode", "interrupted"]].tolist()
        if not found[run_id].was_deleted and (new := episodes[run_id].difference(marked)):
            _publish_marker(folder, found[run_id], sorted(new))
    catalog.snapshots(list(episodes))


def _runs_and_episodes(catalog: Catalog, what: object) -> tuple[set[str], dict[str, set[_EpisodeKey]]]:
    """The ids of the runs to delete whole, and the episodes to delete by the id of their run."""
    items = [what] if isinstance(what, str | Run | Episode) or not isinstance(what, Iterable) else what
    names, runs = [], set()
    episodes: dict[str, set[_EpisodeKey]] = collections.defaultdict(set)
    for item in items:
        if isinstance(item, str):
            names.append(item)
        elif isinstance(item, Run):
            runs.add(item.id)
        else:
            episode = whole_episode(item, "delete", allow_interrupted=True)
            episodes[episode.run.id].add((episode.index, episode._interrupted))
    if names:
        runs.update(run.id for run in catalog.find_each(names))
    return runs, episodes


def _mark_deleted(folder: DatabaseFolder, run: Snapshot, room: Iterator[bool]) -> None:
    """Publish a run's marker. On a full disk, take a step of `room` after each attempt."""
    while True:
        try:
            return _publish_marker(folder, run, [], whole_run=True)
        except Error as error:
            if folder.is_remote or getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if not next(room, False):
                error.add_note(
                    "What was to be deleted is removed, but there is still no room to mark it as deleted. "
                    "If a merge or a copy brings it back, delete it again."
                )
                raise


def _make_room(folder: DatabaseFolder, runs: Sequence[Snapshot]) -> Iterator[bool]:
    """Remove the files of runs that are to be deleted, one at each step.

    A kill leaves a run that shows as incomplete: its episodes go first, and of those, the files that say that more
    were planned go last. The markers of deleted episodes outlast the episodes.
    """
    close_shards()  # A removed file takes up space for as long as it is open.
    for run in runs:
        folder.prune_scratch()
        folder.remove_leftovers(run.id)
        yield True
        files = sorted(run.files, key=lambda file: file.description["run"]["planned_episodes"] or 0)
        shards = [file.key.name for file in files if file.kind == "episodes"]
        others = [file.key.name for file in files if file.kind != "episodes"]
        for name in (*shards, LABEL, *others):  # A run.json that was left alone would keep the name in use.
            folder.remove(run.id, name)
            yield True


def _publish_marker(
    folder: DatabaseFolder, run: Snapshot, episodes: list[_EpisodeKey], whole_run: bool = False
) -> None:
    """List all the episodes in one file, so that a kill deletes either all of them or none."""
    shard, rows = ShardWriter(), np.zeros(len(episodes), EPISODE_ROW)
    rows[["episode", "interrupted"]] = episodes or 0
    shard.add_bare(rows)
    description: FileDescription = {"kind": "deletion", "run": {**run.description, "planned_episodes": run.planned}}
    if whole_run:
        description["whole_run"] = True
        description["closing"] = run.closing(run.label["name"])
    # Not `publish`, which refuses a run that has no file left.
    folder.put(run.id, new_file_name("deletion"), functools.partial(shard.write, description=description))


def free_deleted_runs(catalog: Catalog, run_ids: Sequence[str]) -> None:
    """Free the space of those of these runs that were deleted. Only the marker stays, and other runs' files."""
    folder = catalog.folder
    listings = folder.contents(run_ids)  # First, so that no file goes that the snapshot has not seen.
    runs = catalog.snapshots(run_ids)
    for run, listed in zip(runs, listings, strict=True):
        if run.was_deleted:
            kept = [*run.later, *(file for file in run.files if file.description.get("whole_run"))]
            names = [*{key.name for key in listed.keys}.difference(file.key.name for file in kept)]
            try:
                folder.store.map(functools.partial(folder.remove, run.id), [LABEL] * bool(listed.label_stat) + names)
            except FileInUse as error:  # The marker hides the file all the same.
                warn(
                    f"the run {run.label['name']!r} is deleted, but {error.args[0]} is open in another program. "
                    "Close it there, and compact then frees the run's space."
                )
            folder.remove_leftovers(run.id)
    if freed := {run.label["name"] for run in runs if run.was_deleted}:
        folder.prune_scratch()
        close_shards()
        catalog.snapshots(run_ids)
        catalog.refresh_names(freed)
