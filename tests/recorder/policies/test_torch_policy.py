import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollbook
from rollbook import TorchPolicy
from support import LAPTOP, Counter, Scripted, assert_same, plain_loop, python


class Constant(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.ParameterList([torch.as_tensor(value) for value in values])

    def forward(self, batch):
        return tuple(value.expand(len(batch), *value.shape) for value in self.values)


def record_episode(db, policy, steps=3, space=None, mask=None):
    infos = [{} if mask is None else {"action_mask": mask}] * (steps + 1)
    return db.record(Scripted([np.zeros(1)] * (steps + 1), infos=infos, action_space=space), policy, seed=0)[0]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))


def test_greedy_logits_equal_a_plain_loop_and_the_module_is_left_alone(db, device):
    net = mlp()
    net[3].eval()
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    episode = db.record("CartPole-v1", TorchPolicy(net, output="logits", deterministic=True, device=device), seed=3)[0]
    assert [layer.training for layer in net] == [True, True, True, False]
    assert all(torch.equal(before[name], tensor) for name, tensor in net.state_dict().items())

    @torch.no_grad()
    def act(observation):
        logits = net(torch.tensor(observation[None], device=device))[0].cpu()
        return {"action": int(logits.argmax()), "logits": logits.numpy(), "probs": logits.softmax(0).numpy()}

    net.eval().to(device)
    expected = plain_loop(gym.make("CartPole-v1"), act, 3)
    assert_same({name: episode[name] for name in expected}, expected)
    np.testing.assert_allclose(episode["log_prob"], np.log(expected["probs"].max(axis=1)), rtol=1e-5)


def test_samples_do_not_depend_on_num_envs(db, device):
    policy = TorchPolicy(mlp().to(device), output="logits")
    one, many = (db.record("CartPole-v1", policy, episodes=12, seed=0, num_envs=n) for n in (1, 5))
    assert_same(many.read("action"), one.read("action"))
    np.testing.assert_allclose(many.read("probs"), one.read("probs"), atol=1e-5)


@pytest.mark.parametrize("output", ["probs", "logits"])
def test_sampling_follows_the_masked_distribution(db, output):
    given = torch.tensor([0.1, 0.5, 0.3, 0.1]) if output == "probs" else torch.tensor([1.0, 5, 3, 1]).log()
    episode = record_episode(
        db, TorchPolicy(Constant(given), output=output), 4000, spaces.Discrete(4), np.int8([1, 0, 1, 0])
    )
    assert np.bincount(episode["action"], minlength=4) / 4000 == pytest.approx([0.25, 0, 0.75, 0], abs=0.025)
    assert set(episode["action"]) == {0, 2}
    assert_same(episode[output][0], given.numpy())
    np.testing.assert_allclose(np.exp(episode["log_prob"]), np.where(episode["action"], 0.75, 0.25), rtol=1e-5)
    if output == "logits":
        np.testing.assert_allclose(episode["probs"][0], [0.25, 0, 0.75, 0], rtol=1e-5)


def test_q_values_are_greedy_over_legal_actions_and_respect_a_start(db):
    policy = TorchPolicy(Constant([9.0, 1, 2]), output="q_values")
    episode = record_episode(db, policy, space=spaces.Discrete(3, start=-1), mask=[0, 1, 1])
    assert (episode["action"].tolist(), episode["choice"].tolist()) == ([1] * 3, [2] * 3)
    assert "probs" not in episode and episode["q_values"][0].tolist() == [9, 1, 2]


@pytest.mark.parametrize(("kind", "dtype"), [(list, np.float32), (np.array, np.float64), (torch.tensor, np.float32)])
def test_an_action_table_stores_the_choice_too(db, kind, dtype):
    policy = TorchPolicy(
        Constant([0.0, 0, 1], 7.0), output=("probs", "value"), actions=kind([[0, 0.5], [1, 0], [1, 0]])
    )
    episode = record_episode(db, policy, space=spaces.Box(-1, 1, (2,)))
    assert_same(episode["action"], np.array([[1, 0]] * 3, dtype))
    assert episode["choice"].tolist() == [2] * 3 and episode["value"].tolist() == [7] * 3


def test_a_choice_for_each_dimension(db):
    probs = [[0.2, 0.8, 0], [0.6, 0.3, 0.1]]
    episode = record_episode(
        db, TorchPolicy(Constant(probs), output="probs", deterministic=True), space=spaces.MultiDiscrete([3, 3])
    )
    assert episode["action"][0].tolist() == [1, 0] and episode["log_prob"][0] == pytest.approx(np.log(0.48))


def test_a_gaussian_is_clipped_after_its_log_prob_is_taken(db):
    policy = TorchPolicy(Constant([0.0, 0.9], [0.1, 1.0]), output=("mean", "std"))
    free, boxed = (record_episode(db, policy, 2000, spaces.Box(-limit, limit, (2,))) for limit in (np.inf, 1))
    assert free["action"].std(axis=0) == pytest.approx([0.1, 1], rel=0.06)
    normal = torch.distributions.Normal(torch.tensor([0, 0.9]), torch.tensor([0.1, 1]))
    np.testing.assert_allclose(free["log_prob"], normal.log_prob(torch.tensor(free["action"])).sum(1), atol=1e-5)
    assert_same(boxed["action"], free["action"].clip(-1, 1))
    assert_same(boxed["log_prob"], free["log_prob"])


def test_preprocess_gets_the_stored_dtype_and_the_default_never_rescales(db):
    seen = []

    def net(batch):
        seen.append((batch["pixels"].dtype, batch["pixels"].max().item(), torch.is_grad_enabled()))
        return torch.zeros(1, 3)

    env = Scripted([{"pixels": np.full((2, 2), 255, np.uint8)[::-1]}] * 2)
    db.record(env, TorchPolicy(net, output="logits"))
    db.record(env, TorchPolicy(net, output="logits", preprocess=lambda batch: batch))
    assert seen == [(torch.float32, 255, False), (torch.uint8, 255, False)]


def test_preprocess_cannot_change_what_is_stored(db):
    policy = TorchPolicy(Constant([0.0, 0, 0]), output="logits", preprocess=lambda batch: batch.sub_(10).div_(2))
    assert db.record(Counter(), policy)[0]["observation"].ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("dtype", "stored"), [(torch.float16, np.float16), (torch.bfloat16, np.float32)])
def test_half_precision_outputs_are_exact(db, dtype, stored):
    logits = torch.tensor([0.1, 2.3, -1.7]).to(dtype)
    episode = record_episode(db, TorchPolicy(Constant(logits), output="logits"))
    assert_same(episode["logits"][0], logits.float().numpy().astype(stored))
    assert db.sql("select logits from steps limit 1").fetchall() == [(logits.tolist(),)]


def test_tensors_from_a_plain_function_are_stored_and_sent_as_arrays(db):
    env = Scripted([0, 0], action_space=spaces.Box(0, 1, (2,)))
    ones = torch.ones(2, requires_grad=True)
    episode = db.record(env, lambda _: rollbook.Decision(ones * 1, value=ones.sum()))[0]
    assert_same(env.actions, [np.float32([1, 1])])
    assert_same(episode["value"], np.float32([2]))


@pytest.mark.parametrize(
    "module",
    [
        lambda batch: torch.distributions.Categorical(logits=batch[:, :2]).sample(),
        lambda batch: torch.from_numpy(np.random.randint(2, size=len(batch))),
    ],
)
def test_a_module_that_samples_its_action_is_not_recorded_as_deterministic(db, module):
    with pytest.raises(rollbook.Error, match="the module samples its own action"):
        db.record("CartPole-v1", TorchPolicy(module, output="action", deterministic=True), seed=0)
    assert len(db.record("CartPole-v1", TorchPolicy(module, output="action"), seed=0)) == 1


def test_a_module_may_draw_numbers_that_its_deterministic_action_does_not_use(db):
    def module(batch):
        return (batch[:, 2] > 0).long(), torch.rand(len(batch))

    claimed, unclaimed = (
        db.record("CartPole-v1", TorchPolicy(module, output=("action", "noise"), deterministic=flag), seed=0)[0]
        for flag in (True, False)
    )
    assert_same(claimed["noise"], unclaimed["noise"])


def test_it_can_be_called_outside_a_recording():
    decision = TorchPolicy(Constant([0.0, 1]), output="probs")(np.zeros((2, 4)))
    assert decision.action.tolist() == [1, 1] and decision.outputs["probs"].shape == (2, 2)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (([0.5, 0.5],), {"output": "probs"}, r"cover 2 choices, but Discrete\(3\) takes 3"),
        (([0.5, 0.5],), {"output": "probs", "actions": [0, 1, 2]}, "the action table has 3"),
        (([1.0, -1, 1],), {"output": "probs"}, "say output='logits'"),
        (([1.0, np.nan, 1],), {"output": "logits"}, "NaN"),
        (([1.0, 1, 1], 0.0), {"output": "logits"}, "a tensor for each name"),
        ((0.0,), {"output": "logits"}, "keep the batch as its first axis"),
        (([0.0], [-1.0]), {"output": ("mean", "std")}, "log_std"),
        (([0.0],), {"output": "scores"}, "output must name"),
        (([0.0],), {"output": "logits", "device": "cuda:99"}, "cannot use the device"),
    ],
)
def test_invalid_arguments_and_outputs_are_refused(db, values, options, message):
    with pytest.raises(rollbook.Error, match=message):
        record_episode(db, TorchPolicy(Constant(*values), **options))


def test_without_torch_the_message_gives_the_install_command():
    done = python("-c", LAPTOP + "import rollbook; rollbook.TorchPolicy(print, output='probs')", check=False)
    assert (
        done.stderr.splitlines()[-1]
        == "rollbook.Error: TorchPolicy needs the torch extra: pip install 'rollbook[torch]'"
    )
