"""Writes one camera's pictures of one episode as an MP4 file. Stored packets are copied, and anything else encoded."""

import io
import struct
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from ....schema.layout import Codec
from ....schema.read.video import Clip, converter

# Full colour at a fixed quantiser keeps even noise within a mean of 2 of 255, at any size. Keyframes are as LeRobot's.
_OPTIONS = {"preset": "veryfast", "qp": "12", "g": "2", "bf": "0", "colorspace": "smpte170m", "color_range": "tv"}
_FOURCCS = {"h264": b"H264", "hevc": b"HEVC", "av1": b"AV01", "vp9": b"VP90", "mpeg4": b"FMP4"}


class Written(NamedTuple):
    codec: str
    pixel_format: str
    first: int = 0  # How many pictures the file has before the episode's.


def copy_clip(path: Path, clip: Clip, fps: int, exactly: bool) -> Written | None:
    """Write a clip's packets, unless that would not give its pictures, or with `exactly` would give others too."""
    order = sorted(packet.number for packet in clip.packets)
    ranks = {number: rank for rank, number in enumerate(order)}
    first = ranks[clip.numbers[0]]
    if order[first : first + len(clip.numbers)] != list(clip.numbers) or ranks[clip.packets[0].number]:
        return None
    if exactly and len(order) > len(clip.numbers):
        return None
    delay = max(place - ranks[packet.number] for place, packet in enumerate(clip.packets))
    codec, tick = clip.codec, Fraction(1, fps)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = _add_stream(container, codec)
        stream.time_base = tick
        for place, own in enumerate(clip.packets):
            packet = own.for_pyav()
            packet.stream, packet.time_base = stream, tick
            packet.pts, packet.dts, packet.duration = ranks[own.number], place - delay, 1
            container.mux(packet)
    return Written(codec.name, codec.pixel_format, first)


def _add_stream(container: av.container.OutputContainer, codec: Codec) -> av.VideoStream:
    """A stream for packets, with no encoder. PyAV makes one only from an input's, so it is given an empty IVF file."""
    header = struct.pack("<4sHH4sHHIIQ", b"DKIF", 0, 32, _FOURCCS[codec.name], codec.width, codec.height, 1, 1, 0)
    with av.open(io.BytesIO(header), "r", format="ivf") as empty:
        stream = container.add_stream_from_template(empty.streams.video[0], opaque=True)
    context = stream.codec_context
    context.extradata, context.pix_fmt = bytes.fromhex(codec.extradata) or None, codec.pixel_format
    context.colorspace, context.color_range = codec.colorspace, codec.color_range
    return stream


def encode(path: Path, pictures: Iterable[np.ndarray], shape: tuple[int, ...], fps: int) -> Written:
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, dict(_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = shape[0], shape[1], "yuv444p"
        stream.codec_context.thread_count = 1  # Threads that a later fork's child collected would hang it.
        to_yuv = converter("yuv444p")
        for number, picture in enumerate(pictures):
            frame = to_yuv(av.VideoFrame.from_ndarray(picture, "rgb24"))
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Written("h264", "yuv444p")
