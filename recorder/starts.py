"""The seed and the options that each episode of a run is reset with."""

import collections
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from ..schema.arguments import MAX_SEED, whole_number
from ..schema.errors import Error, listing
from ..schema.records import RunDescription
from ..schema.reset_options import encode_options


def check_seeds(seeds: Any) -> list[int]:
    """The argument `seeds` as plain integers. It may be a column, or the rows of a query with one column."""
    if hasattr(seeds, "to_pylist"):  # Arrow's.
        seeds = [tuple(row.values()) if isinstance(row, dict) else row for row in seeds.to_pylist()]
    elif hasattr(seeds, "tolist"):
        seeds = seeds.tolist()
    if isinstance(seeds, str | bytes | Mapping) or not isinstance(seeds, Iterable):
        raise Error(f"seeds must be a list of whole numbers, not {seeds!r:.80}. For the first of a series, use seed.")
    found = [seed[0] if isinstance(seed, tuple | list) and len(seed) == 1 else seed for seed in seeds]
    if not found:
        raise Error("seeds is empty, so there is no episode to record.")
    if any(seed is None or seed is np.ma.masked for seed in found):
        raise Error("seeds holds None, as for an episode whose seed is not known. Leave those out.")
    checked = [whole_number("each of seeds", seed, 0, MAX_SEED) for seed in found]
    if repeated := [seed for seed, count in collections.Counter(checked).items() if count > 1]:
        raise Error(f"seeds repeats {listing(repeated)}, which would count the same episode twice. Give each once.")
    return sorted(checked) if isinstance(seeds, Set) else checked


def check_reset_options(options: Any) -> dict[str, Any] | list[Any]:
    """The argument `reset_options` as a run stores it."""
    if isinstance(options, Mapping):
        return encode_options(options)
    if isinstance(options, list | tuple) and options and all(isinstance(own, Mapping | None) for own in options):
        return encode_options(list(options))
    raise Error(f"reset_options must be a dict, or a list with a dict for each episode, not {options!r:.80}.")


def seed_of(run: RunDescription, number: int) -> int:
    """The seed of an episode that `record` is to make."""
    if (seeds := run.get("seeds")) is not None:
        return seeds[number]
    assert run["seed"] is not None
    return run["seed"] + number
