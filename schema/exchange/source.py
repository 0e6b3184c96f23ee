"""What the reader of another tool's dataset hands to the import."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .fields import Keys, nested

# A flag that is set before an episode's last step has no place in `terminated` or `truncated`.
# The source's own flags are then kept whole, as these outputs.
SOURCE_FLAGS = {"terminated": "source_terminated", "truncated": "source_truncated"}

_BLOCK_BYTES = 1 << 22


class Found(NamedTuple):
    """One episode. Its columns are as `Writer.add_episode` takes them, and may be read only once."""

    observation: Any
    action: Any
    reward: np.ndarray
    terminated: bool
    truncated: bool
    outputs: dict[str, Any]
    info: Any = None
    reset_info: Any = None
    seed: int | None = None
    interrupted: bool = False


class Source(NamedTuple):
    """`size` counts the finished episodes. `remarks` are told once the import has succeeded."""

    name: str
    facts: dict[str, Any]
    constants: dict[str, Any]
    size: int
    episodes: Iterator[Found]
    remarks: list[str]


def rows(data: Any, start: int, stop: int) -> Iterator[Any]:
    """Rows of anything that has `shape` and can be sliced, read a block at a time."""
    size = max(1, _BLOCK_BYTES // max(1, 8 * int(np.prod(data.shape[1:]))))
    for first in range(start, stop, size):
        yield from data[first : min(stop, first + size)]


def column(parts: Mapping[Keys, Any], start: int, stop: int) -> Any:
    return nested({keys: rows(data, start, stop) for keys, data in parts.items()})


def check_rows(name: str, parts: Mapping[Keys, Any], count: int, why: str) -> None:
    for keys, data in parts.items():
        if (data.shape or ())[:1] != (count,):
            found = f"{data.shape[0]:,} rows" if data.shape else "no rows"
            raise ValueError(f"{'/'.join(map(str, (name, *keys)))} has {found}, and should have {count:,}: {why}")


def flags(name: str, values: np.ndarray) -> np.ndarray:
    """End flags as booleans. They come as numbers too, and with a last axis of 1."""
    if values.dtype.kind not in "biuf" or values.size != len(values) or not ((values == 0) | (values == 1)).all():
        raise ValueError(f"{name} must hold a 0 or a 1 for each step")
    return values.ravel().astype(bool)
