"""Episodes with `reward=None` have no return, wherever one would be shown or used."""

import h5py
import numpy as np
import pytest

import rollbook
from rollbook import analysis
from rollbook.analysis.run_details import list_runs
from support import assert_same, data_warnings, pictures_in, write


def demos(db, name="demos", rewards=(None, None)):
    with db.writer(name) as writer:
        for seed, reward in enumerate(rewards):
            action = np.full((3, 2), seed, np.float32)
            writer.add_episode(np.arange(4.0), action, reward, terminated=True, truncated=False, seed=seed)
    return writer.run


def test_returns_are_none_and_null_also_after_merge_and_compact(db, tmp_path):
    run = demos(db, rewards=(None, [1, 2, 3], [np.nan] * 3))
    assert "reward" not in run[0] and run[0]["terminated"].tolist() == [False, False, True]
    assert "no rewards" in repr(run[0]) and "no rewards" in run[0]._repr_html_()
    assert run.read("reward").tolist()[:6] == [None] * 3 + [1, 2, 3]
    with pytest.raises(rollbook.Error, match="without rewards"):
        run[0]["reward"]
    with rollbook.open(tmp_path / "other") as other:
        other.merge(db.path)
        other.delete(other.run("demos")[1])
        other.compact()
        for lab in (db, other):
            assert lab.verify() == [] and lab.run("demos")[0].total_reward is None
            for table in ("episodes", "agent_episodes", "outcomes"):
                query = f"select total_reward, discounted_return, reward_per_step from {table} order by episode"
                rows = lab.sql(query).fetchall()
                assert rows[0] == (None, None, None) and np.isnan(rows[-1]).all()
    assert db.sql("select count(*), count(reward) from steps").fetchall() == [(9, 6)]


def test_steps_that_take_no_room_are_not_taken_for_damage(db):
    with db.writer("empty") as writer:
        nothing = np.zeros((50_001, 0))
        writer.add_episode(nothing, nothing[1:], None, terminated=False, truncated=False)
    assert len(writer.run[0]) == 50_000 and db.verify() == []


def test_the_actions_give_the_length(db):
    def reusing():
        row = np.zeros(1)
        for row[0] in range(2):
            yield row

    with db.writer("demos") as writer:
        writer.add_episode([0, 1, 2], {"arm": reusing()}, None, terminated=False, truncated=False)
        with pytest.raises(rollbook.Error, match="each of the 2 actions"):
            writer.add_episode([0, 1], [0, 1], None, terminated=False, truncated=False)
        with pytest.raises(rollbook.Error, match="a reward must be a number"):
            writer.add_episode([0, 1, 2], [0, 1], [1, None], terminated=False, truncated=False)
    assert writer.run[0]["action.arm"].tolist() == [[0], [1]] and len(writer.run) == 1


@pytest.mark.parametrize("shape", [(), (40, 40)])
def test_a_rollout_stores_what_add_episode_does(db, shape):
    observation = np.arange(8 * np.prod(shape, dtype=int), dtype=np.int32).reshape(4, 2, *shape)
    action, done = np.arange(8).reshape(4, 2), np.array([[0, 0], [0, 0], [1, 1], [0, 0]], bool)
    with db.writer("rollout") as writer:
        for rows in (slice(2), slice(2, 4)):
            flags = {"terminated": done[rows], "truncated": done[rows] & False, "autoreset": "next_step"}
            writer.add_rollout(observation[rows], action[rows], None, **flags)
        with pytest.raises(rollbook.Error, match="reward=None"):
            writer.add_rollout(observation[rows], action[rows], np.ones((2, 2)), **flags)
    with db.writer("episodes") as plain:
        for env in range(2):
            plain.add_episode(observation[:, env], action[:3, env], None, terminated=True, truncated=False)
    assert len(writer.run) == 2 and db.verify() == []
    for got, want in zip(writer.run, plain.run, strict=True):
        assert got.total_reward is None and got.columns == want.columns and got._row["digest"] == want._row["digest"]
        assert_same(got["observation"], want["observation"])


def test_statistics_say_so(db):
    demos(db)
    for measure in (analysis.summary, analysis.return_distribution):
        with pytest.raises(rollbook.Error, match="no rewards"):
            measure(db.sql("from episodes"))
    demos(db, "mixed", (None, [1, 1, 1], [2, 2, 2]))
    with pytest.warns(rollbook.DataWarning, match="3 rows of .*'demos'.* have no rewards"):
        [row] = analysis.summary(db.sql("select run, total_reward from episodes"), by="run").to_pylist()
    assert (row["run"], row["n"], row["mean"]) == ("mixed", 2, 4.5)
    assert [row[4] for row in list_runs(db._catalog)] == [None, 4.5] and "nan" not in db._repr_html_().lower()
    with data_warnings() as warned:
        pairs = analysis.diff(db.run("demos"), db.run("mixed")).to_pydict()
    assert (pairs["return_a"], pairs["return_b"], pairs["difference"]) == ([None] * 2, [None, 3], [None] * 2)
    assert any("no rewards" in str(one.message) for one in warned)


def test_pictures_and_exports(db, tmp_path):
    run = demos(db)
    assert pictures_in(analysis.video(run[0], tmp_path / "a.mp4"))[0] == 4
    analysis.heatmap(run[0], tmp_path / "a.svg", column="action")
    assert "no rewards" in (tmp_path / "a.svg").read_text()
    assert "reward" not in np.load(db.export(tmp_path / "a.npz", format="npz"))
    with pytest.raises(rollbook.Error, match="Minari needs rewards"):
        db.export(tmp_path / "a-v0", format="minari")
    back = db.import_(db.export(tmp_path / "a.h5", format="d4rl"))
    assert [(len(one), one.total_reward) for one in back] == [(3, None)] * 2
    assert len(rollbook.TorchDataset(run, ["observation", "action", "terminated"])) == 6
    with pytest.warns(rollbook.DataWarning, match="'reward' is absent on 6 of 9"):
        assert len(rollbook.TorchDataset([*run, *write(db)], "reward")) == 3
    with pytest.raises(rollbook.Error, match="only some of these episodes have rewards"):
        db.export(tmp_path / "b.h5", format="d4rl")
    with h5py.File(db.export(tmp_path / "b.h5", format="d4rl", where="total_reward is not null")) as file:
        assert len(file["rewards"]) == 3
