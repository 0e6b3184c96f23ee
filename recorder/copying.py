"""`Database.copy`: stored episodes, or a slice of each, as a new run."""

import contextlib
import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..schema.columns import StoredColumn
from ..schema.description import describe_run
from ..schema.episode import Episode, whole_episode
from ..schema.errors import Error
from ..schema.layout import SCENE, Node, row_count
from ..schema.maintenance.annotations import annotate_run
from ..schema.maintenance.notes import note
from ..schema.raggedness import Raggedness, Unstacked, VariableTuple
from ..schema.read import decode
from ..schema.read.shard import ShardRows
from ..schema.records import FileDescription, RunDescription, policy_identity
from ..schema.run import Run, created_run
from ..schema.runtime.signals import sigterm_as_interrupt
from ..schema.runtime.terminal import progress_bar
from ..schema.scenes.stored import asset_contents, assets_in, has_scene
from ..schema.storage.catalog import Catalog
from ..schema.write.log import Ending, Log, OpenEpisode
from ..schema.write.new_run import creating_run
from ..schema.write.run_writer import RunWriter
from ..schema.write.signature import Field
from .additions import addition_writer

# A step, the name of an annotation that holds one, or a function of the episode.
Bound = int | str | Callable[[Episode], int | None] | None

_BLOCK_BYTES = 16 << 20
_OWN_FIELDS = ("observation", "action", "reward", "info", "reset_info", "t")
# What a copy has of its source's description. It is no point of a sweep, and its episodes have other numbers.
_KEPT = (
    *("env", "env_kwargs", "env_spec", "wrappers", "spaces", "fps", "labels", "gamma", "max_steps", "versions"),
    *("policy", "checkpoint", "checkpoint_sha256", "policy_options", "policy_facts", "source", "turn_based"),
)


class _Slice(NamedTuple):
    episode: Episode
    start: int
    stop: int

    def tracks(self) -> Iterable[tuple[str, Episode, range]]:
        """Each agent that takes part, and the rows of its steps."""
        for agent in self.episode.agents:
            track = self.episode.agent(agent)
            steps = range(*(track["t"].searchsorted(self[1:]) if agent else self[1:]))
            if steps or not len(track):
                yield agent, track, steps


def copy_episodes(
    catalog: Catalog,
    given: Episode | Iterable[Episode],
    name: str,
    bounds: tuple[Bound, Bound],
    successes_of: Callable[[Run], Mapping[int, bool | None]],
    progress: bool | None,
) -> Run:
    """Copy as `Database.copy` describes. `successes_of` gives those of a run's episodes, by number."""
    if not (episodes := list(given) if isinstance(given, Iterable) else [given]):
        raise Error("no episode was given, so there is nothing to copy.")
    slices = [_slice_of(whole_episode(episode, "copy"), *bounds) for episode in episodes]
    runs = list(dict.fromkeys(episode.run for episode in episodes))
    description = _description(name, runs, episodes)
    constants = _constants(runs, episodes)
    makers, successes = _makers(runs), {run: successes_of(run) for run in runs}
    with sigterm_as_interrupt(), creating_run(catalog.folder, description, constants) as writer:
        with progress_bar(progress, name, len(slices), lambda: (writer.finished, "episodes")):
            assets: set[str] = set()
            for number, own in enumerate(slices):
                writer.check()
                own.episode._retry_if_moved(_copy_episode, writer, number, own, assets)
            writer.finish()
        run = created_run(catalog, description)
        for key, maker in makers.items():
            with contextlib.closing(addition_writer(run, {**maker, "run": description})) as adding:
                for number, own in enumerate(slices):
                    adding.check()
                    own.episode._retry_if_moved(_copy_derived, adding.log, number, own, f"derived.{key}.")
        _copy_findings(catalog, run, slices, successes)
    return run


def _slice_of(episode: Episode, *bounds: Bound) -> _Slice:
    steps: list[int | None] = []
    for bound in bounds:
        step: Any = bound(episode) if callable(bound) else bound
        if isinstance(bound, str) and (step := episode.annotations.get(bound)) is None:
            raise Error(f"{episode._title()} has no annotation {bound!r}, so nothing was copied.")
        try:
            steps.append(step and operator.index(int(step) if isinstance(step, float) and step.is_integer() else step))
        except TypeError:
            raise Error(f"start and stop are whole numbers, and {episode._title()} has {step!r:.80}.") from None
    start, stop, _ = slice(*(None if step is None else int(step) for step in steps)).indices(len(episode))
    if start >= stop:
        raise Error(
            f"steps {steps[0]} to {steps[1]} of the {len(episode):,} in {episode._title()} are none. Leave it out."
        )
    return _Slice(episode, start, stop)


def _shared(dicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The items that all have alike."""
    first, *others = dicts
    return {
        key: value
        for key, value in first.items()
        if all(key in other and pickle.dumps(other[key]) == pickle.dumps(value) for other in others)
    }


def _constants(runs: Sequence[Run], episodes: Sequence[Episode]) -> dict[str, Any]:
    """An import's `splits` and `episode_metadata` go by the numbers of its episodes, which a copy changes."""
    constants = _shared([{key: own for key, own in run.constants.items() if key != "splits"} for run in runs])
    if "episode_metadata" in constants and runs[0].provenance.get("source"):
        constants["episode_metadata"] = [constants["episode_metadata"][episode.index] for episode in episodes]
    return constants


def _description(name: str, runs: Sequence[Run], episodes: Sequence[Episode]) -> RunDescription:
    described: dict[Run, Any] = {run: run._current_snapshot().description for run in runs}
    first, *others = described.values()
    kept = {key: first[key] for key in _KEPT if key in first and all(one.get(key) == first[key] for one in others)}
    if differing := [key for key in ("fps", "labels", "spaces", "gamma") if key not in kept]:
        raise Error(f"these episodes' runs differ in {differing[0]}, and a run has one. Copy each by itself.")
    options = [(described[episode.run].get("reset_options"), episode.index) for episode in episodes]
    if any(given for given, _ in options):
        kept["reset_options"] = [given[number] if isinstance(given, list) else given for given, number in options]
    tags = {key: value for key, value in runs[0].tags.items() if all(run.tags.get(key) == value for run in runs)}
    return describe_run(name=name, tags=tags, planned_episodes=len(episodes)) | kept  # type: ignore[return-value]


def _makers(runs: Sequence[Run]) -> dict[str, FileDescription]:
    """By name, the description of the files of derived columns."""
    makers: dict[str, FileDescription] = {}
    for file in (file for run in runs for file in run._current_snapshot().files if file.kind == "derived"):
        own = file.description.copy()
        own.pop("version", None)
        if policy_identity(makers.setdefault(own["name"], own)) != policy_identity(own):
            raise Error(f"derived.{own['name']} has another maker in each of these runs. Copy each by itself.")
    return makers


def _copy_episode(writer: RunWriter, number: int, part: _Slice, assets: set[str]) -> None:
    (episode, start, stop), log = part, writer.log
    with log.whole(OpenEpisode(number, None if start else episode.seed)) as copy:
        copy.length, endings = stop - start, {}
        for agent, track, steps in part.tracks():
            stored = {key: one for key, one in track._open().stored.items() if not key.startswith("derived.")}
            log.raggedness.setdefault(agent, (_hint(stored["observation"].node), _hint(stored["action"].node)))
            stored.pop("frame", None)
            _copy_track(log, copy, agent, stored, steps, start)
            is_cut = steps.stop < len(track)
            endings[agent] = Ending(track.terminated and not is_cut, track.truncated or is_cut, track.total_reward or 0)
        visuals = {"frame": episode._open().stored.get("frame")}
        if has_scene(episode):
            run, position = episode._location
            rows, (file, place, _) = run.rows_at(run.scenes[[position]]), run.scenes[position]
            visuals[SCENE] = StoredColumn(rows.layout.columns[SCENE], rows)
            for key in assets_in(run, [(run.files[file], np.array([place]))]) - assets:
                writer.store_asset(key, asset_contents(run, key))
                assets.add(key)
        for name, column in visuals.items():
            if column:
                _extend(log, copy, Field("", name), {"": column}, range(start, stop + 1))
        if "" in endings:
            copy.terminated, copy.truncated, _ = endings[""]
        else:
            copy.endings = endings


def _copy_track(
    log: Log, copy: OpenEpisode, agent: str, stored: dict[str, StoredColumn], steps: range, start: int
) -> None:
    if "t" in stored and steps:
        times = decode.column(*stored["t"], steps.start, steps.stop) - start
        log.extend(copy.id, len(steps), {Field(agent, "t"): times}, None)
    if "reward_vector" in stored and steps:  # A step that has no vector has its one number.
        both = (decode.rows(*stored[name], steps.start, steps.stop) for name in ("reward_vector", "reward"))
        rewards = [total if vector is None else vector for vector, total in zip(*both, strict=True)]
        log.extend(copy.id, len(steps), {Field(agent, "reward"): rewards}, None)
        del stored["reward_vector"], stored["reward"]
    for name in (name for name in _OWN_FIELDS if name in stored and name != "t"):
        rows = range(1) if name == "reset_info" else range(steps.start, steps.start + row_count(name, len(steps)))
        _extend(log, copy, Field(agent, name), {"": stored[name]}, rows)
    outputs = {name: column for name, column in stored.items() if name not in (*_OWN_FIELDS, "reward_vector")}
    _extend(log, copy, Field(agent, "outputs"), outputs, steps)


def _copy_derived(log: Log, number: int, part: _Slice, prefix: str) -> None:
    with log.whole(OpenEpisode(number, None)) as added:  # An episode that gets no rows is not stored.
        for agent, track, steps in part.tracks():
            own = {key[len(prefix) :]: one for key, one in track._open().stored.items() if key.startswith(prefix)}
            _extend(log, added, Field(agent, "outputs"), own, steps)


def _extend(log: Log, copy: OpenEpisode, field: Field, columns: Mapping[str, StoredColumn], rows: range) -> None:
    """Add some rows of a field, which is one column under the name "", or else a dict of them."""
    blocks = 1 + sum(column.size() for column in columns.values()) // _BLOCK_BYTES
    size, sources = max(1, len(rows) // blocks), {name: _Undecoded(one.rows) for name, one in columns.items()}
    for first in rows[::size] if columns else ():
        last, values = min(first + size, rows.stop), {}
        for name, (node, _) in columns.items():
            is_plain = all(part.kind in ("array", "dict", "tuple") and not part.video for part in node.walk())
            values[name] = (decode.column if is_plain else decode.rows)(node, sources[name], first, last)
        log.extend(copy.id, last - first, {field: values.get("", values)}, copy.keys_seen)


class _Undecoded:
    """One episode's arrays, with a video's rows in place of its pictures. The first that is read starts the video."""

    def __init__(self, rows: ShardRows) -> None:
        self._rows, self.row_type, self.items_before = rows, rows.row_type, rows.items_before
        self._videos: dict[int, list[Any]] = {}

    def read(self, array: int, start: int, stop: int) -> Any:
        if array not in self._rows.layout.videos or start == stop:
            return self._rows.read(array, start, stop)
        if array not in self._videos:
            [low], [high] = self._rows.spans(self._rows.layout.videos[array][1])
            self._videos[array] = [None] * start + self._rows.clip(array, start, int(high - low)).rows()
        return self._videos[array][start:stop]


def _hint(node: Node) -> Raggedness:
    """What the run's spaces said, as far as a column's layout shows it."""
    hints = list(map(_hint, node.children))
    match node.kind:
        case "whole":
            return Unstacked(hints[0])
        case "sequence":
            return VariableTuple(hints[0])
        case "dict":
            return dict(zip(node.keys or (), hints, strict=True))
        case "tuple":
            return tuple(hints)
    return hints[0] if node.kind == "choice" and hints else None


def _copy_findings(
    catalog: Catalog, run: Run, slices: Sequence[_Slice], successes: Mapping[Run, Mapping[int, bool | None]]
) -> None:
    found = [{"success": successes[episode.run].get(episode.index), **episode.annotations} for episode, _, _ in slices]
    if names := sorted({name for own in found for name, value in own.items() if value is not None}):
        values = {name: [own.get(name) for own in found] for name in names}
        annotate_run(catalog, run.id, np.arange(len(slices)), **values)
    for number, (episode, start, stop) in enumerate(slices):
        for one in episode._notes():
            if one["step"] is None or start <= one["step"] < stop:
                note(catalog, run[number], one["text"], None if one["step"] is None else one["step"] - start)
