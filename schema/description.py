"""Builds a new run's description, and validates the user's part of it before anything is recorded."""

import hashlib
import importlib.metadata
import numbers
import os
import platform
import re
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import numpy as np

from .arguments import positive_number
from .errors import Error
from .layout import MAX_DEPTH
from .records import RunDescription
from .values import NotStorable, normalise

_last_time = datetime.min.replace(tzinfo=UTC)
_MAX_NAME_LENGTH = 200
# Import name: distribution name. The version of each is stored if the recording process has imported it.
_PACKAGES = {
    "rollbook": "rollbook",
    "numpy": "numpy",
    "gymnasium": "gymnasium",
    "torch": "torch",
    "jax": "jax",
    "stable_baselines3": "stable-baselines3",
    "pettingzoo": "pettingzoo",
    "mpe2": "mpe2",
    "mujoco": "mujoco",
    "ale_py": "ale-py",
    "Box2D": "box2d",
    "pybullet": "pybullet",
}


def random_id() -> str:
    """32 random hexadecimal digits."""
    # Uses the operating system's entropy, because the recorder reseeds Python's and NumPy's generators.
    return secrets.token_hex(16)


def describe_run(
    *,
    name: str | None = None,
    tags: Mapping[str, Any] | None = None,
    env: str | None = None,
    gamma: float = 0.99,
    labels: Mapping[str, Sequence[Any]] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    fps: float | None = None,
    modules: Iterable[str] = (),
    **other_keys: Any,
) -> RunDescription:
    """The description of a new run: the `run` object of docs/format.md.

    `modules` are more packages whose versions to store. `other_keys` are keys of `RunDescription`, stored unchecked.
    """
    run_id = random_id()
    if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
        raise Error(f"gamma must be a number from 0 to 1, not {gamma!r}.")
    path, sha256 = describe_checkpoint(checkpoint)
    return {
        "id": run_id,
        "name": check_name(f"{(env or 'run')[:100]}-{run_id[:8]}" if name is None else name),
        "tags": check_tags(tags),
        "created_at": timestamp(),
        "env": env,
        "env_kwargs": {},
        "env_spec": None,
        "wrappers": [],
        "spaces": {},
        "fps": None if fps is None else positive_number("fps", fps),
        "policy": None,
        "checkpoint": path,
        "checkpoint_sha256": sha256,
        "sweep": None,
        "checkpoint_step": None,
        "seed": None,
        "gamma": float(gamma),
        "max_steps": None,
        "planned_episodes": None,
        "labels": _check_labels(labels),
        "versions": _versions(modules),
        **other_keys,
    }


def timestamp() -> str:
    """The time in UTC, and later than the last that this gave. Runs are ordered by it, and Windows' clock is coarse."""
    global _last_time
    _last_time = max(datetime.now(UTC), _last_time + timedelta(microseconds=1))
    return _last_time.isoformat()


def check_name(name: object) -> str:
    """Return a run's name, or raise `Error` if it is not allowed."""
    if not isinstance(name, str) or not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise Error(f"a run's name must be text of 1 to {_MAX_NAME_LENGTH} characters, not {name!r:.80}.")
    if re.search("[\0\ud800-\udfff]", name):
        raise Error(f"the run name {name!r} holds a character that is not text.")
    return name


def check_tags(tags: object) -> dict[str, Any]:
    """Return tags as plain JSON values, or raise `Error` for one that has no such form."""

    def to_plain(value: Any, path: str, depth: int) -> Any:
        if depth >= MAX_DEPTH - 1:
            raise Error(f"{path} is nested more than {MAX_DEPTH} deep.")
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: to_plain(item, f"{path}.{key}", depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [to_plain(item, path, depth + 1) for item in value]
        try:
            data = normalise(os.fspath(value) if isinstance(value, os.PathLike) else value)
            if data is None or isinstance(data, str):
                return data
            if isinstance(data, np.ndarray) and data.dtype.kind != "c":
                return data.tolist()
        except NotStorable:
            pass
        raise Error(f"{path} is {value!r:.80}. Tags hold numbers, text, booleans, and lists or dicts of them.")

    if tags is not None and not isinstance(tags, Mapping):
        raise Error(f"tags must be a dict, such as {{'lr': 3e-4}}, not {tags!r:.80}.")
    return to_plain(tags or {}, "tags", 0)


def _check_labels(labels: Mapping[str, Sequence[Any]] | None) -> dict[str, list[str]]:
    if labels is not None and (
        not isinstance(labels, Mapping)
        or any(isinstance(names, str) or not isinstance(names, Iterable) for names in labels.values())
    ):
        raise Error(f"labels must name a column's choices, as {{'probs': ['left', 'right']}}, not {labels!r:.80}.")
    return {str(column): [str(name) for name in names] for column, names in (labels or {}).items()}


def as_json(value: Any, depth: int = 0) -> Any:
    """A setting as JSON, for people to read. What JSON cannot hold is replaced by its repr."""
    if isinstance(value, np.ndarray | np.generic):
        return as_json(value.tolist(), depth)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth < MAX_DEPTH and isinstance(value, Mapping):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if depth < MAX_DEPTH and isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):  # Their order differs in every process.
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # An address differs in every process.


def check_checkpoint(path: str | os.PathLike[str] | None) -> None:
    if path is not None and not os.path.isfile(path):
        raise Error(f"the checkpoint {os.fspath(path)} is not a file. Check the path.")


def describe_checkpoint(path: str | os.PathLike[str] | None) -> tuple[str | None, str | None]:
    """A checkpoint's absolute path and its hash."""
    if path is None:
        return None, None
    check_checkpoint(path)
    try:
        with open(path, "rb") as file:
            return os.path.abspath(path), hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise Error(f"cannot read the checkpoint {path}: {error.strerror}.") from error


def _versions(modules: Iterable[str]) -> dict[str, str]:
    """The versions of Python, and of those of `modules` and `_PACKAGES` that have been imported."""
    packages = {module.partition(".")[0]: module.partition(".")[0] for module in modules} | _PACKAGES
    found = {package: _version(package) for module, package in packages.items() if module in sys.modules}
    return {"python": platform.python_version()} | {name: v for name, v in found.items() if v}


@cache
def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
