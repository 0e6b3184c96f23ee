"""`Database.record`: checks the request, creates the run, and records it in this process or in workers."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..schema.description import describe_run
from ..schema.errors import Error, warn
from ..schema.records import RunDescription
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.runtime.terminal import counting_bar
from ..schema.storage.catalog import Catalog
from ..schema.write.new_run import check_new_name
from ..schema.write.run_writer import Progress, RunWriter
from .envs import environments
from .envs.describe import describe_env, env_modules, setting_of
from .envs.environments import EnvKind, kind_of
from .envs.scenes import check_has_scene
from .envs.simulators.recognise import check_can_reset_each, check_max_steps, open_simulator, refuse_for_plain_env
from .envs.training_env import TrainingEnv
from .options import RecordOptions
from .plan import RunPlan, plan_run
from .policies.dispatch import Setting, check_policy
from .policies.identity import describe_policy
from .policies.interface import Policy
from .seeding import global_generators_restored
from .task import open_writer, record_episodes

if TYPE_CHECKING:
    from .workers.pool import WorkerPool


def record(catalog: Catalog, env: Any, policy: Policy, options: RecordOptions) -> RunDescription:
    """Record a run, as `Database.record` describes, and return its description."""
    check_new_name(catalog.folder, None if options.joins else options.name)
    check_policy(policy)
    with Recording(catalog, env, options) as recording:
        run = recording.start(policy, options.name, options.checkpoint, options.sweep, options.checkpoint_step)
        for error in recording.finish().values():
            raise error
    return run


class Recording(contextlib.ExitStack):
    """Records one or more runs in the same environment, with the same options and one progress bar.

    Use it as a context manager: call `start` for each run, and then `finish`.
    """

    def __init__(self, catalog: Catalog, env: Any, options: RecordOptions, runs: int = 1) -> None:
        super().__init__()
        self._catalog = catalog
        self.training_env = TrainingEnv(env, options.env_kwargs)
        self._env = env  # As it is set up for the current run's policy.
        self._options = options
        self._runs_left = runs
        self._episodes_planned = self._episodes_in_last_run = 0
        self._progress = Progress()  # Of the runs that were recorded in this process.
        self._writer: RunWriter | None = None
        self._worker_pool: WorkerPool | None = None
        self._submitted: dict[str, RunPlan] = {}
        self._bar_shown = False
        self.enter_context(global_generators_restored())
        self.enter_context(sigterm_as_interrupt())
        self.push(self._on_exit)

    def check_env(self) -> None:
        """Make the environment once, so that a mistake in it is reported before any run starts."""
        with self._open_envs(1):
            pass

    def start(
        self,
        policy: Policy,
        name: str | None,
        checkpoint: str | os.PathLike[str] | None,
        sweep: str | None = None,
        checkpoint_step: int | None = None,
    ) -> RunDescription:
        """Start a run. Without workers, it is recorded before this returns, and its error is raised here."""
        options = self._options
        self._env = self.training_env.for_policy(policy)
        count = options.num_envs if options.joins else min(options.num_envs, options.episodes)
        with self._open_envs(count if options.in_process else 1) as envs:
            check_policy(policy, setting := setting_of(envs, options.num_envs))
            run = describe_run(
                name=name,
                tags=options.tags,
                gamma=options.gamma,
                labels=options.labels,
                seed=options.seed,
                max_steps=options.max_steps,
                sweep=sweep,
                checkpoint_step=checkpoint_step,
                modules=env_modules(envs[0]),
                **describe_env(envs[0], options.env_kwargs),
            )
            run.update(describe_policy(policy, checkpoint))  # type: ignore[typeddict-item]
            if options.seeds is not None:
                run["seeds"] = options.seeds
            if options.reset_options is not None:
                run["reset_options"] = options.reset_options
            plan = plan_run(self._catalog, run, options)
            self._runs_left -= 1
            self._episodes_planned += len(plan.numbers)
            self._episodes_in_last_run = len(plan.numbers)
            try:
                self._show_bar(sweep or plan.run["name"])
                if options.in_process and plan.numbers:
                    self._record_here(envs, policy, plan)
            except BaseException as error:
                self._handle_failure(plan, error)
                raise
        if not options.in_process and plan.numbers:
            self._record_in_workers(policy, plan, setting)
        return plan.run

    def skip(self) -> None:
        """Take a run that will not be started out of the progress bar's total."""
        self._runs_left = max(0, self._runs_left - 1)

    def finish(self) -> dict[str, BaseException]:
        """Wait for the workers. Returns the error of each run that failed in one, by its id."""
        if self._worker_pool is None:
            return {}
        self._worker_pool.wait()
        plans, self._submitted = self._submitted, {}
        for run_id, error in self._worker_pool.failures.items():
            self._handle_failure(plans[run_id], error)
        for message in self._worker_pool.warnings:
            warn(message)
        return self._worker_pool.failures

    @contextlib.contextmanager
    def _open_envs(self, count: int) -> Iterator[list[Any]]:
        options = self._options
        if options.num_envs > 1 and environments.is_instance(self._env):
            count = options.num_envs  # So that this mistake is reported here, and not in a worker.
        with environments.opened(self._env, options.env_kwargs, count, options.with_frames > 0) as envs:
            if kind_of(envs[0]) is EnvKind.VECTOR:
                simulator = open_simulator(envs[0], options.autoreset, options.with_frames > 0, options.num_envs)
                check_can_reset_each(simulator, options.seeds, options.reset_options)
                if options.max_steps is not None:
                    check_max_steps(simulator)
                if not simulator.takes_seed and (options.part is not None or not options.in_process):
                    raise simulator.error(
                        "takes its seed when it is made, so each worker or part would play the same episodes. Record "
                        "it in one call, without workers or part: it has threads of its own."
                    )
            else:
                refuse_for_plain_env(envs[0], autoreset=options.autoreset)
            if options.scene:
                check_has_scene(envs[0])
            yield envs

    def _record_here(self, envs: list[Any], policy: Policy, plan: RunPlan) -> None:
        self._writer = writer = open_writer(self._catalog.folder, plan.run, self._options)
        try:
            with contextlib.closing(writer):
                record_episodes(writer, envs, policy, plan.numbers, self._options)
                writer.close()  # If Ctrl-C falls just before this one, the block's end still closes it.
        finally:
            self._progress, self._writer = self._progress + writer.progress(), None

    def _record_in_workers(self, policy: Policy, plan: RunPlan, setting: Setting) -> None:
        from .workers.pool import WorkerPool
        from .workers.record_job import RecordJob

        options = self._options
        self._submitted[plan.run["id"]] = plan
        if self._worker_pool is None:
            self._worker_pool = self.enter_context(WorkerPool(options.workers, options.executor))
        try:
            job = RecordJob(self._catalog.folder, self._env, policy, plan.run, options)
            to_follow = self._runs_left * len(plan.numbers)
            self._worker_pool.submit(
                job, plan.run["id"], plan.numbers, setting.num_envs, to_follow, setting.is_simulator
            )
        except Error as error:
            self._handle_failure(self._submitted.pop(plan.run["id"]), error)
            raise

    def _show_bar(self, title: str) -> None:
        def status() -> tuple[int, int, str]:
            running = self._writer or self._worker_pool
            done = self._progress if running is None else self._progress + running.progress()
            mean = f", mean return {done.total_reward / done.episodes:.4g}" if done.episodes else ""
            total = self._episodes_planned + self._runs_left * self._episodes_in_last_run
            return done.episodes, total, f"episodes, {done.steps:,} steps{mean}"

        if not self._bar_shown:
            self._bar_shown = True
            self.enter_context(counting_bar(self._options.progress, title, status))

    def _on_exit(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Handle the unfinished runs after an interrupt.

        Local workers have stopped by now. An executor's may still be writing, so their runs are never discarded.
        """
        if error is None:
            return
        for plan in self._submitted.values():
            self._handle_failure(plan._replace(exclusive=plan.exclusive and self._options.executor is None), error)

    def _handle_failure(self, plan: RunPlan, error: BaseException) -> None:
        """Note on the error how many episodes the failed run keeps. If none, discard the run to free its name."""
        with contextlib.suppress(Error):
            run = self._catalog.get(plan.run["id"])
            finished, interrupted = len(run.finished.rows), len(run.interrupted.rows)
            if finished or interrupted:
                error.add_note(
                    f"The run {plan.run['name']!r} keeps its episodes: {finished:,} finished and "
                    f"{interrupted:,} interrupted. resume=True (--resume) records the rest."
                )
            elif plan.exclusive and not run.damage:
                self._catalog.folder.discard_run(run.id)
