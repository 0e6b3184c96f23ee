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

from ..trees import Tree
from .assemble import ENDED
from .checks import KeysSeen
from .episodes import (
    DONE,
    PARTIAL,
    SEEDED,
    START,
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
        self._waiting = with_autoreset(events.reshape(-1, self.num_envs), self.autoreset, self._waiting)
        spans = spans_of(events.reshape(-1, self.num_envs))
        episodes = self._episodes(events, spans, others)
        has_ended = (episodes["id"] >= 0) & ((spans.ends < size) | (episodes["episode"] == -1))
        owners = _Owners(events, spans, np.where(episodes["episode"] == -1, -1, episodes["id"]))
        routed = [part for table in tables for part in self._parts(table, owners, first)]
        self.steps += int(np.count_nonzero(owners["step"] >= 0))
        ended, how = episodes[has_ended], events.take(spans.ends[has_ended], mode="clip")
        ended["terminated"], ended["truncated"] = how & TERMINATED != 0, how & TRUNCATED != 0
        ended["interrupted"] |= how & DONE == 0
        episodes["id"][has_ended] = episodes["episode"][has_ended] = -1
        self.open = episodes.take(spans.episode_at[-1])
        ages_before = np.concatenate([self.ages, -(spans.starts // self.num_envs)])
        self.ages = ages_before[spans.episode_at[-1]] + size // self.num_envs
        return routed, ended

    def _episodes(self, events: np.ndarray, spans: Spans, others: Mapping[Field, np.ndarray]) -> np.ndarray:
        """A row of ENDED for each of the block's episodes. Those that take their first step get their numbers."""
        lanes, before = self.num_envs, spans.episode_at.reshape(-1)
        episodes = np.zeros(lanes + len(spans.starts), ENDED)
        episodes[:lanes], new = self.open, episodes[lanes:]
        new["id"] = self._next_id + 2 * np.arange(len(new))
        self._next_id += 2 * len(new)
        new["episode"], new["length"] = _UNNUMBERED, -1
        if SEED in others:
            new["seed"], new["has_seed"] = others[SEED][spans.starts], events[spans.starts] & SEEDED != 0
        episodes["interrupted"][before.take(np.flatnonzero(events & PARTIAL != 0))] = True
        unnumbered = np.flatnonzero(episodes["episode"] == _UNNUMBERED)
        ticks, lane = np.divmod(np.concatenate([np.arange(-lanes, 0), spans.starts])[unnumbered], lanes)
        step_ticks = np.append(np.flatnonzero((events.reshape(-1, lanes) & STEP).any(axis=1)), len(spans.episode_at))
        cells = step_ticks[step_ticks.searchsorted(ticks, "right")] * lanes + lane
        has_stepped = (cells <= spans.ends[unnumbered]) & (cells < len(events))
        has_stepped &= events.take(cells, mode="clip") & STEP != 0
        order = cells[has_stepped].argsort(kind="stable")
        cells, stepped = cells[has_stepped][order], unnumbered[has_stepped][order]
        if self._numbers is None:
            episodes["episode"][stepped] = self._take_numbers(len(stepped))
        elif len(stepped):
            episodes["episode"][stepped] = self._numbers.take(others[PLACE][cells] + 1, mode="clip")
        return episodes

    def _parts(self, table: Table, owners: "_Owners", first: int) -> Iterator[Table]:
        """The table's fields of each role, on the rows that an episode takes."""
        by_role: dict[str, dict[Field, Field]] = {}
        for field, (form, _) in table.signature.columns.items():
            for role in field.role.split("+"):
                name = "reset_info" if (role, field.name) == ("started", "info") else field.name
                if role != "event" and (name, form) != ("reset_info", EMPTY_DICT):
                    by_role.setdefault(role, {})[field] = Field(field.agent, name)
        for role, fields in by_role.items():
            own = owners[role] if len(table.ticks) == len(owners[role]) else owners[role].take(table.ticks)
            rows = np.flatnonzero(own >= 0)
            # A final observation comes after the one that its step was taken from.
            ticks = 2 * table.ticks.take(rows) + (2 * first + (role == "done"))
            part = table._replace(owners=own.take(rows), ticks=ticks, rows=rows).part(fields, {})
            if role == "done" and len(rows) and self._on_lost_final is not None:
                columns = (column for one in part.resolved() for column in one.signature.columns.items())
                if any(field.name == "observation" and form == NO_VALUE for field, (form, _) in columns):
                    self._on_lost_final()
                    self._on_lost_final = None
            yield part


def _events_of(tables: list[Table], size: int) -> tuple[np.ndarray, dict[Field, np.ndarray]]:
    """Each cell's events, and its other fields of that role."""
    events, others = np.zeros(size, np.uint8), {}  # type: np.ndarray, dict[Field, np.ndarray]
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
            events[slice(None) if len(own) == size else table.ticks] = own
    return events, others


class _Owners(dict[str, np.ndarray]):
    """By role, the id of the episode that takes each cell's row, or -1."""

    def __init__(self, events: np.ndarray, spans: Spans, ids: np.ndarray) -> None:
        self._events, self._spans, self._ids = events, spans, ids

    def __missing__(self, role: str) -> np.ndarray:
        events, spans = self._events, self._spans
        if role in ("before", "after"):
            index = (spans.episode_at[:-1] if role == "before" else spans.episode_at[1:]).reshape(-1)
            owners, is_taken = self._ids.take(index), np.arange(len(index)) <= spans.ends.take(index)
        elif role == "started":
            owners, is_taken = self["after"], events & START != 0
        elif role == "step":
            owners, is_taken = self["before"], events & STEP != 0
        else:
            owners, is_taken = self["step"], (events & DONE != 0) == (role == "done")
        self[role] = owners if is_taken.all() else np.where(is_taken, owners, -1)
        return self[role]
