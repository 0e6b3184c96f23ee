"""Gathers ended episodes into a shard, many at a time, with their totals and digests.

An episode's layout and digest depend only on its own rows, and not on the blocks or the episodes that came with it.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ..layout import EPISODE_ROW, NO_RETURN, PLAN_SECONDS, TRACK_ROW, VISUALS
from ..read.shard import ranges
from .gather import Records, Window
from .layouts import Plan
from .log import Ending
from .shard import ShardWriter
from .signature import Leaf, Signature
from .spill import Segment, Spill
from .wide import Stream, Streams

BATCH_BYTES = 8 << 20
_OF_EPISODE_ROW = ("episode", "seed", "has_seed", "length", "terminated", "truncated", "interrupted")
# An episode that has ended. A number below 0 drops it, and a length below 0 is counted from its rows.
ENDED = np.dtype([("id", "<i8"), *((name, EPISODE_ROW[name]) for name in _OF_EPISODE_ROW)])
_IDENTITY = ("seed", "length", "terminated", "truncated", "interrupted")

# For frames and derived columns: from episodes' numbers and agents, to their stored rows of `episodes` and `tracks`.
StoredRows = Callable[[np.ndarray, Sequence[str]], tuple[np.ndarray, np.ndarray]]


class Settings(NamedTuple):
    plan: Callable[[tuple[Signature, ...], bool], Plan]  # `plan_episode`, with the run's hints.
    gamma: float
    with_frames: int  # Episodes with a number below this keep their frames.
    stored: StoredRows | None


class Ended(NamedTuple):
    """Episodes as rows of ENDED, and by id the endings of those whose agents have names."""

    rows: np.ndarray
    endings: dict[int, dict[str, Ending]]


def assemble(
    ended: Ended, spill: Spill, shard: Callable[[], ShardWriter], settings: Settings
) -> Iterator[tuple[int, list[tuple[Plan, np.ndarray]]]]:
    """Add the episodes to `shard()`, a little at a time. Yields the bytes done, and the plans and rows of those added.

    The shard holds no part of an episode whenever some have been added.
    """
    rows = ended.rows.take(ended.rows["id"].argsort())
    pieces, segments = spill.take(rows["id"])
    streams = spill.wide.finish(rows["id"].tolist())
    signatures = list(dict.fromkeys(segment.signature for segment in segments))
    positions = {signature: position for position, signature in enumerate(signatures)}
    kinds = np.array([positions[segment.signature] for segment in segments], np.int32)
    facts = [(one.signature.row_bytes, one.signature.has_steps, one.block) for one in segments]
    row_bytes, has_steps, blocks = np.array(facts, np.int64).reshape(-1, 3).T
    steps = np.bincount(pieces["episode"], pieces["count"] * has_steps[pieces["segment"]], len(rows))
    is_kept = (rows["episode"] >= 0) & ((rows["interrupted"] == 0) | (np.maximum(steps, rows["length"]) > 0))
    pieces = pieces if is_kept.all() else pieces[is_kept[pieces["episode"]]]
    sizes = pieces["count"] * row_bytes[pieces["segment"]]
    for low, high in batches(pieces["episode"], sizes):
        some = pieces[low:high]
        episodes, local = np.unique(some["episode"], return_inverse=True)
        groups, group_of = _groups(rows[episodes], local, kinds[some["segment"]], signatures, settings)
        builders = [
            _Builder(plan, used, rows[episodes[members]], streams, shard(), settings) for plan, used, members in groups
        ]
        place = np.zeros(len(episodes), np.intp)
        for _, _, members in groups:
            place[members] = np.arange(len(members))
        # A long episode is taken a few blocks at a time. Each of its rows is in a later block than the ones before.
        windows = batches(blocks[some["segment"]], sizes[low:high]) if len(episodes) == 1 else [(0, len(some))]
        for start, stop in windows:
            window = slice(start, stop)
            found = _read(some[window], segments, kinds, group_of[local[window]], place[local[window]])
            added = []
            for position, builder in enumerate(builders):
                builder.add({signatures[kind]: records for kind, records in found.pop(position).items()})
                added += [builder.finish(ended.endings)] if stop == len(some) else []
            shard().scratch.tidy()
            yield int(sizes[low:high][window].sum()), added


def batches(keys: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cut a series into stretches of about `BATCH_BYTES`, only where its key changes. A larger one stands alone."""
    edges = np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(keys)]])
    totals, low = np.concatenate([[0], sizes.cumsum()])[edges], 0
    while edges[low] < len(keys):
        high = max(low + 1, int(totals.searchsorted(totals[low] + BATCH_BYTES, "right")) - 1)
        yield int(edges[low]), int(edges[high])
        low = high


def _groups(
    rows: np.ndarray, episodes: np.ndarray, kinds: np.ndarray, signatures: list[Signature], settings: Settings
) -> tuple[list[tuple[Plan, list[Signature], np.ndarray]], np.ndarray]:
    """Group episodes by layout, given each piece's episode and signature. Returns the groups and each episode's."""
    firsts = np.sort(np.unique(episodes * len(signatures) + kinds, return_index=True)[1])
    edges = episodes[firsts].searchsorted(np.arange(len(rows) + 1))
    # Each episode's signatures in order of first appearance, and last whether it keeps its frames.
    marked = np.insert(kinds[firsts], edges[1:], rows["episode"] < settings.with_frames)
    edges = (marked.itemsize * (edges + np.arange(len(edges)))).tolist()
    keys = list(map(marked.tobytes().__getitem__, map(slice, edges, edges[1:])))
    by_layout: dict[tuple[str, int], dict[Signature, None]] = {}
    positions: dict[tuple[str, int], int] = {}
    group_of_key = {}
    for key in dict.fromkeys(keys):
        *own, with_frames = np.frombuffer(key, marked.dtype).tolist()
        used = tuple(signatures[kind] for kind in own)
        identity = settings.plan(used, bool(with_frames)).identity, with_frames
        by_layout.setdefault(identity, {}).update(dict.fromkeys(used))
        group_of_key[key] = positions.setdefault(identity, len(positions))
    group_of = np.fromiter(map(group_of_key.__getitem__, keys), np.intp, len(keys))
    members = np.split(group_of.argsort(kind="stable"), np.bincount(group_of).cumsum()[:-1])
    plans = [settings.plan(tuple(used), bool(with_frames)) for (_, with_frames), used in by_layout.items()]
    return list(zip(plans, map(list, by_layout.values()), members, strict=True)), group_of


def _read(
    pieces: np.ndarray, segments: list[Segment], kinds: np.ndarray, groups: np.ndarray, episodes: np.ndarray
) -> dict[int, dict[int, Records]]:
    """The pieces' records, by group and by signature. Each segment is read once."""
    found: dict[int, dict[int, Records]] = {}
    own_kinds = kinds[pieces["segment"]]
    for of_kind in _runs(own_kinds, np.lexsort((groups, own_kinds))):
        some = pieces[of_kind]
        by_segment = some["segment"].argsort(kind="stable")
        # The records are read a segment at a time, and then put in the pieces' order.
        counts = some["count"][by_segment]
        records = np.empty(counts.sum(), f"V{segments[some['segment'][0]].signature.record.itemsize}")
        starts = np.empty(len(some), np.int64)
        starts[by_segment] = counts.cumsum() - counts
        for at in _runs(some["segment"], by_segment):
            segment = segments[some["segment"][at[0]]]
            segment.read(some["start"][at], some["count"][at], records[starts[at[0]] :])
        if (starts[1:] < starts[:-1]).any():
            records = records.take(ranges(starts, some["count"]))
        records = records.view(segment.signature.record)
        done = 0
        for at in _runs(groups, of_kind):
            counts, start = pieces["count"][at], done
            done += int(counts.sum())
            of_group = found.setdefault(int(groups[at[0]]), {})
            of_group[int(own_kinds[at[0]])] = Records(records[start:done], episodes[at], counts)
    return found


def _runs(keys: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
    """Split `order` wherever the key that it points to changes."""
    edges = [0, *(np.flatnonzero(np.diff(keys[order])) + 1).tolist(), len(order)]
    return [order[low:high] for low, high in itertools.pairwise(edges)]


class _Builder:
    """Adds episodes of one layout to a shard. Several episodes come in one window, and a single one in any number."""

    def __init__(
        self,
        plan: Plan,
        signatures: list[Signature],
        rows: np.ndarray,
        streams: Mapping[int, Streams],
        shard: ShardWriter,
        settings: Settings,
    ) -> None:
        self._plan, self._signatures, self._rows, self._shard, self._settings = plan, signatures, rows, shard, settings
        self._streams = streams
        self._datasets = shard.datasets(plan.layout, plan.keys)
        self._starts: list[int] = []
        self._counts = np.zeros((len(plan.keys), len(rows)), np.int64)
        self._hashes = np.zeros((len(plan.keys), len(rows)), "<u8")
        self._running = [xxhash.xxh3_64() for _ in plan.keys]
        self._tracks = np.zeros((len(rows), len(plan.layout.agents)), TRACK_ROW)
        self._discounts = [1.0] * len(plan.layout.agents)
        # By array, the agent whose steps it counts, and the one leaf that it is made of if its chunks can be copied.
        self._rewards = {
            next(i for i, key in enumerate(plan.keys) if key.path in ((agent, "reward"), (agent, "_steps"))): position
            for position, (agent, nodes) in enumerate(plan.layout.agents.items())
            if "observation" in nodes
        }
        self._copied: dict[int, Leaf] = {}
        for array, (key, source) in enumerate(zip(plan.keys, plan.sources, strict=True)):
            if self._datasets[array].is_wide:
                leaf, *others = {signatures[value.signature].leaves[value.leaf] for value in source.values}
                if leaf.is_wide and not others and leaf.dtype == key.dtype:
                    self._copied[array] = leaf

    def _stream(self, episode: int, leaf: Leaf) -> Stream:
        return self._streams[int(self._rows["id"][episode])][leaf]

    def add(self, records: Mapping[Signature, Records]) -> None:
        self._starts = self._starts or [dataset.rows for dataset in self._datasets]
        by_position = {i: records[signature] for i, signature in enumerate(self._signatures) if signature in records}
        window = Window(self._signatures, by_position, len(self._rows), self._stream)
        for array, dataset in enumerate(self._datasets):
            key, source = self._plan.keys[array], self._plan.sources[array]
            if array in self._copied:
                continue
            values, counts = window.array(key, source)
            if source.how == "times":
                values = ranges(self._counts[array], counts)
            if array in self._rewards:
                self._add_rewards(self._rewards[array], values, counts)
            self._counts[array] += counts
            data = values.reshape(-1).view(np.uint8).data
            if len(counts) == 1:
                self._running[array].update(data)
                self._hashes[array] = self._running[array].intdigest()
            else:
                edges = np.concatenate([[0], counts.cumsum() * (len(data) // max(1, len(values)))]).tolist()
                own = map(data.__getitem__, map(slice, edges, edges[1:]))
                self._hashes[array] = np.fromiter(map(xxhash.xxh3_64_intdigest, own), np.uint64, len(counts))
            for part in np.split(values, counts.cumsum()[:-1]) if dataset.is_wide else [values]:
                dataset.append(part)
                if len(counts) > 1:
                    dataset.end_episode()

    def _add_rewards(self, agent: int, rewards: np.ndarray, counts: np.ndarray) -> None:
        """`add.at` sums in order, as a plain evaluation loop does, so that both agree to the last bit."""
        tracks, owners = self._tracks[:, agent], np.repeat(np.arange(len(counts)), counts)
        discounts = np.multiply.accumulate(np.r_[self._discounts[agent], np.full(counts.max(), self._settings.gamma)])
        self._discounts[agent] = discounts[-1]
        tracks["length"] += counts
        with np.errstate(all="ignore"):
            discounted = rewards * discounts.take(ranges(np.zeros_like(counts), counts))
            for name, values in (("total_reward", rewards), ("discounted_return", discounted)):
                totals = tracks[name].copy()
                np.add.at(totals, owners, values)
                tracks[name] = totals

    def finish(self, endings: Mapping[int, Mapping[str, Ending]]) -> tuple[Plan, np.ndarray]:
        plan, stored, agents = self._plan, self._settings.stored, list(self._plan.layout.agents)
        for array, leaf in self._copied.items():
            for episode in range(len(self._rows)):
                stream = self._stream(episode, leaf)
                self._datasets[array].append_chunks(stream.chunks)
                self._counts[array, episode], self._hashes[array, episode] = stream.rows, stream.hash.intdigest()
        offsets = np.empty((len(self._rows), len(plan.keys), 2), "<i8")
        for array, (dataset, counts) in enumerate(zip(self._datasets, self._counts, strict=True)):
            dataset.end_episode()
            offsets[:, array] = dataset.offsets(self._starts[array], counts)
        episodes, tracks = self._totals(endings) if stored is None else stored(self._rows["episode"], agents)
        for name, (flag, _) in VISUALS.items():
            episodes[flag] = name in plan.layout.columns
        self._shard.add(plan.layout, self._datasets, episodes, tracks, offsets)
        return plan, episodes

    def _totals(self, endings: Mapping[int, Mapping[str, Ending]]) -> tuple[np.ndarray, np.ndarray]:
        rows, tracks, agents = self._rows, self._tracks, self._plan.layout.agents
        episodes = np.zeros(len(rows), EPISODE_ROW)
        for name in ("episode", "seed", "has_seed", "interrupted"):
            episodes[name] = rows[name]
        for name in ("terminated", "truncated"):
            tracks[name] = (rows[name] & ~rows["interrupted"])[:, None]
        named = [(position, endings[id_]) for position, id_ in enumerate(rows["id"].tolist()) if id_ in endings]
        for position, by_agent in named:
            for track, agent in zip(tracks[position], agents, strict=True):
                track["terminated"], track["truncated"], reward = by_agent.get(agent, Ending())
                if not track["length"]:
                    track["total_reward"] = track["discounted_return"] = reward
        for position, nodes in enumerate(agents.values()):
            if "reward" not in nodes:
                tracks["total_reward"][:, position] = tracks["discounted_return"][:, position] = NO_RETURN
        for name in ("total_reward", "discounted_return"):  # Python's `sum` rounds differently from NumPy's.
            episodes[name] = tracks[name][:, 0] if len(agents) == 1 else list(map(sum, tracks[name].tolist()))
        episodes["length"] = np.where(rows["length"] < 0, tracks["length"].max(axis=1, initial=0), rows["length"])
        episodes["terminated"] = tracks["terminated"].all(axis=1) & ~rows["interrupted"]
        episodes["truncated"] = tracks["truncated"].any(axis=1) & ~rows["interrupted"]
        # Frames and scenes stay out of the digest, so that adding them later does not change the episode's identity.
        self._hashes[[key.path[1:] == (PLAN_SECONDS,) for key in self._plan.keys]] = 0
        identity = [episodes[name].astype("<u8") for name in _IDENTITY]
        words = np.column_stack([*identity, *self._hashes[: self._plan.digested]])
        seeds = itertools.repeat(xxhash.xxh3_64_intdigest(self._plan.digest_prefix))
        digests = b"".join(map(xxhash.xxh3_128_digest, words.view(f"V{8 * words.shape[1]}")[:, 0].tolist(), seeds))
        episodes["digest"] = np.frombuffer(digests.hex().encode(), EPISODE_ROW["digest"])
        return episodes, tracks
