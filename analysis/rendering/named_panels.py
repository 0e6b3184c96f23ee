"""Builds panels from names alone, as the command line gives them.

`mask` and `over` are the columns that the mask panels read. `remainder` is a column to draw as a heatmap with a
row for 1 minus its sum.
"""

from typing import NamedTuple

from ...schema.episode import Episode
from ...schema.errors import Error, warn
from ..scenes.cameras import Camera
from .panels import STYLES, Heatmap, Mask, Panel, View, default_columns
from .snapshots import default_snapshot_columns


class NamedPanels(NamedTuple):
    """`cameras` each get a view, in place of the panel "frame"."""

    names: list[str]
    mask: str | None
    over: str | None
    remainder: str | None
    cameras: list[Camera]
    shadows: bool

    def for_video(self, episode: Episode) -> list[Panel | str] | None:
        """None gives each episode its default ones."""
        if self.names or self.mask or self.over:
            return self._panels(self.names or ["overlay"])
        return self._panels(default_columns(episode)) if self.remainder or self.cameras or not self.shadows else None

    def for_snapshots(self, episode: Episode) -> list[Panel | str]:
        if not self.names and (self.mask or self.over):
            return self._panels([self.over or "observation", "mask", "masked", "attention"])
        return self._panels(self.names or default_snapshot_columns(episode))

    def _panels(self, names: list[str]) -> list[Panel | str]:
        panels = _with_options(names, self.mask, self.over, self.remainder)
        if self.cameras or not self.shadows:
            at = panels.index("frame") if "frame" in panels else 0
            panels[at : at + ("frame" in panels)] = [View(one, shadows=self.shadows) for one in self.cameras or [None]]
        return panels


def _with_options(names: list[str], mask: str | None, over: str | None, remainder: str | None) -> list[Panel | str]:
    """Replace the names that an option applies to by panels that carry it."""
    replacements: dict[str, Panel | str] = {}
    if mask or over:
        replacements = {style: Mask(mask or "mask", style=style, over=over or "observation") for style in STYLES}
        replacements["mask"] = mask or "mask"
        if replacements.keys().isdisjoint(names):
            raise Error("--mask and --over are for the panels overlay, masked and attention. Name one in --panels.")
        if over and over not in names and set(STYLES).isdisjoint(names):
            warn("--over has no effect without the panel overlay, masked or attention. Name one in --panels.")
    if remainder:
        replacements[remainder] = Heatmap(remainder, remainder=True)
        if remainder not in names:
            names = [*names, remainder]
    return [replacements.get(name, name) for name in names]
