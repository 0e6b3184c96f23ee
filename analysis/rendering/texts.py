"""Paints a column of text, wrapped to the panel's width, in whichever installed fonts have its characters."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from ...schema.episode import Episode
from ...schema.errors import Error, warn
from ...schema.runtime.terminal import printable
from ..episode_data import series
from ..episode_data.clips import BlockCache, Timeline
from ..plots.labels import default_font
from . import text_drawing
from .panels import BoundPanel

_DEFAULT_SIZE = (480, 400)
_LINE_HEIGHT = 20
_PADDING = 8
_BLOCK_ROWS = 32
_NARROWEST_CHARACTER = 3  # In pixels. It bounds how much of a long text can be seen, and so is measured.
_GREY = "#8c8c8c"


class _Glyph(NamedTuple):
    """How one character is drawn."""

    text: str  # The character, or its escape if it cannot be drawn.
    font: ImageFont.FreeTypeFont
    width: float
    in_no_font: bool


class TextPainter:
    """Paints each step's text. An agent's is blank before its first step, and grey while it does not act."""

    def __init__(self, bound: BoundPanel, clip: range) -> None:
        self.size = bound.panel.size or _DEFAULT_SIZE
        self._title = bound.title(bound.name)
        read, count = _reader(bound.track, bound.panel.column)
        series.check_row_count(bound.track, bound.panel.column, count)
        self._timeline = Timeline(bound.track, count)
        shown = self._timeline.rows_in(clip)
        self._values = BlockCache(read, _BLOCK_ROWS, shown.stop)
        self._values[shown.start]  # A column that cannot be shown fails here, before anything is written.
        self._warned = False

    def has_own_row(self, t: int) -> bool:
        return self._timeline.row_at(t)[1]

    def prepare(self, area: np.ndarray) -> None:
        title = text_drawing.shorten_to_width(self._title, self.size[0] - 2 * _PADDING)
        text_drawing.write(area[: text_drawing.LINE_HEIGHT], title, _PADDING)

    def paint(self, area: np.ndarray, t: int) -> None:
        body = area[text_drawing.LINE_HEIGHT : -_PADDING // 2, _PADDING // 2 : -_PADDING // 2]
        image = Image.new("RGB", body.shape[1::-1], "#f5f5f5")
        row, current = self._timeline.row_at(t)
        if row >= 0:
            is_absent = (value := self._values[row]) is None or value is np.ma.masked
            lines = [("no value", True)] if is_absent else fit(str(value), image.width - _PADDING, image.height)
            for number, (line, is_remark) in enumerate(lines):
                self._draw_line(image, line, number, _GREY if is_remark or not current else "black")
        body[...] = np.asarray(image)

    def _draw_line(self, image: Image.Image, line: str, number: int, colour: str) -> None:
        glyphs = [_glyph(character) for character in line.rstrip("\r\n")]
        if not self._warned and any(glyph.in_no_font for glyph in glyphs):
            self._warned = True
            warn(
                "no font that matplotlib lists has some characters of a Text panel, so they are written as escapes, "
                "such as \\u4e2d. Install one, such as Noto Sans CJK, and delete matplotlib's fontlist cache."
            )
        x, baseline = _PADDING / 2, (number + 1) * _LINE_HEIGHT - 4
        for font, run in itertools.groupby(glyphs, lambda glyph: glyph.font):
            text = "".join(glyph.text for glyph in run)
            ImageDraw.Draw(image).text((x, baseline), text, colour, font, anchor="ls")
            x += font.getlength(text)


def _reader(track: Episode, column: series.Column) -> tuple[Callable[[slice], Any], int]:
    """A function that gives some rows of a column, which may hold anything, and how many rows there are."""
    if not isinstance(column, str):
        given = column(track) if callable(column) else column
        if isinstance(given, str) or not isinstance(given, Sequence | np.ndarray):
            raise Error(f"a Text panel needs a column's name, or a text for each step, not {given!r:.80}.")
        return list(given).__getitem__, len(given)
    numbers = series.NamedRows(track, column)
    if column not in track:  # It has brackets.
        return numbers.__getitem__, len(numbers)
    series.check_no_fields(track.read(column, 0, 1), column)
    return lambda rows: track.read(column, rows.start, rows.stop), len(numbers)


def fit(text: str, width: int, height: int) -> list[tuple[str, bool]]:
    """Wrap text into a box. If it is too long, a remark replaces its middle. Each line says whether it is that."""
    room = height // _LINE_HEIGHT
    most = room * width // _NARROWEST_CHARACTER
    lines = _wrap(text[:most], width)
    if len(text) <= most and len(lines) <= room:
        return [(line, False) for line in lines]
    head = lines[: room // 2]
    rest = text[sum(map(len, head)) :]
    tail = _wrap(rest[-most:], width)[-((room - 1) // 2) :]
    remark = f"… {len(rest) - sum(map(len, tail)):,} more characters"
    return [*((line, False) for line in head), (remark, True), *((line, False) for line in tail)]


def _wrap(text: str, width: int) -> list[str]:
    """Split text into lines, which keep every character. A line ends after a space, if it has one."""
    lines, start, after_space = [], 0, 0
    used = word = 0.0  # The width of the line so far, and of its last word.
    for position, character in enumerate(text):
        advance = _glyph(character).width
        while character not in " \r\n" and used + advance > width and position > start:
            end, word = (after_space, word) if after_space > start else (position, 0.0)
            lines.append(text[start:end])
            start, used = end, word
        used, word = used + advance, word + advance
        if character == "\n":
            lines.append(text[start : position + 1])
            start, used, word = position + 1, 0.0, 0.0
        elif character == " ":
            after_space, word = position + 1, 0.0
    return [*lines, text[start:]] if start < len(text) else lines


@functools.cache
def _glyph(character: str) -> _Glyph:
    text, font = "    " if character == "\t" else printable(character), default_font()
    in_no_font = False
    if text == character and ord(character) not in _code_points(str(font.path)):
        path = next((path for path in _installed_fonts() if ord(character) in _code_points(path)), None)
        if path is None:
            text, in_no_font = ascii(character)[1:-1], True
        else:
            font = _font(path)
    return _Glyph(text, font, font.getlength(text), in_no_font)


@functools.cache
def _installed_fonts() -> list[str]:
    """The files of upright fonts, those of normal weight first. Last Resort has only a placeholder for each script."""
    fonts = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    fonts.sort(key=lambda font: (font.weight not in (400, "normal"), "Sans" not in font.name, font.fname))
    return [font.fname for font in fonts if not font.name.startswith("Last Resort")]


@functools.cache
def _code_points(path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(path).get_charmap())


@functools.cache
def _font(path: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, default_font().size)
