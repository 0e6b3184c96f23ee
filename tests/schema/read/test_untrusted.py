"""A colleague's database is safe to open, whatever its files declare."""

import json
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest

import rollbook
from rollbook.schema.description import describe_run
from rollbook.schema.storage.folder import DatabaseFolder
from rollbook.schema.write.new_run import create_run
from support import shards, write


@pytest.fixture
def outside(tmp_path):
    with h5py.File(tmp_path / "outside.h5", "w") as file:
        file["secret"] = np.full(4, 777)
    np.full(4, 777).tofile(tmp_path / "outside.bin")
    return tmp_path / "outside.h5"


def external_link(file, outside):
    file["data/observation"] = h5py.ExternalLink(str(outside), "secret")


def soft_link(file, outside):
    file["door"] = h5py.ExternalLink(str(outside), "/")
    file["data/observation"] = h5py.SoftLink("/door/secret")


def virtual_dataset(file, outside):
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource(str(outside), "secret", (4,))
    file.create_virtual_dataset("data/observation", layout)


def external_storage(file, outside):
    file.create_dataset("data/observation", (4,), "i8", external=[(str(outside.with_suffix(".bin")), 0, 32)])


def absurd_rows(file, outside):
    file.create_dataset("data/observation", (10**15,), "i8", chunks=(4,), compression="gzip", fletcher32=True)


def absurd_row(file, outside):
    options = {"chunks": (1, 10**4, 10**4), "compression": 32015, "allow_unknown_filter": True}
    file.create_dataset("data/observation", (4, 10**6, 10**6), "u1", **options)


def no_checksum(file, outside):
    file["data/observation"] = np.full(4, 777)


def variable_length(file, outside):
    file.create_dataset("data/observation", data=["a"] * 4, dtype=h5py.string_dtype())


@pytest.mark.parametrize(
    "forge",
    [
        external_link,
        soft_link,
        virtual_dataset,
        external_storage,
        absurd_rows,
        absurd_row,
        no_checksum,
        variable_length,
    ],
)
def test_a_forged_dataset_is_refused_before_memory_is_taken(db, outside, forge):
    write(db)
    db.close()
    [shard] = shards(db)
    with h5py.File(shard, "r+") as file:
        del file["data/observation"]
        forge(file, outside)
    db.runs()
    tracemalloc.start()
    with pytest.raises(rollbook.Error, match=shard.name):
        db.run("run")[0]["observation"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000 and shard.name in db.verify()[0]


@pytest.mark.parametrize(
    "keys",
    [
        {"parent": {"run_id": "a", "episode": "first", "step": 0}},
        {"parent": []},
        {"seeds": [1, "two"]},
        {"reset_options": 3},
        {"parts": []},
        {"parts": ["a", 1]},
        {"policy_facts": {"": 0.99}},
    ],
)
def test_a_run_with_an_invalid_description_is_left_out_and_hides_no_other(db, keys):
    write(db, "good")
    create_run(DatabaseFolder(db.path), describe_run(name="bad", **keys), None)
    with pytest.warns(rollbook.DataWarning, match="cannot be read"):
        assert db.sql("select run from settings").fetchall() == [("good",)]


@pytest.mark.parametrize("linked", ["shard", "folder"])
def test_a_symbolic_link_is_not_followed(db, tmp_path, linked):
    write(db)
    path = shards(db)[0] if linked == "shard" else shards(db)[0].parent
    path.symlink_to(shutil.move(path, tmp_path / "elsewhere"))
    with pytest.warns(rollbook.DataWarning, match="is a link"):
        assert sum(map(len, db.runs())) == 0


def test_a_linked_cache_or_index_is_not_written_through(db, tmp_path):
    write(db)
    db.close()
    (tmp_path / "theirs").mkdir()
    (db.path / "index.sqlite").unlink(missing_ok=True)
    (db.path / "index.sqlite").symlink_to(tmp_path / "theirs" / "index")
    (db.path / "cache").symlink_to(tmp_path / "theirs")
    assert rollbook.open(db.path).sql("select count(*) from steps").fetchall() == [(3,)]
    assert not list((tmp_path / "theirs").iterdir())


def test_a_stored_environment_name_imports_nothing(db, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with db.writer("run", env="trap:CartPole-v1") as writer:
        writer.add_episode([0, 1], [0], [1.0], terminated=True, truncated=False, seed=0)
    with pytest.raises(rollbook.Error, match="no Gymnasium id"):
        db.render("run")
    assert not (tmp_path / "ran").exists()


def test_a_name_that_is_a_path_stays_a_name(db, tmp_path):
    run = write(db, probs=lambda length: np.full((length, 2), 0.5))
    (db.path / "runs" / run.id / "run.json").write_text(json.dumps({"name": "../../escape", "tags": {}}))
    before = set(tmp_path.iterdir())
    rollbook.analysis.videos(db.episodes(), tmp_path / "out" / "videos")
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out"}
    assert [path.parent for path in (tmp_path / "out").rglob("*.mp4")] == [tmp_path / "out" / "videos"]
