"""The rows of a report's table of episodes."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.episode import Episode
from ...schema.errors import Error, collected_warnings
from ...schema.layout import EPISODE_ROW, lacks_rewards
from ...schema.storage.snapshot import Snapshot
from ..sql.engine import Engine
from ..sql.types import quoted
from .resources.encoding import PackedArray, pack_array
from .resources.findings import episodes_with, findings_of, text_of

_MAX_ROWS = 250_000
_FIELDS = ("episode", "seed", "has_seed", "length", "total_reward", "discounted_return", "terminated", "truncated")


class CodedColumn(TypedDict):
    texts: list[str]  # Its distinct values, in their order.
    codes: PackedArray  # Each row's position among those, or -1.


class EpisodeTable(TypedDict):
    columns: dict[str, PackedArray]  # `_FIELDS`, "no_rewards", and "run", the position of each episode's run.
    findings: dict[str, CodedColumn]
    leftOut: list[int]  # How many episodes of each run have no row.


def episode_table(engine: Engine, runs: Sequence[Snapshot], players: Iterable[Episode]) -> EpisodeTable:
    """A row for each finished episode.

    Above `_MAX_ROWS`, each run keeps only its lowest and highest returns, and its episodes that are in `players`.
    """
    per_run = [run.finished.rows for run in runs]
    if sum(map(len, per_run)) > _MAX_ROWS:
        with_player = [(episode.run.id, episode.index) for episode in players]
        each_end = max(1, _rows_per_run([len(rows) for rows in per_run]) // 2)
        per_run = [
            _extremes(rows, each_end, [number for run_id, number in with_player if run_id == run.id])
            for run, rows in zip(runs, per_run, strict=True)
        ]
    rows = np.concatenate([np.empty(0, EPISODE_ROW), *per_run])
    run_positions = np.repeat(np.arange(len(runs), dtype=np.int32), [len(part) for part in per_run])
    columns = {"run": pack_array(run_positions), **{field: pack_array(rows[field]) for field in _FIELDS}}
    columns["no_rewards"] = pack_array(lacks_rewards(rows))
    left_out = [len(run.numbers) - len(part) for run, part in zip(runs, per_run, strict=True)]
    starts = np.cumsum([0, *(len(run.numbers) for run in runs)])
    kept = [start + run.positions(part["episode"]) for start, run, part in zip(starts, runs, per_run, strict=False)]
    return {"columns": columns, "findings": _findings(engine, runs, kept), "leftOut": left_out}


def _findings(engine: Engine, runs: Sequence[Snapshot], kept: list[NDArray[np.intp]]) -> dict[str, CodedColumn]:
    """`kept` has positions among the finished episodes of all the runs."""
    if not (names := [finding["name"] for finding in findings_of(*runs)]):
        return {}
    query = (
        f"SELECT {', '.join(map(quoted, names))} FROM {episodes_with(names)} ORDER BY list_position(?, run_id), episode"
    )
    try:
        with collected_warnings():  # The overview has them.
            table = engine.fetch(query, [[run.id for run in runs]], runs).take(np.concatenate(kept))
    except Error:  # The overview names the damaged file.
        return {}
    found: dict[str, CodedColumn] = {}
    for name, column in zip(names, table.columns, strict=True):
        distinct = column.unique().drop_null().sort()
        codes = pc.index_in(column, distinct).fill_null(-1).to_numpy()
        found[name] = {"texts": list(map(text_of, distinct.to_pylist())), "codes": pack_array(codes)}
    return found


def _rows_per_run(sizes: list[int]) -> int:
    """The most rows that a run may keep, once the smaller runs have kept all of theirs."""
    ordered = np.sort(sizes)
    before = np.cumsum(ordered) - ordered
    return int(((_MAX_ROWS - before) // np.arange(len(ordered), 0, -1)).max())


def _extremes(rows: NDArray[np.void], each_end: int, also: list[int]) -> NDArray[np.void]:
    """The rows with the `each_end` lowest and highest returns, and those of the episode numbers `also`.

    Returns that are NaN or missing take up to half of those places, from both ends alike.
    """
    if len(rows) <= 2 * each_end:
        return rows
    order = np.argsort(rows["total_reward"], kind="stable")  # NaN sorts last.
    ranked, unranked = np.split(order, [(~np.isnan(rows["total_reward"])).sum()])
    each_end -= (given_up := min(len(unranked) + 1, each_end) // 2)
    kept = np.isin(rows["episode"], also)
    kept[ranked[:each_end]] = kept[ranked[::-1][:each_end]] = kept[unranked[: 2 * given_up]] = True
    return rows[kept]
