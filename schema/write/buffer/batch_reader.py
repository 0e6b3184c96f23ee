"""Checks a caller's values for many steps at once, and turns them into `Rows`."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ...errors import Error
from ...layout import MAX_DEPTH, MAX_KEYS, MAX_VALUE_BYTES
from ...values import NotStorable, is_key, normalise, storable_part, to_numpy, tuple_like
from .batches import Partial, Rows, Sparse, partial

LeftOut: TypeAlias = Callable[[str, str], None]  # Is told the path of each part of an info that is left out, and why.
NUMBER_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))


class BatchReader:
    """Reads values whose leading axes are `shape`: `[N]` or `[T, N]`.

    The result has one leading axis, in the order of time and then of sub-environment. Its arrays may share memory
    with the caller's.
    """

    def __init__(self, shape: tuple[int, ...], left_out: LeftOut) -> None:
        self.shape = shape
        self.count = math.prod(shape)
        self._left_out = left_out

    def flags(self, name: str, value: Any) -> np.ndarray:
        """One bool for each row."""
        if self._is_ready(value) and value.ndim == 1:
            return value.astype(bool, copy=False)
        flags = self._array(name, np.asarray(value) if isinstance(value, list | tuple) else value)
        if flags.dtype.kind not in "biuf" or flags.size != self.count:
            raise Error(f"{name!r} must be flags of shape {self.shape}, not {flags.dtype} of shape {np.shape(value)}.")
        return flags.astype(bool, copy=False).reshape(-1)

    def rewards(self, value: Any) -> np.ndarray:
        """A number, or a vector of them, for each row."""
        if self._is_ready(value) and value.ndim == 1:
            return value.astype(np.float64, copy=False)
        try:
            rewards = normalise(self._array("reward", normalise(list(value) if type(value) is tuple else value)))
        except NotStorable:
            rewards = None
        if not isinstance(rewards, np.ndarray) or rewards.dtype.kind == "c":
            raise Error(f"a reward must be a number or an array of numbers, not {value!r:.80}.")
        return rewards.astype(np.float64, copy=False) if rewards.ndim == 1 else rewards

    def rows(self, name: str, value: Any, pick: np.ndarray | None = None) -> Rows:
        """The rows at `pick`, or all. The others are not looked at, so they may hold anything."""
        return self._rows(name, value, pick, None, 0)

    def infos(self, name: str, value: Any, pick: np.ndarray | None = None) -> Rows:
        """As `rows`, but what cannot be stored is left out with a warning."""
        return _none_as_empty(self._rows(name, value, pick, self._left_out, 0))

    def outputs(self, outputs: Mapping[str, Any] | None) -> Rows:
        read = {name: self.rows(name, value) for name, value in (outputs or {}).items()}
        return {name: rows for name, rows in read.items() if rows is not None}

    def _rows(self, name: str, value: Any, pick: np.ndarray | None, left_out: LeftOut | None, depth: int) -> Rows:
        if value is None:
            return None
        if self._is_ready(value) and value.nbytes <= MAX_VALUE_BYTES:
            return value if pick is None else value[pick]
        if depth > MAX_DEPTH - 2:
            raise Error(f"column {name!r} is nested more than {MAX_DEPTH - 2} deep.")
        if isinstance(value, Sparse):
            present = self.flags(name, value.present)
            present = present if pick is None else present[pick]
            if not present.all():
                pick = np.flatnonzero(present) if pick is None else pick[present]
            return partial(self._rows(name, value.values, pick, left_out, depth), present) if present.any() else None
        if isinstance(value, list):
            value = self._from_list(name, value)
        if isinstance(value, Mapping):
            return self._fields(name, value, pick, left_out, depth)
        if isinstance(value, tuple):
            fields = [self._rows(f"{name}.{i}", field, pick, left_out, depth + 1) for i, field in enumerate(value)]
            return tuple_like(value, fields)
        if isinstance(value, np.ma.MaskedArray) and not value.dtype.names:
            masked = np.ma.getmaskarray(value)
            inner = tuple(range(len(self.shape), value.ndim))
            if ((absent := masked.any(inner)) & ~masked.all(inner)).any():
                if left_out is None:
                    raise Error(f"column {name!r} holds a partly masked array, which cannot be stored.")
                left_out(name, "a partly masked array")
            return self._rows(name, Sparse(value.data, ~absent), pick, left_out, depth)
        array = self._array(name, value)
        if array.dtype.names:
            fields_by_name = {key: value[key] for key in array.dtype.names}
            return self._fields(name, fields_by_name, pick, left_out, depth)
        array = array if pick is None else array[pick]
        if (array.dtype.kind in "biufc" and array.dtype.char not in "gG") or array.dtype.name == "bfloat16":
            if array.nbytes > MAX_VALUE_BYTES * len(array):
                raise Error(f"column {name!r} holds more than {MAX_VALUE_BYTES:,} bytes in one step, the limit.")
            return array if array.dtype.isnative and array.dtype.kind != "V" else normalise(array)
        values = [storable_part(item, name, left_out, depth) for item in array] if left_out else array
        return _as_columns([_copy(name, item, depth) for item in values])

    def _is_ready(self, value: Any) -> bool:
        """Whether a value is one step's array of numbers, which needs no conversion."""
        return type(value) is np.ndarray and value.dtype in NUMBER_DTYPES and value.shape[:1] == self.shape

    def _fields(
        self, name: str, value: Mapping[Any, Any], pick: np.ndarray | None, left_out: LeftOut | None, depth: int
    ) -> Rows:
        fields: dict[str | int, Rows] = {}
        for key, field in value.items():
            if left_out and not is_key(key):
                left_out(f"{name}.{key}", f"under a key of type {type(key).__name__}")
            elif field is None:
                fields[_key(name, key)] = [None] * (self.count if pick is None else len(pick))
            elif (rows := self._rows(f"{name}.{key}", field, pick, left_out, depth + 1)) is not None:
                fields[_key(name, key)] = rows
        if len(fields) > MAX_KEYS:
            raise Error(f"column {name!r} has more than {MAX_KEYS:,} different keys in one episode.")
        return fields

    def _from_list(self, name: str, items: list[Any]) -> Any:
        """A list of rows, or of each step's rows, as an array of objects or as the columns that it holds."""
        self._check_shape(name, (len(items), *self.shape[1:]))
        if len(self.shape) == 2:
            steps = _as_columns([to_numpy(item) if is_tensor_like(item) else item for item in items])
            if not isinstance(steps, list):
                return steps
            for step in steps:
                is_rows = isinstance(step, list) or (isinstance(step, np.ndarray) and step.ndim)
                self._check_shape(name, (len(steps), len(step)) if is_rows else (len(steps),))
            items = list(itertools.chain.from_iterable(steps))
        return np.fromiter(items, object, len(items)).reshape(self.shape)

    def _array(self, name: str, value: Any) -> np.ndarray:
        self._check_shape(name, tuple(getattr(value, "shape", ())))
        array = value if type(value) is np.ndarray else to_numpy(value)
        return array if len(self.shape) == 1 else array.reshape(self.count, *array.shape[2:])

    def _check_shape(self, name: str, found: tuple[int, ...]) -> None:
        if found[: len(self.shape)] != self.shape:
            what = "each sub-environment" if len(self.shape) == 1 else "each step and sub-environment"
            raise Error(f"{name!r} has the shape {found}, which must start with {self.shape}: a row for {what}.")


def is_tensor_like(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.ndarray | Mapping)


def _none_as_empty(infos: Rows) -> Rows:
    if isinstance(infos, Partial):
        return Partial(_none_as_empty(infos.values), infos.present)
    return [{} if info is None else info for info in infos] if isinstance(infos, list) else infos


def _key(name: str, key: Any) -> str | int:
    if not is_key(key):
        raise Error(f"column {name!r} has the key {key!r}. Keys must be text or integers.")
    return str.__str__(key) if isinstance(key, str) else int(key)


def _copy(name: str, value: Any, depth: int) -> Any:
    """A normalised copy of one row."""
    try:
        if depth >= MAX_DEPTH:
            raise NotStorable(f"a value nested more than {MAX_DEPTH} deep")
        value = normalise(value)
    except NotStorable as what:
        raise Error(
            f"column {name!r} holds {what}, which cannot be stored. Use numbers, arrays, text, dicts or tuples."
        ) from None
    if isinstance(value, dict):
        return {_key(name, key): _copy(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_copy(name, item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple_like(value, items)
    return value.copy() if isinstance(value, np.ndarray) else value


def _as_columns(values: list[Any]) -> Rows:
    """Stack values as far as they all have one type."""
    first = values[0]
    if len(set(map(type, values))) == 1:
        if type(first) is np.ndarray and len({(value.dtype, value.shape) for value in values}) == 1:
            return np.array(values, first.dtype)
        if isinstance(first, Mapping) and len(set(map(tuple, values))) == 1:
            return {key: _as_columns([value[key] for value in values]) for key in first}
        if isinstance(first, tuple) and len(set(map(len, values))) == 1:
            return tuple_like(first, [_as_columns(list(field)) for field in zip(*values, strict=True)])
    return values
