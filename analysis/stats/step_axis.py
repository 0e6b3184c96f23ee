"""Finds the column of a log that counts the steps of training, and makes sure that it does."""

import re
from collections.abc import Sequence

import duckdb

from ...schema.errors import Error, warn
from ..logs.column_names import LABEL_NAMES, LOG_FILE, step_column
from .groups import column_sql, numeric_columns

_COUNTER = re.compile(r"(.*[/.])?(i_)?(episode|ep|epoch|iteration|iter|update)s?([_ ](number|num|index|id))?", re.I)


def training_step_column(relation: duckdb.DuckDBPyRelation, run: Sequence[str]) -> str:
    """`step_column`, unless it may hold each episode's length, as in a log with the columns episode, reward, steps.

    The columns `run` tell training runs apart, as do the log's file and labels such as the seed.
    """
    numeric = numeric_columns(relation)
    name = step_column(numeric)
    doubt = (
        "so it may be the length of each episode, and not the steps of training. Name the column that you want as x "
        "(--x), or add one with the sum of the lengths so far."
    )
    [(rows, distinct)] = relation.aggregate(f"count(*), count(DISTINCT {column_sql(relation, name)})").fetchall()
    plural = name.lower().endswith("s")  # As lengths usually are, and a point in training seldom is.
    if plural and rows > 1 and distinct == 1:
        warn(f"{name} is the same in every row, {doubt}")
    elif _falls(relation, name, "row_number() OVER ()", run):
        # The rows may only be out of order, which a count of episodes settles.
        counter = next(filter(_COUNTER.fullmatch, numeric), None)
        if counter and _falls(relation, name, column_sql(relation, counter), run):
            raise Error(f"{name} falls where {counter} rises, {doubt}")
        if plural and not counter and LOG_FILE in relation.columns:
            warn(f"{name} falls from one row of a log to the next, {doubt}")
    return name


def _falls(relation: duckdb.DuckDBPyRelation, name: str, order: str, run: Sequence[str]) -> bool:
    """Whether a column falls within any run, as the SQL `order` rises. Of rows that tie, the least value counts."""
    labels = [*run, *(column for column in relation.columns if column.lower() in {*LABEL_NAMES, LOG_FILE})]
    key = f"hash({', '.join(column_sql(relation, label) for label in labels) or 0})"
    points = relation.project(f"{key} AS run, {order} AS place, {column_sql(relation, name)} AS step")
    points = points.filter("place IS NOT NULL AND isfinite(step::DOUBLE)")
    points = points.aggregate("run, place, min(step) AS step", "run, place")
    falls = points.project("step < lag(step) OVER (PARTITION BY run ORDER BY place) AS falls")
    return bool(falls.filter("falls").limit(1).fetchall())
