"""Policies that decide for all N sub-environments of an array simulator at once, in the simulator's own arrays."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from ...schema.errors import Error
from ...schema.values import to_numpy
from .batches import Batch, rows_at
from .device_transfer import to_host
from .interface import BatchedPolicy, NativeContext, NativeFunction, Policy, stack
from .random_policy import sample_masked

# From the observations, the action masks or None, and the context, to the actions or a `Decision` of them.
DecideForAll: TypeAlias = Callable[[Batch, Batch, NativeContext], Any]


def _policies(policy: Policy) -> list[Any]:
    return list(policy.values()) if isinstance(policy, Mapping) else [policy]


def needs_all_rows(policy: Policy) -> bool:
    """Whether the policy, or one agent's, is `batched(native=True)`."""
    return any(isinstance(own, NativeFunction) for own in _policies(policy))


def can_take_all_rows(policy: Policy) -> bool:
    """Whether `open_native` accepts the policy, or each agent's."""
    return all(
        isinstance(own, str | NativeFunction) or (isinstance(own, BatchedPolicy) and own._can_open_native())
        for own in _policies(policy)
    )


@contextlib.contextmanager
def open_native(policy: Any, space: Any, num_envs: int, rng: np.random.Generator) -> Iterator[DecideForAll]:
    """Set one agent's policy up for a recording. `space` is one sub-environment's action space."""
    if isinstance(policy, str):
        if space is None:
            raise Error("the policy 'random' needs the simulator's single_action_space, and it has none.")
        batched_space = batch_space(space, num_envs)
        batched_space.seed(int(rng.integers(2**31)))
        yield functools.partial(_decide_at_random, space, batched_space)
    elif isinstance(policy, NativeFunction):
        yield lambda observations, masks, context: policy.decide(observations, context)
    else:
        with policy._open_native(space, rng) as decide:
            yield lambda observations, masks, context: decide(observations, masks)


def _decide_at_random(space: Any, batched_space: Any, observations: Batch, masks: Batch, context: NativeContext) -> Any:
    if masks is None:
        return batched_space.sample()
    if not isinstance(space, spaces.Discrete):
        own = copy.deepcopy(space)  # Seeding the simulator's own space would change its generator.
        own.seed(int(context.rng.integers(2**31)))
        count = len(context.t)
        return stack([sample_masked(own, rows_at(to_host(masks), index)) for index in range(count)])
    if isinstance(masks, list):  # Only some rows have one.
        masks = [np.ones(space.n) if mask is None else mask for mask in masks]
    legal = to_numpy(masks) != 0
    if legal.shape[1:] != (space.n,):
        raise Error(f"the action masks have the shape {legal.shape}, but there are {space.n} actions.")
    return space.start + np.where(legal, context.rng.random(legal.shape), -1).argmax(axis=1)
