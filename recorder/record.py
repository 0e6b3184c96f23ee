"""`Database.record`: checks the request, creates the run, and records it in this process or in workers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..schema.description import describe_run
from ..schema.errors import Error
from ..schema.records import RunDescription
from ..schema.runtime.terminal import counting_bar
from ..schema.storage.catalog import Catalog
from ..schema.write.new_run import check_new_name
from .envs import environments
from .envs.describe import describe_env, env_modules, setting_of
from .envs.environments import EnvKind, kind_of
from .envs.scenes import check_has_scene
from .envs.simulators.recognise import check_can_reset_each, check_max_steps, open_simulator, refuse_for_plain_env
from .envs.training_env import TrainingEnv
from .options import RecordOptions
from .plan import RunPlan, RunsByName, plan_run
from .policies.dispatch import check_policy
from .policies.identity import describe_policy
from .policies.interface import Policy
from .task import record_job
from .workers.runner import Runner


def record(catalog: Catalog, env: Any, policy: Policy, options: RecordOptions) -> RunDescription:
    """Record a run, as `Database.record` describes, and return its description."""
    check_new_name(catalog.folder, None if options.joins else options.name)
    check_policy(policy)
    with Recording(catalog, env, options) as recording:
        run = recording.start(policy, options)
        for error in recording.finish().values():
            raise error
    return run


class Recording(contextlib.ExitStack):
    """Records one or more runs, with the same workers and one progress bar.

    Use it as a context manager: call `start` for each run, and then `finish`.
    """

    def __init__(self, catalog: Catalog, env: Any, options: RecordOptions) -> None:
        super().__init__()
        self._catalog = catalog
        self.training_env = TrainingEnv(env, options.env_kwargs)
        self.stored = RunsByName(catalog)
        self._options = options
        self.runs_to_follow = 0  # After the one that is started next.
        self._episodes_planned = self._episodes_in_last_run = 0
        self._unfinished: dict[str, RunPlan] = {}
        self._bar_shown = False
        self.push(self._on_exit)
        self._runner = self.enter_context(Runner(options.workers, options.executor))

    def check_env(self) -> None:
        """Make the environment once, so that a mistake in it is reported before any run starts."""
        with self._open_envs(self.training_env.given, 1):
            pass

    def start(self, policy: Policy, options: RecordOptions) -> RunDescription:
        """Start a run. Without workers, it is recorded before this returns, and its error is raised here."""
        self._options, env = options, self.training_env.for_policy(policy)
        count = options.num_envs if options.joins else min(options.num_envs, options.episodes)
        with contextlib.ExitStack() as opened:
            envs = opened.enter_context(self._open_envs(env, count if options.in_process else 1))
            check_policy(policy, setting_of(envs, options.num_envs))
            run = describe_run(
                name=options.name,
                tags=options.tags,
                gamma=options.gamma,
                labels=options.labels,
                seed=options.seed,
                max_steps=options.max_steps,
                sweep=options.sweep,
                checkpoint_step=options.checkpoint_step,
                modules=env_modules(envs[0]),
                **describe_env(envs[0], options.env_kwargs),
            )
            run.update(describe_policy(policy, options.checkpoint))  # type: ignore[typeddict-item]
            if options.seeds is not None:
                run["seeds"] = options.seeds
            if options.reset_options is not None:
                run["reset_options"] = options.reset_options
            plan = plan_run(self._catalog, run, self.stored.find(options.name) if options.joins else None, options)
            self._episodes_planned += len(plan.numbers)
            self._episodes_in_last_run = len(plan.numbers)
            self._unfinished[plan.run["id"]] = plan
            try:
                self._show_bar(options.sweep or plan.run["name"])
                job = record_job(self._catalog, plan, env, envs, policy, options)
                if not options.in_process:
                    opened.close()  # The workers make their own, and a simulator may hold a GPU.
                if plan.numbers:
                    self._runner.submit(job, self.runs_to_follow * len(plan.numbers))
            except Exception as error:
                if options.in_process or isinstance(error, Error):  # Otherwise some of its tasks may be running.
                    self._handle_failure(self._unfinished.pop(plan.run["id"]), error)
                raise
            if options.in_process or not plan.numbers:
                del self._unfinished[plan.run["id"]]
        return plan.run

    def finish(self) -> dict[str, BaseException]:
        """Wait for the workers. Returns the error of each run that failed in one, by its id."""
        failures = self._runner.finish()
        plans, self._unfinished = self._unfinished, {}
        for run_id, error in failures.items():
            self._handle_failure(plans[run_id], error)
        return failures

    @contextlib.contextmanager
    def _open_envs(self, env: Any, count: int) -> Iterator[list[Any]]:
        options = self._options
        if options.num_envs > 1 and environments.is_instance(env):
            count = options.num_envs  # So that this mistake is reported here, and not in a worker.
        with environments.opened(env, options.env_kwargs, count, options.with_frames > 0) as envs:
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

    def _show_bar(self, title: str) -> None:
        def status() -> tuple[int, int, str]:
            done = self._runner.progress()
            mean = f", mean return {done.total_reward / done.episodes:.4g}" if done.episodes else ""
            total = self._episodes_planned + self.runs_to_follow * self._episodes_in_last_run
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
        for plan in self._unfinished.values():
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
