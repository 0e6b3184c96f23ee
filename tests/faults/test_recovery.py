"""A disk that is full for a while, and then has room again."""

import numpy as np
import pytest

from support import assert_same, python

RECORD = """
import resource, sys, time
import gymnasium as gym, numpy as np, rollbook

class Noise(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (256,), np.float64), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed in (30, 90):
            time.sleep(0.2)  # For the blocks that are being written.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 if seed == 30 else -1, -1))
        self.rows = list(np.random.default_rng(seed).random((21, 256)))
        return self.rows.pop(0), {}

    def step(self, action):
        return self.rows.pop(0), 1.0, not self.rows, False, {"lives": 1} if sys.argv[2] == "info" else {}

rollbook.open(sys.argv[1]).record(Noise, "random", episodes=120, seed=0, name="run", flush_every=3600)
"""


@pytest.mark.parametrize("kind", ["plain", "info"])
def test_episodes_that_ended_on_a_full_disk_are_stored_later(db, kind):
    python("-B", "-c", RECORD, db.path, kind)
    run = db.run("run")
    assert len(run) == 120 and db.verify() == []
    for seed, episode in enumerate(run):
        assert_same(episode["observation"], np.random.default_rng(seed).random((21, 256)))
