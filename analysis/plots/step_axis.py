"""Finds the column of a log that counts the steps of training, and makes sure that it does."""

from collections.abc import Sequence

from ...schema.errors import Error
from ..logs.column_names import LABEL_NAMES, LOG_FILE, is_counter, may_be_length, step_column
from ..stats.columns import Relation, any_row, column_sql, numeric_columns


def training_step_column(relation: Relation, run: Sequence[str]) -> str:
    """`step_column`, unless it may hold each episode's length, as in a log with the columns episode, reward, steps.

    The columns `run` tell training runs apart, as do the log's file and labels such as the seed.
    """
    numeric = numeric_columns(relation)
    name = step_column(numeric)
    doubt = (
        "so it may be the length of each episode, and not the steps of training. Name the column that you want as x "
        "(--x), or add one with the sum of the lengths so far."
    )
    counter = next(filter(is_counter, numeric), None)
    if may_be_length(name):
        [(rows, distinct)] = relation.aggregate(f"count(*), count(DISTINCT {column_sql(relation, name)})").fetchall()
        if rows > 1 and distinct == 1:
            raise Error(f"{name} is the same in every row, {doubt}")
        if not counter and LOG_FILE in relation.columns and _falls(relation, name, "row_number() OVER ()", run):
            raise Error(f"{name} falls from one row of a log to the next, {doubt}")
    # The rows may only be out of order, which a count of episodes settles.
    if counter and all(
        _falls(relation, name, by, run) for by in ("row_number() OVER ()", column_sql(relation, counter))
    ):
        raise Error(f"{name} falls where {counter} rises, {doubt}")
    return name


def _falls(relation: Relation, name: str, order: str, run: Sequence[str]) -> bool:
    """Whether a column falls within any run, as the SQL `order` rises. Of rows that tie, the least value counts."""
    labels = [*run, *(column for column in relation.columns if column.lower() in {*LABEL_NAMES, LOG_FILE})]
    key = f"hash({', '.join(column_sql(relation, label) for label in labels) or 0})"
    points = relation.project(f"{key} AS run, {order} AS place, {column_sql(relation, name)} AS step")
    points = points.filter("place IS NOT NULL AND isfinite(step::DOUBLE)")
    points = points.aggregate("run, place, min(step) AS step", "run, place")
    falls = points.project("step < lag(step) OVER (PARTITION BY run ORDER BY place) AS falls")
    return any_row(falls, "falls")
