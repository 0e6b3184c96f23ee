"""D4RL-style HDF5 import and export, and export to Parquet, CSV and NumPy archives."""

import contextlib
import csv

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from support import assert_same, assert_same_runs, data_warnings, real, write


def write_flat_file(path, steps=5, **datasets):
    rows = {"observations": np.arange(steps, dtype=np.float32)[:, None], "actions": np.arange(steps, dtype=np.int32)}
    with h5py.File(path, "w") as file:
        for name, values in (rows | {"rewards": np.ones(steps, np.float32)} | datasets).items():
            if values is not None:
                file[name] = values
    return path


def test_episodes_end_at_terminals_and_timeouts_and_no_final_state_is_invented(db, tmp_path):
    extra = {"infos/qpos": np.arange(5.0), "metadata/algorithm": "SAC"}
    run = db.import_(
        write_flat_file(tmp_path / "hopper.hdf5", terminals=[0, 1, 0, 0, 0], timeouts=[0, 0, 0, 0, 1], **extra)
    )
    assert [(len(one), one.terminated, one.truncated) for one in run] == [(2, True, False), (3, False, True)]
    assert run[1]["observation"].tolist() == [[2], [3], [4], [None]] and run[1]["action"].dtype == np.int32
    assert run[1]["info.qpos"].tolist() == [2, 3, 4] and run.constants == {"metadata": {"algorithm": "SAC"}}
    assert db.sql("select t from steps where next_observation is null order by t").fetchall() == [(1,), (2,)]
    with pytest.warns(rollbook.DataWarning, match="absent on 2 of 5 steps"):
        assert len(rollbook.TorchDataset(run, ["observation", "next_observation"])) == 3


def test_next_observations_give_the_final_state_and_a_tail_is_interrupted(db, tmp_path):
    next_observations = np.array([[1], [-7], [3], [4], [5]], np.float32)
    with pytest.warns(rollbook.DataWarning, match="last 3 rows"):
        run = db.import_(
            write_flat_file(tmp_path / "a.h5", terminals=[0, 1, 0, 0, 0], next_observations=next_observations)
        )
    assert run[0]["observation"].tolist() == [[0], [1], [-7]]
    assert len(run) == 1 and [len(one) for one in run.interrupted] == [3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("observation,action\n"), "HDF5"),
        (lambda path: path.write_bytes(b""), "empty|HDF5"),
        (
            lambda path: path.write_bytes(write_flat_file(path, 500, terminals=np.ones(500)).read_bytes()[:5000]),
            "cut short",
        ),
        (lambda path: write_flat_file(path, actions=None, terminals=np.ones(5)), "no 'actions'"),
        (lambda path: write_flat_file(path, actions=[1, 2], terminals=np.ones(5)), "actions has 2 rows"),
        (lambda path: write_flat_file(path, terminals=np.zeros(5)), "no episode's end"),
        (lambda path: write_flat_file(path, terminals=np.full(5, 0.5)), "a 0 or a 1"),
        (lambda path: None, "no file"),
    ],
)
def test_a_foreign_or_truncated_file_is_named_and_leaves_no_run(db, tmp_path, make, message):
    kept = write(db)
    make(tmp_path / "data.h5")
    with pytest.raises(rollbook.Error, match=message):
        db.import_(tmp_path / "data.h5")
    assert db.runs() == [kept]


def test_the_real_d3rlpy_file(db, tmp_path):
    source = real("flat-h5-cartpole/cartpole_v1.1.0.h5")
    run = db.import_(source)
    query = "select count(*), min(length), max(length), avg(total_reward), sum(terminated::int) from episodes"
    assert db.sql(query).fetchall()[0] == pytest.approx((1582, 8, 199, 63.126, 1448), abs=6e-4)
    with h5py.File(source) as file:
        assert_same(run.read("action"), file["actions"][()])
        assert_same(run.read("observation").compressed(), file["observations"][()].ravel())
    assert rollbook.analysis.video(run[0], tmp_path / "cartpole.mp4").stat().st_size
    assert rollbook.analysis.report(db, tmp_path / "report").exists()


def read_back(path):
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        return {name: [row[name] for row in rows] for name in rows[0]}
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return {name[:-1]: file[name][()].tolist() for name in ("observations", "next_observations", "terminals")}
    if path.suffix == ".npz":
        return {name: values.tolist() for name, values in np.load(path, allow_pickle=False).items()}
    return pq.read_table(path).to_pydict()


FILES = {"d4rl": "out.h5", "parquet": "out.parquet", "csv": "out.csv", "npz": "out.npz"}


@pytest.mark.parametrize("format", FILES)
def test_transitions_never_join_two_episodes(db, tmp_path, format):
    write(db, lengths=(1, 2, 4), observation=lambda length: 10 * (length - 1) + np.arange(length + 1))
    found = read_back(db.export(tmp_path / FILES[format], format=format, where="length < 3"))
    pairs = [(int(a), int(b)) for a, b in zip(found["observation"], found["next_observation"], strict=True)]
    assert pairs == [(0, 1), (10, 11), (11, 12)]
    assert [str(flag).lower() for flag in found.get("terminated") or found["terminal"]] == ["true", "false", "true"]
    with pytest.raises(rollbook.Error, match="overwrite"):
        db.export(tmp_path / FILES[format], format=format)


@pytest.mark.parametrize("format", ["parquet", "csv", "npz"])
def test_order_digits_and_absent_values_are_kept(db, tmp_path, format):
    write(db, "a", [2], value=lambda _: [np.float32(0.1), None], big=lambda _: [2**53 + 1, 0])
    write(db, "b", [1], big=lambda _: [-5])
    with pytest.warns(rollbook.DataWarning, match="absent") if format == "npz" else contextlib.nullcontext():
        found = read_back(db.export(tmp_path / FILES[format], format=format, order_by="run desc"))
    assert found["run"] == ["b", "a", "a"] and list(map(int, found["big"])) == [-5, 2**53 + 1, 0]
    assert float(found["value"][1]) == float(np.float32(0.1))
    absent = found["value.absent"] if format == "npz" else [value in ("", None) for value in found["value"]]
    assert absent == [True, False, True]


def test_a_d4rl_round_trip_changes_nothing(db, tmp_path):
    def policy(observation, context):
        return rollbook.Decision(context.rng.uniform(-2, 2, 1).astype(np.float32), value=observation[0])

    run = db.record("Pendulum-v1", policy, episodes=3, seed=2**63, max_steps=7)
    assert_same_runs(db.import_(db.export(tmp_path / "back.h5", format="d4rl")), run)


@pytest.mark.parametrize("format", FILES)
def test_images_are_kept_or_listed_and_so_are_frames_and_ragged_values(db, tmp_path, format):
    images = np.random.default_rng(0).integers(0, 256, (3, 40, 40), np.uint8)
    write(db, lengths=[2], observation=lambda _: images, frame=lambda _: images, info=lambda _: [{"x": [1]}, {"x": []}])
    with data_warnings("'frame'") as warned:
        found = read_back(db.export(tmp_path / FILES[format], format=format))
    [message] = [str(warning.message) for warning in warned]
    assert ("'info.x'" in message) == (format in ("d4rl", "npz")) and ("'observation'" in message) == (format == "csv")
    assert format == "csv" or found["next_observation"] == images[1:].tolist()


def test_ever_new_keys_in_a_csv_of_several_blocks(db, tmp_path, monkeypatch):
    monkeypatch.setattr("rollbook.analysis.exchange.step_table._BLOCK_BYTES", 800)
    numbers = iter(range(8))
    write(db, lengths=[2] * 8, info=lambda _: [{}, {f"k{(n := next(numbers))}": np.array([n, -1])}])
    with db.export(tmp_path / "out.csv", format="csv").open(newline="") as file:
        rows = [{key: cell for key, cell in row.items() if cell and "info" in key} for row in csv.DictReader(file)]
    assert rows == [row for n in range(8) for row in ({}, {f"info.k{n}[0]": str(n), f"info.k{n}[1]": "-1"})]


def test_text_in_a_csv_stays_text_in_a_spreadsheet(db, tmp_path):
    words = ["=1+1", "@sum", 'a "b", c\nd', "é→"]
    write(db, "=cmd()", [4], word=lambda _: words, reward=lambda _: [-1.0] * 4)
    found = read_back(db.export(tmp_path / "out.csv", format="csv"))
    assert found["word"] == ["'=1+1", "'@sum", *words[2:]] and (found["run"][0], found["reward"][0]) == (
        "'=cmd()",
        "-1",
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.csv", {"format": "cvs"}, "'csv'"),
        ("x.csv", {"format": "npz"}, "named like a csv"),
        ("x.csv", {"format": "csv", "where": "false"}, "no episode matches"),
    ],
)
def test_bad_exports(db, tmp_path, name, options, message):
    write(db)
    with pytest.raises(rollbook.Error, match=message):
        db.export(tmp_path / name, **options)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("kind", ["virtual", "link", "link behind a link", "raw"])
def test_data_that_lies_in_another_file_is_refused(db, tmp_path, kind):
    other, path = (
        write_flat_file(tmp_path / "other.h5"),
        write_flat_file(tmp_path / "a.h5", terminals=[0, 0, 0, 0, 1], observations=None),
    )
    with h5py.File(path, "a") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout((5, 1), np.float32)
            layout[:] = h5py.VirtualSource(tmp_path / "gone.h5", "observations", (5, 1))
            file.create_virtual_dataset("observations", layout)
        elif kind == "raw":
            file.create_dataset("observations", (5, 1), np.uint8, external=[(str(other), 0, 5)])
        else:
            file["z" if "behind" in kind else "observations"] = h5py.ExternalLink(other, "observations")
            if "behind" in kind:
                file["observations"] = h5py.SoftLink("/z")
    with pytest.raises(rollbook.Error, match=r"'/observations' in .* keeps its data in another file"):
        db.import_(path)
    assert not db.path.exists()


def test_attributes_that_are_not_kept_are_named(db, tmp_path):
    with h5py.File(write_flat_file(tmp_path / "a.h5", terminals=[0, 0, 0, 0, 1]), "a") as file:
        file.attrs["algorithm"], file["actions"].attrs["scale"] = "SAC", 2.0
    with pytest.warns(rollbook.DataWarning, match=r"actions\.scale"):
        assert db.import_(tmp_path / "a.h5").constants == {"algorithm": "SAC"}


@pytest.mark.parametrize(("path", "message"), [("s3://bucket/out", "is a URL"), (None, "must be a path")])
def test_an_output_is_a_local_path(db, tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    run, analysis = write(db), rollbook.analysis
    for save in (
        lambda: db.export(path, format="csv"),
        lambda: db.export(path, format="minari"),
        lambda: analysis.video(run[0], path),
        lambda: analysis.videos(run, path),
        lambda: analysis.snapshots(run[0], path),
        lambda: analysis.report(db, path),
    ):
        with pytest.raises(rollbook.Error, match=message):
            save()
    assert not (tmp_path / "s3:").exists()


def test_terminals_that_mark_a_goal_do_not_split_an_episode(db, tmp_path):
    flags = {"terminals": [0, 0, 1, 1, 1, 0, 0, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1, 0, 0, 0, 0, 1]}
    following = np.array([1, 2, 3, 4, -1, 6, 7, 8, 9, 10], np.float32)[:, None]
    for name, extra in (("a.h5", {}), ("b.h5", {"next_observations": following})):
        with pytest.warns(rollbook.DataWarning, match="timeouts alone.*episode_terminals"):
            run = db.import_(write_flat_file(tmp_path / name, 10, **flags, **extra))
        assert [(len(one), one.terminated, one.truncated) for one in run] == [(5, True, True), (5, False, True)]
        assert run[0]["source_terminated"].tolist() == [False, False, True, True, True]
    settled = write_flat_file(tmp_path / "c.h5", 10, **flags, episode_terminals=[0, 0, 1, 1, 1, 0, 0, 0, 0, 1])
    assert list(map(len, db.import_(settled))) == [3, 1, 1, 5]
    with_resets = np.array([0, 1, 2, 50, 90, 0, 1, 2, 3, 4], np.float32)
    run = db.import_(write_flat_file(tmp_path / "d.h5", 10, **flags, observations=with_resets))
    assert [len(one) for one in run] == [3, 1, 1, 5]


def test_terminals_that_mark_a_goal_are_not_guessed_to_end_episodes(db, tmp_path):
    terminals = [0, 0, 1, 1, 1, 0, 0, 0, 1, 1]
    with pytest.raises(rollbook.Error, match=r"Nothing else says where episodes end.*episode_terminals"):
        db.import_(write_flat_file(tmp_path / "a.h5", 10, terminals=terminals))
    following = np.array([1, 2, 3, 4, -1, 6, 7, 8, 9, 10], np.float32)[:, None]
    with pytest.warns(rollbook.DataWarning, match="split on the jumps in next_observations"):
        run = db.import_(write_flat_file(tmp_path / "b.h5", 10, terminals=terminals, next_observations=following))
    assert [(len(one), one.terminated) for one in run] == [(5, True), (5, True)]
