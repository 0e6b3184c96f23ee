"""Finds the function that a flag such as --policy names."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..schema.errors import Error, suggest


def load_function(flag: str, reference: str) -> Callable[..., Any]:
    """The function in "file.py:function" or "module:function"."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise Error(f"{flag} {reference!r} is not understood. Write file.py:function or module:function.")
    module = _load_file(Path(place)) if place.endswith(".py") else _load_module(place)
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise Error(f"{place} has no function {name!r}. {suggest(name, functions, 'functions')}")
    return getattr(module, name)


def _load_file(path: Path) -> Any:
    if not path.is_file():
        raise Error(f"there is no file {path}.")
    name = f"_rollbook_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path.resolve()):
        sys.path.insert(0, str(path.resolve().parent))  # Its neighbours import as if it were run.
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _load_module(name: str) -> Any:
    sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Error(f"there is no module {name!r}. For a file, write file.py:function.") from None


def make_policy(reference: str, make_env: Callable[[], Any], checkpoint: str | None) -> Any:
    """Call the function that --policy names, with `env` and `checkpoint` if it has such parameters."""
    if reference == "random":
        return reference
    function = load_function("--policy", reference)
    parameters = inspect.signature(function).parameters
    arguments: dict[str, Any] = {}
    if "checkpoint" in parameters and checkpoint is not None:
        arguments["checkpoint"] = checkpoint
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in ("env", *arguments) and parameter.default is parameter.empty and not variadic:
            if name == "checkpoint":
                raise Error(f"{reference} needs a checkpoint. Give it with --checkpoint.")
            raise Error(
                f"{reference} needs the argument {name!r}. --policy names a function that returns a policy, "
                "and that may take env and checkpoint."
            )
    if "env" in parameters:
        arguments["env"] = make_env()
    policy = function(**arguments)
    if policy is None:
        raise Error(f"{reference} returned None. It must return a policy.")
    return policy
