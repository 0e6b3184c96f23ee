"""robomimic, ManiSkill, imitation and d3rlpy files: real ones, and small ones in the layouts of their writers."""

import json

import h5py
import numpy as np
import pytest

import rollbook
from rollbook.analysis.exchange import imitation, storing
from support import assert_same, import_with_warnings, real


def write_hdf5(path, datasets, attributes=None):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
        for name, values in (attributes or {}).items():
            file.require_group(name).attrs.update(values)
    return path


def outcomes(db, columns="length, total_reward, terminated, truncated, success"):
    return db.sql(f"select {columns} from outcomes order by episode").fetchall()


@pytest.mark.parametrize(
    ("path", "expected", "named"),
    [
        ("robomimic-reach/bctraj_10train_1valid.hdf5", (11, 1320, 448.182, 0, None), []),
        ("robomimic-reach/aggr_dataset.hdf5", (19, 2280, 394.737, 0, None), ["says 1320", "'obs/eef_orn_mat'"]),
        ("robomimic-isaaclab", (10, 2163, None, 0, 1), ["says 3901", "no episode 3 to 5, 7, 10 to 11, 15."]),
        ("maniskill-pickcube", (2, 100, 1.090, 2, 0), []),
        ("imitation-cartpole", (57, 26964, 473.053, 0, None), ["'infos'"]),
    ],
)
def test_real_files(db, path, expected, named):
    run, warned = import_with_warnings(db, real(path))
    totals = "count(*), sum(length), avg(total_reward), sum((terminated or truncated)::int), avg(success::int)"
    assert db.sql(f"select {totals} from outcomes").fetchall() == [pytest.approx(expected, abs=6e-4)]
    assert all(text in warned for text in named) and bool(warned) == bool(named)
    assert db.sql("select count(action) from steps").fetchall() == [(expected[1],)]
    assert len(rollbook.TorchDataset(run, "action")) == expected[1]
    if "reach" in path:
        assert [one.total_reward for one in run][:11] == [280, 380, 550, 610, 410, 600, 580, 570, 240, 290, 420]
        assert run.constants["splits"]["valid"].tolist() == [10]
        with h5py.File(real(path)) as file:
            demo = file[f"data/demo_{len(run) - 1}"]
            wanted = np.vstack([demo["obs/eef_pos"], demo["next_obs/eef_pos"][-1]])
        assert_same(run[len(run) - 1]["observation.eef_pos"], wanted)
    elif "maniskill" in path:
        assert [one.seed for one in run] == [0, None] and run.provenance["env"] == "PickCube-v1"
    elif "imitation" in path:
        assert_same(run[1]["observation"], np.load(real(path) / "final.npz")["obs"][459:902])


def test_robomimic_in_numeric_order_with_splits_success_and_nothing_invented(db, tmp_path):
    datasets = {
        "mask/train": [b"demo_10", b"demo_7"],
        "mask/valid": [b"demo_2"],
        "notes": [1],
        "data/demo_3/actions": [],
    }
    for number in (10, 2):
        demo = {"actions": np.full((2, 3), number), "obs/x": [0.0, 1], "obs/y": [5, 6], "dones": [1, 1]}
        demo |= {
            "next_obs/x": [1.0, 2],
            "next_obs/y": [0, 0],
            "datagen_info/pose": [7, 8],
            "src_demo_inds": [1, 2, 3, 4],
        }
        datasets |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    datasets["data/demo_2/rewards"] = [[0], [1]]
    attributes = {
        "data": {"env_args": json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 20}}), "total": 4},
        "data/demo_2": {"success": False, "seed": 9, "model_file": "<mujoco/>", "ep_meta": '{"lang": "lift it"}'},
        "data/demo_10": {"success": True, "num_samples": 3},
    }
    run, warned = import_with_warnings(db, write_hdf5(tmp_path / "lift.hdf5", datasets, attributes))
    assert outcomes(db) == [(2, 1, False, False, False), (2, None, False, False, True)]
    assert [(one.seed, one["action"][0, 0]) for one in run] == [(9, 2), (None, 10)]
    assert run[0]["observation.x"].tolist() == [0, 1, 2] and run[0]["observation.y"].tolist() == [5, 6, None]
    assert run[1]["info.success"].tolist() == [None, True] and run[0]["info.task"].tolist() == ["lift it"] * 2
    assert db.sql("select distinct episode from steps where info.split.train").fetchall() == [(1,)]
    assert run[0].reset_info["model_file"] == "<mujoco/>"
    assert run[0].reset_info["src_demo_inds"].tolist() == [1, 2, 3, 4]
    assert (run.provenance["env"], run.provenance["fps"]) == ("Lift", 20)
    for text in ("'notes'", "no actions: 'demo_3'", "splits list 'demo_7'", "'next_obs/y'", "actions in 'demo_10'"):
        assert text in warned


def test_robomimic_arrays_that_do_not_pair_with_the_steps_are_named(db, tmp_path):
    demo = {"actions": [0, 0, 0], "rewards": [1, 1], "obs/x": [0, 5, 6], "next_obs/x": [1, 6, 7]}
    source = write_hdf5(tmp_path / "a.hdf5", {f"data/demo_0/{name}": values for name, values in demo.items()})
    [episode], warned = import_with_warnings(db, source)
    assert episode.total_reward is None and episode["observation.x"].tolist() == [0, 5, 6, None]
    assert "no return: 'demo_0/rewards'" in warned and "do not continue obs: 'next_obs/x'" in warned
    with pytest.raises(rollbook.Error, match=r"holds no episodes\.\n.*no actions: 'demo_0'"):
        db.import_(write_hdf5(tmp_path / "b.hdf5", {"data/demo_0/action": [1]}))


def test_compressed_pictures_are_read_a_whole_chunk_at_a_time(db, tmp_path, monkeypatch):
    pictures = np.arange(10, dtype=np.uint8)[:, None, None] * np.ones((200, 200), np.uint8)
    with h5py.File(source := tmp_path / "a.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros(10)
        file.create_dataset("data/demo_0/obs/image", data=pictures, chunks=(4, 50, 50), compression="gzip")
    read, slices = h5py.Dataset.__getitem__, []

    def noting(dataset, rows):
        slices.extend([(rows.start, rows.stop)] if dataset.name.endswith("obs/image") else [])
        return read(dataset, rows)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", noting)
    monkeypatch.setattr(storing, "_BLOCK_VALUES", 1)
    assert_same(db.import_(source)[0].read("observation.image", 0, 10), pictures)
    assert slices == [(0, 4), (4, 8), (8, 10)]


def test_robosuite_has_no_observations_and_libero_has_a_task(db, tmp_path):
    demo = {"data/demo_1/actions": np.ones((2, 7)), "data/demo_1/states": np.eye(2)}
    raw = db.import_(
        write_hdf5(tmp_path / "demo.hdf5", demo, {"data": {"env": "Door", "env_info": '{"robots": "Panda"}'}})
    )
    assert raw[0]["observation"].mask.all() and raw[0]["info.states"].tolist() == [[1, 0], [0, 1]]
    assert (raw.provenance["env"], raw.provenance["env_kwargs"]) == ("Door", {"robots": "Panda"})

    images = np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8)
    libero = {"problem_info": '{"language_instruction": "open it"}', "macros_image_convention": "opengl"}
    source = write_hdf5(
        tmp_path / "b.hdf5", demo | {"data/demo_1/obs/rgb": images}, {"data": libero | {"bddl_file_name": "b"}}
    )
    with pytest.warns(rollbook.DataWarning, match=r"after that row's action.*next_observation .* two steps on"):
        [episode] = db.import_(source)
    assert_same(episode["observation.rgb"][:2], images)
    assert episode["info.task"].tolist() == ["open it"] * 2


def test_maniskill_takes_the_episodes_that_its_json_lists(db, tmp_path):
    one = {"actions": np.ones((2, 1)), "terminated": [1, 1], "truncated": [0, 0], "env_states/cube": [4, 5, 6]}
    datasets = {f"traj_{number}/{name}": values for number in (0, 2, 10) for name, values in one.items()}
    datasets |= {"traj_10/obs/agent/qpos": [1, 2, 3], "traj_10/success": [True, False]}
    path = write_hdf5(tmp_path / "trajectory.rgb.h5", datasets, {"traj_2/obs": {}})
    entries = [{"episode_id": 10, "reset_kwargs": {"seed": [4]}}, {"episode_id": 2, "episode_seed": 1, "success": True}]
    path.with_suffix(".json").write_text(json.dumps({"episodes": entries}))
    run, warned = import_with_warnings(db, path.with_suffix(".json"))
    assert outcomes(db, "seed, terminated, success, success_once") == [(None, True, True, True), (4, True, False, True)]
    assert run[1]["observation.agent.qpos"].tolist() == [1, 2, 3] and run[0]["observation"].mask.all()
    assert (run[0].reset_info["env_states"], run[0]["info.env_states.cube"].tolist()) == ({"cube": 4}, [5, 6])
    assert run[0]["source_terminated"].all() and "does not list them: 'traj_0'" in warned
    db.delete(run)
    for text, message in ((json.dumps({"episodes": [{"episode_id": 3}]}), "traj_3.*partial"), ('{"epi', "cut short")):
        path.with_suffix(".json").write_text(text)
        with pytest.raises(rollbook.Error, match=message):
            db.import_(path)
    path.with_suffix(".json").unlink()
    run, warned = import_with_warnings(db, path)
    assert len(run) == 3 and "trajectory.rgb.json is missing" in warned and db.runs() == [run]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


def write_npz(path, **changes):
    arrays = {"obs": np.arange(14.0).reshape(7, 2), "acts": np.arange(5), "indices": [2], "terminal": [True, False]}
    np.savez_compressed(path, **arrays | changes)
    return path


@pytest.mark.parametrize("order", "CF")
def test_imitation_is_streamed_and_nothing_is_unpickled(db, tmp_path, monkeypatch, order):
    monkeypatch.setattr(imitation, "_READ_AHEAD_BYTES", 64)
    observations = np.asarray(np.arange(14.0).reshape(7, 2), order=order)
    with pytest.warns(rollbook.DataWarning, match="'infos' is left out"):
        run = db.import_(write_npz(tmp_path / "a.npz", obs=observations, infos=np.array([Trap()] * 5)))
    assert outcomes(db) == [(2, None, False, False, None), (3, None, False, False, None)]
    assert_same(run[1]["observation"], observations[3:])
    assert run.read("info.done").tolist() == [False, True, False, False, False]
    single = write_npz(tmp_path / "b.npz", obs=np.arange(6), indices=[], terminal=[True], rews=np.arange(5.0))
    assert [one.total_reward for one in db.import_(single)] == [10]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.array([Trap()] * 7)}, "'obs' is a pickle"),
        ({"obs": np.ones(5)}, "obs has 5 rows"),
        ({"indices": [9]}, "indices"),
    ],
)
def test_bad_npz_files(db, tmp_path, changes, message):
    with pytest.raises(rollbook.Error, match=message):
        db.import_(write_npz(tmp_path / "a.npz", **changes))


def d3rlpy_datasets(count=12):
    datasets = {
        "columns": ["observations", "actions", "rewards", "terminated"],
        "num_episodes": count,
        "version": "2.1",
    }
    for i in range(count):
        datasets |= {f"observations_{i}_0": np.full((2, 3), i), f"observations_{i}_1": np.ones((2, 1), np.float32)}
        datasets |= {f"actions_{i}": [[0], [1]], f"rewards_{i}": [[i], [0.5]], f"terminated_{i}": i % 2 == 0}
    return datasets


def test_d3rlpy_with_a_tuple_of_observations(db, tmp_path):
    run = db.import_(write_hdf5(tmp_path / "buffer.h5", d3rlpy_datasets()))
    assert outcomes(db) == [(2, i + 0.5, i % 2 == 0, i % 2 == 1, None) for i in range(12)]
    first, second = run[10]["observation"]
    assert first[:, 0].tolist() == [10, 10, None] and second.dtype == np.float32
    with pytest.raises(rollbook.Error, match=r"no observations_12.*partial"):
        db.import_(write_hdf5(tmp_path / "cut.h5", d3rlpy_datasets() | {"num_episodes": 13}))


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_a_pointer_or_half_a_file_is_refused(db, tmp_path, name):
    path = tmp_path / name
    write_npz(path) if name == "a.npz" else write_hdf5(path, {"data/demo_0/actions": np.ones(5000)})
    for data, message in ((path.read_bytes()[:-300], "cut short"), (b"version https://git-lfs.github.com", "Git LFS")):
        path.write_bytes(data)
        for source in (path, tmp_path):
            with pytest.raises(rollbook.Error, match=message):
                db.import_(source)
    assert not db.path.exists()
