"""Logs with a row for each value, such as `run_id,key,value,step`, turned into a column for each key."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .column_names import is_clock
from .joining import group_numbers

KEY_NAMES = ("key", "tag", "metric", "metric_name", "variable")
_VALUE_NAMES = ("value", "metric_value")


def key_and_value(table: pa.Table) -> tuple[str, str] | None:
    """The names of those two columns, if the table has this form."""
    names = {name.lower(): name for name in table.column_names}
    value = next((names[name] for name in _VALUE_NAMES if name in names), None)
    keys = [names[name] for name in KEY_NAMES if value and name in names and table[names[name]].type == pa.string()]
    keys.sort(key=lambda name: -len(table[name].unique()))
    return (keys[0], value) if keys and value and not table[keys[0]].null_count else None


def widened(table: pa.Table, key: str, value: str) -> pa.Table:
    """Rows that differ only in key, value and time become one, unless they repeat a key."""
    shared = table.drop_columns([key, value])
    keys = table[key].combine_chunks().dictionary_encode()
    labels = [field.name for field in shared.schema if not is_clock(field.name) and not pa.types.is_nested(field.type)]
    groups = group_numbers(table, labels)
    first, columns = spread(groups, keys.indices.to_numpy(), keys.dictionary.to_pylist(), table[value].combine_chunks())
    return with_columns(shared.take(first), columns)


def spread(
    groups: NDArray[np.int64], keys: NDArray[np.integer], names: Sequence[str], values: pa.Array
) -> tuple[NDArray[np.intp], dict[str, pa.Array]]:
    """A column for each name that `keys` [N] index, and the position in N of each new row's first value.

    Rows are in the order of `groups` [N]. A group has as many as the values that one key has in it.
    """
    order = np.lexsort((keys, groups))
    groups, keys, positions = groups[order], keys[order], np.arange(len(order))
    repeats = np.zeros(len(order), bool)
    repeats[1:] = (groups[1:] == groups[:-1]) & (keys[1:] == keys[:-1])
    nth = positions - np.maximum.accumulate(np.where(repeats, 0, positions))
    ranks = np.unique(groups, return_inverse=True)[1]
    _, first, rows = np.unique(ranks * len(order) + nth, return_index=True, return_inverse=True)
    sources = np.full((len(names), len(first)), -1)
    sources[keys, rows] = order
    return order[first], {name: values.take(pa.array(at, mask=at < 0)) for name, at in zip(names, sources, strict=True)}


def with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    """Append the columns. One whose name is taken, in any case as SQL sees it, becomes "NAME (tag)"."""
    names, taken = table.column_names, set(map(str.casefold, table.column_names))
    for name in columns:
        while name.casefold() in taken:
            name += " (tag)"
        names.append(name)
        taken.add(name.casefold())
    return pa.table([*table.columns, *columns.values()], names)
