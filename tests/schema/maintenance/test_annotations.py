"""Annotations: how they are given, stored and refused."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rollbook
from rollbook.schema.maintenance.annotations import RESERVED_NAMES, annotate_run
from support import plain_reader, write


def column(db, name):
    return [value for (value,) in db.sql(f"select {name} from outcomes order by run, episode").fetchall()]


def stored(run):
    return {(one.index, name): value for one in run for name, value in one.annotations.items()}


def test_rows_from_before_two_runs_swapped_names_never_label_the_other_run(db):
    short, long = write(db, "a", lengths=[2]), write(db, "b", lengths=[5])
    query = "select run, episode, length as n from episodes"
    relation, fetched = db.sql(query), db.sql(query).df()
    for run, name in [(short, "c"), (long, "a"), (short, "b")]:
        rollbook.open(db.path).rename(run, name)
    for rows in (fetched, db.sql("from mine", tables={"mine": fetched})):
        with pytest.raises(rollbook.Error, match="another run's in an earlier query"):
            db.annotate(rows)
    db.annotate(relation.filter("n > 0"))
    db.annotate("select run, episode, length as m from episodes")
    assert [run[0].annotations for run in (short, long)] == [{"n": 2, "m": 2}, {"n": 5, "m": 5}]


def test_a_masked_value_is_no_value(db):
    run, sparse = write(db, "a", lengths=[2, 3]), np.ma.masked_array([1.5, 2.5], [False, True])
    db.annotate(run, array=sparse, items=list(sparse), mean=lambda one: sparse[one.index :].mean())
    assert [one.annotations for one in run] == [{"array": 1.5, "items": 1.5, "mean": 1.5}, {}]


def test_an_id_means_its_run_even_if_another_is_named_so(db):
    run = write(db, "a", lengths=[2])
    other = write(db, run.id, lengths=[2])
    db.annotate({"Run_ID": [run.id], "Episode": [0], "x": [1]})
    assert [one[0].annotations for one in (run, other)] == [{"x": 1}, {}]


def test_constants_lists_and_functions(db):
    run, other = write(db, "a", lengths=[2, 3, 4]), write(db, "b", lengths=[5])
    db.annotate(run, kind="crash", cost=np.float32([0.5, 1, 2]), steps=len, long=lambda one: np.bool_(len(one) > 2))
    db.annotate([other[0], run[1]], kind=["it's é", None], big=2**63 - 1)
    db.annotate(db.episodes(order_by="length desc", limit=3), rank=range(3))
    db.annotate("b", cost=7)
    annotate_run(db._catalog, run.id, [2, 0], branch_step=np.array([20, 10]))
    assert run[0].annotations == {"kind": "crash", "cost": 0.5, "steps": 2, "long": False, "branch_step": 10}
    assert other[0].annotations == {"kind": "it's é", "big": 2**63 - 1, "rank": 0, "cost": 7}
    assert column(db, "kind") == ["crash", None, "crash", "it's é"]
    assert (column(db, "cost"), column(db, "rank")) == ([0.5, 1, 2, 7], [None, 2, 1, 0])
    assert db.sql("select kind, cost, steps, long from outcomes").types == ["VARCHAR", "DOUBLE", "BIGINT", "BOOLEAN"]
    assert plain_reader()["read_annotations"](db.path / "runs" / run.id) == stored(run)
    db.annotate(db.runs(), kind=None)
    assert "kind" not in db.sql("from outcomes").columns


def test_queries_and_tables(db):
    run = write(db, "a", lengths=[2, 3, 4])
    write(db, "b", lengths=[5])
    db.annotate("select run, episode, sum(t) as total, 0.1 as tenth from steps group by all")
    assert (column(db, "total"), column(db, "tenth")) == ([1, 3, 6, 10], [0.1] * 4)
    db.annotate(db.sql("select run_id, episode, null as total from episodes where length = 3"), seen=True)
    assert (column(db, "total"), column(db, "seen")) == ([1, None, 6, 10], [None, True, None, None])
    frame = pd.DataFrame({"run": ["b", "a", run.id], "episode": [0.0, 2, 1], "x": [1.5, np.nan, 3], "y": list("uvu")})
    db.annotate(frame.astype({"y": "category"}).iloc[[2, 0, 1]])
    db.annotate(frame.set_index(["run", "episode"])[["x"]].rename(columns={"x": "z"}))
    assert (column(db, "x"), column(db, "y")) == ([None, 3, None, 1.5], [None, "u", "v", "u"])
    assert column(db, "z") == column(db, "x")
    db.annotate(db.sql("select run, episode, 1 as none from episodes where false"))
    db.annotate([], none=1)
    assert "none" not in db.sql("from outcomes").columns


def test_success_takes_the_place_of_the_reported_one(db):
    with db.writer("a") as writer:
        for info in ({"success": True}, {"success": False}, {}):
            writer.add_episode([0, 1], [0], [1.0], info=[info], terminated=True, truncated=False)
    db.annotate(writer.run, success=[0, None, 1])
    assert (column(db, "success"), column(db, "success_once")) == ([False, False, True], [True, False, None])
    db.annotate(writer.run, success=None)
    assert column(db, "success") == [True, False, None]


def test_bad_input_stores_nothing(db, tmp_path):
    run, other = write(db, "a", lengths=[2, 3, 4]), write(db, "b", lengths=[2, 2])
    db.annotate(other, kind="crash")
    db.delete(deleted := other[1])
    before = sorted(db.path.glob("runs/*/*"))
    for episodes, values, message in [
        (run, {"x": [1, 2]}, "2 values for 3 episodes"),
        (run, {"x": [1, "a", 2]}, "numbers and also text"),
        (run, {"x": [1.5, True, 2]}, "one type"),
        (run, {"x": np.zeros((3, 2))}, "a number, a bool or text"),
        (run, {"x": {"a": 1}}, "a number, a bool or text"),
        (run, {"x": 2**64}, "exactly"),
        (run, {"x": "\ud800"}, "exactly"),
        (run, {"x": lambda one: 1 / (4 - len(one))}, "episode 2 of run 'a'.*ZeroDivisionError"),
        (run, {"x": "a\0"}, "NUL"),
        (run, {"Length": 1}, "built-in"),
        (run, {"_note": "a"}, "a letter"),
        (run, {"success": 0.5}, "true or false"),
        (run, {"kind": 1}, "holds text"),
        (run, {"Kind": "a"}, "in SQL"),
        ([run[0], other[0], run[0]], {}, "episode 0 of run 'a' is given twice"),
        ([run[0], deleted], {}, "is not in"),
        (write(rollbook.open(tmp_path / "other")), {}, "is not in"),
        (3, {}, "not an episode"),
        ({"run": ["a", "b"], "episode": [0, 7]}, {}, "run 'b' has no episode 7"),
        ({"run": ["c"], "episode": [0]}, {}, "no run 'c'"),
        ({"run": ["a"], "episode": [0.5]}, {}, "whole numbers"),
        ({"run": ["a", None], "episode": [0, 1]}, {}, "has no run"),
        (pa.table({"episode": [0]}), {}, "needs the columns"),
        (db.sql("select run, episode, count(*) from steps group by all"), {}, "with AS"),
        (db.sql("select run, episode, [1] as x from episodes"), {}, "a number, a bool or text"),
    ]:
        with pytest.raises(rollbook.Error, match=message):
            db.annotate(episodes, good=1, **values)
    with pytest.raises(rollbook.Error, match="nothing to annotate"):
        db.annotate(run)
    with pytest.raises(rollbook.Error, match="read_only"):
        rollbook.open(db.path, read_only=True).annotate(run, good=1)
    assert sorted(db.path.glob("runs/*/*")) == before
    db.annotate(other, kind=1)  # Every value is replaced, so the type may change.
    assert {*db.sql("from outcomes join settings using (run_id, run)").columns} - RESERVED_NAMES == {"success", "kind"}


def test_the_latest_value_counts_in_few_files(db, tmp_path):
    run, rng, expected = write(db, lengths=[1] * 12), random.Random(0), {}
    choices = {"a": [1, -2, None], "b": ["x", "", "é", None], "c": [0.5, -np.inf, 3, None], "d": [True, False, None]}
    for count in range(80):
        numbers, name = rng.sample(range(12), rng.randint(1, 5)), rng.choice("abcd")
        values = rng.choices(choices[name], k=len(numbers))
        db.annotate([run[number] for number in numbers], **{name: values})
        expected |= {(number, name): value for number, value in zip(numbers, values, strict=True)}
        assert len(list(db.path.glob("runs/*/notes-*"))) < 16
        if count == 30:
            shutil.copytree(db.path, tmp_path / "backup")
    db.merge(tmp_path / "backup")
    shutil.copytree(tmp_path / "backup/runs", db.path / "runs", dirs_exist_ok=True)
    expected = {place: value for place, value in expected.items() if value is not None}
    assert stored(run) == plain_reader()["read_annotations"](db.path / "runs" / run.id) == expected
    db.rename(run, "other")
    db.compact()
    assert stored(rollbook.open(db.path).run("other")) == expected and db.verify() == []


def test_a_slow_clock_loses_nothing(db, monkeypatch, tmp_path):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2999, 1, 1, tzinfo=UTC)

    run = write(db, lengths=[1, 1])
    with monkeypatch.context() as patch:
        patch.setattr("rollbook.schema.maintenance.notes.datetime", Ahead)
        db.annotate(run, kind="z")
    copy = rollbook.open(shutil.copytree(db.path, tmp_path / "copy"))
    db.annotate(run, kind="a")
    copy.annotate(run[1], kind="b")  # With the same stamp.
    db.merge(copy)
    copy.merge(db)
    assert column(db, "kind") == column(copy, "kind") == ["a", "b"]


def test_two_types_that_a_merge_brings_together_stay_apart(db, tmp_path):
    run = write(db, lengths=[1, 1, 1])
    copy = rollbook.open(shutil.copytree(db.path, tmp_path / "copy"))
    db.annotate(run[0], grade=3)
    copy.annotate(run[1], grade="good")
    db.merge(copy)
    assert (column(db, "grade.bigint"), column(db, "grade.varchar")) == ([3, None, None], [None, "good", None])


def test_many_writers_at_once(db):
    run = write(db, lengths=[1] * 40)

    def label(number):
        with rollbook.open(db.path) as own:
            own.annotate(run[number], label=number)
            assert column(own, "label")[number] == number
            if number % 10 == 0:
                own.compact()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(label, range(40)))
    assert column(db, "label") == list(range(40))


def test_long_columns_and_their_damage(db):
    run = write(db, lengths=[1] * 1500)
    db.annotate(run, half=np.arange(1500) / 2, name=[f"n{number}" for number in range(1500)])
    assert plain_reader()["read_annotations"](db.path / "runs" / run.id)[1499, "half"] == 749.5
    assert column(db, "name")[-1] == "n1499"
    [path] = db.path.glob("runs/*/notes-*")
    db.close()
    with h5py.File(path) as file:
        chunk = file["data/half.value"].id.get_chunk_info(0)
    (content := bytearray(path.read_bytes()))[chunk.byte_offset + chunk.size // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(rollbook.Error, match=path.name):
        column(db, "half")
    assert path.name in db.verify()[0]
