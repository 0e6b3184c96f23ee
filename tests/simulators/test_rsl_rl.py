"""The real rsl_rl, training and playing on a stand-in for Isaac Lab."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rollbook
from array_simulators import Robots, assert_robots_played

runners = pytest.importorskip("rsl_rl.runners")
TensorDict = pytest.importorskip("tensordict").TensorDict
LIMIT = 20


class ForRslRl:
    """As Isaac Lab's `RslRlVecEnvWrapper`."""

    num_actions, max_episode_length, device, cfg = 2, LIMIT, "cpu", SimpleNamespace()

    def __init__(self, count):
        self.env = self.unwrapped = Robots([LIMIT] * count)
        self.num_envs = count

    @property
    def episode_length_buf(self):
        return self.env.episode_length_buf

    @episode_length_buf.setter
    def episode_length_buf(self, clocks):
        self.env.episode_length_buf = clocks

    def get_observations(self):
        return TensorDict({"policy": self.env.state.clone()}, [self.num_envs])

    def reset(self):
        self.env.reset()
        return self.get_observations(), {}

    def step(self, actions):
        _, reward, _, late, extras = self.env.step(actions)
        final = TensorDict(extras["final_obs"], [self.num_envs])
        return self.get_observations(), reward, late.long(), {"time_outs": late, "final_obs": final}

    def close(self):
        pass


def runner_for(env, model):
    network = {"class_name": model, "hidden_dims": [8]} | ({"rnn_hidden_dim": 8} if model == "RNNModel" else {})
    config = {
        "num_steps_per_env": 24,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    return runners.OnPolicyRunner(env, config)


def test_the_episodes_that_training_starts_at_a_random_step_are_interrupted(db):
    torch.manual_seed(0)
    with contextlib.closing(db.wrap(ForRslRl(256))) as env:
        runner_for(env, "MLPModel").learn(2, init_at_random_ep_len=True)
    assert len(env.run) >= 256 and {episode.total_reward for episode in env.run} == {LIMIT}
    assert sum(episode.index < 256 for episode in env.run.interrupted) > 230  # Some clocks start at 0 by chance.
    assert sum(map(len, [*env.run, *env.run.interrupted])) == 256 * 48
    assert_robots_played(env.run[::16])


def test_a_recurrent_policy_starts_each_episode_with_no_memory(db):
    runner = runner_for(ForRslRl(8), "RNNModel")
    runner.learn(1)
    module = runner.get_inference_policy()
    in_groups = lambda batch: TensorDict(dict(batch), [8])  # noqa: E731
    run = db.record(ForRslRl(8), rollbook.TorchPolicy(module, output="action", preprocess=in_groups), episodes=24)
    assert_robots_played(run)
    for episode in run[8:]:
        np.testing.assert_allclose(episode["action"], run[episode.index % 8]["action"], atol=1e-6)
