"""Without an optional package, Python and the command line name the extra that installs it."""

import os
import tomllib
from collections import OrderedDict

import pytest

import rollbook
from servers import free_ports
from support import ROOT, python, write

# Put before a program, this makes the packages in its first argument fail to import, as if they were not installed.
WITHOUT = """
import sys
from importlib.machinery import PathFinder
hidden, find = sys.argv.pop(1).split(), PathFinder.find_spec
PathFinder.find_spec = lambda name, *where: None if name in hidden else find(name, *where)
"""
SB3 = "stable_baselines3 sb3_contrib yaml torch"
ZOO_WRAPPERS = {
    "timed": "sb3_contrib.common.wrappers.TimeFeatureWrapper",
    "atari": "stable_baselines3.common.atari_wrappers.AtariWrapper",
    "resized": {"gymnasium.wrappers.ResizeObservation": {"shape": 8}},
}
# The extra, the packages that are missing, a call in Python, and a command that does the same.
CASES = [
    ("sb3", SB3, "rollbook.load_sb3('agent.zip')", "record lab CartPole-v1 --policy agent.zip"),
    ("sb3", "yaml", "rollbook.load_sb3('agent.zip')", "record lab CartPole-v1 --policy agent.zip"),
    ("sb3", SB3, "rollbook.sb3_callback(db, 'CartPole-v1', name='a', every=1)", None),
    ("sb3", "yaml", None, "sweep lab CartPole-v1 agent_{step}.zip --name a"),
    ("sb3", "sb3_contrib", "rollbook.load_sb3('contrib.zip')", None),
    ("sb3", "sb3_contrib", "db.record('CartPole-v1', rollbook.load_sb3('timed/agent.zip'))", None),
    ("atari", "cv2", "db.record('PongNoFrameskip-v4', rollbook.load_sb3('atari/agent.zip'))", None),
    ("atari", "cv2", None, "record lab PongNoFrameskip-v4 --policy resized/agent.zip"),
    ("atari", "ale_py", "db.record('ALE/Pong-v5', 'random')", "record lab ale_py:ALE/Pong-v5"),
    ("atari", "ale_py", "db.record('ale_py:ALE/Pong-v5', 'random')", "record lab PongNoFrameskip-v4"),
    ("torch", "torch", "rollbook.TorchPolicy(len, output='action')", "record lab CartPole-v1 --policy own.py:torch"),
    ("box2d", "Box2D", "db.record('LunarLander-v3', 'random')", "record lab own.py:lander"),
    ("mujoco", "mujoco", "db.record('Hopper-v5', 'random')", "record lab Hopper-v5"),
    ("pettingzoo", "pettingzoo", None, "record lab pettingzoo.classic.tictactoe_v3:env"),
    ("s3", "s3fs", "rollbook.open('s3://bucket/lab')", "ls s3://bucket/lab"),
    ("postgres", "psycopg", "rollbook.open('lab', index=os.environ['INDEX']).runs()", None),
    ("tensorboard", "tensorboard", "rollbook.analysis.read_scores('logs')", "stats logs"),
    # rollbook itself imports neither of these.
    ("dask", "distributed", None, "record lab own.py:distributed"),
    ("minari", "minari", None, "record lab own.py:minari"),
]
OWN = """
def torch(): import torch
def distributed(): import distributed
def minari(): import minari
def other(): import not_installed
def lander(): import gymnasium; return gymnasium.make("LunarLander-v3")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    contrib, sb3, yaml = map(pytest.importorskip, ("sb3_contrib", "stable_baselines3", "yaml"))
    folder, model = tmp_path_factory.mktemp("extras"), sb3.A2C("MlpPolicy", "CartPole-v1")
    for name in ("agent.zip", "agent_1.zip"):
        model.save(folder / name)
    contrib.QRDQN("MlpPolicy", "CartPole-v1", buffer_size=10).save(folder / "contrib.zip")
    for name, wrapper in ZOO_WRAPPERS.items():
        (folder / name).mkdir()
        model.save(folder / name / "agent.zip")
        (folder / name / "config.yml").write_text(yaml.dump(OrderedDict(env_wrapper=[wrapper])))
    write(rollbook.open(folder / "lab"))
    (folder / "logs").mkdir()
    (folder / "logs" / "events.out.tfevents.1").write_bytes(b"events")
    (folder / "own.py").write_text(OWN)
    return folder


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    """Nothing should get as far as connecting. If it does, it finds a closed port of this machine."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("INDEX", f"postgresql://{address}/lab")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def command_without(packages, command, folder):
    return python(
        "-c", WITHOUT + "from rollbook.cli import main; main()", packages, *command.split(), cwd=folder, check=False
    )


@pytest.mark.parametrize(("extra", "packages", "call"), [case[:3] for case in CASES if case[2]])
def test_python_names_the_extra(folder, extra, packages, call):
    program = (
        f"{WITHOUT}import os, rollbook\ndb = rollbook.open('lab')\ntry: {call}\nexcept rollbook.Error as e: print(e)"
    )
    assert f"pip install 'rollbook[{extra}]'" in python("-c", program, packages, cwd=folder).stdout


@pytest.mark.parametrize(("extra", "packages", "command"), [(*case[:2], case[3]) for case in CASES if case[3]])
def test_the_command_names_the_extra(folder, extra, packages, command):
    done = command_without(packages, command, folder)
    assert done.returncode == 1 and f"pip install 'rollbook[{extra}]'" in done.stderr and "Traceback" not in done.stderr


def test_a_command_with_an_index_on_postgresql_names_the_extra(folder, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_INDEX", os.environ["INDEX"])
    assert command_without("psycopg", "ls lab", folder).stderr.endswith("pip install 'rollbook[postgres]'\n")


def test_a_package_that_no_extra_has_keeps_its_traceback(folder):
    done = command_without("", "record lab own.py:other", folder)
    assert "own.py" in done.stderr and done.stderr.endswith("No module named 'not_installed'\n")


def test_every_extra_that_adds_a_feature_has_a_case():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert {case[0] for case in CASES} == extras.keys() - {"numpy1", "simulators", "dev", "bench"}
