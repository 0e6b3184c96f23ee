"""Standard output for the commands: what cannot be written gives one message, and not a traceback."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from ..schema.errors import Error, warn


class _Stdout:
    """Passes text to a stream. Only the stream's errors are translated: those of a user's code keep their type."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except UnicodeEncodeError:
            return self.write(encodable(text))
        except OSError as error:
            raise self._failure(error) from None

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> Exception:
        # Otherwise Python would try to write the rest at exit, and report the error again.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
        if isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL):
            return BrokenPipeError()
        return Error(f"cannot write to standard output: {error.strerror or error}. What was printed is incomplete.")


def encodable(text: str) -> str:
    """Text with escapes for the characters that standard output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = text.encode(encoding, "backslashreplace").decode(encoding)
    if escaped != text:
        warn(
            f"some characters are printed as escapes, since standard output's encoding, {encoding}, lacks them. "
            "Set PYTHONIOENCODING=utf-8 to print them as they are."
        )
    return escaped


@contextlib.contextmanager
def checked_stdout() -> Iterator[None]:
    """In this block, and on leaving it, a failure to print raises `Error`, or `BrokenPipeError` as under `| head`."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        # A file or a pipe would get the system's code page, and a carriage return in each text that has a newline.
        sys.stdout.reconfigure(encoding=None if os.environ.get("PYTHONIOENCODING") else "utf-8", newline="\n")
    with contextlib.ExitStack() as stack:
        stream: Any = _Stdout(sys.stdout or stack.enter_context(open(os.devnull, "w")))  # None if it was closed.
        stack.enter_context(contextlib.redirect_stdout(stream))
        stack.callback(stream.flush)
        yield
