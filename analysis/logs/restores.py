"""Drops the rows that a job abandoned when it was restored from a checkpoint, and refuses a fall that is in doubt.

`restores` is the user's answer: True if every fall in step is a restore, False if none is, and None if it is not given.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.errors import Error
from . import column_names as named
from .column_names import ABANDONED, EVENT_STEP, LOGGER_STEPS, PARTED_BY, is_counter, is_step, may_be_length
from .csv_reader import CsvReader
from .joining import group_numbers
from .long_form import key_and_value

Floats = NDArray[np.float64]
Numbers = NDArray[np.int64]

CURES = (
    "If a job was restored there, pass restores=True (--restores). To keep every row, as where the column is no "
    "training step, pass restores=False (--no-restores)."
)
# These change from job to job, or are measured, so a change in one does not make another training run.
_NO_LABEL = re.compile(r"job|slurm|pid$|host|node|restart|requeue|resume|attempt|loss", re.IGNORECASE)


class Fall(Exception):
    """A fall in step, from the row `before` to the row `after`, that may be no restore."""

    def __init__(self, steps: Floats, before: int, after: int) -> None:
        super().__init__(f"falls from {steps[before]:,.10g} to {steps[after]:,.10g}, which may be no restore")
        self.before, self.after = before, after


def abandoned(steps: Floats, series: Numbers, files: Numbers, restores: bool | None) -> NDArray[np.bool_]:
    """Which of one run's rows [N] were abandoned. Raises `Fall`. `files` numbers each row's file.

    The rows of a series, such as a tag, have steps of their own. A sparse series may show no fall, so a restore also
    drops the rows that shorter series logged at its abandoned steps.
    """
    gone, counts = np.zeros(len(steps), bool), np.bincount(series)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))[series]
    for rank, rows in enumerate(np.split(np.argsort(ranks, kind="stable"), np.sort(counts)[::-1].cumsum()[:-1])):
        rows = rows[~gone[rows]]
        live, *jobs = np.split(rows, np.flatnonzero(np.diff(steps[rows]) < 0) + 1)
        for job in jobs:
            step, last = steps[job[0]], live[-1]
            kept, lost = np.split(live, [np.searchsorted(steps[live], step)])
            goes_on = steps[job[-1]] > step or files[job[0]] != files[last]
            if not restores and not (goes_on and _is_certain(steps[kept], steps[lost], step)):
                raise Fall(steps, last, job[0])
            since = np.arange(kept[-1] + 1 if len(kept) else 0, job[0])
            # The new job may have logged its first step already. A step far ahead counts something else.
            late = np.where(since > last, steps[since] > step, steps[since] >= step)
            near = steps[since] <= 2 * steps[last] - steps[kept[-1] if len(kept) else job[0]]
            gone[since[late & near & (ranks[since] >= rank)]] = True
            live = np.append(kept, job)
    return gone


def _is_certain(kept: Floats, lost: Floats, step: float) -> bool:
    """A second training keeps few of the first's rows. Rows that are only out of order repeat no step, and lose few."""
    before, after = len(np.unique(kept)), len(np.unique(lost))
    return 2 * before >= after and (before >= 2 if lost[0] == step else before >= 8 and after >= 2)


def with_abandoned(table: pa.Table, count: int) -> pa.Table:
    """Set the count of a log's abandoned rows. It is a column, so that it reaches a statistic through any filter."""
    if ABANDONED in table.column_names:
        table = table.drop_columns(ABANDONED)
    return table.append_column(ABANDONED, pa.array(np.full(len(table), count))) if count else table


def parted_by(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Mark a table, so that a statistic refuses to pool rows that differ in these columns."""
    marks = pa.repeat("\t".join(names), len(table))
    return table if PARTED_BY in table.column_names else table.append_column(PARTED_BY, marks)


def without_abandoned(
    table: pa.Table, where: str, reader: CsvReader, cure: str, starts: Sequence[int] = ()
) -> pa.Table:
    """A log's rows that still count. The reader's labels, and the usual ones such as the seed, tell its runs apart.

    If other columns do, the table is only `parted_by` them. `starts` are the rows at which a new file begins.
    """
    names, restores, key = table.column_names, reader.restores, (key_and_value(table) or ())[:1]
    numeric = [own.name for own in table.schema if pa.types.is_integer(own.type) or pa.types.is_floating(own.type)]
    counts = {name: np.asarray(table[name].to_numpy(), float) for name in numeric if is_step(name) or is_counter(name)}
    known = named.LABEL_NAMES | set(map(str.casefold, reader.labels))
    keys = [name for name in names if name.casefold() in known and name not in (*counts, *key)]
    if restores is False or not any((values < np.fmax.accumulate(values)).any() for values in counts.values()):
        return table
    runs = group_numbers(table, [*keys, *key])
    changes = {name: own for name, values in counts.items() if len(own := _changes(values, runs))}
    steps = [EVENT_STEP] if EVENT_STEP in changes else list(filter(is_step, changes)) or list(changes)
    if not (falling := [name for name in steps if changes[name].min() < 0]):
        return table
    rising = [name for name, own in changes.items() if own.min() > 0 and name not in LOGGER_STEPS]
    no_step = {name: _is_no_step(name, changes[name], rising) for name in falling}
    step = min(falling, key=lambda name: (no_step[name], name in LOGGER_STEPS, (changes[name] < 0).mean()))
    counts_on = is_step(step) or any(_is_logged_again(counts[step][rows]) for rows in _rows_of_runs(counts[step], runs))
    if not restores and (not counts_on or no_step[step]):
        return table
    others = [name for name in names if name not in (*counts, *keys, *key, ABANDONED, PARTED_BY)]
    others = [name for name in others if not named.is_clock(name)]
    parts = [] if restores else _possible_labels(table, others, counts[step], runs)

    def falls_within(parts: Sequence[str]) -> bool:
        return bool((_changes(counts[step], group_numbers(table, [*keys, *key, *parts])) < 0).any())

    if parts and not falls_within(parts):
        for name in parts[::-1]:
            if not falls_within(fewer := [other for other in parts if other != name]):
                parts = fewer
        return parted_by(table, parts)
    if parts:
        raise Error(
            f"{step} in {where} falls where {parts[0]} changes. If that tells runs apart, name it (--by). {CURES}"
        )
    files, gone = np.searchsorted(starts, np.arange(len(table)), "right"), np.zeros(len(table), bool)
    series = group_numbers(table, key) if key else _series(table, [name for name in others if name in numeric])
    try:
        for rows in _rows_of_runs(counts[step], group_numbers(table, keys)):
            gone[rows] = abandoned(counts[step][rows], series[rows], files[rows], restores)
    except Fall as fall:
        raise Error(f"{step} in {where} {fall}. {cure} {CURES}") from None
    earlier = table[ABANDONED][0].as_py() if ABANDONED in names else 0
    return with_abandoned(table.filter(~gone), earlier + int(gone.sum()))


def _is_no_step(name: str, changes: Floats, rising: Sequence[str]) -> bool:
    """Whether a column only falls, or is a length beside the counts that only rise: it falls often, or has a total."""
    has_total = may_be_length(name) and any("total" in other or "global" in other for other in filter(is_step, rising))
    return bool(changes.max() < 0 or has_total or (rising and 4 * (changes < 0).sum() > len(changes)))


def _is_logged_again(counts: Floats) -> bool:
    """Whether a run returns to a count of episodes, and not to its first, as it would for each evaluation."""
    values, visits = np.unique(counts[np.diff(counts, prepend=np.inf) != 0], return_counts=True)
    return bool(visits.max() > 1 and visits[values == counts[0]] == 1)


def _possible_labels(table: pa.Table, names: Sequence[str], steps: Floats, runs: Numbers) -> list[str]:
    """The columns of few values that change at a fall in step. One of numbers must change at no rise."""
    order = np.concatenate(_rows_of_runs(steps, runs))
    moves, found = np.where(np.diff(runs[order]) == 0, np.diff(steps[order]), 0), []
    for name in names if len(names) > 1 else ():
        if not (named.is_score(name) or _NO_LABEL.search(name) or table[name].null_count):
            values = group_numbers(table, [name])
            at = moves[np.diff(values[order]) != 0]
            if 2 * values.max() < len(table) and (at < 0).any() and (table[name].type == pa.string() or at.max() <= 0):
                found.append(name)
    return found


def _series(table: pa.Table, measured: Sequence[str]) -> Numbers:
    """Numbers each row by the fullest column that it has. Columns without gaps count only if a row has no other."""
    measured = sorted(measured, key=lambda name: table[name].null_count)
    logged = np.array([pc.is_valid(table[name]).to_numpy() for name in measured] + [np.ones(len(table), bool)])
    sparse = logged[~logged.all(axis=1)]
    return np.asarray((sparse if len(sparse) and sparse.any(axis=0).all() else logged).argmax(axis=0))


def _rows_of_runs(steps: Floats, runs: Numbers) -> list[NDArray[np.intp]]:
    order = np.argsort(runs, kind="stable")
    order = order[~np.isnan(steps[order])]
    return np.split(order, np.flatnonzero(np.diff(runs[order])) + 1)


def _changes(values: Floats, runs: Numbers) -> Floats:
    """The differences, other than 0, between successive values of each run."""
    changes = np.concatenate([np.diff(values[rows]) for rows in _rows_of_runs(values, runs)])
    return np.asarray(changes[changes != 0])
