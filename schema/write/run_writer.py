"""Creates a run, numbers its episodes, and closes it as complete or not."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arguments import positive_number
from ..errors import Error
from ..records import RunDescription
from ..storage.files import writing
from ..storage.folder import DatabaseFolder
from .change_rules import ChangeRule
from .context import WriteContext
from .encode import ColumnEncoder
from .episode_arrays import EpisodeArrays
from .episode_buffer import EpisodeBuffer, EpisodeRecord
from .file_writer import RunFileWriter
from .shard_writer import ShardWriter
from .spill_file import SpillFile
from .track import Totals

ENDLESS_STEPS = 200_000  # An episode with no `max_steps` gets a hint at this length.


class RunWriter(RunFileWriter):
    """Writes a run's episodes. It creates the run, unless it is `joining` one that other writers may share."""

    def __init__(
        self,
        folder: DatabaseFolder,
        run: RunDescription,
        constants: Mapping[str, Any] | None = None,
        flush_every: float = 30.0,
        joining: bool = False,
    ) -> None:
        positive_number("flush_every", flush_every)
        if joining:
            folder.check_writable()
            folder.require_run(run["id"])
        else:
            check_new_name(folder, run["name"])
            create_run(folder, run, constants)
        super().__init__(folder, {"kind": "episodes", "run": run}, flush_every)
        self._joining = joining
        self.next_number = 0
        self._hinted = False
        self._replayed = np.zeros(1, bool)  # By number. The last stands for all the numbers after it.
        self.write_context.label_counts = {("", column): len(names) for column, names in run["labels"].items()}

    def buffer(self, number: int, seed: int | None, with_frames: bool = False) -> EpisodeBuffer:
        """A new, empty buffer for an episode of this run."""
        return EpisodeBuffer(number, seed, self.write_context, with_frames)

    def replay(self, numbers: np.ndarray) -> None:
        """Note that these episodes are not to be stored, though they will be played."""
        self._replayed = np.zeros(np.max(numbers) + 2, bool)
        self._replayed[numbers] = True

    def is_replayed(self, numbers: np.ndarray) -> np.ndarray:
        return self._replayed.take(numbers, mode="clip")

    def take(self, buffer: EpisodeBuffer, interrupted: bool = False) -> None:
        if buffer.number >= len(self._replayed) or not self._replayed[buffer.number]:
            super().take(buffer, interrupted)

    def hint_if_endless(self, number: int, length: int) -> None:
        """Warn, once in a run, of an episode that may never end."""
        if length >= ENDLESS_STEPS and self.run["max_steps"] is None and not self._hinted:
            self._hinted = True
            self.write_context.warn(
                f"episode {number} has passed {ENDLESS_STEPS:,} steps. If the environment never ends by itself, "
                "stop with Ctrl-C and give max_steps."
            )

    def take_numbers(self, count: int) -> np.ndarray:
        """The next episode numbers, for a run whose episodes are numbered as they come."""
        with self._add_lock:
            self.next_number += count
            return np.arange(self.next_number - count, self.next_number)

    def finish(self) -> None:
        """Close after success. A run with no planned number of episodes is then complete with those it has."""
        open_ended = self.run["planned_episodes"] is None and self.is_open
        with self.guard.installed():
            try:
                if open_ended:
                    self._drain_sources()
                    with self._publish_lock:
                        self.run["planned_episodes"] = self.finished
            finally:
                self.close(even_if_empty=open_ended)

    def abandon(self) -> None:
        """Close after a failure. The run stays incomplete, or is removed if it is new and has no episodes."""
        self.close()
        if not (self.finished or self.interrupted or self._joining) and os.getpid() == self._owner_pid:
            self._folder.discard_run(self.run["id"])


def create_run(
    folder: DatabaseFolder, run: RunDescription, constants: Mapping[str, Any] | None, shared: bool = False
) -> None:
    """Publish a run with no episodes. Other machines may be creating a `shared` one at the same moment."""
    folder.create_run(run["id"])
    spill_file = SpillFile(folder.workspace())
    try:
        header = ShardWriter(spill_file)
        with writing(folder.path):
            header.add(_constants_record(constants, WriteContext(spill_file)))
        folder.publish(run["id"], "run", functools.partial(header.write, description={"kind": "run", "run": run}))
        folder.write_label(run["id"], run["name"], run["tags"])
    except BaseException:
        if not shared:
            folder.discard_run(run["id"])
        raise
    finally:
        spill_file.close()


def check_new_name(folder: DatabaseFolder, name: str | None) -> None:
    """Raise unless the database is writable and has no run of this name."""
    folder.check_writable()
    if name is not None and folder.runs_named(name):
        raise Error(
            f"a run named {name!r} already exists in {folder.path}. Choose another name, or resume it if record or "
            "sweep made it."
        )


def _constants_record(constants: Mapping[str, Any] | None, write_context: WriteContext) -> EpisodeRecord:
    """The run's constants, as the single one-row episode of its run file."""
    if constants is not None and not isinstance(constants, Mapping):
        raise Error(f"constants must be a dict of arrays by name, not a {type(constants).__name__}.")
    arrays, column = EpisodeArrays(), ColumnEncoder(("", "constants"), ChangeRule.OPEN, write_context)
    column.append(constants or {})
    columns = (("constants", column.finish(arrays)),)
    return EpisodeRecord(0, None, Totals(1, 0.0, 0.0, False, False), False, b"", [], arrays, columns, ())
