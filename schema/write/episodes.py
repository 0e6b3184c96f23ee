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
    done, starts = events & DONE != 0, np.zeros(events.shape, bool)
    is_step, is_moved = (events[:, 0] & STEP).tolist(), events & (START | STOP) != 0
    for tick in range(len(events)) if mode == "next_step" else ():
        starts[tick], waiting = (
            after_step(mode, waiting, done[tick]) if is_step[tick] else (False, waiting & ~is_moved[tick])
        )
    if mode == "next_step":
        np.putmask(events, starts, START)
    else:
        events |= after_step(mode, waiting, done)[0] * np.uint8(START)
    return waiting


class Spans(NamedTuple):
    """The episodes of a block of T ticks. The first N were under way before it, and the others are in order of start.

    Attributes:
        episode_at: [T + 1, N]. Row t has the episode that takes the step of tick t, and row t + 1 the one after it.
        starts: For each episode but the first N, the cell of the flattened block that starts it.
        ends: For each episode, the cell on which it ends, or T * N if it goes on.
    """

    episode_at: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def spans_of(events: np.ndarray) -> Spans:
    ticks, lanes = events.shape
    starts = np.flatnonzero(events & START != 0)
    index = np.zeros((ticks + 1, lanes), np.intp)
    index[0] = np.arange(lanes)
    index.reshape(-1)[starts + lanes] = np.arange(lanes, lanes + len(starts))
    if ticks > lanes:
        np.maximum.accumulate(index, axis=0, out=index)
    for tick in range(ticks) if ticks <= lanes else ():  # NumPy's own loop is slow when N is large.
        np.maximum(index[tick], index[tick + 1], out=index[tick + 1])
    endings = np.flatnonzero(events & (DONE | START | STOP) != 0)
    ends = np.full(lanes + len(starts), events.size)
    np.minimum.at(ends, index.take(endings), endings)
    return Spans(index, starts, ends)
