"""`Database.render`: adds frames to stored episodes by replaying their actions, and checks every observation."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.run import Run
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.catalog import Catalog
from ..schema.trees import Tree
from ..schema.write.log import Ending
from ..schema.write.run_writer import RunWriter
from .envs.describe import adapter_for
from .envs.plain_envs import PlainEnvs
from .envs.training_env import stored_wrappers
from .loop import run_loop
from .policies.turns import Turn
from .replay import (
    Diverged,
    EnvSource,
    ReplayEnv,
    ReplayPlay,
    ReplaySeat,
    check_seed_is_known,
    cure_for_divergence,
    stored_env,
)
from .seeding import global_generators_restored
from .stored import addition_writer, tracks_of


def render(catalog: Catalog, episodes: Run | Episode | Iterable[Episode], env: Any, progress: bool | None) -> None:
    """Add frames, as `Database.render` describes."""
    catalog.folder.check_writable()
    by_run: dict[str, dict[int, Episode]] = {}
    for given in episodes if isinstance(episodes, Iterable) else [episodes]:
        if not isinstance(given, Episode):
            raise Error(f"render takes a run, an episode or a list of episodes, not {given!r:.80}.")
        if given._interrupted:
            raise Error(f"{given._title()} was interrupted, and only finished episodes can be given frames.")
        by_run.setdefault(given.run.id, {})[given.index] = given
    pending = {run_id: _without_frames(Run(catalog, run_id), numbers) for run_id, numbers in by_run.items()}
    done: list[Episode] = []
    bar = progress_bar(progress, "render", sum(map(len, pending.values())), lambda: (len(done), "episodes"))
    with global_generators_restored(), sigterm_as_interrupt(), bar:
        for run_id, to_render in pending.items():
            if to_render:
                run = catalog.get(run_id)
                source = (
                    stored_env(run.description)
                    if env is None
                    else EnvSource(env, None, stored_wrappers(run.description))
                )
                try:
                    with contextlib.closing(
                        addition_writer(catalog.folder, {"kind": "frames", "run": run.description}, run)
                    ) as writer:
                        _replay_all(to_render, source, writer, done)
                finally:
                    catalog.get(run_id)  # Refresh, so that existing Episode objects see their frames.


def _without_frames(run: Run, numbers: Iterable[int]) -> list[Episode]:
    """Those of the numbered episodes that have no frames. Each needs a known seed."""
    to_render = [episode for number in sorted(numbers) if "frame" not in (episode := run[number])]
    for episode in to_render:
        check_seed_is_known(episode)
    return to_render


def _replay_all(episodes: list[Episode], source: EnvSource, writer: RunWriter, done: list[Episode]) -> None:
    with ReplayEnv(source, frames=True) as replay_env:
        for count, episode in enumerate(episodes):
            try:
                replay_env.play(functools.partial(_replay, episode, writer))
            except Diverged as error:
                kept = f" The {count:,} before it have their frames." if count else ""
                raise Error(
                    f"the replay of run {episode.run.name!r} diverged, so its frames would show something else: "
                    f"{error} {cure_for_divergence(writer.run)}{kept}"
                ) from None
            done.append(episode)


def _replay(episode: Episode, writer: RunWriter, env: Any) -> None:
    play = _RenderPlay(writer.log, episode.index, episode, tracks_of(episode).get, with_frames=True)
    try:
        run_loop(
            PlainEnvs([adapter_for(env, len(episode) if episode.truncated else None)], iter([play])), _repeat, writer
        )
    finally:
        writer.log.drop(play)


def _repeat(turn: Turn) -> None:
    for seat in turn.seats:
        assert isinstance(seat, ReplaySeat)
        seat.action = seat.stored_action()


class _RenderSeat(ReplaySeat):
    """It logs nothing, since the episode has all its steps already."""

    __slots__ = ()

    def begin(self, observation: Tree, info: Tree) -> None:
        self.check_first(observation)

    def advance(self, observation: Tree, reward: Any, info: Tree, is_last: bool = False) -> None:
        self.check_next(observation)

    def add_reward(self, reward: Any) -> None:
        pass

    def set_done(self, terminated: bool, truncated: bool) -> None:
        assert self.play.endings is not None
        self.play.endings[self.spec.agent] = Ending()


class _RenderPlay(ReplayPlay):
    __slots__ = ()
    seat_type = _RenderSeat

    def end(self, interrupted: bool = False) -> None:
        if self.length != len(self.stored) or set(self.endings or [""]) != set(self.stored.agents):
            raise Diverged(f"episode {self.number} ended after {self.length} steps, not {len(self.stored)}.")
        super().end()
