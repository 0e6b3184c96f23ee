"""Converts users' values to the types that can be stored, and finds dtypes that hold numbers without rounding."""

import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .errors import Error
from .layout import MAX_DEPTH
from .trees import is_tensor, tuple_like

EXACT_IN_FLOAT64 = 2**53
# Types that can always be stored as they are.
_SCALAR_TYPES = frozenset(
    {bool, float, str, bytes, type(None), np.bool_, np.float32, np.float64, np.int32, np.int64, np.uint8}
)


class NotStorable(Exception):
    """A value that cannot be stored. The message describes the value."""


def normalise(value: Any) -> Any:
    """Reduce a value's outermost level to None, str, bytes, a numeric array, a dict, a tuple or a list.

    The result may share memory with the value.
    """
    if isinstance(value, enum.Enum):
        return normalise(value.value)
    if value is None or isinstance(value, dict | tuple):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # A plain str, even from a subclass that overrides __str__.
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list):
        numbers = _list_as_array(value)
        return value if numbers is None else numbers
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        if value.mask.all():
            return None
        raise NotStorable("a partly masked array")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise NotStorable("an integer of more than 64 bits")
    if isinstance(value, int | float | complex) or hasattr(value, "__array__"):
        return _normalise_array(to_numpy(value))
    raise NotStorable(f"a {type(value).__name__}")


def as_reward(reward: Any) -> float | np.ndarray:
    """A reward as a float, or as a new array of real numbers if it is a vector."""
    if isinstance(reward, (float, int, np.floating, np.integer)):
        return float(reward)
    try:
        values = normalise(list(reward) if isinstance(reward, tuple) else reward)
    except NotStorable:
        values = None
    if not isinstance(values, np.ndarray) or values.dtype.kind == "c":
        raise Error(f"a reward must be a number or an array of numbers, not {reward!r:.80}.")
    return values.copy() if values.ndim else float(values)


def to_numpy(value: Any) -> np.ndarray:
    """An array from anything array-like, torch tensors on any device included."""
    if is_tensor(value):
        is_lacking = value.dtype.itemsize < 4 and str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
        return (value.float() if is_lacking else value).numpy(force=True)  # float32 holds what NumPy lacks exactly.
    return np.asarray(value)


def _normalise_array(array: np.ndarray) -> Any:
    """As `normalise`, for an array: structured arrays become dicts, and arrays of text or objects become lists."""
    dtype = array.dtype
    if dtype.kind in "biufc" and dtype.char not in "gG":
        return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    if dtype.names:
        return {name: array[name] for name in dtype.names}
    if dtype.name == "bfloat16":
        return array.astype(np.float32)
    if dtype.kind in "USTO":
        return normalise(array.tolist())
    raise NotStorable(f"an array of {dtype}")


def _list_as_array(items: list[Any], depth: int = 0) -> np.ndarray | None:
    """A list as one array, if it is a rectangular grid of numbers that one dtype holds exactly."""
    if depth > MAX_DEPTH:
        raise NotStorable(f"nested more than {MAX_DEPTH} deep")
    if items and all(type(item) is float for item in items):
        return np.array(items)
    arrays: list[np.ndarray] = []
    for item in items:
        try:
            array = _list_as_array(item, depth + 1) if isinstance(item, list) else normalise(item)
        except NotStorable:
            array = None
        if not isinstance(array, np.ndarray) or (arrays and array.shape != arrays[0].shape):
            return None
        arrays.append(array)
    dtype = common_dtype(arrays) if arrays else None
    return None if dtype is None else np.array(arrays, dtype=dtype)


def fits(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether every value survives a cast to `dtype`, which NumPy's promotion rules gave."""
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and dtype.kind in "fc" and array.size:
        return int(array.min()) >= -EXACT_IN_FLOAT64 and int(array.max()) <= EXACT_IN_FLOAT64
    return True


def common_dtype(arrays: Iterable[np.ndarray]) -> np.dtype | None:
    """The dtype that holds every value of every array exactly, if there is one."""
    arrays = list(arrays)
    dtypes = {array.dtype for array in arrays}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(other.kind in "biu" for other in dtypes):
        # Signed with uint64, as when Python integers pass 2**63: NumPy's answer is a float.
        unsigned = all(not array.size or array.min() >= 0 for array in arrays)
        return np.dtype(np.uint64) if unsigned else None
    return dtype if len(dtypes) == 1 or all(fits(array, dtype) for array in arrays) else None


def storable_part(value: Any, path: str, left_out: Callable[[str, str], None], depth: int = 0) -> Any:
    """`value` without the parts that cannot be stored. Calls `left_out(path, reason)` for each of those."""
    try:
        if depth >= MAX_DEPTH - 1:
            raise NotStorable(f"nested more than {MAX_DEPTH} deep")
        value = value if type(value) is dict else normalise(value)
    except NotStorable as reason:
        left_out(path, str(reason))
        return None
    if isinstance(value, dict):
        kept = {}
        for key, item in value.items():
            if type(key) is not str and not is_key(key):
                left_out(f"{path}.{key}", f"under a key of type {type(key).__name__}")
            elif type(item) in _SCALAR_TYPES or (type(item) is int and -(2**63) <= item < 2**63):
                kept[key] = item
            else:
                kept[key] = storable_part(item, f"{path}.{key}", left_out, depth + 1)
        return kept
    if isinstance(value, tuple | list):
        items = [storable_part(item, path, left_out, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple_like(value, items)
    return value


def is_key(key: object) -> bool:
    """Whether a dict key can be stored: only text and integers can."""
    return isinstance(key, str | int | np.integer) and not isinstance(key, bool)


def equals_stored(seen: Any, stored: Any) -> bool:
    """Whether a user's value equals one that was read from a file."""
    if type(seen) is np.ndarray and type(stored) is np.ndarray and seen.dtype == stored.dtype != object:
        if seen.tobytes() == stored.tobytes():
            return seen.shape == stored.shape
    elif type(seen) is int and type(stored) is np.int64:
        return seen == int(stored)
    seen = normalise(seen)
    if isinstance(seen, Mapping):
        keys = {key for key, item in seen.items() if item is not None}
        return (
            isinstance(stored, dict) and keys == stored.keys() and all(equals_stored(seen[k], stored[k]) for k in keys)
        )
    if isinstance(seen, tuple | list):
        return isinstance(stored, tuple | list) and len(seen) == len(stored) and all(map(equals_stored, seen, stored))
    if isinstance(seen, np.ndarray):
        return isinstance(stored, np.ndarray | np.generic) and np.array_equal(seen, stored, equal_nan=True)
    return type(seen) is type(stored) and bool(seen == stored)
