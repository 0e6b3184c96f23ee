"""What `render` and `add_scene` share: choosing the episodes that get frames or a scene, and writing run by run."""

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


class Addition:
    """`episodes` are those to get the column, run by run, and `skipped` those that keep what they have."""

    def __init__(
        self, catalog: Catalog, column: str, given: Run | Episode | Iterable[Episode], overwrite: bool
    ) -> None:
        catalog.folder.check_writable()
        self._catalog, self._overwrite, (flag, self._kind) = catalog, overwrite, VISUALS[column]
        numbers: dict[str, set[int]] = {}
        for episode in given if isinstance(given, Iterable) else [given]:
            if not isinstance(episode, Episode):
                raise Error(
                    f"{self._kind} are added to a run, an episode or a list of episodes, not to {episode!r:.80}."
                )
            if episode._interrupted:
                raise Error(
                    f"{episode._title()} was interrupted, and only finished episodes can be given {self._kind}."
                )
            numbers.setdefault(episode.run.id, set()).add(episode.index)
        found = [
            run[number] for run in map(Run, itertools.repeat(catalog), numbers) for number in sorted(numbers[run.id])
        ]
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
