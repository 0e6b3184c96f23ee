"""The scalars of TensorBoard event files, read with the `tensorboard` package."""

import collections
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ...schema.errors import Error, naming_extras, warn
from .column_names import EVENT_STEP

_FRAMING_BYTES = 16  # Around each record: its length, and two checksums.


class _Scalar(NamedTuple):
    step: int
    wall_time: float
    tag: str
    value: float


def read_events(files: Sequence[str]) -> pa.Table:
    """One run's scalars: `event_step`, `wall_time`, and a column for each tag.

    A step has one row, or as many as the values that one tag has at that step.
    """
    scalars: list[_Scalar] = []
    for file in sorted(files):  # Their names start with the time.
        later, restart = _read_file(file)
        if restart is not None:
            scalars = [scalar for scalar in scalars if scalar.step < restart]
        last = {scalar.tag: scalar.step for scalar in scalars}
        if last and any(scalar.step < last.get(scalar.tag, scalar.step) for scalar in later):
            warn(
                f"{file} repeats steps of an earlier event file in its folder, and both count as one run. If they are "
                "separate runs, give each a folder. If one was abandoned, move it away."
            )
        scalars += later
    rows: dict[tuple[int, int], int] = {}  # By step, and by how often the tag has come before at that step.
    repeats: dict[tuple[int, str], int] = {}
    times: dict[int, float] = {}
    cells: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for step, wall_time, tag, value in sorted(scalars, key=lambda scalar: scalar.step):
        repeat = repeats[step, tag] = repeats.get((step, tag), -1) + 1
        row = rows.setdefault((step, repeat), len(rows))
        times.setdefault(row, wall_time)
        cells[tag][row] = value
    columns = {
        EVENT_STEP: pa.array([step for step, _ in rows], pa.int64()),
        "wall_time": pa.array(list(times.values()), pa.float64()),
    }
    for tag, column in cells.items():
        columns[f"{tag} (tag)" if tag in columns else tag] = pa.array([*map(column.get, times)], pa.float64())
    return pa.table(columns)


def _read_file(file: str) -> tuple[list[_Scalar], int | None]:
    """A file's scalars, and the step from which it says that earlier ones are void, as `purge_step` does."""
    with naming_extras("reading TensorBoard event files"):
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.util.tensor_util import make_ndarray
    scalars: list[_Scalar] = []
    restart = None
    plugins: dict[str, str] = {}  # Only a tag's first value need say what kind it is.
    for event in map(Event.FromString, _records(file)):
        if event.HasField("session_log") and event.session_log.status == SessionLog.START:
            restart = event.step if restart is None else min(restart, event.step)
            scalars = [scalar for scalar in scalars if scalar.step < event.step]
        step, wall_time = event.step, event.wall_time
        for value in event.summary.value:
            if value.HasField("simple_value"):
                scalars.append(_Scalar(step, wall_time, value.tag, value.simple_value))
            elif plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                scalars.append(_Scalar(step, wall_time, value.tag, make_ndarray(value.tensor).item()))
    return scalars, restart


def _records(file: str) -> Iterator[bytes]:
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        raise Error(f"cannot read {file}: there is no such file, or no permission to read it.")
    size, read = os.path.getsize(file), 0
    for record in RawEventFileLoader(os.path.abspath(file)).Load():
        read += len(record) + _FRAMING_BYTES
        yield record
    # The loader stops at a damaged record, without an error.
    if size and not read:
        raise Error(f"{file} is not a TensorBoard event file, or is damaged at its start. Copy it again, as binary.")
    if read < size:
        warn(
            f"{file} is cut short or damaged after {read:,} of its {size:,} bytes, and the rest is left out. "
            "Unless it is still being written, copy it again."
        )
