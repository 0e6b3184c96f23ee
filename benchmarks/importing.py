"""Imports, against reading and decoding the same source with its own library."""

import functools
import io
import json
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import rollbook

from .folders import size_of, temporary_folder
from .timing import Row, time_interleaved

STEPS, FPS = 200, 20
CAMERA = "observation.images.top"


def pictures(side: int, seed: int) -> Iterator[np.ndarray]:
    """A textured scene, over which a part of it moves."""
    coarse = np.random.default_rng(seed).integers(0, 256, (side // 16, side // 16, 3), np.uint8)
    scene = np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))
    for t in range(STEPS):
        picture, band = scene.copy(), slice(side // 3, 2 * side // 3)
        picture[band] = np.roll(scene[band], t, axis=1)
        yield picture


def png(picture: np.ndarray) -> dict[str, object]:
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    return {"bytes": file.getvalue(), "path": None}


def write_lerobot(
    root: Path, episodes: int, video: bool, side: int = 256, codec: str = "libx264", gap: int = 2
) -> None:
    """`gap` is the number of pictures from one keyframe to the next. LeRobot's own is 2."""
    for folder in ("meta", "data", "videos"):
        (root / folder).mkdir(parents=True)
    side, t = side if video else 96, np.arange(STEPS)
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "data_path": "data/episode_{episode_index:06d}.parquet",
        "video_path": "videos/episode_{episode_index:06d}.mp4",
        "features": {CAMERA: {"dtype": "video" if video else "image", "shape": [side, side, 3]}},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "push the block"}))
    (root / "meta/episodes.jsonl").write_text("\n".join(json.dumps({"episode_index": i}) for i in range(episodes)))
    for episode in range(episodes):
        joints = pa.FixedSizeListArray.from_arrays(np.random.default_rng(episode).random(7 * STEPS, np.float32), 7)
        columns = {"observation.state": joints, "action": joints, "timestamp": t / FPS, "frame_index": t}
        columns |= {"episode_index": 0 * t + episode, "task_index": 0 * t}
        if video:
            with av.open(str(root / f"videos/episode_{episode:06d}.mp4"), "w") as container:
                preset = "veryfast" if codec == "libx264" else "12"
                stream = container.add_stream(codec, FPS, {"g": str(gap), "crf": "30", "preset": preset})
                stream.width, stream.height, stream.pix_fmt = side, side, "yuv420p"
                for picture in pictures(side, episode):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
                container.mux(stream.encode())
        else:
            columns[CAMERA] = list(map(png, pictures(side, episode)))
        pq.write_table(pa.table(columns), root / f"data/episode_{episode:06d}.parquet")


def read_lerobot(root: Path) -> None:
    for path in root.glob("data/*"):
        table = pq.read_table(path)
        for image in table[CAMERA].to_pylist() if CAMERA in table.column_names else ():
            np.asarray(Image.open(io.BytesIO(image["bytes"])))
    for path in root.glob("videos/*"):
        with av.open(str(path)) as container:
            container.streams.video[0].thread_type = "AUTO"
            for frame in container.decode(video=0):
                frame.to_ndarray(format="rgb24")


def write_robomimic(path: Path, episodes: int, images: bool) -> None:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for episode in range(episodes):
            demo = file.create_group(f"data/demo_{episode}")
            demo["actions"], demo["states"] = rng.random((STEPS, 7)), rng.random((STEPS, 32))
            demo["rewards"], demo["dones"] = np.zeros(STEPS), np.zeros(STEPS, int)
            for name, size in (("object", 10), ("eef_pos", 3), ("eef_quat", 4), ("joint_pos", 7), ("gripper_qpos", 2)):
                values = rng.random((STEPS + 1, size))
                demo[f"obs/{name}"], demo[f"next_obs/{name}"] = values[:-1], values[1:]
            if images:
                demo.create_dataset("obs/image", data=np.stack(list(pictures(84, episode))), compression="gzip")


def read_hdf5(path: Path) -> None:
    def read(_: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            item[()]

    with h5py.File(path) as file:
        file.visititems(read)


def write_imitation(path: Path, episodes: int) -> None:
    rng, steps = np.random.default_rng(0), 1000 * episodes
    arrays = {"obs": rng.random((steps + episodes, 17)), "acts": rng.random((steps, 6), np.float32)}
    with path.open("wb") as file:
        starts, terminal = np.arange(1000, steps, 1000), np.ones(episodes, bool)
        np.savez_compressed(file, **arrays, rews=rng.random(steps), indices=starts, terminal=terminal)


def read_npz(path: Path) -> None:
    with np.load(path) as arrays:
        dict(arrays)


# What the source is, its name, its episodes, and the functions that write and read it.
SOURCES: list[tuple[str, str, int, Callable[[Path, int], None], Callable[[Path], None]]] = [
    ("LeRobot, 256 px H.264", "video", 20, functools.partial(write_lerobot, video=True), read_lerobot),
    ("LeRobot, 96 px PNG", "images", 10, functools.partial(write_lerobot, video=False), read_lerobot),
    ("robomimic, 84 px gzip images", "a.hdf5", 20, functools.partial(write_robomimic, images=True), read_hdf5),
    ("robomimic, states only", "a.hdf5", 200, functools.partial(write_robomimic, images=False), read_hdf5),
    ("imitation npz", "a.npz", 200, write_imitation, read_npz),
]


def timed_import(source: Path, lab: Path) -> float:
    shutil.rmtree(lab, ignore_errors=True)
    with rollbook.open(lab) as db, warnings.catch_warnings(action="error", category=rollbook.DataWarning):
        start = time.perf_counter()
        db.import_(source, progress=False)
        return time.perf_counter() - start


def measure(scale: float) -> Iterator[Row]:
    for what, name, episodes, write, read in SOURCES:
        with temporary_folder() as folder:
            source, lab, count = folder / name, folder / "lab", max(1, round(episodes * scale))
            write(source, count)
            timings = time_interleaved(
                {"import": functools.partial(timed_import, source, lab), "read": functools.partial(read, source)}
            )
            detail = f"{timings.median('import'):.2f} against {timings.median('read'):.2f} s"
            work = f"import of {count:,} episodes ({what}): time against reading and decoding them"
            yield Row(work, timings.ratio("import", "read"), 0.25 if name == "video" else 2, True, detail)
            if name == "video":
                stored, videos = size_of(lab / "runs"), size_of(source)
                detail = f"{stored / 1e6:.1f} against {videos / 1e6:.1f} MB"
                yield Row("that run: size against its source", stored / videos, 1.1, True, detail)
