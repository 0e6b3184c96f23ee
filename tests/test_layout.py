"""The rules that hold the package together."""

import ast
import functools
import graphlib
import importlib.util
import shutil
import zipfile

import pytest

import rollbook
from support import ROOT, python

FOLDERS = {"api": "rollbook", **{name: f"rollbook/{name}" for name in ("schema", "recorder", "analysis")}}
SCHEMA = {"schema", "schema.runtime", "schema.read", "schema.storage", "schema.write", "schema.scenes"}
# For each package, the others that it may import. The formats and sb3/ follow the package that holds them.
ALLOWED = {
    "schema": {"schema.runtime", "schema.read", "schema.storage"},
    "schema.runtime": {"schema"},
    "schema.read": {"schema"},
    "schema.storage": {"schema", "schema.runtime", "schema.read"},
    "schema.write": {"schema", "schema.runtime", "schema.read", "schema.storage"},
    "schema.scenes": {"schema", "schema.read", "schema.storage"},
    "schema.maintenance": SCHEMA,
    "analysis.exchange": SCHEMA | {"analysis", "analysis.sql"},
    "recorder": SCHEMA | {"schema.maintenance", "recorder.policies", "recorder.envs", "recorder.workers"},
    "recorder.policies": SCHEMA | {"recorder"},
    "recorder.scenes": SCHEMA | {"recorder"},
    "recorder.envs": SCHEMA | {"recorder", "recorder.policies", "recorder.scenes"},
    "recorder.wrappers": SCHEMA | {"recorder", "recorder.policies", "recorder.envs"},
    "recorder.workers": SCHEMA | {"recorder", "recorder.policies", "recorder.envs"},
    "analysis": SCHEMA | {"analysis.sql"},
    "analysis.sql": SCHEMA,
    "analysis.episode_data": SCHEMA,
    "analysis.logs": SCHEMA | {"analysis", "analysis.sql"},
    "analysis.stats": SCHEMA | {"analysis", "analysis.sql", "analysis.episode_data", "analysis.logs"},
    "analysis.plots": SCHEMA | {"analysis", "analysis.sql", "analysis.episode_data", "analysis.logs", "analysis.stats"},
    "analysis.scenes": SCHEMA,
    "analysis.rendering": SCHEMA | {"analysis", "analysis.scenes", "analysis.episode_data", "analysis.plots"},
    "analysis.web": SCHEMA
    | {"analysis", "analysis.sql", "analysis.episode_data", "analysis.stats", "analysis.plots", "analysis.rendering"}
    | {"schema.maintenance", "analysis.exchange", "analysis.scenes"},
}
FORBIDDEN_LIBRARIES = {
    "schema": {"torch", "gymnasium", "matplotlib", "duckdb"},
    "recorder": {"duckdb", "matplotlib"},
    "analysis": {"torch", "gymnasium"},
}
MODULES = {
    ".".join([*package.split("/"), *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for folder, package in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
}


@functools.cache
def imports_of(module):
    """The modules that a module imports anywhere: at its top, in a function, or only for type checking."""
    path, found = MODULES[module], set()
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {name if (name := f"{base}.{alias.name}") in MODULES else base for alias in node.names}
    return found


def package_of(module):
    """The key of ALLOWED that holds a module, or "api"."""
    name = module.removeprefix("rollbook.")
    return max((package for package in ALLOWED if f"{name}.".startswith(f"{package}.")), key=len, default="api")


@pytest.mark.parametrize("package", ALLOWED)
def test_what_each_package_may_import(package):
    wrong = []
    for module in (module for module in MODULES if package_of(module) == package):
        for imported in imports_of(module) - {"rollbook"}:  # The top package is imported for its version.
            if imported in MODULES:
                allowed = package_of(imported) in {package, *ALLOWED[package]}
            else:
                allowed = imported.partition(".")[0] not in FORBIDDEN_LIBRARIES[package.partition(".")[0]]
            wrong += [] if allowed else [f"{module} imports {imported}"]
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: imports_of(module) & MODULES.keys() for module in MODULES}
    graph["rollbook.schema.episode"] -= {"rollbook.schema.run"}  # Only to annotate `Episode.run`.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_every_package_says_what_it_holds_and_has_at_most_24_modules():
    for folder in {path.parent for path in MODULES.values()}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text(encoding="utf-8"))), folder
        assert len(list(folder.glob("*.py"))) <= 24, folder


def test_no_module_hides_a_public_name():
    """Importing `analysis.video` as a module would replace the function of that name."""
    for package in (rollbook, rollbook.analysis):
        assert {name for name in package.__all__ if f"{package.__name__}.{name}" in MODULES} <= {"analysis"}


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
