"""Copies a dataset's episodes into a run, a block of steps at a time.

Another thread reads and decodes the next blocks meanwhile, since that takes about as long as storing them.
"""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..values import storable_part
from ..write.buffer.batch_reader import NUMBER_DTYPES, LeftOut
from ..write.buffer.batches import Rows, partial, size_of
from ..write.run_writer import RunWriter
from ..write.track import Track
from .source import SourceDataset, SourceEpisode

_BLOCK_VALUES = 1 << 22
_MAX_BLOCK_VALUES = 1 << 26  # A block may grow to this size to match the chunks of an HDF5 dataset.
_HANDOVER_BYTES = 1 << 21  # Small blocks pass between the threads together, since each switch takes time.
_READ_AHEAD_BYTES = 1 << 25


class _Block(NamedTuple):
    """The values of an episode's steps `start` to `stop`."""

    number: int
    episode: SourceEpisode  # Without its columns, which would keep their files' decoders in memory.
    start: int
    stop: int
    observations: Rows
    steps: tuple[Rows, Rows, Rows, Rows]  # The actions, rewards, infos and outputs.
    reset_info: Rows  # Only in the first block.
    final_observation: Rows  # Only in the last.


def store_episodes(run_writer: RunWriter, dataset: SourceDataset) -> None:
    """Store every episode. Its reader has checked the numbers of rows."""
    left_out = dataset.findings.not_data
    blocks = (block for number, episode in enumerate(dataset.episodes) for block in _blocks(number, episode, left_out))
    with contextlib.closing(_read_ahead(blocks)) as ready:
        for block in ready:
            if not block.start:
                buffer = run_writer.buffer(block.number, block.episode.seed)
                track = buffer.track()
            try:
                _extend(track, block)
            except Error as error:
                raise Error(f"cannot import episode {block.number}: {error}") from None
            buffer.length = block.stop
            if block.stop == block.episode.length:
                run_writer.add(buffer, block.episode.interrupted)


def _extend(track: Track, block: _Block) -> None:
    if not block.start:
        track.extend_reset(block.reset_info)
    track.extend_observations(block.observations, block.stop - block.start)
    track.extend_steps(block.stop - block.start, *block.steps)
    if block.stop == block.episode.length:
        track.extend_observations(block.final_observation, 1)
        track.terminated, track.truncated = block.episode.terminated, block.episode.truncated


def _read_ahead(blocks: Iterator[_Block]) -> Generator[_Block, None, None]:
    """The same blocks, which another thread reads. Closing the generator waits until that thread has stopped."""
    ready: SimpleQueue[tuple[list[_Block], int] | None] = SimpleQueue()  # Blocks and their bytes. None is the end.
    taken: SimpleQueue[int | None] = SimpleQueue()  # The bytes of those that have left `ready`. None stops the thread.

    def read() -> None:
        waiting = 0
        try:
            for some, size in _handovers(blocks):
                ready.put((some, size))
                waiting += size
                while waiting >= _READ_AHEAD_BYTES or not taken.empty():
                    if (freed := taken.get()) is None:
                        return
                    waiting -= freed
        finally:
            ready.put(None)

    with ThreadPoolExecutor(1, thread_name_prefix="rollbook-import") as thread:
        try:
            reading = thread.submit(read)
            while handover := ready.get():
                some, size = handover
                taken.put(size)
                yield from some
            reading.result()
        finally:
            taken.put(None)


def _handovers(blocks: Iterator[_Block]) -> Iterator[tuple[list[_Block], int]]:
    """Lists of blocks that are worth a switch of threads, with the bytes of each."""
    some, size = [], 0
    for block in blocks:
        some.append(block)
        size += size_of((block.observations, block.steps, block.reset_info, block.final_observation))
        if size >= _HANDOVER_BYTES:
            yield some, size
            some, size = [], 0
    yield some, size


def _blocks(number: int, episode: SourceEpisode, left_out: LeftOut) -> Iterator[_Block]:
    if not (length := episode.length):
        raise Error(f"cannot import episode {number}: an episode needs at least one step, and this one has none.")
    size = _block_steps(list(_arrays((episode.observation, episode.action, episode.info, episode.outputs))))
    no_columns = episode._replace(observation=None, action=None, outputs=None, info=None, final_observation=None)
    for start, stop in itertools.pairwise([*range(0, length, size), length]):
        rows = slice(start, stop)
        observations = _read(episode.observation, rows)
        infos = {} if episode.info is None else _read(episode.info, rows, left_out, "info")
        steps = _read(episode.action, rows), _read(episode.reward, rows), infos, _read(episode.outputs or {}, rows)
        reset_info = None if start else [storable_part(episode.reset_info or {}, "reset_info", left_out)]
        final = _final_observation(episode) if stop == length else None
        yield _Block(number, no_columns, start, stop, observations, steps, reset_info, final)


def _block_steps(arrays: list[Any]) -> int:
    """How many steps to read at once. A compressed chunk that several blocks shared would be decompressed for each."""
    values = [math.prod(data.shape[1:]) for data in arrays]
    step_values = max(1, sum(values))
    steps = max(1, _BLOCK_VALUES // step_values)
    if arrays and (chunk_shape := getattr(arrays[values.index(max(values))], "chunks", None)):
        steps = max(steps, min(chunk_shape[0], _MAX_BLOCK_VALUES // step_values))
    return steps


def _final_observation(episode: SourceEpisode) -> Rows:
    if episode.final_observation is not None:
        return _read(episode.final_observation, slice(0, 1))
    if any(data.shape[0] > episode.length for data in _arrays(episode.observation)):
        return _read(episode.observation, slice(episode.length, episode.length + 1))
    return None


def _arrays(column: Any) -> Iterator[Any]:
    if isinstance(column, dict | tuple):
        for field in column.values() if isinstance(column, dict) else column:
            yield from _arrays(field)
    elif column is not None:
        yield column


def _read(column: Any, rows: slice, left_out: LeftOut | None = None, path: str = "") -> Rows:
    """Some rows of a column. An array that ends before them is absent. With `left_out`, only what is data is kept."""
    if isinstance(column, dict):
        return {key: _read(field, rows, left_out, f"{path}.{key}") for key, field in column.items()}
    if isinstance(column, tuple):
        return tuple(_read(field, rows, left_out, path) for field in column)
    if column is None or column.shape[0] <= rows.start:
        return None
    block = column[rows]
    if isinstance(block, np.ma.MaskedArray):
        return partial(block.compressed(), ~np.ma.getmaskarray(block))
    if isinstance(block, np.ndarray) and block.size and block.dtype in NUMBER_DTYPES:
        return block
    return [storable_part(row, path, left_out) for row in block] if left_out else list(block)
