"""Scenes as they are recorded, against the simulator's own pictures."""

import contextlib
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from scene_envs import MODEL, Changing, Rebuilt, assert_drawn_as_rendered, difference

import rollbook
from array_simulators import Robots
from rollbook import analysis
from support import Counter, assert_same_runs, data_warnings, plain_reader

mujoco = pytest.importorskip("mujoco")


def with_scene(db, run):
    return [row[0] for row in db.sql("select has_scene from episodes order by episode", runs=run).fetchall()]


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5", "Reacher-v5", "Pusher-v5"])
def test_gymnasiums_tasks(db, name):
    make = partial(gym.make, name, render_mode="rgb_array", width=160, height=120)
    run = db.record(make, "random", episodes=2, seed=0, max_steps=8)
    assert_drawn_as_rendered(make, run[:], [0, len(run[1])])
    plain = db.record(make, "random", episodes=2, seed=0, max_steps=8, scene=False)
    assert_same_runs(run, plain)
    assert (with_scene(db, run), with_scene(db, plain)) == ([True] * 2, [False] * 2)
    digests = [
        plain_reader()["counted_episodes"](plain_reader()["read_files"](db.path / "runs" / one.id))[1][0]["digest"]
        for one in (run, plain)
    ]
    assert digests[0] == digests[1]


@pytest.mark.parametrize("camera", [None, "above", "aimed", "chase", "riding"])
def test_what_changes_at_a_reset_or_a_step_from_each_kind_of_camera(db, camera):
    run = db.record(Changing, "random", episodes=2, seed=0)
    assert_drawn_as_rendered(partial(Changing, camera), run[:], camera=camera)
    own = db.record(partial(Changing, camera), "random", seed=1)[0]
    assert difference(analysis.draw(own, -1), analysis.draw(run[1], len(own), camera=camera)) == 0


def test_wrap_branch_sweep_and_workers(db, tmp_path):
    parent = db.record(Changing, "random", episodes=3, seed=0, workers=2)[2]
    with contextlib.closing(db.wrap(Changing())) as env:
        env.reset(seed=2)
        for action in parent["action"]:
            env.step(action)
    (tmp_path / "agent1.pt").touch()
    [swept] = db.sweep(Changing, lambda path: "random", tmp_path / "agent{step}.pt", name="s", seed=2)
    for episode in (parent, env.run[0], swept[0], db.branch(parent, 1, "random", env=Changing, seed=9)[0]):
        assert_drawn_as_rendered(Changing, [episode], [0, len(episode)])
    assert with_scene(db, db.branch(parent, 1, "random", env=Changing, scene=False)) == [False]


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_gymnasiums_vectors(db, kind, mode):
    is_async = kind is gym.vector.AsyncVectorEnv
    with contextlib.closing(kind([Changing] * 2, autoreset_mode=mode)) as envs:
        run = db.record(envs, "random", episodes=4, seed=0, scene=is_async or None)
        assert not is_async or with_scene(db, db.record(envs, "random")) == [False]
    loses_final = is_async and mode is gym.vector.AutoresetMode.SAME_STEP
    assert_drawn_as_rendered(Changing, [run[1], run[3]], range(len(run[3]) + 1 - loses_final))
    if loses_final:
        with pytest.raises(rollbook.Error, match="overwrites the final one"):
            analysis.draw(run[3], -1)


def test_a_wrapped_vector_of_stable_baselines3(db):
    vectors = pytest.importorskip("stable_baselines3.common.vec_env")
    with contextlib.closing(db.wrap(vectors.DummyVecEnv([Changing] * 2), subset=1)) as env:
        env.seed(0)
        env.reset()
        for _ in range(10):
            env.step(np.ones((2, 1), np.float32))
    first, second = env.run[:2]
    assert_drawn_as_rendered(Changing, [SimpleEpisode(first, 0), second])


class SimpleEpisode(dict):
    def __init__(self, episode, seed):
        super().__init__(action=episode["action"])
        self.seed = seed


class Mjlab(Robots):
    """As mjlab: one model, arrays with a row for each world, and colours that are randomised for each."""

    def __init__(self, count, device):
        super().__init__([3] * count, device)
        model = mujoco.MjModel.from_xml_string(MODEL)
        colors = torch.tensor(model.geom_rgba).repeat(count, 1, 1)
        colors[1::2, model.geom("cart").id] = torch.tensor([0.0, 0, 1, 1])
        empty = torch.zeros(count, 0, device=device)
        data = SimpleNamespace(qpos=self.state[:, 1:], mocap_pos=empty, mocap_quat=empty)
        own = SimpleNamespace(geom_rgba=colors.to(device), geom_friction=None)
        self.sim = SimpleNamespace(mj_model=model, model=own, data=data, expanded_fields={"geom_rgba", "geom_friction"})


def test_an_array_simulator_stores_its_first_64_rows(db, device):
    run = db.record(Mjlab(70, device), "random", episodes=140, seed=0)
    assert with_scene(db, run) == ([True] * 64 + [False] * 6) * 2
    assert with_scene(db, db.record(Mjlab(70, device), "random", episodes=70, scene=True)) == [True] * 70
    for episode, color in ((run[70], ".5 .5 .5 1"), (run[71], "0 0 1 1")):
        drawn = [analysis.draw(episode, t, camera="above", size=(120, 90)) for t in range(3)]
        model = mujoco.MjModel.from_xml_string(MODEL.replace('name="cart" type', f'name="cart" rgba="{color}" type'))
        db.add_scene(episode, model, qpos=lambda one: one["observation.policy"][:, 1:], overwrite=True)
        assert all(
            difference(drawn[t], analysis.draw(episode, t, camera="above", size=(120, 90))) == 0 for t in range(3)
        )
        assert difference(drawn[0], drawn[1]) > 0.5


def test_a_scene_reserves_no_name(db):
    episode = db.record(Changing, lambda seen: rollbook.Decision(np.zeros(1, np.float32), scene=7), seed=0)[0]
    assert set(episode["scene"]) == {7} and episode.columns == ["observation", "action", "reward", "info", "scene"]
    assert db.sql("select distinct scene from steps").fetchall() == [(7,)] and analysis.draw(episode, 0).shape == (
        90,
        120,
        3,
    )


def test_a_scene_that_cannot_be_read_stops_only_those_who_asked_for_it(db):
    def broken():
        (env := Changing()).model.stat.extent = np.nan
        return env

    with data_warnings("scene of Changing cannot be read") as found:
        run = db.record(broken, "random", episodes=2, seed=0)
    assert len(found) == 1 and with_scene(db, run) == [False] * 2
    with pytest.raises(rollbook.Error, match=r"cannot be read \(its extent is out of range\)"):
        db.record(broken, "random", scene=True)
    for call in (partial(db.record, Counter, "random"), partial(db.wrap, gym.make_vec("CartPole-v1", 2))):
        with pytest.raises(rollbook.Error, match="shows no MuJoCo model"):
            call(scene=True)
    assert db.runs() == [run]


def test_what_is_not_rigid_is_named_as_it_is_drawn(db):
    xml = MODEL.replace(
        "<actuator>", '<tendon><spatial><site site="goal"/><site site="tip"/></spatial></tendon><actuator>'
    )
    run = db.record(
        partial(Changing, xml=xml.replace('<joint name="tilt"', '<site name="tip"/><joint name="tilt"')), "random"
    )
    with data_warnings("tendons are not drawn"):
        analysis.draw(run[0], 0)


@pytest.mark.parametrize("change", [("mat_texid", (0, 1), 2), ("geom_type", 2, 4), ("geom_group", 3, 0)])
def test_other_textures_and_shapes_from_one_reset_to_the_next(db, change):
    make = partial(Rebuilt, *change)
    run = db.record(make, "random", episodes=2, seed=0)
    for count in (1, 2):
        assert_drawn_as_rendered(make, run[:count], [0])
