"""Every kind of `rollbook stats` and `rollbook plot`, on a database."""

import json

import numpy as np
import pytest

import rollbook
from support import write


@pytest.fixture(autouse=True)
def runs(db):
    columns = {
        "probs": lambda n: np.tile([0.75, 0.25], (n, 1)),
        "info": lambda n: [{"success": t == 2} for t in range(n)],
    }
    for step, (name, lengths) in enumerate({"a": (1, 2, 3), "b": (3, 4, 8)}.items()):
        write(db, name, lengths, {"step": step, "task": "t"}, **columns)


@pytest.mark.parametrize(
    ("flags", "column", "expected"),
    [
        ("", "mean", [2, 5]),
        ("--interval calibrated --runs a", "high", [2 + 4.30265 / 3**0.5]),
        ("--value success", "mean", [1 / 3, 1 / 3]),
        ("--value success_once", "low", [0.06149, 0.43850]),
        ("--value success_once --interval percentile", "low", [0, 1]),
        ("--where success_once --value length", "mean", [3, 5]),
        ("--by success", "mean", [3.75, 3]),
        ("--task tags.task --runs b", "estimate", [5, 5, 5, 0]),
        ("--task tags.task --thresholds 2,4", "fraction", [1 / 3, 0, 1, 1 / 3]),
        ("--kind improvement --baseline a", "probability", [8.5 / 9]),
        ("--baseline a --unit episode", "difference", [3]),
        ("--kind diagnostics", "mean", [0.562335] * 2),
        ("--kind actions --runs a", "steps", [6, 0]),
        ("--kind clusters --count 1 --runs a", "mean", [0.75, 0]),
    ],
)
def test_stats(cli, flags, column, expected):
    result = cli(f"stats lab --format json {flags}")
    assert [row[column] for row in json.loads(result.out)] == pytest.approx(expected, abs=1e-4)
    assert "warning" not in result.err


def test_the_clusters_of_a_branch_leave_out_its_copied_steps(cli):
    with rollbook.open("branches") as db:
        parent = db.record("CartPole-v1", "random", seed=0)[0]
        db.branch(parent, 3, lambda _: rollbook.Decision(0, probs=[0.25, 0.5]), name="late")
    result = cli("stats branches --kind clusters --runs late --format json")
    assert [row["mean"] for row in json.loads(result.out)] == [0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--x tags.step --value success", "95% Wilson interval"),
        ("--kind returns", "quartiles"),
        ("--kind summary --interval calibrated", "95% calibrated interval"),
        ("--task tags.task", "Optimality gap"),
        ("--task tags.task --thresholds 0:8:1", "fraction of runs above"),
        ("--kind improvement", "probability of improvement"),
        ("--baseline a --unit episode", "b vs a"),
        ("--x t --y observation --color reward", "21 visits"),
        ("--x tags.step --y length --color total_reward", "mean of total_reward"),
    ],
)
def test_plot(cli, tmp_path, flags, text):
    assert cli(f"plot lab -o figure.svg {flags}").err == ""
    assert text in (tmp_path / "figure.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "fails", "message"),
    [
        ("stats lab --kind actions --interval calibrated", True, "--interval has no meaning"),
        ("stats lab --interval wide", True, '"percentile" or "calibrated"'),
        ("stats lab --value reported_return", True, "info.episode.r"),
        ("stats lab --value entropy --against probs", False, "--against changes only kl"),
        ("stats lab --kind diagnostics --gamma 0.9", False, "gamma has no effect"),
        ("plot lab -o f.svg --x tags.step --y t", True, "the rows have no column 'tags'"),
        ("stats lab --by tags.stp", True, "Did you mean 'tags.step'"),
        ("stats lab --decimal ,", False, "--decimal is for CSV files"),
        ("plot lab -o f.svg --x t --y t --bins 7,7", False, "equal bins and not 7"),
    ],
)
def test_no_flag_is_ignored(cli, words, fails, message):
    assert message in cli(words, fails=fails).err


def test_a_column_whose_type_differs_between_runs(cli, db):
    for number, ent in enumerate([0.1, "auto", 0.005, "0.1", 0.01]):
        write(db, f"ent {number}", (number + 1,), {"ent": ent})
    found = [(row["tags.ent"], row["mean"]) for row in json.loads(cli("stats lab --by tags.ent --format json").out)]
    assert found == [("0.005", 3), ("0.01", 5), ("0.1", 1), ('"0.1"', 4), ("auto", 2), (None, 3.5)]
    paired = cli("stats lab --by tags.ent --baseline auto --unit episode --where length<3 --format json")
    assert json.loads(paired.out)[0]["difference"] == -1
    for words in (
        "stats lab --value tags.ent",
        "plot lab -o f.png --x tags.ent",
        "plot lab -o f.png --x tags.ent --y 1",
    ):
        assert "'tags.ent.double', 'tags.ent.varchar'" in cli(words, fails=True).err
    chosen = cli("stats lab --value tags.ent.double --by env --format json --where", "tags.ent.double is not null")
    assert json.loads(chosen.out)[0]["mean"] == pytest.approx(0.115 / 3)
