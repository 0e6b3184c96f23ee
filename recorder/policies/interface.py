"""What a policy is, what it is given, and what it may return."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from ...schema.errors import Error
from ...schema.records import PolicyFacts
from ...schema.trees import arrays_of
from ..seats import Seat
from .device_transfer import as_kind_of
from .turns import Decide, Rows, SeatTurn, Turn

if TYPE_CHECKING:
    from gymnasium import Space

_ContextT = TypeVar("_ContextT", contravariant=True)


class Context:
    """Information about the current step, passed to a policy that has a parameter named `context`.

    `t` is the step and `agent` the agent's name. `info` and `action_mask` arrived with the observation.
    `memory` is a dict, and `rng` a NumPy generator, that each belong to one agent in one episode.
    """

    __slots__ = ("_seat", "action_mask", "agent", "info", "memory", "t")

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self.t: int = seat.play.length
        self.agent: str = seat.spec.agent
        self.info: Any = seat.info
        self.action_mask: Any = seat.action_mask
        self.memory: dict[Any, Any] = seat.memory

    @property
    def rng(self) -> np.random.Generator:
        return self._seat.rng


def rows_for(contexts: Sequence[Context] | None) -> Rows:
    """The rows of a built-in policy that the user's own code calls, with the contexts that it was given or none."""
    return SeatTurn([context._seat for context in contexts]) if contexts else Rows()


class _TakesContext(Protocol[_ContextT]):
    """A function whose `context` can be passed by keyword."""

    def __call__(self, observation: Any, /, *, context: _ContextT) -> Any: ...


# A user's function takes no context, or takes it by keyword, or takes it as a positional-only argument.
_Function: TypeAlias = Callable[[Any], Any] | _TakesContext[_ContextT] | Callable[[Any, _ContextT], Any]

# From one observation to an action or a `Decision`.
StepFunction: TypeAlias = _Function[Context]
# From stacked observations to an action for each. `batched` makes a policy of it.
BatchFunction: TypeAlias = _Function[list[Context]]
# From a dict of observations by agent to a dict of actions or decisions. `joint` makes a policy of it.
JointFunction: TypeAlias = _Function[dict[Any, Context]]


class WrapperSetting(NamedTuple):
    name: str  # The path of its class.
    kwargs: dict[str, Any]


class EnvSettings(NamedTuple):
    """How a policy's environment was set up in training."""

    wrappers: Sequence[WrapperSetting]
    env_kwargs: dict[str, Any]
    masks: bool  # Whether the policy needs the result of the environment's `action_masks()`.
    env_id: str | None


class BatchedPolicy:
    """A policy that chooses actions for several environments in one call.

    A subclass defines `__call__`. The other methods are optional hooks that the recorder calls.
    """

    _checkpoint: Path | None = None  # The file that it was loaded from, which is the run's default checkpoint.

    def __call__(self, observations: Any, context: Sequence[Context] | None = None) -> Any:
        raise NotImplementedError

    def _policy_facts(self) -> PolicyFacts:
        """What analysis needs in order to interpret the outputs. See `policy_facts` in docs/format.md."""
        return {}

    def _options(self) -> dict[str, str | bool]:
        """The options that its name shows, and that the table `settings` has."""
        return {}

    def _contents(self) -> object:
        """What sets it apart from other policies of its name: numbers, text and arrays, in lists and dicts."""
        return None

    def _env_settings(self) -> EnvSettings | None:
        """The wrappers and arguments of its training environment, if it knows of any."""
        return None

    def _check_spaces(self, observation_space: "Space[Any] | None", action_space: "Space[Any] | None") -> None:
        """Raise if the policy does not fit the environment. It is called before anything is stored."""

    def _takes_arrays(self) -> bool:
        """Whether it can decide on an array simulator's own arrays, with no seats."""
        return False

    def _opened(self) -> contextlib.AbstractContextManager[Decide]:
        """Set it up for a whole recording."""
        return contextlib.nullcontext(self._decide_turn)

    def _decide_turn(self, turn: Turn) -> None:
        turn.take(self(turn.observations(), list(map(Context, turn.seats))))


class MarkedFunction:
    """A user's function, which is passed the context only if it takes one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] = function
        self._call_with_context = context_caller(function)

    def __call__(self, observations: Any, context: Any = None) -> Any:
        if self._call_with_context is None:
            return self._function(observations)
        return self._call_with_context(observations, context)


class _BatchedFunction(MarkedFunction, BatchedPolicy):
    """A user's function, marked by `batched`."""

    def __repr__(self) -> str:
        return f"batched({policy_name(self._function)})"

    def _decide_turn(self, turn: Turn) -> None:
        turn.take(self(turn.observations(), self._call_with_context and list(map(Context, turn.seats))))


class NativeContext:
    """The `context` of a `batched(native=True)` policy: one object for all N sub-environments.

    `t` has each one's step, in the observations' kind of array, and 0 marks a new episode. `info` arrived with the
    observations. `memory` is a dict, and `rng` a NumPy generator, that last for the whole recording.
    """

    __slots__ = ("_turn", "agent", "memory", "rng")

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.agent = turn.spec.agent
        self.rng = turn.generator()
        self.memory: dict[Any, Any] = {}

    @property
    def t(self) -> Any:
        example = None if self._turn.seats else next(iter(arrays_of(self._turn.observations())), None)
        return as_kind_of(self._turn.steps() + 0, example)  # A copy, which the policy may change.

    @property
    def info(self) -> Any:
        return self._turn.infos()


class NativeFunction(_BatchedFunction):
    """A user's function, marked by `batched(native=True)`."""

    _is_native = True

    def _takes_arrays(self) -> bool:
        return True

    def _opened(self) -> contextlib.AbstractContextManager[Decide]:
        contexts: dict[str, NativeContext] = {}

        def decide(turn: Turn) -> None:
            if self._call_with_context is not None and not turn.has_all_rows:
                raise Error(
                    "the context of a native policy needs the same rows on every step, which only single-agent "
                    "environments and array simulators give. Leave native out here."
                )
            context = contexts.get(turn.spec.agent) or contexts.setdefault(turn.spec.agent, NativeContext(turn))
            context._turn = turn
            turn.take(self(turn.observations(), context))

        return contextlib.nullcontext(decide)


def batched(fn: "BatchFunction | _Function[NativeContext]", *, native: bool = False) -> BatchedPolicy:
    """Mark a policy as taking the stacked observations of up to `num_envs` environments.

    It returns one row per observation: an array of actions, a `Decision` of such arrays, or a list of decisions.
    Its `context` is a list. The batch shrinks as the last episodes end, so keep state in `context[i].memory`.

    With `native`, it gets the simulator's own arrays where they lie, always all N rows, and returns such arrays or a
    `Decision` of them. Its `context` is one object, with `.t`, `.info`, `.rng` and `.memory`.
    """
    if native and isinstance(fn, _BatchedFunction):
        return NativeFunction(fn._function)
    if isinstance(fn, BatchedPolicy):
        return fn
    return NativeFunction(fn) if native else _BatchedFunction(fn)


class JointPolicy(MarkedFunction):
    """A policy that chooses actions for all the agents of an episode in one call."""

    def __repr__(self) -> str:
        return f"joint({policy_name(self._function)})"


def joint(fn: JointFunction) -> JointPolicy:
    """Mark a policy as deciding for all agents at once: from a dict of observations to a dict of decisions.

    The dicts hold the agents that act on this step, and `context` is a dict too.
    """
    if isinstance(fn, BatchedPolicy):
        raise Error("a joint policy decides for one environment at a time, so it cannot be batched.")
    return fn if isinstance(fn, JointPolicy) else JointPolicy(fn)


# All that `record` accepts. The only valid string is "random", and a mapping gives each agent its own policy.
# Both are typed loosely, because type checkers infer `str` for a variable that holds "random", and `object` for the
# values of a dict that mixes kinds of policy. `check_policy` checks them at run time.
Policy: TypeAlias = str | StepFunction | BatchedPolicy | JointPolicy | Mapping[Any, Any]


def context_caller(function: object) -> Callable[[Any, Any], Any] | None:
    """A function of (observation, context) that calls the policy, or None if the policy takes no context."""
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


def function_of(policy: Policy) -> Any:
    """The user's own function, object or module inside a policy, as it runs now."""
    return policy._function if isinstance(policy, MarkedFunction) or hasattr(type(policy), "_function") else policy  # type: ignore[union-attr]


def call_text(function: str, first: str, options: Mapping[str, object]) -> str:
    return f"{function}({', '.join([first, *(f'{key}={value}' for key, value in options.items())])})"


def policy_name(policy: Policy) -> str:
    """The name that a run stores for its policy. It identifies the policy on resuming, so it must stay stable."""
    if isinstance(policy, str | BatchedPolicy | JointPolicy):
        return str(policy)
    if isinstance(policy, Mapping):
        return ", ".join(f"{agent}: {policy_name(agent_policy)}" for agent, agent_policy in policy.items())
    if isinstance(policy, functools.partial):
        return policy_name(policy.func)
    return getattr(policy, "__qualname__", type(policy).__qualname__).rpartition("<locals>.")[2]


def check_saliency(saliency: object) -> None:
    if saliency not in (None, "gradient", "occlusion"):
        raise Error(f"saliency must be 'gradient', 'occlusion' or None, not {saliency!r:.80}.")
