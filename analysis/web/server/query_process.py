"""The process in which the viewer's queries run. `queries.py` starts it, watches it and may kill it."""

import contextlib
import io
import itertools
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ....schema.errors import DataWarning, Error
from ....schema.storage.catalog import Catalog
from ....schema.storage.files import retry_if_removed
from ....schema.storage.folder import DatabaseFolder
from ...exchange.rows import flat_cell, write_csv_rows
from ...sql.engine import QueryParams
from ...sql.restricted import RestrictedEngine, Result

PREPARING, RUNNING = "preparing", "running"  # Sent whenever the process turns to the tables, or back to the query.
_MAX_DOWNLOAD_BYTES = 256 << 20
_MAX_CELL_LENGTH = 10_000  # On the page. A download holds every character.
_NUMERIC_TYPE_ENDINGS = ("int", "integer", "float", "double", "decimal")


class ResultColumn(TypedDict):
    name: str
    type: str
    numeric: bool


class ResultPage(TypedDict):
    columns: list[ResultColumn]
    rows: list[list[str | None]]
    more: bool  # Whether the result has further rows.


def result_page(result: Result, max_rows: int) -> ResultPage:
    columns: list[ResultColumn] = [
        {"name": name, "type": str(type_), "numeric": type_.id.endswith(_NUMERIC_TYPE_ENDINGS)}
        for name, type_ in zip(result.columns, result.types, strict=True)
    ]
    single = [column["type"].rstrip("[]") == "FLOAT" for column in columns]
    rows = [list(map(_cell_text, row, single)) for row in itertools.islice(result.rows, max_rows)]
    return {"columns": columns, "rows": rows, "more": next(result.rows, None) is not None}


def all_rows(result: Result, max_rows: int) -> list[tuple[Any, ...]]:
    return list(result.rows)


def _cell_text(value: Any, single_precision: bool) -> str | None:
    if (value := flat_cell(_shortest(value) if single_precision else value)) is None:
        return None
    if len(text := str(value)) <= _MAX_CELL_LENGTH:
        return text
    return f"{text[:_MAX_CELL_LENGTH]}… ({len(text) - _MAX_CELL_LENGTH:,} more characters are in the download)"


def _shortest(value: Any) -> Any:
    """A FLOAT, or lists of them, with the fewest digits that identify it."""
    return list(map(_shortest, value)) if isinstance(value, list) else value and float(str(np.float32(value)))


def csv_file(result: Result, max_rows: int) -> bytes:
    """What `rollbook sql --format csv` prints. It is refused if too large: a part would pass for the whole result."""
    file = io.StringIO()
    write_csv_rows(file, result.columns, itertools.islice(result.rows, max_rows))
    if next(result.rows, None) or file.tell() > _MAX_DOWNLOAD_BYTES:
        raise Error(
            f"a download holds at most {max_rows:,} rows and {_MAX_DOWNLOAD_BYTES >> 20} MB. Add a LIMIT, or use "
            "rollbook sql --format csv."
        )
    return file.getvalue().encode()


def answer_queries(pipe: Connection, database: Path | str, memory_bytes: int) -> None:
    """Answer each query from the pipe with what its `read` makes of the result and its warnings, or with an `Error`."""

    @contextlib.contextmanager
    def preparing() -> Iterator[None]:
        pipe.send(PREPARING)
        try:
            yield
        finally:
            pipe.send(RUNNING)

    @retry_if_removed
    def answer(query: str, params: QueryParams, max_rows: int, read: Callable[[Result, int], object]) -> object:
        with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
            result = read(engine.select(query, params, max_rows + 1), max_rows)  # One more, to see if there are more.
        return result, list(dict.fromkeys(str(one.message) for one in caught if one.category is DataWarning))

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends this process.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    engine = RestrictedEngine(Catalog(DatabaseFolder(database, read_only=True)), memory_bytes, preparing)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            arguments = pipe.recv()
            pipe.send(RUNNING)
            try:
                pipe.send(answer(*arguments))
            except Error as error:
                pipe.send(Error(str(error)))


def _exit_with_parent() -> None:
    """A server that is killed cannot stop its queries."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
