"""The kinds of panel that a video can show, and how a `panels=` argument resolves to them for an episode."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound, listing, warn
from ...schema.layout import is_wide
from ...schema.runtime.terminal import printable
from ...schema.scenes.stored import has_scene
from ..episode_data import clock, plans, series
from ..episode_data.series import CHOICE_COLUMNS, Column
from ..scenes.cameras import Camera, check_camera

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

STYLES = ("overlay", "masked", "attention")
HOW_TO_GET_A_PICTURE = "Record with --frames, add frames with rollbook render, or add a scene with db.add_scene."
_MAX_SIDE = 4096


@dataclass(frozen=True, eq=False)
class _Panel:
    """The options that every kind of panel has."""

    column: Column
    _: KW_ONLY
    title: str | None = None
    size: tuple[int, int] | None = None
    agent: str | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            if not isinstance(self.size, tuple | list) or len(self.size) != 2:
                raise Error(f"size must be (width, height) in pixels, not {self.size!r}.")
            min_side = 1 if isinstance(self, Picture | Mask) else 120
            for side in self.size:
                whole_number("each side of size", side, min_side, _MAX_SIDE)


@dataclass(frozen=True, eq=False)
class _ScaledPanel(_Panel):
    """A panel of numbers, which have a range."""

    _: KW_ONLY
    vmin: float | None = None
    vmax: float | None = None


@dataclass(frozen=True, eq=False)
class Picture(_ScaledPanel):
    """An image for each step, such as "frame" or "observation".

    With `size`, (width, height), it is scaled to fit and padded, never stretched. `layout` names the axes
    of one step where they are ambiguous: "hw", "hwc" or "chw", or with "s" for a stack of frames, of which
    the last is shown: "shw", "hws", "shwc" or "schw". `vmin` and `vmax` are the values for black and
    white, and `cmap` colours a grey image.

    Every kind of panel takes `agent`: whose column to show in a multi-agent episode. Without it, a
    column given by name gets a panel for each agent.
    """

    _: KW_ONLY
    layout: str | None = None
    cmap: "str | Colormap | None" = None


@dataclass(frozen=True, eq=False)
class Mask(_ScaledPanel):
    """A mask of any resolution, stretched over the observation that it was made from.

    `style` is "masked" (the observation times the mask), "overlay" (the colour map of the mask, blended
    half and half with the observation) or "attention" (the same with the greyed masked observation in
    place of the mask). `over` is the image, as a column or a `Picture`. `vmin` and `vmax` are the mask's
    values that count as 0 and 1. An episode with no `mask` of its own uses its derived one.
    """

    column: Column = "mask"
    _: KW_ONLY
    style: str = "overlay"
    over: Column | Picture = "observation"
    cmap: "str | Colormap" = "jet"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.style not in STYLES:
            raise Error(f"style must be one of {listing(STYLES)}, not {self.style!r:.80}.")
        if self.style == "masked" and self.cmap != "jet":
            warn("cmap has no effect on a Mask of the style 'masked', which has no colour map. Leave it out.")
        unused = [name for name in ("title", "size", "agent", "cmap") if getattr(self.over, name, None) is not None]
        if unused and isinstance(self.over, Picture):
            warn(f"the Picture under a Mask makes no use of {listing(unused)}. Give the Mask its own.")


@dataclass(frozen=True, eq=False)
class Heatmap(_ScaledPanel):
    """A heatmap that grows with the episode, beside the current step alone. See `heatmap` for the options."""

    column: Column = "probs"
    _: KW_ONLY
    labels: Sequence[str] | None = None
    cmap: "str | Colormap | None" = None
    chosen: Column | bool | None = None
    remainder: bool = False


@dataclass(frozen=True, eq=False)
class Line(_ScaledPanel):
    """A line for each value of a column, growing with the episode. `vmin` and `vmax` bound the axis.

    A Gaussian's "mean" has a band of one `std` on either side.
    """

    _: KW_ONLY
    labels: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Plan(Line):
    """The actions so far as lines, and ahead of them the latest plan of a `chunked` policy, as dots."""

    column: Column = "plan"


@dataclass(frozen=True, eq=False)
class Text(_Panel):
    """Each step's text, such as a language model's prompt or reply, wrapped to the panel's width.

    Of a text too long for `size`, the start and the end are shown, and the number of characters between them.
    Values that are not text are written as Python prints them.
    """


@dataclass(frozen=True, eq=False)
class View:
    """The episode's scene, drawn from a camera. See `draw` for the options."""

    camera: Camera = None
    _: KW_ONLY
    size: tuple[int, int] | None = None
    shadows: bool = True
    title: str | None = None
    column: ClassVar[str] = "view"
    agent: ClassVar[None] = None

    def __post_init__(self) -> None:
        check_camera(self.camera)


Panel = Picture | Mask | Heatmap | Line | Text | View
# What `panels=` takes: a panel, a mask style, or a column to draw as its shape suggests, or a list of those.
PanelsArgument = Panel | Column | Sequence[Panel | Column] | None


class BoundPanel(NamedTuple):
    """A panel, and the episode or the agent's track that it reads from."""

    track: Episode
    panel: Panel

    @property
    def name(self) -> str:
        if isinstance(self.panel, View) and isinstance(self.panel.camera, str):
            return self.panel.camera
        return self.panel.style if isinstance(self.panel, Mask) else series.column_name(self.panel.column)

    def title(self, name: str) -> str:
        """The panel's own title or else `name`, after the agent's name unless the panel gives both title and agent."""
        given = self.panel.title
        agent = self.track._agent if given is None or self.panel.agent is None else None
        return printable(": ".join(part for part in (agent, name if given is None else str(given)) if part))


def bind_panels(episode: Episode, wanted: PanelsArgument) -> list[BoundPanel]:
    """Resolve a `panels=` argument for an episode. One item may give several panels, such as one for each agent."""
    if wanted is None:
        wanted = default_columns(episode)
    items: Sequence[Panel | Column] = wanted if isinstance(wanted, list | tuple) else [wanted]
    if not items:
        raise Error("panels is empty. Name at least one, such as 'frame'.")
    return [bound for item in items for bound in _bind(episode, item)]


def default_columns(episode: Episode) -> list[str]:
    """A video's default: the frame or the scene, an image observation or each camera, and the policy's main output.

    With none of those it is the reward, or the action if there are no rewards.
    """
    tracks = clock.tracks_with(episode, "reward")
    decisions = [name for name in series.DECISION_COLUMNS if any(name in track for track in tracks)]
    return (_picture_columns(episode) + decisions[:1]) or (
        ["reward"] if "reward" in tracks[0] else _action_columns(tracks[0])
    )


def has_picture(episode: Episode) -> bool:
    return bool(_picture_columns(episode))


def _picture_columns(episode: Episode) -> list[str]:
    if "frame" in clock.parent_episode(episode) or has_scene(episode):
        return ["frame"]
    tracks = clock.tracks_with(episode, "reward")
    observations = [track.read("observation", 0, 1) for track in tracks]
    are_images = all(isinstance(row, np.ndarray) and row.ndim > 2 and is_wide(row.shape[1:]) for row in observations)
    return ["observation"] if are_images else _cameras(tracks)


def _cameras(tracks: Sequence[Episode]) -> list[str]:
    """The fields of the observation that are RGB images in every track."""

    def is_camera(track: Episode, name: str) -> bool:
        first = track.read(name, 0, 1) if name in track else None
        if not isinstance(first, np.ndarray) or first.dtype != np.uint8:
            return False
        return first.ndim == 4 and first.shape[3] == 3 and is_wide(first.shape[1:])

    fields = [name for name, _ in tracks[0]._open().leaves() if name.startswith("observation.")]
    return [name for name in fields if all(is_camera(track, name) for track in tracks)]


def _action_columns(track: Episode) -> list[str]:
    return [name for name, _ in track._open().leaves() if name.partition(".")[0] == "action"] or ["action"]


def mask_columns(episode: Episode) -> list[str]:
    """The name of the recorded mask, or else the names of all derived masks."""
    names = dict.fromkeys(name for track in clock.tracks_with(episode, "reward") for name in track.columns)
    return ["mask"] if "mask" in names else [name for name in names if series.base_name(name) == "mask"]


def _bind(episode: Episode, item: Panel | Column) -> list[BoundPanel]:
    if isinstance(item, str) and item in STYLES and (item not in episode or mask_columns(episode)):
        item = Mask(style=item)
    column, whole = item.column if isinstance(item, Panel) else item, clock.parent_episode(episode)
    if isinstance(column, str) and column == "frame" and "frame" not in whole and has_scene(whole):
        item = View(size=item.size, title=item.title) if isinstance(item, Panel) else View()
    if isinstance(item, View):
        return [BoundPanel(whole, item)]
    if isinstance(item, Panel) and item.agent is not None:
        episode = whole.agent(item.agent)
    if isinstance(column, str) and column == "mask":
        column = _only_mask(episode)
    if isinstance(item, Panel):
        return [BoundPanel(track, replace(item, column=column)) for track in clock.tracks_with(episode, column)]
    return [
        BoundPanel(track, panel)
        for track in clock.tracks_with(episode, column)
        for panel in ([Text(column)] if series.is_text(track, column) else panels_by_shape(track, column))
    ]


def _only_mask(episode: Episode) -> str:
    masks = mask_columns(episode)
    if not masks:
        raise NotFound(
            f"{series.caption(episode)} has no mask. Record one as Decision(action, mask=...), "
            "or record or derive one with TorchPolicy(saliency=...)."
        )
    if len(masks) > 1:
        raise Error(f"{series.caption(episode)} has the masks {listing(masks)}. Name one with Mask(...) (--mask).")
    return masks[0]


def panels_by_shape(episode: Episode, column: Column) -> list[Panel]:
    """The panels that suit a column, judging by its name and the shape of one step."""
    if isinstance(column, str) and plans.is_plan(episode, column):
        return [Plan(column)]
    shape = series.rows_of(episode, column)[:1].shape[1:]
    if series.base_name(column) in CHOICE_COLUMNS and shape:
        return [Heatmap(column)]
    root = series.root_name(column)
    # A plane selected from an image observation is drawn as an image, however small it is.
    of_image = (
        root == "observation" and series.read_rows(episode, series.parse_column(episode, str(column))[0], 0, 1).ndim > 3
    )
    if len(shape) > 1 and (is_wide(shape) or root in ("frame", "mask") or of_image):
        return [Picture(column)]
    if len(shape) < 2 and np.prod(shape) <= series.MAX_DEFAULT_LINES and root != "mask":
        return [Line(column)]
    std = std_column(episode, column)
    return [Heatmap(column), *([Heatmap(std)] if std else [])]


def std_column(episode: Episode, column: Column) -> str | None:
    """The name of the `std` column that matches a Gaussian policy's `mean` value for value, or None."""
    if not isinstance(column, str) or series.base_name(column) != "mean":
        return None
    name, picks = series.parse_column(episode, column)
    std = name.removesuffix("mean") + "std"
    if "mean" in picks or std not in episode:
        return None
    same_shape = np.shape(episode.read(std, 0, 1)) == np.shape(episode.read(name, 0, 1))
    return std + column[len(name) :] if same_shape else None
