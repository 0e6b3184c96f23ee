"""Refuses rows that cannot be stored. Each signature is checked once, on the step where it first appears."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import Error
from ..layout import BUILT_IN_COLUMNS, MAX_KEYS, MAX_VALUE_BYTES, SCENE
from ..values import is_key
from .signature import NO_VALUE, Field, Form, Leaf, widened

# These have a value for each action or each objective, which the analyzers compare from step to step.
_ONE_SHAPE = ("probs", "q_values", "action_mask", "reward_vector")
_INFOS = ("info", "reset_info")

# The agent's name, the column's, and then the keys that lead to a field inside it.
ColumnPath = tuple[str, ...]
# The keys that each dict has had in one episode, as far as new signatures have shown. None keeps no count.
KeysSeen = dict[ColumnPath, set[Any]] | None


def column_error(path: ColumnPath, problem: str) -> Error:
    agent = f" of agent {path[0]!r}" if path[0] else ""
    return Error(f"column {'.'.join(path[1:])!r}{agent} {problem}")


class Checks:
    """What a run's earlier rows have fixed for its later ones.

    An odd info never stops a recording: what is not data is left out, with a warning, and its dtypes may conflict.
    """

    def __init__(
        self,
        labels: Mapping[str, list[str]],
        warn: Callable[[str], None],
        may_conflict: bool = False,
        taken: frozenset[str] = BUILT_IN_COLUMNS,
    ) -> None:
        self._may_conflict, self._taken = may_conflict, taken
        self._labels, self._warn = labels, warn
        # Values are replaced and never changed, so a copy of the dict is enough to go back to.
        self.fixed: dict[tuple[str, Any], Any] = {}

    def checked(self, field: Field, form: Form, keys_seen: KeysSeen) -> Form:
        """The form with plain keys, and without what is left out."""
        if field.name == "reward":
            if form.kind != "array" or form.dtype.kind == "c":
                raise Error(f"a reward must be a number or an array of real numbers, and this is {_described(form)}.")
            if form.shape:
                self._check_shape((field.agent, "reward_vector"), form.shape)
            return form
        if field.name == SCENE:
            return form
        if field.name != "outputs":
            return self._checked((field.agent, field.name), form, keys_seen, False)
        for name in form.keys or ():
            self._check_output_name(name)
        outputs = zip(form.keys or (), form.children, strict=True)
        return form._replace(children=tuple(self._checked((field.agent, k), f, keys_seen, True) for k, f in outputs))

    def _checked(self, path: ColumnPath, form: Form, keys_seen: KeysSeen, is_output: bool) -> Form:
        if form.kind == "unstorable":
            assert form.keys is not None
            problem = f"holds {form.keys[0]}, which cannot be stored. Use numbers, arrays, text, dicts or tuples."
            self._leave_out(path, form.keys[0], problem)
            return NO_VALUE
        if (size := Leaf((), form.dtype, form.shape).nbytes) > MAX_VALUE_BYTES:
            raise column_error(path, f"holds {size:,} bytes in one step. The limit is {MAX_VALUE_BYTES:,}.")
        if form.kind == "array" and is_output:
            self._check_shape(path, form.shape)
        if form.kind == "array" and path[1] not in _INFOS and not self._may_conflict:
            self._check_dtype(path, form)
        if not form.children:
            return form
        if form.kind == "tuple" and len(form.children) > MAX_KEYS:
            raise column_error(path, f"is a tuple of more than {MAX_KEYS:,} items. Use an array or a list.")
        keys = self._checked_keys(path, form.keys or (), keys_seen) if form.kind == "dict" else form.keys
        children = []
        for key, child, _ in form._replace(keys=keys).placed_children(0):
            inner = path if form.kind == "optional" else (*path, "item" if form.kind == "list" else str(key))
            is_fixed = is_output and form.kind != "list"
            children.append(child if key is None else self._checked(inner, child, keys_seen, is_fixed))
        return form.with_children(children, keys)

    def _checked_keys(self, path: ColumnPath, keys: tuple[Any, ...], keys_seen: KeysSeen) -> tuple[Any, ...]:
        for key in keys:
            if not is_key(key):
                problem = f"has the key {key!r}. Keys must be text or integers."
                self._leave_out((*path, str(key)), f"under a key of type {type(key).__name__}", problem)
        plain = [(str.__str__(key) if isinstance(key, str) else int(key)) if is_key(key) else None for key in keys]
        seen = set() if keys_seen is None else keys_seen.setdefault(path, set())
        if len(seen) + len(set(plain) - seen) > MAX_KEYS:
            raise column_error(path, f"has more than {MAX_KEYS:,} different keys.")
        seen.update(plain)
        return tuple(plain)

    def _leave_out(self, path: ColumnPath, what: str, problem: str) -> None:
        if path[1] not in _INFOS:
            raise column_error(path, problem)
        self._warn(f"{'.'.join(path[1:])} is {what}, which is not data, and is left out of the recording.")

    def _check_dtype(self, path: ColumnPath, form: Form) -> None:
        key = "dtypes", (path, len(form.shape))
        new = Form("array", form.dtype, (0,) if 0 in form.shape else (), extent=form.extent)
        earlier: tuple[Form, ...] = self.fixed.get(key, ())
        if new not in earlier:
            if widened([*earlier, new]) is None:
                change = f"changed from {np.result_type(*(one.dtype for one in earlier))} to {form.dtype}"
                raise column_error(path, f"{change}, and no dtype holds both exactly. Give it one dtype throughout.")
            self.fixed[key] = (*earlier, new)

    def _check_shape(self, path: ColumnPath, found: tuple[int, ...]) -> None:
        """Refuse an output whose shape cannot follow the first that it had."""
        shape, labels = self.fixed.setdefault(("shape", path), found), self._labels.get(".".join(path[1:]))
        change = f"changed shape from {shape} to {found}."
        if shape != found and path[1] in _ONE_SHAPE:
            raise column_error(path, f"{change} Pad it to one shape, or leave it out.")
        if len(shape) != len(found):
            raise column_error(path, f"{change} Its length may change, but it must keep its number of axes.")
        if shape != found and labels is not None:
            raise column_error(path, f"{change} It has labels, which name one set of choices. Pad it, or give it none.")
        if labels is not None and shape and not path[0] and len(path) == 2 and shape[-1] != len(labels):
            raise column_error(path, f"has {shape[-1]} choices, but labels gives {len(labels)} names for them.")

    def _check_output_name(self, name: object) -> None:
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise Error(f"the output name {name!r} must be an identifier that does not start with '_'.")
        if name.lower() in self._taken:
            raise Error(f"the output name {name!r} is taken by a built-in column. Choose another.")
        if (other := self.fixed.setdefault(("output", name.lower()), name)) != name:
            raise Error(f"the outputs {other!r} and {name!r} differ only in case, which SQL ignores. Rename one.")


class FrameSize:
    """The frames of one episode have one shape. Those of different episodes may differ."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] | None = None

    def checked(self, frame: Any) -> Any:
        if (shape := getattr(frame, "shape", None)) and (first := self.shape or tuple(shape)) != tuple(shape):
            raise column_error(("", "frame"), f"changed shape from {first} to {tuple(shape)}. Give it one size.")
        self.shape = self.shape or shape
        return frame


def _described(form: Form) -> str:
    if form.kind == "unstorable" and form.keys:
        return str(form.keys[0])
    words = {"absent": "None", "array": str(form.dtype), "text": "text", "optional": "masked"}
    return words.get(form.kind, f"a {form.kind}")
