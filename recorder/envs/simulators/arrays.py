"""Operations on values that have one row for each sub-environment: arrays, lists, and dicts and tuples of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ....schema.trees import Tree, arrays_of, is_tensor, on_accelerator
from ....schema.values import to_numpy


def flags(values: Any) -> Any:
    """Flags of any dtype, [N] or [N, 1], as new booleans [N]. They are NumPy's unless they lie on an accelerator."""
    if type(values) is np.ndarray and values.dtype == bool and values.ndim == 1:
        return values.copy()
    return (values if on_accelerator(values) else to_numpy(values)).reshape(-1) != 0


def split_done(done: Any, time_out: Any) -> tuple[Any, Any]:
    """`terminated` and `truncated`, from one flag for both and another, or None, for the time limit."""
    done = flags(done)
    truncated = done & ~done if time_out is None else done & flags(time_out)
    return done & ~truncated, truncated


def mask_of(indices: Any, count: int) -> np.ndarray:
    mask = np.zeros(count, bool)
    mask[indices if isinstance(indices, slice) else to_numpy(indices)] = True
    return mask


def has_rows(batch: Tree, count: int) -> bool:
    """Whether every array and list has this many rows."""
    if isinstance(batch, Mapping | tuple):
        parts: Iterable[Tree] = batch.values() if isinstance(batch, Mapping) else batch
        return all(has_rows(part, count) for part in parts)
    return (isinstance(batch, list) or getattr(batch, "ndim", 0) > 0) and len(batch) == count


def shares_memory(first: Tree, second: Tree) -> bool:
    """Whether writing to an array of one could have changed an array of the other."""
    return any(_overlap(a, b) for a, b in zip(arrays_of(first), arrays_of(second), strict=False))


def _overlap(a: Any, b: Any) -> bool:
    if is_tensor(a) and is_tensor(b):
        return bool(a.data_ptr() == b.data_ptr())
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
