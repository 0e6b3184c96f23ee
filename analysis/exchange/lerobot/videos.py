"""Decodes a camera's videos, and finds the picture that belongs to each step."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ..source import naming_damage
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
            self._stamps = self._read_stamps()
        except BaseException:
            self.close()
            raise
        self._stream = self._container.streams.video[0]
        self._stream.thread_type = "AUTO"
        tick = float(self._stream.time_base or 0)
        self._seconds = (self._stamps - self._stamps[0]) * tick
        # How far a stated time may be from a picture's: half of the usual time between two pictures.
        intervals = np.diff(self._stamps) if len(self._stamps) > 1 else self._stream.duration or 0
        self._margin = float(np.median(intervals)) * tick / 2 or _ROUNDING
        self._reformatter = VideoReformatter()  # A frame's own would be set up anew for each.
        self._frames: Iterator[av.VideoFrame] | None = None
        self._next = 0

    def _read_stamps(self) -> np.ndarray:
        """The time stamp of every picture, without decoding any."""
        if not self._container.streams.video:
            raise ValueError(f"{self.path} is cut short, or holds no video")
        stream, stamps, whole = self._container.streams.video[0], [], 0
        with naming_damage(self.path, av.FFmpegError):
            for packet in self._container.demux(stream):
                if packet.pts is not None and not packet.is_corrupt:
                    whole += 1
                    stamps += [] if packet.is_discard else [packet.pts]
        # An edit list, which discards pictures, may also make FFmpeg pass over some.
        if not stamps or whole == len(stamps) < stream.frames:
            raise ValueError(f"{self.path} is cut short: it holds {whole:,} of its {stream.frames:,} pictures")
        return np.sort(stamps)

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
            codes: np.ndarray = self._reformatter.reformat(frame, format="gray12le").to_ndarray()
            return self._depths[codes]
        if frame.format.name.startswith("gray1"):  # RGB would lose all but 8 of its bits.
            return frame.to_ndarray()
        return self._reformatter.reformat(frame, format="rgb24").to_ndarray()

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        return self._stream.height, self._stream.width, 3

    def close(self) -> None:
        self._container.close()


class Pictures:
    """One camera's pictures of an episode, which must be sliced in order."""

    def __init__(self, video: VideoFile, numbers: np.ndarray) -> None:
        self._pictures = video.pictures(numbers)
        self.shape = (len(numbers), *video.picture_shape)

    def __getitem__(self, rows: slice) -> list[np.ndarray]:
        return list(itertools.islice(self._pictures, rows.stop - rows.start))
