"""The scenes of large packages, against their own pictures. `make simulators` and `make robots` each install some."""

import os
import subprocess
from functools import partial
from importlib.resources import files

import gymnasium as gym
import numpy as np
import pytest
from scene_envs import difference, own_picture, rendered, with_opengl

import rollbook
from rollbook import analysis

pytestmark = pytest.mark.filterwarnings("ignore:.*(final observation|are not drawn):rollbook.DataWarning")
META_WORLD = "metaworld:Meta-World/MT1"
TASKS = [
    *(f"gymnasium_robotics:{name}" for name in ("FetchPickAndPlace-v4", "HandManipulateBlock-v1", "HandReach-v3")),
    *(f"gymnasium_robotics:{name}" for name in ("PointMaze_UMaze-v3", "AntMaze_UMaze-v5", "AdroitHandDoor-v1")),
    *(f"{META_WORLD} {name}-v3" for name in ("door-open", "basketball", "assembly")),
    *(
        f"shimmy:dm_control/{name}-v0"
        for name in ("reacher-easy", "walker-walk", "quadruped-escape", "finger-turn_easy")
    ),
]


def maker(task):
    pytest.importorskip(task.partition(":")[0])
    env_id, _, name = task.partition(" ")
    options = {"env_name": name, "seed": 0, "camera_name": "corner"} if name else {}
    return partial(gym.make, env_id, render_mode="rgb_array", **options)


@pytest.mark.parametrize("task", TASKS)
def test_a_later_episode(db, tmp_path, task):
    """With ROLLBOOK_OTHER_PYTHON, that Python and its version of MuJoCo draw it too."""
    make = maker(task)
    if "quadruped" in task:  # Its reset needs OpenGL, to upload the terrain.
        with_opengl().submit(db.record, make, "random", episodes=2, seed=0, max_steps=10, name="r").result()
    else:
        run = db.record(make, "random", episodes=2, seed=0, max_steps=10, name="r")
        plain = db.record(make, "random", episodes=2, seed=0, max_steps=10, scene=False)
        np.testing.assert_equal(run.read("observation"), plain.read("observation"))
    episodes = db.run("r")[:]
    pictures = rendered(make, episodes, [0, 10])
    assert all(difference(analysis.draw(episodes[1], t), own) < 0.5 for t, own in zip((0, 10), pictures, strict=True))
    if other := os.environ.get("ROLLBOOK_OTHER_PYTHON"):
        script = "import numpy, rollbook; numpy.save('t', rollbook.analysis.draw(rollbook.open('lab').run('r')[1], 10))"
        subprocess.run([other, "-c", script], cwd=tmp_path, check=True)
        assert difference(np.load(tmp_path / "t.npy"), pictures[1]) < 0.5


def test_render_names_the_environment_that_changes_as_it_renders(db):
    run = db.record(make := maker(TASKS[0]), "random", seed=0, max_steps=10)
    with pytest.raises(rollbook.Error, match="changes its own physics when it renders"):
        with_opengl().submit(db.render, run, make).result()


@pytest.mark.parametrize("package", ["brax", "brax in Gym", "mujoco_playground"])
def test_simulators_in_jax(db, package):
    module = pytest.importorskip(package.split()[0])
    import jax

    if package == "mujoco_playground":
        task = module.registry.load("CheetahRun", config_overrides={"impl": "jax"})
        env, key = (
            module.wrapper.wrap_for_brax_training(task, episode_length=5),
            jax.random.split(jax.random.PRNGKey(0), 2),
        )
    else:
        from brax import envs
        from brax.envs.wrappers.gym import VectorGymWrapper

        env, key = envs.create("ant", episode_length=5, batch_size=2, backend="positional"), jax.random.PRNGKey(0)
    if package == "brax in Gym":
        recorded, key = VectorGymWrapper(env), jax.random.split(key)[1]
    run = db.record(recorded if package == "brax in Gym" else env, "random", episodes=4, seed=0, num_envs=2)
    state, step = jax.jit(env.reset)(key), jax.jit(env.step)
    for actions in np.stack([np.concatenate([run[row]["action"], run[row + 2]["action"]]) for row in (0, 1)], 1)[:9]:
        state = step(state, actions)
    np.testing.assert_allclose(state.obs[1], run[3]["observation"][4], atol=1e-3)
    model, qpos = (
        (task.mj_model, state.data.qpos) if hasattr(state, "data") else (env.sys.mj_model, state.pipeline_state.q)
    )
    picture = with_opengl().submit(own_picture, model, np.asarray(qpos[1])).result()
    assert difference(analysis.draw(run[3], 4, size=(320, 240)), picture) < 0.5
    with pytest.raises(rollbook.Error, match="overwrites the final one"):
        analysis.draw(run[3], 5)


def test_envpool(db):
    envpool, mujoco = pytest.importorskip("envpool"), pytest.importorskip("mujoco")
    pool = envpool.make_gymnasium("Hopper-v4", num_envs=2, exclude_current_positions_from_observation=False)
    run, path = db.record(pool, "random", episodes=4), files("gymnasium") / "envs/mujoco/assets/hopper.xml"
    db.add_scene(run, path, qpos=lambda episode: episode["observation"][:, :6])
    picture = with_opengl().submit(own_picture, mujoco.MjModel.from_xml_path(str(path)), run[3]["observation"][-1, :6])
    assert difference(analysis.draw(run[3], -1, camera={}, size=(320, 240)), picture.result()) < 0.5
