"""The definition of the format, shared by the writer and the reader. docs/format.md is the specification.

First come the format's versions, limits and table dtypes, and then `Node` and `Layout`:
an episode is stored as a list of flat arrays, and its `Layout` is the tree that says how they make up its columns.
"""

import hashlib
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from .errors import Damaged, Error
from .records import FileDescription, FileKind

FORMAT = 3  # Every file is written in this one, and every earlier one is read in place.
_RUN_FILE_KEYS = ("seeds", "reset_options")
FILE_KINDS: tuple[FileKind, ...] = get_args(FileKind)

# A row of more values than this, such as an image, is "wide": it is compressed with Zstandard and left out of SQL.
NARROW_VALUES = 1024
ZSTD_FILTER = 32015  # HDF5's registered id for Zstandard.

# Limits on one stored value.
MAX_DEPTH = 32
MAX_KEYS = 4096
MAX_VALUE_BYTES = 1 << 28
MAX_ITEMS = 1 << 24  # For lists whose items take no bytes, such as None. The file's size bounds other lists.

# A row of a file's `episodes` table.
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
        ("has_scene", "u1"),
        ("digest", "S32"),
        ("layout", "<i8"),
        ("first_offset", "<i8"),
        ("first_track", "<i8"),
    ]
)
EARLIER_EPISODE_ROW = np.dtype([field for field in EPISODE_ROW.descr if field[0] != "has_scene"])  # Formats 1 and 2.
# A row of a file's `tracks` table. A track is one agent's part of one episode.
TRACK_ROW = np.dtype(
    [
        ("length", "<i8"),
        ("total_reward", "<f8"),
        ("discounted_return", "<f8"),
        ("terminated", "u1"),
        ("truncated", "u1"),
    ]
)

# Both returns of an episode without rewards. It is a NaN that no arithmetic gives, so it is told apart by its bits.
_NO_RETURN_BITS = 0x7FF8_0000_4E4F_4E45
NO_RETURN: float = struct.unpack("<d", struct.pack("<Q", _NO_RETURN_BITS))[0]

SCENE = "_scene"  # The column of an episode's scene. No output can have this name.
# What shows an episode, and is no part of its digest: by column, its flag and the kind of file that adds it.
VISUALS: dict[str, tuple[str, FileKind]] = {"frame": ("has_frames", "frames"), SCENE: ("has_scene", "scenes")}

PLAN_SECONDS = "plan_seconds"  # An output whose values are no part of the digest, since they never repeat.

# No policy output may take one of these names, in any letter case.
BUILT_IN_COLUMNS = frozenset(
    {"run_id", "run", "episode", "agent", "t"}
    | {"observation", "next_observation", "action", "reward", "reward_vector", "terminated", "truncated"}
    | {"info", "reset_info", "frame", "derived"}
)


def check_format(version: object, path: object) -> None:
    """Raise unless this rollbook can read the format version that the file at `path` states."""
    if not isinstance(version, int) or version < 1:
        raise Damaged(f"{path} states no valid format version.")
    if version > FORMAT:
        raise Error(f"{path} is in format {version}, and this rollbook reads up to {FORMAT}. Upgrade rollbook.")


def lacks_rewards(rows: np.ndarray | np.void | Mapping[str, np.ndarray]) -> np.ndarray:
    """For rows of EPISODE_ROW or TRACK_ROW, whether each has no rewards, and so no returns."""
    return np.asarray(rows["total_reward"]).view("<u8") == _NO_RETURN_BITS


def known_returns(rows: np.ndarray) -> np.ndarray:
    """The `total_reward` of those rows that have rewards."""
    return rows["total_reward"][~lacks_rewards(rows)]


def as_stored(description: FileDescription) -> dict[str, Any]:
    """A file's description as it is written. Values that grow with the run would make its many shards large."""
    return {**description, "run": description["run"] if description["kind"] == "run" else abridged(description["run"])}


def abridged(run: Mapping[str, Any]) -> dict[str, Any]:
    """A run's description with a hash in place of each value that only the run's own file holds."""
    whole = {key: run[key] for key in _RUN_FILE_KEYS if isinstance(run.get(key), list | dict)}
    texts = {key: json.dumps(value, sort_keys=True) for key, value in whole.items()}
    return {**run, **{key: hashlib.sha256(text.encode()).hexdigest() for key, text in texts.items()}}


def row_count(column: str, length: int) -> int:
    """How many rows a top-level column has in an episode of `length` steps.

    Row t holds the outputs on observation[t], the action sent, and the reward and info that came back.
    Observations and frames have one more row: the final state.
    """
    if column == "reset_info":
        return 1
    return length + 1 if column in ("observation", "frame") else length


def is_wide(shape: tuple[int, ...]) -> bool:
    """Whether a row of this shape has more than `NARROW_VALUES` values."""
    return math.prod(shape) > NARROW_VALUES


NodeKind = Literal["array", "absent", "choice", "whole", "text", "bytes", "ragged", "list", "sequence", "dict", "tuple"]
TEXT_KINDS = ("text", "bytes")


class _NodeRule(NamedTuple):
    """Which parts a kind of node must have."""

    has_values: bool
    has_sizes: bool
    child_count: int | None  # None if any number is allowed.


_NODE_RULES: dict[NodeKind, _NodeRule] = {
    "array": _NodeRule(True, False, 0),  # Numbers of one dtype and shape.
    "absent": _NodeRule(False, False, 0),  # No value in any row.
    "choice": _NodeRule(True, False, None),  # Rows of different types: `values` says which child has each row.
    "whole": _NodeRule(False, False, 1),  # Its child, read as a list of rows and not split into fields.
    "text": _NodeRule(True, True, 0),
    "bytes": _NodeRule(True, True, 0),
    "ragged": _NodeRule(True, True, 0),  # Arrays whose shape varies from row to row.
    "list": _NodeRule(False, True, 1),
    "sequence": _NodeRule(False, True, 1),  # Tuples whose length varies.
    "dict": _NodeRule(False, False, None),
    "tuple": _NodeRule(False, False, None),
}


# The codecs whose packets may be stored, and the only decoders of FFmpeg's that a file can call on.
DECODERS = {"h264": "h264", "hevc": "hevc", "av1": "libdav1d", "vp9": "vp9", "mpeg4": "mpeg4"}


class Codec(NamedTuple):
    """What decoding a video's packets takes. `extradata` is in hexadecimal, and the colours are FFmpeg's numbers."""

    name: str
    height: int
    width: int
    extradata: str
    pixel_format: str
    colorspace: int
    color_range: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def is_allowed(self) -> bool:
        if list(map(type, self)) != [str, int, int, str, str, int, int] or self.name not in DECODERS:
            return False
        return min(self.shape) > 0 and NARROW_VALUES < math.prod(self.shape) <= MAX_VALUE_BYTES


class Node(NamedTuple):
    """How one column, or one field of it, is stored. `values` and `sizes` are indices into `Layout.arrays`.

    What the file calls a "video" is an "array" here, since `ShardRows` gives its `values` as pictures.
    """

    kind: NodeKind
    values: int | None = None
    sizes: int | None = None
    keys: tuple[str | int, ...] | None = None
    children: tuple["Node", ...] = ()
    video: tuple[Codec, int] | None = None  # With the index of its rows' sizes.

    def fields(self) -> dict[str | int, "Node"]:
        """The children of a dict or a tuple, by key or position."""
        return dict(zip(self.keys or range(len(self.children)), self.children, strict=True))

    def to_json(self) -> dict[str, Any]:
        if self.video:
            return {"kind": "video", "values": self.values, "sizes": self.video[1], "codec": self.video[0]._asdict()}
        parts = self._replace(children=())._asdict()
        parts["children"] = [child.to_json() for child in self.children] or None
        return {name: part for name, part in parts.items() if part is not None}

    def walk(self) -> Iterator["Node"]:
        """This node and all its descendants."""
        yield self
        for child in self.children:
            yield from child.walk()

    @classmethod
    def from_json(cls, parts: Any, array_count: int, depth: int = 0) -> "Node":
        """Parse and validate a node of a layout that has `array_count` arrays."""
        if depth > 4 * MAX_DEPTH:  # A level of a value may take three nodes: whole, choice and its own.
            raise ValueError("a column is nested too deep")
        if parts["kind"] == "video":
            rows, codec = cls.from_json(parts | {"kind": "bytes"}, array_count), Codec(**parts["codec"])
            if not codec.is_allowed or rows.sizes is None:
                raise ValueError("a video's codec is not valid")
            return cls("array", rows.values, video=(codec, rows.sizes))
        has_values, has_sizes, child_count = _NODE_RULES[parts["kind"]]
        keys = tuple(parts["keys"]) if "keys" in parts else None
        # With sparse info keys each episode has a layout to parse, so a leaf is spared every loop.
        children: tuple[Node, ...] = ()
        if "children" in parts:
            children = tuple([cls.from_json(child, array_count, depth + 1) for child in parts["children"]])
        values, sizes = parts["values"] if has_values else None, parts["sizes"] if has_sizes else None
        node = cls(parts["kind"], values, sizes, keys, children)
        if (
            (has_values and not (type(values) is int and 0 <= values < array_count))
            or (has_sizes and not (type(sizes) is int and 0 <= sizes < array_count))
            or child_count not in (None, len(children))
            or (node.kind == "dict" if keys is None else len(keys) != len(children))
            or (keys and not all(isinstance(key, str | int) for key in keys))
        ):
            raise ValueError(f"a column of the kind {node.kind!r} is not valid")
        return node


ABSENT = Node("absent")


class Layout(NamedTuple):
    """The names of an episode's datasets, its shared columns such as `frame`, and each agent's columns."""

    arrays: tuple[str, ...]
    columns: dict[str, Node]
    agents: dict[str, dict[str, Node]]
    # Which arrays hold the sizes of texts, and which those of other rows. Set only by `from_json`.
    text_sizes: frozenset[int | None] = frozenset()
    item_sizes: frozenset[int | None] = frozenset()
    videos: Mapping[int | None, tuple[Codec, int]] = {}  # Each `Node.video`, by its `values`.

    def nodes(self) -> Iterator[Node]:
        """Every node of every column."""
        for columns in (self.columns, *self.agents.values()):
            for root in columns.values():
                yield from root.walk()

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
        own = nodes(parts["columns"])
        agents = {agent: nodes(named) for agent, named in dict(parts["agents"]).items()}
        every = list(cls(arrays, own, agents).nodes())
        videos = {node.values: node.video for node in every if node.video}
        sized = [node for node in every if node.sizes is not None]
        text_sizes = frozenset(node.sizes for node in sized if node.kind in TEXT_KINDS)
        item_sizes = {node.sizes for node in sized if node.kind not in TEXT_KINDS} | {at for _, at in videos.values()}
        return cls(arrays, own, agents, text_sizes, frozenset(item_sizes), videos)
