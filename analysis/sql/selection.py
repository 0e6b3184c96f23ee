"""Selects episodes with SQL, for `Database.episodes`."""

import re
from collections.abc import Iterator, Sequence
from typing import overload

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound, warn
from ...schema.run import Run
from ...schema.storage.catalog import Catalog
from ...schema.storage.snapshot import Snapshot
from .engine import Engine, QueryParams
from .outcomes import OUTCOME_COLUMNS, joined_with, named_columns
from .types import is_mixed, mixed_advice

_DIRECTION = re.compile(r"(?is)(.*?)((?:(?<![\w.])(?:asc|desc)(?:ending)?\s*)?(?:\bnulls\s+(?:first|last)\s*)?)")


class Selection(Sequence[Episode]):
    """The episodes that a query matched. Each `Episode` object is created only when it is accessed."""

    def __init__(self, catalog: Catalog, runs: Sequence[Snapshot], pairs: NDArray[np.int64]) -> None:
        self._catalog = catalog
        self._runs = runs
        self._pairs = pairs  # [N, 2]: the run's position in `runs`, and the episode's number.

    def __len__(self) -> int:
        return len(self._pairs)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Selection": ...
    def __getitem__(self, index: int | slice) -> "Episode | Selection":
        if isinstance(index, slice):
            return Selection(self._catalog, self._runs, self._pairs[index])
        if not isinstance(index, int | np.integer):
            raise Error(f"these are several episodes, and {index!r:.80} is not an index. Pick one first, as in [0].")
        if not -len(self) <= index < len(self):
            raise NotFound(f"there is no item {index}: the query matched {len(self):,} episodes.")
        run_position, number = self._pairs[index].tolist()
        run = self._runs[run_position]
        return Episode(Run(self._catalog, run.id), run, int(run.numbers.searchsorted(number)))

    def _by_run(self) -> Iterator[tuple[Run, NDArray[np.int64], NDArray[np.intp]]]:
        """Yield each run, the numbers of its episodes here, and their indices."""
        for position in np.unique(self._pairs[:, 0]).tolist():
            indices = np.flatnonzero(self._pairs[:, 0] == position)
            yield Run(self._catalog, self._runs[position].id), self._pairs[indices, 1], indices

    def _numbers(self) -> tuple[list[str], NDArray[np.int64], NDArray[np.int64]]:
        """The ids of the runs, and for each episode the position of its run among them, and its number."""
        return [run.id for run in self._runs], self._pairs[:, 0], self._pairs[:, 1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        more = f", and {len(self) - 5:,} more" if len(self) > 5 else ""
        return f"[{', '.join(map(repr, self[:5]))}{more}]"


def select(
    engine: Engine,
    catalog: Catalog,
    runs: Sequence[Snapshot],
    where: str | None,
    order_by: str | None,
    limit: int | None,
    params: QueryParams,
) -> Selection:
    """The episodes of `runs` that match `where`. Without `order_by`, they are sorted by run and episode number.

    DuckDB takes NaN for the largest number. Here it is sorted as NULL is, last in either direction, with a warning.
    """
    if not isinstance(where, str | None) or not isinstance(order_by, str | None):
        raise Error('where and order_by are SQL text, such as "total_reward > 0" and "length desc".')
    limit = None if limit is None else whole_number("limit", limit, 0)
    named, keys = named_columns(runs, where, order_by), _sort_keys(order_by) if order_by else []
    # The environment's outcomes come second, since they read every shard, and success may be a subquery's own name.
    first = [] if set(named) <= set(OUTCOME_COLUMNS) else named
    try:
        rows = _matching_rows(engine, runs, joined_with("episodes", first), where, keys, limit, params)
    except Error:
        if first == named:
            raise
        rows = _matching_rows(engine, runs, joined_with("episodes", named), where, keys, limit, params)
    run_positions = pc.index_in(rows["run_id"], pa.array([run.id for run in runs], pa.string()))
    pairs = np.column_stack([run_positions.to_numpy(), rows["episode"].to_numpy()]).astype(np.int64)
    if not keys:
        pairs = pairs[np.lexsort((pairs[:, 1], pairs[:, 0]))][:limit]
    return Selection(catalog, runs, pairs)


def _matching_rows(
    engine: Engine,
    runs: Sequence[Snapshot],
    table: str,
    where: str | None,
    keys: Sequence[tuple[str, str]],
    limit: int | None,
    params: QueryParams,
) -> pa.Table:
    """The `run_id` and `episode` of the table's matching rows. `limit` applies only with `keys` to sort by."""
    # Each of the user's clauses has a line of its own, in case it ends in a comment.
    source = f"FROM {table} AS episodes WHERE (\n{where or 'true'}\n)"
    query = f"SELECT run_id, episode {source}"
    if not keys:
        return engine.fetch(query, params, runs)
    order = ", ".join(f"{key if key.isdigit() else f'_nan_as_null({key})'} {way}" for key, way in keys)
    query += f" ORDER BY {order}, run, episode" + ("" if limit is None else f" LIMIT {limit}")
    is_nan = " OR ".join(f"_is_nan(_key{position})" for position in range(len(keys)))
    # Each key stands once, so that the parameters keep their positions.
    values = ", ".join(f"{key} AS _key{position}" for position, (key, _) in enumerate(keys))
    flags = f"FROM (FROM ({source}) AS episodes SELECT run, episode, {values}) SELECT *, {is_nan} AS nan"
    rows, nans = engine.fetch_each([query, f"FROM ({flags}) WHERE nan ORDER BY run, episode"], params, runs)
    for (key, _), kind in zip(keys, nans.schema.types[2:], strict=False):
        if pa.types.is_struct(kind) and is_mixed(members := [member.name for member in kind]):
            raise Error(mixed_advice(key, min(members)))
    if len(nans):
        named = ", ".join(f"episode {row['episode']} of {row['run']!r}" for row in nans[:3].to_pylist())
        more = f" and {len(nans) - 3:,} more" if len(nans) > 3 else ""
        warn(f"what the episodes are sorted by is NaN for {named}{more}. NaN comes last in either direction.")
    return rows


def _sort_keys(order_by: str) -> list[tuple[str, str]]:
    """The expression and the direction, such as "desc", of each term of an ORDER BY clause."""
    text = order_by.encode()  # The tokenizer counts bytes.
    tokens = duckdb.tokenize(order_by)
    terms, depth = [""], 0
    for (start, kind), (stop, _) in zip(tokens, [*tokens[1:], (len(text), None)], strict=False):
        token = text[start:stop].decode()
        if kind == duckdb.token_type.comment:
            terms[-1] += " "
        elif token[:1] == "," and not depth:
            terms.append("")
        else:
            depth += (token[:1] in "([{") - (token[:1] in ")]}")
            terms[-1] += token
    matches = [_DIRECTION.fullmatch(term) for term in terms if term.strip()]
    return [(match[1].strip(), match[2]) for match in matches if match]
