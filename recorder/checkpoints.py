"""Finds the checkpoint files of a sweep, and the training step of each."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..schema.errors import Error
from ..schema.path_patterns import fields_in, match_pattern, no_match_error, typed_values


class Checkpoint(NamedTuple):
    """A checkpoint file, with its training step if the path shows one."""

    path: Path
    step: int | None
    label: str  # The run is named "<name>/<label>".
    training: tuple[str, ...] = ()  # The text of the pattern's other fields. Each training is a sweep of its own.
    tags: Mapping[str, int | float | str] = {}  # The same fields, by name.


def find_checkpoints(given: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Checkpoint]:
    """The checkpoints that a pattern such as "model_{step}.pt" or a list of paths names, sorted by step.

    If no step can be inferred from the listed paths, they keep their order and their step is None.
    """
    listed = list(given) if isinstance(given, Iterable) else [given]
    if isinstance(given, str | os.PathLike):
        found = _match_pattern(os.fspath(given))
    elif all(isinstance(path, str | os.PathLike) for path in listed):
        found = _from_paths([Path(path).expanduser() for path in listed])
    else:
        raise Error(f"checkpoints must be a pattern such as 'model_{{step}}.pt', or a list of paths: {given!r:.80}.")
    seen: dict[str, Checkpoint] = {}
    for checkpoint in found:
        if (checkpoint.step or 0) >= 2**63:
            raise Error(f"the step in {checkpoint.path} is too large: it must be below 2**63.")
        if (other := seen.setdefault(checkpoint.label, checkpoint)) is not checkpoint:
            raise Error(f"{other.path} and {checkpoint.path} are both {checkpoint.label!r}. Sweep each set on its own.")
    return found


def _match_pattern(pattern: str) -> list[Checkpoint]:
    """The files that match a pattern with `{step}`, sorted by the other fields and then by step."""
    if "{step}" not in pattern:
        raise Error(f"the pattern {pattern!r} has no {{step}}. Write it where the number stands, or list the paths.")
    for fields in (["step"], fields_in(pattern)):  # A folder may really be named "{method}".
        if matches := [match for match in match_pattern(pattern, fields) if match.path.is_file()]:
            break
    else:
        raise no_match_error(pattern)
    tags = {field: typed_values([match.fields[field] for match in matches]) for field in fields if field != "step"}
    found = []
    for position, (path, texts) in enumerate(matches):
        step, training = int(texts["step"]), tuple(texts[field] for field in tags)
        own_tags = {field: values[position] for field, values in tags.items()}
        found.append(Checkpoint(path, step, "/".join([*training, str(step)]), training, own_tags))
    return sorted(found, key=lambda checkpoint: (*checkpoint.tags.values(), checkpoint.step))


def _from_paths(paths: list[Path]) -> list[Checkpoint]:
    if not paths:
        raise Error("the list of checkpoints is empty.")
    if (steps := _infer_steps(paths)) is not None:
        return [Checkpoint(path, step, str(step)) for step, path in sorted(zip(steps, paths, strict=True))]
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [Checkpoint(path, None, path.absolute().relative_to(root).with_suffix("").as_posix()) for path in paths]


def _infer_steps(paths: list[Path]) -> list[int] | None:
    """Each path's step: the one number in which the paths differ or, for a single path, the only one in its name."""
    if len(paths) == 1:
        numbers = re.findall("[0-9]+", paths[0].stem)
        return [int(numbers[0])] if len(numbers) == 1 else None
    split = [re.split("([0-9]+)", str(path)) for path in paths]
    if len({tuple(pieces[::2]) for pieces in split}) != 1:
        return None
    columns = zip(*(map(int, pieces[1::2]) for pieces in split), strict=True)
    varying = {column for column in columns if len(set(column)) > 1}
    return list(varying.pop()) if len(varying) == 1 else None
