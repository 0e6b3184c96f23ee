"""Finds the rows of a flat file on which episodes end."""

import itertools

import numpy as np

from ....schema.errors import Error
from ..findings import Findings
from ..source import Arrays

_BLOCK_VALUES = 1 << 20
_SAMPLES = 64


def episode_ends(
    flags: dict[str, np.ndarray], observations: Arrays, next_observations: Arrays | None, findings: Findings
) -> np.ndarray:
    """Which rows end an episode: those with a flag, and those whose next observation is not the next row's."""
    terminals, timeouts = flags["terminated"], flags["truncated"]
    jumps = None if next_observations is None else _jumps(observations, next_observations, len(terminals))
    ends = flags["ended"] if flags["ended"].any() else terminals | timeouts
    if not flags["ended"].any() and _terminals_end_nothing(terminals, timeouts, observations, jumps):
        doubt = "terminals is set on several rows in a row while the observations run on, so it may mark a goal."
        cure = "add a dataset 'episode_terminals' that is 1 on each episode's last row."
        if not timeouts.any() and (jumps is None or not jumps.any()):
            raise Error(f"{doubt} Nothing else says where episodes end, so {cure}")
        ends = timeouts.copy() if jumps is None or timeouts.any() else jumps.copy()
        ends[-1] |= terminals[-1]
        used = "timeouts" if timeouts.any() else "the jumps in next_observations"
        findings.note(f"{doubt} Episodes are split on {used} alone. To split otherwise, {cure}")
    if jumps is None:
        return ends
    if unmarked := np.flatnonzero(jumps & ~ends).tolist():
        findings.note(
            f"on {len(unmarked):,} rows with no end flag (first row {unmarked[0]:,}), next_observations is not "
            "the next row's observation. An episode ends at each, neither terminated nor truncated."
        )
    return ends | jumps


def _jumps(observations: Arrays, next_observations: Arrays, steps: int) -> np.ndarray:
    """The rows whose next observation is not the next row's observation."""
    shapes = {keys: data.shape for keys, data in observations.items()}
    if shapes != {keys: data.shape for keys, data in next_observations.items()}:
        raise ValueError("observations and next_observations differ in shape")
    jumps = np.zeros(steps, bool)
    for keys, data in observations.items():
        size = max(1, _BLOCK_VALUES // max(1, int(np.prod(data.shape[1:]))))
        for start, stop in itertools.pairwise([*range(0, steps - 1, size), steps - 1]):
            stated_next, next_row = next_observations[keys][start:stop], data[start + 1 : stop + 1]
            if stated_next.dtype.kind == next_row.dtype.kind == "f":  # One may have been saved with fewer digits.
                coarser = min(stated_next.dtype, next_row.dtype, key=lambda dtype: dtype.itemsize)
                stated_next, next_row = stated_next.astype(coarser), next_row.astype(coarser)
            # NaN counts as equal to NaN.
            differs = (stated_next != next_row) & ((stated_next == stated_next) | (next_row == next_row))
            jumps[start:stop] |= differs.reshape(stop - start, -1).any(axis=1)
    return jumps


def _terminals_end_nothing(
    terminals: np.ndarray, timeouts: np.ndarray, observations: Arrays, jumps: np.ndarray | None
) -> bool:
    """Whether `terminals` stays set while the environment goes on, as in D4RL's AntMaze on every step at the goal.

    Otherwise two in a row mean an episode of one step, and a reset between them moves the observation further than
    a step does.
    """
    repeated = np.flatnonzero(terminals[:-1] & terminals[1:] & ~timeouts[:-1])
    ordinary = np.flatnonzero(~(terminals | timeouts)[:-1])
    if not len(repeated) or not len(ordinary):
        return False
    if jumps is not None and jumps[repeated].any():
        return False
    after_terminals, after_steps = _distances(observations, repeated), _distances(observations, ordinary)
    # Twice, so that chance does not decide where both are alike. Observations that never change show nothing.
    return bool(after_steps.any() and np.median(after_terminals) <= 2 * np.median(after_steps))


def _distances(observations: Arrays, rows: np.ndarray) -> np.ndarray:
    """For a sample of rows, how far the next row's observation is from theirs."""
    sample = rows[:: -(-len(rows) // _SAMPLES)].tolist()
    distances = np.zeros(len(sample))
    for data in observations.values():
        for position, row in enumerate(sample):
            if (pair := data[row : row + 2]).dtype.kind in "biuf":
                distances[position] += np.nansum(np.abs(np.diff(pair.astype(float), axis=0)))
    return distances
