"""Drawing scenes: panels, cameras and commands, and what replaces frames."""

import os

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scene_envs import Changing, difference

import rollbook
from rollbook import analysis
from support import data_warnings, pictures_in, python, write

pytest.importorskip("mujoco")


@pytest.fixture
def run(db):
    return db.record(Changing, "random", episodes=2, seed=0, name="r")


def test_a_video_and_snapshots_show_the_scene_where_there_are_no_frames(run, tmp_path):
    for t, path in enumerate(analysis.snapshots(run[0], tmp_path / "stills", every=1)):
        assert np.array_equal(Image.open(path), analysis.draw(run[0], t))
    grid = analysis.video(run, tmp_path / "grid.mp4", panels=["frame", "reward"], start=1, stop=3)
    assert pictures_in(grid)[0] == 3


def test_the_commands_take_cameras(cli, run, tmp_path):
    words = "snapshots lab --episode 1 -o stills --start 2 --no-shadows --camera chase --camera"
    paths = cli(words, '{"azimuth": 10, "body": "pole"}').out.split()
    for path, camera in zip(paths, ("chase", {"azimuth": 10, "body": "pole"}), strict=True):
        assert np.array_equal(Image.open(path), analysis.draw(run[1], 2, camera=camera, shadows=False))
    assert not cli("video lab --episode 0 -o v.mp4 --camera track").err
    assert "Did you mean 'chase'" in cli("video lab --episode 0 -o w.mp4 --camera chose", fails=True).err
    cli("record lab Hopper-v5 --name plain --no-scene")
    assert "Record with --frames" in cli("video lab --run plain -o x.mp4").err


def test_a_camera_that_follows_keeps_its_body_in_the_middle(db):
    episode = write(db)[0]
    model = Changing().model
    model.geom("cart").rgba = 1, 0, 1, 1
    db.add_scene(episode, model, qpos=lambda _: [[x, 0] for x in (0, 1, 2, 50)])
    for camera in (None, "track", {"body": "cart", "elevation": -10}):
        red, green, blue = analysis.draw(episode, 3, camera=camera, size=(60, 60))[31, 30].tolist()
        assert red == pytest.approx(blue, abs=5) and red > 2 * green


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": 99}, "t must be"),
        ({"camera": 0}, "camera must be a name"),
        ({"camera": {"azimut": 1}}, "Did you mean 'azimuth'"),
        ({"camera": {"lookat": 1}}, "three numbers"),
        ({"camera": {"distance": "far"}}, "must be a number"),
        ({"camera": {"body": "card"}}, "Did you mean 'cart'"),
        ({"camera": {"body": "cart", "lookat": (0, 0, 0)}}, "either a point"),
        ({"size": (10**6, 10)}, "each side of size"),
    ],
)
def test_bad_input(run, options, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.draw(run[0], **{"t": 0} | options)


DRAW = """
import sys, rollbook
sys.modules["gymnasium"] = sys.modules["torch"] = None
print(rollbook.analysis.draw(rollbook.open("lab").run("r")[0], 0).shape, "mujoco" in sys.modules)
"""


def test_drawing_needs_no_display_gymnasium_or_torch(run, tmp_path, monkeypatch):
    for name in {"DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"} & os.environ.keys():
        monkeypatch.delenv(name)
    assert python("-c", DRAW, cwd=tmp_path).stdout == "(90, 120, 3) False\n"
    monkeypatch.setenv("MUJOCO_GL", "nothing")
    assert "Unset MUJOCO_GL" in python("-c", DRAW, cwd=tmp_path, check=False).stderr


def test_frames_from_another_camera_replace_the_old_ones_only_if_asked(db, tmp_path):
    env_id = "FrozenLake-v1"
    run = db.record(env_id, "random", seed=0, max_steps=2, frames=True, name="r")
    old, other = run[0]["frame"], {"desc": ["SFFF", "FHFH", "FFFH", "HHHG"]}
    with rollbook.open(tmp_path / "copy") as copy:
        copy.merge(db)
        with data_warnings("1 of the episodes keep the frames that they have. overwrite=True"):
            db.render(run, env_kwargs=other)
        assert np.array_equal(run[0]["frame"], old)
        db.render(run, env_kwargs=other, overwrite=True)
        (env := gym.make(env_id, render_mode="rgb_array", **other)).reset(seed=0)
        db.compact()
        db.merge(copy)
        copy.merge(db)
        assert [difference(lab.run("r")[0]["frame"][0], env.render()) for lab in (db, copy)] == [0, 0]
        assert difference(old[0], env.render()) > 0


def test_frames_under_same_step_autoreset_lack_only_the_last(db):
    envs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, render_mode="rgb_array")
    episode, plain = (db.record(env, "random", episodes=2, seed=0, frames=True)[1] for env in (envs, "CartPole-v1"))
    assert np.array_equal(episode["frame"][:-1], plain["frame"][:-1]) and episode["frame"].mask[-1].all()


IN_POOL = """
import multiprocessing, os, signal, rollbook
def shape(t):
    return rollbook.analysis.draw(rollbook.open("lab").run("r")[0], t).shape
os.setpgid(0, 0)
shape(0)
try:
    os.killpg(0, signal.SIGINT)
    signal.pause()
except KeyboardInterrupt:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map(shape, [1]), shape(2))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_drawing_after_ctrl_c_and_in_a_pool(run, tmp_path):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + IN_POOL
    assert python("-c", script, cwd=tmp_path).stdout == "(90, 120, 3) (90, 120, 3)\n"
