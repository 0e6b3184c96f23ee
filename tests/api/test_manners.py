"""No flag is ignored in silence, and standard output gives no traceback."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import typer

import rollbook
from rollbook.cli import app
from support import write


@pytest.fixture
def lab(db, tmp_path):
    (tmp_path / "agent.py").write_text("def make():\n    return lambda observation: 0\n")
    images = {"frame": lambda n: np.zeros((n + 1, 8, 8, 3), np.uint8), "mask": lambda n: np.zeros((n, 8, 8))}
    return write(db, "é→", (1,), {"lr": 1}, **images)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("record lab CartPole-v1 --frames --first-frames 0", "--frames has no effect"),
        ("record lab CartPole-v1 --tags a=1 --tags a=2", "--tags was given 'a' twice"),
        ("record lab CartPole-v1 --progress --no-progress", "--progress and --no-progress were both given"),
        ("record lab CartPole-v1 --checkpoint agent.py --policy agent.py:make", "agent.py:make is not given it"),
        ("derive lab --run é→ --policy agent.py:make --name x --env CartPole-v1", "--env has no effect"),
        ("show lab é→ --run other", "--run 'other' has no effect"),
        ("tag lab é→ --remove lrr", "Did you mean 'lr'"),
        ("note lab é→ --episode 0 --remove", "no note on episode 0"),
        ("video lab -o v.gif --format mp4", "--format mp4 has no effect"),
        ("video lab -o clips --grid --workers 2", "--workers has no effect"),
        ("video lab -o v.mp4 --layout chw", "(--layout) has no effect"),
        ("video lab -o clips --layout chw", "(--layout) has no effect"),
        ("snapshots lab -o stills --panels frame --layout chw", "(--layout) has no effect"),
        ("snapshots lab -o stills --panels mask --over frame", "--over has no effect"),
        ("heatmap lab -o h.svg --column reward --format png", "--format png has no effect"),
        ("ls lab --format csv --format json", "takes one --format, and was given 'csv', 'json'"),
    ],
)
def test_a_flag_without_effect_gets_one_warning(cli, lab, command, message):
    [line] = cli(command).err.splitlines()
    assert line.startswith("warning: ") and message in line


def test_a_tag_that_is_both_set_and_removed_is_refused(cli, lab):
    assert "both set and removed" in cli("tag lab é→ lr=2 --remove lr", fails=True).err and lab.tags == {"lr": 1}


def test_a_flag_of_one_value_is_not_dropped_in_silence(cli, lab):
    assert "takes one --value" in cli("stats lab --value length --value total_reward", fails=True).err
    result = cli("ls lab --format csv --format json")
    assert "takes one --format" in result.err and result.out.startswith("[")
    assert "takes one" not in cli("stats lab --by run --by env").err


@pytest.mark.parametrize("words", ["note lab é→ --episode 0 --episode 1", "video lab -o v.gif --agent a --agent b"])
def test_where_is_not_offered_as_the_cure_if_it_cannot_help(cli, words):
    assert "run the command once for each" in cli(words, fails=True).err


def test_a_pattern_without_step_is_not_taken_for_a_file(cli):
    assert "has no {step}" in cli("sweep lab CartPole-v1 logs/{method}/best.zip --name s", fails=True).err


def test_the_callback_refuses_a_path_for_its_database_and_no_name(db):
    with pytest.raises(rollbook.Error, match="into a database"):
        rollbook.sb3_callback("lab", "CartPole-v1", name="ppo", every=5)
    with pytest.raises(rollbook.Error, match="name must be text"):
        rollbook.sb3_callback(db, "CartPole-v1", name=None, every=5)


def test_flags_that_agree_get_none(cli, lab):
    assert cli("video lab -o v.gif --format gif --overwrite --overwrite --limit 1 --limit 1").err == ""


def test_every_flag_of_one_value_is_refused_or_warned_of_when_given_twice(cli):
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            if flag.param_type_name == "option" and not flag.multiple and not flag.is_flag:
                context = command.make_context(name, [], resilient_parsing=True)
                with pytest.raises(Exception, match=f"{name} takes one {flag.opts[0]}") as raised:
                    command.parse_args(context, [flag.opts[0], "1", f"{flag.opts[0]}=2"])
                if flag.name in ("format", "value", "baseline"):
                    assert isinstance(raised.value, Warning) == (flag.name == "format")


@pytest.mark.parametrize(("chosen", "name"), [("cp1252", b"\xe9\\u2192"), ("", "é→".encode())])
@pytest.mark.parametrize("format", ["table", "csv"])
def test_a_file_gets_utf8_unless_another_encoding_is_chosen(cli, lab, monkeypatch, chosen, name, format):
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONIOENCODING", chosen)
        patch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert cli(f"ls lab --format {format}").err == ""
    assert name in stream.buffer.getvalue()


def test_a_closed_pipe_ends_a_command_quietly(db, lab):
    command = [sys.executable, "-m", "rollbook", "sql", db.path, "from range(1000000)", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\n"
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 1


def test_a_table_computes_only_the_rows_that_it_shows(cli, db, lab):
    assert "only the first 1,000 rows" in cli("sql lab", "from range(1000000000000); -- note").out
    assert db.sql("select ';' as a;; -- é").filter("a = ';'").fetchall() == [(";",)]
    assert "LINE 2: run::int" in cli("sql lab", "select\nrun::int from runs", fails=True).err


def test_a_tag_of_several_types_is_printed_as_its_value(cli, db):
    for name, ent in (("a", 0.01), ("b", "auto"), ("c", None)):
        write(db, name, tags=None if ent is None else {"ent": ent})
    query = "select tags.ent, tags from runs order by run"
    rows = ['0.01,"{""ent"": 0.01}"', 'auto,"{""ent"": ""auto""}"']
    assert cli("sql lab --format csv", query).out.splitlines()[1:3] == rows
    assert [row["ent"] for row in json.loads(cli("sql lab --format json", query).out)] == [0.01, "auto", None]
    assert [line.split()[0] for line in cli("sql lab", query).out.splitlines()[2:]] == ["0.01", "auto", "NULL"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("query", ["select 1", "from range(10000)"])
def test_a_full_disk_gives_one_message(cli, lab, monkeypatch, query):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        [line] = cli("sql lab --format csv", query, fails=True).err.splitlines()
    assert line.startswith("error: cannot write to standard output: No space left on device.")


def test_a_checkpoint_that_no_policy_loads_is_refused(cli, lab):
    assert "needs a --policy" in cli("record lab CartPole-v1 --checkpoint agent.py", fails=True).err
