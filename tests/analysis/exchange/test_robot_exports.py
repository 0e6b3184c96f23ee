"""Exports to LeRobot and robomimic. tests/peers has them loaded by those packages."""

import json

import av
import h5py
import numpy as np
import pandas as pd
import pytest

import rollbook
from support import Counter, assert_same, data_warnings, real, write

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")


def demos(db, **more):
    rng = np.random.default_rng(0)
    columns = {
        "observation": lambda n: {
            "arm": rng.random((n + 1, 2), np.float32),
            "grip": rng.random(n + 1, np.float32),
            "wrist": rng.integers(256, size=(n + 1, 33, 21, 3), dtype=np.uint8),
        },
        "action": lambda n: rng.random((n, 3), np.float32),
        "info": lambda n: {"task": ["=reach é"] * n, "force": np.arange(n) / 2},
    }
    return write(db, lengths=[4, 7], **columns | more)


@pytest.mark.parametrize("format", ["lerobot", "lerobot2"])
def test_lerobot_holds_every_step(db, tmp_path, format):
    run = demos(db, tokens=lambda n: [np.arange(t) for t in range(n)])
    with data_warnings(
        "leaves out 'tokens'.*30 steps a second.*final observation.*joins observation.arm, observation.grip"
    ):
        root = db.export(tmp_path / "out", format=format, order_by="length desc")
    rows, order = pd.concat(map(pd.read_parquet, sorted(root.glob("data/*/*")))), [run[1], run[0]]
    state = np.vstack([np.column_stack([one["observation.arm"], one["observation.grip"]])[:-1] for one in order])
    assert_same(np.stack(rows["observation.state"]), state)
    assert_same(np.stack(rows["action"]), np.vstack([one["action"] for one in order]))
    assert list(rows["index"]) == list(range(11)) and list(rows["frame_index"]) == [*range(7), *range(4)]
    assert np.flatnonzero(rows["next.done"]).tolist() == [6, 10] and list(rows["force"]) == list(
        rows["frame_index"] / 2
    )
    info, stats = (json.loads((root / "meta" / name).read_text()) for name in ("info.json", "stats.json"))
    assert info["features"]["observation.state"] == {
        "dtype": "float32",
        "shape": [3],
        "names": ["arm_0", "arm_1", "grip"],
    }
    assert stats["observation.state"]["q90"] == pytest.approx(np.quantile(state, 0.9, axis=0))
    assert np.array(stats["observation.images.wrist"]["mean"]) == pytest.approx(np.full((3, 1, 1), 0.5), abs=0.02)
    for path, episode in zip(sorted(root.rglob("*.mp4")), order, strict=True):
        with av.open(str(path)) as container:
            shown = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], int)
        assert np.abs(shown - episode["observation.wrist"][:-1]).mean() < 2  # Even of pure noise.
    if format == "lerobot":
        assert pd.read_parquet(root / "meta/tasks.parquet").to_dict() == {"task_index": {"=reach é": 0}}
    assert [(len(one), one.terminated, one.total_reward) for one in db.import_(root)] == [(7, True, 7), (4, True, 4)]


def test_frames_become_a_camera(db, tmp_path):
    run = db.record("CartPole-v1", "random", seed=0, frames=True, max_steps=3)
    again = db.import_(db.export(tmp_path / "out", format="lerobot"))
    assert np.abs(again[0]["observation.images.frame"][:3].astype(int) - run[0]["frame"][:3]).mean() < 2
    assert again.provenance["fps"] == 50 and again[0].truncated and again[0]["info.task"][0] == "CartPole-v1"
    with h5py.File(db.export(tmp_path / "out.hdf5", format="robomimic", limit=1, where="seed = 0")) as file:
        assert_same(file["data/demo_0/obs/frame_image"][()], run[0]["frame"][:3])
        assert_same(file["data/demo_0/next_obs/flat"][()], run[0]["next_observation"])
        assert json.loads(file["data"].attrs["env_args"])["env_name"] == "CartPole-v1"
        assert file["data/demo_0/actions"].shape == (3, 1) and list(file["data/demo_0/dones"]) == [0, 0, 1]


def test_only_a_dataset_is_overwritten_and_a_failure_keeps_it(db, tmp_path, monkeypatch):
    demos(db)
    root = db.export(tmp_path / "in" / "out", format="lerobot2")
    before = sorted(root.parent.rglob("*"))
    with pytest.raises(rollbook.Error, match="already exists"):
        db.export(root, format="lerobot")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr("rollbook.analysis.exchange.lerobot.writer.field_stats", lambda *_: 1 / 0)
        db.export(root, format="lerobot", overwrite=True)
    assert sorted(root.parent.rglob("*")) == before
    assert not list(db.export(root, format="lerobot", overwrite=True).rglob("*.jsonl"))
    (root / "README.md").touch()
    with pytest.raises(rollbook.Error, match="holds other files"):
        db.export(root, format="lerobot", overwrite=True)


def test_runs_of_two_frame_rates_are_refused(db, tmp_path):
    db.record("CartPole-v1", "random")
    db.record(Counter, "random")
    with pytest.raises(rollbook.Error, match="one frame rate"):
        db.export(tmp_path / "out", format="lerobot")


@pytest.mark.parametrize("name", ["robomimic-reach/bctraj_10train_1valid.hdf5", "robomimic-isaaclab"])
def test_a_real_robomimic_file_goes_out_as_it_came(db, tmp_path, name):
    run = db.import_(real(name))
    path = db.export(tmp_path / "out.hdf5", format="robomimic")
    again = db.import_(path)
    with h5py.File(run.provenance["source"]["path"]) as old, h5py.File(path) as new:
        assert new["data"].attrs["env_args"] == old["data"].attrs["env_args"]
        assert {name: len(own) for name, own in new.get("mask", {}).items()} == {
            name: len(own) for name, own in old.get("mask", {}).items()
        }
    for ours, theirs in zip(again, run, strict=True):
        for column in ("observation", "action", "info.states"):
            assert column not in theirs or assert_same(ours[column], theirs[column]) is None
        assert ours.total_reward == theirs.total_reward
    assert db.sql("select count(distinct success) <= 1 from outcomes group by episode").fetchall() == [(True,)] * len(
        run
    )


@pytest.mark.parametrize("format", ["lerobot", "robomimic"])
def test_success_endings_and_splits_outlast_a_cut(db, tmp_path, format):
    def info(n):
        last = np.arange(n) == n - 1
        return {"success": np.ma.masked_array(np.full(n, n == 7), ~last), "split": {"valid": np.full(n, n == 7)}}

    db.copy(demos(db, info=info), name="cut", stop=3)
    again = db.import_(db.export(tmp_path / "out", format=format, where="run = 'cut'"))
    assert db.sql("select success from outcomes order by episode", runs=again).fetchall() == [(False,), (True,)]
    assert again.constants["splits"]["valid"].tolist() == [1] and again[0]["info.done"].tolist() == [0, 0, 1]


def test_a_cut_leaves_the_other_episodes_flags(db, tmp_path):
    run = db.import_(real("lerobot-v3-pusht"))
    db.copy(run[:2], name="cut", stop=lambda episode: 5 if episode.index else None)
    again = db.import_(db.export(tmp_path / "out", format="lerobot", where="run = 'cut'"))
    assert_same(again[0]["info.done"], run[0]["info.done"])


def test_columns_that_number_tasks_keep_their_meaning(db, tmp_path):
    db.copy(db.import_(source := real("lerobot-v2-gr00t"))[3], name="one")
    root = db.export(tmp_path / "out", format="lerobot2", where="run = 'one'")
    old, new = (pd.read_json(folder / "meta/tasks.jsonl", lines=True)["task"] for folder in (source, root))
    assert old.equals(new) and "annotation.human.validity" in pd.read_parquet(next(root.glob("data/*/*")))
    assert len({json.dumps(json.loads((one / "meta/modality.json").read_text())) for one in (source, root)}) == 1


def test_a_recordings_own_timestamps_are_named_as_left_out(db, tmp_path):
    demos(db, info=lambda n: {"timestamp": np.arange(n) + 1e3, "task": np.full(n, 3)})
    with data_warnings("'info.timestamp', 'info.task'"):
        db.export(tmp_path / "out", format="lerobot")


@pytest.mark.parametrize("format", ["lerobot", "robomimic"])
@pytest.mark.parametrize(
    ("name", "last", "successes"), [("is_success", 1.0, [True, True]), ("success", 0.25, [None, None])]
)
def test_success_is_that_of_the_table_outcomes(db, tmp_path, format, name, last, successes):
    demos(db, info=lambda n: {name: last * (np.arange(n) == n - 1)})
    again = db.import_(db.export(tmp_path / "out", format=format))
    assert again[0][f"info.{name}"].tolist() == [0, 0, 0, last]
    assert "info.success" in again[0]
    assert [row[0] for row in db.sql("select success from outcomes", runs=again).fetchall()] == successes


def test_an_info_named_split_that_is_no_split_stays_a_column(db, tmp_path):
    demos(db, info=lambda n: {"split": {"legs": np.arange(n) == 1, "angle": np.full(n, 0.5)}})
    with h5py.File(db.export(tmp_path / "out.hdf5", format="robomimic")) as file:
        assert "mask" not in file and list(file["data/demo_0/split/legs"]) == [False, True, False, False]
        assert list(file["data/demo_0/split/angle"]) == [0.5] * 4


@pytest.mark.parametrize(
    "make",
    [lambda n: np.full(n, 0.5), lambda n: np.full((n, 2), 0.5), lambda n: ["no"] * n],
    ids=["half", "two", "text"],
)
def test_infos_that_are_named_like_flags_keep_their_values(db, tmp_path, make):
    db.annotate(demos(db, info=lambda n: dict.fromkeys(("success", "is_success", "done"), make(n))), success=True)
    with h5py.File(db.export(tmp_path / "out.hdf5", format="robomimic")) as file:
        demo = file["data/demo_0"]
        assert demo.attrs["success"] and list(demo["dones"]) == [0, 0, 0, 1]
        assert np.array_equal(demo["success"][()].astype(np.array(make(4)).dtype), make(4))
    rows = pd.read_parquet(next(db.export(tmp_path / "out", format="lerobot").glob("data/*/*")))[:4]
    assert list(rows["next.success"]) == list(rows["next.done"]) == [False, False, False, True]
    assert all(np.array_equal(list(rows[name]), make(4)) for name in ("success", "is_success", "done"))


def test_an_output_named_dones_is_not_overwritten(db, tmp_path):
    demos(db, dones=lambda n: np.full(n, 9))
    with data_warnings(r"'dones' \(the name is taken"):
        db.export(tmp_path / "out.hdf5", format="robomimic")


@pytest.mark.parametrize("format", ["minari", "d4rl"])
def test_demonstrations_without_observations_are_refused_where_those_are_needed(db, tmp_path, format):
    with h5py.File(tmp_path / "raw.hdf5", "w") as file:
        file["data/demo_0/actions"] = file["data/demo_0/rewards"] = np.ones(3)
    db.import_(tmp_path / "raw.hdf5")
    with pytest.raises(rollbook.Error, match="needs observations"):
        db.export(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()
