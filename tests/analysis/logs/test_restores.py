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
                history = history[: rng.integers(max(2, len(history) / 3 + 1), len(history) - 1)] if history else []
                new = [(seed, 10 * (len(history) + n), job) for n in range(rng.integers(4, 9))]
                history, lines[seed] = history + new, lines[seed] + new
            expected += history
        turns = rng.permutation([seed for seed, own in lines.items() for _ in own])  # The seeds share one file.
        records = [dict(zip(("seed", "step", "reward"), lines[seed].pop(0), strict=True)) for seed in turns]
        files({"a.jsonl": "\n".join(map(json.dumps, records))})
        assert sorted(rows(analysis.read_scores("a.jsonl"), "seed", "step", "reward")) == expected


EPISODES = np.cumsum(np.random.default_rng(0).integers(10, 200, 100)).tolist()


@pytest.mark.parametrize(
    "jobs",
    [
        ([0, 10, 20], [0, 10]),
        ([5, 10, 20], [2, 10]),
        (EPISODES, [step + 3 for step in EPISODES]),  # A second training, whose first episode is a little longer.
        (EPISODES, [step + 1 for step in EPISODES[9:]]),
        ([1, 5, 9], [7], [6, 8]),
        ([1, 2, 3, 4], [3]),
        ([*range(20), 22], [21, 23]),  # Two workers wrote out of turn.
        ([0, 10, 100, 110, 120], [20, 30, 40]),  # In the order of file names.
        ([10, 30], [20, 40], [25, 50]),  # Lengths.
    ],
)
def test_a_fall_in_doubt_is_refused_until_the_user_says_what_it_is(files, jobs):
    files({"a.csv": log(*jobs)})
    with pytest.raises(rollbook.Error, match=r"step in a.csv falls from .*restores=True.*restores=False"):
        analysis.read_scores("a.csv")
    logged = [(step, job) for job, steps in enumerate(jobs) for step in steps]
    assert rows(analysis.read_scores("a.csv", restores=False), "step", "reward") == logged
    left = [(step, job) for step, job in logged if all(step < later[0] for later in jobs[job + 1 :])]
    assert rows(analysis.read_scores("a.csv", restores=True), "step", "reward") == left


def test_a_restored_log_of_episodes_repeats_no_step(files):
    files({"a.csv": log(EPISODES, later := [step + 1 for step in EPISODES[60:]])})
    assert analysis.read_scores("a.csv")["step"].to_pylist() == EPISODES[:61] + later


@pytest.mark.parametrize("form", ["a row for each step", "a row for each column", "a row for each key"])
def test_a_sparse_column_loses_its_abandoned_cells(files, form):
    lines = ["step,key,value" if "key" in form else "step,loss,eval"]
    for job, steps in enumerate([range(500, 4000, 500), range(3000, 5000, 500)]):
        for step in steps:
            score = "" if step % 1000 else job
            if "key" in form:
                lines += [f"{step},eval,{job}"] * (score != "") + [f"{step},loss,{job}"]
            else:
                lines += [f"{step},{job},{score}"] if "step" in form else [f"{step},{job},", f"{step},,{score}"]
    files({"a.csv": "\n".join(line for line in lines if not line.endswith(",,"))})
    table = analysis.read_scores("a.csv")
    assert rows(table.select(["step", "eval"]).drop_null(), "step", "eval") == [
        (1000, 0),
        (2000, 0),
        (3000, 1),
        (4000, 1),
    ]
    assert table["loss"].drop_null().to_pylist() == [0] * 5 + [1] * 4


@pytest.mark.parametrize(
    ("name", "values"), [("total_timesteps", [99] * 10), ("episode", range(10)), ("steps", [9, 5] * 5)]
)
def test_another_count_hides_no_restore(files, name, values):
    cells = zip(values, [1, 2, 3, 4, 5, 3, 4, 5, 6, 7], [2] * 5 + [10] * 5, strict=True)
    files({"a.csv": "\n".join([f"{name},timesteps,reward", *(",".join(map(str, row)) for row in cells)])})
    assert analysis.read_scores("a.csv")["reward"].to_pylist() == [2, 2] + [10] * 5


def test_a_late_evaluation_is_no_restore_beside_a_column_that_every_row_has(files):
    lines = [f"{step},{step},,{step}.5" for step in range(1, 9)]
    files({"a.csv": "\n".join(["step,train,eval,memory", *lines[:6], "5,,7,0.1", *lines[6:]])})
    assert len(analysis.read_scores("a.csv")) == 9


@pytest.mark.parametrize("names", [("lr", "batch"), ("context_length", "gpu")])
def test_a_grid_of_settings_is_neither_dropped_nor_pooled(files, names):
    lines = [f"{n // 2},{n % 2},{step + n},{n}" for n in range(4) for step in (10, 20, 30)]
    files({"a.csv": "\n".join([f"{names[0]},{names[1]},step,reward", *lines])})
    table = analysis.read_scores("a.csv")
    assert rows(analysis.summary(table, "reward", by=names), "n", "mean") == [(3, n) for n in range(4)]
    with pytest.raises(rollbook.Error, match=f"Name '{names[1]}' in by"):
        analysis.summary(table, "reward", by=names[0])


def test_a_restore_that_changes_a_setting_needs_the_users_word(files):
    files({"a.csv": "step,lr,reward\n1,1,0\n2,1,0\n3,1,0\n4,1,0\n3,0.1,1\n4,0.1,1\n"})
    with pytest.raises(rollbook.Error, match=r"Name 'lr'.*restores=True"):
        analysis.learning_curve(analysis.read_scores("a.csv"))
    assert analysis.read_scores("a.csv", restores=True)["reward"].to_pylist() == [0, 0, 1, 1]


def test_the_files_of_settings_and_of_workers_are_not_jobs(files):
    for first, second in (("lr0.001/m", "lr0.003/m"), ("lr1e-3/m", "lr3e-4/m")):
        files({f"{first[2]}/1/{first}.csv": log([1, 2, 3, 4]), f"{first[2]}/1/{second}.csv": log([3, 4, 5])})
    assert len(analysis.read_scores("{method}/{seed}/*/m.csv")) == 14
    files({f"ppo/1/rank{rank}.csv": log([step + rank for step in EPISODES]) for rank in (0, 1)})
    with pytest.raises(rollbook.Error, match=r"\{run\}.*restores=False"):
        analysis.read_scores("{method}/{seed}/rank*.csv")
    assert len(analysis.read_scores("{method}/{seed}/rank*.csv", restores=False)) == 200


def test_a_table_of_metrics_keeps_its_columns(files):
    files({"a.csv": "method,seed,metric,value\na,1,return,1\na,1,length,10\na,2,return,3\na,2,length,30\n"})
    table = analysis.read_scores("a.csv")
    found = analysis.summary(table, "value", by=["method", "metric"])
    assert rows(found, "metric", "mean") == [("length", 20), ("return", 2)]
    with pytest.raises(rollbook.Error, match="Name 'metric' in by"):
        analysis.summary(table, "value", by="method")


def test_each_key_has_its_own_steps(files):
    late = "step,train,eval,time\n1,1,,1\n2,2,,2\n3,3,,3\n2,,7,4\n4,4,,5\n"  # An evaluation that takes a while.
    files({"a.csv": late, "b.csv": late + "4,,8,6\n3,30,,7\n4,40,,8\n"})
    assert len(table := analysis.read_scores("a.csv")) == 5 and "abandoned_rows" not in table.column_names
    assert rows(analysis.read_scores("b.csv").drop_columns("eval").drop_null(), "step", "train") == [
        (1, 1), (2, 2), (3, 30), (4, 40),
    ]  # fmt: skip
    files({"c.csv": "key,step,value\na,1,0\nb,10,0\na,2,0\na,3,0\na,4,0\nb,20,0\na,3,1\nb,30,0\na,4,1\n"})
    assert sorted(rows(analysis.read_scores("c.csv"), "step", "a", "b")) == [
        (1, 0, None), (2, 0, None), (3, 1, None), (4, 1, None), (10, None, 0), (20, None, 0), (30, None, 0),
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


def test_episodes_that_each_map_counts_again_are_no_log(files):
    files({"a.csv": "map,episode,reward\na,0,1\na,1,1\nb,0,3\nb,1,3\n"})
    assert rows(analysis.summary(analysis.read_scores("a.csv"), "reward", by="method"), "n", "mean") == [(4, 2)]


def test_a_new_job_id_is_no_new_run(files):
    files({"a.csv": "job_id,step,reward\nx,0,0\nx,1,0\nx,2,0\nx,3,0\ny,2,1\ny,3,1\n"})
    assert rows(analysis.read_scores("a.csv"), "step", "reward") == [(0, 0), (1, 0), (2, 1), (3, 1)]


def test_lengths_are_not_taken_for_a_restore(files):
    files({"a.csv": "episode,steps,reward\n0,10,1\n1,30,1\n2,20,1\n3,40,1\n"})
    files({"b.csv": "total_steps,steps,reward\n10,10,1\n40,30,1\n60,20,1\n100,40,1\n"})
    files({"c.csv": "episode,step,reward\n0,10,1\n1,30,1\n2,20,1\n3,40,1\n", "d.csv": log([4], [3], [2], [1])})
    assert [len(analysis.read_scores(f"{name}.csv")) for name in "abcd"] == [4] * 4


@pytest.mark.parametrize("path", ["ppo/1/job{}.csv", "ppo/1/version_{}/metrics.csv"])
def test_each_job_may_write_a_file_of_its_own(files, path):
    files({path.format(9): log([0, 1, 2, 3], [2, 3, 4, 5]), path.format(10): "step,reward\n4,2\n"})
    table = analysis.read_scores("{method}/{seed}")
    assert rows(table, "step", "reward", "abandoned_rows") == [(0, 0, 4), (1, 0, 4), (2, 1, 4), (3, 1, 4), (4, 2, 4)]
    assert rows(analysis.summary(table, "reward", by="method", unit="seed"), "mean") == [(0.8,)]
    files({path.format(10): log([1, 2])})
    with pytest.raises(rollbook.Error, match=r"may be no restore.*\{run\}"):
        analysis.read_scores("{method}/{seed}")


def test_a_figures_caption_counts_the_abandoned_rows(files):
    files({"a.csv": log([1, 2, 3, 4, 5], [3, 4, 6])})
    table = analysis.read_scores("a.csv")
    for figure in (
        analysis.learning_curve(table),
        analysis.learning_curve([table], bins=3),
        analysis.return_distribution(table, value="reward", by="method"),
        analysis.interval_plot(analysis.summary(table, "reward", by="method")),
        analysis.grid_plot(table, x="method", y="step", value="reward"),
    ):
        assert figure.axes[0].get_title("right").endswith("; 3 abandoned rows are dropped")
