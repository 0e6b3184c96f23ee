"""`Database.render`: adds frames to stored episodes by replaying their actions, and checks every observation."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.run import Run
from ..schema.storage.catalog import Catalog
from ..schema.trees import Tree
from ..schema.write.log import Ending
from ..schema.write.run_writer import RunWriter
from .additions import Episodes, add_visuals, episodes_at, lacking_visuals
from .envs.describe import adapter_for
from .envs.env_scene import rendering_changes_physics
from .envs.plain_envs import PlainEnvs
from .loop import run_loop
from .policies.turns import Turn
from .replay import (
    Diverged,
    ReplayEnv,
    ReplayPlay,
    ReplaySeat,
    check_seed_is_known,
    cure_for_divergence,
    stored_env,
)
from .stored import tracks_of

_SCENE_INSTEAD = (
    "This environment changes its own physics when it renders. Its scene changes nothing, and a video is drawn from "
    "that where there are no frames."
)


def render(
    catalog: Catalog,
    episodes: Episodes,
    env: Any,
    env_kwargs: Mapping[str, Any] | None,
    overwrite: bool,
    progress: bool | None,
) -> None:
    """Add frames, as `Database.render` describes."""
    if not isinstance(env_kwargs, Mapping | None):
        raise Error(f"env_kwargs must be a dict, not {env_kwargs!r:.80}.")
    may_differ = bool(env_kwargs) or env is not None  # It may be another camera.
    wanted = lacking_visuals(catalog, episodes, "render", "frame", overwrite, warns=may_differ)
    for run, numbers in wanted.items():
        for episode in episodes_at(run, numbers):
            check_seed_is_known(episode)
    add_visuals(wanted, "frame", overwrite, functools.partial(_replay_all, env, dict(env_kwargs or {})), progress)


def _replay_all(env: Any, kwargs: dict[str, Any], run: Run, writer: RunWriter, numbers: Sequence[int]) -> None:
    source = stored_env(writer.run, env)
    source.kwargs.update(kwargs)
    with ReplayEnv(source, frames=True) as replay_env:
        for count, episode in enumerate(episodes_at(run, numbers)):
            try:
                replay_env.play(functools.partial(_replay, episode, writer))
            except Diverged as error:
                kept = f" The {count:,} before it have their frames." if count else ""
                is_disturbed = rendering_changes_physics(replay_env.get())
                cure = _SCENE_INSTEAD if is_disturbed else cure_for_divergence(writer.run)
                raise Error(
                    f"the replay of run {episode.run.name!r} diverged, so its frames would show something else: "
                    f"{error} {cure}{kept}"
                ) from None


def _replay(episode: Episode, writer: RunWriter, env: Any) -> None:
    play = _RenderPlay(writer.log, episode.index, episode, tracks_of(episode).get, with_frames=True)
    adapter = adapter_for(env, len(episode) if episode.truncated else None)
    try:
        run_loop(PlainEnvs([adapter], iter([play])), _repeat, writer)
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
