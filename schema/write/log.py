"""The log: rows are appended as they arrive, and handed to the writer's thread a block at a time.

Each append changes the log in one operation on a list. So Ctrl-C, wherever it falls, leaves no row half stored.
"""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..raggedness import AgentRaggedness
from ..trees import Array, Tree, is_jax_array, is_tensor
from .checks import Checks, KeysSeen
from .flatten import Irregular, Key, Later, flatten, flatten_rows, rows_of
from .signature import ENTRY, Field, Signature, parse, signature_of
from .specialise import specialised

# A block is full at the smaller size once it has this many appends, so that an episode's piece of it is worth a read.
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES, _APPENDS = 2 << 20, 24 << 20, 32
_LEAF_OVERHEAD, _BATCH_OVERHEAD, _SIGNATURE_OVERHEAD = 32, 512, 4096  # The memory of Python's objects, roughly.
_MAX_SIGNATURES = 4096
USES_BEFORE_SPECIALISING, SIGNATURES_BEFORE_SPLITTING = 100, 32


class Fields:
    """Which columns a row has: the first token of its key. Get one from `fields_of`."""

    def __init__(self, agent: str, *names: str, role: str = "") -> None:
        self.agent, self.fields = agent, tuple(Field(agent, name, role) for name in names)
        self.info_position = names.index("info") if "info" in names else None


fields_of = functools.cache(Fields)


class Ending(NamedTuple):
    """How an episode ended for one of several agents. One that never acted has no row for its `reward`."""

    terminated: bool = False
    truncated: bool = False
    reward: float = 0.0


class OpenEpisode:
    """An episode that rows are being added to. Its caller keeps `length`, and `endings` if the agents have names."""

    __slots__ = ("endings", "id", "keys_seen", "length", "number", "seed", "steady_keys", "terminated", "truncated")

    def __init__(self, number: int, seed: int | None) -> None:
        self.id = -1  # Until a log begins it.
        self.number = number  # Below 0, it is played and not stored.
        self.seed = seed
        self.length = 0
        self.terminated = self.truncated = False
        self.endings: dict[str, Ending] | None = None
        self.keys_seen: KeysSeen = {}
        self.steady_keys: dict[str, set[Any]] = {}  # By agent: the keys that every info which was split has had.


class Batch(NamedTuple):
    """Rows of one signature. Each leaf is an array with the rows on its first axis, or a list of `flatten`'s leaves.

    `owners` has each row's episode id, or one for all. It is None for sub-environments, whose ticks say whose they are.
    """

    signature: Signature
    owners: int | Sequence[int] | np.ndarray | None
    ticks: Sequence[int]
    leaves: list[Any]


@functools.lru_cache(maxsize=256)
def _joined_signature(*signatures: Signature) -> Signature:
    return signature_of(tuple((field, form) for one in signatures for field, (form, _) in one.columns.items()))


def joined(first: list[Batch], second: list[Batch]) -> list[Batch]:
    """Two results of `Log.batches` for the same rows, as one."""
    a, b = first[-1], second[-1]
    both = Batch(_joined_signature(a.signature, b.signature), a.owners, a.ticks, a.leaves + b.leaves)
    return [*first[:-1], *second[:-1], both]


_Ended = tuple[tuple[int, ...], dict[str, Ending] | None]  # An episode as a row of `ENDED`, and its `endings`.


class Block(NamedTuple):
    """What was appended since the last block. `arrivals` wait until its arrays have come from a GPU."""

    batches: list[Batch]
    ended: list[_Ended]
    size: int
    arrivals: list[Callable[[], None]]


class _Table:
    """The single rows of one key, end to end: the episode's id, the leaves, and the tick."""

    __slots__ = ("add", "items", "row_bytes", "signature", "uses")

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.items: list[Any] = []
        self.uses = 0
        self.add: Callable[..., None] | None = None  # From `specialised`.
        self.row_bytes = signature.row_bytes + _LEAF_OVERHEAD * (len(signature.leaves) + 1)

    def take(self) -> Batch:
        items, width = self.items.copy(), len(self.signature.leaves) + 2
        self.items.clear()
        owners, *leaves, ticks = (items[position::width] for position in range(width))
        return Batch(self.signature, owners, ticks, leaves)


class _Adders(dict[Fields, Callable[..., None]]):
    """The function that adds a row of some fields. It is quickest for rows like the latest that were common."""

    def __init__(self, add_any: Callable[..., None]) -> None:
        self._add_any = add_any

    def __missing__(self, fields: Fields) -> Callable[..., None]:
        return self.setdefault(fields, functools.partial(self._add_any, fields))


class Log:
    """Takes rows from one thread at a time. `on_full` is then to call `take_block`, which any thread may."""

    def __init__(self, checks: Checks, on_full: Callable[[], None]) -> None:
        self.checks = checks
        self.raggedness: dict[str, AgentRaggedness] = {}  # By agent, to be set before its first row.
        self.lock = threading.RLock()
        self.open: dict[int, OpenEpisode] = {}
        self.ended_steps = 0
        self.room = MIN_BLOCK_BYTES  # Another thread may set it to 0, to have the block handed over soon.
        self.on_full = on_full
        self._tables: dict[tuple[object, ...], _Table] = {}
        self.adders = _Adders(self._add_any)
        self._batches: list[Batch] = []
        self._split_rows: list[tuple[int, list[tuple[_Table, list[Any]]]]] = []  # A first tick, and a step's rows.
        self._ended: list[_Ended] = []
        self._ids = itertools.count(0, 2)  # The odd ones are for sub-environments.
        self.tick = self.size = self._appends = 0

    def begin(self, episode: OpenEpisode) -> None:
        episode.id = next(self._ids)
        self.open[episode.id] = episode

    def end(self, episode: OpenEpisode, interrupted: bool = False) -> None:
        """Store an episode, unless it was ended before. An interrupted one that never took a step is dropped."""
        with self.lock:
            if episode.id in self.open:
                seed, flags = episode.seed, (episode.terminated, episode.truncated, interrupted)
                length = -1 if episode.endings is None else episode.length
                row = episode.id, episode.number, seed or 0, seed is not None, length, *flags
                self._ended.append((row, episode.endings))
                del self.open[episode.id]
                self.ended_steps += episode.length

    def drop(self, episode: OpenEpisode) -> None:
        if episode.id in self.open:
            episode.number, episode.length = -1, 0
            self.end(episode)

    @contextlib.contextmanager
    def whole(self, episode: OpenEpisode) -> Iterator[OpenEpisode]:
        """Begin an episode, and end it after the block. If the block raises, nothing of it is stored."""
        self.begin(episode)
        try:
            yield episode
            self.end(episode)
        finally:
            self.drop(episode)

    def add(self, episode: OpenEpisode, fields: Fields, *values: Any) -> None:
        """Add a row. `self.adders[fields](episode, *values)` does the same, a little sooner."""
        self.adders[fields](episode, *values)

    def _add_any(self, fields: Fields, episode: OpenEpisode, *values: Any) -> None:
        key: Key = [fields]
        leaves = [episode.id]
        flatten(values, key, leaves)
        if (table := self._tables.get(tuple(key))) is None:
            at = fields.info_position
            if len(self._tables) >= SIGNATURES_BEFORE_SPLITTING and at is not None and type(values[at]) is dict:
                return self._add_split(fields, episode, list(values), at)
            table = self._new_table(fields.fields, key, episode.keys_seen)
        with self.lock:
            self.tick += 1
            table.items.extend([*leaves, self.tick])
            self.size += table.row_bytes
        table.uses += 1
        if table.uses == USES_BEFORE_SPECIALISING:
            names = {"log": self, "extend": table.items.extend, "otherwise": functools.partial(self._add_any, fields)}
            table.add = specialised(iter(key[1:]), len(values), table.row_bytes, **names)
        if table.add is not None:
            self.adders[fields] = table.add
        if self.size >= self.room:
            self.on_full()

    def _add_split(self, fields: Fields, episode: OpenEpisode, values: list[Any], at: int) -> None:
        """Add a step, and a row after it for each key of its info that another step of the episode has lacked.

        K optional keys then make about K signatures, and not 2^K. What is stored is the same.
        """
        info, agent, entry = values[at], fields.agent, fields_of(fields.agent, "info", role=ENTRY)
        steady = episode.steady_keys[agent] = info.keys() & episode.steady_keys.get(agent, info)
        values[at] = {name: value for name, value in info.items() if name in steady}
        rows = [self._flattened(fields, values, [episode.id], episode.keys_seen)]
        for name, value in info.items():
            if name not in steady:
                rows.append(self._flattened(entry, [{name: value}], [episode.id], episode.keys_seen))
        with self.lock:
            first, self.tick = self.tick + 1, self.tick + len(rows)
            self._split_rows.append((first, rows))
            self.size += sum([table.row_bytes + _BATCH_OVERHEAD // 2 for table, _ in rows])
        if self.size >= self.room:
            self.on_full()

    def _flattened(
        self, fields: Fields, values: Sequence[Any], leaves: list[Any], keys_seen: KeysSeen
    ) -> tuple[_Table, list[Any]]:
        """A row's table, and `leaves` with the row's own added."""
        key: Key = [fields]
        flatten(values, key, leaves)
        return self._tables.get(tuple(key)) or self._new_table(fields.fields, key, keys_seen), leaves

    def extend(self, owners: int | np.ndarray, count: int, columns: Mapping[Field, Tree], keys_seen: KeysSeen) -> None:
        """Add `count` rows: the next ones of one episode, or one each for several. An owner below 0 is none."""
        first, self.tick = self.tick + 1, self.tick + count
        self.add_batches(self.batches(owners, range(first, first + count), columns, keys_seen))

    def batches(
        self, owners: int | np.ndarray | None, ticks: range, columns: Mapping[Field, Tree], keys_seen: KeysSeen
    ) -> list[Batch]:
        """Copy and check many rows, without adding them yet. The regular columns make one batch, which comes last."""
        batches: list[Batch] = []
        fields: list[Field] = []
        key: Key = [None]
        leaves: list[Array] = []
        for field, column in columns.items():
            tokens, arrays = len(key), len(leaves)
            try:
                flatten_rows(field.name, column, len(ticks), key, leaves)
                fields.append(field)
            except Irregular:
                del key[tokens:], leaves[arrays:]
                batches += self._row_by_row(owners, ticks, field, column, keys_seen)
        key[0] = regular = tuple(fields)
        table = self._tables.get(tuple(key)) or self._new_table(regular, key, keys_seen)
        return [*batches, Batch(table.signature, owners, ticks, leaves)]

    def _row_by_row(
        self, owners: int | np.ndarray | None, ticks: range, field: Field, column: Tree, keys_seen: KeysSeen
    ) -> Iterable[Batch]:
        by_table: dict[_Table, tuple[list[int], list[list[Any]]]] = {}
        name = "" if field.name == "outputs" else field.name
        fields = fields_of(field.agent, field.name, role=field.role)
        for position, value in enumerate(rows_of(name, column, len(ticks), "one for each environment")):
            table, leaves = self._flattened(fields, (value,), [], keys_seen)
            positions, rows = by_table.get(table) or by_table.setdefault(table, ([], []))
            positions.append(position)
            rows.append(leaves)
        for table, (positions, rows) in by_table.items():
            own = owners[positions] if isinstance(owners, np.ndarray) else owners
            yield Batch(table.signature, own, [ticks[i] for i in positions], list(map(list, zip(*rows, strict=True))))

    def add_batches(self, batches: list[Batch]) -> None:
        size = sum([len(batch.ticks) * batch.signature.row_bytes + _BATCH_OVERHEAD for batch in batches])
        with self.lock:
            self._batches.extend(batches)
            self.size += size
            self._appends += 1
        if self.size >= self.room and (self._appends >= _APPENDS or self.size >= MAX_BLOCK_BYTES or not self.room):
            self.on_full()

    @property
    def has_endings(self) -> bool:
        """Whether an episode may have ended since the last block."""
        return bool(self._ended or self._batches)

    def wait_for_devices(self) -> None:
        """Another thread than the caller's has another CUDA stream, which would not wait for the copies made here."""
        leaves = (leaf for batch in self._batches for leaf in batch.leaves)
        for device in {leaf.device for leaf in leaves if getattr(leaf, "is_cuda", False)}:
            sys.modules["torch"].cuda.synchronize(device)

    def take_block(self) -> Block:
        """Empty the log. The caller holds `lock` until it has queued the block."""
        batches, arrivals = _on_their_way_to_host(self._batches)
        tables = dict.fromkeys(list(self._tables.values()))
        for first, rows in self._split_rows:
            for tick, (table, leaves) in enumerate(rows, first):
                table.items += *leaves, tick
                tables[table] = None  # Its signature may have been forgotten meanwhile.
        batches += [table.take() for table in tables if table.items]
        block = Block(batches, self._ended.copy(), self.size, arrivals)
        self._batches.clear()
        self._split_rows.clear()
        self._ended.clear()
        self.size, self._appends, self.room = 0, 0, MIN_BLOCK_BYTES
        return block

    def forget_signatures(self) -> None:
        """Check every signature anew when it next appears."""
        self.on_full()
        self._tables = {}
        self.adders.clear()

    def _new_table(self, fields: tuple[Field, ...], key: Key, keys_seen: KeysSeen) -> _Table:
        if len(self._tables) >= _MAX_SIGNATURES:
            self.forget_signatures()
        tokens, fixed = iter(key[1:]), self.checks.fixed
        self.checks.fixed = fixed.copy()
        try:
            columns = tuple((field, self.checks.checked(field, parse(tokens), keys_seen)) for field in fields)
        except Error:
            self.checks.fixed = fixed
            raise
        self._tables[tuple(key)] = table = _Table(signature_of(columns))
        self.size += _SIGNATURE_OVERHEAD
        return table


def _on_their_way_to_host(batches: list[Batch]) -> tuple[list[Batch], list[Callable[[], None]]]:
    """Start to copy the arrays that lie on a GPU, with one copy for each leaf of a signature. Nothing waits."""
    on_host: list[Batch] = []
    groups: dict[object, list[Batch]] = {}
    for batch in batches:
        places = [
            None if type(leaf) in (np.ndarray, list, Later) else (type(leaf), str(leaf.device)) for leaf in batch.leaves
        ]
        (groups.setdefault((batch.signature, *places), []) if any(places) else on_host).append(batch)
    devices = set()
    for group in groups.values():
        by_leaf = []
        for arrays in zip(*(batch.leaves for batch in group), strict=True):
            if is_tensor(arrays[0]):
                torch = sys.modules["torch"]
                devices |= {arrays[0].device} if arrays[0].is_cuda else set()
                # A copy that does not block goes to pinned memory, which torch allocates and reuses.
                joined = torch.cat(arrays).to("cpu", non_blocking=arrays[0].is_cuda).numpy()
                arrays = tuple(np.split(joined, np.cumsum([len(array) for array in arrays[:-1]], dtype=int)))
            elif is_jax_array(arrays[0]):
                for array in arrays:
                    array.copy_to_host_async()
            by_leaf.append(arrays)
        on_host += [batch._replace(leaves=leaves) for batch, *leaves in zip(group, *by_leaf, strict=True)]
    return on_host, [torch.cuda.current_stream(device).record_event().synchronize for device in devices]
