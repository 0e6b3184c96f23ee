"""Builds tables of estimates. Their schema metadata says what was resampled, and what may bias them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ...schema.errors import Error
from ..logs.column_names import LOG_FILE
from .bootstrap import Bootstrap
from .groups import Names, names_of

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
    value: str, estimate: str, resampled: str, sizes: ArrayLike, bootstrap: Bootstrap, methods: Iterable[str]
) -> Metadata:
    """Describe a result's intervals. `sizes` are its groups' numbers of values, and `methods` name its formulas."""
    least, most = np.min(sizes), np.max(sizes)
    counted = f"n = {least:,}" + (f" to {most:,}" if least < most else "")
    level = f"{bootstrap.confidence * 100:.10g}%"
    if bootstrap.calibrated:
        method = " or ".join(dict.fromkeys(methods))
        kind, method = ("Wilson interval", "") if method == "Wilson's" else ("calibrated interval", f"; {method}")
        sample = f"over {resampled}"
    else:
        kind, sample = "percentile bootstrap interval", f"resampling {resampled}"
        method = f"; {bootstrap.resamples:,} resamples, seed {bootstrap.seed}"
    note = f"{value}; low to high is the {level} {kind} of {estimate}, {sample} ({counted}{method})."
    if dependent := re.match("episodes|steps", resampled):
        note += (
            f" {dependent[0].capitalize()} of one checkpoint are not independent training runs: to judge a "
            "method, name the column of its training runs as the unit."
        )
    if least == 1:
        note += " A single value gives no interval."
    caption = f"{level} {kind.replace(' bootstrap', '')}, {sample}, {counted}"
    return {"value": value, "resampled": resampled, "caption": caption, "note": note}
