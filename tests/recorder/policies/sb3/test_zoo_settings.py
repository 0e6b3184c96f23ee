"""The RL Zoo's env_wrapper, env_kwargs, frame_stack and normalize, as the Zoo writes them."""

import contextlib
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec

import rollbook
from support import assert_same, plain_loop

contrib = pytest.importorskip("sb3_contrib")

import stable_baselines3 as sb3  # noqa: E402
import yaml  # noqa: E402
from sb3_contrib.common.wrappers import TimeFeatureWrapper  # noqa: E402

TIME_FEATURE = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


@pytest.fixture
def zoo_agent(tmp_path):
    """Saves an untrained agent for `env`, with its settings as the Zoo lays them out, and loads it."""

    def save(env, algorithm=sb3.A2C, arguments=None, **settings):
        (tmp_path / "Env-v0").mkdir(exist_ok=True)
        for name, values in (("config", settings), ("args", arguments or {})):
            (tmp_path / "Env-v0" / f"{name}.yml").write_text(yaml.dump(OrderedDict(sorted(values.items()))))
        options = {"buffer_size": 10} if algorithm in (contrib.TQC, sb3.SAC, sb3.DQN) else {}
        model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}, **options)
        model.save(tmp_path / "Env-v0.zip")
        return model, rollbook.load_sb3(tmp_path / "Env-v0.zip")

    return save


def assert_plays(episode, model, env):
    want = plain_loop(
        env, lambda seen: model.predict(seen, deterministic=True)[0], episode.seed, max_steps=len(episode)
    )
    for column, rows in want.items():
        assert_same(episode[column], rows)


def observing(size):
    env = gym.make("Pendulum-v1")
    env.observation_space = spaces.Box(-9, 9, (size,))
    return env


@pytest.mark.parametrize(
    "spelling",
    [TIME_FEATURE, [TIME_FEATURE], "utils.wrappers.TimeFeatureWrapper", [{TIME_FEATURE: None}], TimeFeatureWrapper],
)
@pytest.mark.parametrize("env", ["Pendulum-v1", gym.spec("Pendulum-v1")], ids=["id", "spec"])
def test_a_wrapper_is_applied(db, zoo_agent, spelling, env):
    wrapped = TimeFeatureWrapper(gym.make("Pendulum-v1"))
    model, policy = zoo_agent(wrapped, env_wrapper=spelling)
    assert_plays(db.record(env, policy, seed=1, max_steps=4)[0], model, wrapped)


def test_a_wrapper_that_the_caller_applied_is_not_applied_again(db, zoo_agent):
    wrapped = TimeFeatureWrapper(gym.make("Pendulum-v1"))
    model, policy = zoo_agent(wrapped, env_wrapper=TIME_FEATURE)
    assert_plays(db.record(wrapped, policy, seed=1, max_steps=4)[0], model, wrapped)


def test_a_replay_adds_the_runs_wrappers_to_an_environment_that_lacks_them(db, zoo_agent):
    def make():
        return gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=3)

    policy = zoo_agent(observing(4), env_wrapper=TIME_FEATURE)[1]
    first, second = db.record("Pendulum-v1", policy, seed=0, episodes=2, env_kwargs={"max_episode_steps": 3})
    db.render(first, env=make)
    db.render(second, env=TimeFeatureWrapper(make()))
    assert len(first["frame"]) == len(second["frame"]) == 4
    assert_same(db.branch(first, 1, policy, env=make)[0]["observation"], first["observation"])


def test_a_branch_names_the_settings_in_which_its_agent_differs(db, zoo_agent):
    def agent(skip=None, **settings):
        wrappers = skip and [{"rl_zoo3.wrappers.FrameSkip": {"skip": skip}}]
        return zoo_agent("Pendulum-v1", contrib.TQC, env_wrapper=wrappers, **settings)[1]

    bare, skipping = (db.record("Pendulum-v1", policy, seed=0, max_steps=3)[0] for policy in (agent(), agent(2)))
    assert_same(db.branch(skipping, 1, agent(2))[0]["observation"], skipping["observation"])
    for parent, policy, difference in (
        (bare, agent(2, env_kwargs={"g": 2.0}), r"with '.*FrameSkip', 'g=2\.0'"),
        (skipping, agent(3), r"without '.*FrameSkip\(skip=2\)'"),
        (skipping, agent(), r"without '.*FrameSkip\(skip=2\)'"),
    ):
        with pytest.warns(rollbook.DataWarning, match=f"trained {difference}, unlike"):
            branch = db.branch(parent, 1, policy)
        assert all(branch.provenance[key] == parent.run.provenance[key] for key in ("wrappers", "env_kwargs"))


def test_a_sweep_inspects_the_callers_environment_once(db, zoo_agent, tmp_path):
    policy, made = zoo_agent(observing(4), env_wrapper=TIME_FEATURE)[1], []
    for step in range(3):
        (tmp_path / f"{step}.pt").write_text(str(step))

    def make():
        made.append(TimeFeatureWrapper(gym.make("Pendulum-v1")))
        return made[-1]

    db.sweep(make, lambda path: policy, tmp_path / "{step}.pt", name="zoo", max_steps=1)
    assert len(made) == 3 + 2  # One more is made before any run starts, to check it.


def test_history_and_frame_skip_and_their_replay(db, zoo_agent):
    wrappers = [{"rl_zoo3.wrappers.FrameSkip": {"skip": 2}}, {"rl_zoo3.wrappers.HistoryWrapper": {"horizon": 2}}]
    episode = db.record("Pendulum-v1", zoo_agent(observing(8), env_wrapper=wrappers)[1], seed=0, max_steps=3)[0]
    env = gym.make("Pendulum-v1")
    seen, actions = [np.zeros(3), env.reset(seed=0)[0]], [np.zeros(1)] * 2
    for t, action in enumerate(episode["action"]):
        np.testing.assert_array_equal(episode["observation"][t], np.concatenate([*seen[-2:], *actions[-2:]]))
        first, second = env.step(action), env.step(action)
        assert episode["reward"][t] == first[1] + second[1]
        seen, actions = [*seen, second[0]], [*actions, action]
    db.render(episode)
    assert len(episode["frame"]) == 4


@pytest.mark.parametrize("where", ["config", "args"])
@pytest.mark.parametrize("spelling", [{"g": 2.0}, "dict(g=2.0)", "{'g': 2.0}"])
def test_env_kwargs_apply_and_the_callers_win(db, zoo_agent, where, spelling):
    settings = {"env_kwargs": spelling}
    model, policy = zoo_agent("Pendulum-v1", contrib.TQC, **settings if where == "config" else {"arguments": settings})
    for given, gravity in ((None, 2.0), ({"g": 5.0}, 5.0)):
        run = db.record("Pendulum-v1", policy, seed=0, max_steps=3, env_kwargs=given)
        assert run.provenance["env_kwargs"] == {"g": gravity}
        assert_plays(run[0], model, gym.make("Pendulum-v1", g=gravity))


class FrameSkip(gym.Wrapper):
    """A user's own copy of the Zoo's wrapper, with a skip of 2."""

    def step(self, action):
        first, (observation, reward, *rest) = self.env.step(action), self.env.step(action)
        return observation, first[1] + reward, *rest


SKIP = [{"rl_zoo3.wrappers.FrameSkip": {"skip": 2}}]


@pytest.mark.parametrize(
    ("algorithm", "env", "kwargs"),
    [
        (sb3.PPO, "Pendulum-v1", {"g": 2.0}),
        (sb3.SAC, "Pendulum-v1", {"g": 2.0}),
        (sb3.DQN, "MountainCar-v0", {"goal_velocity": 0.1}),
    ],
)
def test_settings_apply_to_an_id_whose_spaces_fit_without_them(db, zoo_agent, algorithm, env, kwargs):
    model, policy = zoo_agent(env, algorithm, env_kwargs=kwargs, env_wrapper=SKIP)
    run = db.record(env, policy, seed=0, max_steps=3)
    assert_plays(run[0], model, FrameSkip(gym.make(env, **kwargs)))
    assert run.provenance["env_kwargs"] == kwargs


def test_an_id_that_needs_the_zoos_arguments_and_brings_its_own_wrapper(db, zoo_agent, monkeypatch):
    spec = EnvSpec("Own-v0", lambda g: FrameSkip(PendulumEnv(g=g)))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    model, policy = zoo_agent("Pendulum-v1", env_kwargs={"g": 2.0}, env_wrapper=SKIP)
    assert_plays(db.record("Own-v0", policy, seed=0, max_steps=3)[0], model, FrameSkip(PendulumEnv(g=2.0)))


@pytest.mark.parametrize(
    "given",
    [lambda make: make, lambda make: make(), lambda make: gym.vector.SyncVectorEnv([make])],
    ids=["function", "instance", "vector"],
)
def test_the_callers_environment_is_taken_as_given_unless_it_lacks_a_known_wrapper(db, zoo_agent, given):
    def bare():
        return gym.make("Pendulum-v1", max_episode_steps=6)

    model, policy = zoo_agent("Pendulum-v1", env_kwargs={"g": 2.0}, env_wrapper=[*SKIP, "mine.Unknown"])
    with pytest.raises(rollbook.Error, match=r"in 'rl_zoo3.wrappers.FrameSkip', which this one lacks.*pass its id"):
        db.record(given(bare), policy, seed=0)
    assert not db.path.exists()
    assert_plays(db.record(given(lambda: FrameSkip(bare())), policy, seed=0)[0], model, FrameSkip(bare()))


def test_a_time_limit_among_the_wrappers(db, zoo_agent):
    policy = zoo_agent("Pendulum-v1", env_wrapper=[{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 3}}])[1]
    assert len(db.record("Pendulum-v1", policy, seed=0)[0]) == 3
    assert len(db.record(gym.make("Pendulum-v1", max_episode_steps=3), policy, seed=0)[0]) == 3
    with pytest.raises(rollbook.Error, match="TimeLimit', which this one lacks"):
        db.record(gym.make("Pendulum-v1"), policy)


def test_a_time_limit_among_the_env_kwargs(db, zoo_agent):
    policy = zoo_agent("Pendulum-v1", contrib.TQC, env_kwargs={"max_episode_steps": 3})[1]
    assert len(db.record("Pendulum-v1", policy, seed=0)[0]) == 3
    assert len(db.record("Pendulum-v1", policy, seed=0, env_kwargs={"max_episode_steps": 2})[0]) == 2


def test_a_vector_in_other_processes_is_taken_as_given(db, zoo_agent):
    model, policy = zoo_agent("Pendulum-v1", env_wrapper=SKIP)
    vector = gym.make_vec("Pendulum-v1", 1, "async", wrappers=[FrameSkip], max_episode_steps=4)
    with contextlib.closing(vector):
        assert_plays(db.record(vector, policy, seed=0)[0], model, FrameSkip(gym.make("Pendulum-v1")))


def test_the_zoos_environments_without_velocities(db, zoo_agent):
    policy = zoo_agent("Pendulum-v1", contrib.TQC, arguments={"env": "PendulumNoVel-v1"})[1]
    seen = db.record("Pendulum-v1", policy, seed=0, max_steps=3).read("observation")
    assert seen[:, :2].all() and not seen[:, 2].any()


def test_nothing_in_the_settings_is_imported_or_evaluated(db, zoo_agent, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(rollbook.Error, match=r"'mine\.HistoryWrapper', which rollbook does not know"):
        db.record("Pendulum-v1", zoo_agent("Pendulum-v1", env_wrapper="mine.HistoryWrapper")[1])
    with pytest.raises(rollbook.Error, match="must hold plain values"):
        zoo_agent("Pendulum-v1", env_kwargs="dict(g=__import__('mine'))")


def test_an_atari_episode_is_a_whole_game_with_its_own_score(db, zoo_agent):
    pytest.importorskip("cv2")
    env = gym.make("CartPole-v1")
    env.observation_space, env.action_space = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4)
    policy = zoo_agent(
        env,
        env_wrapper=["stable_baselines3.common.atari_wrappers.AtariWrapper"],
        frame_stack=4,
        arguments={"env": "BreakoutNoFrameskip-v4"},
    )[1]
    with pytest.warns(rollbook.DataWarning, match="differ in frame skip"):
        db.record("ALE/Breakout-v5", policy, max_steps=1)
    first, second = db.record("BreakoutNoFrameskip-v4", policy, episodes=2, seed=0, max_steps=1000)
    assert first["observation"].shape[1:] == (84, 84, 1) and first.terminated
    assert list(dict.fromkeys(second["info.lives"].tolist())) == [5, 4, 3, 2, 1, 0]
    assert first.total_reward == first["info.episode.r"][-1]


@pytest.mark.parametrize("count", [1, 2])
def test_an_id_whose_entry_point_has_wrappers_of_its_own(db, zoo_agent, count):
    def make():
        env = gym.wrappers.FlattenObservation(PendulumEnv())
        return env if count == 1 else gym.wrappers.ClipReward(env, -1, 1)

    spec = EnvSpec("Own-v0", make, max_episode_steps=4)
    model, policy = zoo_agent(wrapped := TimeFeatureWrapper(gym.make(spec)), env_wrapper=TIME_FEATURE)
    assert_plays(db.record(spec, policy, seed=1)[0], model, wrapped)
