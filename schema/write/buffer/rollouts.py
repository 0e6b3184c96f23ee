"""The buffer of `Writer.add_rollout`, whose rows each hold an observation and the step that was taken from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import Error
from ..run_writer import RunWriter
from . import step_buffer
from .batch_reader import BatchReader
from .batches import Rows, partial, size_of, take
from .step_buffer import ColumnRows, NewRows
from .sub_envs import SubEnvBuffer, ends_under_next_step


def rollout_shape(terminated: Any) -> tuple[int, int]:
    """T and N."""
    try:
        shape = tuple(terminated.shape if hasattr(terminated, "shape") else np.shape(terminated))
    except ValueError:
        shape = ()
    if len(shape) < 2 or not shape[1]:
        raise Error(
            f"'terminated' has the shape {shape}, but a rollout's arrays are [T, N, ...]: steps, then "
            "sub-environments. For one environment, add an axis with x[:, None]."
        )
    return shape[0], shape[1]


class RolloutBuffer(SubEnvBuffer):
    """Takes blocks of `[T, N, ...]` arrays. Episodes carry over from one block to the next."""

    first_step = 0

    def __init__(self, run_writer: RunWriter, num_envs: int, autoreset: str, mid_episode: bool) -> None:
        if autoreset not in ("same_step", "next_step"):
            raise Error(
                f"a rollout's autoreset must be 'same_step' or 'next_step', not {autoreset!r:.60}. "
                "If you reset by hand, give the reset's observation on the row after an end, as 'same_step' does."
            )
        super().__init__(run_writer, num_envs, {"": (None, None)})
        self.started = self._with_rewards = False
        self.autoreset = autoreset
        self._mid_episode = mid_episode
        self._starting = np.ones(num_envs, bool)  # Whose next row starts an episode.

    def add(self, steps: int, values: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """Add a block, given the arguments of `add_rollout` by name. A refusal changes nothing."""
        width = self.num_envs
        reader = BatchReader((steps, width), self._run_writer.write_context.warn_left_out)
        terminated, truncated = (reader.flags(name, values[name]) for name in ("terminated", "truncated"))
        columns: ColumnRows = {
            ("", name): reader.rows(name, values[name]) for name in ("observation", "action", "frame")
        }
        with_rewards = values["reward"] is not None
        if self.started and with_rewards != self._with_rewards:
            raise Error(
                "some of these rollouts have rewards, and others have reward=None. Episodes carry over, so use "
                "another writer."
            )
        columns["", "reward"] = reader.rewards(values["reward"]) if with_rewards else None
        columns["", "info"] = reader.infos("info", values["info"])
        columns["", "outputs"] = reader.outputs(outputs)
        finals = None
        if self.autoreset == "next_step" and values["final_observation"] is not None:
            raise Error(
                "under autoreset='next_step' the row after an end is the final one. Leave out final_observation."
            )
        if (done := terminated | truncated).any():
            finals = partial(reader.rows("final_observation", values["final_observation"], np.flatnonzero(done)), done)
        with self._run_writer.write_context.restored_on_error():
            self._check(columns)
        # A piece at a time, so that the buffer does not grow with the block.
        piece = width * max(1, step_buffer.CUT_BYTES * steps // (size_of(columns) + 16 * reader.count))
        with self.lock, self._run_writer.guard.installed():
            self.started, self._with_rewards = True, with_rewards
            try:
                for start in range(0, reader.count, piece):
                    rows = slice(start, start + piece)
                    some = {key: take(column, rows) for key, column in columns.items()}
                    self._add(some, terminated[rows], truncated[rows], take(finals, rows))
            except BaseException:  # Later blocks must not continue or start episodes that lack the rest of this one.
                self.interrupt()
                self._starting[:] = self._ended[:] = False
                raise

    def interrupt(self) -> None:
        """End every open episode with an absent observation, since the one after its last step never came."""
        with self.lock:
            if len(open_envs := np.flatnonzero(self._slots)):
                slots, times = self._slots[open_envs], self._times[open_envs]
                self._append(NewRows(slots, times + 1, {}))
                self._slots[:] = 0
                self._end(slots[self._ended[open_envs]], times[self._ended[open_envs]] + 2)
            super().interrupt()

    def _add(self, columns: ColumnRows, terminated: np.ndarray, truncated: np.ndarray, finals: Rows) -> None:
        width = self.num_envs
        done = (terminated | truncated).reshape(-1, width)
        # An episode closes on the row that holds its last step or, under next-step autoreset, on the row after.
        closing, ended = done, self._ended
        if self.autoreset == "next_step":
            waiting = ends_under_next_step(done, self._ended)
            done, closing, ended = waiting[1:], waiting[:-1], waiting[-1].copy()
        starts = np.flatnonzero(np.concatenate([self._starting[None], closing[:-1]]))
        ends, closes = np.flatnonzero(done), np.flatnonzero(closing)
        new_slots = self._begin(self._run_writer.take_numbers(len(starts)))
        if self._mid_episode:
            self._table["interrupted"][new_slots[:width]], self._mid_episode = True, False
        placement = self._place(starts, new_slots, len(done))
        slots, times = placement.rows()
        parts = [NewRows(slots, times, {**columns, ("", "reset_info"): None})]
        if self.autoreset == "same_step" and len(ends):
            parts.append(NewRows(slots[ends], times[ends] + 1, {("", "observation"): take(finals, ends)}))
        self._append(*parts)
        self._set_flags(slots[ends], terminated[ends], truncated[ends])
        self._starting, self._ended = closing[-1].copy(), ended
        self._slots, self._times = placement.slots[-1] * ~self._starting, placement.times[-1].copy()
        self._end(slots[closes], times[closes] + 2)
        self._cut_if_due()
