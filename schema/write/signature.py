"""A signature is the structure of a row: its columns, and each leaf's path, dtype and shape."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..layout import TEXT_KINDS, Codec, is_wide

# What an integer may be, which decides whether it can be widened: below 0, and beyond what a float64 holds.
NEGATIVE, LARGE = 1, 2
OPTIONAL = "optional"  # The token before a value that only some rows have.
INT64 = np.dtype("<i8")
ENTRY = "entry"  # The role of an info that is no step's own: its one key belongs to the info before it.


class Unstorable(NamedTuple):
    """The token of a value that is not data."""

    reason: str


class Form(NamedTuple):
    """The structure of one value, which has `width` leaves.

    An array has one, and a text two: its padded bytes and their number. An optional value has a leaf that says which
    rows have it, and then its child's. In `keys`, None marks a child that is left out.
    """

    kind: Literal["array", "text", "bytes", "dict", "tuple", "list", "optional", "absent", "unstorable"]
    dtype: np.dtype = np.dtype(bool)
    shape: tuple[int, ...] = ()
    keys: tuple[Any, ...] | None = None
    children: tuple["Form", ...] = ()
    extent: int = 0
    width: int = 1
    codec: Codec | None = None  # Of bytes that are the rows of a video.

    def with_children(self, children: Iterable["Form"], keys: Iterable[Any] | None) -> "Form":
        children = tuple(children)
        width = sum(child.width for child in children) + (self.kind == "optional")
        return Form(self.kind, keys=None if keys is None else tuple(keys), children=children, width=width)

    def placed_children(self, leaf: int) -> Iterator[tuple[Any, "Form", int]]:
        """Each child's key or position, its form, and its first leaf, if this value's first is `leaf`."""
        leaf += self.kind == "optional"
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield key, child, leaf
            leaf += child.width


NO_VALUE = Form("absent", width=0)
EMPTY_DICT = Form("dict", keys=(), width=0)


def parse(tokens: Iterator[Any]) -> Form:
    """Read the next value's form from a key that `flatten` or `flatten_rows` made."""
    token = next(tokens)
    if isinstance(token, Form):
        return token
    if token is None or token is dict:
        return NO_VALUE if token is None else EMPTY_DICT
    if isinstance(token, Unstorable):
        return Form("unstorable", keys=token, width=0)
    if token is OPTIONAL:
        return Form("optional").with_children([parse(tokens)], None)
    if isinstance(token, type) or isinstance(token[0], np.dtype):
        dtype, shape = (np.dtype("i8" if token is int else token), ()) if isinstance(token, type) else token
        return Form("array", dtype, shape, extent=NEGATIVE if dtype.kind == "i" and dtype.itemsize < 8 else 0)
    if token[0] is dict:
        return Form("dict").with_children([parse(tokens) for _ in token[1:]], token[1:])
    container, count, names = token
    return Form(container.__name__).with_children([parse(tokens) for _ in range(count)], names)


def widened(forms: Iterable[Form]) -> np.dtype | None:
    """The dtype that holds every number of these arrays exactly, if there is one. Empty arrays yield to the others."""
    forms = list(forms)
    forms = [form for form in forms if math.prod(form.shape)] or forms
    dtypes = {form.dtype for form in forms}
    dtype = np.result_type(*dtypes)
    if dtype.kind not in "fc":
        return dtype
    if all(other.kind in "biu" for other in dtypes):  # Signed with uint64, for which NumPy's answer is a float.
        return None if any(form.extent & NEGATIVE for form in forms) else np.dtype(np.uint64)
    return None if any(form.extent & LARGE for form in forms) else dtype


class Field(NamedTuple):
    """A column of one agent. The only agent, and the episode itself, are named "".

    `outputs` is a dict of the policy's outputs. For `role`, see `vector_log`, and `ENTRY`.
    """

    agent: str
    name: str
    role: str = ""


class Leaf(NamedTuple):
    """`path` tells a wide leaf from every other of its episode, whichever signature they are in."""

    path: tuple[Hashable, ...]
    dtype: np.dtype
    shape: tuple[int, ...]
    is_wide: bool = False
    is_presence: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Signature:
    """The structure of a row. Get one from `signature_of`, so that equal ones are mostly the same object.

    Attributes:
        columns: Each field's form, and its first leaf.
        record: A row as it waits for its episode to end: its tick, which orders an episode's rows, and a field for
            each leaf. For a wide leaf, that holds the row's number among the episode's wide rows of that path.
    """

    def __init__(self, columns: tuple[tuple[Field, Form], ...]) -> None:
        self.columns: dict[Field, tuple[Form, int]] = {}
        self.leaves: list[Leaf] = []
        for field, form in columns:
            self.columns[field] = form, len(self.leaves)
            self._add_leaves((field.agent, field.name), form)
        self.row_bytes = sum(leaf.nbytes for leaf in self.leaves) + INT64.itemsize
        types = [INT64 if leaf.is_wide else np.dtype(f"V{leaf.nbytes}") for leaf in self.leaves]
        self.record = np.dtype([("tick", INT64), *((str(i), own) for i, own in enumerate(types) if own.itemsize)])
        self.has_steps = any(field[1:] == ("info", "") for field in self.columns)  # Every step has an info.

    def _add_leaves(self, path: tuple[Hashable, ...], form: Form) -> None:
        if form.kind == "array":
            self.leaves.append(Leaf(path, form.dtype, form.shape, is_wide(form.shape) and path[1] != "reward"))
        elif form.kind in TEXT_KINDS:
            self.leaves += Leaf(path, form.dtype, form.shape), Leaf(path, INT64, ())
        elif form.kind == "optional":
            self.leaves.append(Leaf(path, np.dtype(bool), (), is_presence=True))
        for key, child, _ in form.placed_children(0):
            container = (form.kind, len(form.children), form.keys) if form.kind == "tuple" else form.kind
            self._add_leaves((*path, container, None if form.kind == "list" else key), child)

    def part(self, fields: Mapping[Field, Field], present: Mapping[int, bool]) -> tuple["Signature", list[int]]:
        """The signature of only some fields, under new names, and which of these leaves it has.

        `present` says, by its leaf, whether an optional value is there. The others stay optional.
        """
        kept: list[int] = []

        def resolved(form: Form, leaf: int) -> Form:
            if form.kind == "optional" and leaf in present:
                return resolved(form.children[0], leaf + 1) if present[leaf] else NO_VALUE
            kept.extend(range(leaf, leaf + form.width - sum(child.width for child in form.children)))
            if not form.children:
                return form
            placed = [
                one
                for one in form.placed_children(leaf)
                if form.kind != "dict" or present.get(one[2], True) or one[1].kind != "optional"
            ]
            keys = None if form.keys is None else [key for key, _, _ in placed]
            return form.with_children([resolved(child, at) for _, child, at in placed], keys)

        return signature_of(tuple((new, resolved(*self.columns[old])) for old, new in fields.items())), kept


signature_of = functools.lru_cache(maxsize=4096)(Signature)
