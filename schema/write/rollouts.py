"""`Writer.add_rollout`: blocks of T steps by N sub-environments, whose rows hold the observation before each step."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import Error
from ..trees import Tree, leaves_of, map_leaves, tuple_like
from ..values import to_numpy
from .episodes import DONE, PARTIAL, START, STEP, STOP, TERMINATED, TRUNCATED, after_step
from .flatten import Sparse, rows_of
from .log import MAX_BLOCK_BYTES, Batch
from .run_writer import RunWriter
from .signature import Field
from .vector_log import EVENTS

_BEFORE_THE_STEP = ("observation", "frame")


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


class Rollouts:
    """Episodes carry over from one block to the next. To the log, each ends on the row with its last observation."""

    def __init__(self, writer: RunWriter, num_envs: int, autoreset: str, mid_episode: bool) -> None:
        if autoreset not in ("same_step", "next_step"):
            raise Error(
                f"a rollout's autoreset must be 'same_step' or 'next_step', not {autoreset!r:.60}. "
                "If you reset by hand, give the reset's observation on the row after an end, as 'same_step' does."
            )
        self.num_envs, self.autoreset = num_envs, autoreset
        self.started = self._with_rewards = False
        self._writer, self._mid_episode = writer, mid_episode
        self._log = writer.vector_log(num_envs, "same_step")
        self._ends = np.zeros(num_envs, np.uint8)  # Under next-step autoreset, how the last row ended its episodes.

    def add(self, steps: int, values: Mapping[str, Tree], terminated: Any, truncated: Any, final: Tree) -> None:
        """Add a block, given its columns by name. A refusal changes nothing."""
        shape = steps, self.num_envs
        if self.started and (values["reward"] is not None) != self._with_rewards:
            raise Error(
                "some of these rollouts have rewards, and others have reward=None. Episodes carry over, so use "
                "another writer."
            )
        if self.autoreset == "next_step" and final is not None:
            raise Error(
                "under autoreset='next_step' the row after an end is the final one. Leave out final_observation."
            )
        ends = _flags("terminated", terminated, shape) * np.uint8(TERMINATED)
        events, last_ends = self._events(ends | _flags("truncated", truncated, shape) * np.uint8(TRUNCATED))
        columns = {
            Field("", name, "before" if name in _BEFORE_THE_STEP else "step"): _joined(name, column, shape)
            for name, column in values.items()
            if name != "reward" or column is not None
        }
        if self.autoreset == "same_step" and (done := (events & DONE != 0).reshape(-1)).any():
            columns[Field("", "observation", "done")] = Sparse(_joined("final_observation", final, shape), done)
            columns[Field("", "frame", "done")] = None
        if not self.started:
            events[0] |= self._mid_episode * np.uint8(PARTIAL)
        columns[EVENTS] = events.reshape(-1)
        # A piece at a time, so that what the log copies does not grow with the block.
        leaves = leaves_of(tuple(columns.values()))
        sizes = [getattr(leaf.values if isinstance(leaf, Sparse) else leaf, "nbytes", 0) for leaf in leaves]
        piece = max(1, steps * (MAX_BLOCK_BYTES // 4) // (sum(sizes) + 8 * events.size))
        pieces = [(start, min(steps, start + piece)) for start in range(0, steps, piece)]
        if len(pieces) > 1:  # Each is checked before any is added.
            for start, stop in pieces:
                self._prepared(columns, start, stop)
        for start, stop in pieces:
            batches = self._prepared(columns, start, stop)
            try:
                self._log.commit(batches)
                if not self.started:
                    self._writer.before_close.append(self._close)
                self.started, self._with_rewards = True, values["reward"] is not None
            except BaseException:  # Later blocks must not continue episodes that lack the rest of this one.
                self._close(ended=False)
                raise
        self._ends = last_ends

    def _prepared(self, columns: Mapping[Field, Tree], start: int, stop: int) -> list[Batch]:
        def cut(leaf: Any) -> Any:
            rows = slice(start * self.num_envs, stop * self.num_envs)
            return Sparse(map_leaves(cut, leaf.values), leaf.present[rows]) if isinstance(leaf, Sparse) else leaf[rows]

        first = [] if self.started else self._log.prepare({EVENTS: np.full(self.num_envs, START, np.uint8)})
        some = {field: map_leaves(cut, column) for field, column in columns.items()}
        return first + self._log.prepare(some, stop - start, ahead=not self.started)

    def _events(self, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's events, and the endings that still await their final observations."""
        if self.autoreset == "same_step":
            return ends | STEP, self._ends
        before = np.concatenate([self._ends[None], ends])
        for tick in range(len(ends)):
            before[tick + 1] *= after_step("next_step", before[tick] != 0, ends[tick] != 0)[1]
        return np.where(before[:-1], before[:-1], STEP).astype(np.uint8), before[-1]

    def _close(self, ended: bool = True) -> None:
        """End every open episode with an absent observation, since the one after its last step never came."""
        events = np.where(self._ends * ended, self._ends, STOP).astype(np.uint8)
        self._ends = np.zeros_like(self._ends)
        self._log.add({Field("", "observation", "before"): None, Field("", "frame", "before"): None, EVENTS: events})
        self._log.interrupt()


def _flags(name: str, value: Any, shape: tuple[int, int]) -> np.ndarray:
    flags = to_numpy(value)
    if flags.dtype.kind not in "biuf" or flags.shape[:2] != shape or flags.size != shape[0] * shape[1]:
        raise Error(f"{name!r} must be flags of shape {shape}, not {flags.dtype} of shape {flags.shape}.")
    return flags.reshape(shape) != 0


def _joined(name: str, column: Tree, shape: tuple[int, int], parents: tuple[int, ...] = ()) -> Tree:
    """A column of [T, N] rows as one of T * N. A list has an item for each step."""
    why = "a row for each step and sub-environment"
    if column is None:
        return None
    if id(column) in parents:
        return [column] * (shape[0] * shape[1])
    if isinstance(column, Mapping | tuple):
        fields = column.items() if isinstance(column, Mapping) else enumerate(column)
        inside = (*parents, id(column))
        parts = {key: _joined(f"{name}.{key}".removeprefix("outputs."), part, shape, inside) for key, part in fields}
        return parts if isinstance(column, Mapping) else tuple_like(column, parts.values())
    if isinstance(column, list) and len(column) == shape[0]:
        if all(hasattr(step, "__array__") and not isinstance(step, np.ma.MaskedArray | Mapping) for step in column):
            steps = list(map(to_numpy, column))
            if len({(step.dtype, step.shape) for step in steps}) == 1:
                return _joined(name, np.stack(steps), shape)
        return list(itertools.chain.from_iterable(rows_of(name, step, shape[1], why) for step in column))
    found = (len(column),) if isinstance(column, list) else tuple(getattr(column, "shape", ()))
    if found[:2] != shape:
        raise Error(f"{name!r} has the shape {found}, which must start with {shape}: {why}.")
    return (column if isinstance(column, np.ndarray) else to_numpy(column)).reshape(shape[0] * shape[1], *found[2:])
