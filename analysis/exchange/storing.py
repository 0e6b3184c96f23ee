"""Copies a dataset's episodes into a run, a block of steps at a time. The writer's thread stores them meanwhile."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...schema.errors import Error
from ...schema.values import storable_part
from ...schema.write.log import Log, OpenEpisode, fields_of
from ...schema.write.run_writer import RunWriter
from ...schema.write.signature import Field
from .fields import Keys, nested
from .source import Arrays, SourceEpisode

_BLOCK_VALUES = 1 << 22
_MAX_BLOCK_VALUES = 1 << 26  # A block may grow to this size to match the chunks of an HDF5 dataset.

LeftOut = Callable[[str, str], None]  # Is told the path of each part of an info that is not data, and why.


def store_episodes(run_writer: RunWriter, episodes: Iterable[SourceEpisode], left_out: LeftOut) -> None:
    """Store every episode. Its reader has checked the numbers of rows."""
    log = run_writer.log
    for number, source in enumerate(episodes):
        if not source.length:
            raise Error(f"cannot import episode {number}: an episode needs at least one step, and this one has none.")
        log.begin(episode := OpenEpisode(number, source.seed))
        size = _block_steps(source.observation, source.action, source.info, source.outputs)
        for start, stop in itertools.pairwise([*range(0, source.length, size), source.length]):
            if run_writer.alert:
                run_writer.check()
            _add_steps(log, episode, source, slice(start, stop), left_out)
        episode.terminated, episode.truncated = source.terminated, source.truncated
        log.end(episode, source.interrupted)


def _add_steps(log: Log, episode: OpenEpisode, source: SourceEpisode, rows: slice, left_out: LeftOut) -> None:
    info = {keys: _only_data(block, keys, left_out) for keys, block in _read(source.info, rows).items()}
    columns = {
        "observation": nested(_read(source.observation, rows)) if source.observation else None,
        "action": nested(_read(source.action, rows)) if source.action else None,
        "outputs": nested(_read(source.outputs, rows)),
        "info": nested(info),
    }
    if source.reward is not None:
        columns["reward"] = source.reward[rows]
    read = {Field("", name): column for name, column in columns.items()}
    final = _final_observation(source) if rows.stop == source.length else None
    try:
        if source.reset_info and not rows.start:
            log.add(episode, fields_of("", "reset_info"), storable_part(source.reset_info, "reset_info", left_out))
        log.extend(episode.id, rows.stop - rows.start, read, episode.keys_seen)
        if rows.stop == source.length:
            log.extend(episode.id, 1, {Field("", "observation"): final}, episode.keys_seen)
    except Error as error:
        raise Error(f"cannot import episode {episode.number}: {error}") from None
    episode.length = rows.stop


def _block_steps(*columns: Arrays) -> int:
    """How many steps to read at once. A compressed chunk that several blocks shared would be decompressed for each."""
    arrays = [data for column in columns for data in column.values()]
    values = [math.prod(data.shape[1:]) for data in arrays]
    step_values = max(1, sum(values))
    steps = max(1, _BLOCK_VALUES // step_values)
    if arrays and (chunk_shape := getattr(arrays[values.index(max(values))], "chunks", None)):
        steps = max(steps, min(chunk_shape[0], _MAX_BLOCK_VALUES // step_values))
    return steps


def _final_observation(episode: SourceEpisode) -> Any:
    final = _read(episode.observation, slice(episode.length, episode.length + 1))
    final |= _read(episode.final_observation, slice(0, 1))
    return nested(final) if any(row is not None for row in final.values()) else None


def _read(column: Arrays, rows: slice) -> Arrays:
    """Some rows of each array. One that ends before them is absent."""
    return {keys: data[rows] if data.shape[0] > rows.start else None for keys, data in column.items()}


def _only_data(block: Any, keys: Keys, left_out: LeftOut) -> Any:
    """Rows of a field of `info`, without what cannot be stored."""
    if isinstance(block, np.ndarray) and block.dtype.kind in "biufc" and block.dtype.char not in "gG":
        return block
    path = ".".join(map(str, ("info", *keys)))
    return [storable_part(row, path, left_out) for row in block]
