"""A column's form is its structure, dtypes and shapes, with no reference to a file. The index keeps each layout's."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ..layout import Node
from .shard import Shard

# As JSON: the node's kind, and then its dtype and shape, or its keys and its children's forms. A ragged array's
# lengths are null.
Form: TypeAlias = list[Any]
RowType = Callable[[int], tuple[np.dtype, tuple[int, ...]]]


def form_of(node: Node, row_type: RowType) -> Form:
    if node.kind == "whole":
        return form_of(node.children[0], row_type)
    if node.kind not in ("array", "ragged"):
        return [node.kind, node.keys, [form_of(child, row_type) for child in node.children]]
    assert node.values is not None
    dtype, shape = row_type(node.values)
    return ["array", dtype.name, shape if node.sizes is None else [None] * row_type(node.sizes)[1][0]]


def layout_forms(shard: Shard, position: int) -> bytes:
    """One line of JSON: for each different kind of agent in a layout, the form of each of its columns."""
    layout = shard.layout(position)

    def row_type(array: int) -> tuple[np.dtype, tuple[int, ...]]:
        return shard.row_type(layout.arrays[array])

    with shard.checked:
        agents = [{name: form_of(node, row_type) for name, node in own.items()} for own in layout.agents.values()]
    return f"[{','.join(dict.fromkeys(map(json.dumps, agents)))}]".encode()
