"""The code that runs in a worker process."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn, Protocol

import cloudpickle

from ...schema.write.run_writer import Progress, RunWriter
from ..seeding import global_generators_restored
from .status import StatusFile

_POLL_SECONDS = 0.1
_parent_died = threading.Event()
_task_lock = threading.Lock()


class Job(Protocol):
    """What all the tasks of a run have in common. It is pickled once. A task is some episodes, with one writer."""

    def open_writer(self) -> RunWriter: ...

    def run(self, writer: RunWriter, numbers: Sequence[int]) -> None:
        """Do the numbered episodes. The caller closes the writer."""


class TaskResult(NamedTuple):
    progress: Progress
    warnings: list[str]
    stopped: bool  # Before all its episodes were recorded.


def run_task(pickled_job: bytes, numbers: Sequence[int], status_path: str, slot: int) -> TaskResult:
    """Do the numbered episodes. Tasks in threads of one process take turns, as they share the global generators."""
    with _task_lock, contextlib.closing(StatusFile.attach(status_path, slot)) as status:
        return _run_task(pickled_job, numbers, status, slot)


def _run_task(pickled_job: bytes, numbers: Sequence[int], status: StatusFile, slot: int) -> TaskResult:
    if status.stop_requested(slot):
        return TaskResult(Progress(), [], stopped=True)
    job: Job = cloudpickle.loads(pickled_job)
    writer = job.open_writer()
    warnings: list[str] = []
    writer.show_warning = warnings.append
    try:
        with contextlib.closing(writer), global_generators_restored(), _reporting(writer, status, slot):
            job.run(writer, numbers)
    except KeyboardInterrupt:
        return TaskResult(writer.progress(), warnings, stopped=True)
    return TaskResult(writer.progress(), warnings, stopped=False)


@contextlib.contextmanager
def _reporting(writer: RunWriter, status: StatusFile, slot: int) -> Iterator[None]:
    """Run a thread that reports the task's progress, and interrupts it if the parent asks for that or dies."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(_POLL_SECONDS):
            status.report(slot, writer.progress())
            if status.stop_requested(slot) or _parent_died.is_set():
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
