"""Opens the files of scores and logs. Each failure is an error that names the file."""

import gzip
import zlib
from pathlib import Path

import pyarrow as pa

from ...schema.errors import Error, warn

PARQUET_ENDINGS = (".parquet", ".pq")
_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_PLAIN_TYPES = {pa.large_string(): pa.string(), pa.float16(): pa.float64()}


def table_path(text: str) -> Path:
    """The path of a table that the user named. A spreadsheet's own format is refused."""
    path = Path(text).expanduser()
    if path.suffix.lower() in _WORKBOOK_ENDINGS:
        raise Error(f'{path} is a workbook. Save the sheet as "CSV UTF-8", and give that file.')
    return path


def read_parquet(file: str) -> pa.Table:
    """The file's table, with pandas' categories and long strings as plain columns, so that files can be joined."""
    import pyarrow.parquet

    try:
        with open(file, "rb") as stream:
            table = pyarrow.parquet.ParquetFile(stream).read()
    except (OSError, pa.ArrowException) as error:
        raise Error(f"cannot read {file} as Parquet: {getattr(error, 'strerror', None) or error}") from None
    types = [type_.value_type if pa.types.is_dictionary(type_) else type_ for type_ in table.schema.types]
    plain = pa.schema(zip(table.column_names, (_PLAIN_TYPES.get(type_, type_) for type_ in types), strict=True))
    return (table if plain == table.schema else table.cast(plain)).replace_schema_metadata()


def read_text(file: str) -> str:
    try:
        with (gzip.open if file.lower().endswith(".gz") else open)(file, "rt", encoding="utf-8-sig") as stream:
            return str(stream.read())
    except UnicodeDecodeError:
        raise Error(f'{file} is not UTF-8 text. Save it as "CSV UTF-8", or as Parquet.') from None
    except (OSError, EOFError, zlib.error) as error:
        raise Error(f"cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


def warn_of_cut_row(file: str) -> None:
    warn(f"a row of {file} is cut short, as when a job is killed or is still writing. It is left out.")
