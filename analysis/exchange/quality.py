"""Measures what makes a demonstration worse to learn from: idling, shaking, saturation, frozen cameras and repeats."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from PIL import Image

from ...schema.episode import Episode
from ...schema.errors import Error
from .fields import Field
from .step_table import StepTable, table_of

_MIN_PAUSE = 5  # Steps. Any motion is that slow somewhere, as when it turns round.
_STILL_SHARE = 0.01  # Of a value's range in the episode.
_STILL_SHADES = 3  # Of 255, in the mean of any block of a picture. A video's noise is less.
_BLOCK = 8
_TYPES = {
    "run": pa.string(),
    "run_id": pa.string(),
    "episode": pa.int64(),
    **dict.fromkeys(("active_start", "active_stop", "longest_pause"), pa.int64()),
    "jerk": pa.float64(),
    "at_limits": pa.float64(),
    "frozen_pictures": pa.int64(),
    "duplicate": pa.bool_(),
    "duplicate_of": pa.int64(),
    "duplicate_of_run": pa.string(),
}


def quality(episodes: Episode | Iterable[Episode]) -> pa.Table:
    """A row of measurements for each episode, which `Database.annotate` takes.

    A pause is five steps or more in which no number of the observation or the action moves by over 1% of its range in
    the episode (less, beyond 200 steps), or by more than its noise if that is small.

    - `active_start`, `active_stop`: the slice without the pauses at the two ends, but with one step of each. It is the
      whole episode if nothing moves.
    - `longest_pause`: the steps of the longest pause between those.
    - `jerk`: the root mean square of the actions' third differences in that slice, in the actions' own unit.
    - `at_limits`: the share of action values at a bound of the action space. Without bounds, it is the share at the
      least or greatest value of all the episodes, and a dimension with only two values does not count.
    - `frozen_pictures`: the most steps outside pauses for which a camera shows one picture, to within 3 of 255 in each
      block of 8 by 8 pixels. A camera that does not see the motion counts too.
    - `duplicate`: whether an earlier episode has exactly the same actions and states. `duplicate_of` and
      `duplicate_of_run` then name the first such episode.
    """
    table = table_of(episodes, "quality")
    if any(group.agent or group.interrupted for group in table.groups):
        raise Error("quality measures finished episodes of one agent, and these have several or were interrupted.")
    seen = [*table.fields_of("observation"), *table.fields_of("action")]
    numbers = [one for one in seen if one.is_real and not one.wide]
    cameras = [field for field in (*seen, *table.fields_of("frame")) if field.is_camera]
    if not any(field.column == "action" for field in numbers):
        raise Error("quality needs actions that are numbers of one shape.")
    rows, extremes = [], []
    originals: dict[bytes, dict[str, Any]] = {}  # The first row with each content.
    for track, (start, stop), signals in zip(
        table.tracks, itertools.pairwise(table.edges.tolist()), _signals(table, numbers), strict=True
    ):
        group, content = table.groups[track["group"]], xxhash.xxh3_128(b"".join(map(np.ndarray.tobytes, signals)))
        row: dict[str, Any] = {"run": group.run_name, "run_id": group.run.id, "episode": track["episode"]}
        pauses, active = _pauses(signals)
        row["active_start"], row["active_stop"] = active.start, active.stop
        inner = [len(pause) for pause in pauses if pause.start and pause.stop < stop - start]
        row["longest_pause"] = max(inner, default=len(active) if pauses == [range(stop - start)] else 0)
        actions = np.hstack([own for field, own in zip(numbers, signals, strict=True) if field.column == "action"])
        if (changes := np.diff(actions[active], 3, axis=0)).size and np.isfinite(changes).any():
            row["jerk"] = np.sqrt(np.mean(changes[np.isfinite(changes)] ** 2))
        extremes.append(_extremes(actions, group.run.description["spaces"].get("", {}).get("action") or {}))
        is_moving = np.ones(stop - start, bool)
        is_moving[list(itertools.chain(*pauses))] = False
        frozen = [
            _frozen(_thumbnails(table, camera, start, stop, content), is_moving)
            for camera in cameras
            if not table.absent(camera, start, stop).any()
        ]
        row["frozen_pictures"] = max(frozen, default=None)
        original = originals.setdefault(content.digest(), row)
        row["duplicate"] = original is not row
        if row["duplicate"]:
            row["duplicate_of"], row["duplicate_of_run"] = original["episode"], original["run"]
        rows.append(row)
    for row, share in zip(rows, _shares_at_limits(np.array(extremes), table.tracks["length"]), strict=True):
        row["at_limits"] = None if np.isnan(share) else share
    return pa.Table.from_pylist(rows, pa.schema(_TYPES))


def _signals(table: StepTable, fields: Sequence[Field]) -> Iterator[list[np.ndarray]]:
    """For each episode, each field's values [T, D]. Short episodes are read many at a time."""
    blocks = table.edges[:-1] * sum(field.row_bytes for field in fields) >> 23
    for first, last in itertools.pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1), len(blocks)]):
        start, *cuts, stop = table.edges[first : last + 1].tolist()
        values = (table.values(field, start, stop).reshape(stop - start, -1).astype(float) for field in fields)
        yield from map(list, zip(*(np.split(own, [cut - start for cut in cuts]) for own in values), strict=True))


def _pauses(signals: Sequence[np.ndarray]) -> tuple[list[range], range]:
    """The stretches in which no value moves, and the steps between the idle ends, with one step of each."""
    signals = [np.nan_to_num(values, posinf=0, neginf=0) for values in signals if values.size]
    values, still, length = np.hstack(signals), np.hstack(list(map(_tolerance, signals))), len(signals[0])

    def rest(rows: np.ndarray) -> int:
        """How many rows, from the first, stay near it. It looks further only as needed, so a short pause is cheap."""
        size = 4 * _MIN_PAUSE
        while not (moved := (np.abs(rows[:size] - rows[0]) > still).any(axis=1)).any() and size < len(rows):
            size *= 4
        return int(moved.argmax()) if moved.any() else len(rows)

    ahead = np.abs(values[_MIN_PAUSE - 1 :] - values[: max(0, length - _MIN_PAUSE + 1)])
    idle_at_end, pauses = rest(values[::-1]), [range(0)]
    end = length - idle_at_end if idle_at_end >= _MIN_PAUSE else length
    for start in np.flatnonzero((ahead <= still).all(axis=1)).tolist():
        if pauses[-1].stop <= start < end and (size := rest(values[start:end])) >= _MIN_PAUSE:
            pauses.append(range(start, start + size))
    pauses = [pause for pause in (*pauses, range(end, length)) if pause]
    first = pauses[0].stop - 1 if pauses and not pauses[0].start else 0
    if pauses == [range(length)]:  # Nothing moves at all.
        return pauses, range(length)
    return pauses, range(first, min(length, end + 1))


def _tolerance(values: np.ndarray) -> np.ndarray:
    """How far each of a field's values may stray and be still. A sensor's noise counts only if it is small."""
    ranges = np.ptp(values, axis=0)
    # The median second difference of white noise is 1.65 standard deviations, so this is seven of them.
    noise = 4.25 * np.median(np.abs(np.diff(values, 2, axis=0)), axis=0) if len(values) > 2 else 0 * ranges
    share = min(_STILL_SHARE, 2 / len(values))  # A steady motion through a long episode is no pause.
    return np.maximum(share * ranges, np.where(noise < 5 * _STILL_SHARE * ranges.max(), noise, 0))


def _extremes(actions: np.ndarray, space: Any) -> np.ndarray:
    """For each dimension [5, D]: a lower and an upper limit, the steps at each, and whether the space states them."""
    low, high = np.fmin.reduce(actions), np.fmax.reduce(actions)
    bounds = [np.ravel(np.array(space.get(end, np.nan), float)) for end in ("low", "high")]
    stated = np.zeros(len(low), bool)
    if all(len(bound) in (1, len(low)) for bound in bounds):
        stated |= np.isfinite(bounds[0]) & np.isfinite(bounds[1])
        low, high = np.where(stated, bounds[0], low), np.where(stated, bounds[1], high)
    return np.array([low, high, (actions <= low).sum(axis=0), (actions >= high).sum(axis=0), stated])


def _shares_at_limits(extremes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Unstated limits are the extremes of all the episodes. A dimension with no value between those does not count."""
    low, high, at_low, at_high, stated = extremes.transpose(1, 0, 2)  # Each [episodes, D].
    is_least, is_most = ((end == one.reduce(end)) | (stated != 0) for end, one in ((low, np.fmin), (high, np.fmax)))
    counts = np.minimum(at_low * is_least + at_high * is_most, lengths[:, None])
    counted = (counts < lengths[:, None]).any(axis=0) | stated.any(axis=0)
    return counts[:, counted].mean(axis=1) / lengths if counted.any() else np.full(len(lengths), np.nan)


def _thumbnails(
    table: StepTable, camera: Field, start: int, stop: int, content: xxhash.xxh3_128
) -> Iterator[np.ndarray]:
    """The means of each picture's blocks. They go into `content` too, if there is no state to tell episodes apart."""
    has_state = any(not field.wide for field in table.fields_of("observation"))
    for picture in itertools.chain.from_iterable(table.read(camera, start, stop)):
        small = np.asarray(Image.fromarray(picture).reduce(_BLOCK), np.int16)
        content.update(b"" if has_state else small.tobytes())
        yield small


def _frozen(pictures: Iterable[np.ndarray], is_moving: np.ndarray) -> int:
    """The most steps of motion for which one picture stays."""
    shown, count, most = None, 0, 0
    for picture, moves in zip(pictures, is_moving.tolist(), strict=True):
        if shown is None or np.abs(picture - shown).max() > _STILL_SHADES:
            shown, count = picture, 0
        else:
            count += moves
        most = max(most, count)
    return most
