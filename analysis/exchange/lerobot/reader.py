"""Recognises a LeRobot dataset. The rest is imported only to open one, since Arrow and FFmpeg take time to load."""

import contextlib
from pathlib import Path

from ..findings import Findings
from ..source import SourceDataset

# Any one of these shows a dataset, even if the others were not downloaded.
_SIGNS = ("meta/info.json", "meta/episodes.jsonl", "meta/episodes", "data/chunk-000")


def recognises(path: Path) -> bool:
    """Accepts a dataset's folder, or its `meta/info.json`."""
    return path.match("meta/info.json") or (path.is_dir() and any((path / sign).exists() for sign in _SIGNS))


def search(folder: Path) -> list[Path]:
    return [info.parent.parent for above in ("*", "*/*") for info in folder.glob(f"{above}/meta/info.json")]


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    from .episodes import EpisodeReader

    reader = EpisodeReader(path if path.is_dir() else path.parent.parent, findings)
    opened.callback(reader.close)
    return reader.dataset()
