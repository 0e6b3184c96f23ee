"""The Parquet files behind the SQL table `steps`, built from each shard when a query first needs them.

They hold every per-step column but frames and wide arrays. A shard's entry is a JSON manifest, named by a hash of
what the entry was built from, and one Parquet file for each combination of column types in the shard.
DuckDB verifies no checksum in a Parquet file, so the manifest has one for each file, and one for itself.
"""

import contextlib
import hashlib
import json
import os
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...schema.errors import Error, FileInUse, FileRemoved
from ...schema.storage.files import atomic_write, writing
from ...schema.storage.snapshot import Snapshot
from ...schema.storage.windows import open_shared, when_readable
from .step_batches import BATCH_STEPS, locations, step_batches
from .types import SqlType

_VERSION = 2  # The version of the cache's format. Raising it makes every entry stale.
_MAX_THREADS = 4
_RECHECK_SECONDS = 600  # How long a checksum is trusted, for a file whose size and times have not changed.


class CacheFile(NamedTuple):
    """A Parquet file of steps. Its columns are the fields of the struct `type`."""

    path: Path
    type: SqlType
    stamp: list[int]  # What `_stamp` gave when the file was written, or last passed its checksum.


class _RunFiles(NamedTuple):
    """The files of one run, and the run's name and the cache's folder when they were looked up."""

    name: str
    cache: Path
    files: list[CacheFile]
    checked_at: float


# The last result for each run, which saves hashing its episodes and reading its files on every query.
_last_lookup: weakref.WeakKeyDictionary[Snapshot, _RunFiles] = weakref.WeakKeyDictionary()


def cached_files(runs: Sequence[tuple[Snapshot, str]], cache: Path) -> list[CacheFile]:
    """The files that hold the steps of some runs, each given with its name. Missing or stale files are built.

    The files hold the run's name, so that one scan serves any number of runs. Renaming a run therefore rebuilds them.
    """
    now = time.monotonic()
    found: dict[Snapshot, list[CacheFile]] = {}
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        pending = {}
        for run, name in runs:
            last = _last_lookup.get(run)
            if (
                last
                and last[:2] == (name, cache)
                and now - last.checked_at < _RECHECK_SECONDS
                and _unchanged(last.files)
            ):
                found[run] = last.files
            else:
                pending[run, name] = [pool.submit(_entry, run, name, part, cache) for part in _episodes_by_shard(run)]
        for (run, name), entries in pending.items():
            found[run] = [file for entry in entries for file in entry.result()]
            _last_lookup[run] = _RunFiles(name, cache, found[run], now)
    finally:
        pool.shutdown(cancel_futures=True)
    return [file for run, _ in runs for file in found[run]]


def _entry(run: Snapshot, name: str, chosen: NDArray[np.intp], cache: Path) -> list[CacheFile]:
    """The files for some episodes of one shard: those in the cache if they pass their checksums, or else new ones."""
    manifest = cache / run.id / f"{_fingerprint(run, name, chosen)}.json"
    if files := _read_manifest(manifest):
        return files
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"the table steps needs a cache, and {cache} cannot be made: {error.strerror}. "
            "Make it writable, or on Linux set XDG_CACHE_HOME to a folder that is and open the database read-only."
        ) from None
    return _build(run, name, chosen, manifest)


def _episodes_by_shard(run: Snapshot) -> list[NDArray[np.intp]]:
    """The positions of the finished episodes, grouped by the shard that holds them."""
    files = run.finished.places["file"]
    order = np.argsort(files, kind="stable")
    shards = np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(files) else []
    return sorted(shards, key=lambda positions: positions[0])


def _fingerprint(run: Snapshot, name: str, chosen: NDArray[np.intp]) -> str:
    """A hash of what an entry is built from: the run's name, and which episodes of which files."""
    digest = hashlib.sha256(f"{_VERSION} {name}".encode())
    for places in locations(run).values():
        files, which = np.unique(places["file"][chosen], return_inverse=True)
        digest.update(repr([run.files[file].key[1:3] for file in files if file >= 0]).encode())
        digest.update(which.tobytes() + places["position"][chosen].tobytes())
    return digest.hexdigest()[:32]


def _read_manifest(manifest: Path) -> list[CacheFile] | None:
    """The files that a manifest lists, or None if it or any of them is missing or fails its checksum."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        with when_readable(open_shared, manifest) as file:
            listed, checksum = json.load(file)
        if checksum != zlib.crc32(json.dumps(listed).encode()):
            return None
        paths = [_file_path(manifest, i) for i in range(len(listed))]
        files = [CacheFile(path, SqlType.from_json(listed[i][0]), _stamp(path)) for i, path in enumerate(paths)]
        if all(_checksum(path) == listed[i][1] for i, path in enumerate(paths)):
            return files
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with when_readable(open_shared, path) as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _unchanged(files: list[CacheFile]) -> bool:
    with contextlib.suppress(OSError):
        return all(_stamp(file.path) == file.stamp for file in files)
    return False


def _stamp(path: Path) -> list[int]:
    """A file's size and times. If they change, its checksum is verified again."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _file_path(manifest: Path, position: int) -> Path:
    return manifest.with_name(f"{manifest.stem}-{position}.parquet")


def _build(run: Snapshot, name: str, chosen: NDArray[np.intp], manifest: Path) -> list[CacheFile]:
    """Write the Parquet files for the episodes at the positions `chosen`, then the manifest that lists them."""
    with writing(manifest.parent), _detect_removal(manifest):
        manifest.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            writers: dict[SqlType, pq.ParquetWriter] = {}
            for steps in step_batches(run, name, chosen):
                batch = pa.RecordBatch.from_struct_array(steps.array)
                if steps.type not in writers:
                    temporary = stack.enter_context(atomic_write(_file_path(manifest, len(writers))))
                    output = stack.enter_context(temporary.open("wb"))
                    repeated = [key for key in batch.schema.names if batch[key].type in (pa.int64(), pa.string())]
                    writers[steps.type] = stack.enter_context(
                        pq.ParquetWriter(output, batch.schema, use_dictionary=repeated)
                    )
                writers[steps.type].write_batch(batch, row_group_size=BATCH_STEPS // 2)
        paths = [_file_path(manifest, i) for i in range(len(writers))]
        files = [CacheFile(path, type_, _stamp(path)) for path, type_ in zip(paths, writers, strict=True)]
        with atomic_write(manifest) as temporary:
            listed = [(file.type, _checksum(file.path)) for file in files]
            temporary.write_text(json.dumps([listed, zlib.crc32(json.dumps(listed).encode())]))
    return files


@contextlib.contextmanager
def _detect_removal(manifest: Path) -> Iterator[None]:
    """Raises FileRemoved, on which the query is retried, if another process removes or builds the entry meanwhile."""
    try:
        yield
    except (FileNotFoundError, FileExistsError):  # Another process is compacting the run.
        raise FileRemoved(manifest) from None
    except FileInUse:  # On Windows, another process has built the same entry and is reading it.
        if not _read_manifest(manifest):
            raise
        raise FileRemoved(manifest) from None
