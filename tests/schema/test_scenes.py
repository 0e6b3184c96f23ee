"""Scenes in storage: their assets through merge, compact and delete, and damaged ones."""

import contextlib
import shutil

import numpy as np
import pytest
from scene_envs import Changing

import rollbook
from rollbook import analysis
from rollbook.recorder.scenes import capture
from support import plain_reader

pytest.importorskip("mujoco")


def assets(db):
    return sorted(db.path.glob("runs/*/asset-*"))


def picture(episode):
    return analysis.draw(episode, 1, shadows=False)


def test_an_asset_is_stored_once_whoever_records(db):
    for episodes, workers in ((20, 2), (30, 1)):
        run = db.record("Hopper-v5", "random", episodes=episodes, seed=0, workers=workers, name="r", resume=True)
    assert len(run) == 30 and len(assets(db)) == 2  # The model and its textures.


def test_merge_delete_and_compact_keep_just_the_assets_in_use(db, tmp_path):
    run = db.record(Changing, "random", episodes=3, seed=0, name="r")
    before, count = picture(run[2]), len(assets(db))
    with rollbook.open(tmp_path / "other") as other:
        other.merge(db)
        other.delete(other.run("r")[:2])
        other.compact()
        assert len(assets(other)) < count - 4 and other.verify() == []
        assert np.array_equal(picture(other.run("r")[2]), before)
        kept = assets(other)
        other.merge(db)
        assert assets(other) == kept
        other.delete("r")
        assert assets(other) == []
    terrain = plain_reader()["read_scenes"](db.path / "runs" / run.id)[2][0]["terrains"][0]["heights"]
    (env := Changing()).reset(seed=2)
    assert np.array_equal(terrain.ravel(), env.model.hfield_data)


def test_parts_that_were_recorded_apart(db, tmp_path):
    for part in range(2):
        with rollbook.open(tmp_path / str(part)) as node:
            node.record("Hopper-v5", "random", episodes=2, seed=0, name="job", part=(part, 2))
        shutil.copytree(node.path / "runs", db.path / "runs", dirs_exist_ok=True)
    db.compact()
    assert len(assets(db)) == 2 and db.verify() == [] and all(picture(one).std() > 5 for one in db.run("job"))


@pytest.mark.parametrize("how", ["removed", "flipped"])
def test_a_missing_or_damaged_asset_is_named(db, how):
    db.record("Hopper-v5", "random", seed=0, name="r")
    db.close()
    for path in assets(db):
        whole = path.read_bytes()
        middle = len(whole) - 200
        path.unlink() if how == "removed" else path.write_bytes(whole[:middle] + bytes(200))
        with rollbook.open(db.path) as lab:
            with pytest.raises(rollbook.Error, match=path.name):
                picture(lab.run("r")[0])
            assert path.name in lab.verify()[0]
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda found: found["fields"]["shape_body"].fill(99), "shape_body is out of range"),
        (lambda found: found["fields"]["shape_asset"].fill(5), "shape_asset is out of range"),
        (lambda found: found["fields"]["slices"].fill(10**9), "slices is out of range"),
        (lambda found: found["fields"].update(shape_size=np.ones(3, np.float32)), "shape_size is float32 of shape"),
        (lambda found: found["fields"]["near"].fill(0), "near or far is out of range"),
        (lambda found: found["body_names"].append("more"), "body_parent"),
        (lambda found: found["items"][0]["face_vertices"].fill(4), "face_vertices is out of range"),
        (lambda found: found["items"][0].update(heights=found["items"][0]["heights"][:1]), "heights"),
        (lambda found: found["items"][0].update(pixels=found["items"][0]["pixels"][:5]), "a texture has"),
    ],
)
def test_a_scene_that_is_not_valid_never_reaches_mujoco(db, monkeypatch, spoil, message):
    """Its checksums are right, as if another program had written it."""

    def spoiling(models, store, init=capture.Models.__init__):
        def spoilt(key, contents):
            with contextlib.suppress(KeyError):
                spoil(contents)
            store(key, contents)

        init(models, spoilt)

    monkeypatch.setattr(capture.Models, "__init__", spoiling)
    monkeypatch.setattr(capture, "_differing", lambda fields, others: {})
    monkeypatch.setattr(capture, "check_model", lambda model: None)
    with pytest.raises(rollbook.Error, match=message):
        picture(db.record(Changing, "random", seed=0)[0])


def test_an_oversized_scene_is_refused_before_it_is_read(db, monkeypatch):
    episode = db.record("Hopper-v5", "random")[0]
    monkeypatch.setattr("rollbook.schema.scenes.stored.MAX_BYTES", 100_000)
    with pytest.raises(rollbook.Error, match="the limit is 100,000"):
        picture(episode)
