"""The `Store` for a database under an `s3://` prefix, and a seekable file for reading shards from it."""

import collections
import contextlib
import functools
import hashlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from ..errors import Error, FileRemoved, naming_extras
from .files import writing
from .store import FileStat, Listing

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
R = TypeVar("R")

_PAGE_SIZE = 1000  # S3 lists at most this many keys in one response.
_MAX_CONCURRENT_REQUESTS = 10  # As many as the client has connections.
_MIN_FETCH_BYTES, _MAX_FETCH_BYTES = 1 << 17, 1 << 22
_MAX_SINGLE_UPLOAD_BYTES = 1 << 27  # Larger files are uploaded in parts.
_ADVICE = "Check the address, your AWS credentials and, for a service other than Amazon's, AWS_ENDPOINT_URL."


@functools.cache
def _connect(pid: int, aws_variables: tuple[tuple[str, str], ...]) -> Any:
    """An s3fs client. The arguments are only the cache key: a client survives no fork, and reads its settings once."""
    with naming_extras("an s3:// database"):
        import s3fs
    return s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)


@contextlib.contextmanager
def _client(verb: str, url: str) -> Iterator[Any]:
    """Yield the client. Reading a missing object raises `FileRemoved`, and any other failure raises `Error`."""
    client = _connect(os.getpid(), tuple((key, os.environ[key]) for key in os.environ if key.startswith("AWS_")))
    try:
        yield client
    except Error:
        raise
    except Exception as error:  # The layers below raise OSError, botocore's errors and aiohttp's.
        if isinstance(error, FileNotFoundError) and verb == "read":
            raise FileRemoved(url) from None
        raise Error(f"cannot {verb} {url}: {str(error).rstrip('.')}. {_ADVICE}") from None


class S3Store:
    """A `Store` on Amazon S3 or a compatible service, configured by the usual AWS_ variables."""

    def __init__(self, url: str) -> None:
        parts = [part for part in url.partition(":")[2].split("/") if part]
        if not parts or not re.fullmatch(r"[\w.-]+", parts[0], re.ASCII):  # It may hold a secret, so is not shown.
            raise Error("an S3 database is named s3://BUCKET/PREFIX. Give credentials in the usual AWS_ variables.")
        self.path = "s3://" + "/".join(parts)

    def locate(self, name: str) -> str:
        return f"{self.path}/{name}".rstrip("/")

    def list_names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileRemoved), _client("read", self.path) as client:
            start = len(self.locate(folder)) - len("s3://") + 1
            found = client.ls(self.locate(folder))
            return [name for path in found if (name := path[start:].strip("/"))]
        return []

    def read(self, name: str, max_bytes: int) -> bytes | None:
        with contextlib.suppress(FileRemoved), _client("read", self.locate(name)) as client:
            try:
                return client.cat_file(self.locate(name), start=0, end=max_bytes)
            except OSError as error:
                if "InvalidRange" not in str(error.__cause__):  # What S3 answers for an empty object.
                    raise
                return b""
        return None

    def copy_out(self, name: str, file: BinaryIO) -> None:
        with _client("read", self.locate(name)) as client:
            source = RemoteFile(self.locate(name), client.size(self.locate(name)))
        shutil.copyfileobj(source, file, _MAX_FETCH_BYTES)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Uses threads, since each call mostly waits for the network."""
        items = list(items)
        if len(items) < 2:
            return [function(item) for item in items]
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            return list(pool.map(function, items))

    def change_token(self, folder: str, mutable_file: str) -> None:
        return None

    def list_files(self, parent: str, folders: Sequence[str]) -> list[Listing]:
        def objects_under(prefix: str) -> dict[str, dict[str, Any]]:
            before = None
            while True:
                now = {}
                with contextlib.suppress(FileRemoved), _client("read", self.path) as client:
                    now = client.find(self.locate(prefix), detail=True)
                # A listing of several pages is not atomic: during a compaction it could miss both the old file
                # and the new one. So repeat it until nothing was removed in between.
                if len(now) < _PAGE_SIZE or (before is not None and before.keys() <= now.keys()):
                    return now
                before = now

        # For many folders, one listing of their parent takes fewer requests.
        prefixes = [parent] if len(folders) > _MAX_CONCURRENT_REQUESTS else [f"{parent}/{folder}" for folder in folders]
        start = len(self.locate(parent)) - len("s3://") + 1
        found = {folder: Listing({}, []) for folder in folders}
        for objects in self.map(objects_under, prefixes):
            for path, details in objects.items():
                folder, _, name = path[start:].partition("/")
                if folder in found and name and name[0] != "." and "/" not in name:
                    etag_hash = hashlib.sha256(f"{details.get('ETag')}".encode()).digest()
                    found[folder].files[name] = FileStat(details["size"], int.from_bytes(etag_hash[:7]))
        return [found[folder] for folder in folders]

    def check_writable(self, folder: str) -> None:
        """Only a write can find out. That is early enough: a run writes its first file before its first step."""

    def make_folder(self, folder: str) -> None:
        """S3 has no folders."""

    def put(self, name: str, write: Callable[[BinaryIO], object], *, make_folder: bool = True) -> None:
        with writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            write(file)
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            with _client("write to", self.path) as client:
                if size <= _MAX_SINGLE_UPLOAD_BYTES:
                    client.pipe_file(self.locate(name), file.read(), chunksize=_MAX_SINGLE_UPLOAD_BYTES)
                    return
                # Left uncommitted, an upload that fails midway never becomes an object.
                upload = client.open(self.locate(name), "wb", autocommit=False)
                try:
                    with upload:
                        shutil.copyfileobj(file, upload, _MAX_FETCH_BYTES)
                    upload.commit()
                except BaseException:
                    with contextlib.suppress(Exception):  # The first failure matters more.
                        upload.discard()  # Or the server keeps its parts, unlisted, and charges for them.
                    raise

    def remove(self, name: str) -> None:
        with _client("write to", self.path) as client:
            client.rm_file(self.locate(name))

    def remove_leftovers(self, folder: str) -> None:
        """Uploads are atomic, so a killed writer leaves no object behind."""

    def on_network(self) -> bool:
        return True


class RemoteFile(io.RawIOBase):
    """An S3 object as a read-only file. It fetches byte ranges, and doubles its read-ahead while reads are in order."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._position = 0
        self._blocks: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=6)
        if size:  # Fetch the header here, where threads can overlap. Inside HDF5, only one runs at a time.
            self._fetch(0, 1)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer).cast("B")
        done, wanted = 0, min(len(target), self._size - self._position)
        while done < wanted:
            at = self._position
            cached = next((block for block in self._blocks if 0 <= at - block[0] < len(block[1])), None)
            start, data = cached or self._fetch(at, wanted - done)
            part = memoryview(data)[at - start : at - start + wanted - done]
            target[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def _fetch(self, start: int, count: int) -> tuple[int, bytes]:
        """Download and cache a block that begins at `start`. Returns its offset and bytes."""
        read_ahead = max((2 * len(data) for at, data in self._blocks if at + len(data) == start), default=0)
        stop = min(self._size, start + min(_MAX_FETCH_BYTES, max(count, read_ahead, _MIN_FETCH_BYTES)))
        with _client("read", self._url) as client:
            data = client.cat_file(self._url, start=start, end=stop)
        if len(data) != stop - start:
            raise OSError("it has changed since it was listed")
        self._blocks.append((start, data))
        return start, data
