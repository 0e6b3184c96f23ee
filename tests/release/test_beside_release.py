"""Runs the last release itself beside this code.

`make released` installs it in the folder that ROLLBOOK_RELEASED names: its files in source/, and its package in site/.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_docs import script_of

import rollbook
from support import ROOT, contents

RELEASED = Path(os.environ.get("ROLLBOOK_RELEASED", "")).absolute()
pytestmark = pytest.mark.skipif("ROLLBOOK_RELEASED" not in os.environ, reason="`make released` runs these")

PAGES = [page for page in sorted(RELEASED.glob("source/**/*.md")) if "rollbook.open(" in script_of(page)]
TABLES = ("runs", "episodes", "agent_episodes", "interrupted_episodes", "steps")

# Prints all that a database holds: a digest of each episode's columns, and of each SQL table's rows.
READ_ALL = f"""
import hashlib, json, re, sys
import rollbook
from support import contents

def member(value):
    # What a column of several types holds. It was a UNION, and is a struct.
    if isinstance(value, dict) and all(re.match("(bigint|double|float|varchar|boolean)(_|$)", key) for key in value):
        return next(item for item in value.values() if item is not None)
    return value

with rollbook.open(sys.argv[1], read_only=True) as db:
    assert db.verify() == []
    found = {{repr(key): digest for key, digest in contents(db).items()}}
    for table in {TABLES}:
        rows = db.sql(f"select columns(lambda name: name != 'has_scene') from {{table}}")
        text = repr((rows.columns, sorted(repr([*map(member, row)]) for row in rows.fetchall())))
        found[table] = hashlib.sha256(text.encode()).hexdigest()
print(json.dumps(found))
"""

RECORD = """
import sys
import rollbook

def policy(observation):
    policy.calls += 1
    if policy.calls == int(sys.argv[2]):
        raise KeyboardInterrupt
    return int(observation[2] > 0)

policy.calls = 0
rollbook.open(sys.argv[1]).record("CartPole-v1", policy, episodes=8, seed=5, name="run", resume=True)
"""


def python(version, *arguments, cwd, check=True):
    """Run Python with the rollbook of `version`, which is "released" or "present"."""
    first = [str(RELEASED / "site")] if version == "released" else []
    paths = [*first, str(ROOT / "tests"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def read_all(version, database):
    return json.loads(python(version, "-c", READ_ALL, database, cwd=database.parent).stdout)


def files_of(database):
    return {path: path.read_bytes() for path in database.glob("runs/*/*")}


def test_the_two_versions_are_different_programs(tmp_path):
    printed = python("released", "-c", "import rollbook; print(rollbook.__file__, rollbook.__version__)", cwd=tmp_path)
    path, version = printed.stdout.strip().rsplit(" ", 1)
    assert Path(path).is_relative_to(RELEASED) and version != rollbook.__version__
    assert python("present", "-m", "rollbook", "--version", cwd=tmp_path).stdout.split()[1] == rollbook.__version__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_released_page_makes_the_same_files_and_its_databases_are_read_alike(page, tmp_path):
    made = {}
    for version in ("released", "present"):
        folder = tmp_path / version
        folder.mkdir()
        (folder / "page.py").write_text(script_of(page), encoding="utf-8")
        python(version, "page.py", cwd=folder)
        made[version] = sorted(path.name for path in folder.iterdir())
        databases = [marker.parent for marker in folder.glob("*/rollbook.json")]
        assert databases
        for database in databases if version == "released" else ():
            assert read_all("present", database) == read_all("released", database)
    assert made["present"] == made["released"]


def test_a_run_that_the_release_began_is_finished(tmp_path):
    python("released", "-c", RECORD, "whole", 0, cwd=tmp_path)
    assert "KeyboardInterrupt" in python("released", "-c", RECORD, "resumed", 150, cwd=tmp_path, check=False).stderr
    assert 0 < len(rollbook.open(tmp_path / "resumed", read_only=True).run("run")) < 8
    python("present", "-c", RECORD, "resumed", 0, cwd=tmp_path)
    assert contents(rollbook.open(tmp_path / "resumed")) == contents(rollbook.open(tmp_path / "whole"))


@pytest.mark.parametrize(
    "command", ["ls lab", "compact lab", "merge other lab", "record lab CartPole-v1 --name r --resume"]
)
@pytest.mark.parametrize("marker", [3, 1], ids=["whole", "copied without its marker"])
def test_the_release_refuses_the_new_format_and_changes_nothing(db, command, marker, tmp_path):
    db.record("CartPole-v1", "random", name="r")
    (db.path / "rollbook.json").write_text(json.dumps({"format": marker}))
    before = files_of(db.path)
    done = python("released", "-m", "rollbook", *command.split(), cwd=tmp_path, check=False)
    assert done.returncode == 1 and "is in format 3" in done.stderr and "Upgrade rollbook" in done.stderr
    assert files_of(db.path) == before and not files_of(tmp_path / "other")
