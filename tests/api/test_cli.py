import csv
import io
import json

import numpy as np
import pytest

from rollbook.cli import app
from support import LAPTOP, Counter, python, write

POLICY = """
import pathlib, rollbook

def make(env, checkpoint):
    action, size = int(pathlib.Path(checkpoint).read_text()), int(env.action_space.n)
    return lambda observation: rollbook.Decision(action, probs=[1 / size] * size)

def act(observation):
    return 0

def broken():
    return lambda observation: 1 / 0
"""


@pytest.fixture
def recorded(cli, tmp_path):
    (tmp_path / "agent.py").write_text(POLICY)
    (tmp_path / "one.txt").write_text("1")
    return cli(
        "record lab CartPole-v1 --policy agent.py:make --checkpoint one.txt --episodes 3 --seed 0 --name ppo --frames "
        "--max-steps 5 --tags lr=3e-4 --tags algo=ppo --labels probs=left,right --env-kwargs sutton_barto_reward=False"
    )


def test_record_then_everything_else(cli, recorded, db, tmp_path):
    assert recorded.out == "ppo: 3 episodes, 15 steps, mean return 5\n"
    assert db.run("ppo").read("action").tolist() == [1] * 15
    assert cli("ls lab").out.splitlines()[2].split()[:6] == ["ppo", "CartPole-v1", "3", "15", "5", "true"]
    shown = json.loads(cli("show lab ppo --format json").out)
    assert (shown["tags"], shown["labels"]) == ({"lr": 0.0003, "algo": "ppo"}, {"probs": ["left", "right"]})
    assert {"column": "frame", "type": "uint8", "shape": "(400, 600, 3)"} in shown["columns"]
    assert "sutton_barto_reward: false" in cli("show lab").out
    assert "truncated" in cli("show lab ppo --episode 2").out
    [row] = json.loads(cli("stats lab --value length --by tags.algo --where seed>0 --format json").out)
    assert (row["tags.algo"], row["n"], row["mean"]) == ("ppo", 2, 5)
    assert cli("heatmap lab --run ppo --episode 1 -o h.pdf").out == "h.pdf\n"
    assert cli("video lab --order-by seed --limit 1 --panels frame,probs -o v.mp4").out == "v.mp4\n"
    cli("video lab --where episode>0 --format gif -o clips")
    assert sorted(path.name for path in (tmp_path / "clips").iterdir()) == ["ppo-episode1.gif", "ppo-episode2.gif"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ls nowhere", "no rollbook database at"),
        ("ls agent.py", "it is a file"),
        ("record . CartPole-v1", "holds other files"),
        ("record lab Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("record lab CartPole-v1 --name ppo", "already exists"),
        ("record lab CartPole-v1 --policy greedy", "file.py:function"),
        ("record lab CartPole-v1 --policy nope.py:make", "no file nope.py"),
        ("record lab CartPole-v1 --policy nope:make", "no module 'nope'"),
        ("record lab CartPole-v1 --policy agent.py:mak", "Did you mean 'make'"),
        ("record lab CartPole-v1 --policy agent.py:make", "--checkpoint"),
        ("record lab CartPole-v1 --policy agent.py:act", "a function that returns a policy"),
        ("record lab CartPole-v1 --tags lr", "KEY=VALUE"),
        ("show lab pop", "Did you mean 'ppo'"),
        ("sql lab selec", "syntax error"),
        ('sql lab select(run::int)from"runs"', "Conversion Error"),
        ("stats lab --value reward", "Did you mean"),
        ("heatmap lab --run ppo --episode 7 -o h.png", "no episode 7"),
        ("heatmap lab --limit 1 --column prob -o h.png", "Did you mean 'probs'"),
        ("video lab -o v.mp4", "3 episodes match"),
        ("video lab --where false -o v.mp4", "no finished episode matches"),
        ("video lab --limit 1 -o agent.py/v.mp4", "cannot write"),
    ],
)
def test_a_mistake_is_one_message(cli, recorded, command, message):
    result = cli(command, fails=True)
    assert result.out == "" and result.err.count("error: ") == 1 and message in result.err


def test_no_file_is_replaced_without_overwrite(cli, recorded, tmp_path):
    (tmp_path / "h.png").write_text("mine")
    assert "--overwrite" in cli("heatmap lab --limit 1 -o h.png", fails=True).err
    assert (tmp_path / "h.png").read_text() == "mine"
    cli("heatmap lab --limit 1 -o h.png --overwrite")
    assert (tmp_path / "h.png").read_bytes().startswith(b"\x89PNG")


def test_the_users_own_exception_keeps_its_traceback(recorded, tmp_path):
    done = python(*"-m rollbook record lab CartPole-v1 --policy agent:broken".split(), cwd=tmp_path, check=False)  # noqa: SIM905
    assert done.returncode == 1 and 'agent.py", line 12' in done.stderr and "ZeroDivisionError" in done.stderr


def test_csv_and_json_keep_every_digit_and_text_stays_text(cli, db):
    name = "=cmd()\x1b[2J[bold]"
    write(db, name, (1,), reward=lambda _: [-0.1 - 0.2], x=lambda _: [[np.nan, 1.0]], big=lambda _: [2**64 - 1])
    query = "select run, reward, x, big, info from steps"
    assert list(csv.reader(io.StringIO(cli("sql lab --format csv", query).out)))[1] == [
        "'" + name,
        "-0.30000000000000004",
        '["NaN", 1.0]',
        str(2**64 - 1),
        "",
    ]
    assert json.loads(cli("sql lab --format json", query).out) == [
        {"run": name, "reward": -0.1 - 0.2, "x": ["NaN", 1], "big": 2**64 - 1, "info": None}
    ]
    assert json.loads(cli("sql lab --format json", "from runs limit 0").out) == []
    for result in (cli("sql lab", query), cli("ls lab"), cli("show lab"), cli("stats lab")):
        assert "=cmd()\\x1b[2J[bold]" in result.out


def test_incomplete_runs_are_named(cli, db):
    actions = [0] * 4
    with pytest.raises(IndexError):
        db.record(Counter(), lambda _: actions.pop(), episodes=5, name="cut")
    for command in ("ls lab", "stats lab", "sql lab select(1)"):
        assert cli(command).err.count("warning: run 'cut' is incomplete: it has 1 of 5 episodes") == 1


@pytest.mark.parametrize("command", [command.callback.__name__.rstrip("_") for command in app.registered_commands])
def test_every_command_and_flag_has_help(cli, command):
    import typer

    parameters = typer.main.get_command(app).commands[command].params
    assert all(parameter.help for parameter in parameters) and "Usage" in cli(f"{command} --help").out


def test_reading_commands_work_without_torch_or_gymnasium(recorded, tmp_path):
    for command in ("stats lab", "show lab", "video lab --limit 1 -o v.mp4"):
        assert python("-c", LAPTOP + "from rollbook.cli import main; main()", *command.split(), cwd=tmp_path).stdout


def test_a_second_choosing_flag_never_replaces_the_first(cli, db):
    write(db, "a", (1, 2)), write(db, "b", (1, 2))
    assert "one --where" in cli("rm lab --yes --where run='a' --where episode<1", fails=True).err
    assert "one --run" in cli("export lab -o x.csv --format csv --run a --run b", fails=True).err
    assert len(db.episodes()) == 4
    cli("export lab -o x.npz --format npz --run b --episode 1")
    assert np.load("x.npz")["reward"].tolist() == [1, 1]


def test_a_commit_hash_in_a_tag_stays_text(cli, db):
    run = write(db)
    cli("tag lab run a=12e4567 b=1234e56 lr=3e-4 steps=1e6", 'version="1.10"')
    assert run.tags == {"a": "12e4567", "b": "1234e56", "lr": 3e-4, "steps": 1e6, "version": "1.10"}


def test_json_loses_no_column_and_no_digit(cli, db):
    write(db)
    [row] = json.loads(cli("sql lab --format json", "select 1 a, 2 a, 3 a_1, 0.1 b, 12345678901234567.891 c").out)
    assert list(row.values()) == [1, 2, 3, 0.1, "12345678901234567.891"] and row["a_1"] == 3


def test_commands_take_the_index_from_the_environment(cli, db, tmp_path, monkeypatch):
    db.record(Counter, "random", name="first")
    monkeypatch.setenv("ROLLBOOK_INDEX", f"sqlite:///{tmp_path / 'team.sqlite'}")
    assert "first" in cli("ls lab").out
    assert (tmp_path / "team.sqlite").exists() and not (db.path / "index.sqlite").exists()


def test_a_file_without_its_ending_is_no_module(cli):
    assert "write file.py:function" in cli("record lab CartPole-v1 --policy ./agent:make", fails=True).err
