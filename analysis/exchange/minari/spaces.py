"""Converts between Minari's JSON for a Gymnasium space and rollbook's (docs/format.md), without Gymnasium."""

import json
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ....schema.errors import Error
from ....schema.records import SpaceDescription
from ..fields import Field, Keys, Position, nested
from ..step_table import StepTable

MinariSpace = dict[str, Any]  # The JSON of Minari's `serialize_space`, whose keys depend on its "type".


def from_minari(space: MinariSpace) -> SpaceDescription:
    kind = space["type"]
    details: SpaceDescription = {}
    match kind:
        case "Box":
            shape, dtype = space["shape"], space["dtype"]
            low, high = _scalar_if_uniform(space["low"]), _scalar_if_uniform(space["high"])
            details = {"shape": shape, "dtype": dtype, "low": low, "high": high}
            text = f"{low}, {high}, {tuple(shape)}, {dtype}"
        case "Discrete":
            start = space.get("start", 0)
            details = {"shape": [], "dtype": space.get("dtype", "int64"), "n": space["n"], "start": start}
            text = f"{space['n']}, start={start}" if start else str(space["n"])
        case "MultiDiscrete":
            nvec = space["nvec"]
            details = {"shape": list(np.shape(nvec)), "dtype": space["dtype"], "nvec": nvec, "start": space["start"]}
            text = str(nvec)
        case "MultiBinary":
            details = {"shape": np.ravel(space["n"]).tolist(), "dtype": "int8", "n": space["n"]}
            text = str(space["n"])
        case "Text":
            shortest, longest = space["min_length"], space["max_length"]
            details = {"min_length": shortest, "max_length": longest, "characters": space["charset"]}
            text = f"{shortest}, {longest}"
        case "Dict":
            by_key = {key: from_minari(part) for key, part in space["subspaces"].items()}
            details = {"spaces": by_key}
            text = ", ".join(f"{key!r}: {part['text']}" for key, part in by_key.items())
        case "Tuple":
            parts = [from_minari(part) for part in space["subspaces"]]
            details = {"spaces": parts}
            text = ", ".join(part["text"] for part in parts)
        case _:
            text = json.dumps(space)
    return {"type": kind, "text": f"{kind}({text})"[:2000], **details}


def _scalar_if_uniform(bounds: float | list[Any]) -> float | list[Any]:
    array = np.asarray(bounds)
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else bounds


def subspace(space: SpaceDescription | None, keys: Keys) -> SpaceDescription:
    """The space of a field, given the space of its column. It is empty if there is none."""
    for key in keys:
        parts = (space or {}).get("spaces", {})
        if isinstance(parts, list):
            space = dict(enumerate(parts)).get(key) if type(key) is Position else None
        else:
            space = None if type(key) is Position else parts.get(str(key))
    return space or {}


def to_minari(table: StepTable, column: Literal["observation", "action"]) -> MinariSpace:
    """The space of a column.

    Each field gets the space that the runs declare, if they agree and it fits the data, and otherwise the widest
    space of its dtype.
    """
    declared = [group.run.description["spaces"].get(group.agent, {}).get(column) for group in table.groups]

    def space_of(part: Any, keys: Keys) -> MinariSpace:
        first, *others = (subspace(space, keys) for space in declared)
        if isinstance(part, Field):
            agreed = all(other is first or other | {"text": ""} == first | {"text": ""} for other in others)
            return _declared(first if agreed else {}, part) or _widest(table, part)
        if part is None:
            raise Error(f"Minari cannot hold this {column}, a tuple with a member that is always absent.")
        if isinstance(part, tuple):
            return {"type": "Tuple", "subspaces": [space_of(one, (*keys, Position(i))) for i, one in enumerate(part)]}
        spaces = {str(key): space_of(one, (*keys, key)) for key, one in part.items()}
        # The order matters, because Gymnasium flattens a Dict in the order of its keys.
        order = [key for key in first.get("spaces", ()) if isinstance(key, str) and key in spaces]
        return {"type": "Dict", "subspaces": dict.fromkeys(order) | spaces}

    return space_of(nested({field.keys[1:]: field for field in table.fields_of(column)}), ())


def _declared(space: SpaceDescription, field: Field) -> MinariSpace | None:
    """A declared space as Minari's JSON, or None if it does not fit the field."""
    kind = space.get("type")
    if field.text:
        if kind != "Text":
            return None
        return {
            "type": kind,
            "max_length": space["max_length"],
            "min_length": space["min_length"],
            "charset": space["characters"],
        }
    if space.get("shape") != list(field.shape):
        return None
    if kind == "Box" and "low" in space and "high" in space:
        return _box(space["dtype"], field.shape, space["low"], space["high"])
    if kind == "Discrete":
        return {"type": kind, "dtype": space["dtype"], "start": space["start"], "n": space["n"]}
    if kind == "MultiDiscrete" and "nvec" in space:
        return {"type": kind, "dtype": space["dtype"], "nvec": space["nvec"], "start": space["start"]}
    return {"type": kind, "n": space["n"]} if kind == "MultiBinary" else None


def _widest(table: StepTable, field: Field) -> MinariSpace:
    """A Box over the whole range of the dtype, or a Text space that holds every stored value."""
    if field.text:
        longest, characters = 1, set[str]()
        for text in table.texts(field):
            longest = max(longest, len(text))
            characters.update(text)
        return {"type": "Text", "max_length": longest, "min_length": 0, "charset": "".join(sorted(characters))}
    dtype: np.dtype[Any] = np.dtype(field.dtype)
    if dtype.kind in "iu":
        return _box(dtype.name, field.shape, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _box(dtype.name, field.shape, *((False, True) if dtype.kind == "b" else (-np.inf, np.inf)))


def _box(dtype: str, shape: tuple[int, ...], low: ArrayLike, high: ArrayLike) -> MinariSpace:
    low, high = (np.broadcast_to(np.array(bound, dtype), shape).tolist() for bound in (low, high))
    return {"type": "Box", "dtype": dtype, "shape": list(shape), "low": low, "high": high}
