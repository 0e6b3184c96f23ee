"""Reads an episode's scene, and the assets that it refers to."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..episode import Episode
from ..errors import Damaged, NotFound
from ..layout import SCENE, Node
from ..read import decode
from ..read.shard import Shard, ShardRows
from ..storage.file_summary import FileSummary
from ..storage.snapshot import Snapshot
from .model import ASSETS, FIELDS, MAX_BYTES, Model, check_assets, check_model

_KEYS = "model", "terrains"  # The assets that a row names.
_contents: weakref.WeakKeyDictionary[Shard, dict[str, Any]] = weakref.WeakKeyDictionary()  # While the file is open.


class SceneRow(NamedTuple):
    """A scene on one step. `poses` is [bodies, 7]. Rows that are read together share a `Model` that has not changed."""

    model: Model
    poses: np.ndarray


def has_scene(episode: Episode) -> bool:
    episode._use_latest_snapshot()
    run, position = episode._location
    return bool((run.interrupted if episode._interrupted else run.finished).rows["has_scene"][position])


def read_scene(episode: Episode, start: int, stop: int) -> list[SceneRow | None]:
    """Rows `start` to `stop` of the T + 1, checked. A row is None where the simulator overwrote it."""
    if not has_scene(episode):
        raise NotFound(
            f"{episode._title()} has no scene. Record one from MuJoCo with scene=True (--scene), or use db.add_scene."
        )

    def read() -> list[SceneRow | None]:
        run, position = episode._location
        rows = run.rows_at((run.interrupted.places if episode._interrupted else run.scenes)[[position]])
        models: dict[bytes, Model] = {}
        with rows.shard.checked:
            found = decode.rows(
                rows.layout.columns[SCENE], rows, start, max(start, min(stop, int(episode._row["length"]) + 1))
            )
            return [own and _checked(run, own, models) for own in found]

    return episode._retry_if_moved(read)


def _checked(run: Snapshot, row: dict[str, Any], models: dict[bytes, Model]) -> SceneRow:
    own = {name: np.asarray(value) for name, value in row.items() if name != "poses"}
    if (key := b"".join([repr([*own]).encode(), *(value.tobytes() for value in own.values())])) not in models:
        stored = _model(run, *(own[name].tobytes().hex() for name in _KEYS if name in own))
        changes = {name: value for name, value in own.items() if name in FIELDS}
        models[key] = stored._replace(fields=stored.fields | changes)
        check_model(models[key])
    poses = np.asarray(row["poses"], float)
    if poses.shape != (len(models[key].body_names), 7):
        raise ValueError(f"its poses have the shape {poses.shape}, for {len(models[key].body_names)} bodies")
    return SceneRow(models[key], poses)


def _model(run: Snapshot, key: str, terrains: str = "") -> Model:
    found = _asset(run, key, "model") | ({"terrains": terrains} if terrains else {})
    assets: dict[str, Any] = {kind: _asset(run, found[kind], kind)["items"] if kind in found else [] for kind in ASSETS}
    names = {name: list(found[name]) for name in ("body_names", "camera_names", "left_out")}
    fields = {name: np.asarray(found["fields"][name]) for name in FIELDS}
    return Model(key + terrains, fields, asset_keys=tuple(found.get(kind, "") for kind in ASSETS), **names, **assets)


def _asset(run: Snapshot, key: str, kind: str) -> Any:
    if key not in run.assets:
        raise missing_asset(run, key)
    known = _contents.setdefault(shard := run.assets[key].open(), {})
    if kind not in known:
        found = asset_contents(run, key)
        with shard.checked:
            if kind in ASSETS:
                check_assets(kind, found["items"])
        known[kind] = found
    return known[kind]


def asset_contents(run: Snapshot, key: str) -> Any:
    """All that an asset's file holds, unchecked."""
    if key not in run.assets:
        raise missing_asset(run, key)
    with (shard := run.assets[key].open()).checked:
        rows = ShardRows(shard, [0])
        if (size := sum(shard.dataset(name).nbytes for name in rows.layout.arrays)) > MAX_BYTES:
            raise ValueError(f"it holds {size:,} bytes of a scene, and the limit is {MAX_BYTES:,}")
        return decode.rows(rows.layout.columns["constants"], rows, 0, 1)[0]


def missing_asset(run: Snapshot, key: str) -> Damaged:
    return Damaged(f"the scenes of the run {run.label['name']!r} lack a readable file asset-{key}.h5. Copy it again.")


def assets_in(run: Snapshot, files: Iterable[tuple[FileSummary, np.ndarray]]) -> set[str]:
    """The keys of the assets that the episodes at some positions of some files need."""
    keys: dict[str, set[str]] = {name: set() for name in _KEYS}
    for file, positions in files:
        positions = np.sort(positions[file.episodes["has_scene"][positions] != 0])
        for layout in np.unique(layouts := file.episodes["layout"][positions]):
            rows = ShardRows(file.open(), positions[layouts == layout])
            with rows.shard.checked:
                for own in (node.fields() for node in rows.layout.columns[SCENE].walk() if node.kind == "dict"):
                    for name, found in keys.items():
                        found.update(_keys_in(rows, own[name]) if name in own else ())
    models = [_asset(run, key, "model") for key in keys["model"] & run.assets.keys()]
    return {*keys["model"], *keys["terrains"], *(model[kind] for model in models for kind in ASSETS if kind in model)}


def _keys_in(rows: ShardRows, column: Node) -> Iterator[str]:
    for node in column.walk():
        if node.kind == "array" and node.values is not None:
            starts, stops = rows.spans(node.values)
            yield from map(
                bytes.hex, np.unique(rows.read(node.values, 0, int((stops - starts).sum())).view("V16")).tolist()
            )
