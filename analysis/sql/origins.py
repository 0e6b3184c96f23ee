"""Leads from a table of results back to the runs that its rows are about.

A relation from `Database.sql`, and any that is derived from it, leads to the very runs that its query saw. Rows that
were fetched have only their columns: `run_id`, or else a `run` that has meant one run in the queries so far.
"""

import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb

from ...schema.errors import Error
from ...schema.storage.catalog import Catalog
from ...schema.storage.folder import DatabaseFolder
from ...schema.storage.snapshot import Snapshot
from .step_columns import NamedRun


class Origin(NamedTuple):
    """What one query saw."""

    catalog: Catalog
    runs: Sequence[NamedRun]
    has_other_tables: bool  # Rows of the caller's own tables may be about any run.


# A relation or a DataFrame cannot carry a reference of ours, so these say where to look.
_origins: dict[str, Origin] = {}  # By a relation's alias, which is random, and which `filter` and the like keep.
_homes: dict[str, tuple[weakref.ref[Catalog], Path | str]] = {}  # By run id, the database that last queried it.
_catalogs: weakref.WeakSet[Catalog] = weakref.WeakSet()


def set_origin(relation: duckdb.DuckDBPyRelation, cursor: duckdb.DuckDBPyConnection, origin: Origin) -> None:
    """It is kept for as long as any relation of the cursor is."""
    _origins[relation.alias] = origin
    weakref.finalize(cursor, _origins.pop, relation.alias)
    _catalogs.add(catalog := origin.catalog)
    for run, name in origin.runs:
        _homes[run.id] = weakref.ref(catalog), catalog.folder.path
        catalog.queried_as.setdefault(name, set()).add(run.id)


def _sole_origin(rows: object) -> Origin | None:
    origin = _origins.get(rows.alias) if isinstance(rows, duckdb.DuckDBPyRelation) else None
    return origin if origin and not origin.has_other_tables else None


def runs_behind(relation: duckdb.DuckDBPyRelation) -> dict[str, Snapshot]:
    """The runs that a relation's rows may be about, by id. Empty for rows that no query of this program gave."""
    origin = _origins.get(relation.alias)
    seen = {run.id: run for run, _ in origin.runs} if origin else {}
    columns = set(map(str.lower, relation.columns))
    if _sole_origin(relation) or not _homes or not columns & {"run_id", "run"}:
        return seen
    key = "run_id" if "run_id" in columns else "run"
    ids = {cell for (cell,) in relation.project(f"{key}::VARCHAR").distinct().fetchall()}
    if key == "run":
        ids = {run_id for catalog in list(_catalogs) for name in ids for run_id in catalog.queried_as.get(name, ())}
    reopened = functools.cache(lambda path: Catalog(DatabaseFolder(path, read_only=True)))
    for run_id in filter(_homes.__contains__, ids - seen.keys()):
        reference, path = _homes[run_id]
        catalog = reference() or reopened(path)
        if (run := catalog.latest(run_id) or catalog.snapshots([run_id])[0]).exists:
            seen[run_id] = run
    return seen


def runs_meant(rows: object, keys: Sequence[str], catalog: Catalog) -> list[str]:
    """The id of the run that each of these names or ids stands for in `rows`, even if runs were renamed since."""
    origin = _sole_origin(rows)
    shown = origin.runs if origin else ()
    ids = {name: run.id for run, name in shown} | {run.id: run.id for run, _ in shown}
    others = [key for key in keys if key not in ids]
    for key, run in zip(others, catalog.find_each(others) if others else (), strict=True):
        if catalog.queried_as.get(key, set()) - {run.id}:
            raise Error(
                f"the name {key!r} was another run's in an earlier query, so these rows could mean either. "
                "Select run_id too, or pass the relation that db.sql returned."
            )
        ids[key] = run.id
    return [ids[key] for key in keys]


def catalogs_with(rows: object, key: str) -> list[Catalog]:
    """The open databases in which a name or an id in `rows` may stand for a run."""
    if origin := _sole_origin(rows):
        return [origin.catalog]
    found = (one for one in list(_catalogs) if key in one.queried_as or one.latest(key))
    return list({catalog.folder.path: catalog for catalog in found}.values())
