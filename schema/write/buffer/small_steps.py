"""Gathers small steps as bytes, so that the buffer's bookkeeping is done once for a block of them."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ...values import to_numpy
from .batch_reader import NUMBER_DTYPES, is_tensor_like
from .batches import Sparse

# Above this, copying an array twice more costs as much as the bookkeeping.
_MAX_ARRAY_BYTES = 1 << 17
_MAX_BLOCK_BYTES = 1 << 21  # A larger block falls out of the processor's cache, and is slower.
_MAX_BLOCK_STEPS = 256
_MAX_LAYOUTS = 64


class _NotGatherable(Exception):
    """A step has a value that is not a small array of numbers with a row for each sub-environment."""


class SmallSteps:
    """Consecutive steps that have one layout: the same keys, shapes and dtypes. `len` counts them."""

    def __init__(self, num_envs: int) -> None:
        self.layout: Hashable = None
        self._rows = (num_envs,)
        self._steps: list[list[bytes]] = []
        self._capacities: dict[Hashable, int] = {}  # The steps in a full block, for each layout that is accepted.

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_full(self) -> bool:
        return len(self._steps) >= self._capacities[self.layout]

    def read(self, step: dict[str, Any]) -> tuple[Hashable, list[bytes]]:
        """A step's layout and a copy of each of its arrays. The layout is None if the step cannot be gathered."""
        arrays: list[bytes] = []
        try:
            return self._flatten(step, arrays), arrays
        except (_NotGatherable, RecursionError):
            return None, []

    def accept(self, layout: Hashable, arrays: list[bytes]) -> None:
        """Note that the buffer has taken a step with this layout, so it will not refuse others."""
        if layout is not None and len(self._capacities) < _MAX_LAYOUTS:
            self._capacities[layout] = min(_MAX_BLOCK_STEPS, _MAX_BLOCK_BYTES // sum(map(len, arrays)) + 1)

    def accepts(self, layout: Hashable) -> bool:
        return layout in self._capacities

    def add(self, layout: Hashable, arrays: list[bytes]) -> None:
        self.layout = layout
        self._steps.append(arrays)

    def take(self) -> dict[str, Any]:
        """Remove the steps, and return them as one block of `[T, N, ...]` arrays."""
        steps, self._steps = self._steps, []
        return _block(self.layout, map(b"".join, zip(*steps, strict=True)), len(steps))

    def _flatten(self, value: Any, arrays: list[bytes]) -> Hashable:
        """A value's layout: its type, then an array's dtype and shape, or the keys and the layouts of its parts."""
        kind: Any = type(value)
        if kind is np.ndarray:
            if value.nbytes > _MAX_ARRAY_BYTES or value.dtype not in NUMBER_DTYPES or value.shape[:1] != self._rows:
                raise _NotGatherable
            arrays.append(value.tobytes())
            return kind, value.dtype, value.shape
        if kind is dict:
            return kind, tuple(value), tuple([None if v is None else self._flatten(v, arrays) for v in value.values()])
        if kind is Sparse:
            return kind, None, (self._flatten(value.values, arrays), self._flatten(value.present, arrays))
        if isinstance(value, tuple):
            return kind, None, tuple([self._flatten(item, arrays) for item in value])
        if is_tensor_like(value) and getattr(value, "nbytes", _MAX_ARRAY_BYTES + 1) <= _MAX_ARRAY_BYTES:
            return self._flatten(to_numpy(value), arrays)
        raise _NotGatherable


def _block(layout: Any, columns: Iterator[bytes], steps: int) -> Any:
    """The inverse of `_flatten`, from the joined bytes of each array."""
    if layout is None:
        return None
    kind, detail, parts = layout
    if kind is np.ndarray:
        return np.frombuffer(next(columns), detail).reshape(steps, *parts)
    items = [_block(part, columns, steps) for part in parts]
    if kind is dict:
        return dict(zip(detail, items, strict=True))
    return Sparse(*items) if kind is Sparse else getattr(kind, "_make", tuple)(items)
