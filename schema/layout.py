"""The vocabulary of format 1, shared by the code that writes it and the code that reads it.

docs/format.md is the specification. In short: an episode is a list of flat arrays, and its `Layout` is
the tree that says how they make up its columns.
"""

import math
from typing import Any, NamedTuple

import numpy as np

FORMAT = 1

# Rows of more values than this are compressed with Zstandard, and stay out of SQL.
NARROW_VALUES = 1024
ZSTD_FILTER = 32015

MAX_DEPTH = 32
MAX_KEYS = 4096
MAX_VALUE_BYTES = 1 << 28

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

# No policy output may take one of these names, in any letter case.
BUILT_IN_COLUMNS = frozenset(
    {"run_id", "run", "episode", "agent", "t"}
    | {"observation", "next_observation", "action", "reward", "reward_vector", "terminated", "truncated"}
    | {"info", "reset_info", "frame", "derived"}
)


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

    @classmethod
    def from_json(cls, parts: dict[str, Any]) -> "Node":
        keys = tuple(parts["keys"]) if "keys" in parts else None
        children = tuple(cls.from_json(child) for child in parts.get("children", ()))
        return cls(parts["kind"], parts.get("values"), parts.get("sizes"), keys, children)


ABSENT = Node("absent")


class Layout(NamedTuple):
    """The arrays of an episode, its own columns, and the columns of each of its agents."""

    arrays: tuple[str, ...]
    columns: dict[str, Node]
    agents: dict[str, dict[str, Node]]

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
            return {name: Node.from_json(node) for name, node in columns.items()}

        agents = {agent: nodes(columns) for agent, columns in parts["agents"].items()}
        return cls(tuple(parts["arrays"]), nodes(parts["columns"]), agents)
