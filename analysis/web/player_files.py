"""Writes the resources of one episode's player to a folder, within the limits that keep a report small."""

from collections import deque
from pathlib import Path

from ...schema.episode import Episode
from ...schema.errors import Damaged, Error, listing, warn
from .picture_files import PictureFiles
from .resources.columns import ChartHeader
from .resources.playback import Header, Playback, SceneHeader
from .resources.scenes import TILE_ROWS, scene_asset, scene_tile
from .scripts import write_script

_MAX_IMAGE_STEPS = 30_000  # How many steps of one episode get images.
_MAX_PIXELS = 1_200_000_000  # In all the images of one episode.
_MAX_BYTES = 48 << 20  # In all the values of one episode.
_MAX_SCENE_BYTES = 48 << 20  # In one episode's scene, beyond what its first steps need.
_MAX_CHARTS = 200  # For each agent.


def write_player(episode: Episode, folder: Path, layout: str | None) -> bool:
    """Write an episode's files to a new folder, and return whether `layout` applied to any of its images.

    If it has images, poster.webp is a thumbnail. The assets of its scene go beside the folder, for episodes to share.
    """
    folder.mkdir()
    playbacks = [Playback(episode, agent, layout) for agent in range(len(episode.agents))]
    headers = [playback.header() for playback in playbacks]
    pictures: dict[str, PictureFiles] = {}
    for playback, header in zip(playbacks, headers, strict=True):
        _add_layers(playback, header, pictures)
    gap = _steps_without_images(len(episode) + 1, list(pictures.values()))
    for files in pictures.values():
        files.write(folder, gap)
    if poster := next(filter(None, (files.poster() for files in pictures.values())), None):
        poster.save(folder / "poster.webp", quality=85)
    scene, omissions = _add_scene(episode, folder) if headers[0]["scene"] else (None, [])
    if gap:
        omissions.append(
            f"The pictures of steps {gap.start:,} to {gap.stop - 1:,} are left out, to keep the report small. "
            "Their values are here, and rollbook serve shows every step."
        )
    for agent, (playback, header) in enumerate(zip(playbacks, headers, strict=True)):
        _write_charts(playback, header, folder, _MAX_BYTES // len(playbacks))
        header["omissions"] += omissions
        write_script(folder, f"agent{agent}", {**header, "scene": scene, "gap": (gap.start, gap.stop)})
    return any(playback.uses_layout for playback in playbacks)


def _add_layers(playback: Playback, header: Header, pictures: dict[str, PictureFiles]) -> None:
    """Add the layers that are not in `pictures` yet. A view that cannot be drawn is replaced by a sentence."""
    for view in list(header["views"]):
        try:
            for key in (key for _, keys in view["choices"] for key in keys if key not in pictures):
                pictures[key] = PictureFiles(playback.layers[key])
        except Damaged:
            raise
        except Error as error:
            header["views"].remove(view)
            header["omissions"].append(f"{view['title']} is left out: {error}")


def _add_scene(episode: Episode, folder: Path) -> tuple[SceneHeader | None, list[str]]:
    """Write the scene. Returns its header, and sentences that say what is left out of it."""
    try:
        start, stop = gap = _write_scene(episode, folder)
    except Error as error:
        warn(f"the report has no 3D view of {episode._title()}: {error}")
        return None, ["The 3D view is left out, since the scene cannot be read. rollbook verify says why."]
    omission = f"The scene of steps {start:,} to {stop - 1:,} is left out, to keep the report small."
    return {"tileRows": TILE_ROWS, "gap": gap}, [omission] if start < stop else []


def _write_scene(episode: Episode, folder: Path) -> tuple[int, int]:
    """Write tiles from both ends until they are too large, and return the range of steps that remain."""
    left, sizes = deque(range(len(episode) // TILE_ROWS + 1)), list[int]()
    while left and sum(sizes[1:]) <= _MAX_SCENE_BYTES:
        index = left.pop() if len(sizes) % 2 else left.popleft()
        tile = scene_tile(episode, index)
        sizes.append(write_script(folder, f"scene-{index}", tile))
        for row, look in enumerate(tile["looks"], index * TILE_ROWS):
            for key in (look or {}).get("assets", {}).values():
                if not (folder.parent / f"asset-{key}.js").exists():
                    sizes[-1] += write_script(folder.parent, f"asset-{key}", scene_asset(episode, row, key))
    return (left[0] * TILE_ROWS, (left[-1] + 1) * TILE_ROWS) if left else (0, 0)


def _write_charts(playback: Playback, header: Header, folder: Path, max_bytes: int) -> None:
    """Write the charts that fit in `max_bytes`, and take the others out of the header."""
    kept: list[ChartHeader] = []
    left_out = []
    for chart_header in header["charts"]:
        key = chart_header["key"]
        chart = playback.charts.pop(key)  # So that its values are freed once they are written.
        if len(kept) >= _MAX_CHARTS or (size := chart.size()) > max_bytes:
            left_out.append(chart_header["name"])
            continue
        kept.append(chart_header)
        max_bytes -= size
        write_script(folder, f"chart-{key}", chart.description)
        for level in range(chart.description["levels"]):
            for index in range(chart.tile_count(level)):
                write_script(folder, f"tile-{key}-{level}-{index}", chart.tile(level, index))
    header["charts"] = kept
    if left_out:
        header["omissions"].append(f"Left out, to keep the report small: {listing(left_out)}.")


def _steps_without_images(count: int, pictures: list[PictureFiles]) -> range:
    """Which of `count` steps get no images. They are in the middle, since an episode's start and end matter most."""
    if not pictures:
        return range(0)
    limit = min(_MAX_IMAGE_STEPS, max(2, _MAX_PIXELS // sum(files.pixels for files in pictures)))
    return range(limit // 2, count - (limit - limit // 2)) if count > limit else range(0)
