"""The policy "random": uniform over the legal actions, drawn from the stream."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ...schema.errors import Error
from ...schema.trees import Array, Tree, rows_at
from ..seats import AgentSpec, Seat
from .device_transfer import as_kind_of
from .sampling import flat_masks
from .stream import Draws, cast, library_of, stream_key
from .turns import SeatTurn, Turn

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_DRAWN_AHEAD = 2048  # Numbers. A call into NumPy is a noticeable part of a CartPole step.
_FIRST_STEPS = 32  # These are drawn for neighbouring seeds together, since the episodes may be that short.


def holds_only_arrays(space: Any) -> bool:
    """Whether a space's values are arrays of fixed shape, or dicts and tuples of them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(holds_only_arrays, space.values() if isinstance(space, spaces.Dict) else space.spaces))
    return isinstance(space, ARRAY_SPACES)


class RandomPolicy:
    def __init__(self) -> None:
        self._drawn_ahead = functools.lru_cache(maxsize=64)(_draw_ahead)

    def decide(self, turn: Turn) -> None:
        choices = turn.spec.choices
        for seat in turn.seats:
            step = seat.play.length - seat.ahead_from
            if choices is None or step >= len(seat.ahead) or seat.action_mask is not None:
                seat.take(self._action(seat))
            else:
                seat.take(choices.start + int(seat.ahead[step] * len(choices)))
        if not turn.seats:
            turn.decide(sample(_space_of(turn.spec), turn, turn.draws(None), turn.masks()))

    def _action(self, seat: Seat) -> Tree:
        spec, mask, step = seat.spec, seat.action_mask, seat.play.length
        if spec.choices is None and (mask is not None or not isinstance(spec.action_space, ARRAY_SPACES)):
            if not holds_only_arrays(space := _space_of(spec)):
                return sample_one(space, mask, seat.rng, seat.memory)
            turn = SeatTurn([seat])
            return rows_at(sample(space, turn, turn.draws(None), turn.masks()), 0)
        if step - seat.ahead_from >= len(seat.ahead):
            steps = max(1, _DRAWN_AHEAD // max(1, math.prod(_space_of(spec).shape or ())))
            if step < _FIRST_STEPS < steps:
                seeds, steps = steps // _FIRST_STEPS, _FIRST_STEPS
            else:
                seeds, steps = 1, min(steps, 4 * step + 1)
            first, own = divmod(seat.play.policy_seed, seeds)
            seat.ahead_from = start = 0 if seeds > 1 else step
            neighbours = range(first * seeds, (first + 1) * seeds)
            seat.ahead = self._drawn_ahead(spec, neighbours, range(start, start + steps))[own]
        drawn = seat.ahead[step - seat.ahead_from]
        if spec.choices is None:
            return drawn.copy()
        if mask is None:
            return spec.choices[int(drawn * len(spec.choices))]
        mask = mask if type(mask) is np.ndarray and mask.ndim == 1 else flat_masks([mask], None)[0]
        if len(mask) != len(spec.choices) or not len(legal := mask.nonzero()[0]):
            raise seat.error_at_step(
                f"the action mask {mask!r:.80} must allow some of the {len(spec.choices)} actions."
            )
        return spec.choices[legal[int(drawn * len(legal))]]


def _space_of(spec: AgentSpec) -> Space[Any]:
    if spec.action_space is None:
        raise Error("the policy 'random' needs an action space, and this environment or run states none.")
    return spec.action_space


def _draw_ahead(spec: AgentSpec, seeds: range, steps: range) -> Sequence[Sequence[Any]]:
    """By seed and then by step, an action or, for a Discrete space, the number that picks one."""
    keys = np.array([stream_key(seed, spec.agent) for seed in seeds], np.int64)
    draws = Draws(keys.repeat(len(steps)), np.tile(np.arange(steps.start, steps.stop, dtype=np.int64), len(seeds)))
    if spec.choices is not None:
        return draws.uniform(()).reshape(len(seeds), -1).tolist()
    actions = sample(_space_of(spec), None, draws, None)
    return actions.reshape(len(seeds), len(steps), *actions.shape[1:])


def sample(space: Space[Any], turn: Turn | None, draws: Draws, masks: Tree) -> Tree:
    """An action for each row, from a space that holds only arrays. An unbounded number is normal, as in Gymnasium."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = dict(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))
        drawn = {key: sample(part, turn, draws, _masks_of(masks, key)) for key, part in parts.items()}
        return drawn if isinstance(space, spaces.Dict) else tuple(drawn.values())
    assert isinstance(space, ARRAY_SPACES) and space.shape is not None and space.dtype is not None
    uniform = draws.uniform(space.shape)
    xp = library_of(uniform)
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(float), space.high.astype(float) + (space.dtype.kind != "f")
        bounds = np.where(space.bounded_below, low, 0), np.where(space.bounded_above, high, 0)
        start, stop, below, above = as_kind_of((*bounds, space.bounded_below, space.bounded_above), uniform)
        values = start * (1 - uniform) + stop * uniform
        if not space.is_bounded():
            tail = xp.where(below, start - xp.log1p(-uniform), stop + xp.log1p(-uniform))
            values = xp.where(below & above, values, xp.where(below | above, tail, draws.normal(space.shape)))
        values = values if space.dtype.kind == "f" else xp.floor(values).clip(*as_kind_of((low, high - 1), uniform))
        return cast(values, space.dtype if xp is np else space.dtype.name)
    sizes = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", getattr(space, "n", 0))
    sizes = np.broadcast_to(sizes, space.shape)
    if masks is None:
        choices = xp.floor(uniform * as_kind_of(sizes.astype(float), uniform))
    elif isinstance(space, spaces.MultiBinary):  # Gymnasium's mask fixes a value with 0 or 1, and frees it with 2.
        if isinstance(masks, list):
            masks = np.array([np.full(space.shape, 2) if own is None else own for own in masks])
        fixed = as_kind_of(masks, uniform)
        choices = xp.where(fixed == 2, xp.floor(2 * uniform), fixed)
    else:
        assert turn is not None
        choices = _legal_choices(turn, uniform, flat_masks(masks, uniform), sizes.ravel().tolist())
    return cast(choices, space.dtype.name) + as_kind_of(np.asarray(getattr(space, "start", 0), space.dtype), uniform)


def _legal_choices(turn: Turn, uniform: Array, legal: Array, sizes: list[int]) -> Array:
    if legal.shape[1] != sum(sizes):
        raise Error(f"the action masks have the shape {tuple(legal.shape)}, but there are {sum(sizes)} actions.")
    choices, edges = [], np.cumsum([0, *sizes]).tolist()
    for part, own in enumerate(uniform.reshape(len(legal), -1).T):
        counts = legal[:, edges[part] : edges[part + 1]].cumsum(1)
        turn.require(counts[:, -1] > 0, "the action mask allows no action.")
        choices.append((counts[:, :-1] <= (own * counts[:, -1])[:, None]).sum(1))
    return library_of(legal).stack(choices, 1).reshape(uniform.shape)


def _masks_of(masks: Tree, key: Any) -> Tree:
    """The masks for one part of a Dict or Tuple space."""
    if isinstance(masks, list):
        own = [_masks_of(tuple(mask) if isinstance(mask, list) else mask, key) for mask in masks]
        return own if any(mask is not None for mask in own) else None
    return None if masks is None else masks[key] if isinstance(masks, tuple) else masks.get(key)


def sample_one(space: Space[Any], mask: Tree, rng: np.random.Generator, memory: dict[Any, Any]) -> Tree:
    """One action from any space, by its own `sample`. Seeding the environment's space would change its generator."""
    if "space" not in memory:
        memory["space"] = copy.deepcopy(space)
        memory["space"].seed(int(rng.integers(2**31)))
    return memory["space"].sample() if mask is None else memory["space"].sample(_gymnasium_mask(space, mask))


def _gymnasium_mask(space: spaces.Space[Any], mask: Any) -> Any:
    """Convert a mask to the dtype and structure that `Space.sample` requires."""
    if isinstance(space, spaces.Dict):
        return {key: _gymnasium_mask(part, mask.get(key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_gymnasium_mask(part, item) for part, item in zip(space.spaces, mask, strict=True))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        flat = np.concatenate([np.ravel(part) for part in mask]).astype(np.int8)
        return tuple(np.split(flat, np.cumsum(space.nvec)[:-1]))
    if isinstance(space, spaces.Box) or mask is None:
        return None
    return np.asarray(mask, np.int8) if isinstance(space, spaces.Discrete | spaces.MultiBinary) else mask
