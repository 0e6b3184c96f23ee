"""sb3-contrib's algorithms, live models, saliency and the training callback, against Stable-Baselines3 itself."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollbook
from support import assert_same, plain_loop, real

contrib = pytest.importorskip("sb3_contrib")

import stable_baselines3 as sb3  # noqa: E402
import torch  # noqa: E402
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiDiscrete  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize  # noqa: E402

OFF_POLICY = {"buffer_size": 100, "learning_starts": 10, "batch_size": 4}
ON_POLICY = {"n_steps": 8, "batch_size": 8}
OPTIONS = {"ARS": {"n_delta": 2, "zero_policy": False}}
OPTIONS |= dict.fromkeys(("QRDQN", "TQC", "CrossQ", "SAC", "DQN"), OFF_POLICY)


def trained(algorithm, env, steps=16, callback=None, **policy_kwargs):
    model_class = getattr(contrib, algorithm, None) or getattr(sb3, algorithm)
    policy = "MlpLstmPolicy" if algorithm == "RecurrentPPO" else "MlpPolicy"
    policy_kwargs = {"net_arch": [6]} | policy_kwargs
    model = model_class(
        policy, env, seed=0, device="cpu", policy_kwargs=policy_kwargs, **OPTIONS.get(algorithm, ON_POLICY)
    )
    return model.learn(steps, callback=callback)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "policy_kwargs", "outputs"),
    [
        ("QRDQN", "CartPole-v1", {"n_quantiles": 5}, {"q_values": (2,), "quantiles": (5, 2)}),
        ("TQC", "Pendulum-v1", {"n_quantiles": 5}, {"mean": (1,), "value": (), "quantiles": (2, 5)}),
        ("CrossQ", "Pendulum-v1", {}, {"mean": (1,), "value": ()}),
        ("TRPO", "CartPole-v1", {}, {"probs": (2,), "value": ()}),
        ("ARS", "CartPole-v1", {}, {"scores": (2,)}),
        ("RecurrentPPO", "CartPole-v1", {"lstm_hidden_size": 5, "n_lstm_layers": 2}, {"probs": (2,), "value": ()}),
        ("RecurrentPPO", "Pendulum-v1", {"lstm_hidden_size": 5, "enable_critic_lstm": False}, {"std": (1,)}),
    ],
)
def test_it_acts_as_predict_does(db, tmp_path, algorithm, env_id, policy_kwargs, outputs):
    model = trained(algorithm, env_id, **policy_kwargs)
    model.save(tmp_path / "agent.zip")
    run = db.record(env_id, rollbook.load_sb3(tmp_path / "agent.zip"), episodes=2, seed=3, max_steps=12)
    for episode in run:
        state = None

        def act(observation):
            nonlocal state
            action, state = model.predict(observation, state, deterministic=True)
            return action

        assert_same(episode["action"], plain_loop(gym.make(env_id), act, episode.seed, max_steps=12)["action"])
        assert {name: episode[name].shape[1:] for name in outputs} == outputs
    if "quantiles" in outputs:
        stored, axes = ("q_values", 1) if algorithm == "QRDQN" else ("value", (1, 2))
        np.testing.assert_allclose(run.read(stored), run.read("quantiles").mean(axis=axes), atol=1e-6)
    together = db.record(env_id, rollbook.load_sb3(model), episodes=2, seed=3, max_steps=12, num_envs=2)
    for name in ("action", *outputs):
        np.testing.assert_allclose(together.read(name), run.read(name), atol=1e-5)


@pytest.mark.parametrize(
    "make", [lambda: InvalidActionEnvDiscrete(6, 10, 4), lambda: InvalidActionEnvMultiDiscrete([4, 3], 10, 1)]
)
def test_maskable_ppo_gets_the_environments_masks(db, make):
    model = trained("MaskablePPO", make())
    episode = db.record(make, rollbook.load_sb3(model), seed=0)[0]
    masks = episode["action_mask"].astype(bool)
    assert not masks.all()
    want = model.predict(episode["observation"][:-1], action_masks=masks, deterministic=True)[0]
    assert_same(episode["action"], want)
    sampled = db.record(make, rollbook.load_sb3(model, deterministic=False), seed=0)[0]
    positions = sampled["action"].reshape(10, -1) + np.array([0, 4])[: sampled["action"][0].size]
    assert np.take_along_axis(sampled["action_mask"], positions, axis=1).all()


def test_maskable_ppo_gets_the_masks_in_a_branch_of_another_policy(db):
    class Masked(gym.Env):
        observation_space = action_space = spaces.Discrete(6)

        def reset(self, **_):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, {}

        def action_masks(self):
            return np.arange(6) == 4

    parent = db.record(Masked, lambda observation: 0, max_steps=3)[0]
    policy = rollbook.load_sb3(trained("MaskablePPO", Masked()))
    [first] = db.branch(parent, 1, policy, env=Masked)
    assert first["action"].tolist() == db.branch(first, 1, policy, env=Masked)[0]["action"].tolist() == [0, 4, 4]


def test_maskable_ppo_without_masks_is_refused(db):
    model = trained("MaskablePPO", InvalidActionEnvDiscrete(2, 3, 0))

    class Unmasked(gym.Env):
        observation_space = action_space = spaces.Discrete(2)

        def reset(self, **_):
            return 0, {}

        def step(self, action):
            return 0, 0.0, True, False, {}

    with pytest.raises(rollbook.Error, match="no action mask"):
        db.record(Unmasked, rollbook.load_sb3(model))


@pytest.mark.parametrize(
    ("path", "env_id", "mean", "tolerance"),
    [
        ("sb3-qrdqn-cartpole/CartPole-v1.zip", "CartPole-v1", 500, 0),
        ("sb3-tqc-pendulum/Pendulum-v1.zip", "Pendulum-v1", -140.2, 0.1),
        ("sb3-ars-mountaincar/MountainCarContinuous-v0.zip", "MountainCarContinuous-v0", 96.67, 0.01),
        ("sb3-trpo-acrobot/Acrobot-v1.zip", "Acrobot-v1", -93.6, 0.1),
        ("sb3-a2c-reacher/ReacherBulletEnv-v0.zip", "pybullet_envs_gymnasium:ReacherBulletEnv-v0", 12.0, 0.5),
    ],
)
def test_published_zoo_agents_in_one_call(db, path, env_id, mean, tolerance):
    run = db.record(env_id, rollbook.load_sb3(real(path)), episodes=20, seed=0, num_envs=20)
    assert np.mean([episode.total_reward for episode in run]) == pytest.approx(mean, abs=tolerance)


def normalised_and_stacked(env_id="Pendulum-v1"):
    return VecFrameStack(VecNormalize(make_vec_env(env_id, seed=0)), 3)


def test_a_live_model_brings_its_statistics_and_frame_stack(db):
    model = trained("PPO", normalised_and_stacked())
    episode = db.record("Pendulum-v1", rollbook.load_sb3(model), seed=7, max_steps=5)[0]
    model.get_vec_normalize_env().training = False
    model.env.seed(7)
    seen = model.env.reset()
    for stored in episode["action"]:
        action = model.predict(seen, deterministic=True)[0]
        assert_same(stored, action[0])
        seen = model.env.step(action)[0]
    assert episode.run.provenance["checkpoint"] is None


@pytest.mark.parametrize("method", ["gradient", "occlusion"])
def test_saliency_is_over_the_stored_observation(db, method):
    """With no hidden layer, the lead of one action is linear in the newest frame, with known weights."""
    model = trained("PPO", normalised_and_stacked("CartPole-v1"), net_arch=[])
    episode = db.record("CartPole-v1", rollbook.load_sb3(model, saliency=method), seed=0, max_steps=4)[0]
    weights = model.policy.action_net.weight.detach().numpy()[:, -4:]
    want = np.abs(weights[0] - weights[1]) / np.sqrt(model.get_vec_normalize_env().obs_rms.var + 1e-8)
    want = want * (np.abs(episode["observation"][:-1]) if method == "occlusion" else np.ones((4, 1)))
    np.testing.assert_allclose(episode["mask"], want / want.max(axis=1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "env_id"), [("RecurrentPPO", "CartPole-v1"), ("SAC", "Pendulum-v1"), ("QRDQN", "CartPole-v1")]
)
@pytest.mark.parametrize("method", ["gradient", "occlusion"])
def test_saliency_changes_no_decision(db, algorithm, env_id, method):
    model = trained(algorithm, env_id, steps=8)
    plain, masked = (
        db.record(env_id, rollbook.load_sb3(model, deterministic=False, saliency=saliency), seed=0, max_steps=5)[0]
        for saliency in (None, method)
    )
    for column in plain.columns:
        assert_same(masked[column], plain[column])
    assert masked["mask"].shape == masked["observation"][:-1].shape and (masked["mask"].max(axis=1) == 1).all()


def test_saliency_of_stacked_images_has_the_images_shape(db):
    from stable_baselines3.common.envs import FakeImageEnv

    def make():
        return FakeImageEnv(screen_height=36, screen_width=40)

    env = VecFrameStack(make_vec_env(make), 2)
    model = sb3.A2C("CnnPolicy", env, seed=0, policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}})
    episode = db.record(make, rollbook.load_sb3(model, saliency="gradient"), seed=0, max_steps=2)[0]
    # The first convolution's stride of 4 and the second's of 2 never reach the last four columns.
    assert (
        episode["mask"].shape == (2, 36, 40)
        and episode["mask"][:, :, :36].any()
        and not episode["mask"][:, :, 36:].any()
    )


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_the_callback_leaves_training_as_it_was(db, algorithm):
    callback = rollbook.sb3_callback(
        db, "Pendulum-v1", name="a", every=10, episodes=2, max_steps=4, deterministic=False
    )
    alone, watched = (
        trained(algorithm, VecNormalize(make_vec_env("Pendulum-v1", seed=0)), 24, each).policy
        for each in (None, callback)
    )
    assert all(map(torch.equal, alone.state_dict().values(), watched.state_dict().values()))
    points = db.sql("select run, sweep, checkpoint_step, episodes from runs order by run").fetchall()
    assert points == [("a/10", "a", 10, 2), ("a/20", "a", 20, 2)]
    assert db.sql("select count(distinct seed) from episodes").fetchall() == [(2,)]


def test_the_callback_refuses_mistakes_before_training(db):
    with pytest.raises(rollbook.Error, match=r"no option 'episode'\. Did you mean 'episodes'"):
        rollbook.sb3_callback(db, "CartPole-v1", name="a", every=5, episode=2)
    env = gym.make("CartPole-v1")
    with pytest.raises(rollbook.Error, match="the environment that the model trains in"):
        trained("PPO", env, callback=rollbook.sb3_callback(db, env, name="a", every=5))
