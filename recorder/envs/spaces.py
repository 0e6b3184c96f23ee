"""Describes and rebuilds Gymnasium spaces, and checks actions against them.

Values are stored as they arrive, whatever their space says.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np
from gymnasium import spaces

from ...schema.errors import Error
from ...schema.layout import NARROW_VALUES
from ...schema.raggedness import Raggedness, Unstacked, VariableTuple
from ...schema.records import SpaceDescription
from ...schema.values import NotStorable, normalise, to_numpy
from ..policies.random_policy import ARRAY_SPACES
from ..seats import AgentSpec

_ATTRIBUTES: Final = ("n", "nvec", "start", "low", "high", "min_length", "max_length", "characters", "stack")
_CHILD_SPACES: Final = ("feature_space", "node_space", "edge_space")


def raggedness_of(space: Any) -> Raggedness:
    """A hint about which parts of a space's values vary in size, nested as the space is.

    The values cannot show this, since all the values of one episode may happen to have the same size.
    """
    if isinstance(space, spaces.Dict):
        return {key: raggedness_of(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(raggedness_of(part) for part in space.spaces)
    if isinstance(space, spaces.Sequence):
        items = raggedness_of(space.feature_space)
        return Unstacked(items if space.stack else VariableTuple(items))
    return Unstacked() if isinstance(space, spaces.Graph | spaces.OneOf) else None


def make_agent_spec(key: Any, observation_space: Any, action_space: Any) -> AgentSpec:
    """`key` is the environment's id for the agent, or "" for the only one."""
    raggedness = raggedness_of(observation_space), raggedness_of(action_space)
    discrete = isinstance(action_space, spaces.Discrete)
    choices = range(int(action_space.start), int(action_space.start) + int(action_space.n)) if discrete else None
    return AgentSpec(key, observation_space, action_space, make_action_check(action_space), raggedness, choices)


def as_gymnasium_space(space: Any) -> Any:
    """One of old Gym's or mjlab's spaces as Gymnasium's. Any other is returned as it is."""
    match None if isinstance(space, spaces.Space) else type(space).__name__:
        case "Box":
            low, high = (np.broadcast_to(np.asarray(end, space.dtype), space.shape) for end in (space.low, space.high))
            return spaces.Box(low, high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "Dict":
            return spaces.Dict([(key, as_gymnasium_space(part)) for key, part in space.spaces.items()])
    return space


def describe_space(space: Any) -> SpaceDescription:
    """A space's description, as docs/format.md defines it. Large attributes are left out."""
    description: SpaceDescription = {"type": type(space).__name__, "text": str(space)[:2000]}
    if isinstance(space, ARRAY_SPACES):
        description |= {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    for name in _ATTRIBUTES:
        value = np.asarray(getattr(space, name, None))
        if name in ("low", "high") and value.size and (value == value.flat[0]).all():
            value = np.asarray(value.flat[0])
        if value.dtype.kind in "biufU" and value.size <= NARROW_VALUES:
            description[name] = value.tolist()
    parts: Any = getattr(space, "spaces", None)
    if isinstance(space, spaces.Dict):
        description["spaces"] = {str(key): describe_space(part) for key, part in parts.items()}
    elif isinstance(space, spaces.Tuple | spaces.OneOf):
        description["spaces"] = [describe_space(part) for part in parts]
    for child in _CHILD_SPACES:
        if getattr(space, child, None) is not None:
            description[child] = describe_space(getattr(space, child))
    return description


def rebuild_space(description: SpaceDescription | None) -> Any:
    """The inverse of `describe_space`, or None if the description is not enough to rebuild the space."""
    if description is None:
        return None
    with contextlib.suppress(KeyError, TypeError, ValueError, AssertionError):
        stored: Mapping[str, Any] = description  # The type of each value depends on the kind of space.
        match stored["type"]:
            case "Box":
                dtype, shape = np.dtype(stored["dtype"]), tuple(stored["shape"])
                low, high = (np.broadcast_to(np.array(stored[end], dtype), shape) for end in ("low", "high"))
                return spaces.Box(low, high, shape, dtype.type)
            case "Discrete":
                return spaces.Discrete(stored["n"], start=stored["start"])
            case "MultiDiscrete":
                return spaces.MultiDiscrete(stored["nvec"], stored["dtype"], start=stored["start"])
            case "MultiBinary":
                return spaces.MultiBinary(stored["shape"])
            case "Dict":
                return spaces.Dict([(key, rebuild_space(part)) for key, part in stored["spaces"].items()])
            case "Tuple":
                return spaces.Tuple(map(rebuild_space, stored["spaces"]))
            case "OneOf":
                return spaces.OneOf(map(rebuild_space, stored["spaces"]))
            case "Text":
                return spaces.Text(stored["max_length"], min_length=stored["min_length"], charset=stored["characters"])
            case "Sequence":
                return spaces.Sequence(rebuild_space(stored["feature_space"]), stack=stored["stack"])
            case "Graph":
                return spaces.Graph(rebuild_space(stored["node_space"]), rebuild_space(stored.get("edge_space")))
    return None


def make_action_check(space: Any, name: str = "action") -> Callable[[Any], Any]:
    """A function that refuses an action of the wrong shape, and turns tensors into arrays.

    Bounds are not checked, since many environments clip actions themselves.
    """

    def mismatch(action: Any, expected: str) -> Error:
        return Error(f"the policy's {name} is {_summarize(action)}, but {space} takes {expected}.")

    def check_array(action: Any) -> Any:
        if type(action) is np.ndarray and action.shape == shape and shape:
            return action
        try:
            array = normalise(list(action) if type(action) is tuple else action)
        except NotStorable:
            array = None
        if not isinstance(array, np.ndarray) or array.shape != shape:
            raise mismatch(action, f"an array of shape {shape}" if shape else "a single number")
        if discrete and array.dtype.kind not in "biu":
            raise mismatch(action, "an integer")
        if discrete:
            return array[()]
        return array if isinstance(action, tuple) or hasattr(action, "__array__") else action

    def check_discrete(action: Any) -> Any:
        return action if type(action) is int or type(action) is np.int64 else check_array(action)

    def check_dict(action: Any) -> Any:
        if not isinstance(action, Mapping) or action.keys() != checks.keys():
            raise mismatch(action, f"a dict with the keys {list(checks)}")
        return {key: checks[key](part) for key, part in action.items()}

    def check_tuple(action: Any) -> Any:
        if not isinstance(action, tuple | list | np.ndarray) or len(action) != len(checks):
            raise mismatch(action, f"a tuple of {len(checks)}")
        return tuple(checks[position](part) for position, part in enumerate(action))

    if isinstance(space, ARRAY_SPACES):
        shape, discrete = space.shape, isinstance(space, spaces.Discrete)
        return check_discrete if discrete else check_array
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts: dict[Any, Any] = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
        checks = {key: make_action_check(part, f"{name}[{key!r}]") for key, part in parts.items()}
        return check_dict if isinstance(space, spaces.Dict) else check_tuple
    return lambda action: to_numpy(action) if hasattr(action, "detach") else action


def _summarize(action: Any) -> str:
    if getattr(action, "ndim", 0):
        return f"an array of shape {tuple(action.shape)}"
    return f"the {type(action).__name__} {action!r:.80}" if action is not None else "None"
