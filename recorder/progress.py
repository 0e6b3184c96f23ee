"""The progress bar. It reads the recorder's counters on its own thread, so stepping pays nothing for it."""

import contextlib
from collections.abc import Iterator

from ..schema.sink import RunSink
from ..schema.terminal import progress_bar
from .loop import Table


@contextlib.contextmanager
def recording_progress(show: bool | None, sink: RunSink, table: Table, episodes: int) -> Iterator[None]:
    def status() -> tuple[int, str]:
        steps = sink.steps + sum(draft.length for draft in table.drafts() if not draft.sealed)
        mean = f", mean return {sink.total_reward / sink.finished:.4g}" if sink.finished else ""
        return sink.finished, f"episodes, {steps:,} steps{mean}"

    with progress_bar(show, sink.run["name"], episodes, status):
        yield
