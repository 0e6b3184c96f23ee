"""The table steps on irregular data, and queries from several threads and processes."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollbook
from rollbook.analysis.sql import step_columns
from rollbook.analysis.sql.engine import sql_errors
from rollbook.schema.read.datasets import Dataset
from support import Counter, python, write


def without_nulls(info):
    found = {key: value for key, value in (info or {}).items() if value is not None}
    return found | ({"either": found["either"]["bigint"] or found["either"]["varchar"]} if "either" in found else {})


@pytest.mark.parametrize("cells", [2000, 1 << 23])
def test_sparse_infos_keep_their_values(db, monkeypatch, cells):
    monkeypatch.setattr(step_columns, "_BATCH_CELLS", cells)
    rng, infos = random.Random(0), []
    makers = {
        "number": rng.random,
        "text": lambda: "é" * rng.randrange(4),
        "either": lambda: rng.choice([7, "seven"]),
        "ragged": lambda: [rng.random() for _ in range(rng.randrange(1, 4))],
        "items": lambda: [{"a": rng.random()} for _ in range(rng.randrange(1, 3))],
        "inner": lambda: {"a": rng.random()},
    }

    def info(length):
        infos.append([{key: make() for key, make in makers.items() if rng.random() < 0.2} for _ in range(length)])
        return infos[-1]

    run = write(db, lengths=[rng.randrange(1, 6) for _ in range(60)], info=info)
    db.delete(run[5])
    del infos[5]
    rows = db.sql("select info, next_observation - t from steps order by episode, t").fetchall()
    assert [(without_nulls(info), ahead) for info, ahead in rows] == [(step, 1) for steps in infos for step in steps]


def test_a_dict_of_ever_new_keys_is_left_out_past_the_limit(db, monkeypatch):
    for module in ("tracks", "types"):
        monkeypatch.setattr(f"rollbook.analysis.sql.{module}.MAX_FIELDS", 4)
    keys = iter(range(99))
    for name, episodes in {"a": 3, "b": 3, "c": 5}.items():
        write(db, name, [1] * episodes, info=lambda _: [{"lives": 1, "seen": {f"k{next(keys)}": 1}}])
    assert db.sql("select count(info.seen.k1) from steps", runs="a").fetchall() == [(1,)]
    assert db.sql("select sum(info.lives) from steps").fetchall() == [(11,)]
    for runs in (["a", "b"], "c", ["a", "c"]):
        with pytest.raises(rollbook.Error, match=r"info\.seen is not in SQL.*keys differ between episodes"):
            db.sql("select count(info.seen.k1) from steps", runs=runs)


def test_several_threads(db):
    write(db, "a", (2, 3)), write(db, "b", (4,))

    def ask(number):
        steps = db.sql("select count(*) from steps where run = ?", ["ab"[number % 2]]).fetchall()
        return steps, len(db.episodes("length > ?", params=[2 + number % 2], order_by="length"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(12))) == [([(5,)], 2), ([(4,)], 1)] * 6


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_queries_and_closes(db):
    write(db)
    program = """if True:
        import os, signal, sys, rollbook
        db = rollbook.open(sys.argv[1])
        count = lambda: print(db.sql("select count(*) from steps").fetchall()[0][0], len(db.episodes()), flush=True)
        count()
        for use in (count, int):
            if not os.fork():
                signal.alarm(60)
                use(), db.close(), sys.exit()
            assert os.wait()[1] == 0
        count()
    """
    assert python("-c", program, db.path).stdout.splitlines() == ["3 1"] * 3


def test_duckdbs_report_of_ctrl_c_becomes_a_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), sql_errors():
        raise RuntimeError("Query interrupted")


def test_a_query_writes_nothing_and_needs_no_writable_folder(db, user_cache):
    write(db, reward=np.ones)
    assert db.sql("select sum(reward) from steps").fetchall() == [(3,)]
    assert {path.name for path in db.path.iterdir()} == {"runs", "rollbook.json", "index.sqlite"}
    user_cache.touch()
    with rollbook.open(db.path, read_only=True) as reader:
        assert reader.sql("select sum(reward) from steps").fetchall() == [(3,)]


@pytest.fixture
def reads(monkeypatch):
    """The datasets that are read, each with its number of rows."""
    found, read = [], Dataset.read

    def noting(self, start, stop):
        found.extend([(self.name[5:], stop - start)] * self.name.startswith("data/"))
        return read(self, start, stop)

    monkeypatch.setattr(Dataset, "read", noting)
    return found


@pytest.mark.parametrize(
    ("query", "params", "want", "read"),
    [
        ("select count(*) from steps", None, 9, []),
        ("select sum(reward) from steps where run = 'a' and t > 0", None, 1, [("reward", 2)]),
        ("select sum(reward) from STEPS s where run in (?, 'c')", ["b"], 7, [("reward", 3), ("reward", 4)]),
        ("select count(reward) from steps where run = $name", {"name": "nobody"}, 0, []),
        ("select count(*) from steps where run > 'b' and action = 0", None, 4, [("action", 4)]),
        ("select sum(value) from steps where run = 'a' or t = 3", None, 1, [("value", 4)]),
        ("select sum(reward) from steps join episodes using (run, episode) where run = 'b'", None, 3, [("reward", 3)]),
        ("select count(reward) from steps where episode = 1", None, 0, []),
        ("select count(*) from steps x join steps y using (t) where x.run = 'a'", None, 6, []),
    ],
)
def test_a_query_reads_only_the_columns_and_runs_that_it_needs(db, reads, query, params, want, read):
    write(db, "a", [2]), write(db, "b", [3]), write(db, "c", [4], value=np.ones)
    assert db.sql(query, params).fetchall() == [(want,)]
    assert sorted(reads) == read


def test_a_parquet_export_reads_only_its_episodes(db, reads, tmp_path):
    write(db, lengths=[100_000, 2, 100_000])
    db.export(tmp_path / "one.parquet", format="parquet", where="length = 2")
    assert max(rows for _, rows in reads) == 3


def test_a_relation_outlives_compaction_but_not_the_deletion_of_its_episodes(db):
    run = write(db, lengths=(1, 2, 3))
    db.delete(run[0])
    relation, unread = db.sql("select sum(reward) from steps"), db.sql("select sum(action) from steps")
    db.compact()
    assert relation.fetchall() == [(5,)]
    db.delete(run[1])
    db.compact()
    with pytest.raises(rollbook.Error, match=r"^episodes of the run 'run' have been deleted.*again\.$"), sql_errors():
        unread.fetchall()


def test_a_relation_never_reads_derived_columns_that_were_replaced_since(db):
    run = write(db, lengths=(1, 2))
    db.add_columns(run, lambda one: {"x": np.ones(len(one))}, name="v")
    replaced, deleted, others = (db.sql(f"select sum({name}) from steps") for name in ["derived.v.x"] * 2 + ["reward"])
    db.add_columns(run, lambda one: {"x": np.zeros(len(one))}, name="v", overwrite=True)
    db.compact()
    with pytest.raises(rollbook.Error, match="derived columns of the run 'run' have changed"), sql_errors():
        replaced.fetchall()
    db.delete_columns(run, "v")
    with pytest.raises(rollbook.Error, match="have changed"), sql_errors():
        deleted.fetchall()
    assert others.fetchall() == [(3,)]


def test_a_join_does_not_hold_the_steps_in_memory(db):
    write(db, lengths=[1000] * 3)
    for tables in ("steps join episodes", "episodes join steps"):
        [(_, plan)] = db.sql(
            f"explain (format json) select avg(reward * length) from {tables} using (episode) where t > 0"
        ).fetchall()
        [node] = json.loads(plan)
        while len(node["children"]) == 1:
            [node] = node["children"]
        assert "reward" in json.dumps(node["children"][0])  # The second is the one that is hashed.


def test_compact_removes_the_cache_of_an_earlier_release(db):
    write(db)
    (db.path / "cache" / "run").mkdir(parents=True)
    db.compact()
    assert not (db.path / "cache").exists()


def test_the_warning_about_a_run_without_episodes_says_how_to_end_it(db):
    with pytest.raises(ZeroDivisionError):
        db.record(Counter(), lambda observation: 1 // (2 - int(observation[0])), name="failed")
    with pytest.warns(rollbook.DataWarning, match=r"db\.delete"):
        db.sql("from runs")
    db.delete("failed")
    assert db.sql("from runs").fetchall() == []
