"""The SQL types of stored values, and how one column holds values of different types from different runs.

DuckDB's own casts can silently change a value (16777217 beside a FLOAT becomes 16777216). So a column is widened only
where no value changes. Otherwise it is *mixed*: a struct with a member for each type, of which a row has one.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.layout import is_wide
from ...schema.read.forms import Form

# Each kind's name in SQL, which is also its member's name.
_NUMBERS = {
    "bool": "boolean",
    "int8": "tinyint",
    "int16": "smallint",
    "int32": "integer",
    "int64": "bigint",
    "uint8": "utinyint",
    "uint16": "usmallint",
    "uint32": "uinteger",
    "uint64": "ubigint",
    "float32": "float",
    "float64": "double",
}
_MEMBER_NAMES = _NUMBERS | {"text": "varchar", "bytes": "blob", "struct": "struct", "wide": "too_wide", "null": "null"}
_MEMBER_NAME = re.compile(rf"({'|'.join(_MEMBER_NAMES.values())})(_list)*(_\d+)?")

# The most keys that a dict may gather from episodes that each have fewer. In SQL every step has room for every key.
MAX_FIELDS = 2048

FieldKey = str | int  # A key of a recorded dict.
FieldPath = tuple[str, ...]  # A column's name, then the keys that lead to one of its fields.


class SqlType(NamedTuple):
    """The type of a column, or of a field or item within one."""

    # A key of _NUMBERS, "text", "bytes", "list", "struct", "mixed", "null" (never present), or one of two that SQL
    # leaves out: "wide" (a large array) and "many_keys" (a dict past MAX_FIELDS).
    kind: str
    # A list's item type, a struct's field types or the members. A wide vector has its type as a list.
    children: tuple["SqlType", ...] = ()
    keys: tuple[FieldKey, ...] = ()  # Of a struct's fields.
    # What is known of integers' values: whether one is too large for a DOUBLE to hold, and whether one is negative.
    exceeds_double: bool = False
    negative: bool = False

    @property
    def is_left_out(self) -> bool:
        """Whether it is too large for SQL, or a struct of only such fields."""
        has_only_such = self.kind == "struct" and self.children and all(child.is_left_out for child in self.children)
        return self.kind in ("wide", "many_keys") or bool(has_only_such)

    def fields(self) -> dict[str, tuple[FieldKey, "SqlType"]]:
        """The key and type of each field of a struct, by its SQL name. Those that SQL leaves out are not among them."""
        visible = [(key, child) for key, child in zip(self.keys, self.children, strict=True) if not child.is_left_out]
        return dict(zip(_distinct_names([key for key, _ in visible]), visible, strict=True))

    def members(self) -> dict[str, "SqlType"]:
        return dict(zip(_distinct_names(list(map(member_name, self.children))), self.children, strict=True))

    def walk(self, path: FieldPath = ()) -> Iterator[tuple[FieldPath, "SqlType"]]:
        """This type and every type nested in it, each with its path."""
        yield path, self
        for position, child in enumerate(self.children) if self.kind != "wide" else ():
            yield from child.walk((*path, str(self.keys[position])) if self.keys else path)


NULL, MANY_KEYS = SqlType("null"), SqlType("many_keys")


@functools.lru_cache(maxsize=4096)
def arrow_type(type_: SqlType) -> pa.DataType:
    """A type that holds no data is a BOOLEAN whose values are all NULL."""
    if type_.kind == "list":
        return pa.large_list(arrow_type(type_.children[0]))
    if type_.kind == "mixed":
        return pa.struct({name: arrow_type(member) for name, member in type_.members().items()})
    if type_.kind == "struct" and (fields := type_.fields()):
        return pa.struct({name: arrow_type(child) for name, (_, child) in fields.items()})
    if type_.kind in _NUMBERS:
        return pa.from_numpy_dtype(np.dtype(type_.kind))
    return {"text": pa.large_string(), "bytes": pa.large_binary()}.get(type_.kind, pa.bool_())


def is_mixed(field_names: Sequence[str]) -> bool:
    """Whether a struct with these fields, in any table of results, is a mixed column."""
    return len(field_names) > 1 and all(map(_MEMBER_NAME.fullmatch, field_names))


def mixed_advice(column: str, member: str) -> str:
    """`column` is empty where its name is not known."""
    example = f"as in {column}.{member}" if column else f"by writing .{member} after the column"
    return (
        f"{column or 'A column'} has different types in different runs or steps, so it is a struct with a member for "
        f"each. Query runs of one type with runs= (--runs), or name a member, {example}: DESCRIBE lists them."
    )


def quoted(name: str) -> str:
    """A name as a SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def member_name(type_: SqlType) -> str:
    return f"{member_name(type_.children[0])}_list" if type_.kind == "list" else _MEMBER_NAMES.get(type_.kind, "struct")


def _distinct_names(keys: Sequence[FieldKey]) -> list[str]:
    """A SQL name for each key. SQL ignores case, so keys that clash are all numbered, and none hides another."""
    names = [re.sub("[\0\ud800-\udfff]", "_", str(key)) or "_" for key in keys]
    counts = collections.Counter(name.lower() for name in names)
    taken = set(counts)
    for position, name in enumerate(names):
        if counts[name.lower()] > 1:
            number = next(n for n in range(1, len(taken) + 2) if f"{name}_{n}".lower() not in taken)
            names[position] = f"{name}_{number}"
            taken.add(names[position].lower())
    return names


def type_of(form: Form, at_worst: bool = False) -> SqlType:
    """An array's form may end with its least and greatest value. `at_worst`, those are the limits of its dtype."""
    kind = form[0]
    if kind == "array":
        limits = (np.iinfo(form[1]).min, np.iinfo(form[1]).max) if at_worst and "int" in form[1] else ()
        return _array_type(*form[1:], *limits)
    children = tuple(type_of(child, at_worst) for child in form[2])
    if kind in ("list", "sequence"):
        return SqlType("wide") if children[0].kind == "wide" else SqlType("list", children)
    if kind in ("dict", "tuple"):
        return SqlType("struct", children, tuple(form[1] or (f"_{position}" for position in range(len(children)))))
    return unify(children) if kind in ("choice", "absent") else SqlType(kind)


def _array_type(dtype: str, shape: Sequence[int | None], low: int = 0, high: int = 0) -> SqlType:
    """DuckDB has no float16 and no complex numbers. An empty vector has no type, since `[]` is stored as floats."""
    if dtype.startswith("complex"):
        type_ = SqlType("struct", (SqlType("float32" if dtype == "complex64" else "float64"),) * 2, ("real", "imag"))
    else:
        kind = "float32" if dtype == "float16" else dtype
        type_ = SqlType(kind, exceeds_double=max(-low, high) > 2**53, negative=low < 0)
    for _ in shape:
        type_ = SqlType("list", (NULL if list(shape) == [0] else type_,))
    if is_wide(tuple(size or 0 for size in shape)):
        return SqlType("wide", (type_,) if len(shape) == 1 else ())
    return type_


def unify(types: Iterable[SqlType]) -> SqlType:
    """A type that holds every value of the given types: a wider one if possible, and otherwise a mixed one.

    Beside shorter vectors, as a language model's tokens are, a wide vector is a list too.
    """
    options = list(dict.fromkeys(option for type_ in dict.fromkeys(types) for option in _options(type_)))
    structs = [option for option in options if option.kind == "struct"]
    all_keys = set().union(*(struct.keys for struct in structs))
    if MANY_KEYS in options or len(all_keys) > max([MAX_FIELDS, *(len(struct.keys) for struct in structs)]):
        return MANY_KEYS
    if any(option.kind == "list" and option.children[0].kind != "list" for option in options):
        options = [option.children[0] if option.kind == "wide" and option.children else option for option in options]
    members: list[SqlType] = []
    for option in options:
        if option.kind == "null" or (option.kind == "struct" and not option.keys and len(options) > len(structs)):
            continue
        for position, member in enumerate(members):
            if merged := (member if member.kind == option.kind == "struct" else _merge(member, option)):
                members[position] = merged
                break
        else:
            members.append(_merge_structs(structs) if option.kind == "struct" else option)
    return SqlType("mixed", tuple(members)) if len(members) > 1 else members[0] if members else NULL


def _options(type_: SqlType) -> tuple[SqlType, ...]:
    return type_.children if type_.kind == "mixed" else (type_,)


def _merge_structs(structs: Sequence[SqlType]) -> SqlType:
    fields: dict[FieldKey, list[SqlType]] = collections.defaultdict(list)
    for struct in structs:
        for key, child in zip(struct.keys, struct.children, strict=True):
            fields[key].append(child)
    return SqlType("struct", tuple(map(unify, fields.values())), tuple(fields))


def _merge(a: SqlType, b: SqlType) -> SqlType | None:
    """A type that holds every value of two that are not structs, or None if they must be separate members."""
    if a.kind in _NUMBERS and b.kind in _NUMBERS:
        kind = np.promote_types(a.kind, b.kind).name
        exceeds_double, negative = a.exceeds_double or b.exceeds_double, a.negative or b.negative
        if kind == "float64" and "float" not in a.kind + b.kind and not negative:
            kind = "uint64"
        if exceeds_double and "float" in kind:
            return None
        return SqlType(kind, exceeds_double=exceeds_double, negative=negative)
    if a.kind != b.kind:
        return None
    if a.kind == "list":
        items = unify([a.children[0], b.children[0]])
        was_mixed = "mixed" in (a.children[0].kind, b.children[0].kind)
        return SqlType("list", (items,)) if items.kind != "mixed" or was_mixed else None
    return (
        SqlType("wide", (unify(a.children + b.children),) if a.children + b.children else ()) if a.kind == "wide" else a
    )


def narrowed(whole: SqlType, part: SqlType, only_mixed: bool) -> SqlType:
    """The type over all runs, with that of some runs wherever those have values, or only where it is mixed.

    A DOUBLE stays one, so that `value = 0.1` has the same answer however a query chooses its runs.
    """
    if part.kind == "null" or (part.kind, whole.kind) == ("float32", "float64"):
        return whole
    if whole.kind == part.kind == "struct":
        own = dict(zip(part.keys, part.children, strict=True))
        fields = zip(whole.keys, whole.children, strict=True)
        return whole._replace(children=tuple(narrowed(child, own.get(key, NULL), only_mixed) for key, child in fields))
    if whole.kind == part.kind == "list":
        return whole._replace(children=(narrowed(whole.children[0], part.children[0], only_mixed),))
    return whole if only_mixed and whole.kind not in ("mixed", "many_keys") else part
