"""Chooses the run that a merge copies another database's run into. See `storage.parts` for why ids do not settle it."""

import itertools

import numpy as np

from ..storage.catalog import Catalog
from ..storage.parts import ids_of_job, is_dated, is_in_parts, job_ids, job_of, overlapping
from ..storage.snapshot import Snapshot

_UNPLACED = "{}-unplaced"  # The name of a run for the parts of a job that could belong to either of two runs.


def destinations_of(catalog: Catalog, theirs: Snapshot, kept_apart: set[str]) -> tuple[list[Snapshot], str]:
    """The runs here that have a part of `theirs`, or else the one that it joins or starts; and a new run's name.

    `kept_apart` has the parts of the closed runs that the source already knows `theirs` not to belong to.
    """
    [same_id], name = catalog.snapshots([theirs.id]), theirs.label["name"]
    if not is_in_parts(theirs.description) or theirs.parts <= same_id.parts:
        return [same_id], name
    runs = [run for run in catalog.snapshots(ids_of_job(theirs.description, catalog.folder.run_ids())) if run.files]
    same_job = [run for run in runs if job_of(run.description) == job_of(theirs.description)]
    owners = [run for run in runs if run.parts & theirs.parts] or [run for run in same_job if _unlisted(run, theirs)]
    if owners:
        return owners, name

    free_ids = itertools.chain([theirs.id], job_ids(theirs.description))
    if _is_closed(theirs):
        # The deletions of one run's parts, each made on its own disk, come together. Nothing else joins a closed run.
        fitting = [run for run in same_job if _is_deleted(run) and _is_deleted(theirs) and not _overlap(run, theirs)]
    else:
        fitting = [run for run in same_job if not _is_closed(run) and run.label["name"] == name]
        closed = [run for run in same_job if _is_closed(run) and not run.parts & kept_apart]
        if name != theirs.description["name"] or len(fitting) > 1 or any(_lacked(run, theirs) for run in closed):
            name = _UNPLACED.format(theirs.description["name"])
            fitting = [run for run in same_job if not run.closings and run.label["name"] == name]
            fitting = [run for run in fitting if not _overlap(run, theirs)]  # Of two versions, only one would count.
            free_ids = itertools.chain([theirs.id] * (name == theirs.label["name"]), job_ids(theirs.description, True))
    free = (run for run_id in free_ids for run in catalog.snapshots([run_id]) if not run.files)
    return fitting[:1] or [next(free)], name


def _is_closed(run: Snapshot) -> bool:
    """Whether a run was deleted or renamed. In format 1, only the name shows the second."""
    name = run.description["name"]
    return bool(run.closings) or run.label["name"] not in (name, _UNPLACED.format(name))


def _is_deleted(run: Snapshot) -> bool:
    return run.was_deleted and not any(map(is_dated, run.closings))


def _overlap(first: Snapshot, second: Snapshot) -> bool:
    return bool(overlapping(first.ranges, second.ranges).any())


def _lacked(closed: Snapshot, theirs: Snapshot) -> bool:
    """Whether `theirs` could be a late part of a closed run: that was incomplete, and had none of its episodes."""
    edges = np.append(closed.ranges[:, 1] + 1, 0)  # A gap can start only at one of these.
    gaps = edges[~overlapping(closed.ranges, np.column_stack([edges, edges]))]
    is_known = all(closing["episodes"] is not None for closing in closed.closings)
    return is_known and bool((gaps < (closed.planned or 0)).any()) and not _overlap(closed, theirs)


def _unlisted(run: Snapshot, theirs: Snapshot) -> bool:
    """Whether a deletion in format 1, which lists only the first of a run's parts, is later than an old part."""
    is_old = any("parts" not in file.description["run"] for file in theirs.files)
    return is_old and any(closing["episodes"] is None and min(theirs.parts) < closing["at"] for closing in run.closings)
