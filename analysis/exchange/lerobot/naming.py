"""Chooses the feature of an exported dataset that each stored field becomes. An import reverses it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....schema.errors import Error
from ..fields import Field, Keys
from ..job import BAD_NAME, ExportJob, UniqueNames

# What LeRobot keeps its own books with. An import has them in `info`, and an export makes them anew.
COUNTERS = {"timestamp": "float32", **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")}
_FLAGS = (("info", "done"), ("info", "truncated"), ("info", "success"))
_STATE = "observation.state"


class Feature(NamedTuple):
    """Numbers are a row of all its fields' values. Text, and a camera, have one field."""

    fields: list[Field]
    names: list[str] | None

    @property
    def width(self) -> int:
        return sum(math.prod(field.shape) for field in self.fields)


def features_of(job: ExportJob, has_successes: bool, has_tasks: bool) -> dict[str, Feature]:
    """`has_successes` says whether every episode's success is known, and `has_tasks` whether `source_tasks` are."""
    stated = [run.description["labels"] for run in job.table.runs]
    labels: dict[str, Any] = {key: own for key, own in stated[0].items() if all(one.get(key) == own for one in stated)}
    features, taken, fields = {}, UniqueNames([*COUNTERS, "task"]), list(_held_fields(job, has_successes, has_tasks))
    # Policies take their state from one feature.
    state = [one for one in fields if one.column == "observation" and not (one.is_camera or one.text)]
    if state and not any(field.name == _STATE for field in state):
        names = [name for field in state for name in labels.get(field.name) or _value_names(field)]
        features[_STATE], fields = Feature(state, names), [field for field in fields if field not in state]
        taken.claim(_STATE)
        if [field.keys for field in state] != [("observation",)]:
            job.note(f"joins {', '.join(field.name for field in state)} as {_STATE}.")
    for field in fields:
        if (name := _name(job, field)) and "/" not in name and "\\" not in name and taken.claim(name):
            features[name] = Feature([field], labels.get(field.name))
        else:
            job.leave_out_field(field, BAD_NAME)
    for name, (own, given) in features.items():
        if any(len(field.shape) > 1 and not field.is_camera for field in own):
            job.note(f"flattens the rows of {name}.")
        if given and len(given) != features[name].width:
            features[name] = Feature(own, None)
    if not any(name.partition(".")[0] == "action" for name in features):
        raise Error(f"{job.format} needs actions that are a few real numbers or text, and these episodes have none.")
    return features


def _value_names(field: Field) -> list[str]:
    key, size = field.name.removeprefix("observation."), math.prod(field.shape)
    return [key] if size == 1 else [f"{key}_{i}" for i in range(size)]


def source_tasks(job: ExportJob) -> list[str]:
    """The tasks of an imported dataset by their numbers, if other columns refer to those and all the runs agree."""
    stated = [own.get("tasks") for own in job.constants.values()]
    tables = [
        dict(zip(own["index"], own["text"], strict=True)) if isinstance(own, dict) and "text" in own else {}
        for own in stated
    ]
    texts = [tables[0].get(index) for index in range(len(tables[0]))]
    is_usable = all(own == tables[0] for own in tables) and len(set(texts) - {None}) == len(texts)
    return list(map(str, texts)) if is_usable else []


def _held_fields(job: ExportJob, has_successes: bool, has_tasks: bool) -> Iterator[Field]:
    table, sources = job.table, [run.description.get("source", {}).get("format") for run in job.table.runs]
    skipped: list[Keys] = [("t",), ("terminated",), ("truncated",)]
    if set(sources) == {"lerobot"}:
        skipped += [("info", name) for name in COUNTERS]
    fields = [one for one in table.step_fields() if one.keys not in skipped and one.column != "next_observation"]
    fields = [one for one in fields if not (one.keys == ("info", "task") and one.text)]
    if table.has_final_observations():
        job.note("has no place for each episode's final observation.")
    for field in job.rectangular([*fields, *table.frames()]):
        if (field.wide and not field.is_camera) or not (field.is_real or field.text):
            job.leave_out(field.name, "neither a few real numbers nor an RGB picture")
        elif field.keys[:2] == ("info", "annotation") and sources[0] and not has_tasks:
            job.leave_out(field.name, "numbers of tasks, whose list is unknown or differs between the runs")
        elif field.keys == ("info", "success") and has_successes and job.is_flag(field):
            yield field  # The writer fills its gaps.
        elif table.absent(field).any():
            job.leave_out_field(field, "absent on some steps")
        elif math.prod(field.shape):
            yield field


def _name(job: ExportJob, field: Field) -> str | None:
    """Policies find their inputs by the prefixes `observation` and `action`, so nothing else may have them."""
    column, *keys = map(str, field.keys)
    if column in ("observation", "frame") and field.is_camera and not (keys and keys[0].startswith("image")):
        return ".".join(["observation.images", *(keys or ["frame" if column == "frame" else "main"])])
    if column in ("observation", "action"):
        return field.name
    if column == "reward" or (field.keys in _FLAGS and job.is_flag(field)):
        return f"next.{(column, *keys)[-1]}"
    name = field.name.removeprefix("info.")
    return None if name.startswith(("observation", "action", "next.")) else name
