"""Records some of a run's episodes in the current process."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ..schema.records import RunDescription
from ..schema.reset_options import options_of
from ..schema.storage.folder import DatabaseFolder
from ..schema.write.run_writer import RunWriter
from .envs.array_envs import ArrayEnvs
from .envs.describe import adapter_for, setting_of
from .envs.plain_envs import PlainEnvs
from .envs.scenes import Scenes
from .envs.simulators.interface import Simulator
from .envs.simulators.recognise import check_can_reset_each, open_simulator
from .loop import Environments, run_loop
from .options import RecordOptions
from .policies.dispatch import needs_of, open_policy
from .policies.interface import Policy
from .seats import Play
from .starts import seed_of


def open_writer(folder: DatabaseFolder, run: RunDescription, options: RecordOptions) -> RunWriter:
    writer = RunWriter(folder, {"kind": "episodes", "run": run}, options.flush_every, with_frames=options.with_frames)
    writer.may_be_endless = run["max_steps"] is None
    return writer


def record_episodes(
    writer: RunWriter, envs: list[Any], policy: Policy, numbers: Sequence[int], options: RecordOptions
) -> None:
    """Record the numbered episodes. The caller closes the writer, which keeps the steps so far after any failure."""
    setting = setting_of(envs, options.num_envs)
    needs = functools.partial(needs_of, policy, setting=setting)
    played: Environments
    if setting.is_simulator:
        simulator = open_simulator(envs[0], options.autoreset, options.with_frames > 0, options.num_envs)
        if "seeds" in writer.run:  # A seeded reset after each episode then takes the autoreset's place.
            check_can_reset_each(simulator, writer.run["seeds"], None)  # A resume need not repeat them.
            simulator.autoreset = "disabled"
        played = ArrayEnvs(
            simulator, writer, _to_play(simulator, numbers, options), numbers, needs, options.with_frames, options.scene
        )
    else:
        rows = options.num_envs if any(needs(spec).all_rows for spec in setting.specs) else 0
        scenes = Scenes(writer, options.scene)
        adapters = [adapter_for(env, options.max_steps, scenes) for env in envs]
        played = PlainEnvs(adapters, _plays(writer, numbers, options.with_frames), writer.log, rows)
        writer.before_close.append(played.interrupt)
    with open_policy(policy, setting) as decide:
        run_loop(played, decide, writer)


def _to_play(simulator: Simulator, numbers: Sequence[int], options: RecordOptions) -> Sequence[int]:
    """The episodes to play, so that the wanted ones are a fair sample even without seeds of their own.

    A recording that was stopped has kept its short episodes and lost its long ones. Fresh episodes in their place
    would favour short ones, and could repeat stored ones. So it is played again from its start. So is any on a
    simulator that takes no seed, since that would begin with the run's first episodes again.
    """
    part, parts = options.part or (0, 1)
    has_gaps = numbers[-1] - numbers[0] > parts * (len(numbers) - 1)
    is_replayed = not simulator.has_plain_sub_envs and (has_gaps or not simulator.takes_seed)
    return range(part, numbers[-1] + 1, parts) if is_replayed else numbers


def _plays(writer: RunWriter, numbers: Sequence[int], with_frames: int) -> Iterator[Play]:
    run, has_options = writer.run, "reset_options" in writer.run
    for number in numbers:
        seed = seed_of(run, number)
        play = Play(writer.log, number, seed, seed, number < with_frames)
        if has_options:
            play.reset_options = options_of(run, number)
        yield play
