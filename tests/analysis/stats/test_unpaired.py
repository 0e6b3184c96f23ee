"""Differences between runs that share no seeds, and the episodes that it takes to find one."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import rollbook
from rollbook import analysis
from support import data_warnings


def two(new, old, paired=False):
    rows = {"run": ["new"] * len(new) + ["old"] * len(old), "total_reward": np.append(new, old).astype(float)}
    return rows | {"seed": np.append(np.arange(len(new)), np.arange(len(old)) + (0 if paired else len(new)))}


def compare(new, old, **options):
    [row] = analysis.difference(two(new, old), baseline="old", **options).to_pylist()
    return row


def needed(new, old, detect, paired=False, **options):
    [row] = analysis.episodes_needed(two(new, old, paired), baseline="old", detect=detect, **options).to_pylist()
    assert row["paired"] == paired
    return row["episodes"]


@pytest.mark.parametrize(("m", "n", "confidence"), [(2, 3, 0.95), (7, 40, 0.9), (500, 5, 0.99)])
def test_means_get_scipys_welch_interval(m, n, confidence):
    rng = np.random.default_rng(m)
    new, old = rng.normal(1, 3, m), rng.normal(0, 1, n)
    row, expected = compare(new, old, confidence=confidence), stats.ttest_ind(new, old, equal_var=False)
    assert (row["low"], row["high"]) == pytest.approx(expected.confidence_interval(confidence))
    assert (row["n"], row["difference"], row["wins"]) == (m, pytest.approx(new.mean() - old.mean()), None)
    assert list(row) == analysis.paired_difference(two(old, old, True), baseline="old").column_names


@pytest.mark.parametrize(
    ("a", "m", "b", "n", "low", "high"),
    [  # Newcombe (1998), Statistics in Medicine 17, table II, method 10.
        (56, 70, 48, 80, 0.0524, 0.3339),
        (9, 10, 3, 10, 0.1705, 0.8090),
        (5, 56, 0, 29, -0.0381, 0.1926),
        (0, 10, 0, 20, -0.1611, 0.2775),
        (10, 10, 0, 20, 0.6791, 1),
    ],
)
def test_rates_get_newcombes_interval(a, m, b, n, low, high):
    row = compare(np.arange(m) < a, np.arange(n) < b)
    assert (row["low"], row["high"]) == pytest.approx((low, high), abs=1e-4)


def test_one_value_or_a_nan_gives_no_interval():
    assert compare([3], [1, 2])["low"] is None
    with data_warnings("NaN"):
        assert np.isnan(compare([3, np.nan], [1, 2])["low"])
    with data_warnings("NaN"):
        assert needed([3, np.nan], [1, 2], 1) is None


def test_the_counts_for_means_are_cohens():
    unit = stats.zscore(np.arange(30), ddof=1)
    assert [needed(unit, unit, size) for size in (0.2, 0.5, -0.8)] == [394, 64, 26]
    assert [needed(2 * unit, unit, size, paired=True) for size in (0.2, 0.5, 0.8)] == [199, 34, 15]
    assert needed(unit, unit, 0.5, power=0.9) == 86


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("is_rate", [False, True])
def test_that_many_episodes_have_the_power_that_is_promised(paired, is_rate):
    rng, trials = np.random.default_rng(0), 600

    def draw(*shape):
        start = rng.normal(size=shape) if paired else 0
        new, old = start + rng.normal(0.4, 1, shape), start + rng.normal(0, 1, shape)
        return (new > 0, old > 0) if is_rate else (2 * new - start, old)

    new, old = draw(20_000)
    count = needed(new, old, new.mean() - old.mean(), paired)
    new, old = draw(trials, count)
    rows = two(new.ravel(), old.ravel(), paired) | {"trial": np.tile(np.repeat(range(trials), count), 2)}
    table = (analysis.paired_difference if paired else analysis.difference)(rows, baseline="old", by=["run", "trial"])
    assert (table["low"].to_numpy() > 0).mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("new", "old", "options", "message"),
    [
        ([1, 0], [1, 1], {"detect": 0.1}, "rate is 1, which cannot change by \\+0.1"),
        ([2, 2], [3, 3], {"detect": 1}, "shows no spread"),
        ([2], [3, 4], {"detect": 1}, "two values each"),
        ([2, 5], [3, 4], {"detect": 0}, "other than 0"),
        ([2, 5], [3, 4], {"detect": 1e-9}, "takes over"),
        ([2, 5], [3, 4], {"detect": 1, "power": 80}, "power must lie"),
    ],
)
def test_what_cannot_be_planned(new, old, options, message):
    with pytest.raises(rollbook.Error, match=message):
        needed(new, old, **options)


def test_a_pilot_counts_what_difference_counts(db):
    """A log's rows, and an episode's copies, are no further values."""
    means = {"run": list("aaabbb"), "trial": range(6), "total_reward": [1.0, 4, 2, 8, 5, 7]}
    log = pa.table(means).take(np.repeat(range(6), 10)).rename_columns({"run": "method"})
    log = log.append_column("log_file", log["trial"].cast(pa.string()))
    needed = analysis.episodes_needed(log, by="method", baseline="a", detect=2)
    assert needed["episodes"] == analysis.episodes_needed(means, baseline="a", detect=2)["episodes"]
    assert b"this many training runs" in needed.schema.metadata[b"note"]

    for name, policy in [("a", lambda _: 0), ("b", "random"), ("b again", "random")]:
        db.record("CartPole-v1", policy, episodes=10, seed=0, name=name, tags={"method": name[0]})
    once, twice = (
        analysis.episodes_needed(db.sql("from episodes", runs=runs), by="tags.method", baseline="a", detect=5)
        for runs in (["a", "b"], None)
    )
    assert once["paired"].to_pylist() == [True] and once["episodes"] == twice["episodes"]


def test_a_pilot_with_a_unit_counts_its_training_runs():
    method, run, seed = np.indices((2, 6, 20)).reshape(3, -1)
    scores = np.random.default_rng(0).normal(size=(2, 6, 1)) + np.arange(20)
    rows = {"method": method, "run": run, "seed": seed, "score": scores.ravel()}
    means = {"method": method[::20], "score": scores.mean(axis=2).ravel()}
    options = {"by": "method", "baseline": 0, "detect": 1}
    [found] = analysis.episodes_needed(rows, "score", unit="run", **options).to_pylist()
    assert [found] == analysis.episodes_needed(means, "score", **options).to_pylist() and not found["paired"]
