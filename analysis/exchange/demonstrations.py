"""What the readers of demonstrations share: rewards, splits, and what becomes of an episode's other arrays."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...schema.arguments import MAX_SEED
from .fields import Keys, nested
from .findings import Findings
from .hdf5 import member_name
from .source import Arrays, Span, as_rewards, check_rows, row_count

WITHOUT_ROWS = "left out of the episodes in which they are not one observation for each step: {}."
_MAX_WHOLE_VALUES = 1 << 22


def step_count(name: str, actions: Arrays) -> int:
    """An episode's steps: the rows of its actions, whose arrays must agree."""
    length = row_count(next(iter(actions.values()))) or 0
    check_rows(name, actions, length, "as the other actions have")
    return length


def rewards_of(name: str, parts: Arrays | None, length: int, findings: Findings) -> np.ndarray | None:
    """An episode's rewards, or None if it has none that pair with its actions."""
    if not parts:
        return None
    if () not in parts or row_count(parts[()]) != length:
        findings.add("left out, as not one reward for each action, so that those episodes have no return: {}.", name)
        return None
    return as_rewards(parts[()][:])


def observations_of(name: str, parts: Arrays, length: int, findings: Findings) -> Arrays:
    """The arrays that have a row for each step, with or without the final observation."""
    kept = {keys: data for keys, data in parts.items() if row_count(data) in (length, length + 1)}
    findings.add(WITHOUT_ROWS, *(member_name(name, keys) for keys in parts if keys not in kept))
    return kept


def split_infos(members: Mapping[str, Arrays], length: int, findings: Findings) -> tuple[Arrays, dict[Keys, Any]]:
    """An episode's other arrays as fields of `info` and of `reset_info`.

    One with T + 1 rows starts with the reset's. One with neither T nor T + 1 belongs to the reset as a whole.
    """
    on_steps, at_reset = {}, {}
    for name, parts in members.items():
        for keys, data in parts.items():
            if row_count(data) == length:
                on_steps[name, *keys] = data
            elif row_count(data) == length + 1:
                at_reset[name, *keys], on_steps[name, *keys] = data[0], Span(data, 1, length + 1)
            else:
                at_reset |= whole_arrays(name, {keys: data}, findings)
    return on_steps, at_reset


def whole_arrays(name: str, parts: Arrays, findings: Findings) -> dict[Keys, Any]:
    """Arrays that have no row for each step, read whole. A large one is left out."""
    values = {}
    for keys, data in parts.items():
        if data.shape is not None and math.prod(data.shape) <= _MAX_WHOLE_VALUES:
            values[name, *keys] = data[()]
        else:
            findings.add("left out, as large arrays with no row for each step: {}.", member_name(name, keys))
    return values


def info_column(
    arrays: Arrays, length: int, success: Any = None, task: Any = None, splits: Mapping[str, bool] | None = None
) -> Any:
    """`info`, from its arrays and from what the source says of the episode as a whole. An array of that name wins."""
    info = nested(arrays)
    if success is not None and np.size(success) == 1 and np.ravel(success)[0] in (0, 1):
        # It says how the episode ended, and nothing of the steps before.
        flags = np.full(length, np.ravel(success)[0], bool)
        info.setdefault("success", np.ma.masked_array(flags, np.arange(length) < length - 1))
    if isinstance(task, str):
        info.setdefault("task", np.broadcast_to(np.array(task, object), length))
    if splits:
        info.setdefault("split", {name: np.full(length, inside) for name, inside in splits.items()})
    return info


def split_constants(splits: Mapping[str, Collection[Any]], episodes: Sequence[Any]) -> dict[str, Any]:
    """The constant `splits`: for each split, the numbers that its episodes have in the run."""
    numbers = {name: np.flatnonzero([episode in inside for episode in episodes]) for name, inside in splits.items()}
    return {"splits": numbers} if numbers else {}


def as_seed(value: Any) -> int | None:
    """A stated seed, which may be in a list of one, or None if it is not one whole number."""
    if isinstance(value, list | np.ndarray) and np.size(value) == 1:
        value = np.ravel(value)[0]
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return int(value) if is_whole and 0 <= int(value) <= MAX_SEED else None


def as_rate(value: Any) -> float | None:
    """A stated number of steps a second, or None if it is not a positive number."""
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
