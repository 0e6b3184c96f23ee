"""Runs that are recorded in pieces: resumed, or in parts."""

import functools
import random
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollbook
from support import Counter, assert_same_runs, shards


def noisy(observation, context):
    """Draws from every generator that is seeded for an episode."""
    return rollbook.Decision(int(context.rng.integers(2)), noise=np.random.rand() + random.random())


def failing_after(steps):
    left = iter(range(steps))
    return functools.wraps(noisy)(lambda seen, context: (next(left, None) is None and 1 / 0) or noisy(seen, context))


class Normalised(torch.nn.Module):
    """As rsl_rl's policies, it has a `reset`, and buffers that are part of what it learnt."""

    def __init__(self, mean):
        super().__init__()
        self.net, self.normaliser = net(), torch.nn.Module()
        self.normaliser.register_buffer("mean", torch.tensor(float(mean)).expand(1))
        self.register_buffer("steps", torch.zeros(()))

    def reset(self, dones):
        self.steps.zero_()

    def forward(self, observations):
        self.steps += 1
        return self.net(observations - self.normaliser.mean)


def test_the_same_policy_resumes_whatever_else_has_changed(db, tmp_path):
    (tmp_path / "actor.pt").write_text("weights")
    (looped := {}).update(self=looped)
    used = rollbook.TorchPolicy(Normalised(0), output="logits")
    pairs = [
        (used, used, None),
        (Agent(0).act, Agent(1).act, tmp_path / "actor.pt"),  # As with a critic that the checkpoint does not load.
        (*(functools.partial(lambda seen, **_: 0, device=device, config=looped) for device in ("cpu", "cuda")), None),
    ]
    for number, (first, second, checkpoint) in enumerate(pairs):
        db.record(Counter, first, name=str(number), checkpoint=checkpoint)
        assert len(db.record(Counter, second, episodes=2, name=str(number), checkpoint=checkpoint, resume=True)) == 2


def test_a_resumed_run_equals_an_unbroken_one(db):
    whole = db.record("CartPole-v1", noisy, episodes=8, seed=3, name="whole")
    with pytest.raises(ZeroDivisionError) as failure:
        db.record("CartPole-v1", failing_after(len(whole[0]) + len(whole[1]) + 4), episodes=8, seed=3, name="cut")
    assert "2 finished and 1 interrupted" in failure.value.__notes__[0]
    assert not db.run("cut").complete
    resumed = db.record("CartPole-v1", noisy, episodes=8, name="cut", resume=True)
    assert resumed.complete and not resumed.interrupted and db.verify() == []
    assert_same_runs(resumed, whole)


def test_resume_starts_raises_and_never_lowers_the_count(db):
    run = db.record(Counter, "random", episodes=2, name="r", resume=True)
    seed, files = run[0].seed, shards(db)
    db.record(Counter, "random", episodes=1, name="r", resume=True)
    assert shards(db) == files and run.complete
    db.record(Counter, "random", episodes=5, name="r", resume=True)
    assert [episode.seed for episode in run] == list(range(seed, seed + 5))
    assert db.sql("select planned_episodes, complete from runs").fetchall() == [(5, True)]


def test_resume_honours_a_deletion(db):
    run = db.record(Counter, "random", episodes=3, name="r")
    db.delete(run[1])
    db.record(Counter, "random", episodes=4, name="r", resume=True)
    assert [episode.index for episode in run] == [0, 2, 3]


@pytest.mark.parametrize("joining", [{"resume": True}, {"part": (0, 2)}])
@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"gamma": 0.5}, {"max_steps": 2}, {"env_kwargs": {"steps": 4}}, {"env": "CartPole-v1"}, {}]
)
def test_other_settings_are_refused_by_name(db, tmp_path, joining, change):
    (weights := tmp_path / "weights").write_text("one")
    settings = {"env": Counter, "policy": "random", "seed": 0, "name": "r", "checkpoint": weights}
    run = db.record(**settings)
    weights.write_text("one" if change else "two")
    with pytest.raises(rollbook.Error, match=f"other settings: {next(iter(change), 'the checkpoint')} was"):
        db.record(**settings | change | joining, episodes=3)
    assert len(run) == 1 and run.complete


def net(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Linear(1, 3)


class Agent:
    def __init__(self, seed):
        self.net, self.calls = net(seed), seed

    def act(self, observation):
        self.calls += 1
        return int(self.net(torch.tensor(observation)).argmax())


def greedy(observation, epsilon=0):
    return 0


@pytest.mark.parametrize(
    "make",
    [
        lambda i: rollbook.TorchPolicy(net(i), output="logits"),
        lambda i: rollbook.TorchPolicy(net(), output="logits", deterministic=bool(i)),
        lambda i: rollbook.TorchPolicy(net(), output="logits", actions=[i, 1, 2]),
        lambda i: rollbook.TorchPolicy(net(), output="logits", preprocess=[torch.abs, torch.neg][i]),
        lambda i: Agent(i).act,
        lambda i: functools.partial(greedy, epsilon=i / 10),
        lambda i: functools.partial(greedy, epsilon={i: 0.5}),
        lambda i: functools.partial(greedy, epsilon=0.5) if i else greedy,
        lambda i: rollbook.TorchPolicy(Normalised(i), output="logits"),
    ],
)
def test_a_run_and_a_derived_name_are_one_policys(db, make):
    run = db.record(Counter, make(0), episodes=2, name="r")
    db.derive(run, make(0), name="d")
    with pytest.raises(rollbook.Error, match=r"other settings: the policy .*choose another name"):
        db.record(Counter, make(1), episodes=3, name="r", resume=True)
    db.record(Counter, make(0), episodes=3, name="r", resume=True)
    with pytest.raises(rollbook.Error, match=r"derived\.d of the run 'r' came from another policy"):
        db.derive(run, make(1), name="d")
    assert len(db.derive(run, make(0), name="d").read("derived.d.action")) == 9


def test_parts_with_other_weights_are_not_merged_into_one_run(db, tmp_path):
    for part in range(2):
        with rollbook.open(tmp_path / str(part)) as node:
            policy = rollbook.TorchPolicy(net(part), output="logits")
            node.record(Counter, policy, episodes=2, seed=0, name="job", part=(part, 2))
        shutil.copytree(node.path / "runs", db.path / "runs", dirs_exist_ok=True)
    assert list(map(len, db.runs())) == [1, 1]


@pytest.mark.parametrize("other", [Counter, lambda: gym.wrappers.TimeLimit(Counter(), 1)])
def test_other_wrappers_are_refused(db, other):
    db.record(lambda: gym.wrappers.TimeLimit(Counter(), 2), "random", name="r")
    with pytest.raises(rollbook.Error, match="wrappers was"):
        db.record(other, "random", episodes=2, name="r", resume=True)


def test_parts_recorded_apart_and_copied_together_equal_one_process(db, tmp_path):
    whole = db.record("CartPole-v1", noisy, episodes=7, seed=0, name="whole")
    for part in (2, 0, 1):
        with rollbook.open(tmp_path / f"node{part}") as node:
            piece = node.record("CartPole-v1", noisy, episodes=7, seed=0, name="parts", part=(part, 3))
            assert [episode.index for episode in piece] == list(range(part, 7, 3)) and not piece.complete
        shutil.copytree(node.path / "runs", db.path / "runs", dirs_exist_ok=True)
    assert db.run("parts").complete and db.verify() == []
    assert_same_runs(db.run("parts"), whole)


def test_a_part_with_no_episode_and_a_repeated_part_add_nothing(db):
    assert [len(db.record(Counter, "random", seed=0, name="r", part=(part, 2))) for part in (1, 0, 0)] == [0, 1, 1]
    assert len(shards(db)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "resume needs the name"),
        ({"part": (0, 2), "name": "r"}, "part needs name and seed"),
        ({"part": (2, 2), "name": "r", "seed": 0}, "a part of 2 must be"),
        ({"part": "0/2", "name": "r", "seed": 0}, "must be a pair"),
    ],
)
def test_bad_requests(db, options, message):
    with pytest.raises(rollbook.Error, match=message):
        db.record(Counter, "random", **options)


STALLING = """
import os, pathlib, time

def make():
    def act(observation, context):
        if context.t == 0:
            context.memory["late"] = context.rng.random() > 0.8
        if context.memory["late"] and context.t >= 3 and os.path.exists("stall"):
            pathlib.Path("stalled").touch()
            time.sleep(0.3)
        return int(context.rng.integers(2))
    return act
"""


@pytest.mark.parametrize(
    ("number", "code", "workers"), [(signal.SIGTERM, 143, 1), (signal.SIGINT, 130, 2), (signal.SIGTERM, 143, 2)]
)
def test_a_signal_keeps_the_finished_episodes_and_resume_completes(db, tmp_path, number, code, workers):
    (tmp_path / "agent.py").write_text(STALLING)
    (tmp_path / "stall").touch()
    words = "record lab CartPole-v1 --policy agent.py:make --episodes 200 --seed 0 --name cut"
    command = [sys.executable, "-m", "rollbook", *words.split()]
    with subprocess.Popen(
        [*command, f"--workers={workers}"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        while not (tmp_path / "stalled").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        message = process.communicate()[1]
    run = db.run("cut")
    assert process.returncode == code and message.startswith("Interrupted.") and "Traceback" not in message
    assert f"{len(run)} finished" in message and 0 < len(run) < 200 and run.interrupted
    (tmp_path / "stall").unlink()
    subprocess.run([*command, "--resume"], cwd=tmp_path, check=True)
    exec(STALLING, agent := {})
    assert_same_runs(run, db.record("CartPole-v1", agent["make"](), episodes=200, seed=0))
