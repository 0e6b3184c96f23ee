"""What a dataset's features mean: which field of which column each becomes, and what a depth video's values are."""

import functools
from typing import Any

import numpy as np

from ..fields import Keys
from ..findings import Findings

_DEPTH_CODES = 1 << 12


@functools.lru_cache(4)
def feature_places(names: tuple[str, ...], cameras: frozenset[str]) -> dict[str, Keys]:
    """For each feature, its column and then its keys inside that. The dots in a name give the keys.

    `observation.state` cannot be both an array and the dict that holds `observation.state.grip`, so the longer name
    becomes `observation.state_grip`. Beside `action`, `action.grip` becomes `info.action_grip`.
    """
    wanted = {name: _natural_place(name, names, cameras) for name in names}
    parents = {keys[:size] for keys in wanted.values() for size in range(1, len(keys))}
    places: dict[str, Keys] = {}
    taken: set[Keys] = set()
    for name in sorted(names, key=lambda name: (len(wanted[name]), len(name))):
        keys = wanted[name]
        if clash := next((size for size in range(1, len(keys) + 1) if keys[:size] in taken), 0):
            nests = 1 < clash < len(keys)
            keys = (*keys[: clash - 1], "_".join(keys[clash - 1 :])) if nests else ("info", name.replace(".", "_"))
            while keys in taken or keys in parents:
                keys = (*keys[:-1], f"{keys[-1]}_")
        places[name] = keys
        taken.add(keys)
    return {name: places[name] for name in names}


def _natural_place(name: str, names: tuple[str, ...], cameras: frozenset[str]) -> Keys:
    """Datasets that were made for openpi have `actions`, `state` and cameras with no prefix."""
    first, *rest = name.split(".")
    if name == "is_episode_successful":  # DROID's.
        return ("info", "success")
    if first == "observation":
        return (first, *rest)
    if first == "action" or (first == "actions" and not any(other.split(".")[0] == "action" for other in names)):
        return ("action", *rest)
    if (name in cameras and first != "next") or first == "state":
        return ("observation", first, *rest)
    return ("info", *rest) if first == "next" and rest else ("info", first, *rest)


def value_names(names: Any) -> list[str]:
    """A feature's `names` as one list. They may be nested lists, groups such as arms, or a map to positions."""
    if isinstance(names, dict) and all(type(position) is int for position in names.values()):
        return sorted(names, key=names.__getitem__)
    if isinstance(names, dict):
        pairs = [(group, name) for group, own in names.items() for name in value_names(own)]
        distinct = len({name for _, name in pairs}) == len(pairs)
        return [name if distinct or len(names) == 1 else f"{group}.{name}" for group, name in pairs]
    if isinstance(names, list):
        return [name for item in names for name in value_names(item)]
    return [] if names is None else [str(names)]


def depth_table(name: str, feature: dict[str, Any], findings: Findings) -> np.ndarray | None:
    """The depth that each value of a video stands for, or None if the feature does not say.

    LeRobot spaces the values evenly, by default in log(depth + shift). The result is in the unit that was recorded:
    float32 metres, or uint16 millimetres.
    """
    stated = (feature.get("video_info") or {}) | (feature.get("info") or {})
    if not (stated.get("is_depth_map") or stated.get("video.is_depth_map")):
        return None
    low, high, shift, use_log = (stated.get(f"video.{key}") for key in ("depth_min", "depth_max", "shift", "use_log"))
    if low is None or high is None or shift is None or use_log is None:
        findings.add("depth videos that state no scale keep the video's values, which are not distances: {}.", name)
        return None
    if use_log:
        metres = np.geomspace(low + shift, high + shift, _DEPTH_CODES) - shift
    else:
        metres = np.linspace(low, high, _DEPTH_CODES)
    if stated.get("depth_unit") == "m":
        return metres.astype(np.float32)
    return np.rint(1000 * metres).clip(0, np.iinfo(np.uint16).max).astype(np.uint16)
