"""One column of the buffer: its value on each row, whichever episode the row belongs to."""

from typing import Any

import numpy as np

from ...values import tuple_like
from .batches import Partial, Rows, partial, row_values, size_of

# A row's cell holds the number of its variant in the low bits, and above them its key's position in that row's dict.
# A cell of 0 means that the row is absent.
VARIANT_BITS = 3
VARIANT_MASK = (1 << VARIANT_BITS) - 1
IRREGULAR = VARIANT_MASK  # The variant that holds Python objects.
# Each key takes memory on every row, so a dict whose keys keep changing is held as irregular values.
_MAX_STALE_KEYS = 64
_SMALL_BYTES = 1 << 24
# Values that outgrow the first size get the second, which is more than the buffer holds. A later copy would double
# the peak memory.
_LARGE_BYTES, _RESERVED_BYTES = 1 << 21, 160 << 20

Positions = slice | np.ndarray  # In ascending order.


def grown(array: np.ndarray, rows: int) -> np.ndarray:
    """The array, or a longer copy of it that ends with zeros, so that it has at least this many rows."""
    if rows <= len(array):
        return array
    # Large steps save copies, and cost nothing: the system gives zeroed memory only as it is written to.
    factor = 8 if array.nbytes < _SMALL_BYTES else 2
    longer = np.zeros((max(rows, factor * len(array)), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


class Variant:
    """The rows of a column that have one type: arrays of one dtype and shape, dicts, or tuples of one kind."""

    __slots__ = ("example", "fields", "number", "values")

    def __init__(self, number: int, example: Rows) -> None:
        self.number = number
        self.example: Rows = tuple_like(example, [None] * len(example)) if isinstance(example, tuple) else {}
        self.fields: dict[str | int, Column] = {}
        self.values: np.ndarray | None = None
        if isinstance(example, np.ndarray):
            self.values = np.empty((0, *example.shape[1:]), example.dtype)
        elif isinstance(example, list):
            self.values = np.empty(0, object)

    def is_outgrown_by(self, rows: dict[str | int, Rows]) -> bool:
        return len(self.fields) > len(rows) + _MAX_STALE_KEYS and not rows.keys() <= self.fields.keys()

    def keys_on(self, index: np.ndarray) -> list[str | int]:
        """The keys that a dict has on these rows, in the order in which they first appear."""
        firsts = {}
        for key, field in self.fields.items():
            cells = field.cells(index)
            if cells[first := int((cells > 0).argmax())]:
                firsts[key] = first, int(cells[first])
        return sorted(firsts, key=firsts.__getitem__)


def _type_of(rows: Rows) -> object:
    if isinstance(rows, np.ndarray):
        return rows.dtype, rows.shape[1:]
    return (type(rows), len(rows)) if isinstance(rows, tuple) else type(rows)


class Column:
    """The values of a column, or of one field in it, by row. Rows that were never written are absent."""

    __slots__ = ("_cells", "_object_bytes", "_written", "variants")

    def __init__(self) -> None:
        self.variants: dict[object, Variant] = {}
        self._cells = np.zeros(1, np.uint16)
        self._written = 0  # The cells from here on are all 0.
        self._object_bytes = 0

    def write(self, positions: Positions, rows: Rows, rank: int = 0) -> None:
        """Copy `rows` to these positions. `rank` is this field's place among the keys of its dict."""
        if rows is None:
            return
        if isinstance(rows, Partial):
            present = np.flatnonzero(rows.present)
            positions = positions.start + present if isinstance(positions, slice) else positions[present]
            rows = rows.values
        stop = positions.stop if isinstance(positions, slice) else int(positions[-1]) + 1
        variant = self.variants.get(_type_of(rows)) or self._new_variant(rows)
        if variant is None or (isinstance(rows, dict) and variant.is_outgrown_by(rows)):
            count = stop - positions.start if isinstance(positions, slice) else len(positions)
            self.write(positions, [_own(value) for value in row_values(rows, count)], rank)
            return
        if isinstance(rows, dict | tuple):
            for place, (key, field) in enumerate(rows.items() if isinstance(rows, dict) else enumerate(rows)):
                column = variant.fields.get(key) or variant.fields.setdefault(key, Column())
                column.write(positions, field, place)
        else:
            assert variant.values is not None
            if isinstance(rows, list):
                self._object_bytes += size_of(rows)
                rows = np.fromiter(rows, object, len(rows))
            if stop > len(variant.values):
                is_large = variant.values.nbytes >= _LARGE_BYTES and variant.number != IRREGULAR
                reserved = _RESERVED_BYTES // variant.values.strides[0] if is_large else 0
                variant.values = grown(variant.values, max(stop, reserved))
            variant.values[positions] = rows
        if stop >= len(self._cells):  # The last cell stays 0, and stands for all the rows after it.
            self._cells = grown(self._cells, stop + 1)
        self._written = max(self._written, stop)
        self._cells[positions] = rank << VARIANT_BITS | variant.number

    def cells(self, index: np.ndarray) -> np.ndarray:
        return self._cells.take(index, mode="clip")

    def only_variant(self, used: np.ndarray) -> Variant | None:
        """The variant of all the rows that `used` marks, if they share one and hold one place in their dict."""
        self._cells = grown(self._cells, len(used) + 1)
        cells = self._cells[: len(used)]
        first = cells[used.argmax()]
        return self.variant(int(first) & VARIANT_MASK) if first and not ((cells != first) & used).any() else None

    def variant(self, number: int) -> Variant:
        return next(variant for variant in self.variants.values() if variant.number == number)

    def read(self, index: np.ndarray) -> Rows:
        """A copy of these rows."""
        if not self.variants:
            return None
        numbers = self.cells(index) & VARIANT_MASK
        if len(self.variants) == 1 and numbers.all():
            return self._read(next(iter(self.variants.values())), index)
        present = numbers > 0
        used = np.flatnonzero(np.bincount(numbers)[1:]) + 1
        if len(used) < 2:
            return partial(self._read(self.variant(used[0]), index[present]), present) if len(used) else None
        mixed = np.empty(len(index), object)
        for number in used.tolist():
            own = np.flatnonzero(numbers == number)
            mixed[own] = np.fromiter(row_values(self._read(self.variant(number), index[own]), len(own)), np.dtype("O"))
        return partial(mixed[present].tolist(), present)

    def keep(self, index: np.ndarray) -> None:
        """Move these rows, given in ascending order, to the start, and forget the others."""
        cells = self.cells(index)
        self._cells = grown(self._cells, len(cells) + 1)
        self._cells[: len(cells)] = cells
        self._cells[len(cells) : self._written] = 0
        self._written = len(cells)
        self._object_bytes = 0
        for key, variant in list(self.variants.items()):
            own = cells & VARIANT_MASK == variant.number
            if not own.any():
                del self.variants[key]
            elif variant.values is not None:
                kept = index[: np.searchsorted(index, len(variant.values))]
                variant.values[: len(kept)] = variant.values.take(kept, axis=0)
                if variant.number == IRREGULAR:
                    variant.values = np.where(own[: len(kept)], variant.values[: len(kept)], None)  # type: ignore[call-overload]
                    self._object_bytes = sum(map(size_of, variant.values[own[: len(kept)]]))
            else:
                for field in variant.fields.values():
                    field.keep(index)
                if isinstance(variant.example, dict):
                    variant.fields = {key: field for key, field in variant.fields.items() if field.variants}

    def size(self, rows: int) -> int:
        """Roughly the bytes of memory that this many rows take."""
        size = self._object_bytes + rows * self._cells.itemsize
        for variant in self.variants.values():
            if variant.values is not None:
                size += rows * variant.values.strides[0]
            for field in variant.fields.values():
                size += field.size(rows)
        return size

    def _new_variant(self, rows: Rows) -> Variant | None:
        """A variant for these rows, or None if the column has as many regular ones as a cell can name."""
        taken = {variant.number for variant in self.variants.values()}
        number = IRREGULAR if isinstance(rows, list) else min(set(range(1, IRREGULAR)) - taken, default=0)
        return self.variants.setdefault(_type_of(rows), Variant(number, rows)) if number else None

    @staticmethod
    def _read(variant: Variant, index: np.ndarray) -> Rows:
        if variant.values is not None:
            values = variant.values.take(index, axis=0)
            return values.tolist() if variant.number == IRREGULAR else values
        if isinstance(variant.example, tuple):
            return tuple_like(variant.example, [field.read(index) for field in variant.fields.values()])
        return {key: variant.fields[key].read(index) for key in variant.keys_on(index)}


def _own(value: Any) -> Any:
    """A row that shares no array with the caller."""
    if isinstance(value, dict):
        return {key: _own(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple_like(value, map(_own, value))
    return value.copy() if isinstance(value, np.ndarray) else value
