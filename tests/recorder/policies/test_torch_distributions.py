"""A TorchPolicy whose module returns a torch.distributions object."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as td

import rollbook
from rollbook import TorchPolicy
from support import Scripted, assert_same

UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,))
COVARIANCE = torch.tensor([[1.0, 0.8], [0.8, 1]])


class Truncated(td.Normal):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape).clamp(-0.1, 0.1)


# Each from a batch [N, 2] of positive numbers.
CONTINUOUS = {
    "normal": lambda x: td.Normal(x, 0.5),
    "independent": lambda x: td.Independent(td.Normal(x, x), 1),
    "multivariate": lambda x: td.MultivariateNormal(x, COVARIANCE),
    "low rank": lambda x: td.LowRankMultivariateNormal(x, torch.ones(2, 1), torch.ones(2)),
    "tanh": lambda x: td.TransformedDistribution(td.Normal(x - 1, 0.3), [td.TanhTransform(), td.AffineTransform(0, 2)]),
    "beta": lambda x: td.Independent(td.Beta(x, 2.0), 1),
    "scaled beta": lambda x: td.TransformedDistribution(td.Beta(x + 1, 2.0), td.AffineTransform(-1, 2)),
    "dirichlet": lambda x: td.Dirichlet(x + 1),
    "mixture": lambda x: td.MixtureSameFamily(
        td.Categorical(logits=x), td.MultivariateNormal(torch.stack([x, -x], 1), COVARIANCE)
    ),
    "subclass": lambda x: Truncated(x - 1, 1.0),
}


def record(db, module, space, steps=3, mask=None, episodes=1, num_envs=1, **options):
    def make():
        seen = [np.float32([1 + t % 4 / 4, 0.5]) for t in range(steps + 1)]
        return Scripted(seen, infos=[{} if mask is None else {"action_mask": mask}] * (steps + 1), action_space=space)

    policy = TorchPolicy(module, **{"output": "distribution"} | options)
    return db.record(make, policy, episodes=episodes, num_envs=num_envs, seed=0)


@pytest.mark.parametrize("kind", CONTINUOUS)
def test_samples_come_from_each_episodes_seed_with_their_log_probability(db, kind):
    one, many = (record(db, CONTINUOUS[kind], UNBOUNDED, episodes=3, num_envs=n) for n in (1, 2))
    np.testing.assert_allclose(many.read("action"), one.read("action"), atol=1e-6)
    assert (one[0]["action"] != one[1]["action"]).any()
    episode = many[1]
    expected = CONTINUOUS[kind](torch.tensor(episode["observation"][:-1])).log_prob(torch.tensor(episode["action"]))
    np.testing.assert_allclose(episode["log_prob"], expected.reshape(3, -1).sum(1), atol=1e-4)


def test_each_row_is_drawn_from_its_own_parameters():
    seen = np.float32([[1, 1]] * 150 + [[9, 9]] * 150)
    policy = TorchPolicy(CONTINUOUS["multivariate"], output="distribution")
    decision = policy(seen)  # Unseeded, so the bounds are over seven standard errors wide.
    assert np.abs((decision.action - seen).mean(0)).max() < 0.5 and np.corrcoef((decision.action - seen).T)[0, 1] > 0.6
    assert_same(decision.outputs["mean"], seen)
    assert (decision.outputs["std"] == 1).all()


def test_a_subclass_is_sampled_by_its_own_method(db):
    assert np.abs(record(db, CONTINUOUS["subclass"], UNBOUNDED)[0]["action"]).max() <= np.float32(0.1)


@pytest.mark.parametrize(
    ("kind", "action", "stored"),
    [
        ("independent", [1, 0.5], {"mean": [1, 0.5], "std": [1, 0.5]}),
        ("tanh", [0, 2 * np.tanh(-0.5)], {"mean": [0, -0.5], "std": [0.3, 0.3]}),
        ("beta", [1 / 3, 0.2], {"mean": [1 / 3, 0.2], "concentration1": [1, 0.5], "concentration0": [2, 2]}),
    ],
)
def test_the_deterministic_action_and_the_stored_parameters(db, kind, action, stored):
    episode = record(db, CONTINUOUS[kind], UNBOUNDED, deterministic=True)[0]
    for name, expected in ({"action": action} | stored).items():
        np.testing.assert_allclose(episode[name][0], expected, rtol=1e-6)
    assert ("std" in episode) == ("std" in stored)


def test_a_saturated_tanh_has_a_finite_log_probability(db):
    episode = record(db, lambda x: td.TransformedDistribution(td.Normal(x * 50, 1), td.TanhTransform()), UNBOUNDED)[0]
    assert (episode["action"] == 1).all() and np.isfinite(episode["log_prob"]).all()


@pytest.mark.parametrize("make", [td.Categorical, td.OneHotCategorical])
@pytest.mark.parametrize("given", ["logits", "probs"])
def test_a_categorical_is_masked_and_sampled_as_its_scores_would_be(db, make, given):
    def scores(x):
        return torch.tensor([0.25, 0.5, 0.25, 0]).expand(len(x), 4)

    options = {"space": spaces.Discrete(4), "steps": 40, "mask": [1, 0, 1, 1]}
    found = record(db, lambda x: (make(**{given: scores(x)}), x[:, 0]), output=("distribution", "value"), **options)[0]
    expected = record(db, scores, output=given, **options)[0]
    assert_same(found["action"], expected["action"])
    assert set(found["action"]) == ({0, 2} if given == "probs" else {0, 2, 3}) and found["value"][1] == 1.25
    for name in ("probs", "log_prob"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5)


def test_bernoulli_and_a_list_of_categoricals_give_a_choice_for_each_dimension(db):
    bits = record(db, lambda x: td.Bernoulli(x * 0.75), spaces.MultiBinary(2), steps=1, deterministic=True)[0]
    assert bits["action"].tolist() == [[1, 0]] and bits["probs"].tolist() == [[[0.25, 0.75], [0.625, 0.375]]]

    def parts(x):
        return [td.Categorical(x), td.Categorical(logits=torch.tensor([[0.0, 0, np.log(2)]]))]

    both = record(db, parts, spaces.MultiDiscrete([2, 3]), steps=1, deterministic=True)[0]
    assert both["action"].tolist() == [[0, 2]]
    np.testing.assert_allclose(both["probs"][0], [[2 / 3, 1 / 3, 0], [0.25, 0.25, 0.5]], rtol=1e-6)


def test_a_tensor_may_still_be_named_distribution(db):
    episode = record(db, lambda x: (x, x * 2), spaces.Discrete(2), output=("q_values", "distribution"))[0]
    assert episode["distribution"][0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (lambda x: x, {}, "calls for a torch.distributions object"),
        (td.Categorical, {"output": "logits"}, "Name a torch.distributions object 'distribution'"),
        (lambda x: td.Beta(x[0], 1), {}, "keep the batch as its first axis"),
        (lambda x: [td.Normal(x, 1)] * 2, {}, "only Categoricals"),
        (CONTINUOUS["beta"], {"actions": [0, 1]}, "an action table needs choices"),
        (lambda x: td.Binomial(2, logits=x[:, 0]), {"mask": [1, 1, 0], "space": spaces.Discrete(3)}, "action mask"),
    ],
)
def test_what_cannot_be_sampled_is_refused(db, module, options, message):
    with pytest.raises(rollbook.Error, match=message):
        record(db, module, **{"space": UNBOUNDED} | options)


def test_any_distribution_follows_the_episodes_seed_in_a_gymnasium_vector(db):
    policy = rollbook.TorchPolicy(lambda x: torch.distributions.Beta(torch.ones(len(x), 1), 2), output="distribution")
    envs = ["Pendulum-v1", *(gym.make_vec("Pendulum-v1", count, "sync") for count in (2, 4))]
    plain, *others = (db.record(env, policy, episodes=4, seed=0, max_steps=3).read("action") for env in envs)
    assert len(np.unique(plain)) == 12 and all(np.array_equal(plain, actions) for actions in others)


@pytest.mark.parametrize("num_envs", [1, 7])
def test_two_policies_that_sample_on_one_step_are_independent(db, num_envs):
    coin = rollbook.TorchPolicy(lambda batch: torch.zeros(len(batch), 2), output="logits")

    def both(observations, context):
        return rollbook.Decision(coin(observations, context).action, other=coin(observations, context).action)

    run = db.record("CartPole-v1", rollbook.batched(both), episodes=30, seed=0, num_envs=num_envs)
    assert 0.43 < np.mean(run.read("action") == run.read("other")) < 0.57
    assert np.array_equal(run.read("action"), db.record("CartPole-v1", coin, episodes=30, seed=0).read("action"))
