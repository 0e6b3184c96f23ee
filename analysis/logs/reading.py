"""`read_scores`: many files of any format as one table, with what their paths say as columns."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.errors import Error, listing, warn
from ...schema.path_patterns import typed_values
from ..output_files import PathLike
from .column_names import LOG_FILE, METHOD_NAMES, is_step
from .csv_cells import read_cells
from .csv_reader import CsvReader
from .events import read_events
from .files import PARQUET_ENDINGS, read_bytes, read_parquet, table_path
from .joining import join_tables
from .json_lines import read_json_lines
from .paths import Log, find_logs, method_names
from .sb3 import read_evaluations, read_monitors, warn_of_unread_monitors
from .text_columns import TextColumn, check_decimal, is_number
from .wandb import chart_series, rows_of_chart


def read_scores(paths: PathLike | Sequence[PathLike], *, decimal: str | None = None) -> pa.Table:
    """Read tables of scores and training logs as one Arrow table.

    `paths` is a file, a folder, a pattern such as "logs/{method}/{seed}/progress.csv" whose fields become columns,
    or a list of those. The formats are CSV, Parquet, JSON lines, Stable-Baselines3's monitor.csv, progress.csv and
    evaluations.npz, TensorBoard event files, and the history and chart exports of Weights & Biases.

    Columns keep their names, and what was not logged is NULL. `method` is named for the file where nothing else
    gives it, and a log's `log_file` is where each row came from. `decimal` is "." or ",", for a CSV file in which
    a number could be read both ways.
    """
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise Error(f"paths must be a path, a pattern, or a list of at least one of those, not {paths!r:.80}.")
    return read_files([os.fspath(path) for path in listed], CsvReader(decimal))


def read_files(paths: Sequence[str], reader: CsvReader) -> pa.Table:
    """`read_scores`, with a reader that may know which columns will be used."""
    logs = find_logs(paths)
    if len(logs) == 1 and logs[0].kind == "table" and not logs[0].fields:
        reader = reader._replace(alone=True)
    tables = [_read_log(log, reader) for log in logs]
    methods = method_names(logs)
    owners = np.repeat(np.arange(len(logs)), [len(table) for table in tables])
    if empty := [log.path for log, table in zip(logs, tables, strict=True) if not len(table)]:
        if len(empty) == len(logs):
            raise Error(f"{listing(empty, 3)} has no rows of scores. A log has none until training writes the first.")
        warn(f"there are no rows in {listing(empty, 3)}, as where a run has only begun or has failed. It is left out.")
    warn_of_unread_monitors([file for log in logs if log.kind == "monitor" for file in log.files])

    charts = np.array([bool(table.schema.metadata) and b"chart" in table.schema.metadata for table in tables])
    table = join_tables(tables, [log.path for log in logs]).replace_schema_metadata()
    is_log = charts.any() or _is_log(logs, table.column_names, reader)
    for field in dict.fromkeys(field for log in logs for field in log.fields):
        table = _with_field(table, field, logs, owners)
    if not any(name.lower() in METHOD_NAMES[1:] for name in table.column_names):
        names = pa.array(methods).take(owners)
        # A chart's runs may be different methods, so they are not averaged unless the user says so.
        table = _with_method(table, pc.if_else(charts[owners], table["run"], names) if charts.any() else names, owners)
    if LOG_FILE not in table.column_names and is_log:
        table = table.append_column(LOG_FILE, pa.array([log.path for log in logs]).take(owners))
    return table


def read_reference(file: str, decimal: str | None) -> pa.Table:
    """Read a table of three columns: the task, the score that maps to 0, the score that maps to 1."""
    path = table_path(file)
    if path.suffix.lower() in PARQUET_ENDINGS:
        return read_parquet(path)
    check_decimal(decimal)
    cells = read_cells(path, lambda row: min(3, sum(map(bool, row))))
    columns = [TextColumn(cells, position, decimal) for position, name in enumerate(cells.header) if name]
    if len(columns) != 3 or is_number(columns[2].name):
        raise Error(
            f"{path} must have a header of three columns (the task, the score that maps to 0, the score that maps "
            f"to 1), but starts with {listing(filter(None, cells.header))}."
        )
    arrays = [columns[0].labels(), columns[1].numbers(), columns[2].numbers()]
    return pa.table(arrays, [column.name for column in columns])


def _read_log(log: Log, reader: CsvReader) -> pa.Table:
    file = log.path
    match log.kind:
        case "monitor":
            return read_monitors(log.files, reader)
        case "evaluations":
            return read_evaluations(file)
        case "events":
            return read_events(log.files)
        case "json":
            return read_json_lines(file)
    if file.lower().endswith(PARQUET_ENDINGS):
        return read_parquet(Path(file))
    data = read_bytes(file)
    table = reader.read(file, data)
    # One who names a run's own column wants the chart as it is.
    if b"__MIN" in data and (series := chart_series(table.column_names)) and not set(series) & set(reader.numbers):
        return rows_of_chart(table, file).replace_schema_metadata({"chart": ""})
    return table


def _is_log(logs: Sequence[Log], columns: Sequence[str], reader: CsvReader) -> bool:
    """Whether a program wrote the rows as it trained. In a plain table, an empty cell is a score that is missing."""
    if any(log.kind not in ("table", "json") for log in logs):
        return True
    if reader.finds_all_in(columns):  # The user's own table, unless its step is named as a logger names it.
        return any(name == "_step" or ("/" in name and is_step(name)) for name in columns)
    return any(map(is_step, [*columns, *logs[0].fields]))


def _with_field(table: pa.Table, field: str, logs: Sequence[Log], owners: NDArray[np.intp]) -> pa.Table:
    """Add a field of the patterns as a column. `owners` is the position in `logs` of each row's log."""
    texts = list(dict.fromkeys(log.fields[field] for log in logs if field in log.fields))
    typed = dict(zip(texts, typed_values(texts), strict=True))
    values = pa.array([typed[log.fields[field]] if field in log.fields else None for log in logs]).take(owners)
    name = next((name for name in table.column_names if name.lower() == field.lower()), None)
    if name is None:
        return table.append_column(field, values)
    own = table[name]
    if own.type != values.type:
        own, values = own.cast(pa.string()), values.cast(pa.string())
    if (row := pc.index(pc.not_equal(own, values), True).as_py()) >= 0:
        raise Error(
            f"{logs[owners[row]].path} has {own[row].as_py()!r} in its column {name!r}, and {values[row].as_py()!r} in "
            f"its path. Give the field {{{field}}} another name."
        )
    return table.set_column(table.column_names.index(name), name, pc.coalesce(own, values))


def _with_method(table: pa.Table, names: pa.Array, owners: NDArray[np.intp]) -> pa.Table:
    """Give these names to the rows of the logs that name no method."""
    name = next((name for name in table.column_names if name.lower() == "method"), None)
    if name is None:
        return table.append_column("method", names)
    if not table[name].null_count:
        return table
    unnamed = np.bincount(owners, table[name].is_valid().to_numpy())[owners] == 0
    if not unnamed.any():
        return table
    methods = pc.if_else(unnamed, names, table[name].cast(pa.string()))
    return table.set_column(table.column_names.index(name), name, methods)
