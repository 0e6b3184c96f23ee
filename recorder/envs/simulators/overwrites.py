"""Tells whether a same-step reset has written over a final observation or info of which only a copy arrives."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ....schema.values import to_numpy
from ...policies.batches import Batch, rows_at
from ...policies.device_transfer import snapshot
from .infos import info_at


class OverwriteCheck:
    """An array that the environment reuses arrives equal to the next episode's first, at the end of every episode.

    So one that has ever differed is not reused, and the other sub-environments probably do not reuse theirs either.
    Nor is there a sign of reuse in one part of an observation that stays the same on the last step as well, such as
    a goal, while the others change.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._previous: Batch = None
        # By path, the sub-environments in which a final value has differed from the next episode's first.
        self._differed: dict[str, set[int]] = collections.defaultdict(set)

    def remember(self, observations: Batch) -> None:
        """Keep what a reset or a step returned, to compare the next step with."""
        if type(observations) is not np.ndarray:  # A single array has no parts to tell apart.
            self._previous = snapshot(observations)

    def without_overwritten(self, finals: list[Any], observations: Batch) -> list[Any]:
        """Each sub-environment's final observation or None, with None also for those that are lost."""
        ended = {index: _arrays_by_path(final) for index, final in enumerate(finals) if final is not None}
        equal = {index: _equal_paths(arrays, rows_at(observations, index)) for index, arrays in ended.items()}
        for index, arrays in ended.items():
            for path in arrays.keys() - equal[index]:
                self._differed[path].add(index)
        lost = {index for index, arrays in ended.items() if self._is_lost(arrays, equal[index], index)}
        return [None if index in lost else final for index, final in enumerate(finals)]

    def check_final_info(self, final_info: Batch, reset_info: Batch, ended: np.ndarray) -> None:
        """Warn if the last info of each episode so far equals that of the reset after it, as a reused dict does."""
        if self._differed["info"]:
            return
        finals = {index: info_at(final_info, index) for index in np.flatnonzero(to_numpy(ended)).tolist()}
        self._differed["info"] = {i for i, final in finals.items() if not _is_same(final, info_at(reset_info, i))}
        if any(finals.values()) and not self._differed["info"]:
            self._warn_of_reuse("info", "dict")

    def _is_lost(self, arrays: dict[str, np.ndarray], equal: set[str], index: int) -> bool:
        """Judge a final observation by the paths at which it equals the next first. Where that fails, warn."""
        if equal != arrays.keys():
            equal = set() if self._previous is None else equal - _equal_paths(arrays, rows_at(self._previous, index))
        suspects = sorted(path for path in equal if index not in self._differed[path])
        # Fractions are seldom equal by chance. Whole numbers, as in a grid world, may well be.
        if any(_has_fractions(arrays[path]) and not self._differed[path] for path in suspects):
            return True
        for path in suspects:
            if _has_fractions(arrays[path]) or not self._differed[path]:
                self._warn_of_reuse(path, "array")
        return False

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


def _has_fractions(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool((array > np.floor(array)).any())


def _is_same(first: Any, second: Any) -> bool:
    """Whether two infos that were pickled together may be one dict. Objects in it then keep their identity."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(item, second[key]) for key, item in first.items())
    if isinstance(first, np.ndarray | np.generic) and type(first) is type(second):
        return first.dtype == second.dtype and first.tobytes() == second.tobytes()
    return first is second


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
