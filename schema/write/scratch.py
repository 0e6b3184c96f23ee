"""Keeps bytes until they are written to a shard: the newest in memory, and the others in nameless temporary files.

Bytes that cannot be written stay in memory, so a full disk loses nothing.
"""

import mmap
import tempfile
import weakref
from pathlib import Path

import numpy as np

_FILE_BYTES = 64 << 20


class _File:
    """It is closed, which frees its space, once no blob is in it. A kill leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self.handle = tempfile.TemporaryFile(dir=folder, prefix=".scratch-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.handle.close).atexit = False
        self.blobs: weakref.WeakSet[Blob] = weakref.WeakSet()
        self.size = self.live_bytes = 0


class Blob:
    """Some bytes, which are kept for as long as this object is."""

    __slots__ = ("__weakref__", "_data", "_file", "_scratch", "_start", "size")

    def __init__(self, scratch: "Scratch", data: bytes | np.ndarray) -> None:
        self._scratch = scratch
        self._data: bytes | np.ndarray | None = data
        self._file: _File | None = None
        self._start = 0
        self.size = len(data)
        scratch.in_memory += self.size

    def read(self) -> bytes | np.ndarray:
        if self._file is None:
            assert self._data is not None
            return self._data
        self._file.handle.seek(self._start)
        data = np.empty(self.size, np.uint8)
        rest = data.data
        while rest:
            if not (count := self._file.handle.readinto(rest)):
                raise OSError("a temporary file has been cut short")
            rest = rest[count:]
        return data

    def mapped(self, dtype: np.dtype) -> np.ndarray:
        """The bytes as rows, of which only those that are used are read."""
        if self._file is None:
            return np.frombuffer(self.read(), dtype)
        skipped = self._start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._file.handle.fileno(), skipped + self.size, access=mmap.ACCESS_READ, offset=self._start - skipped
        )
        return np.frombuffer(pages, dtype, offset=skipped)

    def _move_to(self, file: _File) -> None:
        rest = memoryview(self.read())  # type: ignore[arg-type]
        file.handle.seek(file.size)
        while rest:
            rest = rest[file.handle.write(rest) :]
        self.__del__()
        self._data, self._file, self._start = None, file, file.size
        file.blobs.add(self)
        file.size += self.size
        file.live_bytes += self.size

    def __del__(self) -> None:
        if self._file is None:
            self._scratch.in_memory -= self.size
        else:
            self._file.live_bytes -= self.size


class Scratch:
    """Holds up to `memory` bytes in memory after each `tidy`, or all without a folder. `error` says why not."""

    def __init__(self, folder: Path | None, memory: int) -> None:
        self.in_memory = 0
        self.error: OSError | None = None
        self._folder = folder
        self.memory = memory if folder else float("inf")
        self._unwritten: weakref.WeakValueDictionary[int, Blob] = weakref.WeakValueDictionary()  # Oldest first.
        self._files: list[_File] = []

    def keep(self, data: bytes | np.ndarray) -> Blob:
        """`data` is bytes or an array of them, and is not copied."""
        blob = Blob(self, data)
        self._unwritten[id(blob)] = blob
        return blob

    def tidy(self) -> None:
        """Write out what memory should not hold, and free the files that are mostly unused."""
        self.error = None
        sparse = [file for file in self._files[:-1] if 0 < 4 * file.live_bytes < file.size]
        try:
            for key, blob in list(self._unwritten.items()) if self.in_memory > self.memory else ():
                if self.in_memory > self.memory:
                    blob._move_to(self._newest_file())
                    del self._unwritten[key]
            for file in sparse:
                for blob in [blob for blob in file.blobs if blob._file is file]:
                    blob._move_to(self._newest_file())
        except OSError as error:
            self.error = error.with_traceback(None)
        self._files = [file for file in self._files if file.live_bytes]

    def _newest_file(self) -> _File:
        # Files grow with the total, so that there are never many open.
        if not self._files or self._files[-1].size >= max(_FILE_BYTES, sum(one.size for one in self._files) // 8):
            assert self._folder is not None
            self._files.append(_File(self._folder))
        return self._files[-1]
