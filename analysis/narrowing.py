"""Finds queries that read the steps of a few runs only, such as `from steps where run = 'ppo'`.

The other runs then need no cache, and their shards are not opened.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

NARROWED = "steps_of_named_runs"


class Narrowed(NamedTuple):
    """The statement with NARROWED in place of `steps`, and the names and ids of the runs that it can see."""

    statement: str
    runs: set[str]


def objects(tree: Any, stop_at: str | None = None) -> Iterator[dict[str, Any]]:
    """Every node of a parsed statement."""
    if isinstance(tree, dict):
        yield tree
        tree = [] if stop_at in tree else list(tree.values())
    for branch in tree if isinstance(tree, list) else ():
        yield from objects(branch, stop_at)


def narrow(statement: str, tree: Any, params: Any) -> Narrowed | None:
    """None unless every use of `steps` is under a WHERE that names its runs."""
    nodes = list(objects(tree))
    uses = [node for node in nodes if _is_steps(node)]
    if not uses or any(str(node.get(key)).lower() == "steps" for node in nodes for key in ("key", "cte_name")):
        return None
    runs: set[str] = set()
    limited = []
    for select in nodes:
        if select.get("type") == "SELECT_NODE" and not select.get("sample"):
            for use in _inner_tables(select["from_table"]):
                if _is_steps(use) and (named := _named(select["where_clause"], use["alias"] or "steps", params)):
                    runs |= named
                    limited.append(use)
    text = statement.encode()
    for use in sorted(limited, key=lambda use: -use["query_location"]):
        at = use["query_location"]
        if text[at : at + 5].lower() != b"steps" or any(use.get(key) for key in ("sample", "column_name_alias")):
            return None
        text = text[:at] + f"{NARROWED}{'' if use['alias'] else ' AS steps'}".encode() + text[at + 5 :]
    return Narrowed(text.decode(), runs) if len(limited) == len(uses) else None


def _is_steps(node: dict[str, Any]) -> bool:
    return node.get("type") == "BASE_TABLE" and str(node.get("table_name")).lower() == "steps"


def _inner_tables(source: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if source.get("type") != "JOIN":
        yield source
    elif source["join_type"] == "INNER" and source["ref_type"] in ("REGULAR", "NATURAL", "CROSS"):
        for side in ("left", "right") if not (source.get("sample") or source.get("alias")) else ():
            yield from _inner_tables(source[side])


def _named(condition: dict[str, Any] | None, alias: str, params: Any) -> set[str] | None:
    """Names and ids, of which a row's run must have one if the row is to pass the condition."""
    if condition is None:
        return None
    kind = condition["type"]
    if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
        parts = [_named(child, alias, params) for child in condition["children"]]
        known = [part for part in parts if part]
        return set().union(*known) if known and (kind == "CONJUNCTION_AND" or all(parts)) else None
    if kind == "COMPARE_EQUAL":
        column, *values = sorted((condition["left"], condition["right"]), key=lambda side: side["type"] != "COLUMN_REF")
    elif kind == "COMPARE_IN":
        column, *values = condition["children"]
    else:
        return None
    *table, name = [part.lower() for part in column.get("column_names") or [""]]
    texts = [_constant(value, params) for value in values]
    if name in ("run", "run_id") and table in ([], [alias.lower()]) and all(type(text) is str for text in texts):
        return set(texts)
    return None


def _constant(node: dict[str, Any], params: Any) -> Any:
    if node["type"] == "VALUE_CONSTANT" and node["value"]["type"]["id"] == "VARCHAR":
        return node["value"].get("value")
    if node["type"] == "VALUE_PARAMETER":
        if isinstance(params, Sequence):
            params = {str(position): value for position, value in enumerate(params, 1)}
        return params.get(node["identifier"]) if isinstance(params, Mapping) else None
    return None
