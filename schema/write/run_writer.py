"""Writes files into a run. The caller appends to a `Log`, and a thread of the writer's own does everything else."""

import atexit
import collections
import contextlib
import functools
import operator
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arguments import positive_number
from ..errors import Error, warn
from ..layout import BUILT_IN_COLUMNS
from ..records import FileDescription, RunDescription
from ..runtime.signals import BeforeSigterm, signals_deferred
from ..storage.files import writing
from ..storage.folder import DatabaseFolder
from .assemble import BATCH_BYTES, Settings, StoredRows
from .checks import Checks
from .episodes import Autoreset
from .layouts import Hints, plan_episode
from .log import Log
from .pipeline import Pipeline
from .vector_log import VectorLog

ALL_EPISODES = 2**63 - 1
ENDLESS_STEPS = 200_000  # An episode with no `max_steps` gets a hint at this length.
# The caller waits while more than this many blocks, and more than this many bytes, wait for the thread.
_QUEUED_BLOCKS, _QUEUED_BYTES = 2, 12 << 20
# A signal may arrive while the main thread holds a lock that the writer's thread needs, such as h5py's.
_SIGTERM_SECONDS = 25.0
_PROGRESS_SECONDS = 0.5
_MIN_FLUSH_SECONDS = 0.01


class Progress(NamedTuple):
    """How much has been recorded, for the progress bar."""

    episodes: int = 0  # Finished ones.
    steps: int = 0  # Including those of episodes in progress.
    total_reward: float = 0.0  # The sum of the finished episodes' returns.

    def plus(self, other: "Progress") -> "Progress":
        return Progress(*map(operator.add, self, other))


class _Job:
    """Work for the thread. A bare lock says when it is done, since Ctrl-C cannot leave one half taken."""

    def __init__(self, work: Callable[[], object], size: int = 0) -> None:
        self.work: Callable[[], object] | None = work
        self.size = size
        self.done = threading.Lock()
        self.done.acquire()

    def wait(self, seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while self.work is not None and time.monotonic() < deadline:
            self.done.acquire(timeout=0.2)  # On Windows, Ctrl-C is noticed only when a wait ends.


class RunWriter:
    """Writes files of one kind (episodes, frames, scenes or derived columns) into a run that exists.

    A file is published when it is full, at least every `flush_every` seconds, and on `close`. Before each step the
    caller calls `check` if `alert` is set: that is how the thread's errors and warnings reach it.
    """

    def __init__(
        self,
        folder: DatabaseFolder,
        description: FileDescription,
        flush_every: float = 30.0,
        *,
        with_frames: int = ALL_EPISODES,
        stored: StoredRows | None = None,
        may_be_endless: bool = False,
    ) -> None:
        """`stored` is for a writer that adds to episodes. `may_be_endless` warns, once, of one that may never end."""
        self.run: RunDescription = description["run"]
        self.alert = self.closed = False
        self._may_be_endless = may_be_endless and self.run["max_steps"] is None
        self.next_number = 0
        self.show_warning: Callable[[str], None] = warn
        self.before_close: list[Callable[[], None]] = []  # These end what the caller has open.
        self.before_sigterm: Callable[[], bool] = lambda: True  # It may end episodes, or return False to postpone.
        self._flush_every = min(positive_number("flush_every", flush_every), threading.TIMEOUT_MAX)
        folder.check_writable()
        folder.require_run(self.run["id"])
        self._folder, self._keeps_interrupted = folder, stored is None
        self._warned: set[str] = set()
        self._warnings: collections.deque[str] = collections.deque()
        labels = self.run["labels"] if description["kind"] == "episodes" else {}
        taken = BUILT_IN_COLUMNS - {"action", "reward"} if description["kind"] == "derived" else BUILT_IN_COLUMNS
        self.log = Log(Checks(labels, self.warn, taken=taken), self._hand_over)
        hints = Hints(self.log.raggedness, unrounded_actions="parent" in self.run and stored is None)
        plan = functools.lru_cache(maxsize=256)(functools.partial(plan_episode, hints))
        settings = Settings(plan, self.run["gamma"], with_frames, stored)
        self._pipeline = Pipeline(folder, description, settings, self.warn)
        self._crash: BaseException | None = None
        self._stop_requested = self.is_forked = self._must_mark_complete = False
        self._polled_at = time.monotonic()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._queued: collections.deque[_Job] = collections.deque()
        self._thread = threading.Thread(target=self._work, name="rollbook-writer", daemon=True)
        self._thread.start()
        self._sigterm = BeforeSigterm(self._save_before_sigterm)
        atexit.register(self.close)
        _writers.add(self)

    @property
    def finished(self) -> int:
        return self._pipeline.finished

    @property
    def is_empty(self) -> bool:
        return not (self._pipeline.finished or self._pipeline.interrupted)

    @property
    def is_open(self) -> bool:
        """Whether this process may still add episodes. A forked child may not."""
        return not (self.closed or self.is_forked)

    @property
    def can_hold_more(self) -> bool:
        return self._crash is None and (self._pipeline.failure is None or not self._pipeline.holds_too_much)

    def vector_log(
        self,
        num_envs: int,
        autoreset: Autoreset,
        numbers: Sequence[int] | None = None,
        on_lost_final: Callable[[], None] | None = None,
    ) -> VectorLog:
        """The run's one log of sub-environments."""
        self._pipeline.vector = VectorLog(self.log, num_envs, autoreset, self.take_numbers, numbers, on_lost_final)
        return self._pipeline.vector

    def take_numbers(self, count: int) -> np.ndarray:
        self.next_number += count
        return np.arange(self.next_number - count, self.next_number)

    def store_asset(self, key: str, contents: Mapping[str, Any]) -> None:
        """Store part of a scene, which nothing may change afterwards, under its hash."""
        self._submit(lambda: self._pipeline.add_asset(key, contents))

    def progress(self) -> Progress:
        """The progress so far. Any thread may ask, and asking now and then keeps the answer fresh."""
        if self.log.has_endings and time.monotonic() - self._polled_at > _PROGRESS_SECONDS:
            self._polled_at, self.log.room = time.monotonic(), 0
        steps = self.log.ended_steps + sum(episode.length for episode in self.log.open.copy().values())
        vector = self._pipeline.vector
        return Progress(self.finished, steps + (vector.steps if vector else 0), self._pipeline.total_reward)

    def warn(self, message: str) -> None:
        """From any thread, have the caller warned, once, at its next `check`, where an exception does no harm."""
        if message not in self._warned:
            self._warned.add(message)
            self._warnings.append(message)
            self.alert = True

    def request_stop(self) -> None:
        """From any thread, have `check` raise KeyboardInterrupt, even in a process that ignores Ctrl-C."""
        self._stop_requested = self.alert = True

    def check_open(self) -> None:
        if self.is_forked:
            raise Error(
                f"the run {self.run['name']!r} is being written by the process that this one was forked from, so "
                "episodes added here would be lost. Call db.writer or db.wrap in each process, after the fork."
            )
        if self.closed:
            raise Error(f"the run {self.run['name']!r} is closed, and takes no more episodes.")

    def check(self) -> None:
        """Raise unless rows added now would be stored. What failed before is tried again first."""
        self.check_open()
        if self._stop_requested:
            raise KeyboardInterrupt
        self.alert = False
        try:
            if self._pipeline.failure is not None:
                self._submit(self._pipeline.retry).wait()
            self._report()
        except BaseException:
            self.alert = True
            raise

    def catch_up(self) -> None:
        """Wait until the thread has taken every row so far."""
        self._queue_block().wait()

    def flush(self) -> None:
        """Publish every episode that has ended. After a failure they are kept, and the next call tries again."""
        if self.is_open:
            self._queue_block()
            self._submit(self._pipeline.publish).wait()
            self._report()
        else:
            self.close()

    def close(self, even_if_empty: bool = False) -> None:
        """Publish what remains, with open episodes as interrupted. If that fails, it may be called again."""
        if self.is_forked:
            return
        with signals_deferred():
            try:
                if not self.closed:
                    self._stop_thread()
            finally:
                if self._must_mark_complete and self._crash is None:
                    self.run["planned_episodes"] = self.finished
                even_if_empty |= self._must_mark_complete
                self._guarded(lambda: self._pipeline.publish(even_if_empty), even_after_crash=True)
                self._must_mark_complete &= self._pipeline.failure is not None
        self._sigterm.remove()
        self._report()

    def finish(self) -> None:
        """Close after success. A run with no planned number of episodes is then complete with those it has."""
        self._must_mark_complete |= self.run["planned_episodes"] is None and self.is_open
        self.close()

    def _stop_thread(self) -> None:
        try:
            for end_open_episodes in self.before_close:
                end_open_episodes()
        finally:
            self.closed = self.alert = True
            self.before_close.clear()
            for episode in list(self.log.open.values()):
                if not self._keeps_interrupted:
                    self.log.drop(episode)
                self.log.end(episode, interrupted=True)
            self._queue_block()
            self._submit(lambda: self._pipeline.work(np.inf))
            self._jobs.put(None)
            self._thread.join()
            self._pipeline.release()
            atexit.unregister(self.close)

    def _report(self) -> None:
        """Give the caller the thread's errors and warnings."""
        if self._crash is not None:
            with writing(self._folder.path):
                raise self._crash
        if (failure := self._pipeline.failure) is not None:
            raise Error(*failure.args) from failure.__cause__
        while self._warnings:
            self.show_warning(self._warnings.popleft())

    def _submit(self, work: Callable[[], object], size: int = 0) -> _Job:
        self._jobs.put(job := _Job(work, size))
        return job

    def _queue_block(self) -> _Job:
        with signals_deferred(), self.log.lock:
            block = self.log.take_block()
            return self._submit(lambda: self._pipeline.add(block), block.size)

    def _hand_over(self) -> None:
        """Queue the log's block, and wait if the thread is too far behind."""
        self._queued.append(self._queue_block())
        while self._queued and (self._queued[0].work is None or self._is_behind()):
            self._queued[0].wait()
            self._queued.popleft()
        self._hint_if_endless()

    def _is_behind(self) -> bool:
        return len(self._queued) > _QUEUED_BLOCKS and sum(job.size for job in self._queued) > _QUEUED_BYTES

    def _hint_if_endless(self) -> None:
        if not self._may_be_endless:
            return
        numbers = [episode.number for episode in self.log.open.values() if episode.length >= ENDLESS_STEPS]
        if (vector := self._pipeline.vector) is not None:
            numbers += vector.open["episode"][(vector.ages >= ENDLESS_STEPS) & (vector.open["episode"] >= 0)].tolist()
        if numbers:
            self._may_be_endless = False
            self.warn(
                f"episode {numbers[0]} has passed {ENDLESS_STEPS:,} steps. If the environment never ends by itself, "
                "stop with Ctrl-C and give max_steps."
            )

    def _save_before_sigterm(self) -> bool:
        if self.is_open:
            if not self.before_sigterm():
                return False
            self._queue_block()
            self._submit(self._pipeline.publish).wait(_SIGTERM_SECONDS)
        return True

    def _work(self) -> None:
        due = time.monotonic() + self._flush_every
        while True:
            if time.monotonic() >= due:
                self._guarded(self._flush_when_due)
                due = time.monotonic() + max(self._flush_every, _MIN_FLUSH_SECONDS)
            is_busy = self._pipeline.is_busy and self._crash is None
            try:
                job = self._jobs.get(timeout=0 if is_busy else max(0.0, due - time.monotonic()))
            except queue.Empty:
                self._guarded(lambda: self._pipeline.work(BATCH_BYTES))
                continue
            if job is None:
                return
            assert job.work is not None
            self._guarded(job.work)
            job.work = None
            job.done.release()

    def _flush_when_due(self) -> None:
        if self.log.lock.acquire(timeout=0.1):  # The main thread may hold it in a signal's handler, and wait for this.
            try:
                self.log.wait_for_devices()
                self._queue_block()
            finally:
                self.log.lock.release()
        self._submit(self._pipeline.publish)

    def _guarded(self, work: Callable[[], object], even_after_crash: bool = False) -> None:
        """After an error that lost rows, no episode that may lack them is stored. Those that were whole still are."""
        try:
            if self._crash is None or even_after_crash:
                work()
        except BaseException as error:
            self._crash = self._crash or error
        if self._crash is not None or self._pipeline.failure is not None:
            self.alert = True


_writers: weakref.WeakSet[RunWriter] = weakref.WeakSet()


def _disown_writers() -> None:
    """In a forked child, which has none of their threads. It is refused before it can touch one of their locks."""
    for writer in _writers:
        writer.is_forked = writer.alert = True


with contextlib.suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(after_in_child=_disown_writers)
