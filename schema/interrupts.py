"""Holds Ctrl-C back while values are being put away, so that nothing is left half stored."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class Guard:
    """While `installed`, Ctrl-C is raised at once in the user's code, and noted as `pending` in ours.

    The handler looks at the stack to tell which, so storing a value pays nothing for the protection.
    """

    def __init__(self) -> None:
        self.pending = False
        self._holding = False
        self._previous: Callable[[int, FrameType | None], Any] | None = None

    @contextlib.contextmanager
    def installed(self, hold: bool = False) -> Iterator[None]:
        """With `hold`, Ctrl-C waits for the end of the block wherever it lands."""
        previous = signal.getsignal(signal.SIGINT)
        outermost = self._previous is None and threading.current_thread() is threading.main_thread()
        held, self._holding = self._holding, self._holding or hold
        if outermost and callable(previous):
            self._previous = previous
            signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            self._holding = held
            if outermost and callable(previous):
                signal.signal(signal.SIGINT, previous)
                try:
                    self.release()
                finally:
                    self._previous = None

    def release(self) -> None:
        """Deliver a Ctrl-C that was held back."""
        if self.pending and self._previous is not None:
            self.pending = False
            self._previous(signal.SIGINT, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.pending = True
        while frame is not None:
            if frame.f_globals.get("__package__") == __package__:
                return
            frame = frame.f_back
        if not self._holding:
            self.release()
