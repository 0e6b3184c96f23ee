"""Annotations and settings work wherever a built-in column does."""

import csv
import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from pettingzoo.classic.tictactoe import tictactoe

import rollbook
from rollbook import analysis
from support import Counter, data_warnings, write


@pytest.fixture
def lab(db):
    for name, steps in ("a", 2), ("b", 3):
        db.record(
            Counter,
            "random",
            episodes=4,
            seed=0,
            name=name,
            env_kwargs={"steps": steps},
            sweep="s",
            checkpoint_step=steps,
        )
    db.annotate(db.runs(), cost=[1, 2, 3, None, 2, 4, 9, 5], user=["x", "y"] * 4)
    return db


@pytest.fixture
def command(lab, cli):
    def run(name, *arguments, status=0):
        result = cli(f"{name} lab", *arguments, fails=bool(status))
        assert result.code == status
        return json.loads(result.out) if "json" in arguments else result.out + result.err

    return run


def test_conditions_and_orders(lab):
    def found(*arguments, **options):
        return [(one.run.name, one.index) for one in lab.episodes(*arguments, **options)]

    assert found("user = 'y' and Cost > 2") == [("b", 1), ("b", 3)]
    assert found(order_by="cost desc", limit=2) == [("b", 2), ("b", 3)]
    assert found("env_kwargs.steps = 2 and episodes.cost is null") == [("a", 3)]
    assert found("episode = 0", order_by="env_kwargs.steps desc") == [("b", 0), ("a", 0)]
    for wrong in (lambda: found("costs > 1"), lambda: lab.sql("select cost from episodes")):
        with pytest.raises(rollbook.Error, match="annotation cost is in the table outcomes"):
            wrong()


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_statistics_and_plots(lab, command, tmp_path):
    rows = command("stats", "--value", "cost", "--by", "env_kwargs.steps", "--format", "json")
    assert [(row["env_kwargs.steps"], row["n"], row["mean"]) for row in rows] == [(2, 3, 2), (3, 4, 5)]
    rows = command("stats", "--by", "user", "--value", "length", "--where", "cost < 4", "--format", "json")
    assert [(row["user"], row["n"]) for row in rows] == [("x", 3), ("y", 1)]
    assert b"7 of the 8 rows" in analysis.summary(lab.sql("from outcomes"), "cost").schema.metadata[b"note"]
    [line, *_] = analysis.learning_curve(lab.sql("from outcomes"), value="cost").axes[0].lines
    assert list(line.get_ydata()) == [2, 5]
    for flags in (["--kind", "returns"], []):
        command("plot", "--value", "cost", "--by", "user", "-o", tmp_path / "a.png", "--overwrite", *flags)
    assert "none of these episodes" in command("stats", "--value", "cost", "--where", "cost is null", status=1)


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_an_annotation_with_a_diagnostics_name(db, cli):
    db.annotate(write(db, lengths=[2, 3], probs=lambda length: np.full((length, 2), 0.5)), entropy=[4, 6])
    for flags, mean in (["--value", "entropy"], 5), (["--kind", "diagnostics", "--where", "entropy > 0"], np.log(2)):
        assert json.loads(cli("stats lab --format json", *flags).out)[0]["mean"] == pytest.approx(mean)


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_an_annotation_counts_once_for_all_agents(db, cli):
    db.annotate(db.record(tictactoe.env, "random", episodes=3, seed=0), cost=[1, 5, None])
    [row] = json.loads(cli("stats lab --value cost --format json").out)
    assert (row["n"], row["mean"]) == (2, 3)


def test_statistics_note_a_mix_of_successes(db):
    run = write(db, lengths=[1, 2, 3], info=lambda length: [{"success": True}] * length)
    for episodes, mean, is_mixed in (run[:1], 2 / 3, True), (run, 0, False):
        db.annotate(episodes, success=False)
        table = analysis.summary(db.sql("from outcomes"), "success")
        assert table["mean"][0].as_py() == pytest.approx(mean)
        assert (b"annotated in 1 episodes, and the environment's in 2" in table.schema.metadata[b"note"]) == is_mixed


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_diff(lab, command):
    table = analysis.diff(lab.run("a"), lab.run("b"), "cost").to_pydict()
    assert (table["cost_a"], table["difference"]) == ([1, 2, 3, None], [1, 2, 6, None])
    assert "has no cost" in command("diff", "a", "b", "--value", "cost", "--margin", 0, status=1)
    lab.annotate(lab.runs(), cost=[10, 11, 12, 13, 1, 2, 3, 5])
    assert "B minus A is -8.75" in command("diff", "a", "b", "--value", "cost", "--margin", 1, status=3)
    with pytest.raises(rollbook.Error, match="Did you mean 'cost'"):
        analysis.diff(lab.run("a"), lab.run("b"), "costs")


def test_exports(lab, tmp_path):
    lab.annotate(lab.run("b")[0], good=True, x=0.5)
    for format in ("csv", "parquet", "npz", "d4rl"):
        with data_warnings() if format in ("npz", "d4rl") else np.errstate():
            lab.export(tmp_path / f"out.{format}", format=format, where="coalesce(cost, 2) = 2", order_by="user, run")
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [(row["cost"], row["user"]) for row in rows] == [("2", "x")] * 3 + [("2", "y")] * 2 + [("", "y")] * 2
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["cost"], table["good"]) == ([2] * 5 + [None] * 2, [True] * 3 + [None] * 4)
    with np.load(tmp_path / "out.npz") as arrays:
        assert (arrays["user"].tolist(), arrays["cost.absent"].tolist()) == (list("xxxyyyy"), [False] * 5 + [True] * 2)
        np.testing.assert_array_equal(arrays["x"], [0.5] * 3 + [np.nan] * 4)
    with h5py.File(tmp_path / "out.d4rl") as file:
        assert file["metadata/user"].asstr()[()].tolist() == list("xyy") and "cost" not in file["metadata"]
    with data_warnings("'cost', 'good', 'user', 'x' .an annotation"):
        lab.export(tmp_path / "all-v0", format="minari")


def test_the_command(lab, command):
    assert "2 episodes" in command("annotate", "kind=hard landing", "ok=false", "cost=null", "--where", "cost = 2")
    assert lab.run("a")[1].annotations == {"kind": "hard landing", "ok": False, "user": "y"}
    command("annotate", "--sql", "select run, episode, max(t) as last from steps where run = 'b' group by all", "v=1.5")
    assert lab.run("b")[3].annotations == {"cost": 5, "last": 2, "user": "y", "v": 1.5}
    for arguments, message in [
        ([], "nothing to annotate"),
        (["x=[1]", "--limit", 1], "is a list"),
        (["--sql", "from episodes", "--run", "a"], "itself"),
        (["--sql", "select run, episode, run::int as x from episodes"], "Conversion"),
        (["length=1"], "built-in"),
    ]:
        assert message in command("annotate", *arguments, status=1)
