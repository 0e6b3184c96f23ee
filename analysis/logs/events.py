"""The scalars of TensorBoard event files, read with the `tensorboard` package."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, naming_extras, warn
from .column_names import EVENT_STEP, is_score
from .files import warn_of_cut_row
from .long_form import spread, with_columns
from .restores import Fall, abandoned, with_abandoned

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


def read_events(paths: Sequence[str]) -> pa.Table:
    """One run's scalars: `event_step`, `wall_time`, and a column for each tag.

    A step has one row, or as many as the values that one tag has at that step.
    """
    files = [_read_file(path) for path in sorted(paths)]  # Their names start with the time.
    if curves := any(file.scalars and not file.of_hparams for file in files):
        files = [file for file in files if not file.of_hparams or any(scalar.step for scalar in file.scalars)]
    by_tag: dict[str, list[_Scalar]] = {}
    count = 0
    for file in files:
        count, start = count + len(file.scalars), 0
        for stop, step in [*file.purges, (len(file.scalars), None)]:
            for scalar in file.scalars[start:stop]:
                by_tag.setdefault(scalar.tag, []).append(scalar)
            if step is not None:
                by_tag = {tag: [scalar for scalar in own if scalar.step < step] for tag, own in by_tag.items()}
            start = stop
    kept = {}
    for tag, own in by_tag.items():
        try:
            kept[tag] = _not_abandoned(own)
        except Fall as fall:
            _refuse_or_leave_out(fall, own)
            count -= len(own)
    scalars = [scalar for own in kept.values() for scalar in own]
    steps, times, values = (np.array([scalar[field] for scalar in scalars]) for field in range(3))
    tags = np.repeat(np.arange(len(kept)), [len(own) for own in kept.values()])
    first, columns = spread(steps, tags, list(kept), pa.array(values, pa.float64()))
    table = with_columns(pa.table({EVENT_STEP: steps[first].astype(np.int64), "wall_time": times[first]}), columns)
    table = with_abandoned(table, count - len(scalars))
    return table.replace_schema_metadata({HPARAMS: ""}) if scalars and not curves else table


def _not_abandoned(scalars: list[_Scalar]) -> list[_Scalar]:
    """Of one tag's scalars, those that no restore has replaced."""
    falls = [at for at in range(1, len(scalars)) if scalars[at].step < scalars[at - 1].step]
    if not falls:
        return scalars
    steps = np.array([scalar.step for scalar in scalars], np.float64)
    later = steps.copy()
    for at in falls:
        if scalars[at].file != scalars[at - 1].file:
            if scalars[at].wall_time < scalars[at - 1].wall_time:  # Two programs wrote at the same time.
                raise Fall(steps, at, steady=True)
            later[at] = np.inf
    return [scalar for scalar, gone in zip(scalars, abandoned(steps, later), strict=True) if not gone]


def _refuse_or_leave_out(fall: Fall, scalars: Sequence[_Scalar]) -> None:
    before, after = scalars[fall.position - 1 : fall.position + 1]
    problem = f"the step of {after.tag!r} in {after.file} {fall}."
    if before.file != after.file:
        pattern = os.path.join(os.path.dirname(after.file), "*tfevents.{run}")
        raise Error(f"{problem} To read each file as a training run, give the pattern {pattern!r}.")
    if is_score(after.tag):
        raise Error(f"{problem} Log each training run to a folder of its own, against a step that only rises.")
    warn(f"{problem} That tag is left out.")  # It may count the steps of each episode, and the file cannot be edited.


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
