"""The conformance suite of array simulators: each convention and kind of policy, against what really happened."""

import contextlib
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import rollbook
from array_simulators import (
    Genesis,
    IsaacLab,
    ManiSkill,
    ManiSkillVector,
    Puffer,
    RslRlWrapper,
    SameStepVector,
    World,
    assert_recorded,
    assert_wrapped,
    host,
    replayed,
)
from reference_envs import Solo, assert_episode, replaying, solo_loop
from rollbook.recorder.envs.simulators.infos import one_row_each
from rollbook.schema.write.vector_log import VectorLog
from support import Counter, assert_same, data_warnings

# How to make each, whether its final observation is kept, and the arguments that it needs.
STAND_INS = {
    "isaac": (IsaacLab, False, {}),
    "isaac-x1": (partial(IsaacLab, 1), False, {}),
    "isaac-final": (partial(IsaacLab, final="copy"), True, {}),
    "isaac-aliased-final": (partial(IsaacLab, final="alias"), False, {}),
    "isaac-stale-final": (partial(IsaacLab, final="stale"), False, {}),
    "rsl_rl": (lambda: RslRlWrapper(IsaacLab(final="copy")), True, {}),
    "genesis": (Genesis, False, {}),
    "maniskill": (ManiSkill, True, {}),
    "maniskill-vector": (ManiSkillVector, True, {}),
    "maniskill-manual": (partial(ManiSkillVector, auto_reset=False), True, {}),
    "puffer": (Puffer, True, {}),
    "puffer-native": (partial(Puffer, emulated=False), False, {"autoreset": "same_step"}),
    "own-vector": (SameStepVector, True, {}),
}
every_stand_in = pytest.mark.parametrize(("make", "final", "options"), STAND_INS.values(), ids=list(STAND_INS))


@contextlib.contextmanager
def final_is(kept):
    if kept:
        yield
        return
    with data_warnings("final observation") as caught:
        yield
    assert len(caught) == 1


@pytest.fixture
def on_device(monkeypatch, device):
    monkeypatch.setattr(World, "device", device)


def state_in(observation):
    return observation["policy"] if isinstance(observation, dict) else observation


def native(observations, context):
    state = state_in(observations)
    assert type(context.t) is type(state)
    return rollbook.Decision(state[:, :2] / 64, clock=context.t, seen=state)


def by_row(observation, context):
    return rollbook.Decision(state_in(observation)[:2] / 64, clock=context.t, seen=state_in(observation))


class Module(torch.nn.Module):
    def forward(self, observations):
        return state_in(observations)[:, :2] / 64


POLICIES = {
    "random": "random",
    "native": rollbook.batched(native, native=True),
    "by-row": by_row,
    "torch": rollbook.TorchPolicy(Module(), output="action"),
}


def check_record(db, make, final, options, policy):
    env = make()
    with final_is(final):
        run = db.record(env, POLICIES[policy], episodes=8, seed=0, **options)
    assert_recorded(run, env.world.log, 8, final)
    for episode in run if policy in ("native", "by-row") else ():
        assert episode["clock"].tolist() == list(range(len(episode)))
        assert episode["seen"].tolist() == state_in(episode["observation"])[:-1].tolist()


@every_stand_in
@pytest.mark.parametrize("policy", POLICIES)
def test_record(db, on_device, make, final, options, policy):
    check_record(db, make, final, options, policy)


def play(env, inner, steps=14):
    rng, count = np.random.default_rng(0), inner.num_envs
    for _ in range(steps):
        actions = rng.uniform(-1, 1, (count, 2)).astype(np.float32)
        env.log(first=actions[:, 0])
        takes_numpy = isinstance(inner, Puffer | SameStepVector)
        result = env.step(actions if takes_numpy else torch.tensor(actions, device=World.device))
        if isinstance(inner, ManiSkill) or getattr(inner, "auto_reset", True) is False:
            env.reset(options={"env_idx": (result[2] | result[3]).nonzero()[:, 0]})


@every_stand_in
def test_wrap(db, on_device, make, final, options):
    inner = make()
    with final_is(final), contextlib.closing(db.wrap(inner, **options)) as env:
        env.reset()
        play(env, inner)
    assert_wrapped(env.run, inner.world.log, final)
    for episode in env.run:
        assert_same(episode["first"], episode["action"][:, 0])
    assert isinstance(env, gym.Env) == isinstance(inner, gym.Env) and env.num_envs == inner.num_envs
    assert db.verify() == []


def test_subset(db, on_device):
    inner = ManiSkillVector(5)
    with contextlib.closing(db.wrap(inner, subset=2)) as env:
        env.reset()
        play(env, inner)
    del inner.world.log.episodes[2:]
    assert_wrapped(env.run, inner.world.log)


def test_a_partial_reset_interrupts_only_its_rows(db, on_device):
    inner = IsaacLab(final="copy")
    with contextlib.closing(db.wrap(inner)) as env:
        env.reset()
        play(env, inner, 5)
        env.reset(env_ids=torch.tensor([1]))
        play(env, inner, 2)
        env.reset(options={"reset_mask": np.array([True, False, False])})  # Isaac Lab ignores it, and resets all.
        play(env, inner, 5)
    assert_wrapped(env.run, inner.world.log)
    cut = [one for own in inner.world.log.episodes for one in own if one.action and not one.end]
    assert sorted(map(len, env.run.interrupted)) == sorted(len(one.action) for one in cut)


def test_rsl_rls_runner_never_calls_reset(db, on_device):
    inner = RslRlWrapper(IsaacLab(final="copy"))
    inner.reset()
    with contextlib.closing(db.wrap(inner)) as env:
        env.get_observations()
        env.note = "passed on"
        play(env, inner)
    assert_wrapped(env.run, inner.world.log)
    assert inner.note == "passed on"


@pytest.mark.parametrize("policy", ["native", "by-row"])
def test_max_steps_and_frames_without_autoreset(db, on_device, policy):
    run = db.record(ManiSkill(), POLICIES[policy], episodes=7, max_steps=2, frames=4)
    assert len(run) == 7 and {len(episode) for episode in run} == {1, 2}
    for episode in run:
        assert episode.truncated == (len(episode) == 2) and ("frame" in episode) == (episode.index < 4)
        assert episode.index >= 4 or episode["frame"][:, 0, 0, 0].tolist() == list(range(len(episode) + 1))


@pytest.mark.parametrize("policy", ["native", "by-row"])
def test_an_info_without_a_row_for_each_is_never_sliced(db, policy):
    env = SameStepVector(2, "final_obs", {"gravity": np.arange(5.0), "level": 7})
    with data_warnings("info.gravity") as caught:
        run = db.record(env, POLICIES[policy], episodes=4)
    assert len(caught) == 1 and all(one["info"].keys() == {"success", "level"} for one in run)
    assert run[0]["info.level"].tolist() == [7] * len(run[0])


def test_an_unknown_convention_is_asked_for(db, monkeypatch):
    with pytest.raises(rollbook.Error, match="autoreset='same_step'"):
        db.wrap(Puffer(emulated=False))
    env = SameStepVector()
    del env.metadata
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # As ALE does.
    monkeypatch.setitem(sys.modules, "ale_py", pytest.importorskip("ale_py"))
    with pytest.raises(rollbook.Error, match="does not say when it resets"):
        db.record(env, "random")
    assert not db.path.exists()
    assert_recorded(db.record(env, "random", episodes=5, autoreset="same_step"), env.world.log, 5)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (ManiSkillVector, {"autoreset": "next_step"}, "has the autoreset mode 'same_step'"),
        (ManiSkillVector, {"autoreset": "sometimes"}, "autoreset must be"),
        (ManiSkillVector, {"max_steps": 2}, "its own time limit"),
        (Counter, {"autoreset": "same_step"}, "for array simulators"),
    ],
)
def test_refusals(db, make, options, message):
    with pytest.raises(rollbook.Error, match=message):
        db.record(make(), "random", **options)
    assert not db.path.exists()


def test_actions_of_the_wrong_shape_are_refused(db):
    with pytest.raises(rollbook.Error, match=r"shape \(3, 2\)"):
        db.record(ManiSkill(), rollbook.batched(lambda batch: batch, native=True))


def test_a_failure_keeps_the_steps_that_are_still_on_the_device(db, on_device):
    def policy(observations, context):
        context.memory["calls"] = context.memory.get("calls", 0) + 1
        return observations[:, :2] / 64 if context.memory["calls"] < 10 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        db.record(ManiSkillVector(), rollbook.batched(policy, native=True), episodes=99, name="broken")
    run = db.run("broken")
    assert sum(map(len, [*run, *run.interrupted])) == 27 and not run.complete


def vector_of(mode):
    return lambda: SyncVectorEnv([partial(Solo, "rich", reuse=False)] * 4, autoreset_mode=mode)


@pytest.mark.parametrize("make", [partial(Solo, "rich"), *map(vector_of, AutoresetMode)])
@pytest.mark.parametrize("max_steps", [None, 3])
def test_a_native_policy_always_gets_all_rows(db, make, max_steps):
    def policy(observations, context):
        assert len(observations["state"]) == len(context.t) == 4
        return rollbook.Decision(next_legal(context), clock=context.t)

    def next_legal(context):
        inner = envs[0].envs if isinstance(envs[0], VectorEnv) else envs
        return np.array([env.body.mask.argmax() for env in inner])

    def made():
        envs.append(make())
        return envs[-1]

    envs = []
    run = db.record(made, rollbook.batched(policy, native=True), episodes=10, num_envs=4, seed=3, max_steps=max_steps)
    plain = [Solo("rich") for _ in range(4)]
    assert len(run) == 10
    for episode in run:

        def act(observation, context):
            return {"action": context.action_mask.argmax(), "clock": context.t}

        assert_episode(episode, solo_loop(plain[episode.index % 4], act, episode.seed, max_steps=max_steps))


@pytest.mark.parametrize("policy", ["random", rollbook.batched(lambda batch: np.zeros(2, int), native=True)])
def test_max_steps_leaves_the_other_rows_statistics_right(db, policy):
    env = gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([lambda: Counter(9), lambda: Counter(3)]))
    ended = [episode for episode in db.record(env, policy, episodes=8, max_steps=5) if episode.terminated]
    assert [(one["info.episode.l"][-1], one["info.episode.r"][-1]) for one in ended] == [(3, ended[0].total_reward)] * 4


class Walker(gym.Env):
    """Walks three strides. It updates its place in one array and its info in one dict, and may copy them."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, stride, reuse=(), in_dict=False):
        self.stride, self.reuse, self.in_dict = stride, reuse, in_dict
        self.place, self.info, self.clock = np.zeros(1), {}, 0
        box = gym.spaces.Box(0, 99, (1,), np.float32)
        self.observation_space = gym.spaces.Dict(place=box, clock=box, goal=box) if in_dict else box

    def reset(self, *, seed=None, options=None):
        self.place[:] = self.stride
        return self.seen(False)

    def step(self, action):
        self.place += self.stride
        done = bool(self.place[0] > 3.5 * self.stride)
        observation, info = self.seen(done)
        return observation, 1.0, done, False, info

    def seen(self, done):
        self.clock, self.info["success"] = self.clock + 1, done
        place = self.place if "place" in self.reuse else self.place.copy()
        parts = {"place": place, "clock": np.float32([self.clock]), "goal": np.float32([0.5])}
        return parts if self.in_dict else place, self.info if "info" in self.reuse else dict(self.info)


def dummy_vec_env(makers, autoreset_mode):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv(makers)


@pytest.mark.parametrize("vector", [SyncVectorEnv, dummy_vec_env])
@pytest.mark.parametrize("in_dict", [False, True])
def test_a_sub_environment_in_this_process_may_reuse_its_arrays_and_its_info(db, vector, in_dict):
    walker = partial(Walker, 1, ["place", "info"], in_dict)
    run = db.record(vector([walker] * 2, autoreset_mode=AutoresetMode.SAME_STEP), "random", episodes=4)
    for episode in run:
        assert episode["observation.place" if in_dict else "observation"].ravel().tolist() == [1, 2, 3, 4]
        assert episode["info.success"].tolist() == [False, False, True]


class RoundTrip(Walker):
    """Ends where it started."""

    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation / 4 if done else observation, reward, done, False, info


@pytest.mark.parametrize("vector", [AsyncVectorEnv, SyncVectorEnv, dummy_vec_env])
def test_a_final_observation_that_equals_the_next_first_is_kept(db, vector):
    with contextlib.closing(vector([partial(RoundTrip, 0.25)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)) as env:
        run = db.record(env, "random", episodes=4)
    assert [episode["observation"].ravel().tolist() for episode in run] == [[0.25, 0.5, 0.75, 0.25]] * 4


class ResetOnRequest(SameStepVector):
    def __init__(self, follows_mask):
        super().__init__()
        self.follows_mask, self.metadata = follows_mask, {"autoreset_mode": AutoresetMode.DISABLED}

    def reset(self, *, seed=None, options=None):
        self.world.reset((options or {}).get("reset_mask") if self.follows_mask else None)
        return self.world.state, {}

    def step(self, actions):
        world = self.world
        world.step(actions)
        return world.state, world.reward, world.fell, world.late, {}


@pytest.mark.parametrize("policy", ["native", "by-row"])
@pytest.mark.parametrize("follows_mask", [True, False])
def test_an_unknown_vector_is_reset_only_once_all_its_rows_have_ended(db, policy, follows_mask):
    check_record(db, partial(ResetOnRequest, follows_mask), True, {}, policy)


def test_wrap_follows_the_users_own_reset_mask(db):
    with contextlib.closing(db.wrap(ResetOnRequest(True))) as env:
        env.reset()
        ended = env.step(np.zeros((3, 2), np.float32))[2].tolist()
        env.reset(options={"reset_mask": np.array([True, False, False])})
        env.step(np.zeros((3, 2), np.float32))
    lengths = {episode.index: len(episode) for episode in [*env.run, *env.run.interrupted]}
    assert lengths == {0: 1, 1: 2 - ended[1], 2: 2 - ended[2], 3: 1} and not all(ended[1:])


def test_wrap_continues_no_episode_that_an_ignored_reset_mask_cut_short(db):
    actions = np.zeros((3, 2), np.float32)
    with contextlib.closing(db.wrap(ResetOnRequest(False))) as env:
        env.reset()
        env.step(actions)
        with pytest.warns(rollbook.DataWarning, match="reset_mask"):
            first, _ = env.reset(options={"reset_mask": np.array([True, False, False])})
        first = first[0].copy()
        env.step(actions)
    stored = sorted([*env.run, *env.run.interrupted], key=lambda episode: episode.index)
    assert [len(episode) for episode in stored] == [1] * 4
    assert_same(stored[3]["observation"][0], first)


def cartpoles(count=3):
    return gym.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point", max_episode_steps=12)


def atari(mode):
    ale_py = pytest.importorskip("ale_py")
    settings = {"img_height": 8, "img_width": 8, "stack_num": 1, "noop_max": 3, "num_threads": 1}
    return ale_py.AtariVectorEnv("breakout", 2, max_num_frames_per_episode=24, autoreset_mode=mode, **settings)


def in_torch():
    pytest.importorskip("array_api_compat")
    return gym.wrappers.vector.NumpyToTorch(cartpoles())


@pytest.mark.parametrize("make", [cartpoles, in_torch, *(partial(atari, mode) for mode in ("NextStep", "SameStep"))])
def test_real_vectors(db, monkeypatch, make):
    monkeypatch.setattr(VectorEnv, "metadata", {})
    env = make()
    run = db.record(env, "random", episodes=env.num_envs * 2, seed=5)
    env, send = make(), torch.as_tensor if make is in_torch else np.asarray

    def step(actions):
        *values, info = env.step(send(actions))
        return *values, info.get("final_obs")

    mode = "same_step" if getattr(env, "autoreset_mode", None) is AutoresetMode.SAME_STEP else "next_step"
    assert_recorded(run, replayed(run, lambda: host(env.reset(seed=5)[0]), step, env.num_envs, mode), len(run))


def test_a_subclass_of_torch_policy_is_called(db):
    class Contrary(rollbook.TorchPolicy):
        def __call__(self, observations, context=None):
            return 1 - super().__call__(observations, context).action

    policy = Contrary(lambda batch: torch.tensor([1.0, 0.0]).expand(len(batch), 2), output="q_values")
    assert db.record(cartpoles(), policy, episodes=3, seed=0).read("action").all()


def test_a_vector_that_ignores_reset_mask(db):
    with contextlib.closing(db.wrap(cartpoles())) as env:
        env.reset(seed=0)
        env.step(np.zeros(3, int))
        env.reset(options={"reset_mask": np.array([True, False, False])})
        env.step(np.zeros(3, int))
    assert [len(episode) for episode in env.run.interrupted] == [1] * 6


def test_stable_baselines3(db):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    run = db.record(DummyVecEnv([partial(Solo, "rich", reuse=False)] * 2), "random", episodes=6, seed=4)
    plain = [Solo("rich") for _ in range(2)]
    assert [episode.seed for episode in run] == [4, 5, None, None, None, None]
    for episode in run:
        notes = solo_loop(plain[episode.index % 2], replaying(episode), episode.seed)
        for row in notes.tracks[""].rows:
            row["reward"] = np.float64(np.float32(row["reward"]))  # The vector's own cast.
        terminated, truncated = notes.tracks[""].ending
        notes.end("", terminated, truncated and not terminated)  # The vector does not say when both hold.
        assert_episode(episode, notes)

    env = VecMonitor(db.wrap(DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2), name="training"))
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(128)
    env.close()
    run = db.run("training")
    assert sorted(episode.total_reward for episode in run) == sorted(info["r"] for info in model.ep_info_buffer)
    assert sum(map(len, [*run, *run.interrupted])) == 128


def test_python_calls_do_not_depend_on_the_number_of_sub_environments(db):
    def calls(count):
        env, actions, found = db.wrap(cartpoles(count)), np.zeros(count, int), []
        env.reset(seed=0)
        sys.setprofile(lambda frame, event, argument: found.append(event) if event == "call" else None)
        try:
            for _ in range(30):
                env.step(actions)
        finally:
            sys.setprofile(None)
        env.close()
        return len(found)

    assert calls(1024) < 1.5 * calls(64)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_resumed_recording_equals_one_that_was_not_stopped(db, is_native):
    calls_left = 0

    def push(observations, context):
        nonlocal calls_left
        if (calls_left := calls_left - 1) == 0:
            raise KeyboardInterrupt
        return (observations[:, 2] > 0).astype(int)

    def record(name):
        env = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")
        return db.record(env, rollbook.batched(push, native=is_native), episodes=12, seed=0, name=name, resume=True)

    whole, calls_left = record("whole"), 42
    with pytest.raises(KeyboardInterrupt):
        record("stopped")
    kept = [episode.index for episode in db.run("stopped")]
    assert kept and kept != list(range(len(kept)))
    assert [one["observation"].tolist() for one in record("stopped")] == [one["observation"].tolist() for one in whole]
    assert db.verify() == []


def test_after_rows_are_lost_the_error_reaches_the_loop_and_no_episode_continues(db, monkeypatch):
    inner = IsaacLab(final="copy")
    env = db.wrap(inner, name="r")
    env.reset()
    play(env, inner, 5)
    whole = len(env.run)
    play(env, inner, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(VectorLog, "route", lambda *args: 1 / 0)
        print(env.run)
    for call in (partial(play, env, inner), env.close):
        with pytest.raises(ZeroDivisionError):
            call()
    assert len(db.run("r")) == whole > 0 and not db.run("r").interrupted


def test_small_steps_are_written_when_the_loop_pauses(db):
    env = db.wrap(gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point"), name="a", flush_every=0.05)
    with contextlib.closing(env):
        env.reset(seed=0)
        while not env.step(np.ones(2, int))[2].any():
            pass
        for _ in range(3000):
            if len(db.run("a")):
                break
            time.sleep(0.01)
        assert len(db.run("a"))


def test_a_tuple_of_columns_in_an_info_is_not_taken_for_rows():
    columns = np.array([1, 2]), np.array([3, 4])
    info = one_row_each({"pair": columns, "names": ("a", "b")}, 2, pytest.fail)
    assert info["pair"] is columns and info["names"] == ["a", "b"]
