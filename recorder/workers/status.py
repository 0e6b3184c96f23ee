"""A small memory-mapped file through which workers report progress, and are asked to stop."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...schema.write.run_writer import Progress

_ROW = np.dtype([("episodes", np.int64), ("steps", np.int64), ("total_reward", np.float64), ("stop", np.int64)])


class StatusFile:
    """One row, or slot, for each running task. The worker writes its progress, and the parent its stop flag."""

    def __init__(self, rows: NDArray[np.void]) -> None:
        self._rows = rows

    @classmethod
    def create(cls, path: str, slots: int) -> Self:
        return cls(np.memmap(path, _ROW, "w+", shape=slots))

    @classmethod
    def attach(cls, path: str, slot: int) -> Self:
        """Open the file in the worker that has `slot`.

        A worker on another machine cannot, and gets rows in its own memory. Its progress shows when its task ends.
        """
        try:
            return cls(np.memmap(path, _ROW, "r+"))
        except OSError:
            return cls(np.zeros(slot + 1, _ROW))

    def report(self, slot: int, progress: Progress) -> None:
        self._rows["episodes"][slot] = progress.episodes
        self._rows["steps"][slot] = progress.steps
        self._rows["total_reward"][slot] = progress.total_reward

    def total(self) -> Progress:
        rows = self._rows
        return Progress(int(rows["episodes"].sum()), int(rows["steps"].sum()), float(rows["total_reward"].sum()))

    def request_stop(self, slot: int) -> None:
        self._rows["stop"][slot] = 1

    def request_stop_all(self) -> None:
        self._rows["stop"] = 1

    def stop_requested(self, slot: int) -> bool:
        return bool(self._rows["stop"][slot])

    def close(self) -> None:
        """Keep the rows, and let go of the file. Windows cannot remove one that is mapped."""
        self._rows = np.array(self._rows)

    def clear(self, slot: int) -> None:
        self._rows[slot] = 0
