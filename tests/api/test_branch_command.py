"""`branch`, the flags for seeds and reset options, and the example that uses them."""

import runpy
import sys

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support import ROOT, assert_same, pictures_in, plain_loop, real

POLICY = "def make(env, checkpoint):\n    return lambda _: env.action_space.high * env.unwrapped.g / 10\n"


def test_branch(cli, db, tmp_path):
    cli("record lab Pendulum-v1 --name old --seed 0 --max-steps 4 --env-kwargs g=5")
    (tmp_path / "full.py").write_text(POLICY)
    words = "branch lab old --episode 0 --policy full.py:make --checkpoint full.py --name new --tags a=1"
    assert "outside Box" in cli(words, "--step", 1, "--action", "[3]", fails=True).err
    assert "past the end" in cli(words, "--step", 4, fails=True).err
    out = cli(words, "--step", 1, "--action", "[-0.5]").out
    assert out.startswith("new: 1 episode, 4 steps") and "Its parent, episode 0 of run 'old': 4 steps" in out
    run = db.run("new")
    assert_same(run[0]["action"], np.float32([db.run("old")[0]["action"][0], [-0.5], [1], [1]]))
    assert run.tags == {"a": 1} and run.provenance["checkpoint"].endswith("full.py")


def test_branch_and_note_name_an_episode_as_the_other_commands_do(cli, db):
    run = db.record("CartPole-v1", "random", name="old", seed=0, max_steps=2)
    cli("branch lab --run old --episode 0 --step 1 --policy random --episodes 2 --first-frames 1 --name new")
    assert ["frame" in episode for episode in db.run("new")] == [True, False]
    assert cli("note lab --run old --episode 0 late").out == cli("note lab old --episode 0").out == "episode: late\n"
    assert db.sql("select run_id, text from notes").fetchall() == [(run.id, "late")]
    for words in ("note lab", "note lab new late --run old", "branch lab new --run old --step 0 --policy random"):
        assert "takes one run" in cli(words, "--episode", 0, fails=True).err


def test_seeds_and_reset_options(cli, db, tmp_path):
    options = "--reset-options low=0.1 --reset-options high=0.1"
    cli(f"record lab CartPole-v1 --name a --seeds 7,{2**64 - 1} --seeds 0 {options}")
    (tmp_path / "seeds.csv").write_text(cli("sql lab --format csv", "select seed from episodes order by episode").out)
    (tmp_path / "starts.json").write_text(
        '[{"low": 0.2, "high": 0.2}, {"low": 0, "high": 0}, {"low": 0.1, "high": 0.1}]'
    )
    cli("record lab CartPole-v1 --name b --seeds @seeds.csv --reset-options @starts.json")
    for name, starts in [("a", [0.1] * 3), ("b", [0.2, 0, 0.1])]:
        assert [episode.seed for episode in db.run(name)] == [7, 2**64 - 1, 0]
        assert [episode["observation"][0, 0] for episode in db.run(name)] == np.float32(starts).tolist()
    assert "not '-1'" in cli("record lab CartPole-v1 --seeds=-1", fails=True).err
    assert "cannot read none" in cli("record lab CartPole-v1 --seeds @none", fails=True).err


@pytest.mark.parametrize("agents", [(), ("tqc", "sac")])
def test_the_example(db, tmp_path, monkeypatch, capsys, agents):
    zips = [str(real(f"sb3-{agent}-pendulum/Pendulum-v1.zip")) for agent in agents]
    env = "Pendulum-v1" if zips else "CartPole-v1"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["debugging.py", "lab", *zips, "--env", env, "--episodes=2", "--max-steps=60"])
    monkeypatch.setattr(rollbook, "open", lambda path: db)
    script = runpy.run_path(str(ROOT / "examples" / "debugging.py"))
    assert ("No zips were given" in capsys.readouterr().out) == (not zips)
    assert db.sql("select run, step, text from notes").fetchall() == [("new", script["step"], script["finding"])]
    assert pictures_in(tmp_path / "worst.mp4")[0] <= 41
    actions = iter(script["rescued"]["action"])
    want = plain_loop(gym.make(env), lambda _: next(actions), script["worst"]["seed"], max_steps=60)
    assert script["rescued"].total_reward == pytest.approx(want["reward"].sum())
