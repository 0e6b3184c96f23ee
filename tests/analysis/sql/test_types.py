"""Columns whose type or size differs between runs, and NaN: the right answer, or one that says why not."""

import math
import operator
import random

import duckdb
import numpy as np
import pytest

import rollbook
from support import data_warnings, write

VALUES = [0.01, "auto", 0.5, 3, np.float32([1, 2]), "zero"]
OPERATORS = {">": operator.gt, "<=": operator.le, "=": operator.eq, "!=": operator.ne}
# Each gives the rows (run, v), one for each run.
SOURCES = [
    "select run, x as v from steps",
    "select run, info['x'] as v from steps",
    "select run, tags['x'] as v from episodes",
    "select run, unnest([x]) as v from steps",
    "select run, first(info).x as v from steps group by run",
    "with c(run, v) as (select run, x from steps) from c",
    "select run, s.x as v from runs join steps s using (run)",
    "select run, coalesce(x, null) as v from (from steps union all from steps where false)",
]


@pytest.fixture
def mixed(db):
    for number, x in enumerate(VALUES):
        write(db, str(number), (1,), {"x": x}, x=lambda _, x=x: [x], info=lambda _, x=x: [{"x": x}])
    return db


def test_generated_queries_agree_with_python_or_are_refused(mixed):
    rng, answered = random.Random(0), 0
    for _ in range(50):
        runs = rng.sample(range(len(VALUES)), rng.randint(1, 3))
        values = {str(run): np.asarray(VALUES[run]).tolist() for run in runs}
        source, (sign, compare), bound = rng.choice(SOURCES), rng.choice([*OPERATORS.items()]), rng.choice([0.1, 3])
        numbers = {run: value for run, value in values.items() if isinstance(value, int | float)}
        want = {run for run, x in values.items() if (run in numbers or sign in ("=", "!=")) and compare(x, bound)}
        options, route = {"runs": list(values)}, rng.randrange(5)
        try:
            if route == 0:
                found = mixed.sql(f"select run from ({source}) where v {sign} {bound}", **options)
            elif route == 1:
                found = mixed.sql(f"select run from ({source}) where v {sign} ?", [bound], **options)
            elif route == 2:
                found = mixed.sql(source, **options).project("run, v as w").filter(f"w {sign} {bound}").project("run")
            elif route == 3:
                found = mixed.sql(f"select run from ({source}) join (select {bound} b) on v {sign} b", **options)
            else:
                found = mixed.sql(f"select arg_max(run, v) from ({source})", **options)
                alike = len(set(map(type, values.values()))) == 1
                want = {max(values, key=values.get)} if alike or numbers == values else None
            assert {run for (run,) in found.fetchall()} == want, (source, sign, bound, values, route)
            answered += 1
        except Exception as error:
            # DuckDB itself refuses to compare text or a list with a number.
            assert numbers != values and not isinstance(error, AssertionError), error
    assert answered > 10


def test_no_route_orders_a_union(mixed):
    for query in (
        "select count(*) from (select x as a from steps) where a > 100",
        "select list_max(list(x)) from steps",
        "select greatest(x, x) from steps",
        "select min_by(run, x) from steps",
        "select run from steps order by x desc limit 1",
        "select rank() over (order by x) from steps",
        "select first(run order by x) from steps",
        "select try_cast(x as double) from steps",
        "select try_cast([x] as double[]) from steps",
        "select try_cast(info as struct(X double)) from steps",
        "select try_cast({'x': x, 'run': run} as struct(run varchar, x double)) from steps",
        "select try_cast((x, 1) as struct(a double, b int)) from steps",
        "select try_cast(info as map(varchar, double)) from steps",
        "select try_cast(map {'k': [info]} as map(varchar, struct(x double)[])) from steps",
        "select distinct on (t) run from steps order by t, x",
        "select max(info) from steps",
        "create temp macro big(a) as a > 1; select big(x) from steps",
        "create temp view v as select x > 1 from steps; from v",
        "create temp table t as select x > 1 from steps; from t",
        "pivot steps on run using max(x) group by t",
    ):
        with pytest.raises(rollbook.Error, match="has different types"):
            mixed.sql(query)
    steps = mixed.sql("from steps")
    for call in (lambda: steps.max("x"), lambda: steps.query("v", "from v where x > 1")):
        with pytest.raises(rollbook.Error, match="has different types"):
            call()
    with pytest.raises(rollbook.Error, match=r"has different types.*as in tags\.x\.double:"):
        mixed.episodes("tags['x'] > 0.1")
    with pytest.raises(rollbook.Error, match="has different types"):
        mixed.sql("from mine where v > 1", tables={"mine": mixed.sql("select x as v from steps")})
    kept = "select ({'x': x, 't': t}::struct(t double)).t, (info::struct(x varchar)).x from steps where run || '' = '1'"
    assert mixed.sql(kept).fetchall() == [(0, "auto")]
    assert steps.filter("x = 'auto' or x.double > 1").count("*").fetchall() == [(2,)]
    assert len(mixed.sql("pivot steps on run using count(*) group by t").columns) == 7
    with pytest.warns(rollbook.DataWarning, match="sorted by their type first"):
        assert len(mixed.sql("select x from steps order by x").fetchall()) == 6


def test_a_union_beside_a_file(mixed, tmp_path):
    path = tmp_path / "it's.csv"
    path.write_text("k,weight\n0,7\n1,8\n")
    name = str(path).replace("'", "''")
    for file in (f"'{name}'", f"read_csv('{name}', header = true)"):
        source = f"from (select run, x as v from steps) join {file} f on run = f.k::varchar"
        assert mixed.sql(f"{source} select v, max(weight) group by v order by 2").fetchall() == [(0.01, 7), ("auto", 8)]
        with pytest.raises(rollbook.Error, match="has different types"):
            mixed.sql(f"{source} where v > 0.1")


def test_a_harmless_order_keeps_its_result_with_one_warning(mixed):
    steps = mixed.sql("select x, reward from steps")
    for rows in (
        lambda: steps.order("x").limit(9).project("reward"),
        lambda: mixed.sql("select x, count(*) from steps group by all order by all limit 9"),
        lambda: mixed.sql("select distinct on (x) run from steps order by x, run"),
        lambda: mixed.sql("pivot steps on t using max(reward) group by x"),
        steps.describe,
    ):
        with data_warnings("by their type first") as caught:
            assert len(rows().fetchall()) == 6
        assert len(caught) == 1
    assert mixed.sql("explain select x, max(t) from steps group by x").fetchall()


def test_the_private_methods_of_duckdb_that_the_check_needs():
    relation = duckdb.connect().sql("select ?", params=[12345])
    assert "12345" in relation._registry_text() and callable(relation._derive)


def test_narrowing_to_a_run_keeps_its_booleans_and_integers(db):
    write(db, "a", action=lambda n: np.ones(n, int), info=lambda n: [{"success": True}] * n)
    write(db, "b", action=lambda n: np.full(n, 0.5), info=lambda n: [{"success": 0.0}] * n)
    query = "select bool_and(info.success), sum([10, 20][action + 1]) from steps where run = 'a'"
    assert db.sql(query).fetchall() == [(True, 60)]


def test_episodes_sort_by_a_tag_that_is_named_as_a_direction(db):
    write(db, "a", tags={"desc": 2}), write(db, "b", tags={"desc": 1})
    for order_by, want in {"tags.desc": "ba", "tags.desc desc": "ab"}.items():
        assert "".join(episode.run.name for episode in db.episodes(order_by=order_by)) == want


def test_narrowing_to_a_run_does_not_change_the_answer(db):
    write(db, "a", value=lambda n: np.full(n, 0.1, np.float32), info=lambda n: [{"p": np.float32([0.1])}] * n)
    write(db, "b", value=lambda n: np.full(n, 0.1), info=lambda n: [{"p": np.float64([0.1])}] * n)
    for run in ("run", "run || ''"):
        query = f"select count(*) from steps where {run} = 'a' and (value = 0.1 or info.p[1] = 0.1)"
        assert db.sql(query).fetchall() == [(0,)]


def test_wide_in_only_one_run(db):
    write(db, "narrow"), write(db, "wide", observation=lambda n: np.zeros((n + 1, 2000)))
    with pytest.warns(rollbook.DataWarning, match="observation is NULL where it has over 1,024 values.*'wide'"):
        assert db.sql("select count(observation) from steps group by run order by run").fetchall() == [(3,), (0,)]
    assert db.sql("select sum(reward) from steps").fetchall() == [(6,)]


def test_a_critic_of_one_column(db):
    write(db, value=lambda n: np.full((n, 1), 2.0))
    with pytest.raises(rollbook.Error, match=r"Write value\[1\]"):
        db.sql("select avg(value) from steps")
    assert db.sql("select avg(value[1]) from steps").fetchall() == [(2,)]


@pytest.mark.parametrize(
    ("order_by", "params", "want"),
    [
        ("total_reward desc", None, [2, 0, 1]),
        ("total_reward::float DESC -- best, first", None, [2, 0, 1]),
        ("run, coalesce(total_reward, 0) * ? asc nulls last", [1], [0, 2, 1]),
    ],
)
def test_nan_comes_last_and_is_named(db, order_by, params, want):
    returns = iter([1, math.nan, 3])
    write(db, lengths=(1, 1, 1), reward=lambda _: [next(returns)])
    for limit in (None, 1):
        with pytest.warns(rollbook.DataWarning, match="NaN for episode 1 of 'run'"):
            assert [one.index for one in db.episodes(order_by=order_by, limit=limit, params=params)] == want[:limit]
    assert [one.index for one in db.episodes(order_by=f"{2**62} + episode desc")] == [2, 1, 0]
