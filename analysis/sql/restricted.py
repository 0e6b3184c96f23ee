"""Runs queries that may only read the built-in tables: they cannot write, open files or change settings."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import duckdb
from duckdb.sqltypes import DuckDBPyType

from ...schema.errors import Error
from ...schema.storage.catalog import Catalog
from .engine import Engine, Preparing, QueryParams, first_rows, sql_errors, tokens_of

# Other table functions read files, run text as SQL, or change settings, as enable_logging does. `histogram` is also
# the name of an aggregate.
_TABLE_FUNCTIONS = {"generate_series", "histogram", "json_each", "json_tree", "range", "repeat", "unnest"}
# DuckDB reports any statement that holds a PIVOT as MULTI. It is a query if it starts with one of these.
_QUERY_STARTS = {"select", "from", "with", "pivot", "pivot_wider", "unpivot", "("}


class Result(NamedTuple):
    """The first rows of a query. They are computed when they are read, which may raise an `Error`."""

    columns: list[str]
    types: list[DuckDBPyType]
    rows: Iterator[tuple[Any, ...]]


class RestrictedEngine(Engine):
    """An engine for queries from a web page."""

    def __init__(self, catalog: Catalog, memory_bytes: int, preparing: Preparing) -> None:
        super().__init__(catalog, preparing)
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
        functions = self._connection.sql("FROM duckdb_functions() SELECT function_name WHERE function_type ^@ 'table'")
        self._refused_functions = {name for (name,) in functions.fetchall()} - _TABLE_FUNCTIONS

    def select(self, query: str, params: QueryParams, max_rows: int) -> Result:
        """The result of one SELECT, on every run."""
        with sql_errors():
            statements = self._connection.extract_statements(query)
        words = [word.strip('"').lower() for word in tokens_of(query).values()]
        for statement in statements:
            is_pivot = statement.type == duckdb.StatementType.MULTI and words[0] in _QUERY_STARTS
            if len(statements) > 1 or not (is_pivot or statement.type == duckdb.StatementType.SELECT):
                raise Error("the viewer only reads, and runs one SELECT at a time. Use rollbook sql for the rest.")
        for name, following in itertools.pairwise(words):
            if following == "(" and (name in self._refused_functions or "'" in name) and self._may_call_refused(query):
                raise Error(f"the viewer reads only the database's tables, so not {name}(). Use rollbook sql for that.")
        with self._preparing():
            runs = self._catalog.all()
        relation = self.query(query, params, runs)
        return Result(relation.columns, relation.types, first_rows(relation, max_rows))

    def _may_call_refused(self, query: str) -> bool:
        """A function's name may be an operator's or a table's too. DuckDB's parse tree tells, where it gives one."""
        called = set()

        def visit(node: dict[str, Any]) -> dict[str, Any]:
            if node.get("type") == "TABLE_FUNCTION":
                called.add(node["function"].get("function_name"))
            return node

        with contextlib.suppress(duckdb.Error, RecursionError, ValueError):
            [(tree,)] = self._connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
            return bool(json.loads(tree, object_hook=visit)["error"] or called - _TABLE_FUNCTIONS)
        return True
