"""Makes the rows of a scene from an `MjModel` and an `MjData`, and has each model and asset stored once."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from ...schema.scenes.model import ASSETS, Fields, Model, check_assets, check_model
from .mujoco_model import SOURCES, MujocoModel, typed

Row: TypeAlias = dict[str, np.ndarray]
Store: TypeAlias = Callable[[str, Mapping[str, Any]], None]  # Takes an asset's key and its contents.

# These decide which shapes and assets are visible at all.
_STRUCTURE = operator.attrgetter("geom_group", "geom_type", "geom_dataid", "site_group", "site_type", "mat_texid")
_WATCHED = operator.attrgetter(
    *sorted({"hfield_data", *(one for own in SOURCES.values() for one in own)} - {"site_pos"})
)
_MAX_REMEMBERED = 256


class View(NamedTuple):
    """An environment's own camera: one of the model's, or an orbit of azimuth, elevation, distance and target."""

    camera: int
    orbit: Iterable[float]
    size: tuple[int, int]


def default_view(model: Any, size: tuple[int, int] = (640, 480)) -> View:
    """MuJoCo's default free camera."""
    settings = model.vis.global_
    return View(-1, (settings.azimuth, settings.elevation, 1.5 * model.stat.extent, *model.stat.center), size)


def _digest(arrays: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(array)
    return digest.hexdigest()


class Models:
    """The models of one writer. Those that differ only in their fields' values are stored as the first of them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._assets: dict[str, int] = {}  # How many items each has.
        self._firsts: dict[str, tuple[str, Fields, str]] = {}

    def changes(self, visible: MujocoModel, fields: Fields, assets: Mapping[str, str]) -> tuple[Row, Fields]:
        """The key of a stored model with these names, sizes and assets, and what differs from it. Then its fields."""
        names: dict[str, Any] = visible.names()
        for kind, key in assets.items():
            if key not in self._assets:
                check_assets(kind, items := visible.assets(kind))
                if items:
                    self._store(key, {"items": items})
                self._assets[key] = len(items)
        counted: dict[str, Any] = {kind: [{}] * self._assets[key] for kind, key in assets.items()}
        check_model(Model("", fields, **names, **counted))
        structure = repr([names, assets["meshes"], assets["textures"], [value.shape for value in fields.values()]])
        if structure not in self._firsts:
            key = _digest([f"{structure}{assets}".encode(), *(value.tobytes() for value in fields.values())])
            used = {kind: one for kind, one in assets.items() if self._assets[one]}
            self._store(key, {"fields": fields, **names, **used})
            self._firsts[structure] = key, fields, assets["terrains"]
        key, first, terrains = self._firsts[structure]
        keys = {"model": key} | ({} if terrains == assets["terrains"] else {"terrains": assets["terrains"]})
        row = {name: np.frombuffer(bytes.fromhex(one), np.uint8) for name, one in keys.items()}
        return row | _differing(fields, first), first


class Capture:
    """Call `begin` after each reset, and `row` for each state. Neither changes the model or the data."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._model = self._data = None
        self._assets: dict[str, str] = {}
        self._described: dict[bytes, tuple[Row, Fields]] = {}
        self.first: Fields = {}  # The stored model's fields.

    def begin(self, model: Any, data: Any, view: View) -> None:
        if model is not self._model or data is not self._data:
            self._attach(model, data)
        elif (assets := self._asset_keys(ASSETS)) != self._assets:
            self._assets, self._described = assets, {}
        self._view = {f"view_{name}": typed(f"view_{name}", value) for name, value in view._asdict().items()}
        self._seen = b""

    def row(self) -> Row:
        if (seen := b"".join(self._watched)) != self._seen:
            self._seen, self._unchanging = seen, self._describe(seen)
        return {"poses": self.poses(), **self._unchanging}

    def poses(self) -> np.ndarray:
        return np.concatenate(self._state, dtype=np.float32).take(self._index)

    def _attach(self, model: Any, data: Any) -> None:
        self.visible, self._model, self._data = MujocoModel(model), model, data
        self._assets, self._described, self._structure = self._asset_keys(ASSETS), {}, b"".join(_STRUCTURE(model))
        arrays = *_WATCHED(model), *_STRUCTURE(model)
        self._watched = [array.data for array in arrays if isinstance(array, np.ndarray) and array.size]
        self._state = [array.reshape(-1) for array in (data.xpos, data.site_xpos, data.xquat)]
        bodies, sites = np.arange(1, model.nbody), self.visible.sites
        positions, rotations = np.r_[bodies, model.nbody + sites], np.r_[bodies, model.site_bodyid[sites]]
        first_rotation = 3 * (model.nbody + model.nsite)
        self._index: np.ndarray = np.c_[
            3 * positions[:, None] + np.arange(3), first_rotation + 4 * rotations[:, None] + np.arange(4)
        ]

    def _asset_keys(self, kinds: Iterable[str]) -> dict[str, str]:
        arrays = self.visible.asset_arrays()
        return {kind: _digest([kind.encode(), *filter(len, arrays[kind])]) for kind in kinds}

    def _describe(self, seen: bytes) -> Row:
        """All of a row but its poses."""
        if b"".join(_STRUCTURE(self._model)) != self._structure:
            self._attach(self._model, self._data)
        if (state := xxhash.xxh3_128_digest(seen)) not in self._described:
            if len(self._described) >= _MAX_REMEMBERED:
                self._described.clear()
            fields, assets = self.visible.fields() | self._view, self._assets | self._asset_keys(["terrains"])
            changes, first = self._models.changes(self.visible, fields, assets)
            self._described[state] = {name: one for name, one in changes.items() if name not in self._view}, first
        changes, self.first = self._described[state]
        return changes | _differing(self._view, self.first)


def _differing(fields: Fields, others: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value.tobytes() != others[name].tobytes()}
