"""What reading costs follows the data that is asked for."""

import h5py
import numpy as np
import pytest
import zstandard

import rollbook
from rollbook.schema.read import decode, rearrange, shard
from rollbook.schema.read.datasets import Dataset
from support import assert_same, shards, write

TEXT = "é" + np.random.default_rng(0).bytes(5000).hex()
KINDS = {
    "text": lambda t: "x" * (t % 5),
    "ragged": lambda t: np.full((t % 3, 2), t),
    "list": lambda t: ["a", t][: t % 3],
    "sometimes": lambda t: None if t % 3 else t,
    "mixed": lambda t: str(t) if t % 2 else t,
}


def test_one_row_costs_the_same_anywhere_in_an_episode(db, monkeypatch):
    def info(length):
        return [{name: make(t) for name, make in KINDS.items()} for t in range(length)]

    episode = write(db, lengths=(7, 4200), info=info)[1]
    read, rows_read = Dataset.read, []
    monkeypatch.setattr(Dataset, "read", lambda self, a, b: rows_read.append(b - a) or read(self, a, b))
    for name, make in KINDS.items():
        column, costs = episode._open().find(f"info.{name}"), {}
        for t in (0, 1, 1023, 1024, 1025, 4199, 4096, 2048, 30, 30 + 3 * 1024):
            rows_read.clear()
            assert_same(decode.rows(*column, t, t + 1), [make(t)])
            costs[t] = sum(rows_read)
        assert costs[30 + 3 * 1024] < 2 * 1024, name


def talk(db, name="talk", lengths=(30, 150)):
    return write(db, name, lengths, said=lambda n: [f"{t}{TEXT}" for t in range(n)], raw=lambda n: [b"\0"] * n)


def test_repeated_text_is_small_and_reads_back_everywhere(db, tmp_path):
    run = talk(db, lengths=(30, 2000, 1))
    said = [f"{t}{TEXT}" for n in (30, 2000) for t in range(n)]
    assert sum(path.stat().st_size for path in shards(db)) < 1_000_000
    db.delete(run[2])
    db.compact()
    with rollbook.open(tmp_path / "other") as other:
        other.merge(db)
        assert other.verify() == [] and shards(other)[0].stat().st_size < 1_000_000
        assert other.run("talk").read("said").tolist() == said
        assert other.run("talk")[1].read("said", 1500, 1501).tolist() == [said[1530]]
        assert other.sql("select sum(length(said)) from steps").fetchall() == [(sum(map(len, said)),)]
        other.export(tmp_path / "out.parquet", format="parquet", where="episode = 0")
        exported = other.sql(f"select said from '{tmp_path / 'out.parquet'}' order by t").fetchall()
        assert [text for (text,) in exported] == said[:30]


def test_compact_leaves_full_shards_of_compressed_text_alone(db, monkeypatch):
    monkeypatch.setattr("rollbook.schema.write.shard.SHARD_BYTES", 500_000)
    talk(db, lengths=(60, 60))
    before = shards(db)
    db.compact()
    assert len(before) >= 2 and shards(db) == before


def replace_chunk(dataset, change):
    dataset.id.write_direct_chunk((0,), change(dataset.id.read_direct_chunk((0,))[1]))


def flipped_bit(file):
    replace_chunk(file["data/said"], lambda chunk: chunk[:900] + bytes([chunk[900] ^ 4]) + chunk[901:])


def no_checksum(file):
    replace_chunk(file["data/said"], lambda chunk: zstandard.compress(zstandard.decompress(chunk)))


def larger_chunk(file):
    replace_chunk(file["data/said"], lambda chunk: zstandard.ZstdCompressor(write_checksum=True).compress(bytes(10**7)))


def missing_chunks(file):
    del file["data/said"]
    file.create_dataset("data/said", (10**8,), "u1", chunks=(10**6,), compression=32015, allow_unknown_filter=True)


def absurd_sizes(file):
    file["data/said.sizes"][0] = 10**8


@pytest.mark.parametrize("forge", [flipped_bit, no_checksum, larger_chunk, missing_chunks, absurd_sizes])
def test_damaged_or_forged_compressed_text_is_refused(db, forge):
    talk(db, lengths=(150,))
    db.close()
    [path] = shards(db)
    with h5py.File(path, "r+") as file:
        forge(file)
    with pytest.raises(rollbook.Error, match=path.name):
        db.run("talk")[0]["said"]
    assert forge is absurd_sizes or path.name in db.verify()[0]


def test_keys_that_are_new_in_every_episode(db, monkeypatch):
    keys = iter(range(12))
    run = write(db, lengths=[2] * 12, info=lambda n: [{f"k{(key := next(keys))}": key, "all": 1}] * n)
    monkeypatch.setattr(shard, "_MAX_OPEN_DATASETS", 5)
    monkeypatch.setattr(rearrange, "_FEW_KEYS", 10)
    monkeypatch.setattr(rearrange, "_MAX_ABSENT_ROWS", 12 * 22)
    info = run.read("info")
    assert info["all"].tolist() == [1] * 24
    for key in range(12):
        assert info[f"k{key}"].tolist() == [key if t // 2 == key else None for t in range(24)]
    assert len(run._current_snapshot().files[0].open()._datasets) <= 5
    monkeypatch.setattr(rearrange, "_MAX_ABSENT_ROWS", 12 * 22 - 1)
    with pytest.raises(rollbook.Error, match=r"13 different keys.*Read one key"):
        run.read("info")
    assert run.read("info.k3").sum() == 6


def test_episodes_that_are_read_in_order_are_read_together_and_come_out_the_same(db, monkeypatch):
    def info(length):
        precision = [np.float32(0.1), 0.1, None][: 2 + length % 2]
        steps = [{name: make(t) for name, make in KINDS.items()} for t in range(length)]
        return [step | {"float": precision[t % len(precision)]} for t, step in enumerate(steps)]

    lengths = [*np.random.default_rng(0).integers(1, 7, 60).tolist(), *[4] * 40]
    run = write(db, lengths=lengths, info=info, pair=lambda n: [(t, {"a": [t, n]}) for t in range(n)])
    db.delete(run[70])
    db.derive(run, lambda observation: int(observation), name="echo")
    names = ["observation", "next_observation", "t", "terminated", "pair", "derived.echo.action", "info", "reset_info"]
    for name in [*names, *(f"info.{key}" for key in ("text", "float"))]:
        alone = [repr(episode[name]) for episode in run[::-1]][::-1]
        assert [repr(episode[name]) for episode in run] == alone, name
    for episode in run:
        episode["reward"][:] = 0
        assert episode["reward"].all()

    plain = write(db, "plain", [3] * 300)
    read, reads = Dataset.read, []
    monkeypatch.setattr(Dataset, "read", lambda self, a, b: reads.append(self.name) or read(self, a, b))
    assert all(episode["observation"].tolist() == [0, 1, 2, 3] for episode in plain)
    assert reads.count("data/observation") < 12
