"""Interprets a policy's stored outputs: which columns belong together, and which of its choices were legal.

A policy chooses an index, stored as `choice`. An action table, if it has one, maps that index to the `action`.
"""

import numpy as np

from ...schema.episode import Episode
from ...schema.records import PolicyFacts, SpaceDescription
from .series import Column


def sibling_column(column: Column | None, output: str) -> str:
    """The name of another output of the same policy: "derived.new.std" for "derived.new.mean" and "std"."""
    derived = isinstance(column, str) and column.startswith("derived.")
    return f"derived.{str(column).split('.')[1]}.{output}" if derived else output


def policy_facts(track: Episode, column: Column | None) -> PolicyFacts:
    """The discount, reward scale and action table, where known, of the agent's policy that produced this column."""
    snapshot, prefix = track._snapshot, sibling_column(column, "")
    derived = (file.description for file in snapshot.files if file.description["kind"] == "derived")
    if prefix:
        by_agent = next((one.get("policy_facts", {}) for one in derived if prefix == f"derived.{one['name']}."), {})
    else:
        by_agent = snapshot.description.get("policy_facts", {})
    return by_agent.get(track.agents[0]) or by_agent.get("", {})


def action_space(track: Episode) -> SpaceDescription:
    """The agent's action space, or an empty dict if the run does not describe it."""
    return track._snapshot.description["spaces"].get(track.agents[0], {}).get("action", {})


def uses_action_table(track: Episode, column: Column | None = None) -> bool:
    """Whether an action table maps choices to discrete actions, so that `action_mask` is in another order than they."""
    if sibling_column(column, "choice") not in track or sibling_column(column, "action") not in track:
        return False
    action, choice = (track.read(sibling_column(column, name), 0, 1) for name in ("action", "choice"))
    return isinstance(action, np.ndarray) and action.dtype.kind in "iu" and action.shape == np.shape(choice)


def illegal_in(mask: object, track: Episode, column: Column, shape: tuple[int, ...]) -> np.ndarray | None:
    """Which choices rows of `action_mask` rule out, in the column's `shape`, or None if the two cannot be matched."""
    if isinstance(mask, tuple) and len({np.shape(part) for part in mask}) == 1:  # As MultiDiscrete gives it.
        mask = np.ma.stack(mask, axis=1)
    if not isinstance(mask, np.ndarray) or mask.dtype.kind not in "biuf":
        return None
    if uses_action_table(track, column):
        rows = np.array(policy_facts(track, column).get("action_table", []), int) - action_space(track).get("start", 0)
        if mask.ndim != 2 or not rows.size or rows.min() < 0 or rows.max() >= mask.shape[1]:
            return None
        mask = mask[:, rows]
    is_illegal = np.ma.filled(mask == 0, False)
    for heads in range(len(shape) - 1):
        if is_illegal[0].size == np.prod(shape[1 + heads :]):
            return np.broadcast_to(is_illegal.reshape(shape[0], *(1,) * heads, *shape[1 + heads :]), shape)
    return None
