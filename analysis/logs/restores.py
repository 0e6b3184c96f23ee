"""Drops the rows that a job abandoned when it was restored from a checkpoint, and refuses any other fall in step.

Within one training run and one measured column, a fall in step is a restore if the steps then rise steadily, from above
the first logged step. The earlier rows from that step on were abandoned.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.errors import Error
from .column_names import (
    ABANDONED,
    EVENT_STEP,
    LABEL_NAMES,
    LOGGER_STEPS,
    PARTED_BY,
    is_clock,
    is_counter,
    is_score,
    is_step,
    may_be_length,
)
from .joining import group_numbers

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# These change from job to job, or are measured, so a change in one does not make another training run.
_NO_LABEL = re.compile(r"job|slurm|pid$|host|node|restart|requeue|resume|attempt|loss|length", re.IGNORECASE)


class Fall(Exception):
    """A fall in step that is no restore. If it is `steady`, training began again. Otherwise the steps have no order."""

    def __init__(self, steps: Floats, position: int, steady: bool) -> None:
        cause = "as when a second training starts" if steady else "and does not then rise steadily"
        super().__init__(f"falls from {steps[position - 1]:,.10g} to {steps[position]:,.10g}, {cause}")
        self.position, self.steady = position, steady


def abandoned(steps: Floats, later: Floats | None = None) -> Mask:
    """Which of the steps [N] of one run and column were abandoned. Raises `Fall`.

    A job that has logged one step so far shows no rise. `later` [N] is then the highest step that the run is known
    to reach after each row, or infinity where a new file shows that a job began.
    """
    falls = np.flatnonzero(steps[1:] < steps[:-1]) + 1
    starts, ends = np.r_[0, falls], np.r_[falls, len(steps)] - 1
    rises = (steps[ends] if later is None else np.r_[steps[ends[:-1]], max(steps[-1], later[starts[-1]])]) > steps[
        starts
    ]
    if len(falls) and not rises.all():
        raise Fall(steps, int(falls[max(0, rises.argmin() - 1)]), steady=False)
    if len(again := falls[steps[falls] <= steps[0]]):
        raise Fall(steps, int(again[0]), steady=True)
    restored = np.full(len(steps), np.inf)
    restored[falls - 1] = steps[falls]
    return np.asarray(steps >= np.minimum.accumulate(restored[::-1])[::-1])


def with_abandoned(table: pa.Table, count: int) -> pa.Table:
    """Set the count of a log's abandoned rows. It is a column, so that it reaches a statistic through any filter."""
    if ABANDONED in table.column_names:
        table = table.drop_columns(ABANDONED)
    return table.append_column(ABANDONED, pa.array(np.full(len(table), count))) if count else table


def without_abandoned(
    table: pa.Table, where: str, labels: Sequence[str], cure: str, file_starts: Sequence[int] = ()
) -> pa.Table:
    """A log's rows that still count. `labels`, and the usual ones such as the seed, tell its runs apart.

    If another column might tell them apart, nothing is dropped. The column `PARTED_BY` then names it, and a
    statistic that pools its values is refused.
    """
    names = table.column_names
    counts = [EVENT_STEP] if EVENT_STEP in names else list(filter(is_step, names)) or list(filter(is_counter, names))
    steps = {name: _floats(table, name) for name in counts if _is_numeric(table, name)}
    falling = [name for name, values in steps.items() if _falls(values)]
    if not falling:
        return table
    known = LABEL_NAMES | set(map(str.casefold, labels))
    keys = [name for name in names if name.casefold() in known and name not in steps]
    runs = group_numbers(table, keys)
    falling = [name for name in falling if _falls(steps[name], runs)]
    # Where another count of environment steps only rises, those that fall count something else.
    if not falling or any(name not in falling and name not in LOGGER_STEPS for name in steps):
        return table
    step = min(falling, key=lambda name: (name in LOGGER_STEPS, may_be_length(name), np.isnan(steps[name]).sum()))
    others = [name for name in names if name not in (*steps, ABANDONED, PARTED_BY) and name.casefold() not in known]
    others = [name for name in others if not is_clock(name)]
    counters = [name for name in others if is_counter(name) and _is_numeric(table, name)]
    if may_be_length(step) and any(_only_rises(_floats(table, name), runs) for name in counters):
        return table
    measured = [name for name in others if name not in counters and table[name].type != pa.string()]

    fall, dropped = None, {}
    try:
        dropped = _abandoned_cells(table, steps[step], runs, measured, file_starts)
    except Fall as error:
        fall = error
    if not fall and not dropped:
        return table
    # A count of episodes may also start again for each evaluation, or be out of order with no episode twice.
    if is_counter(step) and (fall or not _comes_back(steps[step], runs)):
        return table
    for name in _possible_labels(table, others if fall else [name for name in others if name not in counters]):
        if not _falls(steps[step], group_numbers(table, [*keys, name])):
            return table if PARTED_BY in names else table.append_column(PARTED_BY, pa.repeat(name, len(table)))
    if fall and not fall.steady and may_be_length(step):
        return table  # A curve refuses to take it for the step.
    if fall:
        raise Error(f"{step} in {where} {fall}. {cure if fall.steady else 'Sort each run by step, or rename it.'}")
    touched, kept = np.logical_or.reduce(list(dropped.values())), np.zeros(len(table), bool)
    for name in measured:
        if name in dropped:
            table = table.set_column(names.index(name), name, pc.if_else(dropped[name], None, table[name]))
        kept |= table[name].is_valid().to_numpy()
    earlier = table[ABANDONED][0].as_py() if ABANDONED in names else 0
    return with_abandoned(table.filter(kept | ~touched), earlier + int(touched.sum()))


def _abandoned_cells(
    table: pa.Table, steps: Floats, runs: NDArray[np.int64], measured: Sequence[str], file_starts: Sequence[int]
) -> dict[str, Mask]:
    """For each of the columns that has abandoned cells, which those are."""
    dropped = {name: np.zeros(len(table), bool) for name in measured}
    logged = {name: table[name].is_valid().to_numpy() for name in measured}
    files = np.searchsorted(file_starts, np.arange(len(table)), "right")
    order = np.argsort(runs, kind="stable")
    order = order[~np.isnan(steps[order])]
    for rows in np.split(order, np.flatnonzero(np.diff(runs[order])) + 1):
        if not _falls(steps[rows]):
            continue
        later = np.maximum.accumulate(steps[rows][::-1])[::-1]
        for name in measured:
            if _falls(steps[own := rows[has := logged[name][rows]]]):
                new_file = np.diff(files[own], prepend=0) > 0
                dropped[name][own] = abandoned(steps[own], np.where(new_file, np.inf, later[has]))
    return {name: mask for name, mask in dropped.items() if mask.any()}


def _possible_labels(table: pa.Table, names: Sequence[str]) -> Iterator[str]:
    """The columns of text, and those of numbers that keep their value for several rows, as a learning rate does."""
    for name in names if len(names) > 1 else ():
        if is_score(name) or _NO_LABEL.search(name) or table[name].null_count:
            continue
        if table[name].type == pa.string() or (
            _is_numeric(table, name) and 2 * len(table[name].unique()) <= len(table)
        ):
            yield name


def _is_numeric(table: pa.Table, name: str) -> bool:
    type_ = table.field(name).type
    return bool(pa.types.is_integer(type_) or pa.types.is_floating(type_))


def _floats(table: pa.Table, name: str) -> Floats:
    return np.asarray(table[name].to_numpy(), np.float64)


def _falls(steps: Floats, runs: NDArray[np.int64] | None = None) -> bool:
    """Whether a step is below the one before it in its run. NaN is skipped."""
    if runs is None:
        return bool((steps < np.fmax.accumulate(steps)).any())
    return bool((_changes(steps, runs) < 0).any())


def _only_rises(counts: Floats, runs: NDArray[np.int64]) -> bool:
    return bool((_changes(counts, runs) > 0).all())


def _comes_back(counts: Floats, runs: NDArray[np.int64]) -> bool:
    """Whether any run returns to a count that it has left."""
    visits = np.count_nonzero(_changes(counts, runs)) + len(np.unique(runs[known := ~np.isnan(counts)]))
    return bool(visits > np.unique([runs[known], counts[known]], axis=1).shape[1])


def _changes(values: Floats, runs: NDArray[np.int64]) -> Floats:
    """The differences between successive values of each run."""
    order = np.argsort(runs, kind="stable")
    order = order[~np.isnan(values[order])]
    return np.asarray(np.diff(values[order])[np.diff(runs[order]) == 0])
