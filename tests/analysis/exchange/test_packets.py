"""Imported cameras keep their packets. Every reader must get what decoding the whole source gives."""

import concurrent.futures
import json
import shutil

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from support import assert_same, plain_reader, real, shards

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
CAMERA, EDGES = "observation.images.top", (0, 9, 50, 51, 70)
CODECS = {
    "short": ("libx264", {"g": "2"}),
    "reordered": ("libx264", {"g": "16", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}),
    "open": ("libx264", {"g": "8", "bf": "3", "x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
    "one keyframe": ("libx264", {"g": "999", "colorspace": "bt709", "color_range": "pc"}),
    "hevc": ("libx265", {"x265-params": "keyint=8:bframes=3:b-adapt=0:log-level=none"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12"}),
    "vp9": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
    "not kept": ("png", {}),
}


def encode(root, scene, codec, options):
    with av.open(str(root / "top.mp4"), "w") as container:
        stream = container.add_stream(codec, 10, dict(options))
        stream.width, stream.height, stream.pix_fmt = 80, 64, "rgb24" if codec == "png" else "yuv420p"
        for t in range(EDGES[-1]):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, t, axis=1), format="rgb24")))
        container.mux(stream.encode())


def source(root, codec, options):
    """One file for four episodes, which start between keyframes. Returns each episode's decoded pictures."""
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    scene = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    # As root, SVT-AV1 gives the calling thread real-time priority, which the processes of later tests would inherit.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(encode, root, scene, codec, options).result()
    info = {"codebase_version": "v3.0", "fps": 10, "data_path": "data.parquet", "video_path": "top.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": {CAMERA: {"dtype": "video"}}}))
    steps = {"action": np.arange(70.0), "episode_index": np.repeat(range(4), np.diff(EDGES)), "task_index": [0] * 70}
    pq.write_table(pa.table(steps), root / "data.parquet")
    pq.write_table(pa.table({"task_index": [0], "task": ["look"]}), root / "meta/tasks.parquet")
    listed = {"episode_index": range(4), "length": np.diff(EDGES)}
    listed |= {f"{of}/{key}_index": [0] * 4 for of in ("data", f"videos/{CAMERA}") for key in ("chunk", "file")}
    times = np.divide(EDGES, 10)
    listed |= {f"videos/{CAMERA}/from_timestamp": times[:-1], f"videos/{CAMERA}/to_timestamp": times[1:]}
    pq.write_table(pa.table(listed), root / "meta/episodes/chunk-000/file-000.parquet")
    with av.open(str(root / "top.mp4")) as container:
        return np.split(np.array([one.to_ndarray(format="rgb24") for one in container.decode(video=0)]), EDGES[1:-1])


def pictures(episode):
    return np.ma.getdata(episode.read(CAMERA, 0, len(episode)))


@pytest.mark.parametrize("kind", CODECS)
def test_every_reader_gets_the_sources_pictures(db, tmp_path, kind):
    want = source(tmp_path / "in", *CODECS[kind])
    run = db.import_(tmp_path / "in")
    assert (b'"kind": "video"' in shards(db)[0].read_bytes()) == (kind != "not kept")
    assert_same(run.read(CAMERA, final=False).data, np.concatenate(want))
    rng = np.random.default_rng(0)
    steps = [*range(41), *range(40, -1, -1), *range(0, 41, 3), *rng.integers(41, size=60)]
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for each in (map, threads.map):
            assert_same(np.concatenate(list(each(lambda t: run[1].read(CAMERA, t, t + 1), steps))).data, want[1][steps])
    dataset = rollbook.TorchDataset(run, {CAMERA: [-5, 0]}, pad=True)
    assert_same(dataset[30][CAMERA], want[1][[16, 21]])
    for number, columns in plain_reader()["read_run"](db.path / "runs" / run.id).items():
        assert_same(np.array([row["images"]["top"] for row in columns["", "observation"][:-1]]), want[number])
    assert_same(np.load(db.export(tmp_path / "out.npz", format="npz"))[CAMERA], np.concatenate(want))
    assert db.sql("select sum(action) from steps").fetchall() == [(sum(range(70)),)]

    with rollbook.open(tmp_path / "other") as other:
        other.merge(db)
        other.delete(other.run("in")[0])
        other.compact()
        assert_same(other.run("in").read(CAMERA, final=False).data, np.concatenate(want[1:]))
        assert other.verify() == []


@pytest.mark.parametrize("format", ["lerobot", "lerobot2"])
@pytest.mark.parametrize("kind", CODECS)
def test_slices_are_copied_and_exported(db, tmp_path, kind, format):
    want = source(tmp_path / "in", *CODECS[kind])[1]
    run, bounds = db.import_(tmp_path / "in"), [(0, 41), (7, 23), (12, 13), (5, 38), (22, 30)]
    starts, stops = map(iter, zip(*bounds, strict=True))
    copy = db.copy([run[1]] * 5, name="cut", start=lambda _: next(starts), stop=lambda _: next(stops))
    again = db.import_(db.export(tmp_path / "out", format=format, where="run = 'cut'"))
    for (start, stop), copied, exported in zip(bounds, copy, again, strict=True):
        assert_same(pictures(copied), want[start:stop])
        is_copied = kind in ("short", "reordered", "one keyframe", "av1", "vp9") and format == "lerobot"
        assert np.abs(pictures(exported).astype(int) - want[start:stop]).mean() <= (0 if is_copied else 2)
    assert_same(copy[1][CAMERA][-1], want[23])


def test_a_stored_codec_is_checked_and_a_damaged_packet_is_an_error(db, tmp_path):
    source(tmp_path / "in", *CODECS["short"])
    db.import_(tmp_path / "in")
    [path] = shards(db)
    with h5py.File(path) as file:
        text = file["description"][()].tobytes()
    for old, new in (b'"name": "h264"', b'"name": "tiff"'), (b'"height": 64', b'"height": 32'), (b'"h264"', b'"hevc"'):
        shutil.copytree(db.path / "runs", (lab := tmp_path / f"lab-{new.hex()}") / "runs")
        shutil.copy(db.path / "rollbook.json", lab)
        with h5py.File(lab / path.relative_to(db.path), "r+") as file:
            file["description"][...] = np.frombuffer(text.replace(old, new), np.uint8)
        with rollbook.open(lab) as other, pytest.raises(rollbook.Error, match=f"{path.name}|no episode"):
            other.run("in")[1][CAMERA]


@pytest.mark.parametrize("name", ["v3-piper", "v2-gr00t"])
def test_a_real_dataset_keeps_its_size_and_goes_out_unchanged(db, tmp_path, name):
    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    run = db.import_(root := real(f"lerobot-{name}"))
    assert size(db.path / "runs") < 1.1 * size(root)
    for format in ("lerobot", "lerobot2"):
        again = db.import_(db.export(tmp_path / format, format=format, where=f"run_id = '{run.id}'"))
        for column in ("observation", "action", "info.task"):
            assert_same(again[-1].read(column, 0, 110), run[-1].read(column, 0, 110))
        assert again.labels == run.labels and list(map(len, again)) == list(map(len, run))


def test_pictures_do_not_depend_on_what_follows_a_packet_in_memory(db, tmp_path):
    want, run = np.concatenate(source(tmp_path / "in", *CODECS["mpeg4"])), db.import_(tmp_path / "in")
    for _ in range(150):
        ones = [b"\xff" * size for size in range(20, 3000, 7)]
        ones.clear()  # Leaves freed memory that is not zeros.
        assert_same(run.read(CAMERA, final=False).data, want)
