"""Plans how an episode is stored, from the signatures of its rows alone: its layout, and what fills each array."""

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..layout import ABSENT, TEXT_KINDS, VISUALS, Layout, Node
from ..raggedness import AgentRaggedness, Raggedness, Unstacked, VariableTuple
from .checks import ColumnPath
from .shard import ArrayKey
from .signature import EMPTY_DICT, ENTRY, INT64, NO_VALUE, Form, Signature, widened

_FLOAT64 = np.dtype("<f8")
# When arrays of different dtypes share one: wherever one holds all exactly, never for floats, or never.
Widening = Literal["always", "integers", "never"]


class Value(NamedTuple):
    """One value in the rows of one signature: that signature's position in the plan, its form and its first leaf."""

    signature: int
    form: Form
    leaf: int
    is_entry: bool = False  # See `ENTRY`.


class Source(NamedTuple):
    """What fills an array. Each row of each value's signature gives:

    - "rows": the value, as one row;
    - "items": its numbers or its text's bytes, a row for each;
    - "sizes": the length of its text;
    - "sums": the sum of its numbers;
    - "constants": its row of `constants`. That of an entry takes the place of the one before it;
    - "times": the row's position in its episode.
    """

    how: Literal["rows", "items", "sizes", "sums", "constants", "times"]
    values: Sequence[Value]
    constants: np.ndarray | None = None


class Plan(NamedTuple):
    """Episodes with equal `identity` have the same layout. The arrays of `VISUALS` come last, from `digested` on."""

    identity: str
    layout: Layout
    keys: list[ArrayKey]
    sources: list[Source]
    digested: int
    digest_prefix: bytes


class Hints(NamedTuple):
    """What the values alone cannot show. `raggedness` is by agent, and comes from the spaces."""

    raggedness: Mapping[str, AgentRaggedness]
    # A replay must send each action as it was sent, and a branch's two policies may differ in precision.
    unrounded_actions: bool = False


class _Planner:
    """Makes the trees of columns, and collects the arrays that they refer to."""

    def __init__(self) -> None:
        self.keys: list[ArrayKey] = []
        self.sources: list[Source] = []

    def array(self, path: ColumnPath, dtype: np.dtype, shape: tuple[int, ...], source: Source) -> int:
        self.keys.append(ArrayKey(path, dtype, shape))
        self.sources.append(source)
        return len(self.keys) - 1

    def constants(self, path: ColumnPath, values: Sequence[Value], constants: np.ndarray) -> int:
        return self.array(path, constants.dtype, constants.shape[1:], Source("constants", values, constants))

    def node(
        self, path: ColumnPath, slots: Sequence[Value], found: Mapping[int, Value], widening: Widening, hint: Raggedness
    ) -> Node:
        """The tree of a column that has a row for each of `slots`. `found` has the values of those that have one."""
        if isinstance(hint, Unstacked):
            return Node("whole", children=(self.node(path, slots, found, "never", hint.inner),))
        variants = _variants(found, widening)
        if not variants:
            return ABSENT
        own = [slot for slot, value in enumerate(slots) if slot in found or not value.is_entry]
        if len(variants) == 1 and len(variants[0]) == len(own):
            return self._variant(path, list(variants[0].values()), widening, hint)
        which = np.full(len(slots), -1, np.min_scalar_type(-len(variants) - 1))
        for position, variant in enumerate(variants):
            which[list(variant)] = position
        values = self.constants((*path, "which"), [slots[slot] for slot in own], which[own])
        members = [self._variant(path, list(variant.values()), widening, hint) for variant in variants]
        return Node("choice", values, children=tuple(members))

    def _variant(self, path: ColumnPath, values: list[Value], widening: Widening, hint: Raggedness) -> Node:
        forms = [value.form for value in values]
        first = forms[0]
        if first.kind == "array":
            dtype = widened(forms)
            assert dtype is not None
            if len({form.shape for form in forms}) == 1 and not (widening == "never" and first.shape):
                return Node("array", self.array(path, dtype, first.shape, Source("rows", values)))
            items = self.array(path, dtype, (), Source("items", values))
            shapes = np.array([form.shape for form in forms], INT64)
            return Node("ragged", items, self.constants((*path, "sizes"), values, shapes))
        if first.kind in TEXT_KINDS:
            if codec := first.codec:  # A dataset holds pictures of one size.
                path = (path[0], f"{codec.width}x{codec.height}", *path[1:])
            items = self.array(path, first.dtype, (), Source("items", values))
            sizes = self.array((*path, "sizes"), INT64, (), Source("sizes", values))
            return Node("array", items, video=(codec, sizes)) if codec else Node(first.kind, items, sizes)  # type: ignore[arg-type]
        lengths = [len(form.children) for form in forms]
        varies = first.keys is None and (len(set(lengths)) > 1 or isinstance(hint, VariableTuple))
        if first.kind == "list" or varies:
            every = [Value(i, child, at) for i, form, leaf, _ in values for _, child, at in form.placed_children(leaf)]
            sizes = self.constants((*path, "sizes"), values, np.array(lengths, INT64))
            item_hint = hint.item if isinstance(hint, VariableTuple) else None
            child = self.node((*path, "item"), every, dict(enumerate(every)), widening, item_hint)
            return Node("list" if first.kind == "list" else "sequence", sizes=sizes, children=(child,))
        fields: dict[str | int, dict[int, Value]] = {}
        for slot, (signature, form, leaf, _) in enumerate(values):
            for key, form_of_field, at in form.placed_children(leaf):
                if key is not None:
                    fields.setdefault(key, {})[slot] = Value(signature, form_of_field, at)
        hints = hint if type(hint) is dict else dict(zip(fields, hint, strict=False)) if type(hint) is tuple else {}
        children = [self.node((*path, str(key)), values, own, widening, hints.get(key)) for key, own in fields.items()]
        keys = tuple(fields) if first.kind == "dict" else first.keys
        return Node(first.kind, keys=keys, children=tuple(children))  # type: ignore[arg-type]

    def column(
        self, path: ColumnPath, values: list[Value], widening: Widening = "always", hint: Raggedness = None
    ) -> Node:
        return self.node(path, values, dict(enumerate(values)), widening, hint)

    def track(self, agent: str, found: Mapping[str, list[Value]], hints: Hints) -> dict[str, Node]:
        """One agent's columns. Without observations, they are a policy's that are derived from a stored episode."""
        nodes, steps = {}, [value for value in found.get("info", ()) if not value.is_entry]
        for name, hint in zip(("observation", "action"), hints.raggedness.get(agent, (None, None)), strict=True):
            widening: Widening = "integers" if name == "action" and hints.unrounded_actions else "always"
            if "observation" in found or any(value.form != NO_VALUE for value in found.get(name, ())):
                nodes[name] = self.column((agent, name), found.get(name, []), widening, hint)
        if "observation" in found:
            if "reward" in found or not steps:
                rewards = Source("sums", found.get("reward", []))
                nodes["reward"] = Node("array", self.array((agent, "reward"), _FLOAT64, (), rewards))
            else:  # Readers rely on a file's size to bound its steps, and every other column may take no room at all.
                self.constants((agent, "_steps"), steps, np.zeros(len(steps), np.uint8))
            for name in ("info", "reset_info"):
                infos = [one._replace(form=EMPTY_DICT) if one.form == NO_VALUE else one for one in found.get(name, ())]
                nodes[name] = self.column((agent, name), infos) if infos else Node("dict", keys=())
            if vectors := {slot: one for slot, one in enumerate(found.get("reward", ())) if one.form.shape}:
                nodes["reward_vector"] = self.node((agent, "reward_vector"), found["reward"], vectors, "always", None)
            if agent:
                times = Source("rows", found["t"]) if "t" in found else Source("times", steps)
                nodes["t"] = Node("array", self.array((agent, "t"), INT64, (), times))
        outputs = self.column((agent,), found.get("outputs", []))
        return nodes | dict(zip(map(str, outputs.keys or ()), outputs.children, strict=True))


def _variants(found: Mapping[int, Value], widening: Widening) -> list[dict[int, Value]]:
    """The values that are not absent, grouped by what can be stored together, in order of first appearance."""
    groups: dict[Hashable, dict[int, Value]] = {}
    for slot, value in found.items():
        form = value.form
        keeps_dtype = widening == "never" or (widening == "integers" and form.dtype.kind == "f")
        detail = (len(form.shape), keeps_dtype and form.dtype.str) if form.kind == "array" else None
        names = form.keys if form.kind == "tuple" else None
        if form.kind != "absent":
            groups.setdefault((form.kind, detail, names, form.codec), {})[slot] = value
    variants: list[dict[int, Value]] = []
    for group in groups.values():
        by_dtype: dict[np.dtype | None, dict[int, Value]] = {}
        conflict = widened(value.form for value in group.values()) is None
        for slot, value in group.items():
            by_dtype.setdefault(value.form.dtype if conflict else None, {})[slot] = value
        variants += by_dtype.values()
    return variants


def plan_episode(hints: Hints, signatures: tuple[Signature, ...], with_frames: bool) -> Plan:
    """The plan for an episode, from its signatures in order of first appearance."""
    found: dict[str, dict[str, list[Value]]] = {}
    visuals: dict[str, list[Value]] = {name: [] for name in VISUALS}
    for position, signature in enumerate(signatures):
        for field, (form, leaf) in signature.columns.items():
            own = visuals if field.name in visuals else found.setdefault(field.agent, {})
            own.setdefault(field.name, []).append(Value(position, form, leaf, field.role == ENTRY))
    planner = _Planner()
    agents = {agent: planner.track(agent, columns, hints) for agent, columns in found.items()}
    digested, prefix = len(planner.keys), _identity(Layout((), {}, agents), planner.keys)
    nodes = {name: planner.column(("", name), own) for name, own in visuals.items() if with_frames or name != "frame"}
    layout = Layout((), {name: node for name, node in nodes.items() if node != ABSENT}, agents)
    identity = _identity(layout, planner.keys) if layout.columns else prefix
    return Plan(identity, layout, planner.keys, planner.sources, digested, prefix.encode())


def plan_column(name: str, signatures: Sequence[Signature], widening: Widening) -> Plan:
    """The plan for rows that have one column, whose tree is the layout's only one."""
    planner = _Planner()
    values = [Value(i, *next(iter(signature.columns.values()))) for i, signature in enumerate(signatures)]
    layout = Layout((), {name: planner.column(("", name), values, widening)}, {})
    return Plan("", layout, planner.keys, planner.sources, 0, b"")


def _identity(layout: Layout, keys: Sequence[ArrayKey]) -> str:
    return json.dumps([layout.to_json(), [(key.dtype.str, key.shape) for key in keys]])
