"""Runs jobs in this process, or hands them to a pool of workers."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from ...schema.arguments import whole_number
from ...schema.errors import Error, warn
from ...schema.runtime.signals import sigterm_as_interrupt
from ...schema.runtime.terminal import progress_bar
from ...schema.write.run_writer import Progress, RunWriter
from ..seeding import global_generators_restored
from .worker import Job


class Runner(contextlib.ExitStack):
    """Use it as a context manager: `submit` each job, and then `finish`.

    Meanwhile SIGTERM stops the work as Ctrl-C does. Afterwards the global generators are as they were.
    """

    def __init__(self, workers: int, executor: Executor | None) -> None:
        super().__init__()
        self._done = Progress()  # Of the jobs that ran in this process.
        self._writer: RunWriter | None = None
        self._pool = None
        if workers > 1 or executor is not None:
            from .pool import WorkerPool

            self._pool = WorkerPool(workers, executor)
        self.enter_context(global_generators_restored())
        self.enter_context(sigterm_as_interrupt())
        self.enter_context(self._pool or contextlib.nullcontext())

    def submit(self, job: Job, episodes_to_follow: int = 0) -> None:
        """Without workers, the job is done before this returns, and its error is raised here."""
        if self._pool is not None:
            return self._pool.submit(job, episodes_to_follow)
        self._writer = writer = job.open_writer()
        try:
            with contextlib.closing(writer):
                job.work(writer, job.numbers)
                writer.close()  # If Ctrl-C falls just before this one, the block's end still closes it.
        finally:
            self._done, self._writer = self._done.plus(writer.progress()), None

    def progress(self) -> Progress:
        running = self._writer or self._pool
        return self._done if running is None else self._done.plus(running.progress())

    def finish(self) -> dict[str, BaseException]:
        """Wait for the workers. Returns the error of each job that failed in one, by its run's id."""
        if self._pool is None:
            return {}
        self._pool.wait()
        for message in self._pool.warnings:
            warn(message)
        return self._pool.failures


def run_jobs(jobs: Sequence[Job], title: str, progress: bool | None, workers: int = 1, executor: Any = None) -> int:
    """Run jobs under one progress bar, and count the episodes. The first error is raised once all have stopped."""
    total = sum(len(job.numbers) for job in jobs)
    with (
        Runner(whole_number("workers", workers, 1), check_executor(executor)) as runner,
        progress_bar(progress, title, total, lambda: (runner.progress().episodes, "episodes")),
    ):
        for job in jobs:
            runner.submit(job)
        for error in runner.finish().values():
            raise error
    return runner.progress().episodes


def check_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # A Dask client.
        executor = executor.get_executor()
    if executor is not None and not hasattr(executor, "submit"):
        raise Error(f"executor must be a concurrent.futures.Executor, not {executor!r:.80}.")
    if isinstance(executor, ThreadPoolExecutor):
        raise Error("threads share the global random generators, so episodes would not repeat. Use workers=.")
    return executor
