"""Finds the picture of a camera's videos that belongs to each step, and gives its packets or else its pixels."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from ....schema.layout import Codec
from ....schema.read import video
from ....schema.read.video import Packet
from ..source import Rows, naming_damage
from .listing import Clip

_MAX_SKIPPED = 32  # Decoding through a gap of this many pictures costs about as much as a seek.
_ROUNDING = 1e-3  # The seconds by which a stated time may be off.


class VideoFile:
    """An open video, which may hold several episodes. Its pictures are numbered in the order of their times.

    A depth video has `depths`, the depth that each of its values stands for.
    """

    def __init__(self, path: Path, depths: np.ndarray | None) -> None:
        self.path, self._depths = path, depths
        with naming_damage(path, av.FFmpegError):
            # With the format given, a playlist under this name cannot make FFmpeg open other files or addresses.
            self._container = av.open(str(path), format="mp4")
        try:
            self._packet_stamps, self._is_keyframe, self._stamps = self._read_stamps()
        except BaseException:
            self.close()
            raise
        self._stream = self._container.streams.video[0]
        self._all_stamps = np.sort(self._packet_stamps)
        self._stream.thread_type = "AUTO"
        tick = float(self._stream.time_base or 0)
        self._seconds = (self._stamps - self._stamps[0]) * tick
        # How far a stated time may be from a picture's: half of the usual time between two pictures.
        intervals = np.diff(self._stamps) if len(self._stamps) > 1 else self._stream.duration or 0
        self._margin = float(np.median(intervals)) * tick / 2 or _ROUNDING
        self._convert = video.converter("rgb24" if depths is None else "gray12le")
        self._frames: Iterator[av.VideoFrame] | None = None
        self._next = 0

    def _read_stamps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each packet's time stamp and whether it is a keyframe, and the stamps of the pictures that are shown."""
        if not self._container.streams.video:
            raise ValueError(f"{self.path} is cut short, or holds no video")
        stream = self._container.streams.video[0]
        with naming_damage(self.path, av.FFmpegError):
            found = [(one.pts, one.is_keyframe, one.is_discard) for one in _whole(self._container.demux(stream))]
        stamps, is_keyframe, is_hidden = np.array(found, np.int64).reshape(-1, 3).T
        # An edit list, which discards pictures, may also make FFmpeg pass over some.
        if is_hidden.all() or (not is_hidden.any() and len(stamps) < stream.frames):
            raise ValueError(f"{self.path} is cut short: it holds {len(stamps):,} of its {stream.frames:,} pictures")
        return stamps, is_keyframe != 0, np.sort(stamps[is_hidden == 0])

    def column(self, numbers: np.ndarray) -> Rows:
        """The pictures with some ascending numbers. They stay packets, unless they are depths or of an unusual kind."""
        context, keys = self._stream.codec_context, self._packet_stamps[self._is_keyframe]
        codec = Codec(
            context.codec.canonical_name,
            context.height,
            context.width,
            (context.extradata or b"").hex(),
            context.pix_fmt or "",
            int(context.colorspace),
            int(context.color_range),
        )
        is_colour = self._depths is None and not codec.pixel_format.startswith("gray1")
        is_orderly = len(keys) and keys[0] <= self._stamps[numbers[0]] and (np.diff(keys) > 0).all()
        if not (codec.is_allowed and is_colour and is_orderly and np.diff(self._all_stamps).all()):
            pictures = self.pictures(numbers)  # So the rows must be sliced in order.
            return Rows((len(numbers), *codec.shape), lambda start, stop: [*itertools.islice(pictures, stop - start)])
        wanted = self._stamps[numbers]
        first = np.flatnonzero(self._is_keyframe)[keys.searchsorted(wanted[0], "right") - 1]
        stamps = self._packet_stamps[first : np.flatnonzero(np.isin(self._packet_stamps, wanted))[-1] + 1]
        with naming_damage(self.path, av.FFmpegError):
            self._frames = None
            self._container.seek(int(stamps[0]), stream=self._stream)
            onward = itertools.dropwhile(lambda one: one.pts != stamps[0], _whole(self._container.demux(self._stream)))
            ranks = self._all_stamps.searchsorted(stamps).tolist()
            packets = [Packet(rank, one.is_keyframe, bytes(one)) for rank, one in zip(ranks, onward, strict=False)]
        if len(packets) < len(stamps):
            raise ValueError(f"{self.path} is damaged near picture {numbers[0]:,}")
        rows = video.Clip(codec, self._all_stamps.searchsorted(wanted).tolist(), packets).rows()
        return Rows((len(rows), max(len(row.data) for row in rows)), lambda start, stop: rows[start:stop])

    def numbers_in(self, clip: Clip) -> np.ndarray:
        """The numbers of a clip's pictures."""
        if self._seconds[-1] + 3 * self._margin < clip.stop < math.inf:
            raise ValueError(f"{self.path} is cut short: it ends before the {clip.stop:.2f} seconds that meta lists")
        return np.arange(*np.searchsorted(self._seconds, [clip.start - self._margin, clip.stop - self._margin]))

    def nearest(self, clip: Clip, timestamps: np.ndarray) -> np.ndarray | None:
        """The number of the clip's picture at each timestamp, or None unless each has a picture of its own."""
        numbers, wanted = self.numbers_in(clip), clip.start + timestamps.astype(float)
        seconds = self._seconds[numbers]
        chosen = numbers[np.searchsorted((seconds[:-1] + seconds[1:]) / 2, wanted)]
        is_near = np.abs(self._seconds[chosen] - wanted) <= _ROUNDING + self._margin
        return chosen if is_near.all() and (np.diff(chosen) > 0).all() else None

    def pictures(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """The pictures with some ascending numbers."""
        with naming_damage(self.path, av.FFmpegError):
            for number in numbers.tolist():
                stamp = int(self._stamps[number])
                if self._frames is None or not 0 <= number - self._next <= _MAX_SKIPPED:
                    self._container.seek(stamp, stream=self._stream)
                    self._frames = self._container.decode(self._stream)
                frame = next((frame for frame in self._frames if frame.pts is None or frame.pts >= stamp), None)
                if frame is None or frame.pts != stamp or frame.is_corrupt:
                    raise ValueError(f"{self.path} is damaged at picture {number:,}")
                self._next = number + 1
                yield self._to_array(frame)

    def _to_array(self, frame: av.VideoFrame) -> np.ndarray:
        if self._depths is not None:
            return self._depths[self._convert(frame).to_ndarray()]
        if frame.format.name.startswith("gray1"):  # RGB would lose all but 8 of its bits.
            return frame.to_ndarray()
        return self._convert(frame).to_ndarray()

    def close(self) -> None:
        self._container.close()


def _whole(packets: Iterator[Any]) -> Iterator[Any]:
    return (packet for packet in packets if packet.pts is not None and not packet.is_corrupt)
