"""A batch of infos: a list of N dicts, or one dict of arrays in which a mask `_key` says which rows have `key`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ....schema.trees import Tree, on_accelerator, rows_at
from ....schema.write.flatten import Sparse
from ...seats import find_action_mask
from .arrays import has_rows

FINAL_KEYS = ("final_obs", "final_observation", "final_info")


def final_key(info: Mapping[Any, Any]) -> str:
    """The key of the final observation, which Gymnasium renamed in version 1."""
    return "final_obs" if "final_obs" in info else "final_observation"


def without(info: Mapping[Any, Any], keys: Collection[str]) -> dict[Any, Any]:
    """An info without these keys and their masks."""
    return {key: value for key, value in info.items() if str(key).removeprefix("_") not in keys}


def one_row_each(
    info: Tree, count: int, left_out: Callable[[str], None], path: str = "info", parents: tuple[int, ...] = ()
) -> Tree:
    """An info in which every entry has `count` rows.

    A single number or text is repeated. Any other entry that has not that many rows is named to `left_out`.
    """
    if not isinstance(info, Mapping):
        if isinstance(info, list | tuple | np.ndarray) and len(info) == count:
            return list(info)
        if info is not None and len(info):
            left_out(path)
        return {}
    kept: dict[Any, Any] = {}
    for key, value in info.items():
        if type(value) is np.ndarray and value.shape[:1] == (count,):
            kept[key] = value
        elif isinstance(value, Mapping):
            if id(value) in (inside := (*parents, id(info))):
                kept[key] = [value] * count  # The log leaves out what contains itself, and says so.
            else:
                kept[key] = one_row_each(value, count, left_out, f"{path}.{key}", inside)
        elif has_rows(value, count):
            kept[key] = value
        elif isinstance(value, tuple) and len(value) == count:
            kept[key] = list(value)
        elif value is None or isinstance(value, str | bytes):
            kept[key] = [value] * count
        elif isinstance(value, int | float):
            kept[key] = np.full(count, value)
        elif getattr(value, "ndim", None) == 0:
            kept[key] = value.reshape(1).repeat(count)
        else:
            left_out(f"{path}.{key}")
    return kept


def _is_mask(key: Any, info: Mapping[Any, Any]) -> bool:
    return isinstance(key, str) and key[:1] == "_" and key[1:] in info


def masks_applied(info: Tree) -> Tree:
    """An info with each entry that has a mask as a `Sparse`."""
    if not isinstance(info, Mapping):
        return info
    applied = {key: value if type(value) is np.ndarray else masks_applied(value) for key, value in info.items()}
    for mask in [key for key in info if _is_mask(key, info)]:
        if mask[1:] in applied:
            present = np.asarray(info[mask]) if isinstance(info[mask], list) else info[mask]
            applied[mask[1:]] = Sparse(applied[mask[1:]], present)
        del applied[mask]
    return applied


def info_at(info: Tree, index: int) -> dict[Any, Any]:
    """One sub-environment's info."""
    if not isinstance(info, Mapping):
        return dict(info[index])
    return {
        key: info_at(values, index) if isinstance(values, Mapping) else rows_at(values, index)
        for key, values in info.items()
        if not _is_mask(key, info) and (f"_{key}" not in info or info[f"_{key}"][index])
    }


def action_masks(observation: Tree, info: Tree) -> Tree:
    """The masks of legal actions, or None. Where only some rows have one, it is a list with None for the others."""
    masks = find_action_mask(observation, None)
    if masks is not None:
        return masks
    if isinstance(observation, list) or isinstance(info, list):
        count = len(observation if isinstance(observation, list) else info)
    elif "_action_mask" in info:
        count = len(present := info["_action_mask"])
        if (on_accelerator(present) or present.all()) and not isinstance(info["action_mask"], Mapping):
            return info["action_mask"]
    else:
        return info.get("action_mask")
    masks = [find_action_mask(rows_at(observation, index), info_at(info, index)) for index in range(count)]
    return masks if any(mask is not None for mask in masks) else None
