"""A job, and the code that runs some of its episodes, a task, in a worker process."""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from ...schema.write.run_writer import Progress, RunWriter
from ..seeding import global_generators_restored

# A row of the pool's memory-mapped status file. A running task writes its progress there, and the parent `stop`.
STATUS = np.dtype([("episodes", np.int64), ("steps", np.int64), ("total_reward", np.float64), ("stop", np.int64)])
PROGRESS = list(Progress._fields)
_POLL_SECONDS = 0.1
_parent_died = threading.Event()
_task_lock = threading.Lock()


class Job(NamedTuple):
    """Work on some of a run's episodes. `work` does those that it is given, and its caller closes the writer."""

    run_id: str
    numbers: Sequence[int]
    open_writer: Callable[[], RunWriter]
    work: Callable[[RunWriter, Sequence[int]], None]
    num_envs: int = 1
    is_simulator: bool = False


class TaskResult(NamedTuple):
    progress: Progress
    warnings: list[str]
    stopped: bool  # Before all its episodes were recorded.


def run_task(pickled_job: bytes, numbers: Sequence[int], status_path: str, slot: int) -> TaskResult:
    """Do the numbered episodes. Tasks in threads of one process take turns, as they share the global generators."""
    with _task_lock:
        if _status(status_path, slot)["stop"]:
            return TaskResult(Progress(), [], stopped=True)
        job: Job = pickle.loads(pickled_job)
        writer = job.open_writer()
        warnings: list[str] = []
        writer.show_warning = warnings.append
        try:
            with contextlib.closing(writer), global_generators_restored(), _reporting(writer, status_path, slot):
                job.work(writer, numbers)
        except KeyboardInterrupt:
            return TaskResult(writer.progress(), warnings, stopped=True)
        return TaskResult(writer.progress(), warnings, stopped=False)


def _status(path: str, slot: int) -> np.ndarray:
    """A task's row. A worker on another machine gets one in its own memory, so its progress shows when it ends."""
    try:
        return np.memmap(path, STATUS, "r+")[slot : slot + 1]
    except OSError:
        return np.zeros(1, STATUS)


@contextlib.contextmanager
def _reporting(writer: RunWriter, status_path: str, slot: int) -> Iterator[None]:
    """Run a thread that reports the task's progress, and interrupts it if the parent asks for that or dies."""
    done = threading.Event()

    def report() -> None:
        status = _status(status_path, slot)  # Only this thread holds it: Windows cannot remove a file that is mapped.
        while not done.wait(_POLL_SECONDS):
            status[PROGRESS] = writer.progress()
            if status["stop"] or _parent_died.is_set():
                writer.request_stop()
                return

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def stop_and_exit() -> NoReturn:
    """From another thread, let the running task store its episodes, and then end the process."""
    _parent_died.set()
    with _task_lock:
        os._exit(1)
