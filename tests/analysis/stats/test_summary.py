import functools
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rollbook
from rollbook.analysis import summary
from support import write


def test_every_measure_by_hand():
    [row] = summary(pa.table({"run": ["a"] * 5, "total_reward": [100, 1, 2, 3, 4]})).to_pylist()
    assert list(row) == ["run", "n", "mean", "std", "min", "median", "max", "iqm", "low", "high"]
    assert list(row.values())[:8] == ["a", 5, 22, pytest.approx(math.sqrt(7610 / 4)), 1, 3, 100, 3]


@pytest.mark.parametrize("values", [np.random.default_rng(0).normal(size=400), np.arange(400) % 2])
@pytest.mark.parametrize("interval", [None, "percentile"])
def test_the_interval_of_a_large_sample_is_the_normal_one(values, interval):
    [row] = summary(pa.table({"x": values}), "x", by=None, confidence=0.9, interval=interval).to_pylist()
    half = 1.645 * values.std() / 20
    assert (row["low"], row["high"]) == pytest.approx((values.mean() - half, values.mean() + half), abs=half / 12)


def test_units_are_averaged_first():
    table = pa.table(
        {"run": ["a"] * 300, "seed": np.repeat([1, 2, 3], 100), "total_reward": np.repeat([0, 5, 10], 100)}
    )
    [by_seed], [pooled] = summary(table, unit="seed").to_pylist(), summary(table).to_pylist()
    assert (by_seed["n"], by_seed["low"], by_seed["high"]) == pytest.approx((3, -7.4207, 17.4207), abs=1e-4)
    assert (pooled["low"], pooled["high"]) == pytest.approx((4.54, 5.46), abs=0.05)


def test_an_interval_depends_only_on_its_own_values_and_the_seed():
    frame = pd.DataFrame({"run": ["a", "b"] * 20, "total_reward": np.random.default_rng(0).random(40)})
    summarise = functools.partial(summary, interval="percentile", resamples=200)
    both = summarise(frame).to_pylist()
    assert summarise(frame[::-1]).to_pylist() == both != summarise(frame, seed=1).to_pylist()
    assert summarise(frame[frame.run == "b"]).to_pylist() == both[1:]


def test_a_relation_grouped_by_a_tag(db):
    write(db, "a", (2, 4), {"lr": 0.1})
    write(db, "b", (7,), {"lr": 0.2})
    rows = summary(db.sql("from episodes"), "length", by=["tags.lr", "run"]).to_pylist()
    assert [(row["tags.lr"], row["n"], row["mean"]) for row in rows] == [(0.1, 2, 3), (0.2, 1, 7)]
    assert rows[1]["std"] is rows[1]["low"] is rows[1]["high"] is None


@pytest.mark.parametrize("bad", [None, math.nan, math.inf])
def test_a_bad_value_is_reported_and_never_dropped(bad):
    with pytest.warns(rollbook.DataWarning, match="1 of the 4 values for run 'a'"):
        hurt, fine = summary(pa.table({"run": list("aaaab"), "total_reward": [1, 2, 3, bad, 5]})).to_pylist()
    assert hurt["n"] == 4 and not math.isfinite(hurt["mean"]) and fine["mean"] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "total"}, "no column 'total'"),
        ({"value": "run"}, "one number in each row"),
        ({"by": "rn"}, "Did you mean 'run'"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"rows": pa.table({"run": ["a"], "total_reward": [1]}).slice(1)}, "no rows"),
        ({"rows": 3}, "must be a DuckDB relation"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(rollbook.Error, match=message):
        summary(**{"rows": pa.table({"run": ["a"], "total_reward": [1]})} | options)
