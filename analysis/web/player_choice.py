"""Chooses the episodes that get a player, the page that steps through one episode."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...schema.episode import Episode
from ...schema.errors import Error
from ...schema.layout import lacks_rewards
from ...schema.run import Run
from ...schema.storage.catalog import Catalog
from ...schema.storage.snapshot import Snapshot
from ..episode_data import clock, series
from .resources.runs import worst_median_best

_MAX_DEFAULT_PLAYERS = 60
_MAX_PLAYERS = 1000

# Why an episode gets a player by default. When there are too many, those with the earlier reasons are kept.
_PRIORITY = ("return is NaN", "worst", "best", "median", "worst with frames", "worst with a scene", "no rewards")


class PlayerChoice(NamedTuple):
    episodes: dict[Episode, list[str]]  # Each with its reasons from `_PRIORITY`, or none if the user chose it.
    rule: str  # A sentence for the overview that says how they were chosen.


def default_players(catalog: Catalog, runs: Sequence[Snapshot]) -> PlayerChoice:
    """The best, median and worst episodes of each run."""
    reasons: dict[tuple[int, int], list[str]] = {}  # By the run's position, and the episode's position in the run.
    for run_position, run in enumerate(runs):
        for reason, position in _notable_episodes(run.finished.rows):
            reasons.setdefault((run_position, position), []).append(reason)

    def priority(key: tuple[int, int]) -> tuple[int, int]:
        run_position, _ = key
        return min(map(_PRIORITY.index, reasons[key])), -run_position

    kept = set(sorted(reasons, key=priority)[:_MAX_DEFAULT_PLAYERS])
    rule = f"The best, median and worst of each run by return, up to {_MAX_DEFAULT_PLAYERS} in all."
    if any("no rewards" in why for why in reasons.values()):
        rule += " Of a run's episodes without rewards, the first three."
    if len(kept) < len(reasons):
        left_out = len(reasons) - len(kept)
        rule += (
            f" That left out {left_out:,}. The worst episodes were kept first, then the best, then the median,"
            " each from the newest run to the oldest."
        )
    players = {}
    for (run_position, position), why in reasons.items():
        if (run_position, position) in kept:
            run = runs[run_position]
            players[Episode(Run(catalog, run.id), run, position)] = why
    return PlayerChoice(players, rule)


def _notable_episodes(rows: NDArray[np.void]) -> Iterator[tuple[str, int]]:
    """The reason and position of each episode of one run that gets a player by default."""
    ranked, is_nan = worst_median_best(rows)[::-1], np.isnan(rows["total_reward"])
    yield from zip(("best", "median", "worst"), ranked.tolist(), strict=False)
    if (undefined := is_nan & ~lacks_rewards(rows)).any():
        yield "return is NaN", int(undefined.argmax())
    for position in np.flatnonzero(lacks_rewards(rows))[:3].tolist():
        yield "no rewards", position
    # With frames=N only the first N episodes have frames, and they are rarely the best, median or worst.
    # So it is with the scenes of a simulator that runs thousands of environments.
    for column, reason in (("has_frames", "worst with frames"), ("has_scene", "worst with a scene")):
        visible = np.flatnonzero((rows[column] != 0) & ~is_nan)
        if len(visible) and not rows[column][ranked].any():
            yield reason, int(visible[rows["total_reward"][visible].argmin()])


def given_players(episodes: Iterable[Episode] | Episode, runs: Sequence[Snapshot]) -> PlayerChoice:
    """The user's episodes, in order and once each. One agent's view of an episode selects the whole episode."""
    if isinstance(episodes, Sequence | Run) and not isinstance(episodes, str):
        _check_count(len(episodes))  # Checked early, before a lazy sequence creates every episode.
        if not len(episodes):
            return PlayerChoice({}, "No episode was chosen for a player.")
    players: dict[Episode, list[str]] = {
        clock.parent_episode(episode): [] for episode in series.as_episode_list(episodes)
    }
    _check_count(len(players))
    known = {run.id for run in runs}
    for episode in players:
        if episode.run.id not in known:
            raise Error(f"{series.caption(episode)} is from another database. Merge that in, or report on it instead.")
    return PlayerChoice(players, "The episodes that were chosen when this report was made.")


def _check_count(count: int) -> None:
    if count > _MAX_PLAYERS:
        raise Error(
            f"{count:,} episodes were chosen, and a report has players for at most {_MAX_PLAYERS:,}. "
            "Choose fewer, for instance with limit= (--limit)."
        )
