"""The job of recording a run's episodes, in this process or in workers."""

import contextlib
import copy
import functools
import pickle
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium

from ..schema.records import FileDescription, RunDescription
from ..schema.reset_options import options_of
from ..schema.storage.catalog import Catalog
from ..schema.write.run_writer import ALL_EPISODES, RunWriter
from .envs import environments
from .envs.array_envs import ArrayEnvs
from .envs.describe import adapter_for, setting_of
from .envs.plain_envs import PlainEnvs
from .envs.scenes import Scenes
from .envs.simulators.interface import Simulator
from .envs.simulators.recognise import check_can_reset_each, open_simulator
from .loop import Environments, run_loop
from .options import RecordOptions
from .plan import RunPlan
from .policies.dispatch import fixed_rows, needs_of, open_policy
from .policies.interface import Policy
from .seats import Play
from .seeding import seed_of
from .workers.worker import Job


def record_job(
    catalog: Catalog, plan: RunPlan, env: Any, envs: list[Any], policy: Policy, options: RecordOptions
) -> Job:
    """`envs` were made from `env`. This process plays in those, and a worker makes its own for each task."""
    if options.in_process:
        work = functools.partial(_record, envs, policy, options)
    else:
        sent = copy.copy(options)
        sent.executor = sent.constants = sent.seeds = sent.reset_options = None  # A task reads them from the run.
        registry = _pickled_registry() if callable(env.env if isinstance(env, environments.Wrapped) else env) else []
        work = functools.partial(_record_in_worker, environments.resolve_id(env), registry, policy, sent)
    writer = functools.partial(open_writer, catalog, plan.run, options.flush_every, options.with_frames)
    setting = setting_of(envs, options.num_envs)
    return Job(plan.run["id"], plan.numbers, writer, work, setting.num_envs, setting.is_simulator)


def open_writer(
    catalog: Catalog, run: RunDescription, flush_every: float = 30.0, with_frames: int = ALL_EPISODES
) -> RunWriter:
    description: FileDescription = {"kind": "episodes", "run": run}
    return RunWriter(catalog.folder, description, flush_every, with_frames=with_frames, may_be_endless=True)


def _record_in_worker(
    env: Any, registry: list[bytes], policy: Policy, options: RecordOptions, writer: RunWriter, numbers: Sequence[int]
) -> None:
    _register(registry)
    count = min(options.num_envs, len(numbers))
    with environments.opened(env, options.env_kwargs, count, options.with_frames > 0) as envs:
        _record(envs, policy, options, writer, numbers)


def _record(envs: list[Any], policy: Policy, options: RecordOptions, writer: RunWriter, numbers: Sequence[int]) -> None:
    """Record the numbered episodes. The caller closes the writer, which keeps the steps so far after any failure."""
    setting = setting_of(envs, options.num_envs)
    played: Environments
    if setting.is_simulator:
        simulator = open_simulator(envs[0], options.autoreset, options.with_frames > 0, options.num_envs)
        if "seeds" in writer.run:  # A seeded reset after each episode then takes the autoreset's place.
            check_can_reset_each(simulator, writer.run["seeds"], None)  # A resume need not repeat them.
            simulator.autoreset = "disabled"
        needs, to_play = functools.partial(needs_of, policy, setting=setting), _to_play(simulator, numbers, options)
        played = ArrayEnvs(simulator, writer, to_play, numbers, needs, options.with_frames, options.scene)
    else:
        rows = fixed_rows(policy, setting)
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


def _pickled_registry() -> list[bytes]:
    """Gymnasium's specs, for a function that makes an id which the main script registered. Workers do not run that.

    Each is pickled alone, since one that cannot be sent matters only if the function asks for it.
    """
    import cloudpickle

    specs = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):
            specs.append(cloudpickle.dumps(spec))
    return specs


def _register(pickled_specs: list[bytes]) -> None:
    if pickled_specs:  # A package that is imported later registers its own ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for pickled in pickled_specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled)
            gymnasium.registry[spec.id] = spec
