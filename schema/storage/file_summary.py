"""The metadata of one HDF5 file: all that is needed to list and select its episodes without opening it again."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import Damaged, Error
from ..layout import FILE_KINDS, TRACK_ROW
from ..read.forms import layout_forms
from ..read.shard import Shard, open_shard, ranges
from ..records import FileDescription, FileKind
from ..validation import check_description
from .windows import open_shared, when_readable


class FileKey(NamedTuple):
    """Identifies one version of one file of a run. A half-copied file has another key than the finished copy."""

    run_id: str
    name: str
    size: int
    version: int


class FileSummary(NamedTuple):
    """A file's description, and its tables of episodes and of agents' tracks."""

    path: Path | str
    key: FileKey
    description: FileDescription
    episodes: np.ndarray  # Of EPISODE_ROW.
    # These three have an item for each named agent in each episode, so they are empty in single-agent runs.
    tracks: np.ndarray  # Of TRACK_ROW.
    agents: list[str]
    owners: np.ndarray  # The position in `episodes` that the track belongs to.
    forms: bytes  # A line for each layout that has steps, as `layout_forms` gives it. It is empty if that fails.

    @property
    def kind(self) -> FileKind:
        return self.description["kind"]

    def open(self) -> Shard:
        return open_shard(self.path, self.key.size, self.key.version, _hdf5_source)


def _hdf5_source(path: Path | str, size: int) -> object:
    """What h5py opens for a file. HDF5 reads a path fastest, but on Windows it would then block compact and delete."""
    if isinstance(path, Path):
        return when_readable(open_shared, path) if sys.platform == "win32" else path
    from .s3 import RemoteFile  # Imported late, since a local database has no use for it.

    return RemoteFile(path, size)


def summarise(path: Path | str, key: FileKey) -> FileSummary:
    """Open a file, validate its metadata, and return it."""
    shard = open_shard(path, key.size, key.version, _hdf5_source)
    description = shard.description
    if description.get("kind") not in FILE_KINDS:
        raise Error(f"{path} is of a kind that this rollbook does not know. Upgrade rollbook.")
    with shard.checked:
        check_description(description)
        if description["run"]["id"] != key.run_id:
            raise Damaged(f"{path} belongs to another run than its folder names. Move it back.")
        episodes = shard.episodes
        tracks, agents, owners = np.empty(0, TRACK_ROW), [], np.empty(0, np.int64)
        if description["kind"] == "episodes":
            layouts = episodes["layout"].tolist()
            named = {layout: [agent for agent in shard.layout(layout).agents if agent] for layout in set(layouts)}
            if any(named.values()):
                counts = np.array([len(named[layout]) for layout in layouts])
                if counts.sum() > len(shard.tracks):
                    raise ValueError("it has more agents than tracks")
                tracks = shard.tracks[ranges(episodes["first_track"], counts)]
                agents = [agent for layout in layouts for agent in named[layout]]
                owners = np.repeat(np.arange(len(episodes)), counts)
        forms = {}
        for layout in np.unique(episodes["layout"]).tolist() if description["kind"] in ("episodes", "derived") else ():
            shard.layout(layout)
            with contextlib.suppress(Damaged):  # The file's other columns can still be read.
                forms[layout] = layout_forms(shard, layout)
            forms.setdefault(layout, b"")
    lines = b"\n".join(forms.get(layout, b"") for layout in range(max(forms, default=-1) + 1))
    return FileSummary(path, key, description, episodes, tracks, agents, owners, lines)
