"""The code that runs in a worker process."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import cloudpickle

from ...schema.write.file_writer import RunFileWriter
from ..seeding import global_generators_restored
from ..task import Progress
from .status import StatusFile

_POLL_SECONDS = 0.1
_parent_died = threading.Event()
_task_lock = threading.Lock()


class WritingTask(Protocol):
    """Some of a job's episodes, which go to one writer."""

    @property
    def run_writer(self) -> RunFileWriter: ...

    def progress(self) -> Progress:
        """The progress so far. Another thread polls this."""


TaskT = TypeVar("TaskT", bound=WritingTask)


class Job(Protocol[TaskT]):
    """What all the tasks of a run have in common. It is pickled once."""

    def make_task(self) -> TaskT: ...

    def run(self, task: TaskT, numbers: Sequence[int]) -> None:
        """Do the numbered episodes. The caller closes the task's writer."""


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
    job: Job[WritingTask] = cloudpickle.loads(pickled_job)
    task = job.make_task()
    warnings: list[str] = []
    task.run_writer.write_context.warn = warnings.append
    try:
        with contextlib.closing(task.run_writer), global_generators_restored(), _reporting(task, status, slot):
            job.run(task, numbers)
    except KeyboardInterrupt:
        return TaskResult(task.progress(), warnings, stopped=True)
    return TaskResult(task.progress(), warnings, stopped=False)


@contextlib.contextmanager
def _reporting(task: WritingTask, status: StatusFile, slot: int) -> Iterator[None]:
    """Run a thread that reports the task's progress, and interrupts it if the parent asks for that or dies."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(_POLL_SECONDS):
            status.report(slot, task.progress())
            if status.stop_requested(slot) or _parent_died.is_set():
                task.run_writer.guard.request()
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
