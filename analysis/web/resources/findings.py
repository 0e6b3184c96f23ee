"""The viewer's columns beyond those of `episodes`: success, each annotation, and an episode's notes."""

import functools
from collections.abc import Sequence
from typing import Literal, TypedDict

import pyarrow.compute as pc

from ....schema.errors import Damaged, Error
from ....schema.storage.notes import NOTE
from ....schema.storage.snapshot import Snapshot
from ...sql.annotations import annotation_column, annotation_names
from ...sql.outcomes import joined_with
from ...sql.types import quoted

_MAX_LABELS = 30
_KINDS: dict[str, Literal["bool", "number", "text"]] = {
    "bool": "bool",
    "int64": "number",
    "float64": "number",
    "text": "text",
}
_NOTES = "SELECT run_id, episode, string_agg(text, ' · ' ORDER BY step NULLS FIRST) AS notes FROM notes GROUP BY ALL"

Measured = tuple[str, str]  # The SQL of `measured_episodes`, and the measure.


class Finding(TypedDict):
    name: str
    kind: Literal["bool", "number", "text"]
    labels: list[str]  # The values to offer as filters: the commonest texts, or true and false.


@functools.lru_cache(1)
def findings_of(*runs: Snapshot) -> list[Finding]:
    """An annotation of several types is left to the SQL page, as are all if a file of them is damaged."""
    found: dict[str, Finding] = {}
    if any(b'success"' in file.forms for run in runs for file in run.files if file.kind == "episodes"):
        found["success"] = {"name": "success", "kind": "bool", "labels": ["true", "false"]}
    try:
        for name in sorted(annotation_names(runs), key=lambda name: name != "success"):
            type_, values = annotation_column(runs, name)
            labels = ["true", "false"] if type_.kind == "bool" else []
            if type_.kind == "text":
                counts = pc.value_counts(values.drop_null()).sort("descending", by="counts")
                labels = sorted(filter(None, counts.field("values")[:_MAX_LABELS].to_pylist()))
            if type_.kind in _KINDS:
                found[name] = {"name": name, "kind": _KINDS[type_.kind], "labels": labels}
        if any(len(run.notes.counted(NOTE).episode) for run in runs if NOTE in run.notes.types):
            found["notes"] = {"name": "notes", "kind": "text", "labels": []}
    except Damaged:
        return []
    return list(found.values())


def text_of(value: object) -> str:
    """As SQL casts it. Pages get text, since an integer may be too large for a JavaScript number."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def episodes_with(columns: Sequence[str]) -> str:
    """SQL for the table `episodes` with these outcomes, annotations, settings or notes."""
    table = joined_with("episodes", [name for name in columns if name != "notes"])
    return f"(FROM {table} LEFT JOIN ({_NOTES}) USING (run_id, episode))" if "notes" in columns else table


def measures_of(findings: Sequence[Finding]) -> list[str]:
    """What the overview can show in place of the return. `kind=crash` is the share of that label, and so is `notes`."""
    texts = [one for one in findings if one["kind"] == "text"]
    shares = [f"{one['name']}={label}" for one in texts for label in one["labels"]]
    return [one["name"] for one in findings if one not in texts or one["name"] == "notes"] + shares


def measured_episodes(runs: Sequence[Snapshot], measure: str) -> str:
    """SQL for a table of episodes that has one of `measures_of` as a column of that name."""
    if measure not in measures_of(findings_of(*runs)):
        raise Error(f"no episode has a value of {measure!r:.80} to show.")
    name, is_share, label = measure.partition("=")
    if name == "notes":
        return f"(SELECT * REPLACE (notes IS NOT NULL AS notes) FROM {episodes_with([name])})"
    column, text = quoted(name), label.replace("'", "''")
    share = f", {column} = '{text}' AS {quoted(measure)}" if is_share else ""
    return f"(SELECT *{share} FROM outcomes WHERE {column} IS NOT NULL)"
