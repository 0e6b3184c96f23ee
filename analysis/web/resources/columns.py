"""Decides which of one agent's columns the player charts, in what order, and which start expanded."""

from typing import Any, TypedDict

import numpy as np

from ....schema.episode import Episode
from ....schema.layout import is_wide
from ....schema.runtime.terminal import printable
from ...episode_data import series
from .charts import Chart, NumberChart, ReturnChart, TextChart
from .encoding import key_of
from .joints import JointChart

_MAX_EXPANDED = 6
_POLICY_DETAILS = ("std", "log_prob", "choice", "action", "action_mask")
_COLLAPSED = (*_POLICY_DETAILS, "reward_vector", "plan", "plan_seconds", "observation", "info")
_COLLAPSED_RANK = 6  # Charts of this rank and above start collapsed.

FirstRows = dict[str, Any]  # What `Episode.read` gives for the first row of each column, by dotted name.


class ChartHeader(TypedDict):
    """What the player knows of a chart before it loads any of its values."""

    key: str
    name: str
    about: str  # A caption, such as the dtype and shape.
    open: bool  # Whether it starts expanded.
    scalar: bool  # Whether it has one value a step, which is shown even while it is collapsed.


def first_rows(track: Episode) -> FirstRows:
    """The first row of each column, with dicts and tuples split into their fields. It shows the type and shape."""
    names = dict.fromkeys(name for name, _ in track._open().leaves() if name not in ("t", "frame"))
    return {name: track.read(name, 0, 1) for name in names}


def is_numeric(rows: object) -> bool:
    return isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf" and rows.itemsize <= 8 and rows.size > 0


def is_narrow(rows: Any) -> bool:
    """Whether a column has few enough values per step to be charted."""
    return not is_wide(getattr(rows[0], "shape", ()))


def charts(track: Episode, firsts: FirstRows) -> list[tuple[ChartHeader, Chart]]:
    """The charts of one agent, in display order. None of their values is read yet."""
    decision = next((name for name in series.DECISION_COLUMNS if name in firsts), None)
    ranks = {name: _rank(name, firsts, decision) for name, rows in firsts.items() if is_narrow(rows)}
    found: list[tuple[ChartHeader, Chart]] = []

    def add(chart: Chart, name: str, about: str, expanded: bool, scalar: bool) -> None:
        key = key_of(track.agents[0], type(chart).__name__, name)
        found.append(({"key": key, "name": printable(name), "about": about, "open": expanded, "scalar": scalar}, chart))

    if "action" in ranks and (joints := JointChart(track, firsts)).about:
        add(joints, "action by joint", joints.about, True, False)
    for name in sorted(ranks, key=lambda name: ranks[name]):
        first, expanded = firsts[name], ranks[name] < _COLLAPSED_RANK and len(found) < _MAX_EXPANDED
        if is_numeric(first):
            about = f"{first.dtype.name} {first.shape[1:] or ''}".strip()
            add(NumberChart(track, name), name, about, expanded, first.size == 1)
        else:
            add(TextChart(track, name), name, "", expanded, True)
        if name == "reward":
            add(ReturnChart(track, name), "return so far", "the rewards before this step, summed", True, True)
    return found


def _rank(name: str, firsts: FirstRows, decision: str | None) -> int:
    """A column's place in the display order. `decision` names the column that shows the policy's decision, if any."""
    meaning = series.root_name(name)
    if name == decision:
        return 0
    if meaning == "probs":
        return 1
    if name == "action" and decision is None:
        return 5
    if meaning in _COLLAPSED:
        return _COLLAPSED_RANK + _COLLAPSED.index(meaning)
    if meaning == "logits" and name.removesuffix("logits") + "probs" in firsts:
        return _COLLAPSED_RANK
    if name == "reward":
        return 3
    if name == "value":
        return 4
    if decision is None and is_numeric(firsts[name]) and firsts[name].size > 1:
        return 2  # A vector under another name may be the decision.
    return 5
