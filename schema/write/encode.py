"""Flattens a column's values, which may be nested or ragged, into arrays of one dtype and shape.

Each value is copied as it arrives, since environments reuse their arrays. The structure is learnt from the values.
The variants for lists, tuples and dicts are here, since their parts are columns in turn. `variants` has the others.
"""

import struct
from typing import Any

import numpy as np

from ..layout import ABSENT, MAX_DEPTH, MAX_KEYS, Node, NodeKind
from ..values import NotStorable, is_key, normalise
from .buffer.batches import Partial, Rows, row_values
from .change_rules import ONE_STRUCTURE, ChangeRule, ColumnChecks
from .column_buffer import ColumnBuffer
from .context import WriteContext
from .episode_arrays import ColumnPath, EpisodeArrays
from .raggedness import Raggedness, Unstacked, VariableTuple
from .variants import INT64, Arrays, RaggedArrays, ResizedArrays, Texts, Variant, pack_int

_INT8 = np.dtype("i1")
_pack_which = struct.Struct("b").pack
_MAX_VARIANTS = 127  # A variant's position is stored as an int8.


class ColumnEncoder(ColumnChecks):
    """Encodes the rows of one column, or of one field inside it.

    Rows of one type and shape go to one variant, and nearly every column has only one. Once a row is absent (None)
    or needs another variant, `_which` records the variant of each row. A column that first appears in mid-episode
    starts with `absent_rows`.
    """

    __slots__ = ("_only_variant", "_unstacked", "_variants", "_which", "raggedness", "rows")

    def __init__(
        self,
        path: ColumnPath,
        rule: ChangeRule,
        write_context: WriteContext,
        raggedness: Raggedness = None,
        absent_rows: int = 0,
    ) -> None:
        self._unstacked = type(raggedness) is Unstacked
        ColumnChecks.__init__(self, path, ChangeRule.EXACT if self._unstacked else rule, write_context)
        self.raggedness: Raggedness = raggedness.inner if type(raggedness) is Unstacked else raggedness
        self.rows = 0
        self._variants: list[Variant] = []
        self._only_variant: Variant | None = None
        self._which: ColumnBuffer | None = None
        if absent_rows:
            self.extend(None, absent_rows)

    def append(self, value: Any) -> None:
        only = self._only_variant
        if only is None or not only.try_append_raw(value):
            self._append_slowly(value)
        self.rows += 1

    def extend(self, rows: Rows, count: int) -> None:
        """Append `count` rows, with the same result as one `append` for each. Regular ones are copied together."""
        if not count:
            return
        values, present = (rows.values, rows.present) if isinstance(rows, Partial) else (rows, None)
        given = count if present is None else int(present.sum())
        if not self._variants and isinstance(values, np.ndarray | dict | tuple):
            first = values[0, ...] if isinstance(values, np.ndarray) else values
            self._variants.append(self._new_variant(first, np.ndarray))
            if not self.rows:
                self._only_variant = self._variants[0]
        if values is None:
            self._which_buffer().extend(np.full(count, -1, _INT8))
        elif not (self._variants and self._variants[0].try_extend(values, given)):
            for value in row_values(rows, count):
                self.append(value)
            return
        elif present is not None:
            self._which_buffer().extend(present.view(_INT8) - np.int8(1))
        elif self._which is not None:
            self._which.extend(np.zeros(count, _INT8))
        self.rows += count

    def finish(self, arrays: EpisodeArrays) -> Node:
        """Add the column's arrays to `arrays`, and return the tree that says how to read them."""
        if self._only_variant is not None:
            node = self._only_variant.finish(arrays)
        elif not self._variants or self._which is None:
            node = ABSENT
        else:
            which = arrays.add((*self.path, "which"), self._which, self.rows)
            node = Node("choice", which, None, None, tuple([variant.finish(arrays) for variant in self._variants]))
        return Node("whole", children=(node,)) if self._unstacked else node

    def child(self, key: str | int, raggedness: Raggedness, absent_rows: int = 0) -> "ColumnEncoder":
        """A new encoder for the field `key` of this column."""
        if len(self.path) > MAX_DEPTH:
            raise self.error(f"is nested more than {MAX_DEPTH} deep")
        return ColumnEncoder((*self.path, str(key)), self.rule, self.write_context, raggedness, absent_rows)

    def _append_slowly(self, raw: Any) -> None:
        """Normalise a value, and append it to the first variant that accepts it, or to a new one."""
        try:
            value = normalise(raw)
        except NotStorable as what:
            raise self.error(
                f"holds {what}, which cannot be stored. Use numbers, arrays, text, dicts or tuples."
            ) from None
        if value is None:
            self._note_variant(-1)
            return
        for position, variant in enumerate(self._variants):
            if variant.try_append(value):
                self._note_variant(position)
                return
        if self.rule is ChangeRule.RESIZABLE and isinstance(value, np.ndarray) and self._try_resize(value):
            return
        variant = self._new_variant(value, type(raw))
        variant.try_append(value)
        self._variants.append(variant)
        if not self.rows:
            self._only_variant = variant
        self._note_variant(len(self._variants) - 1)

    def _try_resize(self, value: np.ndarray) -> bool:
        """If the column has arrays of one shape, make them ragged, and append `value`, which has another."""
        for position, old in enumerate(self._variants):
            if type(old) is Arrays:
                self.check_array(value)
                if self.rule is ChangeRule.LOOSE:
                    return False
                self._variants[position] = new = ResizedArrays(self, old.buffer.dtype, value.ndim)
                for row in old.rows():
                    new.try_append(row)
                if self._only_variant is old:
                    self._only_variant = new
                if not new.try_append(value):
                    return False
                self._note_variant(position)
                return True
        return False

    def _note_variant(self, position: int) -> None:
        """Record which variant holds the newest row. -1 means that the row is absent."""
        if position or self._which is not None:
            self._which_buffer().append(_pack_which(position))

    def _which_buffer(self) -> ColumnBuffer:
        if self._which is None:
            self._only_variant = None
            self._which = ColumnBuffer(_INT8, (), self.write_context.spill_file)
            self._which.extend(np.broadcast_to(np.int8(0), self.rows))
        return self._which

    def _new_variant(self, value: Any, arrived_as: type) -> Variant:
        variants = self._variants
        if variants and self.rule in ONE_STRUCTURE and not isinstance(value, np.ndarray | list):
            self.refuse_change(f"changed to a {type(value).__name__}. An output must keep one structure.")
        if len(variants) == _MAX_VARIANTS:
            raise self.error(f"has taken more than {_MAX_VARIANTS} different types.")
        if isinstance(value, np.ndarray):
            return self._new_array(value, arrived_as)
        if isinstance(value, dict):
            return _Dicts(self)
        if isinstance(value, tuple):
            named = hasattr(value, "_fields")
            varies = type(self.raggedness) is VariableTuple or any(type(variant) is _Tuples for variant in variants)
            return _Lists(self, tuple) if varies and not named else _Tuples(self, value)
        return _Lists(self, list) if isinstance(value, list) else Texts(self, type(value))

    def _new_array(self, value: np.ndarray, arrived_as: type) -> Variant:
        self.check_array(value)
        shapes = {variant.buffer.shape for variant in self._variants if type(variant) is Arrays}
        if self.rule is ChangeRule.UNROUNDED:
            shapes.discard(value.shape)
        if (shapes or self.rule is ChangeRule.EXACT) and value.ndim:
            return RaggedArrays(self, value.dtype, value.ndim)
        return Arrays(self, value, arrived_as)


class _Lists(Variant):
    """Lists, or tuples whose length varies. The items of all rows share one child column."""

    __slots__ = ("_items", "_rows", "_sizes", "_type")

    def __init__(self, column: ColumnEncoder, list_type: type[list[Any]] | type[tuple[Any, ...]]) -> None:
        self._type = list_type
        self._items = column.child("item", column.raggedness.item if type(column.raggedness) is VariableTuple else None)
        if self._items.rule in ONE_STRUCTURE:
            self._items.rule = ChangeRule.OPEN
        self._sizes = ColumnBuffer(INT64, (), column.write_context.spill_file)
        self._rows = 0

    def try_append(self, value: Any) -> bool:
        if not isinstance(value, self._type) or hasattr(value, "_fields"):
            return False
        for item in value:
            self._items.append(item)
        self._sizes.append(pack_int(len(value)))
        self._rows += 1
        return True

    def finish(self, arrays: EpisodeArrays) -> Node:
        sizes = arrays.add((*self._items.path[:-1], "sizes"), self._sizes, self._rows)
        kind: NodeKind = "list" if self._type is list else "sequence"
        return Node(kind, None, sizes, None, (self._items.finish(arrays),))


class _Tuples(Variant):
    """Tuples of one length, or named tuples with the same fields. Each position is a child column."""

    __slots__ = ("_items", "_names")

    def __init__(self, column: ColumnEncoder, first: tuple[Any, ...]) -> None:
        self._names: tuple[str, ...] | None = getattr(first, "_fields", None)
        by_position = dict(enumerate(column.raggedness)) if type(column.raggedness) is tuple else {}
        keys = self._names or range(len(first))
        self._items = [column.child(key, by_position.get(i)) for i, key in enumerate(keys)]
        if len(self._items) > MAX_KEYS:
            raise column.error(f"is a tuple of more than {MAX_KEYS:,} items. Use an array or a list.")

    def _fits(self, value: Any) -> bool:
        is_tuple = isinstance(value, tuple) and len(value) == len(self._items)
        return is_tuple and getattr(value, "_fields", None) == self._names

    def try_extend(self, rows: Any, count: int) -> bool:
        if not self._fits(rows):
            return False
        for column, field in zip(self._items, rows, strict=True):
            column.extend(field, count)
        return True

    def try_append(self, value: Any) -> bool:
        if not self._fits(value):
            return False
        for column, item in zip(self._items, value, strict=True):
            column.append(item)
        return True

    try_append_raw = try_append

    def finish(self, arrays: EpisodeArrays) -> Node:
        return Node("tuple", None, None, self._names, tuple([item.finish(arrays) for item in self._items]))


class _Dicts(Variant):
    """Dicts. Each key is a child column, which is absent on the rows that lack the key."""

    __slots__ = ("_column", "_fields", "_rows")

    def __init__(self, column: ColumnEncoder) -> None:
        self._column = column
        self._fields: dict[str | int, ColumnEncoder] = {}
        self._rows = 0

    def try_append(self, value: Any) -> bool:
        if not isinstance(value, dict):
            return False
        fields = self._fields
        if value or fields:
            for key, item in value.items():
                (fields.get(key) or self._new_field(key)).append(item)
            if len(value) != len(fields) or len(fields) == MAX_KEYS:
                for key, column in fields.items():
                    if key not in value:
                        column.append(None)
        self._rows += 1
        return True

    try_append_raw = try_append

    def try_extend(self, rows: Rows, count: int) -> bool:
        if not isinstance(rows, dict):
            return False
        for key, field in rows.items():
            (self._fields.get(key) or self._new_field(key)).extend(field, count)
        for key in self._fields.keys() - rows.keys():
            self._fields[key].extend(None, count)
        self._rows += count
        return True

    def _new_field(self, key: Any) -> ColumnEncoder:
        column = self._column
        if not is_key(key):
            raise column.error(f"has the key {key!r}. Keys must be text or integers.")
        if len(self._fields) == MAX_KEYS:
            problem = f"has more than {MAX_KEYS:,} different keys in one episode, and cannot hold the others."
            column.write_context.refuse(column.path, column.error(problem))
            return column.child(key, None)  # Which no field refers to.
        raggedness = column.raggedness.get(key) if type(column.raggedness) is dict else None
        key = str.__str__(key) if isinstance(key, str) else int(key)
        self._fields[key] = column.child(key, raggedness, self._rows)
        return self._fields[key]

    def finish(self, arrays: EpisodeArrays) -> Node:
        children = tuple([column.finish(arrays) for column in self._fields.values()])
        return Node("dict", None, None, tuple(self._fields), children)
