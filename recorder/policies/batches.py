"""Walks the arrays of a batch, whichever library they belong to."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ...schema.values import tuple_like

# An array or a tensor, or dicts and tuples of them, as the user's environment defines.
Batch: TypeAlias = Any


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """A batch of the same structure, with the function applied to each array or tensor."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, item) for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, item) for item in batch)
    return function(batch) if hasattr(batch, "__array__") else batch


def leaves(batch: Batch) -> list[Any]:
    """The arrays or tensors in a batch, in order."""
    found: list[Any] = []
    map_leaves(found.append, batch)
    return found


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def rows_at(batch: Batch, index: int | slice) -> Batch:
    """One row, or a slice of rows, of each array and list."""
    if isinstance(batch, Mapping):
        return {key: rows_at(item, index) for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple_like(batch, [rows_at(item, index) for item in batch])
    return None if batch is None else batch[index]
