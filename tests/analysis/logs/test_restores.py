"""Logs as restarted and requeued jobs leave them."""

import json

import numpy as np
import pytest

import rollbook
from rollbook import analysis


def log(*jobs, header="step,reward"):
    """Each job is a list of steps, at which it scores its own number."""
    return "".join([f"{header}\n", *(f"{step},{job}\n" for job, steps in enumerate(jobs) for step in steps)])


def rows(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def note(table):
    return table.schema.metadata[b"note"].decode()


@pytest.mark.parametrize("step", ["step", "timesteps", "time/total_timesteps", "_step", "iteration", "episode"])
def test_later_rows_replace_the_abandoned_ones(files, step):
    files({"a.csv": log([1, 2, 2, 3, 4, 5], [3, 3, 4, 6], header=f"{step},reward")})
    table = analysis.read_scores("a.csv")
    assert rows(table, step, "reward") == [(1, 0), (2, 0), (2, 0), (3, 1), (3, 1), (4, 1), (6, 1)]
    assert "3 abandoned rows are dropped" in note(analysis.summary(table.slice(6), "reward", by="method"))


def test_generated_restores_leave_what_the_last_job_descends_from(files):
    rng = np.random.default_rng(0)
    for _ in range(20):
        lines, expected = {}, []
        for seed in range(3):
            history, lines[seed] = [], []
            for job in range(rng.integers(1, 5)):
                history = history[: rng.integers(1, len(history) - 1)] if history else []
                new = [(seed, 10 * (len(history) + n), job) for n in range(rng.integers(3, 9))]
                history, lines[seed] = history + new, lines[seed] + new
            expected += history
        turns = rng.permutation([seed for seed, own in lines.items() for _ in own])  # The seeds share one file.
        records = [dict(zip(("seed", "step", "reward"), lines[seed].pop(0), strict=True)) for seed in turns]
        files({"a.jsonl": "\n".join(map(json.dumps, records))})
        assert sorted(rows(analysis.read_scores("a.jsonl"), "seed", "step", "reward")) == expected


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        (([0, 10, 20], [0, 10]), "falls from 20 to 0, as when a second training starts. Give each"),
        (([5, 10, 20], [2, 10]), "falls from 20 to 2, as when"),
        (([1, 5, 9], [7], [6, 8]), "falls from 9 to 7, and does not then rise steadily. Sort"),
        (([1, 5, 9], [7]), "does not then rise"),
        (([3], [2], [1]), "does not then rise"),
    ],
)
def test_any_other_fall_is_refused(files, jobs, message):
    files({"a.csv": log(*jobs)})
    with pytest.raises(rollbook.Error, match=f"step in a.csv .*{message}"):
        analysis.read_scores("a.csv")


def test_each_key_has_its_own_steps(files):
    late = "step,train,eval,time\n1,1,,1\n2,2,,2\n3,3,,3\n2,,7,4\n4,4,,5\n"  # An evaluation that takes a while.
    files({"a.csv": late, "b.csv": late + "4,,8,6\n3,30,,7\n4,40,,8\n"})
    assert len(table := analysis.read_scores("a.csv")) == 5 and "abandoned_rows" not in table.column_names
    assert rows(analysis.read_scores("b.csv").drop_columns("eval").drop_null(), "step", "train") == [
        (1, 1), (2, 2), (3, 30), (4, 40),
    ]  # fmt: skip
    files({"c.csv": "key,step,value\na,1,0\nb,1,0\na,3,0\nb,2,0\na,2,1\nb,3,0\na,4,1\n"})
    assert sorted(rows(analysis.read_scores("c.csv"), "step", "a", "b")) == [
        (1, 0, 0), (2, 1, 0), (3, None, 0), (4, 1, None),
    ]  # fmt: skip


@pytest.mark.parametrize("second", [(1, 2, 3), (2, 3, 4)])
@pytest.mark.parametrize("labels", [(0.1, 0.2), ("a", "b")])
def test_runs_that_another_column_tells_apart_are_neither_dropped_nor_pooled(files, labels, second):
    lines = [f"{label},{step},{step}" for label, own in zip(labels, [(1, 2, 3), second], strict=True) for step in own]
    files({"a.csv": "\n".join(["lr,step,reward", *lines])})
    table = analysis.read_scores("a.csv")
    assert rows(analysis.summary(table, "reward", by="lr"), "n", "mean") == [(3, 2), (3, np.mean(second))]
    assert rows(analysis.summary(table, "reward", by="method", unit="lr"), "n") == [(2,)]
    with pytest.raises(rollbook.Error, match="Name 'lr' in by"):
        analysis.learning_curve(table)


@pytest.mark.parametrize("jobs", [([0, 2, 2], [1, 3]), ([0, 1, 2], [0, 1])])
def test_episodes_may_be_out_of_order_or_be_counted_again(files, jobs):
    files({"a.csv": log(*jobs, header="episode,reward")})
    assert analysis.read_scores("a.csv")["reward"].to_pylist() == [0, 0, 0, 1, 1]


def test_a_new_job_id_is_no_new_run(files):
    files({"a.csv": "job_id,step,reward\nx,1,0\nx,2,0\nx,3,0\ny,2,1\ny,3,1\n"})
    assert rows(analysis.read_scores("a.csv"), "step", "reward") == [(1, 0), (2, 1), (3, 1)]


def test_lengths_are_not_taken_for_a_restore(files):
    files({"a.csv": "episode,steps,reward\n0,10,1\n1,30,1\n2,20,1\n3,40,1\n"})
    files({"b.csv": "total_steps,steps,reward\n10,10,1\n40,30,1\n60,20,1\n100,40,1\n"})
    assert len(analysis.read_scores("a.csv")) == len(analysis.read_scores("b.csv")) == 4


@pytest.mark.parametrize("path", ["ppo/1/job{}.csv", "ppo/1/version_{}/metrics.csv"])
def test_each_job_may_write_a_file_of_its_own(files, path):
    files({path.format(9): log([1, 2, 3], [2, 3, 4, 5]), path.format(10): "step,reward\n4,2\n"})
    table = analysis.read_scores("{method}/{seed}")
    assert rows(table, "step", "reward", "abandoned_rows") == [(1, 0, 4), (2, 1, 4), (3, 1, 4), (4, 2, 4)]
    assert rows(analysis.summary(table, "reward", by="method", unit="seed"), "mean") == [(1,)]
    files({path.format(10): log([1, 2])})
    with pytest.raises(rollbook.Error, match=r"second training.*\{run\}"):
        analysis.read_scores("{method}/{seed}")


def test_a_figures_caption_counts_the_abandoned_rows(files):
    files({"a.csv": log([1, 2, 3, 4, 5], [3, 4, 6])})
    table = analysis.read_scores("a.csv")
    for figure in (
        analysis.learning_curve(table),
        analysis.learning_curve([table], bins=3),
        analysis.return_distribution(table, value="reward", by="method"),
        analysis.interval_plot(analysis.summary(table, "reward", by="method")),
    ):
        assert figure.axes[0].get_title("right").endswith("; 3 abandoned rows are dropped")
