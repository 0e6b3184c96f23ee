"""The commands that ask why a policy fails, and whether another is better."""

import json

from rollbook import analysis
from support import write


def test_the_commands_give_what_the_functions_give(db, cli, tmp_path):
    for wind, lengths in enumerate([(3, 4, 5, 4), (6, 9, 7)]):
        write(db, f"wind{wind}", lengths, {"wind": wind, "mass": 1})
    rows = db.sql("from outcomes")
    for flags, table in {
        "--kind difference --baseline wind0": analysis.difference(rows, baseline="wind0"),
        "--baseline wind0 --detect 1 --power 0.9": analysis.episodes_needed(
            rows, baseline="wind0", detect=1, power=0.9
        ),
        "--value length>5 --until 3 --column observation,action --count 1": analysis.predictors(
            db.episodes(), "length > 5", until=3
        ),
    }.items():
        assert json.loads(cli(f"stats lab --format json {flags}").out) == table.to_pylist()
    cli("plot lab --kind difference --baseline wind0 -o difference.png")
    cli("plot lab --kind grid --x wind --y mass --value length -o grid.svg")
    assert "7.33" in (tmp_path / "grid.svg").read_text(encoding="utf-8")
    assert "needs --y" in cli("plot lab --kind grid --x wind -o a.png", fails=True).err
    assert "needs --detect" in cli("stats lab --kind needed --baseline wind0", fails=True).err


def test_annotations_and_arguments_serve_as_outcomes_and_axes(db, cli, tmp_path):
    for g in (1, 9):
        run = db.record("Pendulum-v1", "random", episodes=12, seed=0, max_steps=2, env_kwargs={"g": g})
        db.annotate(run, left=lambda episode: bool(episode["observation"][0, 1] > 0))
    for outcome, feature in {"left": "observation[1]", "env_kwargs.g > 5": "env_kwargs.g"}.items():
        [best] = json.loads(cli("stats lab --kind predictors --count 1 --format json --value", outcome).out)
        assert (best["feature"], best["auc"]) == (feature, 1) and best["p"] < 0.05
    cli("plot lab --kind grid --x g --y left --value length -o grid.svg")
    assert "<!-- 2.00 -->" in (tmp_path / "grid.svg").read_text(encoding="utf-8")
