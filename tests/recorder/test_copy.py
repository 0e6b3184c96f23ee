"""Copies of episodes, whole or sliced."""

import gymnasium as gym
import numpy as np
import pytest
from mpe2 import simple_adversary_v3
from pettingzoo.classic import tictactoe_v3

import rollbook
from rollbook import analysis
from support import Counter, assert_same, write


class Odd(gym.Env):
    observation_space = gym.spaces.Dict(
        text=gym.spaces.Text(4),
        items=gym.spaces.Sequence(gym.spaces.Discrete(3)),
        graph=gym.spaces.Graph(gym.spaces.Box(0, 1, (2,)), None),
        image=gym.spaces.Box(0, 255, (40, 40), np.uint8),
    )
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Box(0, 1)])

    def reset(self, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"level": "a"}

    def step(self, action):
        self.t += 1
        info = {"hit": [self.t] * self.t} if self.t % 2 else {}
        return self.observation_space.sample(), np.array([1.0, self.t]), self.t == 5, False, info


ENVS = {"odd": Odd, "turns": tictactoe_v3.env, "parallel": lambda: simple_adversary_v3.parallel_env(max_cycles=5)}


@pytest.mark.parametrize("kind", ENVS)
def test_a_whole_copy_is_the_same_and_a_slice_has_its_rows(db, kind):
    run = db.record(ENVS[kind], "random", episodes=2, seed=0)
    db.add_columns(run, lambda track: {"twice": track["t"] * 2}, name="v")
    whole, cut = db.copy([run[1], run[0]], name="whole"), db.copy(run, name="cut", start=1, stop=4)
    assert [(one.seed, one.total_reward, len(one)) for one in whole] == [
        (one.seed, one.total_reward, len(one)) for one in (run[1], run[0])
    ]
    assert (len(cut[0]), cut[0].seed, cut[0].truncated, cut[0].terminated) == (3, None, True, False)
    for agent in run[0].agents:
        old, same, part = (episode.agent(agent) for episode in (run[0], whole[1], cut[0]))
        assert (same.terminated, same.truncated, same.columns) == (old.terminated, old.truncated, old.columns)
        assert_same(same.reset_info, old.reset_info)
        first, last = old["t"].searchsorted([1, 4])
        for column in old.columns:
            assert_same(same[column], old[column])
            if column not in ("t", "info"):
                assert_same(part[column], old.read(column, first, last + (column == "observation")))
        assert_same(part["t"], old["t"][first:last] - 1)
        assert part.total_reward == pytest.approx(old["reward"][first:last].sum())
    assert db.verify() == []


def test_what_comes_along(db):
    run = db.record(
        lambda: Counter(8), "random", episodes=2, seed=3, frames=True, tags={"a": 1}, labels={"action": ["a", "b"]}
    )
    db.annotate(run, first=[2, 0], kind="demo")
    for step in (None, 1, 5):
        db.note(run[0], f"at {step}", step=step)
    copy = db.copy(run, name="cut", start="first", stop=lambda episode: -1 if episode.index else None)
    assert [(len(one), one.seed, one.terminated, one.truncated) for one in copy] == [
        (6, None, run[0].terminated, run[0].truncated),
        (7, 4, False, True),
    ]
    assert_same(copy[0]["frame"], run[0]["frame"][2:])
    assert copy[0].annotations == {"first": 2, "kind": "demo"} and (copy.tags, copy.labels) == ({"a": 1}, run.labels)
    assert all(copy.provenance[key] == run.provenance[key] for key in ("fps", "spaces", "policy"))
    notes = db.sql("select step, text from notes where run = 'cut' order by text").fetchall()
    assert notes == [(3, "at 5"), (None, "at None")]


def test_success_outlasts_the_step_that_told_it(db):
    run = write(db, lengths=[3, 4], info=lambda n: {"success": (np.arange(n) == 3)})
    db.copy(run, name="cut", stop=2)
    assert db.sql("select success from outcomes where run = 'cut' order by episode").fetchall() == [(False,), (True,)]


def test_a_scene_outlasts_its_source(db):
    run = db.record("Hopper-v5", "random", episodes=2, seed=0)
    want = analysis.draw(run[1], 4, size=(64, 64))
    copy = db.copy(run[1], name="cut", start=3, stop=6)
    db.delete(run)
    assert_same(analysis.draw(copy[0], 1, size=(64, 64)), want)
    assert db.verify() == []


def test_episodes_of_several_runs_keep_their_reset_options(db):
    options = [{"low": 0.1, "high": 0.11}, {"low": -0.11, "high": -0.1}]
    runs = [db.record("CartPole-v1", "random", episodes=2, seed=0, reset_options=own) for own in (options, None)]
    copy = db.copy([runs[1][0], runs[0][1]], name="both")
    db.render(copy)  # It refuses an episode that replays otherwise.
    assert copy.provenance["reset_options"] == [None, options[1]]
    with pytest.raises(rollbook.Error, match="differ in"):
        db.copy([runs[0][0], db.record(Counter, "random")[0]], name="unlike")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 2}, "steps 2 to None of the 2 in episode 1 of run 'run' are none"),
        ({"start": "first"}, "episode 0 of run 'run' has no annotation 'first'"),
        ({"stop": 1.5}, "whole numbers"),
        ({"name": "run"}, "already exists"),
    ],
)
def test_what_is_refused_leaves_nothing(db, options, message):
    run = write(db, lengths=[3, 2])
    with pytest.raises(rollbook.Error, match=message):
        db.copy(run, **{"name": "cut"} | options)
    assert len(list(db.path.glob("runs/*"))) == 1


def test_a_copy_that_fails_at_its_end_leaves_nothing(db, monkeypatch):
    run = write(db)
    db.annotate(run, kind="a")
    monkeypatch.setattr("rollbook.recorder.copying.annotate_run", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        db.copy(run, name="cut")
    assert [one.name for one in db.runs()] == ["run"]
