"""The commands that sweep, add to, look after and exchange runs."""

import io
import shutil

import pytest

import rollbook
from support import Counter, assert_same_runs, real, shards, write

AGENT = """
import gymnasium, pathlib, rollbook

def make(checkpoint):
    action = int(pathlib.Path(checkpoint).read_text())
    return lambda observation: rollbook.Decision(action, value=action / 2)

def env(steps):
    return gymnasium.make("CartPole-v1", max_episode_steps=steps, render_mode="rgb_array")
"""


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    for step, action in {9: "0", 10: "1"}.items():
        (tmp_path / f"model_{step}.txt").write_text(action)


def test_sweep_derive_and_render(cli, agent, db):
    env = "mine.py:env --env-kwargs steps=3"
    swept = cli(f"sweep lab {env} model_{{step}}.txt --policy mine.py:make --name s --episodes 2 --seed 0")
    assert [line.partition(":")[0] for line in swept.out.splitlines()] == ["s/9", "s/10"]
    cli("derive lab --run s/9 --policy mine.py:make --checkpoint model_10.txt --name newer")
    assert db.sql("select distinct action, derived.newer.value from steps", runs="s/9").fetchall() == [(0, 0.5)]
    assert cli("render lab --run s/10 --episode 1").out == "added frames to 1 episode\n"
    assert db.sql("select run, episode from episodes where has_frames").fetchall() == [("s/10", 1)]


def test_a_broken_checkpoint_fails_the_command_and_costs_no_other(cli, agent, db, tmp_path):
    (tmp_path / "model_5.txt").write_text("half")
    result = cli("sweep lab CartPole-v1 model_{step}.txt --policy mine.py:make --name s", fails=True)
    assert "model_5.txt" in result.err and "1 of 3 checkpoints failed" in result.err and len(db.runs()) == 2
    assert "nothing_{step}.txt" in cli("sweep lab CartPole-v1 nothing_{step}.txt --name t", fails=True).err


def test_a_published_zip(cli):
    [checkpoint] = real("sb3-ppo-cartpole").glob("*.zip")
    assert "mean return 500" in cli("record lab CartPole-v1 --seed 0 --policy", checkpoint).out
    assert "Box" in cli("record lab Pendulum-v1 --policy", checkpoint, fails=True).err


def test_parts_of_a_job_array_merge_into_one_run(cli, db):
    for part in range(2):
        result = cli(f"record n{part} CartPole-v1 --name r --seed 0 --episodes 4 --part {part}/2")
        assert "2 of 4 episodes" in result.out
    assert cli("merge lab n0 n1").out == "n0: added 2 episodes and 1 run.\nn1: added 2 episodes and 0 runs.\n"
    assert_same_runs(db.run("r"), db.record("CartPole-v1", "random", seed=0, episodes=4))
    cli("compact lab")
    assert len(shards(db)) == 2
    assert "I/N" in cli("record lab CartPole-v1 --part 1", fails=True).err


@pytest.mark.parametrize(("answer", "left"), [("y\n", [0, 2]), ("n\n", [0, 1, 2]), ("", [0, 1, 2])])
def test_rm_says_what_it_would_remove_and_asks(cli, db, monkeypatch, answer, left):
    run = write(db, lengths=(1, 2, 3))
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    result = cli("rm lab --where length=2", fails=len(left) == 3)
    assert "1 episode of run 'run': 1" in result.out and [episode.index for episode in run] == left
    cli("rm lab run --yes")
    assert db.runs() == []


def test_a_tag_or_a_users_own_column_is_not_taken_for_an_outcome(db):
    write(db, "a", (2,), {"success": 1}, info=lambda n: [{"success": 0.5}] * n)  # Reading `outcomes` would warn.
    db.sql("create table outcomes as select 'a' as run, true as success")
    for where in ('tags."success" = 1', "run in (select run from outcomes where success)"):
        assert len(db.episodes(where)) == 1


def test_episodes_are_chosen_by_their_outcomes_as_in_stats(cli, db):
    run = write(db, "success", (1, 3, 2, 4), {"success": 1}, info=lambda n: [{"success": t == 2} for t in range(n)])
    assert [episode.index for episode in db.episodes("success_once", order_by="success")] == [3, 1]
    assert [episode.index for episode in db.episodes(order_by="episodes.success desc", limit=2)] == [1, 0]
    cli("rm lab --yes --where", "not success")
    assert [episode.index for episode in run] == [1]


@pytest.mark.parametrize("where", ["run = 'success'", "tags.success = 1"])
def test_the_word_success_alone_reads_no_shard(db, monkeypatch, where):
    write(db, "success", (1, 3), {"success": 1})
    monkeypatch.setattr("rollbook.analysis.sql.tables.outcomes_of", None)
    assert len(db.episodes(where)) == 2


def test_rename_tag_and_verify(cli, db):
    write(db, tags={"draft": True})
    cli("rename lab run best")
    cli("tag lab best lr=3e-4 --remove draft")
    assert db.run("best").tags == {"lr": 3e-4} and "No problems in 1 run" in cli("verify lab").out
    [shard] = shards(db)
    shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in cli("verify lab", fails=True).out


def test_export_and_import(cli, db, tmp_path):
    run = db.record(Counter, "random", episodes=2, seed=0, name="it's")
    write(db, "other")
    cli("export lab -o steps.h5 --format d4rl --run it's")
    assert cli("import copy steps.h5").out == "imported steps: 2 episodes, 6 steps, mean return 3\n"
    assert_same_runs(rollbook.open(tmp_path / "copy").run("steps"), run)
    assert "--overwrite" in cli("export lab -o steps.h5 --format d4rl", fails=True).err
    shutil.copy(__file__, tmp_path / "foreign.h5")
    assert "HDF5" in cli("import copy foreign.h5", fails=True).err


def test_note_writes_lists_and_removes(db, cli):
    db.record("CartPole-v1", "random", seed=0, name="run")
    assert cli("note lab run --episode 0 --step 2", "falls \x1b[2J").out.startswith("step 2: falls ")
    listed = cli("note lab run whole --episode 0").out
    assert listed.startswith("episode: whole\nstep 2: falls") and "\x1b" not in listed
    assert cli("note lab run --episode 0 --step 2 --remove").out == "No notes.\n"
    assert cli("note lab run --episode 0").out == "episode: whole\n"
    assert "not both" in cli("note lab run text --episode 0 --remove", fails=True).err
