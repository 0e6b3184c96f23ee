"""The SQL index: a copy of each file's summary, so that listing and querying episodes opens no shard.

It is only a cache. Rows are added and removed a whole file at a time, and are checked against a checksum
when they are read, so a stale or damaged index can cost time but cannot change an answer.
"""

import contextlib
import itertools
import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from .errors import Error
from .folder import Folder
from .layout import EPISODE_ROW, TRACK_ROW
from .summary import FileKey, Summary

T = TypeVar("T")
_BATCH = 500  # Values in one IN (...).
_ROWS_AT_ONCE = 10_000

_metadata = sa.MetaData()


def _columns(row: np.dtype) -> list[sa.Column[Any]]:
    def sql_type(name: str) -> Any:
        # A seed is text because it runs to 2**64 - 1, and SQL's integers stop at 2**63 - 1.
        text = name == "seed" or row[name].kind == "S"
        return sa.Text if text else sa.Double if row[name].kind == "f" else sa.BigInteger

    return [sa.Column(name, sql_type(name)) for name in row.names or ()]


_runs = sa.Table(
    "runs",
    _metadata,
    sa.Column("location", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text),
    sa.Column("tags", sa.Text),
)
_files = sa.Table(
    "files",
    _metadata,
    sa.Column("file_id", sa.Integer, primary_key=True),
    sa.Column("location", sa.Text),
    sa.Column("run_id", sa.Text),
    sa.Column("name", sa.Text),
    sa.Column("size", sa.BigInteger),
    sa.Column("modified", sa.BigInteger),
    sa.Column("description", sa.Text),
    sa.Column("checksum", sa.BigInteger),
    sa.UniqueConstraint("location", "run_id", "name"),
)
_episodes = sa.Table(
    "episodes",
    _metadata,
    sa.Column("file_id", sa.Integer, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    *_columns(EPISODE_ROW),
    sqlite_with_rowid=False,
)
_tracks = sa.Table(
    "tracks",
    _metadata,
    sa.Column("file_id", sa.Integer, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("owner", sa.Integer),
    sa.Column("agent", sa.Text),
    *_columns(TRACK_ROW),
    sqlite_with_rowid=False,
)


class Index:
    def __init__(self, folder: Folder, url: str | None) -> None:
        self._folder = folder
        self._url = url
        # The default index travels with its folder. One that is given may serve many databases.
        self._location = "" if url is None else str(folder.path)
        self._engine: sa.Engine | None = None
        self._pid = os.getpid()

    def fetch(self, keys: Iterable[FileKey]) -> dict[FileKey, Summary]:
        """The summaries of those files that the index holds intact."""
        wanted = set(keys)
        return self._attempt(lambda connection: self._fetch(connection, wanted)) or {}

    def update(
        self,
        labels: dict[str, dict[str, Any]],
        present: set[FileKey],
        new: list[Summary],
        all_runs: Sequence[str] | None,
    ) -> None:
        """Bring the runs of `labels` in line. Given `all_runs`, also drop every run that is not among them."""

        def change(connection: sa.Connection) -> None:
            kept = set(labels if all_runs is None else all_runs)
            scope = None if all_runs is not None else list(labels)
            replaced = {summary.key for summary in new}
            stale = [
                row.file_id
                for row in self._select(connection, _files, scope, ("file_id", *FileKey._fields))
                if row.run_id not in kept or (row.run_id in labels and (row[1:] not in present or row[1:] in replaced))
            ]
            for batch in _batches(stale):
                for table in (_files, _episodes, _tracks):
                    connection.execute(table.delete().where(table.c.file_id.in_(batch)))
            for summary in new:
                self._insert(connection, summary)
            self._relabel(connection, labels, kept, scope)

        self._attempt(change)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.dispose(close=self._pid == os.getpid())
        self._engine, self._pid = None, os.getpid()

    def _attempt(self, work: Callable[[sa.Connection], T], rebuilt: bool = False) -> T | None:
        if self._pid != os.getpid():
            self.close()
        try:
            with self._connected().begin() as connection:
                return work(connection)
        except sa.exc.IntegrityError:
            return None  # Another process has just added the same file.
        except (sa.exc.SQLAlchemyError, OSError, ImportError) as error:
            self.close()
            cause = getattr(error, "orig", None) or error
            if self._url is not None:
                raise Error(f"cannot use the index given by index=: {cause}") from None
            busy = getattr(cause, "sqlite_errorcode", 0) & 0xFF in (
                sqlite3.SQLITE_BUSY,
                sqlite3.SQLITE_LOCKED,
            )
            if busy or rebuilt:
                return None  # The shards give the same answer, more slowly.
            for leftover in self._folder.scratch.glob("index.sqlite*"):
                with contextlib.suppress(OSError):
                    leftover.unlink()
            return self._attempt(work, rebuilt=True)

    def _connected(self) -> sa.Engine:
        if self._engine is None:
            if self._url is None:
                self._folder.scratch.mkdir(parents=True, exist_ok=True)
                url = sa.URL.create("sqlite", database=str(self._folder.scratch / "index.sqlite"))
                engine = sa.create_engine(url, poolclass=sa.NullPool)
            else:
                engine = sa.create_engine(self._url)
            with engine.begin() as connection:
                for table in _metadata.sorted_tables:
                    connection.execute(sa.schema.CreateTable(table, if_not_exists=True))
            self._engine = engine
        return self._engine

    def _select(
        self, connection: sa.Connection, table: sa.Table, run_ids: list[str] | None, names: Sequence[str]
    ) -> list[Any]:
        query = sa.select(*(table.c[name] for name in names)).where(table.c.location == self._location)
        queries = [query] if run_ids is None else [query.where(table.c.run_id.in_(b)) for b in _batches(run_ids)]
        return [row for part in queries for row in connection.execute(part)]

    def _fetch(self, connection: sa.Connection, wanted: set[FileKey]) -> dict[FileKey, Summary]:
        names = (*FileKey._fields, "file_id", "description", "checksum")
        rows = self._select(connection, _files, sorted({key.run_id for key in wanted}), names)
        files = {row.file_id: row for row in rows if row[:4] in wanted}
        found = {}
        for batch in _batches(list(files)):
            tracks = dict(_by_file(connection, _tracks, batch))
            for file_id, episodes in _by_file(connection, _episodes, batch):
                row = files[file_id]
                key = FileKey(*row[:4])
                with contextlib.suppress(ValueError, TypeError, OverflowError):
                    path = self._folder.runs / key.run_id / key.name
                    summary = _summary(path, key, row.description, episodes, tracks.get(file_id, []))
                    if summary.checksum() == row.checksum:
                        found[key] = summary
        return found

    def _insert(self, connection: sa.Connection, summary: Summary) -> None:
        added = _files.insert().values(
            location=self._location,
            description=json.dumps(summary.description),
            checksum=summary.checksum(),
            **summary.key._asdict(),
        )
        file_id = connection.execute(added.returning(_files.c.file_id)).scalar_one()
        more = {"owner": summary.owners, "agent": np.array(summary.agents, object)}
        for table, rows, extra in ((_episodes, summary.episodes, {}), (_tracks, summary.tracks, more)):
            columns = {"position": np.arange(len(rows)), **extra} | {n: rows[n] for n in rows.dtype.names or ()}
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                lists = [_listed(name, part[start : start + _ROWS_AT_ONCE]) for name, part in columns.items()]
                values = [dict(zip(columns, row, strict=True), file_id=file_id) for row in zip(*lists, strict=True)]
                connection.execute(table.insert(), values)

    def _relabel(
        self,
        connection: sa.Connection,
        labels: dict[str, dict[str, Any]],
        kept: set[str],
        scope: list[str] | None,
    ) -> None:
        known = {row[0]: tuple(row[1:]) for row in self._select(connection, _runs, scope, ("run_id", "name", "tags"))}
        current = {run_id: (label["name"], json.dumps(label["tags"])) for run_id, label in labels.items()}
        changed = [run_id for run_id, label in current.items() if known.get(run_id) != label]
        for batch in _batches([run_id for run_id in known if run_id not in kept] + changed):
            connection.execute(_runs.delete().where(_runs.c.location == self._location, _runs.c.run_id.in_(batch)))
        for run_id in changed:
            connection.execute(_runs.insert().values((self._location, run_id, *current[run_id])))


def _batches(items: list[T]) -> Iterable[list[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def _by_file(connection: sa.Connection, table: sa.Table, file_ids: list[int]) -> Iterable[tuple[int, list[Any]]]:
    query = table.select().where(table.c.file_id.in_(file_ids)).order_by(table.c.file_id, table.c.position)
    without_rows = set(file_ids)
    for file_id, rows in itertools.groupby(connection.execute(query), lambda row: row[0]):
        without_rows.discard(file_id)
        yield file_id, [row[2:] for row in rows]
    yield from ((file_id, []) for file_id in without_rows)


def _listed(name: str, column: np.ndarray) -> list[Any]:
    return (column.astype(str) if name in ("seed", "digest") else column).tolist()


def _summary(path: Path, key: FileKey, description: str, episodes: list[Any], tracks: list[Any]) -> Summary:
    return Summary(
        path,
        key,
        json.loads(description),
        np.array(episodes, EPISODE_ROW),
        np.array([row[2:] for row in tracks], TRACK_ROW),
        [row[1] for row in tracks],
        np.array([row[0] for row in tracks], np.int64),
    )
