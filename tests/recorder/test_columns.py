"""Columns that a function computes from whole episodes: adding, replacing, deleting and exporting them."""

import shutil
import warnings

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from mpe2 import simple_adversary_v3

import rollbook
from support import ROOT, Counter, data_warnings, plain_reader, publishing_each_episode, python, write


def constant(value):
    return lambda episode: {"r": np.full(len(episode), value)}


@pytest.mark.parametrize("workers", [1, 2])
def test_values_of_several_runs(db, workers):
    runs = [write(db, name, lengths, reward=lambda n: np.ones(n)) for name, lengths in (("a", [3, 1, 2]), ("b", [2]))]
    episode = runs[0][0]
    db.add_columns(
        db.episodes("length > 1"), lambda one: {"to_go": one["reward"][::-1].cumsum()[::-1]}, name="v", workers=workers
    )
    assert episode["derived.v.to_go"].tolist() == [3, 2, 1] and runs[1].read("derived.v.to_go").tolist() == [2, 1]
    assert runs[0].read("derived.v.to_go").tolist() == [3, 2, 1, None, 2, 1]
    assert db.sql("select sum(derived.v.to_go) from steps").fetchall() == [(12,)]


def test_each_agent_gets_its_own_and_a_dataframe_will_do(db):
    run = db.record(simple_adversary_v3.parallel_env(max_cycles=3), "random", seed=0)
    db.add_columns(run, lambda track: pd.DataFrame({"reward": track["reward"] * 2}), name="v")
    for agent in run[0].agents:
        assert np.array_equal(run.read("derived.v.reward", agent=agent), 2 * run.read("reward", agent=agent))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda n: 1 / 0, "division by zero"),
        (lambda n: {"r": np.ones(n + 1)}, "'r' has 3 rows, and must have one for each of the 2 steps"),
        (lambda n: {"r": 1.0}, "the single value 1.0"),
        (lambda n: np.ones(n), "must return a dict"),
        (lambda n: {"observation": np.ones(n)}, "taken by a built-in column"),
        (lambda n: {"r": [object()] * n}, "cannot be stored"),
    ],
)
def test_a_function_that_fails_halfway_changes_nothing(db, bad, message):
    first, second = write(db, "a", [3]), write(db, "b", [1, 2])
    db.add_columns([first, second], constant(1), name="v")
    before = set(db.path.glob("runs/*/*"))
    for name in ("v", "new"):
        with pytest.raises((rollbook.Error, ZeroDivisionError), match=message) as caught:
            db.add_columns(
                [first, second], lambda one: bad(2) if len(one) == 2 else constant(5)(one), name=name, overwrite=True
            )
        assert "episode 1 of run 'b'" in caught.value.__notes__[0]
    assert set(db.path.glob("runs/*/*")) == before and db.sql("select distinct derived.v.r from steps").fetchall() == [
        (1,)
    ]


def test_the_old_values_count_until_the_new_are_whole(db):
    run, seen = write(db, lengths=[1, 1]), []
    db.add_columns(run, constant(1), name="v")

    def watching(episode):
        seen.append(rollbook.open(db.path).run("run").read("derived.v.r").tolist())
        return constant(2)(episode)

    with pytest.raises(rollbook.Error, match=r"already has derived\.v.*overwrite=True"):
        db.add_columns(run, watching, name="v")
    with pytest.raises(rollbook.Error, match="differ only in case"):
        db.add_columns(run, watching, name="V")
    with pytest.raises(rollbook.Error, match="in episode 0, which would lose it"):
        db.add_columns(run[1], watching, name="v", overwrite=True)
    db.add_columns(run, watching, name="v", overwrite=True)
    assert seen == [[1, 1], [1, 1]] and run.read("derived.v.r").tolist() == [2, 2]


def kill_add_columns(db):
    script = f"""
import os, sys, rollbook
sys.path.append({str(ROOT / "tests")!r})
from support import publishing_each_episode
with publishing_each_episode():
    rollbook.open(sys.argv[1]).add_columns("run", lambda one: os._exit(9) if one.index == 2 else dict(r=[1]), name="v")
"""
    assert python("-c", script, db.path, check=False).returncode == 9
    return set(db.path.glob("runs/*/derived-*"))


def test_the_next_call_removes_what_a_killed_one_left(db):
    run = write(db, lengths=[1, 1, 1])
    assert len(kill_add_columns(db)) == 2 and "derived.v.r" not in run.columns
    db.delete_columns(run, "v")
    assert not list(db.path.glob("runs/*/derived-*"))
    left = kill_add_columns(db)
    db.add_columns(run[2], constant(2), name="v")  # Another process may still be adding those of other episodes.
    assert len(left) == 2 and all(path.exists() for path in left)
    db.add_columns(run[:2], constant(2), name="v")
    assert not any(path.exists() for path in left) and run.read("derived.v.r").tolist() == [2, 2, 2]


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_that_is_about_to_finish_loses_nothing_to_another(db, fails):
    run = write(db, lengths=[1, 1, 1])
    db.add_columns(run, constant(2), name="v")
    [marker] = db.path.glob("runs/*/replacement-*")
    last_to_write = marker.read_bytes()
    marker.unlink()
    if fails:
        with pytest.raises(ZeroDivisionError):
            db.add_columns(run, lambda _: 1 / 0, name="v")
    else:
        db.add_columns(run[0], constant(2), name="v")
    marker.write_bytes(last_to_write)
    assert run.read("derived.v.r").tolist() == [2, 2, 2] and db.verify() == []


def test_a_call_whose_files_another_removes_stores_nothing(db):
    run = write(db, lengths=[1, 1, 1])

    def overtaken(episode):
        if episode.index == 2:
            db.add_columns(run, constant(2), name="v")
        return constant(1)(episode)

    with publishing_each_episode(), pytest.raises(rollbook.Error, match="another process"):
        db.add_columns(run, overtaken, name="v")
    assert run.read("derived.v.r").tolist() == [2, 2, 2] and db.verify() == []


def test_only_the_same_function_adds_more_episodes(db):
    run = write(db, lengths=[1, 1, 1])
    db.add_columns(run[0], constant(1), name="v")
    for other in (constant(2), lambda episode: {"r": np.ones(1)}):
        with pytest.raises(rollbook.Error, match="from another function"):
            db.add_columns(run[1], other, name="v")
    with pytest.raises(rollbook.Error, match=r"already has derived\.v\. "):
        db.add_columns(run, constant(1), name="v")
    db.add_columns(run[2], constant(1), name="v")
    db.compact()
    assert run.read("derived.v.r").tolist() == [1, None, 1]


@pytest.mark.parametrize("how", ["merge", "copy"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_each_part_of_a_job_keeps_its_values(db, tmp_path, how, overwrite):
    with rollbook.open(tmp_path / "other") as other:
        for part, lab in enumerate((db, other)):
            run = lab.record(Counter, "random", episodes=4, seed=0, name="r", part=(part, 2))
            lab.add_columns(run, lambda one: {"r": np.full(len(one), one.index)}, name="v", overwrite=overwrite)
            lab.add_columns(run, constant(part), name="unlike")
        if how == "merge":
            with pytest.raises(rollbook.Error, match=r"derived\.unlike from another"):
                db.merge(other)
        else:
            shutil.copytree(other.path / "runs", db.path / "runs", dirs_exist_ok=True)
            with data_warnings("derived.unlike from another"):
                db.runs()
    with warnings.catch_warnings(action="ignore"):
        db.add_columns("r", constant(7), name="unlike", overwrite=True)
    db.compact()
    assert db.run("r").read("derived.v.r").tolist() == np.repeat(range(4), 3).tolist() and db.verify() == []
    assert set(db.run("r").read("derived.unlike.r")) == {7}
    episodes = plain_reader()["read_run"](db.path / "runs" / run.id)
    assert {number: columns["", "derived.v.r"][0] for number, columns in episodes.items()} == {n: n for n in range(4)}


@pytest.mark.parametrize("how", ["merge", "copy"])
def test_what_was_replaced_or_deleted_never_comes_back(db, tmp_path, how):
    run = db.record(Counter, "random", episodes=2, name="r")
    db.derive(run, lambda seen: rollbook.Decision(0, r=1), name="old")
    db.add_columns(run, constant(1), name="v")
    with rollbook.open(tmp_path / "other") as other:
        other.merge(db)
        other.delete(other.run("r")[1])
        other.compact()  # Its copies now have other names.
        db.add_columns(run, constant(2), name="v", overwrite=True)
        db.delete_columns("r", "old")
        for source, target in ((other, db), (db, other)):
            target.merge(source) if how == "merge" else shutil.copytree(
                source.path / "runs", target.path / "runs", dirs_exist_ok=True
            )
        for lab in (db, other):
            assert (
                lab.sql("select distinct derived from steps").fetchall() == [({"v": {"r": 2}},)] and lab.verify() == []
            )
            columns = plain_reader()["read_run"](lab.path / "runs" / run.id)[0]
            assert {name: set(rows) for (_, name), rows in columns.items() if "derived" in name} == {"derived.v.r": {2}}
            lab.compact()
            assert len(list(lab.path.glob("runs/*/derived-*"))) == 1
    with pytest.raises(rollbook.Error, match=r"has no derived\.old"):
        db.delete_columns(run, "old")
    assert set(db.derive(run, lambda seen: 1, name="old").read("derived.old.action")) == {1}


def test_rows_that_pair_up(db):
    run = write(db, lengths=[2, 1])
    assert run.read("observation", final=False).tolist() == [0, 1, 0] == run.read("t", final=False).tolist()


def read_rewards(path, format):
    if format == "minari":
        with h5py.File(next(path.rglob("main_data.hdf5"))) as file:
            return [reward for number in (0, 1) for reward in file[f"episode_{number}/rewards"]]
    if format == "d4rl":
        with h5py.File(path) as file:
            return file["rewards"][()]
    return {"npz": np.load, "csv": pd.read_csv, "parquet": lambda path: pq.read_table(path).to_pandas()}[format](path)[
        "reward"
    ]


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
@pytest.mark.parametrize("format", ["minari", "d4rl", "npz", "csv", "parquet"])
def test_a_column_stands_in_for_the_reward_in_any_export(db, tmp_path, format):
    run = db.record(Counter, "random", episodes=2)
    db.add_columns(
        run, lambda one: {"r": 10.0 * one.index - np.arange(len(one)), "v": np.ones((len(one), 2))}, name="v1"
    )
    path = tmp_path / ("lab-v0" if format == "minari" else f"out.{'h5' if format == 'd4rl' else format}")
    for columns, message in (
        ({"reward": "derived.v1.v"}, "one number"),
        ({"reward": "derived.v2.r"}, "no column"),
        ({"rewards": "t"}, "only 'reward'"),
    ):
        with pytest.raises(rollbook.Error, match=message):
            db.export(path, format=format, columns=columns)
    assert list(read_rewards(db.export(path, format=format, columns={"reward": "derived.v1.r"}), format)) == [
        0,
        -1,
        -2,
        10,
        9,
        8,
    ]


def test_no_episodes(db):
    with data_warnings("no episode was given"):
        db.add_columns([], constant(1), name="v")


def test_derived_is_null_where_an_episode_has_none(db):
    db.add_columns(write(db, lengths=[1, 1])[0], constant(1), name="v")
    assert db.sql("select derived from steps order by episode").fetchall() == [({"v": {"r": 1}},), (None,)]
