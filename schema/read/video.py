"""Pictures that are stored as a video's packets. docs/format.md specifies the rows.

Each row names its picture, and holds those packets that it needs and that no earlier row has. So a range of rows,
from the one that has its keyframe, is all that must be read.
"""

import collections
import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from ..layout import DECODERS, Codec

_ROW = struct.Struct("<ii")  # The picture's number, and how many rows before this one its keyframe is.
_PACKET = struct.Struct("<i?I")  # The number of its picture, whether it is a keyframe, and its size.
_ROWS_AT_ONCE = 32

ReadRows = Callable[[int, int], list[bytes]]


class Packet(NamedTuple):
    number: int  # Of its picture, in the order of showing.
    is_keyframe: bool
    data: bytes

    def for_pyav(self) -> Any:
        """A copy with zeros after it, which `av.Packet(data)` lacks. Decoders read a little past the end."""
        import av

        packet = av.Packet(len(self.data))
        packet.update(self.data)
        packet.pts, packet.is_keyframe = self.number, self.is_keyframe
        return packet


@dataclass(frozen=True, slots=True)
class VideoRow:
    """What the log is given in place of a picture."""

    codec: Codec
    data: bytes


class Clip(NamedTuple):
    """Some pictures of a video. `numbers` ascend, and `packets` are in the order of decoding, from a keyframe on."""

    codec: Codec
    numbers: Sequence[int]
    packets: Sequence[Packet]

    def rows(self) -> list[VideoRow]:
        """The rows to store. They do not depend on where in its file the clip was."""
        places = {packet.number: place for place, packet in enumerate(self.packets)}
        ends = np.maximum.accumulate([places[number] + 1 for number in self.numbers])
        keys = np.array([(one.number, place) for place, one in enumerate(self.packets) if one.is_keyframe])
        starts = keys[keys[:, 0].searchsorted(self.numbers, "right") - 1, 1]
        backs = np.arange(len(ends)) - ends.searchsorted(starts, "right")
        first, rows = self.numbers[0], []
        for number, back, start, end in zip(self.numbers, backs, [starts[0], *ends], ends, strict=False):
            parts = [_ROW.pack(number - first, back)]
            for packet in self.packets[start:end]:
                parts += _PACKET.pack(packet.number - first, packet.is_keyframe, len(packet.data)), packet.data
            rows.append(VideoRow(self.codec, b"".join(parts)))
        return rows


def _head(row: bytes) -> tuple[int, int]:
    if len(row) < _ROW.size:
        raise ValueError("a row of a video is too short")
    return _ROW.unpack_from(row)


def _packets(row: bytes) -> Iterator[Packet]:
    at = _ROW.size
    while at + _PACKET.size <= len(row):
        number, is_keyframe, size = _PACKET.unpack_from(row, at)
        yield Packet(number, is_keyframe, row[at + _PACKET.size : (at := at + _PACKET.size + size)])


def clip_of(codec: Codec, rows: list[bytes], read: ReadRows, start: int) -> Clip:
    """The pictures of an episode's `rows`, which are those from `start` on. `read` gives the earlier ones."""
    number, back = _head(rows[0])
    if not 0 <= back <= start:
        raise ValueError("a row of a video has no keyframe")
    packets = [packet for row in (*(read(start - back, start) if back else ()), *rows) for packet in _packets(row)]
    first = max(place for place, packet in enumerate(packets) if packet.is_keyframe and packet.number <= number)
    return Clip(codec, [_head(row)[0] for row in rows], packets[first:])


def converter(pixel_format: str) -> Callable[[Any], Any]:
    """A function from a frame to one in this format. A frame's own `reformat` would be set up anew for each."""
    import av

    # From version 17 on it would start threads, for which a forked child would wait for ever. LeRobot needs 15.
    options: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
    return functools.partial(av.video.reformatter.VideoReformatter().reformat, format=pixel_format, **options)


class Decoder:
    """Turns packets into RGB pictures. It uses one thread, so that a picture comes without delay, and after a fork."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.place: tuple[object, int] | None = None  # The episode's column and the row that it can go on with.
        self.rows_fed = 0
        self._context = self._new_context()
        self._to_rgb = converter("rgb24")
        self._waiting: collections.deque[Packet] = collections.deque()
        self._frames: collections.deque[Any] = collections.deque()

    def _new_context(self) -> Any:
        import av

        codec = self.codec
        context = cast(av.VideoCodecContext, av.CodecContext.create(DECODERS[codec.name], "r"))
        context.options = {"max_pixels": str(4 * (codec.height + 64) * (codec.width + 64))}
        context.height, context.width, context.thread_count = codec.height, codec.width, 1
        context.extradata = bytes.fromhex(codec.extradata) or None
        context.colorspace, context.color_range = codec.colorspace, codec.color_range
        return context

    def restart(self, packets: Sequence[Packet]) -> None:
        if self.codec.name == "mpeg4":  # A flush leaves its clock, on which the decoding of B-frames depends.
            self._context = self._new_context()
        self._context.flush_buffers()
        self._waiting, self._frames = collections.deque(packets), collections.deque()

    def feed(self, packets: Sequence[Packet]) -> None:
        self._waiting += packets

    def picture(self, number: int, more: Callable[[], bool]) -> np.ndarray:
        """The next picture of this number. `more` is to feed further packets, and to say whether there were any."""
        import av

        is_drained = False
        while not self._frames or (frame := self._frames.popleft()).pts != number:
            if self._frames:
                continue
            if is_drained:
                raise ValueError(f"picture {number:,} of a video is missing")
            while not self._waiting and more():
                pass
            is_drained = not self._waiting
            packet = None if is_drained else self._waiting.popleft().for_pyav()
            try:
                self._frames += self._context.decode(packet)
            except av.FFmpegError as error:
                raise ValueError(f"picture {number:,} of a video cannot be decoded: {error}") from None
        if frame.is_corrupt or (frame.height, frame.width) != (self.codec.height, self.codec.width):
            raise ValueError(f"picture {number:,} of a video is damaged")
        return self._to_rgb(frame).to_ndarray()


_idle: collections.deque[Decoder] = collections.deque(maxlen=8)


def _take_decoder(codec: Codec, column: object) -> Decoder:
    """The one that last read this column, or else any that fits. No other thread has it until it is put back."""
    fitting = [one for one in _idle.copy() if one.codec == codec]
    own = [one for one in fitting if one.place and one.place[0] == column]
    for decoder in own or fitting[: len(_idle) == _idle.maxlen]:
        with contextlib.suppress(ValueError):
            _idle.remove(decoder)
            return decoder
    return Decoder(codec)


def read_pictures(codec: Codec, column: object, read: ReadRows, count: int, start: int, pictures: np.ndarray) -> None:
    """Fill `pictures` from row `start` on, of one episode's `count` rows. `column` identifies those rows."""
    decoder = _take_decoder(codec, column)

    def feed_rows(rows: list[bytes]) -> bool:
        decoder.feed([packet for row in rows for packet in _packets(row)])
        decoder.rows_fed += len(rows)
        return bool(rows)

    def feed_next() -> bool:
        return decoder.rows_fed < count and feed_rows(read(decoder.rows_fed, decoder.rows_fed + 1))

    for first in range(start, stop := start + len(pictures), _ROWS_AT_ONCE):
        rows = read(first, last := min(stop, first + _ROWS_AT_ONCE))
        last_column, next_row = decoder.place or (None, 0)
        if last_column == column and next_row <= first and first - _head(rows[0])[1] <= decoder.rows_fed:
            feed_rows(read(decoder.rows_fed, first) if decoder.rows_fed < first else [])
            feed_rows(rows[decoder.rows_fed - first :])
        else:
            decoder.restart(clip_of(codec, rows, read, first).packets)
            decoder.rows_fed = last
        for position, row in enumerate(rows, first - start):
            pictures[position] = decoder.picture(_head(row)[0], feed_next)
        decoder.place = column, last
    _idle.append(decoder)
