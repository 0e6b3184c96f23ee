"""Policies with a memory of their own, and a `reset` that clears it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollbook
from array_simulators import Robots
from reference_envs import Together
from support import Counter


class Queue:
    def __init__(self):
        self.queue = []

    def reset(self):
        self.queue = []

    def __call__(self, observation):
        self.queue = self.queue or [0, 1, 2, 0]
        return self.queue.pop(0)

    def act(self, observation):
        return self(observation)


def actions(run, column="action"):
    return [episode[column].tolist() for episode in run]


@pytest.mark.parametrize("make", [Queue, lambda: Queue().act, lambda: partial(Queue().act)])
@pytest.mark.parametrize("workers", [1, 2])
def test_reset_is_called_before_each_episode(db, make, workers):
    assert actions(db.record(Counter, make(), episodes=3, workers=workers)) == [[0, 1, 2]] * 3


def test_also_in_derive_and_branch(db):
    run = db.derive(db.record(Counter, "random", episodes=3), Queue(), name="queue")
    assert actions(run, "derived.queue.action") == [[0, 1, 2]] * 3
    with pytest.warns(rollbook.DataWarning, match="all the same"):
        assert actions(db.branch(run[0], 0, Queue(), env=Counter, episodes=3)) == [[0, 1, 2]] * 3


def test_a_lambda_opts_out(db):
    queue = Queue()
    assert actions(db.record(Counter, lambda seen: queue(seen), episodes=2)) == [[0, 1, 2], [0, 0, 1]]


def test_an_environments_reset_is_never_the_policys(db):
    class Expert(Counter):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)

        def advice(self, observation):
            return 1

    db.record(env := Expert(), env.advice, episodes=3)
    assert env.resets == 3


class Clock(torch.nn.Module):
    """As rsl_rl's recurrent modules: a row of state for each environment. It acts with its count of steps."""

    def __init__(self):
        super().__init__()
        self.gain, self.count, self.masks = torch.nn.Parameter(torch.ones(2) / 64), None, []

    def reset(self, dones=None):
        self.masks.append((dones.dtype, dones.device == self.gain.device, torch.is_grad_enabled()))
        if self.count is not None:
            self.count *= ~dones

    def forward(self, batch):
        rows = batch["policy"] if isinstance(batch, dict) else batch
        self.count = (torch.zeros_like(rows[:, 0]) if self.count is None else self.count) + 1
        return self.count[:, None] * self.gain


class Pushed(Counter):
    action_space = gym.spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("kind", ["plain", "vector", "simulator"])
def test_a_mask_names_the_rows_that_start(db, kind, device):
    makers = [partial(Pushed, steps) for steps in (2, 3, 5)]
    env = {
        "plain": partial(Pushed, lambda seed: 2 + seed % 4),
        "vector": gym.vector.SyncVectorEnv(makers),
        "simulator": Robots([2, 3, 5], device),
    }[kind]
    module = Clock().to(device)
    run = db.record(env, rollbook.TorchPolicy(module, output="action"), episodes=10, num_envs=3, seed=0)
    assert len(run) == 10 and set(module.masks) == {(torch.bool, True, False)}
    for episode in run:
        assert (episode["action"][:, 0] * 64).tolist() == list(range(1, len(episode) + 1))


def test_a_batched_object_gets_a_numpy_mask(db):
    class Steps:
        count = np.zeros(2, int)

        def reset(self, mask):
            self.count = np.where(mask, 0, self.count)

        def __call__(self, observations):
            self.count = self.count + 1
            return self.count % 3

    run = db.record(partial(Counter, lambda seed: 1 + seed), rollbook.batched(Steps()), episodes=4, num_envs=2, seed=0)
    assert actions(run) == [[1], [1, 2], [1, 2, 0], [1, 2, 0, 1]]


class Demanding(Queue):
    def reset(self, goal):
        pass


@pytest.mark.parametrize(
    ("env", "policy", "options", "message"),
    [
        (Counter, Queue(), {"num_envs": 2}, r"workers=.*context\.memory"),
        (Counter, Demanding(), {}, "cannot give it 'goal'"),
        (Pushed, rollbook.TorchPolicy(Clock(), output="action", saliency="gradient"), {}, "Leave saliency out"),
        (Together, Queue(), {}, "several agents would share"),
    ],
)
def test_a_memory_that_cannot_be_cleared_is_refused(db, env, policy, options, message):
    with pytest.raises(rollbook.Error, match=message):
        db.record(env, policy, episodes=2, **options)
    assert not db.path.exists()
