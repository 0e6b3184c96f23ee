"""`Database.render`: adds frames to stored episodes by replaying their actions, and checks every observation."""

import functools
from collections.abc import Iterable
from typing import Any

from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.reset_options import options_of
from ..schema.run import Run
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.catalog import Catalog
from ..schema.write.additions import AdditionBuffer
from ..schema.write.context import WriteContext
from ..schema.write.episode_buffer import EpisodeBuffer
from ..schema.write.file_writer import RunFileWriter
from ..schema.write.raggedness import AgentRaggedness
from ..schema.write.track import Track
from .agent_state import AgentState
from .envs.describe import adapter_for
from .envs.training_env import stored_wrappers
from .loop import PlainEnvRunner, run_loop
from .replay import Diverged, EnvSource, ReplayEnv, StoredSteps, check_seed_is_known, cure_for_divergence, stored_env
from .seeding import global_generators_restored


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
    run_writers: list[RunFileWriter] = []

    def status() -> tuple[int, str]:
        return sum(run_writer.finished for run_writer in run_writers), "episodes"

    with global_generators_restored(), progress_bar(progress, "render", sum(map(len, pending.values())), status):
        for run_id, to_render in pending.items():
            if to_render:
                run = catalog.get(run_id).description
                source = stored_env(run) if env is None else EnvSource(env, None, stored_wrappers(run))
                run_writers.append(RunFileWriter(catalog.folder, {"kind": "frames", "run": run}, 30.0))
                try:
                    _replay_all(to_render, source, run_writers[-1])
                finally:
                    run_writers[-1].close()
                    catalog.get(run_id)  # Refresh, so that existing Episode objects see their frames.


def _without_frames(run: Run, numbers: Iterable[int]) -> list[Episode]:
    """Those of the numbered episodes that have no frames. Each needs a known seed."""
    to_render = [episode for number in sorted(numbers) if "frame" not in (episode := run[number])]
    for episode in to_render:
        check_seed_is_known(episode)
    return to_render


def _replay_all(episodes: list[Episode], source: EnvSource, run_writer: RunFileWriter) -> None:
    with ReplayEnv(source, frames=True) as replay_env:
        for episode in episodes:
            try:
                replay_env.play(functools.partial(_replay, episode, run_writer))
            except Diverged as error:
                kept = f" The {run_writer.finished:,} before it have their frames." if run_writer.finished else ""
                raise Error(
                    f"the replay of run {episode.run.name!r} diverged, so its frames would show something else: "
                    f"{error} {cure_for_divergence(run_writer.run)}{kept}"
                ) from None


def _replay(episode: Episode, run_writer: RunFileWriter, env: Any) -> None:
    buffer = _ReplayBuffer(episode, run_writer.write_context)

    def check_and_store(buffer: EpisodeBuffer) -> None:
        if buffer.length != len(episode) or buffer.tracks.keys() != set(episode.agents):
            raise Diverged(f"episode {episode.index} ended after {buffer.length} steps, not {len(episode)}.")
        run_writer.add(buffer)

    adapter = adapter_for(env, len(episode) if episode.truncated else None, check_actions=False)
    run_loop(PlainEnvRunner([adapter], iter([buffer]), check_and_store), _repeat_stored_actions, run_writer.guard)


def _repeat_stored_actions(agent_states: list[AgentState]) -> None:
    for agent_state in agent_states:
        assert isinstance(agent_state.track, _CheckedTrack)
        agent_state.action = agent_state.track.stored.next_action(agent_state)


class _ReplayBuffer(AdditionBuffer):
    """Collects a replay's frames. Its tracks compare the steps with the stored ones."""

    __slots__ = ()

    def __init__(self, episode: Episode, write_context: WriteContext) -> None:
        super().__init__(episode, write_context, with_frames=True)
        self.reset_options = options_of(episode._snapshot.description, episode.index)

    def track(self, agent: str = "", raggedness: AgentRaggedness = (None, None)) -> Track:
        self.tracks[agent] = track = _CheckedTrack(StoredSteps(self.episode, agent), self.write_context)
        return track


class _CheckedTrack(Track):
    """A track that stores nothing, and raises `Diverged` if an observation differs from the stored one."""

    __slots__ = ("stored",)

    def __init__(self, stored: StoredSteps, write_context: WriteContext) -> None:
        super().__init__("", write_context)
        self.stored = stored

    def begin(self, observation: Any, info: Any) -> None:
        self.stored.check_first(observation)

    def advance(self, observation: Any, reward: Any, info: Any) -> None:
        self.stored.check_next(observation)

    def add_reward(self, reward: Any) -> None:
        pass
