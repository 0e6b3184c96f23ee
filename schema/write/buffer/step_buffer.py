"""Keeps the rows of many episodes, in the order in which they came, until finished ones are cut out."""

import collections
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import Error
from ...layout import EPISODE_ROW
from ..change_rules import check_outputs, check_shapes
from ..context import WriteContext
from ..episode_buffer import EpisodeBuffer
from ..raggedness import AgentRaggedness
from ..run_writer import RunWriter
from .batches import Rows
from .column import Column, grown
from .cut import STEP_COLUMNS, Episodes, cut, group_by_layout

# The buffer is cut when it holds `BUFFER_BYTES`, or from `CUT_BYTES` on when most of its rows are of ended episodes.
BUFFER_BYTES = 128 << 20
CUT_BYTES = 8 << 20
# Wide rows are compressed on other threads, which should start early.
_WIDE_BUFFER_SHARE = 4
_WIDE_ROW_BYTES = 8192
_ROW_BYTES = 8  # A row's slot and time.
_PROGRESS_PAUSE = 50  # How many times as long as a count took, until the next.
_FREE, _OPEN, _ENDED, _STORED = range(4)  # The states of a slot.
_DICTS = ("info", "reset_info", "outputs")  # Columns that are empty, not absent, on rows that have no value.

ColumnRows = dict[tuple[str, str], Rows]  # By agent and name.


class NewRows(NamedTuple):
    """Rows to add: the slot of the episode that each belongs to, its time in that episode, and its values."""

    slots: np.ndarray
    times: np.ndarray
    columns: ColumnRows


class StepBuffer:
    """Rows of many episodes. The `RunWriter` cuts it before it flushes, and interrupts it before it closes.

    An episode of T steps has T + 1 rows, one for each observation. A row also holds the step that led to its
    observation or, if `first_step` is 0, the step that was taken from it. Each episode has a slot until it is stored.
    Slot 0 stands for no episode, and its rows are dropped.

    A subclass holds `lock` while it calls `_begin`, `_append`, `_end` and `_cut_if_due`, in that order.
    """

    first_step = 1

    def __init__(self, run_writer: RunWriter, raggedness: Mapping[str, AgentRaggedness]) -> None:
        self.lock = threading.RLock()
        self._run_writer = run_writer
        self._raggedness = raggedness
        context = run_writer.write_context
        self._track_context = WriteContext(context.spill_file, can_refuse=False, warn=context.warn)
        self._columns: dict[tuple[str, str], Column] = collections.defaultdict(Column)
        self._size = self._ended_rows = 0
        self._row_slots = np.zeros(0, np.int32)
        self._row_times = np.zeros(0, np.int32)
        # By slot.
        self._table = np.zeros(1, EPISODE_ROW)
        self._table["episode"] = -1
        self._states = np.array([_STORED], np.uint8)
        self._moved_rows = np.zeros(1, np.int64)  # How many of the episode's rows are in `_moved`.
        self._moved: dict[int, EpisodeBuffer | None] = {}  # None for an episode whose values were refused.
        self._free_slots = np.zeros(0, np.intp)
        self._progress, self._progress_expiry = (0, 0, 0.0), 0.0
        run_writer.attach(self)

    def cut(self) -> None:
        """Pass every episode that has ended to the writer."""
        with self.lock:
            self._cut(move_open=False)

    def interrupt(self) -> None:
        """End every open episode as interrupted."""
        with self.lock:
            slots = np.flatnonzero(self._states == _OPEN)
            self._table["interrupted"][slots] = True
            self._states[slots] = _ENDED

    def progress(self) -> tuple[int, int, float]:
        """The finished episodes, the steps and the finished episodes' rewards that the writer has not counted."""
        with self.lock:
            if (start := time.monotonic()) >= self._progress_expiry:
                self._progress = self._count_progress()
                # Counting reads every row, and holds up the steps meanwhile.
                self._progress_expiry = start + _PROGRESS_PAUSE * (time.monotonic() - start)
            return self._progress

    def _count_progress(self) -> tuple[int, int, float]:
        slots = self._row_slots[: self._size]
        rows = np.bincount(slots, minlength=len(self._table)) + self._moved_rows
        live = (self._states == _OPEN) | (self._states == _ENDED)
        finished = (self._states == _ENDED) & (self._table["interrupted"] == 0)
        times = self._row_times[: self._size]
        last = 0 if self.first_step else (rows - 1)[slots]
        steps = np.flatnonzero(finished[slots] & (times != last))
        total = 0.0
        for agent in self._raggedness if len(steps) else ():
            rewards = self._columns[agent, "reward"].read(steps)
            total += float(rewards.sum() if isinstance(rewards, np.ndarray) else 0.0)
        for slot, moved in self._moved.items():
            if moved is not None and finished[slot]:
                total += sum(track.totals(track.complete_steps(), 1.0).total_reward for track in moved.tracks.values())
        return int(finished.sum()), int(np.maximum(rows[live] - 1, 0).sum()), total

    def _check(self, columns: ColumnRows) -> None:
        """Refuse values that a `Track` would refuse later, while nothing has changed yet."""
        self._run_writer.check_open()
        for (agent, name), rows in columns.items():
            if name == "outputs" and isinstance(rows, dict) and rows:
                check_outputs(agent, rows, self._run_writer.write_context)
            elif name == "reward" and isinstance(rows, np.ndarray) and rows.ndim > 1:
                check_shapes((agent, "reward_vector"), rows, self._run_writer.write_context)

    def _begin(self, numbers: np.ndarray, seeds: np.ndarray | None = None) -> np.ndarray:
        """The slots of new episodes, or 0 where the number is negative or replayed. `seeds` are integers or None."""
        recorded = np.flatnonzero((numbers >= 0) & ~self._run_writer.is_replayed(numbers))
        if len(recorded) > len(self._free_slots):
            capacity = len(self._table) + len(recorded)
            self._table, self._moved_rows = grown(self._table, capacity), grown(self._moved_rows, capacity)
            self._states = grown(self._states, capacity)
            self._free_slots = np.flatnonzero(self._states == _FREE)
        new, self._free_slots = self._free_slots[: len(recorded)], self._free_slots[len(recorded) :]
        self._table["episode"][new] = numbers[recorded]
        if seeds is not None:
            self._table["has_seed"][new] = known = np.not_equal(seeds[recorded], None)  # type: ignore[call-overload]
            self._table["seed"][new[known]] = seeds[recorded][known]
        self._states[new] = _OPEN
        slots = np.zeros(len(numbers), np.int32)
        slots[recorded] = new
        return slots

    def _append(self, *parts: NewRows) -> None:
        """Copy rows into the buffer: all of them or, after an exception, none."""
        start = self._size
        try:
            for slots, times, columns in parts:
                positions = slice(start, start := start + len(slots))
                self._row_slots, self._row_times = grown(self._row_slots, start), grown(self._row_times, start)
                self._row_slots[positions], self._row_times[positions] = slots, times
                for key, rows in columns.items():
                    if key[1] in _DICTS and not isinstance(rows, dict):
                        self._columns[key].write(positions, {})
                    self._columns[key].write(positions, rows)
            self._size = start
        except BaseException:
            self._keep(np.arange(self._size))
            raise

    def _end(self, slots: np.ndarray, rows: np.ndarray) -> None:
        """Mark episodes as ended, after their last rows and their flags are in. `rows` counts the rows of each."""
        recorded = slots > 0
        if recorded.any():
            self._states[slots[recorded]] = _ENDED
            self._ended_rows += int(rows[recorded].sum())
            self._run_writer.flush_later()

    def _set_flags(self, slots: np.ndarray, terminated: np.ndarray | bool, truncated: np.ndarray | bool) -> None:
        self._table["terminated"][slots], self._table["truncated"][slots] = terminated, truncated

    def _bytes(self) -> int:
        return self._size * _ROW_BYTES + sum([column.size(self._size) for column in self._columns.values()])

    def _cut_if_due(self) -> None:
        size = self._bytes()
        limit = BUFFER_BYTES // (_WIDE_BUFFER_SHARE if size > _WIDE_ROW_BYTES * self._size else 1)
        # A cut copies the rows that stay, so it waits until most rows will go.
        if size >= limit or (size >= CUT_BYTES and 3 * self._ended_rows >= 2 * self._size):
            self._cut(move_open=False)
            if 2 * self._bytes() >= limit:
                self._cut(move_open=True)

    def _cut(self, move_open: bool) -> None:
        """Store the episodes that have ended. With `move_open`, move the rows of the others to their tracks."""
        chosen = np.flatnonzero((self._states == _ENDED) | (move_open & (self._states == _OPEN)))
        with self._run_writer.guard.installed():
            try:
                if len(chosen):
                    self._store(chosen[self._table["episode"][chosen].argsort(kind="stable")])
            finally:
                self._drop_stored()

    def _store(self, slots: np.ndarray) -> None:
        """Store the episodes in these slots: together those that are whole and regular, and the others one by one."""
        row_slots, times = self._row_slots[: self._size], self._row_times[: self._size]
        counts = np.bincount(row_slots, minlength=len(self._table))[slots]
        starts = counts.cumsum() - counts
        # A row's place in `order` is its episode's start plus its time. Rows of other episodes all go to a spare place.
        offsets = np.full(len(self._table), -(1 << 31), np.int32)
        offsets[slots] = starts - self._moved_rows[slots]
        places = offsets[row_slots]
        places += times
        order = np.empty(counts.sum() + 1, np.int32)
        order[np.maximum(places, -1, out=places)] = np.arange(self._size, dtype=np.int32)

        table = self._table[slots]
        table["length"] = counts - 1
        for flag in ("terminated", "truncated"):
            table[flag] &= table["interrupted"] == 0
        whole = (self._states[slots] == _ENDED) & (self._moved_rows[slots] == 0)
        self._states[slots[whole & (counts < 2)]] = _STORED  # An episode that never took a step is dropped.
        separate = ~whole
        whole &= counts > 1
        if any(ragged != (None, None) for ragged in self._raggedness.values()):
            separate |= whole
        elif len(together := np.flatnonzero(whole)):
            episodes = Episodes(table[together], order, starts[together], self.first_step)
            separate[together[self._store_together(episodes, slots[together], places >= 0)]] = True

        for slot, start, count in np.column_stack([slots, starts, counts])[separate].tolist():
            self._store_separately(slot, order[start : start + count])

    def _store_together(self, episodes: Episodes, slots: np.ndarray, chosen_rows: np.ndarray) -> np.ndarray:
        """Store the regular episodes, a layout at a time, and return the positions of the others."""
        resets, steps = np.zeros_like(chosen_rows), chosen_rows.copy()
        resets[episodes.order[episodes.starts]] = True
        steps[episodes.order[episodes.starts + (0 if self.first_step else episodes.table["length"])]] = False
        used = collections.defaultdict(lambda: steps, observation=chosen_rows, frame=chosen_rows, reset_info=resets)
        groups, irregular = group_by_layout(self._columns, episodes, used)
        piece_rows = max(1, CUT_BYTES // 2 * self._size // self._bytes())
        for group in groups:
            pieces = episodes.table["length"][group].cumsum() // piece_rows
            for piece in np.split(group, np.flatnonzero(np.diff(pieces)) + 1):
                batch = cut(self._columns, list(self._raggedness), episodes.some(piece), self._run_writer.run["gamma"])
                self._run_writer.add_batch(batch)
                self._states[slots[piece]] = _STORED
                self._run_writer.flush_if_full()
        return irregular

    def _store_separately(self, slot: int, index: np.ndarray) -> None:
        """Move an episode's rows to its tracks, and store it if it has ended."""
        entry, ended = self._table[slot], self._states[slot] == _ENDED
        if slot not in self._moved:
            seed = int(entry["seed"]) if entry["has_seed"] else None
            self._moved[slot] = new = EpisodeBuffer(int(entry["episode"]), seed, self._track_context)
            for agent, raggedness in self._raggedness.items():
                new.track(agent, raggedness)
        buffer, self._moved[slot] = self._moved[slot], None  # Until the rows are in, its columns do not line up.
        moved_before = int(self._moved_rows[slot])
        self._moved_rows[slot] += len(index)
        self._row_slots[index] = 0
        if ended:
            self._states[slot] = _STORED
            del self._moved[slot]
        if buffer is None:
            return
        try:
            with self._run_writer.writing():
                self._move(buffer, index, moved_before, ended)
            if not ended:
                self._moved[slot] = buffer
                return
            for track in buffer.tracks.values():
                track.terminated = bool(entry["terminated"] and not entry["interrupted"])
                track.truncated = bool(entry["truncated"] and not entry["interrupted"])
            self._run_writer.take(buffer, bool(entry["interrupted"]))
        except Error as error:  # Such as past a limit of the format. There is no call left to refuse.
            self._run_writer.write_context.warn(f"episode {buffer.number} is left out: {error}")

    def _move(self, buffer: EpisodeBuffer, index: np.ndarray, moved_before: int, ended: bool) -> None:
        """Append the rows at `index` to an episode's tracks, which have `moved_before` rows already."""
        if not len(index):
            return
        steps = index[int(not moved_before) :] if self.first_step else index[: len(index) - int(ended)]
        for agent in self._raggedness:
            track, columns = buffer.tracks[agent], self._columns
            if not moved_before:
                track.extend_reset(columns[agent, "reset_info"].read(index[:1]))
            track.extend_observations(columns[agent, "observation"].read(index), len(index))
            if len(steps):
                action, reward, info, outputs = (columns[agent, name].read(steps) for name in STEP_COLUMNS)
                track.extend_steps(len(steps), action, reward, info, outputs)
        buffer.length += len(steps)
        try:
            buffer.extend_frames(self._columns["", "frame"].read(index), len(index), moved_before)
        except Error as error:
            buffer.frames = None
            self._track_context.warn(f"the frames of episode {buffer.number} are left out: {error}")

    def _drop_stored(self) -> None:
        """Free the rows and the slots of the episodes that have been stored."""
        stored = self._states == _STORED
        kept = np.flatnonzero(~stored[self._row_slots[: self._size]])
        if len(kept) < self._size:
            self._keep(kept)
        stored[0] = False
        self._table[stored], self._moved_rows[stored], self._states[stored] = np.zeros((), EPISODE_ROW), 0, _FREE
        self._free_slots = np.flatnonzero(self._states == _FREE)
        self._ended_rows, self._progress_expiry = 0, 0.0

    def _keep(self, rows: np.ndarray) -> None:
        for column in self._columns.values():
            column.keep(rows)
        self._row_slots[: len(rows)], self._row_times[: len(rows)] = self._row_slots[rows], self._row_times[rows]
        self._size = len(rows)
