"""Plays the episodes of a branch: the parent's steps again, checked, and then the policy's."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..schema.episode import Episode
from ..schema.records import branch_step
from ..schema.trees import Tree
from ..schema.values import as_reward
from ..schema.write.flatten import snapshot
from ..schema.write.run_writer import RunWriter
from .envs.adapter import EnvAdapter
from .envs.describe import adapter_for, setting_of
from .envs.environments import EnvKind, kind_of
from .envs.plain_envs import PlainEnvs
from .envs.scenes import Scenes
from .forced_actions import forced_actions
from .loop import run_loop
from .policies.dispatch import fixed_rows, open_policy
from .policies.interface import Policy
from .policies.turns import Decide, Turn
from .replay import Diverged, EnvSource, ReplayEnv, ReplayPlay, ReplaySeat
from .seats import NO_OUTPUTS, Outputs, Seat
from .seeding import GlobalState, OwnGlobalGenerators
from .stored import tracks_of


class BranchWork(NamedTuple):
    """Its `run` is a job's work. In this process, it is also given the environment that is open already."""

    parent: Episode
    source: EnvSource
    policy: Policy
    action: Any
    num_envs: int
    with_frames: int
    scene: bool | None

    def run(self, opened: list[ReplayEnv], writer: RunWriter, numbers: Sequence[int]) -> None:
        with contextlib.ExitStack() as exits:
            missing = range(len(opened), min(self.num_envs, len(numbers)))
            envs = [*opened, *(exits.enter_context(ReplayEnv(self.source, self.with_frames > 0)) for _ in missing)]
            setting = setting_of([env.get() for env in envs], self.num_envs)
            decide = exits.enter_context(open_policy(self.policy, setting))
            _Brancher(self, writer, decide, fixed_rows(self.policy, setting)).play(numbers, envs)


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
            found = reward if type(reward) is float else float(np.sum(as_reward(reward), dtype=float))
            if (stored := next(self.rewards, None)) is not None and found != stored and not _is_close(found, stored):
                raise self.error_at_step(Diverged(f"the reward is {found}, and the stored one is {stored}."))
        super().advance(observation, reward, info, is_last)


def _is_close(found: float, stored: float) -> bool:
    """A reward may have been stored as a float32, or computed by another processor."""
    return math.isnan(stored) or math.isclose(found, stored, rel_tol=1e-6, abs_tol=1e-6)


class _BranchPlay(ReplayPlay):
    """`settled` has the actions of this step that are not the policy's to choose. `on_end` may still refuse it."""

    __slots__ = ("on_end", "settled", "settled_at")
    seat_type = _BranchSeat
    on_end: "Callable[[_BranchPlay], None]"
    settled: dict[Seat, Tree]
    settled_at: int

    def end(self, interrupted: bool = False) -> None:
        self.on_end(self)
        super().end()


class _SharedGenerators(Exception):
    """An episode has drawn from the global generators, while the environment and the policy shared them."""


class _Brancher:
    """Records the episodes of a branch.

    The environment must get the global random numbers that it got in the parent, and the policy those of its own
    seed. That takes one episode at a time, and swapping the generators on every step, which is slow and changes nothing
    unless one of the two draws. So episodes are played without that, until one shows that the generators have moved.
    """

    def __init__(self, job: BranchWork, writer: RunWriter, decide: Decide, rows: int) -> None:
        self._job, self._writer, self._decide, self._rows = job, writer, decide, rows
        self._tracks = tracks_of(job.parent, keep=True)
        self._scenes = Scenes(writer, job.scene)
        self._adapters: dict[int, EnvAdapter] = {}
        self._finished: set[int] = set()
        self._must_swap = False

    def play(self, numbers: Sequence[int], envs: Sequence[ReplayEnv]) -> None:
        if len(envs) > 1:  # Any episodes that this leaves are played alone, with a retry.
            with contextlib.suppress(_SharedGenerators, Diverged):
                self._play(numbers, *(env.get() for env in envs))
        for number in (number for number in numbers if number not in self._finished):
            try:
                envs[0].play(functools.partial(self._play, [number]))
            except _SharedGenerators:
                self._must_swap = True
                envs[0].play(functools.partial(self._play, [number]))

    def _play(self, numbers: Sequence[int], *envs: Any) -> None:
        job, log, first_seed = self._job, self._writer.log, self._writer.run["seed"] or 0
        own_generators = OwnGlobalGenerators(first_seed + numbers[0]) if self._must_swap else None
        after_reset: GlobalState | None = None  # It is the same for all, since they have one seed.

        def check_generators() -> None:
            if after_reset is not None and after_reset != GlobalState():
                raise _SharedGenerators

        def on_end(play: _BranchPlay) -> None:
            check_generators()
            if play.replaying:
                raise Diverged(f"it ended after {play.length} steps, before step {self._step_of(play)}.")
            self._finished.add(play.number)

        def plays() -> Iterator[_BranchPlay]:
            for number in numbers:
                play = _BranchPlay(log, number, job.parent, self._tracks.get, number < job.with_frames)
                play.policy_seed, play.settled, play.settled_at, play.on_end = first_seed + number, {}, -1, on_end
                yield play

        def decide_or_repeat(turn: Turn) -> None:
            """The policy is also asked on settled steps, so that its memory has them."""
            nonlocal after_reset
            for seat in turn.seats:
                play = seat.play
                if type(play) is _BranchPlay and (play.replaying or play.settled) and play.settled_at != play.length:
                    play.settled, play.settled_at = self._settled(play, envs[0]), play.length
            if own_generators is None:
                after_reset = after_reset or GlobalState()
                self._decide(turn)
            else:
                with own_generators.installed():
                    self._decide(turn)

        known, max_steps = self._adapters, self._writer.run["max_steps"]
        self._adapters = {id(env): known.get(id(env)) or adapter_for(env, max_steps, self._scenes) for env in envs}
        try:
            run_loop(PlainEnvs([*self._adapters.values()], plays(), rows=self._rows), decide_or_repeat, self._writer)
        except Diverged as error:
            check_generators()
            raise Diverged(str(error).removeprefix(f"episode {numbers[0]}, ")) from None  # Not the parent's number.
        finally:
            for play in list(log.open.values()):
                log.drop(play)

    def _step_of(self, play: _BranchPlay) -> int:
        return branch_step(self._writer.run["parent"], play.number)

    def _settled(self, play: _BranchPlay, env: Any) -> dict[Seat, Tree]:
        if not play.replaying:
            return {}
        stored: dict[Seat, Tree] = {seat: seat.stored_action() for seat in play.acting if isinstance(seat, ReplaySeat)}
        if play.length < self._step_of(play):
            return stored
        play.replaying = False
        if self._job.action is None:
            return {}
        return snapshot(forced_actions(self._job.action, play.acting, kind_of(env) is EnvKind.PARALLEL))
