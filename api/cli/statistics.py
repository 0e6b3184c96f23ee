"""Commands that summarise returns and scores."""

from typing import Annotated

import typer

from ..schema.terminal import printable
from .options import DatabaseArgument, Format, FormatOption, RunsOption, WhereOption, names, open_database
from .printing import print_rows


def stats(
    database: DatabaseArgument,
    value: Annotated[str, typer.Option(help="The column of episodes to summarise.")] = "total_reward",
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Group by this column, such as tags.lr. By default, run. May be repeated."),
    ] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of independent repeats, such as run.")
    ] = None,
    runs: RunsOption = None,
    where: WhereOption = None,
    confidence: Annotated[float, typer.Option(help="The level of the interval from low to high.")] = 0.95,
    resamples: Annotated[int, typer.Option(help="How many bootstrap samples to draw.")] = 10_000,
    seed: Annotated[int, typer.Option(help="The bootstrap's seed.")] = 0,
    format: FormatOption = Format.table,
) -> None:
    """Summarise returns, with a bootstrap interval of the mean.

    Example: `rollbook stats lab --by tags.algorithm --unit run`
    """
    from ..analysis.statistics import summary

    with open_database(database) as db:
        several = any(file.agents for run in db._scope(runs) for file in run.files)
        groups = names(by) or ["run"]
        groups += ["agent"] * (several and "agent" not in groups)
        query = f"FROM {'agent_episodes' if several else 'episodes'} WHERE (\n{where or 'true'}\n)"
        table = summary(
            db.sql(query, runs=runs),
            value,
            by=groups,
            unit=unit,
            confidence=confidence,
            resamples=resamples,
            seed=seed,
        )
    print_rows(table.column_names, [list(row.values()) for row in table.to_pylist()], format)
    if format is Format.table:
        resampled = f"the means of each {printable(unit)}" if unit else "episodes"
        print(
            f"\n{printable(value)}; low to high is the {confidence * 100:g}% interval of the mean, resampling {resampled}."
        )


COMMANDS = (stats,)
