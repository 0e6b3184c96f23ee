"""The rules that hold the package together."""

import ast
import shutil
import zipfile

import pytest

import rollbook
from support import ROOT, python

FOLDERS = {"api": "rollbook", **{name: f"rollbook/{name}" for name in ("schema", "recorder", "analysis")}}
FORBIDDEN = {
    "schema": {"recorder", "analysis", "cli", "database", "torch", "gymnasium", "matplotlib"},
    "recorder": {"analysis", "cli", "database", "duckdb", "matplotlib"},
    "analysis": {"recorder", "cli", "database", "torch", "gymnasium"},
}


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_what_each_folder_may_import(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [getattr(node, "module", None)] if getattr(node, "module", None) else [a.name for a in node.names]
                )
                if getattr(node, "level", 0) != 1:
                    tops = {name.removeprefix("rollbook.").partition(".")[0] for name in names}
                    assert not tops & FORBIDDEN[folder], f"{path}:{node.lineno}"


def test_importing_loads_no_heavy_library():
    script = (
        "import rollbook, sys; from rollbook import *; print({'torch', 'gymnasium', 'matplotlib'} & set(sys.modules))"
    )
    assert python("-c", script).stdout == "set()\n"


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for owner in (rollbook, rollbook.analysis, rollbook.Database, rollbook.Run, rollbook.Episode, rollbook.Writer):
        for name in dir(owner):
            assert name.startswith("_") or name in reference, name
            getattr(owner, name)


def test_the_wheel_has_every_source_file(tmp_path):
    for name in (*FOLDERS, "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if name in FOLDERS else shutil.copy)(ROOT / name, tmp_path / name)
    python("-m", "build", "--wheel", "--no-isolation", cwd=tmp_path)
    [wheel] = (tmp_path / "dist").iterdir()
    sources = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("rollbook/")} == sources
