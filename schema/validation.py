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


def check_label(label: Any) -> RunLabel:
    """Validate parsed JSON as a run's name and tags."""

    def depth(value: object) -> int:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return 1 + max(map(depth, items), default=0)

    if not isinstance(label["name"], str) or not isinstance(label["tags"], dict) or depth(label["tags"]) > MAX_DEPTH:
        raise ValueError("its name or tags are not valid")
    # Encoding refuses a name with a lone surrogate, which JSON allows.
    return {"name": label["name"].encode().decode(), "tags": label["tags"]}


def check_description(description: Any) -> FileDescription:
    """Validate parsed JSON as a file's description."""
    run = description["run"]
    check_label(run)
    datetime.fromisoformat(run["created_at"])
    for key, types in _RUN_KEY_TYPES.items():
        if not isinstance(run[key], types) or (type(run[key]) is int and not -(2**63) <= run[key] < 2**64):
            raise ValueError(f"its {key} is not valid")
    _check_format_2_keys(run)
    if "parts" in run and not (type(run["parts"]) is list and set(map(type, run["parts"])) == {str}):
        raise ValueError("its parts are not valid")
    if not isinstance(run.get("policy_options", {}), dict):
        raise ValueError("its policy_options are not valid")
    for facts in (run.get("policy_facts", {}), description.get("policy_facts", {})):
        _check_policy_facts(facts)
    has_name = isinstance(description.get("name"), str)
    if description["kind"] not in FILE_KINDS or has_name != (description["kind"] in ("derived", "replacement")):
        raise ValueError("its kind or name is not valid")
    if isinstance(description.get("asset"), str) != (description["kind"] == "asset"):
        raise ValueError("its asset is not valid")
    if not re.fullmatch("[0-9]{10}-[0-9a-f]+", description.get("version", "0000000000-0")):
        raise ValueError("its version is not valid")
    replaces = description.get("replaces")
    if description["kind"] == "replacement" and not (type(replaces) is list and set(map(type, replaces)) <= {str}):
        raise ValueError("what it replaces is not valid")
    if ("notes" in description) + ("entries" in description) != (description["kind"] == "notes"):
        raise ValueError("its notes are not valid")
    if "entries" in description:
        _check_entries(description["entries"])
    for note in description.get("notes", ()):
        _check_note(note)
    if "closing" in description:
        _check_closing(description["closing"])
    return description


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _check_format_2_keys(run: Any) -> None:
    """Text stands for the seeds and the reset options in all files but the run's own."""
    seeds, parent = run.get("seeds"), run.get("parent")
    if not isinstance(seeds, str | None) and not (type(seeds) is list and set(map(type, seeds)) <= {int}):
        raise ValueError("its seeds are not valid")
    if not isinstance(run.get("reset_options"), dict | list | str | None):
        raise ValueError("its reset_options are not valid")
    if parent is not None:
        steps = [*parent["steps"], parent["repeats"] - 1] if parent["step"] is None else [parent["step"]]
        if not (isinstance(parent["run_id"], str) and all(map(_is_count, (parent["episode"], *steps)))):
            raise ValueError("its parent is not valid")


def _check_policy_facts(facts: object) -> None:
    if not isinstance(facts, dict) or not all(isinstance(policy, dict) for policy in facts.values()):
        raise ValueError("its policy_facts are not valid")
    for policy in facts.values():
        numbers = (policy.get("gamma", 0), policy.get("reward_scale", 0), *policy.get("action_table", ()))
        if not all(type(number) in (int, float) for number in numbers):
            raise ValueError("its policy_facts are not valid")


def _check_entries(summary: Any) -> None:
    names = all(re.fullmatch(r"\w+", name) and {*types} <= {1, 2, 3, 4} for name, types in dict.items(summary["types"]))
    if not (names and _is_count(summary["count"]) and _is_count(summary["stamp"]) and summary["stamp"] < 2**58):
        raise ValueError("its entries are not valid")


def _check_note(note: Any) -> None:
    bytes.fromhex(note["digest"])
    if (
        not _is_count(note["episode"])
        or not (note["step"] is None or _is_count(note["step"]))
        or not (note["text"] is None or str.encode(note["text"]))  # Encoding refuses a lone surrogate.
        or datetime.fromisoformat(note["created_at"]).tzinfo is None
    ):
        raise ValueError("its notes are not valid")


def _check_closing(closing: Any) -> None:
    check_label({"name": closing["name"], "tags": {}})
    if "at" in closing:
        for moment in (closing["at"], max(closing["parts"]), *closing["parts"]):
            datetime.fromisoformat(moment)
    counts = [closing.get("number", 0), *(number for first, last in closing["episodes"] for number in (first, last))]
    if ("at" in closing) != ("parts" in closing) or not all(map(_is_count, counts)):
        raise ValueError("its closing is not valid")
