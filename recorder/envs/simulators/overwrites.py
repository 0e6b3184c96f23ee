"""Tells whether a same-step reset has written over a final observation or info of which only a copy arrives."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from ....schema.values import to_numpy
from ...policies.batches import Batch, rows_at
from ...policies.device_transfer import snapshot
from .infos import info_at


class OverwriteCheck:
    """An array that the environment reuses arrives equal to the next episode's first, at the end of every episode.

    So one that has ever differed is not reused. Nor is there a sign of reuse in one part of an observation that
    stays the same on the last step as well, such as a goal, while the others change.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._previous: Batch = None
        self._not_reused: set[str] = set()

    def remember(self, observations: Batch) -> None:
        """Keep what a reset or a step returned, to compare the next step with."""
        if type(observations) is not np.ndarray:  # A single array has no parts to tell apart.
            self._previous = snapshot(observations)

    def is_overwritten(self, final: Any, observations: Batch, index: int) -> bool:
        """Whether the final observation of a sub-environment is lost. Where that cannot be told, it warns."""
        arrays = _arrays_by_path(final)
        equal = _equal_paths(arrays, rows_at(observations, index))
        self._not_reused |= arrays.keys() - equal
        if equal != arrays.keys():
            equal -= equal if self._previous is None else _equal_paths(arrays, rows_at(self._previous, index))
        suspects = sorted(equal - self._not_reused)
        # Fractions are not equal by chance. Whole numbers, as in a grid world, may well be.
        if any(arrays[path].dtype.kind == "f" and (arrays[path] > np.floor(arrays[path])).any() for path in suspects):
            return True
        for path in suspects:
            self._warn_of_reuse(path, "array")
        return False

    def check_final_info(self, final_info: Batch, reset_info: Batch, ended: np.ndarray) -> None:
        """Warn if the last info of each episode so far equals that of the reset after it, as a reused dict does."""
        for index in np.flatnonzero(to_numpy(ended)).tolist() if "info" not in self._not_reused else ():
            final = info_at(final_info, index)
            if not data_equivalence(final, info_at(reset_info, index), exact=True):
                self._not_reused.add("info")
            elif final and "info" not in self._not_reused:
                self._warn_of_reuse("info", "dict")

    def _warn_of_reuse(self, path: str, container: str) -> None:
        self._warn(
            f"ended an episode with the same {path} as the next one starts with, and it is stored so. That is wrong "
            f"if the environment reuses its {container}, since the reset in the same step then overwrites it. "
            f"Have the environment return a new {container} on each call, or use next-step autoreset."
        )


def equals_next_first(final: Any, observations: Batch, index: int) -> bool:
    """Whether a final observation has arrays, and all equal those that the next episode starts with."""
    arrays = _arrays_by_path(final)
    return bool(arrays) and _equal_paths(arrays, rows_at(observations, index)) == arrays.keys()


def _arrays_by_path(value: Any, path: str = "observation") -> dict[str, np.ndarray]:
    """The arrays of one or more axes in an observation. A dict or list of numbers counts as one array."""
    items = [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value
    if isinstance(items, list) and items and all(isinstance(item, int | float | np.number) for item in items):
        return {path: np.array(items)}
    if isinstance(value, Mapping | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {inner: array for key, item in parts for inner, array in _arrays_by_path(item, f"{path}.{key}").items()}
    return {path: to_numpy(value)} if getattr(value, "ndim", 0) else {}


def _equal_paths(arrays: dict[str, np.ndarray], row: Any) -> set[str]:
    """The arrays that equal those in a row of a batch, which has been cast to the dtypes of its space."""
    return {
        path
        for path, other in _arrays_by_path(row).items()
        if path in arrays and np.array_equal(arrays[path].astype(other.dtype), other, other.dtype.kind == "f")
    }
