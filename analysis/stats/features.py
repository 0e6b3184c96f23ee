"""What is known of an episode in advance, as numbers: its run's settings, its reset and its first steps."""

import json
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...schema.errors import Error
from ...schema.read import decode
from ...schema.records import branch_step
from ...schema.storage.snapshot import Snapshot
from ..episode_data.series import masked_to_nan
from .batches import Batch, Part, batches_of
from .formulas import Floats

_SETTINGS = ("env", "env_kwargs", "max_steps", "reset_options", "policy_options", "checkpoint_step")
_AFTER_THE_STEP = ("reward", "reward_vector", "info", "next_observation", "terminated", "truncated")
_MAX_WIDTH = 10_000  # Of one row of a column. More than that is a picture.
_MAX_VALUES = 200_000_000  # Of all features in all episodes: 1.6 GB.
_VALUES_AT_ONCE = 1 << 22


def settings_of(run: Snapshot) -> dict[str, Any]:
    """A run's settings and tags, by dotted name. A tag that repeats an argument, as in a grid, is left out."""
    description: Mapping[str, Any] = run.description
    given = dict(_flattened({key: description.get(key) for key in _SETTINGS}))
    given.pop("env_kwargs.render_mode", None)
    given["wrappers"] = description["wrappers"] or None
    tags = _flattened(run.label["tags"])
    return given | {f"tags.{name}": value for name, value in tags if given.get(f"env_kwargs.{name}") != value}


def _flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{key}", inner) for key, inner in _flattened(value))
        else:
            yield name, value


def setting_features(runs: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Floats]]:
    """The name and the values [runs] of each feature. A setting that is no number has a 0 or 1 for each value."""
    for name in dict.fromkeys(name for run in runs for name in run):
        values = [run.get(name) for run in runs]
        known = [value for value in values if value is not None]
        if all(isinstance(value, numbers.Real) for value in known) and len(set(known)) > 1:
            yield name, np.array(values, float)
        else:
            texts = np.array([json.dumps(value, ensure_ascii=False, sort_keys=True) for value in values])
            kinds = sorted(set(texts.tolist()), key=lambda text: (text == "null", text))
            for text in kinds[:1] if len(kinds) == 2 else kinds:  # Of two, the second only mirrors the first.
                yield f"{name} = {text}", (texts == text).astype(float)


def branch_steps(run: Snapshot, numbers: np.ndarray) -> Floats:
    """The step from which each of a run's episodes branches, or NaN if the run is no branch."""
    if not (parent := run.description.get("parent")):
        return np.full(len(numbers), np.nan)
    return np.array([branch_step(parent, number) for number in numbers.tolist()], float)


def column_features(parts: Sequence[Part], count: int, columns: Sequence[str], until: int) -> dict[str, Floats]:
    """The values [count] of each feature, by the parts' places. They are NaN where an episode lacks one."""
    features: dict[str, Floats] = {}
    for column in columns:
        name, bracket, index = column.partition("[")
        # The observation of step N, and what the policy makes of it, are known after N steps. Its reward is not.
        rows = until + (name.partition(".")[0] not in _AFTER_THE_STEP)
        if not rows:
            raise Error(f"{name} is not known at the reset. Give until (--until), or name reset_info.")
        example, found = None, False
        for batch in batches_of(parts):
            example, stored = batch.example, batch.columns.find(name)
            agent = f"{example._agent}: " if example._agent else ""
            leaves = dict(decode.leaves(name, stored.node)) if stored else [name] * batch.columns.has(name)
            for leaf in leaves:
                for label, places, values in _leaf_features(batch, leaf, bracket + index, until, rows):
                    if agent + label not in features:
                        if (len(features) + 1) * count > _MAX_VALUES:
                            raise Error(f"there are over {_MAX_VALUES:,} values. Choose fewer episodes or columns.")
                        features[agent + label] = np.full(count, np.nan)
                    features[agent + label][places], found = values, True
        if example is not None and not found:
            example.read(name, 0, 1)  # If it is missing, this suggests similar names.
            raise Error(f"{column} holds no numbers of a fixed shape. Name other columns (--column), or none.")
    return features


def _leaf_features(batch: Batch, leaf: str, index: str, until: int, rows: int) -> Iterator[tuple[str, Any, Any]]:
    """Yield a feature's name, some places and its values there. `index` is "" for every number, or such as "[4]"."""
    counts, going_on = batch.columns.counts(leaf), batch.lengths > until  # An agent may have left by then.
    first = batch.columns.read(leaf, 0, 1) if going_on.any() else None
    if not isinstance(first, np.ndarray) or first.dtype.kind not in "biuf":
        return
    if first.size > _MAX_WIDTH:
        raise Error(
            f"{leaf} has {first.size:,} numbers a step, and the limit is {_MAX_WIDTH:,}. "
            "Name other columns (--column), or none for the settings alone."
        )
    labels = [f"{leaf}{list(position) if position else ''}" for position in np.ndindex(first.shape[1:])]
    starts, places = (np.cumsum(counts) - counts)[going_on], batch.places[going_on]
    offsets = np.arange(1 if leaf.partition(".")[0] == "reset_info" else rows)
    edges = np.flatnonzero(np.diff(starts * first.size // _VALUES_AT_ONCE)) + 1
    for at, own in zip(np.split(starts, edges), np.split(places, edges), strict=True):
        read = batch.columns.read(leaf, int(at[0]), int(at[-1]) + len(offsets))
        values = masked_to_nan(read[(at - at[0])[:, None] + offsets]).reshape(len(at), len(offsets), -1)  # [N, rows, F]
        forms = {"{}": values[:, 0]}
        if len(offsets) > 1:
            forms |= {"last({})": values[:, -1], "min({})": np.fmin.reduce(values, 1)}
            forms["max({})"] = np.fmax.reduce(values, 1)
        for position, label in enumerate(labels):
            if not index or label.replace(" ", "") == (leaf + index).replace(" ", ""):
                yield from ((form.format(label), own, table[:, position]) for form, table in forms.items())
