"""Rewords DuckDB's error messages where rollbook knows the cause, such as a column that SQL leaves out."""

import difflib
import re
from collections.abc import Collection

from ...schema.errors import suggest
from ...schema.layout import NARROW_VALUES
from .tables import TABLE_NAMES, TableSet
from .types import MAX_FIELDS, is_mixed, mixed_advice

_UNKNOWN_NAME = re.compile(r'(?:Referenced column|Referenced table|column named|find key|extract field) ["\']([^"\']+)')


def explain_cast(message: str) -> str:
    """A comparison of text with a column of several types fails only once it runs. This adds the cure."""
    struct = re.match(r"Conversion Error: .* STRUCT\((.*)\)", message)
    if struct and is_mixed(members := re.findall(r'(?:^|, )"?(\w+)"? ', struct[1])):
        return f"{message}\n{mixed_advice('', max(members))}"
    return message


def missing_table(message: str) -> str:
    """The table that a DuckDB error says does not exist, or an empty string."""
    found = re.search(r"Table with name \"?(.+?)\"? does not exist", message)
    return found[1] if found else ""


def explain_error(message: str, query: str, tables: TableSet, user_tables: Collection[str]) -> str:
    """A DuckDB error message, replaced or extended where rollbook knows the cause."""
    if missing := missing_table(message):
        return f"there is no table {missing!r}. {suggest(missing, [*TABLE_NAMES, *user_tables], 'tables')}"
    unknown = _UNKNOWN_NAME.search(message)
    name = unknown[1].lower() if unknown else ""
    for path, type_ in tables.fields():
        if type_.kind in ("wide", "many_keys") and name and name in map(str.lower, path):
            column = ".".join(path)
            what = f"frames and columns of over {NARROW_VALUES:,} values a step"
            if type_.kind == "many_keys":
                what = f"a dict whose keys differ between episodes and are over {MAX_FIELDS:,} in all"
            return f"{column} is not in SQL, which leaves out {what}. Read it in Python: db.episodes()[0][{column!r}]."
    annotations = {own.lower(): own for run in tables.runs for own in run.notes.annotations}
    if near := difflib.get_close_matches(name, annotations, 1):
        return f"{message}\nThe annotation {annotations[near[0]]} is in the table outcomes, while an episode has it."
    empty = re.search(r'Cannot extract field .* from expression "(?:\w+\.)?(\w+)"', message)
    if empty and empty[1] in tables.column_types and not tables.column_types[empty[1]].children:
        return f"{empty[1]} has no fields: none were recorded in these runs."
    first_line = message.partition("\n")[0]
    for path, type_ in tables.fields() if "STRUCT" in message or "struct" in first_line else ():
        if type_.kind == "mixed" and re.search(rf"(?<!\w){re.escape(path[-1])}(?!\w)", query, re.IGNORECASE):
            return f"{first_line}\n{mixed_advice('.'.join(path), min(type_.members()))}"
    if re.search(r"No function matches.*\[\]|Cannot compare.*\[\]", first_line):
        lists = [".".join(path) for path, type_ in tables.fields() if type_.kind == "list"]
        column = next((name for name in lists if re.search(rf"(?<!\w){re.escape(name)}(?![\w\[])", query)), "column")
        return (
            f"{first_line}\nAn array is a list in SQL, even one of a single number. "
            f"Write {column}[1] for its first number, or list_avg({column}) for its mean."
        )
    return message
