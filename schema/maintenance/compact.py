"""Rewrites each run into few files, without its deleted and duplicate episodes.

A file is removed only after the same call has published a new copy of everything in it that readers use. So a kill
at worst leaves some episodes stored twice, which are read once, and concurrent compactions lose nothing.
"""

import functools
import json
from collections.abc import Iterator

import numpy as np

from ..errors import Damaged, Error, FileInUse
from ..read.shard import close_shards
from ..records import FileDescription
from ..scenes.stored import assets_in
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.folder import DatabaseFolder
from ..storage.snapshot import LocatedEpisodes, Snapshot, distinct, joined
from ..write import shard as shards
from ..write.shard import ShardWriter
from .copying import copy_episodes
from .merge import sort_parts
from .notes import compact_notes

_WITH_EPISODES = ("episodes", "derived", "frames", "scenes")


def compact(catalog: Catalog) -> None:
    """Compact every run that can be, then raise an error that lists those that are damaged or in use."""
    folder = catalog.folder
    folder.require()
    folder.check_writable()
    problems = sort_parts(catalog)
    for run in catalog.snapshots():
        try:
            problems += catalog.on_latest(run, functools.partial(_compact_run, folder))
        except (Damaged, FileInUse) as error:
            problems.append(str(error))
        folder.remove_leftovers(run.id)
    close_shards()  # A removed file takes up disk space for as long as it is open.
    folder.prune_scratch()
    if problems:
        summary = "compact skipped each run that is damaged or in use, and compacted the others:"
        raise Error("\n".join([summary, *problems]))


def _compact_run(folder: DatabaseFolder, run: Snapshot) -> list[str]:
    """Compact a run, or return the damage that prevents it."""
    if run.was_deleted or run.damage:
        return [] if run.was_deleted else run.damage
    groups = {(file.kind, file.description.get("name")) for file in run.files}
    compact_notes(folder, run)
    unused = [*_unused_assets(run), *run.outdated]
    for kind, name in sorted((group for group in groups if group[0] in _WITH_EPISODES), key=str):
        stored = run.gather(kind, name)
        keep = _rows_to_keep(run, kind, stored)
        if files := _worth_rewriting(run, kind, name, stored, keep):
            _rewrite(folder, run, files, keep.places[np.isin(keep.places["file"], files)])
            # Of equal copies, readers use the first, so that one is removed last.
            folder.remove(run.id, *(run.files[file].key.name for file in reversed(files)))
    folder.remove(run.id, *(file.key.name for file in unused))
    return []


def _unused_assets(run: Snapshot) -> list[FileSummary]:
    """Second copies, and the assets that only deleted or replaced scenes use.

    Any other may be waiting for its episodes, and so may all those of a run that is still being recorded.
    """
    dropped, kept = [], []
    for kind in ("episodes", "scenes") if run.assets and run.complete else ():
        stored = run.gather(kind)
        keep = _rows_to_keep(run, kind, stored).places
        for number in np.unique(stored.places["file"]).tolist():
            file, positions = run.files[number], keep["position"][keep["file"] == number]
            kept.append((file, positions))
            dropped.append((file, np.setdiff1d(np.arange(len(file.episodes)), positions)))
    if unused := assets_in(run, dropped):
        unused -= assets_in(run, kept)
    files = (file for file in run.files if "asset" in file.description)
    return [file for file in files if (key := file.description["asset"]) in unused or file is not run.assets[key]]


def _rows_to_keep(run: Snapshot, kind: str, stored: LocatedEpisodes) -> LocatedEpisodes:
    """The rows to keep, in the order of their numbers."""
    if kind == "episodes":
        both = LocatedEpisodes(*map(joined, zip(run.finished, run.interrupted, strict=True)))
        return both.take(np.argsort(both.rows["episode"], kind="stable"))
    # An addition to a missing episode is kept, since the episode's shard may still be copied in.
    return stored.take(distinct(stored.rows, ~np.isin(stored.rows["episode"], run.deleted)))


def _worth_rewriting(
    run: Snapshot, kind: str, name: str | None, stored: LocatedEpisodes, keep: LocatedEpisodes
) -> list[int]:
    """The positions of the files that are small, hold rows to drop, or share an episode with another file.

    Empty if rewriting would neither drop a row nor join two files.
    """
    can_drop = len(keep.rows) < len(stored.rows)
    own = [i for i, file in enumerate(run.files) if (file.kind, file.description.get("name")) == (kind, name)]
    if len(own) < 2:
        return own if can_drop else []
    numbers, counts = np.unique(stored.rows["episode"], return_counts=True)
    repeated = np.isin(stored.rows["episode"], numbers[counts > 1])
    kept_rows = np.bincount(keep.places["file"], minlength=len(run.files))
    redundant = set(stored.places["file"][repeated].tolist())
    with_dropped = {file for file in own if kept_rows[file] < len(run.files[file].episodes)}
    small = {file for file in own if file not in with_dropped and _is_small(run.files[file])}
    can_join = len(small) > len({_own_description(run.files[file]) for file in small})
    return sorted(redundant | with_dropped | small) if can_join or can_drop else []


def _is_small(file: FileSummary) -> bool:
    """Whether a file is under half full. A shard fills with its narrow rows uncompressed."""
    return file.key.size < shards.SHARD_BYTES // 2 and file.open().size_when_read() < shards.SHARD_BYTES // 2


def _own_description(file: FileSummary) -> str:
    """A file's description without its run, as JSON. Only files that agree on it can be joined.

    It holds, for example, the policy that derived the file's columns.
    """
    return json.dumps({key: value for key, value in file.description.items() if key not in ("run", "format")})


def _rewrite(folder: DatabaseFolder, run: Snapshot, files: list[int], places: np.ndarray) -> None:
    """Publish new copies of the episodes at `places`, which are in `files`."""
    own_descriptions = {file: _own_description(run.files[file]) for file in files}
    for own_description in dict.fromkeys(own_descriptions.values()):
        description: FileDescription = json.loads(own_description)
        description["run"] = {**run.description, "planned_episodes": run.planned}
        alike = [file for file in files if own_descriptions[file] == own_description]
        its_places = places[np.isin(places["file"], alike)]
        # A shard is written even with no episode left, since it may be the only record of how many were planned.
        if len(its_places) or description["kind"] == "episodes":
            for shard in _new_shards(folder, run, its_places):
                folder.publish(run.id, description["kind"], functools.partial(shard.write, description=description))


def _new_shards(folder: DatabaseFolder, run: Snapshot, places: np.ndarray) -> Iterator[ShardWriter]:
    """The episodes at `places`, in full shards and a last partial one. There is always at least one."""
    shard, is_first = ShardWriter(folder.workspace()), True
    # File by file, in the order of their first episodes, so that each is read once from end to end.
    files, firsts = np.unique(places["file"], return_index=True)
    order = np.argsort(places["file"], kind="stable")
    groups = np.split(places["position"][order], np.searchsorted(places["file"][order], files[1:]))
    for group in np.argsort(firsts):
        for _ in copy_episodes(run.files[files[group]], groups[group], lambda: shard):  # noqa: B023
            if shard.is_full:
                yield shard
                shard, is_first = ShardWriter(folder.workspace()), False
    if is_first or len(shard):
        yield shard
