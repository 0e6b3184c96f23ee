"""`rollbook stats` and `rollbook plot` on logs, alone and beside a database."""

import json
from pathlib import Path

import pytest

from rollbook import analysis
from rollbook.analysis.plots import kinds


@pytest.fixture
def logs(tmp_path):
    """Two tasks of one method, whose seeds 1 and 2 score step + seed. Odd steps have no evaluation."""
    for task in ("Pong", "Qbert"):
        for seed in (1, 2):
            (folder := tmp_path / "logs" / "sac" / task / str(seed)).mkdir(parents=True)
            lines = [f"{step},{'' if step % 2 else step + seed}" for step in range(5)]
            (folder / "progress.csv").write_text("\n".join(["time/total_timesteps,eval/mean_reward", *lines]))
    return "logs/{method}/{task}/{seed}"


@pytest.fixture
def plot(cli, monkeypatch):
    """Runs `rollbook plot`, and returns the points of each panel's lines, by the panel's title."""
    figures = []

    def learning_curve(*arguments, **options):
        figures.append(analysis.learning_curve(*arguments, **options))

    def run(words):
        assert not cli(f"plot {words} --resamples 20 -o curve.svg --overwrite").err
        lines = {ax.get_title(): [line for line in ax.lines if line.get_ls() != "None"] for ax in figures[-1].axes}
        return {title: [line.get_xydata().tolist() for line in found] for title, found in lines.items()}

    monkeypatch.setattr(kinds, "learning_curve", learning_curve)
    return run


def table(result):
    return [list(row.values())[:3] for row in json.loads(result.out)]


def test_a_distribution_of_logs_counts_seeds_in_the_command(cli, logs):
    cli(f"plot {logs} --kind returns -o returns.svg")
    assert "the means of each seed" in Path("returns.svg").read_text()


def test_statistics_of_logs_count_seeds_and_skip_gaps(cli, logs):
    assert table(cli(f"stats {logs} --format json")) == [["sac", 2, 3.5]]
    assert "mean over training" in cli(f"stats {logs} --task task --resamples 20").err
    final = cli(f"stats {logs} --task task --resamples 20 --format json --where", '"time/total_timesteps" = 4')
    assert table(final)[0] == ["sac", "mean", 5.5] and "mean over training" not in final.err
    assert table(cli("stats logs/sac/Pong/1 logs/sac/Pong/2 --format json")) == [["1", 3, 3], ["2", 3, 4]]


def test_a_table_with_no_method_is_named_for_its_file(cli, plot, tmp_path):
    (tmp_path / "tdmpc2.csv").write_text("step,reward,seed\n0,1,1\n0,2,2\n9,5,1\n9,6,2\n")
    assert table(cli("stats tdmpc2.csv --format json")) == [["tdmpc2", 2, 3.5]]
    assert table(cli("stats tdmpc2.csv --value reward --by step --format json"))[0] == [0, 2, 1.5]
    assert plot("tdmpc2.csv") == {"": [[[0, 1.5], [9, 5.5]]]}
    (tmp_path / "both.csv").write_text("algo,score\nppo,1\nsac,2\n")
    assert "no column 'method'" in cli("stats both.csv", fails=True).err


def test_a_restored_job_is_read_before_rows_are_chosen(cli, plot, tmp_path):
    lines = [f"{step},2" for step in range(1000, 6000, 1000)] + [f"{step},10" for step in range(3000, 8000, 1000)]
    (tmp_path / "ppo.csv").write_text("\n".join(["step,reward", *lines]))
    assert plot("ppo.csv") == {"": [[[step, 2 if step < 3000 else 10] for step in range(1000, 8000, 1000)]]}
    assert table(cli("stats ppo.csv --where step=4000 --format json")) == [["ppo", 1, 10]]
    for flags in ("--where step=7000", "--value reward --by step"):
        assert "3 abandoned rows are dropped" in " ".join(cli(f"stats ppo.csv {flags}").out.split())


def test_flags_say_whether_a_fall_is_a_restore(cli, tmp_path):
    (tmp_path / "ppo.csv").write_text("step,reward\n1,0\n2,0\n1,8\n2,8\n")
    assert "--no-restores" in cli("stats ppo.csv", fails=True).err
    assert table(cli("stats ppo.csv --restores --format json")) == [["ppo", 2, 8]]
    assert table(cli("stats ppo.csv --no-restores --format json")) == [["ppo", 4, 4]]


def test_returns_are_not_averaged_with_losses(cli, tmp_path):
    lines = [f"{run},{pair},{step}" for run in "ab" for step in (1, 2) for pair in ("return,100", "loss,0.5")]
    (tmp_path / "ppo.csv").write_text("\n".join(["run_id,key,value,step", *lines]))
    assert table(cli("stats ppo.csv --format json")) == [["ppo", 2, 100]]
    assert table(cli("stats ppo.csv --value loss --format json")) == [["ppo", 2, 0.5]]
    assert "Name 'key'" in cli("stats ppo.csv --value value", fails=True).err
    assert table(cli("stats ppo.csv --value value --where value<1 --format json")) == [["ppo", 2, 0.5]]
    assert table(cli("stats ppo.csv --by key --format json")) == [["loss", 2, 0.5], ["return", 2, 100]]


def test_curves_of_logs(plot, cli, logs):
    line = [[0, 1.5], [2, 3.5], [4, 5.5]]
    assert plot(logs) == {"Pong": [line], "Qbert": [line]}
    assert plot(f"{logs} --task= --kind curve") == {"": [line]}
    assert plot(f"{logs} --task task --bins 1")["Pong"] == [[[2, 3.5]]]
    assert "one whole number" in cli(f"plot {logs} --bins 4,4 -o a.png", fails=True).err


def test_recorded_runs_and_logs_share_a_figure(plot, cli, db, logs, tmp_path):
    for step in (1, 3):
        (tmp_path / f"{step}.pt").touch()
    for seed in (0, 1):
        options = {"name": f"ours/{seed}", "tags": {"method": "ours", "task": "Pong"}, "seed": seed, "max_steps": 3}
        db.sweep("CartPole-v1", lambda path: "random", "{step}.pt", progress=False, **options)
    ours, sac = [[1, 3], [3, 3]], [[0, 1.5], [2, 3.5], [4, 5.5]]
    assert plot(f"lab {logs}") == {"Pong": [ours, sac], "Qbert": [sac]}
    named = "--value eval/mean_reward --x time/total_timesteps --by method --unit seed --task task"
    assert plot(f"lab {logs} {named}") == {"Pong": [ours, sac], "Qbert": [sac]}
    figure = analysis.learning_curve([db.sql("from episodes"), analysis.read_scores(logs)], resamples=20)
    assert figure.axes[0].get_ylabel() == "total_reward or eval/mean_reward"
    assert "no column 'length'" in cli(f"plot lab {logs} --value length -o a.png", fails=True).err
    assert "only learning curves" in cli(f"stats lab {logs}", fails=True).err
