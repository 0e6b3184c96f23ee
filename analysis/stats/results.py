"""Builds tables of estimates. Their schema metadata says what was resampled, and what may bias them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import duckdb
import pyarrow as pa

from ...schema.errors import Error
from ..logs.column_names import LOG_FILE
from .bootstrap import Bootstrap
from .groups import Names, names_of

Method = Literal["percentile", "Wilson", "Student", "adjusted Wald", "bootstrap t", "bootstrap Wilson"]

_METHOD_NAMES: dict[Method, str] = {
    "percentile": "percentile bootstrap interval",
    "Wilson": "Wilson interval",
    "Student": "calibrated (Student's t) interval",
    "adjusted Wald": "calibrated (adjusted Wald) interval",
    "bootstrap t": "calibrated interval (t times the standard error of an n - 1 bootstrap)",
    "bootstrap Wilson": "calibrated interval (Wilson's, with the variance of an n - 1 bootstrap)",
}
_FEW_VALUES = 20  # With fewer, a 95% percentile interval of a normal mean covers under 93%.
MOST_NAMED = 3  # How many runs or groups a message names.


class Bias(NamedTuple):
    """One cause. The note of a result names it in `brief`, and `message` is the warning, if it deserves one."""

    brief: str
    message: str = ""


class Metadata(TypedDict):
    """The schema metadata of a result."""

    value: str  # The quantity that was measured.
    resampled: str  # What counted as one independent sample.
    caption: str  # A short description of the intervals, for a figure.
    note: str  # A full one, to print below the table.


def first_few(items: Sequence[str]) -> str:
    """Join the first few phrases, and count the rest."""
    more = f" and {len(items) - MOST_NAMED:,} more" if len(items) > MOST_NAMED else ""
    return "; ".join(items[:MOST_NAMED]) + more


def result_table(keys: pa.Table, columns: Mapping[str, pa.Array], metadata: Metadata) -> pa.Table:
    """A table of the grouping columns in `keys`, followed by `columns`."""
    if clashes := [name for name in keys.column_names if name.lower() in columns]:
        raise Error(f"cannot group by {clashes[0]!r}: the result has a column of that name. Rename it.")
    return pa.table({name: keys[name] for name in keys.column_names} | dict(columns), metadata=dict(metadata))


def float_columns(rows: Sequence[Mapping[str, float]], names: Iterable[str]) -> dict[str, pa.Array]:
    """Columns of doubles, NULL where a row lacks the name."""
    return {name: pa.array([row.get(name) for row in rows], pa.float64()) for name in names}


def read_metadata(table: pa.Table, key: Literal["value", "resampled", "caption", "note"]) -> str:
    """One entry of a result's `Metadata`, or "" if the table has none."""
    return (table.schema.metadata or {}).get(key.encode(), b"").decode()


def what_is_resampled(relation: duckdb.DuckDBPyRelation, unit: Names) -> str:
    """What counts as one sample, in words: "episodes", "steps", "rows", or the means of each unit."""
    columns, unit = {column.lower() for column in relation.columns}, names_of(unit)
    if unit:
        means = f"the means of each {' and '.join(unit)}"
        # In rollbook's own tables `seed` is an episode's, and is easily taken for a training run's.
        episodic = {"run_id", "episode"} <= columns and any(name.lower() in ("seed", "episode") for name in unit)
        return f"episodes, as {means}" if episodic else means
    if {LOG_FILE, "episode", "length"} <= columns:
        return "episodes"
    if not {"run", "episode"} <= columns:
        return "rows"
    return "steps" if "t" in columns else "episodes"


def interval_metadata(
    value: str, estimate: str, resampled: str, sizes: Iterable[int], bootstrap: Bootstrap, method: Method
) -> Metadata:
    """Describe a result's intervals. `sizes` are the numbers of values in its groups."""
    sizes = list(sizes)
    counted = f"n = {min(sizes):,}"
    if min(sizes) < max(sizes):
        counted += f" to {max(sizes):,}"
    level = f"{bootstrap.confidence * 100:.10g}%"
    if "bootstrap" in _METHOD_NAMES[method]:
        sample, draws = f"resampling {resampled}", f"{bootstrap.resamples:,} resamples, seed {bootstrap.seed}"
    else:
        sample, draws = f"over {resampled}", "a formula, which uses no resamples or seed"
    note = f"{value}; low to high is the {level} {_METHOD_NAMES[method]} of {estimate}, {sample} ({counted}; {draws})."
    if dependent := re.match("episodes|steps", resampled):
        note += (
            f" {dependent[0].capitalize()} of one checkpoint are not independent training runs: to judge a "
            "method, name the column of its training runs as the unit."
        )
    if min(sizes) == 1:
        note += " A single value has no spread to resample."
    if method == "percentile" and bootstrap.method is None and any(1 < size < _FEW_VALUES for size in sizes):
        note += ' With so few values this interval is too narrow: use interval="calibrated" (--interval calibrated).'
    kind = "Wilson " if method == "Wilson" else "calibrated " if bootstrap.calibrated else ""
    caption = f"{level} {kind}interval, {sample}, {counted}"
    return {"value": value, "resampled": resampled, "caption": caption, "note": note}
