"""Runs jobs on a process pool. Workers write their own shards and return only progress counts."""

import concurrent.futures as futures
import contextlib
import math
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ...schema.errors import Error
from ...schema.write.run_writer import Progress
from . import local_process, worker

_EXECUTOR_SLOTS = 256  # How many tasks may be submitted to the user's executor at once, at the least.
_ASSUMED_WORKERS = 16  # The size of the user's executor, if `workers` does not give it.
_WAKE_SECONDS = 0.2  # On Windows, Ctrl-C is noticed only when a wait ends.


class _RunningTask(NamedTuple):
    run_id: str
    slot: int


class WorkerPool(contextlib.ExitStack):
    """Splits runs into tasks, and runs them in local processes or on the user's executor.

    Each running task occupies a slot, which is its row in the status file. `failures` holds the first error of each
    run that had one, by run id. The rest of such a run is not recorded.
    """

    def __init__(self, workers: int, executor: futures.Executor | None) -> None:
        super().__init__()
        self.failures: dict[str, BaseException] = {}
        self.warnings: dict[str, None] = {}  # An ordered set.
        self._executor = executor
        local = executor is None
        self._workers = workers if local or workers > 1 else _ASSUMED_WORKERS
        self._gpus = local_process.visible_gpus() if local else []
        slots = self._workers if local else max(2 * self._workers, _EXECUTOR_SLOTS)
        # Not a TemporaryDirectory, whose cleanup can raise on Windows even when it is told to ignore errors.
        temporary = tempfile.mkdtemp(prefix="rollbook-")
        self.callback(shutil.rmtree, temporary, ignore_errors=True)
        self._status_path = os.path.join(temporary, "status")
        self._status: np.ndarray = np.memmap(self._status_path, worker.STATUS, "w+", shape=slots)
        self.callback(lambda: setattr(self, "_status", np.array(self._status)))  # Windows cannot remove a mapped file.
        self._free_slots = list(range(slots))[::-1]
        self._processes: dict[int, Any] = {}  # A loky executor with one process, by slot.
        self._running: dict[futures.Future[worker.TaskResult], _RunningTask] = {}
        self._done = Progress()  # Of the tasks that have returned.
        self.callback(self._shut_down)

    def progress(self) -> Progress:
        return self._done.plus(Progress(*(self._status[name].sum().item() for name in worker.PROGRESS)))

    def submit(self, job: worker.Job, episodes_to_follow: int) -> None:
        """Submit a job's episodes as tasks, waiting for free slots as needed.

        `episodes_to_follow` counts the episodes of runs that will be submitted later, which allow larger tasks now.
        """
        try:
            pickled_job = cloudpickle.dumps(job._replace(numbers=()))
        except (pickle.PicklingError, TypeError, RuntimeError, ValueError) as error:
            raise Error(
                f"the environment or the policy cannot be sent to a worker: {error}. "
                "Pass an id or a function that makes the environment, and keep open files and locks out of the policy."
            ) from error
        for chunk in _split_episodes(job, episodes_to_follow, self._workers):
            while not self._free_slots:
                self._collect()
            if job.run_id in self.failures:
                return
            slot = self._free_slots.pop()
            executor = self._process_for(slot) if self._executor is None else self._executor
            future = executor.submit(worker.run_task, pickled_job, chunk, self._status_path, slot)
            self._running[future] = _RunningTask(job.run_id, slot)

    def wait(self) -> None:
        while self._running:
            self._collect()

    def _collect(self) -> None:
        """Wait a moment for a task to end. Take in the result of each that has, and free its slot."""
        for future in futures.wait(self._running, _WAKE_SECONDS, futures.FIRST_COMPLETED).done:
            task = self._running.pop(future)
            try:
                result = future.result()
                self._done = self._done.plus(result.progress)
                self.warnings |= dict.fromkeys(result.warnings)
                if result.stopped:
                    raise Error("a worker was told to stop before it had recorded its episodes.")
            except (Exception, futures.CancelledError) as error:
                self._fail(task, error)
            self._status[task.slot] = 0
            self._free_slots.append(task.slot)

    def _fail(self, failed: _RunningTask, error: BaseException) -> None:
        """Note a run's failure, and stop its other tasks."""
        if isinstance(error, futures.BrokenExecutor) or type(error).__name__ == "KilledWorker":
            self._processes.pop(failed.slot, None)
            cause, error = error, Error("a worker died. It may have run out of memory, or crashed in native code.")
            error.__cause__ = cause
        self.failures.setdefault(failed.run_id, error)
        for task in self._running.values():
            if task.run_id == failed.run_id:
                self._status["stop"][task.slot] = 1

    def _process_for(self, slot: int) -> Any:
        """A slot's own single-process executor, so that it has its own GPU, and its death kills no other worker."""
        import loky

        if slot not in self._processes:
            self._processes[slot] = loky.ProcessPoolExecutor(
                1,
                initializer=local_process.start,
                initargs=(os.getpid(), local_process.start_method()),
                env=local_process.worker_environment(slot, self._workers, loky.cpu_count(), self._gpus),
            )
        return self._processes[slot]

    def _shut_down(self) -> None:
        self._status["stop"] = 1
        if self._executor is not None:
            for future in self._running:
                future.cancel()
        all_stopped = False
        try:
            started = [future for future in self._running if not future.cancelled()]
            while futures.wait(started, _WAKE_SECONDS).not_done:
                pass
            all_stopped = True
        finally:  # A second Ctrl-C does not wait for the workers to store their episodes.
            for process in self._processes.values():
                process.shutdown(wait=not all_stopped, kill_workers=not all_stopped)


def _split_episodes(job: worker.Job, episodes_to_follow: int, workers: int) -> Iterator[Sequence[int]]:
    """Split episodes into tasks: large ones first, for few shards, and small last, so that workers end together.

    An array simulator is slow to build and steps all its rows anyway, so each worker gets one task, of whole rounds.
    """
    numbers, num_envs = job.numbers, job.num_envs
    rounds = math.ceil(len(numbers) / num_envs / workers)
    min_size = rounds * num_envs if job.is_simulator else max(num_envs, len(numbers) // (64 * workers))
    start = 0
    while start < len(numbers):
        size = max(min_size, math.ceil((len(numbers) - start + episodes_to_follow) / (2 * workers)))
        yield numbers[start : start + size]
        start += size
