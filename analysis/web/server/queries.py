"""Runs the SQL that users type in processes of their own, which are killed when a query passes a limit.

DuckDB's own interrupt and memory limit do not cover every operation, such as building one huge string.
"""

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from ....schema.errors import Error
from ...sql.engine import QueryParams
from ...sql.restricted import Result
from .query_process import PREPARING, RUNNING, answer_queries

T = TypeVar("T")

_POLL_SECONDS = 0.02
_ADVICE = "Narrow it, or run it with rollbook sql, which has no such limit."


class Limits(NamedTuple):
    seconds: float = 30
    memory_bytes: int = 2 << 30
    shown_rows: int = 1000
    downloaded_rows: int = 1_000_000
    at_once: int = 4


class _Process:
    def __init__(self, database: Path | str, limits: Limits) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would copy locks that the server's threads hold.
        self.pipe: Connection
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=answer_queries, args=(theirs, database, limits.memory_bytes), daemon=True
        )
        self._process.start()
        theirs.close()
        self._usage = psutil.Process(self._process.pid)

    def memory(self) -> int:
        return self._usage.memory_info().rss

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


class QueryPool:
    """Gives each query a process, and keeps one that is idle for the next."""

    def __init__(self, database: Path | str, limits: Limits) -> None:
        self.limits = limits
        self._database = database
        self._idle: list[_Process] = []
        self._lock = threading.Lock()
        self._slots = threading.BoundedSemaphore(limits.at_once)

    def select(
        self,
        query: str,
        params: QueryParams,
        max_rows: int,
        read: Callable[[Result, int], T],
        abandoned: Callable[[], bool],
    ) -> tuple[T, list[str]]:
        """What `read` makes of a query's first rows, and the warnings. It is stopped once `abandoned()` is true."""
        if not self._slots.acquire(blocking=False):
            raise Error(f"{self.limits.at_once} queries are running already. Stop one, or try again when it has ended.")
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._slots.release)
            with self._lock:
                process = self._idle.pop() if self._idle else _Process(self._database, self.limits)
            try:
                process.pipe.send((query, params, max_rows, read))
                answer = self._wait(process, abandoned)
            except (EOFError, OSError, psutil.Error):
                process.kill()
                raise Error(f"the query's process ended, perhaps for lack of memory. {_ADVICE}") from None
            except BaseException:
                process.kill()
                raise
            with self._lock:
                self._idle.append(process)
                if len(self._idle) > 1:
                    self._idle.pop(0).kill()
        if isinstance(answer, Error):
            raise answer
        return answer

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().kill()

    def _wait(self, process: _Process, abandoned: Callable[[], bool]) -> tuple[Any, list[str]] | Error:
        """The process's answer. What it takes to prepare the tables counts toward no limit."""
        seconds, memory = self.limits.seconds, self.limits.memory_bytes
        running, spent, memory_before = False, 0.0, 0
        while not abandoned():
            start = time.monotonic()
            has_message = process.pipe.poll(_POLL_SECONDS)
            if running:
                spent += time.monotonic() - start
                if spent > seconds:
                    raise Error(f"the query was stopped at the limit of {seconds:g} seconds. {_ADVICE}")
                if process.memory() - memory_before > memory:
                    raise Error(f"the query was stopped at the limit of {memory >> 20:,} MB of memory. {_ADVICE}")
            if has_message:
                message = process.pipe.recv()
                if message not in (PREPARING, RUNNING):
                    return message
                running, memory_before = message == RUNNING, process.memory()
        raise Error("the query was stopped.")
