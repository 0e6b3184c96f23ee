"""Finds out from a query's text that it can see only the steps of some runs, so that the others need no cache."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import duckdb

_STEPS = re.compile(r"\bsteps\b", re.IGNORECASE)


def syntax_tree(cursor: duckdb.DuckDBPyConnection, statement: str) -> Any:
    return json.loads(cursor.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()[0][0])


def objects(tree: Any, stop_at: str | None = None) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = [] if stop_at in tree else list(tree.values())
    for branch in tree if isinstance(tree, list) else ():
        yield from objects(branch, stop_at)


def with_steps_named(statement: str, table: str) -> str:
    return _STEPS.sub(table, statement)


def runs_seen(cursor: duckdb.DuckDBPyConnection, statement: str, params: Any) -> set[str] | None:
    """The names and ids of runs, if every mention of `steps` is `FROM steps WHERE run = ... [AND ...]`."""
    mentions = len(_STEPS.findall(statement))
    if not mentions or not re.search(r"\brun(_id)?\s*(=|in\b)", statement, re.IGNORECASE):
        return None
    seen: set[str] = set()
    places = set()  # Not a count, because the parser may copy a subquery.
    for node in objects(syntax_tree(cursor, statement)):
        table = node.get("from_table") or {}
        if table.get("type") == "BASE_TABLE" and table["table_name"].lower() == "steps":
            allowed = next(_allowed(node["where_clause"] or {}, params), None)
            if allowed is None or table["column_name_alias"] or table["sample"] or node["sample"]:
                return None
            seen.update(allowed)
            places.add(table["query_location"])
    return seen if len(places) == mentions else None


def _allowed(condition: dict[str, Any], params: Any) -> Iterator[list[str]]:
    """For each part of a condition that every row must pass and that names runs, their names or ids."""
    if condition.get("type") == "CONJUNCTION_AND":
        for part in condition["children"]:
            yield from _allowed(part, params)
    elif condition.get("type") in ("COMPARE_EQUAL", "COMPARE_IN"):
        column, *others = condition.get("children") or (condition["left"], condition["right"])
        texts = [_text(other, params) for other in others]
        if column.get("column_names") in (["run"], ["run_id"]) and all(isinstance(text, str) for text in texts):
            yield texts


def _text(node: dict[str, Any], params: Any) -> Any:
    if node["class"] == "CONSTANT":
        return node["literal"]["text"] if node.get("literal", {}).get("kind") == "STRING" else None
    if node["class"] == "PARAMETER" and isinstance(params, Mapping | Sequence):
        given = params if isinstance(params, Mapping) else {str(i): value for i, value in enumerate(params, 1)}
        return given.get(node["identifier"])
    return None
