"""Reads the npz files of the `imitation` library: all episodes end to end, and the `indices` at which they start."""

import contextlib
import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ...schema.errors import Error, listing
from .findings import Findings
from .source import (
    Provenance,
    SourceDataset,
    SourceEpisode,
    as_rewards,
    check_has_data,
    check_rows,
    end_flags,
    naming_damage,
    span,
)

_REQUIRED = ("obs", "acts", "indices", "terminal")
_READ_AHEAD_BYTES = 1 << 20
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)


def recognises(path: Path) -> bool:
    """Accepts any npz file, so that one with another layout gets a message that says what it lacks."""
    return path.suffix == ".npz" and path.is_file()


def search(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*.npz") if _has_trajectories(path)]


def _has_trajectories(path: Path) -> bool:
    """A file that cannot be opened counts, so that its import says what is wrong with it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "acts.npy" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return True


class _NpyRows:
    """An array in an npz file, which must be sliced in order. NumPy itself could only load it whole."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        self.shape, by_column, self._dtype = read_header(file)
        if self._dtype.hasobject:
            raise Error(
                f"its array {name!r} is a pickle, which could run any code. If you trust the file, load it yourself "
                "and store it with db.writer."
            )
        self._row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._first, self._block = 0, np.empty((0, *self.shape[1:]), self._dtype)
        if by_column:  # Its rows do not lie one after another.
            self._block = self._read(self.shape[0]).reshape(self.shape[::-1]).T

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        assert start >= self._first
        if stop > (end := self._first + len(self._block)):
            count = min(self.shape[0] - end, max(stop - end, _READ_AHEAD_BYTES // max(1, self._row_bytes)))
            self._first, self._block = start, np.concatenate([self._block[start - self._first :], self._read(count)])
        return self._block[start - self._first : stop - self._first]

    def _read(self, count: int) -> np.ndarray:
        data = self._file.read(count * self._row_bytes)
        if len(data) != count * self._row_bytes:
            raise ValueError(f"its array {self._name!r} is cut short")
        return np.frombuffer(data, self._dtype).reshape(count, *self.shape[1:])


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    check_has_data(path)
    opened.enter_context(naming_damage(path, _READ_ERRORS))
    archive = opened.enter_context(zipfile.ZipFile(path))
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    if missing := [name for name in _REQUIRED if name not in names]:
        raise Error(
            f"{path} is not an npz file of the imitation library: it has no {listing(missing)}. "
            f"It holds {listing(names) or 'nothing'}. Store other layouts with db.writer."
        )
    known = [name for name in (*_REQUIRED, "rews") if name in names]
    try:
        arrays = {name: _NpyRows(name, opened.enter_context(archive.open(f"{name}.npy"))) for name in known}
    except Error as error:
        raise Error(f"cannot import {path}: {error}") from None
    steps, starts = arrays["acts"].shape[0], arrays["indices"][:]
    edges = [0, *starts.astype(np.int64).tolist(), steps]
    if starts.ndim != 1 or (starts % 1).any() or (np.diff(edges) <= 0).any():
        raise ValueError(f"its indices do not split its {steps:,} actions into episodes")
    count = len(edges) - 1
    for name, rows, why in (
        ("obs", steps + count, "one for each action, and one more for each episode"),
        ("rews", steps, "one for each action"),
        ("terminal", count, "one for each episode"),
    ):
        if name in arrays:
            check_rows(name, {(): arrays[name]}, rows, why)
    terminal = end_flags("terminal", {(): arrays["terminal"]}, count)

    def episodes() -> Iterator[SourceEpisode]:
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            # `terminal` is also true at a time limit, so it gives no reason for the ending.
            done = np.zeros(stop - start, bool)
            done[-1] = terminal[number]
            yield SourceEpisode(
                length=stop - start,
                observation={(): span(arrays["obs"], start + number, stop + number + 1)},
                action={(): span(arrays["acts"], start, stop)},
                reward=as_rewards(arrays["rews"][start:stop]) if "rews" in arrays else None,
                info={("done",): done},
            )

    if "infos" in names:
        findings.note("'infos' is left out, because imitation stores it as a pickle.")
    others = (name for name in names if name not in (*known, "infos"))
    findings.add("left out, as no part of imitation's layout: {}.", *others)
    provenance: Provenance = {"source": {"format": "imitation", "path": str(path)}}
    return SourceDataset(path.stem, provenance, {}, count, episodes())
