"""Writes one camera's pictures of one episode as an MP4 file. Stored packets are copied, and anything else encoded."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from ....schema.read.video import Clip, Decoder

# Full colour at a fixed quantiser keeps even noise within a mean of 2 of 255, at any size. Keyframes are as LeRobot's.
_OPTIONS = {"preset": "veryfast", "qp": "12", "g": "2", "bf": "0", "colorspace": "smpte170m", "color_range": "tv"}
_UNTAGGED = {"colorspace": 2, "color_range": 0}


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
    # VP9's header in MP4 is made from the pixel format, which PyAV cannot state either.
    if clip.codec.name == "vp9" or (exactly and len(order) > len(clip.numbers)) or _needs_colour_tags(clip):
        return None
    delay = max(place - ranks[packet.number] for place, packet in enumerate(clip.packets))
    codec, tick = clip.codec, Fraction(1, fps)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_mux_stream(codec.name, fps, width=codec.width, height=codec.height, time_base=tick)
        for place, own in enumerate(clip.packets):
            packet = av.Packet(own.data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, tick, own.is_keyframe
            packet.pts, packet.dts, packet.duration = ranks[own.number], place - delay, 1
            if not place and (extradata := bytes.fromhex(codec.extradata)):
                side = PacketSideData(packet_sidedata_type_from_literal("new_extradata"), len(extradata))  # type: ignore[call-arg]
                side.update(extradata)
                packet.set_sidedata(side)
            container.mux(packet)
    return Written(codec.name, codec.pixel_format, first)


def _needs_colour_tags(clip: Clip) -> bool:
    """Whether only the source's container said how to read its colours. PyAV cannot write that beside packets."""
    if clip.codec.colorspace in (2, 5, 6) and clip.codec.color_range != 2:  # What an untagged video is taken for.
        return False
    pictures = []
    for decoder in map(Decoder, (clip.codec, clip.codec._replace(**_UNTAGGED))):  # type: ignore[arg-type]
        decoder.restart(clip.packets)
        pictures.append(decoder.picture(clip.numbers[0], lambda: False))
    return not np.array_equal(pictures[0], pictures[1])


def encode(path: Path, pictures: Iterable[np.ndarray], shape: tuple[int, ...], fps: int) -> Written:
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, dict(_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = shape[0], shape[1], "yuv444p"
        stream.codec_context.thread_count = 1  # Threads that a later fork's child collected would hang it.
        reformatter = av.video.reformatter.VideoReformatter()
        for number, picture in enumerate(pictures):
            frame = reformatter.reformat(av.VideoFrame.from_ndarray(picture, "rgb24"), format="yuv444p", threads=1)
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Written("h264", "yuv444p")
