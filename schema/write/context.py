"""The state that all the columns of a run share, across its episodes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..errors import Error, warn
from .episode_arrays import ColumnPath
from .spill_file import SpillFile


@dataclass
class WriteContext:
    """Where a run's columns spill to, and what earlier episodes have fixed for later ones."""

    spill_file: SpillFile | None = None  # With None, every row stays in memory.
    shapes: dict[ColumnPath, tuple[int, ...]] = field(default_factory=dict)  # The first of each output.
    output_names: dict[str, str] = field(default_factory=dict)  # Keyed by lower-case name, since SQL ignores case.
    label_counts: dict[ColumnPath, int] = field(default_factory=dict)  # How many names `labels` gives a column.
    # The dtypes of joined decisions of which one has passed the checks of a `Track`, so that later ones may skip them.
    checked_decisions: set[np.dtype] = field(default_factory=set)
    # False for values that have waited in the buffer, whose calls have long returned.
    can_refuse: bool = True
    warned_paths: set[str] = field(default_factory=set)
    warn: Callable[[str], None] = warn

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        """After a refusal, forget the shapes and names that the refused values have fixed."""
        shapes, names = dict(self.shapes), dict(self.output_names)
        try:
            yield
        except Error:
            self.shapes, self.output_names = shapes, names
            raise

    def refuse(self, path: ColumnPath, error: Error) -> None:
        """Raise the error or, if it is too late for that, warn of it once for each column."""
        if self.can_refuse:
            raise error
        if (key := repr(path)) not in self.warned_paths:
            self.warned_paths.add(key)
            self.warn(f"{error} Its episodes are kept.")

    def warn_left_out(self, path: str, what: str) -> None:
        """Warn, once for each path, that part of an info cannot be stored."""
        if path not in self.warned_paths:
            self.warned_paths.add(path)
            self.warn(f"{path} is {what}, which is not data, and is left out of the recording.")
