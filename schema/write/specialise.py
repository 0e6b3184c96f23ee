"""Turns a key that keeps coming into one Python function, which does for such a row what `flatten` and the log do.

A step of a small environment takes a few microseconds, and so would a walk over its values. The function's source
holds none of the user's text: keys and dtypes are its constants.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..values import EXACT_IN_FLOAT64
from .flatten import LONG_SCALARS, SMALL_NEGATIVE

_SOURCE = """
def add(episode, {arguments}):
    if not ({checks}):
        return otherwise(episode, {arguments})
    with log.lock:
        log.tick = tick = log.tick + 1
        extend((episode.id, {leaves} tick))
        log.size = size = log.size + {row_bytes}
    if size >= log.room:
        log.on_full()
"""


class _Unusual(Exception):
    """A token that only `flatten` deals with."""


def specialised(tokens: Iterator[Any], count: int, row_bytes: int, **names: Any) -> Callable[..., None] | None:
    """The function for rows of `count` values, or None. `names` are `log`, `extend` and `otherwise`."""
    checks: list[str] = []
    leaves: list[str] = []

    def constant(value: object) -> str:
        names[name := f"c{len(names)}"] = value
        return name

    def visit(source: str) -> None:
        token, value = next(tokens), f"x{len(checks)}"
        kind = f"type({value} := {source})"
        if token is None or token is dict:
            checks.append(f"{source} is None" if token is None else f"{kind} is dict and not {value}")
        elif token is SMALL_NEGATIVE:
            checks.append(f"{kind} in {constant(LONG_SCALARS)} and -{EXACT_IN_FLOAT64} <= {value} < 0")
            leaves.append(value)
        elif isinstance(token, type):
            limits = f" and 0 <= {value} <= {EXACT_IN_FLOAT64}" if token in LONG_SCALARS else ""
            checks.append(f"{kind} is {constant(token)}{limits}")
            leaves.append(value)
        elif type(token) is tuple and isinstance(token[0], np.dtype):
            dtype, shape = map(constant, token)
            checks.append(f"{kind} is {constant(np.ndarray)} and {value}.dtype is {dtype} and {value}.shape == {shape}")
            leaves.append(f"{value}.tobytes()")
        elif type(token) is tuple and token[0] is dict:
            checks.append(f"{kind} is dict and [*{value}] == {constant(list(token[1:]))}")
            for key in token[1:]:
                visit(f"{value}[{constant(key)}]")
        elif type(token) is tuple and token[0] is tuple and token[2] is None:
            checks.append(f"{kind} is tuple and len({value}) == {token[1]}")
            for position in range(token[1]):
                visit(f"{value}[{position}]")
        else:
            raise _Unusual

    arguments = [f"v{position}" for position in range(count)]
    try:
        for argument in arguments:
            visit(argument)
    except _Unusual:
        return None
    parts = {"arguments": ", ".join(arguments), "checks": " and ".join(checks), "row_bytes": row_bytes}
    exec(_SOURCE.format(**parts, leaves="".join(f"{one}, " for one in leaves)), names)
    return names.pop("add")
