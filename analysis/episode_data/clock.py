"""Maps each agent's rows to the environment's steps, which are the time axis of every plot and video.

A track is one agent's part of an episode, as `Episode.agent` returns it. It has a row only where that agent acted.
"""

import numpy as np

from ...schema.episode import Episode
from . import series
from .series import Column


def parent_episode(episode: Episode) -> Episode:
    """The episode that an agent's track belongs to, or the argument itself if it is no track."""
    return episode._with_agent(None) if episode._agent else episode


def tracks_with(episode: Episode, column: Column) -> list[Episode]:
    """What to read a column from: the episode, or in a multi-agent episode each agent's track that has the column."""
    if series.base_name(column) == "frame":
        return [parent_episode(episode)]
    if len(episode.agents) == 1 or not isinstance(column, str):
        return [episode]
    tracks = [episode.agent(name) for name in episode.agents]
    # If no agent has the column, reading it from the first raises the right error.
    return [track for track in tracks if len(track) and series.has_column(track, column)] or tracks[:1]


def env_steps(episode: Episode, rows: int) -> np.ndarray:
    """The environment's step for each row of a column, which has T rows, or T + 1 as observations do."""
    if not episode._agent:
        return np.arange(rows)
    steps = np.asarray(episode["t"], np.int64)
    if rows == len(steps):
        return steps
    parent = parent_episode(episode)
    # Where agents take turns, an agent's final observation is known only when the episode ends, or it leaves.
    if (turn_based := episode._snapshot.description.get("turn_based")) is None:
        all_steps = np.concatenate([parent.agent(name)["t"] for name in parent.agents])
        turn_based = len(np.unique(all_steps)) == len(all_steps)
    at_end = not len(steps) or (turn_based and not _left_early(episode, int(steps[-1])))
    return np.append(steps, len(parent) if at_end else steps[-1] + 1)


def _left_early(track: Episode, last_move: int) -> bool:
    """Whether a turn-based game went on without an agent. The step on which it left is not stored.

    It did if the agent terminated, and another then moved twice, or moved and did not terminate.
    """
    if not track.terminated:
        return False
    parent = parent_episode(track)
    others = (other for other in map(parent.agent, parent.agents) if len(other))
    return any((other.read("t", -2) > last_move).sum() > other.terminated for other in others)


def returns_so_far(episode: Episode) -> np.ndarray:
    """The sum of the rewards received before each step, over all agents, with shape [T + 1]."""
    rewards = np.zeros(len(parent_episode(episode)) + 1)
    for track in [episode] if len(episode.agents) == 1 else map(episode.agent, episode.agents):
        np.add.at(rewards, env_steps(track, len(track) + 1)[1:], track["reward"])
    return np.cumsum(rewards)
