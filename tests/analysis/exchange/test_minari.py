"""Import and export of Minari datasets, checked with Minari itself."""

import json
import shutil

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces

import rollbook
from rollbook.schema.errors import FileInUse
from support import LAPTOP, Counter, assert_same, python, real, write

pytestmark = pytest.mark.filterwarnings("ignore:`.*` is set to None")
ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


class Nested(Counter):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (40, 48, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2, 2), np.float64)]),
    )

    def observe(self):
        image = self.np_random.integers(0, 256, (40, 48, 3), np.uint8)
        return {"image": image, "pair": (np.int64(self.t), self.np_random.random((2, 2)))}

    def tell(self):
        return {"lives": np.int64(9 - self.t), "where": {"x": self.t / 3}}


def collect(env, storage, **options):
    collector = minari.DataCollector(env, record_infos=True, data_format=storage, **options)
    collector.action_space.seed(0)
    for seed in range(3):
        collector.reset(seed=seed)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    return collector.create_dataset("made/by-minari-v0", algorithm_name="random")


def assert_equal_datasets(got, want):
    assert (got.total_episodes, got.total_steps) == (want.total_episodes, want.total_steps)
    assert (got.observation_space, got.action_space) == (want.observation_space, want.action_space)
    for ours, theirs in zip(got, want, strict=True):
        if isinstance((theirs.infos or {}).get("where"), np.ndarray):  # From Arrow, Minari gives a dict for each row.
            theirs.infos["where"] = {"x": np.array([row["x"] for row in theirs.infos["where"]])}
        for name in ARRAYS:
            assert_same(*({} if (found := getattr(one, name)) is None else found for one in (ours, theirs)))


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("make", [lambda: gym.make("CartPole-v1"), Nested], ids=["cartpole", "nested, with JPEG"])
def test_a_round_trip_changes_nothing(db, root, storage, make):
    dataset = collect(make(), storage)
    run = db.import_("made/by-minari-v0")
    assert run.name == "made/by-minari-v0" and run.complete and [episode.seed for episode in run] == [0, 1, 2]
    for ours, theirs in zip(run, dataset, strict=True):
        assert_same(ours["observation"], theirs.observations)
        assert_same(ours["action"], theirs.actions)
        assert (ours.total_reward, ours.terminated) == (theirs.rewards.sum(), True)
        if make is Nested:
            assert ours["info.lives"].tolist() == [8, 7, 6] and ours.reset_info == {"lives": 9, "where": {"x": 0}}
    db.export(root / "back-v0", format="minari")
    back = minari.load_dataset("back-v0")
    assert_equal_datasets(back, dataset)
    assert back.spec.env_spec == dataset.spec.env_spec


def test_a_recording_loads_in_minari_and_what_is_left_out_is_listed(db, root):
    def policy(observation):
        return rollbook.Decision(int(observation[2] > 0), value=1.0)

    run = db.record("CartPole-v1", policy, episodes=4, seed=2**63, frames=1, constants={"c": np.ones(2)})
    with pytest.warns(rollbook.DataWarning, match=r"'frame'.*'constants\.c', 'value'"):
        db.export(root / "ours/cart-v0", format="minari", where="episode <> 1")
    dataset = minari.load_dataset("ours/cart-v0")
    assert "ours/cart-v0" in minari.list_local_datasets() and dataset.recover_environment().spec.id == "CartPole-v1"
    for theirs, ours in zip(dataset, [run[0], run[2], run[3]], strict=True):
        for name in ("observation", "action", "reward"):
            assert_same(getattr(theirs, f"{name}s"), ours[name])
    assert [one["seed"] for one in dataset.storage.get_episode_metadata(range(3))] == [2**63, 2**63 + 2, 2**63 + 3]


def test_images_are_exported_losslessly(db, root):
    run = db.record(Nested, "random", episodes=2, seed=0)
    db.export(root / "nested-v0", format="minari")
    assert_same(minari.load_dataset("nested-v0")[1].observations, run[1]["observation"])


def test_the_layout_from_before_metadata_json(db, root):
    dataset = collect(gym.make("CartPole-v1"), "hdf5")
    want, data = dataset[2].observations, root / "made/by-minari-v0/data"
    with h5py.File(data / "main_data.hdf5", "r+") as file:
        metadata = json.loads((data / "metadata.json").read_text())
        file.attrs.update({key: value for key, value in metadata.items() if isinstance(value, str | int)})
    (data / "metadata.json").unlink()
    run = db.import_(data.parent)
    assert run.provenance["env"] == "CartPole-v1"
    assert_same(run[2]["observation"], want)


@pytest.mark.parametrize(
    ("storage", "damaged_file", "message"),
    [
        ("hdf5", "main_data.hdf5", r"main_data\.hdf5 is cut short"),
        ("hdf5", "metadata.json", r"metadata\.json is cut short"),
        ("arrow", "2/part-0.arrow", "cut short or damaged"),
    ],
)
def test_a_truncated_dataset_leaves_no_run(db, root, storage, damaged_file, message):
    collect(gym.make("CartPole-v1"), storage)
    kept, path = write(db), root / "made/by-minari-v0/data" / damaged_file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(rollbook.Error, match=message):
        db.import_("made/by-minari-v0")
    assert db.runs() == [kept] and len(list(db.path.glob("runs/*"))) == 1


def test_only_a_dataset_is_ever_overwritten(db, root, tmp_path):
    write(db)
    db.export(root / "ours-v0", format="minari")
    with pytest.raises(rollbook.Error, match="overwrite"):
        db.export(root / "ours-v0", format="minari")
    db.export(root / "ours-v0", format="minari", overwrite=True)
    with pytest.raises(rollbook.Error, match="other files"):
        db.export(tmp_path, format="minari", overwrite=True)
    (root / "ours-v0/data/precious.csv").write_text("1")
    for _ in range(2):
        with pytest.raises(rollbook.Error, match="other files"):
            db.export(root / "ours-v0", format="minari", overwrite=True)
        (root / "ours-v0/data/main_data.hdf5").unlink(missing_ok=True)
    assert (root / "ours-v0/data/precious.csv").exists()


def test_a_dataset_stays_if_its_replacement_cannot_be_moved_in(db, root, monkeypatch):
    def refusing(source, target):
        if source.suffix == ".tmp":
            raise FileInUse(target)
        source.rename(target)

    write(db)
    db.export(root / "ours-v0", format="minari")
    write(db, "more")
    monkeypatch.setattr("rollbook.analysis.output_files.move", refusing)
    with pytest.raises(FileInUse):
        db.export(root / "ours-v0", format="minari", overwrite=True)
    assert [path.name for path in (root / "ours-v0").iterdir()] == ["data"] and len(minari.load_dataset("ours-v0")) == 1


def test_the_real_door_dataset(db, root, tmp_path):
    source = real("minari-door")
    script = f"sys.modules['minari'] = None; import rollbook; rollbook.open('lab').import_({str(source)!r})"
    python("-c", LAPTOP + script, cwd=tmp_path)
    query = "select count(*), sum(length), avg(total_reward), min(total_reward), max(total_reward) from episodes"
    assert db.sql(query + " where truncated").fetchall()[0] == pytest.approx(
        (25, 6729, 802.813, 234.866, 1504.953), abs=6e-4
    )
    run = db.run("D4RL/door/human-v2")
    assert (run[0].seed, run[10].seed) == (8186877464689992278, 18033906624504793780)
    assert db.sql("select count(*) from episodes where seed >= 9223372036854775808").fetchall()[0] == (12,)
    assert rollbook.analysis.summary(db.sql("from episodes"))["n"].to_pylist() == [25]
    assert rollbook.analysis.video(run[0], tmp_path / "door.mp4").stat().st_size
    assert rollbook.analysis.heatmap(run[0], column="action").axes
    assert rollbook.analysis.report(db, tmp_path / "report").exists()

    db.export(root / "back-v0", format="minari")
    shutil.copytree(source / "D4RL", root / "D4RL")
    back, original = minari.load_dataset("back-v0"), minari.load_dataset("D4RL/door/human-v2")
    assert_equal_datasets(back, original)
    for ours, theirs in zip(*(one.storage.get_episode_metadata(range(25)) for one in (back, original)), strict=True):
        assert_same(ours, theirs)


def test_reset_options_let_minari_start_each_episode_again(db, root, tmp_path):
    options = [{"low": 0.1, "high": 0.11}, None, {"low": -0.2, "high": np.float32(-0.19)}]
    db.record("CartPole-v1", "random", seed=0, reset_options=options, max_steps=2)
    db.export(root / "cartpole-v0", format="minari")
    dataset, env = minari.load_dataset("cartpole-v0"), gym.make("CartPole-v1")
    for episode, stated, given in zip(dataset, dataset.storage.get_episode_metadata(range(3)), options, strict=True):
        assert stated.get("options") == given
        assert_same(env.reset(seed=int(stated["seed"]), options=stated.get("options"))[0], episode.observations[0])
    with pytest.warns(rollbook.DataWarning, match="leaves out 'reset_options'"):
        db.export(tmp_path / "a.npz", format="npz")


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_a_copy_or_another_reward_gets_metadata_of_its_own(db, root):
    options = [{"low": low, "high": 0.04} for low in (0.01, 0.02, 0.03)]
    db.record("CartPole-v1", "random", seed=0, reset_options=options)
    run = db.import_(db.export(root / "first-v0", format="minari"))
    copy = db.copy([run[2], run[0]], name="cut", stop=4)
    db.add_columns(copy, lambda episode: {"r": np.full(len(episode), 0.5)}, name="half")
    for columns, total in ((None, 4), ({"reward": "derived.half.r"}, 2)):
        db.export(root / "cut-v0", format="minari", where="run = 'cut'", columns=columns, overwrite=True)
        stated = minari.load_dataset("cut-v0").storage.get_episode_metadata(range(2))
        assert [(one["options"]["low"], one["rewards_sum"]) for one in stated] == [(0.03, total), (0.01, total)]


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_a_cut_episode_ends_truncated_though_its_source_had_flags_on_other_steps(db, root):
    write(db, lengths=[5], observation=lambda n: np.zeros(n + 1))
    with h5py.File(db.export(root / "first-v0", format="minari") / "data/main_data.hdf5", "r+") as file:
        file["episode_0/truncations"][0] = True
    db.copy(db.import_("first-v0"), name="cut", stop=3)
    db.export(root / "cut-v0", format="minari", where="run = 'cut'")
    assert minari.load_dataset("cut-v0")[0].truncations.tolist() == [True, False, True]
