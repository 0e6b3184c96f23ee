"""A TorchPolicy on an array simulator's own arrays."""

import sys
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import distributions as td

import rollbook
from array_simulators import Robots
from rollbook import TorchPolicy
from support import Scripted, assert_same

N = 4000


def constant(*values):
    return lambda batch: tuple(batch.new_tensor(value).expand(len(batch), *np.shape(value)) for value in values)


class OneStep(VectorEnv):
    """N episodes of one step, from the given observations."""

    def __init__(self, seen, space=None, mask=None):
        self.seen, self.single_action_space, self.info = seen, space, {} if mask is None else {"action_mask": mask}
        self.num_envs = len(seen["policy"] if isinstance(seen, dict) else seen)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        return self.seen, self.info

    def step(self, actions):
        self.actions, ended = actions, np.ones(self.num_envs, bool)
        return self.seen, np.zeros(self.num_envs), ended, ~ended, {}


def decide(policy, space=None, mask=None, *, device="cpu", seed=0):
    """The policy's columns, with a row for each of N episodes."""
    env = OneStep(torch.zeros(N, 1, device=device), space, mask)
    with tempfile.TemporaryDirectory() as folder, rollbook.open(folder) as db:
        run = db.record(env, policy, episodes=N, seed=seed)
        assert env.actions.device.type == device
        others = ("observation", "reward", "info", "reset_info", "action_mask")
        return {name: run.read(name) for name in run[0].columns if name.partition(".")[0] not in others}


@pytest.mark.parametrize("output", ["probs", "logits"])
def test_samples_follow_each_rows_mask_and_repeat_from_a_seed(output, device):
    weights = np.array([1.0, 5, 3, 1])
    policy = TorchPolicy(constant(weights / 10 if output == "probs" else np.log(weights)), output=output, device=device)
    mask = np.tile(np.int8([[1, 0, 1, 0], [0, 1, 0, 0]]), (N // 2, 1))
    found, again, other = (decide(policy, spaces.Discrete(4), mask, device=device, seed=seed) for seed in (0, 0, N))
    assert set(found["action"][::2]) == {0, 2} and set(found["action"][1::2]) == {1}
    assert (found["action"][::2] == 2).mean() == pytest.approx(0.75, abs=0.035)
    np.testing.assert_allclose(np.exp(found["log_prob"]), np.array([0.25, 1, 0.75])[found["action"]], rtol=1e-5)
    assert_same(again, found)
    assert (other["action"] != found["action"]).any()


@pytest.mark.parametrize(
    ("values", "options", "space", "mask"),
    [
        (([9.0, 1, 2],), {"output": "q_values"}, spaces.Discrete(3, start=-1), [0, 1, 1]),
        (
            ([0.2, 0.8], 7.0),
            {"output": ("probs", "value"), "actions": [[0, 0.5], [1, 0]]},
            spaces.Box(0, 1, (2,)),
            None,
        ),
        (([1.0, 2],), {"output": "logits", "actions": [3, 1]}, spaces.Discrete(4), [1, 0, 1, 1]),
        (([[1.0, 2], [4, 3]],), {"output": "logits"}, spaces.MultiDiscrete([2, 2]), ([1, 1], [0, 1])),
        (([0.5, 3.0], [0.1, 2.0]), {"output": ("mean", "std")}, spaces.Box(-1, 1, (2,)), None),
        (([0.5, 0.25], 1.0), {"output": ("action", "value")}, spaces.Box(-1, 1, (2,)), None),
    ],
)
def test_deterministic_decisions_equal_those_on_a_plain_environment(db, values, options, space, mask, device):
    policy = TorchPolicy(constant(*values), deterministic=True, device=device, **options)
    infos = [{} if mask is None else {"action_mask": mask}] * 2
    episode = db.record(Scripted([np.zeros(1)] * 2, infos=infos, action_space=space), policy)[0]
    rows = tuple(np.tile(part, (N, 1)) for part in mask) if isinstance(mask, tuple) else mask and np.array([mask] * N)
    found = decide(policy, space, rows, device=device)
    assert set(found) == {name for name in ("action", "choice", "log_prob", "probs", *found) if name in episode}
    for name, column in found.items():
        assert column.dtype == episode[name].dtype, name
        np.testing.assert_allclose(column[-1], episode[name][0], rtol=1e-6)


def test_a_gaussian_is_clipped_after_its_log_prob_is_taken(device):
    policy = TorchPolicy(constant([0.0, 0.9], [0.1, 1.0]), output=("mean", "std"), device=device)
    free, boxed = (decide(policy, spaces.Box(-limit, limit, (2,)), device=device) for limit in (np.inf, 1))
    assert free["action"].std(axis=0) == pytest.approx([0.1, 1], rel=0.05)
    expected = td.Normal(torch.tensor([0, 0.9]), torch.tensor([0.1, 1])).log_prob(torch.tensor(free["action"]))
    np.testing.assert_allclose(boxed["log_prob"], expected.sum(1), atol=1e-4)
    assert_same(boxed["action"], free["action"].clip(-1, 1))


def test_a_distribution_is_sampled_from_the_seed_and_not_from_the_global_generator(device):
    policy = TorchPolicy(lambda batch: td.Beta(batch + 2, batch + 6), output="distribution", device=device)
    state = torch.get_rng_state()
    found, again = decide(policy, device=device), decide(policy, device=device)
    assert_same(again, found)
    assert torch.equal(state, torch.get_rng_state()) and found["action"].mean() == pytest.approx(0.25, abs=0.01)
    x = found["action"][:, 0]
    np.testing.assert_allclose(np.exp(found["log_prob"]), 42 * x * (1 - x) ** 5, rtol=1e-4)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_actions_come_in_the_simulators_kind_and_its_arrays_are_left_alone(db, library):
    seen = pytest.importorskip(library).asarray(np.float32([[1, 2], [4, 3]]))
    policy = TorchPolicy(
        lambda batch: batch, output="q_values", preprocess=lambda batch: batch["policy"].neg_(), saliency="gradient"
    )
    run = db.record(env := OneStep({"policy": seen}, spaces.Discrete(2)), policy, episodes=2)
    assert type(env.actions) is type(seen) and env.actions.tolist() == [0, 1]
    assert seen.tolist() == [[1, 2], [4, 3]] and run.read("mask.policy").tolist() == [[1, 1]] * 2


def test_python_calls_do_not_depend_on_the_number_of_rows(db):
    def calls(rows, steps):
        events, policy = [], TorchPolicy(lambda batch: (batch["policy"][:, 1:], torch.ones(2)), output=("mean", "std"))
        sys.setprofile(lambda frame, event, argument: events.append(event))
        db.record(Robots([steps] * rows), policy, episodes=rows, seed=0)
        sys.setprofile(None)
        return len(events)

    calls(2, 2)
    assert calls(1000, 30) - calls(1000, 10) < 1.2 * (calls(2, 30) - calls(2, 10))


@pytest.mark.parametrize(
    ("values", "output", "space"),
    [(([0.0, 1, 2],), "logits", spaces.Discrete(3)), (([0.0, 1], [1.0, 2]), ("mean", "std"), spaces.Box(-9, 9, (2,)))],
)
def test_a_seed_draws_the_same_on_any_device_and_in_any_batch(db, values, output, space, device):
    policy, make = (
        TorchPolicy(constant(*values), output=output),
        partial(Scripted, [np.zeros(1)] * 2, action_space=space),
    )
    found = decide(policy, space, device=device, seed=7)["action"][:200]
    for num_envs in (1, 16):
        plain = db.record(make, policy, episodes=200, num_envs=num_envs, seed=7).read("action")
        np.testing.assert_allclose(found, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "output", "mask", "message"),
    [
        (([1.0, np.nan],), "logits", None, "NaN"),
        (([1.0, -1],), "probs", None, "say output='logits'"),
        (([1.0, 0],), "probs", [0, 1], "favour no legal choice"),
        (([1.0, 0],), "q_values", [0, 0], "allows no action"),
        (([1.0, 0],), "q_values", [1, 1, 1], "the action mask has shape"),
        (([1.0, 0, 0],), "logits", None, "cover 3 choices"),
        (([0.0], [-1.0]), ("mean", "std"), None, "log_std"),
    ],
)
def test_bad_outputs_and_masks_are_refused(values, output, mask, message, device):
    policy = TorchPolicy(constant(*values), output=output, device=device)
    with pytest.raises(rollbook.Error, match=message):
        decide(
            policy,
            spaces.Discrete(2) if isinstance(output, str) else None,
            mask and np.array([mask] * N),
            device=device,
        )
