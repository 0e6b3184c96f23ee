"""`Database.branch`: replays a stored episode to a step, and lets a policy play on from there."""

import functools
import itertools
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..schema.arguments import whole_number
from ..schema.description import describe_run
from ..schema.episode import Episode
from ..schema.errors import Error, listing, warn
from ..schema.records import EnvDescription, RunDescription
from ..schema.reset_options import options_of, stored_options_of
from ..schema.run import Run
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.catalog import Catalog
from ..schema.values import equals_stored
from ..schema.write.change_rules import ChangeRule
from ..schema.write.context import WriteContext
from ..schema.write.episode_buffer import EpisodeBuffer
from ..schema.write.raggedness import AgentRaggedness
from ..schema.write.run_writer import RunWriter, check_new_name
from ..schema.write.track import Track, reward_array
from .agent_state import AgentState
from .envs.describe import adapter_for, agent_specs_of, describe_env, env_modules, kwargs_to_remake
from .envs.environments import EnvKind, kind_of
from .envs.training_env import mask_wrappers, stored_wrappers, warn_if_trained_otherwise
from .forced_actions import forced_actions
from .loop import PlainEnvRunner, run_loop
from .options import episodes_with_frames
from .policies.dispatch import DecideFunction, check_policy, open_policy
from .policies.interface import Policy, checkpoint_of, policy_facts, policy_name
from .replay import (
    Diverged,
    EnvSource,
    ReplayEnv,
    StoredSteps,
    check_seed_is_known,
    cure_for_divergence,
    custom_wrappers,
    stored_env,
)
from .seeding import OwnGlobalGenerators, first_seed, global_generators_restored

# A reward may have been stored as a float32, or computed by another processor.
_REWARD_TOLERANCE = 1e-6


def branch(
    catalog: Catalog,
    parent: Episode,
    step: int,
    policy: Policy,
    *,
    action: Any,
    env: Any,
    episodes: int,
    seed: int | None,
    name: str | None,
    tags: Mapping[str, Any] | None,
    frames: bool | int,
    progress: bool | None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> RunDescription:
    """Record a branch, as `Database.branch` describes, and return its description."""
    step = check_branch_point(parent, step)
    episodes, with_frames = whole_number("episodes", episodes, 1), episodes_with_frames(frames)
    seed = first_seed(seed, episodes)
    describe_run(name=name, tags=tags)  # It checks these two.
    check_new_name(catalog.folder, name)
    check_policy(policy)
    before = parent._snapshot.description
    source = _env_to_play_on(before) if env is None else EnvSource(env, None, stored_wrappers(before))
    if (masks := mask_wrappers(policy)) and masks[0] not in source.wrappers:
        source = source._replace(wrappers=[*source.wrappers, *masks])
    with global_generators_restored(), ReplayEnv(source, with_frames > 0) as replay_env:
        check_policy(policy, agent_specs_of(replay_env.get()).values())
        warn_if_trained_otherwise(policy, replay_env.get())
        env_description = describe_env(replay_env.get(), None)
        if env is None:
            env_description["env_kwargs"] = before["env_kwargs"]
        run = describe_run(
            name=name,
            tags=tags,
            gamma=before["gamma"],
            labels=before["labels"],
            max_steps=before["max_steps"],
            checkpoint=checkpoint_of(policy, checkpoint),
            policy=policy_name(policy),
            seed=seed,
            planned_episodes=episodes,
            modules=env_modules(replay_env.get()),
            parent={"run_id": before["id"], "episode": parent.index, "step": step},
            **env_description,
            **policy_facts(policy),
        )
        if (options := stored_options_of(before, parent.index)) is not None:
            run["reset_options"] = options
        run_writer = RunWriter(catalog.folder, run)
        try:
            with (
                progress_bar(progress, run["name"], episodes, lambda: (run_writer.finished, "episodes")),
                open_policy(policy) as decide,
            ):
                for number in range(episodes):
                    buffer = functools.partial(
                        _BranchBuffer, number, parent, step, run_writer.write_context, number < with_frames
                    )
                    replay_env.play(functools.partial(_play, run_writer, buffer, seed + number, action, decide))
        except Diverged as error:
            run_writer.close()
            catalog.folder.discard_run(run["id"])
            raise Error(
                f"the replay of {parent._title()} diverged, so no branch was stored: {error} "
                f"{cure_for_divergence(before)}"
            ) from None
        except BaseException as error:
            run_writer.abandon()
            if run_writer.finished:
                error.add_note(f"The run {run['name']!r} keeps its {run_writer.finished:,} finished episodes.")
            raise
        run_writer.finish()
    _warn_of_another_env(before, env_description)
    _warn_if_all_alike(Run(catalog, run["id"]), run["name"])
    return run


def check_branch_point(parent: object, step: object) -> int:
    """Refuse what cannot be branched from, and return the step."""
    if not isinstance(parent, Episode):
        raise Error(f"a branch starts from one episode, such as run[3], not from {parent!r:.80}.")
    if parent._agent:
        raise Error(f"a branch starts from the whole episode, not from one agent's track. Pass run[{parent.index}].")
    if parent._interrupted:
        raise Error(f"{parent._title()} was interrupted, and only a finished episode can be branched from.")
    check_seed_is_known(parent)
    if (step := whole_number("step", step, 0)) >= len(parent):
        raise Error(f"step {step} is past the end of {parent._title()}: its steps are 0 to {len(parent) - 1}.")
    return step


def _env_to_play_on(run: RunDescription) -> EnvSource:
    """The run's environment. A vector's or a writer's run lists no `TimeLimit`, though its environment has one."""
    source = stored_env(run)
    assert source.kwargs is not None
    if run["env_spec"] is None and all(wrapper["name"] != "TimeLimit" for wrapper in run["wrappers"]):
        source.kwargs["max_episode_steps"] = run["env_kwargs"].get("max_episode_steps")
    return source


class _BranchBuffer(EpisodeBuffer):
    """An episode of a branch. While `replaying`, its tracks compare what they store with the parent's steps."""

    __slots__ = ("parent", "replaying", "step")

    def __init__(self, number: int, parent: Episode, step: int, write_context: WriteContext, with_frames: bool) -> None:
        super().__init__(number, parent.seed, write_context, with_frames)
        self.reset_options = options_of(parent._snapshot.description, parent.index)
        self.parent = parent
        self.step = step
        self.replaying = True

    def begin_plain(self, observation: Any, info: Any) -> None:
        """Never use plain rows, which nothing would check."""

    def track(self, agent: str = "", raggedness: AgentRaggedness = (None, None)) -> Track:
        self.tracks[agent] = track = _BranchTrack(agent, self, raggedness)
        return track


class _BranchTrack(Track):
    __slots__ = ("_buffer", "_stored_rewards", "stored")

    def __init__(self, agent: str, buffer: _BranchBuffer, raggedness: AgentRaggedness) -> None:
        super().__init__(agent, buffer.write_context, raggedness)
        # The parent's policy and this one may differ in precision, and a replay must send each action as it was sent.
        self._action.rule = ChangeRule.UNROUNDED if self._action.rule is ChangeRule.OPEN else self._action.rule
        self._buffer = buffer
        if buffer.replaying:
            self.stored = StoredSteps(buffer.parent, agent)
            rewards = self.stored.track["reward"].tolist() if "reward" in self.stored.track else []
            if agent and rewards:  # These two also hold what the agent got before its first step and after its last.
                rewards[0] = rewards[-1] = None
            self._stored_rewards = iter(rewards)

    def begin(self, observation: Any, info: Any) -> None:
        if self._buffer.replaying:
            self.stored.check_first(observation)
        super().begin(observation, info)

    def advance(self, observation: Any, reward: Any, info: Any) -> None:
        if self._buffer.replaying:
            self.stored.check_next(observation)
            stored, found = next(self._stored_rewards, None), float(reward_array(reward).sum(dtype=np.float64))
            if stored is not None and not math.isnan(stored) and not _is_close(found, stored):
                raise Diverged(f"the reward is {found}, and the stored one is {stored}.")
        super().advance(observation, reward, info)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_REWARD_TOLERANCE, abs_tol=_REWARD_TOLERANCE)


class _UnusedDecisions(Track):
    """Takes what the policy decides on a step whose action is already settled."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__("", WriteContext())

    def act(self, action: Any, outputs: Mapping[str, Any] | None) -> None:
        pass


def _play(
    run_writer: RunWriter,
    new_buffer: "functools.partial[_BranchBuffer]",
    policy_seed: int,
    action: Any,
    decide: DecideFunction,
    env: Any,
) -> None:
    """Record one episode of a branch."""
    buffer, unused = new_buffer(), _UnusedDecisions()
    # The environment may draw from the global generators too, and must get the numbers that it got in the parent.
    policy_generators = OwnGlobalGenerators(policy_seed)

    def settled_actions(states: list[AgentState]) -> dict[AgentState, Any]:
        stored = {state: _track_of(state).stored.next_action(state) for state in states}
        if buffer.length < buffer.step:
            return stored
        buffer.replaying = False
        return {} if action is None else forced_actions(action, states, kind_of(env) is EnvKind.PARALLEL)

    def decide_or_repeat(states: list[AgentState]) -> None:
        buffer.policy_seed = policy_seed  # Only now: before the reset, it seeds the environment's global generators.
        settled = settled_actions(states) if buffer.replaying else {}
        for state in settled:
            state.track = unused
        try:
            with policy_generators.installed():
                decide(states)  # Also on settled steps, so that the policy's memory has them.
        finally:
            for state in settled:
                state.track = buffer.tracks[state.agent_spec.agent]
        for state, settled_action in settled.items():
            spec = state.agent_spec
            # A stored action is sent as it is: `wrap` accepts actions that `record` would refuse.
            state.agent_spec = spec._replace(check_action=lambda given: given)
            state.decide(settled_action)
            state.agent_spec = spec

    def store(_: EpisodeBuffer) -> None:
        if buffer.replaying:
            raise Diverged(f"it ended after {buffer.length} steps, before step {buffer.step}.")
        run_writer.add(buffer)

    def watch() -> None:
        run_writer.hint_if_endless(buffer.number, buffer.length)

    runner = PlainEnvRunner([adapter_for(env, run_writer.run["max_steps"])], iter([buffer]), store)
    try:
        run_loop(runner, decide_or_repeat, run_writer.guard, watch)
    except Diverged as error:
        raise Diverged(str(error).removeprefix(f"episode {buffer.number}, ")) from None  # Not the parent's number.


def _track_of(state: AgentState) -> _BranchTrack:
    assert isinstance(state.track, _BranchTrack)
    return state.track


def _warn_of_another_env(before: RunDescription, now: EnvDescription) -> None:
    """A wrapper or an argument may act only after the steps that were checked."""
    differences = []
    if missing := [name for name in custom_wrappers(before) if name not in custom_wrappers(now)]:
        differences.append(f"lacks the wrappers {listing(missing)}")
    old, new = kwargs_to_remake(before), kwargs_to_remake(now)
    if before["env_spec"] is None:
        del old["max_episode_steps"]
    if changed := [key for key in old if key in new and old[key] != new[key]]:
        differences.append(f"has another {listing(changed)}")
    if differences:
        warn(
            f"the branch's environment {' and '.join(differences)}, unlike that of {before['name']!r}. The replayed "
            "steps agree, but later ones may not be comparable. Pass env as it was recorded."
        )


def _warn_if_all_alike(run: Run, name: str) -> None:
    def same_actions(first: Episode, second: Episode) -> bool:
        return first.agents == second.agents and all(
            equals_stored(tuple(first.agent(agent)._rows("action")), tuple(second.agent(agent)._rows("action")))
            for agent in first.agents
        )

    if len(run) > 1 and all(itertools.starmap(same_actions, itertools.pairwise(run))):
        warn(
            f"the {len(run):,} episodes of {name!r} are all the same. seed changes only the policy's random numbers, "
            "so a deterministic policy repeats itself. Use one episode, or a policy that samples."
        )
