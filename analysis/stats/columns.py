"""Finds the columns that a user names in a table, and gives SQL for them."""

from collections.abc import Iterable, Sequence
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from ...schema.errors import Error, NotFound, listing, suggest
from ..logs.column_names import LABEL_NAMES
from ..sql.engine import MACROS, as_table, connect, sql_errors
from ..sql.types import is_mixed, quoted

Names = str | Sequence[str] | None  # One column's name, several, or none.
Relation = duckdb.DuckDBPyRelation

_NUMERIC = ("boolean", "float", "double", "decimal", "null", '"null"')


def names_of(columns: Names) -> list[str]:
    """An argument such as `by` or `unit`, checked, as a list."""
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    return [] if columns is None else list(map(_checked_name, names))


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise Error(f"a column is named by text, not by {name!r:.80}.")
    return name


def task_column(task: str | None, required: bool = False) -> list[str]:
    """The argument `task`, checked, as a list of one name or none."""
    if not isinstance(task, str) and (required or task is not None):
        raise Error(f"task must name the one column that holds the tasks, not {task!r:.80}.")
    return names_of(task)


def relation_of(rows: Any) -> Relation:
    """A user's relation, Arrow table or DataFrame as a relation, in which rollbook's SQL macros can be used."""
    if isinstance(rows, Relation):
        return rows
    with sql_errors():
        return connect().execute(MACROS).from_arrow(as_table(rows, "rows"))


def is_integer_type(type_: DuckDBPyType) -> bool:
    return bool(type_.id.endswith(("int", "integer")))


def is_numeric_type(type_: DuckDBPyType) -> bool:
    return type_.id in _NUMERIC or is_integer_type(type_)


def natural_order_sql(relation: Relation, name: str, key: str) -> str:
    """SQL that sorts by `key`, an alias of the column `name`, so that the run "ppo/9000" comes before "ppo/10000"."""
    type_ = _find(relation, name)[1]
    if _members(type_):
        return f"try_cast({key} AS DOUBLE), {key}"
    if type_.id != "varchar":
        return key
    padded = "CASE WHEN part SIMILAR TO '[0-9]{1,20}' THEN lpad(part, 20, '0') ELSE part END"
    return f"list_transform(regexp_extract_all({key}, '[0-9]+|[^0-9]'), lambda part: {padded}), {key}"


def _fields(type_: DuckDBPyType) -> dict[str, Any]:
    return dict(type_.children) if type_.id == "struct" else {}


def _members(type_: DuckDBPyType) -> dict[str, Any]:
    """The members of a column whose type differs between runs, and their types. Any other column has none."""
    return fields if is_mixed(list(fields := _fields(type_))) else {}


def _find(relation: Relation, name: str) -> tuple[str, DuckDBPyType]:
    """The SQL and the type of a column, or of a field inside one such as tags.lr. A name may itself hold dots."""
    path: list[str] = []
    fields, rest = dict(zip(relation.columns, relation.types, strict=True)), _checked_name(name).lower() + "."
    while matches := [field for field in fields if rest.startswith(field.lower() + ".")]:
        path.append(field := max(matches, key=len))
        if not (rest := rest[len(field) + 1 :]):
            return ".".join(map(quoted, path)), fields[field]
        fields = _fields(fields[field])
    known = [".".join([*path, field]) for field in fields]
    raise NotFound(f"the table has no column {name!r}. {suggest(name, known or relation.columns, 'columns')}")


def column_sql(relation: Relation, name: str) -> str:
    """SQL for a column or a field. One whose type differs between runs gives its value as text."""
    column, type_ = _find(relation, name)
    texts = []
    for member, member_type in _members(type_).items():
        text = f"{column}.{quoted(member)}::VARCHAR"
        if member_type.id == "varchar":  # In quotes where it would read as another member's value: 1 is not '1'.
            is_other = f"try_cast({text} AS DOUBLE) IS NOT NULL OR regexp_matches({text}, '^(true$|false$|[[{{\"])')"
            text = f"""CASE WHEN {is_other} THEN '"' || {text} || '"' ELSE {text} END"""
        texts.append(text)
    return f"coalesce({', '.join(texts)})" if texts else column


def numeric_sql(relation: Relation, name: str) -> str:
    """SQL for a column of numbers, as doubles."""
    column, type_ = _find(relation, name)
    check_one_type(name, type_)
    if not is_numeric_type(type_):
        raise Error(f"{name!r} must hold one number in each row, but its type is {type_}.")
    return f"{column}::DOUBLE"


def check_one_type(name: str, type_: DuckDBPyType) -> None:
    """Refuse to compute with a column whose type differs between runs."""
    if members := _members(type_):
        raise Error(
            f"{name} has different types in different runs. Name one of its members, "
            f"{listing(f'{name}.{member}' for member in members)}, and keep the rows where that is not NULL (--where)."
        )


def has_named_agents(relation: Relation) -> bool:
    """Whether any of a database's rows comes from a multi-agent environment."""
    with sql_errors():
        return "agent" in relation.columns and any_row(relation, "agent != ''")


def numeric_columns(relation: Relation) -> list[str]:
    """The columns that may hold measurements: those of numbers, other than labels such as the seed."""
    columns = zip(relation.columns, relation.types, strict=True)
    return [name for name, type_ in columns if is_numeric_type(type_) and name.lower() not in LABEL_NAMES]


def aggregate_by(relation: Relation, by: Sequence[str], aggregates: str, *also_by: str) -> pa.Table:
    """The columns `by`, named key0, key1 and so on, then the SQL of `also_by` and the aggregates, in a fixed order."""
    keys = [f"{column_sql(relation, name)} AS key{position}" for position, name in enumerate(by)]
    grouping = ", ".join([*(column_sql(relation, name) for name in by), *also_by])
    return relation.aggregate(", ".join([*keys, *also_by, aggregates]), grouping).order("ALL").to_arrow_table()


def has_column(relation: Relation, name: str) -> bool:
    try:
        _find(relation, name)
    except NotFound:
        return False
    return True


def any_row(relation: Relation, condition: str) -> bool:
    return bool(relation.filter(condition).project("1").limit(1).fetchall())


def check_units(relation: Relation, unit: Sequence[str]) -> None:
    for name in unit:
        if any_row(relation, f"{column_sql(relation, name)} IS NULL"):
            raise Error(f"the unit {name!r} is missing in some rows, so their repeats cannot be told apart.")
