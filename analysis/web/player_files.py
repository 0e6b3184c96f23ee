"""Writes the resources of one episode's player to a folder, within the limits that keep a report small."""

from pathlib import Path
from typing import NamedTuple

from ...schema.episode import Episode
from ...schema.errors import Damaged, Error, listing
from .picture_files import PictureFiles
from .resources.columns import ChartHeader
from .resources.playback import Playback
from .scripts import write_script

_MAX_IMAGE_STEPS = 30_000  # How many steps of one episode get images.
_MAX_PIXELS = 1_200_000_000  # In all the images of one episode.
_MAX_BYTES = 48 << 20  # In all the values of one episode.
_MAX_CHARTS = 200  # For each agent.


class Written(NamedTuple):
    has_poster: bool  # Whether the episode has images, and so a thumbnail, poster.webp.
    uses_layout: bool


def write_player(episode: Episode, folder: Path, layout: str | None) -> Written:
    """Write an episode's files to a new folder."""
    folder.mkdir()
    playbacks = [Playback(episode, agent, layout) for agent in range(len(episode.agents))]
    pictures: dict[str, PictureFiles] = {}
    for playback in playbacks:
        _add_layers(playback, pictures)
    gap = _steps_without_images(len(episode) + 1, list(pictures.values()))
    for files in pictures.values():
        files.write(folder, gap)
    if pictures:
        next(iter(pictures.values())).write_poster(folder / "poster.webp")
    for agent, playback in enumerate(playbacks):
        _write_charts(playback, folder, _MAX_BYTES // len(playbacks))
        if gap:
            playback.header["omissions"].append(
                f"The pictures of steps {gap.start:,} to {gap.stop - 1:,} are left out, to keep the report small. "
                "Their values are here, and rollbook serve shows every step."
            )
        write_script(folder, f"agent{agent}", {**playback.header, "gap": (gap.start, gap.stop)})
    return Written(bool(pictures), any(playback.uses_layout for playback in playbacks))


def _add_layers(playback: Playback, pictures: dict[str, PictureFiles]) -> None:
    """Add the layers that are not in `pictures` yet. A view that cannot be drawn is replaced by a sentence."""
    header = playback.header
    for view in list(header["views"]):
        try:
            for key in (key for _, keys in view["choices"] for key in keys if key not in pictures):
                pictures[key] = PictureFiles(playback.layers[key])
        except Damaged:
            raise
        except Error as error:
            header["views"].remove(view)
            header["omissions"].append(f"{view['title']} is left out: {error}")


def _write_charts(playback: Playback, folder: Path, max_bytes: int) -> None:
    """Write the charts that fit in `max_bytes`, and take the others out of the header."""
    kept: list[ChartHeader] = []
    left_out = []
    for header in playback.header["charts"]:
        key = header["key"]
        chart = playback.charts.pop(key)  # So that its values are freed once they are written.
        if len(kept) >= _MAX_CHARTS or (size := chart.size()) > max_bytes:
            left_out.append(header["name"])
            continue
        kept.append(header)
        max_bytes -= size
        write_script(folder, f"chart-{key}", chart.description)
        for level in range(chart.description["levels"]):
            for index in range(chart.tile_count(level)):
                write_script(folder, f"tile-{key}-{level}-{index}", chart.tile(level, index))
    playback.header["charts"] = kept
    if left_out:
        playback.header["omissions"].append(f"Left out, to keep the report small: {listing(left_out)}.")


def _steps_without_images(count: int, pictures: list[PictureFiles]) -> range:
    """Which of `count` steps get no images. They are in the middle, since an episode's start and end matter most."""
    if not pictures:
        return range(0)
    limit = min(_MAX_IMAGE_STEPS, max(2, _MAX_PIXELS // sum(files.pixels for files in pictures)))
    return range(limit // 2, count - (limit - limit // 2)) if count > limit else range(0)
