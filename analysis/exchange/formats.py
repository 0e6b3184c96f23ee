"""The table of formats that rollbook imports and exports, and the protocols that their code implements.

To add a format, write a module or a package beside this one and add a row to `FORMATS`.

Rows name their code as text, and it is imported on first use. The command line reads the table as it starts, so this
module must not import NumPy, h5py or Arrow.
"""

from __future__ import annotations

import abc
import importlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from .omissions import Omissions
    from .source import SourceDataset
    from .step_table import StepTable


class Reader(Protocol):
    """Recognises and opens the datasets of one format. A subclass needs only `recognises` and `open`.

    Every import loads every reader, so a reader imports an optional library only inside `open`.
    """

    @abc.abstractmethod
    def recognises(self, path: Path) -> bool:
        """Whether a file or folder is one dataset of this format, even a damaged one."""

    @abc.abstractmethod
    def open(self, path: Path) -> AbstractContextManager[SourceDataset]:
        """Open a recognised path. For a damaged dataset, raise a `ValueError` that says what is wrong."""

    def search(self, folder: Path) -> Iterable[Path]:
        """The datasets inside a folder that is not a dataset itself."""
        return ()

    def find_by_id(self, dataset_id: str) -> Path | None:
        """The path of a downloaded dataset, or None if the format has no ids.

        For an unknown id, raise `NotFound` with a sentence that says where to get the dataset.
        """
        return None


class ExportJob(NamedTuple):
    """Everything that a writer is given."""

    table: StepTable
    constants: Mapping[str, Mapping[str, Any]]  # By run id.
    path: Path  # The temporary file or folder to write.
    target: Path  # The path that the user asked for.
    omissions: Omissions
    report_progress: Callable[[float], None]  # Takes the fraction that is done.


class Writer(Protocol):
    """A function that writes the steps to `job.path`, and lists what it cannot hold in `job.omissions`."""

    def __call__(self, job: ExportJob) -> None: ...


class OutputFolder(Protocol):
    """How to check and replace the output of a format that is a folder, and not one file."""

    @abc.abstractmethod
    def check(self, target: Path, overwrite: bool) -> None:
        """Raise an `Error` unless the export may write at `target`."""

    @abc.abstractmethod
    def creating(self, target: Path) -> AbstractContextManager[Path]:
        """A temporary folder that is moved into place if the block succeeds."""


class Format(NamedTuple):
    """A row of `FORMATS`. Code is named as "module:attribute", relative to this package."""

    name: str
    description: str  # Names one dataset, in help and in messages.
    reader: str | None = None  # A `Reader` class, if the format can be imported.
    writer: str | None = None  # A `Writer` function, if it can be exported.
    output_folder: str | None = None  # An `OutputFolder` class, if the export is a folder.
    endings: tuple[str, ...] = ()  # An export in any other format refuses a name with one of these endings.
    steps_only: bool = True  # It has no place for reset infos, reset options or a run's constants.
    multi_agent: bool = True  # If not, each agent's steps become an episode of their own.
    is_for_robots: bool = False  # It holds frames, as one more camera, and the annotation `success`.
    constants: tuple[str, ...] = ()  # Those of an import that its writer sees to.

    def load_reader(self) -> Reader:
        assert self.reader is not None
        return _load(self.reader)()

    def load_writer(self) -> Writer:
        assert self.writer is not None
        return _load(self.writer)

    def load_output_folder(self) -> OutputFolder | None:
        return None if self.output_folder is None else _load(self.output_folder)()


# Readers are asked in this order. d4rl accepts any HDF5 file, so other HDF5 formats go above it.
FORMATS = (
    Format(
        "minari",
        "a Minari dataset",
        reader="minari.reader:MinariReader",
        writer="minari.writer:write_minari",
        output_folder="minari.folder:MinariFolder",
        steps_only=False,
        multi_agent=False,
    ),
    Format(
        "lerobot",
        "a LeRobot dataset",
        reader="lerobot.reader:LeRobotReader",
        writer="lerobot.writer:write_lerobot",
        output_folder="lerobot.writer:LeRobotFolder",
        constants=("splits", "tasks", "modality"),
        multi_agent=False,
        is_for_robots=True,
    ),
    Format(
        "lerobot2",
        "a LeRobot dataset of version 2.1",
        writer="lerobot.writer:write_lerobot_2",
        output_folder="lerobot.writer:LeRobotFolder",
        constants=("splits", "tasks", "modality"),
        multi_agent=False,
        is_for_robots=True,
    ),
    Format(
        "robomimic",
        "a robomimic file",
        reader="robomimic.reader:RobomimicReader",
        writer="robomimic.writer:write_robomimic",
        constants=("splits",),
        endings=(".h5", ".hdf5"),
        multi_agent=False,
        is_for_robots=True,
    ),
    Format("maniskill", "a ManiSkill trajectory file", reader="maniskill:ManiSkillReader"),
    Format("imitation", "an npz file of the imitation library", reader="imitation:ImitationReader"),
    Format("d3rlpy", "a d3rlpy buffer", reader="d3rlpy:D3rlpyReader"),
    Format(
        "d4rl",
        "a flat D4RL-style HDF5 file",
        reader="d4rl.reader:D4rlReader",
        writer="d4rl.writer:write_d4rl",
        endings=(".h5", ".hdf5"),
        multi_agent=False,
    ),
    Format("parquet", "a Parquet file", writer="parquet:write_parquet", endings=(".parquet",)),
    Format("csv", "a CSV file", writer="csv:write_csv", endings=(".csv",)),
    Format("npz", "a NumPy archive", writer="npz:write_npz", endings=(".npz",)),
)


def import_formats() -> dict[str, Format]:
    """The formats that can be imported, by name."""
    return {format.name: format for format in FORMATS if format.reader}


def export_formats() -> dict[str, Format]:
    """The formats that can be exported, by name."""
    return {format.name: format for format in FORMATS if format.writer}


def describe_importable() -> str:
    """What can be imported, as a phrase: "a Minari dataset, ... or ..."."""
    *others, last = (format.description for format in import_formats().values())
    return f"{', '.join(others)} or {last}"


def _load(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    return getattr(importlib.import_module(f".{module}", __package__), attribute)
