"""Takes episodes as they end, and publishes them in shards. It never needs the index.

To publish a file is to put it into the database, complete, in one atomic step.
"""

import atexit
import contextlib
import functools
import os
import threading
from typing import Protocol

from ..arguments import positive_number
from ..errors import Error, suggest
from ..records import FileDescription, RunDescription
from ..runtime.signals import SignalGuard
from ..storage.files import writing
from ..storage.folder import DatabaseFolder
from .buffer.plain_episodes import PlainEpisodes
from .context import WriteContext
from .episode_arrays import AgentNodes
from .episode_buffer import EpisodeBuffer, EpisodeRecord
from .shard_writer import ShardBatch, ShardWriter
from .spill_file import SpillFile

SHARD_BYTES = 64 << 20
_PLAIN_BYTES = 1 << 19  # Episodes of plain rows are cut together once they take this much.


class EpisodeSource(Protocol):
    """Holds steps that the writer has not been given yet."""

    def cut(self) -> None:
        """Pass every episode that has ended to the writer."""

    def interrupt(self) -> None:
        """End every open episode as interrupted."""

    def progress(self) -> tuple[int, int, float]:
        """The finished episodes, the steps and the finished episodes' rewards that it holds."""


class RunFileWriter:
    """Writes files of one kind (episodes, frames or derived columns) into a run's folder.

    A file is published when it is full, `flush_every` seconds after its first episode, and on `close`. If that fails,
    its episodes are kept, and `retry_failed_flush` raises at a point where the caller has nothing half added.
    """

    def __init__(self, folder: DatabaseFolder, description: FileDescription, flush_every: float) -> None:
        self.run: RunDescription = description["run"]
        self.guard = SignalGuard()
        self.spill_file = SpillFile(folder.workspace())
        self.write_context = WriteContext(self.spill_file)
        self.closed = False
        self.finished = self.interrupted = self.steps = 0
        self.total_reward = 0.0
        self._folder = folder
        self._description = description
        self._flush_every = min(positive_number("flush_every", flush_every), threading.TIMEOUT_MAX)
        self._shard = ShardWriter(self.spill_file)
        self._plain = PlainEpisodes(self.run["gamma"])
        self._unpublished: list[ShardWriter] = []
        self._sources: list[EpisodeSource] = []
        self._add_lock = threading.Lock()
        self._publish_lock = threading.Lock()
        self._timer_lock = threading.Lock()
        self._closing = False  # No more timers start.
        # A branch has its parent's labels, though its policy may have other outputs.
        has_own_labels = description["kind"] == "episodes" and "parent" not in self.run
        self._unchecked_labels = list(self.run["labels"]) if has_own_labels else []
        self._timer: threading.Timer | None = None
        self._flush_failed = False
        self._owner_pid = os.getpid()
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        """Whether this process may still add episodes. A forked child may not."""
        return not self.closed and os.getpid() == self._owner_pid

    def attach(self, source: EpisodeSource) -> None:
        """Have `source` cut before each flush, and interrupted on closing."""
        self._sources.append(source)

    def progress(self) -> tuple[int, int, float]:
        """The finished episodes, the steps and the sum of the returns so far. Any thread may ask."""
        while True:
            before = self.steps
            held = [source.progress() for source in self._sources]
            counted = self.finished, self.steps, self.total_reward
            if counted[1] == before or not held:  # Otherwise a cut came between, and some would count twice.
                episodes, steps, rewards = zip(counted, *held, strict=True)
                return sum(episodes), sum(steps), sum(rewards)

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Turns an OSError into an `Error` that names the database."""
        return writing(self._folder.path)

    def check_open(self) -> None:
        """Raise unless episodes added now would be published."""
        if self.closed:
            raise Error(f"the run {self.run['name']!r} is closed, and takes no more episodes.")
        if os.getpid() != self._owner_pid:
            raise Error(
                f"the run {self.run['name']!r} is being written by the process that this one was forked from, so "
                "episodes added here would be lost. Call db.writer or db.wrap in each process, after the fork."
            )

    def add(self, buffer: EpisodeBuffer, interrupted: bool = False) -> None:
        """Take an episode, and then raise if publishing fails."""
        self.take(buffer, interrupted)
        self.retry_failed_flush()

    def take(self, buffer: EpisodeBuffer, interrupted: bool = False) -> None:
        """Store an episode. An interrupted one that never took a step is dropped."""
        if buffer.finalized or (interrupted and not buffer.length):
            return
        self.check_open()
        try:
            record = self._add_to_shard(buffer, interrupted)
        except OSError:  # Entering `writing` for every episode would cost more.
            with self.writing():
                raise
        self.flush_if_full()
        if record and not interrupted:
            self._check_labels(record.agents)

    def add_batch(self, batch: ShardBatch) -> None:
        """Store episodes that share a layout. The caller then calls `flush_if_full`."""
        finished = batch.episodes["interrupted"] == 0
        with self._add_lock:
            self._shard.add_batch(batch)
            self.finished += int(finished.sum())
            self.interrupted += int((~finished).sum())
            self.steps += int(batch.episodes["length"].sum())
            self.total_reward += sum(batch.episodes["total_reward"][finished].tolist())
        self.flush_later()
        if finished.any():
            self._check_labels(batch.agents)

    def flush_later(self) -> None:
        """Flush within `flush_every` seconds."""
        if self._timer is not None:
            return
        with self._timer_lock:
            if self._timer is None and not self._closing:
                self._timer = threading.Timer(self._flush_every, self._flush_when_due)
                self._timer.daemon = True
                self._timer.start()

    def flush_if_full(self) -> None:
        """Publish the shard if it is full. A failure is left to `retry_failed_flush`."""
        if self._shard.size + self._plain.size >= SHARD_BYTES:
            with contextlib.suppress(Error):
                self._publish_shards()

    def retry_failed_flush(self) -> None:
        """If the last attempt to publish failed, even on closing, try again, and raise if that fails too."""
        if self._flush_failed and os.getpid() == self._owner_pid:
            with self.guard.installed(), self._publish_lock:
                self._publish_waiting()

    def _add_to_shard(self, buffer: EpisodeBuffer, interrupted: bool) -> EpisodeRecord | None:
        """Count an episode and add it to the shard. Return its record, unless it waits among the plain episodes."""
        with self._add_lock:
            rows, record = buffer.plain_rows, None
            if rows is None or interrupted or self._unchecked_labels:
                record = buffer.finalize(self.run["gamma"], interrupted)
                total_reward = record.totals.total_reward
            else:
                self._plain.add(buffer, rows)
                total_reward = sum(rows.rewards)
            self.interrupted += interrupted
            self.finished += not interrupted
            self.steps += buffer.length
            self.total_reward += 0.0 if interrupted else total_reward
            if record:
                self._shard.add(record)
            elif self._plain.size >= _PLAIN_BYTES:
                self._plain.move_into(self._shard)
                self._shard.spill_full_blocks()
        self.flush_later()
        return record

    def flush(self, even_if_empty: bool = False) -> None:
        """Publish every episode so far. After a failure they are kept, and the next call tries again."""
        self._cancel_timer()
        try:
            self._cut_sources()
        finally:
            self._publish_shards(even_if_empty)

    def flush_if_open(self) -> None:
        """Publish every episode so far, so that the run can be read."""
        if self.is_open:
            with self.guard.installed():
                self.flush()
        else:
            self.retry_failed_flush()

    def close(self, even_if_empty: bool = False) -> None:
        """Publish what remains, with open episodes as interrupted. In a forked child it does nothing."""
        if self.is_open:
            # The callbacks run from the last to the first, each even if one before it has failed.
            with self.guard.installed(), contextlib.ExitStack() as last:
                last.callback(self.spill_file.close)
                last.callback(self._publish_shards, even_if_empty)
                last.callback(self._sources.clear)
                last.callback(setattr, self, "closed", True)
                atexit.unregister(self.close)
                self._drain_sources()

    def _cancel_timer(self) -> None:
        with self._timer_lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def _cut_sources(self) -> None:
        for source in list(self._sources):
            source.cut()

    def _drain_sources(self) -> None:
        self._closing = True
        self._cancel_timer()
        for source in self._sources:
            source.interrupt()
        self._cut_sources()

    def _publish_shards(self, even_if_empty: bool = False) -> None:
        with self._publish_lock:
            with self._add_lock:
                self._plain.move_into(self._shard)
                if len(self._shard) or even_if_empty:
                    self._unpublished.append(self._shard)
                    self._shard = ShardWriter(self.spill_file)
                    self.spill_file.rotate()
            self._publish_waiting()

    def _publish_waiting(self) -> None:
        """Publish the finished shards in order. The caller holds `_publish_lock`."""
        try:
            while self._unpublished:
                write = functools.partial(self._unpublished[0].write, description=self._description)
                self._folder.publish(self.run["id"], self._description["kind"], write)
                del self._unpublished[0]
        finally:
            self._flush_failed = bool(self._unpublished)
            if self._flush_failed:
                self.flush_later()

    def _check_labels(self, agents: AgentNodes) -> None:
        """Warn of `labels` for columns that the first finished episode does not have."""
        unchecked, self._unchecked_labels = self._unchecked_labels, []
        for column in unchecked:
            names = [name for _, columns in agents for name, _ in columns]
            if column.partition(".")[0] not in [*names, "derived"]:
                hint = suggest(column, names, "columns")
                self.write_context.warn(f"labels names {column!r}, which is not recorded. {hint}")

    def _flush_when_due(self) -> None:
        with contextlib.suppress(Error):  # `retry_failed_flush` raises it in the caller's thread.
            self.flush()
