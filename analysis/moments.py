"""Finds the episodes that rows of `run`, `episode` and `t` name, in the databases that are open."""

from typing import Any

from ..schema.episode import Episode
from ..schema.errors import Error, NotFound, listing
from ..schema.run import Run
from .sql.engine import as_table, sql_errors
from .sql.origins import catalogs_with, runs_meant


def moments_of(rows: Any, most: int) -> tuple[list[Episode], list[int]]:
    """Each row's episode and step. A step may be the episode's length, which stands for its final state."""
    with sql_errors():
        table = as_table(rows.limit(most + 1) if hasattr(rows, "sql_query") else rows, "moments")
    names = {name.lower(): name for name in table.column_names}
    keys = ("run_id" if "run_id" in names else "run", "episode", "t")
    if missing := [key for key in keys if key not in names]:
        raise Error(
            f"moments are rows of run, episode and t, and these lack {listing(missing)}. "
            "For the ends of episodes, select `length as t`."
        )
    if not len(table):
        raise Error("there are no moments to show. Check the query that chose them.")
    if len(table) > most:
        raise Error(f"one video holds {most} moments, and there are more. Choose fewer, as with `limit 12`.")
    episodes, steps = [], []
    for run, number, t in zip(*(table[names[key]].to_pylist() for key in keys), strict=True):
        episodes.append(episode := _find_run(rows, str(run))[_position("episode", number)])
        steps.append(_position("t", t))
        if t > len(episode):
            raise Error(f"t is {t:,} for episode {number} of run {run!r}, which has {len(episode):,} steps.")
    return episodes, steps


def _position(name: str, cell: object) -> int:
    if isinstance(cell, bool) or not isinstance(cell, int | float) or cell < 0 or cell % 1:
        raise Error(f"{name} must be a whole number from 0 in every row of the moments, not {cell!r:.80}.")
    return int(cell)


def _find_run(rows: Any, name_or_id: str) -> Run:
    found = catalogs_with(rows, name_or_id)
    if not found:
        raise NotFound(f"no open database has a run {name_or_id!r}. Take the moments from db.sql, and keep db open.")
    if len(found) > 1 and not found[0].latest(name_or_id):
        raise Error(f"several open databases have a run {name_or_id!r}. Select run_id too.")
    return Run(found[0], runs_meant(rows, [name_or_id], found[0])[0])
