"""`Database.derive`: runs a policy over stored observations, and stores its outputs as new columns."""

import functools
import heapq
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import Executor

from ..schema.arguments import whole_number
from ..schema.errors import Error, warn
from ..schema.records import AgentSpaces, FileDescription, PolicyDescription
from ..schema.run import Run
from ..schema.storage.folder import DatabaseFolder
from ..schema.storage.snapshot import Snapshot
from ..schema.trees import Tree
from ..schema.write.log import Log
from ..schema.write.run_writer import RunWriter
from .additions import addition_job, run_additions
from .columns import check_name
from .envs.adapter import Adapter
from .envs.plain_envs import PlainEnvs
from .envs.spaces import make_agent_spec, rebuild_space
from .loop import run_loop
from .policies.dispatch import Setting, check_policy, fixed_rows, open_policy
from .policies.identity import describe_policy, policy_change
from .policies.interface import Policy
from .seats import NO_OUTPUTS, AgentSpec, LoggedSeat, Outputs, Play
from .stored import StoredTrack, stored_episodes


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
    num_envs = whole_number("num_envs", num_envs, 1)
    folder.check_writable()
    check_name(name, snapshot := run._current_snapshot())
    check_policy(policy, Setting(list(_StoredAgentSpecs(snapshot.description["spaces"]).values()), num_envs))
    description = _description_under(name, snapshot, describe_policy(policy, checkpoint))

    locations = snapshot.added.get(f"derived.{name}")
    missing = (snapshot.numbers if locations is None else snapshot.numbers[locations["file"] < 0]).tolist()
    _warn_of_kept_values(snapshot, description, len(snapshot.numbers) - len(missing))
    job = addition_job(run, missing, description, functools.partial(_derive, policy, num_envs), num_envs)
    run_additions([run], [job], name, progress, workers, executor)


def _derive(policy: Policy, num_envs: int, run: Run, writer: RunWriter, numbers: Sequence[int]) -> None:
    specs = _StoredAgentSpecs(writer.run["spaces"])
    setting = Setting(list(specs.values()), num_envs)
    plays = (_DerivedPlay(writer.log, *stored) for stored in stored_episodes(run, numbers))
    has_agents = "" not in specs and any(run[-1:][0].agents if len(run) else ())
    adapters = [_StoredEpisodes(specs, has_agents) for _ in range(min(num_envs, len(numbers)))]
    with open_policy(policy, setting) as decide:
        envs = PlainEnvs(adapters, plays, writer.log if num_envs > 1 else None, fixed_rows(policy, setting))
        run_loop(envs, decide, writer)


def _warn_of_kept_values(run: Snapshot, new: FileDescription, kept: int) -> None:
    """Warn where `kept` episodes have these columns already, from a function of which only the name is known."""
    if not kept or new["checkpoint_sha256"] or (new.get("policy_digest") and "<lambda>" not in str(new["policy"])):
        return
    columns = f"derived.{new['name']} of the run {run.label['name']!r}"
    cure = "If another policy gave them, choose another name, or first delete these with db.delete_columns."
    if kept == len(run.numbers):
        warn(f"nothing was computed: every episode already has {columns}. {cure}")
    elif "<lambda>" in str(new["policy"]):
        warn(f"{kept:,} episodes keep the values of {columns} that an earlier lambda gave. {cure}")


def _description_under(name: str, run: Snapshot, policy: PolicyDescription) -> FileDescription:
    """Refuse a name that holds another policy's columns."""
    description: FileDescription = {"kind": "derived", "run": run.description, "name": name}
    description.update(policy)  # type: ignore[typeddict-item]
    for old in (file.description for file in run.files if file.kind == "derived"):
        if old["name"] == name and (change := policy_change(old, policy)):
            raise Error(
                f"derived.{name} of the run {run.label['name']!r} came from another policy: {change}. "
                "Choose another name, or first delete it with db.delete_columns."
            )
        if old["name"] == name:  # Readers take a name's files only if they all describe the policy alike.
            description = {**old, "run": run.description}
    if version := run.versions.latest(name):
        description["version"] = version
    return description


class _StoredAgentSpecs(dict[str, AgentSpec]):
    """Each agent's spec, from the stored spaces. A policy that only adds outputs may act with None."""

    def __init__(self, spaces: dict[str, AgentSpaces]) -> None:
        self._spaces = spaces
        for agent in spaces:
            self.__missing__(agent)

    def __missing__(self, agent: str) -> AgentSpec:
        spaces = self._spaces.get(agent, {})
        observation_space, action_space = rebuild_space(spaces.get("observation")), rebuild_space(spaces.get("action"))
        self[agent] = spec = make_agent_spec(agent, observation_space, action_space)
        check = spec.check_action
        spec.check_action = lambda action: None if action is None else check(action)
        return spec


class _DerivedSeat(LoggedSeat):
    """It logs only the policy's decisions, since the episode has the rest."""

    __slots__ = ()

    def take(self, action: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        try:
            self.play.log.adders[self.spec.decision_fields](self.play, action, self._with_mask(outputs))
        except Error as error:
            raise self.error_at_step(error) from None


class _DerivedPlay(Play):
    __slots__ = ("tracks",)
    seat_type = _DerivedSeat

    def __init__(self, log: Log, number: int, seed: int | None, tracks: dict[str, StoredTrack]) -> None:
        super().__init__(log, number, seed, number if seed is None else seed)
        self.tracks = tracks


class _StoredEpisodes(Adapter):
    """Reads stored episodes, and gives each agent its observations in their original order."""

    def __init__(self, specs: _StoredAgentSpecs, has_agents: bool) -> None:
        self.has_agents = has_agents
        self._specs = specs

    def start(self, play: Play) -> bool:
        assert isinstance(play, _DerivedPlay)
        turns = []
        for agent, track in play.tracks.items():  # The info that came with an observation is on the row before it.
            infos = itertools.chain(track("reset_info"), track("info"))
            seats = itertools.repeat(play.seat(self._specs[agent]))
            turns.append(zip(track("t"), seats, track("observation"), infos, strict=False))
        self._play, self._turns = play, heapq.merge(*turns, key=lambda turn: turn[0]) if len(turns) > 1 else turns[0]
        self._next = next(self._turns, None)
        return self.step()

    def step(self) -> bool:
        play, turn = self._play, self._next
        if turn is None:
            play.end()
            return False
        play.length, play.acting = int(turn[0]), (acting := [])
        while turn is not None and turn[0] == play.length:
            turn[1].show(turn[2], turn[3])
            acting.append(turn[1])
            turn = next(self._turns, None)
        self._next = turn
        return True
