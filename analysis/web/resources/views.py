"""Decides which of an episode's columns the player shows as images, and which image each mask is drawn over."""

import re
from typing import NamedTuple

import numpy as np

from ....schema.episode import Episode
from ....schema.errors import Damaged, Error
from ....schema.runtime.terminal import printable
from ...episode_data.series import base_name, root_name
from ...rendering.images import ImageColumn
from ...rendering.panels import Picture, panels_by_shape
from .columns import FirstRows, is_narrow, is_numeric
from .layers import Layer, MapLayer, MapScale, PictureLayer

_MAX_VIEWS = 8  # Of pictures, and again of maps.
_MAX_HEADS = 32
_MIN_GREY_SIDE = 16  # An observation of two axes that are both this long is a grey picture, and not a table.
_MAP_NAMES = re.compile("attention|attn|saliency", re.IGNORECASE)


class Choice(NamedTuple):
    """What a view can show, such as one head of attention, or one frame of a stack with its mask."""

    label: str
    layers: list[Layer]  # A picture or a map, and perhaps a map to draw over it.


class View(NamedTuple):
    """One image panel of the player. With several choices it has a picker, which starts at the first."""

    title: str
    choices: list[Choice]
    shared: bool = False  # Whether its rows are the environment's steps, and not the agent's.
    uses_layout: bool = False  # Whether the user's `layout` applies to it.


class _Image(NamedTuple):
    """A column of pictures, and the meaning of each axis of one."""

    layer: PictureLayer
    shape: tuple[int, ...]
    layout: str
    uses_layout: bool


def frame_views(episode: Episode) -> list[View]:
    """The view of the rendered frames, if there are any."""
    return [View("frame", [Choice("", [PictureLayer(episode, "frame")])], True)] if "frame" in episode else []


def track_views(track: Episode, firsts: FirstRows, layout: str | None) -> tuple[list[View], list[str]]:
    """One agent's views, and a note for each column that is too wide for a chart and is not shown as an image."""
    shapes = {name: rows.shape[1:] for name, rows in firsts.items() if is_numeric(rows) and rows.ndim > 2}
    maps = [name for name in shapes if root_name(name) == "mask" or _MAP_NAMES.search(name)]
    images: dict[str, _Image] = {}
    failures: dict[str, Error] = {}
    for name in [name for name in shapes if name not in maps and _is_picture(track, name, shapes[name])][:_MAX_VIEWS]:
        try:
            images[name] = _image(track, name, layout if root_name(name) == "observation" else None)
        except Damaged:
            raise
        except Error as error:
            failures[name] = error
    # Square planes that are no picture, such as the attention of several heads under another name.
    square = (name for name, shape in shapes.items() if len(shape) == 3 and shape[1] == shape[2] > 4)
    maps += [name for name in square if name not in (*maps, *images) and root_name(name) != "observation"]

    views, shown, covered = [], set(images), set()
    for name in maps[:_MAX_VIEWS]:
        over = _image_under(name, list(images), firsts)
        if choices := _map_choices(track, name, shapes[name], images[over] if over else None):
            title = printable(f"{name} over {over}" if over else name)
            views.append(View(title, choices, uses_layout=bool(over and images[over].uses_layout)))
            shown.add(name)
            covered.add(over)
    for name, image in images.items():
        if name not in covered:
            views.append(View(printable(name), [Choice("", [image.layer])], uses_layout=image.uses_layout))
    notes = []
    for name, rows in firsts.items():
        if name not in shown and not is_narrow(rows):
            reason = failures.get(name, f"its {np.size(rows[0]):,} values a step are too many to chart.")
            notes.append(printable(f"{name} is left out: {reason}"))
    return views, notes


def _is_picture(track: Episode, name: str, shape: tuple[int, ...]) -> bool:
    grey = root_name(name) == "observation" and len(shape) == 2 and min(shape) >= _MIN_GREY_SIDE
    return grey or isinstance(panels_by_shape(track, name)[0], Picture)


def _image(track: Episode, name: str, layout: str | None) -> _Image:
    probe = ImageColumn(track, Picture(name, vmin=0, vmax=1), layout)  # Given a range, it reads only a few rows.
    return _Image(PictureLayer(track, name, probe.layout), probe.shape, probe.layout, probe.uses_given_layout)


def _image_under(mask: str, pictures: list[str], firsts: FirstRows) -> str | None:
    """The image that a mask was made from: the observation field of the same name, or else the only observed image."""
    if root_name(mask) != "mask":
        return None
    same_name = "observation" + base_name(mask).removeprefix("mask")
    observed = [name for name in pictures if name.partition(".")[0] == "observation"]
    if same_name in firsts:
        return same_name if same_name in observed else None
    return observed[0] if len(observed) == 1 else None


def _map_choices(track: Episode, name: str, shape: tuple[int, ...], image: _Image | None) -> list[Choice]:
    """A choice for each head of a column of maps, or for each frame of a stack. Empty if its shape fits no map."""
    scale = MapScale(track, name)
    under: list[Layer] = [image.layer] if image else []

    def select(column: str, axes: str, **parts: object) -> str:
        return f"{column}[{', '.join(str(parts.get(axis, ':')) for axis in axes)}]"

    def layer(axes: str, plane: int | str) -> MapLayer:
        return MapLayer(track, select(name, axes, s=plane, c="mean"), scale)

    if image and shape == image.shape:
        if "s" not in image.layout:
            return [Choice("", [*under, layer(image.layout, 0)])]
        count, choices = shape[image.layout.index("s")], []
        for plane in reversed(range(count)[-_MAX_HEADS:]):
            column = select(image.layer.column, image.layout, s=plane)
            picture = PictureLayer(track, column, image.layout.replace("s", ""))
            label = f"plane {plane}" + " (newest)" * (plane == count - 1)
            choices.append(Choice(label, [picture, layer(image.layout, plane)]))
        return choices
    if len(shape) == 2:
        return [Choice("", [*under, layer("hw", 0)])]
    if len(shape) != 3:
        return []
    heads_first = shape[0] == 1 or shape[1] == shape[2] or (shape[0] != shape[1] and shape[0] <= shape[2])
    axes, count = ("shw", shape[0]) if heads_first else ("hws", shape[2])
    heads = [Choice(f"head {head}", [*under, layer(axes, head)]) for head in range(min(count, _MAX_HEADS))]
    return heads if count == 1 else [Choice(f"mean of {count} heads", [*under, layer(axes, "mean")]), *heads]
