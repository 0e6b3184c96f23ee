"""The command that compares two runs seed by seed."""

import math
import sys
from typing import Annotated

import typer

from ..schema.errors import Error
from .options import DatabaseArgument, Format, FormatOption, open_database
from .printing import print_arrow

_DEFAULT_TABLE_ROWS = 20
_REGRESSION_STATUS = 3


def diff(
    database: DatabaseArgument,
    a: Annotated[str, typer.Argument(metavar="A", help="The run to compare with.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The new run.")],
    margin: Annotated[
        float | None,
        typer.Option(
            metavar="M",
            help="Exit with 3 if B's mean is lower than A's by more than M, with 95% confidence, "
            "and with 1 if that cannot be judged.",
        ),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"At most this many rows. By default {_DEFAULT_TABLE_ROWS} in a table.")
    ] = None,
    format: FormatOption = Format.table,
    value: Annotated[
        str, typer.Option(metavar="COLUMN", help="What to compare, such as success or an annotation. Higher is better.")
    ] = "total_reward",
) -> None:
    """Compare two runs on their shared seeds, worst first, with the first step at which each pair differs.

    Example: `rollbook diff lab old new --margin 5`
    """
    from ..analysis.stats import run_diff

    if margin is not None and not 0 <= margin < math.inf:
        raise Error(f"--margin is the loss of return to tolerate, a number of at least 0, not {margin}.")
    with open_database(database) as db:
        old, new = db.run(a), db.run(b)
        pairs = run_diff.worst_first(run_diff.diff(old, new, value))
        shown = pairs.slice(0, _DEFAULT_TABLE_ROWS if limit is None and format is Format.table else limit)
        differences = pairs["difference"].to_numpy()
        note = (
            f"Of {len(pairs):,} pairs, B is worse in {(differences < 0).sum():,}, better in "
            f"{(differences > 0).sum():,} and equal in {(differences == 0).sum():,}."
        )
        if len(shown) < len(pairs):
            note += f" These are the worst {len(shown):,}: --limit shows more."
        print_arrow(shown, format, note)
        if margin is None:
            return
        change = run_diff.mean_change(old, new, pairs)
    regressed = change.high < -margin
    verdict = "Regression" if regressed else "No regression shown"
    print(
        f"{verdict} at a margin of {margin:g}: over {change.seeds:,} seeds, "
        f"B minus A is {change.difference:.6g} (95% interval {change.low:.6g} to {change.high:.6g}).",
        file=sys.stdout if format is Format.table else sys.stderr,
    )
    if regressed:
        raise typer.Exit(_REGRESSION_STATUS)


COMMANDS = (diff,)
