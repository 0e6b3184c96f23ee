"""The SQL behind the table of episodes, which the server sorts, filters and pages."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from starlette.datastructures import QueryParams

from ....schema.errors import Error
from ....schema.storage.snapshot import Snapshot
from ...sql.outcomes import joined_with, named_columns

PAGE_ROWS = 20  # As in static/tables.js.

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
    rows: list[dict[str, str | None]]  # The values of `_FIELDS`, as text.


class PageQuery(NamedTuple):
    sql: str
    params: dict[str, object]
    has_user_sql: bool


def page_query(fields: QueryParams, runs: Sequence[Snapshot]) -> PageQuery:
    """The query for the page that the fields of an address ask for. It gives every value as text."""
    conditions: list[str] = []
    params: dict[str, object] = {}
    if names := fields.getlist("in"):
        conditions.append("run IN (SELECT unnest($runs))")
        params["runs"] = names
    if (ending := fields.get("ending")) in ("terminated", "truncated"):
        conditions.append(str(ending))
    for field in _RANGES:
        for name, operator in ((f"{field}_from", ">="), (f"{field}_to", "<=")):
            if fields.get(name):
                conditions.append(f"{_FIELDS[field]} {operator} ${name}::DOUBLE")
                params[name] = fields[name]
    if where := fields.get("where", "").strip().rstrip(";"):
        conditions.append(f"(\n{where}\n)")  # On lines of its own, in case it ends in a comment.
    if (sort := fields.get("sort", "run")) not in _FIELDS:
        raise Error(f"the episodes cannot be sorted by {sort!r:.80}. Clear the filters.")
    order = f"{_FIELDS[sort]} {'DESC' if fields.get('order') == 'descending' else 'ASC'} NULLS LAST, run, episode"
    table = joined_with("episodes", named_columns(runs, where))
    matching = f"FROM {table} AS episodes WHERE {' AND '.join(conditions) or 'true'}"
    columns = "run, episode, seed, length, total_reward, discounted_return, terminated, truncated"
    page = f"SELECT {columns} {matching} ORDER BY {order} LIMIT {PAGE_ROWS} OFFSET {first_row(fields)}"
    shown = ", ".join(f"({_FIELDS[name] if name == 'ending' else name})::VARCHAR" for name in _FIELDS)
    return PageQuery(
        f"SELECT (SELECT count(*) {matching}), {shown} FROM ({page}) ORDER BY {order}", params, bool(where)
    )


def first_row(fields: QueryParams) -> int:
    start = fields.get("start", "0")
    if not re.fullmatch("[0-9]{1,15}", start):
        raise Error(f"a page starts at a row's number, not at {start!r:.80}. Clear the filters.")
    return int(start)


def episode_page(rows: Sequence[Sequence[Any]]) -> EpisodePage:
    return {"total": rows[0][0] if rows else 0, "rows": [dict(zip(_FIELDS, row[1:], strict=True)) for row in rows]}
