"""Annotations as columns, with a row for each finished episode."""

from collections.abc import Container, Iterable, Sequence

import numpy as np
import pyarrow as pa

from ...schema.storage.notes import BOOL, FLOAT, INTEGER, TEXT
from ...schema.storage.snapshot import Snapshot
from .arrow import TypedArray
from .types import SqlType, arrow_type

_TYPES = {BOOL: SqlType("bool"), INTEGER: SqlType("int64"), FLOAT: SqlType("float64"), TEXT: SqlType("text")}


def annotation_names(runs: Iterable[Snapshot], among: Container[str] | None = None) -> list[str]:
    """The names that have a value on some episode. `among` is in lower case, and saves reading the others."""
    named = ((run, name) for run in runs for name in run.notes.annotations if among is None or name.lower() in among)
    return sorted({name for run, name in named if len(run.notes.counted(name).episode)})


def annotation_column(runs: Sequence[Snapshot], name: str) -> TypedArray:
    """Integers beside floats become floats if that changes none. Other types, which a merge can bring, are mixed."""
    starts = np.cumsum([0, *(len(run.numbers) for run in runs)])
    types, values, texts = np.zeros(starts[-1], np.int8), np.zeros(starts[-1], np.int64), list[str]()
    for run, start in zip(runs, starts, strict=False):
        if name in run.notes.types:
            own = run.notes.counted(name)
            at = start + run.positions(own.episode)
            types[at], values[at] = own.type, own.value + len(texts) * (own.type == TEXT)
            texts += own.texts
    if (types == FLOAT).any() and (np.abs((whole := values[types == INTEGER]).astype(float)) < 2**53).all():
        values.view("f8")[types == INTEGER], types[types == INTEGER] = whole, FLOAT
    members = {}
    for code, type_ in _TYPES.items():
        if (present := types == code).any():
            array = pa.array(values.view("f8") if code == FLOAT else values, mask=~present)
            members[type_] = pa.array(texts, arrow_type(type_)).take(array) if code == TEXT else array.cast(type_.kind)
    if len(members) == 1:
        return TypedArray(*members.popitem())
    mixed = SqlType("mixed", tuple(members))
    fields = list(arrow_type(mixed))
    return TypedArray(mixed, pa.StructArray.from_arrays(members.values(), fields=fields, mask=pa.array(types == 0)))
