"""Commands that bring other tools' datasets in, and write episodes out for them."""

import enum
from typing import Annotated

import typer

from ..schema.terminal import printable
from .options import DatabaseArgument, OverwriteOption, ProgressOption, WhereOption, open_database


class ExportFormat(enum.StrEnum):
    minari = "minari"
    d4rl = "d4rl"
    parquet = "parquet"
    csv = "csv"
    npz = "npz"


def import_(
    database: DatabaseArgument,
    source: Annotated[str, typer.Argument(help="A Minari dataset's folder or id, or a flat HDF5 file.")],
    name: Annotated[str | None, typer.Option(help="The run's name. By default, the dataset's.")] = None,
    progress: ProgressOption = None,
) -> None:
    """Store a Minari dataset, or a flat D4RL-style HDF5 file, as a new run."""
    with open_database(database) as db:
        run = db.import_(source, name=name, progress=progress)
        [(steps, mean)] = db.sql("select sum(length), avg(total_reward) from episodes", runs=run).fetchall()
        print(f"imported {printable(run.name)}: {len(run):,} episodes, {steps:,} steps, mean return {mean:.6g}")


def export(
    database: DatabaseArgument,
    output: Annotated[str, typer.Option("--output", "-o", help="The file to write, or for minari the folder.")],
    format: Annotated[ExportFormat, typer.Option("--format", help="The format to write.")],
    run: Annotated[str | None, typer.Option(help="Only this run.")] = None,
    where: WhereOption = None,
    order_by: Annotated[str | None, typer.Option(metavar="SQL", help='An order, such as "total_reward desc".')] = None,
    limit: Annotated[int | None, typer.Option(help="At most this many episodes.")] = None,
    overwrite: OverwriteOption = False,
    progress: ProgressOption = None,
) -> None:
    """Write episodes for other tools: all of them, or those that a query selects."""
    with open_database(database) as db:
        params = None
        if run is not None:
            where, params = f"run_id = $run AND (\n{where or 'true'}\n)", {"run": db.run(run).id}
        written = db.export(
            output,
            format=format.value,
            where=where,
            order_by=order_by,
            limit=limit,
            params=params,
            overwrite=overwrite,
            progress=progress,
        )
        print(printable(str(written)))


COMMANDS = (import_, export)
