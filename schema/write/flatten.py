"""Copies values into flat leaves, and describes their structure with a key: a token for each node, parents first.

Equal keys mean equal structure, so nothing is checked here. `signature.parse` reads a key once, when it is new.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..errors import Error
from ..layout import MAX_DEPTH, MAX_VALUE_BYTES, Codec
from ..read.video import VideoRow
from ..trees import Array, Tree, is_jax_array, is_tensor, on_accelerator, tuple_like
from ..values import EXACT_IN_FLOAT64, NotStorable, normalise, to_numpy
from .signature import LARGE, NEGATIVE, OPTIONAL, Form, Unstorable

# Whether a 64-bit integer can later be widened to a float depends on its value. No other number's type does.
_SHORT_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 u1 u2 u4 f2 f4 f8 c8 c16".split()))  # noqa: SIM905
_SHORT_SCALARS = frozenset({bool, float, *(dtype.type for dtype in _SHORT_DTYPES)})
LONG_SCALARS = frozenset({int, np.int64})
_UNCHANGING = _SHORT_SCALARS | LONG_SCALARS | {str, type(None)}
_LONG_DTYPES = frozenset(map(np.dtype, ("i8", "u8")))
SMALL_NEGATIVE = Form("array", np.dtype("i8"), extent=NEGATIVE)
_MIN_TEXT_BYTES = 64

Key: TypeAlias = list[object]  # Its tokens are hashable.


@dataclass(frozen=True, slots=True)
class Sparse:
    """Rows of which only those that `present` marks count."""

    values: Tree
    present: Array


@dataclass(frozen=True, slots=True)
class Later:
    """Rows that `compute` gives, once the writer's thread asks for them."""

    compute: Callable[[], np.ndarray]
    dtype: np.dtype
    shape: tuple[int, ...]

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self.compute()


class Irregular(Exception):
    """Rows that are not arrays of numbers, and must be flattened one at a time."""


def flatten(values: Iterable[Any], key: Key, leaves: list[Any], parents: tuple[int, ...] = ()) -> None:
    """Add one row of each value. A leaf is a number, or the bytes of an array. `parents` are the containers' ids."""
    for value in values:
        kind = type(value)
        if kind is np.ndarray and value.dtype in _SHORT_DTYPES:
            key.append((value.dtype, value.shape))
            leaves.append(value.tobytes())
        elif kind in _SHORT_SCALARS or (kind in LONG_SCALARS and 0 <= value <= EXACT_IN_FLOAT64):
            key.append(kind)
            leaves.append(value)
        elif kind is dict and not value:
            key.append(dict)
        elif kind is dict and not parents:
            key.append((dict, *value))
            flatten(value.values(), key, leaves, (id(value),))
        elif kind in LONG_SCALARS and -EXACT_IN_FLOAT64 <= value < 0:
            key.append(SMALL_NEGATIVE)
            leaves.append(value)
        else:
            _flatten_any(value, key, leaves, parents)


def _flatten_any(raw: Any, key: Key, leaves: list[Any], parents: tuple[int, ...]) -> None:
    if type(raw) is VideoRow:
        return _flatten_bytes("bytes", raw.data, raw.codec, key, leaves)
    try:
        value = raw if type(raw) is np.ndarray and raw.dtype in _LONG_DTYPES else normalise(raw)
        if isinstance(value, dict | tuple | list) and (id(raw) in parents or len(parents) >= MAX_DEPTH - 1):
            what = "that contains itself" if id(raw) in parents else f"nested more than {MAX_DEPTH} deep"
            raise NotStorable(f"a value {what}")
    except NotStorable as reason:
        key.append(Unstorable(str(reason)))
        return
    if isinstance(value, np.ndarray):
        key.append(_array_form(value, value.shape))
        leaves.append(value.tobytes() if value.ndim else value[()])
    elif isinstance(value, str):
        _flatten_bytes("text", value.encode("utf-8", "surrogatepass"), None, key, leaves)
    elif isinstance(value, bytes):
        _flatten_bytes("bytes", value, None, key, leaves)
    elif value is None:
        key.append(None)
    else:
        key.append(_container_token(value))
        flatten(value.values() if isinstance(value, dict) else value, key, leaves, (*parents, id(raw)))


def _flatten_bytes(kind: str, data: bytes, codec: Codec | None, key: Key, leaves: list[Any]) -> None:
    """They are padded to a power of two, so that a row has a fixed size and texts of like length share a signature."""
    size = max(_MIN_TEXT_BYTES, 1 << (len(data) - 1).bit_length())
    key.append(_text_form(kind, size, codec))
    leaves += data.ljust(size, b"\0"), len(data)


def _container_token(value: Mapping[Any, Any] | tuple[Any, ...] | list[Any]) -> Hashable:
    if isinstance(value, Mapping):
        return (dict, *value.keys())
    return list if isinstance(value, list) else tuple, len(value), getattr(value, "_fields", None)


@functools.cache
def _text_form(kind: Any, size: int, codec: Codec | None) -> Form:
    return Form(kind, np.dtype("u1"), (size,), width=2, codec=codec)


def _array_form(array: np.ndarray, shape: tuple[int, ...]) -> Form:
    extent = NEGATIVE if array.dtype.kind == "i" else 0
    if array.dtype in _LONG_DTYPES and array.size:
        few = array.ravel().tolist() if array.size < 64 else [int(array.min()), int(array.max())]
        low = min(few)
        extent = (extent if array.ndim or low < 0 else 0) | (LARGE if max(-low, max(few)) > EXACT_IN_FLOAT64 else 0)
    return Form("array", array.dtype, shape, extent=extent)


def flatten_rows(name: str, value: Tree, count: int, key: Key, leaves: list[Array], depth: int = 0) -> None:
    """Add `count` rows of a value. A leaf is a copy of an array, on its own device. May raise `Irregular`."""
    is_ready = type(value) is np.ndarray and value.shape[:1] == (count,) and value.nbytes <= MAX_VALUE_BYTES
    if is_ready and (value.dtype in _SHORT_DTYPES or value.dtype in _LONG_DTYPES):
        shape = value.shape[1:]
        key.append((value.dtype, shape) if value.dtype in _SHORT_DTYPES else _array_form(value, shape))
        leaves.append(value.copy())
    elif value is None:
        key.append(None)
    elif depth >= MAX_DEPTH - 1:
        raise Irregular
    elif type(value) is Later:
        key.append((value.dtype, value.shape[1:]))
        leaves.append(value)
    elif isinstance(value, Sparse):
        key.append(OPTIONAL)
        leaves.append(value.present != 0)
        flatten_rows(name, value.values, count, key, leaves, depth)
    elif isinstance(value, dict | tuple | Mapping):
        key.append(_container_token(value))
        for field, item in enumerate(value) if isinstance(value, tuple) else value.items():
            flatten_rows(f"{name}.{field}", item, count, key, leaves, depth + 1)
    elif not hasattr(value, "__array__") or tuple(np.shape(value)[:1]) != (count,):
        raise Irregular
    elif on_accelerator(value):
        leaves.append(copied := _copied_on_device(value))
        dtype = np.dtype(str(copied.dtype).removeprefix("torch."))
        extent = (NEGATIVE if dtype.kind == "i" else 0) | (LARGE if dtype in _LONG_DTYPES else 0)  # It may be.
        key.append(Form("array", dtype, tuple(copied.shape[1:]), extent=extent))
    elif isinstance(value, np.ma.MaskedArray):
        masked = np.ma.getmaskarray(value).reshape(count, -1)
        if value.dtype.names or (masked.any(axis=1) & ~masked.all(axis=1)).any():
            raise Irregular
        rows = Sparse(value.data, ~masked.any(axis=1)) if masked.any() else value.data
        flatten_rows(name, rows, count, key, leaves, depth)
    else:
        array = to_numpy(value)
        if (array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16") or array.dtype.char in "gG":
            raise Irregular
        key.append(_array_form(array := normalise(array), array.shape[1:]))
        leaves.append(array.copy())


def _copied_on_device(array: Array) -> Array:
    """A copy in a dtype that NumPy has. A JAX array cannot change, but a function that it is donated to deletes it."""
    lacking = any(name in str(array.dtype) for name in ("bfloat16", "float8"))
    if is_tensor(array):
        return array.detach().float() if lacking else array.detach().clone()
    return array.astype("float32") if lacking else _without_keys(array).copy()


def _without_keys(array: Array) -> Array:
    """JAX's random keys as the numbers that they hold."""
    if is_jax_array(array) and str(array.dtype).startswith("key<"):
        import jax

        return jax.random.key_data(array)
    return array


def rows_of(name: str, column: Tree, count: int, why: str, parents: tuple[int, ...] = ()) -> Iterator[Any]:
    """Iterate over exactly `count` rows, or raise an error that names the column and says `why` it needs that many.

    A column is an array, a list or an iterator of rows, `Sparse`, or a dict or tuple of columns.
    """
    if column is None or id(column) in parents or len(parents) > MAX_DEPTH:  # `flatten` names the last two.
        return iter([column] * count)
    if isinstance(column, Sparse):
        rows = zip(rows_of(name, column.values, count, why, parents), to_numpy(column.present).tolist(), strict=True)
        return (row if present else None for row, present in rows)
    if isinstance(column, Mapping | tuple):
        if isinstance(column, tuple):
            why += ". A tuple stands for several columns, so give rows as a list"
        fields = dict(column.items() if isinstance(column, Mapping) else enumerate(column))
        inside = (*parents, id(column))
        parts = [rows_of(f"{name}.{key}".removeprefix("."), part, count, why, inside) for key, part in fields.items()]
        by_row = (items for _, *items in zip(range(count), *parts, strict=True))
        if isinstance(column, tuple):
            return (tuple_like(column, items) for items in by_row)
        sparse = {key for key, part in fields.items() if isinstance(part, Sparse)}
        return (
            {key: item for key, item in zip(fields, items, strict=True) if item is not None or key not in sparse}
            for items in by_row
        )
    if hasattr(column, "__array__") and not isinstance(column, np.ndarray):
        column = to_numpy(_without_keys(column))
    if isinstance(column, str | bytes) or not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
        raise Error(f"{name!r} is the single value {column!r:.60}, but must have {count} rows: {why}.")
    if not isinstance(column, Sized):
        return _counted(name, column, count, why)
    if len(column) != count:
        raise Error(f"{name!r} has {len(column)} rows, but must have {count}: {why}.")
    return iter(column)


def _counted(name: str, column: Iterable[Any], count: int, why: str) -> Iterator[Any]:
    """The rows of an iterator, whose length can only be checked as it is consumed."""
    found = 0
    for found, row in enumerate(column, 1):
        if found > count:
            raise Error(f"{name!r} has more than {count} rows: {why}.")
        yield row
    if found < count:
        raise Error(f"{name!r} has {found} rows, but must have {count}: {why}.")


def snapshot(value: Tree, parents: tuple[int, ...] = ()) -> Tree:
    """A copy of the data in a value. Each array stays on its device, and nothing waits."""
    if (kind := type(value)) in _UNCHANGING or id(value) in parents:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    inside = (*parents, id(value))
    if kind is dict or isinstance(value, Mapping):
        return {key: item if type(item) in _UNCHANGING else snapshot(item, inside) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [snapshot(item, inside) for item in value]
        return items if isinstance(value, list) else tuple_like(value, items)
    if is_tensor(value):
        return value.detach().clone()
    if isinstance(value, Sparse):
        return Sparse(snapshot(value.values), snapshot(value.present))
    if is_jax_array(value) or isinstance(value, bytearray):
        return value.copy()
    return copy.deepcopy(value) if hasattr(value, "__array__") else value
