"""Opens the files of scores and logs. Each failure is an error that names the file."""

import glob
from pathlib import Path

import duckdb
import pyarrow as pa

from ...schema.errors import Error, NotFound
from ..sql.engine import connect

PARQUET_ENDINGS = (".parquet", ".pq")
_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def table_path(text: str) -> Path:
    """The path of a table that the user named. A spreadsheet's own format is refused."""
    path = Path(text).expanduser()
    if path.suffix.lower() in _WORKBOOK_ENDINGS:
        raise Error(f'{path} is a workbook. Save the sheet as "CSV UTF-8", and give that file.')
    return path


def read_parquet(path: Path) -> pa.Table:
    if not path.is_file():
        raise NotFound(f"there is no file {path}.")
    try:
        with connect() as connection:
            return connection.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False).to_arrow_table()
    except duckdb.Error as error:
        raise Error(f"cannot read {path} as Parquet: {error}") from None


def read_bytes(file: str) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:
            return stream.read()
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or as Parquet.') from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
