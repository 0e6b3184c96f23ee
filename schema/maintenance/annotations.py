"""Writes annotations: named values on episodes. Everything is computed and checked before anything is stored."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..episode import Episode, locate, whole_episode
from ..errors import Error, NotFound, listing
from ..layout import BUILT_IN_COLUMNS
from ..run import Run
from ..storage.catalog import Catalog
from ..storage.files import retry_if_removed
from ..storage.notes import BOOL, FLOAT, INTEGER, TEXT
from ..storage.snapshot import Snapshot
from .notes import MAX_TEXT_LENGTH, Values, write_entries

# The names that conditions see already: those of steps, outcomes and settings, and the viewer's column of notes.
RESERVED_NAMES = BUILT_IN_COLUMNS | {
    *("env", "sweep", "checkpoint_step", "tags", "seed", "length", "total_reward", "discounted_return"),
    *("reward_per_step", "has_frames", "has_scene", "success_once", "reported_return"),
    *("env_kwargs", "wrappers", "policy_options", "versions", "parent", "notes"),
}
_KEYS = "run", "run_id", "episode"  # The columns of a table that say which episode a row is about.
_HOLDS = {BOOL: "true or false", INTEGER: "numbers", FLOAT: "numbers", TEXT: "text"}


class _Share(NamedTuple):
    """The episodes of one run among those to annotate."""

    run: Snapshot
    positions: np.ndarray  # Among the run's finished episodes, ascending.
    indices: np.ndarray  # Among the episodes to annotate.


def annotate_run(catalog: Catalog, run_id: str, numbers: Sequence[int] | np.ndarray, **values: Any) -> None:
    """Annotate a run's episodes with these numbers. Each value is an array with an item for each, or a constant."""
    _annotate(catalog, [run_id], np.zeros(len(numbers), np.int64), np.asarray(numbers, np.int64), values)


def annotate_episodes(catalog: Catalog, episodes: object, values: Mapping[str, Any]) -> None:
    """As `Database.annotate`, for a run, an episode, or a list of either."""
    groups: list[tuple[str, np.ndarray | list[int]]] = []
    if hasattr(episodes, "_numbers"):  # A query's result makes no object for each episode.
        run_ids, runs, numbers = episodes._numbers()
        return _annotate(catalog, run_ids, runs, numbers, values)
    for item in episodes if isinstance(episodes, Iterable) and not isinstance(episodes, Run) else [episodes]:
        if isinstance(item, Run):
            groups.append((item.id, item._current_snapshot().numbers))
            continue
        episode = whole_episode(item, "annotate")
        if (own := catalog.latest(episode.run.id)) and not locate(own, episode.index, episode._row["digest"], False):
            raise NotFound(f"{episode._title()} is not in {catalog.folder.path}, so nothing was annotated.")
        groups.append((episode.run.id, [episode.index]))
    places = {run_id: place for place, run_id in enumerate(dict(groups))}
    runs = np.repeat([places[run_id] for run_id, _ in groups], [len(own) for _, own in groups]).astype(np.int64)
    numbers = np.concatenate([np.empty(0, np.int64), *(own for _, own in groups)])
    _annotate(catalog, list(places), runs, numbers, values)


def annotate_table(
    catalog: Catalog, rows: pa.Table, values: Mapping[str, Any], ids_of: Callable[[list[str]], list[str]]
) -> None:
    """As `Database.annotate`, for a table. `ids_of` gives the id of the run that each name or id in it stands for."""
    rows = rows.rename_columns([name.lower() if name.lower() in _KEYS else name for name in rows.column_names])
    names = [name for name in rows.column_names if not name.startswith("__index_level_")]  # pandas adds those.
    key = "run_id" if "run_id" in names else "run"
    if key not in names or "episode" not in names:
        raise Error(f"a table of annotations needs the columns run or run_id, and episode. It has {listing(names)}.")
    if twice := [name for name in dict.fromkeys(names) if names.count(name) + (name in values) > 1]:
        raise Error(f"{listing(twice)} is given twice, so nothing was annotated.")
    if rows[key].null_count or rows["episode"].null_count:
        raise Error(f"a row of the table has no {key} or no episode, so nothing was annotated.")
    try:
        runs = pc.dictionary_encode(rows[key].cast(pa.string())).combine_chunks()
        numbers = rows["episode"].cast(pa.int64()).to_numpy()
    except pa.ArrowException as error:
        raise Error(f"the column {key} must be text, and episode whole numbers: {error}") from None
    own = {name: rows[name] for name in names if name not in _KEYS}
    run_ids = ids_of(runs.dictionary.to_pylist())
    distinct, places = np.unique(run_ids, return_inverse=True)  # One run may be named in two ways.
    _annotate(catalog, distinct.tolist(), places[runs.indices.to_numpy()], numbers, {**own, **values})


def _annotate(
    catalog: Catalog, run_ids: Sequence[str], runs: np.ndarray, numbers: np.ndarray, given: Mapping[str, Any]
) -> None:
    """Episode i is number `numbers[i]` of the run `run_ids[runs[i]]`."""
    catalog.folder.require()
    catalog.folder.check_writable()
    if not given:
        raise Error('there is nothing to annotate with. Give a value, as in kind="crash", or a column for each.')
    for name in given:
        _check_name(name)
    shares = _shares(catalog, run_ids, runs, numbers)

    def computed(name: str, function: Callable[[Episode], Any]) -> list[Any]:
        results = [None] * len(numbers)
        for run, positions, indices in shares:
            for position, index in zip(positions.tolist(), indices.tolist(), strict=True):
                episode = Episode(Run(catalog, run.id), run, position)
                try:
                    results[index] = function(episode)
                except Exception as error:
                    cause = f"{type(error).__name__}: {error}"
                    raise Error(f"{name} failed on {episode._title()}, so nothing was annotated. {cause}") from error
        return results

    values = {
        name: _values(name, computed(name, value) if callable(value) else value, len(numbers))
        for name, value in given.items()
    }
    current = _check_columns(catalog, shares, values)
    if gone := [share.run.label["name"] for share in shares if share.run.id not in current]:
        raise NotFound(f"the run {gone[0]!r} has been deleted, so nothing was annotated.")

    def write(share: _Share) -> None:
        run, positions, indices = share
        own = {name: Values(one.type[indices], one.value[indices], one.texts) for name, one in values.items()}
        digests = run.finished.rows["digest"][positions]
        write_entries(catalog.folder, current[run.id], run.numbers[positions], digests, own)

    catalog.folder.store.map(write, shares)


def _shares(catalog: Catalog, run_ids: Sequence[str], runs: np.ndarray, numbers: np.ndarray) -> list[_Share]:
    order, shares = np.argsort(runs, kind="stable"), []
    groups = np.split(order, np.bincount(runs, minlength=len(run_ids)).cumsum())
    for run, indices in zip(catalog.snapshots(run_ids), groups, strict=False):
        if not run.exists:
            raise NotFound(f"the run with the id {run.id} is not in {catalog.folder.path}, so nothing was annotated.")
        indices = indices[np.argsort(numbers[indices], kind="stable")]
        own, name = numbers[indices], run.label["name"]
        positions = np.arange(len(own)) if np.array_equal(own, run.numbers) else run.positions(own)
        if len(unknown := own[positions < 0]):
            raise NotFound(f"run {name!r} has no episode {listing(unknown.tolist())}, so nothing was annotated.")
        if len(repeated := np.unique(own[1:][own[1:] == own[:-1]])):
            raise Error(
                f"episode {listing(repeated.tolist())} of run {name!r} is given twice, so nothing was annotated."
            )
        if len(own):
            shares.append(_Share(run, positions, indices))
    return shares


def _check_name(name: str) -> None:
    if name.lower() in RESERVED_NAMES or (name.lower() == "success" != name):
        raise Error(f"{name!r} is the name of a built-in column, so no annotation can have it. Choose another.")
    if not re.fullmatch(r"[^\W\d_]\w{0,99}", name):
        raise Error(
            f"an annotation's name is a letter and then up to 99 letters, digits or _, not {name!r:.120}. "
            "In a query, name the column with AS."
        )


def _values(name: str, given: Any, count: int) -> Values:
    """A constant, or a list of `count` values, in the form that is stored."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | set)
    is_list = is_list and getattr(given, "ndim", 1) > 0
    try:
        array = _as_arrow(name, given if is_list else [given])
        if pa.types.is_decimal(array.type):  # As SQL's sums and its literals are. Text rounds them correctly.
            array = array.cast(pa.string()).cast(pa.float64()) if array.type.scale else array.cast(pa.int64())
        if is_list and len(array) != count:
            raise Error(f"{name} has {len(array):,} values for {count:,} episodes. Give one for each, or a constant.")
        found = _encoded(name, array)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise Error(f"{name} has a value that cannot be stored exactly: {error}") from None
    return found if is_list else Values(found.type.repeat(count), found.value.repeat(count), found.texts)


def _as_arrow(name: str, given: Any) -> pa.Array:
    if isinstance(given, pa.ChunkedArray):
        array = given.combine_chunks()
    elif isinstance(given, pa.Array):
        array = given
    elif hasattr(given, "iloc") or (isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "biuf"):
        array = pa.array(given)  # In a pandas Series, NaN stands for no value.
    else:
        # `tolist` turns NumPy's masked value, such as the mean of an absent field, into None. `item` would give 0.
        items = [item.tolist() if getattr(item, "ndim", None) == 0 else item for item in given]
        kinds = {bool: BOOL, int: INTEGER, float: FLOAT, str: TEXT}
        holds = set()
        for item in {type(item): item for item in items if item is not None}.values():
            if not isinstance(item, tuple(kinds)):
                raise Error(f"an annotation is a number, a bool or text, and {name} has {item!r:.80}.")
            holds.add(next(_HOLDS[code] for kind, code in kinds.items() if isinstance(item, kind)))
        if len(holds) > 1:
            raise Error(f"an annotation holds one type, and {name} has {' and also '.join(sorted(holds))}.")
        array = pa.array(items)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _encoded(name: str, array: pa.Array) -> Values:
    kind, texts = array.type, []
    if array.null_count == len(array) or pa.types.is_boolean(kind):
        code, value = BOOL, pa.nulls(len(array)) if array.null_count == len(array) else array
    elif pa.types.is_integer(kind):
        code, value = INTEGER, array
    elif pa.types.is_floating(kind):
        code, value = FLOAT, array.cast(pa.float64()).view(pa.int64())
    elif kind in (pa.string(), pa.large_string(), pa.string_view()):
        encoded = array.cast(pa.large_string()).dictionary_encode()
        code, value, texts = TEXT, encoded.indices, encoded.dictionary.to_pylist()
        if max(map(len, texts)) > MAX_TEXT_LENGTH or "\0" in "".join(texts):
            raise Error(f"{name} has a text of over {MAX_TEXT_LENGTH:,} characters, or with a NUL in it.")
    else:
        raise Error(f"an annotation is a number, a bool or text, and {name} is of the type {kind}.")
    if name == "success" and code != BOOL:
        if code == TEXT or not set(array.drop_null().unique().to_pylist()) <= {0, 1}:
            raise Error("success must be true or false, or 1 or 0. Give any other value another name.")
        code, value = BOOL, array
    known = array.is_valid().to_numpy(zero_copy_only=False)
    return Values(known * np.int64(code), value.cast(pa.int64()).fill_null(0).to_numpy(), texts)


@retry_if_removed
def _check_columns(catalog: Catalog, shares: Sequence[_Share], values: Mapping[str, Values]) -> dict[str, Snapshot]:
    """Refuse to give a column a second type or a second spelling. Returns the runs as they are now, by id."""
    runs = {run.id: run for run in catalog.snapshots() if run.exists}
    replaced = {share.run.id: share.run.numbers[share.positions] for share in shares}
    for name, new in values.items():
        if twins := [other for other in values if other != name and other.lower() == name.lower()]:
            raise Error(f"{name} and {twins[0]} are one name in SQL. Choose another for one of them.")
        holds = _HOLDS.get(int(new.type.max(initial=0)))
        for run in runs.values() if holds else ():
            for other in (other for other in run.notes.annotations if other.lower() == name.lower()):
                clashing = [code for code in run.notes.types[other] if other != name or _HOLDS[code] != holds]
                if not clashing:
                    continue
                old = run.notes.counted(other)
                stays = ~np.isin(old.episode, replaced.get(run.id, []) if other == name else [])
                if len(codes := old.type[stays & np.isin(old.type, clashing)]):
                    raise Error(
                        f"run {run.label['name']!r} has the annotation {other}, which holds {_HOLDS[codes[0]]}, so "
                        f"{name} cannot hold {holds}. Choose another name, or first remove it with {other}=None."
                        if other == name
                        else f"run {run.label['name']!r} has the annotation {other}, which in SQL is {name} too."
                    )
    return runs
