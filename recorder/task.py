"""Records some of a run's episodes in the current process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..schema.records import RunDescription
from ..schema.reset_options import options_of
from ..schema.storage.folder import DatabaseFolder
from ..schema.write.episode_buffer import EpisodeBuffer
from ..schema.write.run_writer import RunWriter
from .envs.array_runner import ArrayRunner
from .envs.describe import adapter_for
from .envs.environments import EnvKind, kind_of
from .envs.simulators.interface import Simulator
from .envs.simulators.plain import PlainEnvs
from .envs.simulators.recognise import check_can_reset_each, open_simulator
from .envs.vector_runner import VectorEnvRunner
from .loop import EnvRunner, PlainEnvRunner, record_episodes
from .options import RecordOptions
from .policies.dispatch import open_policy
from .policies.interface import Policy
from .policies.native import can_take_all_rows, needs_all_rows
from .starts import options_by_seed, seed_of


@dataclass(frozen=True)
class Progress:
    """How much has been recorded, for the progress bar."""

    episodes: int = 0  # Finished ones.
    steps: int = 0  # Including those of episodes in progress.
    total_reward: float = 0.0  # The sum of the finished episodes' returns.

    def __add__(self, other: "Progress") -> "Progress":
        return Progress(
            self.episodes + other.episodes, self.steps + other.steps, self.total_reward + other.total_reward
        )


class Task:
    """A set of episodes to record with one writer: a whole run, or the portion that one worker was given."""

    def __init__(self, folder: DatabaseFolder, run: RunDescription, options: RecordOptions) -> None:
        self.run_writer = RunWriter(folder, run, flush_every=options.flush_every, joining=True)
        self._options = options
        self._runner: EnvRunner | None = None

    def record(self, envs: list[Any], policy: Policy, numbers: Sequence[int]) -> None:
        """Record the numbered episodes, and close the writer."""
        try:
            options, simulator = self._options, self._simulator_for(envs, policy, numbers)
            if simulator is not None and not simulator.has_plain_sub_envs:
                numbers = self._with_gaps_replayed(simulator, numbers)
            if simulator is not None and _decides_for_all(simulator, policy):
                ArrayRunner(simulator, self.run_writer, numbers, options.with_frames, options.max_steps).record(policy)
                return
            with open_policy(policy) as decide:
                self._runner = runner = self._make_runner(envs, simulator, numbers)
                record_episodes(self.run_writer, runner, decide)
        finally:
            self.run_writer.close()

    def progress(self) -> Progress:
        """The progress so far. Another thread may poll this, so a progress bar adds no work to a step."""
        buffers = [] if self._runner is None else self._runner.buffers()
        episodes, steps, total_reward = self.run_writer.progress()
        return Progress(episodes, steps + sum(one.length for one in buffers if not one.finalized), total_reward)

    def _simulator_for(self, envs: list[Any], policy: Policy, numbers: Sequence[int]) -> Simulator | None:
        """The environments as an array simulator, if they are one or the policy needs one."""
        options, kind = self._options, kind_of(envs[0])
        if kind is not EnvKind.VECTOR:
            if kind is EnvKind.SINGLE and needs_all_rows(policy):
                return PlainEnvs(envs, options.num_envs, options_by_seed(self.run_writer.run, numbers))
            return None
        simulator = open_simulator(envs[0], options.autoreset, options.with_frames > 0, options.num_envs)
        if "seeds" in self.run_writer.run:  # A seeded reset after each episode then takes the autoreset's place.
            check_can_reset_each(simulator, self.run_writer.run["seeds"], None)  # A resume need not repeat them.
            simulator.autoreset = "disabled"
        simulator.warn = self.run_writer.write_context.warn
        return simulator

    def _with_gaps_replayed(self, simulator: Simulator, numbers: Sequence[int]) -> Sequence[int]:
        """The episodes to play on a simulator whose episodes have no seeds of their own.

        A recording that was stopped has kept its short episodes and lost its long ones. Fresh episodes in their place
        would favour short ones, and could repeat stored ones. So it is played again from its start.
        """
        part, parts = self._options.part or (0, 1)
        if numbers[-1] - numbers[0] > parts * (len(numbers) - 1):
            wanted, numbers = numbers, range(part, numbers[-1] + 1, parts)
            self.run_writer.replay(np.setdiff1d(numbers, wanted))
        if not simulator.takes_seed and numbers[0] != 0:
            simulator.warn_once(
                "takes its seed when it is made, so these episodes start as the run's first ones did unless it was "
                "made with another. Record it in one call, without workers, part or resume."
            )
        return numbers

    def _make_runner(self, envs: list[Any], simulator: Simulator | None, numbers: Sequence[int]) -> EnvRunner:
        run_writer, with_frames, max_steps = self.run_writer, self._options.with_frames, self._options.max_steps
        if simulator is not None:
            return VectorEnvRunner(simulator, run_writer, numbers, with_frames, max_steps)
        adapters = [adapter_for(env, max_steps) for env in envs]
        return PlainEnvRunner(adapters, map(self._buffer, numbers), run_writer.add)

    def _buffer(self, number: int) -> EpisodeBuffer:
        run = self.run_writer.run
        buffer = self.run_writer.buffer(number, seed_of(run, number), number < self._options.with_frames)
        if "reset_options" in run:
            buffer.reset_options = options_of(run, number)
        return buffer


def _decides_for_all(simulator: Simulator, policy: Policy) -> bool:
    """Whether the policy is given whole arrays.

    Plain sub-environments keep a generator for each episode, so that an episode does not depend on their number.
    """
    return can_take_all_rows(policy) and (needs_all_rows(policy) or not simulator.has_plain_sub_envs)
