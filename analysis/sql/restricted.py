"""Runs queries that may only read the built-in tables: they cannot write, open files or change settings."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from ...schema.errors import Error
from ...schema.storage.catalog import Catalog
from ...schema.storage.files import retry_if_removed
from .engine import Engine, QueryParams, sql_errors

# Other table functions read files, run text as SQL, or change settings, as enable_logging does.
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "repeat", "unnest")

Preparing = Callable[[], contextlib.AbstractContextManager[None]]


class RestrictedEngine(Engine):
    """An engine for queries from a web page.

    `preparing()` surrounds the work that depends on the database and not on the query.
    """

    def __init__(self, catalog: Catalog, memory_bytes: int, preparing: Preparing) -> None:
        super().__init__(catalog)
        self._announce = preparing
        settings = {
            "memory_limit": f"{memory_bytes}B",
            "temp_directory": "",  # Nothing spills to the disk.
            "autoload_known_extensions": False,
            "enable_external_access": False,
            "allowed_configs": ["enable_progress_bar"],
            "lock_configuration": True,
        }
        for name, value in settings.items():
            self._connection.execute(f"SET GLOBAL {name} = ?", [value])

    @retry_if_removed
    def select(self, query: str, params: QueryParams, max_rows: int) -> tuple[list[str], pa.Table]:
        """The SQL type of each column of a SELECT, and its first rows with every value as text."""
        with sql_errors():
            self._refuse_all_but_select(query)
            with self._preparing():
                runs = self._catalog.all()
            relation = self.query(query, params, runs)
            as_text = ", ".join(f"#{number}::VARCHAR" for number in range(1, len(relation.columns) + 1))
            rows = relation.limit(max_rows).project(as_text).to_arrow_table()
        return [str(type_) for type_ in relation.types], rows.rename_columns(relation.columns)

    def _refuse_all_but_select(self, query: str) -> None:
        tree = json.loads(self._connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0])
        if tree.get("error_type") == "parser":
            self._connection.extract_statements(query)  # Raises the same error, with the place marked.
        if tree["error"] or len(tree["statements"]) > 1:
            raise Error("the viewer only reads, and runs one SELECT at a time. Use rollbook sql for other statements.")
        for node in _nodes(tree):
            name = node["function"].get("function_name") if node.get("type") == "TABLE_FUNCTION" else None
            if name is not None and name.lower() not in _TABLE_FUNCTIONS:
                raise Error(f"the viewer reads only the database's tables, so not {name}(). Use rollbook sql for that.")

    def _preparing(self) -> contextlib.AbstractContextManager[None]:
        return self._announce()


def _nodes(tree: object) -> Iterator[dict[str, Any]]:
    """Every object in the JSON of a syntax tree."""
    if isinstance(tree, dict):
        yield tree
    for branch in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(branch)
