"""The SQL tables, their types, and choosing episodes with SQL."""

import gc
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rollbook
from support import write


def scalar(db, query, **options):
    [(value,)] = db.sql(query, **options).fetchall()
    return value


def test_the_tables_have_the_documented_columns(db):
    write(db, probs=lambda n: np.ones((n, 2)))
    episodes = "run_id run env sweep checkpoint_step tags episode seed length total_reward discounted_return "
    episodes += "reward_per_step terminated truncated has_frames has_scene"
    expected = {
        "runs": "run_id run env policy sweep checkpoint checkpoint_step seed gamma tags episodes planned_episodes "
        "complete steps created_at",
        "episodes": episodes,
        "interrupted_episodes": episodes,
        "outcomes": episodes.replace("has_scene", "success success_once reported_return has_scene"),
        "settings": "run_id run env_kwargs wrappers policy_options versions parent",
        "notes": "run_id run episode step text created_at",
        "agent_episodes": episodes.replace("episode ", "episode agent "),
        "steps": "run_id run episode agent t observation next_observation action reward reward_vector terminated "
        "truncated info derived probs",
    }
    for table, columns in expected.items():
        assert db.sql(f"from {table}").columns == columns.split()
        assert db.sql(f"from {table}", runs=[]).fetchall() == []
        assert len(db.sql(f"from {table}").df().columns) == len(columns.split())


def test_steps_equal_the_episodes_and_never_cross_their_ends(db):
    run = db.record("CartPole-v1", "random", episodes=20, seed=0, num_envs=4)
    found = db.sql("from steps order by episode, t").to_arrow_table()
    for column, rows in (("observation", slice(None, -1)), ("next_observation", slice(1, None))):
        expected = np.concatenate([episode["observation"][rows] for episode in run])
        assert found[column].to_pylist() == expected.tolist()
    assert found["action"].to_pylist() == run.read("action").tolist()
    joined = "select count(*) from steps join agent_episodes using (run_id, episode, agent) where t = length - 1"
    assert scalar(db, joined) == 20


def test_macros(db):
    write(db)
    assert scalar(db, "select entropy_of([0.5, 0.25, 0.25, 0])") == pytest.approx(1.5 * math.log(2))
    assert str(scalar(db, "select entropy_of([1, 0])")) == "0.0"
    assert scalar(db, "select argmax_of([0.1, 0.7, 0.7])") == 1
    assert scalar(db, "select kl([0.5, 0.5, 0], [0.25, 0.5, 0.25])") == pytest.approx(0.5 * math.log(2))
    assert scalar(db, "select kl([0.5, 0.5], [1, 0])") == math.inf
    assert db.sql("select entropy_of(null), argmax_of(null), kl([1], null)").fetchall() == [(None, None, None)]
    assert math.isnan(scalar(db, "select entropy_of([-1, 2])"))
    for wrong in ("kl([1], [0.5, 0.5])", "argmax_of([[1, 2], [3, 0]])"):
        with pytest.raises(Exception, match="Error"):
            scalar(db, f"select {wrong}")


@pytest.mark.parametrize(
    ("first", "second", "sql_type"),
    [
        (np.int64(16_777_217), np.float32(0.5), "DOUBLE"),
        (np.int8(-1), np.uint8(255), "SMALLINT"),
        (np.float32(0.1), 0.1, "DOUBLE"),
        (np.uint64(2**64 - 1), 1, "UBIGINT"),
        (np.int32([16_777_217]), np.float32([0.5, 1]), "DOUBLE[]"),
        (2**53 + 1, 0.5, "STRUCT"),
        (np.uint64(2**64 - 1), -1, "STRUCT"),
        (1, "one", "STRUCT"),
        (1, np.float32([1, 2]), "STRUCT"),
    ],
)
def test_runs_that_disagree_on_a_type_keep_their_values(db, first, second, sql_type):
    for name, value in (("a", first), ("b", second)):
        write(db, name, (1,), {"x": value}, x=lambda _, v=value: [v], info=lambda _, v=value: [{"x": v}])
    for query in ("select x from steps", "select info.x from steps", "select tags.x from episodes"):
        relation = db.sql(f"{query} order by run")
        found = [row[0] for row in relation.fetchall()]
        found = [next(one for one in x.values() if one is not None) if isinstance(x, dict) else x for x in found]
        assert found == [np.asarray(first).tolist(), np.asarray(second).tolist()]
        assert str(relation.types[0]).startswith(sql_type) or "tags" in query


def test_comparing_a_mixed_column_is_an_error_that_suggests_runs(db):
    write(db, "discrete")
    write(db, "box", action=lambda n: np.full((n, 2), -1.0))
    for query in ("avg(action)", "action[1]", "action > 0", "action between 0 and 1"):
        with pytest.raises(rollbook.Error, match=r"action has different types.*runs="):
            db.sql(f"select {query} from steps")
    assert scalar(db, "select avg(action[1]) from steps", runs="box") == -1
    assert scalar(db, "select count(*) from steps where action.bigint >= 0") == 3


def test_a_mixed_field_does_not_block_a_column_of_the_same_name(db):
    write(db, "a", tags={"length": 1, "lr": 1}), write(db, "b", (9,), tags={"length": "long", "lr": 1})
    assert [episode.run.name for episode in db.episodes("length < 5 and tags.lr = 1")] == ["a"]
    for source in ("episodes where tags.", "(select tags.length from runs) where ", "(select tags.* from runs) where "):
        with pytest.raises(rollbook.Error, match=r"tags\.length has different types"):
            db.sql(f"from {source}length < 5")


def test_outputs_that_some_runs_lack_or_spell_differently(db):
    write(db, "a", (1,), Value=lambda _: [1.0], only=lambda _: ["x"])
    write(db, "b", (1,), value=lambda _: [2.0])
    assert db.sql('select value, "only" from steps order by run').fetchall() == [(1, "x"), (2, None)]


def test_wide_columns_are_left_out_and_the_error_says_how_to_read_them(db):
    write(
        db,
        observation=lambda n: {"pos": np.arange(n + 1), "camera": np.zeros((n + 1, 40, 40))},
        mask=lambda n: np.zeros((n, 1025)),
        edge=lambda n: np.zeros((n, 1024)),
        frame=lambda n: np.zeros((n + 1, 2, 2, 3), np.uint8),
    )
    assert db.sql("select observation, len(edge) from steps limit 1").fetchall() == [({"pos": 0}, 1024)]
    for name in ("mask", "frame", "observation.camera"):
        with pytest.raises(rollbook.Error, match=rf"{name} is not in SQL.*\['{name}'\]"):
            db.sql(f"select {name} from steps")


def test_a_relation_outlives_later_calls_and_its_database(db):
    write(db, "a")
    relation = rollbook.open(db.path).sql("from steps").filter("t > 0")
    earlier = db.sql("select count(*) from episodes")
    write(db, "b")
    assert scalar(db, "select count(*) from episodes") == 2
    gc.collect()
    assert len(relation.fetchall()) == 2 and earlier.fetchall() == [(1,)]


def test_quotes_and_wildcards_in_names_tags_and_paths_are_escaped(tmp_path):
    name = 'it\'s "x"; drop view steps; --[1]*'
    write(rollbook.open(tmp_path / "run=a1" / "it's"), "decoy", (9,))
    with rollbook.open(tmp_path / "run=[a]?" / "it's") as db:
        write(db, name, tags={"a'b\"c": name})
        assert db.sql("select run, count(*) from steps group by run").fetchall() == [(name, 3)]
        assert scalar(db, "select tags from runs") == {"a'b\"c": name}
        assert len(db.episodes("run = ?", params=[name])) == 1


def test_params_own_tables_and_several_statements(db):
    write(db, "a")
    for table in (
        pd.DataFrame({"run": ["a"], "n": [5]}),
        pa.table({"run": ["a"], "n": [5]}),
        db.sql("select 'a' run, 5 n"),
    ):
        query = "select n * length * $k from episodes join mine using (run)"
        assert scalar(db, query, params={"k": 2}, tables={"mine": table}) == 30
    assert scalar(db, "create temp table x as select 2 k; select k * count(*) from steps, x group by k") == 6
    listed = [name for (name,) in db.sql("show tables").fetchall()]
    assert listed == [
        "agent_episodes",
        "episodes",
        "interrupted_episodes",
        "notes",
        "outcomes",
        "runs",
        "settings",
        "steps",
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("selec 1", "syntax error"),
        ("from episode", "no table 'episode'. Did you mean 'episodes'"),
        ("select total_rewards from episodes", "total_reward"),
        ("select tags.rl from episodes", "rl"),
        ("select info.lives from steps", "info has no fields"),
        (" ", "empty"),
    ],
)
def test_a_wrong_query_gets_a_helpful_error(db, query, message):
    write(db, tags={"lr": 1})
    with pytest.raises(rollbook.Error, match=message):
        db.sql(query)


def test_choosing_episodes(db):
    write(db, "z", (3, 1, 2))
    write(db, "a", (2, 5))

    def chosen(*args, **kwargs):
        return [(episode.run.name, episode.index) for episode in db.episodes(*args, **kwargs)]

    assert chosen() == [("z", 0), ("z", 1), ("z", 2), ("a", 0), ("a", 1)]
    assert chosen("length > 1 -- not the short one", order_by="length", limit=3) == [("a", 0), ("z", 2), ("z", 0)]
    assert chosen("(run, episode) in (select (run, episode) from steps where t = 2)") == [("z", 0), ("a", 1)]
    assert chosen(limit=1) == [("z", 0)] and db.episodes("false") == [] and len(db.episodes()[1:3]) == 2
    with pytest.raises(rollbook.Error, match="Conversion"):
        db.episodes("run::int > 0")
    with pytest.raises(rollbook.Error, match="Pick one first"):
        db.episodes()["reward"]
    with pytest.raises(rollbook.Error, match="a dict of tables"):
        db.sql("from runs", tables=[pa.table({"a": [1]})])


def test_each_choice_of_episodes_sees_the_database_as_it_is_now(db):
    def chosen(where):
        return [(episode.run.name, episode.index) for episode in db.episodes(where)]

    run = write(db, "a", (1, 2), tags={"lr": 1})
    assert chosen("tags.lr = 1") == [("a", 0), ("a", 1)] and chosen("length = 2") == [("a", 1)]
    db.tag(run, lr=2)
    assert chosen("tags.lr = 1") == []
    db.rename(run, "b")
    assert chosen("run = 'b' and length = 1") == [("b", 0)]
    db.delete(run[0])
    assert chosen("true") == [("b", 1)]
    write(rollbook.open(db.path), "c", (2,))
    assert chosen("length = 2") == [("b", 1), ("c", 0)]
    for where in ("run in (select run from steps where run = 'c')", "run in (select max(run) from steps)") * 2:
        assert chosen(where) == [("c", 0)]


def test_clauses_with_comments_and_arguments_of_the_wrong_type(db):
    write(db, lengths=(1, 2))
    assert len(db.episodes("-- it's\n success is null and run = 'run'")) == 2
    for order_by, length in [("length desc,", 2), (" -- none", 1)]:
        assert [len(one) for one in db.episodes(order_by=order_by, limit=1)] == [length]
    for options, message in [({"params": 1}, "a list or a dict"), ({"tables": {1: {"a": [1]}}}, "by name")]:
        with pytest.raises(rollbook.Error, match=message):
            db.sql("select ?", **options)
