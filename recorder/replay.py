"""Plays a stored episode again from its seed, and checks it against what was stored. `render` and `branch` use it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..schema.episode import Episode
from ..schema.errors import Error, listing
from ..schema.records import EnvDescription, RunDescription
from ..schema.reset_options import options_of
from ..schema.trees import Tree
from ..schema.values import equals_stored
from ..schema.write.flatten import snapshot
from ..schema.write.log import Log
from .envs import environments
from .envs.describe import kwargs_to_remake
from .envs.environments import EnvKind, Wrapped, kind_of
from .envs.training_env import stored_wrappers
from .envs.zoo_wrappers import Wrappers
from .seats import LoggedSeat, Play
from .stored import StoredTrack

# What `gymnasium.make` and `make_vec` add by themselves.
_DEFAULT_WRAPPERS = ("PassiveEnvChecker", "OrderEnforcing", "TimeLimit", "SyncVectorEnv", "AsyncVectorEnv")
_END = object()


class Diverged(Error):
    """The replay differs from the stored episode."""


class EnvSource(NamedTuple):
    """An environment in any form that `record` accepts, and the arguments to make it with."""

    env: Any
    kwargs: dict[str, Any]


def stored_env(run: RunDescription, given: Any = None, more: Wrappers = ()) -> EnvSource:
    """The environment that a run was recorded in, or the `given` one, in the run's RL Zoo wrappers and `more`."""
    wrappers = [*stored_wrappers(run), *(wrapper for wrapper in more if wrapper not in stored_wrappers(run))]
    if given is not None:
        return EnvSource(Wrapped(environments.resolve_id(given), wrappers), {})
    # Only a registered id is accepted. "module:Name-v0" would import a module, and the database may be untrusted.
    if not environments.is_registered(run["env"]):
        raise Error(
            f"the run {run['name']!r} was recorded in {run['env']!r}, which is no Gymnasium id here. Pass env (--env)."
        )
    return EnvSource(Wrapped(environments.resolve_id(run["env"]), wrappers), kwargs_to_remake(run))


def check_seed_is_known(episode: Episode) -> None:
    if episode.seed is None:
        raise Error(f"{episode._title()} cannot be replayed, because its seed is not known.")


def custom_wrappers(run: EnvDescription) -> list[str]:
    return [wrapper["name"] for wrapper in run["wrappers"] if wrapper["name"] not in _DEFAULT_WRAPPERS]


def cure_for_divergence(run: RunDescription) -> str:
    wrappers = f", with the wrappers {listing(custom)}" if (custom := custom_wrappers(run)) else ""
    return f"Pass env as it was recorded{wrappers}, with the same package versions."


class ReplayEnv(contextlib.ExitStack):
    """The environment that episodes are replayed in. It is made on first use, and closed on exit."""

    def __init__(self, source: EnvSource, frames: bool) -> None:
        super().__init__()
        self._source, self._frames = source, frames
        self._env: Any = None
        self._used = False

    def get(self) -> Any:
        if self._env is None:
            self.close()
            [env] = self.enter_context(environments.opened(*self._source, count=1, frames=self._frames))
            if kind_of(env) is EnvKind.VECTOR:
                raise Error("a replay plays one episode at a time. Pass a plain environment, not a vector.")
            self._env, self._used = env, False
        return self._env

    def play(self, replay: Callable[[Any], None]) -> None:
        """Call `replay` with the environment, and once more if it raises `Diverged`.

        `reset(seed)` does not clear the state of every environment. So a replay that diverges in a used environment is
        retried in a new one, and one that diverges in a new environment is retried in the same, now used, one.
        """
        env = self.get()
        was_used, self._used = self._used, True
        try:
            return replay(env)
        except Diverged:
            if was_used and not environments.is_instance(self._source.env):
                self._env = None
        env, self._used = self.get(), True
        return replay(env)


class ReplayPlay(Play):
    """Plays `stored` again. While `replaying`, its seats compare what they see with the steps that `track` gives."""

    __slots__ = ("replaying", "stored", "track")

    def __init__(
        self, log: Log, number: int, stored: Episode, track: Callable[[str], StoredTrack | None], with_frames: bool
    ) -> None:
        assert stored.seed is not None
        super().__init__(log, number, stored.seed, stored.seed, with_frames)
        self.reset_options = options_of(stored._snapshot.description, stored.index)
        self.stored, self.track, self.replaying = stored, track, True


class ReplaySeat(LoggedSeat):
    """Each method raises `Diverged` where the replay differs from the agent's stored steps."""

    __slots__ = ("_actions", "_observations", "_times", "rewards")
    play: ReplayPlay

    def check_first(self, observation: Tree) -> None:
        if (track := self.play.track(self.spec.agent)) is None:
            raise Diverged(f"episode {self.play.stored.index} has no agent {self.spec.agent!r}.")
        self._observations, self._actions, self._times, self.rewards = (
            iter(track(name)) for name in ("observation", "action", "t", "reward")
        )
        if not equals_stored(observation, next(self._observations)):
            raise self.error_at_step(Diverged("the observation after reset differs from the stored one."))

    def check_next(self, observation: Tree) -> None:
        stored = next(self._observations)
        if stored is not None and not equals_stored(observation, stored):
            raise self.error_at_step(Diverged("the observation that follows differs from the stored one."))

    def stored_action(self) -> Tree:
        if (action := next(self._actions, _END)) is _END:
            raise self.error_at_step(Diverged("it goes on after its stored end."))
        if next(self._times) != self.play.length:
            raise self.error_at_step(Diverged("it did not act on this step of the stored episode."))
        return snapshot(action)
