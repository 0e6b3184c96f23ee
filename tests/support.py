"""Small environments, a plain reference loop, and exact comparisons."""

import contextlib
import copy
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollbook

ROOT = Path(__file__).parent.parent
REAL = ROOT.parent / "shared" / "real"

# Put before a program, this makes it a process on a laptop that has neither torch nor gymnasium.
LAPTOP = "import sys; sys.modules.update(torch=None, gymnasium=None)\n"


def real(path):
    if not (REAL / path).exists():
        pytest.skip(f"needs the third-party file shared/real/{path} beside the repository")
    return REAL / path


@contextlib.contextmanager
def data_warnings(match=None):
    """`pytest.warns`, for a test that counts the warnings: the garbage collector can add one at any moment."""
    with pytest.warns(rollbook.DataWarning, match=match) as caught:
        warnings.simplefilter("ignore", ResourceWarning)
        yield caught


def import_with_warnings(db, source):
    with warnings.catch_warnings(record=True, action="always") as warned:
        warnings.simplefilter("ignore", ResourceWarning)
        return db.import_(source), "\n".join(str(one.message) for one in warned)


def python(*arguments, cwd=None, check=True):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def example(name, *arguments, cwd, laptop=False):
    script = ROOT / "examples" / name
    if not laptop:
        return python(script, *arguments, cwd=cwd).stdout
    run = f"import runpy; sys.path.insert(0, {str(script.parent)!r}); runpy.run_path({str(script)!r}, None, '__main__')"
    return python("-c", LAPTOP + run, *arguments, cwd=cwd).stdout


class Counter(gym.Env):
    """The observation is the step number, and each step pays 1. `steps` may be a function of the seed."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, steps=3, render_mode="rgb_array", size=(48, 64)):
        self.steps, self.render_mode, self.size = steps, render_mode, size
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.last_seed = 0, seed
        self.end = self.steps(seed) if callable(self.steps) else self.steps
        return self.observe(), self.tell()

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == self.end, False, self.tell()

    def observe(self):
        return np.array([self.t], np.float32)

    def tell(self):
        return {}

    def render(self):
        return np.full((*self.size, 3), (100 * (self.last_seed or 0) + 20 * self.t) % 256, np.uint8)

    def close(self):
        self.closed = True


class Scripted(gym.Env):
    """Hands out the given observations, rewards and infos. The first observation and info are the reset's."""

    def __init__(self, observations, rewards=None, infos=None, observation_space=None, action_space=None):
        self.observations = observations
        self.rewards = rewards or [1.0] * (len(observations) - 1)
        self.infos = infos or [{}] * len(observations)
        self.observation_space = observation_space or spaces.Box(0, 1, (1,))
        self.action_space = action_space if action_space is not None else spaces.Discrete(3)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observations[0], self.infos[0]

    def step(self, action):
        self.t += 1
        self.actions.append(copy.deepcopy(action))
        return (
            self.observations[self.t],
            self.rewards[self.t - 1],
            self.t == len(self.rewards),
            False,
            self.infos[self.t],
        )


def plain_loop(env, act, seed, frames=False, max_steps=None):
    """One episode without rollbook. `act` returns an action, or a dict of it and other columns."""
    observation, _ = env.reset(seed=seed)
    seen = {"observation": [copy.deepcopy(observation)], "reward": []}
    if frames:
        seen["frame"] = [env.render().copy()]
    done = False
    while not done:
        decided = act(observation)
        decided = decided if isinstance(decided, dict) else {"action": decided}
        for name, value in decided.items():
            seen.setdefault(name, []).append(copy.deepcopy(value))
        observation, reward, terminated, truncated, _ = env.step(decided["action"])
        seen["observation"].append(copy.deepcopy(observation))
        seen["reward"].append(float(reward))
        if frames:
            seen["frame"].append(env.render().copy())
        done = terminated or truncated or len(seen["reward"]) == max_steps
    return {name: np.array(rows) for name, rows in seen.items()}


def assert_same(got, want):
    """Equal in structure, dtype, shape and every bit."""
    if isinstance(want, dict):
        assert set(got) == set(want)
        for key in want:
            assert_same(got[key], want[key])
    elif isinstance(want, tuple | list):
        assert isinstance(got, tuple if isinstance(want, tuple) else list) and len(got) == len(want)
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item)
    elif want is None or isinstance(want, str | bytes):
        assert type(got) is type(want) and got == want
    else:
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert got.tolist() == want.tolist() if want.dtype == object else got.tobytes() == want.tobytes()


def assert_same_runs(got, want, but=None):
    assert [(one.index, one.seed, one.terminated, one.truncated, one.columns) for one in got] == [
        (one.index, one.seed, one.terminated, one.truncated, one.columns) for one in want
    ]
    for got_episode, want_episode in zip(got, want, strict=True):
        for column in set(want_episode.columns) - {but}:
            assert_same(got_episode[column], want_episode[column])


def write(db, name="run", lengths=(3,), tags=None, **columns):
    """A run of Counter-like episodes, through the writer. Each column is a function of the length."""
    with db.writer(name, tags=tags) as writer:
        for length in lengths:
            given = {"observation": np.arange(length + 1), "action": np.zeros(length, int), "reward": np.ones(length)}
            given |= {column: make(length) for column, make in columns.items()}
            writer.add_episode(**given, terminated=True, truncated=False)
    return writer.run


def plain_reader():
    """The functions of the reader in docs/format.md, by name."""
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(encoding="utf-8"), re.S)
    exec(source, reader := {})
    return reader


def shards(db):
    return sorted(db.path.glob("runs/*/episodes-*.h5"))


def contents(db):
    """A digest of every column of every finished episode, by the run's name and the episode's number."""

    def digest(episode):
        tracks = [episode.agent(agent) for agent in episode.agents if agent] + [episode]
        columns = [(name, track[name]) for track in tracks for name in sorted(track.columns)]
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            is_bytes = [type(rows) is np.ndarray and rows.dtype.kind in "biufc" for _, rows in columns]
            texts = [
                (name, rows.tobytes() if own else rows) for (name, rows), own in zip(columns, is_bytes, strict=True)
            ]
            return hashlib.sha256(repr((episode.seed, episode.total_reward, texts)).encode()).hexdigest()

    return {(run.name, episode.index): digest(episode) for run in db.runs() for episode in run}


def program(*candidates):
    """The path of a program that a test needs. Where it is absent the test is skipped, unless CI says not to."""
    for candidate in filter(None, map(shutil.which, map(str, candidates))):
        return candidate
    (pytest.fail if os.environ.get("ROLLBOOK_NEED_PROGRAMS") else pytest.skip)(f"needs the program {candidates[0]}")


@contextlib.contextmanager
def publishing_each_episode():
    """Every episode fills a shard, and the caller waits until it is published."""
    from rollbook.schema.write import log, pipeline, run_writer, shard

    def end_and_wait(self, *args, end=log.Log.end, **kwargs):
        end(self, *args, **kwargs)
        self.on_full()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log.Log, "end", end_and_wait)
        patch.setattr(shard, "SHARD_BYTES", 1)
        patch.setattr(pipeline.Pipeline, "work", lambda self, _, work=pipeline.Pipeline.work: work(self, np.inf))
        patch.setattr(run_writer.RunWriter, "_is_behind", lambda self: True)
        yield


@contextlib.contextmanager
def blocks_of(size):
    """The log hands its rows over, and episodes are assembled, this many bytes at a time. None changes nothing."""
    from rollbook.schema.write import assemble, log, rollouts, spill, writer

    with pytest.MonkeyPatch.context() as patch:
        for module, name in (
            []
            if size is None
            else [
                (log, "MIN_BLOCK_BYTES"),
                (log, "MAX_BLOCK_BYTES"),
                (rollouts, "MAX_BLOCK_BYTES"),
                (writer, "MAX_BLOCK_BYTES"),
                (assemble, "BATCH_BYTES"),
                (spill, "_MEMORY"),
            ]
        ):
            patch.setattr(module, name, size)
        patch.setattr(log, "SIGNATURES_BEFORE_SPLITTING", 0 if size else log.SIGNATURES_BEFORE_SPLITTING)
        patch.setattr(log, "USES_BEFORE_SPECIALISING", 2 if size else log.USES_BEFORE_SPECIALISING)
        yield


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def pictures_in(path):
    """How many pictures a video has, their width, and their rate."""
    import av  # Here, so that the GPU tests run on a machine without it.

    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        return sum(1 for _ in container.decode(stream)), stream.width, stream.average_rate
