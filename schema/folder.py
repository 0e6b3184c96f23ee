"""The folder that is a database: where each file lives, and how it is created."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from .errors import Damaged, Error
from .files import random_id, replacing, sync_folder, writing
from .layout import FORMAT

MARKER = "rollbook.json"
LABEL = "run.json"

# What a file browser or a version control system leaves in a folder that its owner thinks is empty.
_CLUTTER = frozenset({"Thumbs.db", "desktop.ini", "lost+found"})

# The name of each run that this process has seen, by database, so that checking a new name reads no
# file twice. A stale entry can at worst let two runs share a name, which readers tell apart.
_names_seen: dict[Path, dict[str, str]] = {}


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version < 1:
        raise Damaged(f"{path} states no valid format version.")
    if version > FORMAT:
        raise Error(f"{path} is in format {version}, and this rollbook reads up to {FORMAT}. Upgrade rollbook.")


class Folder:
    """`runs/` is the truth. The index and the cache, under `scratch`, can be deleted."""

    def __init__(self, path: str | os.PathLike[str], read_only: bool = False) -> None:
        if "://" in os.fspath(path):
            raise Error(f"{os.fspath(path)!r} is a URL. A database is a folder: copy it here first.")
        self.path = Path(path).expanduser().resolve()
        self.runs = self.path / "runs"
        self.read_only = read_only

    def exists(self) -> bool:
        """Whether a database is here. A path that holds something else is an error."""
        marker = self.path / MARKER
        try:
            others = [name for name in os.listdir(self.path) if name[0] != "." and name not in _CLUTTER]
            if MARKER in others:
                check_format(json.loads(marker.read_bytes())["format"], marker)
                return True
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            raise Error(f"{self.path} is not a rollbook database: it is a file, or lies under one.") from None
        except OSError as error:
            raise Error(f"cannot read {self.path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError):
            raise Damaged(f'{marker} is damaged. It should hold {{"format": {FORMAT}}}.') from None
        if self.runs.is_dir() and any(self.runs.glob(f"*/{LABEL}")):  # Only `runs/` was copied.
            return True
        if others and not marker.exists():
            raise Error(
                f"{self.path} is not a rollbook database: it holds other files and no {MARKER}. "
                "Name a database, or a new or empty folder to record into."
            )
        return marker.exists()

    def require(self) -> None:
        if not self.exists():
            raise Error(f"there is no rollbook database at {self.path}. Check the path, or record into it first.")

    def check_writable(self) -> None:
        if self.read_only:
            raise Error(f"{self.path} was opened with read_only=True, so nothing can be written to it.")
        self.exists()
        nearest = next(folder for folder in (self.runs, *self.runs.parents) if folder.exists())
        if not os.access(nearest, os.W_OK):
            raise Error(f"cannot write to {self.path}: no permission to write in {nearest}.")

    @functools.cached_property
    def scratch(self) -> Path:
        """Where the index and the cache live."""
        return self.path if not self.read_only and os.access(self.path, os.W_OK) else self.user_cache()

    def user_cache(self) -> Path:
        import platformdirs

        key = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:24]
        return platformdirs.user_cache_path("rollbook") / key

    def run_ids(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.runs) if name[0] != "."]
        except FileNotFoundError:
            return []

    def label(self, run_id: str) -> dict[str, Any] | None:
        """A run's name and tags, or None if its run.json has not arrived yet."""
        path = self.runs / run_id / LABEL
        try:
            label = json.loads(path.read_bytes())
            if isinstance(label["name"], str) and isinstance(label["tags"], dict):
                return {"name": label["name"], "tags": label["tags"]}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError):
            pass
        raise Damaged(f"{path} is damaged, so the run shows the name and tags that it was recorded with.")

    def runs_named(self, name: str) -> list[str]:
        def name_of(run_id: str) -> str:
            with contextlib.suppress(Damaged):
                return (self.label(run_id) or {}).get("name", "")
            return ""

        seen = _names_seen.setdefault(self.path, {})
        for run_id in set(self.run_ids()).difference(seen):
            if found := name_of(run_id):
                seen[run_id] = found
        return [run_id for run_id, known in list(seen.items()) if known == name and name_of(run_id) == name]

    def create_run(self, run_id: str) -> Path:
        self.check_writable()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if not (self.path / MARKER).exists():
                _write_json(self.path / MARKER, {"format": FORMAT})
            (self.runs / run_id).mkdir(parents=True, exist_ok=True)
            sync_folder(self.runs)
        return self.runs / run_id

    def write_label(self, run_id: str, name: str, tags: dict[str, Any]) -> None:
        with writing(self.path):
            _write_json(self.runs / run_id / LABEL, {"name": name, "tags": tags})

    def publish(self, run_id: str, kind: str, write: Callable[[BinaryIO], None]) -> None:
        """Add a write-once file to a run."""
        path = self.runs / run_id / f"{kind}-{random_id()[:16]}.h5"
        with writing(self.path), replacing(path, durable=True) as temporary, temporary.open("w+b") as file:
            write(file)

    def discard_run(self, run_id: str) -> None:
        """Remove a run that failed before it stored a step, so that its name is free again."""
        shutil.rmtree(self.runs / run_id, ignore_errors=True)


def _write_json(path: Path, value: Any) -> None:
    with replacing(path, durable=True) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
