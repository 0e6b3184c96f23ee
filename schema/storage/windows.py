"""Files on Windows, which limits the length of paths, and lets an open file block its removal and its replacement.

On other systems these functions do the plain thing.
"""

import io
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from ..errors import FileInUse

T = TypeVar("T")
PathT = TypeVar("PathT", str, Path)

_EXTENDED = "\\\\?\\"  # A path that starts with this may be longer than 260 characters, and may not hold "/" or "..".
_MAX_PLAIN_LENGTH = 150  # Leaves room for the longest names that rollbook puts under a folder.
_SHARING_VIOLATION = 32  # Windows' number for this error.
_WAIT_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, *[0.05] * 40)


def with_long_names(path: Path) -> Path:
    """A form of a path under which files can be made, however long it is. A short path is returned as it is."""
    full = os.path.abspath(path) if sys.platform == "win32" else ""
    if len(full) <= _MAX_PLAIN_LENGTH or is_extended(path):
        return path
    return Path(_EXTENDED + ("UNC" + full[1:] if full.startswith("\\\\") else full))


def resolved(path: Path) -> Path:
    """As `Path.resolve`, in the form of `with_long_names`. A long path keeps its links, which Wine cannot look up."""
    path = with_long_names(path)
    return path if is_extended(path) else with_long_names(path.resolve())


def is_extended(path: Path) -> bool:
    return path.drive.startswith(_EXTENDED)


def is_network_share(path: Path) -> bool:
    """Whether a resolved path is on a share. Resolving turns a mapped drive's letter into the share's name."""
    return path.drive.replace(f"{_EXTENDED}UNC", "\\").removeprefix(_EXTENDED).startswith("\\\\")


def when_free(path: str | Path, action: Callable[[], T]) -> T:
    """Do something to a file, waiting up to two seconds while a reader or a virus scanner has it open."""
    if sys.platform != "win32":
        return action()
    for seconds in _WAIT_SECONDS:
        try:
            return action()
        except PermissionError:
            time.sleep(seconds)
    raise FileInUse(path)


def when_readable(read: Callable[[PathT], T], path: PathT) -> T:
    """Open or list a path, waiting up to two seconds while another process holds it, as a rename does.

    Unlike `when_free`, it does not wait for a protected path, since there may be thousands, and it raises the OSError.
    """
    for seconds in _WAIT_SECONDS:
        try:
            return read(path)
        except PermissionError as error:
            if getattr(error, "winerror", None) != _SHARING_VIOLATION:
                raise
            time.sleep(seconds)
    return read(path)


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 0x80000000, 7, 3
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = [wintypes.LPCWSTR, *[wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID] * 2]
    _create_file.restype = ctypes.c_ssize_t

    def open_shared(path: str | Path) -> BinaryIO:
        """Open a file for reading, so that any process may still remove it. `open` and HDF5 would forbid that."""
        handle = _create_file(os.fspath(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return _SelfClosingFile(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))

    class _SelfClosingFile(io.FileIO):
        def __del__(self) -> None:
            self.close()  # h5py drops a file without closing it, which would give a ResourceWarning.

else:

    def open_shared(path: str | Path) -> BinaryIO:
        return open(path, "rb")
