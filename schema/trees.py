"""Walks values that nest in dicts and tuples. Anything else is a leaf: an array of any library, a list, a number."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

# A leaf, or dicts and tuples of trees, as the user's environment or policy defines them.
Tree: TypeAlias = Any
# An array of NumPy, torch or JAX, on any device.
Array: TypeAlias = Any


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """A tree of the same structure, with the function applied to each leaf but None."""
    if type(tree) is np.ndarray:
        return function(tree)
    if isinstance(tree, dict | Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple):
        return tuple_like(tree, [map_leaves(function, item) for item in tree])
    return None if tree is None else function(tree)


def map_arrays(function: Callable[[Array], Any], tree: Tree) -> Tree:
    """As `map_leaves`, for only the leaves that are arrays."""
    return map_leaves(lambda leaf: function(leaf) if hasattr(leaf, "__array__") else leaf, tree)


def leaves_of(tree: Tree) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def arrays_of(tree: Tree) -> list[Array]:
    return [leaf for leaf in leaves_of(tree) if hasattr(leaf, "__array__")]


def rows_at(tree: Tree, index: Any) -> Tree:
    """One row, or several, of each leaf."""
    return map_leaves(lambda leaf: leaf[index], tree)


def tuple_like(example: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, which is a named one if `example` is."""
    return getattr(example, "_make", tuple)(items)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def on_accelerator(array: Array) -> bool:
    """Whether reading an array means waiting for a device."""
    if is_tensor(array):
        return bool(array.device.type != "cpu")
    return is_jax_array(array) and any(device.platform != "cpu" for device in array.devices())
