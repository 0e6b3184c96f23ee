"""Encodes a sequence of RGB pictures as MP4, WebM or GIF with PyAV, without holding them all in memory."""

import collections
import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import BinaryIO, Protocol

import av
import av.filter
import numpy as np

# A GIF counts time in ticks of 10 ms, and browsers show a delay of one tick as 100 ms.
_MAX_GIF_FPS = 50.0
_PALETTE_SAMPLES = 24
_MAX_QUEUED_BYTES = 1 << 24
_MAX_DENOMINATOR = 65535  # Keeps a frame rate within the 32-bit integers of FFmpeg's fractions.
# swscale converts with the BT.601 matrix. Untagged, players assume BT.709 for large pictures and shift the colours.
_COLOUR_TAGS = {
    "colorspace": "smpte170m",
    "color_primaries": "bt709",
    "color_trc": "iec61966-2-1",
    "color_range": "tv",
}
_H264_OPTIONS = {"preset": "ultrafast", "crf": "18", "x264-params": "cabac=1:sliced-threads=0", **_COLOUR_TAGS}
# A bit rate of 0 leaves the quality to `crf` alone.
_VP9_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "crf": "18", "b": "0", **_COLOUR_TAGS}


class Pictures(Protocol):
    """The pictures of a video, drawn on request."""

    def __len__(self) -> int: ...

    def picture(self, t: int) -> np.ndarray:
        """A uint8 array [height, width, 3], which the next call may overwrite."""


def write_mp4(file: BinaryIO, pictures: Pictures, fps: float) -> None:
    with av.open(file, "w", format="mp4") as container:
        _encode(_Encoder(container, "libx264", "yuv420p", fps, _H264_OPTIONS), _copies(pictures))


def _write_webm(file: BinaryIO, pictures: Pictures, fps: float) -> None:
    with av.open(file, "w", format="webm") as container:
        _encode(_Encoder(container, "libvpx-vp9", "yuv420p", fps, _VP9_OPTIONS), _copies(pictures))


def _write_gif(file: BinaryIO, pictures: Pictures, fps: float) -> None:
    """Write a GIF with one palette for all its pictures, so that nothing flickers and only changes are stored."""
    count = len(pictures)
    if fps > _MAX_GIF_FPS:  # Pictures are skipped to keep time. The first and the last stay.
        count, fps = max(min(count, 2), round(count * _MAX_GIF_FPS / fps)), _MAX_GIF_FPS
    steps = np.linspace(0, len(pictures) - 1, count).round().astype(int).tolist()
    # Each picture starts at the nearest tick. The last must end at the nearest too, for the right total duration.
    last_delay = int(count * 100 / fps + 0.5) - int((count - 1) * 100 / fps + 0.5)
    sample = _colour_sample(pictures)
    with av.open(file, "w", format="gif", container_options={"final_delay": str(last_delay)}) as container:
        encoder = _Encoder(container, "gif", "pal8", fps, {})
        encoder.graph = _palette_graph(sample.shape[1], sample.shape[0], encoder.time_base)
        _encode(encoder, itertools.chain([sample], (pictures.picture(t).copy() for t in steps)))


class _Encoder:
    """A container's video stream, and the filter graph, if any, that pictures pass through first."""

    def __init__(
        self,
        container: av.container.OutputContainer,
        codec: str,
        pixel_format: str,
        fps: float,
        options: dict[str, str],
    ) -> None:
        rate = Fraction(fps).limit_denominator(_MAX_DENOMINATOR)
        self.time_base = (1 / rate).limit_denominator(_MAX_DENOMINATOR)
        self.graph: av.filter.Graph | None = None
        stream = container.add_stream(codec, rate, dict(options))
        assert isinstance(stream, av.VideoStream)
        stream.time_base, stream.pix_fmt = self.time_base, pixel_format
        self._container, self._stream = container, stream
        self._count = 0

    def write(self, picture: np.ndarray) -> None:
        if self._count == 0:
            self._stream.height, self._stream.width = picture.shape[:2]
        frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame.pts = self._count
        self._count += 1
        for filtered in self._filter(frame):
            self._container.mux(self._stream.encode(filtered))

    def flush(self) -> None:
        """Write the frames that the filters and the codec still buffer."""
        for filtered in self._filter(None):
            self._container.mux(self._stream.encode(filtered))
        self._container.mux(self._stream.encode(None))

    def close(self) -> None:
        """Free PyAV's objects, and with them FFmpeg's worker threads.

        They lie in reference cycles. If a forked child collected them, it would wait for ever for threads that
        only its parent has.
        """
        self._container.close()
        del self.graph, self._stream, self._container
        gc.collect()

    def _filter(self, frame: av.VideoFrame | None) -> list[av.VideoFrame]:
        """The frames that are ready to encode after this one. None marks the end of the video."""
        if self.graph is None:
            return [] if frame is None else [frame]
        self.graph.vpush(frame)
        ready = []
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                ready.append(self.graph.vpull())
        return ready


def _encode(encoder: _Encoder, pictures: Iterable[np.ndarray]) -> None:
    """Encode on a second thread while this one draws the next pictures, and close the encoder.

    PyAV keeps a pool of colour conversion threads for each thread that uses it, which ends with that thread.
    """
    with contextlib.closing(encoder), ThreadPoolExecutor(1) as thread:
        queued: collections.deque[Future[None]] = collections.deque()
        for picture in pictures:
            queued.append(thread.submit(encoder.write, picture))
            if len(queued) > 1 and len(queued) * picture.nbytes > _MAX_QUEUED_BYTES:
                queued.popleft().result()
        for future in queued:
            future.result()
        thread.submit(encoder.flush).result()


def _copies(pictures: Pictures) -> Iterator[np.ndarray]:
    return (pictures.picture(t).copy() for t in range(len(pictures)))


def _palette_graph(width: int, height: int, time_base: Fraction) -> av.filter.Graph:
    """Filters that make a palette from the first frame, drop that frame, and map the others to the palette.

    Making the palette from every frame would hold them all in memory.
    """
    graph = av.filter.Graph()
    source = graph.add_buffer(width=width, height=height, format=av.VideoFormat("rgb24"), time_base=time_base)
    split = graph.add("split")
    first, palette = graph.add("trim", "end_frame=1"), graph.add("palettegen", "stats_mode=single")
    rest = graph.add("trim", "start_frame=1")
    use_palette = graph.add("paletteuse", "dither=none:diff_mode=rectangle")
    graph.link_nodes(source, graph.add("format", "bgra"), split, first, palette)
    split.link_to(rest, 1, 0)
    palette.link_to(use_palette, 0, 1)
    graph.link_nodes(rest, graph.add("setpts", "PTS-STARTPTS"), use_palette, graph.add("buffersink"))
    graph.configure()
    return graph


def _colour_sample(pictures: Pictures) -> np.ndarray:
    """One picture that interleaves the pixels of pictures from all through the video, to make a palette from."""
    steps = np.unique(np.linspace(0, len(pictures) - 1, _PALETTE_SAMPLES).round().astype(int))
    sample = pictures.picture(0).copy()
    taken_from = np.add.outer(7 * np.arange(sample.shape[0]), np.arange(sample.shape[1])) % len(steps)
    for position, t in enumerate(steps):
        sample[taken_from == position] = pictures.picture(int(t))[taken_from == position]
    return sample


# By file extension.
ENCODERS: dict[str, Callable[[BinaryIO, Pictures, float], None]] = {
    ".mp4": write_mp4,
    ".gif": _write_gif,
    ".webm": _write_webm,
}
