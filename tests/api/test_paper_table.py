"""`rollbook stats --kind paper`."""

from rollbook import analysis


def test_the_command_prints_the_functions_table(cli, tmp_path):
    lines = [
        f"{method},{task},{n * len(task) + seed}"
        for n, method in enumerate("ab")
        for task in ("x", "yy")
        for seed in (1, 2)
    ]
    (tmp_path / "scores.csv").write_text("\n".join(["method,task,score", *lines]))
    rows = analysis.read_scores(tmp_path / "scores.csv")
    command = "stats scores.csv --kind paper --task task"
    assert cli(command).out == analysis.paper_table(rows, "score", by="method", task="task")
    assert "| yy | **1.5** ± 0.7 | **3.5** ± 0.7 |" in cli(f"{command} --format markdown --spread std --digits 1").out
    assert '"latex" or "markdown"' in cli(f"{command} --format csv", fails=True).err
    assert "needs --task" in cli("stats scores.csv --kind paper", fails=True).err
    assert "It is for: paper" in cli("stats scores.csv --spread std", fails=True).err
