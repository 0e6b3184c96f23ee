"""`Database.branch`: replays a stored episode to a step, and lets a policy play on from there."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..schema.arguments import whole_number
from ..schema.description import describe_run
from ..schema.episode import Episode
from ..schema.errors import Error, listing, warn
from ..schema.records import EnvDescription, RunDescription
from ..schema.reset_options import stored_options_of
from ..schema.run import Run
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.catalog import Catalog
from ..schema.trees import Tree
from ..schema.values import as_reward, equals_stored
from ..schema.write.flatten import snapshot
from ..schema.write.new_run import check_new_name, start_run
from ..schema.write.run_writer import RunWriter
from .envs.adapter import EnvAdapter
from .envs.describe import adapter_for, describe_env, env_modules, kwargs_to_remake, setting_of
from .envs.environments import EnvKind, kind_of
from .envs.plain_envs import PlainEnvs
from .envs.scenes import Scenes, check_has_scene
from .envs.training_env import mask_wrappers, stored_wrappers, warn_if_trained_otherwise
from .forced_actions import forced_actions
from .loop import run_loop
from .options import check_scene, episodes_with_frames
from .policies.dispatch import check_policy, open_policy
from .policies.identity import describe_policy
from .policies.interface import Policy
from .policies.turns import Decide, Turn
from .replay import (
    Diverged,
    EnvSource,
    ReplayEnv,
    ReplayPlay,
    ReplaySeat,
    check_seed_is_known,
    cure_for_divergence,
    custom_wrappers,
    stored_env,
)
from .seats import NO_OUTPUTS, Outputs, Seat
from .seeding import GlobalState, OwnGlobalGenerators, first_seed, global_generators_restored
from .stored import tracks_of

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
    scene: bool | None = None,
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
    with global_generators_restored(), sigterm_as_interrupt(), ReplayEnv(source, with_frames > 0) as replay_env:
        check_policy(policy, setting := setting_of([replay_env.get()], 1))
        warn_if_trained_otherwise(policy, replay_env.get())
        if check_scene(scene):
            check_has_scene(replay_env.get())
        env_description = describe_env(replay_env.get(), None)
        if env is None:
            env_description["env_kwargs"] = before["env_kwargs"]
        run = describe_run(
            name=name,
            tags=tags,
            gamma=before["gamma"],
            labels=before["labels"],
            max_steps=before["max_steps"],
            seed=seed,
            planned_episodes=episodes,
            modules=env_modules(replay_env.get()),
            parent={"run_id": before["id"], "episode": parent.index, "step": step},
            **env_description,
        )
        run.update(describe_policy(policy, checkpoint))  # type: ignore[typeddict-item]
        if (options := stored_options_of(before, parent.index)) is not None:
            run["reset_options"] = options
        writer = start_run(catalog.folder, run, None)
        writer.may_be_endless = run["max_steps"] is None
        try:
            with (
                contextlib.closing(writer),
                progress_bar(progress, run["name"], episodes, lambda: (writer.progress().episodes, "episodes")),
                open_policy(policy, setting) as decide,
            ):
                brancher = _Brancher(writer, parent, step, action, decide, Scenes(writer, scene))
                for number in range(episodes):
                    replay_env.play(functools.partial(brancher.play, number, seed + number, number < with_frames))
                writer.close()  # If Ctrl-C falls just before this one, the block's end still closes it.
        except Diverged as error:
            catalog.folder.discard_run(run["id"])
            raise Error(
                f"the replay of {parent._title()} diverged, so no branch was stored: {error} "
                f"{cure_for_divergence(before)}"
            ) from None
        except BaseException as error:
            if writer.finished:
                error.add_note(f"The run {run['name']!r} keeps its {writer.finished:,} finished episodes.")
            else:
                catalog.folder.discard_run(run["id"])
            raise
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


class _BranchSeat(ReplaySeat):
    __slots__ = ()
    play: "_BranchPlay"

    def begin(self, observation: Tree, info: Tree) -> None:
        if self.play.replaying:
            self.check_first(observation)
            if self.spec.agent:  # The first and the last also hold what the agent got before and after its steps.
                self.rewards = iter([None, *list(self.rewards)[1:-1]])
        super().begin(observation, info)

    def take(self, action: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        """A settled action is sent as it is: `wrap` accepts actions that `record` would refuse."""
        if self in self.play.settled:
            action, outputs = self.play.settled[self], NO_OUTPUTS
        super().take(action, outputs)

    def advance(self, observation: Tree, reward: Any, info: Tree, is_last: bool = False) -> None:
        if self.play.replaying:
            self.check_next(observation)
            stored, found = (
                next(self.rewards, None),
                reward if type(reward) is float else float(np.sum(as_reward(reward), dtype=float)),
            )
            if (
                stored is not None
                and found != stored
                and not math.isnan(stored)
                and not math.isclose(found, stored, rel_tol=_REWARD_TOLERANCE, abs_tol=_REWARD_TOLERANCE)
            ):
                raise self.error_at_step(Diverged(f"the reward is {found}, and the stored one is {stored}."))
        super().advance(observation, reward, info, is_last)


class _BranchPlay(ReplayPlay):
    """`settled` has the actions of this step that are not the policy's to choose. `on_end` may still refuse it."""

    __slots__ = ("on_end", "settled")
    seat_type = _BranchSeat
    on_end: Callable[[], None]
    settled: dict[Seat, Tree]

    def end(self, interrupted: bool = False) -> None:
        self.on_end()
        super().end()


class _SharedGenerators(Exception):
    """An episode has drawn from the global generators, while the environment and the policy shared them."""


class _Brancher:
    """Records the episodes of a branch.

    The environment must get the global random numbers that it got in the parent, and the policy those of its own
    seed. Swapping the generators on every step is slow, and changes nothing unless one of the two draws. So episodes
    are played without swapping, until one shows that the generators have moved. That one is played again.
    """

    def __init__(
        self, writer: RunWriter, parent: Episode, step: int, action: Any, decide: Decide, scenes: Scenes
    ) -> None:
        self._writer, self._parent, self._step, self._action, self._decide = writer, parent, step, action, decide
        self._tracks = tracks_of(parent, keep=True)
        self._scenes, self._must_swap = scenes, False
        self._adapters: dict[int, EnvAdapter] = {}

    def play(self, number: int, policy_seed: int, with_frames: bool, env: Any) -> None:
        try:
            self._play(number, policy_seed, with_frames, env)
        except _SharedGenerators:
            self._must_swap = True
            self._play(number, policy_seed, with_frames, env)

    def _play(self, number: int, policy_seed: int, with_frames: bool, env: Any) -> None:
        play = _BranchPlay(self._writer.log, number, self._parent, self._tracks.get, with_frames)
        own_generators = OwnGlobalGenerators(policy_seed) if self._must_swap else None
        after_reset: GlobalState | None = None

        def check_generators() -> None:
            if after_reset is not None and after_reset != GlobalState():
                raise _SharedGenerators

        def on_end() -> None:
            check_generators()
            if play.replaying:
                raise Diverged(f"it ended after {play.length} steps, before step {self._step}.")

        def decide_or_repeat(turn: Turn) -> None:
            """The policy is also asked on settled steps, so that its memory has them."""
            nonlocal after_reset
            if (play.replaying or play.settled) and turn.seats[0] is play.acting[0]:
                play.settled = self._settled(play, env)
            if own_generators is None:
                after_reset = after_reset or GlobalState()
                self._decide(turn)
            else:
                with own_generators.installed():
                    self._decide(turn)

        play.policy_seed, play.settled, play.on_end = policy_seed, {}, on_end
        if id(env) not in self._adapters:
            self._adapters = {id(env): adapter_for(env, self._writer.run["max_steps"], self._scenes)}
        try:
            run_loop(PlainEnvs([self._adapters[id(env)]], iter([play]), rows=1), decide_or_repeat, self._writer)
        except Diverged as error:
            check_generators()
            raise Diverged(str(error).removeprefix(f"episode {number}, ")) from None  # Not the parent's number.
        finally:
            self._writer.log.drop(play)

    def _settled(self, play: _BranchPlay, env: Any) -> dict[Seat, Tree]:
        if not play.replaying:
            return {}
        stored: dict[Seat, Tree] = {seat: seat.stored_action() for seat in play.acting if isinstance(seat, ReplaySeat)}
        if play.length < self._step:
            return stored
        play.replaying = False
        return (
            {}
            if self._action is None
            else snapshot(forced_actions(self._action, play.acting, kind_of(env) is EnvKind.PARALLEL))
        )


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
