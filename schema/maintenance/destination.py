"""Chooses the runs that a merge copies another database's run into. See `storage.parts` for why ids do not settle it.

A part goes to the run that has it here. A new part joins the job's run, unless it may be of a closed one.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.parts import (
    UNPLACED,
    closes,
    contains,
    ids_of_job,
    is_dated,
    is_in_parts,
    is_same_job,
    job_ids,
    overlapping,
    parts_of,
)
from ..storage.snapshot import Snapshot


class Undecidable(Error):
    """Nothing says which run some episodes belong to."""


class Destination(NamedTuple):
    """What to copy, and the run to copy it into. If that has no files yet, it gets this name."""

    theirs: Snapshot
    ours: Snapshot
    name: str


def destinations_of(catalog: Catalog, theirs: Snapshot, source_parts: set[str], is_leaving: bool) -> list[Destination]:
    """`source_parts` has the parts of all the source's runs. A run of this database that `is_leaving` is no choice."""
    [same_id], name = catalog.snapshots([theirs.id]), theirs.label["name"]
    if not is_in_parts(theirs.description) or (theirs.parts <= same_id.parts and not is_leaving):
        return [Destination(theirs, same_id, name)]
    runs = catalog.snapshots(ids_of_job(theirs.description, catalog.folder.run_ids()))
    runs = sorted((run for run in runs if run.files and not (is_leaving and run.id == theirs.id)), key=Snapshot.claim)
    same_job = [run for run in runs if is_same_job(run.description, theirs.description)]
    owners = [run for run in runs if run.parts & theirs.parts]
    if not owners:
        unlisted = [Destination(theirs, run, name) for run in same_job if _unlisted(run, theirs)]
        # The source knows `theirs` to be another run than one whose parts it has too.
        return unlisted[:1] or [_place(catalog, theirs, [run for run in same_job if not run.parts & source_parts])]
    only, *others = owners
    may_grow = only in same_job and not (only.is_closed or only.is_unplaced or theirs.is_unplaced)
    if theirs.was_deleted or theirs.parts <= only.parts or (may_grow and not others):
        return [Destination(theirs, run, name) for run in (owners if theirs.was_deleted else [only])]
    # The source has joined parts that are kept apart here.
    *shares, rest = _divide(theirs, owners)
    found = [Destination(share, run, name) for share, run in zip(shares, owners, strict=True) if share.files]
    if len(rest.recorded_numbers) or len(rest.interrupted.rows):
        found.append(_place(catalog, rest, same_job, in_doubt=True))
    return found


def _place(catalog: Catalog, theirs: Snapshot, runs: Sequence[Snapshot], in_doubt: bool = False) -> Destination:
    """Where parts go that no run here has. `runs` are those that they may be of."""
    name, job = theirs.label["name"], theirs.description
    free_ids = itertools.chain([theirs.id], job_ids(job))
    if theirs.is_closed and not in_doubt:
        # The deletions of one run's parts, each made on its own disk, come together. Nothing else joins a closed run.
        fitting = [run for run in runs if _is_deleted(run) and _is_deleted(theirs) and not _overlap(run, theirs)]
    else:
        fitting = [run for run in runs if not run.is_closed and not run.is_unplaced]
        may_be_late = any(run.is_closed and _lacked(run, theirs) for run in runs)
        if in_doubt or may_be_late or theirs.is_unplaced or len(fitting) > 1:
            name = UNPLACED.format(job["name"])
            # Of two versions of an episode, only one would count.
            fitting = [run for run in runs if run.is_unplaced and not _overlap(run, theirs)]
            free_ids = itertools.chain([theirs.id] * theirs.is_unplaced, job_ids(job, unplaced=True))
    free = (run for run_id in free_ids for run in catalog.snapshots([run_id]) if not run.files)
    return Destination(theirs, fitting[0] if fitting else next(free), name)


def _divide(theirs: Snapshot, owners: Sequence[Snapshot]) -> list[Snapshot]:
    """The share of `theirs` that belongs to each of `owners`, and then the rest.

    A file that names parts of several shares is divided by its episodes' numbers. A run gets those that it has
    already, and the last share that the file names gets the others. Deletions and additions follow their episodes.
    """
    parts, left = [], set(theirs.parts)
    for run in owners:
        parts.append(left & run.parts)
        left -= run.parts
    parts.append(left)
    shares: list[list[FileSummary]] = [[] for _ in parts]
    files = (file for file in theirs.files if not closes(file) and file.kind != "asset")
    for file in sorted(files, key=lambda file: file.kind != "episodes"):
        *others, last = (i for i, own in enumerate(parts) if own & parts_of(file))
        if not others:
            shares[last].append(file)
            continue
        if file.kind == "notes":  # An entry counts only beside its episode, so each share can have them all.
            for i in (*others, last):
                shares[i].append(_narrowed(file, parts_of(file) & parts[i], file.episodes["episode"]))
            continue
        rows, held = file.episodes, {}
        for i in (*others, last):
            had = _shared_numbers(owners[i], rows) if i < len(owners) else rows["episode"][:0]
            coming = (one.episodes["episode"] for one in shares[i] if one.kind == "episodes" != file.kind)
            held[i] = np.concatenate([had, *coming])
        unheld = np.setdiff1d(rows["episode"], np.concatenate(list(held.values())))
        if len(unheld) and last < len(owners) and owners[last].is_closed and owners[last].exists:
            raise Undecidable(
                f"{file.path} joins parts of {len(others) + 1} runs here, and has episodes that none of them has. "
                "Merge its database into a new one."
            )
        for i in (*others, last):
            shares[i].append(
                _narrowed(file, parts_of(file) & parts[i], np.append(held[i], unheld) if i == last else held[i])
            )
    return [Snapshot(theirs.id, theirs.label, with_assets(share, theirs), theirs.damage) for share in shares]


def with_assets(files: list[FileSummary], run: Snapshot) -> list[FileSummary]:
    """Files that leave a run, and its assets as theirs. A run keeps one copy of an asset that several parts use."""
    assets = run.assets.values() if files else ()
    return files + [_narrowed(asset, parts_of(files[0]), asset.episodes["episode"]) for asset in assets]


def _shared_numbers(run: Snapshot, rows: np.ndarray) -> np.ndarray:
    """The numbers of those of `rows` that a run has or had, unless it has another version."""
    return np.setdiff1d(rows["episode"][contains(run.ranges, rows["episode"])], other_versions(run, rows))


def other_versions(run: Snapshot, rows: np.ndarray) -> np.ndarray:
    """The numbers of those of `rows` that a run has with other values. A deletion's row has no digest."""
    at = run.positions(rows["episode"])
    both = (at >= 0) & (rows["interrupted"] == 0) & (rows["digest"] != b"")
    return rows["episode"][both][run.finished.rows["digest"][at[both]] != rows["digest"][both]]


def _narrowed(file: FileSummary, parts: frozenset[str], numbers: np.ndarray) -> FileSummary:
    """The summary that a copy of a file would have with only these parts and episodes."""
    description = file.description | {"run": file.description["run"] | {"parts": sorted(parts)}}
    return file._replace(description=description, episodes=file.episodes[np.isin(file.episodes["episode"], numbers)])


def _is_deleted(run: Snapshot) -> bool:
    return run.was_deleted and not any(map(is_dated, run.closings))


def _overlap(first: Snapshot, second: Snapshot) -> bool:
    return bool(overlapping(first.ranges, second.ranges).any())


def _lacked(closed: Snapshot, theirs: Snapshot) -> bool:
    """Whether `theirs` could be a late part of a closed run: that was incomplete, and had none of its episodes."""
    edges = np.append(closed.ranges[:, 1] + 1, 0)  # A gap can start only at one of these.
    gaps = edges[~contains(closed.ranges, edges)]
    is_known = all(closing["episodes"] is not None for closing in closed.closings)
    return is_known and bool((gaps < (closed.planned or 0)).any()) and not _overlap(closed, theirs)


def _unlisted(run: Snapshot, theirs: Snapshot) -> bool:
    """Whether a deletion in format 1, which lists only the first of a run's parts, is later than an old part."""
    is_old = any("parts" not in file.description["run"] for file in theirs.files)
    return is_old and any(closing["episodes"] is None and min(theirs.parts) < closing["at"] for closing in run.closings)
