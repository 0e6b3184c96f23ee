"""`read_scores`: many files of any format as one table, with what their paths say as columns."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.errors import Error, listing, warn
from ...schema.path_patterns import typed_values
from ..output_files import PathLike
from .column_names import ABANDONED, LOG_FILE, METHOD_NAMES, PARTED_BY, is_counter, is_step
from .csv_cells import read_cells
from .csv_reader import CsvReader
from .events import HPARAMS, read_events
from .files import PARQUET_ENDINGS, read_parquet, read_text, table_path
from .joining import join_tables
from .json_lines import read_json
from .long_form import key_and_value, widened
from .numbers import is_number
from .paths import Log, find_logs, method_names, training_runs
from .restores import parted_by, with_abandoned, without_abandoned
from .sb3 import read_evaluations, read_monitors, warn_of_unread_monitors
from .wandb import chart_series, rows_of_chart

_CHART, _LONG_FORM = b"chart", b"long form"  # Marks in the metadata of one log's table.


def read_scores(
    paths: PathLike | Sequence[PathLike], *, decimal: str | None = None, restores: bool | None = None
) -> pa.Table:
    """Read tables of scores and training logs as one Arrow table.

    `paths` is a file, a folder, a pattern such as "logs/{method}/{seed}/progress.csv" whose fields become columns,
    or a list of those. The formats are CSV, Parquet, JSON, Stable-Baselines3's monitor.csv, progress.csv and
    evaluations.npz, Spinning Up's progress.txt, TensorBoard event files, and the history and chart exports of
    Weights & Biases. CSV and JSON may be compressed with gzip.

    Where a job was restored from a checkpoint, the rows that it abandoned are dropped, and the column
    `abandoned_rows` counts them for each log. A fall in step that may have another cause is refused, unless
    `restores` is True, which takes every fall for a restore, or False, which keeps every row.

    Columns keep their names, and what was not logged is NULL. `method` is named for the file where nothing else
    gives it, and a log's `log_file` is where each row came from. `decimal` is "." or ",", for a CSV file in which
    a number could be read both ways.
    """
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise Error(f"paths must be a path, a pattern, or a list of at least one of those, not {paths!r:.80}.")
    if not isinstance(restores, bool | None):
        raise Error(f"restores must be True, False or None, not {restores!r:.80}.")
    return read_files([os.fspath(path) for path in listed], CsvReader(decimal, restores=restores))


def read_files(paths: Sequence[str], reader: CsvReader) -> pa.Table:
    """`read_scores`, with a reader that may know which columns will be used."""
    _check_decimal(reader.decimal)
    logs = find_logs(paths)
    if len(logs) == 1 and logs[0].kind == "table" and not logs[0].fields:
        reader = reader._replace(alone=True)
    logs, tables = _without_hparams(logs, [_read_log(log, reader) for log in logs])
    warn_of_unread_monitors([file for log in logs if log.kind == "monitor" for file in log.files])
    runs = training_runs(logs)
    tables = [_joined_jobs([logs[job] for job in run], [tables[job] for job in run], reader) for run in runs]
    logs = [logs[run[0]] for run in runs]
    methods = method_names(logs)
    owners = np.repeat(np.arange(len(logs)), [len(table) for table in tables])
    if empty := [log.path for log, table in zip(logs, tables, strict=True) if not len(table)]:
        if len(empty) == len(logs):
            raise Error(f"{listing(empty, 3)} has no rows of scores. A log has none until training writes the first.")
        warn(f"there are no rows in {listing(empty, 3)}, as where a run has only begun or has failed. It is left out.")

    charts = np.array([_is_marked(table, _CHART) for table in tables])
    table = join_tables(tables, [log.path for log in logs]).replace_schema_metadata()
    is_log = any(own.schema.metadata for own in tables) or _is_log(logs, table.column_names, reader)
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
    file = str(table_path(file))
    if file.lower().endswith(PARQUET_ENDINGS):
        return read_parquet(file)
    _check_decimal(decimal)
    reader, cells = CsvReader(decimal), read_cells(file, read_text(file), frozenset())
    named = [(name, column) for name, column in zip(cells.header, cells.columns, strict=True) if name]
    if len(named) != 3 or is_number(named[2][0]):
        raise Error(
            f"{file} must have a header of three columns (the task, the score that maps to 0, the score that maps "
            f"to 1), but starts with {listing(filter(None, cells.header)) or 'nothing'}."
        )
    arrays = [reader.as_labels(cells, *named[0]), *(reader.as_numbers(cells, *column) for column in named[1:])]
    return pa.table(arrays, [name for name, _ in named])


def _check_decimal(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise Error(f"decimal (--decimal) is the mark before a fraction, '.' or ',', not {decimal!r}.")


def _is_marked(table: pa.Table, mark: bytes) -> bool:
    return mark in (table.schema.metadata or ())


def _read_log(log: Log, reader: CsvReader) -> pa.Table:
    file = log.path
    match log.kind:
        case "monitor":
            return read_monitors(log.files, reader)
        case "events":
            return read_events(log.files, reader.restores)
        case "evaluations":
            table = read_evaluations(file)
        case "json":
            table = read_json(file)
        case _ if file.lower().endswith(PARQUET_ENDINGS):
            table = read_parquet(file)
        case _:
            spinning_up = log.kind == "progress" and ".txt" in file[-7:].lower()  # Tabs, and always a decimal point.
            table = (reader._replace(decimal=".") if spinning_up else reader).read(file, read_text(file))
    # One who names a run's own column wants the chart as it is, and one who names the key or value the long form.
    if series := chart_series(table.column_names):
        as_it_is = set(series) & set(reader.numbers)
        return table if as_it_is else rows_of_chart(table, file).replace_schema_metadata({_CHART: ""})
    cure = "If a second training starts, give each a file of its own, or a column such as seed."
    table = without_abandoned(table, file, reader, cure)
    if not (long_form := key_and_value(table)):
        return table
    is_named = set(map(str.lower, long_form)) & set(map(str.lower, [*reader.labels, *reader.numbers]))
    if not is_named and any(is_step(name) or is_counter(name) for name in table.column_names):
        return widened(table, *long_form).replace_schema_metadata({_LONG_FORM: ""})
    return parted_by(table, long_form[:1]) if len(table[long_form[0]].unique()) > 1 else table


def _without_hparams(logs: list[Log], tables: list[pa.Table]) -> tuple[list[Log], list[pa.Table]]:
    """Leave out the subfolders in which TensorBoard's `add_hparams` repeats a run's final values at step 0."""
    marked = [_is_marked(table, HPARAMS) for table in tables]
    if not any(marked):
        return logs, tables
    folders = [os.path.dirname(os.path.abspath(log.path)) + os.sep for log in logs]
    curves = tuple(
        folder for folder, mark, table in zip(folders, marked, tables, strict=True) if len(table) and not mark
    )
    kept = [at for at, folder in enumerate(folders) if not (marked[at] and folder.startswith(curves))]
    return [logs[at] for at in kept], [tables[at] for at in kept]


def _joined_jobs(logs: Sequence[Log], tables: Sequence[pa.Table], reader: CsvReader) -> pa.Table:
    """The logs of one training run's jobs as one."""
    if len(logs) == 1:
        return tables[0]
    paths, starts = [log.path for log in logs], np.cumsum([len(table) for table in tables]).tolist()
    earlier = sum(table[ABANDONED][0].as_py() for table in tables if ABANDONED in table.column_names and len(table))
    table = with_abandoned(join_tables(tables, paths), earlier)
    cure = "If they are not the jobs of one training run, put a field such as {run} where their paths differ."
    return without_abandoned(table, listing(paths, 3), reader, cure, starts)


def _is_log(logs: Sequence[Log], columns: Sequence[str], reader: CsvReader) -> bool:
    """Whether a program wrote the rows as it trained. In a plain table, an empty cell is a score that is missing."""
    if any(log.kind not in ("table", "json") for log in logs) or ABANDONED in columns or PARTED_BY in columns:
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
