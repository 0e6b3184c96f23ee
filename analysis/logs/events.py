"""The scalars of TensorBoard event files, read with the `tensorboard` package."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, naming_extras, warn
from .column_names import EVENT_STEP, is_score
from .files import warn_of_cut_row
from .joining import group_numbers
from .long_form import spread, with_columns
from .restores import CURES, Fall, abandoned, with_abandoned

HPARAMS = b"hparams"  # In the metadata of a table that holds only what `add_hparams` wrote.
_FRAMING_BYTES = 16  # Around each record: its length, and two checksums.


class _Scalar(NamedTuple):
    step: int
    wall_time: float
    value: float
    tag: str
    file: str


class _File(NamedTuple):
    scalars: list[_Scalar]
    purges: list[tuple[int, int]]  # After how many scalars it voids the earlier ones from which step, as `purge_step`.
    of_hparams: bool


def read_events(paths: Sequence[str], restores: bool | None) -> pa.Table:
    """One run's scalars: `event_step`, `wall_time`, and a column for each tag.

    A step has one row, or as many as the values that one tag has at that step.
    """
    files = [_read_file(path) for path in sorted(paths)]  # Their names start with the time.
    if curves := any(file.scalars and not file.of_hparams for file in files):
        files = [file for file in files if not file.of_hparams or any(scalar.step for scalar in file.scalars)]
    scalars: list[_Scalar] = []
    for file in files:
        start = 0
        for stop, step in file.purges:
            scalars, start = [scalar for scalar in scalars + file.scalars[start:stop] if scalar.step < step], stop
        scalars += file.scalars[start:]
    count = sum(len(file.scalars) for file in files)
    while restores is not False:
        try:
            scalars = _not_abandoned(scalars, restores)
            break
        except Fall as fall:
            _refuse_or_leave_out(fall, scalars[fall.before], scalars[fall.after])
            others = [scalar for scalar in scalars if scalar.tag != scalars[fall.after].tag]
            scalars, count = others, count - len(scalars) + len(others)
    steps, times, values = (np.array([scalar[field] for scalar in scalars]) for field in range(3))
    tags = pa.array([scalar.tag for scalar in scalars], pa.string()).dictionary_encode()
    first, columns = spread(steps, tags.indices.to_numpy(), tags.dictionary.to_pylist(), pa.array(values, pa.float64()))
    table = with_columns(pa.table({EVENT_STEP: steps[first].astype(np.int64), "wall_time": times[first]}), columns)
    table = with_abandoned(table, count - len(scalars))
    return table.replace_schema_metadata({HPARAMS: ""}) if scalars and not curves else table


def _not_abandoned(scalars: list[_Scalar], restores: bool | None) -> list[_Scalar]:
    steps, times = (np.array([scalar[field] for scalar in scalars], np.float64) for field in range(2))
    labels = pa.table({"tag": [scalar.tag for scalar in scalars], "file": [scalar.file for scalar in scalars]})
    tags, files = (group_numbers(labels, [name]) for name in labels.column_names)
    order = np.argsort(tags, kind="stable")
    same_tag, falls, earlier = np.diff(tags[order]) == 0, np.diff(steps[order]) < 0, np.diff(times[order]) < 0
    for at in np.flatnonzero(same_tag & falls & earlier & (np.diff(files[order]) > 0)) if not restores else ():
        raise Fall(steps, order[at], order[at + 1])  # Two programs wrote at the same time.
    return list(itertools.compress(scalars, ~abandoned(steps, tags, files, restores)))


def _refuse_or_leave_out(fall: Fall, before: _Scalar, after: _Scalar) -> None:
    problem = f"the step of {after.tag!r} in {after.file} {fall}."
    if before.file != after.file:
        pattern = os.path.join(os.path.dirname(after.file), "*tfevents.{run}")
        raise Error(f"{problem} {CURES} If each file is a training run, give the pattern {pattern!r}.")
    if is_score(after.tag):
        raise Error(f"{problem} {CURES}")
    warn(f"{problem} That tag is left out. {CURES}")  # It may count the steps of each episode.


def _read_file(file: str) -> _File:
    with naming_extras("reading TensorBoard event files"):
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.util.tensor_util import make_ndarray
    scalars: list[_Scalar] = []
    purges = []
    plugins: dict[str, str] = {}  # Only a tag's first value need say what kind it is.
    for event in map(Event.FromString, _records(file)):
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            purges.append((len(scalars), event.step))
        step, wall_time = event.step, event.wall_time
        for value in event.summary.value:
            if value.HasField("simple_value"):
                scalars.append(_Scalar(step, wall_time, value.simple_value, value.tag, file))
            elif plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                scalars.append(_Scalar(step, wall_time, make_ndarray(value.tensor).item(), value.tag, file))
    of_hparams = "hparams" in plugins.values() and len({scalar.tag for scalar in scalars}) == len(scalars)
    return _File(scalars, purges, of_hparams)


def _records(file: str) -> Iterator[bytes]:
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        raise Error(f"cannot read {file}: there is no such file, or no permission to read it.")
    size, read = os.path.getsize(file), 0
    for record in RawEventFileLoader(os.path.abspath(file)).Load():
        read += len(record) + _FRAMING_BYTES
        yield record
    if read >= size:
        return
    # The loader stops at a bad record, without an error. A crash leaves part of one record, or zeros.
    with open(file, "rb") as stream:
        stream.seek(read)
        rest = stream.read(size - read).rstrip(b"\0")
    length = int.from_bytes(rest[:8], "little")
    if len(rest) > length + _FRAMING_BYTES or length >= 2**32:
        what = f"is damaged after {read:,} of its {size:,} bytes" if read else "is not a TensorBoard event file"
        raise Error(f"{file} {what}. Copy it again, as binary.")
    warn_of_cut_row(file)
