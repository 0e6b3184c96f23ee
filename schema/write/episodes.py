"""From what happened to N sub-environments on each tick, to the episodes that they played. All of it is pure."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ..trees import Array

# When an ended sub-environment starts again: within the step that ended it, in the following step, or only on request.
Autoreset: TypeAlias = Literal["same_step", "next_step", "disabled"]

# What can happen to a sub-environment on one tick. It first steps, then ends, and then starts.
STEP, TERMINATED, TRUNCATED, START = 1, 2, 4, 8
STOP = 16  # Its episode is interrupted.
PARTIAL = 32  # Its episode was not seen from the start, so it counts as interrupted however it ends.
SEEDED = 64  # It starts from a known seed.
DONE = TERMINATED | TRUNCATED


def after_step(mode: Autoreset, waiting: Array, done: Array) -> tuple[Array, Array]:
    """Which sub-environments a step has reset, and which now await a reset. The flags may lie on any device.

    Under next-step autoreset, the call after an end is a reset, whatever flags it returns.
    """
    if mode == "same_step":
        return done, waiting
    return (waiting, done & ~waiting) if mode == "next_step" else (done & ~done, done | waiting)


def with_autoreset(events: np.ndarray, mode: Autoreset, waiting: np.ndarray) -> np.ndarray:
    """Add the simulator's own resets to `events` [T, N], in place. Returns who then awaits a reset."""
    done = events & DONE != 0
    if mode != "next_step":
        events |= after_step(mode, waiting, done)[0] * np.uint8(START)
        return waiting
    starts, is_moved = np.zeros(events.shape, bool), events & (START | STOP) != 0
    for tick, is_step in enumerate((events[:, 0] & STEP).tolist()):
        if is_step:
            starts[tick], waiting = after_step(mode, waiting, done[tick])
        else:
            waiting = waiting & ~is_moved[tick]
    np.putmask(events, starts, START)
    return waiting


class Spans(NamedTuple):
    """The episodes in a block of T ticks, by sub-environment and then by start.

    Attributes:
        lanes: Each one's sub-environment.
        starts: The tick that starts it, or -1 for the one that each sub-environment was in before the block.
        ends: The tick that ends it, or T if it goes on.
        endings: The events of that tick.
    """

    lanes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    endings: np.ndarray

    def ticks(self, role: str) -> tuple[np.ndarray, np.ndarray]:
        """The first tick whose rows of this role each episode takes, and the tick after the last."""
        if role == "started":
            return self.starts, self.starts + 1
        if role == "after":
            return self.starts, self.ends + (self.endings & START == 0)
        has_step, is_done = self.endings & STEP != 0, self.endings & DONE != 0
        takes_last = {"before": True, "step": has_step, "going": has_step & ~is_done, "done": has_step & is_done}[role]
        return self.ends if role == "done" else self.starts + 1, self.ends + takes_last


def spans_of(events: np.ndarray) -> Spans:
    """From the events [T, N]."""
    by_lane = np.empty((events.shape[1], len(events) + 2), np.uint8)
    by_lane[:, 0], by_lane[:, 1:-1], by_lane[:, -1] = START, events.T, STOP
    edges = np.flatnonzero(by_lane & (DONE | START | STOP) != 0)
    firsts = np.flatnonzero(by_lane.take(edges) & START != 0)
    lanes, starts = np.divmod(edges[firsts], by_lane.shape[1])
    lasts = edges[firsts + 1]
    return Spans(lanes, starts - 1, starts - 1 + lasts - edges[firsts], by_lane.take(lasts))
