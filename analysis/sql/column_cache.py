"""Keeps the columns of `steps` that queries have read in memory, so that a repeated query decompresses nothing."""

import collections
import threading
from collections.abc import Hashable

import pyarrow as pa

CACHE_BYTES = 512 << 20


class ColumnCache:
    """What was used longest ago goes first."""

    def __init__(self) -> None:
        self._columns: collections.OrderedDict[Hashable, tuple[pa.ChunkedArray, int]] = collections.OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> pa.ChunkedArray | None:
        with self._lock:
            if key not in self._columns:
                return None
            self._columns.move_to_end(key)
            return self._columns[key][0]

    def put(self, key: Hashable, column: pa.ChunkedArray) -> None:
        with self._lock:
            if key not in self._columns:
                self._columns[key] = column, (size := column.get_total_buffer_size() + 1024)
                self._size += size
            while self._size > CACHE_BYTES:
                self._size -= self._columns.popitem(last=False)[1][1]
