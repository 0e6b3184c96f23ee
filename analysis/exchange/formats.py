"""The table of formats that rollbook imports and exports. To add one, write its modules and add a row to `FORMATS`.

A reader is a module with these functions. Every import loads every reader, so it imports slow libraries lazily.

- `recognises(path)`: whether a file or folder is one dataset of the format, even a damaged one.
- `read(path, opened, findings)`: the `SourceDataset` there. Files that must stay open go on the `ExitStack` `opened`.
  For a damaged dataset it raises a `ValueError` that says what is wrong.
- `search(folder)`, which is optional: the datasets inside a folder that is not one itself.

A writer is a module with these.

- `write(job)`: writes the steps of an `ExportJob` to `job.path`, and tells the job what the format cannot hold.
- `output_folder(target)`, only if the export is a folder: the folder to replace. It refuses one that has other files.

The command line reads the table as it starts, so this module must not import NumPy, h5py or Arrow.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Format(NamedTuple):
    """A row of `FORMATS`. Modules are named relative to this package."""

    name: str
    description: str  # Names one dataset, in help and in messages.
    reader: str | None = None
    writer: str | None = None
    endings: tuple[str, ...] = ()  # Of an exported file, or none for a folder. Other formats refuse such a name.
    # What an export holds beyond the steps, of: "agents", "frames", "resets" (their infos and options),
    # "annotations", the annotation "success" alone, and an import's constants, as "constants.NAME".
    holds: tuple[str, ...] = ()


_HDF5 = (".h5", ".hdf5")
_ROBOMIMIC = ("frames", "success", "constants.splits")
_LEROBOT = (*_ROBOMIMIC, "constants.tasks", "constants.modality")
_TABLE = ("agents", "annotations")

# Readers are asked in this order. d4rl accepts any HDF5 file, so other HDF5 formats go above it.
FORMATS = (
    Format(
        "minari", "a Minari dataset", "minari.reader", "minari.writer", holds=("resets", "constants.episode_metadata")
    ),
    Format("lerobot", "a LeRobot dataset", "lerobot.reader", "lerobot.writer", holds=_LEROBOT),
    Format("lerobot2", "a LeRobot dataset of version 2.1", writer="lerobot.writer", holds=_LEROBOT),
    Format("robomimic", "a robomimic file", "robomimic.reader", "robomimic.writer", _HDF5, _ROBOMIMIC),
    Format("maniskill", "a ManiSkill trajectory file", "maniskill"),
    Format("imitation", "an npz file of the imitation library", "imitation"),
    Format("d3rlpy", "a d3rlpy buffer", "d3rlpy"),
    Format("d4rl", "a flat D4RL-style HDF5 file", "d4rl.reader", "d4rl.writer", _HDF5, ("annotations",)),
    Format("parquet", "a Parquet file", writer="parquet", endings=(".parquet",), holds=_TABLE),
    Format("csv", "a CSV file", writer="csv", endings=(".csv",), holds=_TABLE),
    Format("npz", "a NumPy archive", writer="npz", endings=(".npz",), holds=_TABLE),
)


def readers() -> list[ModuleType]:
    return [load(format.reader) for format in FORMATS if format.reader]


def export_formats() -> dict[str, Format]:
    """The formats that can be exported, by name."""
    return {format.name: format for format in FORMATS if format.writer}


def describe_importable() -> str:
    """What can be imported, as a phrase: "a Minari dataset, ... or ..."."""
    *others, last = (format.description for format in FORMATS if format.reader)
    return f"{', '.join(others)} or {last}"


def load(module: str | None) -> ModuleType:
    return importlib.import_module(f".{module}", __package__)
