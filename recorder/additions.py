"""Chooses the stored episodes that something is added to, and writes their frames or scenes run by run."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from ..schema.episode import Episode
from ..schema.errors import Error, warn
from ..schema.layout import VISUALS
from ..schema.records import FileDescription
from ..schema.run import Run
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.catalog import Catalog
from ..schema.write.run_writer import RunWriter
from .stored import addition_writer


def numbers_by_run(given: Run | Episode | Iterable[Run | Episode], added: str) -> dict[str, list[int]]:
    """The numbers of these episodes, ascending, by their run's id. `added` says what they are to get."""
    numbers: dict[str, set[int]] = {}
    for item in [given] if isinstance(given, Run) or not isinstance(given, Iterable) else given:
        if isinstance(item, Run):
            numbers.setdefault(item.id, set()).update(item._current_snapshot().numbers.tolist())
        elif not isinstance(item, Episode):
            raise Error(f"{added} are added to a run, an episode or a list of episodes, not to {item!r:.80}.")
        elif item._interrupted:
            raise Error(f"{item._title()} was interrupted, and only finished episodes can be given {added}.")
        else:
            numbers.setdefault(item.run.id, set()).add(item.index)
    return {run_id: sorted(own) for run_id, own in numbers.items() if own}


class Addition:
    """`episodes` are those to get the column, run by run, and `skipped` those that keep what they have."""

    def __init__(
        self, catalog: Catalog, column: str, given: Run | Episode | Iterable[Episode], overwrite: bool
    ) -> None:
        catalog.folder.check_writable()
        self._catalog, self._overwrite, (flag, self._kind) = catalog, overwrite, VISUALS[column]
        by_run = numbers_by_run(given, self._kind).items()
        found = [run[number] for run_id, numbers in by_run for run in [Run(catalog, run_id)] for number in numbers]
        self.episodes = [episode for episode in found if overwrite or not episode._row[flag]]
        self.skipped = len(found) - len(self.episodes)

    def warn_of_skipped(self) -> None:
        warn(
            f"{self.skipped:,} of the episodes keep the {self._kind} that they have. "
            "overwrite=True (--overwrite) replaces them."
        )

    def run(self, add: Callable[[Iterable[Episode], RunWriter], None], progress: bool | None) -> None:
        """Call `add` with each run's episodes."""
        done = 0

        def counted(episodes: Iterable[Episode]) -> Iterator[Episode]:
            nonlocal done
            for episode in episodes:
                yield episode
                done += 1

        with sigterm_as_interrupt(), progress_bar(progress, self._kind, len(self.episodes), lambda: (done, "episodes")):
            for run_id, episodes in itertools.groupby(self.episodes, lambda episode: episode.run.id):
                run = self._catalog.get(run_id)
                description: FileDescription = {"kind": self._kind, "run": run.description}
                if self._overwrite:
                    description["version"] = run.next_version()
                try:
                    with contextlib.closing(addition_writer(self._catalog.folder, description, run)) as writer:
                        add(counted(episodes), writer)
                finally:
                    self._catalog.get(run_id)  # Refresh, so that existing Episode objects see what was added.
