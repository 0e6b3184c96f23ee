"""The `options` of a reset as JSON, from which the same types and dtypes come back. docs/format.md has the form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import Damaged, Error
from .layout import MAX_DEPTH
from .records import RunDescription

_TYPE = "$type"


def stored_options_of(run: RunDescription, number: int) -> dict[str, Any] | None:
    """An episode's reset options, as they are stored."""
    stored = run.get("reset_options")
    if not isinstance(stored, dict | list | None):
        raise Error(f"the file that holds the reset options of run {run['name']!r} is missing. Copy its folder again.")
    return stored[number] if isinstance(stored, list) else stored


def options_of(run: RunDescription, number: int) -> dict[Any, Any] | None:
    """A new copy of an episode's reset options, since an environment may change or keep what it is given."""
    return decode_options(stored_options_of(run, number))


def encode_options(value: Any, path: str = "reset_options", depth: int = 0) -> Any:
    """A value as JSON, or an error if a replay could not be given its like."""

    def inner(item: Any, key: object) -> Any:
        return encode_options(item, f"{path}[{key!r}]", depth + 1)

    if depth >= MAX_DEPTH:
        raise Error(f"reset_options is nested more than {MAX_DEPTH} deep.")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        if all(type(key) is str and key != _TYPE for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        return {_TYPE: "dict", "values": [[inner(key, key), inner(item, key)] for key, item in value.items()]}
    if type(value) in (list, tuple):
        items = [inner(item, position) for position, item in enumerate(value)]
        return items if type(value) is list else {_TYPE: "tuple", "values": items}
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and _has_json_values(value.dtype):
        shape = list(value.shape) if type(value) is np.ndarray else None
        return {_TYPE: "array", "dtype": value.dtype.str, "shape": shape, "values": value.ravel().tolist()}
    raise Error(
        f"{path} is {value!r:.80}, which cannot be stored for a replay. "
        "Use numbers, text, booleans, None, NumPy arrays of them, lists, tuples and dicts."
    )


def decode_options(stored: Any) -> Any:
    """The inverse of `encode_options`. The result shares nothing that can change with any other."""
    if isinstance(stored, list):
        return list(map(decode_options, stored))
    if not isinstance(stored, dict):
        return stored
    match stored.get(_TYPE):
        case None:
            return {key: decode_options(item) for key, item in stored.items()}
        case "dict":
            return dict(decode_options(stored["values"]))
        case "tuple":
            return tuple(decode_options(stored["values"]))
        case "array":
            values = np.array(stored["values"], stored["dtype"])
            return values[0] if stored["shape"] is None else values.reshape(stored["shape"])
    raise Damaged(f"a stored reset option is of the unknown type {stored[_TYPE]!r:.80}. Upgrade rollbook.")


def _has_json_values(dtype: np.dtype) -> bool:
    return dtype.kind in "biufU" and dtype.char != "g"
