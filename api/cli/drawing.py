"""The commands that draw episodes: heatmap, video and snapshots."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ..schema.errors import Error, warn
from ..schema.runtime.terminal import printable
from .options import (
    DatabaseArgument,
    LayoutOption,
    OverwriteOption,
    ProgressOption,
    SizeOption,
    column_names,
    is_given,
    names,
    open_database,
    parse_pairs,
    parse_size,
)
from .selection import Selection

if TYPE_CHECKING:
    from ..analysis.rendering.named_panels import NamedPanels
    from ..schema.episode import Episode

OutputOption = Annotated[
    str,
    typer.Option("--output", "-o", metavar="PATH", help="A file, or a folder for one file for each episode."),
]


@dataclass
class ClipFlags:
    """The flags that choose a part of each episode."""

    agent: Annotated[str | None, typer.Option(help="Only this agent. By default, each has its own panel.")] = None
    start: Annotated[
        int | None, typer.Option(metavar="STEP", help="The first step to show. A negative one counts from the end.")
    ] = None
    stop: Annotated[int | None, typer.Option(metavar="STEP", help="End before this step, as a slice does.")] = None

    def tracks(self, episodes: Sequence["Episode"]) -> Sequence["Episode"]:
        return episodes if self.agent is None else [episode.agent(self.agent) for episode in episodes]

    def check(self, episodes: Sequence["Episode"]) -> None:
        """Refuse a clip that one of the episodes lacks, before the others' files are written."""
        from ..analysis.episode_data.clips import clip_of

        for episode in episodes:
            clip_of(episode, self.start, self.stop)


@dataclass
class PanelFlags:
    """The flags that say what a video or a snapshot shows."""

    panels: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B", help="What to show: columns such as frame or `probs[0]`, overlay, masked, attention."
        ),
    ] = None
    layout: LayoutOption = None
    mask: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The mask of the mask panels, such as derived.NAME.mask.")
    ] = None
    over: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The image under the mask, such as observation.camera.")
    ] = None
    remainder: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Draw this panel as a heatmap, with a row for 1 minus its sum."),
    ] = None
    camera: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help='Draw the scene from this camera, or from JSON such as {"azimuth": 45}. May be repeated.',
        ),
    ] = None
    shadows: Annotated[bool, typer.Option(help="A scene without shadows is drawn several times as fast.")] = True

    def parsed(self) -> "NamedPanels":
        from ..analysis.rendering.named_panels import NamedPanels

        names = column_names(self.panels)
        cameras = [parse_pairs("--camera", [item]) if item.startswith("{") else item for item in self.camera or ()]
        return NamedPanels(names, self.mask, self.over, self.remainder, [*cameras], self.shadows)


def heatmap(
    context: typer.Context,
    database: DatabaseArgument,
    output: OutputOption,
    selection: Selection,
    clip: ClipFlags,
    column: Annotated[
        str, typer.Option(help="The column to draw. Brackets index one step's axes: `probs[0]`, `probs[mean,2]`.")
    ] = "probs",
    labels: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Names for the rows.")] = None,
    vmin: Annotated[float | None, typer.Option(help="The value at the low end of the colour bar.")] = None,
    vmax: Annotated[float | None, typer.Option(help="The value at the high end.")] = None,
    cmap: Annotated[str | None, typer.Option(help="A matplotlib colour map.")] = None,
    chosen: Annotated[str | None, typer.Option(metavar="COLUMN", help="A column of the rows to mark.")] = None,
    remainder: Annotated[bool, typer.Option("--remainder", help="Add a row for 1 minus the sum of the rest.")] = False,
    format: Annotated[str, typer.Option(metavar="png|pdf|svg|jpg", help="The file type, if -o is a folder.")] = "png",
    size: SizeOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Draw a column over time, with a row for each action or value.

    Example: `rollbook heatmap lab --run ppo --episode 3 -o ppo.png`
    """
    from ..analysis.output_files import episode_destinations
    from ..analysis.plots import figures, heatmaps

    _warn_of_unused_format(context, output, format)
    with open_database(database) as db:
        found = clip.tracks(selection.episodes(db))
        clip.check(found)
        paths = episode_destinations(found, output, format, figures.FIGURE_ENDINGS, overwrite)
        for one, path in zip(found, paths, strict=True):
            heatmaps.heatmap(
                one,
                path,
                column=column,
                labels=names(labels),
                vmin=vmin,
                vmax=vmax,
                cmap=cmap,
                chosen=chosen,
                remainder=remainder,
                start=clip.start,
                stop=clip.stop,
                size=parse_size(size),
                overwrite=overwrite,
            )
            print(printable(str(path)))


def video(
    context: typer.Context,
    database: DatabaseArgument,
    output: OutputOption,
    selection: Selection,
    clip: ClipFlags,
    shown: PanelFlags,
    grid: Annotated[bool, typer.Option("--grid", help="Show all the episodes in one video, as a grid.")] = False,
    sql: Annotated[
        str | None,
        typer.Option(metavar="QUERY", help="Show moments in one video: rows of run, episode and t, aligned on t."),
    ] = None,
    around: Annotated[int, typer.Option(metavar="STEPS", help="With --sql, the steps to show on each side.")] = 20,
    fps: Annotated[float | None, typer.Option(help="Pictures a second. By default, the environment's rate.")] = None,
    format: Annotated[str, typer.Option(metavar="mp4|gif|webm", help="The file type, if -o is a folder.")] = "mp4",
    workers: Annotated[
        int | None, typer.Option(help="How many videos to make at once. By default, one a core.")
    ] = None,
    overwrite: OverwriteOption = False,
    progress: ProgressOption = None,
) -> None:
    """Make a video of each episode that is chosen. By default it shows the frame beside the probabilities.

    Example: `rollbook video lab --run ppo --order-by total_reward --limit 1 -o worst.mp4`

    Endings, aligned: `rollbook video lab --sql "select run, episode, length as t from episodes limit 6" -o ends.mp4`
    """
    from ..analysis.moments import moments_of
    from ..analysis.rendering.montage import MAX_EPISODES
    from ..analysis.rendering.panels import HOW_TO_GET_A_PICTURE, has_picture
    from ..analysis.rendering.video_batch import write_to_file_or_folder

    _warn_of_unused_format(context, output, format)
    if sql is None and is_given(context, "around"):
        raise Error("--around is for the moments that --sql chooses. Clip episodes with --start and --stop.")
    if sql is not None and (selection != Selection(run=selection.run) or clip.agent is not None):
        raise Error("--sql chooses the moments, so only --run can narrow it. Put the rest in the query.")
    with open_database(database) as db:
        if sql is None:
            found, moments = clip.tracks(selection.episodes(db)), None
        else:
            found, steps = moments_of(db.sql(sql, runs=selection.run), MAX_EPISODES)
            moments = {"run_id": [one.run.id for one in found], "episode": [one.index for one in found], "t": steps}
        paths = write_to_file_or_folder(
            moments or found,
            output,
            grid=grid or sql is not None,
            around=around,
            panels=shown.parsed().for_video(found[0]),
            start=clip.start,
            stop=clip.stop,
            fps=fps,
            layout=shown.layout,
            format=format,
            workers=workers,
            overwrite=overwrite,
            progress=progress,
        )
        if not shown.panels and not any(map(has_picture, found[:1])):
            print(f"note: there is no picture of the environment. {HOW_TO_GET_A_PICTURE}", file=sys.stderr)
    for path in paths:
        print(printable(str(path)))


def snapshots(
    database: DatabaseArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FOLDER", help="The folder for the PNG files.")],
    selection: Selection,
    clip: ClipFlags,
    shown: PanelFlags,
    every: Annotated[int, typer.Option(help="The number of steps from one snapshot to the next.")] = 25,
    overwrite: OverwriteOption = False,
) -> None:
    """Save each panel as a PNG, every few steps. With a mask, they are observation, mask, masked and attention.

    Example: `rollbook snapshots lab --run ppo --episode 3 --every 50 -o stills`
    """
    from ..analysis.rendering.snapshots import snapshots as save_snapshots

    with open_database(database) as db:
        found = clip.tracks(selection.episodes(db))
        clip.check(found)
        for one in found:
            paths = save_snapshots(
                one,
                output,
                every=every,
                start=clip.start,
                stop=clip.stop,
                panels=shown.parsed().for_snapshots(one),
                layout=shown.layout,
                overwrite=overwrite,
            )
            for path in paths:
                print(printable(str(path)))


def _warn_of_unused_format(context: typer.Context, output: str, format: str) -> None:
    from ..analysis.output_files import is_folder

    given = is_given(context, "format")
    if given and not is_folder(output) and os.path.splitext(output)[1].lower() != f".{format.lower()}":
        warn(f"--format {format} has no effect, since the name {output} sets the file's type. Change one of the two.")


COMMANDS = (heatmap, video, snapshots)
