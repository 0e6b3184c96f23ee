"""A disk that is full for a while, and then has room again."""

import contextlib
import errno
import itertools
import os
import tempfile
import threading
import time

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook.schema.storage.folder import DatabaseFolder
from rollbook.schema.write import pipeline, shard
from rollbook.schema.write.log import Log
from support import assert_same, blocks_of, publishing_each_episode, python

RECORD = """
import resource, sys, time
import gymnasium as gym, numpy as np, rollbook

episodes, steps, width, with_info = map(int, sys.argv[2:])

class Noise(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (width,), np.float64), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed in (episodes // 4, 3 * episodes // 4):
            time.sleep(0.2)  # For the blocks that are being written.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 if seed == episodes // 4 else -1, -1))
        self.rows = list(np.random.default_rng(seed).random((steps + 1, width)))
        return self.rows.pop(0), {}

    def step(self, action):
        return self.rows.pop(0), 1.0, not self.rows, False, {"lives": 1} if with_info else {}

rollbook.open(sys.argv[1]).record(Noise, "random", episodes=episodes, seed=0, name="run", flush_every=3600)
"""


@pytest.mark.parametrize(
    ("episodes", "steps", "width", "with_info"),
    [(120, 20, 256, 0), (120, 20, 256, 1), (8, 200, 256, 0), (8, 40, 1600, 0)],
    ids=["plain", "info", "long", "wide"],
)
def test_episodes_that_ended_on_a_full_disk_are_stored_later(db, episodes, steps, width, with_info):
    python("-B", "-c", RECORD, db.path, *map(str, (episodes, steps, width, with_info)))
    run = db.run("run")
    assert len(run) == episodes and db.verify() == []
    for seed, episode in enumerate(run):
        assert_same(episode["observation"], np.random.default_rng(seed).random((steps + 1, width)))


class Disk:
    """While it is `full`, no temporary file and no shard can be made."""

    def __init__(self, monkeypatch):
        self.full = False
        self.refused_a_shard = threading.Event()
        temporary_file, publish = tempfile.TemporaryFile, DatabaseFolder.publish

        def make_temporary_file(*args, **kwargs):
            self.check()
            return temporary_file(*args, **kwargs)

        def publish_shard(folder, run_id, kind, write):
            publish(folder, run_id, kind, lambda file: self.check(self.refused_a_shard) or write(file))

        monkeypatch.setattr(tempfile, "TemporaryFile", make_temporary_file)
        monkeypatch.setattr(DatabaseFolder, "publish", publish_shard)

    def check(self, event=None):
        if self.full:
            if event:
                event.set()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def small_shards():
    """Every episode fills a shard, and a rollout is added a step at a time."""
    with blocks_of(1), publishing_each_episode():
        yield


widths = pytest.mark.parametrize("width", [4, 1600], ids=["narrow", "wide"])
LENGTH = 10


def counting(start, stop, width):
    """Observations that hold their own times."""
    return np.repeat(np.arange(start, stop, dtype=float)[:, None], width, axis=1)


def add_episode(writer, number, width):
    observations = counting(number * LENGTH, (number + 1) * LENGTH + 1, width)
    writer.add_episode(observations, np.zeros(LENGTH, int), np.ones(LENGTH), terminated=True, truncated=False)


def add_rollout(writer, start, stop, width):
    observations, ends = counting(start, stop, width)[:, None], (np.arange(start, stop) % LENGTH == LENGTH - 1)[:, None]
    writer.add_rollout(
        observations, 0 * ends, 1.0 * ends, terminated=ends, truncated=ends & False, final_observation=observations + 1
    )


def assert_counts_on(run, episodes, width):
    assert len(run) == episodes and run.complete
    for number, episode in enumerate(run):
        assert_same(episode["observation"], counting(number * LENGTH, (number + 1) * LENGTH + 1, width))


@widths
def test_an_episode_is_kept_when_adding_it_raises(db, disk, small_shards, width):
    with db.writer(name="run") as writer:
        add_episode(writer, 0, width)
        disk.full = True
        with pytest.raises(rollbook.Error, match=r"No space left on device\. The episode is kept.*do not add it again"):
            add_episode(writer, 1, width)
        disk.full = False
        add_episode(writer, 2, width)
    assert_counts_on(db.run("run"), 3, width)


@widths
def test_a_rollout_is_kept_whole_when_adding_it_raises(db, disk, small_shards, width):
    with db.writer(name="run") as writer:
        add_rollout(writer, 0, 15, width)
        disk.full = True
        with pytest.raises(rollbook.Error, match=r"No space left on device\. The rollout is kept"):
            add_rollout(writer, 15, 47, width)
        disk.full = False
        add_rollout(writer, 47, 60, width)
    assert_counts_on(db.run("run"), 6, width)


@widths
def test_nothing_is_lost_when_the_timer_finds_the_disk_full(db, disk, width):
    with db.writer(name="run", flush_every=0.05) as writer:
        disk.full = True
        with contextlib.suppress(rollbook.Error):  # On a busy machine, the timer may come before the call returns.
            add_rollout(writer, 0, 25, width)
        assert disk.refused_a_shard.wait(30)
        disk.full = False
        add_rollout(writer, 25, 40, width)
    assert_counts_on(db.run("run"), 4, width)


def test_an_idle_writer_publishes_once_there_is_room(db, disk):
    with db.writer(name="run", flush_every=0.05) as writer:
        disk.full = True
        with contextlib.suppress(rollbook.Error):
            add_episode(writer, 0, 4)
        assert disk.refused_a_shard.wait(30)
        time.sleep(0.1)
        disk.full, deadline = False, time.monotonic() + 30
        while not len(db.run("run")) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert len(db.run("run")) == 1


def test_episodes_that_wait_for_room_share_a_shard(db, disk):
    with db.writer(name="run") as writer:
        add_episode(writer, 0, 4)
        disk.full = True
        with pytest.raises(rollbook.Error):
            len(writer.run)
        for number in range(1, 20):
            with pytest.raises(rollbook.Error, match="is kept"):
                add_episode(writer, number, 4)
        disk.full = False
    assert_counts_on(db.run("run"), 20, 4)
    assert len(list(db.path.glob("runs/*/episodes-*.h5"))) == 2


@widths
def test_a_writer_that_failed_to_close_can_be_closed_again(db, disk, monkeypatch, width):
    writer = db.writer(name="run")
    add_rollout(writer, 0, 30, width)
    monkeypatch.setattr(shard, "SHARD_BYTES", 1)
    disk.full = True
    for _ in range(2):
        with pytest.raises(rollbook.Error, match="No space left on device"):
            writer.close()
    disk.full = False
    writer.close()
    assert_counts_on(db.run("run"), 3, width)


class Counter(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, width):
        self.observation_space, self.width, self.time = gym.spaces.Box(0, 1000, (width,), np.float64), width, 0

    def reset(self, *, seed=None, options=None):
        return np.full(self.width, float(self.time)), {}

    def step(self, action):
        self.time += 1
        return np.full(self.width, float(self.time)), 1.0, self.time % LENGTH == 0, False, {}


@widths
@pytest.mark.parametrize("vector", [False, True], ids=["single", "vector"])
def test_a_wrapper_that_failed_to_close_can_be_closed_again(db, disk, width, vector):
    env = db.wrap(gym.vector.SyncVectorEnv([lambda: Counter(width)]) if vector else Counter(width), name="run")
    disk.full = True
    for _ in range(3):
        env.reset()
        for _ in range(LENGTH):
            env.step(np.zeros(1, int) if vector else 0)
    with pytest.raises(rollbook.Error, match="No space left on device"):
        env.close()
    disk.full = False
    env.close()
    assert_counts_on(db.run("run"), 3, width)


def test_a_reset_or_a_step_that_raises_has_not_been_taken(db, disk, small_shards):
    env = db.wrap(inner := Counter(4), name="run")
    env.reset()
    disk.full = True
    for _ in range(LENGTH):
        env.step(0)
    for call in (env.reset, lambda: env.step(0)):
        with pytest.raises(rollbook.Error, match="No space left on device"):
            call()
    assert inner.time == LENGTH
    disk.full = False
    env.reset()
    for _ in range(LENGTH):
        env.step(0)
    env.close()
    assert_counts_on(db.run("run"), 2, 4)


def test_a_simulator_loses_no_step_to_the_errors(db, disk):
    env = db.wrap(gym.vector.SyncVectorEnv([lambda: Counter(4)]), name="run")
    env.reset()
    for step in range(40 * (LENGTH + 1) - 1):  # The step after an end is a reset.
        if step == 25:
            disk.full = True
            for call in (lambda: env.run, *[lambda: env.step(np.zeros(1, int))] * 3):
                with pytest.raises(rollbook.Error, match="No space left on device"):
                    call()
            disk.full = False
        env.step(np.zeros(1, int))
    env.close()
    assert_counts_on(db.run("run"), 40, 4)


def test_while_the_disk_stays_full_memory_has_a_cap(db, disk, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_HELD_BYTES", 20 << 20)
    noise, kept = np.random.default_rng(0).random((101, 1000)), 0
    with db.writer(name="run") as writer:
        disk.full = True
        for _ in range(200):
            try:
                writer.add_episode(noise, np.zeros(100), np.ones(100), terminated=True, truncated=False)
                kept += 1
            except rollbook.Error as error:
                kept += "is kept" in str(error)
                assert "is kept" in str(error) or "was not added" in str(error)
        disk.full = False
    assert len(db.run("run")) == kept and 20 << 20 < kept * noise.nbytes < 64 << 20


def fail_once(monkeypatch, owner, method, after):
    """Raise MemoryError in place of the call that follows `after` others."""
    calls, original = itertools.count(), getattr(owner, method)

    def call_or_fail(*args):
        if next(calls) == after:
            raise MemoryError
        return original(*args)

    monkeypatch.setattr(owner, method, call_or_fail)


def test_no_episode_spans_the_gap_that_a_failed_rollout_leaves(db, small_shards, monkeypatch):
    fail_once(monkeypatch, Log, "add_batches", after=24)
    with db.writer(name="run") as writer:
        with pytest.raises(MemoryError):
            add_rollout(writer, 0, 35, 4)
        add_rollout(writer, 35, 50, 4)
    times = [episode["observation"][:, 0].tolist() for episode in db.run("run")]
    assert times == [list(range(start, start + LENGTH + 1)) for start in (0, 10, 40)]


def test_a_failed_rollout_finishes_no_episode_early(db, monkeypatch):
    def add(start, stop):
        times = np.arange(start, stop)[:, None]
        ends = times % (LENGTH + 1) == LENGTH - 1
        writer.add_rollout(times, 0 * ends, 1.0 * ends, terminated=ends, truncated=ends & False, autoreset="next_step")

    with db.writer(name="run") as writer:
        add(0, 5)
        fail_once(monkeypatch, Log, "add_batches", after=0)
        with pytest.raises(MemoryError):
            add(5, 21)
    assert not len(db.run("run")) and list(map(len, db.run("run").interrupted)) == [5]
