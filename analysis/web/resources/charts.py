"""The values of the player's charts, in tiles, so that a page loads only the steps that it shows.

A tile of level 0 holds the exact values of `tileBins` consecutive steps of the environment. At level L, each of a
tile's bins summarises 4 ** L steps. A chart has levels until a few tiles span its whole episode.
"""

import abc
import functools
import math
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from ....schema.description import as_json
from ....schema.episode import Episode
from ....schema.errors import Error
from ...episode_data import clock, grids, series
from ...episode_data.value_ranges import Range, finite_range
from ...plots.colour_scales import colour_scale
from .encoding import PackedArray, pack_array

# These three are as in static/player/column.js.
_LEVEL_FACTOR = 4
_MAX_TILES_SHOWN = 4
_ABSENT, _CHOSEN, _ILLEGAL, _IDLE = 1, 2, 4, 8  # The bits of `flags`. An idle step has no row of this column.

_MAX_VALUES = 50_000_000  # In one chart, whose whole column the server holds while it is shown.
_TILE_VALUES = 1 << 17
MIN_TILE_BINS, _MAX_TILE_BINS = 256, 4096
_MAX_MARKS = 200  # Of each kind.
_RARE = 0.01  # A column that differs from its usual value on at most this fraction of its steps has those marked.
_RAMPS = {"Blues": "share", "Purples": "share", "RdBu_r": "signed"}  # The ramp in base.css for a matplotlib colour map.


class Mark(NamedTuple):
    """`steps` of the steps from `first` to `last` hold a value that a line or a colour would not show."""

    kind: str
    first: int
    last: int
    steps: int


class ChartDescription(TypedDict):
    kind: Literal["lines", "heatmap", "text"]
    labels: list[str]  # One for each value of a step.
    groups: list[tuple[str, int]]  # The name and size of each group of labels, as in `Grid`.
    tileBins: int
    levels: int
    flags: NotRequired[int]  # The bits that are set anywhere.
    marks: NotRequired[list[Mark]]
    dtypeKind: NotRequired[str]  # As NumPy's `dtype.kind`.
    digits: NotRequired[int | None]  # How many significant digits to show, by default all.
    range: NotRequired[Range]  # Of the vertical axis, or of a heatmap's colours.
    ramp: NotRequired[str]
    ranges: NotRequired[list[Range]]  # Of each group, if only one is shown at a time.


class Tile(TypedDict, total=False):
    """Each array is [bins, labels]. In a summary, NaN stands for a bin without a finite value."""

    values: PackedArray  # In a summary of a heatmap, the means.
    flags: PackedArray  # In a summary, the bits that all the bin's steps have, idle steps aside.
    least: PackedArray  # `least` and `most` summarise lines.
    most: PackedArray
    chosen: PackedArray  # In a summary of a heatmap, the fraction of steps on which each row was chosen.
    plans: PackedArray  # A row for each planned action: the step of its plan, its own step, and its values.
    texts: list[str | None]  # None where the step is idle.


class Chart(abc.ABC):
    """One column of one agent. It is read when its description or a tile is first asked for."""

    def __init__(self, track: Episode, name: str) -> None:
        self._track, self._name = track, name
        self._steps = len(clock.parent_episode(track)) + 1

    @property
    @abc.abstractmethod
    def description(self) -> ChartDescription: ...

    @abc.abstractmethod
    def tile(self, level: int, index: int) -> Tile: ...

    @abc.abstractmethod
    def size(self) -> int:
        """About how many bytes the values take."""

    def tile_count(self, level: int) -> int:
        return math.ceil(self._steps / (self.description["tileBins"] * _LEVEL_FACTOR**level))

    def _tile_steps(self, level: int, index: int) -> slice:
        if not (0 <= level < self.description["levels"] and 0 <= index < self.tile_count(level)):
            raise Error(f"the chart of {self._name!r} has no such steps.")
        span = self.description["tileBins"] * _LEVEL_FACTOR**level
        return slice(index * span, min((index + 1) * span, self._steps))


class _Values(NamedTuple):
    """A numeric column on the environment's steps."""

    values: NDArray[Any]  # [steps, labels], as stored.
    flags: NDArray[np.uint8]
    description: ChartDescription


class NumberChart(Chart):
    _digits: int | None = None

    @property
    def description(self) -> ChartDescription:
        return self._loaded.description

    def size(self) -> int:
        return self._track.read(self._name, 0, 1).nbytes * len(self._track)

    def tile(self, level: int, index: int) -> Tile:
        steps = self._tile_steps(level, index)
        values, flags = self._loaded.values[steps], self._loaded.flags[steps]
        if not level:
            return {"values": pack_array(values), "flags": pack_array(flags)}
        starts, idle = np.arange(0, len(values), _LEVEL_FACTOR**level), flags & _IDLE != 0
        shared = np.bitwise_and.reduceat(np.where(idle, np.uint8(255), flags), starts)
        tile: Tile = {"flags": pack_array(np.where(shared & _IDLE, np.uint8(_IDLE), shared))}
        drawn = (flags & (_ABSENT | _ILLEGAL | _IDLE) == 0) & np.isfinite(values)
        if self.description["kind"] == "lines":
            numbers = np.where(drawn, values, np.nan)
            tile["least"], tile["most"] = (pack_array(end.reduceat(numbers, starts)) for end in (np.fmin, np.fmax))
            return tile

        def mean(summed: NDArray[Any], counted: NDArray[np.bool_]) -> PackedArray:
            sums, counts = (np.add.reduceat(part, starts, dtype=np.float64) for part in (summed, counted))
            with np.errstate(invalid="ignore"):
                return pack_array(sums / counts)

        tile["values"], tile["chosen"] = mean(np.where(drawn, values, 0), drawn), mean(flags & _CHOSEN != 0, ~idle)
        return tile

    def _tile_bins(self, width: int) -> int:
        return min(max(_TILE_VALUES // width, MIN_TILE_BINS), _MAX_TILE_BINS)

    def _is_heatmap(self, shape: tuple[int, ...]) -> bool:
        choices = series.base_name(self._name) in series.CHOICE_COLUMNS
        return len(shape) > (not choices) or math.prod(shape) > series.MAX_DEFAULT_LINES

    def _read(self) -> tuple[NDArray[Any], grids.Grid]:
        """The column's rows, and its grid."""
        track, name = self._track, self._name
        if (count := track.read(name, 0, 1).size * self._steps) > _MAX_VALUES:
            raise Error(f"{name} has {count:,} values, and a chart takes {_MAX_VALUES:,}. Read it in SQL or in Python.")
        chosen = None if series.base_name(name) in series.CHOICE_COLUMNS and name != "action_mask" else False
        return series.read_rows(track, name), grids.build_grid(track, name, chosen=chosen)

    @functools.cached_property
    def _loaded(self) -> _Values:
        stored, grid = self._read()
        rows, times = stored.reshape(len(stored), -1), clock.env_steps(self._track, len(stored))
        values = np.zeros((self._steps, rows.shape[1]), rows.dtype)
        flags = np.full(values.shape, _IDLE, np.uint8)
        values[times] = np.ma.getdata(rows)
        flags[times] = np.ma.getmaskarray(rows) * np.uint8(_ABSENT)
        flags[times] |= grid.chosen[times] * np.uint8(_CHOSEN) | grid.illegal[times] * np.uint8(_ILLEGAL)
        drawn = flags & (_ABSENT | _ILLEGAL | _IDLE) == 0
        bins = self._tile_bins(rows.shape[1])
        levels = 1
        while self._steps > _MAX_TILES_SHOWN * bins * _LEVEL_FACTOR ** (levels - 1):
            levels += 1
        description: ChartDescription = {
            "kind": "lines",
            "labels": grid.labels,
            "groups": grid.groups,
            "tileBins": bins,
            "levels": levels,
            "flags": int(np.bitwise_or.reduce(flags, axis=None)),
            "marks": _marks(values, drawn),
            "dtypeKind": values.dtype.kind,
            "digits": self._digits,
            "range": finite_range([values[drawn]]),
        }
        if self._is_heatmap(stored.shape[1:]):
            scale = colour_scale([grid], self._name, None, None, None)
            description.update({"kind": "heatmap", "ramp": _RAMPS.get(scale.cmap.name, "range"), "range": scale.range})
        return _Values(values, flags, description)


class ReturnChart(NumberChart):
    """The sum of the rewards before each step."""

    _digits = 10  # Further digits would show only rounding error.

    def _read(self) -> tuple[NDArray[Any], grids.Grid]:
        rows = clock.returns_so_far(self._track)[clock.env_steps(self._track, len(self._track) + 1)]
        return rows, grids.build_grid(self._track, rows)


class TextChart(Chart):
    """A column that cannot be plotted. The player shows its text at the current step."""

    @property
    def description(self) -> ChartDescription:
        return {"kind": "text", "labels": [""], "groups": [("", 1)], "tileBins": MIN_TILE_BINS, "levels": 1}

    def size(self) -> int:
        return sum(8 + len(text or "") for i in range(self.tile_count(0)) for text in self.tile(0, i)["texts"])

    def tile(self, level: int, index: int) -> Tile:
        steps = self._tile_steps(level, index)
        start, stop = self._times.searchsorted([steps.start, steps.stop]).tolist()
        texts: list[str | None] = [None] * (steps.stop - steps.start)
        for step, row in zip(self._times[start:stop], self._track.read(self._name, start, stop), strict=False):
            absent = row is None or row is np.ma.masked
            texts[step - steps.start] = "absent" if absent else row if isinstance(row, str) else str(as_json(row))
        return {"texts": texts}

    @functools.cached_property
    def _times(self) -> NDArray[np.integer]:
        return clock.env_steps(self._track, len(self._track) + 1)


def _marks(values: NDArray[Any], drawn: NDArray[np.bool_]) -> list[Mark]:
    """The steps with NaN or an infinity, and the rare ones on which an otherwise constant column differs."""
    found = {"NaN": np.isnan(values), "inf": np.isposinf(values), "-inf": np.isneginf(values)}
    finite = drawn & np.isfinite(values)
    if finite.any():
        numbers = values[finite]
        unusual = finite & (values != np.partition(numbers, len(numbers) // 2)[len(numbers) // 2])
        if unusual.any(axis=1).sum() <= _RARE * finite.any(axis=1).sum():
            found["a rare value"] = unusual
    marks = []
    for kind, cells in found.items():
        steps = np.flatnonzero((cells & drawn).any(axis=1))
        neighbours = np.split(steps, np.flatnonzero(np.diff(steps * _MAX_MARKS // len(values))) + 1)
        marks += [Mark(kind, int(part[0]), int(part[-1]), len(part)) for part in neighbours if len(part)]
    return marks
