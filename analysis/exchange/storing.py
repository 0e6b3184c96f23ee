"""Copies a dataset's episodes into a run, a block of steps at a time. The writer's thread stores them meanwhile."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...schema.errors import Error
from ...schema.trees import Tree, leaves_of, map_leaves
from ...schema.values import storable_part
from ...schema.write.log import Log, OpenEpisode, fields_of
from ...schema.write.run_writer import RunWriter
from ...schema.write.signature import Field
from .source import SourceDataset, SourceEpisode

_BLOCK_VALUES = 1 << 22
_MAX_BLOCK_VALUES = 1 << 26  # A block may grow to this size to match the chunks of an HDF5 dataset.
_OBSERVATION = Field("", "observation")

LeftOut = Callable[[str, str], None]  # Is told the path of each part of an info that is not data, and why.


def store_episodes(run_writer: RunWriter, dataset: SourceDataset) -> None:
    """Store every episode. Its reader has checked the numbers of rows."""
    log = run_writer.log
    for number, source in enumerate(dataset.episodes):
        if not source.length:
            raise Error(f"cannot import episode {number}: an episode needs at least one step, and this one has none.")
        log.begin(episode := OpenEpisode(number, source.seed))
        size = _block_steps(leaves_of((source.observation, source.action, source.info, source.outputs)))
        for start, stop in itertools.pairwise([*range(0, source.length, size), source.length]):
            if run_writer.alert:
                run_writer.check()
            _add_steps(log, episode, source, slice(start, stop), dataset.findings.not_data)
        episode.terminated, episode.truncated = source.terminated, source.truncated
        log.end(episode, source.interrupted)


def _add_steps(log: Log, episode: OpenEpisode, source: SourceEpisode, rows: slice, left_out: LeftOut) -> None:
    columns = {"observation": source.observation, "action": source.action, "outputs": source.outputs or {}}
    read = {Field("", name): _read(column, rows) for name, column in columns.items()}
    read[Field("", "info")] = _read_info(source.info, rows, left_out, "info")
    if source.reward is not None:
        read[Field("", "reward")] = source.reward[rows]
    final = _final_observation(source) if rows.stop == source.length else None
    try:
        if source.reset_info and not rows.start:
            log.add(episode, fields_of("", "reset_info"), storable_part(source.reset_info, "reset_info", left_out))
        log.extend(episode.id, rows.stop - rows.start, read, episode.keys_seen)
        if rows.stop == source.length:
            log.extend(episode.id, 1, {_OBSERVATION: final}, episode.keys_seen)
    except Error as error:
        raise Error(f"cannot import episode {episode.number}: {error}") from None
    episode.length = rows.stop


def _block_steps(arrays: list[Any]) -> int:
    """How many steps to read at once. A compressed chunk that several blocks shared would be decompressed for each."""
    values = [math.prod(data.shape[1:]) for data in arrays]
    step_values = max(1, sum(values))
    steps = max(1, _BLOCK_VALUES // step_values)
    if arrays and (chunk_shape := getattr(arrays[values.index(max(values))], "chunks", None)):
        steps = max(steps, min(chunk_shape[0], _MAX_BLOCK_VALUES // step_values))
    return steps


def _final_observation(episode: SourceEpisode) -> Tree:
    if episode.final_observation is not None:
        return _read(episode.final_observation, slice(0, 1))
    if any(data.shape[0] > episode.length for data in leaves_of(episode.observation)):
        return _read(episode.observation, slice(episode.length, episode.length + 1))
    return None


def _read(column: Tree, rows: slice) -> Tree:
    """Some rows of a column. An array that ends before them is absent."""
    return map_leaves(lambda data: data[rows] if data.shape[0] > rows.start else None, column)


def _read_info(column: Tree, rows: slice, left_out: LeftOut, path: str) -> Tree:
    """As `_read`, with only what is data."""
    if isinstance(column, dict):
        return {key: _read_info(field, rows, left_out, f"{path}.{key}") for key, field in column.items()}
    block = _read(column, rows)
    is_numbers = isinstance(block, np.ndarray) and block.dtype.kind in "biufc" and block.dtype.char not in "gG"
    return (
        block
        if is_numbers or block is None or isinstance(block, tuple)
        else [storable_part(row, path, left_out) for row in block]
    )
