"""Every way into a database stores what a plain loop sees, on generated spaces, infos, endings and autoreset modes."""

import contextlib
import copy
import itertools
import tempfile
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, strategies as st

import rollbook
from support import assert_same, blocks_of

boxes = st.builds(
    lambda shape, dtype: spaces.Box(0, 100, shape, dtype),
    st.sampled_from([(1,), (3,), (2, 2), (20, 20, 3)]),
    st.sampled_from([np.float32, np.float64, np.uint8, np.int32]),
)
arrays = boxes | st.sampled_from([spaces.Discrete(5, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)])


def trees_of(leaves):
    def containers(parts):
        as_dict = st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(spaces.Dict)
        return as_dict | st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=3)


INFOS = {
    "count": lambda rng: int(rng.integers(-3, 3)),
    "speed": lambda rng: rng.random(),
    "contact": lambda rng: bool(rng.random() < 0.5),
    "force": lambda rng: rng.random(2).astype(np.float32),
    "said": lambda rng: "é" * int(rng.integers(1, 90)),
    "inner": lambda rng: {"depth": rng.random()},
}


@dataclass
class World:
    observation_space: gym.Space
    action_space: gym.Space
    infos: dict  # By key, the share of steps that have it.
    longest: int
    block_bytes: int | None
    played: list = field(default_factory=list)


def worlds(leaves=arrays):
    infos = st.dictionaries(st.sampled_from(list(INFOS)), st.sampled_from([0.3, 1]))
    sizes = st.sampled_from([1, 2000, None])
    return st.builds(
        World, trees_of(leaves), trees_of(leaves), infos, st.sampled_from([1, 4, 40]), sizes, st.builds(list)
    )


any_worlds = worlds(arrays | st.just(spaces.Text(5, min_length=0)))


class Generated(gym.Env):
    """Notes in `world.played` all that it gives and gets. It overwrites the arrays of its last step."""

    render_mode = "rgb_array"

    def __init__(self, world):
        self.world, self.given = world, None
        self.observation_space, self.action_space = map(copy.deepcopy, (world.observation_space, world.action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = self.np_random.integers(1, self.world.longest + 1)
        self.notes = {"observation": [], "action": [], "reward": [], "info": [], "frame": [], "end": None}
        self.world.played.append(self.notes)
        return self.observe(), {}

    def step(self, action):
        rng, self.left = self.np_random, self.left - 1
        info = {key: INFOS[key](rng) for key, share in self.world.infos.items() if rng.random() < share}
        reward, end = rng.normal(), [(True, False), (False, True), (True, True)][rng.integers(3)]
        for name, value in {"action": action, "reward": reward, "info": info}.items():
            self.notes[name].append(copy.deepcopy(value))
        self.notes["end"] = None if self.left else end
        return self.observe(), reward, *(self.notes["end"] or (False, False)), info

    def observe(self):
        self.notes["observation"].append(observation := self.observation_space.sample())
        self.notes["frame"].append(np.full((2, 3, 3), self.np_random.integers(256), np.uint8))
        if isinstance(self.given, np.ndarray):
            self.given[...] = observation
        else:
            self.given = copy.deepcopy(observation)
        given, self.given = self.given, self.given if isinstance(self.given, np.ndarray) else None
        return given

    def render(self):
        return self.notes["frame"][-1]


@contextlib.contextmanager
def lab(world):
    world.played.clear()
    with tempfile.TemporaryDirectory() as folder, blocks_of(world.block_bytes), rollbook.open(folder) as db:
        yield db
        assert db.verify() == []


def finished(world):
    return [notes for notes in world.played if notes["end"]]


def assert_stored(episodes, world, count=None):
    """Each episode is one that was played. Its first reward, which is random, says which."""
    played = {notes["reward"][0]: notes for notes in reversed(finished(world))}  # An idle row may repeat a seed.
    assert len({episode["reward"][0] for episode in episodes}) == len(episodes) == (count or len(played))
    for episode in episodes:
        notes = played[episode["reward"][0]]
        assert (episode.terminated, episode.truncated) == notes["end"]
        assert episode.total_reward == sum(notes["reward"])
        for name in ("observation", "action", "reward", "info", *["frame"] * ("frame" in episode)):
            assert_same(list(episode._rows(name)), notes[name])


def sampling(space):
    def act(observation, context):
        space.seed(int(context.rng.integers(2**31)))
        return rollbook.Decision(space.sample(), seen=observation)

    return act


def play(env, episodes):
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


@given(any_worlds, st.integers(1, 3), st.booleans(), st.sampled_from([None, *AutoresetMode]))
def test_record(world, num_envs, is_random, mode):
    def make():
        return SyncVectorEnv([lambda: Generated(world)] * num_envs, autoreset_mode=mode) if mode else Generated(world)

    with lab(world) as db:
        policy, frames = "random" if is_random else sampling(world.action_space), mode is not AutoresetMode.SAME_STEP
        run = db.record(make, policy, episodes=5, num_envs=num_envs, seed=0, frames=frames)
        assert_stored(run, world, 5)
        for episode in () if is_random else run:
            assert_same(list(episode._rows("seen")), list(episode._rows("observation"))[:-1])


@given(any_worlds)
def test_wrap_and_then_derive_render_and_branch(world):
    with lab(world) as db:
        with contextlib.closing(db.wrap(Generated(world))) as env:
            play(env, 3)
        assert_stored(run := env.run, world)
        db.derive(run, sampling(world.action_space), name="again")
        for episode in run:
            assert_same(list(episode._rows("derived.again.seen")), list(episode._rows("observation"))[:-1])
        db.render(run, lambda: Generated(world))
        assert all("frame" in episode for episode in run)
        assert_stored(run, world)
        world.played.clear()
        branch = db.branch(run[1], step := len(run[1]) // 2, sampling(world.action_space), env=Generated(world), seed=7)
        assert_stored(branch, world)
        assert_same(list(branch[0]._rows("action"))[:step], list(run[1]._rows("action"))[:step])


@given(any_worlds, st.integers(1, 3), st.sampled_from(AutoresetMode))
def test_wrap_a_vector(world, num_envs, mode):
    vector = SyncVectorEnv([lambda: Generated(world)] * num_envs, autoreset_mode=mode)
    with lab(world) as db:
        with contextlib.closing(db.wrap(vector)) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            for _ in range(world.longest + 5):
                done = np.logical_or(*env.step(env.action_space.sample())[2:4])
                if mode is AutoresetMode.DISABLED and done.any():
                    env.reset(options={"reset_mask": done})
        assert_stored(env.run, world)
        cut_short = [len(notes["reward"]) for notes in world.played if notes["reward"] and not notes["end"]]
        assert sorted(map(len, env.run.interrupted)) == sorted(cut_short)


def stacked(space, rows):
    return concatenate(space, rows, create_empty_array(space, len(rows)))


@given(worlds(), st.booleans())
def test_add_episode(world, as_arrays):
    with lab(world) as db:
        play(Generated(world), 3)
        with db.writer() as writer:
            for notes in world.played:
                columns = {name: notes[name] for name in ("observation", "action", "reward", "info", "frame")}
                for name in ("observation", "action") if as_arrays else ():
                    columns[name] = stacked(getattr(world, f"{name}_space"), notes[name])
                writer.add_episode(**columns, terminated=notes["end"][0], truncated=notes["end"][1])
        assert_stored(writer.run, world)


@given(worlds(), st.integers(1, 3), st.sampled_from(["same_step", "next_step"]), st.integers(1, 20))
def test_add_rollout(world, num_envs, autoreset, size):
    def rows_of(notes):
        ends = [(False, False)] * (len(notes["reward"]) - 1) + [notes["end"]]
        seen = notes["observation"]
        rows = list(zip(seen, notes["action"], notes["reward"], notes["info"], ends, seen[1:], strict=False))
        return rows + [(seen[-1], *rows[-1][1:4], (False, False), seen[-1])] * (autoreset == "next_step")

    def by_step(value):
        if isinstance(value, dict):
            return {key: by_step(part) for key, part in value.items()}
        return tuple(map(by_step, value)) if isinstance(value, tuple) else value.reshape(-1, num_envs, *value.shape[1:])

    with lab(world) as db:
        play(Generated(world), 3 * num_envs)
        lanes = [[row for notes in world.played[i::num_envs] for row in rows_of(notes)] for i in range(num_envs)]
        steps = list(zip(*lanes, strict=False))
        with db.writer() as writer:
            for start in range(0, len(steps), size):
                seen, actions, rewards, infos, ends, finals = zip(*itertools.chain(*steps[start:][:size]), strict=True)
                final = by_step(stacked(world.observation_space, finals))
                writer.add_rollout(
                    by_step(stacked(world.observation_space, seen)),
                    by_step(stacked(world.action_space, actions)),
                    by_step(np.array(rewards)),
                    terminated=by_step(np.array(ends)[:, 0]),
                    truncated=by_step(np.array(ends)[:, 1]),
                    info=[list(infos[i : i + num_envs]) for i in range(0, len(infos), num_envs)],
                    final_observation=final if autoreset == "same_step" else None,
                    autoreset=autoreset,
                )
        whole = [episode for episode in writer.run if list(episode._rows("observation"))[-1] is not None]
        assert_stored(
            whole,
            world,
            sum(sum(any(row[4]) for row in lane[: len(steps) - (autoreset == "next_step")]) for lane in lanes),
        )


@given(worlds())
def test_import(world):
    world.infos = {}  # Minari gives every step the same keys.
    with lab(world) as db:
        run = db.record(Generated(world), "random", episodes=3, seed=0)
        assert_stored(db.import_(db.export(db.path / ".exported/world-v0", format="minari")), world)
        assert len(run) == 3
