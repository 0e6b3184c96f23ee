"""What is known of a file without opening it again: its description and its rows."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .errors import Damaged, Error
from .layout import TRACK_ROW
from .shard import Shard, open_shard, ranges

KINDS = ("run", "episodes", "derived", "frames", "deletion")


class FileKey(NamedTuple):
    """A file as a listing shows it. A half-copied file has another key than the whole one."""

    run_id: str
    name: str
    size: int
    modified: int


class Summary(NamedTuple):
    """`tracks`, `agents` and `owners` (positions in `episodes`) cover named agents only."""

    path: Path
    key: FileKey
    description: dict[str, Any]
    episodes: np.ndarray
    tracks: np.ndarray
    agents: list[str]
    owners: np.ndarray

    def open(self) -> Shard:
        return open_shard(self.path, self.key)

    def checksum(self) -> int:
        crc = zlib.crc32(json.dumps([self.description, self.agents]).encode())
        for table in (self.episodes, self.tracks, self.owners):
            crc = zlib.crc32(table.tobytes(), crc)
        return crc


def summarise(path: Path, key: FileKey) -> Summary:
    shard = open_shard(path, key)
    description = shard.description
    if description.get("kind") not in KINDS:
        raise Error(f"{path} is of a kind that this rollbook does not know. Upgrade rollbook.")
    if description.get("run", {}).get("id") != key.run_id:
        raise Damaged(f"{path} belongs to another run than its folder names. Move it back.")
    episodes = shard.episodes
    tracks, agents, owners = np.empty(0, TRACK_ROW), [], np.empty(0, np.int64)
    if description["kind"] == "episodes":
        layouts = episodes["layout"].tolist()
        named = {layout: [agent for agent in shard.layout(layout).agents if agent] for layout in set(layouts)}
        if any(named.values()):
            counts = np.array([len(named[layout]) for layout in layouts])
            tracks = shard.tracks[ranges(episodes["first_track"], counts)]
            agents = [agent for layout in layouts for agent in named[layout]]
            owners = np.repeat(np.arange(len(episodes)), counts)
    return Summary(path, key, description, _canonical(episodes), _canonical(tracks), agents, owners)


def _canonical(table: np.ndarray) -> np.ndarray:
    """The table with one spelling of NaN: the one that comes back from a SQL NULL."""
    table = table.copy()
    for name in ("total_reward", "discounted_return"):
        table[name][np.isnan(table[name])] = np.nan
    return table
