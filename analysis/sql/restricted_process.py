"""The process in which the viewer's queries run. `web/server/queries.py` starts it, watches it and may kill it."""

import contextlib
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ...schema.errors import DataWarning, Error
from ...schema.storage.catalog import Catalog
from ...schema.storage.folder import DatabaseFolder
from .restricted import RestrictedEngine

PREPARING, RUNNING = "preparing", "running"  # Sent whenever the process turns to the tables, or back to the query.
_MAX_RESULT_BYTES = 256 << 20


class TextRows(NamedTuple):
    """A query's result."""

    types: list[str]  # The SQL type of each column.
    rows: pa.Table  # With every value as text.
    warnings: list[str]


def answer_queries(pipe: Connection, database: Path | str, memory_bytes: int) -> None:
    """Answer the arguments of each `RestrictedEngine.select` from the pipe with `TextRows` or an `Error`."""

    @contextlib.contextmanager
    def preparing() -> Iterator[None]:
        pipe.send(PREPARING)
        try:
            yield
        finally:
            pipe.send(RUNNING)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends this process.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    engine = RestrictedEngine(Catalog(DatabaseFolder(database, read_only=True)), memory_bytes, preparing)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            arguments = pipe.recv()
            pipe.send(RUNNING)
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", DataWarning)
                    types, rows = engine.select(*arguments)
                if rows.nbytes > _MAX_RESULT_BYTES:
                    raise Error(f"the result is over the limit of {_MAX_RESULT_BYTES >> 20} MB. Select less.")
                messages = (str(warning.message) for warning in caught if warning.category is DataWarning)
                pipe.send(TextRows(types, rows, list(dict.fromkeys(messages))))
            except Error as error:
                pipe.send(Error(str(error)))


def _exit_with_parent() -> None:
    """A server that is killed cannot stop its queries."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
