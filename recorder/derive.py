"""`Database.derive`: runs a policy over stored observations, and stores its outputs as new columns."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from ..schema.arguments import whole_number
from ..schema.description import describe_run
from ..schema.episode import Episode
from ..schema.errors import Error, warn
from ..schema.records import AgentSpaces, FileDescription, policy_identity
from ..schema.run import Run
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.folder import DatabaseFolder
from ..schema.storage.snapshot import Snapshot
from ..schema.write.additions import DerivedEpisodeBuffer
from ..schema.write.episode_buffer import EpisodeBuffer
from ..schema.write.file_writer import RunFileWriter
from .agent_state import AgentSpec, AgentState
from .envs.adapter import EnvAdapter, make_agent_spec
from .envs.spaces import rebuild_space
from .loop import PlainEnvRunner, run_loop
from .options import check_executor
from .policies.dispatch import check_policy, open_policy
from .policies.interface import Policy, checkpoint_of, policy_facts, policy_name
from .seeding import global_generators_restored
from .task import Progress


def derive(
    folder: DatabaseFolder,
    run: Run,
    policy: Policy,
    name: str,
    checkpoint: str | os.PathLike[str] | None,
    num_envs: int,
    workers: int,
    executor: Executor | None,
    progress: bool | None,
) -> None:
    """Add a policy's columns, as `Database.derive` describes."""
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
        raise Error(f"the name {name!r} must be an identifier that does not start with '_', to be used in SQL.")
    num_envs = whole_number("num_envs", num_envs, 1)
    workers, executor = whole_number("workers", workers, 1), check_executor(executor)
    folder.check_writable()
    snapshot = run._current_snapshot()
    description = _describe_derived_file(snapshot, name, policy, checkpoint_of(policy, checkpoint))
    _check_name_is_usable(snapshot, description)
    check_policy(policy, list(_StoredAgentSpecs(snapshot.description["spaces"]).values()))

    locations = snapshot.added.get(f"derived.{name}")
    missing = (snapshot.numbers if locations is None else snapshot.numbers[locations["file"] < 0]).tolist()
    _warn_of_kept_values(snapshot, description, policy, len(snapshot.numbers) - len(missing))
    job = _DeriveJob(run, policy, description, num_envs)
    with contextlib.ExitStack() as stack:
        stack.callback(run._current_snapshot)  # Refresh, so that existing Episode objects see the new columns.
        if workers > 1 or executor is not None:
            _derive_in_workers(job, missing, workers, executor, progress)
            return
        stack.enter_context(global_generators_restored())
        task = job.make_task()
        stack.enter_context(contextlib.closing(task.run_writer))
        stack.enter_context(progress_bar(progress, name, len(missing), lambda: (task.progress().episodes, "episodes")))
        job.run(task, missing)


class _DeriveTask(NamedTuple):
    run_writer: RunFileWriter

    def progress(self) -> Progress:
        return Progress(self.run_writer.finished)


class _DeriveJob(NamedTuple):
    """A workers' `Job`, which also runs in this process when there are none."""

    stored: Run
    policy: Policy
    description: FileDescription
    num_envs: int

    def make_task(self) -> _DeriveTask:
        return _DeriveTask(RunFileWriter(self.stored._catalog.folder, self.description, 30.0))

    def run(self, task: _DeriveTask, numbers: Sequence[int]) -> None:
        run_writer, snapshot = task.run_writer, self.stored._current_snapshot()
        positions = snapshot.positions(np.array(numbers, np.int64))
        buffers = (
            DerivedEpisodeBuffer(Episode(self.stored, snapshot, position), run_writer.write_context)
            for position in positions[positions >= 0].tolist()  # An episode may have been deleted meanwhile.
        )
        specs = _StoredAgentSpecs(snapshot.description["spaces"])
        adapters: list[EnvAdapter] = [_StoredEpisodeAdapter(specs) for _ in range(min(self.num_envs, len(numbers)))]
        with open_policy(self.policy) as decide:
            run_loop(PlainEnvRunner(adapters, buffers, run_writer.add), decide, run_writer.guard)


def _derive_in_workers(
    job: _DeriveJob, numbers: list[int], workers: int, executor: Executor | None, progress: bool | None
) -> None:
    from .workers.pool import WorkerPool

    with (
        WorkerPool(workers, executor) as pool,
        sigterm_as_interrupt(),
        progress_bar(progress, job.description["name"], len(numbers), lambda: (pool.progress().episodes, "episodes")),
    ):
        pool.submit(job, job.stored.id, numbers, job.num_envs)
        pool.wait()
    for message in pool.warnings:
        warn(message)
    for error in pool.failures.values():
        raise error


def _warn_of_kept_values(run: Snapshot, new: FileDescription, policy: Policy, kept: int) -> None:
    """Warn where `kept` episodes have these columns already, and they may be another policy's of the same name."""
    if not kept or checkpoint_of(policy) is not None:
        return
    columns = f"derived.{new['name']} of the run {run.label['name']!r}"
    cure = "If this policy is not the one that gave them, choose another name."
    if kept == len(run.numbers):
        warn(f"nothing was computed: every episode already has {columns}, and its values are never replaced. {cure}")
    elif "<lambda>" in str(new["policy"]) and not new["checkpoint_sha256"]:
        warn(f"{kept:,} episodes keep the values of {columns} that an earlier lambda gave. {cure}")


def _describe_derived_file(
    run: Snapshot, name: str, policy: Policy, checkpoint: str | os.PathLike[str] | None
) -> FileDescription:
    source = describe_run(checkpoint=checkpoint, policy=policy_name(policy), **policy_facts(policy))
    description: FileDescription = {
        "kind": "derived",
        "run": run.description,
        "name": name,
        "policy": source["policy"],
        "checkpoint": source["checkpoint"],
        "checkpoint_sha256": source["checkpoint_sha256"],
    }
    if "policy_facts" in source:
        description["policy_facts"] = source["policy_facts"]
    return description


def _check_name_is_usable(run: Snapshot, new: FileDescription) -> None:
    """Refuse a name that holds another policy's columns, or that differs from an existing one only in case."""
    for old in (file.description for file in run.files if file.description["kind"] == "derived"):
        if old["name"] != new["name"] and old["name"].lower() == new["name"].lower():
            raise Error(f"{old['name']!r} and {new['name']!r} differ only in case, which SQL ignores. Choose another.")
        if old["name"] == new["name"] and policy_identity(old) != policy_identity(new):
            if old["checkpoint_sha256"] == new["checkpoint_sha256"]:
                differs, source = "policy", old["policy"]
            else:
                differs, source = "checkpoint", old["checkpoint"]
            raise Error(
                f"derived.{new['name']} of the run {run.label['name']!r} came from another {differs} "
                f"({source or 'none was named'}), and is never replaced. Choose another name."
            )


class _StoredAgentSpecs(dict[str, AgentSpec]):
    """Each agent's spec, from the stored spaces. A policy that only adds outputs may act with None."""

    def __init__(self, spaces: dict[str, AgentSpaces]) -> None:
        self._spaces = spaces
        for agent in spaces:
            self.__missing__(agent)

    def __missing__(self, agent: str) -> AgentSpec:
        spaces = self._spaces.get(agent, {})
        observation_space, action_space = rebuild_space(spaces.get("observation")), rebuild_space(spaces.get("action"))
        agent_spec = make_agent_spec(agent, agent, observation_space, action_space)
        self[agent] = agent_spec._replace(
            check_action=lambda action: None if action is None else agent_spec.check_action(action)
        )
        return self[agent]


class _Turn(NamedTuple):
    """What an agent had observed when it acted at the environment's step `t`."""

    t: int
    observation: Any
    info: Any


class _StoredEpisodeAdapter:
    """An `EnvAdapter` that reads a stored episode, giving each agent its observations in their original order."""

    def __init__(self, agent_specs: _StoredAgentSpecs) -> None:
        self.buffer: EpisodeBuffer | None = None
        self.acting_agents: list[AgentState] = []
        self._agent_specs = agent_specs
        self._turns: dict[AgentState, Iterator[_Turn]] = {}
        self._next_turn: dict[AgentState, _Turn] = {}

    def start(self, buffer: EpisodeBuffer) -> bool:
        assert isinstance(buffer, DerivedEpisodeBuffer)
        self.buffer, episode = buffer, buffer.episode
        self._turns = {
            AgentState(self._agent_specs[agent], buffer): _turns(episode.agent(agent)) for agent in episode.agents
        }
        self.acting_agents = list(self._turns)
        return self.step()

    def step(self) -> bool:
        assert self.buffer is not None
        next_turn = self._next_turn
        for agent in self.acting_agents:
            next_turn.pop(agent, None)
            if (turn := next(self._turns[agent], None)) is not None:
                next_turn[agent] = turn
        t = min((turn.t for turn in next_turn.values()), default=None)
        self.acting_agents = [agent for agent in self._turns if agent in next_turn and next_turn[agent].t == t]
        for agent in self.acting_agents:
            turn = next_turn[agent]
            agent.set_observation(turn.observation, turn.info)
            self.buffer.length = int(turn.t)
        self.buffer.ended = not self.acting_agents
        return bool(self.acting_agents)


def _turns(agent_episode: Episode) -> Iterator[_Turn]:
    """An agent's turns. The info that came with an observation is stored on the row before it."""
    infos = itertools.chain([agent_episode.reset_info], agent_episode._rows("info"))
    return map(_Turn, agent_episode["t"], agent_episode._rows("observation"), infos)
