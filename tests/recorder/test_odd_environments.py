"""Environments that depart from Gymnasium's conventions, and the limits of a process."""

import contextlib
import shutil
import signal
import sys

import numpy as np
import pytest

import rollbook
from array_simulators import SameStepVector
from support import ROOT, Counter, Scripted, data_warnings, python

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def play(env, steps):
    env.reset()
    for _ in range(steps):
        env.step(0)


class Cars(Counter):
    """A flag for each car, as highway-env's tasks with several give. Car i crashes on step `crashes[i]`."""

    def __init__(self, crashes):
        super().__init__()
        self.crashes = crashes

    def step(self, action):
        return *super().step(action)[:2], tuple(self.t >= step for step in self.crashes), False, {}


def test_a_flag_for_each_car(db):
    with contextlib.closing(db.wrap(Cars([5, 5]))) as env:
        play(env, 5)
    assert [(len(one), one.terminated) for one in [*db.record(Cars([5, 5]), "random"), *env.run]] == [(5, True)] * 2
    with pytest.raises(rollbook.Error, match=r"step 2.*terminated"):
        db.record(Cars([3, 5]), "random")


class Costly(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward, self.t / 4, *rest


def test_a_cost_after_the_reward(db):
    with contextlib.closing(db.wrap(Costly())) as env:
        play(env, 2)
        assert len(env.step(0)) == 6
    for run in (db.record(Costly, "random"), env.run):
        assert run.read("info.cost").tolist() == [0.25, 0.5, 0.75] and run[0].total_reward == 3


def test_a_dm_env_is_told_of_shimmy(db):
    class Suite:
        reset = step = observation_spec = action_spec = print

    with pytest.raises(rollbook.Error, match=r"(?i)shimmy"):
        db.record(Suite(), "random")


def test_a_list_that_is_absent_empty_and_of_several_lengths(db):
    with db.writer() as writer:
        for infos in ([{}, {"c": []}], [{"c": [1, 2]}, {"c": [3]}]):
            writer.add_episode([0, 1, 2], [0, 0], [1, 1], info=infos, terminated=True, truncated=False)
    assert [None if row is None else list(row) for row in writer.run.read("info.c")] == [None, [], [1, 2], [3]]


def test_an_array_simulator_refuses_the_change_of_dtype_that_a_plain_environment_does(db):
    rows = [np.array([2**60 + 1]), np.array([0.5]), np.array([1.0])]

    class Changing(SameStepVector):
        def reset(self, **_):
            return np.stack([rows[0]] * 3), {}

        def step(self, actions):
            return np.stack([rows[1]] * 3), np.ones(3), np.zeros(3, bool), np.zeros(3, bool), {}

    for env in (Scripted(rows), Changing()):
        with pytest.raises(
            rollbook.Error, match="'observation' changed from int64 to float64, and no dtype holds both"
        ):
            db.record(env, "random")


def test_a_vectors_info_that_contains_itself_is_left_out(db):
    inner = {"level": np.arange(3)}
    inner["again"] = inner
    with data_warnings("contains itself"):
        run = db.record(SameStepVector(info={"inner": inner}), "random", episodes=3)
    assert [set(episode["info.inner.level"]) for episode in run] == [{0}, {1}, {2}]


OWN_LOOP = """
import os, signal, sys
import rollbook
from support import Counter

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

db, how, handler = rollbook.open("lab"), sys.argv[1], sys.argv[2]
if handler != "none":
    signal.signal(signal.SIGTERM, (lambda *_: os._exit(9)) if handler == "exits" else lambda *_: print("handled"))
if how == "record":
    db.record(Counter(lambda seed: terminate() or 3 if seed == 40 else 3), "random", episodes=41, seed=0, name="r")
    sys.exit()
target = db.wrap(Counter(), name="r") if how == "wrap" else db.writer("r")
for number in range(41):
    if number == 40:
        terminate()
    if how == "wrap":
        target.reset(), [target.step(0) for _ in range(3)]
    else:
        target.add_episode([0, 1], [0], [1.0], terminated=True, truncated=False)
target.close()
assert "rollbook" not in repr(signal.getsignal(signal.SIGTERM))
"""


@posix
@pytest.mark.parametrize(
    ("how", "handler", "code", "episodes"),
    [
        ("wrap", "none", -signal.SIGTERM, 40),
        ("writer", "none", -signal.SIGTERM, 40),
        ("writer", "returns", 0, 41),
        ("wrap", "exits", 9, 40),
        ("record", "exits", 9, 40),
    ],
)
def test_sigterm_publishes_and_then_takes_its_course(db, how, handler, code, episodes):
    script = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{OWN_LOOP}"
    done = python("-c", script, how, handler, cwd=db.path.parent, check=False)
    assert (done.returncode, done.stdout) == (code, "handled\n" * (handler == "returns")), done.stderr
    assert len(db.run("r")) == episodes


MANY_INFOS = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4_000_000 << 10,) * 2)
import gymnasium as gym, numpy as np, rollbook

class Told(gym.vector.VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {f"term{i}": np.full(4096, i / 2) for i in range(24)}

env = Told(gym.make_vec("CartPole-v1", 4096, vectorization_mode="vector_entry_point"))
rollbook.open("lab").record(env, "random", episodes=8192, seed=0, name="r")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_many_sub_environments_under_a_limit_on_address_space(db):
    python("-c", MANY_INFOS, cwd=db.path.parent)
    assert len(db.run("r")) == 8192 and set(db.run("r")[8191]["info.term23"]) == {11.5}


LONG_FILM = """
import sys
import gymnasium as gym, numpy as np, rollbook

class Noise(gym.Env):
    render_mode, observation_space, action_space = "rgb_array", gym.spaces.Discrete(1), gym.spaces.Discrete(1)
    frames = np.random.default_rng(0).integers(0, 256, (50, 128, 128, 3), np.uint8)

    def reset(self, **_):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, 0.0, self.t == int(sys.argv[1]), False, {}

    def render(self):
        return self.frames[self.t % 50]

rollbook.open("lab").record(Noise, "random", frames=True)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_length_of_an_episode(tmp_path):
    short, long = (int(python("-c", LONG_FILM, steps, cwd=tmp_path).stdout) for steps in (2000, 20_000))
    shutil.rmtree(tmp_path / "lab")
    assert long < 1.25 * short
