"""Stand-ins for the array simulators that need a GPU, written from their source, and a check against a plain loop.

Every stand-in holds a `World`, which notes each episode as it really happened. It overwrites its arrays in place.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from reference_envs import row_of
from support import assert_same

STATE, PUSH = spaces.Box(-99, 99, (3,), np.float32), spaces.Box(-1, 1, (2,), np.float32)


def host(value):
    """A copy, in NumPy."""
    if hasattr(value, "keys"):
        return {key: host(item) for key, item in value.items()}
    return None if value is None else np.array(value.cpu().numpy() if isinstance(value, torch.Tensor) else value)


class Log:
    """Each sub-environment's episodes, one row at a time."""

    def __init__(self, count):
        self.episodes = [[] for _ in range(count)]

    def begin(self, i, observation):
        self.episodes[i].append(
            SimpleNamespace(observation=[host(observation)], action=[], reward=[], info=[], end=None)
        )

    def step(self, i, action, reward, observation, terminated, truncated, **info):
        episode = self.episodes[i][-1]
        if episode.end is None:
            episode.observation.append(host(observation))
            episode.action.append(host(action))
            episode.reward.append(float(reward))
            episode.info.append(host(info))
            episode.end = (bool(terminated), bool(truncated)) if terminated or truncated else None

    def finished(self):
        return [episode for own in self.episodes for episode in own if episode.end]


def assert_logged(episode, logged, final=True):
    """`final` says whether the last observation is stored."""
    assert (len(episode), episode.terminated, episode.truncated) == (len(logged.action), *logged.end)
    observations, info = episode["observation"], episode["info"]
    for t, observation in enumerate(logged.observation[:-1]):
        assert_same(host(row_of(observations, t)), observation)
    last = row_of(observations, len(episode))
    if final:
        assert_same(host(last), logged.observation[-1])
    else:
        assert last is None or last == {}
    assert_same(episode["action"], np.array(logged.action))
    assert episode["reward"].tolist() == logged.reward
    for t, own in enumerate(logged.info):
        for key, value in own.items():
            assert row_of(info, t)[key] == value


def assert_recorded(run, log, episodes, final=True, agent=""):
    """Of N sub-environments, number j gave the episodes j, j + N, ..."""
    count = len(log.episodes)
    assert [episode.index for episode in run] == list(range(episodes)) and run.complete and not run.interrupted
    for episode in run:
        assert_logged(episode.agent(agent), log.episodes[episode.index % count][episode.index // count], final)


def assert_wrapped(run, log, final=True, agent=""):
    """The run has every finished episode, and no other."""

    def key(actions, rewards):
        return np.array(actions).tobytes(), list(rewards)

    expected = sorted(log.finished(), key=lambda logged: key(logged.action, logged.reward))
    stored = sorted((one.agent(agent) for one in run), key=lambda own: key(own["action"], own["reward"]))
    assert len(stored) == len(expected) > len(log.episodes)
    for episode, logged in zip(stored, expected, strict=True):
        assert_logged(episode, logged, final)


class World:
    """N bodies whose state depends on every action. Each falls at random, or runs out of time after 4 steps."""

    device = "cpu"  # Of its tensors.

    def __init__(self, count, key=None):
        self.count, self.key, self.log, self.rng = count, key, Log(count), np.random.default_rng(0)
        self.state, self.reward = np.zeros((count, 3), np.float32), np.zeros(count, np.float32)
        self.fell, self.late, self.won = np.zeros((3, count), bool)
        self.clock, self.buffers = np.zeros(count, int), {}

    def tensor(self, name):
        """One of its arrays as a tensor, which stays the same object and is kept up to date."""
        if name not in self.buffers:
            self.buffers[name] = torch.tensor(getattr(self, name), device=self.device)
        return self.buffers[name]

    def update_tensors(self):
        for name, tensor in self.buffers.items():
            tensor.copy_(torch.from_numpy(getattr(self, name)))

    def seen(self, state):
        return state if self.key is None else {self.key: state}

    def reset(self, rows=None):
        for i in range(self.count) if rows is None else np.arange(self.count)[host(rows)]:
            self.state[i], self.clock[i] = self.rng.random(3), 0
            self.log.begin(i, self.seen(self.state[i]))
        self.update_tensors()

    def step(self, actions, skipped=(), tells=False):
        assert not isinstance(actions, torch.Tensor) or actions.device.type == self.device
        sent, actions = actions, host(actions)
        for i in range(self.count):
            self.reward[i], self.fell[i], self.late[i] = 0, False, False
            if i not in skipped:
                self.clock[i] += 1
                self.state[i] += self.rng.random(3) + float(actions[i].sum())
                self.reward[i], self.late[i] = self.state[i].sum(), self.clock[i] >= 4
                self.fell[i] = not self.late[i] and self.rng.random() < 0.25
                self.won[i] = self.fell[i]
                info = {"success": self.won[i]} if tells else {}
                own = self.reward[i], self.seen(self.state[i]), self.fell[i], self.late[i]
                self.log.step(i, actions[i], *own, **info)
        sent[...] = 0  # As a simulator that clips in place.
        self.update_tensors()
        return self.fell | self.late

    def tensors(self):
        return map(self.tensor, ("state", "reward", "fell", "late"))


class IsaacLab(gym.Env):
    is_vector_env, step_dt = True, 0.02
    single_observation_space, single_action_space = spaces.Dict(policy=STATE), PUSH

    def __init__(self, num_envs=3, final=None):
        """`final` is "copy", "alias" (of the live buffer), "stale" (never renewed) or None."""
        self.num_envs, self.world, self.final = num_envs, World(num_envs, "policy"), final
        self.cfg = SimpleNamespace(compute_final_obs=final in ("copy", "alias"), is_finite_horizon=True)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(PUSH, num_envs)
        self.state, self.reward, self.reset_terminated, self.reset_time_outs = self.world.tensors()
        self.extras = {"final_obs": {"policy": torch.zeros_like(self.state)}} if final == "stale" else {}
        self.termination_manager = SimpleNamespace(
            active_terms=["success"], get_term=lambda name: self.world.tensor("won")
        )

    def reset(self, seed=None, env_ids=None, options=None):
        self.world.reset(env_ids)
        return {"policy": self.state}, self.extras

    def step(self, action):
        assert isinstance(action, torch.Tensor)
        done = self.world.step(action, tells=True)
        if done.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {"policy": self.state.clone() if self.final == "copy" else self.state}
            self.extras["log"] = {"Episode_Reward/alive": torch.tensor(0.5)}
            self.world.reset(done)
        return {"policy": self.state}, self.reward, self.reset_terminated, self.reset_time_outs, self.extras


class RslRlWrapper:
    num_actions = 2

    def __init__(self, env):
        self.env, self.unwrapped, self.num_envs = env, env.unwrapped, env.unwrapped.num_envs
        self.world = self.unwrapped.world

    @property
    def episode_length_buf(self):
        return self.world.tensor("clock")

    def seed(self, seed=-1):
        return seed

    def reset(self):
        return self.env.reset()

    def get_observations(self):
        return {"policy": self.unwrapped.state}

    def step(self, actions):
        observation, reward, terminated, truncated, extras = self.env.step(actions)
        return observation, reward, (terminated | truncated).long(), extras

    def close(self):
        self.env.close()


class Genesis:
    num_actions, dt = 2, 0.02

    def __init__(self, num_envs=3):
        self.num_envs, self.world, self.extras = num_envs, World(num_envs, "policy"), {}
        self.state, self.reward, _, self.late = self.world.tensors()

    def reset(self):
        self.world.reset()
        return {"policy": self.state}

    def step(self, actions):
        done = self.world.step(actions)
        self.extras |= {"time_outs": self.late.float(), "episode": {"rew_alive": 0.5}}
        self.world.reset(done)
        return {"policy": self.state}, self.reward, torch.tensor(done, device=World.device), self.extras


class ManiSkill(gym.Env):
    control_timestep, device, render_mode = 0.05, "cpu", "rgb_array"
    single_observation_space, single_action_space = STATE, PUSH

    def __init__(self, num_envs=3):
        self.num_envs, self.world = num_envs, World(num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # As once a ManiSkillVectorEnv has been made.
        self.observation_space, self.action_space = batch_space(STATE, num_envs), batch_space(PUSH, num_envs)

    def reset(self, seed=None, options=None):
        self.world.reset((options or {}).get("env_idx"))
        info = {"success": torch.zeros_like(self.world.tensor("won")), "reconfigure": False}
        return self.world.tensor("state").clone(), info

    def step(self, action):
        self.world.step(action, tells=True)
        info = {"success": self.world.tensor("won").clone(), "elapsed_steps": self.world.tensor("clock")}
        return *(tensor.clone() for tensor in self.world.tensors()), info

    def render(self):
        return torch.tensor(self.world.clock, dtype=torch.uint8).reshape(-1, 1, 1, 1).expand(-1, 4, 6, 3)


class ManiSkillVector(VectorEnv):
    def __init__(self, num_envs=3, auto_reset=True):
        self._env, self.num_envs, self.auto_reset = ManiSkill(num_envs), num_envs, auto_reset
        self.world, self.metadata = self._env.world, self._env.metadata
        self.single_observation_space, self.single_action_space = STATE, PUSH

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    def step(self, actions):
        observation, reward, terminated, truncated, info = self._env.step(actions)
        if (done := terminated | truncated).any() and self.auto_reset:
            final = {"final_observation": observation, "final_info": {key: one.clone() for key, one in info.items()}}
            observation, info = self.reset(options={"env_idx": done.nonzero()[:, 0]})
            info |= final | dict.fromkeys(("_final_info", "_final_observation", "_elapsed_steps"), done)
        return observation, reward, terminated, truncated, info


class Puffer:
    single_observation_space, single_action_space = STATE, PUSH

    def __init__(self, num_envs=3, emulated=True):
        self.num_envs = self.num_agents = self.agents_per_batch = num_envs
        self.emulated, self.world, self.done = emulated, World(num_envs), np.zeros(num_envs, bool)

    def reset(self, seed=42):
        self.world.reset()
        self.done[:] = False
        return self.world.state, []

    def step(self, actions):
        world, waiting = self.world, self.done if self.emulated else np.zeros(self.num_envs, bool)
        self.done = world.step(actions, skipped=np.flatnonzero(waiting))
        world.reset(waiting if self.emulated else self.done)
        return world.state, world.reward, world.fell, world.late, [{"score": 1.0}] * int(self.done.sum())

    def recv(self):
        raise NotImplementedError


class SameStepVector(VectorEnv):
    """A vector of one's own, with the final observation under `key` and no `final_info`."""

    single_observation_space, single_action_space = STATE, PUSH

    def __init__(self, num_envs=3, key="final_observation", info=None):
        self.num_envs, self.world, self.key, self.info = num_envs, World(num_envs), key, info or {}
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        self.world.reset()
        return self.world.state, {}

    def step(self, actions):
        world = self.world
        done = world.step(actions, tells=True)
        info = {"success": world.won, self.key: world.state.copy(), f"_{self.key}": done} | self.info
        world.reset(done)
        return world.state, world.reward, world.fell, world.late, info


class Robots(gym.Env):
    """Isaac Lab's interface in torch alone, which never waits for its device. Each step pays 1, until the time limit.

    Row i's limit is `limits[i]`. An observation is the row, the episode's true step, and the sum of its actions.
    """

    is_vector_env, single_observation_space, single_action_space = True, spaces.Dict(policy=STATE), PUSH

    def __init__(self, limits, device="cpu", random_clocks=False):
        self.num_envs, self.device, self.random_clocks, self.steps_taken = len(limits), device, random_clocks, 0
        self.limits = torch.tensor(limits, device=device)
        self.episode_length_buf = torch.zeros_like(self.limits)
        self.state = torch.zeros(self.num_envs, 3, device=device)
        self.state[:, 0] = torch.arange(self.num_envs, device=device)

    def reset(self, seed=None, env_ids=None, options=None):
        rows = slice(None) if env_ids is None else env_ids
        self.state[rows, 1:], self.episode_length_buf[rows] = 0, 0
        if self.random_clocks and env_ids is None:
            self.episode_length_buf[:] = torch.rand(self.num_envs, device=self.device) * self.limits
        return {"policy": self.state}, {}

    def reset_to(self, state, env_ids):
        self.reset(env_ids=env_ids)
        self.state[env_ids, 2] = state
        return {"policy": self.state}, {}

    def step(self, action):
        self.steps_taken += 1
        self.episode_length_buf += 1
        self.state[:, 1] += 1
        self.state[:, 2] += action.sum(1)
        late, extras = self.episode_length_buf >= self.limits, {"final_obs": {"policy": self.state.clone()}}
        self.state[:, 1:] *= ~late[:, None]
        self.episode_length_buf *= ~late
        return {"policy": self.state}, torch.ones_like(self.state[:, 0]), torch.zeros_like(late), late, extras


def assert_robots_played(episodes, start=0.0):
    """Each observation follows from the actions before it."""
    for episode in episodes:
        states, pushes = episode["observation.policy"], episode["action"].reshape(len(episode), -1).sum(1)
        assert len(set(states[:, 0])) == 1 and states[:, 1].tolist() == list(range(len(episode) + 1))
        np.testing.assert_allclose(states[:, 2], start + np.r_[0, pushes.cumsum()], atol=1e-3)


def replayed(run, reset, step, count, mode, limit=400):
    """The log of a plain loop over a real simulator, which repeats the actions of a recorded run.

    `step(actions)` gives the observation, reward, both flags and, under same-step autoreset, the final observation.
    """
    log, observation = Log(count), reset()
    queues = [[action for episode in list(run)[i::count] for action in episode["action"]] for i in range(count)]
    waiting, idle = np.zeros(count, bool), queues[0][0]
    for i in range(count):
        log.begin(i, observation[i])
    for _ in range(limit):
        if not any(queues):
            return log
        actions = np.array([queues[i].pop(0) if queues[i] and not waiting[i] else idle for i in range(count)])
        observation, reward, terminated, truncated, final = map(host, step(actions))
        for i in range(count):
            done = terminated[i] or truncated[i]
            if not waiting[i]:
                seen = observation[i] if final is None or not done else final[i]
                log.step(i, actions[i], reward[i], seen, terminated[i], truncated[i])
            if waiting[i] or (done and mode == "same_step"):
                log.begin(i, observation[i])
            waiting[i] = done and mode == "next_step" and not waiting[i]
    raise AssertionError("the run has more steps than the limit")
