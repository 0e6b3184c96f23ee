"""What a policy is given, what it may return, and how each kind of policy is called."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..schema.errors import Error
from ..schema.rows import rows_of
from .seat import Seat

Decide = Callable[[list[Seat]], None]


class Decision:
    """An action, with whatever else the policy wants stored on that step: `Decision(1, probs=p)`."""

    __slots__ = ("action", "outputs")

    def __init__(self, action: Any, **outputs: Any) -> None:
        self.action = action
        self.outputs = outputs

    def __repr__(self) -> str:
        return f"Decision({', '.join([repr(self.action), *(f'{k}={v!r}' for k, v in self.outputs.items())])})"


class Context:
    """What a policy with a parameter named `context` is told about its step.

    `t` is the step and `agent` the agent's name. `info` and `action_mask` arrived with the observation.
    `memory` is a dict, and `rng` a NumPy generator, that each belong to one agent in one episode.
    """

    __slots__ = ("_seat", "action_mask", "agent", "info", "memory", "t")

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self.t: int = seat.draft.length
        self.agent: str = seat.role.agent
        self.info: Any = seat.info
        self.action_mask: Any = seat.action_mask
        self.memory: dict[Any, Any] = seat.memory

    @property
    def rng(self) -> np.random.Generator:
        return self._seat.rng


class Batched:
    """A policy that decides for several environments in one call."""

    def __call__(self, observations: Any, context: Sequence[Context] | None = None) -> Any:
        raise NotImplementedError

    def _running(self) -> contextlib.AbstractContextManager[Any]:
        """Lasts for a whole recording, so that what needs setting up is set up once."""
        return contextlib.nullcontext()


class _BatchedFunction(Batched):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._with_context = with_context(function)

    def __call__(self, observations: Any, context: Sequence[Context] | None = None) -> Any:
        if self._with_context is None:
            return self._function(observations)
        return self._with_context(observations, context)

    def __repr__(self) -> str:
        return f"batched({policy_name(self._function)})"


def batched(fn: Callable[..., Any]) -> Batched:
    """Mark a policy as taking the stacked observations of up to `num_envs` environments.

    It returns a row for each: actions, a `Decision` of them and of outputs, or a list of decisions. Its
    `context` is a list. The batch shrinks as the last episodes end, so keep state in `context[i].memory`.
    """
    return fn if isinstance(fn, Batched) else _BatchedFunction(fn)


def with_context(function: Any) -> Callable[[Any, Any], Any] | None:
    """How to call a policy with its context, or None if it takes none."""
    if not callable(function):
        raise Error(f"a policy is 'random' or a function from an observation to an action, not {function!r:.80}.")
    try:  # A torch module's own signature is (*args, **kwargs).
        parameter = inspect.signature(getattr(function, "forward", function)).parameters.get("context")
    except (TypeError, ValueError):
        return None
    if parameter is None:
        return None
    if parameter.kind is parameter.POSITIONAL_ONLY:
        return function
    return lambda observation, context: function(observation, context=context)


def policy_name(policy: Any) -> str:
    if isinstance(policy, str | Batched):
        return str(policy)
    if isinstance(policy, functools.partial):
        return policy_name(policy.func)
    return getattr(policy, "__qualname__", type(policy).__qualname__).rpartition("<locals>.")[2]


@contextlib.contextmanager
def deciding(policy: Any) -> Iterator[Decide]:
    """A function that has the policy decide for each of some seats."""
    if isinstance(policy, str) and policy == "random":
        from .random_policy import decide_at_random

        yield decide_at_random
    elif isinstance(policy, Batched):
        with policy._running():
            yield functools.partial(_decide_together, policy)
    else:
        yield functools.partial(_decide_each, policy, with_context(policy))


def _decide_each(policy: Any, call_with_context: Callable[[Any, Any], Any] | None, seats: list[Seat]) -> None:
    for seat in seats:
        if call_with_context is None:
            result = policy(seat.observation)
        else:
            result = call_with_context(seat.observation, Context(seat))
        if isinstance(result, Decision):
            seat.decide(result.action, result.outputs)
        else:
            seat.decide(result)


def _decide_together(policy: Batched, seats: list[Seat]) -> None:
    observations = stack([seat.observation for seat in seats], seats[0].role.forms[0])
    result = policy(observations, [Context(seat) for seat in seats])
    actions, outputs = (result.action, result.outputs) if isinstance(result, Decision) else (result, {})
    why = "a batched policy returns one for each observation"
    try:
        actions = rows_of("action", actions, len(seats), why)
        outputs = {name: rows_of(name, rows, len(seats), why) for name, rows in outputs.items() if rows is not None}
    except Error as error:
        raise seats[0].located(error) from None
    for seat, action, *row in zip(seats, actions, *outputs.values(), strict=True):
        if isinstance(action, Decision):
            seat.decide(action.action, action.outputs)
        else:
            seat.decide(action, dict(zip(outputs, row, strict=True)))


def stack(values: list[Any], form: Any = None) -> Any:
    """Observations as one batch: arrays gain a first axis, and text or ragged values become a list."""
    first = values[0]
    if isinstance(first, Mapping) and (form is None or type(form) is dict):
        return {key: stack([value[key] for value in values], (form or {}).get(key)) for key in first}
    if type(first) is tuple and (form is None or type(form) is tuple):
        forms = dict(enumerate(form or ()))
        return tuple(stack([value[i] for value in values], forms.get(i)) for i in range(len(first)))
    if form is None and not isinstance(first, str | bytes):
        with contextlib.suppress(ValueError):
            return np.array(values)
    return values
