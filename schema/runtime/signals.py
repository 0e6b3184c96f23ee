"""Ctrl-C and SIGTERM: deferring them for a moment, and saving episodes before SIGTERM takes its course."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_Handler = Callable[[int, FrameType | None], object] | int | None


class Terminated(KeyboardInterrupt):
    """SIGTERM, which schedulers send before they kill a job."""


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM only after the block. Other threads never handle them."""
    arrived: dict[int, None] = {}
    with contextlib.ExitStack() as restore:
        restore.callback(lambda: list(map(signal.raise_signal, arrived)))
        for number in (signal.SIGINT, signal.SIGTERM) if _on_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                restore.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, frame: arrived.setdefault(number))
        yield


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Raise `Terminated` on SIGTERM during the block, unless the program has its own handler."""

    def terminate(number: int, frame: FrameType | None) -> None:
        raise Terminated("stopped by SIGTERM")

    installed = _on_main_thread() and _ends_process(earlier := signal.getsignal(signal.SIGTERM))
    try:
        if installed:
            signal.signal(signal.SIGTERM, terminate)
        yield
    finally:
        if installed:
            signal.signal(signal.SIGTERM, earlier)


def _ends_process(handler: _Handler) -> bool:
    return _ends_process(handler.earlier) if isinstance(handler, BeforeSigterm) else handler == signal.SIG_DFL


class BeforeSigterm:
    """Calls `save` on SIGTERM, and then the earlier handler, until `remove`. Only the main thread can install one.

    `save` returns False if it cannot save yet. The signal then goes no further, and its owner must send it again.
    """

    def __init__(self, save: Callable[[], bool]) -> None:
        self._save: Callable[[], bool] | None = save
        self.earlier: _Handler = signal.getsignal(signal.SIGTERM)
        if _on_main_thread() and self.earlier not in (signal.SIG_IGN, None):  # None is a handler from C.
            signal.signal(signal.SIGTERM, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._save is not None and not self._save():
            return
        if callable(self.earlier):
            self.earlier(number, frame)
        elif isinstance(signal.getsignal(number), BeforeSigterm):  # Else a later handler called this, and decides.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def remove(self) -> None:
        """Stop saving. While a later handler lies over this one, it stays in place and only passes the signal on."""
        self._save = None
        while _on_main_thread() and isinstance(top := signal.getsignal(signal.SIGTERM), BeforeSigterm):
            if top._save is not None:
                return
            signal.signal(signal.SIGTERM, top.earlier)
