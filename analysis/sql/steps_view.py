"""The SQL of the table `steps`: a view of the step cache, in which each column has one type for all runs."""

import collections
import glob
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...schema.storage.snapshot import Snapshot
from .step_batches import step_types
from .step_cache import CacheFile, cached_files
from .types import LEFT_OUT, NULL, WIDE, FieldPath, SqlType, convert, literal, quoted, unify, widened

# The built-in columns of `steps`, each with the type that it has if no run stores it.
_STEP_COLUMNS = {
    "run_id": SqlType("text"),
    "run": SqlType("text"),
    "episode": SqlType("int64"),
    "agent": SqlType("text"),
    "t": SqlType("int64"),
    "observation": NULL,
    "next_observation": NULL,
    "action": NULL,
    "reward": SqlType("float64"),
    "reward_vector": SqlType("list", (SqlType("float64"),)),
    "terminated": SqlType("bool"),
    "truncated": SqlType("bool"),
    "info": NULL,
    "derived": NULL,
}


class StepsView(NamedTuple):
    """The SELECT of some runs' steps, and what it reads."""

    select: str
    files: list[Path]
    column_types: dict[str, SqlType]  # With those that SQL leaves out.
    partly_wide: dict[FieldPath, list[str]]  # What is too wide for SQL in only some runs, and their names.


def steps_view(runs: Sequence[tuple[Snapshot, str]], others: Collection[Snapshot], cache: Path) -> StepsView:
    """The view of some runs, each given with its name. `others` are the runs that a WHERE clause has ruled out."""
    files_by_type: dict[SqlType, list[CacheFile]] = collections.defaultdict(list)
    for file in cached_files(runs, cache):
        files_by_type[file.type].append(file)
    types = _STEP_COLUMNS | {name: unify(stored) for name, stored in _types_by_column(files_by_type).items()}
    types = _widened_columns(types, others) | {"frame": WIDE}
    selects = []
    for file_type, files in files_by_type.items():
        paths = ", ".join(literal(glob.escape(str(file.path))) for file in files)
        source = f"read_parquet([{paths}], hive_partitioning = false)"
        selects.append(f"SELECT {_select_list(file_type, types)} FROM {source} AS _stored")
    return StepsView(
        _union_all(selects or [f"SELECT {_select_list(NULL, types)} WHERE false"]),
        [file.path for files in files_by_type.values() for file in files],
        types,
        _partly_wide(files_by_type, types, runs),
    )


def _types_by_column(file_types: Collection[SqlType]) -> dict[str, list[SqlType]]:
    """Each column's types in some files. Names that differ only in case are one column, spelled as first seen."""
    spellings = {name: name for name in _STEP_COLUMNS}
    stored: dict[str, list[SqlType]] = collections.defaultdict(list)
    for file_type in file_types:
        for key, column_type in zip(file_type.keys, file_type.children, strict=True):
            stored[spellings.setdefault(str(key).lower(), str(key))].append(column_type)
    return stored


def _widened_columns(types: dict[str, SqlType], others: Collection[Snapshot]) -> dict[str, SqlType]:
    """Each type `widened` by the other runs'. That opens their shards, so it is done only where there is a FLOAT."""
    if not any(part.kind == "float32" for type_ in types.values() for _, part in type_.walk()):
        return types
    by_column = _types_by_column({type_ for run in others for type_ in step_types(run)})
    by_column = {name.lower(): stored for name, stored in by_column.items()}
    return {name: widened(type_, by_column.get(name.lower(), [])) for name, type_ in types.items()}


def _partly_wide(
    files_by_type: Mapping[SqlType, list[CacheFile]], types: Mapping[str, SqlType], runs: Sequence[tuple[Snapshot, str]]
) -> dict[FieldPath, list[str]]:
    left_out = {path for name, type_ in types.items() for path, part in type_.walk((name.lower(),)) if part in LEFT_OUT}
    found: dict[FieldPath, list[str]] = {}
    for file_type, files in files_by_type.items():
        for path in {(path[0].lower(), *path[1:]) for path, part in file_type.walk() if part == WIDE} - left_out:
            run_ids = {file.path.parent.name for file in files}
            found.setdefault(path, []).extend(name for run, name in runs if run.id in run_ids)
    return found


def _select_list(file_type: SqlType, types: Mapping[str, SqlType]) -> str:
    """SQL that converts the columns of files of one type to the view's types."""
    stored = {str(key).lower(): (f"f{i}", file_type.children[i]) for i, key in enumerate(file_type.keys)}
    return ", ".join(
        f"{convert(*stored.get(name.lower(), ('', NULL)), target)} AS {quoted(name)}"
        for name, target in types.items()
        if not _left_out(target)
    )


def _left_out(type_: SqlType) -> bool:
    """Whether a column is too large for SQL, or is a struct of only such fields."""
    return type_ in LEFT_OUT or (
        type_.kind == "struct" and bool(type_.children) and all(map(_left_out, type_.children))
    )


def _union_all(selects: list[str]) -> str:
    """The UNION ALL of some SELECTs, as a balanced tree because DuckDB limits the depth of a query."""
    if len(selects) == 1:
        return selects[0]
    half = len(selects) // 2
    return f"({_union_all(selects[:half])}) UNION ALL ({_union_all(selects[half:])})"
