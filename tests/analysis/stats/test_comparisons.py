import math

import numpy as np
import pandas as pd
import pytest

import rollbook
from rollbook.analysis import paired_difference, probability_of_improvement
from support import Counter


def runs(**returns):
    """Each run is a dict from a seed to its return."""
    rows = [(name, seed, value) for name, seeds in returns.items() for seed, value in seeds.items()]
    return pd.DataFrame(rows, columns=["run", "seed", "total_reward"])


def suite(**methods):
    rows = [(name, task, score) for name, tasks in methods.items() for task, part in enumerate(tasks) for score in part]
    return pd.DataFrame(rows, columns=["method", "task", "score"])


def chance(ours, theirs):
    return np.mean([(np.sign(np.subtract.outer(x, y)).mean() + 1) / 2 for x, y in zip(ours, theirs, strict=True)])


def test_probability_of_improvement_by_hand():
    rows = suite(x=[[1, 2, 3], [5, 5]], y=[[2, 2], [0, 9, 9, 9]])
    ours, theirs = probability_of_improvement(rows, "score", by="method", task="task").to_pylist()
    assert (ours["method"], ours["baseline"], ours["probability"]) == ("x", "y", (1 / 2 + 1 / 4) / 2)
    assert (theirs["probability"], theirs["low"]) == (1 - ours["probability"], 1 - ours["high"])
    assert probability_of_improvement(rows, "score", by="method", task="task", baseline="x").to_pylist() == [theirs]


def test_its_interval_agrees_with_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    x, y = [rng.integers(2, 9, size) for size in (5, 8, 11)], [rng.integers(0, 8, size) for size in (7, 4, 9)]
    options = {"by": "method", "task": "task", "baseline": "y", "interval": "percentile"}
    [row] = probability_of_improvement(suite(x=x, y=y), "score", **options).to_pylist()
    draws = [chance(*([rng.choice(task, len(task)) for task in side] for side in (x, y))) for _ in range(2000)]
    assert row["probability"] == pytest.approx(chance(x, y))
    assert [row["low"], row["high"]] == pytest.approx(np.percentile(draws, [2.5, 97.5]), abs=0.015)


def test_a_nan_is_not_counted_as_a_loss():
    with pytest.warns(rollbook.DataWarning, match="method 'x'"):
        found = probability_of_improvement(suite(x=[[1, math.nan]], y=[[0, 0]]), "score", by="method", task=None)
    assert all(map(math.isnan, found["probability"].to_pylist()))


def test_pairing_cancels_what_the_seed_does_to_both(db):
    db.record(Counter(lambda seed: 1 + 10 * seed), "random", episodes=4, seed=0, name="old")
    db.record(Counter(lambda seed: 3 + 10 * seed), "random", episodes=4, seed=1, name="new")
    with pytest.warns(rollbook.DataWarning, match="paired on 3 values of seed. Left out are 1 of the first's and 1"):
        found = paired_difference(db.sql("from episodes"), baseline="old")
    margin = 1.959964 * 1.6 / math.sqrt(5)  # Of 2, 2 and 2, with one more win and loss.
    assert found.to_pylist() == [
        {"run": "new", "baseline": "old", "n": 3, "mean": 23, "baseline_mean": 21, "difference": 2}
        | {"low": pytest.approx(1.2 - margin), "high": pytest.approx(1.2 + margin), "wins": 3, "ties": 0, "losses": 0}
    ]
    assert b"Episodes of one checkpoint are not independent" in found.schema.metadata[b"note"]


def test_the_interval_of_many_pairs_is_the_normal_one():
    rng = np.random.default_rng(0)
    old, gains = rng.normal(0, 100, 400), rng.normal(1, 2, 400)
    found = paired_difference(runs(old=dict(enumerate(old)), new=dict(enumerate(old + gains))), baseline="old")
    [row], half = found.to_pylist(), 1.96 * gains.std() / 20
    assert (row["low"], row["high"]) == pytest.approx((gains.mean() - half, gains.mean() + half), abs=half / 12)
    assert (row["wins"], row["losses"]) == ((gains > 0).sum(), (gains < 0).sum())
    assert b"Episode" not in found.schema.metadata[b"note"]


def test_seeds_that_a_double_would_merge_stay_apart():
    seeds = np.array([2**64 - 1, 2**64 - 2] * 2, np.uint64)
    rows = pd.DataFrame({"run": list("aabb"), "seed": seeds, "total_reward": [1, 5, 1, 4]})
    [row] = paired_difference(rows, baseline="b").to_pylist()
    assert (row["n"], row["wins"], row["ties"]) == (2, 1, 1)


def test_further_columns_are_held_equal_and_repeats_are_averaged():
    first, second = runs(a={0: 1}, b={0: 0}).assign(env="x"), runs(a={0: 10}, b={0: 30}).assign(env="y")
    rows = pd.concat([first, second, runs(a={0: 3}).assign(env="x")], ignore_index=True)
    found = paired_difference(rows, baseline="b", by=["run", "env"])
    assert [(row["env"], row["difference"], row["low"]) for row in found.to_pylist()] == [
        ("x", 2, None),
        ("y", -20, None),
    ]
    assert b"Up to 2 rows share a seed, and were averaged first" in found.schema.metadata[b"note"]


def test_an_infinite_return_is_reported():
    with pytest.warns(rollbook.DataWarning, match="1 of the 2 values for run 'a'"):
        [row] = paired_difference(runs(a={0: 1, 1: math.inf}, b={0: 0, 1: 0}), baseline="b").to_pylist()
    assert math.isnan(row["difference"]) and row["wins"] is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (runs(a={0: 1}, b={1: 1}), "no seed in common"),
        (runs(a={0: 1}, B={0: 1}), "no run 'b'. Did you mean 'B'"),
        (runs(b={0: 1}), "needs the baseline and one other"),
        (runs(a={0: 1, None: 2}, b={0: 1, None: 2}), "seed is missing in some rows"),
    ],
)
def test_mistakes(rows, message):
    with pytest.raises(rollbook.Error, match=message):
        paired_difference(rows, baseline="b")
