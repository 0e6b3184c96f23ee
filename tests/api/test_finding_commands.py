"""`rollbook grid`, `columns`, `export --columns`, and `branch` from several steps."""

import numpy as np


def test_a_grid_a_new_reward_and_its_export(cli, db, tmp_path):
    cli("grid lab Pendulum-v1 g=2,9.5 max_episode_steps=3 --name p --seed 0")
    assert [run.tags["g"] for run in db.runs()] == [2, 9.5]
    (tmp_path / "rewards.py").write_text("def doubled(episode):\n    return {'r': 2 * episode['reward']}\n")
    assert "2 episodes" in cli("columns lab --function rewards.py:doubled --name v1").out
    cli("export lab --format npz -o out.npz --columns reward=derived.v1.r")
    assert np.load(tmp_path / "out.npz")["reward"].tolist() == [
        2 * one for run in db.runs() for one in run.read("reward")
    ]
    assert "already has" in cli("columns lab --function rewards.py:doubled --name v1", fails=True).err
    cli("columns lab --name v1 --delete")
    assert not any("derived.v1.r" in run[0] for run in db.runs())


def test_branch_takes_a_list_or_a_slice(cli, db):
    cli("record lab Pendulum-v1 --max-steps 7 --name p")
    for name, (text, want) in enumerate({"1,4": [1, 4], "::3": [0, 3, 6], "-2:": [5, 6]}.items()):
        cli(f"branch lab p --episode 0 --step={text} --policy random --num-envs 2 --name b{name}")
        assert [episode.annotations["branch_step"] for episode in db.run(f"b{name}")] == want
    assert "--step takes" in cli("branch lab p --episode 0 --step 1-4 --policy random", fails=True).err
