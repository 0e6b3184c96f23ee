"""The table of results for a paper: a column for each method, a row for each task, and aggregates below."""

import collections
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ...schema.arguments import whole_number
from ...schema.errors import Error, listing, warn
from ...schema.runtime.terminal import printable
from .. import markup
from .aggregates import METRICS, metric_rows
from .biases import checked_rows
from .columns import Names, names_of, task_column
from .groups import describe_groups, distinct_values, group_indices
from .intervals import Intervals
from .samples import Samples
from .suites import Reference, checked_reference, checked_tasks
from .summaries import group_statistics, mean_metadata

_AGGREGATES = {"mean": "Mean", "iqm": "IQM"}
_LEAST_DIGITS, _MOST_DIGITS = 3, 12  # Significant digits. Beyond the most, numbers differ only by rounding.
_MISSING = "n/a"

_Places = Mapping[Hashable, int]  # For each task that a method has, the position of its scores among the groups.


class _Cell(NamedTuple):
    estimate: float
    interval: tuple[float, ...] | None
    std: float | None = None  # If there is one, it is shown in place of the interval.
    n: int | None = None  # Only where it differs from most cells'.

    def bounds(self) -> tuple[float, ...]:
        return self.interval or (self.estimate, self.estimate)


class _Row(NamedTuple):
    title: str
    cells: Sequence[_Cell | None]  # None where a method has no result.
    lower_is_better: bool = False


def paper_table(
    rows: Any,
    value: str,
    *,
    by: Names,
    task: str,
    unit: Names = None,
    format: str = "latex",
    spread: str = "interval",
    digits: int | None = None,
    reference: Any = None,
    interval: str | None = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
) -> str:
    """A table with a column for each group and a row for each task, and a note on how to read it.

    A cell has the mean and the interval that `summary` gives. Below the tasks come `aggregate`'s mean and IQM.
    In each row the highest is bold, and so is every cell whose interval overlaps the highest's. A method that
    lacks a task has "n/a" there and in its aggregates, and a NaN is written as one.

    Args:
        format: "latex", which needs the package booktabs, or "markdown".
        spread: "interval", or "std" for the standard deviation on each task. The aggregates keep their intervals.
        digits: Digits after the point. By default each row has enough to tell its numbers apart.
        reference: As in `aggregate`. It normalises the aggregates, and the tasks keep their own scores. Where it
            maps the lower of its two scores to 1, the lowest is the best.

    The rest are as in `aggregate`.
    """
    _check_options(format, spread, digits)
    intervals, by = Intervals(confidence, resamples, seed, interval), names_of(by)
    checked = checked_rows(rows, value, by + task_column(task, required=True), unit)
    keys, groups = checked.groups([*by, task])
    task_of, tasks, members = checked_tasks(keys, task), distinct_values(keys, task), group_indices(keys, by)
    methods: list[_Places] = [{task_of[position]: position for position in own} for own in members]
    for own, scores in zip(members, methods, strict=True):
        if missing := [name for name in tasks if name not in scores]:
            warn(
                f"{describe_groups(keys, by)[own[0]]} has no {value} for {task} {listing(missing)}, so it has no "
                "aggregate. Add the scores, or leave out those tasks for all."
            )
    scale = None if reference is None else checked_reference(reference, tasks)
    sizes, statistics = groups.sizes.tolist(), pa.table(group_statistics(groups, intervals)).to_pylist()
    [(usual_size, _)] = collections.Counter(sizes).most_common(1)

    def cell(position: int) -> _Cell:
        found = statistics[position]
        count = None if found["n"] == usual_size else found["n"]
        bounds = None if found["low"] is None else (found["low"], found["high"])
        return _Cell(found["mean"], bounds, found["std"] if spread == "std" else None, count)

    blocks = [
        [
            _Row(
                str(name),
                [cell(scores[name]) if name in scores else None for scores in methods],
                scale is not None and scale.ranges[name][1] < scale.ranges[name][0],
            )
            for name in tasks
        ]
    ]
    described = mean_metadata(checked.evidence._replace(note=""), groups, intervals)
    notes = [
        f"Mean{' and standard deviation' if spread == 'std' else ''} of {value}.",
        "An interval " + described["note"].removeprefix(f"{value}: each interval "),
        f"Unless a cell says otherwise, n = {usual_size:,}." if len(set(sizes)) > 1 else "",
        _bold_rule(blocks[0], min(sizes)),
    ]
    if len(tasks) > 1 or scale is not None:
        blocks.append(_aggregate_rows(groups, methods, tasks, scale, intervals))
        notes.append(_aggregate_note(len(tasks), scale, intervals))
    if not groups.finite.all():
        notes.append("A result that is NaN or infinite has such a value among its scores, and is not ranked.")
    if len(groups) < len(tasks) * len(methods):
        notes.append(f"{_MISSING}: no scores.")
    header = [task, *(", ".join(_name(keys[name][own[0]]) for name in by) or value for own in members)]
    note = " ".join(filter(None, notes)) + checked.evidence.note
    return _written(header, blocks, printable(note), format == "latex", digits)


def _check_options(format: str, spread: str, digits: int | None) -> None:
    if format not in ("latex", "markdown"):
        raise Error(f'the format of a paper\'s table must be "latex" or "markdown", not {format!r:.80}.')
    if spread not in ("interval", "std"):
        raise Error(f'spread must be "interval" or "std", not {spread!r:.80}.')
    if digits is not None:
        whole_number("digits", digits, 0, 17)


def _name(key: pa.Scalar) -> str:
    return str(key.as_py()) if key.is_valid else "NULL"


def _aggregate_rows(
    groups: Samples,
    methods: Sequence[_Places],
    tasks: Sequence[Hashable],
    scale: Reference | None,
    intervals: Intervals,
) -> list[_Row]:
    cells: dict[str, list[_Cell | None]] = {metric: [None] * len(methods) for metric in _AGGREGATES}
    for column, scores in enumerate(methods):
        if len(scores) == len(tasks):
            by_task = groups.take([scores[name] for name in tasks])
            found = metric_rows(by_task if scale is None else scale.normalise(by_task, tasks), intervals)
            for metric in _AGGREGATES:
                estimate, *bounds = found[METRICS.index(metric)].tolist()
                cells[metric][column] = _Cell(estimate, tuple(bounds) or None)
    return [_Row(title + (" (normalised)" if scale else ""), cells[metric]) for metric, title in _AGGREGATES.items()]


def _bold_rule(task_rows: Sequence[_Row], least_size: int) -> str:
    lowest = " (the lowest, where the reference prefers that)" if any(row.lower_is_better for row in task_rows) else ""
    single = " A value without an interval is compared as a point." if least_size == 1 else ""
    return f"Bold: the highest of each row{lowest}, and those whose interval overlaps its interval.{single}"


def _aggregate_note(tasks: int, scale: Reference | None, intervals: Intervals) -> str:
    scores = "scores that are not normalised" if scale is None else f"scores {scale.phrase}"
    method = "intervals, stratified by task"
    if not intervals.calibrated:
        method = "percentile intervals of a bootstrap within each task"
    return (
        f"Mean and IQM (interquartile mean) weigh the {tasks:,} tasks equally, and are of {scores}. Their brackets are "
        f"{intervals.level} {method}."
    )


def _bold(row: _Row) -> list[bool]:
    """Which cells are the best, or have an interval that overlaps the best's."""
    ranked = [cell for cell in row.cells if cell is not None and math.isfinite(cell.estimate)]
    best = (min if row.lower_is_better else max)((cell.estimate for cell in ranked), default=math.nan)
    leaders = [cell.bounds() for cell in ranked if _same(cell.estimate, best)]

    def is_bold(cell: _Cell) -> bool:
        low, high = cell.bounds()
        return _same(cell.estimate, best) or any(low <= top and bottom <= high for bottom, top in leaders)

    return [cell is not None and math.isfinite(cell.estimate) and is_bold(cell) for cell in row.cells]


def _same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=10.0**-_MOST_DIGITS)


def _decimals(row: _Row) -> int:
    """The fewest decimals that tell a row's estimates from each other, and each from the ends of its spread."""
    cells = [cell for cell in row.cells if cell is not None and math.isfinite(cell.estimate)]
    largest = max((abs(number) for cell in cells for number in (cell.estimate, *cell.bounds())), default=0) or 1
    whole_digits = math.floor(math.log10(largest)) + 1
    pairs = list(itertools.pairwise(sorted(cell.estimate for cell in cells)))
    for cell in cells:
        pairs += [(cell.estimate, end) for end in cell.bounds()] if cell.std is None else [(cell.std, 0)]
    pairs = [(one, other) for one, other in pairs if abs(one - other) > largest * 10.0 ** (2 - _MOST_DIGITS)]
    least = max(_LEAST_DIGITS - whole_digits, 1 if largest < 1000 else 0)
    return next(
        decimals
        for decimals in itertools.count(least)
        if all(f"{one:z.{decimals}f}" != f"{other:z.{decimals}f}" for one, other in pairs)
    )


def _written(
    header: Sequence[str], blocks: Sequence[Sequence[_Row]], note: str, latex: bool, digits: int | None
) -> str:
    escape = markup.latex_text if latex else markup.markdown_text
    texts = [[[escape(printable(name)) for name in header]]]
    for block in blocks:
        texts.append([])
        for row in block:
            decimals = _decimals(row) if digits is None else digits
            cells = (_cell_text(cell, bold, decimals, latex) for cell, bold in zip(row.cells, _bold(row), strict=True))
            texts[-1].append([escape(printable(row.title)), *cells])
    numeric = [False, *[True] * (len(header) - 1)]
    if latex:
        return f"{markup.latex_table(texts, numeric)}\n\n\\smallskip\\noindent{markup.latex_note(note)}\n"
    return f"{markup.markdown_table(list(itertools.chain(*texts)), numeric)}\n\n{escape(note)}\n"


def _cell_text(cell: _Cell | None, bold: bool, decimals: int, latex: bool) -> str:
    if cell is None:
        return _MISSING

    def number(value: float) -> str:
        text = f"{value:z.{decimals}f}"
        return markup.latex_number(text) if latex else text.replace("nan", "NaN")

    estimate, details = number(cell.estimate), []
    if bold:
        estimate = rf"\textbf{{\boldmath{estimate}}}" if latex else f"**{estimate}**"
    if math.isfinite(cell.estimate):
        if cell.std is not None:
            details.append((r"$\pm$ " if latex else "± ") + number(cell.std))
        elif cell.interval is not None:
            details.append(f"[{number(cell.interval[0])}, {number(cell.interval[1])}]")
    if cell.n is not None:
        details.append(f"(n = {cell.n:,})")
    if details and latex:
        return rf"{estimate} {{\scriptsize {' '.join(details)}}}"
    return " ".join([estimate, *details])
