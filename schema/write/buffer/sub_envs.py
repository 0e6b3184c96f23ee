"""What the buffers of N sub-environments share: which episode each of them is in, on each step of a block."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..raggedness import AgentRaggedness
from ..run_writer import RunWriter
from .step_buffer import StepBuffer


class Placement(NamedTuple):
    """The slot and time of each row in a block of T steps, as `[T + 1, N]`: first comes the step before the block."""

    slots: np.ndarray
    times: np.ndarray

    def before(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots and times one step before these rows of the flattened block."""
        return self.slots.take(rows), self.times.take(rows)

    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The slots and times of the flattened block."""
        return self.slots[1:].reshape(-1), self.times[1:].reshape(-1)


class SubEnvBuffer(StepBuffer):
    """A buffer that knows the episode that each sub-environment is in."""

    def __init__(self, run_writer: RunWriter, num_envs: int, raggedness: Mapping[str, AgentRaggedness]) -> None:
        super().__init__(run_writer, raggedness)
        self.num_envs = num_envs
        self._ended = np.zeros(num_envs, bool)  # Whose episode ended on the latest step, and awaits its reset.
        self._slots = np.zeros(num_envs, np.int32)
        self._times = np.zeros(num_envs, np.int32)  # Of each one's latest row.

    def _place(self, starts: np.ndarray, new_slots: np.ndarray, steps: int) -> Placement:
        """Place a block in which new episodes start on the rows `starts` of the flattened block."""
        width = self.num_envs
        if steps == 1:
            placement = Placement(np.array([self._slots, self._slots]), np.array([self._times, self._times + 1]))
            placement.slots[1, starts], placement.times[1, starts] = new_slots, 0
            return placement
        # Each row points at its episode among the current ones and then the new ones, so later episodes are larger.
        episodes = np.zeros((steps + 1, width), np.intp)
        episodes[0] = np.arange(width)
        episodes.put(starts + width, np.arange(width, width + len(starts)))
        running(np.maximum, episodes)
        origins = np.concatenate([-self._times, starts // width + 1], dtype=np.int32)
        times = np.arange(steps + 1, dtype=np.int32)[:, None] - origins.take(episodes)
        return Placement(np.concatenate([self._slots, new_slots]).take(episodes), times)


def running(combine: np.ufunc, block: np.ndarray) -> np.ndarray:
    """Accumulate a `[T, N]` block along T, in place. NumPy's own loop is slow when N is large."""
    if len(block) > block.shape[1]:
        return combine.accumulate(block, axis=0, out=block)
    for step in range(1, len(block)):
        combine(block[step - 1], block[step], out=block[step])
    return block


def ends_under_next_step(done: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Where episodes end, as `[T + 1, N]` with `ended` first. The row after an end is no step, whatever its flags."""
    ends = np.concatenate([ended[None], done])
    if (ends[1:] & ends[:-1]).any():
        steps = np.arange(1, len(ends) + 1)[:, None]
        ends &= (steps - running(np.maximum, steps * ~ends)) % 2 == 1
    return ends
