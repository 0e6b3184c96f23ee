"""The rows of a plain environment's episode, which arrive one at a time.

They wait as bytes and not in a `StepBuffer`, since writing one row into an array costs more than a cheap environment's
step can spare. A decision is an action together with the policy's outputs.
"""

import array
import functools
import struct
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ..column_buffer import max_plain_rows
from ..track import Track
from ..variants import pack_int
from .batches import Rows

_REWARD_TYPES = frozenset({float, int, np.float32, np.float64})
_MAX_ROWS = 4096
_MAX_BYTES = 1 << 18  # Of an episode's observations, and of its decisions.
_INTEGER_ACTION = np.dtype([("0", "<i8")])


@functools.lru_cache(64)  # Rows compare their dtypes by identity.
def _decision_dtype(fields: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> np.dtype | None:
    return np.dtype(list(fields)) if all(max_plain_rows(dtype, shape) for _, dtype, shape in fields) else None


def join_decisions(actions: Any, outputs: dict[str, Any], count: int) -> tuple[np.dtype, list[bytes]] | None:
    """A batch of decisions as one structured dtype and the bytes of each, or None unless all are plain arrays."""
    columns = {"0": actions, **outputs}  # No output can have that name.
    if len(columns) == len(outputs) or not all(
        type(rows) is np.ndarray and rows.shape[:1] == (count,) for rows in columns.values()
    ):
        return None
    dtype = _decision_dtype(tuple([(name, rows.dtype, rows.shape[1:]) for name, rows in columns.items()]))
    if dtype is None or not all(columns):
        return None
    joined = np.empty(count, dtype)
    for name, rows in columns.items():
        joined[name] = rows
    return dtype, joined.view(f"V{dtype.itemsize}").tolist()


def split_decisions(data: bytes, dtype: np.dtype) -> tuple[Rows, Rows]:
    """The actions and the outputs in some joined decisions."""
    decisions = np.frombuffer(data, dtype)
    names: Sequence[str] = dtype.names or ()
    return decisions[names[0]], {name: decisions[name] for name in names[1:]}


class PlainRows:
    """A single agent's steps, for as long as they have small arrays of one type, scalar rewards and empty infos.

    A method that returns False has changed nothing. The caller then calls `move_to`, and goes on with that `Track`.
    """

    __slots__ = (
        "_max_rows",
        "decision_dtype",
        "decisions",
        "dtype",
        "observations",
        "rewards",
        "shape",
        "terminated",
        "truncated",
    )

    def __init__(self, observation: np.ndarray) -> None:
        self.dtype, self.shape = observation.dtype, observation.shape
        self.observations = [observation.tobytes()]
        self.decision_dtype: np.dtype | None = None
        self.decisions: list[bytes] = []
        self.rewards = array.array("d")
        self.terminated = self.truncated = False
        self._max_rows = min(_MAX_ROWS, _MAX_BYTES // observation.nbytes)

    @classmethod
    def begin(cls, observation: Any, info: Any) -> Self | None:
        """Start from what `reset` returned, or return None if that does not fit."""
        if type(observation) is not np.ndarray or type(info) is not dict or info:
            return None
        return cls(observation) if max_plain_rows(observation.dtype, observation.shape) else None

    def choose(self, action: int) -> bool:
        """Store an integer action that has no outputs."""
        try:
            if self.decision_dtype is not _INTEGER_ACTION:
                return self.decide(_INTEGER_ACTION, pack_int(action))
            self.decisions.append(pack_int(action))
        except struct.error:
            return False
        return True

    def decide(self, dtype: np.dtype, decision: bytes) -> bool:
        """Store one of `join_decisions`, whose dtype a `Track` of this run must have accepted before."""
        if self.decision_dtype is not dtype:
            if self.decision_dtype is not None:
                return False
            self.decision_dtype, self._max_rows = dtype, min(self._max_rows, _MAX_BYTES // dtype.itemsize)
        self.decisions.append(decision)
        return True

    def advance(self, observation: Any, reward: Any, info: Any) -> bool:
        """Store what `step` returned."""
        if (
            type(observation) is np.ndarray
            and observation.dtype is self.dtype
            and observation.shape == self.shape
            and type(reward) in _REWARD_TYPES
            and type(info) is dict
            and not info
            and len(self.observations) < self._max_rows
        ):
            self.observations.append(observation.tobytes())
            self.rewards.append(reward)  # Last, since the rewards count the steps.
            return True
        return False

    def move_to(self, track: Track) -> None:
        """Copy the rows to an empty track."""
        observations = np.frombuffer(b"".join(self.observations), self.dtype).reshape(-1, *self.shape)
        track.extend_reset({})
        track.extend_observations(observations, len(observations))
        if self.decision_dtype is not None:
            if steps := len(self.rewards):
                actions, outputs = split_decisions(b"".join(self.decisions[:steps]), self.decision_dtype)
                track.extend_steps(steps, actions, np.array(self.rewards), {}, outputs)
            for decision in self.decisions[steps:]:  # Its step has not returned yet.
                [row] = np.frombuffer(decision, self.decision_dtype)
                action, *names = row.dtype.names
                track.act(row[action], {name: row[name] for name in names})
        track.terminated, track.truncated = self.terminated, self.truncated
