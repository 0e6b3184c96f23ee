"""What GPU simulators do that others do not, on stand-ins written from their source."""

import contextlib
import gc
import os
import weakref
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pretend_gpu import counting_waits

import rollbook
from array_simulators import (
    IsaacLab,
    ManiSkill,
    Robots,
    RslRlWrapper,
    assert_recorded,
    assert_robots_played,
    assert_wrapped,
)
from rollbook.recorder.policies.device_transfer import copy_to_device, copy_to_host
from support import assert_same, wait_until


def pushes(env, value=0.25):
    return torch.full((env.num_envs, 2), value, device=env.unwrapped.device)


def test_clocks_that_start_at_random_do_not_shorten_the_returns(db, device):
    run = db.record(Robots([100] * 256, device, random_clocks=True), "random", episodes=256, seed=0)
    assert [episode.total_reward for episode in run] == [100] * 256
    assert_robots_played(run[::16])


@pytest.mark.parametrize("by", ["the simulator", "the trainer"])
def test_wrap_stores_an_episode_whose_clock_was_moved_as_interrupted(db, device, by):
    inner = Robots([10] * 8, device)
    with contextlib.closing(db.wrap(inner)) as env:
        if by == "the simulator":
            inner.reset = lambda **_: (Robots.reset(inner), inner.episode_length_buf.add_(4))[0]
        env.reset()
        if by == "the trainer":
            inner.episode_length_buf = torch.full_like(inner.limits, 4)
        for _ in range(26):
            env.step(pushes(env))
    assert [len(episode) for episode in env.run] == [10] * 16
    assert [len(episode) for episode in env.run.interrupted] == [6] * 8


@pytest.mark.cuda
def test_a_default_device(db):
    torch.set_default_device("cuda")
    try:
        policy = rollbook.TorchPolicy(torch.nn.Linear(4, 2), output="logits")
        assert len(db.record("CartPole-v1", policy, episodes=4, num_envs=2)) == 4
        assert_robots_played(db.record(Robots([5] * 4, "cuda"), "random", episodes=8))
    finally:
        torch.set_default_device(None)


def test_reset_to_starts_an_episode(db, device):
    with contextlib.closing(db.wrap(Robots([10], device))) as env:
        for _ in range(3):
            env.reset_to(7.0, torch.tensor([0], device=device))
            for _ in range(10):
                env.step(pushes(env))
    assert [len(episode) for episode in env.run] == [10] * 3
    assert_robots_played(env.run, start=7)


class Mjlab:
    is_vector_env = True

    def __init__(self):
        box = type("Box", (SimpleNamespace,), {})
        inner = IsaacLab(final="copy")
        self.num_envs, self.world, self.reset, self.step, self.close = 3, inner.world, inner.reset, inner.step, print
        self.termination_manager = inner.termination_manager
        self.single_action_space = box(shape=(2,), low=-1.0, high=1.0, dtype="float32")
        state = box(shape=(3,), low=-np.inf, high=np.inf, dtype="float32")
        self.single_observation_space = type("Dict", (SimpleNamespace,), {})(spaces={"policy": state})

    @property
    def unwrapped(self):
        return self


def test_mjlab(db):
    assert_recorded(db.record(env := Mjlab(), "random", episodes=7), env.world.log, 7)
    with contextlib.closing(db.wrap(inner := Mjlab())) as env:
        env.reset()
        for _ in range(12):
            env.step(torch.rand(3, 2))
    assert_wrapped(env.run, inner.world.log, final=True)


def test_actions_that_require_gradients_keep_no_graph_alive(db, device):
    net, graphs = torch.nn.Linear(3, 2).to(device), []

    def act(observations):
        gc.collect()
        assert sum(graph() is not None for graph in graphs) <= 1
        graphs.append(weakref.ref(seen := observations["policy"].clone().requires_grad_()))
        return rollbook.Decision(net(seen), value=net(seen)[:, 0])

    run = db.record(env := Robots([6] * 4, device), rollbook.batched(act, native=True), episodes=4)
    assert len(run) == 4 and not env.state.requires_grad


def noting_each_build(folder):
    (folder / f"{os.getpid()}-{len(list(folder.iterdir()))}").touch()
    return Robots([3] * 16)


def test_each_worker_builds_the_simulator_once(db, tmp_path):
    (builds := tmp_path / "builds").mkdir()
    run = db.record(partial(noting_each_build, builds), "random", episodes=256, workers=2, seed=0)
    in_workers = [path for path in builds.iterdir() if not path.name.startswith(f"{os.getpid()}-")]
    assert len(run) == 256 and len(in_workers) == 2


class DiscreteRobots(Robots):
    single_action_space = spaces.Discrete(3)

    def step(self, action):
        assert action.shape == (self.num_envs, 1)
        return super().step(action)


def test_a_discrete_task_takes_a_column(db, device):
    run = db.record(DiscreteRobots([4] * 3, device), "random", episodes=6)
    with contextlib.closing(db.wrap(DiscreteRobots([4] * 3, device))) as env:
        env.reset()
        for _ in range(4):
            env.step(torch.ones(3, 1, dtype=torch.int64, device=device))
    assert {episode["action"].shape for episode in [*run, *env.run]} == {(4,)}
    assert_robots_played([*run, *env.run])


class DirectMarl(gym.Env):
    num_envs, possible_agents, action_spaces = 4, ("cart", "pole"), None


class RlGames(gym.Wrapper):
    __module__ = "rl_games.common.ivecenv"


@pytest.mark.parametrize(
    ("env", "cure"), [(DirectMarl(), "multi_agent_to_single_agent"), (RlGames(Robots([2, 2])), "environment inside")]
)
def test_what_cannot_be_recorded_is_refused_with_a_way_that_works(db, env, cure):
    for call in (partial(db.record, env, "random"), partial(db.wrap, env)):
        with pytest.raises(rollbook.Error, match=cure):
            call()


class Noisy(RslRlWrapper):
    def get_observations(self):
        return {"policy": self.unwrapped.state + torch.rand(3, 3)}


def test_the_stored_observation_is_the_one_that_the_policy_saw(db):
    inner = Noisy(IsaacLab(final="copy"))
    inner.reset()
    with contextlib.closing(db.wrap(inner)) as env:
        env.get_observations()
        seen = env.get_observations()["policy"]
        env.step(torch.zeros(3, 2))
    stored = sorted([*env.run, *env.run.interrupted], key=lambda episode: episode.index)
    assert_same(np.array([episode["observation.policy"][0] for episode in stored]), seen.numpy())


def test_a_function_runs_where_the_observations_are(db, device):
    net = torch.nn.Linear(3, 2).to(device)
    policy = rollbook.TorchPolicy(lambda batch: net(batch["policy"]).tanh(), output="action")
    for episode in db.record(Robots([4] * 3, device), policy, episodes=3):
        expected = net(torch.tensor(episode["observation.policy"][:-1], device=device)).tanh().detach().cpu()
        np.testing.assert_allclose(episode["action"], expected, atol=1e-5)


class Reconfiguring(ManiSkill):
    reconfiguration_freq = 1

    def reset(self, seed=None, options=None):
        if len((options or {}).get("env_idx", range(self.num_envs))) < self.num_envs:
            raise RuntimeError("Cannot do a partial reset and reconfigure the environment.")
        return super().reset(seed, options)


def test_maniskill_that_reconfigures_on_every_reset(db):
    assert_recorded(db.record(env := Reconfiguring(), "random", episodes=8), env.world.log, 8)


class ManiSkillRobots(gym.vector.VectorEnv):
    """`ManiSkillVectorEnv` around `Robots`. Its info gains keys on the steps on which something ends."""

    def __init__(self, limits):
        self._env, self.num_envs, self.auto_reset = Robots(limits, "cuda"), len(limits), True
        self._env.control_timestep, self._env.is_vector_env = 0.05, False
        self.single_observation_space, self.single_action_space = (
            Robots.single_observation_space,
            spaces.Box(-1, 1, (2,)),
        )

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset()

    def step(self, actions):
        *result, late, extras = self._env.step(actions)
        info = {"success": late}
        if self._env.steps_taken % 3 == 0:
            final = {"final_observation": extras["final_obs"], "final_info": dict(info)}
            info |= final | dict.fromkeys(("_final_info", "_final_observation"), late)
        return *result, late, info


@pytest.mark.cuda
@pytest.mark.parametrize("make", [partial(Robots, device="cuda"), ManiSkillRobots])
def test_wrap_never_waits_for_the_gpu(db, make):
    with contextlib.closing(db.wrap(make([3, 6, 9, 12]))) as env:
        env.reset()
        env.step(actions := pushes(env))
        with counting_waits() as waits:
            for _ in range(299):
                env.log(value=actions[:, 0])
                env.step(actions)
    assert waits == [] and len(env.run) == 100 + 50 + 33 + 25
    assert_robots_played(env.run)


@pytest.mark.cuda
@pytest.mark.parametrize("saliency", [None, "gradient"])
def test_record_waits_for_the_gpu_only_to_ask_whether_it_is_done(db, saliency):
    net = torch.nn.Linear(3, 3).cuda()

    def waits_in(steps):
        policy = rollbook.TorchPolicy(net, output="logits", saliency=saliency, preprocess=lambda batch: batch["policy"])
        with counting_waits() as waits:
            db.record(DiscreteRobots([steps] * 4, "cuda"), policy, episodes=4)
        return len(waits)

    assert waits_in(352) - waits_in(32) <= 320 / 16


def test_a_timed_flush_fetches_what_is_on_the_device(db, device):
    with contextlib.closing(db.wrap(Robots([2] * 3, device), name="r", flush_every=0.02)) as env:
        env.reset()
        for _ in range(2):
            env.step(pushes(env))
        wait_until(lambda: len(db.run("r")) == 3)
        assert_robots_played(db.run("r"))


def test_bfloat16_is_stored_as_float32(db, device):
    with contextlib.closing(db.wrap(Robots([1] * 3, device))) as env:
        env.reset()
        env.log(value=torch.full((3,), 1 / 3, dtype=torch.bfloat16, device=device))
        env.step(pushes(env))
    assert_same(env.run.read("value"), np.full(3, 171 / 512, np.float32))


def test_gradient_saliency_after_the_precision_of_convolutions_is_set(db, request, device):
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"
    policy = rollbook.TorchPolicy(torch.nn.Linear(4, 2).to(device), output="logits", saliency="gradient")
    assert db.record("CartPole-v1", policy, max_steps=3)[0]["mask"].max(axis=1).tolist() == [1] * 3


def test_one_buffer_carries_any_arrays_there_and_back(device):
    rng = np.random.default_rng(0)
    arrays = [rng.random(3) > 0.5, rng.random((2, 3)).T, np.float16([0.1]), np.empty((2, 0)), np.array(2**53 + 1)]
    sent = copy_to_device(arrays, torch.device(device))
    assert len({tensor.untyped_storage().data_ptr() for tensor in sent}) == 1
    third = torch.tensor([[1 / 3]], dtype=torch.bfloat16, device=device).expand(2, 1)
    *back, thirds = copy_to_host([*sent, third])
    assert_same([tensor.numpy() for tensor in back], arrays)
    assert thirds.dtype == torch.bfloat16 and thirds.tolist() == [[171 / 512]] * 2


@pytest.mark.cuda(real=True)
def test_a_batch_is_one_copy_each_way(db):
    net = torch.nn.Linear(4, 3).cuda()
    policy = rollbook.TorchPolicy(lambda x: net(x).split([2, 1], dim=1), output=("logits", "value"), device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        db.record("CartPole-v1", policy, episodes=8, num_envs=8, max_steps=5, seed=0)
    names = [event.name for event in profile.events()]
    assert [sum(way in name for name in names) for way in ("HtoD (Pinned", "DtoH (Device -> Pinned")] == [5, 5]


class Cameras:
    """Its pictures are permuted for a CNN, and its reward is the number of its steps so far."""

    num_envs, single_action_space, single_observation_space = 2, spaces.Discrete(99), None

    def __init__(self, device):
        self.device, self.t = device, 0
        self.pictures = torch.rand(13, 2, 32, 32, 3).permute(0, 1, 4, 2, 3)

    def reset(self, seed=None, options=None):
        return self.pictures[0].to(self.device), {}

    def step(self, actions):
        self.t += 1
        ends, rewards = (torch.full((2,), value, device=self.device) for value in (self.t % 4 == 0, float(self.t)))
        return self.pictures[self.t].to(self.device), rewards, ends, ends & False, {}


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_permuted_pictures_and_actions_from_either_device(db, device):
    with contextlib.closing(db.wrap(inner := Cameras(device), autoreset="same_step")) as env:
        env.reset()
        for t in range(12):
            env.step(torch.full((2,), float(t), device="cpu" if t in (1, 6) else device))
    for number, episode in enumerate(env.run):
        steps = list(range(number // 2 * 4, number // 2 * 4 + 4))
        assert episode["action"].tolist() == (episode["reward"] - 1).tolist() == steps
        np.testing.assert_array_equal(episode["observation"][:4], inner.pictures[steps, number % 2])
    assert len(env.run) == 6


def test_outputs_that_are_logged_before_another_look_at_the_observations(db, device):
    (inner := Robots([3] * 2, device)).world = None
    with contextlib.closing(db.wrap(RslRlWrapper(inner))) as env:
        env.get_observations()
        for t in range(3):
            env.log(value=torch.full((2,), t, device=device))
            env.get_observations()
            env.step(pushes(inner))
    assert env.run.read("value").tolist() == [0, 1, 2] * 2
