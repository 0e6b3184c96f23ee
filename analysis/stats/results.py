"""Builds tables of estimates. Their schema metadata says what was resampled, and what may bias them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ...schema.errors import Error
from ..logs.column_names import LOG_FILE
from .columns import Relation
from .intervals import Intervals

MOST_NAMED = 3  # How many runs or groups a message names.

Metadata = dict[Literal["value", "resampled", "caption", "note"], str]


class Bias(NamedTuple):
    """One cause of bias."""

    brief: str  # For the note of a result.
    message: str = ""  # The warning, if it deserves one.
    caption: str = ""  # For the caption of a figure, likewise.


class Evidence(NamedTuple):
    """What a result was computed from, in the words of its metadata."""

    value: str  # The quantity that was measured.
    resampled: str  # What counts as one independent value.
    note: str  # Sentences to add to the result's note.
    caption: str  # Phrases to add to a figure's caption.

    def metadata(
        self, estimate: str, sizes: ArrayLike, intervals: Intervals, methods: Iterable[str], more: str = ""
    ) -> Metadata:
        """Describe a result's intervals: briefly in `caption`, for a figure, and fully in `note`, below a table.

        `sizes` are its groups' numbers of values, `methods` name its formulas, and `more` goes into the note.
        """
        value, resampled, level, counted = self.value, self.resampled, intervals.level, describe_sizes(sizes)
        method, sample = " or ".join(dict.fromkeys(methods)), f"over {resampled}"
        if not intervals.calibrated:
            kind, sample = "percentile bootstrap", f"resampling {resampled}"
            details = f"{counted}; {intervals.resamples:,} resamples, seed {intervals.seed}"
        elif method == "Wilson's":
            kind, details = "Wilson", counted
        else:
            kind, details = "calibrated", f"{counted}; {method}"
        note = f"{value}: each interval is the {level} {kind} interval of {estimate}, {sample} ({details})."
        if dependent := re.match("episodes|steps", resampled):
            note += (
                f" {dependent[0].capitalize()} of one checkpoint are not independent training runs: to judge a "
                "method, name the column of its training runs as the unit."
            )
        if np.min(sizes) == 1:
            note += " A single value gives no interval."
        caption = f"{level} {kind.removesuffix(' bootstrap')} interval, {sample}, {counted}{self.caption}"
        return {"value": value, "resampled": resampled, "caption": caption, "note": note + more + self.note}


def describe_sizes(sizes: ArrayLike) -> str:
    least, most = np.min(sizes), np.max(sizes)
    return f"n = {least:,}" + (f" to {most:,}" if least < most else "")


def first_few(items: Sequence[str]) -> str:
    """Join the first few phrases, and count the rest."""
    more = f" and {len(items) - MOST_NAMED:,} more" if len(items) > MOST_NAMED else ""
    return "; ".join(items[:MOST_NAMED]) + more


def result_table(keys: pa.Table, columns: Mapping[str, pa.Array], metadata: Metadata) -> pa.Table:
    """A table of the grouping columns in `keys`, followed by `columns`."""
    if clashes := [name for name in keys.column_names if name.lower() in columns]:
        raise Error(f"cannot group by {clashes[0]!r}: the result has a column of that name. Rename it.")
    return pa.table({name: keys[name] for name in keys.column_names} | dict(columns), metadata=metadata)


def float_columns(rows: Sequence[Sequence[float] | np.ndarray], *names: str) -> dict[str, pa.Array]:
    """Columns of doubles. A row that is too short, as an estimate without an interval is, ends in NULLs."""
    cells = {name: [row[at] if at < len(row) else None for row in rows] for at, name in enumerate(names)}
    return {name: pa.array(column, pa.float64()) for name, column in cells.items()}


def read_metadata(table: pa.Table, key: Literal["value", "resampled", "caption", "note"]) -> str:
    """One entry of a result's `Metadata`, or "" if the table has none."""
    return (table.schema.metadata or {}).get(key.encode(), b"").decode()


def what_is_resampled(relation: Relation, unit: Sequence[str]) -> str:
    """What counts as one sample, in words: "episodes", "steps", "rows", or the means of each unit."""
    columns = set(map(str.lower, relation.columns))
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
