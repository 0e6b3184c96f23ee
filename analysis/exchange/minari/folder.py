"""Where a Minari dataset keeps its files, and how an export replaces them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ....schema.errors import Error
from ....schema.storage.files import writing
from ...output_files import creating_folder
from ..formats import OutputFolder

# Both lie in the dataset's `data` folder.
MAIN_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"


def datasets_root() -> Path:
    """The folder in which Minari looks up a dataset's id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


class MinariFolder(OutputFolder):
    """Overwriting replaces the `data` folder of a Minari dataset, and never a folder of anything else."""

    def check(self, target: Path, overwrite: bool) -> None:
        with writing(target):
            if target.exists() and not target.is_dir():
                raise Error(f"cannot write {target}: it is a file, and a Minari dataset is a folder.")
            if _holds_only_a_dataset(target / "data"):
                if not overwrite:
                    raise Error(f"{target} already exists. Choose another name, or pass overwrite=True (--overwrite).")
            elif target.exists() and any(not entry.name.startswith(".") for entry in target.iterdir()):
                raise Error(
                    f"{target} holds other files than a Minari dataset. Name a new folder, such as {target}/my-v0."
                )

    @contextlib.contextmanager
    def creating(self, target: Path) -> Iterator[Path]:
        """A temporary folder that becomes the dataset's `data` if the block succeeds."""
        existed = target.exists()
        try:
            with creating_folder(target / "data") as new:
                yield new
        finally:
            if not existed:
                with contextlib.suppress(OSError):  # It is not empty, unless the export failed.
                    target.rmdir()


def _holds_only_a_dataset(data: Path) -> bool:
    """Whether a `data` folder holds episodes, in HDF5 or Arrow storage, and nothing that Minari did not write."""
    names = {entry.name for entry in data.parent.glob("data/[!.]*")}
    episodes = {name for name in names if name.isdigit() and (data / name / METADATA_FILE).exists()}
    return bool(MAIN_FILE in names or episodes) and names - episodes <= {MAIN_FILE, METADATA_FILE}
