"""The job of recording a run, as it is sent to workers."""

import contextlib
import copy
import warnings
from collections.abc import Sequence
from typing import Any

import cloudpickle
import gymnasium

from ...schema.records import RunDescription
from ...schema.storage.folder import DatabaseFolder
from ...schema.write.run_writer import RunWriter
from ..envs import environments
from ..options import RecordOptions
from ..task import open_writer, record_episodes


class RecordJob:
    """A `Job` that makes its environments anew for each task."""

    def __init__(
        self, folder: DatabaseFolder, env: Any, policy: Any, run: RunDescription, options: RecordOptions
    ) -> None:
        self._database = folder.path
        self._env = environments.resolve_id(env)
        self._registry = _pickled_registry() if callable(env) else []
        self._policy = policy
        self._run = run
        self._options = copy.copy(options)
        self._options.executor = self._options.constants = None
        self._options.seeds = self._options.reset_options = None  # A task reads them from the run.

    def open_writer(self) -> RunWriter:
        return open_writer(DatabaseFolder(self._database), self._run, self._options)

    def run(self, writer: RunWriter, numbers: Sequence[int]) -> None:
        options = self._options
        count = min(options.num_envs, len(numbers))
        _register(self._registry)
        with environments.opened(self._env, options.env_kwargs, count, options.with_frames > 0) as envs:
            record_episodes(writer, envs, self._policy, numbers, options)


def _pickled_registry() -> list[bytes]:
    """Gymnasium's specs, for a function that makes an id which the main script registered. Workers do not run that.

    Each is pickled alone, since one that cannot be sent matters only if the function asks for it.
    """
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
            spec = cloudpickle.loads(pickled)
            gymnasium.registry[spec.id] = spec
