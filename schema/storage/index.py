"""The SQL index: a copy of each file's summary, so that listing and querying episodes opens no shard.

It is only a cache. A row is a whole file, with its table of episodes as one value, and is checked against
a checksum when it is read. So a stale or damaged index can cost time, but cannot change an answer.
"""

import contextlib
import json
import os
import sqlite3
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from ..errors import Error, missing_extra
from ..layout import EPISODE_ROW, FORMAT, TRACK_ROW
from ..records import FileDescription
from ..validation import check_description
from .file_summary import FileKey, FileSummary
from .folder import DatabaseFolder

T = TypeVar("T")
_BATCH_SIZE = 400  # How many values go in one IN (...).
_CONTENT_COLUMNS = ("description", "agents", "episodes", "tracks", "owners", "forms")

# The name has a prefix because the SQL database may be shared. Its number goes up whenever the columns change.
_files = sa.Table(
    "rollbook_files_3",
    sa.MetaData(),
    sa.Column("location", sa.Text, primary_key=True),
    sa.Column("run_id", sa.Text, primary_key=True),
    sa.Column("file", sa.Text, primary_key=True),
    sa.Column("checksum", sa.BigInteger),
    *(sa.Column(name, sa.LargeBinary) for name in _CONTENT_COLUMNS),
)


class Index:
    """File summaries in index.sqlite in the scratch folder, or in the SQL database at `url` if one is given."""

    def __init__(self, folder: DatabaseFolder, url: str | None) -> None:
        self._folder = folder
        self._url = None if url is None else _parse_url(url)
        # The default index moves with its folder. One given by URL may serve many databases, told apart by location.
        self._location = "" if url is None else _escape_surrogates(str(folder.path))
        self._engine: sa.Engine | None = None
        self._pid = os.getpid()

    def fetch(self, keys: Iterable[FileKey]) -> dict[FileKey, FileSummary]:
        """The summaries of those files that the index holds intact."""
        wanted = {_primary_key(key): key for key in keys}

        def read(connection: sa.Connection) -> dict[FileKey, FileSummary]:
            found = {}
            descriptions: dict[bytes, FileDescription] = {}  # A run's files nearly all have the same one.
            run_ids = {run_id for run_id, _ in wanted}
            # A run that has gained a file is known but for that one, and its other rows may be large.
            only = [_files.c.file.in_([file for _, file in wanted])] if len(wanted) <= _BATCH_SIZE else []
            columns = [_files.c[name] for name in ("run_id", "file", "checksum", *_CONTENT_COLUMNS)]
            for run_id, file, checksum, *content in self._select(connection, run_ids, sa.select(*columns).where(*only)):
                key = wanted.get((run_id, file))
                with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
                    if key is not None and checksum == _checksum(key, content):
                        description, agents, episodes, tracks, owners, forms = content
                        if description not in descriptions:
                            descriptions[description] = check_description(json.loads(description))
                        found[key] = FileSummary(
                            self._folder.locate(key),
                            key,
                            descriptions[description],
                            np.frombuffer(episodes, EPISODE_ROW),
                            np.frombuffer(tracks, TRACK_ROW),
                            json.loads(agents),
                            np.frombuffer(owners, "<i8"),
                            bytes(forms),
                        )
            return found

        return (self._transact(read) if wanted else None) or {}

    def update(self, present: Iterable[FileKey], new: Sequence[FileSummary], run_ids: Collection[str] | None) -> None:
        """Add the `new` files, and drop those of some runs, by default all, that are not `present`."""
        kept = set(map(_primary_key, present)).difference(_primary_key(summary.key) for summary in new)

        def change(connection: sa.Connection) -> None:
            scope = None if run_ids is None else set(map(_escape_surrogates, run_ids))
            listed = self._select(connection, scope, sa.select(_files.c.run_id, _files.c.file))
            stale = sorted(set(map(tuple, listed)) - kept, key=str)
            if stale:
                match = [column == sa.bindparam(f"old_{column.name}") for column in _files.primary_key]
                rows = [{"old_location": self._location, "old_run_id": run, "old_file": file} for run, file in stale]
                connection.execute(_files.delete().where(*match), rows)
            for batch in _batches(sorted(new, key=lambda summary: summary.key), 50):
                connection.execute(_files.insert(), [self._row(summary) for summary in batch])

        self._transact(change, optional=True)

    def close(self) -> None:
        if self._engine is not None:
            self._disconnect()
        self._engine, self._pid = None, os.getpid()

    def _transact(self, work: Callable[[sa.Connection], T], optional: bool = False, rebuilt: bool = False) -> T | None:
        """Run `work` in a transaction, or return None where the caller can do without the index.

        A local index that is damaged is deleted and rebuilt, once. An index given by URL that fails raises `Error`,
        unless the work is `optional` and the connection itself was made.
        """
        if self._pid != os.getpid():
            self.close()
        try:
            with self._get_engine().begin() as connection:
                return work(connection)
        except sa.exc.IntegrityError:
            return None  # Another process has just added the same file.
        except (sa.exc.SQLAlchemyError, OSError, ImportError, ValueError) as error:
            connected = self._engine is not None
            self.close()
            cause = getattr(error, "orig", None) or error
            if self._url is not None:
                if optional and connected:  # For example a read-only user, or two concurrent updates.
                    return None
                raise _connection_error(self._url, cause) from None
            code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
            if rebuilt or code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL):
                return None  # The shards give the same answer, more slowly.
        for leftover in self._folder.scratch.glob("index.sqlite*"):
            with contextlib.suppress(OSError):
                leftover.unlink()
        return self._transact(work, optional, rebuilt=True)

    def _get_engine(self) -> sa.Engine:
        if self._engine is None:
            engine = self._local_engine() if self._url is None else _shared_engine(self._url)
            # This also runs if the database is dropped without being closed.
            self._disconnect = weakref.finalize(self, _dispose, engine, self._pid)
            self._engine = engine
        return self._engine

    def _local_engine(self) -> sa.Engine:
        if self._folder.scratch != self._folder.path:  # A database that has been moved must not reappear here.
            self._folder.scratch.mkdir(parents=True, exist_ok=True)
        path = self._folder.scratch / "index.sqlite"
        if path.exists() and not path.is_file():
            raise ValueError("the index is not a plain file")
        url = sa.URL.create("sqlite", database=str(path))
        engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 2})
        # Rows have checksums, so a power cut costs only a rebuild, and no write need wait for the disk.
        sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF"))
        with engine.begin() as connection:
            # The file may have come with someone else's folder, and a view or a trigger in it would run as code.
            found = connection.exec_driver_sql("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL").scalars().all()
            if not found:
                connection.execute(sa.schema.CreateTable(_files, if_not_exists=True))
            elif [sql.split() for sql in found] != [str(sa.schema.CreateTable(_files).compile(engine)).split()]:
                raise ValueError("the index has other tables")
        return engine

    def _select(
        self, connection: sa.Connection, run_ids: Collection[str] | None, query: sa.Select[Any]
    ) -> Iterator[Sequence[Any]]:
        """A query's rows for some runs, or for all runs with None."""
        query = query.where(_files.c.location == self._location)
        if run_ids is None:
            yield from connection.execute(query)
        for batch in _batches(sorted(run_ids or ()), _BATCH_SIZE):
            yield from connection.execute(query.where(_files.c.run_id.in_(batch)))

    def _row(self, summary: FileSummary) -> dict[str, object]:
        texts = [json.dumps(part).encode() for part in (summary.description, summary.agents)]
        content = [*texts, summary.episodes.tobytes(), summary.tracks.tobytes(), summary.owners.astype("<i8").tobytes()]
        content.append(summary.forms)
        values = self._location, *_primary_key(summary.key), _checksum(summary.key, content), *content
        return dict(zip(_files.c.keys(), values, strict=True))


def _parse_url(text: str) -> sa.URL:
    """Parse the `index=` argument. No message quotes it, since it may hold a password."""
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or "@" in f"{url.host}{url.database if url.host else ''}":
        raise Error(
            "index= takes a URL such as postgresql://user:password@host/database. "
            "In a password, write @ as %40, / as %2F and % as %25."
        )
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})
    return url


def _shared_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    try:
        _files.create(engine, checkfirst=True)
    except (sa.exc.IntegrityError, sa.exc.ProgrammingError, sa.exc.OperationalError):
        # Carry on only if we could connect and another process has just created the table.
        if not engine.pool.checkedin() or not sa.inspect(engine).has_table(_files.name):  # type: ignore[attr-defined]
            engine.dispose()
            raise
    return engine


def _dispose(engine: sa.Engine, owner_pid: int) -> None:
    """A forked child leaves the connections open, since they are its parent's too."""
    engine.dispose(close=os.getpid() == owner_pid)


def _connection_error(url: sa.URL, cause: BaseException) -> Error:
    """The error for an index given by URL that cannot be used, with passwords masked."""
    if isinstance(cause, ImportError) and url.drivername == "postgresql+psycopg":
        return missing_extra("an index on PostgreSQL", "postgres")
    reason = " ".join(str(cause).split()).rstrip(".")
    given = (values for key, values in url.normalized_query.items() if "password" in key.lower())
    for secret in filter(None, [url.password, *(value for values in given for value in values)]):
        reason = reason.replace(secret, "***")
    return Error(f"cannot use the index given by index=: {reason}. Without index=, the database opens all the same.")


def _escape_surrogates(name: str) -> str:
    """A file name that is not valid UTF-8, in a form that SQL accepts. Other names are unchanged."""
    return name.encode(errors="backslashreplace").decode()


def _primary_key(key: FileKey) -> tuple[str, str]:
    """A file's values for the columns `run_id` and `file`."""
    return _escape_surrogates(key.run_id), _escape_surrogates(f"{key.name} {key.size} {key.version}")


def _checksum(key: FileKey, content: Sequence[bytes]) -> int:
    """It covers the newest format, so that no rollbook trusts a row for a file that it could not read."""
    crc = zlib.crc32(ascii((FORMAT, *key, *map(len, content))).encode())
    for part in content:
        crc = zlib.crc32(part, crc)
    return crc


def _batches(items: list[T], size: int) -> Iterable[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
