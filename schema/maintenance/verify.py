"""Checks a database by reading every stored byte."""

import contextlib

import numpy as np

from ..errors import Damaged, FileRemoved, listing
from ..read.shard import close_shards
from ..scenes.stored import assets_in, missing_asset
from ..storage.catalog import Catalog
from ..storage.file_summary import FileKey, FileSummary, summarise
from ..storage.folder import RUNS
from ..storage.snapshot import Snapshot, displaced


def verify(catalog: Catalog) -> list[str]:
    """A message for each problem in the database."""
    catalog.folder.require()
    close_shards()  # So that the files are read from disk, and not from a cache.
    problems = catalog.folder.misnamed_folders()
    runs = catalog.snapshots()
    problems += [run.displaced_message() for run in displaced(runs)]
    results: dict[FileKey, str | None] = {}

    def problems_in(run: Snapshot) -> list[str]:
        if run.was_deleted:
            return run.doubts
        unread = {file.key: file for file in run.files if file.key not in results}
        catalog.folder.store.map(lambda key: results.setdefault(key, damage_in(unread[key])), unread)
        damage = filter(None, (results[file.key] for file in run.files))
        folder = catalog.folder.store.locate(f"{RUNS}/{run.id}")
        return [*run.doubts, *run.damage, *damage, *_run_problems(run, str(folder))]

    return problems + [problem for run in runs for problem in catalog.on_latest(run, problems_in)]


def damage_in(file: FileSummary) -> str | None:
    """What is wrong with a file, if anything. The file is read afresh, and compared with the index."""
    try:
        fresh = summarise(file.path, file.key)
        fresh.open().check()
    except Damaged as error:
        return str(error)
    pairs = (fresh.episodes, file.episodes), (fresh.tracks, file.tracks)
    if any(read is not known and read.tobytes() != known.tobytes() for read, known in pairs):
        return f"the index disagrees with {file.path}. Delete the index, which is then rebuilt."
    return None


def _run_problems(run: Snapshot, folder: str) -> list[str]:
    """Problems of a run as a whole: missing files, and episodes that exist in two different versions."""
    if not run.files:
        return [f"{folder} names a run and holds none of its files. Copy it again."] if run.label["name"] else []
    problems = []
    if not run.damage and not any(file.kind == "run" for file in run.files):
        problems.append(f"{folder} lacks the run-*.h5 file that holds the run's constants. Copy it again.")
    with contextlib.suppress(Damaged, FileRemoved):  # A damaged file has been named already.
        used = [
            (run.files[file], run.scenes["position"][run.scenes["file"] == file])
            for file in np.unique(run.scenes["file"])
        ]
        problems += [str(missing_asset(run, key)) for key in sorted(assets_in(run, used) - run.assets.keys())]
    rows, places = run.gather("episodes")
    at = run.positions(rows["episode"])
    finished_rows = np.flatnonzero((at >= 0) & (rows["interrupted"] == 0))
    conflicting = finished_rows[rows["digest"][finished_rows] != run.finished.rows["digest"][at[finished_rows]]]
    for file in np.unique(places["file"][conflicting]):
        numbers = np.unique(rows["episode"][conflicting[places["file"][conflicting] == file]]).tolist()
        problems.append(
            f"{run.files[file].path} holds a second, different version of episode {listing(numbers)} of run "
            f"{run.label['name']!r}, which does not count. The run was recorded twice over. compact drops it."
        )
    return problems
