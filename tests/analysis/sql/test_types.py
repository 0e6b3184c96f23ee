"""Columns whose type or size differs between runs, and NaN: the right answer, or one that says why not."""

import math
import operator
import random

import numpy as np
import pytest

import rollbook
from support import write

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
    for _ in range(80):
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
            elif source.endswith("from steps"):
                found = mixed.sql(f"from ({source} where run in {tuple(values)}) select run where v {sign} {bound}")
            else:
                continue
            assert {run for (run,) in found.fetchall()} == want, (source, sign, bound, values, route)
            answered += 1
        except Exception as error:
            # DuckDB itself refuses to compare text, a list or a struct with a number.
            assert numbers != values and not isinstance(error, AssertionError), error
    assert answered > 10


def test_a_mixed_column_has_a_member_for_each_type(mixed):
    for column, table in (("x", "steps"), ("info.x", "steps"), ("tags.x", "episodes")):
        assert mixed.sql(f"select sum({column}.double), count({column}) from {table}").fetchall() == [(3.51, 6)]
        assert mixed.sql(f"select run from {table} where {column}.varchar = 'auto'").fetchall() == [("1",)]
        assert len(mixed.sql(f"select count(*) from {table} group by {column}").fetchall()) == 6
        for wrong in (f"{column} > 0.1", f"avg({column})"):
            with pytest.raises(rollbook.Error, match=r"x has different types.*as in [\w.]*x\.double:"):
                mixed.sql(f"select {wrong} from {table}")
    for choice in ({"order_by": "length, tags.x desc"}, {"where": "tags.x = 'auto'"}, {"where": "tags.x = 3"}):
        with pytest.raises(rollbook.Error, match=r"tags\.x has different types"):
            mixed.episodes(**choice)
    assert mixed.episodes(order_by="tags.x.double desc")[0].run.name == "3"


def test_a_query_that_names_its_runs_sees_their_types(mixed):
    assert mixed.sql("select x, info.x from steps where run = '1' and x = 'auto'").fetchall() == [("auto", "auto")]
    assert mixed.sql("select x::varchar from steps where run = '1'").fetchall() == [("auto",)]
    assert mixed.sql("select sum(x) from steps where run in (?, ?)", ["0", "3"]).fetchall() == [(3.01,)]
    assert mixed.sql("select x[2] from episodes join steps using (run) where run = '4'").fetchall() == [(2,)]
    assert mixed.sql("select count(x.double), count(*) filter (run = '1') from steps").fetchall() == [(3, 1)]
    with pytest.raises(Exception, match=r"x has different types in different runs, and this query also reads '1'"):
        mixed.sql("select sum(x) from steps where run = '0' or t = 0").fetchall()


def test_a_query_that_names_one_run_may_read_the_others(mixed):
    assert mixed.sql("select count(*) filter (run = '0'), count(info.x) from steps").fetchall() == [(1, 6)]
    assert mixed.sql("select count(info.x) from steps where run = '0' or t = 0").fetchall() == [(6,)]


def test_a_mixed_column_is_not_cast_as_a_whole(mixed):
    for cast in ("tags.x::varchar = 'auto'", "try_cast(r.tags.x as double)", "CAST(tags['x'] AS text)"):
        with pytest.raises(rollbook.Error, match=r"tags\.x has different types"):
            mixed.sql(f"select {cast} from runs r")
    query = "select tags.x.double::int, 'tags . x :: int' from runs where tags.x.double = 3"
    assert mixed.sql(query).fetchall() == [(3, "tags . x :: int")]


def test_integers_that_a_double_cannot_hold_are_never_rounded(db):
    write(db, "a", (1,), x=lambda _: [2**53 + 1]), write(db, "b", (1,), x=lambda _: [0.5])
    assert db.sql("select max(x.bigint), max(x.double) from steps").fetchall() == [(2**53 + 1, 0.5)]
    with pytest.raises(Exception, match="x has different types"):
        db.sql("from steps").fetchall()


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


def test_a_vector_that_is_wide_in_only_one_run_is_read(db):
    write(db, "narrow", value=lambda n: np.ones((n, 2))), write(db, "wide", value=lambda n: np.full((n, 2000), 3.0))
    assert db.sql("select avg(value[1]), max(len(value)) from steps").fetchall() == [(2, 2000)]


def test_an_image_in_only_one_run_is_never_skipped(db):
    write(db, "narrow"), write(db, "wide", observation=lambda n: np.zeros((n + 1, 40, 40)))
    with pytest.raises(rollbook.Error, match="observation has different types"):
        db.sql("select avg(observation) from steps")
    assert db.sql("select count(observation), count(observation.too_wide) from steps").fetchall() == [(6, 3)]
    assert db.sql("select avg(observation) from steps where run = 'narrow'").fetchall() == [(1,)]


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
