"""Scenes that are added to stored episodes."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pytest
from scene_envs import MODEL, difference, rendered

import rollbook
from rollbook import analysis
from support import data_warnings, pictures_in, plain_reader, write

mujoco = pytest.importorskip("mujoco")
HOPPER = Path(gym.__file__).parent / "envs/mujoco/assets/hopper.xml"
SMALL = {"size": (120, 90), "shadows": False}


@pytest.fixture
def model():
    return mujoco.MjModel.from_xml_string(MODEL)


def sliding(episode):
    return np.column_stack([np.linspace(0, 1, len(episode) + 1), np.linspace(0, 2, len(episode) + 1)])


def test_an_import_that_holds_qpos(db, tmp_path):
    options = {"exclude_current_positions_from_observation": False, "width": 160, "height": 120, "camera_name": "track"}
    make = partial(gym.make, "Hopper-v5", render_mode="rgb_array", **options)
    recorded = db.record(make, "random", seed=0, max_steps=8, scene=False)
    with data_warnings():
        run = db.import_(db.export(tmp_path / "hopper.h5", format="d4rl"), name="imported")
    db.add_scene(run, HOPPER, qpos=lambda episode: episode["observation"][:, :6])
    for t, picture in zip((0, 8), rendered(make, recorded[:], (0, 8)), strict=True):
        assert difference(analysis.draw(run[0], t, size=(160, 120)), picture) < 0.5


def test_poses_of_some_bodies_equal_their_joint_positions(db, model):
    by_joints, by_poses = write(db, "joints")[0], write(db, "poses")[0]
    db.add_scene(by_joints, model, qpos=lambda episode: sliding(episode) * [1, 0])
    db.add_scene(
        by_poses,
        model,
        poses=lambda episode: [[[x, 0, 0.4, 1, 0, 0, 0]] for x in sliding(episode)[:, 0]],
        bodies=["cart"],
    )
    for t in range(4):
        assert difference(analysis.draw(by_joints, t, **SMALL), analysis.draw(by_poses, t, **SMALL)) == 0


def test_pybullets_links_on_its_urdf(db):
    bullet, data = pytest.importorskip("pybullet"), pytest.importorskip("pybullet_data")
    urdf, client = Path(data.getDataPath()) / "franka_panda/panda.urdf", bullet.connect(bullet.DIRECT)
    robot = bullet.loadURDF(str(urdf), useFixedBase=True)
    links, poses, seen = range(bullet.getNumJoints(robot)), [], []
    camera = (
        bullet.computeViewMatrix([0, -2, 0.5], [0, 0, 0.5], [0, 0, 1]),
        bullet.computeProjectionMatrixFOV(45, 4 / 3, 0.1, 9),
    )
    for angle in (0.3, 1.2):
        for joint in range(7):
            bullet.resetJointState(robot, joint, angle * (-1) ** (joint // 3))
        states = bullet.getLinkStates(robot, links, computeForwardKinematics=True)
        poses.append([[*state[4], state[5][3], *state[5][:3]] for state in states])
        seen.append(np.reshape(bullet.getCameraImage(240, 180, *camera)[4], (180, 240)) >= 0)
    names = [bullet.getJointInfo(robot, link)[12].decode() for link in links]
    bullet.disconnect(client)
    episode = write(db, lengths=[1])[0]
    db.add_scene(episode, urdf, poses=lambda _: poses, bodies=names)
    for t, theirs in enumerate(seen):
        view = {"azimuth": 90, "elevation": 0, "distance": 2}
        drawn, sky = (
            analysis.draw(episode, t, camera=view | {"lookat": (x, 0, 0.5)}, size=(240, 180), shadows=False)
            for x in (0, 9)
        )
        ours = np.abs(drawn.astype(int) - sky).max(axis=2) > 2
        assert (ours & theirs).sum() / (ours | theirs).sum() > 0.85


def test_a_final_state_that_is_unknown_is_absent(db, model, tmp_path):
    episode = write(db, qpos=lambda n: np.ones((n, 2)))[0]
    db.add_scene(episode, model, qpos="qpos")
    with pytest.raises(rollbook.Error, match="no scene at t=3"):
        analysis.draw(episode, 3)
    assert pictures_in(analysis.video(episode, tmp_path / "v.mp4", panels=analysis.View(**SMALL)))[0] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either qpos"),
        ({"qpos": "reward"}, r"has the shape \(3,\), and the model needs \(4, 2\)"),
        ({"qpos": np.ones((4, 2))}, "a column's name, or a function"),
        ({"qpos": "qpoz"}, "no column 'qpoz'"),
        ({"qpos": lambda _: np.full((4, 2), np.nan)}, "not finite on step 0"),
        ({"qpos": lambda _: {"a": 1}}, "not an array of numbers"),
        ({"poses": lambda _: np.ones((4, 2, 7))}, "unit quaternion"),
        ({"poses": "x", "bodies": ["carts"]}, "Did you mean 'cart'"),
        ({"poses": "x", "bodies": ["cart", "cart"]}, "each body once"),
        ({"qpos": sliding, "model": "nowhere.xml"}, "nowhere.xml cannot be loaded"),
        ({"qpos": sliding, "model": __file__}, "cannot be loaded"),
    ],
)
def test_bad_input_stores_nothing(db, model, options, message):
    run = write(db)
    with pytest.raises(rollbook.Error, match=message):
        db.add_scene(run, **{"model": model} | options)
    assert sorted(path.name[:3] for path in db.path.glob("runs/*/*.h5")) == ["epi", "run"]


def test_a_replaced_scene_stays_replaced(db, model, tmp_path):
    run = write(db, lengths=[3, 3])
    db.add_scene(run, model, qpos=sliding)
    with rollbook.open(tmp_path / "copy") as copy:
        copy.merge(db)
        old = analysis.draw(run[0], 3, **SMALL)
        with data_warnings("2 of the episodes keep the scenes"):
            db.add_scene(run, HOPPER, qpos=lambda _: np.ones((4, 6)))
        assert difference(analysis.draw(run[0], 3, **SMALL), old) == 0
        db.add_scene(run[0], HOPPER, qpos=lambda _: np.ones((4, 6)), overwrite=True)
        new = analysis.draw(run[0], 3, **SMALL)
        assert difference(new, old) > 5
        for change in (copy.compact, db.compact, partial(db.merge, copy), partial(copy.merge, db), copy.compact):
            change()
        for lab in (db, copy):
            assert [
                difference(analysis.draw(one, 3, **SMALL), want)
                for one, want in zip(lab.run("run"), (new, old), strict=True)
            ] == [0, 0]
    scenes = plain_reader()["read_scenes"](db.path / "runs" / run.id)
    assert [scenes[number][3]["body_names"][0] for number in (0, 1)] == ["torso", "cart"]
    np.testing.assert_allclose(scenes[1][3]["poses"][0], [1, 0, 0.4, 1, 0, 0, 0], atol=1e-6)


def test_an_info_is_the_state_after_its_step(db, model):
    qpos, ended = np.column_stack([np.arange(4) / 2, np.zeros(4)]), {"terminated": True, "truncated": False}
    with db.writer() as writer:
        for first in ({"qpos": qpos[0]}, None):
            writer.add_episode(qpos, np.zeros(3), np.ones(3), info={"qpos": qpos[1:]}, reset_info=first, **ended)
    db.add_scene(writer.run[0], model, qpos="info.qpos")
    rows = plain_reader()["read_scenes"](db.path / "runs" / writer.run.id)[0]
    assert [row["poses"][0, 0] for row in rows] == [0, 0.5, 1, 1.5]
    with pytest.raises(rollbook.Error, match="the reset's info lacks the first"):
        db.add_scene(writer.run[1], model, qpos="info.qpos")


@pytest.mark.parametrize("name", ["racecar/racecar", "r2d2", "plane", "laikago/laikago_toes"])
def test_the_default_camera_shows_a_urdfs_robot(db, name):
    urdf, episode = Path(pytest.importorskip("pybullet_data").getDataPath()) / f"{name}.urdf", write(db)[0]
    base = ElementTree.parse(urdf).find("link").get("name")
    db.add_scene(episode, urdf, poses=lambda _: [[[20, 0, 0, 1, 0, 0, 0]]] * 4, bodies=[base])
    sky = analysis.draw(episode, 0, camera={"lookat": (0, 0, 999), "elevation": -20}, **SMALL)
    assert 0.02 < (np.abs(analysis.draw(episode, 0, **SMALL).astype(int) - sky).max(axis=2) > 2).mean() < 0.9
