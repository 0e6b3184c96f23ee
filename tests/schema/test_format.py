"""The folder format-1 was written once, by `make` below. Never regenerate it: it stands for users' stored data."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rollbook
from support import Counter, Scripted, assert_same, plain_reader, write

Point = collections.namedtuple("Point", "x y")
IMAGES = (np.arange(4 * 40 * 30) % 251).astype(np.uint8).reshape(4, 40, 30)
ROWS = {
    "observation": [{"image": IMAGES[t], "pair": (np.float16(t / 4), Point(t, t > 1))} for t in range(4)],
    "action": ["a", "go left", "é→\0"],
    "reward": [1.5, 0.0, -1.0],
    "reward_vector": [np.float32([1, 0.5]), np.float32([2, -2]), np.float32([0, -1])],
    "info": [
        {"mixed": 1, "ragged": np.ones((1, 2)), "raw": b"\xff\0"},
        {"mixed": "two", "ragged": np.zeros((0, 3)), "list": ["x", None, {"deep": 2j}]},
        {"nested": {7: np.uint64(2**64 - 1)}},
    ],
    "reset_info": [{"level": 3}],
    "value": [np.float32(0.1), None, np.float32("-inf")],
}
SEQUENCES = [(), (1,), (2, 3, 4)]


class Pair(ParallelEnv):
    """a leaves after one step, and b after two."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.t, self.agents = self.t + 1, self.agents[1:]
        ended = {agent: agent not in self.agents for agent in actions}
        return dict.fromkeys(actions, self.t), dict.fromkeys(actions, 2.0), ended, dict.fromkeys(actions, False), {}


def make(db):
    options = {"tags": {"lr": 0.1}, "constants": {"c": np.int8([1, -2])}, "gamma": 0.5, "env": "Made-v0", "fps": 12}
    with db.writer("first name", **options) as writer:
        columns = {name: ROWS[name] for name in ("observation", "action", "info", "value")}
        columns |= {"reward": ROWS["reward_vector"], "reset_info": ROWS["reset_info"][0], "frame": IMAGES}
        writer.add_episode(**columns, seed=2**64 - 1, terminated=True, truncated=True)
    db.rename(writer.run, "kinds")
    env = Scripted(SEQUENCES, observation_space=spaces.Sequence(spaces.Discrete(5)))
    db.record(env, lambda observation: 1, name="sequences", seed=0)
    db.record(Pair, lambda observation: observation, name="team", seed=0)
    actions = iter([0] * 10)
    with pytest.raises(StopIteration):
        db.record(lambda: Counter(size=(2, 2)), lambda observation: next(actions), name="later", episodes=5, seed=0)
    db.derive("later", lambda observation: rollbook.Decision(2, value=-observation[0]), name="critic")
    db.render(db.run("later")[2], lambda: Counter(size=(2, 2)))
    db.delete([db.run("later")[1], write(db, "gone")])


@pytest.fixture(params=["stored", "stored and compacted", "new"])
def lab(request, db):
    if request.param == "new":
        make(db)
    else:
        shutil.copytree(Path(__file__).with_name("format-1"), db.path)
    if "compacted" in request.param:
        db.compact()
    return db


def test_every_value_is_as_it_was_written(lab):
    assert [run.name for run in lab.runs()] == ["kinds", "sequences", "team", "later"] and lab.verify() == []
    kinds, sequences, team, later = lab.runs()
    for name, rows in ROWS.items():
        assert_same(list(kinds[0]._rows(name)), rows)
    assert_same(kinds[0]["frame"], IMAGES)
    assert_same(kinds.constants, {"c": np.int8([1, -2])})
    assert (kinds.tags, kinds.provenance["fps"], kinds[0].seed) == ({"lr": 0.1}, 12, 2**64 - 1)
    assert sequences[0]["observation"] == SEQUENCES
    assert [team[0].agent(agent)["observation"].tolist() for agent in "ab"] == [[0, 1], [0, 1, 2]]
    assert [(one.index, len(one)) for one in [*later, *later.interrupted]] == [(0, 3), (2, 3), (3, 1)]
    assert later.read("derived.critic.value").tolist() == [0, -1, -2] * 2
    assert later[2]["frame"][:, 0, 0, 0].tolist() == [200, 220, 240, 4] and "frame" not in later[0]
    with pytest.warns(rollbook.DataWarning, match="'later' is incomplete"):
        found = lab.sql("select run, agent, discounted_return from agent_episodes where run in ('kinds', 'team')")
    assert sorted(found.fetchall()) == [("kinds", "", 1.25), ("team", "a", 2.0), ("team", "b", 2 + 2 * 0.99)]


def test_the_reader_in_the_docs_agrees(lab):
    reader = plain_reader()
    lab.record("CartPole-v1", "random", episodes=5, seed=0)
    runs = {run.id: run for run in lab.runs()}
    for folder in (lab.path / "runs").iterdir():
        found = reader["read_run"](folder)
        assert sorted(found) == [episode.index for episode in runs.get(folder.name, ())]
        for number, columns in found.items():
            episode = runs[folder.name][number]
            assert {name for _, name in columns} >= set(episode.columns)
            for (agent, name), rows in columns.items():
                assert_same(rows, list((episode.agent(agent) if agent else episode)._rows(name)))
