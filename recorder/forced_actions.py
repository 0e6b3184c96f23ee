"""Checks the action that a branch is told to take, and gives it the types of its space."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ..schema.errors import Error, listing
from ..schema.values import to_numpy
from .seats import Seat


def forced_actions(action: Any, seats: Sequence[Seat], is_parallel: bool) -> dict[Seat, Any]:
    """The action of each of the acting agents that `action` names. In a turn-based game the name may be left out."""
    step = seats[0].play.length
    acting = {seat.spec.agent: seat for seat in seats}
    spec = seats[0].spec
    if is_parallel and not (isinstance(action, Mapping) and action):
        raise Error(f"in a parallel game, action is a dict by agent, as {{{spec.agent!r}: 0}}, not {action!r:.80}.")
    is_by_agent = is_parallel or (
        spec.agent
        and isinstance(action, Mapping)
        and not (isinstance(spec.action_space, spaces.Dict) and action.keys() <= spec.action_space.keys())
    )
    forced = {}
    for agent, own in (action if is_by_agent else {spec.agent: action}).items():
        seat = acting.get(str(agent))
        if seat is None:
            raise Error(f"action names {agent!r}, which does not act on step {step}. It is for {listing(acting)}.")
        try:
            forced[seat] = _legal(own, seat.spec.action_space, seat.action_mask)
        except Error as problem:
            whose = f" for agent {str(agent)!r}" if agent != "" else ""
            raise Error(f"the action {own!r:.80} is illegal{whose} on step {step}: {problem}") from None
    return forced


def _legal(action: Any, space: Any, mask: Any) -> Any:
    """The action in the types of its space. An array keeps its dtype, so that one from another episode acts alike."""
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or action.keys() != space.keys():
            raise Error(f"{space} takes a dict with the keys {listing(space.keys())}.")
        masks = mask if isinstance(mask, Mapping) else {}
        return {key: _legal(part, space[key], masks.get(key)) for key, part in action.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(action, tuple | list) or len(action) != len(space):
            raise Error(f"{space} takes a tuple of {len(space)}.")
        parts = mask if isinstance(mask, tuple | list) and len(mask) == len(space) else [None] * len(space)
        return tuple(map(_legal, action, space.spaces, parts))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _legal_numbers(action, space, mask)
    if isinstance(space, spaces.Space) and not space.contains(action):
        raise Error(f"it is not in {space}.")
    return action


def _legal_numbers(action: Any, space: Any, mask: Any) -> Any:
    try:
        given = to_numpy(action)
    except ValueError:  # Lists of unequal lengths.
        given = np.array(None)
    takes_floats = space.dtype.kind == "f"
    if given.shape != space.shape or given.dtype.kind not in ("biuf" if takes_floats else "biu"):
        wanted = f"an array of shape {space.shape}" if space.shape else "one number"
        raise Error(f"{space} takes {wanted}{'' if takes_floats else ', with no fraction'}.")
    cast = given.astype(space.dtype)
    if not space.contains(cast) or not (takes_floats or np.array_equal(cast, given)):
        raise Error(f"it is outside {space}.")
    if mask is not None and isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        _check_mask(cast, space, mask)
    if isinstance(space, spaces.Discrete):
        return int(cast)
    return given if hasattr(action, "__array__") else cast


def _check_mask(action: np.ndarray, space: Any, mask: Any) -> None:
    """A mask has a flag for each choice, and for several parts those of each part in turn."""
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    flags = np.hstack(mask) if isinstance(mask, tuple | list) else to_numpy(mask).ravel()
    if flags.size == sizes.sum():
        parts = np.split(flags, np.cumsum(sizes)[:-1])
        for own, choice, start in zip(parts, action.ravel(), np.ravel(space.start), strict=True):
            if not own[choice - start]:
                raise Error(f"the action mask allows only {listing((np.flatnonzero(own) + start).tolist())}.")
