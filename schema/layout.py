"""The vocabulary of format 1, shared by the code that writes it and the code that reads it.

docs/format.md is the specification. In short: an episode is a list of flat arrays, and its `Layout` is
the tree that says how they make up its columns.
"""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from .errors import Damaged, Error

FORMAT = 1
KINDS = ("run", "episodes", "derived", "frames", "deletion")

# Rows of more values than this are compressed with Zstandard, and stay out of SQL.
NARROW_VALUES = 1024
ZSTD_FILTER = 32015

MAX_DEPTH = 32
MAX_KEYS = 4096
MAX_VALUE_BYTES = 1 << 28
MAX_ITEMS = 1 << 24  # Of a list whose items take no room, such as None. Others are bounded by their file.

EPISODE_ROW = np.dtype(
    [
        ("episode", "<i8"),
        ("seed", "<u8"),
        ("length", "<i8"),
        ("total_reward", "<f8"),
        ("discounted_return", "<f8"),
        ("terminated", "u1"),
        ("truncated", "u1"),
        ("interrupted", "u1"),
        ("has_seed", "u1"),
        ("has_frames", "u1"),
        ("digest", "S32"),
        ("layout", "<i8"),
        ("first_offset", "<i8"),
        ("first_track", "<i8"),
    ]
)
TRACK_ROW = np.dtype(
    [
        ("length", "<i8"),
        ("total_reward", "<f8"),
        ("discounted_return", "<f8"),
        ("terminated", "u1"),
        ("truncated", "u1"),
    ]
)

_RUN_FACTS: dict[str, Any] = {
    "id": str,
    "gamma": float | int,
    "labels": dict,
    **dict.fromkeys(("env", "policy", "sweep", "checkpoint"), str | None),
    **dict.fromkeys(("checkpoint_step", "seed", "planned_episodes"), int | None),
}
# For each kind of node: whether it has values, whether it has sizes, and how many children, if that is fixed.
_NODE_PARTS = {
    "array": (True, False, 0),
    "absent": (False, False, 0),
    "choice": (True, False, None),
    "whole": (False, False, 1),
    **dict.fromkeys(("text", "bytes", "ragged"), (True, True, 0)),
    **dict.fromkeys(("list", "sequence"), (False, True, 1)),
    **dict.fromkeys(("dict", "tuple"), (False, False, None)),
}

# No policy output may take one of these names, in any letter case.
BUILT_IN_COLUMNS = frozenset(
    {"run_id", "run", "episode", "agent", "t"}
    | {"observation", "next_observation", "action", "reward", "reward_vector", "terminated", "truncated"}
    | {"info", "reset_info", "frame", "derived"}
)


def check_format(version: Any, path: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise Damaged(f"{path} states no valid format version.")
    if version > FORMAT:
        raise Error(f"{path} is in format {version}, and this rollbook reads up to {FORMAT}. Upgrade rollbook.")


def check_label(label: Any) -> dict[str, Any]:
    """A run's name and tags. This and the other checks of JSON raise ValueError, TypeError or LookupError."""

    def depth(value: Any) -> int:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return 1 + max(map(depth, items), default=0)

    if not isinstance(label["name"], str) or not isinstance(label["tags"], dict) or depth(label["tags"]) > MAX_DEPTH:
        raise ValueError("its name or tags are not valid")
    return {"name": label["name"].encode().decode(), "tags": label["tags"]}


def check_description(description: Any) -> dict[str, Any]:
    run = description["run"]
    check_label(run)
    datetime.fromisoformat(run["created_at"])
    for key, types in _RUN_FACTS.items():
        if not isinstance(run[key], types) or (type(run[key]) is int and not -(2**63) <= run[key] < 2**64):
            raise ValueError(f"its {key} is not valid")
    for facts in (*run.get("policy_facts", {}).values(), *description.get("policy_facts", {}).values()):
        numbers = (facts.get("gamma", 0), facts.get("reward_scale", 0), *facts.get("action_table", ()))
        if not all(type(number) in (int, float) for number in numbers):
            raise ValueError("its policy_facts are not valid")
    if description["kind"] not in KINDS or isinstance(description.get("name"), str) != (
        description["kind"] == "derived"
    ):
        raise ValueError("its kind or name is not valid")
    return description


def row_count(column: str, length: int) -> int:
    """How many rows a top-level column has in an episode of `length` steps.

    Row t holds the outputs on observation[t], the action sent, and the reward and info that came back.
    Observations and frames have one more row: the final state.
    """
    if column == "reset_info":
        return 1
    return length + 1 if column in ("observation", "frame") else length


def is_wide(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) > NARROW_VALUES


class Node(NamedTuple):
    """How one column, or one part of it, is stored. `values` and `sizes` are positions of arrays."""

    kind: str
    values: int | None = None
    sizes: int | None = None
    keys: tuple[str | int, ...] | None = None
    children: tuple["Node", ...] = ()

    def fields(self) -> dict[Any, "Node"]:
        """The children of a dict or a tuple, by key or position."""
        return dict(zip(self.keys or range(len(self.children)), self.children, strict=True))

    def to_json(self) -> dict[str, Any]:
        parts = self._replace(children=())._asdict()
        parts["children"] = [child.to_json() for child in self.children] or None
        return {name: part for name, part in parts.items() if part is not None}

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @classmethod
    def from_json(cls, parts: Any, arrays: int, depth: int = 0) -> "Node":
        """A node among so many `arrays`."""
        if depth > 4 * MAX_DEPTH:  # A level of a value may take three nodes: whole, choice and its own.
            raise ValueError("a column is nested too deep")
        values, sizes, count = _NODE_PARTS[parts["kind"]]
        keys = tuple(parts["keys"]) if "keys" in parts else None
        children = tuple(cls.from_json(child, arrays, depth + 1) for child in parts.get("children", ()))
        node = cls(
            parts["kind"], parts["values"] if values else None, parts["sizes"] if sizes else None, keys, children
        )
        positions = [parts[name] for name, used in (("values", values), ("sizes", sizes)) if used]
        if (
            not all(type(position) is int and 0 <= position < arrays for position in positions)
            or count not in (None, len(children))
            or len(children) > MAX_KEYS
            or (node.kind == "dict" if keys is None else len(keys) != len(children))
            or not all(isinstance(key, str | int) for key in keys or ())
        ):
            raise ValueError(f"a column of the kind {node.kind!r} is not valid")
        return node


ABSENT = Node("absent")


class Layout(NamedTuple):
    """The arrays of an episode, its own columns, and the columns of each of its agents."""

    arrays: tuple[str, ...]
    columns: dict[str, Node]
    agents: dict[str, dict[str, Node]]
    sizes: frozenset[int | None] = frozenset()  # The arrays that hold sizes. Known only to a reader.

    def to_json(self) -> dict[str, Any]:
        return {
            "arrays": self.arrays,
            "columns": {name: node.to_json() for name, node in self.columns.items()},
            "agents": {
                agent: {name: node.to_json() for name, node in columns.items()}
                for agent, columns in self.agents.items()
            },
        }

    @classmethod
    def from_json(cls, parts: dict[str, Any]) -> "Layout":
        def nodes(columns: dict[str, Any]) -> dict[str, Node]:
            return {name: Node.from_json(node, len(arrays)) for name, node in dict(columns).items()}

        arrays = tuple(map(str, parts["arrays"]))
        own, agents = nodes(parts["columns"]), {agent: nodes(named) for agent, named in dict(parts["agents"]).items()}
        tops = (node for columns in (own, *agents.values()) for node in columns.values())
        return cls(arrays, own, agents, frozenset(node.sizes for top in tops for node in top.walk()))
