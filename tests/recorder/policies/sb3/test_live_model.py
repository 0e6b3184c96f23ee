"""A model in memory, against its own `predict` in the wrappers that it trains in."""

import gymnasium as gym
import numpy as np
import pytest

import rollbook

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize  # noqa: E402


def pendulum():
    return DummyVecEnv([lambda: gym.make("Pendulum-v1")])


def trained(env, **options):
    return sb3.A2C("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}).learn(10, **options)


@pytest.mark.parametrize(
    "wrap", [lambda env: VecNormalize(VecFrameStack(env, 3)), lambda env: VecFrameStack(VecNormalize(env), 3)]
)
def test_the_normaliser_outside_or_inside_the_frame_stack(db, wrap):
    env = wrap(pendulum())
    model = trained(env)
    episode = db.record("Pendulum-v1", rollbook.load_sb3(model, saliency="gradient"), seed=3, max_steps=5)[0]
    assert episode["observation"].shape == (6, 3) and episode["mask"].shape == (5, 3)
    model.get_vec_normalize_env().training = False
    env.seed(3)
    seen = env.reset()
    for stored in episode["action"]:
        action = model.predict(seen, deterministic=True)[0]
        np.testing.assert_array_equal(stored, action[0])
        seen = env.step(action)[0]


def test_a_model_that_was_loaded_without_its_normaliser(tmp_path):
    trained(VecNormalize(pendulum())).save(tmp_path / "a.zip")
    model = sb3.A2C.load(tmp_path / "a.zip")
    with pytest.raises(rollbook.Error, match="trained under VecNormalize"):
        rollbook.load_sb3(model)
    assert "normalize=False" in repr(rollbook.load_sb3(model, normalize=False))


def test_the_callback_finds_mistakes_before_training(db):
    for env, message in (("Pendulum-v9", "no environment"), ("CartPole-v1", "trained for another environment")):
        with pytest.raises(rollbook.Error, match=message):
            trained(pendulum(), callback=rollbook.sb3_callback(db, env, name="a", every=10**6))
    callback = rollbook.sb3_callback(db, "Pendulum-v1", name="a", every=10, max_steps=2)
    model = trained(pendulum(), callback=callback)
    model.learn(10, callback=callback, reset_num_timesteps=False)
    with pytest.raises(rollbook.Error, match="up to step 20, and this training starts at 0"):
        model.learn(10, callback=callback)


def test_a_training_that_goes_on_from_an_earlier_step_keeps_the_later_points(db):
    options = {"name": "a", "every": 10, "max_steps": 2, "seed": 0}
    trained(pendulum(), callback=rollbook.sb3_callback(db, "Pendulum-v1", **options))
    before = db.run("a/10").read("action")
    model = sb3.A2C("MlpPolicy", pendulum(), seed=1, policy_kwargs={"net_arch": [4]})
    model.learn(20, callback=rollbook.sb3_callback(db, "Pendulum-v1", resume=True, **options))
    assert np.array_equal(db.run("a/10").read("action"), before) and db.run("a/20").complete
