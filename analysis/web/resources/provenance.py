"""How a run was made, as lines of text."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import TypedDict

from ....schema.records import branch_step
from ....schema.runtime.terminal import printable
from ....schema.storage.catalog import Catalog
from ....schema.storage.snapshot import Snapshot

# The keys of a run's description that are listed first.
_MAIN_KEYS = ("env", "env_kwargs", "policy", "checkpoint", "checkpoint_sha256", "sweep", "checkpoint_step", "seed")
_MAX_LIST_ITEMS = 100


class Parent(TypedDict):
    """The episode that a run was branched from."""

    run: str | None  # Its run's name, or None if that is not in the database.
    runId: str | None  # None if the episode is not in the database.
    episode: int
    step: int | None  # None for a whole run that branches from several.


def parent_of(catalog: Catalog, run: Snapshot, episode: int | None = None) -> Parent | None:
    if (parent := run.description.get("parent")) is None:
        return None
    found = catalog.latest(parent["run_id"])
    return {
        "run": catalog.names[found.id] if found and found.exists else None,
        "runId": found.id if found and found.exists and parent["episode"] in found.numbers else None,
        "episode": parent["episode"],
        "step": parent["step"] if episode is None else branch_step(parent, episode),
    }


def provenance(run: Snapshot) -> list[tuple[str, str]]:
    """A key and a text for each setting, in display order. Empty values are left out."""
    description = run.description
    by_key: Mapping[str, object] = description
    shown: dict[str, object] = {
        "id": run.id,
        "created": f"{datetime.fromisoformat(description['created_at']):%Y-%m-%d %H:%M %Z}",
    }
    shown |= {key: by_key[key] for key in _MAIN_KEYS}
    shown["wrappers"] = [
        f"{wrapper['name']} {_text(wrapper['kwargs'] or '')}".strip() for wrapper in description["wrappers"]
    ]
    for agent, spaces in description["spaces"].items():
        for kind, space in spaces.items():
            assert isinstance(space, Mapping)
            shown[f"{agent} {kind} space".strip()] = space["text"]
    shown["planned_episodes"] = run.planned
    shown["interrupted"] = len(run.interrupted.rows) or None
    shown["tags"] = run.label["tags"]
    covered = {*shown, "created_at", "spaces", "name"}
    shown |= {key: value for key, value in by_key.items() if key not in covered}
    return [(printable(key), printable(_text(value))) for key, value in shown.items() if value not in (None, {}, [])]


def _text(value: object) -> str:
    """A JSON value on one line."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in value.items())
    if isinstance(value, list):
        more = f", and {len(value) - _MAX_LIST_ITEMS:,} more" if len(value) > _MAX_LIST_ITEMS else ""
        return ", ".join(map(_text, value[:_MAX_LIST_ITEMS])) + more
    return str(value)
