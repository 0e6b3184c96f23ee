"""Joins the tables of several files, whose columns may differ."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.errors import Error, listing
from .column_names import is_score, is_step


def join_tables(tables: Sequence[pa.Table], names: Sequence[str]) -> pa.Table:
    """The rows of all the tables, NULL where one lacks a column. `names` say where each is from, for an error."""
    first = tables[0].schema
    if all(table.schema == first for table in tables):
        return pa.concat_tables(tables)
    spellings: dict[str, str] = {}  # SQL does not tell Reward from reward.
    types: dict[str, dict[pa.DataType, str]] = {}
    renamed = []
    for table, origin in zip(tables, names, strict=True):
        own = table.schema.names
        columns = [spellings.setdefault(name.casefold(), name) for name in own]
        renamed.append(table if columns == own else table.rename_columns(columns))
        for name, column in zip(columns, table.columns, strict=True):
            if column.null_count < len(column):
                types.setdefault(name, {}).setdefault(column.type, origin)
            elif column.type != pa.null():
                renamed[-1] = renamed[-1].set_column(columns.index(name), name, pa.nulls(len(table)))
    for name, found in types.items():
        if len(found) > 1 and (pa.string() in found or pa.uint64() in found):
            if pa.string() in found and (is_score(name) or is_step(name)):
                raise Error(f"{name} holds text in {found[pa.string()]}, and numbers elsewhere. Correct that file.")
            renamed = [_as_text(table, name) for table in renamed]
    try:
        return pa.concat_tables(renamed, promote_options="permissive")
    except pa.ArrowException as error:
        raise Error(f"the columns of {listing(names, 3)} do not fit together: {error}. Read them apart.") from None


def group_numbers(table: pa.Table, names: Sequence[str]) -> NDArray[np.int64]:
    """A number for each row, equal where these columns are, and counted in order of first appearance."""
    numbers = np.zeros(len(table) if table.num_columns else 1, np.int64)
    for cells in (table[name].combine_chunks() for name in names if table[name].null_count < len(table)):
        if pa.types.is_nested(cells.type) or pa.types.is_dictionary(cells.type):  # Arrow cannot encode these.
            cells = pa.array(map(repr, cells.to_pylist()), pa.string())
        codes = cells.dictionary_encode("encode").indices.to_numpy()
        numbers = pa.array(numbers * len(table) + codes).dictionary_encode().indices.to_numpy().astype(np.int64)
    return numbers


def _as_text(table: pa.Table, name: str) -> pa.Table:
    position = table.schema.get_field_index(name)
    return table if position < 0 else table.set_column(position, name, table[name].cast(pa.string()))
