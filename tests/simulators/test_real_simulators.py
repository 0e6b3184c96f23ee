"""The array simulators whose packages are large, each against a plain loop. `make simulators` installs them."""

import contextlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollbook
from array_simulators import Log, assert_recorded, assert_wrapped, host, replayed
from support import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore:.*final observation:rollbook.DataWarning")
SEED, COUNT = 5, 3


def check(db, make, reset, step, mode, final=True, policy="random", count=COUNT, **options):
    """Record a simulator, and repeat the stored actions on another in a plain loop."""
    run = db.record(make(), policy, episodes=2 * count, seed=SEED, **options)
    env = make()
    assert_recorded(run, replayed(run, lambda: host(reset(env)), partial(step, env), count, mode), 2 * count, final)
    return run


def check_wrap(db, make, reset, step, mode, actions, final=True):
    """The same loop on a wrapped simulator, with these actions [T, N, ...]."""
    with contextlib.closing(db.wrap(make())) as env:
        observation, log, waiting = host(reset(env)), Log(COUNT), np.zeros(COUNT, bool)
        for i in range(COUNT):
            log.begin(i, observation[i])
        for action in actions:
            observation, reward, terminated, truncated, last = map(host, step(env, action))
            for i in range(COUNT):
                done = bool(terminated[i] or truncated[i]) and not waiting[i]
                seen = last[i] if done and last is not None else observation[i]
                log.step(i, action[i], reward[i], seen, terminated[i], truncated[i])
                if waiting[i] or (done and mode == "same_step"):
                    log.begin(i, observation[i])
                waiting[i] = done and mode == "next_step"
    assert_wrapped(env.run, log, final)


def five_values(env, actions):
    *values, info = env.step(actions)
    return *values, info.get("final_observation")


@pytest.mark.parametrize("policy", ["random", lambda observation: int(observation[2] > 0)])
def test_envpool(db, policy):
    envpool = pytest.importorskip("envpool")
    make = partial(envpool.make_gymnasium, "CartPole-v1", num_envs=COUNT, max_episode_steps=15)
    assert (
        check(db, make, lambda env: env.reset()[0], five_values, "next_step", policy=policy).provenance["env"]
        == "CartPole"
    )
    make = partial(envpool.make_gymnasium, "Pendulum-v1", num_envs=COUNT, max_episode_steps=5)
    actions = np.random.default_rng(0).random((20, COUNT, 1), np.float32)
    check_wrap(db, make, lambda env: env.reset()[0], five_values, "next_step", actions)


def test_envpool_never_plays_the_same_starts_twice(db):
    envpool = pytest.importorskip("envpool")
    make = partial(envpool.make_gymnasium, "CartPole-v1", num_envs=COUNT)
    for options in ({"workers": 2}, {"part": (0, 2)}):
        with pytest.raises(rollbook.Error, match="takes its seed when it is made"):
            db.record(make, "random", episodes=6, seed=0, name="r", **options)
    for episodes in (3, 9):
        run = db.record(make, "random", episodes=episodes, seed=0, name="r", resume=True)
    assert len({episode["observation"][0].tobytes() for episode in run}) == 9


def test_envpools_partial_reset_and_asynchronous_mode(db):
    envpool = pytest.importorskip("envpool")
    with contextlib.closing(db.wrap(envpool.make_gymnasium("CartPole-v1", num_envs=COUNT))) as env:
        env.reset()
        env.step(np.zeros(COUNT, int))
        first, _ = env.reset(options={"reset_mask": np.array([False, False, True])})
        env.step(np.zeros(COUNT, int))
    assert [len(episode) for episode in env.run.interrupted] == [2, 2, 1, 1]
    assert env.run.interrupted[3]["observation"][0].tolist() == first[0].tolist()
    with pytest.raises(rollbook.Error, match="asynchronous"):
        db.wrap(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


def test_gymnax(db):
    gymnax = pytest.importorskip("gymnax")
    import jax
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    def policy(observations, context):
        assert isinstance(observations, jax.Array) and isinstance(context.t, jax.Array)
        return rollbook.Decision(observations[:, :1], clock=context.t)

    functions, parameters = gymnax.make("Pendulum-v1")
    make = partial(GymnaxToVectorGymWrapper, functions, COUNT, parameters.replace(max_steps_in_episode=5))
    native = rollbook.batched(policy, native=True)
    run = check(db, make, lambda env: env.reset(seed=SEED)[0], five_values, "same_step", policy=native)
    assert run.provenance["env"] == "Pendulum-v1" and run[4]["clock"].tolist() == [0, 1, 2, 3, 4]
    actions = np.random.default_rng(0).random((12, COUNT, 1), np.float32)
    check_wrap(db, make, lambda env: env.reset(seed=SEED)[0], five_values, "same_step", actions)
    with pytest.raises(rollbook.Error, match="GymnaxToVectorGymWrapper"):
        db.record(functions, "random")


def check_functional(db, env, keys, limit, **options):
    import jax

    step_function, states = jax.jit(env.step), []

    def reset(env):
        states.append(jax.jit(env.reset)(keys(jax.random.PRNGKey(SEED))))
        return states[-1].obs

    def step(env, actions):
        states.append(state := step_function(states[-1], actions))
        late = state.info["steps"] >= limit if getattr(env, "_full_reset", False) else state.info["truncation"] > 0
        return state.obs, state.reward, (state.done > 0) & ~late, late, None

    run = check(db, lambda: env, reset, step, "same_step", final=False, **options)
    assert any(episode.truncated for episode in run)


def pendulums():
    envs = pytest.importorskip("brax.envs")
    return envs.create("inverted_pendulum", episode_length=4, batch_size=COUNT, backend="positional")


def test_brax(db):
    check_functional(db, pendulums(), lambda key: key, 4)
    with pytest.raises(rollbook.Error, match="add_rollout"):
        db.wrap(pendulums())


@pytest.mark.parametrize("in_torch", [False, True])
def test_braxs_gym_wrappers(db, in_torch):
    functions = pendulums()
    from brax.envs.wrappers.gym import VectorGymWrapper
    from brax.envs.wrappers.torch import TorchWrapper

    env = TorchWrapper(VectorGymWrapper(functions), "cpu") if in_torch else VectorGymWrapper(functions)

    def reset(env):
        env.seed(SEED)
        return env.reset()

    def step(env, actions):
        observation, reward, done, info = env.step(torch.from_numpy(actions) if in_torch else actions)
        return observation, reward, done - info["truncation"], info["truncation"], None

    check(db, lambda: env, reset, step, "same_step", final=False)
    actions = np.random.default_rng(0).random((12, COUNT, 1), np.float32)
    check_wrap(db, lambda: env, reset, step, "same_step", actions, final=False)


@pytest.mark.parametrize("full_reset", [False, True])
def test_mujoco_playground(db, full_reset):
    playground = pytest.importorskip("mujoco_playground")
    import jax

    task = playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env = playground.wrapper.wrap_for_brax_training(task, episode_length=4, full_reset=full_reset)
    check_functional(db, env, lambda key: jax.random.split(key, COUNT), 4, num_envs=COUNT)


@pytest.mark.parametrize("in_vector", [False, True])
def test_maniskill(db, in_vector):
    pytest.importorskip("mani_skill.envs")
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    def make():
        env = gym.make(
            "Empty-v1", obs_mode="state", sim_backend="physx_cpu", render_backend="none", max_episode_steps=3
        )
        return ManiSkillVectorEnv(env) if in_vector else env

    def step(env, actions):
        observation, *values, last = five_values(env, torch.from_numpy(actions))
        if not in_vector and values[2].any():
            observation, last = env.reset(seed=SEED + 1)[0], observation
        return observation, *values, last

    run = check(db, make, lambda env: env.reset(seed=SEED)[0], step, "same_step", count=1)
    assert run.provenance["env"] == "Empty-v1" and run[1]["info.elapsed_steps"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("policy", ["random", lambda observation: observation[:2].clip(-1, 1), "wrap"])
@pytest.mark.parametrize("in_dicts", [False, True])
def test_vmas(db, policy, in_dicts):
    vmas = pytest.importorskip("vmas")
    settings = {"dict_spaces": in_dicts, "terminated_truncated": in_dicts}
    make = partial(vmas.make_env, "navigation", COUNT, n_agents=2, max_steps=3, **settings)
    names = [agent.name for agent in make().agents]

    def play(env, action_at):
        def listed(values):
            return list(values.values()) if in_dicts else values

        logs, observations = [Log(COUNT) for _ in names], env.reset(seed=SEED)
        for episode in range(2):
            for i in range(COUNT):
                observations = env.reset_at(i) if episode else observations
                for log, observation in zip(logs, listed(observations), strict=True):
                    log.begin(i, observation[i])
            for t in range(3):
                actions = [action_at(name, episode, t) for name in names]
                observations, rewards, *_ = env.step([torch.tensor(action) for action in actions])
                for log, *values in zip(logs, actions, listed(rewards), listed(observations), strict=True):
                    for i in range(COUNT):
                        log.step(i, *(value[i] for value in values), False, t == 2)
        return logs

    if policy == "wrap":
        with contextlib.closing(db.wrap(make())) as env:
            logs = play(env, lambda *_, rng=np.random.default_rng(0): rng.random((COUNT, 2), np.float32))  # noqa: B008
        run = env.run
    else:
        run = db.record(make(), policy, episodes=2 * COUNT, seed=SEED)
        logs = play(
            make(), lambda name, k, t: np.array([run[k * COUNT + i].agent(name)["action"][t] for i in range(COUNT)])
        )
    assert run.provenance["env"] == "navigation" and list(run[0].agents) == names
    for name, log in zip(names, logs, strict=True):
        assert_recorded(run, log, 2 * COUNT, agent=name)


def test_the_example_of_a_scan(tmp_path):
    pytest.importorskip("gymnax")
    python(ROOT / "examples" / "scan.py", cwd=tmp_path)
    with rollbook.open(tmp_path / "lab") as db:
        [run] = db.runs()
        assert len(run) > 64 and all(episode.total_reward == len(episode) for episode in list(run)[:64])
