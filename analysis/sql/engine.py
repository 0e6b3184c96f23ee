"""Runs SQL over a database with DuckDB."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from ...schema.description import random_id
from ...schema.errors import Error, warn
from ...schema.storage.catalog import Catalog
from ...schema.storage.scratch import SPILL
from ...schema.storage.snapshot import Snapshot
from .advice import explain_cast, explain_error, missing_table
from .column_cache import ColumnCache
from .origins import Origin, set_origin
from .step_columns import NamedRun
from .tables import RESERVED_TABLES, TABLE_NAMES, TableSet
from .types import SqlType

QueryParams = Sequence[Any] | Mapping[str, Any] | None  # The values of a query's `?` or `$name` placeholders.
Preparing = Callable[[], contextlib.AbstractContextManager[None]]

# The cast to DOUBLE[] rejects a list of lists, which would otherwise be compared as a whole.
MACROS = """
CREATE MACRO entropy_of(probs) AS
    0 - list_sum(list_transform(probs::DOUBLE[], lambda x: CASE WHEN x = 0 THEN 0 ELSE x * ln(x) END));
CREATE MACRO argmax_of(probs) AS list_position(probs::DOUBLE[], list_max(probs::DOUBLE[])) - 1;
CREATE MACRO kl(p, q) AS CASE WHEN len(p) != len(q) THEN error('kl needs two lists of one length') ELSE
    list_sum(list_transform(list_zip(p::DOUBLE[], q::DOUBLE[]), lambda pair: CASE
        WHEN pair[1] = 0 THEN 0 WHEN pair[2] = 0 THEN 'infinity'::DOUBLE
        ELSE pair[1] * ln(pair[1] / pair[2]) END)) END;
"""
_LISTS_TABLES = re.compile(r"\b(show\s+(all|tables)|information_schema|duckdb_(views|columns))\b", re.IGNORECASE)
_READS_TABLE = re.compile(r"\b(?:from|join)\s+(\w+)", re.IGNORECASE)
_STRING = re.compile(r"'((?:[^']|'')*)'")
_RAISED_IN_SCAN = re.compile(r"^rollbook\.[\w.]+: (.*)", re.MULTILINE)  # DuckDB passes on the traceback as text.
# For sorting episodes. Any type but a float has no NaN.
_SORT_MACROS = """
CREATE MACRO _is_nan(x DOUBLE) AS isnan(x), (x) AS typeof(x) = 'FLOAT' AND x::VARCHAR LIKE '%nan';
CREATE MACRO _nan_as_null(x) AS CASE WHEN NOT _is_nan(x) THEN x END;
"""

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def connect(**config: str) -> duckdb.DuckDBPyConnection:
    """An in-memory DuckDB that downloads no extensions, and does not treat Python variables as tables."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "python_enable_replacements": False, **config})


@contextlib.contextmanager
def sql_errors(explain: Callable[[str], str] = explain_cast) -> Iterator[None]:
    """Re-raises DuckDB's errors as rollbook's. Relations are lazy, so some errors appear only when rows are fetched."""
    try:
        yield
    except duckdb.Error as error:
        raise Error(own[-1] if (own := _RAISED_IN_SCAN.findall(str(error))) else explain(str(error))) from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # How DuckDB reports Ctrl-C.
            raise KeyboardInterrupt from None
        raise


def first_rows(relation: duckdb.DuckDBPyRelation, count: int) -> Iterator[tuple[Any, ...]]:
    """The first rows of a query. The others are not computed."""
    limited = relation.limit(count)

    def with_own_line(message: str) -> str:
        """DuckDB has put the query inside another, and counts the lines of that."""
        added = limited.sql_query().rpartition(relation.sql_query())[0].count("\n")
        return re.sub(r"(?m)^LINE (\d+)", lambda found: f"LINE {int(found[1]) - added}", explain_cast(message))

    with sql_errors(with_own_line):
        yield from limited.iter_rows()


def tokens_of(query: str) -> dict[int, str]:
    """Each token that is no comment, by the position of its first byte."""
    text = query.encode()
    spans = itertools.pairwise([*duckdb.tokenize(query), (len(text), None)])
    return {at: text[at:end].decode().strip() for (at, kind), (end, _) in spans if kind != duckdb.token_type.comment}


def _check_casts(statement: str, tables: TableSet) -> None:
    """DuckDB binds a mixed column's cast, and its comparison with text. They then match nothing, or fail later."""
    mixed = [path for path, type_ in tables.fields() if type_.kind == "mixed"]
    text = " ".join(token.strip('"') for token in tokens_of(statement).values()) if mixed else ""
    text = _STRING.sub("''", re.sub(r"\[ '(\w+)' \]", r". \1", text))
    for path in mixed:
        column = r"(?:\w+ \. )?" + r" \. ".join(map(re.escape, path))
        use = rf"cast \( {column} as |(?<![\w.])(?<!\. ){column} (::|(==?|!=|<>|(not )?in \() ['?$])"
        if re.search(use, text, re.IGNORECASE):
            raise duckdb.BinderException(f"The STRUCT {'.'.join(path)} cannot be cast, or compared with one value.")


def _without_semicolon(statement: str) -> str:
    """A relation whose text ends in a semicolon and a comment can be fetched, but not shown, limited or filtered."""
    tokens = list(tokens_of(statement).items()) if ";" in statement else []
    end = None
    while tokens and tokens[-1][1] == ";":
        end, _ = tokens.pop()
    return statement if end is None else statement.encode()[:end].decode()


def as_table(rows: Any, name: str) -> pa.Table:
    """A relation or DataFrame as an Arrow table, which any DuckDB connection can scan. `name` is for the error."""
    if isinstance(rows, duckdb.DuckDBPyRelation):
        return rows.to_arrow_table()
    try:
        return pa.table(rows)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise Error(f"{name} must be a DuckDB relation, an Arrow table or a DataFrame: {error}") from None


class Engine:
    """One database's DuckDB connection. Each query sees the built-in tables for the runs that it is given.

    `preparing()` surrounds the work that depends on the database and not on the query.
    """

    def __init__(self, catalog: Catalog, preparing: Preparing = contextlib.nullcontext) -> None:
        self._catalog, self._preparing = catalog, preparing
        self._columns = ColumnCache()
        self._reusable: dict[tuple[NamedRun, ...], TableSet] = {}  # At most one entry, left by `fetch`.
        self._connection = self._connect()
        self._inherited = False  # Whether the connection was made before this process was forked.
        _engines.add(self)

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = connect(temp_directory=str(self._catalog.folder.scratch / f"{SPILL}{random_id()[:8]}"))
        connection.execute(MACROS + _SORT_MACROS)
        return connection

    def close(self) -> None:
        _engines.discard(self)
        self._reusable.clear()
        self._columns = ColumnCache()
        if not self._inherited:
            self._connection.close()

    def _after_fork(self) -> None:
        """Keep the parent's connection alive for good: closing it would wait for threads that a child lacks."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._connection, self._reusable)))
        self._reusable, self._columns, self._inherited = {}, ColumnCache(), True

    def query(
        self, query: str, params: QueryParams, runs: Sequence[Snapshot], tables: Mapping[str, Any] | None = None
    ) -> duckdb.DuckDBPyRelation:
        """A lazy relation for a query. `tables` holds the caller's own tables, by name."""
        if not isinstance(query, str):
            raise Error(f"a query is SQL text, not {query!r:.80}.")
        if not isinstance(tables, Mapping | None) or not all(isinstance(name, str) for name in tables or ()):
            raise Error('tables must be a dict of tables by name, such as {"scores": frame}.')
        # Each call gets a cursor with its own views, so that no later call changes this relation's rows.
        table_set = self._new_tables(self._with_names(runs))
        for name, table in (tables or {}).items():
            if name.lower().lstrip("_") in RESERVED_TABLES:
                raise Error(f"tables= cannot replace the built-in table {name!r}. Choose another name.")
            table_set.undefined.discard(name.lower())
            table_set.cursor.register(name, as_table(table, f"tables[{name!r}]"))
        with sql_errors():
            relation = self._execute(query, params, table_set, tables or {})
        if relation is not None:  # A statement such as COPY has no result.
            set_origin(relation, table_set.cursor, Origin(self._catalog, table_set.named_runs, bool(tables)))
        return relation

    def fetch(self, query: str, params: QueryParams, runs: Sequence[Snapshot]) -> pa.Table:
        """All the rows of a query."""
        return self.fetch_each([query], params, runs)[0]

    def fetch_each(self, queries: Sequence[str], params: QueryParams, runs: Sequence[Snapshot]) -> list[pa.Table]:
        """All the rows of each query. No lazy relation is left to need its views, so the next call may reuse them."""
        named = self._with_names(runs)
        table_set = self._reusable.pop(named, None) or self._new_tables(named)
        rows = []
        for query in queries:
            with sql_errors(functools.partial(explain_error, query=query, tables=table_set, user_tables=())):
                rows.append(self._execute(query, params, table_set, {}).to_arrow_table())
        if not table_set.reads_steps:  # Its types depend on the query.
            self._reusable = {named: table_set}
        return rows

    def _with_names(self, runs: Sequence[Snapshot]) -> tuple[NamedRun, ...]:
        """Pair each run with its current name, and warn about those that are incomplete."""
        named = tuple(NamedRun(run, self._catalog.names[run.id]) for run in runs)
        for run, name in named:
            if not run.complete:
                warn(run.incomplete_message(name))
        return named

    def _new_tables(self, named: Sequence[NamedRun]) -> TableSet:
        if self._inherited:
            self._connection, self._inherited = self._connect(), False
        cursor = self._connection.cursor()
        cursor.execute("SET enable_progress_bar = false")
        return TableSet(cursor, self._catalog, self._columns, named)

    def _execute(
        self, query: str, params: QueryParams, table_set: TableSet, user_tables: Collection[str]
    ) -> duckdb.DuckDBPyRelation:
        """Define the tables that a query needs, run its statements, and return the result of the last one."""
        if isinstance(params, str | bytes) or not isinstance(params, Sequence | Mapping | None):
            raise Error(f"params must be a list or a dict, not {params!r:.80}.")
        cursor = table_set.cursor
        try:
            statements = cursor.extract_statements(query)
            if not statements:
                raise Error("the query is empty.")
            # A table that this misses is defined after DuckDB fails to find it, which is slower.
            mentioned = set(map(str.lower, _READS_TABLE.findall(query))).intersection(RESERVED_TABLES)
            if _LISTS_TABLES.search(query):
                own = cursor.execute("SELECT lower(table_name) FROM information_schema.tables").fetchall()
                mentioned = set(TABLE_NAMES if len(statements) == 1 else RESERVED_TABLES).difference(*own)
            for statement in statements:
                bound = params if statement.named_parameters or len(statements) == 1 else None
                result = self._run_statement(_without_semicolon(statement.query), bound, table_set, mentioned, query)
            return result
        except duckdb.Error as error:
            raise Error(explain_error(str(error), query, table_set, user_tables)) from None

    def _run_statement(
        self, statement: str, params: QueryParams, tables: TableSet, mentioned: set[str], query: str
    ) -> duckdb.DuckDBPyRelation:
        """Run one statement, defining the mentioned tables and each built-in one that DuckDB reports as missing."""
        other_types: list[dict[str, SqlType]] = []
        first_error = None
        while True:
            for table in tables.undefined.intersection(mentioned):
                with self._preparing():
                    if table == "steps":
                        first, *other_types = tables.step_types_for(query, _texts_in(query, params))
                        tables.define_steps(first)
                    else:
                        tables.define(table)
            try:
                _check_casts(statement, tables)
                return tables.cursor.sql(statement, params=params)
            except duckdb.CatalogException as error:
                if (missing := missing_table(str(error)).lower()) not in tables.undefined:
                    raise
                mentioned = {missing}
            except duckdb.BinderException as error:
                first_error = first_error or error
                if not other_types:
                    raise first_error from None
                tables.define_steps(other_types.pop(0))


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _texts_in(query: str, params: QueryParams) -> set[str]:
    given = list(params.values() if isinstance(params, Mapping) else params or ())
    given += [item for value in given if isinstance(value, list | tuple) for item in value]
    return {text.replace("''", "'") for text in _STRING.findall(query)} | {
        text for text in given if isinstance(text, str)
    }
