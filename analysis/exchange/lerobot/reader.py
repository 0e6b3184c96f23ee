"""Recognises a LeRobot dataset. The rest is imported only to open one, since Arrow and FFmpeg take time to load."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..formats import Reader
from ..source import SourceDataset

# Any one of these shows a dataset, even if the others were not downloaded.
_SIGNS = ("meta/info.json", "meta/episodes.jsonl", "meta/episodes", "data/chunk-000")


class LeRobotReader(Reader):
    """Accepts a dataset's folder, or its `meta/info.json`."""

    def recognises(self, path: Path) -> bool:
        return path.match("meta/info.json") or (path.is_dir() and any((path / sign).exists() for sign in _SIGNS))

    def search(self, folder: Path) -> list[Path]:
        return [info.parent.parent for above in ("*", "*/*") for info in folder.glob(f"{above}/meta/info.json")]

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[SourceDataset]:
        from .episodes import EpisodeReader

        with contextlib.closing(EpisodeReader(path if path.is_dir() else path.parent.parent)) as reader:
            yield reader.dataset()
