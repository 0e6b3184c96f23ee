"""The SQL behind the table of episodes, which the server sorts, filters and pages."""

import re
from collections.abc import Sequence
from typing import Any, TypedDict

from starlette.datastructures import QueryParams

from ....schema.errors import Error
from ....schema.storage.snapshot import Snapshot
from ...sql.outcomes import named_columns
from ...sql.types import quoted
from ..resources.findings import Finding, episodes_with

PAGE_ROWS = 20  # As in static/tables.js.
QUEUE_ROWS = 100_000  # The most episodes of one review.
_MAX_GROUPS = 50  # As in static/tables.js.

# What each field of the table sorts by. NaN becomes NULL, so that it comes last either way and is in no range.
_FIELDS = {
    "run": "run",
    "episode": "episode",
    "seed": "seed",
    "length": "length",
    "total_reward": "nullif(total_reward, 'nan')",
    "discounted_return": "nullif(discounted_return, 'nan')",
    "ending": "terminated::INTEGER + 2 * truncated::INTEGER",
}
_RANGES = ("total_reward", "length", "episode")


class EpisodePage(TypedDict):
    total: int  # How many episodes match. It is 0 for a page past the last.
    groups: list[dict[str, Any]]  # The largest, by the column `group`: each one's value, size and means.
    rows: list[dict[str, Any]]  # The values of `_FIELDS` as text, and those of the findings as a list.


class Listing:
    """The queries that the fields of an address ask for."""

    def __init__(self, fields: QueryParams, runs: Sequence[Snapshot], findings: Sequence[Finding]) -> None:
        self._fields, self._names = fields, [finding["name"] for finding in findings]
        self.params: dict[str, object] = {}
        keys, conditions = dict(_FIELDS), []

        def compare(left: str, operator: str, text: str, type_: str = "DOUBLE") -> None:
            conditions.append(f"{left} {operator} $p{len(self.params)}::{type_}")
            self.params[f"p{len(self.params)}"] = text

        for field, text in fields.items():
            name, _, end = field.rpartition("_")
            if end in ("is", "from", "to") and text not in ("", "null") and name not in (*_RANGES, *self._names):
                raise Error(f"no episode has a value of {name!r:.80} to filter by. Clear the filters.")
        for finding in findings:
            column, type_ = quoted(name := finding["name"]), "DOUBLE" if finding["kind"] == "number" else "VARCHAR"
            keys[f"findings.{name}"] = f"nullif({column}, 'nan'::DOUBLE)" if finding["kind"] == "number" else column
            if (wanted := fields.get(f"{name}_is")) in ("null", "not null"):
                conditions.append(f"{column} IS {wanted}")
            elif wanted:
                compare(f"{column}::{type_}", "=", wanted.removeprefix("="), type_)
        numbers = {one["name"]: keys[f"findings.{one['name']}"] for one in findings if one["kind"] == "number"}
        for field, key in ({name: keys[name] for name in _RANGES} | numbers).items():
            for name, operator in ((f"{field}_from", ">="), (f"{field}_to", "<=")):
                if fields.get(name):
                    compare(key, operator, fields[name])
        if names := fields.getlist("in"):
            conditions.append("run IN (SELECT unnest($runs))")
            self.params["runs"] = names
        if (ending := fields.get("ending")) in ("terminated", "truncated"):
            conditions.append(str(ending))
        if where := fields.get("where", "").strip().rstrip(";"):
            conditions.append(f"(\n{where}\n)")  # On lines of its own, in case it ends in a comment.
        self.has_user_sql = bool(where)
        if (sort := fields.get("sort", "run")) not in keys:
            raise Error(f"the episodes cannot be sorted by {sort!r:.80}. Clear the filters.")
        direction = "DESC" if fields.get("order") == "descending" else "ASC"
        self._order = f"{keys[sort]} {direction} NULLS LAST, run, episode"
        table = episodes_with([*self._names, *named_columns(runs, where)])
        self._matching = f"FROM {table} AS episodes WHERE {' AND '.join(conditions) or 'true'}"

    def page_sql(self) -> str:
        own = list(map(quoted, self._names))
        columns = ["run, episode, seed, length, total_reward, discounted_return, terminated, truncated", *own]
        shown = [f"({_FIELDS[name] if name == 'ending' else name})::VARCHAR" for name in (*_FIELDS, *own)]
        page, groups = self._first(", ".join(columns), PAGE_ROWS), "NULL"
        if (name := self._fields.get("group")) in self._names:
            figures = "count(*) AS size, avg(total_reward) AS total_reward, avg(length) AS length"
            largest = f"SELECT {quoted(name)} AS value, {figures} {self._matching} GROUP BY 1 ORDER BY 2 DESC, 1"
            entry = "{'value': value::VARCHAR, 'size': size, 'total_reward': total_reward, 'length': length}"
            groups = f"(SELECT list({entry} ORDER BY value) FROM ({largest} LIMIT {_MAX_GROUPS}))"
        total = f"(SELECT count(*) {self._matching})"
        return f"SELECT {total}, {groups}, {', '.join(shown)} FROM ({page}) ORDER BY {self._order}"

    def page(self, rows: Sequence[Sequence[Any]]) -> EpisodePage:
        """From the result of `page_sql`."""
        total, groups = rows[0][:2] if rows else (0, None)
        return {
            "total": total,
            "groups": groups or [],
            "rows": [dict(zip(_FIELDS, row[2:], strict=False), findings=list(row[2 + len(_FIELDS) :])) for row in rows],
        }

    def queue_sql(self) -> str:
        """The episodes to review, from the page's first on."""
        return self._first("run_id, episode", QUEUE_ROWS)

    def _first(self, columns: str, count: int) -> str:
        return (
            f"SELECT {columns} {self._matching} ORDER BY {self._order} LIMIT {count} OFFSET {first_row(self._fields)}"
        )


def first_row(fields: QueryParams) -> int:
    start = fields.get("start", "0")
    if not re.fullmatch("[0-9]{1,15}", start):
        raise Error(f"a page starts at a row's number, not at {start!r:.80}. Clear the filters.")
    return int(start)
