"""What the writer's thread does: it takes the log's blocks, assembles the episodes that end, and publishes shards.

To publish a file is to put it into the database, complete, in one atomic step.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import Error, suggest
from ..records import FileDescription
from ..storage.files import writing
from ..storage.folder import DatabaseFolder
from .assemble import ENDED, Ended, Settings, assemble
from .constants import constants_file
from .layouts import Plan
from .log import Block
from .scratch import Scratch
from .shard import SHARD_BYTES, ShardWriter
from .spill import Spill, tables_of
from .vector_log import VectorLog

MAX_HELD_BYTES = 256 << 20  # What may wait in memory while the disk takes nothing.
_PIECES_AT_ONCE = 1 << 18


class Pipeline:
    """Only one thread at a time may use it. Others may read its counts and its `failure`.

    `failure` says why shards cannot be published, or why too much is in memory. Nothing is lost by that.
    """

    def __init__(
        self, folder: DatabaseFolder, description: FileDescription, settings: Settings, warn: Callable[[str], None]
    ) -> None:
        self.finished = self.interrupted = 0
        self.total_reward = 0.0
        self.failure: Error | None = None
        self.vector: VectorLog | None = None
        self._folder, self._description, self._settings, self._warn = folder, description, settings, warn
        self._spill = Spill(folder.workspace())
        self._shard = ShardWriter(folder.workspace())
        self._unpublished: list[ShardWriter] = []
        self._assets: dict[str, ShardWriter] = {}  # These are published before any shard, which may need them.
        self._publish_error: Error | None = None
        self._largest_block = 0
        self._ended: collections.deque[Ended] = collections.deque()
        self._assembly: Iterator[tuple[int, list[tuple[Plan, np.ndarray]]]] | None = None
        # A branch has its parent's labels, though its policy may have other outputs.
        has_own_labels = description["kind"] == "episodes" and "parent" not in description["run"]
        self._unchecked_labels = list(description["run"]["labels"]) if has_own_labels else []

    @property
    def is_busy(self) -> bool:
        return bool(self._ended or self._assembly)

    @property
    def holds_too_much(self) -> bool:
        return sum(scratch.in_memory for scratch in self._scratches() if scratch.error) > MAX_HELD_BYTES

    def add(self, block: Block) -> None:
        """Take a block, and assemble twice its size. So a burst of endings neither stalls the loop nor piles up."""
        for wait in block.arrivals:
            wait()
        tables = list(tables_of(batch for batch in block.batches if batch.owners is not None))
        ended = np.array([row for row, _ in block.ended], ENDED)
        if of_vector := [batch for batch in block.batches if batch.owners is None]:
            assert self.vector is not None
            routed, more = self.vector.route(of_vector)
            tables, ended = tables + routed, np.concatenate([ended, more])
            del routed
        block.batches.clear()
        self._largest_block = max(self._largest_block, block.size)
        self._spill.add(tables)
        del tables, of_vector
        if len(ended):
            self._ended.append(Ended(ended, {row[0]: endings for row, endings in block.ended if endings is not None}))
        self.work(2 * block.size)
        self._tidy()

    def work(self, size: float) -> None:
        """Assemble about this many bytes of the episodes that have ended."""
        while size > 0 and self.is_busy:
            if self.vector is not None:  # Where rows come this fast, a shard is better not written twice.
                self._shard.scratch.memory = max(self._shard.scratch.memory, min(12 * self._largest_block, SHARD_BYTES))
            if self._assembly is None:
                rows, endings = self._ended.popleft()
                most = _PIECES_AT_ONCE // max(1, len(self._spill.segments)) + 1
                if len(rows) > most:
                    self._ended.appendleft(Ended(rows[most:], endings))
                self._assembly = assemble(Ended(rows[:most], endings), self._spill, lambda: self._shard, self._settings)
            if (step := next(self._assembly, None)) is None:
                self._assembly = None
                continue
            size -= step[0]
            for plan, episodes in step[1]:
                self._count(plan, episodes)
            if step[1] and self._shard.is_full:
                self._close_shard()
                self.retry()

    def publish(self, even_if_empty: bool = False) -> None:
        """Publish every episode that has ended."""
        self.work(np.inf)
        self.retry()
        if (len(self._shard) or even_if_empty) and not self._unpublished:
            self._close_shard()
            self.retry()

    def add_asset(self, key: str, contents: Mapping[str, Any]) -> None:
        self._assets[key] = constants_file(contents)
        self.retry()

    def retry(self) -> None:
        """Publish the shards that wait, in order."""
        self._publish_error = None
        try:
            for key, asset in list(self._assets.items()):
                description: FileDescription = {"kind": "asset", "run": self._description["run"], "asset": key}
                write = functools.partial(asset.write, description=description)
                self._folder.publish_asset(description["run"], key, write)
                del self._assets[key]
            while self._unpublished:
                write = functools.partial(self._unpublished[0].write, description=self._description)
                self._folder.publish(self._description["run"]["id"], self._description["kind"], write)
                del self._unpublished[0]
        except Error as error:
            self._publish_error = error
        self._tidy()

    def release(self) -> None:
        """Free the temporary files of episodes that will never end."""
        self._spill, self._assembly = Spill(None), None
        self._ended.clear()

    def _close_shard(self) -> None:
        self._unpublished.append(self._shard)
        self._shard = ShardWriter(self._folder.workspace())

    def _scratches(self) -> list[Scratch]:
        shards = *self._unpublished, self._shard
        return [self._spill.scratch, self._spill.wide.waiting, *(shard.scratch for shard in shards)]

    def _tidy(self) -> None:
        for scratch in (scratches := self._scratches()):
            scratch.tidy()
        errors = [scratch.error for scratch in scratches if scratch.error is not None]
        try:
            if errors and self.holds_too_much:
                with writing(self._folder.path):
                    raise errors[0]
            self.failure = self._publish_error
        except Error as error:
            self.failure = error

    def _count(self, plan: Plan, episodes: np.ndarray) -> None:
        finished = episodes["interrupted"] == 0
        self.total_reward += sum(episodes["total_reward"][finished].tolist())
        self.finished += int(finished.sum())
        self.interrupted += int((~finished).sum())
        while finished.any() and self._unchecked_labels:
            column, names = self._unchecked_labels.pop(0), [name for own in plan.layout.agents.values() for name in own]
            if column.partition(".")[0] not in [*names, "derived"]:
                self._warn(f"labels names {column!r}, which is not recorded. {suggest(column, names, 'columns')}")
