"""Gathers steps in [T, N, ...] arrays on the device where they lie, and moves them to the host a block at a time."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from ...schema.values import to_numpy
from .batches import Batch, is_jax_array, is_tensor

_BLOCK_BYTES = 16 << 20
_MAX_IN_TRANSIT = 2  # The host waits once it is this many blocks ahead of the device, which bounds memory.


class StepBlocks:
    """Copies each step at once, without waiting for a GPU, and passes on whole blocks as NumPy arrays.

    A step is dicts and tuples of NumPy, torch or JAX arrays. A block has the same structure, with a first axis of
    steps on each array. None stays None, and any other value becomes a list with an item for each step. A block ends
    when it is full, or when a key, shape or dtype changes.

    Args:
        store: Called with each block and its number of steps, in order. It may keep the arrays.
        max_steps: The most steps in a block.
        uninterrupted: Gives a context that defers Ctrl-C, in which a block is passed on.
    """

    def __init__(
        self,
        store: Callable[[Batch, int], None],
        *,
        max_steps: int = 256,
        uninterrupted: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._store = store
        self._uninterrupted = uninterrupted
        self._max_steps = max_steps
        self._filling: _Block | None = None
        self._in_transit: collections.deque[_Block] = collections.deque()

    def add(self, step: Batch) -> None:
        values: list[Any] = []
        layout = _flatten(step, values)
        if self._filling is not None and self._filling.layout != layout:
            self._send()
        if self._filling is None:
            self._filling = _Block(layout, values, self._max_steps)
        self._filling.add(values)
        if self._filling.steps == self._filling.capacity:
            self._send()
        while self._in_transit and (len(self._in_transit) > _MAX_IN_TRANSIT or self._in_transit[0].has_arrived()):
            self._store_oldest()

    def flush(self) -> None:
        """Wait for the device, and pass on every step added so far."""
        self._send()
        while self._in_transit:
            self._store_oldest()

    def _send(self) -> None:
        if (block := self._filling) is not None:
            with self._uninterrupted():
                self._filling = None
                if block.steps:
                    block.send()
                    self._in_transit.append(block)

    def _store_oldest(self) -> None:
        block = self._in_transit[0]
        arrays = block.receive()
        with self._uninterrupted():
            self._in_transit.popleft()  # Only now, so that an interrupt during the wait loses nothing.
            self._store(arrays, block.steps)


class _Columns(Protocol):
    """The values of a step that one library holds. It is made from the first step's, and a capacity."""

    def write(self, t: int, values: list[Any]) -> None: ...

    def send(self, steps: int) -> None:
        """Start the copy to the host."""

    def has_arrived(self) -> bool: ...

    def receive(self, steps: int) -> list[Any]:
        """Wait for the copy, and return a column for each value."""


class _Block:
    """Consecutive steps with one layout."""

    def __init__(self, layout: Hashable, values: list[Any], max_steps: int) -> None:
        self.layout = layout
        self.steps = 0
        step_bytes = sum(getattr(value, "nbytes", 0) for value in values)
        self.capacity = max(1, min(max_steps, _BLOCK_BYTES // max(1, step_bytes)))
        positions: dict[tuple[Callable[..., _Columns], Hashable], list[int]] = {}
        for position, value in enumerate(values):
            positions.setdefault(_group_of(value), []).append(position)
        self._groups = [
            (group, make([values[position] for position in group], self.capacity))
            for (make, _), group in positions.items()
        ]

    def add(self, values: list[Any]) -> None:
        for positions, columns in self._groups:
            columns.write(self.steps, [values[position] for position in positions])
        self.steps += 1

    def send(self) -> None:
        for _, columns in self._groups:
            columns.send(self.steps)

    def has_arrived(self) -> bool:
        return all(columns.has_arrived() for _, columns in self._groups)

    def receive(self) -> Batch:
        by_position: dict[int, Any] = {}
        for positions, columns in self._groups:
            by_position.update(zip(positions, columns.receive(self.steps), strict=True))
        return _unflatten(self.layout, (by_position[position] for position in range(len(by_position))))


class _HostColumns:
    """NumPy arrays, and lists for values that are not arrays of numbers."""

    def __init__(self, values: list[Any], capacity: int) -> None:
        self._columns: list[Any] = [
            np.empty((capacity, *value.shape), value.dtype) if _is_numpy(value) else [None] * capacity
            for value in values
        ]

    def write(self, t: int, values: list[Any]) -> None:
        for column, value in zip(self._columns, values, strict=True):
            column[t] = copy.deepcopy(value) if type(column) is list else value

    def send(self, steps: int) -> None:
        pass

    def has_arrived(self) -> bool:
        return True

    def receive(self, steps: int) -> list[Any]:
        return [column[:steps] for column in self._columns]


class _TorchColumns:
    """Tensors on one device. From a CUDA device they cross through pinned memory, behind the work already queued."""

    def __init__(self, values: list[Any], capacity: int) -> None:
        import torch

        self._device = values[0].device
        self._copied: torch.cuda.Event | None = None
        with torch.inference_mode(False):  # A tensor made in that mode cannot be written outside it.
            self._columns = [
                torch.empty((capacity, *value.shape), dtype=value.dtype, device=self._device) for value in values
            ]

    def write(self, t: int, values: list[Any]) -> None:
        for column, value in zip(self._columns, values, strict=True):
            column[t] = value.detach() if value.requires_grad else value

    def send(self, steps: int) -> None:
        import torch

        # A copy to the host that does not block goes to pinned memory, which torch allocates and caches.
        is_cuda = self._device.type == "cuda"
        self._columns = [column[:steps].to("cpu", non_blocking=is_cuda) for column in self._columns]
        if is_cuda:
            self._copied = torch.cuda.current_stream(self._device).record_event()

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def receive(self, steps: int) -> list[Any]:
        if self._copied is None:
            return [to_numpy(column) for column in self._columns]
        self._copied.synchronize()
        return [to_numpy(column).copy() for column in self._columns]  # Pinned memory is scarce, so it is not kept.


class _JaxColumns:
    """JAX arrays on the same devices, all written by one compiled call for each step."""

    def __init__(self, values: list[Any], capacity: int) -> None:
        allocate, self._write = _jax_functions(capacity)
        self._columns = allocate(values)

    def write(self, t: int, values: list[Any]) -> None:
        self._columns = self._write(self._columns, t, values)

    def send(self, steps: int) -> None:
        for column in self._columns:
            column.copy_to_host_async()

    def has_arrived(self) -> bool:
        return all(column.is_ready() for column in self._columns)

    def receive(self, steps: int) -> list[Any]:
        # Cut on the host, since JAX would compile a slice for each length.
        arrays = [np.asarray(column)[:steps] for column in self._columns]
        return [array.astype(np.float32 if array.dtype.name == "bfloat16" else array.dtype) for array in arrays]


@functools.cache
def _jax_functions(capacity: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Compiled functions that allocate columns, and that write a step into them in place."""
    import jax

    def rows(values: list[Any]) -> list[Any]:
        is_key = [jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) for value in values]
        return [jax.random.key_data(row) if key else row for row, key in zip(values, is_key, strict=True)]

    def allocate(values: list[Any]) -> list[Any]:
        return [jax.numpy.broadcast_to(row.astype(row.dtype), (capacity, *row.shape)) for row in rows(values)]

    def write(columns: list[Any], t: int, values: list[Any]) -> list[Any]:
        pairs = zip(columns, rows(values), strict=True)
        return [jax.lax.dynamic_update_index_in_dim(column, row, t, 0) for column, row in pairs]

    return jax.jit(allocate), jax.jit(write, donate_argnums=0)


def _is_numpy(value: object) -> bool:
    """Whether it is plain NumPy numbers. A masked array is not, since a copy of its numbers would lose the mask."""
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc"


def _group_of(value: Any) -> tuple[Callable[..., _Columns], Hashable]:
    """The class that gathers a value, and the value's device."""
    if is_tensor(value):
        return _TorchColumns, value.device
    return (_JaxColumns, frozenset(value.devices())) if is_jax_array(value) else (_HostColumns, None)


def _flatten(value: Any, values: list[Any]) -> Hashable:
    """Append the leaves to `values`, and return the layout: the structure, with each array's shape and dtype."""
    if value is None:
        return None
    if _is_numpy(value):
        form: Hashable = (value.shape, value.dtype)
    elif is_tensor(value):
        form = ("torch", value.shape, value.dtype, value.device)
    elif isinstance(value, Mapping):
        return dict, tuple(value.keys()), tuple([_flatten(item, values) for item in value.values()])
    elif isinstance(value, tuple):
        return tuple, None, tuple([_flatten(item, values) for item in value])
    else:
        form = ("jax", value.shape, value.dtype) if is_jax_array(value) else None
    values.append(value)
    return None, None, form


def _unflatten(layout: Any, values: Iterator[Any]) -> Batch:
    if layout is None:
        return None
    container, keys, parts = layout
    if container is None:
        return next(values)
    items = [_unflatten(part, values) for part in parts]
    return dict(zip(keys, items, strict=True)) if container is dict else tuple(items)
