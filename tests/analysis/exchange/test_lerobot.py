"""LeRobot datasets: real ones, and small ones laid out as its writer does, in which each picture shows its number."""

import contextlib
import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rollbook
from rollbook.analysis.exchange import storing
from rollbook.analysis.exchange.lerobot import tables
from rollbook.analysis.exchange.lerobot.features import feature_places
from rollbook.analysis.exchange.lerobot.listing import Clip
from rollbook.analysis.exchange.lerobot.videos import VideoFile
from rollbook.analysis.rendering.panels import default_columns
from support import assert_same, import_with_warnings, pictures_in, real

FPS, LENGTHS, CAMERAS = 30, (7, 41, 5), ("observation.images.top", "observation.images.wrist")
STARTS = np.cumsum([0, *LENGTHS]).tolist()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def picture(number):
    """Eight black or white stripes, which survive any codec."""
    return np.broadcast_to(np.unpackbits(np.uint8(number)).repeat(8)[None, :, None] * np.uint8(255), (16, 64, 3)).copy()


def numbers_in(pictures):
    return np.packbits(np.asarray(pictures)[:, 8, 4::8, 1] > 127, axis=1).ravel().tolist()


def encode(path, numbers, fps=FPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", fps, {"g": "6", "bf": "2", "crf": "20", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = 64, 16, "yuv420p"
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), format="rgb24")))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        return float(container.streams.video[0].duration * container.streams.video[0].time_base)


def join(paths, target):
    """Copy videos end to end with FFmpeg's concat demuxer, which is how LeRobot 3 fills a file."""
    (script := paths[0].with_suffix(".txt")).write_text("".join(f"file '{path.name}'\n" for path in paths))
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        av.open(str(script), format="concat") as parts,
        av.open(str(target), "w", options={"movflags": "faststart"}) as whole,
    ):
        stream = whole.add_stream_from_template(parts.streams.video[0], opaque=True)
        stream.time_base = parts.streams.video[0].time_base
        for packet in parts.demux():
            if packet.dts is not None:
                packet.stream = stream
                whole.mux(packet)


def rows(episode, **more):
    index = np.arange(STARTS[episode], STARTS[episode + 1])
    state = pa.FixedSizeListArray.from_arrays(index.repeat(2).astype(np.float32), 2)
    t = index - index[0]
    columns = {"observation.state": state, "action": index / 2, "timestamp": (t / FPS).astype(np.float32)}
    columns |= {"frame_index": t, "episode_index": t * 0 + episode, "index": index, "task_index": np.minimum(t, 1)}
    return pa.table(columns | {name: make(index) for name, make in more.items()})


def put(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, pa.Table):
        pq.write_table(contents, path, row_group_size=10)
    else:
        path.write_text("\n".join(map(json.dumps, contents)))


def dataset(root, version, listed=(0, 1, 2), cameras=CAMERAS, **more):
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "total_episodes": len(listed)}
    info["features"] = {camera: {"dtype": "video", "shape": [16, 64, 3]} for camera in cameras}
    info["features"]["observation.state"] = {"dtype": "float32", "shape": [2], "names": {"motors": ["hip", "knee"]}}
    info["splits"] = {"train": "0:2", "test": "2:3"}
    entries = [
        {"episode_index": episode, "tasks": ["reach", "lift"], "length": LENGTHS[episode]} for episode in range(3)
    ]
    shown = [[range(STARTS[e] + 100 * c, STARTS[e + 1] + 100 * c) for e in range(3)] for c in range(len(cameras))]
    if version == "v3.0":
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        put(root / "data/chunk-000/file-000.parquet", pa.concat_tables(rows(episode, **more) for episode in range(3)))
        for camera, numbers in zip(cameras, shown, strict=True):
            parts = [root.parent / f"part-{episode}.mp4" for episode in range(3)]
            edges = np.cumsum([0, *map(encode, parts, numbers)])
            join(parts, root / f"videos/{camera}/chunk-000/file-000.mp4")
            for entry, start, stop in zip(entries, edges, edges[1:], strict=False):
                place = {"chunk_index": 0, "file_index": 0, "from_timestamp": start, "to_timestamp": stop}
                entry |= {f"videos/{camera}/{key}": value for key, value in place.items()}
        entries = [entries[episode] | {"data/chunk_index": 0, "data/file_index": 0} for episode in listed]
        put(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(entries))
        put(root / "meta/tasks.parquet", pa.table({"task_index": [1, 0], "__index_level_0__": ["lift", "reach"]}))
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for episode in range(3):
            place = {"episode_chunk": episode // 2, "episode_index": episode}
            put(root / info["data_path"].format(**place), rows(episode, **more))
            for camera, numbers in zip(cameras, shown, strict=True):
                encode(root / info["video_path"].format(video_key=camera, **place), numbers[episode])
        put(root / "meta/episodes.jsonl", [entries[episode] for episode in listed])
        put(root / "meta/tasks.jsonl", [{"task_index": 0, "task": "reach"}, {"task_index": 1, "task": "lift"}])
    put(root / "meta/info.json", [info])
    return root


@pytest.mark.parametrize("listed", [(0, 1, 2), (2, 0), (1,)])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_each_picture_is_on_its_own_step(db, tmp_path, monkeypatch, version, listed):
    monkeypatch.setattr(storing, "_BLOCK_VALUES", 20_000)
    monkeypatch.setattr(tables, "_NARROW_BATCH_ROWS", 4)
    run, warned = import_with_warnings(db, dataset(tmp_path / "arm", version, listed))
    assert [episode.reset_info["source_episode"] for episode in run] == sorted(listed) and run.complete
    for episode, number in zip(run, sorted(listed), strict=True):
        index = np.arange(STARTS[number], STARTS[number + 1])
        for offset, camera in zip((0, 100), CAMERAS, strict=True):
            assert numbers_in(episode[camera][:-1]) == (index + offset).tolist() and episode[camera].mask[-1].all()
        assert episode["observation.state"].tolist() == [[i, i] for i in index] + [[None, None]]
        assert_same(episode["action"], index / 2)
        assert episode["info.task"].tolist() == ["reach"] + ["lift"] * (len(index) - 1)
        assert episode["info.split.test"].all() == (number == 2)
        assert (episode.total_reward, episode.terminated, episode.truncated) == (None, False, False)
    assert run.provenance["fps"] == FPS and run.labels == {"observation.state": ["hip", "knee"]}
    assert bool(warned) == (len(listed) < 3)
    if listed == (2, 0):
        assert "no episode 1." in warned and ("does not list: '1'" in warned or "episode_000001.parquet" in warned)


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    put(root / "meta/info.json", [info])


@pytest.mark.parametrize("stated", [0, 7])
def test_a_stale_file_index_does_not_hide_an_episode(db, tmp_path, stated):
    root = dataset(tmp_path / "arm", "v3.0", cameras=())
    put(root / "data/chunk-000/file-000.parquet", pa.concat_tables([rows(0), rows(2)]))
    put(root / "data/chunk-000/file-001.parquet", rows(1))
    entries = pq.read_table(listed := root / "meta/episodes/chunk-000/file-000.parquet")
    put(listed, entries.drop_columns("data/file_index").append_column("data/file_index", [[0, stated, 0]]))
    assert_same(db.import_(root).read("action"), np.arange(53) / 2)
    put(root / "data/chunk-000/file-000.parquet", pa.concat_tables([rows(0), rows(1)[:9], rows(2)]))
    put(root / "data/chunk-000/file-001.parquet", rows(1)[9:])
    with pytest.raises(rollbook.Error, match=r"rows of episode 1 in .*file-000.*file-001"):
        db.import_(root, name="split")


def test_version_2_with_the_name_that_version_3_gives_a_chunk(db, tmp_path):
    root = dataset(tmp_path / "arm", "v2.1", cameras=CAMERAS[:1])
    (root / "meta/info.json").write_text((root / "meta/info.json").read_text().replace("episode_chunk", "chunk_index"))
    assert numbers_in(db.import_(root)[2][CAMERAS[0]][:-1]) == [48, 49, 50, 51, 52]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["hip", "knee"], ["hip", "knee"]),
        ([["hip", "knee"]], ["hip", "knee"]),
        ({"knee": 1, "hip": 0}, ["hip", "knee"]),
        ({"leg": ["hip"], "foot": ["toe"]}, ["hip", "toe"]),
        ({"left": ["hip"], "right": ["hip"]}, ["left.hip", "right.hip"]),
        (["state"], None),
        (["a", "b", "c"], None),
    ],
)
def test_names_in_any_shape_become_labels(db, tmp_path, names, labels):
    root = dataset(tmp_path / "arm", "v3.0", cameras=(), force=lambda index: [[i, i] for i in index])
    edit_info(root, lambda info: info["features"].update({n: {"names": names} for n in ("observation.state", "force")}))
    run, warned = import_with_warnings(db, root)
    assert run.labels == (dict.fromkeys(["observation.state", "info.force"], labels) if labels else {})
    assert ("no labels" in warned) == (len(names) == 3)


def test_files_that_are_not_read_are_named(db, tmp_path):
    root = dataset(tmp_path / "arm", "v3.0", cameras=())
    for name in ("scores/a.parquet", "meta/subtasks.parquet", "meta/stats.json", "README.md", ".cache/b.parquet"):
        put(root / name, [{}])
    assert import_with_warnings(db, root)[1].endswith("lists: 'meta/subtasks.parquet', 'scores/a.parquet'.")


def test_a_video_shows_every_camera_and_training_gets_them(db, tmp_path):
    run = db.import_(dataset(tmp_path / "arm", "v2.0").parent)
    assert default_columns(run[0]) == list(CAMERAS)
    assert pictures_in(rollbook.analysis.video(run[0], tmp_path / "a.mp4"))[::2] == (8, FPS)
    steps = rollbook.TorchDataset(run, ["observation", "action"])
    assert len(steps) == 53 and numbers_in([steps[9]["observation"]["images"]["wrist"]]) == [109]


def test_images_in_the_table_rewards_and_endings(db, tmp_path):
    def images(index):
        files = [io.BytesIO() for _ in index]
        for file, number in zip(files, index, strict=True):
            Image.fromarray(picture(number)).save(file, "PNG")
        return [{"bytes": file.getvalue(), "path": "frame.png"} for file in files]

    more = {
        "wrist_image": images,
        "observation.grid": lambda index: [[[i, 1], [2, 3]] for i in index],
        "next.reward": lambda index: pa.array([[1.5] if index[0] else None for _ in index], pa.list_(pa.float32())),
        "next.done": lambda index: index == index[-1],
        "next.truncated": lambda index: index == 47,
        "next.success": lambda index: index == 52,
    }
    run = db.import_(dataset(tmp_path / "arm", "v3.0", cameras=(), **more))
    assert_same(run[1]["observation.wrist_image"][:-1], np.stack([picture(i) for i in range(7, 48)]))
    assert run[2]["observation.grid"][0].tolist() == [[48, 1], [2, 3]]
    found = db.sql("select total_reward, terminated, truncated, success from outcomes order by episode").fetchall()
    assert found == [(None, True, False, False), (61.5, False, True, False), (7.5, True, False, True)]


def test_with_more_pictures_than_steps_the_timestamps_choose(db, tmp_path):
    root = dataset(tmp_path / "arm", "v2.1", cameras=CAMERAS[:1])
    put(root / "data/chunk-000/episode_000001.parquet", rows(1).take([1, 2, 40]))
    run, warned = import_with_warnings(db, root)
    assert numbers_in(run[1][CAMERAS[0]][:-1]) == [8, 9, 47]
    assert "listed length is wrong" in warned and "more pictures than steps" in warned


def test_a_faster_camera_gives_the_picture_at_each_step_and_one_that_dropped_pictures_gives_none(db, tmp_path):
    root = dataset(tmp_path / "arm", "v2.1", cameras=CAMERAS[:1])
    first, _, last = sorted(root.glob("videos/**/*.mp4"))
    encode(first, range(7 * 6), 6 * FPS)
    encode(last, range(4))
    run, warned = import_with_warnings(db, root)
    assert numbers_in(run[0][CAMERAS[0]][:-1]) == list(range(0, 42, 6))
    assert numbers_in(run[1][CAMERAS[0]][:-1]) == list(range(7, 48))
    assert list(run[2]["observation"]) == ["state"] and f"{CAMERAS[0]!r} is absent from the episodes '2'" in warned


def test_a_video_of_one_picture_is_not_called_cut_short(tmp_path):
    seconds = encode(path := tmp_path / "one.mp4", [9])
    with contextlib.closing(VideoFile(path, None)) as video:
        assert numbers_in(list(video.pictures(video.numbers_in(Clip(path, 0, seconds))))) == [9]
        with pytest.raises(ValueError, match="cut short"):
            video.numbers_in(Clip(path, 0, 2 * seconds))


def test_a_shared_video_that_is_shorter_than_listed_is_refused(db, tmp_path):
    root = dataset(tmp_path / "arm", "v3.0", cameras=CAMERAS[:1])
    encode(max(root.glob("videos/**/*.mp4")), range(1, STARTS[-1]))
    with pytest.raises(rollbook.Error, match=r"file-000\.mp4 is cut short"):
        db.import_(root)
    assert not list(db.path.glob("runs/*"))


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"video.use_log": True, "depth_unit": "mm"}, np.uint16([1000, 3000, 15000])),
        ({"video.use_log": False, "depth_unit": "m"}, np.float32([1, 1 + 14 / 3, 15])),
        ({}, np.uint16([0, 1365, 4095])),
    ],
)
def test_a_depth_video_gives_distances(db, tmp_path, stated, expected):
    root = dataset(tmp_path / "arm", "v2.1", listed=(0,), cameras=CAMERAS[:1])
    with av.open(str(min(root.glob("videos/**/*.mp4"))), "w") as container:
        stream = container.add_stream("libx265", FPS, {"x265-params": "lossless=1:log-level=none"})
        stream.width, stream.height, stream.pix_fmt = 64, 64, "gray12le"
        for code in (0, 1365, 4095, 0, 0, 0, 0):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64), code, np.uint16), format="gray12le")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    info = json.loads((root / "meta/info.json").read_text())
    # With the shift the range is 2 to 16, so a third of the way is 4 in the logarithm.
    scale = {"is_depth_map": True, "video.depth_min": 1, "video.depth_max": 15, "video.shift": 1}
    info["features"][CAMERAS[0]]["info"] = scale | stated
    put(root / "meta/info.json", [info])
    run, warned = import_with_warnings(db, root)
    assert_same(run[0].read(CAMERAS[0], 0, 3)[:, 5, 5], expected)
    assert ("not distances" in warned) == (not stated)


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_partial_download_is_refused_and_leaves_no_run(db, tmp_path, version):
    root = dataset(tmp_path / "arm", version, cameras=CAMERAS[:1])
    damages = {
        "partial": lambda path: path.unlink(),
        "Git LFS": lambda path: path.write_bytes(POINTER),
        "cut short": cut,
    }
    for pattern in ("data/*/*", "videos/**/*.mp4", "meta/info.json", "meta/tasks.*", "meta/**/[ef]*.*"):
        path = max(root.glob(pattern))
        whole = path.read_bytes()
        for message, damage in damages.items():
            damage(path)
            with pytest.raises(rollbook.Error, match=message) as refusal:
                db.import_(root)
            assert path.name in str(refusal.value) and not list(db.path.glob("runs/*"))
            path.write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"storage_format": "lance"}, "stored as 'lance'"),
        (lambda root: put(max(root.glob("data/*/*")), rows(2).take([1, 0, 2, 3, 4])), "not in the order"),
        ({"codebase_version": "v1.6"}, "version 'v1.6'"),
        ({"data_path": "../{episode_index}.parquet"}, "outside"),
    ],
)
def test_what_has_no_right_result_is_refused(db, tmp_path, change, message):
    root = dataset(tmp_path / "arm", "v2.1", cameras=CAMERAS[:1])
    if callable(change):
        change(root)
    else:
        put(root / "meta/info.json", [json.loads((root / "meta/info.json").read_text()) | change])
    with pytest.raises(rollbook.Error, match=message):
        db.import_(root)
    assert not list(db.path.glob("runs/*"))


def test_no_feature_takes_the_place_of_another():
    names = ("action.grip", "action", "observation.a.b", "observation.a", "observation.a_b", "next.done", "done")
    places = [".".join(keys) for keys in feature_places(names, frozenset()).values()]
    assert places[:5] == ["info.action_grip", "action", "observation.a_b_", "observation.a", "observation.a_b"]
    assert places[5:] == ["info.next_done", "info.done"]
    assert feature_places(("is_episode_successful",), frozenset()) == {"is_episode_successful": ("info", "success")}


@pytest.mark.parametrize(
    ("name", "lengths", "mean", "fps", "brightness"),
    [
        ("v3-piper", [300], None, 15, {"images.top": 117.9, "images.wrist": 119.8}),
        ("v3-pusht", [161, 118, 141], 32.408, 10, {"image": 249.05}),
        ("v2-gr00t", [416, 470, 470, 412, 328], 1.0, 20, {"images.ego_view": 97.6}),
    ],
)
def test_real_datasets(db, name, lengths, mean, fps, brightness):
    source = real(f"lerobot-{name}")
    run, warned = import_with_warnings(db, source)
    assert list(map(len, run)) == lengths and run.provenance["fps"] == fps
    assert db.sql("select avg(total_reward) from episodes").fetchall() == [(pytest.approx(mean, abs=6e-4),)]
    assert ("'observation.images.egoview'" in warned) == bool(warned) == (name == "v2-gr00t")
    for camera, expected in brightness.items():
        assert run[0].read(f"observation.{camera}", 0, 1).mean() == pytest.approx(expected, abs=0.06)
    if name == "v2-gr00t":
        with av.open(str(max(source.glob("videos/*/*/*.mp4")))) as container:
            *_, last = container.decode(video=0)
        assert_same(run[4].read("observation.images.ego_view", 327, 328)[0], last.to_ndarray(format="rgb24"))
        assert run[4]["info.task"][0].startswith("pick the cupcake")
