"""Converts stored columns to Arrow arrays of a given `SqlType`. It reads only what that type has room for."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.layout import Node
from ...schema.read import decode
from ...schema.read.forms import Form, form_of
from ...schema.write.constants import Encoded, encode
from ...schema.write.shard import ArrayKey
from .tracks import JoinedTracks
from .types import SqlType, arrow_type, member_name, type_of, unify


class Misfit(Exception):
    """Values that the type cannot hold exactly."""


class TypedArray(NamedTuple):
    """An Arrow array and its SQL type, which knows what Arrow's does not, such as what is mixed or left out."""

    type: SqlType
    array: pa.Array

    def take(self, rows: NDArray[np.integer]) -> "TypedArray":
        return TypedArray(self.type, self.array.take(rows))


def from_python(values: Sequence[Any], name: str) -> TypedArray:
    """Python values, such as tags. They are encoded as a column is, to get the types that stored values get."""
    encoded = encode(name, values, "never")
    type_ = unify([measured_type(encoded.node, encoded)])
    return TypedArray(type_, to_arrow(encoded.node, encoded, len(values), type_))


def measured_type(node: Node, source: "Encoded | JoinedTracks") -> SqlType:
    """A column's type, with what its integers' values show."""

    def measured(node: Node) -> Form:
        if node.kind == "whole":
            return measured(node.children[0])
        form = form_of(node._replace(children=()), source.row_type)
        if form[0] != "array":
            return [*form[:2], list(map(measured, node.children))]
        is_counted = "int" in form[1] and type_of(form).kind != "wide" and (values := source.whole(node.values)).size
        return [*form, int(values.min()), int(values.max())] if is_counted else form

    return type_of(measured(node))


def to_arrow(node: Node, source: decode.Source, count: int, target: SqlType) -> pa.Array:
    """The first `count` rows of a stored column whose layout is `node`. May raise `Misfit`."""
    if node.kind == "whole":
        return to_arrow(node.children[0], source, count, target)
    if node.kind == "absent" or (node.kind in ("dict", "tuple") and not node.children) or not count:
        return pa.nulls(count, arrow_type(target))
    if node.kind == "choice":
        members, index, done = [], np.full(count, -1), 0
        for member, chosen, _, stop in decode.members_of(node, source, 0, count):
            members.append(to_arrow(member, source, stop, target))
            index[chosen] = np.arange(done, done := done + stop)
        return (
            pa.concat_arrays(members).take(pa.array(index, mask=index < 0))
            if done
            else pa.nulls(count, arrow_type(target))
        )
    if target.kind == "mixed":
        return _as_member(node, source, count, target)
    if node.kind in ("array", "ragged"):
        return _numbers(node, source, count, target)
    if node.kind in ("list", "sequence") and target.kind == "list":
        sizes, offsets = decode.sizes_of(node, source, 0, count)
        return _lists(to_arrow(node.children[0], source, offsets[-1], target.children[0]), sizes)
    if node.kind in ("dict", "tuple") and target.kind == "struct":
        stored = dict(zip(node.keys or (f"_{i}" for i in range(len(node.children))), node.children, strict=True))
        if not stored.keys() <= set(target.keys):
            raise Misfit
        fields = [
            to_arrow(stored.get(key, Node("absent")), source, count, type_) for key, type_ in target.fields().values()
        ]
        return struct_of(fields, target, count)
    if node.kind != target.kind:
        raise Misfit
    rows = decode.rows(node, source, 0, count)  # A lone surrogate, which UTF-8 forbids, becomes an escape sequence.
    return pa.array(
        [row.encode(errors="backslashreplace") for row in rows] if node.kind == "text" else rows, arrow_type(target)
    )


def struct_of(fields: Sequence[pa.Array], target: SqlType, count: int) -> pa.Array:
    return (
        pa.StructArray.from_arrays(fields, fields=list(arrow_type(target))) if fields else pa.nulls(count, pa.bool_())
    )


def _as_member(node: Node, source: decode.Source, count: int, target: SqlType) -> pa.Array:
    """The values in the member of their own type or, failing that, in the first that holds them."""
    own = type_of(form_of(node, source.row_type))
    candidates = [member for member in target.children if unify([member, own]).kind == member.kind]
    return _first_fitting(
        sorted(candidates, key=lambda member: member_name(member) != member_name(own)),
        lambda member: pa.repeat(True, count) if member.kind == "wide" else to_arrow(node, source, count, member),
        target,
    )


def _first_fitting(members: Sequence[SqlType], convert: Callable[[SqlType], pa.Array], target: SqlType) -> pa.Array:
    for member in members:
        with contextlib.suppress(Misfit):
            count = len(values := convert(member))
            fields = [values if one is member else pa.nulls(count, arrow_type(one)) for one in target.children]
            return struct_of(fields, target, count)
    raise Misfit


def _numbers(node: Node, source: decode.Source, count: int, target: SqlType) -> pa.Array:
    """Arrays as nested lists."""
    assert node.values is not None
    if node.kind == "ragged":
        shapes, offsets = decode.sizes_of(node, source, 0, count)
    else:
        shape, offsets = source.row_type(node.values)[1], [count]
        shapes = np.broadcast_to(np.array(shape, np.int64), (count, len(shape)))

    def nested(axis: int, type_: SqlType) -> pa.Array:
        if axis < shapes.shape[1] and type_.kind == "mixed":
            return _first_fitting(type_.children, lambda member: nested(axis, member), type_)
        if axis < shapes.shape[1]:
            if type_.kind != "list":
                raise Misfit
            sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)) if axis else shapes[:, 0]
            return _lists(nested(axis + 1, type_.children[0]), sizes)
        if not len(values := decode.values_of(node, source, 0, offsets[-1]).ravel()):
            return pa.nulls(0, arrow_type(type_))
        if type_.kind == "mixed":
            flat = Encoded(node, [ArrayKey((), values.dtype, ())], [values])
            return _as_member(Node("array", 0), flat, len(values), type_)
        return _exactly(values, type_)

    return nested(0, target)


def _exactly(values: NDArray[Any], target: SqlType) -> pa.Array:
    if values.dtype.kind == "c" and target.kind == "struct":
        parts = {"real": values.real, "imag": values.imag}
        fields = [
            _exactly(parts[str(key)].copy(), type_) if key in parts else pa.nulls(len(values), arrow_type(type_))
            for key, type_ in target.fields().values()
        ]
        return struct_of(fields, target, len(values))
    if values.dtype.name == target.kind:
        return pa.array(values)
    own = type_of(
        ["array", values.dtype.name, (), *((int(values.min()), int(values.max())) if values.dtype.kind in "iu" else ())]
    )
    if unify([target._replace(exceeds_double=False, negative=False), own]).kind != target.kind:
        raise Misfit
    return pa.array(values.astype(target.kind))


def _lists(items: pa.Array, sizes: NDArray[np.integer]) -> pa.Array:
    """Consecutive items grouped into lists of these sizes."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return pa.LargeListArray.from_arrays(offsets, items)
