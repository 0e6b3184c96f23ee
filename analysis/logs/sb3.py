"""Stable-Baselines3's monitor.csv and evaluations.npz. Its progress.csv is a plain table."""

import os
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, listing, warn
from .csv_reader import CsvReader
from .files import read_text
from .joining import join_tables

_MONITOR_COLUMNS = ("r", "l", "t")  # An episode's return, its length, and the seconds from the start to its end.

# The first line is JSON, but a spreadsheet splits it into cells and doubles its quotes.
_START_TIME = re.compile(r't_start"+: *([0-9]+(?:\.[0-9]*)?)')
_ENVIRONMENT = re.compile(r'env_id"+: *"+([^"]+)')
_COMMENT = re.compile(r'\n#\{.*"t_start".*')  # That of a later job.
_EVALUATION_COLUMNS = {"results": "score", "ep_lengths": "length", "successes": "success"}


def read_monitors(files: Sequence[str], reader: CsvReader) -> pa.Table:
    """The episodes of one run's monitor files, in the order in which they ended.

    Adds `score`, which is `r`, and `step`, the sum of the lengths so far.
    """
    tables, first_lines, reader = [], [], reader._replace(numbers=_MONITOR_COLUMNS, labels=())
    for file in files:
        text = read_text(file)
        first_lines.append(text[:1000])
        table = reader.read(file, _COMMENT.sub("", text))
        names = [name.lower() if name.lower() in _MONITOR_COLUMNS else name for name in table.schema.names]
        if len(files) == 1 and not {"r", "l"} <= set(names):
            return table  # Some other table, which only has such a name.
        tables.append(table if names == table.schema.names else table.rename_columns(names))
    table = tables[0] if len(files) == 1 else _merged(files, tables, first_lines)
    lengths = table["l"].to_numpy()
    steps = lengths.cumsum()
    if len(steps) and not np.isfinite(steps[-1]):
        raise Error(f"an episode in {listing(files)} has no length l, so later steps are unknown. Delete its row.")
    added = {"step": pa.array(steps.astype(np.int64, copy=False)), "score": table["r"]}
    own = table.schema.names
    if clashes := [name for name in own if name.lower() in added]:  # Keys of info may have these names too.
        own = [f"{name} (info)" if name in clashes else name for name in own]
        warn(
            "in a monitor file, score is the return and step is the sum of the lengths. For the key of info that is "
            f"named {clashes[0]!r} too, use the column '{clashes[0]} (info)'."
        )
    return pa.table([*added.values(), *table.columns], [*added, *own])


def _merged(files: Sequence[str], tables: Sequence[pa.Table], first_lines: Sequence[str]) -> pa.Table:
    """The rows of several files by time. Each counts seconds from its own start, and from 0 again in each later job."""
    folder, name = os.path.split(files[0])
    pattern = os.path.join(folder, re.sub(r"\d+(?=\D*$)", "{seed}", name))
    cure = f"If they are separate runs, give the pattern {pattern!r}."
    if len({found[1] for found in map(_ENVIRONMENT.search, first_lines) if found}) > 1:
        raise Error(f"{listing(files)} are taken for one run, but name different environments. {cure}")
    times, jobs, starts = {}, {}, {}
    for file, table, line in zip(files, tables, first_lines, strict=True):
        start = _START_TIME.search(line)
        if start is None or not set(_MONITOR_COLUMNS) <= set(table.schema.names) or table["t"].null_count:
            raise Error(
                f'{file} lacks its first lines, #{{"t_start": ...}} and r,l,t, or a time t, so it cannot be merged '
                f"with the other monitor files of its folder. {cure}"
            )
        starts[file] = float(start[1])
        if len(table):
            times[file] = table["t"].to_numpy() + starts[file]
            jobs[file] = np.cumsum(np.diff(times[file], prepend=-np.inf) < 0)
    if not times:
        return tables[0]
    if len({own[-1] for own in jobs.values()}) > 1:
        raise Error(
            f"the time t goes back more often in {max(jobs, key=lambda file: jobs[file][-1])} than in another monitor "
            f"file of its folder, so their episodes cannot be matched to the jobs that appended them. {cure}"
        )
    # The environments of one run all start before any episode ends.
    latest = max(starts, key=starts.__getitem__)
    if ended := [file for file, own in times.items() if own[jobs[file] == 0][-1] < starts[latest]]:
        raise Error(f"{latest} starts after the last episode of {ended[0]}, so they are not one training. {cure}")
    order = np.lexsort([np.concatenate(list(each.values())) for each in (times, jobs)])
    return join_tables(tables, files).take(order)


def warn_of_unread_monitors(files: Collection[str]) -> None:
    """Warn where only some of a run's numbered monitor files are read, since its steps then come out too few."""
    read: dict[str, set[str]] = {}
    for folder, name in map(os.path.split, files):
        if name[0].isdigit():
            read.setdefault(folder, set()).add(name)
    for folder, names in read.items():
        for name in sorted(set(os.listdir(folder or ".")) - names):
            if re.fullmatch(r"\d+\.monitor\.csv", name):
                warn(
                    f"{os.path.join(folder, name)} is not read, so step leaves out that environment's steps. If it "
                    f"belongs to the same run, read {os.path.join(folder, '*monitor.csv')}."
                )
                return


def read_evaluations(file: str) -> pa.Table:
    """A row for each episode of each evaluation: `step`, `episode`, `score`, `length` and perhaps `success`."""
    try:
        with open(file, "rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            if not {"timesteps", "results"} <= set(archive.files):
                raise Error(f"{file} has the arrays {listing(archive.files)}, and not 'timesteps' and 'results'.")
            steps = archive["timesteps"]
            arrays = {column: archive[name] for name, column in _EVALUATION_COLUMNS.items() if name in archive.files}
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"cannot read {file} as the evaluations.npz of Stable-Baselines3: {error}") from None
    scores = arrays["score"]
    if steps.ndim != 1 or scores.shape[:1] != steps.shape or not scores.size:
        raise Error(f"{file} must have a row of results for each timestep, not shapes {scores.shape}, {steps.shape}.")
    count = scores.size // len(steps)
    columns = {"step": steps.repeat(count), "episode": np.arange(scores.size) % count}
    # Successes are listed only for the episodes that report one, so fewer cannot be matched to their episodes.
    return pa.table(columns | {name: array.ravel() for name, array in arrays.items() if array.size == scores.size})
