"""Logs N sub-environments that step as one array. Whose each row is gets worked out later, on the writer's thread.

A tick is one step or reset of all N, and a cell is one sub-environment on one tick. A field's `role` says which
episode takes its row in each cell:

- "step": the one that takes the step. "going" and "done" are the same, but only where it goes on, or where it ends.
- "before": the one in play before the tick.
- "after": the one in play after it.
- "started": one that starts on the tick. An `info` then becomes its `reset_info`.

Several roles are joined by "+". Fields of the role "event" are not stored, and say what happened.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..read.shard import ranges
from ..trees import Tree
from .assemble import ENDED
from .checks import KeysSeen
from .episodes import (
    DONE,
    PARTIAL,
    SEEDED,
    STEP,
    STOP,
    TERMINATED,
    TRUNCATED,
    Autoreset,
    Spans,
    spans_of,
    with_autoreset,
)
from .log import Batch, Log
from .signature import EMPTY_DICT, NO_VALUE, Field
from .spill import Table, tables_of

# A tick has either the events themselves, or the two flags of a step.
EVENTS, IS_TERMINATED, IS_TRUNCATED = (Field("", name, "event") for name in ("events", "terminated", "truncated"))
IS_PARTIAL = Field("", "partial", "event")
SEED = Field("", "seed", "event")
PLACE = Field("", "place", "event")  # Where in `numbers` the episode that takes the step is.
_BITS = {IS_TERMINATED: TERMINATED, IS_TRUNCATED: TRUNCATED, IS_PARTIAL: PARTIAL}
_UNNUMBERED = -2


class VectorLog:
    """Episodes are numbered in the order of their first steps, by `take_numbers`, or else by their `PLACE`.

    An episode whose place is outside `numbers`, or whose number is -1, is played and not stored.
    """

    def __init__(
        self,
        log: Log,
        num_envs: int,
        autoreset: Autoreset,
        take_numbers: Callable[[int], np.ndarray],
        numbers: Sequence[int] | None = None,
        on_lost_final: Callable[[], None] | None = None,
    ) -> None:
        self.num_envs = num_envs
        self.autoreset: Autoreset = autoreset
        self._log = log
        self._cells = 0
        self._keys_seen: KeysSeen = {}
        # The rest belongs to the writer's thread.
        self.steps = 0
        self.open = np.zeros(num_envs, ENDED)  # Each sub-environment's episode. An id below 0 means none.
        self.open["id"] = self.open["episode"] = -1
        self.ages = np.zeros(num_envs, np.int64)  # The ticks since each of those started.
        self._take_numbers = take_numbers
        self._numbers = None if numbers is None else np.r_[-1, np.asarray(numbers, np.int64), -1]
        self._on_lost_final = on_lost_final
        self._waiting = np.zeros(num_envs, bool)
        self._next_id = 1

    def prepare(self, columns: Mapping[Field, Tree], ticks: int = 1, ahead: int = 0) -> list[Batch]:
        """Copy and check `ticks` * N rows of each column, which are to follow `ahead` other ticks."""
        first = self._cells + ahead * self.num_envs
        return self._log.batches(None, range(first, first + ticks * self.num_envs), columns, self._keys_seen)

    def prepare_first(self, count: int, columns: Mapping[Field, Tree]) -> list[Batch]:
        """As `prepare`, for only the first sub-environments on one tick. Commit them in front of the tick's others."""
        batches = self._log.batches(None, range(self._cells, self._cells + count), columns, None)
        return [batch for batch in batches if batch.signature.columns]

    def commit(self, batches: list[Batch]) -> None:
        self._cells = batches[-1].ticks[-1] + 1
        self._log.add_batches(batches)

    def add(self, columns: Mapping[Field, Tree]) -> None:
        self.commit(self.prepare(columns))

    def mark(self, event: int, rows: np.ndarray | None = None) -> None:
        """Add a tick on which one thing happens to the sub-environments that `rows` marks, or to all."""
        self.add({EVENTS: (np.ones(self.num_envs, bool) if rows is None else rows) * np.uint8(event)})

    def interrupt(self) -> None:
        """Interrupt every episode. Each sub-environment records again from its next start."""
        self.mark(STOP)

    def route(self, batches: list[Batch]) -> tuple[list[Table], np.ndarray]:
        """On the writer's thread: a block's rows with their owners, and the episodes that have ended, as ENDED."""
        tables = list(tables_of(batches))
        first = min(int(table.ticks.min()) for table in tables)
        size = max(int(table.ticks.max()) for table in tables) + 1 - first
        tables = [table._replace(ticks=table.ticks - first) for table in tables]
        events, others = _events_of(tables, size)
        grid = events.reshape(-1, self.num_envs)
        self._waiting = with_autoreset(grid, self.autoreset, self._waiting)
        spans = spans_of(grid)
        episodes = self._episodes(grid, spans, others)
        has_ended = (episodes["id"] >= 0) & ((spans.ends < len(grid)) | (episodes["episode"] == -1))
        kept = np.flatnonzero(episodes["episode"] != -1)
        kept = kept[episodes["id"][kept].argsort()]
        ids, own = episodes["id"][kept], Spans(*(column[kept] for column in spans))
        routed = [part for table in tables for part in self._parts(table, ids, own, first)]
        taken = np.r_[0, 0, (grid & STEP).any(axis=1).cumsum()]  # By tick + 1, the steps before it.
        self.steps += int(np.diff(taken.take(np.add(own.ticks("step"), 1), mode="clip"), axis=0).sum())
        ended, how = episodes.compress(has_ended), spans.endings[has_ended]
        ended["terminated"], ended["truncated"] = how & TERMINATED != 0, how & TRUNCATED != 0
        ended["interrupted"] |= how & DONE == 0
        episodes["id"][has_ended] = episodes["episode"][has_ended] = -1
        latest = spans.lanes.searchsorted(np.arange(self.num_envs), "right") - 1
        self.open = episodes.take(latest)
        self.ages = np.where(spans.starts[latest] < 0, self.ages, -spans.starts[latest]) + len(grid)
        return routed, ended

    def _episodes(self, events: np.ndarray, spans: Spans, others: Mapping[Field, np.ndarray]) -> np.ndarray:
        """A row of ENDED for each span. Those that take their first step get their numbers."""
        lanes, cells = self.num_envs, spans.starts * self.num_envs + spans.lanes
        order = cells.argsort()
        episodes = np.zeros(len(order), ENDED)
        episodes[order[:lanes]], new = self.open, order[lanes:]
        episodes["id"][new] = self._next_id + 2 * np.arange(len(new))
        self._next_id += 2 * len(new)
        episodes["episode"][new], episodes["length"][new] = _UNNUMBERED, -1
        if SEED in others:
            episodes["seed"][new] = others[SEED][cells[new]]
            episodes["has_seed"][new] = events.take(cells[new]) & SEEDED != 0
        if len(partial := np.flatnonzero(events.T & PARTIAL != 0)):
            episodes["interrupted"][(spans.lanes * len(events) + spans.starts).searchsorted(partial) - 1] = True
        unnumbered = order[episodes["episode"][order] == _UNNUMBERED]
        step_ticks = np.append(np.flatnonzero((events & STEP).any(axis=1)), len(events))
        ticks = step_ticks[step_ticks.searchsorted(spans.starts[unnumbered], "right")]
        cells = ticks * lanes + spans.lanes[unnumbered]
        has_stepped = (ticks < spans.ticks("step")[1][unnumbered]) & (ticks < len(events))
        order = cells[has_stepped].argsort(kind="stable")
        cells, stepped = cells[has_stepped][order], unnumbered[has_stepped][order]
        if self._numbers is None:
            episodes["episode"][stepped] = self._take_numbers(len(stepped))
        elif len(stepped):
            episodes["episode"][stepped] = self._numbers.take(others[PLACE][cells] + 1, mode="clip")
        return episodes

    def _parts(self, table: Table, ids: np.ndarray, spans: Spans, first: int) -> Iterator[Table]:
        """The table's fields of each role, on the rows that an episode takes."""
        by_role: dict[str, dict[Field, Field]] = {}
        for field, (form, _) in table.signature.columns.items():
            for role in field.role.split("+"):
                name = "reset_info" if (role, field.name) == ("started", "info") else field.name
                if role != "event" and (name, form) != ("reset_info", EMPTY_DICT):
                    by_role.setdefault(role, {})[field] = Field(field.agent, name)
        for role, fields in by_role.items():
            rows, counts = _rows_between(table.ticks, self.num_envs, spans.lanes, *spans.ticks(role))
            ticks = table.ticks.take(rows)
            ticks *= 2
            ticks += 2 * first + (role == "done")  # A final observation follows the one that its step was taken from.
            part = table._replace(owners=ids.repeat(counts), ticks=ticks, rows=rows).part(fields, {})
            if role == "done" and len(rows) and self._on_lost_final is not None:
                columns = (column for one in part.resolved() for column in one.signature.columns.items())
                if any(field.name == "observation" and form == NO_VALUE for field, (form, _) in columns):
                    self._on_lost_final()
                    self._on_lost_final = None
            yield part


def _rows_between(
    cells: np.ndarray, num_envs: int, lanes: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions in `cells` of each lane's ticks from start to stop, and how many each has."""
    ticks = cells[::num_envs] // num_envs
    if (
        np.array_equal(cells[num_envs - 1 :: num_envs], (ticks + 1) * num_envs - 1)
        and not (cells[::num_envs] % num_envs).any()
        and (cells[1:] > cells[:-1]).all()
    ):  # Whole ticks, in order, need no sorting.
        before = ticks.searchsorted(np.arange(-1, ticks[-1] + 2))  # By tick + 1.
        lows, highs = before.take(starts + 1, mode="clip"), before.take(stops + 1, mode="clip")
        return ranges(lows * num_envs + lanes, highs - lows, num_envs), highs - lows
    span = max(cells.max() // num_envs, stops.max(initial=0)) + 2
    keys = cells % num_envs * span + cells // num_envs
    order = keys.argsort()
    lows, highs = keys[order].searchsorted([lanes * span + starts, lanes * span + stops])
    return order[ranges(lows, highs - lows)], highs - lows


def _events_of(tables: list[Table], size: int) -> tuple[np.ndarray, dict[Field, np.ndarray]]:
    """Each cell's events, and its other fields of that role."""
    events = np.zeros(size, np.uint8)
    others: dict[Field, np.ndarray] = {}
    for table in tables:
        own = np.zeros(len(table.ticks), np.uint8)
        fields = {field: leaf for field, (_, leaf) in table.signature.columns.items() if field.role == "event"}
        for field, leaf in fields.items():
            values = table.leaf(leaf)
            if field in _BITS:
                own |= values * np.uint8(_BITS[field]) | (field == IS_TERMINATED) * np.uint8(STEP)
            elif field == EVENTS:
                own |= values
            else:
                others.setdefault(field, np.zeros(size, values.dtype))[table.ticks] = values
        if fields:
            events[table.ticks] = own
    return events, others
