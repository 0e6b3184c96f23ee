"""Converts stored columns to Arrow arrays, each paired with its `SqlType`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.layout import Node, is_wide
from ...schema.read import decode
from ...schema.write.new_run import encode
from .tracks import TOO_MANY_KEYS
from .types import MANY_KEYS, NULL, WIDE, FieldKey, SqlType


class TypedArray(NamedTuple):
    """An Arrow array and its SQL type, which knows what Arrow's does not, such as a struct's real keys."""

    type: SqlType
    array: pa.Array = None  # None where the type has no data.

    def take(self, rows: "NDArray[np.integer] | pa.Array") -> "TypedArray":
        return self if self.array is None else TypedArray(self.type, self.array.take(rows))


def from_stored(node: Node, source: decode.Source, count: int) -> TypedArray:
    """The first `count` rows of a stored column whose layout is `node`."""
    if node == TOO_MANY_KEYS:
        return TypedArray(MANY_KEYS)
    match node.kind:
        case "absent":
            return TypedArray(NULL)
        case "whole":
            return from_stored(node.children[0], source, count)
        case "array":
            assert node.values is not None
            shape = source.row_type(node.values)[1]
            if is_wide(shape):
                return TypedArray(WIDE)
            values = decode.values_of(node, source, 0, count)
            return _nested_lists(values.ravel(), np.broadcast_to(np.array(shape, np.int64), (count, len(shape))))
        case "ragged":
            shapes, offsets = decode.sizes_of(node, source, 0, count)
            return _nested_lists(decode.values_of(node, source, 0, offsets[-1]), shapes)
        case "text":  # A lone surrogate, which UTF-8 forbids, becomes an escape sequence.
            texts = [text.encode(errors="backslashreplace") for text in decode.rows(node, source, 0, count)]
            return TypedArray(SqlType("text"), pa.array(texts, pa.large_string()))
        case "bytes":
            return TypedArray(SqlType("bytes"), pa.array(decode.rows(node, source, 0, count), pa.large_binary()))
        case "list" | "sequence":
            sizes, offsets = decode.sizes_of(node, source, 0, count)
            items = from_stored(node.children[0], source, offsets[-1])
            return TypedArray(WIDE) if items.type == WIDE else _lists(items, sizes)
        case "choice":
            members = [
                _with_nulls(from_stored(member, source, stop), chosen)
                for member, chosen, _, stop in decode.members_of(node, source, 0, count)
            ]
            if all(member.type == WIDE for member in members):
                return TypedArray(WIDE)
            return members[0] if len(members) == 1 else struct(members, (), "union")
    keys = node.keys or [f"_{position}" for position in range(len(node.children))]
    return struct([from_stored(child, source, count) for child in node.children], keys)


def _with_nulls(values: TypedArray, present: NDArray[np.bool_]) -> TypedArray:
    """The values on the rows that are present, and NULL on the others."""
    if values.array is not None and not len(values.array):
        return values._replace(array=pa.nulls(len(present), values.array.type))
    return values.take(pa.array(np.cumsum(present) - 1, mask=~present))


def from_numpy(values: NDArray[Any]) -> TypedArray:
    """Numbers [N]. Complex ones become a struct of `real` and `imag`."""
    if values.dtype.kind == "c":
        return struct([from_numpy(values.real.copy()), from_numpy(values.imag.copy())], ("real", "imag"))
    if values.dtype == np.float16:  # DuckDB has no such type, and float32 holds it exactly.
        values = values.astype(np.float32)
    type_ = SqlType(values.dtype.name)
    if values.dtype.kind in "iu" and values.size:
        low, high = int(values.min()), int(values.max())
        type_ = type_._replace(exceeds_double=max(-low, high) > 2**53, negative=low < 0)
    return TypedArray(type_, pa.array(values))


def from_python(values: Sequence[Any], name: str) -> TypedArray:
    """Python values, such as tags. They are encoded as a column is, to get the types that stored values get."""
    encoded = encode(name, values, "never")
    return from_stored(encoded.node, encoded, len(values))


def struct(children: Sequence[TypedArray], keys: Sequence[FieldKey], kind: str = "struct") -> TypedArray:
    """Arrays of one length as the fields of a struct, or with kind="union" as the members of a union."""
    fields = {f"f{position}": child.array for position, child in enumerate(children) if child.array is not None}
    array = pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else None
    return TypedArray(SqlType(kind, tuple(child.type for child in children), tuple(keys)), array)


def _nested_lists(flat: NDArray[Any], shapes: NDArray[np.integer]) -> TypedArray:
    """Flat values as nested lists, given each row's shape [rows, axes]."""
    typed = from_numpy(flat)
    for axis in reversed(range(shapes.shape[1])):
        typed = _lists(typed, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    return typed


def _lists(items: TypedArray, sizes: NDArray[np.integer]) -> TypedArray:
    """Consecutive items grouped into lists of these sizes."""
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    values = pa.nulls(offsets[-1], pa.bool_()) if items.array is None else items.array
    return TypedArray(SqlType("list", (items.type,)), pa.LargeListArray.from_arrays(offsets, values))
