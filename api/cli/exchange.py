"""The commands that bring episodes in, curate them, and write them for other tools."""

import enum
import re
from typing import TYPE_CHECKING, Annotated

import typer

from ..analysis.exchange.formats import describe_importable, export_formats
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, Format, FormatOption, OverwriteOption, ProgressOption, open_database, parse_pairs
from .printing import print_arrow, run_summary
from .selection import Selection

if TYPE_CHECKING:  # mypy cannot follow an enum whose members are computed.
    ExportFormat = enum.StrEnum
else:
    ExportFormat = enum.StrEnum("ExportFormat", {name: name for name in export_formats()})

_FOLDER_FORMATS = ", ".join(name for name, format in export_formats().items() if not format.endings)


def import_(
    database: DatabaseArgument,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=f"The path or id of {describe_importable()}.")],
    name: Annotated[str | None, typer.Option(help="The run's name. By default, the dataset's.")] = None,
    progress: ProgressOption = None,
) -> None:
    """Store another tool's dataset as a new run. Its format is told from its files.

    Example: `rollbook import lab demos.hdf5 --name demos`
    """
    with open_database(database) as db:
        print("imported", run_summary(db.import_(source, name=name, progress=progress)))


def export(
    database: DatabaseArgument,
    output: Annotated[
        str, typer.Option("--output", "-o", help=f"The file to write, or for {_FOLDER_FORMATS} the folder.")
    ],
    format: Annotated[ExportFormat, typer.Option("--format", help="The format to write.")],
    selection: Selection,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=COLUMN", help="Take reward or action from another column: reward=derived.v1.r."),
    ] = None,
    overwrite: OverwriteOption = False,
    progress: ProgressOption = None,
) -> None:
    """Write episodes for other tools: all of them, or those that a query selects.

    Example: `rollbook export lab --run ppo --format parquet -o steps.parquet`
    """
    from ..analysis.exchange.exporting import export as export_episodes

    with open_database(database) as db:
        written = export_episodes(
            selection.episodes(db), output, format.value, overwrite, progress, parse_pairs("--columns", columns)
        )
        print(printable(str(written)))


def quality(
    database: DatabaseArgument,
    selection: Selection,
    annotate: Annotated[bool, typer.Option("--annotate", help="Store the measurements as annotations too.")] = False,
    format: FormatOption = Format.table,
) -> None:
    """Measure each demonstration's idle ends, pauses, jerk, saturation, frozen cameras and duplicates.

    Example: `rollbook quality lab --run demos --annotate`
    """
    from ..analysis.exchange.quality import quality as measure

    with open_database(database) as db:
        table = measure(selection.episodes(db))
        if annotate:
            db.annotate(table)
    print_arrow(table.drop_columns("run_id"), format)


def copy(
    database: DatabaseArgument,
    name: Annotated[str, typer.Option(help="The new run's name.")],
    selection: Selection,
    start: Annotated[str | None, typer.Option(metavar="STEP", help="The first step, or an annotation of it.")] = None,
    stop: Annotated[str | None, typer.Option(metavar="STEP", help="The step after the last, likewise.")] = None,
    progress: ProgressOption = None,
) -> None:
    """Store the selected episodes, or a slice of each, as a new run.

    Example: `rollbook copy lab --run demos --name clean --start active_start --stop active_stop`
    """
    first, last = (int(text) if text and re.fullmatch("-?[0-9]+", text) else text for text in (start, stop))
    with open_database(database) as db:
        made = db.copy(selection.episodes(db), name=name, start=first, stop=last, progress=progress)
        print("copied", run_summary(made))


COMMANDS = (import_, export, quality, copy)
