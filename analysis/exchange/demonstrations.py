"""What the readers of demonstrations share: an episode's arrays, its success, task and splits, and stated facts."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .findings import Findings
from .source import Arrays, SourceEpisode, as_rewards, joined, path_of, row_count, step_count

WITHOUT_ROWS = "left out of the episodes in which they are not one observation for each step: {}."


def episode_of(name: str, members: dict[str, Arrays], findings: Findings) -> SourceEpisode:
    """An episode from its `actions`, `obs` and `rewards`. Its other members become infos."""
    if not (actions := members.pop("actions", None)):
        raise ValueError(f"{name} has no actions")
    length = step_count(f"{name}/actions", actions)
    episode = SourceEpisode(length, {}, actions, None)
    if rewards := members.pop("rewards", None):
        if () in rewards and row_count(rewards[()]) == length:
            episode.reward = as_rewards(rewards[()][:])
        else:
            sentence = "left out, as not one reward for each action, so that those episodes have no return: {}."
            findings.add(sentence, f"{name}/rewards")
    for keys, data in members.pop("obs", {}).items():
        if row_count(data) in (length, length + 1):
            episode.observation[keys] = data
        else:
            findings.add(WITHOUT_ROWS, path_of("obs", *keys))
    episode.add_infos(joined(members), findings)
    return episode


def add_facts(episode: SourceEpisode, success: Any, task: Any = None, splits: Mapping[str, bool] | None = None) -> None:
    """Put into `info` what the source says of the episode as a whole. An array of the same name wins.

    `task` is a text, or an array of a text for each step.
    """
    length, facts = episode.length, Arrays()
    if success is not None and np.size(success) == 1 and np.ravel(success)[0] in (0, 1):
        # It says how the episode ended, and nothing of the steps before.
        flags = np.full(length, np.ravel(success)[0], bool)
        facts["success",] = np.ma.masked_array(flags, np.arange(length) < length - 1)
    facts |= {("split", name): np.full(length, inside) for name, inside in (splits or {}).items()}
    if isinstance(task, str | np.ndarray):
        facts["task",] = np.broadcast_to(np.array(task, object), length)
    taken = {keys[0] for keys in episode.info}
    episode.info |= {keys: values for keys, values in facts.items() if keys[0] not in taken}


def split_constants(splits: Mapping[str, Collection[Any]], episodes: Sequence[Any]) -> dict[str, Any]:
    """The constant `splits`: for each split, the numbers that its episodes have in the run."""
    numbers = {name: np.flatnonzero([episode in inside for episode in episodes]) for name, inside in splits.items()}
    return {"splits": numbers} if numbers else {}


def as_rate(value: Any) -> float | None:
    """A stated number of steps a second, or None if it is not a positive number."""
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
