"""Checks of the JSON that is read from a database, which may be damaged or come from another program.

Each raises ValueError, TypeError or LookupError, and its caller names the file.
"""

import re
from datetime import datetime
from types import UnionType
from typing import Any

from .layout import FILE_KINDS, MAX_DEPTH
from .records import FileDescription, RunLabel

# The keys of a run's description that readers rely on, with the types that each may have.
_RUN_KEY_TYPES: dict[str, type | UnionType] = {
    "id": str,
    "gamma": float | int,
    "labels": dict,
    **dict.fromkeys(("env", "policy", "sweep", "checkpoint"), str | None),
    **dict.fromkeys(("checkpoint_step", "seed", "planned_episodes"), int | None),
}


def _require(is_valid: object, what: str) -> None:
    if not is_valid:
        raise ValueError(f"it has no valid {what}")


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_list_of(value: object, *types: type) -> bool:
    return type(value) is list and set(map(type, value)) <= set(types)


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def check_label(label: Any) -> RunLabel:
    """Validate parsed JSON as a run's name and tags."""
    _require(isinstance(label["tags"], dict) and _depth(label["tags"]) <= MAX_DEPTH, "tags")
    str.encode(label["name"])  # Refuses what is not text, and a lone surrogate, which JSON allows.
    return {"name": label["name"], "tags": label["tags"]}


def check_description(description: Any) -> FileDescription:
    """Validate parsed JSON as a file's description."""
    _check_run(description["run"])
    _check_policy_facts(description.get("policy_facts", {}))
    _require((kind := description["kind"]) in FILE_KINDS, "kind")
    _require(isinstance(description.get("name"), str) == (kind in ("derived", "replacement")), "name")
    _require(isinstance(description.get("asset"), str) == (kind == "asset"), "asset")
    _require("version" not in description or re.fullmatch("[0-9]{10}-[0-9a-f]+", description["version"]), "version")
    _require(kind != "replacement" or _is_list_of(description["replaces"], str), "list of what it replaces")
    _require(("notes" in description) + ("entries" in description) == (kind == "notes"), "notes")
    if "entries" in description:
        _check_entries(description["entries"])
    for note in description.get("notes", ()):
        _check_note(note)
    if "closing" in description:
        _check_closing(description["closing"])
    return description


def _check_run(run: Any) -> None:
    check_label(run)
    datetime.fromisoformat(run["created_at"])
    for key, types in _RUN_KEY_TYPES.items():
        _require(isinstance(run[key], types) and (type(run[key]) is not int or -(2**63) <= run[key] < 2**64), key)
    # A hash stands for the seeds and the reset options in all files but the run's own.
    _require(isinstance(run.get("seeds"), str | None) or _is_list_of(run["seeds"], int), "seeds")
    _require(isinstance(run.get("reset_options"), dict | list | str | None), "reset_options")
    _require("parts" not in run or (run["parts"] and _is_list_of(run["parts"], str)), "parts")
    _require(isinstance(run.get("policy_options", {}), dict), "policy_options")
    _check_policy_facts(run.get("policy_facts", {}))
    if (parent := run.get("parent")) is not None:
        steps = [*parent["steps"], parent["repeats"] - 1] if parent["step"] is None else [parent["step"]]
        _require(isinstance(parent["run_id"], str) and all(map(_is_count, (parent["episode"], *steps))), "parent")


def _check_policy_facts(facts: Any) -> None:
    for policy in dict.values(facts):
        _require(isinstance(policy, dict), "policy_facts")
        numbers = [policy.get("gamma", 0), policy.get("reward_scale", 0), *policy.get("action_table", ())]
        _require(_is_list_of(numbers, int, float), "policy_facts")


def _check_entries(summary: Any) -> None:
    for name, types in dict.items(summary["types"]):
        _require(re.fullmatch(r"\w+", name) and {*types} <= {1, 2, 3, 4}, "entries")
    _require(_is_count(summary["count"]) and _is_count(summary["stamp"]) and summary["stamp"] < 2**58, "entries")


def _check_note(note: Any) -> None:
    bytes.fromhex(note["digest"])
    _require(_is_count(note["episode"]) and (note["step"] is None or _is_count(note["step"])), "notes")
    _require(note["text"] is None or str.encode(note["text"]), "notes")  # Encoding refuses a lone surrogate.
    _require(datetime.fromisoformat(note["created_at"]).tzinfo, "notes")


def _check_closing(closing: Any) -> None:
    check_label({"name": closing["name"], "tags": {}})
    if "at" in closing:
        for moment in (closing["at"], max(closing["parts"]), *closing["parts"]):
            datetime.fromisoformat(moment)
    counts = [closing.get("number", 0), *(number for first, last in closing["episodes"] for number in (first, last))]
    _require(("at" in closing) == ("parts" in closing) and all(map(_is_count, counts)), "closing")
