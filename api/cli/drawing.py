"""Commands that draw episodes."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..schema.errors import Error
from ..schema.terminal import printable
from .options import DatabaseArgument, OverwriteOption, ProgressOption, WhereOption, names, open_database

if TYPE_CHECKING:
    from ..database import Database
    from ..schema.episode import Episode

OutputOption = Annotated[
    str,
    typer.Option(
        "--output",
        "-o",
        metavar="PATH",
        help="A file, or a folder in which each episode gets a file named for it.",
    ),
]
RunOption = Annotated[str | None, typer.Option(help="Only episodes of this run.")]
EpisodeOption = Annotated[int | None, typer.Option(help="Only the episode with this number.")]
OrderOption = Annotated[str | None, typer.Option(metavar="SQL", help='An order, such as "total_reward desc".')]
LimitOption = Annotated[int | None, typer.Option(help="At most this many episodes.")]


def heatmap(
    database: DatabaseArgument,
    output: OutputOption,
    run: RunOption = None,
    episode: EpisodeOption = None,
    where: WhereOption = None,
    order_by: OrderOption = None,
    limit: LimitOption = None,
    column: Annotated[str, typer.Option(help="The column to draw.")] = "probs",
    labels: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Names for the rows.")] = None,
    vmin: Annotated[float | None, typer.Option(help="The value at the low end of the colour bar.")] = None,
    vmax: Annotated[float | None, typer.Option(help="The value at the high end.")] = None,
    cmap: Annotated[str | None, typer.Option(help="A matplotlib colour map.")] = None,
    format: Annotated[str, typer.Option(metavar="png|pdf|svg|jpg", help="The kind of file, in a folder.")] = "png",
    overwrite: OverwriteOption = False,
) -> None:
    """Draw a column over time, with choices down and steps across.

    Example: `rollbook heatmap lab --run ppo --episode 3 -o ppo.png`
    """
    from ..analysis import figures, heatmaps

    with open_database(database) as db:
        chosen = choose(db, run, episode, where, order_by, limit)
        for one, path in _targets(chosen, output, format, figures.FIGURE_ENDINGS, overwrite):
            heatmaps.heatmap(
                one,
                path,
                column=column,
                labels=names(labels),
                vmin=vmin,
                vmax=vmax,
                cmap=cmap,
                overwrite=overwrite,
            )
            print(printable(str(path)))


def video(
    database: DatabaseArgument,
    output: OutputOption,
    run: RunOption = None,
    episode: EpisodeOption = None,
    where: WhereOption = None,
    order_by: OrderOption = None,
    limit: LimitOption = None,
    panels: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Columns to show side by side. By default, frame and probs if stored."),
    ] = None,
    fps: Annotated[float | None, typer.Option(help="Pictures a second. By default, the environment's rate.")] = None,
    format: Annotated[str, typer.Option(metavar="mp4|gif", help="The kind of file, in a folder.")] = "mp4",
    overwrite: OverwriteOption = False,
    progress: ProgressOption = None,
) -> None:
    """Make a video of an episode, from stored frames and outputs.

    Example: `rollbook video lab --run ppo --order-by total_reward --limit 1 -o worst.mp4`
    """
    from ..analysis import encoders, filming

    with open_database(database) as db:
        chosen = choose(db, run, episode, where, order_by, limit)
        for one, path in _targets(chosen, output, format, encoders.ENCODERS, overwrite):
            filming.video(one, path, panels=names(panels), fps=fps, overwrite=overwrite, progress=progress)
            print(printable(str(path)))


def choose(
    db: "Database",
    run: str | None,
    number: int | None,
    where: str | None,
    order_by: str | None,
    limit: int | None,
) -> Sequence["Episode"]:
    from ..analysis.selection import select

    if run is not None and number is not None:
        number = db.run(run)[number].index  # Says which episodes there are, if this is not one.
    if number is not None:
        where = f"episode = {number} AND (\n{where or 'true'}\n)"
    runs = db._scope(run)
    found = select(db._sql_engine(), db._catalog, runs, where, order_by, limit, None)
    if not found:
        raise Error("no finished episode matches. `rollbook ls` lists the runs.")
    return found


def _targets(
    episodes: Sequence["Episode"], output: str, format: str, endings: Collection[str], overwrite: bool
) -> list[tuple["Episode", Path]]:
    """A file for each episode, all checked before the first is written."""
    from ..analysis.output import destination, file_stem

    if not Path(output).suffix:
        output = os.path.join(output, "")
    if len(episodes) > 1 and not (output.endswith(os.sep) or os.path.isdir(output)):
        raise Error(
            f"{len(episodes):,} episodes match, and {output} is one file. "
            "Choose one with --run and --episode or with --limit 1, or give a folder."
        )
    return [(one, destination(output, endings, overwrite, f"{file_stem(one)}.{format}")) for one in episodes]


COMMANDS = (heatmap, video)
