"""Policies that plan several actions at a time."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollbook
from rollbook import analysis
from support import Counter, assert_same, plain_loop


def plan(observation):
    return (np.sin(observation[..., None, :1] * 3 + np.arange(5)[:, None]) * 2).astype(np.float32)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=11)


def with_queue(execute):
    queue = collections.deque()

    def act(observation):
        if not queue:
            queue.extend(plan(observation)[:execute])
        return queue.popleft()

    return act


def as_act(m):
    """The table of every plan at every step, as in ACT's evaluation script."""
    table, steps = np.full((11, 16, 1), np.nan), iter(range(11))

    def act(observation):
        t = next(steps)
        table[t, t : t + 5] = plan(observation)
        votes = table[:, t][~np.isnan(table[:, t, 0])]
        weights = np.exp(-m * np.arange(len(votes)))
        return (weights @ votes / weights.sum()).astype(np.float32)

    return act


@pytest.mark.parametrize("how", [{}, {"num_envs": 2}, {"workers": 2}])
@pytest.mark.parametrize("fn", [plan, rollbook.batched(plan)], ids=["plain", "batched"])
@pytest.mark.parametrize("execute", [None, 3])
def test_the_actions_are_those_of_a_queue(db, execute, fn, how):
    run = db.record(pendulum, rollbook.chunked(fn, execute=execute), episodes=3, seed=0, **how)
    for episode in run:
        assert_same(episode["action"], plain_loop(pendulum(), with_queue(execute), episode.seed)["action"])
        asked = np.flatnonzero(~episode["plan_seconds"].mask)
        assert asked.tolist() == list(range(0, 11, execute or 5)) and episode["plan_seconds"].min() > 0
        assert_same(episode["plan"][asked].data, plan(episode["observation"][asked]))


@pytest.mark.parametrize("m", [0.01, 0, -0.7])
def test_an_ensemble_averages_as_act_does(db, m):
    run = db.record(pendulum, rollbook.chunked(rollbook.batched(plan), ensemble=m), episodes=3, seed=0, num_envs=2)
    for episode in run:
        assert episode["action"] == pytest.approx(plain_loop(pendulum(), as_act(m), episode.seed)["action"], abs=1e-5)


def test_only_the_environments_that_need_a_plan_are_asked(db):
    def planner(observations, context):
        assert all(one.t % 4 == 0 for one in context)
        return rollbook.Decision(torch.ones(len(observations), 4, dtype=int), value=np.arange(len(observations)))

    policy = rollbook.chunked(rollbook.batched(planner))
    run = db.record("CartPole-v1", policy, episodes=9, seed=0, num_envs=3)
    assert (run.read("value").mask == (run.read("t") % 4 != 0)).all() and set(run.read("action")) == {1}


def test_a_torch_module_and_its_reset(db):
    class Planner(torch.nn.Linear):
        resets = 0

        def reset(self):
            self.resets += 1

        def forward(self, observations):
            return super().forward(observations).reshape(-1, 4, 1)

    net = Planner(3, 4)
    policy = rollbook.chunked(rollbook.TorchPolicy(net, output="action"))
    run = db.record(pendulum, policy, episodes=2, seed=0, name="r")
    assert net.resets == 2
    assert run[0]["action"][:4] == pytest.approx(net(torch.tensor(run[0]["observation"][:1])).detach().numpy()[0])
    with pytest.raises(rollbook.Error, match="one memory"):
        db.record(pendulum, policy, episodes=2, num_envs=2)
    torch.nn.init.zeros_(net.bias)
    with pytest.raises(rollbook.Error, match="other weights"):
        db.record(pendulum, policy, episodes=3, name="r", resume=True)


def test_the_time_is_no_part_of_an_episodes_identity(db, tmp_path):
    with rollbook.open(tmp_path / "other") as other:
        for lab in (db, other):
            lab.record(pendulum, rollbook.chunked(plan), episodes=2, seed=0, name="r", part=(0, 1))
        db.merge(other)
    assert db.verify() == [] and len(db.run("r")) == 2


def test_plans_as_lists_and_of_any_length(db):
    run = db.record(lambda: Counter(6), rollbook.chunked(lambda seen, context: [1, 0][: 1 + context.t % 2]))
    assert run[0]["action"].tolist() == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda seen: np.zeros(1, np.float32), {}, r"has the shape \(H, 1\), and this one has the shape \(1,\)"),
        (lambda seen: np.zeros((0, 1), np.float32), {}, "has 0 actions"),
        (plan, {"execute": 6}, "has 5 actions, and at least 6"),
        (plan, {"execute": 1, "ensemble": 0.1}, "either"),
        (plan, {"ensemble": True}, "must be a number"),
        (lambda seen: rollbook.Decision(plan(seen), plan=1), {}, "stores the output 'plan' itself"),
        (rollbook.batched(plan, native=True), {}, "plain or a batched"),
    ],
)
def test_what_is_refused(db, fn, options, message):
    with pytest.raises(rollbook.Error, match=message):
        db.record(pendulum, rollbook.chunked(fn, **options))
    with pytest.raises(rollbook.Error, match="averages actions"):
        db.record(Counter, rollbook.chunked(plan, ensemble=0.01))


def test_a_panel_draws_the_plan_ahead_of_the_actions(db, tmp_path):
    from rollbook.analysis.rendering.montage import Montage

    episode = db.record(pendulum, rollbook.chunked(plan), seed=0)[0]
    planned, plain = (Montage(episode, panel) for panel in ("plan", analysis.Line("action")))

    def rightmost_blue(montage, t):
        red, _, blue = np.moveaxis(montage.picture(t).astype(int), 2, 0)
        return np.flatnonzero((blue - red > 60).any(axis=0)).max()

    for t, last in (0, 4), (3, 4), (5, 9), (10, 10):
        assert rightmost_blue(planned, t) == pytest.approx(rightmost_blue(plain, last), abs=8)
    with pytest.raises(rollbook.Error, match="holds no plans"):
        analysis.video(episode, tmp_path / "v.mp4", panels=analysis.Plan("action"))
