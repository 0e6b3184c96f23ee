"""A variant is the rows of a column that have one type. These are the variants without fields: numbers and text."""

import enum
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..layout import Node, NodeKind
from ..values import common_dtype
from .buffer.batches import Rows
from .change_rules import ChangeRule, ColumnChecks
from .column_buffer import BulkColumnBuffer, ColumnBuffer
from .episode_arrays import EpisodeArrays

INT64, _UINT8 = np.dtype("<i8"), np.dtype("u1")
pack_int = struct.Struct("<q").pack
_PACKERS: dict[type, Callable[[Any], bytes]] = {
    int: pack_int,
    np.int64: pack_int,
    float: struct.Struct("<d").pack,
    np.float64: struct.Struct("<d").pack,
    bool: struct.Struct("?").pack,
}


class Variant:
    """The rows of a column that have one type, such as arrays of one shape, or dicts."""

    __slots__ = ()

    def try_append(self, value: Any) -> bool:
        """Store a normalised value, or return False and change nothing."""
        raise NotImplementedError

    def try_append_raw(self, value: Any) -> bool:
        """The fast path of `try_append`, for a value that has not been normalised."""
        return False

    def try_extend(self, rows: Rows, count: int) -> bool:
        """Store many rows of exactly this variant's type, or return False and change nothing."""
        return False

    def finish(self, arrays: EpisodeArrays) -> Node:
        raise NotImplementedError


class Arrays(Variant):
    """Numbers, or arrays of one shape."""

    __slots__ = ("_column", "_pack", "_rows", "_scalar_type", "buffer")

    def __init__(self, column: ColumnChecks, first: np.ndarray, arrived_as: type) -> None:
        self._column = column
        self.buffer = ColumnBuffer(first.dtype, first.shape, column.write_context.spill_file)
        self._rows = 0
        packable = arrived_as is first.dtype.type or (arrived_as in _PACKERS and first.dtype.kind != "u")
        self._scalar_type = arrived_as if packable else None
        self._pack = _PACKERS.get(arrived_as, np.generic.tobytes)

    def try_append_raw(self, value: Any) -> bool:
        buffer = self.buffer
        if type(value) is np.ndarray:
            if value.dtype is not buffer.dtype or value.shape != buffer.shape:
                return False
            row = value.tobytes()
        elif type(value) is self._scalar_type:
            try:
                row = self._pack(value)
            except struct.error:  # A Python integer beyond int64.
                return False
        else:
            return False
        parts = buffer.parts
        parts.append(row)
        if len(parts) >= buffer.max_parts:
            buffer.spill()
        self._rows += 1
        return True

    def try_append(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray) or value.shape != self.buffer.shape:
            return False
        if value.dtype != self.buffer.dtype:
            if not self._widen(value):
                return False
            value = value.astype(self.buffer.dtype)
        self.buffer.append(value.tobytes())
        self._rows += 1
        return True

    def try_extend(self, rows: Rows, count: int) -> bool:
        if not isinstance(rows, np.ndarray) or (rows.dtype, rows.shape[1:]) != (self.buffer.dtype, self.buffer.shape):
            return False
        self.buffer.extend(rows)
        self._rows += count
        return True

    def rows(self) -> Iterator[np.ndarray]:
        if 0 in self.buffer.shape:
            return iter(np.empty((self._rows, *self.buffer.shape), self.buffer.dtype))
        return itertools.chain.from_iterable(self.buffer.blocks())

    def _widen(self, value: np.ndarray) -> bool:
        """Convert the buffer to a dtype that holds both its rows and `value` exactly. Return whether it does."""
        column, old = self._column, self.buffer
        if column.rule is ChangeRule.EXACT:
            return False
        if column.rule is ChangeRule.UNROUNDED and old.dtype.kind == value.dtype.kind == "f":
            return False
        new = _widened(column, old, value)
        if new is not None and new is not old:
            self.buffer, self._scalar_type = new, None
        return new is not None

    def finish(self, arrays: EpisodeArrays) -> Node:
        return Node("array", arrays.add(self._column.path, self.buffer, self._rows))


def _widened(column: ColumnChecks, old: ColumnBuffer, value: np.ndarray) -> ColumnBuffer | None:
    """The buffer, or a copy in a dtype that also holds `value` exactly. If there is none, None or an error."""
    dtype = common_dtype([value, np.empty(0, old.dtype)])
    if dtype is not None and dtype == old.dtype:
        return old
    if dtype is not None and all(common_dtype([block, np.empty(0, dtype)]) is not None for block in old.blocks()):
        new = type(old)(dtype, old.shape, old.spill_file)
        for block in old.blocks():
            new.extend(block.astype(dtype))
        return new
    if column.rule is not ChangeRule.LOOSE:
        column.refuse_change(
            f"changed from {old.dtype} to {value.dtype}, and no dtype holds both exactly. Give it one dtype throughout."
        )
    return None


class _VariableSize(Variant):
    """Rows of different sizes, stored as their concatenated values and the size of each."""

    __slots__ = ("_path", "_rows", "_sizes", "_value_count", "_values")
    kind: NodeKind

    def __init__(self, column: ColumnChecks, dtype: np.dtype, size_shape: tuple[int, ...]) -> None:
        self._path = column.path
        self._values: ColumnBuffer = BulkColumnBuffer(dtype, (), column.write_context.spill_file)
        self._sizes = ColumnBuffer(INT64, size_shape, column.write_context.spill_file)
        self._rows = self._value_count = 0

    def _append_row(self, data: bytes, size: bytes) -> bool:
        self._values.append(data)
        self._sizes.append(size)
        self._value_count += len(data) // self._values.row_bytes
        self._rows += 1
        return True

    def finish(self, arrays: EpisodeArrays) -> Node:
        values = arrays.add(self._path, self._values, self._value_count)
        return Node(self.kind, values, arrays.add((*self._path, "sizes"), self._sizes, self._rows))


class Texts(_VariableSize):
    """Strings, as UTF-8, or bytes."""

    __slots__ = ("_type", "kind")

    def __init__(self, column: ColumnChecks, text_type: type[str] | type[bytes]) -> None:
        super().__init__(column, _UINT8, ())
        self._type = text_type
        self.kind = "text" if text_type is str else "bytes"

    def try_append(self, value: Any) -> bool:
        if not isinstance(value, self._type) or isinstance(value, enum.Enum):
            return False
        data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        return self._append_row(data, pack_int(len(data)))

    try_append_raw = try_append


class RaggedArrays(_VariableSize):
    """Arrays of one dtype and number of axes, whose shapes differ."""

    __slots__ = ()
    kind: NodeKind = "ragged"

    def __init__(self, column: ColumnChecks, dtype: np.dtype, axes: int) -> None:
        super().__init__(column, dtype, (axes,))

    def try_append(self, value: Any) -> bool:
        return (
            isinstance(value, np.ndarray)
            and value.dtype == self._values.dtype
            and (value.ndim,) == self._sizes.shape
            and self._append_row(value.tobytes(), np.array(value.shape, INT64).tobytes())
        )


class ResizedArrays(RaggedArrays):
    """A policy's output whose shape has changed. Its dtype is widened as that of `Arrays` is.

    An empty array's dtype does not count: `np.array([])` has floats, even among a language model's tokens.
    """

    __slots__ = ("_column",)

    def __init__(self, column: ColumnChecks, dtype: np.dtype, axes: int) -> None:
        super().__init__(column, dtype, axes)
        self._column = column

    def try_append(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray):
            return False
        self._column.check_array(value)
        if value.size and value.dtype != self._values.dtype:
            if not self._value_count:
                self._values = BulkColumnBuffer(value.dtype, (), self._values.spill_file)
            if (widened := _widened(self._column, self._values, value)) is None:
                return False
            self._values = widened
        return super().try_append(value.astype(self._values.dtype, copy=False))
