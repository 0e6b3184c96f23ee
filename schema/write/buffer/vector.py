"""The buffer of a simulator that steps N sub-environments as one array."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ...errors import Error
from ..raggedness import AgentRaggedness
from ..run_writer import RunWriter
from .batch_reader import BatchReader
from .batches import Rows, Sparse, partial, take
from .cut import STEP_COLUMNS
from .small_steps import SmallSteps
from .step_buffer import ColumnRows, NewRows
from .sub_envs import SubEnvBuffer, ends_under_next_step, running

Autoreset = Literal["same_step", "next_step", "disabled"]


class VectorBuffer(SubEnvBuffer):
    """Takes what a simulator's `reset` and `step` returned, and stores the episodes in it.

    A value has a row for each of `num_envs`. It is an array, a dict or tuple of values, a list of rows, `Sparse` or
    None. With named agents in `raggedness`, it is a dict of such values by agent, except for the end flags and the
    frame. Each call copies at once, and changes nothing if it refuses a value.

    Episodes are numbered as they start. With `numbers`, sub-environment j records `numbers[j::N]` and then no more.
    Frames are kept for the episodes whose numbers are below `with_frames`.
    """

    def __init__(
        self,
        run_writer: RunWriter,
        num_envs: int,
        autoreset: Autoreset,
        *,
        numbers: Sequence[int] | None = None,
        with_frames: int = 0,
        raggedness: Mapping[str, AgentRaggedness],
    ) -> None:
        super().__init__(run_writer, num_envs, raggedness)
        self._autoreset = autoreset
        self._with_frames = with_frames
        # The last is for the sub-environments that have none left.
        self._numbers = None if numbers is None else np.r_[np.asarray(numbers, np.int64), -1]
        self._next_places = np.arange(num_envs)  # In `_numbers`.
        self._next_number = 0
        self._small_steps = SmallSteps(num_envs)

    @property
    def numbers(self) -> np.ndarray:
        """The episode that each sub-environment is recording, or -1."""
        self._catch_up()
        return self._table["episode"][self._slots]

    @property
    def ended(self) -> np.ndarray:
        """Whose episode ended on the latest step, and awaits its reset."""
        self._catch_up()
        return self._ended

    def next_numbers(self) -> np.ndarray:
        """Which of `numbers` each sub-environment will start next, or -1."""
        assert self._numbers is not None
        self._catch_up()
        return self._numbers.take(self._next_places, mode="clip")

    def reset(self, observation: Any, info: Any, *, rows: Any, seeds: Sequence[int | None] | None, frame: Any) -> None:
        """Begin an episode in each sub-environment that `rows` marks, and interrupt the one that it was in."""
        reader = self._reader(())
        starts = np.arange(self.num_envs) if rows is None else np.flatnonzero(reader.flags("rows", rows))
        if not len(starts):
            return
        columns: ColumnRows = {("", "frame"): reader.rows("frame", frame, starts)}
        for agent in self._raggedness:
            columns[agent, "observation"] = reader.rows("observation", _of(agent, observation), starts)
            columns[agent, "reset_info"] = reader.infos("reset_info", _of(agent, info), starts)
        self._check(columns)
        with self.lock:
            self._catch_up()
            old_slots, old_times = self._slots[starts], self._times[starts]
            numbers = np.where(old_times == 0, self.numbers[starts], -1)  # No step has used these numbers.
            numbers[numbers < 0] = self._take_numbers(starts[numbers < 0], 1)
            slots = self._begin(numbers, None if seeds is None else np.array(seeds, object)[starts])
            self._append(NewRows(slots, np.zeros_like(slots), self._framed(columns, slots)))
            self._table["interrupted"][old_slots] = True
            self._end(old_slots, old_times + 1)
            self._slots[starts], self._times[starts], self._ended[starts] = slots, 0, False
            self._cut_if_due()

    def step(
        self, action: Any, reward: Any, terminated: Any, truncated: Any, observation: Any, info: Any = None, **more: Any
    ) -> None:
        """Add one step, whose values are `[N, ...]`. `more` is as for `steps`."""
        # The observation comes first: if it is too large to gather, nothing is copied in vain.
        step = {"observation": observation, "action": action, "reward": reward, "info": info, **more}
        step["terminated"], step["truncated"] = terminated, truncated
        small = self._small_steps
        layout, arrays = small.read(step)
        with self.lock:
            if not small.accepts(layout):
                self._catch_up()
                self._add(self._reader(()), **step)
                small.accept(layout, arrays)
                self._after_steps()
                return
            self._run_writer.check_open()
            if small and (small.layout != layout or small.is_full):
                self._catch_up()
                self._after_steps()
            small.add(layout, arrays)
            self._run_writer.flush_later()  # The step may have ended an episode.

    def steps(
        self, action: Any, reward: Any, terminated: Any, truncated: Any, observation: Any, info: Any = None, **more: Any
    ) -> None:
        """Add a block of steps, whose values are `[T, N, ...]`. `observation` and `info` are what each step returned.

        `more` may have `outputs` and `frame`, and under same-step autoreset `final_observation` and
        `final_info`, which are read where an episode ends. Without `final_info`, `info` stays with the last step.
        """
        if steps := len(terminated):
            with self.lock:
                self._catch_up()
                self._add(self._reader((steps,)), action, reward, terminated, truncated, observation, info, **more)
                self._after_steps()

    def cut(self) -> None:
        with self.lock:
            self._catch_up()
            super().cut()

    def truncate(self, rows: Any) -> None:
        """End the episodes of the sub-environments that `rows` marks, as truncated."""
        with self.lock:
            self._catch_up()
            ending = np.flatnonzero(self._reader(()).flags("rows", rows))
            self._set_flags(self._slots[ending], False, True)
            self._end(self._slots[ending], self._times[ending] + 1)
            self._slots[ending] = 0

    def interrupt(self, rows: Any = None) -> None:
        """Interrupt the episodes of the sub-environments that `rows` marks, or all. They resume at their next reset."""
        with self.lock:
            self._catch_up()
            if rows is None:
                self._slots[:], self._ended[:] = 0, False
                super().interrupt()
            else:
                stopped = np.flatnonzero(self._reader(()).flags("rows", rows))
                self._table["interrupted"][self._slots[stopped]] = True
                self._end(self._slots[stopped], self._times[stopped] + 1)
                self._slots[stopped], self._ended[stopped] = 0, False

    def _count_progress(self) -> tuple[int, int, float]:
        self._catch_up()
        return super()._count_progress()

    def _catch_up(self) -> None:
        """Add the steps that wait in `_small_steps`."""
        with self.lock:
            if steps := len(self._small_steps):
                with self._run_writer.guard.installed():
                    try:
                        self._add(self._reader((steps,)), **self._small_steps.take())
                    except BaseException:  # Later steps must not continue episodes that lack these.
                        self.interrupt()
                        raise

    def _after_steps(self) -> None:
        self._cut_if_due()
        if self._numbers is not None and self._slots[longest := (self._times * (self._slots > 0)).argmax()]:
            self._run_writer.hint_if_endless(self._table["episode"][self._slots[longest]], self._times[longest])

    def _reader(self, steps: tuple[int, ...]) -> BatchReader:
        return BatchReader((*steps, self.num_envs), self._run_writer.write_context.warn_left_out)

    def _add(
        self,
        reader: BatchReader,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        observation: Any,
        info: Any,
        *,
        outputs: Any = None,
        frame: Any = None,
        final_observation: Any = None,
        final_info: Any = None,
    ) -> None:
        terminated, truncated = reader.flags("terminated", terminated), reader.flags("truncated", truncated)
        done = (terminated | truncated).reshape(-1, self.num_envs)
        columns: ColumnRows = {("", "frame"): reader.rows("frame", frame)}
        for agent in self._raggedness:
            columns[agent, "observation"] = reader.rows("observation", _of(agent, observation))
            columns[agent, "action"] = reader.rows("action", _of(agent, action))
            columns[agent, "reward"] = reader.rewards(_of(agent, reward))
            columns[agent, "info"] = reader.infos("info", _of(agent, info))
            columns[agent, "outputs"] = reader.outputs(_of(agent, outputs))
        self._check(columns)

        waiting, starts, ends = self._boundaries(done)
        last_steps = None
        if self._autoreset == "same_step" and len(ends):
            last_steps = self._last_steps(reader, columns, ends, final_observation, final_info)
        resets = done if self._autoreset == "same_step" else waiting[:-1]
        for agent in self._raggedness if len(starts) else ():
            infos = None if last_steps is not None and final_info is None else columns[agent, "info"]
            columns[agent, "reset_info"] = _only(infos, resets.reshape(-1), starts)

        new_slots = starts.astype(np.int32)
        if len(starts):
            new_slots = self._begin(self._take_numbers(starts, len(done)))
        placement = self._place(starts, new_slots, len(done))
        slots, times = placement.rows()
        if self._autoreset == "disabled":
            slots = slots * ~waiting[:-1].reshape(-1)
        end_slots, end_times = placement.before(ends)
        parts = [NewRows(slots, times, self._framed(columns, slots))]
        if last_steps is not None:
            parts.append(NewRows(end_slots, end_times + 1, last_steps))
        self._append(*parts)
        if len(ends):
            self._set_flags(end_slots, terminated[ends], truncated[ends])
            self._end(end_slots, end_times + 2)
        self._ended = waiting[-1].copy()
        self._slots, self._times = placement.slots[-1] * ~self._ended, placement.times[-1].copy()

    def _boundaries(self, done: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From a block's end flags [T, N]: `waiting`, and the flattened block's rows where episodes start and end.

        `waiting` [T + 1, N] marks the rows whose sub-environment had ended before them, and then those that have ended
        after the block. Under same-step autoreset none ever waits, and it has only that last row.
        """
        if self._autoreset == "same_step":
            ends = np.flatnonzero(done)
            return np.zeros((1, self.num_envs), bool), ends, ends
        if self._autoreset == "next_step":
            waiting = ends_under_next_step(done, self._ended)
            return waiting, np.flatnonzero(waiting[:-1]), np.flatnonzero(waiting[1:])
        waiting = running(np.logical_or, np.concatenate([self._ended[None], done]))
        return waiting, np.zeros(0, np.intp), np.flatnonzero(done & ~waiting[:-1])

    def _last_steps(
        self, reader: BatchReader, columns: ColumnRows, ends: np.ndarray, final_observation: Any, final_info: Any
    ) -> ColumnRows:
        """Under same-step autoreset, the steps that end episodes. Their rows in the block start the next ones."""
        last: ColumnRows = {}
        for agent in self._raggedness:
            for name in STEP_COLUMNS:
                last[agent, name] = take(columns[agent, name], ends)
            last[agent, "observation"] = reader.rows("observation", _of(agent, final_observation), ends)
            if final_info is not None:
                last[agent, "info"] = reader.infos("info", _of(agent, final_info), ends)
        return last

    def _take_numbers(self, starts: np.ndarray, steps: int) -> np.ndarray:
        """The numbers of the episodes that start on these rows of a flattened block."""
        if self._numbers is None:
            self._next_number += len(starts)
            return np.arange(self._next_number - len(starts), self._next_number)
        width = self.num_envs
        places = np.zeros((steps + 1, width), np.intp)
        places[0] = self._next_places
        places.put(starts + width, width)
        self._next_places = running(np.add, places)[-1].copy()
        return self._numbers.take(places.take(starts), mode="clip")

    def _framed(self, columns: ColumnRows, slots: np.ndarray) -> ColumnRows:
        """The columns, with frames only on the rows of episodes that keep them."""
        if columns["", "frame"] is not None:
            kept = (slots > 0) & (self._table["episode"][slots] < self._with_frames)
            columns["", "frame"] = _only(columns["", "frame"], kept, np.flatnonzero(kept))
        return columns


def _only(rows: Rows, mask: np.ndarray, index: np.ndarray) -> Rows:
    """The rows, absent except where `mask` is set, which is at `index`."""
    return None if rows is None or (isinstance(rows, dict) and not rows) else partial(take(rows, index), mask)


def _of(agent: str, value: Any) -> Any:
    """One agent's part of a value."""
    if not agent or value is None:
        return value
    if isinstance(value, Sparse):
        return Sparse(_of(agent, value.values), value.present)
    if not isinstance(value, Mapping):
        raise Error(f"with several agents, each value is a dict by agent, not {value!r:.80}.")
    return value.get(agent)
