"""Refuses what DuckDB would answer wrongly about a UNION: a column whose type differs between runs or steps.

DuckDB compares unions by member first, so `action > 100` holds for every action that is a list. The check reads the
bound plan, in which every expression has its type, so no alias, subquery or macro hides a union from it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import duckdb

from ...schema.errors import Error, warn
from .query_scope import SyntaxNode, missing_table, syntax_nodes
from .types import quoted

# What a statement does with a union. One that "picks" keeps only the first rows of a sort. "unknown" has no plan.
_Use = Literal["wrong", "picks", "sorts", "unknown"]
_Relation = TypeVar("_Relation", bound=duckdb.DuckDBPyRelation)

_ORDERING = re.compile("COMPARE_(LESS|GREATER|BETWEEN|NOT_BETWEEN).*")
_ORDERING_FUNCTION = re.compile(r"min|max|least|greatest|median|.*quantile.*|.*sort(_key)?|.*grade_up")
_PICKING_FUNCTION = re.compile(r"arg_?(min|max).*|(min|max)_by")  # These order by their second argument.
_ORDERING_TEXT = re.compile(r"[<>]|between|min|max|least|greatest|median|quantile|sort|grade_up|cast|order", re.I)
_STRING = r"'(?:[^']|'')*'"
# A file in a FROM clause: by its name, or through a function such as read_csv.
_FILE = re.compile(rf"(?<=\b(?:from|join))\s+{_STRING}|\bread_\w+\s*\((?:{_STRING}|[^()'])*\)", re.I)
_NUMBER = re.compile(r".*(INT|INTEGER)|FLOAT|DOUBLE|BOOLEAN")
_TEMPORARY_DEFINITION = re.compile(r"\bcreate\s+(or\s+replace\s+)?temp\w*\s+(view|macro|function)\b", re.I)


def union_advice(unions: Mapping[str, str], text: str) -> str:
    """What to do about the one of `UnionCheck.unions` that a query's text most likely means."""
    column = max(unions, key=lambda name: (_names(text, name), name in text))
    return (
        f"{column} has different types in different runs or steps, so it is a UNION. Query runs of one type "
        f"with runs= (--runs), or name a member, as in {column}.{unions[column]}: DESCRIBE lists them."
    )


def _names(text: str, column: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(column.rpartition('.')[2])}(?!\w)", text, re.I))


def _ordered_in(text: str, column: str) -> bool:
    """Whether a column's name stands beside `<`, `>` or BETWEEN, or ends the arguments of `max` or the like."""
    name = rf"(?:[\w.]*[.\[])?['\"]?\b{re.escape(column.rpartition('.')[2])}\b['\"]?\]?(?![.\[:'\"])"
    beside = rf"{name}\s*(<(?!>)|>|(not\s+)?between\b)|(<|(?<![<-])>)=?\s*{name}"
    return bool(re.search(rf"{beside}|(min|max|median|least|greatest)\s*\(([^()]*,)?\s*{name}\s*\)", text, re.I))


class UnionCheck:
    """Checks the statements of one cursor.

    DuckDB cannot give the plan of a scan of Arrow or of a file, so they are bound on a second cursor, where each table
    or file is an empty table with the same columns.
    """

    def __init__(self, cursor: duckdb.DuckDBPyConnection) -> None:
        self.unions: dict[str, str] = {}  # The dotted name of each union in the cursor's tables, and of a member.
        self._cursor = cursor
        self._empty: duckdb.DuckDBPyConnection | None = None
        self._definitions: list[str] = []  # Of the user's temporary views and macros, which the second cursor lacks.
        self._files: dict[str, str] = {}  # The SQL that reads each file, by the name of its empty table.

    def note(self, statement: str) -> None:
        """Call with each statement that has been run."""
        if _TEMPORARY_DEFINITION.search(statement):
            self._definitions.append(statement)

    def check(self, statement: str, parent: str | None = None) -> None:
        """Raise if a statement's result would be wrong, and warn if it may mislead.

        `parent` is the statement of the relation whose method made this one, and has had its warning. Showing a
        relation adds a LIMIT, so a method's LIMIT is not refused.
        """
        if not self.unions or re.match(r"\s*explain\b", statement, re.I):
            return
        uses = self._uses(statement)
        if uses and re.match(r"\s*summarize\b", statement, re.I):  # Only its columns min and max are in doubt.
            uses = {"sorts"}
        if parent or re.search(r"\border\s+by\s+all\s+limit\b", statement, re.I):  # These ask for no extreme.
            uses.discard("picks")
        if uses & {"wrong", "picks"}:
            raise Error(union_advice(self.unions, statement))
        if uses and not (parent and self._uses(parent)):
            doubt = "values are sorted" if "sorts" in uses else "if this query orders a UNION, values are compared"
            warn(f"{doubt} by their type first. {union_advice(self.unions, statement)}")

    def _uses(self, statement: str) -> set[_Use]:
        plan = self._plan(statement)
        if plan["error"] and _FILE.search(statement):
            plan = self._plan(_FILE.sub(self._table_for_file, statement))
        if not plan["error"]:
            return {use for node in syntax_nodes(plan) for use in _uses_in(node)}
        if plan["error_type"] in ("catalog", "parser"):  # These are reported when the statement is run.
            return set()
        # PIVOT has no plan, so only its text can be judged.
        if any(_ordered_in(statement, name) for name in self.unions):
            return {"wrong"}
        named = re.search(r"columns\s*\(|#\d", statement, re.I) or any(_names(statement, name) for name in self.unions)
        return {"unknown"} if named and _ORDERING_TEXT.search(statement) else set()

    def _table_for_file(self, file: re.Match[str]) -> str:
        table = f"_file{len(self._files)}"
        self._files[table] = file[0]
        return f" {table} "

    def _plan(self, statement: str) -> SyntaxNode:
        empty = self._empty = self._empty or self._cursor.cursor()
        copied = set()
        while True:
            try:
                while self._definitions:
                    empty.execute(self._definitions[0]).fetchall()
                    del self._definitions[0]
                [(text,)] = empty.execute("SELECT json_serialize_plan(?, optimize := false)", [statement]).fetchall()
                plan: SyntaxNode = json.loads(text)
            except duckdb.Error as error:
                plan = {"error": True, "error_type": "other", "error_message": str(error)}
            table = missing_table(plan.get("error_message", ""))
            if not table or table in copied:
                return plan
            copied.add(table)
            rows = self._cursor.sql(f"FROM {self._files.get(table) or quoted(table)}")
            columns = (f"NULL::{type_} AS {quoted(name)}" for name, type_ in zip(rows.columns, rows.types, strict=True))
            empty.execute(f"CREATE TEMP TABLE {quoted(table)} AS SELECT {', '.join(columns)} LIMIT 0").fetchall()


def _uses_in(node: SyntaxNode) -> Iterator[_Use]:
    """What one operator or expression of a plan does with unions."""
    kind = str(node.get("comparison") or node.get("type"))
    function = (node.get("qname") or {}).get("path", [""])[-1] if "expression_class" in node else ""
    operands = [*(node.get("children") or ()), *(node[key] for key in ("left", "right", "input") if node.get(key))]
    if _PICKING_FUNCTION.fullmatch(function):
        operands = operands[1:]
    if _ORDERING.fullmatch(kind) or _ORDERING_FUNCTION.fullmatch(function) or _PICKING_FUNCTION.fullmatch(function):
        if any(map(_unions_in, operands)):
            yield "wrong"
    elif kind.startswith("COMPARE_"):  # 1 and 1.0 are unequal where they are different members.
        for union in (union for operand in operands for union in _unions_in(operand)):
            members = [member["second"]["id"] for member in union["type_info"]["child_types"][1:]]
            if sum(bool(_NUMBER.fullmatch(member)) for member in members) > 1:
                yield "wrong"
    elif kind == "OPERATOR_CAST":
        if _cast_loses_union(operands[0].get("return_type", {}), node["return_type"]):
            yield "wrong"
    elif kind == "LOGICAL_DISTINCT" and node.get("order_by"):
        # DISTINCT ON picks among rows that are equal in its columns, so their order picks nothing.
        equal = [target.get("index", -1) for target in node["distinct_targets"]]
        orders = node["order_by"]["orders"]
        orders[:] = [order for order in orders if order["expression"].get("index") not in equal]

    if keys := [bool(_unions_in(order["expression"])) for order in node.get("orders") or ()]:
        if keys[0] and kind != "LOGICAL_ORDER_BY":  # A window, an ordered aggregate, or DISTINCT ON.
            yield "wrong"
        elif any(keys):
            yield "sorts"
    if kind == "LOGICAL_LIMIT":
        sorts = (child for child in syntax_nodes(operands) if child.get("type") == "LOGICAL_ORDER_BY")
        if any(_unions_in(sort["orders"][0]["expression"]) for sort in sorts):
            yield "picks"


def _cast_loses_union(source: SyntaxNode, target: SyntaxNode) -> bool:
    """Whether a cast turns a union, at any depth, into a type for which TRY_CAST would give NULL for every value."""
    if target["id"] in ("UNION", "VARCHAR", "VARIANT"):
        return False
    if source.get("id") == "UNION":
        return True
    ours, theirs = _parts_of(source), _parts_of(target)
    if source.get("id") == "STRUCT" and target["id"] == "MAP":
        value = _parts_of(theirs[0][1])[1][1]
        pairs = [(part, value) for _, part in ours]
    elif all(name for name, _ in ours + theirs):
        pairs = [(part, other) for name, part in ours for other_name, other in theirs if name == other_name]
    else:
        pairs = [(part, other) for (_, part), (_, other) in zip(ours, theirs, strict=False)]
    return any(_cast_loses_union(part, other) for part, other in pairs)


def _parts_of(type_: SyntaxNode) -> list[tuple[str, SyntaxNode]]:
    """The name in lower case and the type of a struct's fields. A tuple's fields and a list's item have no name."""
    info = type_.get("type_info") or {}
    if "child_type" in info:
        return [("", info["child_type"])]
    return [(field["first"].lower(), field["second"]) for field in info.get("child_types", ())]


def _unions_in(expression: SyntaxNode) -> list[SyntaxNode]:
    """The union types within an expression's own type."""
    return [type_ for type_ in syntax_nodes(expression.get("return_type")) if type_.get("id") == "UNION"]


class CheckedRelation(duckdb.DuckDBPyRelation):
    """A relation whose methods, such as `filter` and `max`, pass the same check as SQL text.

    DuckDB has no public hook for this. `_derive` is the method through which it builds one relation from another.
    Since that is private, as `_registry_text` is, pyproject.toml allows only the DuckDB that the tests have run on.
    """

    __slots__ = ("_union_check",)
    _union_check: UnionCheck

    @classmethod
    def of(cls, relation: duckdb.DuckDBPyRelation, union_check: UnionCheck) -> "CheckedRelation":
        checked = _copy_as(cls, relation)
        checked._union_check = union_check
        return checked

    def _derive(self, *arguments: Any, **options: Any) -> "CheckedRelation":
        derived = super()._derive(*arguments, **options)
        self._union_check.check(text_of(derived), parent=text_of(self))
        return self.of(derived, self._union_check)

    def describe(self) -> duckdb.DuckDBPyRelation:
        self._union_check.check(f"SUMMARIZE {text_of(self)}")
        return _copy_as(duckdb.DuckDBPyRelation, self).describe()

    def materialize(self) -> "CheckedRelation":
        return self.of(super().materialize(), self._union_check)


def _copy_as(cls: type[_Relation], relation: duckdb.DuckDBPyRelation) -> _Relation:
    copy = object.__new__(cls)
    for slot in set(vars(duckdb.DuckDBPyRelation)["__slots__"]) - {"__weakref__"}:
        setattr(copy, slot, getattr(relation, slot))
    return copy


def text_of(relation: duckdb.DuckDBPyRelation) -> str:
    """A relation's SQL with the values of its parameters written in, since a plan needs their types."""
    return relation._registry_text()
