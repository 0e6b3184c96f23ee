"""The rows of a report's table of episodes."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ...schema.episode import Episode
from ...schema.layout import EPISODE_ROW, lacks_rewards
from ...schema.storage.snapshot import Snapshot
from .resources.encoding import PackedArray, pack_array

_MAX_ROWS = 250_000
_FIELDS = ("episode", "seed", "has_seed", "length", "total_reward", "discounted_return", "terminated", "truncated")


class EpisodeTable(TypedDict):
    columns: dict[str, PackedArray]  # `_FIELDS`, "no_rewards", and "run", the position of each episode's run.
    leftOut: list[int]  # How many episodes of each run have no row.


def episode_table(runs: Sequence[Snapshot], players: Iterable[Episode]) -> EpisodeTable:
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
    return {"columns": columns, "leftOut": left_out}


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
