"""What a column may hold after its first value, and which names a policy's outputs may have."""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import Error
from ..layout import BUILT_IN_COLUMNS, MAX_VALUE_BYTES
from .buffer.batches import Partial, Rows
from .context import WriteContext
from .episode_arrays import ColumnPath

# These have a value for each action or each objective, which the analyzers compare from step to step.
_ONE_SHAPE = ("probs", "q_values", "action_mask", "reward_vector")


class ChangeRule(enum.Enum):
    """What a column does with a value that differs from those before it."""

    FIXED = enum.auto()  # Widen the dtype or refuse. Refuse any other change.
    RESIZABLE = enum.auto()  # As FIXED, but an array may change its shape if it keeps its number of axes.
    OPEN = enum.auto()  # Widen the dtype or refuse. Store other shapes and types as further variants.
    UNROUNDED = enum.auto()  # As OPEN, but floats of another precision are a further variant, and keep their dtype.
    LOOSE = enum.auto()  # As OPEN, but never refuse a dtype: an odd info should not stop a recording.
    EXACT = enum.auto()  # Never widen: each row is read back on its own, as it was.


ONE_STRUCTURE = (ChangeRule.FIXED, ChangeRule.RESIZABLE)


class ColumnChecks:
    """Applies a column's rule to its values, and words the errors."""

    __slots__ = ("path", "rule", "write_context")

    def __init__(self, path: ColumnPath, rule: ChangeRule, write_context: WriteContext) -> None:
        self.path = path
        self.rule = rule
        self.write_context = write_context

    def error(self, problem: str) -> Error:
        """An error that names this column and its agent."""
        agent = f" of agent {self.path[0]!r}" if self.path[0] else ""
        return Error(f"column {'.'.join(self.path[1:])!r}{agent} {problem}")

    def refuse_change(self, problem: str) -> None:
        """Raise. If it is too late for that, warn, and store each different value as a further variant."""
        self.write_context.refuse(self.path, self.error(problem))
        self.rule = ChangeRule.LOOSE

    def check_shape(self, found: tuple[int, ...]) -> None:
        """Refuse a shape that the rule does not allow after the first that this column had in the run."""
        shape = self.write_context.shapes.setdefault(self.path, found)
        if shape != found:
            change = f"changed shape from {shape} to {found}."
            if self.rule is not ChangeRule.RESIZABLE:
                self.refuse_change(f"{change} Pad it to one shape, or leave it out.")
            elif len(shape) != len(found):
                self.refuse_change(f"{change} Its length may change, but it must keep its number of axes.")
            elif ("", ".".join(self.path[1:])) in self.write_context.label_counts:
                self.refuse_change(f"{change} It has labels, which name one set of choices. Pad it, or give it none.")
        labels = self.write_context.label_counts.get(self.path)
        if labels is not None and shape and shape[-1] != labels:
            self.refuse_change(f"has {shape[-1]} choices, but labels gives {labels} names for them.")

    def check_array(self, value: np.ndarray) -> None:
        """Refuse an array that is too large, or whose shape the rule does not allow."""
        if value.nbytes > MAX_VALUE_BYTES:
            raise self.error(f"holds {value.nbytes:,} bytes in one step. The limit is {MAX_VALUE_BYTES:,}.")
        if self.rule in ONE_STRUCTURE:
            self.check_shape(value.shape)


def rule_of_output(name: str) -> ChangeRule:
    return ChangeRule.FIXED if name in _ONE_SHAPE else ChangeRule.RESIZABLE


def check_outputs(agent: str, outputs: Mapping[Any, Rows], write_context: WriteContext) -> None:
    """Refuse the names and shapes of many steps' outputs, as a `Track` would."""
    for name, rows in outputs.items():
        if write_context.output_names.get(name.lower()) != name:
            register_output_name(name, write_context)
        check_shapes((agent, name), rows, write_context)


def check_shapes(path: ColumnPath, rows: Rows, write_context: WriteContext) -> None:
    """Refuse arrays in `rows` whose shape cannot follow the first that their column had in the run."""
    if isinstance(rows, np.ndarray):
        if write_context.shapes.get(path) != rows.shape[1:] or path in write_context.label_counts:
            ColumnChecks(path, rule_of_output(path[1]), write_context).check_shape(rows.shape[1:])
    elif isinstance(rows, Partial):
        check_shapes(path, rows.values, write_context)
    elif isinstance(rows, list):
        for row in rows:
            check_shapes(path, row[None] if isinstance(row, np.ndarray) else None, write_context)
    elif rows is not None:
        keys = getattr(rows, "_fields", range(len(rows)))
        for key, field in rows.items() if isinstance(rows, dict) else zip(keys, rows, strict=True):
            check_shapes((*path, str(key)), field, write_context)


def register_output_name(name: str, write_context: WriteContext) -> None:
    """Add the name to those of the run's outputs, or refuse it."""
    if not name.isidentifier() or name.startswith("_"):
        raise Error(f"the output name {name!r} must be an identifier that does not start with '_'.")
    if name.lower() in BUILT_IN_COLUMNS:
        raise Error(f"the output name {name!r} is taken by a built-in column. Choose another.")
    other = write_context.output_names.setdefault(name.lower(), name)
    if other != name:
        raise Error(f"the outputs {other!r} and {name!r} differ only in case, which SQL ignores. Rename one.")
